"""Scores of early alerts. A delay is the number of texts read at the alert, or 0 for no alert."""

import numpy as np
from scipy.special import expit
from scipy.stats import rankdata


def first_crossings(values: np.ndarray, offsets: np.ndarray, threshold: float) -> np.ndarray:
    """Each stream's delay, if it alerts where its values first reach the threshold."""
    crossings = np.append(np.flatnonzero(values >= threshold), len(values))
    first = crossings[crossings.searchsorted(offsets[:-1])]
    return np.where(first < offsets[1:], first - offsets[:-1] + 1, 0)


def lateness(delays: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The penalty of Sadeque et al. (2018): 0 at the first text, and half at the median length."""
    rate = np.log(3) / max(np.median(sizes) - 1, 1)
    return np.asarray(2 * expit(rate * (delays - 1)) - 1)


def alert_scores(delays: np.ndarray, truth: np.ndarray, sizes: np.ndarray) -> dict[str, float]:
    """What has no value, such as the precision of no alert, is left out."""
    alerted, scores = delays > 0, {"latency_f1": 0.0}
    hits = delays[alerted & truth]
    if alerted.any():
        scores["alert_precision"] = len(hits) / alerted.sum()
    if truth.any():
        scores["alert_recall"] = len(hits) / truth.sum()
    if len(hits):
        f1 = 2 * len(hits) / (alerted.sum() + truth.sum())
        scores["median_delay"] = float(np.median(hits))
        scores["latency_f1"] = f1 * (1 - np.median(lateness(hits, sizes)))
    for deadline in (5, 50):  # Losada and Crestani (2016)
        of_errors = (alerted & ~truth).sum() * truth.mean() + (truth & ~alerted).sum()
        scores[f"erde_{deadline}"] = (of_errors + expit(hits - deadline).sum()) / len(truth)
    return {name: float(value) for name, value in scores.items()}


def auroc_of(scores: np.ndarray, truth: np.ndarray) -> tuple[float, int, int] | None:
    """With the numbers of positives and of others that it rests on, if there are both."""
    if not ((n_yes := int(truth.sum())) and (n_no := len(truth) - n_yes)):
        return None
    return float((rankdata(scores)[truth].mean() - (n_yes + 1) / 2) / n_no), n_yes, n_no
