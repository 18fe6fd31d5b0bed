"""The stored posts, and what a batch changes in them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import sqlalchemy as sa

from lightning_mil.alerts.queue.cases import Person
from lightning_mil.alerts.queue.posts import MINUTE, Post, is_repeat, paired
from lightning_mil.state.tables import IN_ONE_QUERY, chunks, posts

NEW, EDITED, REPEATED = "new texts", "texts that replaced an earlier version", "texts read before"
TOO_OLD = "texts from before those that the earlier release kept, taken as read already"
POST_FIELDS = [each.name for each in fields(Post)]

Scorer = Callable[[Sequence[Post]], Sequence[tuple[float, ...]]]

STORED = sa.select(*(posts.c[name] for name in POST_FIELDS))
_OF_PERSON = STORED.where(posts.c.person == sa.bindparam("person"))
_CURRENT = _OF_PERSON.where(~posts.c.is_replaced)
_NEAR = _CURRENT.where(posts.c.time.between(sa.bindparam("first"), sa.bindparam("last")))
_WITH_IDS = _CURRENT.where(posts.c.id.in_(sa.bindparam("ids", expanding=True)))
_ONE_POST = (posts.c.person == sa.bindparam("owner")) & (posts.c.revision == sa.bindparam("post"))


class Change(NamedTuple):
    """A post to store, and the one that it replaces. One of them may be lacking."""

    bag: str
    new: Post | None
    old: Post | None


@dataclass
class PostsTable:
    connection: Any
    notes: Counter[str]

    def latest(self, person: Person, most: int, skipped: int = 0) -> list[Post]:
        order = (posts.c.time.desc(), posts.c.tie_breaker.desc())
        return self._read(_CURRENT.order_by(*order).limit(most).offset(skipped), person)

    def up_to(self, person: Person, revision: int, most: int, also: Sequence[int]) -> list[Post]:
        """In order: the latest of those that had come by then, and those of ``also``."""
        earlier = _OF_PERSON.where(posts.c.revision <= revision).order_by(posts.c.time.desc())
        found = self._read(earlier.limit(most), person) + self.with_revisions(person, also)
        distinct = {post.revision: post for post in found}.values()
        return sorted(distinct, key=lambda post: (post.time, post.tie_breaker))

    def with_revisions(self, person: Person, revisions: Sequence[int]) -> list[Post]:
        found = self._read(_OF_PERSON.where(posts.c.revision.in_(revisions)), person)
        return sorted(found, key=lambda post: revisions.index(post.revision))

    def with_text_id(self, person: Person, text_id: str, seen: int | None = None) -> Post | None:
        """Its latest version, or the latest up to the revision that was ``seen``."""
        versions = self._read(_OF_PERSON.where(posts.c.revision <= (seen or 2**31 - 1)), person)
        named = (post for post in versions if post.text_id == text_id)
        return max(named, key=lambda post: post.revision, default=None)

    def times_after(self, person: Person, time: float) -> set[float]:
        later = sa.select(posts.c.time).where(posts.c.person == person.number, posts.c.time > time)
        return set(self.connection.scalars(later.distinct()))

    def everyones(self) -> Iterator[list[tuple[int, Post]]]:
        """Some at a time, each with its person's number."""
        key, last = sa.tuple_(posts.c.person, posts.c.revision), (0, 0)
        chunk = STORED.add_columns(posts.c.person).order_by(*key.clauses).limit(IN_ONE_QUERY)
        while rows := self.connection.execute(chunk.where(key > last)).all():
            last = (rows[-1].person, rows[-1].revision)
            yield [(row.person, Post(*row[:-1])) for row in rows]

    def changes_of(self, person: Person, stream: Sequence[Post]) -> Iterator[Change]:
        recent = [
            post for post in stream if person.read_before is None or post.time >= person.read_before
        ]
        self.notes[TOO_OLD] += len(stream) - len(recent)
        if not recent:
            return
        times, ids = [post.time for post in recent], Counter(post.id for post in recent if post.id)
        near = self._read(_NEAR, person, first=min(times) - MINUTE, last=max(times) + MINUTE)
        near += [old for some in chunks(ids) for old in self._read(_WITH_IDS, person, ids=some)]
        stored, edited = [*{old.revision: old for old in near}.values()], set()
        for post, old in paired(recent, stored):
            gains_id = old and post.id and not old.id and post.content == old.content
            if old and is_repeat(post, old) and not gains_id:
                self.notes[REPEATED] += 1
            else:
                edited.add(post.id)
                yield Change(person.bag, post, old)
        for old in stored:  # an edit may leave its row with fewer sentences
            if old.id and old.id in edited and old.part >= ids[old.id]:
                yield Change(person.bag, None, old)

    def apply(self, changes: Iterable[tuple[Person, Change, bool]]) -> None:
        """With each change comes whether its earlier version is to stay, as evidence."""
        deleted, replaced, inserted = list[Any](), list[Any](), []
        for person, (_, new, old), keeps_old in changes:
            person.n_texts += bool(new) - bool(old)
            if new:
                self._number(new, old, person)
                times = [
                    t for t in (new.time, person.first_time, person.last_time) if t is not None
                ]
                person.first_time, person.last_time = min(times), max(times)
                inserted.append({name: getattr(new, name) for name in POST_FIELDS})
                inserted[-1]["person"] = person.number
            if old:
                stays = keeps_old and not (new and new.revision == old.revision)
                key = {"owner": person.number, "post": old.revision}
                (replaced if stays else deleted).append(key)
        self._write(posts.update().where(_ONE_POST).values(is_replaced=True), replaced)
        self._write(posts.delete().where(_ONE_POST), deleted)
        self._write(posts.insert(), inserted)

    def save_evidence(self, some: Iterable[tuple[int, Post]]) -> None:
        rows = [{"owner": n, "post": post.revision, "evidence": post.evidence} for n, post in some]
        self._write(posts.update().where(_ONE_POST), rows)

    def _read(self, query: Any, person: Person, **values: Any) -> list[Post]:
        rows = self.connection.execute(query, values | {"person": person.number})
        return [Post(*row) for row in rows]

    def _write(self, statement: Any, rows: list[Any]) -> None:
        if rows:
            self.connection.execute(statement, rows)

    def _number(self, new: Post, old: Post | None, person: Person) -> None:
        """Give a post its revision. One with only a new id or time is no new evidence."""
        if old:
            new.id = new.id or old.id
            new.versions = [*old.versions, *([(old.content, old.time)] if old.content else [])]
        if old and old.content in (None, new.content):
            new.revision = old.revision
            self.notes[REPEATED] += 1
        else:
            new.revision = person.revision = person.revision + 1
            self.notes[EDITED if old else NEW] += 1
        new.first_revision = old.first_revision if old else new.revision
