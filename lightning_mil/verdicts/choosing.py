"""Choosing the texts that are most worth a verdict."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from lightning_mil.verdicts.pool import Pool
from lightning_mil.verdicts.scorer import FeatureSpace

RANDOM_EVERY = 5  # one text in so many is drawn at random
EVEN_SHARE = 0.3  # of a draw's chances, which every text has alike, so that none is out of reach
ENOUGH_OF_A_KIND = 10  # until so many verdicts are yes, the likeliest texts are chosen
CANDIDATES, CANDIDATES_FOR_EACH = 100, 5
NEAR_COPY = 0.8  # the cosine of standardised features
LATEST_TO_COMPARE = 1000
# In standard deviations of the scores:
COST_OF_SAME_PERSON = 0.1  # for each verdict that they have already
COST_OF_NEAR_COPY = 100.0


class Choice(NamedTuple):
    texts: np.ndarray
    chances: np.ndarray  # as in ``Pool``


def choose(pool: Pool, space: FeatureSpace, logits: np.ndarray, n: int, seed: int) -> Choice:
    """``n`` texts that are new, or as many as are left. ``logits`` are of the texts."""
    asked = pool.asked
    is_open = ~pool.with_copies(asked) & (pool.originals == np.arange(len(pool)))
    n, random = min(n, int(is_open.sum())), np.random.default_rng([seed, len(asked)])
    n_drawn = (len(asked) + n) // RANDOM_EVERY - len(asked) // RANDOM_EVERY
    drawn = _draw(pool, logits, is_open, n_drawn, random)
    is_open[drawn.texts] = False
    chosen = _most_useful(pool, space, logits, is_open, np.append(asked, drawn.texts), n - n_drawn)
    # Evenly among the others, so that a table which is half filled has its share of them.
    places = np.append(np.arange(len(chosen)), (np.arange(n_drawn) + 1) * (RANDOM_EVERY - 1) - 0.5)
    order, chances = places.argsort(), np.append(np.zeros(len(chosen)), drawn.chances)
    return Choice(np.append(chosen, drawn.texts)[order], chances[order])


def _draw(
    pool: Pool, logits: np.ndarray, is_open: np.ndarray, n: int, random: np.random.Generator
) -> Choice:
    """Systematic sampling, in which a text is drawn with exactly ``n`` times its chance."""
    if not n:
        return Choice(np.zeros(0, int), np.zeros(0))
    texts = random.permutation(np.flatnonzero(is_open))
    copies = np.bincount(pool.originals)[texts]
    likely = copies * expit(logits[texts].clip(min=-50))
    chances = (1 - EVEN_SHARE) * likely / likely.sum() + EVEN_SHARE * copies / copies.sum()
    while chances.max() > 1 / n + 1e-12:  # none can be drawn twice
        is_sure = chances >= 1 / n
        rest = (1 - is_sure.sum() / n) / chances[~is_sure].sum()
        chances = np.where(is_sure, 1 / n, rest * chances)
    points = random.permutation((random.random() + np.arange(n)) / n)
    places = np.cumsum(chances).searchsorted(points).clip(max=len(texts) - 1)
    return Choice(texts[places], chances[places])


def _most_useful(
    pool: Pool,
    space: FeatureSpace,
    logits: np.ndarray,
    is_open: np.ndarray,
    asked: np.ndarray,
    n: int,
) -> np.ndarray:
    """First the likeliest, then the least certain, of different people and without near copies."""
    if not n:
        return np.zeros(0, int)
    if pool.n_yes < ENOUGH_OF_A_KIND:
        worth = logits / (logits.std() + 1e-9)
    else:
        worth = -np.abs(logits) / (logits.std() + 1e-9)
    people = pool.people
    worth = worth - COST_OF_SAME_PERSON * np.bincount(people[asked], None, people.max() + 1)[people]
    ranked = np.flatnonzero(is_open)[np.argsort(-worth[is_open], kind="stable")]
    n_candidates, known = CANDIDATES + CANDIDATES_FOR_EACH * n, asked[-LATEST_TO_COMPARE:]
    known = _directions(pool, space, known)
    while True:
        candidates = ranked[:n_candidates]
        directions, left = _directions(pool, space, candidates), worth[candidates]
        is_copy, chosen = (directions @ known.T > NEAR_COPY).any(1), []
        for _ in range(n):
            chosen.append(best := int(np.argmax(left - COST_OF_NEAR_COPY * is_copy)))
            took_copy, left[best] = is_copy[best], -np.inf
            left -= COST_OF_SAME_PERSON * (people[candidates] == people[candidates[best]])
            is_copy |= directions @ directions[best] > NEAR_COPY
        if not took_copy or n_candidates >= min(len(ranked), 64 * CANDIDATES):
            return np.asarray(candidates[chosen])
        n_candidates *= 4  # a flood of one message fills the top


def _directions(pool: Pool, space: FeatureSpace, texts: np.ndarray) -> np.ndarray:
    if not len(texts):
        return np.zeros((0, len(space.mean)), np.float32)
    some = pool.passages_of(texts)
    sums = some.sums(space.standardised(some))
    return np.asarray(sums / (np.linalg.norm(sums, axis=1, keepdims=True) + 1e-9))
