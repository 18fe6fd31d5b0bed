"""A logistic regression of single texts, from a description and from verdicts."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch.nn.functional as F
from scipy.special import expit

from lightning_mil.bags import BagSet, offsets_of
from lightning_mil.neutral.swaps import damped
from lightning_mil.posterior import posterior_mode
from lightning_mil.verdicts.judge.weighing import soft_answers
from lightning_mil.verdicts.pool import Pool

INSTANCES_AT_ONCE, INSTANCES_TO_MEASURE = 2048, 8192
# Priors, in logits for each standard deviation of the pool's texts.
FEATURES_DEVIATION = 2.0
DESCRIPTION_MEAN, DESCRIPTION_DEVIATION = 0.5, 0.5
BIAS_MEAN, BIAS_DEVIATION = -3.0, 3.0
# The shares that are expected, so that no single one can bend the model. A guess is a language
# model's, or that an unread text is harmless.
WRONG_VERDICTS, WRONG_GUESSES = 0.02, 0.06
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


@dataclass(frozen=True, eq=False)
class AnsweredScorer(Scorer):
    """A reviewer's answer on a passage stands in place of its score."""

    answered_keys: np.ndarray  # sorted
    answered_logits: np.ndarray

    def logits(self, bags: BagSet) -> np.ndarray:
        keys, logits = answer_keys(bags), super().logits(bags)
        is_answered = np.isin(keys, self.answered_keys)
        logits[is_answered] = self.answered_logits[
            self.answered_keys.searchsorted(keys[is_answered]), None
        ]
        return logits


def answer_keys(bags: BagSet) -> np.ndarray:
    """A hash of each passage and its author. The same words of another are no answer."""
    return np.asarray(bags.keys[bags.rows] ^ bags.person_keys[bags.owners])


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


class Examples(NamedTuple):
    """What a scorer learns from. Each is of the sought kind if any of its passages is."""

    inputs: np.ndarray  # (passages, features), standardised
    sizes: np.ndarray  # in passages
    shares: np.ndarray  # of yes
    weights: np.ndarray
    texts: np.ndarray  # the pool's text that decides its fold
    is_checked: np.ndarray  # whether people have judged it

    @classmethod
    def from_pool(cls, pool: Pool, space: FeatureSpace) -> "Examples":
        def some(bags: BagSet, places: np.ndarray, *values: Any) -> Examples:
            passages = bags.subset(places).in_passages
            each = (np.broadcast_to(value, len(places)) for value in values)
            return cls(space.standardised(passages), passages.sizes, *each)

        parts = []
        for source in filter(None, (pool, pool.earlier)):
            judged, (guessed, *soft) = source.judged, soft_answers(source)
            weights = np.sqrt(source.n_reviewers[judged])  # reviewers err on the same texts
            shares = source.verdicts[judged]
            parts.append(some(source.texts, judged, shares, weights, judged % len(pool), True))
            parts.append(some(source.texts, guessed, *soft, guessed % len(pool), False))
        bags = np.flatnonzero(pool.bag_verdicts >= 0)
        parts.append(
            some(pool.bags, bags, pool.bag_verdicts[bags], 1.0, pool.first_texts[bags], True)
        )
        if any(len(part.sizes) for part in parts):
            unread = np.flatnonzero(~pool.with_copies(np.flatnonzero(pool.is_read)))
            # By their hashes, so that the choice depends on no seed and on no order of the rows.
            unread = unread[np.argsort(pool.texts.bag_keys[unread], kind="stable")[:UNREAD_TEXTS]]
            parts.append(some(pool.texts, unread, 0.0, UNREAD_WEIGHT, unread, False))
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def subset(self, is_kept: np.ndarray) -> "Examples":
        return Examples(
            self.inputs[is_kept.repeat(self.sizes)], *(each[is_kept] for each in self[1:])
        )


def verdict_loss(
    sizes: np.ndarray,
    logits: np.ndarray,
    shares: np.ndarray,
    weights: np.ndarray,
    wrong: float | np.ndarray,
) -> tuple[float, np.ndarray]:
    """Minus the log-likelihood of verdicts on texts, and its gradient by their passages' logits.

    A text is of the sought kind if any of its passages is. A verdict is wrong by chance ``wrong``.
    """
    none = np.exp(-np.add.reduceat(np.logaddexp(0, logits), offsets_of(sizes)[:-1]))
    no, shares = wrong + (1 - 2 * wrong) * none, shares[:, None]
    by_total = (1 - 2 * wrong) * none * ((1 - shares) / no - shares / (1 - no))
    loss = -(weights * (shares * np.log1p(-no) + (1 - shares) * np.log(no))).sum()
    return float(loss), (weights * by_total).repeat(sizes, 0) * expit(logits)


def fit_scorers(
    examples: Examples, space: FeatureSpace, learns_from: np.ndarray, wrong_verdicts: float
) -> Scorer:
    """Several at once. ``learns_from`` is ``(texts, scorers)``, and marks the texts of each."""
    inputs, weights = examples.inputs, examples.weights[:, None] * learns_from[examples.texts]
    wrong = np.where(examples.is_checked, wrong_verdicts, WRONG_GUESSES)[:, None]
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
        total, by_logit = verdict_loss(examples.sizes, logits, examples.shares, weights, wrong)
        by_slope = (by_logit.T.astype(np.float32) @ inputs).T
        by_value = damped(space.damping, by_slope)
        return total, np.vstack([by_value, space.description @ by_slope, by_logit.sum(0)])

    if len(inputs):
        values = posterior_mode(loss, values, deviations, maxiter=100, ftol=1e-4)
    slopes, bias = unpacked(values)
    slopes = slopes / space.scale[:, None]
    return Scorer(slopes, bias - space.mean @ slopes, space.unit_length)
