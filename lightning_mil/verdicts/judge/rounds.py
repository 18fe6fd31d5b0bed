"""Which texts a language model is asked about, round by round."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

import numpy as np
from scipy.special import log_expit, softmax

from lightning_mil.errors import InputError
from lightning_mil.verdicts.choosing import draw_rows, without_floods
from lightning_mil.verdicts.judge.judge import Judge
from lightning_mil.verdicts.judged import JudgedTexts
from lightning_mil.verdicts.verdict import Verdict

TEXTS_IN_A_ROUND = 40  # after each, the scorer is fitted again
SKIPS_TO_GIVE_UP = 20
# A text's worth is p ** 8 * (1 - p) ** 4. No estimate rests on these draws, so they can keep much
# closer than people's to the texts that are likely, but not yet sure.
POWER_OF_YES, POWER_OF_NO = 8, 4
EVEN_SHARES = 0.1, 0.5  # as in ``draw_rows``. Ordinary texts show where its answers of no lie
Questions = dict[int, Sequence[str]]  # the codes to answer, by the place of their text


def next_round(
    judge: Judge, judged: JudgedTexts, spent: Sequence[Verdict], n: int, most_ahead: int, seed: int
) -> Questions:
    """Empty once it has answered ``n`` texts, counting those of its verdicts in ``spent``.

    First come texts that lack a code. Then, for up to half of ``n``, those that people have judged,
    which tell how far to trust it. The rest are drawn, up to ``most_ahead`` of people.
    """
    codes = [*judged.codebook]
    answered = _codes_by_text(judged, [each for each in judged.verdicts if is_by(judge, each)])
    by_people = _codes_by_text(judged, [each for each in judged.verdicts if each.is_decided])
    counted = _codes_by_text(judged, spent).keys()
    n_left, n_checked = max(n - len(counted), 0), len(counted & by_people.keys())

    unfinished = [text for text in answered if len(answered[text]) < len(codes)]
    # By their hashes, since a table of verdicts may be sorted by its answers.
    checks = sorted(by_people.keys() - answered.keys(), key=judged.blank.texts.bag_keys.item)
    further = [text for text in unfinished if text not in counted]
    further += checks[: max(n // 2 - n_checked, 0)]
    texts = [text for text in unfinished if text in counted] + further[:n_left]
    n_new = min(n_left, most_ahead - len(counted) + n_checked, TEXTS_IN_A_ROUND)
    if not texts and n_new > 0:
        texts = _drawn(judged, [*answered, *by_people], n_new, seed)
    return {
        text: [code for code in codes if code not in answered.get(text, ())]
        for text in texts[:TEXTS_IN_A_ROUND]
    }


def answers(judge: Judge, judged: JudgedTexts, questions: Questions) -> Iterator[Verdict]:
    """Those of one round. If it was all in vain, no further one is paid for."""
    kinds = []
    for verdict in judge.verdicts(judged, questions):
        kinds.append(verdict.answer)
        yield verdict
    if kinds.count("skip") == len(kinds) >= SKIPS_TO_GIVE_UP:
        raise InputError(f"{judge.name} has answered none of the last {len(kinds)} questions.")


def is_by(judge: Judge, verdict: Verdict) -> bool:
    return verdict.is_model_labelled and verdict.reviewer == judge.name


def _drawn(judged: JudgedTexts, asked: list[int], n: int, seed: int) -> list[int]:
    pool, places = judged.blank, np.array(asked, int)
    is_asked, worth = pool.with_copies(places), np.zeros(len(pool))
    if is_asked.all():
        return []
    for scorers in judged.fit().values():
        logits = scorers.text_logits[~is_asked]
        worth[~is_asked] += softmax(
            POWER_OF_YES * log_expit(logits) + POWER_OF_NO * log_expit(-logits)
        )
    worth = without_floods(pool, next(iter(judged.spaces.values())), worth)
    random = np.random.default_rng([seed, len(asked)])
    draws = draw_rows(worth, pool.originals, pool.owners, places, random, EVEN_SHARES)
    return [text for text, _ in islice(draws, n)]


def _codes_by_text(judged: JudgedTexts, verdicts: Sequence[Verdict]) -> Mapping[int, set[str]]:
    codes = defaultdict(set)
    for verdict in verdicts:
        if verdict.text_id is not None and (place := judged.place_of(verdict)) is not None:
            codes[place].add(verdict.code)
    return codes
