"""One regression for each of thousands of measures, at once.

statsmodels fits one regression at a time, which would take minutes for a vocabulary. The tests
hold these figures to its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import linalg, stats

from lightning_mil.evaluation.clusters import adder, clustered_variance
from lightning_mil.study.sampling import means_by

FEWEST_FREE = 5  # degrees of freedom
NOISE = 1e-10  # a share of a sum of squares that is only rounding


@dataclass(frozen=True)
class Design:
    """The rows of a regression: people, or their bags."""

    controls: np.ndarray  # (rows, columns), with a constant
    weights: np.ndarray
    people: np.ndarray  # each row's, from 0
    clusterings: Sequence[np.ndarray] = ()  # none where the rows are independent
    has_fixed_effects: bool = False  # one for each person

    def demeaned(self, values: np.ndarray) -> np.ndarray:
        """Less each person's mean, if there are fixed effects."""
        if not self.has_fixed_effects:
            return values
        changes = values - means_by(self.people, values, self.weights)[self.people]
        return np.where((changes**2).sum(0) > NOISE**2 * (values**2).sum(0), changes, 0.0)

    def whitened(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(np.sqrt(self.weights)[:, None] * self.demeaned(values))

    @cached_property
    def basis(self) -> np.ndarray:
        return np.asarray(linalg.orth(self.whitened(self.controls)))

    def deviations(self, values: np.ndarray) -> np.ndarray:
        """Each column's standard deviation: within people with fixed effects, else between them."""
        shares = self.weights / self.weights.sum()
        if self.has_fixed_effects:
            return np.asarray(np.sqrt(shares @ self.demeaned(values) ** 2))
        means, shares = means_by(self.people, values, shares), adder(self.people) @ shares
        return np.asarray(np.sqrt(shares @ (means - shares @ means) ** 2))


def associations(usage: np.ndarray, outcome: np.ndarray, design: Design) -> pd.DataFrame:
    """For each column of ``usage``: its standardised coefficient in a regression of the outcome.

    The standard error is the larger of the model-based one and the robust one, which is HC3 or
    clustered. Each alone is far too small for some rare words: the first if a rare class has the
    word, and the second if it lacks it.
    """
    basis, n_rows = design.basis, len(outcome)
    n_terms = basis.shape[1] + 1
    free = n_rows - n_terms - design.has_fixed_effects * (design.people.max() + 1)
    degrees = min([free, *(numbers.max() for numbers in design.clusterings)])
    whole_x, whole_y = design.whitened(usage), design.whitened(outcome[:, None])[:, 0]
    x, y = whole_x - basis @ (basis.T @ whole_x), whole_y - basis @ (basis.T @ whole_y)
    variation, spread = (x**2).sum(0), design.deviations(outcome[:, None])[0]
    is_left = spread > NOISE * np.abs(outcome).max() and y @ y > (1e-8 * spread) ** 2 * n_rows
    can_tell = degrees >= FEWEST_FREE and is_left
    tested = np.flatnonzero(can_tell & (variation > NOISE * (whole_x**2).sum(0)))
    if not len(tested):
        return pd.DataFrame(columns=["effect", "low", "high", "p"], dtype=float)
    x, influence = x[:, tested], x[:, tested] / variation[tested]
    slopes = y @ influence
    residuals = y[:, None] - x * slopes
    leverage = (basis**2).sum(1)[:, None] + x * influence
    robust = robust_variance(influence * residuals, leverage, design.clusterings, n_terms)
    error_variance = (residuals**2).sum(0) / design.weights.mean() / free
    modelled = error_variance * _variance_per_unit(influence, y, design)
    tests = t_tests(slopes, np.maximum(modelled, robust), degrees).set_axis(tested)
    tests[["effect", "low", "high"]] *= design.deviations(usage[:, tested])[:, None] / spread
    return tests


def robust_variance(
    scores: np.ndarray, leverage: np.ndarray, clusterings: Sequence[np.ndarray], n_terms: int
) -> np.ndarray:
    """Of each column's sum: clustered, or HC3 where the rows are independent."""
    if not clusterings:
        return np.asarray(((scores / (1 - leverage).clip(1e-8)) ** 2).sum(0))
    correction = (len(scores) - 1) / (len(scores) - n_terms)
    return np.asarray(clustered_variance(scores, clusterings) * correction)


def t_tests(effects: np.ndarray, variances: np.ndarray, degrees: int) -> pd.DataFrame:
    errors = np.sqrt(variances).clip(1e-150)
    margins = stats.t.ppf(0.975, degrees) * errors
    ends = {"effect": effects, "low": effects - margins, "high": effects + margins}
    return pd.DataFrame(ends | {"p": 2 * stats.t.sf(np.abs(effects) / errors, degrees)})


def _variance_per_unit(influence: np.ndarray, errors: np.ndarray, design: Design) -> np.ndarray:
    """That of each slope, if all errors have variance 1, and one correlation within clusters."""
    roots = np.sqrt(design.weights)
    influence, errors = influence * roots[:, None], errors / roots
    total = alone = (influence**2).sum(0)
    for numbers in design.clusterings:
        add, sizes = adder(numbers), np.bincount(numbers)
        products = ((add @ errors) ** 2).sum() - errors @ errors
        correlation = products / max(sizes @ (sizes - 1), 1) / np.mean(errors**2)
        total = total + np.clip(correlation, 0, 1) * (((add @ influence) ** 2).sum(0) - alone)
    return np.asarray(total)
