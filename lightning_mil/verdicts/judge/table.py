"""``suggest --judge``: a language model fills in the table."""

import logging
from pathlib import Path

import pandas as pd

from lightning_mil.errors import InputError
from lightning_mil.tables.files import write_table
from lightning_mil.tables.readers import read_table
from lightning_mil.verdicts.judge.judge import Judge
from lightning_mil.verdicts.judge.rounds import answers, is_by, next_round
from lightning_mil.verdicts.judged import JudgedTexts
from lightning_mil.verdicts.tables import read_verdicts, table_of
from lightning_mil.verdicts.verdict import Verdict

log = logging.getLogger(__name__)


def judge_into_table(
    judge: Judge, judged: JudgedTexts, n: int, seed: int = 0, file: Path | None = None
) -> tuple[JudgedTexts, pd.DataFrame]:
    """Until the table has ``n`` texts. ``file`` gets each answer at once, and is gone on from."""
    given, codes = judged.verdicts, [*judged.codebook]
    spent = _saved_verdicts(judge, judged, file) if file else []
    judged = judged.with_verdicts([*given, *spent])
    if questions := next_round(judge, judged, spent, n, n, seed):
        judge.begin(judged, max(n - _n_texts(spent), len(questions)))
    try:
        while questions:
            for verdict in answers(judge, judged, questions):
                spent.append(verdict)
                if file:
                    write_table(file, table_of(spent, codes))
            log.info("%s has judged %d of %d texts.", judge.name, _n_texts(spent), n)
            judged = judged.with_verdicts([*given, *spent])
            questions = next_round(judge, judged, spent, n, n, seed)
    except InputError as error:
        if file and spent:
            raise InputError(f"{error} Its answers are in {file}: the same call goes on.") from None
        raise
    if n_skipped := sum(each.answer == "skip" for each in spent):
        log.warning("It left %d questions unanswered. They count as skipped, not as No.", n_skipped)
    table = table_of(spent, codes)
    if file and not spent:
        write_table(file, table)
    return judged, table


def _n_texts(verdicts: list[Verdict]) -> int:
    return len({each.subject for each in verdicts})


def _saved_verdicts(judge: Judge, judged: JudgedTexts, file: Path) -> list[Verdict]:
    """The file will be written anew, so it may hold nothing else."""
    if not (file.exists() and file.stat().st_size):
        return []
    codebook, advice = judged.codebook, "Name another --output."
    if [*read_table(file).columns] != [*table_of([], codebook)]:
        raise InputError(f"{file} is not a judge's table of these codes. {advice}")
    saved = read_verdicts(file, judged.corpus, codebook)
    if not all(is_by(judge, each) for each in saved):
        raise InputError(f"{file} has others' verdicts. Give it in --data.verdicts. {advice}")
    if any(each.wording != codebook.wording(each.code) for each in saved):
        raise InputError(f"{file} has answers to another description. {advice}")
    return saved
