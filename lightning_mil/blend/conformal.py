"""Intervals round predicted numbers, from the errors on held-out bags."""

import numpy as np
import pandas as pd

from lightning_mil.bags import BagSet


def ranked_errors(bags: BagSet, outputs: np.ndarray) -> np.ndarray:
    """Two rows: the errors in rising order, and the share of new people that each would cover.

    A group counts once, however many bags it has, and the new person counts too.
    """
    errors, groups = np.abs(outputs[:, 0] - bags.targets), pd.factorize(bags.groups)[0]
    order = errors.argsort()
    covered = (1 / np.bincount(groups))[groups[order]].cumsum() / (groups.max() + 2)
    return np.stack([errors[order], covered])


def margin(ranked: np.ndarray, level: float) -> float:
    """Half the interval's width. It is infinite if there were too few groups for that level."""
    return float(np.append(ranked[0], np.inf)[ranked[1].searchsorted(level - 1e-9)])
