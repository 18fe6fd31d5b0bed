"""The review queue, within one transaction of its state."""

import hashlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa

from lightning_mil.alerts.alarm import Alarm
from lightning_mil.alerts.queue.people import Person, Verdict
from lightning_mil.alerts.queue.posts import MINUTE, Post, is_repeat, paired
from lightning_mil.errors import InputError
from lightning_mil.state.database import erased, people, posts
from lightning_mil.tables.ids import id_key, without_decimals

IN_ONE_QUERY = 500
NEW, EDITED, REPEATED = "new texts", "texts that replaced an earlier version", "texts read before"
OF_ERASED = "texts of erased people left out"
TOO_OLD = "texts from before those that the earlier release kept, taken as read already"
POST_FIELDS = [each.name for each in fields(Post)]

Streams = Mapping[str, Sequence[Post]]  # by bag
Scorer = Callable[[Sequence[Post]], Sequence[float]]

_stored = sa.select(*(posts.c[name] for name in POST_FIELDS))
_OF_PERSON = _stored.where(posts.c.person == sa.bindparam("person"))
_NEAR = _OF_PERSON.where(posts.c.time.between(sa.bindparam("first"), sa.bindparam("last")))
_WITH_IDS = _OF_PERSON.where(posts.c.id.in_(sa.bindparam("ids", expanding=True)))
_ONE_POST = (posts.c.person == sa.bindparam("owner")) & (posts.c.revision == sa.bindparam("post"))


class Change(NamedTuple):
    """A post to store, and the one that it replaces. One of them may be lacking."""

    bag: str
    new: Post | None
    old: Post | None


@dataclass
class ReviewQueue:
    connection: Any
    alarm: Alarm
    salt: str  # of the hashes of erased people's ids
    notes: Counter[str] = field(default_factory=Counter)
    changed: dict[int, Person] = field(default_factory=dict)  # by this transaction

    # People.

    def spelt_like(self, bags: Iterable[str]) -> dict[str, Person]:
        """The people with these ids, in this spelling or another."""
        found = (
            self._people(people.c.spelling.in_(some)) for some in _chunks({*map(id_key, bags)})
        )
        return {person.bag: person for some in found for person in some}

    def find(self, bag: str) -> Person | None:
        """By an id that may have been through ``alerts.csv`` and a spreadsheet."""
        spellings = [bag, bag.removeprefix("'"), without_decimals(bag)]
        known = self.spelt_like(spellings)
        if found := next((known[each] for each in spellings if each in known), None):
            return found
        if known and not self.erased_among([bag]):
            raise InputError(
                f"The state has no {bag[:40]!r}, but it has {min(known)[:40]!r}. Give the id as "
                "the queue has it."
            )
        return None

    def erased_among(self, bags: Iterable[str]) -> set[str]:
        """In any spelling, unless the state knows that one as somebody else."""
        digests = {bag: self._digest(bag) for bag in bags}
        queries = (
            sa.select(erased).where(erased.c.digest.in_(some)) for some in _chunks(digests.values())
        )
        found = {digest for query in queries for digest in self.connection.scalars(query)}
        matching = {bag for bag, digest in digests.items() if digest in found}
        return matching - self.spelt_like(matching).keys()

    def everyone(self) -> Iterator[list[Person]]:
        """Some at a time."""
        last = 0
        while some := self._people(people.c.number > last, [people.c.number], IN_ONE_QUERY):
            last = some[-1].number
            yield some

    def with_new_alerts(self) -> list[Person]:
        return self._people(people.c.is_new == sa.true())

    def page(
        self, status: str, after: tuple[float, int] | None, most: int, search: str = ""
    ) -> list[Person]:
        """Riskiest first. ``after`` is the logit and the number of the last person before it."""
        condition = people.c.status == status
        if after:
            condition &= sa.tuple_(people.c.logit, people.c.number) < after
        if search:
            said = posts.c.text.icontains(search, autoescape=True) | (posts.c.id == search)
            has_said = sa.exists().where(posts.c.person == people.c.number, said)
            condition &= people.c.bag.icontains(search, autoescape=True) | has_said
        return self._people(condition, [people.c.logit.desc(), people.c.number.desc()], most)

    def count(self, status: str) -> int:
        counted = sa.select(sa.func.count()).where(people.c.status == status)
        return int(self.connection.scalar(counted))

    def save(self, some: Collection[Person]) -> None:
        if some:
            update = people.update().where(people.c.number == sa.bindparam("person"))
            self.connection.execute(update, [vars(each) | {"person": each.number} for each in some])

    # Posts.

    def changes(self, streams: Streams) -> list[Change]:
        """What these posts would change. Repeats change nothing."""
        known, gone = self.spelt_like(streams), self.erased_among(streams)
        changes: list[Change] = []
        for bag, stream in streams.items():
            if bag in gone:
                self.notes[OF_ERASED] += len(stream)
            elif bag in known:
                changes += self._changes_of(known[bag], stream)
            else:
                changes += [Change(bag, post, None) for post in stream]
        return changes

    def add(self, streams: Streams, score: Scorer) -> None:
        if not (changes := self.changes(streams)):
            return
        unread = [change.new for change in changes if change.new]
        for post, evidence in zip(unread, score(unread), strict=True):
            post.evidence = evidence
        known = self._admit(dict.fromkeys(change.bag for change in changes))
        deleted, inserted, times = [], [], dict[str, set[float]]()
        for bag, new, old in changes:
            person = known[bag]
            person.n_texts += bool(new) - bool(old)
            times.setdefault(bag, set()).update(post.time for post in (new, old) if post)
            if old:
                deleted.append({"owner": person.number, "post": old.revision})
            if new:
                self._number(new, old, person)
                inserted.append({name: getattr(new, name) for name in POST_FIELDS})
                inserted[-1]["person"] = person.number
        if deleted:
            self.connection.execute(posts.delete().where(_ONE_POST), deleted)
        if inserted:
            self.connection.execute(posts.insert(), inserted)
        edited = {bag for bag, _, old in changes if old}  # deleting abuse must not hide its alert
        for bag, changed_times in times.items():
            person = known[bag]
            if bag not in edited and self._awaited(person, changed_times):
                person.assess_anew(self.connection, self.alarm, min(changed_times))
            else:
                person.assess(self.connection, self.alarm, min(changed_times))
        self._keep([known[bag] for bag in times])

    def latest_posts(self, person: Person, most: int, skipped: int = 0) -> list[Post]:
        order = (posts.c.time.desc(), posts.c.tie.desc())
        return self._posts(_OF_PERSON.order_by(*order).limit(most).offset(skipped), person)

    def evidence_of(self, person: Person) -> list[Post]:
        revisions = [post["revision"] for post in person.evidence]
        found = self._posts(_OF_PERSON.where(posts.c.revision.in_(revisions)), person)
        return sorted(found, key=lambda post: revisions.index(post.revision))

    def judged_posts(self) -> Iterator[tuple[str, Verdict, Post]]:
        """Those that a verdict is about, with the bag and the verdict."""
        judged = (
            _stored.add_columns(people.c.bag, people.c.verdict)
            .join(people, people.c.number == posts.c.person)
            .where(posts.c.revision <= people.c.judged_revision, posts.c.text.is_not(None))
            .order_by(posts.c.person, posts.c.time, posts.c.tie)
        )
        for *post, bag, verdict in self.connection.execute(judged):
            yield bag, verdict, Post(*post)

    def score_again(self, score: Scorer, can_score: Callable[[Post], bool]) -> tuple[int, int]:
        """How many posts were scored, and how many could not be. Those raise no score any more."""
        key, last, n_scored, n_lost = sa.tuple_(posts.c.person, posts.c.revision), (0, 0), 0, 0
        chunk = _stored.add_columns(posts.c.person).order_by(*key.clauses).limit(IN_ONE_QUERY)
        while rows := self.connection.execute(chunk.where(key > last)).all():
            stored = [Post(*row[:-1]) for row in rows]
            readable = [*filter(can_score, stored)]
            scores = iter(score(readable) if readable else ())
            values = [
                {"owner": row.person, "post": post.revision}
                | {"evidence": next(scores) if can_score(post) else min(post.evidence, 0)}
                for row, post in zip(rows, stored, strict=True)
            ]
            self.connection.execute(posts.update().where(_ONE_POST), values)
            n_scored, n_lost = n_scored + len(readable), n_lost + len(rows) - len(readable)
            last = (rows[-1].person, rows[-1].revision)
        return n_scored, n_lost

    def restore(self, person: Person, stream: Sequence[Post]) -> None:
        """Of a migrated state. Its alerts stay as they are."""
        self.connection.execute(people.insert(), [vars(person)])
        rows = [asdict(post) | {"person": person.number} for post in stream]
        self.connection.execute(posts.insert(), rows)
        person.assess(self.connection, self.alarm, np.inf)
        self.save([person])

    # Decisions.

    def decide_again(self) -> tuple[int, int]:
        """For another model or operating point. How many alerts it raised, and withdrew."""
        n_raised = n_withdrawn = 0
        for some in self.everyone():
            for person in some:
                was_open = person.status == "open"
                if person.read_before is None:
                    person.assess_anew(self.connection, self.alarm)
                else:  # the posts that raised its alert may be lost
                    person.assess(self.connection, self.alarm, person.read_before)
                if was_open != (person.status == "open"):
                    n_raised, n_withdrawn = n_raised + (not was_open), n_withdrawn + was_open
                    self.changed[person.number] = person
            self.save(some)
        return n_raised, n_withdrawn

    def judge(self, person: Person, verdict: Verdict, revision: int | None = None) -> bool:
        """Whether it counts. The reviewer saw ``revision``, so later posts are new evidence."""
        if revision is not None and not 0 < revision <= person.revision:
            raise InputError(f"{person.bag[:40]!r} has revisions from 1 to {person.revision}.")
        seen = revision or person.revision
        is_given = verdict == person.verdict and (
            seen == person.judged_revision or (revision is None and person.status == verdict)
        )
        if is_given or seen < person.judged_revision:
            return False
        person.status = person.verdict = verdict
        person.judged_revision, person.is_new = seen, False
        if verdict == "dismissed":
            person.alert = None
        person.assess(self.connection, self.alarm)
        self._keep([person])
        return True

    def mark_shown(self, some: Iterable[Person]) -> None:
        shown = [person for person in some if person.is_new]
        for person in shown:
            person.is_new = False
        self.save(shown)

    def forget(self, bag: str) -> bool:
        """Whether the state had this person. Only a hash stays, which keeps their posts out."""
        if person := self.find(bag):
            self.connection.execute(posts.delete().where(posts.c.person == person.number))
            self.connection.execute(people.delete().where(people.c.number == person.number))
            self.changed.pop(person.number, None)
        digest = self._digest(person.bag if person else bag)
        self.connection.execute(erased.delete().where(erased.c.digest == digest))
        self.connection.execute(erased.insert(), [{"digest": digest}])
        return person is not None

    def _digest(self, bag: str) -> str:
        return hashlib.sha256(f"{self.salt}{id_key(bag)}".encode()).hexdigest()

    def _people(
        self, condition: Any, order: Sequence[Any] = (), most: int | None = None
    ) -> list[Person]:
        query = sa.select(people).where(condition).order_by(*order).limit(most)
        return [Person(**row._mapping) for row in self.connection.execute(query)]

    def _posts(self, query: Any, person: Person, **values: Any) -> list[Post]:
        rows = self.connection.execute(query, values | {"person": person.number})
        return [Post(*row) for row in rows]

    def _keep(self, some: list[Person]) -> None:
        self.save(some)
        self.changed |= {person.number: person for person in some}

    def _admit(self, bags: Collection[str]) -> dict[str, Person]:
        """These people, of whom some may be new."""
        known = self.spelt_like(bags)
        if unknown := [bag for bag in bags if bag not in known]:
            last = self.connection.scalar(sa.select(sa.func.max(people.c.number))) or 0
            known |= {bag: Person(n, bag, id_key(bag)) for n, bag in enumerate(unknown, last + 1)}
            self.connection.execute(people.insert(), [vars(known[bag]) for bag in unknown])
        return known

    def _changes_of(self, person: Person, stream: Sequence[Post]) -> Iterator[Change]:
        recent = [
            post for post in stream if person.read_before is None or post.time >= person.read_before
        ]
        self.notes[TOO_OLD] += len(stream) - len(recent)
        if not recent:
            return
        times, ids = [post.time for post in recent], Counter(post.id for post in recent if post.id)
        near = self._posts(_NEAR, person, first=min(times) - MINUTE, last=max(times) + MINUTE)
        near += [old for some in _chunks(ids) for old in self._posts(_WITH_IDS, person, ids=some)]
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

    def _awaited(self, person: Person, times: set[float]) -> bool:
        """Whether an alert was raised before all posts of its time had come, and none was later."""
        if person.status != "open" or not person.alert or person.alert["at"] not in times:
            return False
        later = sa.select(posts.c.time).where(
            posts.c.person == person.number, posts.c.time > person.alert["at"]
        )
        return set(self.connection.scalars(later.distinct())) <= times


def _chunks(values: Iterable[str]) -> Iterator[list[str]]:
    listed = list(values)
    return (listed[start : start + IN_ONE_QUERY] for start in range(0, len(listed), IN_ONE_QUERY))
