"""95% intervals of scores and gains that hold on few people, repeated measures and pooled folds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightning_mil.evaluation.bootstrap import Bootstrap, ScoredBags
from lightning_mil.targets import Target

__all__ = ["Score", "ScoredBags", "gain_interval", "gained", "interval", "scored"]

LIMITS = {"r2": (-np.inf, 1.0), "pearson_r": (-1.0, 1.0), "mae": (0.0, np.inf)}  # or else 0 and 1


class Score(NamedTuple):
    """A score or a gain, and its interval."""

    score: float
    low: float
    high: float

    def named(self, key: str) -> dict[str, float]:
        return {key: self.score, f"{key}_low": self.low, f"{key}_high": self.high}


def scored(target: Target, metric: str, tested: ScoredBags) -> Score:
    return Score(_mean(target, metric, [tested]), *interval(target, metric, tested))


def gained(target: Target, ours: ScoredBags, theirs: ScoredBags) -> Score:
    """In the headline score."""
    first, second = (_mean(target, target.headline, [tested]) for tested in (ours, theirs))
    return Score(first - second, *gain_interval(target, [ours], [theirs]))


def interval(target: Target, metric: str, *tests: ScoredBags) -> tuple[float, float]:
    """The interval, over groups, of a metric's mean in one or more tests."""
    low, high = _interval(target, metric, tests)
    if metric in ("r2", "pearson_r") and any(tested.folds is not None for tested in tests):
        high = max(high, _interval(target, metric, [*map(_with_equal_training_means, tests)])[1])
    least, most = LIMITS.get(metric, (0.0, 1.0))
    return max(low, least), min(high, most)


def gain_interval(
    target: Target, ours: Sequence[ScoredBags], theirs: Sequence[ScoredBags]
) -> tuple[float, float]:
    """The interval of the mean gain in the headline score, over tests of the same bags."""
    first, second = (_mean(target, target.headline, tests) for tests in (ours, theirs))
    ends = Bootstrap(target, target.headline, ours, theirs).ends()
    widening = _widening(ours, max(first, second), min(first, second))
    low, high = _stretched(first - second, ends, widening)
    return (max(low, -1.0), min(high, 1.0)) if target.labels else (low, high)


def _mean(target: Target, metric: str, tests: Sequence[ScoredBags]) -> float:
    return float(np.mean([target.measure(metric, t.outputs, t.truth) for t in tests]))


def _interval(target: Target, metric: str, tests: Sequence[ScoredBags]) -> tuple[float, float]:
    value, bootstrap = _mean(target, metric, tests), Bootstrap(target, metric, tests)
    ends = [*bootstrap.ends()]
    if metric == "mae":  # the labels' own spread outweighs what the folds share
        return _stretched(value, ends, 1.0)
    if metric == "pearson_r":  # on few bags, Fisher's interval is the wider
        n_bags = max(bootstrap.n_groups, *(len(tested.truth) for tested in tests))
        reach = 1.96 / np.sqrt(max(n_bags - 3, 1e-6)) * np.array([-1, 1])
        ends += [*np.tanh(np.arctanh(np.clip(value, -0.999999, 0.999999)) + reach)]
    chance = 0.5 if metric == "auroc" else target.chance(tests[0].truth)
    return _stretched(value, ends, _widening(tests, value, chance))


def _widening(tests: Sequence[ScoredBags], score: float, base: float) -> float:
    """For tests whose people trained each other's models, which a bootstrap cannot see.

    Two people who are alike by luck each help to predict the other, so that luck counts twice. It
    doubles the variance of a score that is all luck, and matters less on the way from there to 1.
    """
    is_pooled = any(tested.folds is not None for tested in tests)
    if not is_pooled and len({frozenset(tested.groups) for tested in tests}) == 1:
        return 1.0
    return float(np.sqrt(2 - np.clip((score - base) / max(1 - base, 1e-12), 0, 1)))


def _stretched(value: float, ends: Sequence[float], widening: float) -> tuple[float, float]:
    low, high = (value + widening * (end - value) for end in (min(value, *ends), max(value, *ends)))
    return float(low), float(high)


def _with_equal_training_means(tested: ScoredBags) -> ScoredBags:
    """As if every fold's model had been trained on labels with the same mean.

    A fold of high labels leaves a low mean to train on, which biases a weak pooled score down.
    """
    if tested.folds is None or not np.ptp(tested.folds):
        return tested
    centred = tested.truth - tested.truth.mean()
    totals, sizes = (np.bincount(tested.folds, terms)[tested.folds] for terms in (centred, None))
    return tested._replace(outputs=tested.outputs + (totals / (len(centred) - sizes))[:, None])
