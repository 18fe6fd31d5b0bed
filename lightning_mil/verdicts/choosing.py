"""Drawing the next questions, with high chances for those whose answers would tell most."""

from collections.abc import Iterator

import numpy as np
from scipy.special import expit

from lightning_mil.verdicts.judge.weighing import soft_answers
from lightning_mil.verdicts.learning import SURPRISES_MEAN, FittedScorers
from lightning_mil.verdicts.pool import Pool
from lightning_mil.verdicts.scorer import FeatureSpace

# Of a draw's chances, which every row has alike, so that none is out of reach. It grows down a long
# table, from which the model cannot learn meanwhile.
EVEN_SHARES, LONG_TABLE = (0.1, 0.5), (20, 250)
# A text's worth is a power of its answer's variance. A high one finds the first texts with a yes,
# and 0.5 would be best for an estimate alone (Neyman's allocation).
FIRST_POWER, LAST_POWER, ENOUGH_YES = 2.5, 0.55, 15
SECOND_TEXTS = 0.15  # the least share of draws in bags with a judged text: a study needs pairs
SAME_PERSON = 0.7  # their texts' worth, after each question that the model has not learned from
DRAWS_TO_COME = 100
NEAR_COPY = 0.9  # the cosine of standardised features
PROBES, FLOOD = 100, 0.05  # near copies that hold more than this share of the worth are a flood
TEXTS_AT_ONCE = 4096


def worth_of_texts(scorers: FittedScorers) -> np.ndarray:
    """For one code. It adds up to 1."""
    n_yes = scorers.pool.n_yes + soft_answers(scorers.pool)[1].sum()
    power = np.interp(n_yes, (0, ENOUGH_YES), (FIRST_POWER, LAST_POWER))
    probabilities = expit(scorers.text_logits.clip(-30, 30))
    noise = max(scorers.surprises - SURPRISES_MEAN, 0)
    worth = (probabilities * (1 - probabilities) + noise) ** power
    return np.asarray(worth / worth.sum())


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
        even = np.interp(n_drawn, LONG_TABLE, EVEN_SHARES)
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
