"""A review's verdicts: the log, as it applies to the present table and codebook."""

import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

from lightning_mil.corpus.corpus import Corpus
from lightning_mil.state.erasures import KindOfIds
from lightning_mil.tables.ids import id_key
from lightning_mil.tables.labels import label_key
from lightning_mil.verdicts.codebook import Codebook
from lightning_mil.verdicts.finding import TextIndex, content_of, locate
from lightning_mil.verdicts.log import Entry, StoredLog, VerdictLog
from lightning_mil.verdicts.verdict import Subject, Verdict, adopted

NO_TIME = 0.0  # of a verdict from a table that does not say when it was given


class Records:
    """The log in memory, with the ids that the table has and the codes that the codebook has."""

    def __init__(self, stored: StoredLog, corpus: Corpus, codebook: Codebook) -> None:
        self.stored, self.index, self.codebook = stored, TextIndex(corpus), codebook
        self.entries: list[Entry] = []  # replaced, never changed, so any thread may read it
        self.erased: frozenset[str] = frozenset()  # of the table's people
        self._n_erasures = 0
        self._subjects: dict[Subject, Subject] = {}
        self._reading = threading.Lock()

    def catch_up(self, log: VerdictLog | None = None) -> list[Entry]:
        """Another server may write to the same log."""
        if log is None:
            with self.stored.transaction(writes=False) as log:
                return self.catch_up(log)
        with self._reading:
            entries, n_erasures = self.entries, len(log.erasures)
            if n_erasures < self._n_erasures:  # this transaction began before the last erasure
                return entries
            if has_erasure := n_erasures > self._n_erasures:
                self.erased = frozenset(log.erasures.among(self.index.bag_ids, self._kind_of_ids))
                entries, self._subjects = [], {}
            new = log.entries(entries[-1].number if entries else 0)
            if new or has_erasure:
                self.entries = entries + [Entry(n, self.located(verdict)) for n, verdict in new]
            self._n_erasures = n_erasures
            return self.entries

    @property
    def verdicts(self) -> list[Verdict]:
        return [entry.verdict for entry in self.entries]

    def located(self, verdict: Verdict) -> Verdict:
        if (subject := self._subjects.get(verdict.subject)) is None:
            subject = self._subjects[verdict.subject] = self._subject_of(verdict)
        if subject != verdict.subject:
            verdict = replace(verdict, bag=subject[0], text_id=subject[1], text=subject[2])
        return adopted(verdict, self.codebook)

    def append(self, log: VerdictLog, verdicts: Sequence[Verdict]) -> list[Entry]:
        """Except those on erased people."""
        erased = log.erasures.among({each.bag for each in verdicts}, self._kind_of_ids)
        return log.append([each for each in verdicts if each.bag not in erased])

    def take(self, given: Iterable[Verdict]) -> None:
        """Those of tables. One that was taken before does not undo a later correction."""
        timed = [replace(self.located(each), time=each.time or NO_TIME) for each in given]
        with self.stored.transaction() as log:
            known = {
                (question_of(each), _second(each)): each.answer for _, each in self.catch_up(log)
            }
            self.append(
                log, [v for v in timed if known.get((question_of(v), _second(v))) != v.answer]
            )
        self.catch_up()

    def erase(self, bags: Sequence[str]) -> list[bool]:
        """Whether the table or the log had each. The log may spell an id another way."""
        with self.stored.transaction() as log:
            logged = {(each.bag, self.located(each).bag) for each in log.verdicts()}
            spellings = [{bag, *(then for then, now in logged if now == bag)} for bag in bags]
            n_verdicts = [sum(map(log.erase, names)) for names in spellings]
        self.catch_up()
        return [
            bool(n or bag in self.index.bag_ids) for bag, n in zip(bags, n_verdicts, strict=True)
        ]

    @cached_property
    def _kind_of_ids(self) -> KindOfIds:
        """A table with both ann and Ann shows that erasing one must spare the other."""
        bags = self.index.bag_ids
        return "id" if len({*map(id_key, bags)}) < len(bags) else None

    def _subject_of(self, verdict: Verdict) -> Subject:
        found, place = locate(verdict, self.index)
        if place is not None or self.index.has_ids or verdict.text_id is None:
            return found.subject
        # A text of earlier tables may have had another row's number in each.
        return self._subjects.setdefault((found.bag, "", content_of(found.text)), found.subject)


def question_of(verdict: Verdict) -> object:
    """What stays the same when a verdict passes through a spreadsheet."""
    subject = verdict.bag, verdict.text_id, content_of(verdict.text)
    return subject, verdict.code, label_key(verdict.reviewer), verdict.settles


def _second(verdict: Verdict) -> int:
    return round(verdict.time or NO_TIME)
