"""People's out-of-fold scores, from which any operating point can be chosen."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.special import expit, logit

from lightning_mil.alerts.goal import ERROR_RATE, AlertGoal
from lightning_mil.alerts.running import LEAST_EVIDENCE, RunningScore
from lightning_mil.alerts.sample import Masses
from lightning_mil.errors import InputError

MOST_HARMLESS_ALERTED = 0.05  # by default, in streams like the training bags
DRIFT = 0.0015  # by default, the share of harmless people alerted in each further usual length
# By default. A model that alerts on nobody would never get a verdict to learn from.
FEWEST_ALERTED, FAINTEST_EVIDENCE = 0.025, 0.05
WIDEST_MARGIN = 1.0  # of a threshold over the next score below it, in log-odds
ORDERS, TEXTS_TO_JOIN, PEAKS_IN_TAIL, LEVELS = 5, 200_000, 20, 50


class Expected(NamedTuple):
    """Of streams like the calibration's, but for ``false_alarms``."""

    base_rate: float
    precision: float | None  # None if none of them is alerted
    low: float  # its 95% interval
    high: float
    recall: float
    harmless_alerted: float
    false_alarms: float  # in 1,000 texts of long harmless streams


class Tally(NamedTuple):
    """Alerts on the first bags of some order: on none, on one, on two and so on."""

    recall: np.ndarray
    harmless_alerted: np.ndarray
    # As in a plain sample that would be as sure of the precision.
    n_right: np.ndarray
    n_false: np.ndarray
    shift: float  # from the log-odds of those counts to those at the goal's base rate

    @classmethod
    def in_order(cls, goal: AlertGoal, masses: Masses, order: np.ndarray) -> "Tally":
        positive, harmless = (np.pad(each[:, order], ((0, 0), (1, 0))) for each in masses)
        right, false = positive.cumsum(1), harmless.cumsum(1)
        recall, harmless_alerted = ((each / each[:, -1:]).mean(0) for each in (right, false))
        totals, squares = (right + false).mean(0), ((positive + harmless) ** 2).mean(0).cumsum()
        rates = masses.base_rates
        if goal.base_rate:  # each scenario is then another way from it
            right = right * np.exp(logit(rates.mean()) - logit(rates))[:, None]
        with np.errstate(invalid="ignore", divide="ignore"):
            precisions = np.nan_to_num(right / (right + false))
            precision = precisions.mean(0)
            doubt = np.nan_to_num(precisions.var(0) / (precision * (1 - precision)))
            n_alerts = np.nan_to_num(1 / (squares / totals**2 + doubt))
        counts = (n_alerts * precision).round(9), (n_alerts * (1 - precision)).round(9)
        return cls(recall, harmless_alerted, *counts, goal.shift(rates.mean()))

    def subset(self, places: np.ndarray | int) -> "Tally":
        recall, harmless_alerted, n_right, n_false = (values[places] for values in self[:4])
        return Tally(recall, harmless_alerted, n_right, n_false, self.shift)

    @property
    def precision(self) -> np.ndarray:
        shares = self.n_right / np.maximum(self.n_right + self.n_false, 1e-9)
        return np.asarray(expit(logit(shares) + self.shift))

    def bounds(self, chance: float) -> tuple[np.ndarray, np.ndarray]:
        """Clopper and Pearson's. The precision lies beyond each by this chance."""
        low = np.nan_to_num(stats.beta.ppf(chance, self.n_right, self.n_false + 1))
        high = np.nan_to_num(stats.beta.isf(chance, self.n_right + 1, self.n_false), nan=1)
        return expit(logit(low) + self.shift), expit(logit(high) + self.shift)


@dataclass(frozen=True)
class Calibration:
    """Of the training bags or, with ``positive`` and ``harmless``, of a stream's people."""

    truth: np.ndarray  # (bags,): whether each is known to be positive
    early_peaks: np.ndarray  # each bag's highest value on its first texts
    burst_peaks: np.ndarray
    burst_levels: np.ndarray  # rising
    burst_rates: np.ndarray  # how often harmless streams reach each level, in one text
    n_harmless_texts: int
    people: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # hashes of the ids
    positive: np.ndarray = field(default_factory=lambda: np.zeros(0))  # as in ``Masses``
    harmless: np.ndarray = field(default_factory=lambda: np.zeros(0))

    @property
    def is_of_stream(self) -> bool:
        return bool(self.positive.size)

    @property
    def masses(self) -> Masses:
        if self.is_of_stream:
            return Masses(self.positive, self.harmless)
        return Masses.from_truth(self.truth)

    @property
    def base_rate(self) -> float:
        return float(self.masses.base_rates.mean())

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
        threshold = threshold_for(goal, peaks, self.masses, lowest)
        if not goal.precision:
            threshold = min(threshold, max(self._level_of_fewest(peaks), prior + FAINTEST_EVIDENCE))
        return threshold, max(limit, threshold - prior)

    def expected(self, goal: AlertGoal, threshold: float, limit: float) -> Expected:
        alerted = (self._early(goal) >= threshold) | (self.burst_peaks >= limit)
        tally = Tally.in_order(goal, self.masses, np.argsort(~alerted)).subset(alerted.sum())
        low, high = tally.bounds(0.025)
        return Expected(
            goal.base_rate or self.base_rate,
            float(tally.precision) if alerted.any() else None,
            float(low),
            float(high),
            float(tally.recall),
            float(tally.harmless_alerted),
            1000 * float(np.exp(np.interp(limit, self.burst_levels, np.log(self.burst_rates)))),
        )

    def peaks(self, goal: AlertGoal, threshold: float, limit: float) -> np.ndarray:
        """Each bag's highest logit at this operating point."""
        return np.asarray(np.maximum(self._early(goal), self.burst_peaks - limit + threshold))

    def _level_of_fewest(self, peaks: np.ndarray) -> float:
        """That which ``FEWEST_ALERTED`` of the people reach, or half as many as are positive."""
        order, (positive, harmless) = np.argsort(-peaks), self.masses
        counts = (positive + harmless).mean(0)[order].cumsum()
        share = min(FEWEST_ALERTED, self.base_rate / 2)
        return float(peaks[order[counts.searchsorted(share * counts[-1])]])

    def _early(self, goal: AlertGoal) -> np.ndarray:
        return self.early_peaks if goal.has_early_test else np.full(len(self.truth), -np.inf)


def threshold_for(
    goal: AlertGoal, peaks: np.ndarray, masses: Masses, lowest: float = -np.inf
) -> float:
    """That of the most recall at the goal's precision or, without one, of the best F1."""
    tried, counts = np.unique(-peaks, return_counts=True)
    # Place 0 alerts on nobody.
    levels, ends = np.r_[np.inf, -tried, -np.inf], np.append(0, counts.cumsum())
    tally = Tally.in_order(goal, masses, np.argsort(-peaks)).subset(ends)
    is_allowed = levels[:-1] >= lowest
    if goal.precision:
        bounds = tally.bounds(ERROR_RATE)[0] * is_allowed
        if bounds.max() < goal.precision:
            n_bags = (round(kind.sum(1).mean()) for kind in masses)
            raise InputError(
                f"{goal.shortfall(bounds.max(), *n_bags)} Ask for less, or bound the false alarms "
                "with --alert.false_alarms instead."
            )
        merits = tally.recall * (bounds >= goal.precision)
    else:
        is_allowed &= tally.harmless_alerted <= MOST_HARMLESS_ALERTED
        odds = np.exp(logit(goal.base_rate or masses.base_rates.mean()))
        merits = is_allowed * tally.recall / (tally.recall + tally.harmless_alerted / odds + 1)
    above, below = levels[merits.round(12).argmax() :][:2]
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
