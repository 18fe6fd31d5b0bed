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
from lightning_mil.verdicts.verdict import Verdict, latest

log = logging.getLogger(__name__)


def judge_into_table(
    judge: Judge, judged: JudgedTexts, n: int, seed: int = 0, file: Path | None = None
) -> tuple[JudgedTexts, pd.DataFrame]:
    """Until the table has ``n`` texts. It goes on from what ``file`` holds already."""
    given, sheet = judged.verdicts, _Sheet(judge, judged, file)
    judged = judged.with_verdicts([*given, *sheet.verdicts])
    try:
        if questions := next_round(judge, judged, sheet.verdicts, n, n, seed):
            judge.begin(judged, max(n - sheet.n_texts, len(questions)))
        while questions:
            for verdict in answers(judge, judged, questions):
                sheet.add(verdict)
            sheet.save()
            log.info("%s has judged %d of %d texts.", judge.name, sheet.n_texts, n)
            judged = judged.with_verdicts([*given, *sheet.verdicts])
            questions = next_round(judge, judged, sheet.verdicts, n, n, seed)
    except InputError as error:
        if file and sheet.verdicts:
            raise InputError(f"{error} Its answers are in {file}: the same call goes on.") from None
        raise
    finally:
        if sheet.latest:
            sheet.save()
    if n_skipped := sum(each.answer == "skip" for each in sheet.verdicts):
        log.warning("It left %d questions unanswered. They count as skipped, not as No.", n_skipped)
    return judged, sheet.save()


class _Sheet:
    """A judge's verdicts, and their file.

    Each goes at once to a small hidden file beside it, since a long table is slow to write.
    """

    def __init__(self, judge: Judge, judged: JudgedTexts, file: Path | None) -> None:
        self.judged, self.file = judged, file
        self.latest_file = file and file.with_name(f".{file.name}.latest.csv")
        self.latest = _saved_verdicts(judge, judged, self.latest_file)
        self.verdicts = latest([*_saved_verdicts(judge, judged, file), *self.latest])

    @property
    def n_texts(self) -> int:
        return len({*map(self.judged.place_of, self.verdicts)} - {None})

    def add(self, verdict: Verdict) -> None:
        self.verdicts.append(verdict)
        self.latest.append(verdict)
        if self.latest_file:
            write_table(self.latest_file, table_of(self.latest, self.judged.codebook))

    def save(self) -> pd.DataFrame:
        table, self.latest = table_of(self.verdicts, self.judged.codebook), []
        if self.file and self.latest_file:
            write_table(self.file, table)
            self.latest_file.unlink(missing_ok=True)
        return table


def _saved_verdicts(judge: Judge, judged: JudgedTexts, file: Path | None) -> list[Verdict]:
    """The file will be written anew, so it may hold nothing else."""
    if not (file and file.exists() and file.stat().st_size):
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
