"""The log of verdicts. It only grows, and only an erasure deletes from it."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import sqlalchemy as sa

from lightning_mil.errors import InputError
from lightning_mil.state.database import change_settings, database_at, settings_in
from lightning_mil.state.erasures import Erasures
from lightning_mil.state.formats import make_current
from lightning_mil.state.tables import chunks
from lightning_mil.state.tables import verdicts as rows
from lightning_mil.state.text import contains
from lightning_mil.verdicts.draws import Draw
from lightning_mil.verdicts.verdict import Verdict

COLUMNS = ("bag", "text_id", "text", "code", "reviewer")  # a verdict's other fields are JSON


class Entry(NamedTuple):
    number: int  # rises in the order of the commits, and is never used again
    verdict: Verdict


class Clash(InputError):
    """Another reviewer has decided the same question since this one saw it."""

    def __init__(self, later: list[Entry]) -> None:
        self.later, last = later, later[-1].verdict
        name = last.reviewer or "Another reviewer"
        super().__init__(f"{name} has just answered {last.answer} to this, so nothing was saved.")


@dataclass
class VerdictLog:
    """Within one transaction of its state."""

    connection: Any

    @property
    def erasures(self) -> Erasures:
        return Erasures.in_state(self.connection)

    @property
    def settings(self) -> dict[str, Any]:
        """The state's, as plain values."""
        return settings_in(self.connection)

    def change_settings(self, **changes: Any) -> None:
        change_settings(self.connection, **changes)

    @property
    def last_number(self) -> int:
        return int(self.connection.scalar(sa.select(sa.func.max(rows.c.number))) or 0)

    def append(self, verdicts: Sequence[Verdict], seen: int | None = None) -> list[Entry]:
        """``seen`` is the last number that the reviewer knew of. Without it, nothing clashes."""
        if not verdicts:
            return []
        if seen is not None:
            self.refuse_clashes(verdicts, seen)
        last, now = self.last_number, time.time()
        timed = [replace(each, time=now) if each.time is None else each for each in verdicts]
        self.connection.execute(rows.insert(), [*map(_row_of, timed)])
        return self.entries(after=last)

    def refuse_clashes(self, verdicts: Sequence[Verdict], seen: int) -> None:
        reviewers = {(each.subject, each.code): each.reviewer for each in verdicts}
        later = [
            Entry(number, other)
            for number, other in self.about({each.bag for each in verdicts}, seen)
            if other.is_decided
            # Two reviewers without a name may be two people.
            and (reviewer := reviewers.get((other.subject, other.code))) is not None
            and (reviewer != other.reviewer or not reviewer)
        ]
        if later:
            raise Clash(later)

    def undoing(self, number: int) -> Verdict:
        """The verdict that takes this one back: its reviewer's one before, or a withdrawal."""
        if not (found := self._entries(rows.c.number == number)):
            raise InputError(f"There is no verdict {number} to take back.")
        undone = found[0].verdict
        earlier = [
            entry.verdict
            for entry in self.about([undone.bag])
            if entry.number < number and _question(entry.verdict) == _question(undone)
        ]
        return replace(earlier[-1] if earlier else replace(undone, answer="withdrawn"), time=None)

    def entries(self, after: int = 0) -> list[Entry]:
        return self._entries(rows.c.number > after)

    def verdicts(self) -> list[Verdict]:
        return [entry.verdict for entry in self.entries()]

    def about(self, bags: Iterable[str], after: int = 0) -> list[Entry]:
        """On these people and their texts."""
        conditions = (rows.c.bag.in_(some) & (rows.c.number > after) for some in chunks({*bags}))
        return sorted(entry for condition in conditions for entry in self._entries(condition))

    def search(
        self,
        words: str = "",
        reviewer: str | None = None,
        before: int | None = None,
        most: int = 50,
    ) -> list[Entry]:
        """Latest first. ``words`` are a text's id, or a part of a text or of a person's id."""
        condition = sa.true() if before is None else rows.c.number < before
        if reviewer is not None:
            condition &= rows.c.reviewer == reviewer
        if words:
            is_named = (rows.c.text_id == words) | contains(rows.c.bag, words)
            condition &= is_named | contains(rows.c.text, words)
        return self._entries(condition, rows.c.number.desc(), most)

    def erase(self, bag: str) -> int:
        """How many verdicts went. Their bytes stay until the database is scrubbed."""
        self.erasures.add(bag)
        return int(self.connection.execute(rows.delete().where(rows.c.bag == bag)).rowcount)

    def _entries(
        self, condition: Any, order: Any = rows.c.number, most: int | None = None
    ) -> list[Entry]:
        query = rows.select().where(condition).order_by(order).limit(most)
        return [Entry(row.number, _verdict_of(row)) for row in self.connection.execute(query)]


class StoredLog:
    """The log in a folder or at a PostgreSQL URL. Any thread or process may use it."""

    def __init__(self, place: str | Path, seconds_to_wait: float = 30, may_create: bool = True):
        self.database = database_at(place, seconds_to_wait, may_create)
        with self.database.transaction() as connection:
            make_current(self.database, connection, may_create)

    @contextmanager
    def transaction(self, writes: bool = True) -> Iterator[VerdictLog]:
        """What it appends is on disk when it ends."""
        with self.database.transaction(writes) as connection:
            yield VerdictLog(connection)


def _question(verdict: Verdict) -> object:
    return verdict.subject, verdict.code, verdict.reviewer, verdict.settles


def _row_of(verdict: Verdict) -> dict[str, Any]:
    details = asdict(verdict)
    return {name: details.pop(name) for name in COLUMNS} | {"details": details}


def _verdict_of(row: Any) -> Verdict:
    fields = row.details | {name: getattr(row, name) for name in COLUMNS}
    if draw := fields.get("draw"):
        fields["draw"] = Draw(**{name: _frozen(value) for name, value in draw.items()})
    return Verdict(**fields)


def _frozen(value: Any) -> Any:
    """JSON gives a tuple back as a list."""
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
