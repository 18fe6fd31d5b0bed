"""Drawing the next questions, with high chances for those whose answers would tell most."""

from collections.abc import Iterator

import numpy as np
from scipy.special import expit

from lightning_mil.verdicts.judge.weighing import soft_answers
from lightning_mil.verdicts.learning import FittedScorers
from lightning_mil.verdicts.pool import Pool
from lightning_mil.verdicts.scorer import FeatureSpace

# Of a draw's chances, which every row has alike, so that none is out of reach. It grows down a long
# table, from which the model cannot learn meanwhile.
EVEN_SHARES, LONG_TABLE = (0.06, 0.5), (20, 250)
# The share of the worth that goes to the least certain texts, from which the model learns most. It
# is higher until enough have a yes. They are the likeliest texts then.
LEARNING_SHARES, ENOUGH_YES, SHARPNESS = (0.85, 0.3), 16, 2.5
SECOND_TEXTS = 0.15  # the least share of draws in bags with a judged text: a study needs pairs
SAME_PERSON = 0.7  # their texts' worth, after each question that the model has not learned from
DRAWS_TO_COME = 100
NEAR_COPY = 0.9  # the cosine of standardised features
PROBES, FLOOD = 100, 0.05  # near copies that hold more than this share of the worth are a flood
TEXTS_AT_ONCE = 4096


def worth_of_texts(scorers: FittedScorers) -> np.ndarray:
    """For one code. What is not for learning follows each answer's standard deviation, which is
    best for an estimate (Neyman, 1934).
    """
    n_yes = scorers.pool.n_yes + soft_answers(scorers.pool)[1].sum()
    share = np.interp(n_yes, (0, ENOUGH_YES), LEARNING_SHARES)
    scores = expit(scorers.text_logits.clip(-30, 30))
    to_learn = (scores * (1 - scores)) ** SHARPNESS * ~scorers.pool.is_read + 1e-99
    of_yes = scorers.chance_of_yes(scorers.text_logits)
    to_estimate = np.sqrt(of_yes * (1 - of_yes)) + 1e-9
    to_learn, to_estimate = to_learn / to_learn.sum(), to_estimate / to_estimate.sum()
    return np.asarray(share * to_learn + (1 - share) * to_estimate)


def worth_of_people(probabilities: np.ndarray, is_flagged: np.ndarray) -> np.ndarray:
    """For one code. The flagged, who tell the precision, get as much as all the others."""
    worth = np.sqrt(probabilities * (1 - probabilities))
    return np.asarray(worth / np.bincount(is_flagged, worth)[is_flagged.astype(int)])


def catch_up(draws_by_row: np.ndarray) -> np.ndarray:
    """A factor of the worth: rows that were added since earlier draws get more of the next."""
    return np.asarray((draws_by_row.max() + DRAWS_TO_COME) / (draws_by_row + DRAWS_TO_COME))


def without_floods(pool: Pool, space: FeatureSpace, worth: np.ndarray) -> np.ndarray:
    """Many near copies of one message are together worth little more than one."""
    probes = np.random.default_rng(0).choice(len(pool), PROBES, p=worth / worth.sum())
    directions = _directions(pool, space, probes)
    is_near = (directions @ directions.T > NEAR_COPY) & (probes[:, None] != probes)
    is_flood = is_near.mean(1) > FLOOD
    if not is_flood.any():
        return worth
    chunks = np.array_split(np.arange(len(pool)), len(pool) // TEXTS_AT_ONCE + 1)
    floods = directions[is_flood].T
    n_near = [(_directions(pool, space, texts) @ floods > NEAR_COPY).sum(1) for texts in chunks]
    return np.asarray(worth / np.concatenate(n_near).clip(min=1))


def draw_rows(
    worth: np.ndarray,
    originals: np.ndarray,
    owners: np.ndarray,
    asked: np.ndarray,
    random: np.random.Generator,
    even_shares: tuple[float, float] = EVEN_SHARES,
) -> Iterator[tuple[int, float]]:
    """One row after another, each with the chance that it or a copy had in its own draw.

    ``asked`` rows and their copies do not come again. ``owners`` has the bag of each row.
    """
    is_asked = np.zeros(len(worth), bool)
    is_asked[originals[asked]] = True
    is_open, has_asked = ~is_asked[originals], np.zeros(owners[-1] + 1, bool)
    has_asked[owners[asked]] = True
    worth = (worth + 1e-300) * is_open
    for n_drawn in range(np.count_nonzero(is_open[originals == np.arange(len(worth))])):
        even = np.interp(n_drawn, LONG_TABLE, even_shares)
        chances = (1 - even) / worth.sum() * worth + even / np.count_nonzero(is_open) * is_open
        of_second_texts = chances * has_asked[owners]
        if 0 < (share := of_second_texts.sum()) < SECOND_TEXTS:
            moved = (SECOND_TEXTS - share) / (1 - share)
            chances = (1 - moved) * chances + moved / share * of_second_texts
        cumulative = chances.cumsum()
        row = int(cumulative.searchsorted(random.random() * cumulative[-1], "right"))
        copies = np.flatnonzero(originals == originals[row])
        yield row, min(float(chances[copies].sum()), 1.0)
        is_open[copies], worth[copies] = False, 0
        has_asked[owners[row]] = True
        worth[slice(*owners.searchsorted([owners[row], owners[row] + 1]))] *= SAME_PERSON


def _directions(pool: Pool, space: FeatureSpace, texts: np.ndarray) -> np.ndarray:
    some = pool.passages_of(texts)
    sums = some.sums(space.standardised(some))
    return np.asarray(sums / (np.linalg.norm(sums, axis=1, keepdims=True) + 1e-9))
