"""A part for rare witnesses: a bag counts by the few passages that stand out.

Each passage gets a linear score ``s``. A bag's evidence is ``log mean softplus(s - threshold)``,
which is a mean at a low threshold and nearly a maximum at a high one.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy import linalg
from scipy.special import expit, exprel

from lightning_mil.bags import BagSet
from lightning_mil.blend.part import PRIOR_COUNT, CrossFitted
from lightning_mil.neutral.swaps import damped
from lightning_mil.posterior import posterior_mode
from lightning_mil.targets import Target
from lightning_mil.verdicts.scorer import FeatureSpace, Scorer, features_of

FOLDS, MOST_CLASSES = 5, 12
LEAST_MASS = 1e-6
LOWEST_THRESHOLD = 4.0  # in training. Lower ones do not find 2 texts in 100
THRESHOLD_SHIFTS = np.array([-4.0, -2.0, 0.0, 2.0, 4.0])  # the higher, the rarer the witnesses
PENALTY, FIRST_STEP, MOMENTUM = 0.3, 3.0, 0.8
BAGS_IN_A_STEP, FEWEST_STEPS, PASSES = 32, 48, 3
LARGEST_BAG = 2048  # passages of one bag in a step
READOUT_DEVIATIONS = np.array([1.0, 0.3, 3.0])  # of the evidence's slope, the size's, and the bias


@dataclass(frozen=True, eq=False)
class WitnessPart:
    """It has a scorer for each fold and side: a class, or the high or the low end of a number."""

    reads_selection: ClassVar[bool] = False
    prior_count: ClassVar[float] = PRIOR_COUNT
    scorer: Scorer  # less the thresholds
    centres: np.ndarray  # (scorers,): the mean evidence of the training bags
    matrix: np.ndarray  # (scorers, outputs)
    size_slopes: np.ndarray  # (outputs,)
    log_sizes: np.ndarray  # the least, the mean and the largest of the training bags

    def outputs(self, bags: BagSet) -> np.ndarray:
        evidence = _evidence(bags, self.scorer.logits(bags)) - self.centres
        return np.asarray(evidence @ self.matrix + self._of_size(bags))

    def shares(self, bags: BagSet) -> np.ndarray:
        """A passage's share of the logarithm follows its mass, against that of a mean passage."""
        scores = self.scorer.logits(bags)
        secants = 1 / exprel(_evidence(bags, scores) - self.centres)
        of_scorers = (_masses(scores) / np.exp(self.centres) - 1) * secants[bags.owners]
        totals = of_scorers @ self.matrix + self._of_size(bags)[bags.owners]
        return np.asarray(totals / bags.sizes[bags.owners, None])

    def arrays(self) -> dict[str, Any]:
        return vars(self.scorer) | {k: v for k, v in vars(self).items() if k != "scorer"}

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "WitnessPart":
        weights, bias, unit_length = map(arrays.pop, ("weights", "bias", "unit_length"))
        return cls(Scorer(weights, bias, bool(unit_length)), **arrays)

    def _of_size(self, bags: BagSet) -> np.ndarray:
        least, mean, largest = self.log_sizes
        return np.outer(np.log(bags.sizes).clip(least, largest) - mean, self.size_slopes)


def fit_witnesses(train: BagSet, target: Target, unit_length: bool) -> CrossFitted | None:
    """None for too many classes, or too few people. ``train`` is in passages."""
    n_folds = min(FOLDS, len(set(train.groups)))
    if n_folds < 2 or target.n_outputs > MOST_CLASSES:
        return None
    folds = train.folds(target.strata(train.targets), n_folds, seed=0)
    sides, to_outputs = _sides(target, train.targets)
    truth = np.tile(sides, n_folds)
    weights = np.repeat(folds[:, None] != np.arange(n_folds), sides.shape[1], 1) * 1.0
    if target.labels:  # each scorer balances its two kinds of bags
        shares = ((weights * truth).sum(0) / weights.sum(0)).clip(1e-3, 1 - 1e-3)
        weights *= (truth / shares + (1 - truth) / (1 - shares)) / 2
    scorer = _fit_scorers(train, truth, weights, unit_length)

    # How rare each side's witnesses are, and what they are worth, is learned out of fold.
    scores, bags, log_sizes = scorer.logits(train), np.arange(len(train)), np.log(train.sizes)
    evidence = np.stack([_evidence(train, scores - shift) for shift in THRESHOLD_SHIFTS], 1)
    evidence = evidence.reshape(len(train), len(THRESHOLD_SHIFTS), n_folds, -1)
    centres, sizes = evidence.mean(0), log_sizes - log_sizes.mean()
    held_out = (evidence - centres)[bags, :, folds]
    # The read-outs are cross-fitted too, or a weak signal would flatter itself. The last has all.
    learns_from = folds[:, None] != np.arange(n_folds + 1)
    shifts, slopes, size_slopes = _fit_readouts(held_out, sizes, sides, learns_from)

    def part(readouts: np.ndarray, matrix: np.ndarray, of_size: np.ndarray) -> WitnessPart:
        """``readouts`` says which of them each fold's scorers get."""
        chosen = shifts[readouts]
        bias = scorer.bias - THRESHOLD_SHIFTS[chosen].ravel()
        return WitnessPart(
            Scorer(scorer.weights, bias, unit_length),
            np.take_along_axis(centres, chosen[None], 0).ravel(),
            matrix,
            (of_size @ to_outputs).ravel(),
            np.array([log_sizes.min(), log_sizes.mean(), log_sizes.max()]),
        )

    blocks, each_fold = slopes[..., None] * to_outputs, np.arange(n_folds)
    # A new bag gets the mean of the folds' evidence. One failed fold would ruin a mean of weights.
    whole = part(np.full(n_folds, -1), np.tile(blocks[-1], (n_folds, 1)) / n_folds, size_slopes[-1])
    by_fold = part(each_fold, linalg.block_diag(*blocks[:-1]), size_slopes[:-1])
    of_sides = np.take_along_axis(held_out, shifts[folds, None], 1)[:, 0] * slopes[folds]
    outputs = (of_sides + sizes[:, None] * size_slopes[folds]) @ to_outputs
    return CrossFitted(whole, outputs, by_fold, folds)


def _masses(scores: np.ndarray) -> np.ndarray:
    return np.asarray(np.logaddexp(0, scores) + LEAST_MASS)


def _evidence(bags: BagSet, scores: np.ndarray) -> np.ndarray:
    return np.asarray(np.log(bags.sums(_masses(scores)) / bags.sizes[:, None]))


def _sides(target: Target, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How far each bag is of each side, from 0 to 1, and the matrix from sides to outputs."""
    if target.labels:
        return np.eye(target.n_outputs)[truth], np.eye(target.n_outputs)
    high = expit(2 * (truth - truth.mean()) / target.unit(truth))
    return np.column_stack([high, 1 - high]), np.array([[1.0], [-1.0]]) * target.unit(truth)


def _fit_scorers(
    train: BagSet, truth: np.ndarray, weights: np.ndarray, unit_length: bool
) -> Scorer:
    """One for each column, by normalised gradient steps. They share no state, so no label leaks.

    In each step, a bias and the slope of the bags' log size take up what those can explain.
    """
    threshold = max(LOWEST_THRESHOLD, np.log(np.median(train.sizes)))
    train, space = train.cut(LARGEST_BAG, seed=0), FeatureSpace.from_bags(train, unit_length, None)
    scale = (space.scale * _largest_deviation(train, space))[:, None]
    log_sizes = np.log(train.sizes)[:, None] - np.log(train.sizes).mean()
    slopes, velocity = np.zeros((2, len(scale), truth.shape[1]), np.float32)
    size_slopes, batches = np.zeros(truth.shape[1]), _batches(len(train))
    for step, chosen in enumerate(batches):
        bags, weight, sizes = train.subset(chosen), weights[chosen], log_sizes[chosen]
        features = features_of(bags, slice(None), unit_length)
        scores = features @ (slopes / scale) - space.mean @ (slopes / scale) - threshold
        evidence = _evidence(bags, scores)
        errors = _errors_after_bias(evidence + size_slopes * sizes, truth[chosen], weight)
        size_slopes -= (errors * sizes).sum(0) / ((weight * sizes**2).sum(0) + 10)
        by_mass = errors / (np.exp(evidence) * bags.sizes[:, None]) * len(train) / len(bags)
        by_score = (expit(scores) * by_mass[bags.owners]).astype(np.float32)
        gradient = ((by_score.T @ features).T - np.outer(space.mean, by_score.sum(0))) / scale
        gradient = damped(space.damping, gradient) + 2 * PENALTY * slopes
        direction = gradient / (np.linalg.norm(gradient, axis=0) + 1e-12)
        velocity += (1 - MOMENTUM) * (direction - velocity)
        slopes -= FIRST_STEP * (1 - step / len(batches)) * velocity
    return Scorer(slopes / scale, -space.mean @ (slopes / scale) - threshold, unit_length)


def _largest_deviation(train: BagSet, space: FeatureSpace) -> np.float32:
    """Of the standardised features in any direction, by power iteration."""
    spaced = slice(None, None, -(-len(train.rows) // LARGEST_BAG))
    sample = (features_of(train, spaced, space.unit_length) - space.mean) / space.scale
    direction = np.ones(sample.shape[1], np.float32)
    for _ in range(10):
        direction = (
            sample @ (direction / (np.linalg.norm(direction) + 1e-12)) @ sample / len(sample)
        )
    return np.float32(max(np.linalg.norm(direction) ** 0.5, 1e-6))


def _batches(n_bags: int) -> list[np.ndarray]:
    per_pass, random = -(-n_bags // BAGS_IN_A_STEP), np.random.default_rng(0)
    orders = (random.permutation(n_bags) for _ in range(max(PASSES, -(-FEWEST_STEPS // per_pass))))
    return [batch for order in orders for batch in np.array_split(order, per_pass)]


def _errors_after_bias(logits: np.ndarray, truth: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weighted log loss's gradient, once Newton's steps have set each column's bias."""
    totals = weights.sum(0) + 1e-9
    logits = logits - (weights * logits).sum(0) / totals
    for _ in range(2):
        p = expit(logits)
        logits -= (weights * (p - truth)).sum(0) / ((weights * p * (1 - p)).sum(0) + 1)
    errors = weights * (expit(logits) - truth)
    return np.asarray(errors - weights * errors.sum(0) / totals)


def _fit_readouts(
    evidence: np.ndarray, log_sizes: np.ndarray, sides: np.ndarray, learns_from: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each column of ``learns_from`` and each side: the best shift, and its two slopes.

    ``evidence`` is ``(bags, shifts, sides)``. All the logistic regressions are fitted at once.
    """
    evidence, sizes = evidence[:, None], log_sizes[:, None, None, None]
    truth, counts = sides[:, None, None], learns_from[..., None, None]

    def losses_and_errors(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        logits = values[0] * evidence + values[1] * sizes + values[2]
        losses = counts * (np.logaddexp(0, logits) - truth * logits)
        return losses.sum(0), counts * (expit(logits) - truth)

    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        losses, errors = losses_and_errors(values)
        return losses.sum(), np.stack([(errors * each).sum(0) for each in (evidence, sizes, 1)])

    means = np.zeros((3, learns_from.shape[1], *evidence.shape[2:]))
    deviations = READOUT_DEVIATIONS[:, None, None, None]
    lowest = means + np.array([0, -np.inf, -np.inf])[:, None, None, None]
    values = posterior_mode(loss, means, deviations, lowest, ftol=1e-7)
    costs = losses_and_errors(values)[0] + ((values / deviations) ** 2).sum(0) / 2
    best = costs.argmin(1)
    slopes, size_slopes, _ = np.take_along_axis(values, best[None, :, None], 2)[:, :, 0]
    return best, slopes, size_slopes
