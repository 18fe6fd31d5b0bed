"""Learning how far to trust each of a few models, from bags that they were not trained on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

from lightning_mil.posterior import posterior_mode
from lightning_mil.targets import Target

MIXING = 0.3  # logits that one deviation of another class's evidence is expected to be worth
BAGS_FOR_HALF_MIXING = 500  # with few bags, its many weights only blur the ranking
WORTH_A_SHIFT = 0.002  # expected macro-F1, since shifting a threshold costs calibration


class GaussianPrior(NamedTuple):
    """A Gaussian prior on a weight. It keeps a small validation set from deciding too much."""

    mean: float
    deviation: float


@dataclass(frozen=True)
class Stacking:
    """How well evidence, added to the prior output, explains the truth."""

    target: Target
    prior_output: np.ndarray
    unit: float

    def flat_prior(self, evidence: np.ndarray) -> GaussianPrior:
        """A wide prior, in the units of this evidence."""
        size = np.abs(evidence).mean() + 1e-4 * self.unit
        return GaussianPrior(0.0, float(3 * self.unit / size))

    def weights(
        self,
        evidence: Sequence[np.ndarray],
        of_weights: Sequence[GaussianPrior],
        truth: np.ndarray,
        bias_deviation: float,
    ) -> tuple[np.ndarray, np.ndarray]:
        """A weight for each piece of evidence, none below zero, and a bias."""
        n, of_bias = len(evidence), GaussianPrior(0.0, bias_deviation * self.unit)
        means, deviations = np.array([*of_weights, *[of_bias] * len(self.prior_output)]).T
        # A weight never quite reaches zero, so a model's own ranking of instances survives.
        lowest = np.where(np.arange(len(means)) < n, 1e-4 * deviations, -np.inf)
        values = posterior_mode(partial(self._loss, evidence, truth), means, deviations, lowest)
        return values[:n], values[n:]

    def loss_alone(self, evidence: np.ndarray, truth: np.ndarray) -> float:
        """Minus the log-likelihood of one piece of evidence, at its own best weight and bias."""
        weight, bias = self.weights([evidence], [self.flat_prior(evidence)], truth, 2.0)
        return self._loss([evidence], truth, np.append(weight, bias))[0]

    def dirichlet_weights(
        self, evidence: Sequence[np.ndarray], counts: np.ndarray, truth: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The same, under a Dirichlet prior on each piece's share of the whole weight.

        With few bags, no piece's share then falls to zero or rises to one by chance.
        """
        n, sizes = len(evidence), np.sqrt(np.mean(np.square(evidence), (1, 2))) / self.unit + 1e-4

        def cost(values: np.ndarray) -> tuple[float, np.ndarray]:
            weights, bias = np.exp(values[:n]), values[n:]
            scales = np.append(weights / sizes, np.full(len(bias), self.unit))
            loss, gradient = self._loss(evidence, truth, scales * np.append(np.ones(n), bias))
            # The last term keeps the whole weight above zero, so a weak signal still ranks bags.
            prior = counts @ log_softmax(values[:n]) + np.log(weights.sum())
            penalty = (weights @ weights / 3**2 + bias @ bias / 2**2) / 2
            of_prior = weights**2 / 3**2 - counts + (counts.sum() - 1) * weights / weights.sum()
            return loss - prior + penalty, gradient * scales + np.append(of_prior, bias / 2**2)

        start = np.append(np.full(n, -2.0), np.zeros(len(self.prior_output)))
        best = minimize(cost, start, jac=True, bounds=[(-20, 20)] * len(start)).x
        return np.exp(best[:n]) / sizes, self.unit * best[n:]

    def _loss(
        self, evidence: Sequence[np.ndarray], truth: np.ndarray, values: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """With its gradient. ``values`` are a weight for each piece of evidence, and a bias."""
        n = len(evidence)
        outputs = self.prior_output + np.tensordot(values[:n], evidence, 1) + values[n:]
        gradient = self.target.gradient(outputs, truth)
        return self.target.negative_log_likelihood(outputs, truth), np.append(
            np.tensordot(evidence, gradient), gradient.sum(0)
        )

    def class_mixing(
        self, evidence: np.ndarray, total: np.ndarray, truth: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """A matrix for ``evidence``, and a bias, that improve on ``total``.

        With many classes, evidence for one may speak for its neighbours, as with age groups.
        """
        inputs = np.column_stack([evidence, np.ones(len(evidence))])
        mixing = MIXING * len(truth) / (len(truth) + BAGS_FOR_HALF_MIXING)
        deviations = np.append(mixing / (evidence.std(0) + 1e-4), 2.0)[:, None]

        def loss(matrix: np.ndarray) -> tuple[float, np.ndarray]:
            outputs, target = self.prior_output + total + inputs @ matrix, self.target
            gradient = inputs.T @ target.gradient(outputs, truth)
            return target.negative_log_likelihood(outputs, truth), gradient

        matrix = posterior_mode(loss, np.zeros((len(deviations), total.shape[1])), deviations)
        return matrix[:-1], matrix[-1]


def shift_for_macro_f1(logits: np.ndarray) -> np.ndarray:
    """What to add to calibrated logits, so that the likeliest class gives the best macro-F1.

    Without it a rare class is never named, and on a weak signal one class takes every bag. The
    score is the one that the probabilities expect, which is far steadier than a count of hits.
    """
    probabilities, (n_bags, n_classes) = softmax(logits, -1), logits.shape
    shift = np.zeros(n_classes)
    for label in np.tile(np.argsort(probabilities.sum(0)), 3 if n_classes > 1 else 0):
        is_label = np.arange(n_classes) == label
        others = np.where(is_label, -np.inf, logits + shift)
        leads = logits[:, label] + shift[label] - others.max(1)
        order = np.argsort(-leads)
        leads, chances, rivals = (
            leads[order],
            probabilities[order],
            np.eye(n_classes)[others.argmax(1)[order]],
        )
        # Row j: this class takes its j likeliest bags, and the others go to their rivals.
        moves = np.vstack([rivals.sum(0), is_label - rivals]).cumsum(0)
        hits = np.vstack([(rivals * chances).sum(0), (is_label - rivals) * chances]).cumsum(0)
        expected = (2 * hits / (moves + chances.sum(0) + 1e-12)).mean(1)
        cuts = 1 + np.flatnonzero(leads[:-1] - leads[1:] > 1e-9)
        best = max(cuts, key=expected.__getitem__, default=0)
        if expected[best] > expected[(leads > 0).sum()] + WORTH_A_SHIFT and 0 < best < n_bags:
            shift[label] -= leads[best - 1 : best + 1].mean()
    return shift
