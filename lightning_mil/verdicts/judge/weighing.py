"""How much a language model's answers count in training."""

import numpy as np

from lightning_mil.verdicts.pool import Pool

WEIGHT_BESIDE_PEOPLE = 0.3


def soft_answers(pool: Pool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The texts that only the model has judged, each one's share of yes, and its weight."""
    texts = np.flatnonzero(~np.isnan(pool.guesses) & (pool.verdicts < 0))
    weight = WEIGHT_BESIDE_PEOPLE if len(pool.judged) else 1.0
    return texts, pool.guesses[texts], np.full(len(texts), weight)
