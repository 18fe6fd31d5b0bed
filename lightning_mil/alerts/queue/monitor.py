"""``monitor``: the review queue of a table, or of all rows that a state has been given."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import sqlalchemy as sa

from lightning_mil.alerts.queue.cases import COLUMNS, Case, Decision, Person
from lightning_mil.alerts.queue.harms import Harm, harms_of
from lightning_mil.alerts.queue.live import LiveFigures, live_figures
from lightning_mil.alerts.queue.posts import Post, checked_id, content_of
from lightning_mil.alerts.queue.posts_table import TOO_OLD
from lightning_mil.alerts.queue.queue import ReviewQueue
from lightning_mil.alerts.queue.reading import SECONDS_TO_WAIT
from lightning_mil.alerts.queue.sheets import (
    decision_in,
    read_sheet,
    record_sheet,
    spare_typed_verdicts,
)
from lightning_mil.alerts.queue.state import State
from lightning_mil.alerts.queue.swap import Permissions
from lightning_mil.console import log_notes
from lightning_mil.corpus.corpus import Corpus
from lightning_mil.corpus.embedding import bags_for, in_models_order
from lightning_mil.errors import InputError, NoTexts
from lightning_mil.model.bag_model import BagModel
from lightning_mil.options import as_list
from lightning_mil.schema import Schema
from lightning_mil.state.database import STATE_FILE, database_at
from lightning_mil.state.tables import cases
from lightning_mil.store.outputs import checked_output
from lightning_mil.tables.cells import as_number
from lightning_mil.tables.column_types import ColumnType, ColumnTypes
from lightning_mil.tables.files import write_table
from lightning_mil.tables.folders import files_of
from lightning_mil.tables.ids import id_key, respelling, without_decimals
from lightning_mil.tables.notices import listed, notice
from lightning_mil.tables.partials import scratch_folder
from lightning_mil.tables.times import in_unit, is_likely_date
from lightning_mil.text.encoders.encoder import Encoder
from lightning_mil.verdicts.codebook import ONLY_CODE

log = logging.getLogger(__name__)
NEEDS_TIME = "A state needs each text's time. Name its column in --data.time."


def settings_of_streams(schema: Schema, given: Mapping[str, Any]) -> dict[str, Any]:
    """Every text is read, and the ids are needed: row numbers would join different people."""
    for name in (name for name in ("thread", "parent") if given.get(name)):
        raise InputError(f"--data.{name} has no effect: a queue shows each post by itself.")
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
    live: Path | None = None  # for the live figures
    permissions: Permissions = field(default_factory=Permissions)

    def __post_init__(self) -> None:
        if self.state == "":  # as from a shell variable that was not set
            raise InputError("--state is empty. Name a folder, or a PostgreSQL URL.")
        asked = {
            "verdicts": self.verdicts is not None,
            "forget": self.forget,
            "changed": self.changed,
            "labelled": self.labelled,
            "live": self.live,
            "dry_run": self.permissions.dry_run,
            "force": self.permissions.force,
            "data.reworded": self.permissions.reworded,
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
        for file in filter(None, (self.output, self.labelled, self.live)):
            inputs = [*inputs, checked_output(file, inputs)]


class Monitor:
    """A model that alerts. It turns a corpus into posts, and a queue into tables."""

    def __init__(self, model: BagModel, encoder: Encoder | None, run: str | None = None) -> None:
        self.models, self.harms = [*model.harms.values()], harms_of(model)
        self.encoder, self.schema, self.loaded_from = encoder, model.schema, run
        self.features = list(self.schema.table.get("features") or [])
        self.label = ", ".join(h.label if h.code == ONLY_CODE else h.name for h in self.harms)

    def state_at(self, place: str | Path, seconds_to_wait: float, may_create: bool = True) -> State:
        database = database_at(place, seconds_to_wait, may_create)
        return State(database, self.harms, self.features, self.score, self.loaded_from)

    def run(
        self,
        pieces: Iterable[Corpus] | None,
        call: MonitorRequest,
        cache_dir: Path | None = None,
    ) -> pd.DataFrame:
        """A row for each case. The state takes all of the call or, after an error, none.

        The files are written before the commit, so that no kill can lose a new alert.
        """
        bag_column, is_dry = self.schema.table.get("bag") or "bag", call.permissions.dry_run
        rows = [] if call.verdicts is None else read_sheet(call.verdicts, bag_column, self.harms)

        def take_verdicts(queue: ReviewQueue) -> None:
            rows[:] = record_sheet(queue, rows)

        with ExitStack() as stack:
            place = call.state or stack.enter_context(scratch_folder())
            may_create = pieces is not None and not is_dry
            state = self.state_at(place, SECONDS_TO_WAIT, may_create)
            stack.callback(state.database.engine.dispose)
            # A verdict is about the posts that a reviewer could have seen before this call.
            with state.opened(call.alert, may_create, call.permissions, take_verdicts) as queue:
                queue.has_audits = bool(call.state)
                self._erase(call.forget, queue)
                for corpus in _nonempty(pieces or ()):
                    if call.state and "time" not in corpus.instances:
                        raise InputError(NEEDS_TIME)
                    # The cache would keep an erased person's features, and a state needs none.
                    self._read(corpus, queue, None if call.state else cache_dir)
                for row in record_sheet(queue, rows):
                    raise InputError(f"{row.place}: the state has no {row.bag[:40]!r}.")
                table = self._shown(queue, call)
                # They take time in proportion to the number of people.
                is_counted = call.state and (call.verdicts is not None or not call.changed)
                live = live_figures(queue) if is_counted else None
                if call.live and not is_dry:
                    write_table(call.live, (live or live_figures(queue)).table)
            _report(queue, live)
            if call.forget and not is_dry:
                state.database.scrub()
        table.attrs["live"] = live.table.to_dict("records") if live else []
        table.attrs["trial"] = [asdict(trial) for trial in state.trials]
        return table

    def score(
        self, posts: Sequence[Post], types: ColumnTypes | None = None, cache_dir: Path | None = None
    ) -> list[tuple[float, ...]]:
        """Each post's evidence for each harm. ``types`` are those of the table that it came in."""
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
        return [*zip(*(model.text_evidence(bags).tolist() for model in self.models), strict=True)]

    def streams_of(self, corpus: Corpus, queue: ReviewQueue) -> dict[str, list[Post]]:
        """Each bag's posts, under the id that the state knows it by."""
        instances, n = corpus.instances, len(corpus.instances)
        if "time" not in instances:
            turns = np.arange(n) - corpus.offsets[corpus.owners] + 1
            instances = instances.assign(time=turns, tie_breaker=0, timestamp=turns.astype(str))
        texts = corpus.texts.to_pylist() if corpus.texts else [""] * n
        texts, timestamps = ([*map(_without_nul, c)] for c in (texts, instances["timestamp"]))
        vectors: list[Any] = [None] * n
        if corpus.features is not None:
            features = in_models_order(self.schema, corpus, corpus.as_bags()).features.numpy()
            vectors = [row.tobytes() for row in features.astype(np.float32)]
        ids: list[Any] = [None] * n
        parts = [0] * n
        if "id" in instances:
            ids = [checked_id(cell) for cell in instances["id"].tolist()]
            parts = instances.groupby("position").cumcount().tolist()
        places = instances["time"].tolist(), instances["tie_breaker"].tolist(), timestamps
        posts = [*map(Post, *places, texts, map(content_of, texts, vectors), vectors, ids, parts)]
        bags = _known_spellings(corpus, queue)
        ends = pairwise(corpus.offsets)
        streams = {bag: posts[a:b] for bag, (a, b) in zip(bags, ends, strict=True)}
        is_numbered = as_number(posts[0].timestamp) is not None
        for bag, person in queue.cases.spelt_like(streams if is_numbered else ()).items():
            if bag in streams:
                _keep_stored_unit(streams[bag], person, queue)
        return streams

    def verdict_of(self, word: str, harm: Harm | None = None) -> Decision | None:
        return decision_in(word, harm or self.harms[0])

    def labelled_table(self, queue: ReviewQueue) -> pd.DataFrame:
        """The posts that were judged, with the training table's columns and classes."""
        names, harms = self.schema.table, self.harms
        texts = as_list(names.get("text")) or ["text"] * (not self.features)
        columns = [names.get("bag") or "bag", names.get("id") or "id", names.get("time") or "time"]
        labels = [harm.target for harm in harms]
        if len(self.schema.targets) == 1:
            labels = (as_list(names.get("label")) or ["label"])[:1]
        rows = [
            [
                bag,
                post.text_id + f"#r{post.revision}" * bool(post.is_replaced and post.id),
                post.timestamp,
                *(harm.class_for(answer) for harm, answer in zip(harms, answers, strict=True)),
                *[post.text, *[""] * len(texts)][: len(texts)],
                *np.frombuffer(post.features or b"", np.float32),
            ]
            for bag, answers, post in queue.judged_posts()
            if post.features or not self.features
        ]
        table = pd.DataFrame(rows, columns=[*columns, *labels, *texts, *self.features])
        return table.loc[:, ~table.columns.duplicated(keep="last")]  # the id may be the time too

    def _erase(self, bags: Sequence[str], queue: ReviewQueue) -> None:
        unknown = [bag for bag in bags if not queue.forget(checked_id(bag))]
        queue.notes["people erased"] = len(bags) - len(unknown)
        message = f"The state had no {listed(unknown)} to erase, and will take none."
        notice(queue.notes, message, len(unknown))

    def _read(self, corpus: Corpus, queue: ReviewQueue, cache_dir: Path | None) -> None:
        streams = self.streams_of(corpus, queue)
        queue.add(streams, lambda posts: self.score(posts, corpus.column_types, cache_dir))
        queue.notes.update(corpus.notes)

    def _shown(self, queue: ReviewQueue, call: MonitorRequest) -> pd.DataFrame:
        """The queue as a table, which is also written."""
        if call.changed:
            new = queue.cases.where(cases.c.is_new == sa.true())
            shown = [*(queue.changed | {case.number: case for case in new}).values()]
        else:
            shown = [case for some in queue.cases.everyones() for case in some]
        table = _table_of(shown, queue.review_order(queue.n_to_review()))
        if call.output and not call.permissions.dry_run:
            spare_typed_verdicts(call.output, queue)
            write_table(call.output, table)
        if call.labelled and not call.permissions.dry_run:
            write_table(call.labelled, self.labelled_table(queue))
            log.warning(
                "%s holds mostly people who were suspected, so a model that is fitted on it "
                "promises too much. Fit with --data.state instead.",
                call.labelled,
            )
        queue.mark_shown(shown)
        return table


def _without_nul(cell: str) -> str:
    """Spreadsheets and many readers of CSV stop at one."""
    return cell.replace("\0", "\N{REPLACEMENT CHARACTER}")


def _nonempty(pieces: Iterable[Corpus]) -> Iterator[Corpus]:
    """A quiet hour's file has no texts. An error in a later piece must not pass for that."""
    rest = iter(pieces)
    try:
        yield from islice(rest, 1)
    except NoTexts as error:
        log.info("%s", error)
    yield from rest


def _report(queue: ReviewQueue, live: LiveFigures | None) -> None:
    notes = queue.notes
    notice(notes, f"{notes[TOO_OLD]:,} {TOO_OLD}.", notes.pop(TOO_OLD, 0))
    log_notes(notes)
    is_calibrated = all(harm.alarm.calibration for harm in queue.harms.values())
    log.log(logging.INFO if is_calibrated else logging.WARNING, "%s", queue.summary())
    for line in live.lines if live else ():
        log.info("%s", line)
    for line in live.warnings if live else ():
        log.warning("%s", line)


def _known_spellings(corpus: Corpus, queue: ReviewQueue) -> list[str]:
    """An id that the state holds in another spelling would start a second stream."""
    bags, types = [*map(checked_id, corpus.bags["bag"])], corpus.column_types
    name = next((name for name in reversed(types) if types[name].kind in ("id", "name")), None)
    if not name:
        return bags
    if types[name].as_typed or types[name].format:
        queue.kind_of_ids = "id"
        return bags
    queue.kind_of_ids = "name" if types[name].kind == "name" else None
    known, respelt = queue.cases.spelt_like(bags), {}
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
    numbers = np.array([as_number(post.timestamp) for post in (*ends, *posts)], dtype=float)
    if is_likely_date(times).all() or np.isnan(numbers).any() or not times.all():
        return
    stored_unit, given_unit = np.rint(np.log10(np.abs(numbers[:2] / times)) / 3).astype(int)
    if stored_unit != given_unit:
        # A row that is sent again keeps its time, even if that was stored on another scale.
        stored = {old.timestamp: old.time for old in queue.latest_posts(person, person.n_texts)}
        for post, time in zip(posts, in_unit(numbers[2:], stored_unit).tolist(), strict=True):
            post.time = stored.get(post.timestamp, time)


def _table_of(shown: list[Case], review_order: list[int]) -> pd.DataFrame:
    """Open alerts come first, then the audits in their turns, the confirmed, and all others."""
    turns = {number: turn for turn, number in enumerate(review_order, 1)}

    def place(case: Case) -> tuple[Any, ...]:
        if case.is_audit:
            return 1, turns.get(case.number, 0)
        group = {"open": 0, "confirmed": 2}.get(case.status, 3)
        return group, -case.logit, case.person.bag, case.harm_place

    rows = [c.row() | {"to_review": turns.get(c.number)} for c in sorted(shown, key=place)]
    table = pd.DataFrame(rows, columns=COLUMNS)
    return table.astype({"n_read": "Int64", "time": "string", "to_review": "Int64"})
