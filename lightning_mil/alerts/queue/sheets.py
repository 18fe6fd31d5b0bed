"""Tables of verdicts on a queue: plain lists, and copies of ``alerts.csv`` that were filled in."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from lightning_mil.alerts.queue.cases import ANSWERS, Case, Decision, answer_on_person
from lightning_mil.alerts.queue.harms import Harm
from lightning_mil.alerts.queue.posts import checked_id, spellings_of
from lightning_mil.alerts.queue.queue import ReviewQueue
from lightning_mil.errors import InputError, NoTexts
from lightning_mil.tables.cells import Table
from lightning_mil.tables.ids import id_key
from lightning_mil.tables.labels import YES_OR_NO, label_key
from lightning_mil.tables.readers import read_table
from lightning_mil.verdicts.codebook import ONLY_CODE
from lightning_mil.verdicts.log import Entry
from lightning_mil.verdicts.verdict import Answer, Verdict, standing

WORDS_OF_VERDICTS = {"confirmed": True, "confirm": True, "dismissed": False, "dismiss": False}
NO_VERDICT = ("", "open")
OF_ERASED, GIVEN_BEFORE = "verdicts on erased people left out", "verdicts given before"


@dataclass(frozen=True)
class SheetRow:
    place: str  # in its table
    bag: str
    harm: str
    word: str
    reviewer: str
    text_id: str  # if it is about one post
    marked_ids: tuple[str, ...]
    revision: int | None
    # What ``monitor`` wrote, which tells a status that was typed from one that was left.
    is_status: bool
    last_verdict: int | None
    was_waiting: bool | None


class Typed(NamedTuple):
    row: SheetRow
    case: Case
    verdict: Verdict


def decision_in(word: str, harm: Harm) -> Decision | None:
    """An empty cell, or an alert that is still open, has none."""
    if (key := label_key(word)) in NO_VERDICT:
        return None
    classes = {label_key(name): name == harm.label for name in harm.classes}
    if (is_right := (YES_OR_NO | classes | WORDS_OF_VERDICTS).get(key)) is None:
        raise InputError(f"the verdict {word[:40]!r} is neither confirmed nor dismissed.")
    return "confirmed" if is_right else "dismissed"


def read_sheet(source: Any, bag_column: str, harms: Sequence[Harm]) -> list[SheetRow]:
    """The rows that say something."""
    try:
        table = read_table(source, ["bag", bag_column, "verdict", "status", "revision"])
    except NoTexts:
        return []
    by_harm = [harm.code for harm in harms if harm.code != ONLY_CODE and table.find(harm.code)]
    columns = {"": table.require("verdict", "status", *by_harm)}
    if columns[""] in map(table.find, by_harm):
        columns = {code: code for code in by_harm}
    return [
        row for harm, column in columns.items() for row in _rows(table, bag_column, harm, column)
    ]


def _rows(table: Table, bag_column: str, harm: str, column: str) -> Iterator[SheetRow]:
    blank = [""] * len(table.rows)
    names = ("status", "harm", "reviewer", "marked_ids", "revision", "last_verdict", "alert")
    cells = {
        name: table.names(name) if table.find(name) else blank for name in (*names, "is_audit")
    }
    bags, words = table.names(table.require("bag", bag_column)), table.names(column)
    ids = table.names("id") if table.find("id") and table.find("text") else blank
    for index, (bag, word, text_id) in enumerate(zip(bags, words, ids, strict=True)):
        row = {name: values[index] for name, values in cells.items()}
        is_status = not word or column == table.find("status")
        word = word or (row["status"] if not harm else "")
        marked_ids = tuple(filter(None, map(str.strip, row["marked_ids"].split("|"))))
        if label_key(word) in NO_VERDICT and not marked_ids:
            continue
        try:
            numbers = [_whole_number(row[name], name) for name in ("revision", "last_verdict")]
            was_waiting = "1" in map(id_key, (row["alert"], row["is_audit"]))
            yield SheetRow(
                *(table.place(index), checked_id(bag), harm or row["harm"], word, row["reviewer"]),
                *(text_id, marked_ids, numbers[0], is_status, numbers[1]),
                was_waiting if row["alert"] else None,
            )
        except InputError as error:
            raise table.error(index, str(error)) from None


def _whole_number(cell: str, name: str) -> int | None:
    if cell and not (id_key(cell).isdecimal() and len(cell) < 12):
        raise InputError(f"the {name} {cell[:40]!r} is no whole number.")
    return int(id_key(cell)) if cell else None


class _Cases:
    """Those that a sheet is about, with their histories, fetched at once."""

    def __init__(self, queue: ReviewQueue, rows: Sequence[SheetRow]) -> None:
        bags = {spelling for row in rows for spelling in spellings_of(row.bag)}
        self.queue, self.by_bag = queue, queue.cases.by_bag(queue.cases.spelt_like(bags).values())
        self.histories = queue.history(self.by_bag)

    def find(self, row: SheetRow) -> Case | None:
        for bag in (bag for bag in spellings_of(row.bag) if bag in self.by_bag):
            return self.by_bag[bag][self.queue.harm_named(row.harm).place]
        self.queue.find(row.bag)  # it refuses another spelling of an id
        return None

    def history(self, case: Case) -> list[Entry]:
        return self.histories[case.person.bag, case.harm]

    def is_erased(self, row: SheetRow) -> bool:
        return bool(self.queue.erased_among(spellings_of(row.bag)))


def record_sheet(queue: ReviewQueue, rows: Sequence[SheetRow]) -> list[SheetRow]:
    """The rows on people whom the state does not know are left over."""
    cases, unknown, given = _Cases(queue, rows), [], dict[tuple[str, str, str], list[Typed]]()
    for row in rows:
        try:
            if case := cases.find(row):
                typed = [*_typed_in(row, case, cases)]
                queue.notes[GIVEN_BEFORE] += not typed
                for verdict in typed:
                    question = verdict.bag, verdict.code, verdict.text_id or ""
                    given.setdefault(question, []).append(Typed(row, case, verdict))
            elif cases.is_erased(row):
                queue.notes[OF_ERASED] += 1
            else:
                unknown.append(row)
        except InputError as error:
            raise InputError(f"{row.place}: {error}") from None
    verdicts = []
    for question in sorted(given):
        for row, case, verdict in _last_words(given[question]):
            is_news = case.is_changed_by(verdict, cases.history(case), row.revision is not None)
            verdicts += [verdict] * is_news
            what = "posts judged" if verdict.text_id else f"people {_decision(verdict)}"
            queue.notes[what if is_news else GIVEN_BEFORE] += 1
    if verdicts:
        queue.record(verdicts)
    return unknown


def _decision(verdict: Verdict) -> str:
    return "confirmed" if verdict.answer == "yes" else "dismissed"


def _last_words(given: list[Typed]) -> list[Typed]:
    """Each reviewer's on one question. The order of the rows means nothing."""
    last: dict[str, Typed] = {}
    for row, case, verdict in sorted(given, key=lambda each: each.verdict.revision or 0):
        for other_row, _, other in last.values():
            are_two = verdict.reviewer and other.reviewer and verdict.reviewer != other.reviewer
            if (
                other.revision == verdict.revision
                and other.answer != verdict.answer
                and not are_two
            ):
                raise InputError(
                    f"{row.place} contradicts {other_row.place} on {row.bag[:40]!r}. Delete one of "
                    "them, or name two reviewers in a column `reviewer`."
                )
        last[verdict.reviewer] = Typed(row, case, verdict)
    return [last[reviewer] for reviewer in sorted(last)]


def _typed_in(row: SheetRow, case: Case, cases: _Cases) -> Iterator[Verdict]:
    """The verdicts in a row, without what ``monitor`` wrote there, or has taken from it before."""
    queue, history = cases.queue, cases.history(case)
    last = float("inf") if row.last_verdict is None else row.last_verdict
    before = [entry.verdict for entry in history if entry.number <= last]
    since = [entry.verdict for entry in history if entry.number > last]
    written = {each.text_id for each in standing(before) if each.answer == "yes"}
    answers: dict[str, Answer] = {each: "yes" for each in row.marked_ids if each not in written}
    if decision := decision_in(row.word, queue.harms[case.harm]):
        was_waiting = row.was_waiting
        if was_waiting is None:
            was_waiting = case.status == "open" or case.is_audit
        is_as_written = row.is_status and answer_on_person(before)[0] == ANSWERS[decision]
        if not is_as_written or (decision == "dismissed" and was_waiting):
            answers[row.text_id] = ANSWERS[decision]
    for text_id, answer in answers.items():
        post = _post_named(text_id, case, row, queue) if text_id else None
        # A name cannot overrule others, and nor can a sheet that was written before their verdicts.
        settles = not row.reviewer and not any(each.reviewer for each in since)
        verdict = queue.verdict_on(case, answer, post, row.revision, reviewer=row.reviewer)
        if _gist(verdict) not in map(_gist, since):
            yield replace(verdict, settles=settles)


def _gist(verdict: Verdict) -> object:
    return verdict.subject, verdict.reviewer, verdict.answer, verdict.revision


def _post_named(text_id: str, case: Case, row: SheetRow, queue: ReviewQueue) -> Any:
    for spelling in spellings_of(text_id):
        if post := queue.posts.with_text_id(case.person, spelling, row.revision):
            return post
    raise InputError(f"{row.bag[:40]!r} has no post {text_id[:40]!r}, or has edited it since.")


def spare_typed_verdicts(output: Path, queue: ReviewQueue) -> None:
    """Refuse to write over an earlier queue into which verdicts were typed that the log lacks."""
    try:
        table = read_table(output, ["bag", "status"]) if output.is_file() else None
    except InputError:
        return  # it is no table
    if table is None or not (table.find("bag") and table.find("status")):
        return
    advice = "Rename the file and give it as --verdicts, or choose another --output."
    cases = _Cases(queue, rows := read_sheet(table, "bag", [*queue.harms.values()]))
    for row in rows:
        if _is_unsaved(row, cases):
            raise InputError(f"{row.place} has a verdict that would be overwritten. {advice}")


def _is_unsaved(row: SheetRow, cases: _Cases) -> bool:
    # The file may be of another state, or of harms that are gone. A status there had a verdict.
    is_typed = not (row.is_status and row.last_verdict)
    try:
        case = cases.find(row)
    except InputError:
        return is_typed
    if not case:
        return is_typed and not cases.is_erased(row)
    if row.last_verdict and row.last_verdict not in dict(cases.history(case)):
        return is_typed
    given = {(each.subject, each.answer) for _, each in cases.history(case)}
    try:
        return any((each.subject, each.answer) not in given for each in _typed_in(row, case, cases))
    except InputError:
        return True
