"""A logistic regression of single texts, from a description and from verdicts."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch.nn.functional as F
from scipy.special import expit

from lightning_mil.bags import BagSet
from lightning_mil.neutral.swaps import damped
from lightning_mil.posterior import posterior_mode
from lightning_mil.verdicts.pool import Pool

INSTANCES_AT_ONCE, INSTANCES_TO_MEASURE = 2048, 8192
# Priors, in logits for each standard deviation of the pool's texts.
FEATURES_DEVIATION = 2.0
DESCRIPTION_MEAN, DESCRIPTION_DEVIATION = 0.5, 0.5
BIAS_MEAN, BIAS_DEVIATION = -3.0, 3.0
WRONG_VERDICTS = 0.06  # the share that is expected, so that no single one can bend the model
UNREAD_TEXTS, UNREAD_WEIGHT = 500, 0.1  # random unread texts count a little, as harmless


def features_of(bags: BagSet, instances: np.ndarray | slice, unit_length: bool) -> np.ndarray:
    """The length of a transformer's embedding mostly tells how short the text is."""
    features = bags.instance_features(instances)
    return (F.normalize(features) if unit_length else features).numpy()


@dataclass(frozen=True, eq=False)
class Scorer:
    """Each passage's log-odds of being of the kind that is sought."""

    weights: np.ndarray  # (features, scorers): there may be several, side by side
    bias: np.ndarray  # (scorers,)
    unit_length: bool

    def logits(self, bags: BagSet) -> np.ndarray:
        """``(passages, scorers)``."""
        weights, logits = (
            self.weights.astype(np.float32),
            np.empty((len(bags.rows), len(self.bias))),
        )
        for start in range(0, len(bags.rows), INSTANCES_AT_ONCE):
            chunk = slice(start, start + INSTANCES_AT_ONCE)
            logits[chunk] = features_of(bags, chunk, self.unit_length) @ weights
        return np.asarray(logits + self.bias)

    def some(self, places: slice) -> "Scorer":
        return Scorer(self.weights[:, places], self.bias[places], self.unit_length)

    def rescaled(self, slope: float, shift: float) -> "Scorer":
        return Scorer(slope * self.weights, slope * self.bias + shift, self.unit_length)


def noisy_or(bags: BagSet, logits: np.ndarray) -> np.ndarray:
    """The log-odds that any passage of each bag is of the sought kind."""
    total = bags.sums(np.logaddexp(0, logits.clip(min=-50)))
    return np.asarray(total + np.log(-np.expm1(-total)))


class FeatureSpace(NamedTuple):
    """Standardised features, as measured on a pool. It knows no verdict."""

    mean: np.ndarray
    scale: np.ndarray
    unit_length: bool
    description: np.ndarray  # weights that give the standardised likeness to it, or zeros
    damping: np.ndarray  # of the directions in which neutral terms move a text

    @classmethod
    def from_bags(
        cls, bags: BagSet, unit_length: bool, description: np.ndarray | None
    ) -> "FeatureSpace":
        spaced = slice(None, None, -(-len(bags.rows) // INSTANCES_TO_MEASURE))
        sample = features_of(bags, spaced, unit_length)
        mean, deviation = sample.mean(0), sample.std(0)
        scale, weights = np.where(deviation > 1e-6, deviation, 1), np.zeros_like(mean)
        damping = np.zeros((len(mean), 0), np.float32)
        if bags.swaps:
            damping = bags.swaps.damping(F.normalize(bags.swaps.features).numpy() / scale)
        if description is not None:
            # Only the last layer was trained to tell what a text is about.
            direction = description.astype(np.float32) / np.linalg.norm(description.astype(float))
            direction[: sum(bags.layer_widths[:-1])] = 0
            weights = damped(damping, direction * scale)
            weights /= max((sample @ (weights / scale)).std(), 1e-6)
        return cls(mean, scale, unit_length, weights, damping)

    def standardised(self, bags: BagSet) -> np.ndarray:
        features = features_of(bags, slice(None), self.unit_length)
        return np.asarray((features - self.mean) / self.scale)


def verdict_loss(
    texts: BagSet, logits: np.ndarray, is_yes: np.ndarray, weights: np.ndarray, wrong: float
) -> tuple[float, np.ndarray]:
    """Minus the log-likelihood of verdicts on texts, and its gradient by their passages' logits.

    A text is of the sought kind if any of its passages is. A verdict is wrong by chance ``wrong``.
    """
    none = np.exp(-texts.sums(np.logaddexp(0, logits)))
    signs = np.where(is_yes, -1, 1)[:, None] * (1 - 2 * wrong)
    likelihood = 0.5 + signs * (none - 0.5)
    gradient = (weights * signs * none / likelihood)[texts.owners] * expit(logits)
    return float(-(weights * np.log(likelihood)).sum()), gradient


def fit_scorers(pool: Pool, space: FeatureSpace, learns_from: np.ndarray) -> Scorer:
    """Several at once. ``learns_from`` is ``(texts, scorers)``, and marks the texts of each."""
    unread = np.flatnonzero(~pool.with_copies(judged := pool.judged))
    # By their hashes, so that the choice depends on no seed and on no order of the rows.
    unread = unread[np.argsort(pool.texts.bag_keys[unread], kind="stable")[:UNREAD_TEXTS]]
    used = np.append(judged, unread if len(judged) else judged)
    weights = np.where(np.arange(len(used)) < len(judged), 1.0, UNREAD_WEIGHT)[:, None]
    weights = weights * learns_from[used]
    texts, is_yes = pool.passages_of(used), pool.verdicts[used] == 1
    width, ones = len(space.mean), np.ones(learns_from.shape[1])
    # A row for each feature, then for the description and for the bias.
    values = np.outer(np.r_[np.zeros(width), DESCRIPTION_MEAN, BIAS_MEAN], ones)
    of_features = np.full(width, FEATURES_DEVIATION / np.sqrt(width))
    deviations = np.r_[of_features, DESCRIPTION_DEVIATION, BIAS_DEVIATION][:, None]

    def unpacked(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        slopes = damped(space.damping, values[:-2])
        return slopes + space.description[:, None] * values[-2], values[-1]

    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        slopes, bias = unpacked(values)
        logits = inputs @ slopes.astype(np.float32) + bias
        total, by_logit = verdict_loss(texts, logits, is_yes, weights, WRONG_VERDICTS)
        by_slope = (by_logit.T.astype(np.float32) @ inputs).T
        by_value = damped(space.damping, by_slope)
        return total, np.vstack([by_value, space.description @ by_slope, by_logit.sum(0)])

    if len(used):
        inputs = space.standardised(texts)
        values = posterior_mode(loss, values, deviations, maxiter=100, ftol=1e-6)
    slopes, bias = unpacked(values)
    slopes = slopes / space.scale[:, None]
    return Scorer(slopes, bias - space.mean @ slopes, space.unit_length)
