"""Estimates for a population of which a random part is labelled: prediction-powered inference.

This is PPI++ (Angelopoulos et al., 2023) for least squares, as ppi-python has it. That package
cannot cluster errors, and it needs numba, so it serves only as the tests' reference.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from lightning_mil.study.sampling import Sampling, adder, clustered_variance

Z = float(stats.norm.ppf(0.975))


class Estimate(NamedTuple):
    """One value for each term."""

    estimate: np.ndarray
    low: np.ndarray
    high: np.ndarray


@dataclass(frozen=True)
class _Part:
    """The labelled bags, or the unlabelled ones. A person counts once, whatever their bags."""

    terms: np.ndarray
    predictions: np.ndarray
    shares: np.ndarray
    weights: np.ndarray  # they add up to the number of people
    people: np.ndarray

    @property
    def n_people(self) -> float:
        return float(self.shares.sum())

    @property
    def products(self) -> np.ndarray:
        return np.asarray(self.terms.T @ (self.weights[:, None] * self.terms))

    def fit(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(np.linalg.solve(self.products, self.terms.T @ (self.weights * values)))

    def gradients(self, coefficients: np.ndarray, values: np.ndarray) -> np.ndarray:
        errors = self.terms @ coefficients - values
        return np.asarray((self.weights * errors)[:, None] * self.terms)

    def scores(self, gradients: np.ndarray) -> np.ndarray:
        """Their squares add up to the variance of the mean gradient."""
        centred = gradients - np.outer(self.shares, gradients.sum(0) / self.n_people)
        return np.asarray(centred / np.sqrt(self.n_people * (self.n_people - 1)))


class PredictionPowered:
    """The regression of ``truth``, which is NaN where there is no label, on ``terms``.

    It is that of the unlabelled bags' predictions, plus that of the labelled bags' errors.
    Predictions count by ``trust``, the paper's lambda, which makes the intervals narrowest.
    """

    def __init__(
        self, terms: np.ndarray, truth: np.ndarray, predictions: np.ndarray, sampling: Sampling
    ) -> None:
        def part(bags: np.ndarray) -> _Part:
            shares = sampling.shares[bags]
            weights = shares * sampling.weights[bags]
            weights *= shares.sum() / weights.sum()
            people = pd.factorize(sampling.people[bags])[0]
            return _Part(terms[bags], predictions[bags], shares, weights, people)

        sides = np.flatnonzero(~np.isnan(truth)), np.flatnonzero(np.isnan(truth))
        self.labelled, self.unlabelled, self.truth = *map(part, sides), truth[sides[0]]
        self.clusterings = sampling.subset(np.concatenate(sides)).clusterings
        self.trust = self._best_trust(self._best_trust(1.0))

    def from_everyone(self) -> Estimate:
        return self._estimate(self.trust)

    def from_labelled(self) -> Estimate:
        return self._estimate(0.0)

    def _coefficients(self, trust: float) -> np.ndarray:
        predicted = self.unlabelled.fit(trust * self.unlabelled.predictions)
        errors = self.labelled.fit(self.truth - trust * self.labelled.predictions)
        return np.asarray(predicted + errors)

    def _influences(self, trust: float) -> list[np.ndarray]:
        """Of each bag on the coefficients: of the labels, their predictions, and all others."""
        parts = (self.labelled, self.unlabelled) if trust else (self.labelled,)
        hessian = sum(part.products for part in parts) / sum(part.n_people for part in parts)
        coefficients, inverse = self._coefficients(trust), np.linalg.inv(hessian)
        return [
            part.gradients(coefficients, values) @ inverse
            for part, values in (
                (self.labelled, self.truth),
                (self.labelled, self.labelled.predictions),
                (self.unlabelled, self.unlabelled.predictions),
            )
        ]

    def _best_trust(self, start: float) -> float:
        parts = (self.labelled, self.labelled, self.unlabelled)
        true, predicted, others = (
            adder(part.people) @ own
            for part, own in zip(parts, self._influences(start), strict=True)
        )
        covariance = ((true - true.mean(0)) * (predicted - predicted.mean(0))).mean(0).sum()
        variance = np.vstack([predicted, others]).var(0, ddof=1).sum()
        variance *= 1 + len(true) / len(others)
        return float(np.clip(covariance / variance, 0, 1)) if variance > 1e-20 else 0.0

    def _estimate(self, trust: float) -> Estimate:
        true, predicted, others = self._influences(trust)
        scores = np.vstack(
            [self.labelled.scores(true - trust * predicted), self.unlabelled.scores(trust * others)]
        )
        # Clustering in several ways subtracts, and can by luck give less than any one way does.
        ways = [self.clusterings, *([numbers] for numbers in self.clusterings)]
        variance = np.max([clustered_variance(scores, way, corrected=False) for way in ways], 0)
        estimate, margin = self._coefficients(trust), Z * np.sqrt(variance)
        return Estimate(estimate, estimate - margin, estimate + margin)
