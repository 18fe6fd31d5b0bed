"""``suggest``: the texts that are most worth a verdict, as a table to fill in."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from lightning_mil.console import log_notes
from lightning_mil.data import BagDataModule
from lightning_mil.data.view import DataView
from lightning_mil.errors import InputError
from lightning_mil.store.outputs import checked_output
from lightning_mil.tables.files import write_table
from lightning_mil.verdicts.checks import check_codebook, check_data
from lightning_mil.verdicts.codebook import ONLY_CODE, Codebook, Description
from lightning_mil.verdicts.draws import DRAW_COLUMNS
from lightning_mil.verdicts.finding import TextIndex
from lightning_mil.verdicts.judge.judge import Judge
from lightning_mil.verdicts.judge.table import judge_into_table
from lightning_mil.verdicts.judged import JudgedTexts
from lightning_mil.verdicts.loop import Question, ReviewLoop
from lightning_mil.verdicts.summary import WIDTH
from lightning_mil.verdicts.tables import ANSWERS, typed_verdicts, wording_cell

MOST_SUGGESTIONS = 2000
ANSWERED_BEFORE = "n/a"  # in the cell of a code, when a text comes again for one that was added


def judged_texts(data: BagDataModule, description: Description | None) -> JudgedTexts:
    """Of all texts whose verdicts a fit would use: those of no validation or test bag."""
    data = data.with_options(may_lack_labels=True, codebook=Codebook.from_description(description))
    check_data(data)
    check_codebook(data)
    if description is None and not (data.has_verdicts or data.corpus.features is not None):
        raise InputError("Say in --model.description which texts are sought.")
    judged = JudgedTexts.from_data(DataView(data), only_judged=False)
    log_notes(data.corpus.notes)
    return judged


def suggest(
    data: BagDataModule,
    description: Description | None = None,
    n: int = 20,
    output: str | os.PathLike[str] | None = None,
    people: int = 0,
    width: float = WIDTH,
    judge: str | Judge | None = None,
    judge_model: str | None = None,
) -> pd.DataFrame:
    """The texts that are most worth a verdict. ``attrs["summary"]`` says what is known so far.

    Args:
        data: The texts, with the verdicts so far.
        description: A sentence, or a codebook.
        n: The number of rows.
        output: A file to write the table to.
        people: How many of the rows ask about a whole person. Those have no ``id``.
        width: The summary says how many more verdicts would narrow each interval to this.
        judge: A language model that fills in the table: a Hugging Face name, a folder or a URL.
        judge_model: Its name on the server at that URL.
    """
    if not (isinstance(n, int | np.integer) and 0 < n <= MOST_SUGGESTIONS):
        raise InputError(f"n must be a whole number from 1 to {MOST_SUGGESTIONS:,}, not {n}.")
    if not (isinstance(people, int | np.integer) and 0 <= people <= n):
        raise InputError(f"people must be a whole number from 0 to n, which is {n}, not {people}.")
    if not 0.001 <= width <= 1:
        raise InputError(f"width must be from 0.001 to 1, such as 0.1 for 10 points, not {width}.")
    if (judging := Judge.from_options(judge, judge_model)) and people:
        raise InputError("A judge answers on single texts, so --people has no effect.")
    data = data.with_options(may_lack_labels=True, codebook=Codebook.from_description(description))
    file = checked_output(output, data.sources()) if output else None
    if judging:
        judged = judged_texts(data, description)
        judged, table = judge_into_table(judging, judged, n, data.seed, file)
        loop = ReviewLoop.fit(judged, data.seed)
    else:
        if file:
            _spare_verdicts(file, data)
        loop = ReviewLoop.fit(judged_texts(data, description), data.seed)
        table = _table(loop, loop.next_questions(n, n_people=people))
        if file:
            write_table(file, table)
    table.attrs["summary"] = loop.summary(width).lines()
    return table


def _table(loop: ReviewLoop, questions: list[Question]) -> pd.DataFrame:
    judged, codebook = loop.judged, loop.judged.codebook
    shown = ["thread"] * ("thread" in judged.corpus.instances) + ["score"] * (not codebook.is_named)
    columns = ["id", "bag", "text", *shown, *codebook, *DRAW_COLUMNS, "reviewer", "wording"]
    table = pd.DataFrame([_row(loop, question) for question in questions], columns=columns)
    if pd.Series(judged.index.ids).str.fullmatch(r"0|[1-9]\d{0,14}").all():
        ids = table["id"].astype("Int64")  # as the user's own table has them
        table["id"] = ids if ids.hasnans else ids.astype(int)
    return table


def _row(loop: ReviewLoop, question: Question) -> dict[str, Any]:
    judged, (place, is_person, codes, draw) = loop.judged, question
    asked = loop.verdict_on(question, codes[0], "skip")
    row: dict[str, Any] = {"id": asked.text_id, "bag": asked.bag, "text": asked.text}
    row["thread"] = "" if is_person else "\n".join(judged.thread(place))
    if scorers := loop.scorers.get(ONLY_CODE):
        logits = scorers.bag_logits[:, 0] if is_person else scorers.text_logits
        row["score"] = round(float(expit(logits[place])), 4)
    row |= {code: "" if code in codes else ANSWERED_BEFORE for code in judged.codebook}
    row["wording"] = wording_cell({code: judged.codebook.wording(code) for code in judged.codebook})
    return row | {"reviewer": ""} | (draw.cells() if draw else {})


def _spare_verdicts(output: Path, data: BagDataModule) -> None:
    """Refuse to write over verdicts that the data does not hold."""
    if not (output.exists() and output.stat().st_size):
        return
    known = {(each.subject, each.code, each.answer) for each in data.given_verdicts}
    try:
        saved = typed_verdicts(output, TextIndex(data.corpus), data.codebook)
    except InputError:
        raise InputError(f"{output} is no table of suggest for this data. Name another.") from None
    for each in saved:
        answers = [each.meaning] if each.meaning in ANSWERS.values() else ["yes", "no"]
        if not any((each.verdict.subject, each.verdict.code, a) in known for a in answers):
            raise InputError(
                f"{output} holds verdicts, which would be lost. Give it in --data.verdicts, and "
                "name another --output."
            )
