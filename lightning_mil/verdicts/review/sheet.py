"""A review's ``verdicts.csv``: an export of the log, whose edits go back into the log."""

import csv
import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import pandas as pd

from lightning_mil.errors import InputError
from lightning_mil.tables.cells import as_number, as_text
from lightning_mil.tables.files import write_table
from lightning_mil.tables.labels import label_key
from lightning_mil.tables.readers import read_table
from lightning_mil.tables.writers import as_spreadsheet_text
from lightning_mil.verdicts.codebook import ONLY_CODE, Codebook
from lightning_mil.verdicts.log import Entry
from lightning_mil.verdicts.review.records import Records, question_of
from lightning_mil.verdicts.tables import as_verdicts, table_of, typed_verdicts
from lightning_mil.verdicts.verdict import Verdict, latest

AS_OF = "as_of"  # the column with the number of the log's last verdict when a row was written
SECONDS_UNCHANGED = 0.3  # after which a program is taken to have finished saving the file


class VerdictSheet:
    def __init__(self, file: Path, records: Records) -> None:
        self.file, self.records, self._lock = file, records, threading.RLock()
        self._written: list[Entry] = []
        self._columns: list[str] = []
        self._added: dict[str, dict[object, str]] = {}  # the user's own columns, by row
        self._stamp: tuple[int, ...] | None = None  # of the file, when it was last written here

    def keep_up(self) -> None:
        """A first answer is only appended, so that its time does not grow with the review."""
        with self._lock:
            entries, written = self.records.catch_up(), self._written
            if entries is written:
                return None
            is_continued = written and entries[len(written) - 1 : len(written)] == written[-1:]
            if not (self._is_as_written() and is_continued):
                return self.write()
            if not (new := [entry.verdict for entry in entries[len(written) :]]):
                return None
            askers, table = (
                {(each.subject, each.reviewer) for each in new},
                self._table(new, entries),
            )
            is_first = all((each.subject, each.reviewer) not in askers for _, each in written)
            if not is_first or len(latest(new)) < len(new) or [*table] != self._columns:
                return self.write()
            cells = as_spreadsheet_text(
                pd.Series(table.astype(object).fillna("").to_numpy().ravel())
            )
            with self.file.open("a", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows(cells.to_numpy().reshape(table.shape))
            self._written, self._stamp = entries, _stamp_of(self.file)

    def write(self, drops_edits: bool = False) -> None:
        """Anew, after what a user has changed in it has gone into the log.

        With ``drops_edits``, a file that cannot be read is replaced all the same.
        """
        with self._lock:
            try:
                taken = self._stamp
                while _stamp_of(self.file) != taken:  # it may be saved again while it is read
                    taken = _settled_stamp_of(self.file)
                    self._take_edits()
            except InputError as error:
                if not drops_edits:
                    advice = "Mend it or delete it. The log has every verdict of the page."
                    raise type(error)(f"{error} {advice}") from None
            if entries := self.records.catch_up():
                write_table(self.file, table := self._table((each for _, each in entries), entries))
                self._columns = [*table]
            else:
                self.file.unlink(missing_ok=True)
            self._written, self._stamp = entries, _stamp_of(self.file)

    def take_format_1(self, wording: str) -> None:
        """The file was then the only store, and did not say what was asked."""
        self.records.take(replace(each, wording=each.wording or wording) for each in self._read())
        self._stamp = _stamp_of(self.file)

    def _is_as_written(self) -> bool:
        return _stamp_of(self.file) == self._stamp

    def _table(self, verdicts: Iterable[Verdict], entries: list[Entry]) -> pd.DataFrame:
        codes = dict.fromkeys([*self.records.codebook, *(each.code for _, each in entries)])
        table = table_of(verdicts, codes).assign(**{AS_OF: entries[-1].number})
        rows = [*zip(table["bag"], table["id"], map(label_key, table["reviewer"]), strict=True)]
        for name, cells in self._added.items():
            table[name] = [cells.get(row, "") for row in rows]
        return table

    def _take_edits(self) -> None:
        """A copy that was open in a spreadsheet lacks later verdicts. Those were not deleted."""
        if not (self.file.exists() and self.file.stat().st_size):
            return
        records, table = self.records, read_table(self.file)
        numbers = map(as_number, table.names(AS_OF)) if table.find(AS_OF) else ()
        as_of = max(filter(None, numbers), default=None)
        typed = {question_of(each): each for each in self._with_logged_texts(self._read())}
        with records.stored.transaction() as log:
            entries = records.catch_up(log)
            present = _by_question(entries)
            copied = _by_question(each for each in entries if not as_of or each.number <= as_of)
            changed = [
                replace(each, wording=each.wording or " ".join(records.codebook.get(each.code, ())))
                for key, each in typed.items()
                if each.answer
                not in [said[key].answer for said in (copied, present) if key in said]
            ]
            deleted = [
                replace(each, answer="withdrawn")
                for key, each in copied.items()
                if as_of and key not in typed and present.get(key) == each
            ]
            records.append(log, [replace(each, time=time.time()) for each in (*deleted, *changed)])

    def _with_logged_texts(self, typed: list[Verdict]) -> list[Verdict]:
        """A row whose text was changed, as by a spelling checker, is still about the same text."""
        texts = defaultdict(set)
        for _, each in self.records.entries:
            texts[each.bag, each.text_id, each.reviewer].add(each.text)
        return [
            replace(each, text=min(logged))
            if each.time and len(logged := texts[each.bag, each.text_id, each.reviewer]) == 1
            else each
            for each in typed
        ]

    def _read(self) -> list[Verdict]:
        """Its verdicts, also on codes that the codebook no longer has. Added columns are kept."""
        records, table = self.records, read_table(self.file)
        earlier = dict.fromkeys([ONLY_CODE, *(each.code for _, each in records.catch_up())], ())
        typed = typed_verdicts(
            self.file, records.index, codes := Codebook(earlier | records.codebook)
        )
        rows = {
            each.place: (verdict.bag, verdict.text_id or "", label_key(verdict.reviewer))
            for each in typed
            for verdict in [records.located(each.verdict)]
        }
        ours = {*map(table.find, [*table_of([], codes), AS_OF])}
        self._added = {
            name: {
                rows.get(table.place(n)): as_text(cell) for n, cell in enumerate(table.cells(name))
            }
            for name in table.columns
            if name not in ours
        }
        return [records.located(each) for each in as_verdicts(typed, {})]


def _by_question(entries: Iterable[Entry]) -> dict[object, Verdict]:
    return {question_of(each): each for each in latest(entry.verdict for entry in entries)}


def _settled_stamp_of(file: Path) -> tuple[int, ...] | None:
    """A file that is saved in place is empty or cut at first."""
    while True:
        stamp = _stamp_of(file)
        time.sleep(SECONDS_UNCHANGED)
        if _stamp_of(file) == stamp:
            return stamp


def _stamp_of(file: Path) -> tuple[int, ...] | None:
    found = file.stat() if file.exists() else None
    return found and (found.st_ino, found.st_size, found.st_mtime_ns)
