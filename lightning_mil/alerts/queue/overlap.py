"""The decisions on a stream that a second reviewer makes again, blind."""

import zlib
from collections import defaultdict

from lightning_mil.verdicts.log import VerdictLog
from lightning_mil.verdicts.verdict import Verdict, latest

LATEST_VERDICTS = 2000  # earlier ones get no second opinion


def awaiting_second_opinion(log: VerdictLog, reviewer: str, overlap: float) -> list[Verdict]:
    """Other reviewers' verdicts on people, the earliest first.

    They go by a hash of the question alone, so that the agreement is of a fair sample.
    """
    recent = log.search(most=LATEST_VERDICTS) if overlap else []
    drawn = {_question(each) for _, each in recent if _lot(each) < overlap}
    answers = defaultdict(list)
    for verdict in latest(each for _, each in log.about({bag for bag, *_ in drawn})):
        if verdict.text_id is None and _question(verdict) in drawn:
            answers[_question(verdict)].append(verdict)
    return [
        first
        for first, *others in answers.values()
        if first.is_decided and not (others or first.settles or first.reviewer == reviewer)
    ]


def _question(verdict: Verdict) -> tuple[str, str, int | None]:
    return verdict.bag, verdict.code, verdict.revision


def _lot(verdict: Verdict) -> float:
    return zlib.crc32(repr(_question(verdict)).encode()) / 2**32
