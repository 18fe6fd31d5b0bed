"""Intervals round predicted numbers, from the errors on held-out bags."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from lightning_mil.bags import BagSet

SLACK = 0.03


class Margin(NamedTuple):
    """How far an interval reaches round a prediction, and the ends of the label's scale."""

    margin: float
    lowest: float = -np.inf
    highest: float = np.inf

    def columns(self, predictions: np.ndarray) -> dict[str, np.ndarray]:
        ends = {"low": predictions - self.margin, "high": predictions + self.margin}
        return {name: end.clip(self.lowest, self.highest) for name, end in ends.items()}


@dataclass(frozen=True)
class Conformal:
    """The ``ranked_errors`` of the language alone and, with controls, of both."""

    language: np.ndarray
    both: np.ndarray | None = None
    scale: np.ndarray | None = None  # its two ends

    @classmethod
    def fit(
        cls, train: BagSet, held_out: BagSet, language: np.ndarray, both: np.ndarray | None
    ) -> "Conformal":
        """``language`` and ``both`` are outputs on the ``held_out`` bags."""
        labels, groups = (
            np.concatenate(sides)
            for sides in ((train.targets, held_out.targets), (train.groups, held_out.groups))
        )
        return cls(
            ranked_errors(held_out, language),
            None if both is None else ranked_errors(held_out, both),
            scale_of(labels, groups),
        )

    def margin(self, level: float, is_controlled: bool) -> Margin:
        both = self.both if is_controlled else None
        reach = margin(self.language if both is None else both, level)
        # Too few people to measure the error have not shown where the scale ends either.
        is_bounded = self.scale is not None and np.isfinite(reach)
        return Margin(reach, *np.asarray(self.scale).tolist()) if is_bounded else Margin(reach)

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: array for name, array in vars(self).items() if array is not None}


def scale_of(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """An extreme label that several groups share ends the scale. Otherwise the next round number.

    So means of ratings from 1.2 to 4.8 give 1 to 5.
    """
    step = 10 ** np.floor(np.log10(np.ptp(labels) or 1))
    ends = []
    for extreme, outwards in ((labels.min(), np.floor), (labels.max(), np.ceil)):
        is_shared = len(set(groups[labels == extreme])) > 1
        ends.append(extreme if is_shared else step * outwards(round(extreme / step, 9)))
    return np.array([min(ends[0], labels.min()), max(ends[1], labels.max())], float)


def ranked_errors(bags: BagSet, outputs: np.ndarray) -> np.ndarray:
    """Two rows: the errors in rising order, and the share of new people's bags that each covers.

    Every group weighs the same, however many bags it has, and the new bag counts too. Errors that
    are worth ``n`` independent ones vouch for a share of ``n / (n + 1)`` at most.
    """
    errors, groups = np.abs(outputs[:, 0] - bags.targets), pd.factorize(bags.groups)[0]
    order, weights = errors.argsort(), 1 / np.bincount(groups)[groups] / (groups.max() + 1)
    covered = weights[order].cumsum() / (1 + weights @ weights)
    n = _effective_size(stats.rankdata(errors), groups, weights)
    return np.stack([errors[order], np.append(covered[:-1].clip(max=n / (n + 1)), n / (n + 1))])


def _effective_size(ranks: np.ndarray, groups: np.ndarray, weights: np.ndarray) -> int:
    """How many independent errors these are worth: one a group if its bags err alike, else more.

    The variance between groups is taken at its upper 95% limit, since few groups may hide it.
    """
    n_groups, centred = groups.max() + 1, ranks - weights @ ranks
    totals = np.bincount(groups, weights * centred)
    if n_groups < 2 or not np.ptp(ranks):
        return int(n_groups)
    of_mean = totals @ totals * n_groups / stats.chi2.ppf(0.05, n_groups - 1)
    size = weights @ centred**2 / max(of_mean, 1e-12)
    return round(float(np.clip(size, n_groups, 1 / (weights @ weights))))


def margin(ranked: np.ndarray, level: float) -> float:
    """Half the interval's width. It is infinite if there were too few errors for that level.

    The plain conformal rank covers ``level`` on average over samples, and far less after an unlucky
    small one. So it is raised, if need be, until 19 samples in 20 fall short by ``SLACK`` at most.
    """
    errors, covered = ranked
    n = round(covered[-1] / (1 - covered[-1]))
    sure = min(stats.binom.ppf(0.95, n, max(level - SLACK, 0)) + 1, n)
    place = covered.searchsorted(max(level, sure / (n + 1)) - 1e-9)
    return float(np.append(errors, np.inf)[place])
