"""Ranking contexts by the mean of a few noisy values each, as far as those allow."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import pandas as pd
from scipy import stats

BORROWED_VALUES = 4  # a context's variance counts the usual one as so many values more
LARGEST_VARIANCE = 0.25  # of values from 0 to 1


def ranked(samples: Sequence[np.ndarray], variances: np.ndarray | None = None) -> pd.DataFrame:
    """For each sample of values from 0 to 1: a shrunk mean, its 95% interval, and possible ranks.

    ``is_apart`` says that it differs from some other, by Tukey and Kramer's test of all pairs.
    ``variances`` are those of the samples' means, where a sample's values are not independent.
    """
    sizes = np.array([len(sample) for sample in samples])
    means = np.array([sample.sum() for sample in samples]) / sizes.clip(1)
    squares = np.array(
        [np.square(own - mean).sum() for own, mean in zip(samples, means, strict=True)]
    )
    freedom, known = (sizes - 1).clip(0), sizes > 0
    if variances is not None:
        squares = variances * sizes * freedom
    usual = (squares.sum() + LARGEST_VARIANCE) / (freedom.sum() + 1)
    noise = (squares + BORROWED_VALUES * usual) / (freedom + BORROWED_VALUES) / sizes.clip(1e-9)
    margins = stats.t.ppf(0.975, freedom + BORROWED_VALUES) * np.sqrt(noise)
    scores = _shrunk(means, noise, known)
    bar = _tukeys_bar(max(known.sum(), 2), freedom.sum() + BORROWED_VALUES)
    # A sample that is extreme by luck also varies little, so none may claim less than the usual.
    noise = np.maximum(noise, usual / sizes.clip(1e-9))
    gaps = (
        (mean - means) / np.sqrt((own + noise) / 2) for mean, own in zip(means, noise, strict=True)
    )
    above, below = np.array([((gap < -bar).sum(), (gap > bar).sum()) for gap in gaps]).T
    return pd.DataFrame(
        {
            "score": scores,
            "low": np.minimum(means - margins, scores).clip(0),
            "high": np.maximum(means + margins, scores).clip(max=1),
            "best_rank": above + 1,
            "worst_rank": len(samples) - below,
            "is_apart": above + below > 0,
        }
    )


@lru_cache
def _tukeys_bar(n_means: int, freedom: int) -> float:
    return float(stats.studentized_range.ppf(0.95, n_means, freedom))  # a slow integral


def _shrunk(means: np.ndarray, noise: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Towards the mean of all, by DerSimonian and Laird's estimate of the true spread."""
    if not known.any():
        return np.full(len(means), np.nan)
    own, weights = means[known], 1 / noise[known]
    excess = weights @ np.square(own - np.average(own, weights=weights)) - (len(own) - 1)
    spread = max(excess, 1) / max(weights.sum() - weights @ weights / weights.sum(), 1)
    centre = np.average(own, weights=1 / (noise[known] + spread))
    return np.asarray(centre + (means - centre) * spread / (spread + noise))
