"""``monitor``: the review queue of a table, or of all rows that a state has been given."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from lightning_mil.alerts.queue.people import COLUMNS, Person, Verdict
from lightning_mil.alerts.queue.posts import Post, content_of
from lightning_mil.alerts.queue.queue import TOO_OLD, ReviewQueue
from lightning_mil.alerts.queue.state import State
from lightning_mil.console import log_notes
from lightning_mil.corpus.corpus import Corpus
from lightning_mil.corpus.embedding import bags_for, in_models_order
from lightning_mil.corpus.timeline import LONGEST_ID
from lightning_mil.errors import InputError, NoTexts
from lightning_mil.model.bag_model import BagModel
from lightning_mil.options import as_list
from lightning_mil.schema import Schema
from lightning_mil.state.database import STATE_FILE, database_at
from lightning_mil.store.outputs import checked_output
from lightning_mil.tables.cells import as_number
from lightning_mil.tables.column_types import ColumnType, ColumnTypes
from lightning_mil.tables.files import write_table
from lightning_mil.tables.folders import files_of
from lightning_mil.tables.ids import id_key, respelling, without_decimals
from lightning_mil.tables.labels import YES_OR_NO, label_key
from lightning_mil.tables.notices import listed, notice
from lightning_mil.tables.partials import scratch_folder
from lightning_mil.tables.readers import read_table
from lightning_mil.tables.times import in_unit, is_likely_date
from lightning_mil.text.encoders.encoder import Encoder

log = logging.getLogger(__name__)
SECONDS_TO_WAIT = 600  # for another writer of the same state
NEEDS_TIME = "A state needs each text's time. Name its column in --data.time."
WORDS_OF_VERDICTS = {"confirmed": True, "confirm": True, "dismissed": False, "dismiss": False}
ORDER_OF_STATUSES = {"open": 0, "confirmed": 1}


def settings_of_streams(schema: Schema) -> dict[str, Any]:
    """Every text is read, and the ids are needed: row numbers would join different people."""
    columns = {name: schema.table.get(name) for name in ("time", "id")}
    return columns | {"bag": schema.table.get("bag") or "bag", "max_texts": None, "covariates": []}


@dataclass(frozen=True)
class MonitorRequest:
    """What one call of ``monitor`` asks for, besides the reading of its rows."""

    state: str | None = None
    verdicts: Any = None  # a table
    forget: Sequence[str] = ()
    changed: bool = False
    alert: dict[str, Any] = field(default_factory=dict)
    output: Path | None = None
    labelled: Path | None = None  # for the judged posts

    def __post_init__(self) -> None:
        if self.state == "":  # as from a shell variable that was not set
            raise InputError("--state is empty. Name a folder, or a PostgreSQL URL.")
        asked = {
            "verdicts": self.verdicts is not None,
            "forget": self.forget,
            "changed": self.changed,
            "labelled": self.labelled,
        }
        for name in asked if self.state is None else ():
            if asked[name]:
                raise InputError(f"--{name} has no effect without --state.")

    def spare(self, inputs: list[Path]) -> None:
        """Refuse an output that would replace one of these, the verdicts or the state."""
        if isinstance(self.verdicts, str | os.PathLike):
            inputs = [*inputs, *files_of(self.verdicts), Path(self.verdicts).expanduser()]
        if self.state:
            inputs = [*inputs, Path(self.state).expanduser() / STATE_FILE]
        for file in filter(None, (self.output, self.labelled)):
            inputs = [*inputs, checked_output(file, inputs)]


class GivenVerdict(NamedTuple):
    place: str  # in its table
    bag: str
    verdict: Verdict
    revision: int | None


class Monitor:
    """A model that alerts. It turns a corpus into posts, and a queue into tables."""

    def __init__(self, model: BagModel, encoder: Encoder | None) -> None:
        self.model, self.encoder, self.schema = model.only, encoder, model.schema
        self.alarm, self.features = self.model.alarm, list(self.schema.table.get("features") or [])
        self.label = self.model.target.labels[self.alarm.label]

    def state_at(self, place: str | Path, seconds_to_wait: float, may_create: bool = True) -> State:
        database = database_at(place, seconds_to_wait, may_create)
        return State(database, self.alarm, self.label, self.features, self.score)

    def run(
        self,
        pieces: Iterable[Corpus] | None,
        call: MonitorRequest,
        cache_dir: Path | None = None,
    ) -> pd.DataFrame:
        """One row a bag, riskiest first. The state takes all of the call or, after an error, none.

        The files are written before the commit, so that no kill can lose a new alert.
        """
        verdicts = [] if call.verdicts is None else self._verdicts_in(call.verdicts)
        with ExitStack() as stack:
            place = call.state or stack.enter_context(scratch_folder())
            state = self.state_at(place, SECONDS_TO_WAIT, may_create := pieces is not None)
            stack.callback(state.database.engine.dispose)
            with state.opened(call.alert, may_create) as queue:
                # A verdict is about the posts that a reviewer could have seen before this call.
                waiting = [given for given in verdicts if not _judge(queue, given)]
                unknown = [bag for bag in call.forget if not queue.forget(checked_id(bag))]
                for corpus in _nonempty(pieces or ()):
                    if call.state and "time" not in corpus.instances:
                        raise InputError(NEEDS_TIME)
                    # The cache would keep an erased person's features, and a state needs none.
                    self._read(corpus, queue, None if call.state else cache_dir)
                for given in waiting:
                    if not _judge(queue, given):
                        raise InputError(f"{given.place}: the state has no {given.bag[:40]!r}.")
                shown = _people_to_show(queue, call.changed)
                table = _table_of(shown)
                if call.labelled:
                    write_table(call.labelled, self.labelled_table(queue))
                if call.output:
                    write_table(call.output, table)
                queue.mark_shown(shown)
            if call.forget:
                state.database.scrub()
        notes = queue.notes
        notes["people erased"] = len(call.forget) - len(unknown)
        notice(
            notes, f"The state had no {listed(unknown)} to erase, and will take none.", len(unknown)
        )
        notice(notes, f"{notes[TOO_OLD]:,} {TOO_OLD}.", notes.pop(TOO_OLD, 0))
        log_notes(notes)
        log.log(logging.INFO if queue.alarm.calibration else logging.WARNING, queue.alarm.summary())
        return table

    def score(
        self, posts: Sequence[Post], types: ColumnTypes | None = None, cache_dir: Path | None = None
    ) -> list[float]:
        """Each post's evidence. ``types`` are those of the table that it came in."""
        vectors = [np.frombuffer(post.features, np.float32) for post in posts if post.features]
        corpus = Corpus(
            pd.DataFrame({"bag": ["posts"], "group": "posts", "label": ""}),
            pd.DataFrame({"row": np.arange(len(posts))}),
            np.array([0, len(posts)]),
            pa.array([post.text or "" for post in posts], pa.large_string()),
            np.stack(vectors) if vectors else None,
            tuple(self.features),
            column_types=types or ColumnTypes(text=ColumnType("text", as_typed=True)),
        )
        bags = bags_for(self.schema, self.encoder, corpus, cache_dir, None)
        return list(self.model.text_evidence(bags).tolist())

    def streams_of(self, corpus: Corpus, queue: ReviewQueue) -> dict[str, list[Post]]:
        """Each bag's posts, under the id that the state knows it by."""
        instances, n = corpus.instances, len(corpus.instances)
        if "time" not in instances:
            turns = np.arange(n) - corpus.offsets[corpus.owners] + 1
            instances = instances.assign(time=turns, tie_breaker=0, timestamp=turns.astype(str))
        texts = corpus.texts.to_pylist() if corpus.texts else [""] * n
        # PostgreSQL takes no NUL.
        texts = [text.replace("\0", "\N{REPLACEMENT CHARACTER}") for text in texts]
        vectors: list[Any] = [None] * n
        if corpus.features is not None:
            features = in_models_order(self.schema, corpus, corpus.as_bags()).features.numpy()
            vectors = [row.tobytes() for row in features.astype(np.float32)]
        ids: list[Any] = [None] * n
        parts = [0] * n
        if "id" in instances:
            ids = [checked_id(cell) for cell in instances["id"].tolist()]
            parts = instances.groupby("position").cumcount().tolist()
        places = (instances[name].tolist() for name in ("time", "tie_breaker", "timestamp"))
        posts = [*map(Post, *places, texts, map(content_of, texts, vectors), vectors, ids, parts)]
        bags = _known_spellings(corpus, queue)
        ends = pairwise(corpus.offsets)
        streams = {bag: posts[a:b] for bag, (a, b) in zip(bags, ends, strict=True)}
        is_numbered = as_number(posts[0].when) is not None
        for bag, person in queue.spelt_like(streams if is_numbered else ()).items():
            if bag in streams:
                _keep_stored_unit(streams[bag], person, queue)
        return streams

    def verdict_of(self, word: str) -> Verdict | None:
        """An empty cell, or an alert that is still open, has none."""
        if (key := label_key(word)) in ("", "open"):
            return None
        classes = {label_key(name): name == self.label for name in self.model.target.labels}
        if (is_right := (YES_OR_NO | classes | WORDS_OF_VERDICTS).get(key)) is None:
            raise InputError(f"the verdict {word[:40]!r} is neither confirmed nor dismissed.")
        return "confirmed" if is_right else "dismissed"

    def labelled_table(self, queue: ReviewQueue) -> pd.DataFrame:
        """The posts that were judged, with the training table's columns and classes."""
        names = self.schema.table
        others = [name for name in self.model.target.labels if name != self.label]
        harmless = others[0] if len(others) == 1 else f"not {self.label}"
        texts = as_list(names.get("text")) or ["text"] * (not self.features)
        columns = [names.get("bag") or "bag", names.get("id") or "id", names.get("time") or "time"]
        columns += [(as_list(names.get("label")) or ["label"])[0], *texts, *self.features]
        rows = [
            [
                bag,
                (post.id or f"#{post.revision}") + f"#{post.part + 1}" * bool(post.part),
                post.when,
                self.label if verdict == "confirmed" else harmless,
                *[post.text, *[""] * len(texts)][: len(texts)],
                *np.frombuffer(post.features or b"", np.float32),
            ]
            for bag, verdict, post in queue.judged_posts()
            if post.features or not self.features
        ]
        table = pd.DataFrame(rows, columns=columns)
        return table.loc[:, ~table.columns.duplicated(keep="last")]  # the id may be the time too

    def _read(self, corpus: Corpus, queue: ReviewQueue, cache_dir: Path | None) -> None:
        streams = self.streams_of(corpus, queue)
        queue.add(streams, lambda posts: self.score(posts, corpus.column_types, cache_dir))
        queue.notes.update(corpus.notes)

    def _verdicts_in(self, source: Any) -> list[GivenVerdict]:
        """Of a table with the columns ``bag`` and ``verdict``, or of an edited ``alerts.csv``."""
        bag_column, verdicts = self.schema.table.get("bag") or "bag", dict[str, GivenVerdict]()
        try:
            table = read_table(source, ["bag", bag_column, "verdict", "status", "revision"])
        except NoTexts:
            return []
        bags = table.names(table.require("bag", bag_column))
        words = table.names(table.require("verdict", "status"))
        seen = table.names("revision") if table.find("revision") else [""] * len(bags)
        for row, (bag, word, cell) in enumerate(zip(bags, words, seen, strict=True)):
            try:
                verdict = self.verdict_of(word)
                if verdict and cell and not id_key(cell).isdecimal():
                    raise InputError(f"the revision {cell[:40]!r} is no whole number.")
                if verdict:  # a log of decisions may have several for one person. The last holds
                    revision = int(id_key(cell)) if cell else None
                    verdicts[bag] = GivenVerdict(
                        table.place(row), checked_id(bag), verdict, revision
                    )
            except InputError as error:
                raise table.error(row, str(error)) from None
        return list(verdicts.values())


def checked_id(cell: str) -> str:
    """One that any database can hold and index."""
    cell = str(cell).strip()
    is_unstorable = any(c == "\0" or "\ud800" <= c <= "\udfff" for c in cell)
    if is_unstorable or not 0 < len(cell) <= LONGEST_ID:
        raise InputError(
            f"{cell[:40]!r} is no id, which has 1 to {LONGEST_ID} whole characters and no NUL."
        )
    return cell


def _nonempty(pieces: Iterable[Corpus]) -> Iterator[Corpus]:
    """A quiet hour's file has no texts. An error in a later piece must not pass for that."""
    rest = iter(pieces)
    try:
        yield from islice(rest, 1)
    except NoTexts as error:
        log.info("%s", error)
    yield from rest


def _judge(queue: ReviewQueue, given: GivenVerdict) -> bool:
    """Whether the state knows the person, or has erased them."""
    try:
        if person := queue.find(given.bag):
            is_new = queue.judge(person, given.verdict, given.revision)
            queue.notes[f"people {given.verdict}" if is_new else "verdicts given before"] += 1
            return True
    except InputError as error:
        raise InputError(f"{given.place}: {error}") from None
    is_erased = bool(queue.erased_among([given.bag.removeprefix("'"), given.bag]))
    queue.notes["verdicts on erased people left out"] += is_erased
    return is_erased


def _known_spellings(corpus: Corpus, queue: ReviewQueue) -> list[str]:
    """An id that the state holds in another spelling would start a second stream."""
    bags, types = [*map(checked_id, corpus.bags["bag"])], corpus.column_types
    name = next((name for name in reversed(types) if types[name].kind in ("id", "name")), None)
    if not name or types[name].as_typed or types[name].format:
        return bags
    known, respelt = queue.spelt_like(bags), {}
    others = {person.spelling: bag for bag, person in sorted(known.items())}
    for bag in sorted((given := set(bags)) - known.keys()):
        if (other := others.get(id_key(bag))) and other not in given:
            if types[name].kind == "id" and without_decimals(other) != bag:
                raise InputError(f"The id {bag[:40]!r} {respelling(other).replace('COLUMN', name)}")
            respelt[bag] = other
    return [respelt.get(bag, bag) for bag in bags]


def _keep_stored_unit(posts: list[Post], person: Person, queue: ReviewQueue) -> None:
    """Numbers that are no dates, such as ids, keep their scale when they gain a digit."""
    ends = [*queue.latest_posts(person, 1), posts[-1]]
    times = np.array([post.time for post in ends])
    numbers = np.array([as_number(post.when) for post in (*ends, *posts)], dtype=float)
    if is_likely_date(times).all() or np.isnan(numbers).any() or not times.all():
        return
    stored_unit, given_unit = np.rint(np.log10(np.abs(numbers[:2] / times)) / 3).astype(int)
    if stored_unit != given_unit:
        # A row that is sent again keeps its time, even if that was stored on another scale.
        stored = {old.when: old.time for old in queue.latest_posts(person, person.n_texts)}
        for post, time in zip(posts, in_unit(numbers[2:], stored_unit).tolist(), strict=True):
            post.time = stored.get(post.when, time)


def _people_to_show(queue: ReviewQueue, only_changed: bool) -> list[Person]:
    if not only_changed:
        return [person for some in queue.everyone() for person in some]
    return [*({each.number: each for each in queue.with_new_alerts()} | queue.changed).values()]


def _table_of(people: list[Person]) -> pd.DataFrame:
    ranked = sorted(people, key=lambda p: (ORDER_OF_STATUSES.get(p.status, 2), -p.logit, p.bag))
    table = pd.DataFrame([person.row() for person in ranked], columns=COLUMNS)
    return table.astype({"n_read": "Int64", "time": "string"})
