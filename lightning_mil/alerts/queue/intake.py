"""Rows that are sent to a server. A bad one is refused by itself."""

import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from lightning_mil.alerts.queue.cases import Case
from lightning_mil.alerts.queue.monitor import Monitor
from lightning_mil.alerts.queue.posts import Post
from lightning_mil.alerts.queue.state import State
from lightning_mil.corpus.corpus import Corpus
from lightning_mil.corpus.table import TableSource
from lightning_mil.errors import InputError, NoTexts
from lightning_mil.state.database import StateError
from lightning_mil.tables.cells import LazyColumns, Table

SOURCE = "the request"
Rows = dict[int, dict[str, Any]]  # by their numbers in a request, from 1


@dataclass
class Receipt:
    refused: dict[int, str] = field(default_factory=dict)  # the reason, by the row's number
    notes: Counter[str] = field(default_factory=Counter)
    changed: dict[int, Case] = field(default_factory=dict)


@dataclass
class Intake:
    monitor: Monitor
    state: State
    data: TableSource  # says how rows are read
    model_lock: threading.Lock = field(default_factory=threading.Lock)

    def take(self, rows: Sequence[Any]) -> Receipt:
        """When this returns, every row that is not refused has been committed."""
        numbered, receipt = dict(enumerate(rows, 1)), Receipt()
        objects = {number: row for number, row in numbered.items() if isinstance(row, dict)}
        receipt.refused |= dict.fromkeys(numbered.keys() - objects.keys(), "It is no JSON object.")
        if objects:
            self._take(objects, receipt)
        return receipt

    def _take(self, rows: Rows, receipt: Receipt) -> None:
        """Rows that cannot be read together are halved, until the bad ones stand alone."""
        try:
            corpus = self._corpus_of(rows)
            # Reading left these out, as empty or as repeats. Alone, each shows which it is.
            for number in sorted(rows.keys() - set(corpus.instances["row"].tolist())):
                self._take({number: rows[number]}, receipt)
            self._store(corpus, receipt)
        except StateError:
            raise
        except InputError as error:
            numbers = [*rows]
            if len(numbers) == 1:
                lacks = "It has no text, or no bag."
                receipt.refused[numbers[0]] = lacks if isinstance(error, NoTexts) else str(error)
                return
            for half in (numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]):
                self._take({number: rows[number] for number in half}, receipt)

    def _corpus_of(self, rows: Rows) -> Corpus:
        keys = (key for row in rows.values() for key in row)
        columns = LazyColumns(keys, lambda key: [row.get(key) for row in rows.values()])
        return self.data.with_options(path=Table(SOURCE, columns, [*rows])).corpus

    def _store(self, corpus: Corpus, receipt: Receipt) -> None:
        scores: dict[tuple[str | None, bytes | None], tuple[float, ...]] = {}

        def score(posts: Sequence[Post]) -> list[tuple[float, ...]]:
            if unscored := [post for post in posts if (post.text, post.features) not in scores]:
                with self.model_lock:
                    found = self.monitor.score(unscored, corpus.column_types)
                scores.update(zip(((p.text, p.features) for p in unscored), found, strict=True))
            return [scores[post.text, post.features] for post in posts]

        # The model reads them before the state is locked, so that several servers work at once.
        with self.state.transaction(writes=False) as queue:
            changes = queue.changes(self.monitor.streams_of(corpus, queue))
        score([change.new for change in changes if change.new])
        with self.state.transaction() as queue:
            queue.add(self.monitor.streams_of(corpus, queue), score)
        receipt.notes.update(queue.notes)
        receipt.changed |= queue.changed
