"""Figures of all texts, from verdicts on some. The texts that were drawn at random give them."""

from typing import NamedTuple

import numpy as np

from lightning_mil.verdicts.learning import FittedScorers
from lightning_mil.verdicts.pool import Pool

FEWEST_DRAWS = 10
RESAMPLES, PRIOR_DRAWS = 2000, 0.5  # Jeffreys' prior, so that what was never drawn stays possible
FEWEST_TO_SETTLE, FEWEST_BAGS = 100, 10  # verdicts; flagged bags, and as many others
SETTLED = 0.05  # the share of the flagged bags that the latest verdicts may change
NAMES = {
    "share": "share of positive texts",
    "precision": "precision on texts",
    "recall": "recall on texts",
}


class Estimate(NamedTuple):
    """With its 95% interval."""

    value: float
    low: float
    high: float


def estimates(pool: Pool, is_flagged: np.ndarray) -> dict[str, Estimate]:
    """The share of texts that a reviewer would call positive, and the flags' precision and recall.

    Each draw estimates the pool's counts without bias (Des Raj's estimator): those of the texts
    judged before it, plus its own over its chance. The intervals are a Bayesian bootstrap of that.
    """
    judged = pool.judged
    judged = judged[np.unique(pool.originals[judged], return_index=True)[1]]
    is_drawn = pool.chances[judged] > 0
    if is_drawn.sum() < FEWEST_DRAWS:
        return {}
    # Columns: unflagged no, unflagged yes, flagged no, flagged yes.
    kinds = 2 * is_flagged[judged] + pool.verdicts[judged]
    counts = np.eye(4)[kinds] * np.bincount(pool.originals)[pool.originals[judged], None]
    order, rounds = np.argsort(pool.rounds[judged], kind="stable"), pool.rounds[judged]
    sums = np.vstack([np.zeros(4), counts[order].cumsum(0)])
    before = sums[rounds[order].searchsorted(rounds[is_drawn])]
    weighted = counts[is_drawn] / pool.chances[judged[is_drawn], None]
    sizes = np.bincount(is_flagged, minlength=2)
    # A kind of flagged text that was never drawn most likely had a low chance, so a high weight.
    unflagged, flagged = (weighted[kinds[is_drawn] // 2 == side].sum(1) for side in (0, 1))
    prior_weights = [
        unflagged.mean() if len(unflagged) else sizes[0],
        flagged.max() if len(flagged) else sizes[1],
    ]
    draws = np.vstack([before + weighted, before.mean(0) + np.diag(np.repeat(prior_weights, 2))])
    shapes = np.append(np.ones(len(weighted)), np.full(4, PRIOR_DRAWS))
    resampled = np.random.default_rng(0).dirichlet(shapes, RESAMPLES) @ draws
    figures = _figures(np.vstack([(before + weighted).mean(0), resampled]), sums[-1], sizes)
    found = {}
    for name, values in figures.items():
        low, high = np.quantile(values[1:], [0.025, 0.975])
        if np.isfinite(value := values[0]):
            found[name] = Estimate(*map(float, (value, min(low, value), max(high, value))))
    return found


def _figures(counts: np.ndarray, known: np.ndarray, sizes: np.ndarray) -> dict[str, np.ndarray]:
    """``sizes`` counts the unflagged and the flagged texts, and ``known`` the judged ones."""
    no, yes = counts[:, ::2], counts[:, 1::2]
    with np.errstate(invalid="ignore"):
        positives = np.where(sizes > 0, sizes * yes / (no + yes), 0)
        missed, found = np.clip(positives, known[1::2], sizes - known[::2]).T
        share, precision = (missed + found) / sizes.sum(), found / sizes[1]
        return {"share": share, "precision": precision, "recall": found / (missed + found)}


def latest_change(learned: FittedScorers, n_flagged: int) -> float:
    """The share of the riskiest bags that were not among them before the latest verdicts."""
    now, before = np.argsort(-learned.bag_logits[:, :2], 0, kind="stable")[: max(n_flagged, 1)].T
    return float(1 - np.isin(now, before).mean())
