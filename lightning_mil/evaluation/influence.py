"""How much each bag moves a metric. Intervals size their pseudo-groups by it."""

import numpy as np
from scipy import stats


def of_number(metric: str, values: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """The metric's derivative by each bag's weight."""
    errors, centred = values - truth, truth - truth.mean()
    if metric == "mae":
        return np.asarray((np.abs(errors) - np.abs(errors).mean()) / len(truth))
    if not np.ptp(truth) or (metric == "pearson_r" and not np.ptp(values)):
        return np.zeros(len(truth))
    if metric == "r2":
        total = centred @ centred
        return np.asarray((errors @ errors / total * centred**2 - errors**2) / total)
    x, y = (values - values.mean()) / values.std(), centred / truth.std()
    return np.asarray((x * y - np.mean(x * y) * (x**2 + y**2) / 2) / len(truth))


def mistakes(metric: str, logits: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """From 0 to 1. For AUROC, the share of other classes' bags that outrank it in its own class."""
    if metric != "auroc":
        return np.asarray(logits.argmax(-1) != truth, float)
    shares = np.zeros(len(truth))
    for label in np.unique(truth):
        own = truth == label
        odds = logits[:, label] - np.logaddexp.reduce(np.delete(logits, label, 1), 1)
        above = stats.rankdata(-odds)[own] - stats.rankdata(-odds[own])
        shares[own] = above / max((~own).sum(), 1)
    return shares
