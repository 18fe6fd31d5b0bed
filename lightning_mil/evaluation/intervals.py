"""95% intervals that hold on few bags too.

A plain bootstrap never draws a mistake that the sample lacks, so ten right answers would give
an interval of zero width. Here the groups get random weights (Rubin's Bayesian bootstrap), and
pseudo-bags join them: wrong ones for the lower end, and right ones for the upper. For a plain
share of right answers, that is the interval of Clopper and Pearson.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from lightning_mil.evaluation.metrics import WEIGHTED
from lightning_mil.targets import Target

RESAMPLES = 1000
RESAMPLES_AT_ONCE = 100
PSEUDO_BAG_WEIGHT = 0.5  # what each pseudo-bag is worth
FEW = 5000  # groups, whose weights are kept for the next interval
Weights = tuple[np.ndarray, np.ndarray]


class ScoredBags(NamedTuple):
    """One test of one model."""

    outputs: np.ndarray  # (draws, bags, outputs)
    truth: np.ndarray
    groups: np.ndarray

    def of(self, bags: np.ndarray) -> "ScoredBags":
        return ScoredBags(self.outputs[:, bags], self.truth[bags], self.groups[bags])


class Score(NamedTuple):
    """A score or a gain, and its interval."""

    score: float
    low: float
    high: float

    def named(self, key: str) -> dict[str, float]:
        return {key: self.score, f"{key}_low": self.low, f"{key}_high": self.high}


def scored(target: Target, metric: str, tested: ScoredBags) -> Score:
    value = target.measure(metric, tested.outputs, tested.truth)
    return Score(value, *interval(target, metric, tested))


def gained(target: Target, ours: ScoredBags, theirs: ScoredBags) -> Score:
    """In the headline score."""
    first, second = (target.measure(target.headline, t.outputs, t.truth) for t in (ours, theirs))
    return Score(first - second, *gain_interval(target, [ours], [theirs]))


def interval(target: Target, metric: str, *tests: ScoredBags) -> tuple[float, float]:
    """The interval, over groups, of a metric's mean in one or more tests."""
    if metric == "pearson_r":  # it has no unit, so the pseudo-bags must not give it one
        tests = tuple(map(_in_units_of_truth, tests))
    low, high = (
        _resample(
            target, metric, [(t, *target.pseudo_bags(t.outputs[0], t.truth, right)) for t in tests]
        )
        for right in (metric == "mae", metric != "mae")
    )
    value = float(np.mean([target.measure(metric, t.outputs, t.truth) for t in tests]))
    ends = [value, np.quantile(low, 0.025), np.quantile(high, 0.975)]
    if metric == "pearson_r":  # on few groups, Fisher's interval is the wider
        reach = 1.96 / np.sqrt(max(len({group for t in tests for group in t.groups}) - 3, 1e-6))
        ends += [
            *np.tanh(np.arctanh(np.clip(value, -0.999999, 0.999999)) + np.array([-reach, reach]))
        ]
    return float(min(ends)), float(max(ends))


def _in_units_of_truth(tested: ScoredBags) -> ScoredBags:
    outputs, truth = tested.outputs - tested.outputs.mean(), tested.truth
    scale = truth.std() / outputs.std() if np.ptp(outputs) else 0.0
    return tested._replace(outputs=truth.mean() + scale * outputs)


def gain_interval(
    target: Target, ours: Sequence[ScoredBags], theirs: Sequence[ScoredBags]
) -> tuple[float, float]:
    """The interval of the mean gain in the headline score, over tests of the same bags."""

    def least_gain(first: Sequence[ScoredBags], second: Sequence[ScoredBags]) -> float:
        erring, sound = [], []
        for one, other in zip(first, second, strict=True):
            worse, better, truth = target.adverse_pseudo_bags(
                one.outputs[0], other.outputs[0], one.truth
            )
            erring.append((one, worse, truth))
            sound.append((other, better, truth))
        scores = [_resample(target, target.headline, tests) for tests in (erring, sound)]
        return float(np.quantile(scores[0] - scores[1], 0.025))

    return least_gain(ours, theirs), -least_gain(theirs, ours)


def _resample(
    target: Target, metric: str, tests: Sequence[tuple[ScoredBags, np.ndarray, np.ndarray]]
) -> np.ndarray:
    """The mean score of tests, each with its pseudo-bags, under random weights."""
    # A group that several seeds test has one weight in all of them: it is still one person.
    groups = pd.Index(np.concatenate([tested.groups for tested, *_ in tests])).unique()
    places = [groups.get_indexer(tested.groups) for tested, *_ in tests]
    shape, chunks = (len(groups), len(tests[0][2]), RESAMPLES, RESAMPLES_AT_ONCE), []
    for of_groups, of_pseudo in _remembered(*shape) if len(groups) < FEW else _weights(*shape):
        scores = []
        for own, (tested, outputs, truth) in zip(places, tests, strict=True):
            # A pseudo-bag stands for a group, and folds share it out between them.
            counts = np.bincount(own)
            size = counts[own].mean() * np.count_nonzero(counts) / len(groups)
            weights = np.hstack([of_groups.take(own, 1), size * of_pseudo + 1e-12])
            both = np.concatenate([tested.truth, truth])
            draws = [
                WEIGHTED[metric](weights, np.vstack([d, outputs]), both) for d in tested.outputs
            ]
            scores.append(np.mean(draws, 0))
        chunks.append(np.mean(scores, 0))
    return np.concatenate(chunks)


def _weights(n_groups: int, n_pseudo: int, total: int, at_once: int) -> Iterator[Weights]:
    random = np.random.default_rng(0)
    for _ in range(total // at_once):
        of_groups = random.exponential(size=(at_once, n_groups))
        yield of_groups, random.gamma(PSEUDO_BAG_WEIGHT, size=(at_once, n_pseudo))


@lru_cache(1)
def _remembered(*shape: int) -> list[Weights]:
    return list(_weights(*shape))
