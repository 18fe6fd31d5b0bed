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
from lightning_mil.tables.notices import shorten
from lightning_mil.tables.readers import read_table
from lightning_mil.verdicts.checks import check_data, check_description
from lightning_mil.verdicts.choosing import Choice, choose
from lightning_mil.verdicts.judged import JudgedTexts
from lightning_mil.verdicts.learning import FittedScorers
from lightning_mil.verdicts.pool import Pool
from lightning_mil.verdicts.summary import Summary
from lightning_mil.verdicts.tables import COLUMNS, filled_rows, ids_of, meaning, whole_text

MOST_SUGGESTIONS = 2000
LONGEST_SHOWN = 32_000  # characters, of the 32,767 that a spreadsheet's cell holds


def judged_texts(data: BagDataModule, description: str | None) -> JudgedTexts:
    """Of all texts whose verdicts a fit would use: those of no validation or test bag."""
    data = data.with_options(may_lack_labels=True)
    check_data(data)
    if description is not None:
        check_description(description, data)
    elif not (data.has_verdicts or data.corpus.features is not None):
        raise InputError("Say in --model.description which texts are sought.")
    if len(targets := data.split.targets) > 1 or not targets.only.labels:
        raise InputError("Verdicts on single texts need one target, with classes.")
    judged = JudgedTexts.from_data(DataView(data), description, only_judged=False)
    log_notes(data.corpus.notes)
    return judged


def suggest(
    data: BagDataModule,
    description: str | None = None,
    n: int = 20,
    output: str | os.PathLike[str] | None = None,
) -> pd.DataFrame:
    """The texts that are most worth a verdict. ``attrs["summary"]`` says what is known so far."""
    if file := Path(output).expanduser() if output else None:
        _spare_verdicts(file, data.with_options(may_lack_labels=True))
    if not (isinstance(n, int | np.integer) and 0 < n <= MOST_SUGGESTIONS):
        raise InputError(f"n must be a whole number from 1 to {MOST_SUGGESTIONS:,}, not {n}.")
    judged = judged_texts(data, description)
    pool, space = judged.pool, judged.space
    scorers = FittedScorers.fit(pool, space)
    choice = choose(pool, space, scorers.text_logits, n, data.seed)
    table = pd.DataFrame(rows_of(judged, pool, choice, scorers.text_logits), columns=COLUMNS)
    if pd.Series(ids_of(judged.corpus)).str.fullmatch(r"0|[1-9]\d{0,14}").all():
        table = table.astype({"id": int})  # as the user's own table has them
    if file:
        write_table(file, table)
    table.attrs["summary"] = Summary.from_scorers(scorers).lines()
    return table


def rows_of(
    judged: JudgedTexts, pool: Pool, choice: Choice, logits: np.ndarray
) -> list[dict[str, Any]]:
    """Those of the table, without verdicts."""
    corpus, n_asked = judged.corpus, len(pool.asked)
    ids = ids_of(corpus, pool.texts.offsets[choice.texts])
    return [
        {
            "id": text_id,
            "bag": pool.texts.ids[text],
            "text": shorten(whole_text(corpus, pool.instances_of(text)), LONGEST_SHOWN),
            "score": round(float(expit(logits[text])), 4),
            "verdict": "",
            "chance": chance or np.nan,
            "round": n_asked,
        }
        for text_id, text, chance in zip(ids, *choice, strict=True)
    ]


def _spare_verdicts(output: Path, data: BagDataModule) -> None:
    """Refuse to write over an input, or over verdicts that the data does not hold."""
    checked_output(output, data.sources())
    if not (output.exists() and output.stat().st_size):
        return
    corpus = data.corpus
    try:
        rows = filled_rows(corpus, read_table(output))
    except InputError:
        raise InputError(f"{output} is no table of suggest for this data. Name another.") from None
    known = dict(
        zip(corpus.instances["position"], corpus.instances.get("verdict", ()), strict=False)
    )
    if any(meaning(known.get(row.position, "")) != meaning(row.verdict) for row in rows):
        raise InputError(
            f"{output} holds verdicts, which would be lost. Give it in --data.verdicts, and name "
            "another --output."
        )
