"""Verdicts as a table for a spreadsheet, and their way back."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd

from lightning_mil.corpus.corpus import Corpus
from lightning_mil.errors import InputError
from lightning_mil.tables.cells import NO_NUMBER, Table, as_text
from lightning_mil.tables.labels import YES_OR_NO, label_key
from lightning_mil.tables.readers import read_table
from lightning_mil.verdicts.codebook import ONLY_CODE, Codebook
from lightning_mil.verdicts.draws import DRAW_COLUMNS, Draw
from lightning_mil.verdicts.finding import TextIndex, content_of, is_same_text, locate
from lightning_mil.verdicts.verdict import Answer, Verdict, adopted, latest

ANSWERS: dict[str, Answer] = {key: "yes" if is_yes else "no" for key, is_yes in YES_OR_NO.items()}
ANSWERS |= {"skip": "skip", "?": "skip"}
NO_VERDICT = {"", *NO_NUMBER}
# As text, so that no spreadsheet can round it to a person's 1 or 0.
MODEL_LABELLED = re.compile(r"model-labelled (0\.\d+|1\.0+|skip)")
REVIEWER = ("reviewer", "coder", "annotator", "rater")  # the names of its column
ABOUT_A_ROW = ("bag", "text", "time", "wording", "settles", *DRAW_COLUMNS)
_ADVICE = "Give the table that it was suggested from, with the same --data.id."


class TypedVerdict(NamedTuple):
    """A cell that is filled in. It may name a class, so its answer is known only later."""

    verdict: Verdict
    cell: str
    place: str  # its file and row

    @property
    def meaning(self) -> str:
        """What all spellings of the cell share."""
        return ANSWERS.get(key := label_key(self.cell), key)


def as_sources(given: Any) -> list[Any]:
    """Files, DataFrames and verdicts, from one of those or from any lists of them."""
    if isinstance(given, list | tuple):
        return [source for each in given for source in as_sources(each)]
    return [] if given is None else [given]


def read_verdicts(
    sources: Any, corpus: Corpus, codebook: Codebook, classes: Mapping[str, Answer] = {}
) -> list[Verdict]:
    """Those of the codebook's codes, with the ids that the corpus has, in the order of time."""
    return as_verdicts(typed_verdicts(sources, TextIndex(corpus), codebook), classes)


def typed_verdicts(sources: Any, index: TextIndex, codebook: Codebook) -> list[TypedVerdict]:
    sources, typed = as_sources(sources), list[TypedVerdict]()
    for source in (each for each in sources if not isinstance(each, Verdict)):
        table = read_table(source, ("id", *codebook))
        columns = {code: code for code in codebook if table.find(code)}
        if not columns and table.find(ONLY_CODE):
            columns = dict.fromkeys(_codes_of_lone_column(table, codebook), ONLY_CODE)
        if not columns:
            lacks = f"{table.source} has no column {' or '.join(map(repr, codebook))}."
            raise InputError(f"{lacks} Give the --model.description that it was suggested with.")
        typed += typed_in(table, columns, index, codebook)
    given = (
        locate(adopted(each, codebook), index)[0] for each in sources if isinstance(each, Verdict)
    )
    return typed + [
        TypedVerdict(each, each.answer, "The log")
        for each in latest(given)
        if each.code in codebook
    ]


def _codes_of_lone_column(table: Table, codebook: Codebook) -> list[str]:
    """A lone description may have become one of several codes, which its wording shows."""
    if len(codebook) == 1:
        return [*codebook]
    asked = {content_of(cell) for cell in table.names("wording")} if table.find("wording") else ()
    return [code for code in codebook if content_of(codebook.wording(code)) in asked][:1]


def typed_in(
    table: Table,
    columns: Mapping[str, str],
    index: TextIndex,
    codebook: Codebook,
) -> Iterator[TypedVerdict]:
    """``columns`` has that of each code. A row with a bag and no id is about a person."""
    cells, blank = (
        {code: table.names(name) for code, name in columns.items()},
        [""] * len(table.rows),
    )
    about = {
        name: [table.mend(as_text(cell)) for cell in table.cells(name)]
        if table.find(name)
        else blank
        for name in ABOUT_A_ROW
    }
    table.require("id", "text", "bag")
    ids: Sequence[str | None] = blank if table.find("text") else [None] * len(blank)
    if table.find("id"):
        ids = [cell or None for cell in table.names("id")]
    reviewers = reviewers_in(table)
    judges = {
        reviewer
        for column in cells.values()
        for reviewer, cell in zip(reviewers, column, strict=True)
        if MODEL_LABELLED.fullmatch(cell)
    }
    for row, (text_id, reviewer) in enumerate(zip(ids, reviewers, strict=True)):
        filled = {code: column[row] for code, column in cells.items() if _is_filled(column[row])}
        if not filled:
            continue
        facts = {name: column[row] for name, column in about.items()}
        try:
            asked = Verdict(facts["bag"].strip(), "skip", text_id=text_id, text=facts["text"])
            asked = replace(
                _located(asked, index, is_logged=bool(facts["time"])),
                reviewer=reviewer,
                time=_seconds(facts["time"]),
                draw=Draw.from_cells({name: facts[name] for name in DRAW_COLUMNS}),
                settles=ANSWERS.get(label_key(facts["settles"])) == "yes",
            )
        except InputError as error:
            raise table.error(row, str(error)) from None
        for code, cell in filled.items():
            verdict = replace(asked, code=code, wording=_wording(facts["wording"], code, codebook))
            if guess := MODEL_LABELLED.fullmatch(cell):
                chance = 0.5 if guess[1] == "skip" else float(guess[1])
                verdict = replace(verdict, probability=chance)
                cell = "skip" if guess[1] == "skip" else "yes" if chance >= 0.5 else "no"
            elif reviewer in judges:  # a person chose this row, and wrote over the model's answer
                verdict = replace(verdict, reviewer="", draw=None)
            yield TypedVerdict(verdict, cell, table.place(row))


def reviewers_in(table: Table) -> list[str]:
    """Each row's, in the first of their spellings. Empty if the table names none."""
    name, spellings = next(filter(table.find, REVIEWER), None), dict[str, str]()
    cells = table.names(name) if name else [""] * len(table.rows)
    return [spellings.setdefault(label_key(cell), cell.removeprefix("'")) for cell in cells]


def as_verdicts(typed: Iterable[TypedVerdict], classes: Mapping[str, Answer]) -> list[Verdict]:
    """One for each reviewer and question. Only its time lets an answer replace another."""
    kept, spellings = dict[object, TypedVerdict](), dict[str, str]()
    for verdict, cell, place in sorted(typed, key=lambda each: each.verdict.time or 0):
        if (answer := ANSWERS.get(key := label_key(cell)) or classes.get(key)) is None:
            named = f", nor one of the classes {[*classes]}" * bool(classes)
            cause = f"the verdict {cell[:40]!r} is neither 1 or 0, yes or no, nor skip{named}."
            raise InputError(f"{place}: {cause}")
        reviewer = spellings.setdefault(label_key(verdict.reviewer), verdict.reviewer)
        verdict = replace(verdict, answer=answer, reviewer=reviewer)
        whose = reviewer, verdict.settles, verdict.is_model_labelled
        if earlier := kept.pop(question := (verdict.subject, verdict.code, whose), None):
            before = earlier.verdict
            is_later = before.time and verdict.time and before.time < verdict.time
            if answer == "skip" and not is_later:
                verdict, cell, place = earlier
            elif before.answer not in (answer, "skip") and not (
                is_later or verdict.is_model_labelled
            ):
                raise InputError(
                    f"{place}: the verdict is {cell!r} here and {earlier.cell!r} elsewhere "
                    f"({earlier.place}). Keep one of them or, if two people gave them, name each "
                    "in a column reviewer."
                )
            verdict = replace(verdict, draw=before.draw or verdict.draw)
        kept[question] = TypedVerdict(verdict, cell, place)
    return [each.verdict for each in kept.values()]


def table_of(verdicts: Iterable[Verdict], codes: Iterable[str] = ()) -> pd.DataFrame:
    """A row for each reviewer and subject, with their latest answers, and a column for each code.

    A withdrawn answer is left out. ``codes`` get a column even if nothing answers them.
    """
    rows, wordings, names = dict[object, dict[str, Any]](), dict[object, dict[str, str]](), [*codes]
    for each in latest(verdicts):
        key = each.subject, each.reviewer, each.settles, each.draw
        subject = {"id": each.text_id or "", "bag": each.bag, "text": each.text}
        row = rows.setdefault(key, subject | (each.draw.cells() if each.draw else {}))
        wordings.setdefault(key, {})[each.code] = each.wording
        guess = "skip" if each.answer == "skip" else f"{each.probability or 0:.6f}"
        row[each.code] = f"model-labelled {guess}" if each.is_model_labelled else each.answer
        row |= {"reviewer": each.reviewer, "settles": "yes" * each.settles}
        row["time"] = pd.Timestamp(each.time, unit="s", tz="UTC").isoformat() if each.time else ""
        row["wording"] = wording_cell(wordings[key])
        names += [each.code] * (each.code not in names)
    columns = ["id", "bag", "text", *names, *DRAW_COLUMNS, "reviewer", "time", "settles", "wording"]
    return pd.DataFrame([*rows.values()], columns=columns)


def wording_cell(wordings: Mapping[str, str]) -> str:
    """What a row says of the questions that it answers, by their codes."""
    if [*wordings] == [ONLY_CODE]:
        return wordings[ONLY_CODE]
    return json.dumps(wordings, ensure_ascii=False)


def with_typed_cells(corpus: Corpus, sources: Any) -> Corpus:
    """With the cells of tables' column ``verdict``, which are part of a corpus's fingerprint."""
    given = (each for each in as_sources(sources) if not isinstance(each, Verdict))
    tables = [read_table(each, ("id", ONLY_CODE)) for each in given]
    if not (tables := [table for table in tables if table.find(ONLY_CODE)]):
        return corpus
    index, instances = TextIndex(corpus), corpus.instances
    positions = dict(zip(zip(index.bag_ids[index.owners], index.ids), index.positions))  # noqa: B905
    cells = dict(zip(instances["position"], instances.get("verdict", ()), strict=False))
    cells = {position: cell for position, cell in cells.items() if _is_filled(cell)}
    for table in tables:
        for each in typed_in(table, {ONLY_CODE: ONLY_CODE}, index, Codebook()):
            position = positions.get(each.verdict.subject[:2])
            if each.meaning != "skip" or position not in cells:
                cells[position] = each.cell
    column = instances["position"].map(cells).fillna("").astype(object)
    return replace(corpus, instances=instances.assign(verdict=column))


def _is_filled(cell: str) -> bool:
    return bool(cell) and label_key(cell) not in NO_VERDICT


def _located(asked: Verdict, index: TextIndex, is_logged: bool) -> Verdict:
    """A row that brings its own text may be of another table. Any other must be of this one."""
    text_id, bag = asked.text_id, asked.bag
    if text_id is None and not bag:
        raise InputError("the verdict has neither an id nor a bag.")
    found, place = locate(asked, index)
    if place is not None:
        return found
    places, what = index.matches(asked), f"the id {(text_id or bag)[:40]!r}"
    if places or not asked.text:
        raise InputError(f"{'several texts have' if places else 'no text has'} {what}. {_ADVICE}")
    if not any(map(str.isalpha, asked.text)) and {"?", "\ufffd"} & {*asked.text} and not is_logged:
        raise InputError(
            f"the text with {what} has lost its letters, and its row has moved. {_ADVICE}"
        )
    if text_id and index.has_ids and index.texts_named(text_id, bag) and not is_logged:
        raise InputError(f"the table's text with {what} is not this one. {_ADVICE}")
    return replace(asked, bag=bag.removeprefix("'"), text=asked.text.removeprefix("'"))


def _seconds(cell: str) -> float | None:
    """None for a time that a spreadsheet has rewritten, which orders nothing."""
    with suppress(ValueError):
        return float(pd.Timestamp.fromisoformat(cell).timestamp())
    return None


def _wording(cell: str, code: str, codebook: Codebook) -> str:
    """The codebook's own, if a spreadsheet has only damaged it."""
    with suppress(ValueError, AttributeError):
        cell = str(json.loads(cell).get(code, ""))
    present = " ".join(codebook.get(code, ()))
    return present if cell and is_same_text(cell, present) else cell
