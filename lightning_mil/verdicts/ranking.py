"""People and their texts, the riskiest first. A reviewer's answer stands in place of a score."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from scipy.special import expit

from lightning_mil.evaluation.clusters import crossed
from lightning_mil.verdicts.learning import FittedScorers
from lightning_mil.verdicts.pool import Pool

ANSWERS = np.array(["no", "", "yes"], object)  # by ``_majority`` plus 1


def ranked_people(by_code: Mapping[str, tuple[FittedScorers, Pool]]) -> pd.DataFrame:
    """Each under their top code. A pool may have later verdicts than its scorers."""
    tables = [_people(*each).assign(code=code) for code, each in by_code.items()]
    order = ["is_flagged", "score", "n_yes", "logit"]
    ranked = pd.concat(tables).sort_values(order, ascending=False, kind="stable")
    columns = ["place", "bag", "code", "score", "is_flagged", "answer", "n_yes", "n_texts"]
    return ranked.drop_duplicates("place")[columns].reset_index(drop=True)


def ranked_texts(scorers: FittedScorers, pool: Pool, bag: int) -> pd.DataFrame:
    places = np.arange(*pool.owners.searchsorted([bag, bag + 1]))
    majority, logits = _of_texts(pool, places), scorers.text_logits[places]
    scores = np.where(majority == 0, expit(logits), majority > 0)
    table = pd.DataFrame({"place": places, "score": scores, "answer": ANSWERS[majority + 1]})
    return table.iloc[np.lexsort((-logits, -majority))].reset_index(drop=True)


def _people(scorers: FittedScorers, pool: Pool) -> pd.DataFrame:
    """A verdict on a person stands over those on their texts."""
    of_texts, of_bags = _of_texts(pool, np.arange(len(pool))), _majority(pool.bag_verdicts)
    is_cleared = (of_texts < 0)[pool.texts.in_passages.owners, None]
    passage_logits = np.where(is_cleared, -np.inf, scorers.passage_logits[:, :1])
    logits = scorers.spread.bag_logits(pool.bags.in_passages, passage_logits)[:, 0]
    n_yes, n_texts = (np.bincount(pool.owners, each).astype(int) for each in (of_texts > 0, None))
    known = np.where(of_bags == 0, n_yes > 0, of_bags)
    return pd.DataFrame(
        {
            "place": np.arange(len(logits)),
            "bag": pool.bags.ids,
            "score": np.where(known == 0, expit(logits), known > 0),
            "is_flagged": np.where(known == 0, logits + scorers.decision_shift > 0, known > 0),
            "answer": ANSWERS[of_bags + 1],
            "n_yes": n_yes,
            "n_texts": n_texts,
            "logit": logits,
        }
    )


def _of_texts(pool: Pool, places: np.ndarray) -> np.ndarray:
    """A text that nobody has judged has the answer on its author's copies of it."""
    shares, copies = pool.verdicts[places], crossed(pool.originals[places], pool.owners[places])
    of_copies = np.sign(np.bincount(copies, _majority(shares)))[copies]
    return np.where(shares >= 0, _majority(shares), of_copies).astype(int)


def _majority(shares: np.ndarray) -> np.ndarray:
    """1 for yes and -1 for no. 0 if there is no answer, or as many of each."""
    return np.where(shares >= 0, np.sign(shares - 0.5), 0).astype(int)
