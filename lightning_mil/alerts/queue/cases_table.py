"""The stored people and their cases."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import sqlalchemy as sa

from lightning_mil.alerts.queue.cases import Case, Person
from lightning_mil.alerts.queue.harms import Harm
from lightning_mil.state.tables import IN_ONE_QUERY, cases, chunks, people, posts
from lightning_mil.state.text import contains
from lightning_mil.tables.ids import id_key

BY_SCORE, BY_LOT = (cases.c.logit.desc(), cases.c.number.desc()), (cases.c.lot,)
IS_OPEN, IS_AUDIT = cases.c.status == "open", cases.c.audit == "waiting"
_JOINED = sa.select(cases, people).join(people, people.c.number == cases.c.person)


@dataclass
class CasesTable:
    connection: Any
    harms: Mapping[str, Harm]

    def spelt_like(self, bags: Iterable[str]) -> dict[str, Person]:
        """The people with these ids, in this spelling or another."""
        queries = (
            people.select().where(people.c.spelling.in_(some))
            for some in chunks({*map(id_key, bags)})
        )
        rows = (row for query in queries for row in self.connection.execute(query).mappings())
        return {row["bag"]: Person(**row) for row in rows}

    def where(
        self, condition: Any, order: Sequence[Any] = (), most: int | None = None
    ) -> list[Case]:
        found, query = [], _JOINED.where(condition).order_by(*order).limit(most)
        for row in self.connection.execute(query):
            values = dict(zip(cases.c.keys(), row, strict=False))
            values["person"] = Person(**dict(zip(people.c.keys(), row[len(values) :], strict=True)))
            found.append(self._named(Case(**values)))
        return found

    def numbers(self, condition: Any, order: Sequence[Any], most: int | None = None) -> list[int]:
        query = sa.select(cases.c.number).where(condition).order_by(*order).limit(most)
        return list(self.connection.scalars(query))

    def numbered(self, numbers: Sequence[int]) -> list[Case]:
        found = (self.where(cases.c.number.in_(some)) for some in chunks(numbers))
        by_number = {case.number: case for some in found for case in some}
        return [by_number[number] for number in numbers]

    def by_bag(self, some_people: Iterable[Person]) -> dict[str, list[Case]]:
        """Each one's cases, in the order of the harms. They share the given ``Person``."""
        by_number = {person.number: person for person in some_people}
        found: dict[str, list[Case]] = {person.bag: [] for person in by_number.values()}
        stored = (
            case for some in chunks(by_number) for case in self.where(cases.c.person.in_(some))
        )
        for case in sorted(stored, key=lambda case: case.harm_place):
            case.person = by_number[case.person.number]
            found[case.person.bag].append(case)
        return found

    def everyones(self) -> Iterator[list[Case]]:
        """Some at a time."""
        last = 0
        while some := self.where(cases.c.number > last, [cases.c.number], IN_ONE_QUERY):
            last = some[-1].number
            yield some

    def count(self, condition: Any) -> int:
        counted = sa.select(sa.func.count()).select_from(cases).where(condition)
        return int(self.connection.scalar(counted))

    def page(
        self, condition: Any, after: tuple[float, int] | None, most: int, search: str
    ) -> list[Case]:
        if after:
            condition &= sa.tuple_(cases.c.logit, cases.c.number) < after
        if search:
            said = contains(posts.c.text, search) | (posts.c.id == search)
            has_said = sa.exists().where(posts.c.person == people.c.number, said)
            condition &= contains(people.c.bag, search) | has_said
        return self.where(condition, BY_SCORE, most)

    def admit(self, bags: Sequence[str]) -> list[Person]:
        """New people, with a case for each harm."""
        last = self._last_number(people)
        admitted = [Person(number, bag, id_key(bag)) for number, bag in enumerate(bags, last + 1)]
        if admitted:
            self.connection.execute(people.insert(), [*map(vars, admitted)])
            self._open(admitted, self.harms)
        return admitted

    def follow_harms(self, earlier: Collection[str]) -> None:
        """Close the cases of harms that are gone, and open those of new ones."""
        self.connection.execute(cases.delete().where(cases.c.harm.not_in([*self.harms])))
        if new := [code for code in self.harms if code not in earlier]:
            for some in chunks(self.connection.execute(people.select()).mappings()):
                self._open([Person(**row) for row in some], new)

    def note_held_out(self, some: Collection[Case]) -> None:
        for code, harm in self.harms.items():
            of_harm = [case for case in some if case.harm == code]
            logits = harm.alarm.held_out_logits([case.person.bag for case in of_harm])
            for case, value in zip(of_harm, logits.tolist(), strict=True):
                case.held_out = None if np.isnan(value) else value

    def save(self, some: Collection[Case]) -> None:
        if some:
            update = cases.update().where(cases.c.number == sa.bindparam("case"))
            self.connection.execute(update, [_row(each) | {"case": each.number} for each in some])

    def save_people(self, some: Collection[Person]) -> None:
        update = people.update().where(people.c.number == sa.bindparam("person"))
        self.connection.execute(update, [vars(each) | {"person": each.number} for each in some])

    def delete(self, person: Person) -> None:
        for column in (posts.c.person, cases.c.person, people.c.number):
            self.connection.execute(column.table.delete().where(column == person.number))

    def _open(self, some_people: Sequence[Person], codes: Collection[str]) -> None:
        pairs = ((person, code) for person in some_people for code in codes)
        opened = [Case(n, *pair) for n, pair in enumerate(pairs, self._last_number(cases) + 1)]
        self.note_held_out(opened)
        self.connection.execute(cases.insert(), [*map(_row, opened)])

    def _last_number(self, table: Any) -> int:
        return int(self.connection.scalar(sa.select(sa.func.max(table.c.number))) or 0)

    def _named(self, case: Case) -> Case:
        harm = self.harms[case.harm]
        case.harm_name, case.harm_place = harm.name, harm.place
        return case


def _row(case: Case) -> dict[str, Any]:
    return {each.name: getattr(case, each.name) for each in cases.c} | {
        "person": case.person.number
    }
