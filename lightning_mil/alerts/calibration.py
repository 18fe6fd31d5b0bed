"""The training bags' out-of-fold scores, from which any operating point can be chosen."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from lightning_mil.alerts.goal import AlertGoal
from lightning_mil.alerts.running import LEAST_EVIDENCE, RunningScore
from lightning_mil.errors import InputError

MOST_HARMLESS_ALERTED = 0.05  # by default, in streams like the training bags
DRIFT = 0.0015  # by default, the share of harmless people alerted in each further usual length
WIDEST_MARGIN = 1.0  # of a threshold over the next score below it, in log-odds
ORDERS, TEXTS_TO_JOIN, PEAKS_IN_TAIL, LEVELS = 5, 200_000, 20, 50


class Expected(NamedTuple):
    """Of streams like the training bags, but for ``false_alarms``."""

    base_rate: float
    precision: float | None  # None if no training bag is alerted
    low: float  # its 95% interval
    high: float
    recall: float
    harmless_alerted: float
    false_alarms: float  # in 1,000 texts of long harmless streams


@dataclass(frozen=True)
class Calibration:
    truth: np.ndarray  # (bags,)
    early_peaks: np.ndarray  # each bag's highest value on its first texts
    burst_peaks: np.ndarray
    burst_levels: np.ndarray  # rising
    burst_rates: np.ndarray  # how often harmless streams reach each level, in one text
    n_harmless_texts: int
    people: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # hashes of the ids

    def thresholds(self, goal: AlertGoal, running: RunningScore) -> tuple[float, float]:
        """That of the score, and the least burst that alerts by itself."""
        rate = goal.false_alarms / 1000 if goal.false_alarms else DRIFT / running.usual_length
        level = np.interp(-np.log(rate), -np.log(self.burst_rates), self.burst_levels)
        if rate * self.n_harmless_texts < 1:  # too few to show that one text by itself is so rare
            level = max(level, running.ceiling - running.allowance + LEAST_EVIDENCE)
        limit, prior = max(float(level), LEAST_EVIDENCE), running.prior
        lowest = prior + (limit if goal.false_alarms else LEAST_EVIDENCE)
        if goal.false_alarms and not goal.precision:
            return lowest, limit
        of_bursts = np.where(self.burst_peaks >= limit, prior + self.burst_peaks, -np.inf)
        peaks = np.maximum(self._early(goal), of_bursts)
        threshold = threshold_for(goal, peaks, self.truth, lowest)
        return threshold, max(limit, threshold - prior)

    def expected(self, goal: AlertGoal, threshold: float, limit: float) -> Expected:
        truth, alerted = self.truth, (self._early(goal) >= threshold) | (self.burst_peaks >= limit)
        right, false = (alerted & truth).sum(), (alerted & ~truth).sum()
        shift = goal.shift(truth)
        return Expected(
            goal.base_rate or float(truth.mean()),
            float(expit(logit(right / (right + false)) + shift)) if alerted.any() else None,
            float(goal.least_precision(right, false, truth, 0.025)),
            float(goal.least_precision(right + 1, false - 1, truth, 0.975)) if false else 1.0,
            float(alerted[truth].mean()),
            float(alerted[~truth].mean()),
            1000 * float(np.exp(np.interp(limit, self.burst_levels, np.log(self.burst_rates)))),
        )

    def peaks(self, goal: AlertGoal, threshold: float, limit: float) -> np.ndarray:
        """Each bag's highest logit at this operating point."""
        return np.maximum(self._early(goal), self.burst_peaks - limit + threshold)

    def _early(self, goal: AlertGoal) -> np.ndarray:
        return self.early_peaks if goal.has_early_test else np.full(len(self.truth), -np.inf)


def threshold_for(
    goal: AlertGoal, peaks: np.ndarray, truth: np.ndarray, lowest: float = -np.inf
) -> float:
    """That of the most recall at the goal's precision or, without one, of the best F1."""
    tried, kinds, counts = np.unique(-peaks, return_inverse=True, return_counts=True)
    # Place 0 alerts on nobody.
    levels = np.r_[np.inf, -tried, -np.inf]
    right = np.append(0, np.bincount(kinds, truth).cumsum())
    false = np.append(0, counts.cumsum()) - right
    is_allowed = levels[:-1] >= lowest
    if goal.precision:
        bounds = goal.least_precision(right, false, truth) * is_allowed
        if bounds.max() < goal.precision:
            raise InputError(
                f"{goal.shortfall(bounds.max(), truth)} Ask for less, or bound the false alarms "
                "with --alert.false_alarms instead."
            )
        merits = right * (bounds >= goal.precision)
    else:
        is_allowed &= false <= MOST_HARMLESS_ALERTED * (~truth).sum()
        merits = is_allowed * right / (right + false / np.exp(goal.shift(truth)) + truth.sum())
    above, below = levels[merits.argmax() :][:2]
    if below == -np.inf:  # nothing tells how much lower it could be
        return float(max(lowest, above - WIDEST_MARGIN) if above < np.inf else lowest)
    return float(max(below + min((above - below) / 2, WIDEST_MARGIN), lowest))


def burst_rates(harmless: list[np.ndarray], running: RunningScore) -> tuple[np.ndarray, np.ndarray]:
    """Levels of a burst, and how often a long harmless stream reaches each, in one text.

    The harmless bags are joined into one stream, in several orders. Rates too low to be counted
    there follow from the highest peaks: a likelihood ratio's tail is exponential.
    """
    random, n_texts = np.random.default_rng(0), sum(map(len, harmless))
    n_blocks = max(n_texts // running.horizon, 1)
    starts, peaks = np.arange(n_blocks) * running.horizon, []
    for _ in range(np.clip(TEXTS_TO_JOIN // n_texts, 1, ORDERS)):
        joined = np.concatenate([harmless[bag] for bag in random.permutation(len(harmless))])
        peaks += np.maximum.reduceat(running.bursts(joined), starts).tolist()
    shares = np.geomspace(0.99, min(PEAKS_IN_TAIL / n_blocks, 0.5), LEVELS)
    levels = np.quantile(peaks, 1 - shares) + 1e-9 * np.arange(LEVELS)
    rates = -np.log1p(-shares) * n_blocks / n_texts
    # In theory the tail's scale is 1. It is wider where some people always write near the line.
    scale, far = max(np.maximum(np.array(peaks) - levels[-1], 0).mean() / shares[-1], 1), 100
    return np.append(levels, levels[-1] + far * scale), np.append(rates, rates[-1] * np.exp(-far))
