"""Weighted least squares, and how much its residuals can tell of a coefficient's variance."""

from typing import NamedTuple

import numpy as np

from lightning_mil.evaluation.clusters import adder

ROUNDING = 1e-8  # a share of a sum of squares that stands for 0


class Leverage(NamedTuple):
    """A fit follows its own rows, so their residuals are smaller than their errors."""

    corrections: np.ndarray  # for each cluster's squared score; 0 if its residuals tell nothing
    degrees: float  # of freedom, of the sum of those corrected squares


class LeastSquares:
    """A fit to some rows. Its methods take, and give, a value for every row."""

    def __init__(self, terms: np.ndarray, weights: np.ndarray, is_fitted: np.ndarray) -> None:
        self.rows, self.terms = np.flatnonzero(is_fitted), terms[is_fitted]
        triangle = np.linalg.qr(np.sqrt(weights[is_fitted])[:, None] * self.terms, "r")
        inverse = np.linalg.inv(triangle)
        # (terms, fitted rows): what a row's value adds to a coefficient
        self.influence_per_weight = inverse @ (self.terms @ inverse).T
        self.influence = self.influence_per_weight * weights[is_fitted]

    def coefficients(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(self.influence @ values[self.rows])

    def residuals(self, values: np.ndarray) -> np.ndarray:
        """0 for a row that was not fitted."""
        residuals = np.zeros(len(values))
        residuals[self.rows] = values[self.rows] - self.terms @ self.coefficients(values)
        return residuals

    def scores(self, term: int, residuals: np.ndarray) -> np.ndarray:
        """Each row's part in the error of one coefficient."""
        return np.bincount(self.rows, self.influence[term] * residuals[self.rows], len(residuals))

    def leverage(self, term: int, clustering: np.ndarray) -> Leverage:
        """After Bell and McCaffrey (2002), for errors that are independent and of one size.

        A cluster's correction is one number in place of their matrix. For clusters of one row and
        equal weights, it is HC2.
        """
        present, places = np.unique(clustering[self.rows], return_inverse=True)
        influence, add = self.influence[term], adder(places)
        # The covariance of the clusters' scores is diag(of_errors) + left @ right.T.
        of_errors = add @ influence**2
        loadings = add @ (influence[:, None] * self.terms)
        absorbed = loadings @ (self.influence @ self.influence.T) / 2
        absorbed -= add @ (influence * self.influence).T
        left, right = np.hstack([loadings, absorbed]), np.hstack([absorbed, loadings])
        of_residuals = of_errors + (left * right).sum(1)

        matters = of_errors > ROUNDING * of_errors.sum()
        tells = matters & (of_residuals > ROUNDING * of_errors)
        factors = np.divide(of_errors, of_residuals, out=1.0 * ~matters, where=tells)
        corrections = np.ones(clustering.max() + 1)
        corrections[present] = factors
        if not tells.any():
            return Leverage(corrections, 1.0)
        product = left.T @ (factors[:, None] * right)
        squares = factors**2 @ (of_errors * (2 * of_residuals - of_errors))
        squares += (product * product.T).sum()
        return Leverage(corrections, max((factors @ of_residuals) ** 2 / squares, 1.0))
