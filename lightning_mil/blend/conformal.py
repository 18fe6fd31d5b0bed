"""Intervals round predicted numbers, from the errors on held-out bags."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats

from lightning_mil.bags import BagSet

SLACK = 0.03


@dataclass(frozen=True)
class Conformal:
    """The ``ranked_errors`` of the language alone and, with controls, of both."""

    language: np.ndarray
    both: np.ndarray | None = None

    @classmethod
    def fit(cls, bags: BagSet, language: np.ndarray, both: np.ndarray | None) -> "Conformal":
        return cls(*(ranked_errors(bags, own) for own in (language, both) if own is not None))

    def margin(self, level: float, is_controlled: bool) -> float:
        both = self.both if is_controlled else None
        return margin(self.language if both is None else both, level)

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: errors for name, errors in vars(self).items() if errors is not None}


def ranked_errors(bags: BagSet, outputs: np.ndarray) -> np.ndarray:
    """Two rows: the errors in rising order, and the share of new people that each would cover.

    A group counts once, however many bags it has, and the new person counts too.
    """
    errors, groups = np.abs(outputs[:, 0] - bags.targets), pd.factorize(bags.groups)[0]
    order = errors.argsort()
    covered = (1 / np.bincount(groups))[groups[order]].cumsum() / (groups.max() + 2)
    return np.stack([errors[order], covered])


def margin(ranked: np.ndarray, level: float) -> float:
    """Half the interval's width. It is infinite if there were too few groups for that level.

    The plain conformal rank covers ``level`` on average over samples, and far less after an unlucky
    small one. So it is raised, if need be, until 19 samples in 20 fall short by ``SLACK`` at most.
    """
    errors, covered = ranked
    n_groups = round(covered[-1] / (1 - covered[-1]))
    sure = min(stats.binom.ppf(0.95, n_groups, max(level - SLACK, 0)) + 1, n_groups)
    place = covered.searchsorted(max(level, sure / (n_groups + 1)) - 1e-9)
    return float(np.append(errors, np.inf)[place])
