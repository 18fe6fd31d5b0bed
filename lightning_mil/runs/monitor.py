"""``monitor``: the review queue of a table, or of all rows that a state has been given."""

import hashlib
import json
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lightning_mil.alerts.streams import TOO_OLD, Post, Stream
from lightning_mil.bags import BagSet
from lightning_mil.data.corpus import Corpus
from lightning_mil.errors import InputError, require_known_format
from lightning_mil.io.ids import id_key, respelling, without_decimals
from lightning_mil.io.notices import notice, shorten
from lightning_mil.model.target_model import TargetModel
from lightning_mil.runs.console import log_notes
from lightning_mil.schema import Schema

FORMAT_VERSION = 1
STATE_FILE = "state.sqlite"
COLUMNS = ["bag", "alert", "score", "time", "n_read", "n_texts", "evidence"]
LONGEST_SHOWN = 280  # characters
SECONDS_TO_WAIT = 600  # for another monitor of the same state


def settings_of_streams(schema: Schema) -> dict[str, Any]:
    """Every text is read, and the ids are needed: row numbers would join different people."""
    stored = schema.table
    unused: dict[str, Any] = {"max_texts": None, "covariates": []}
    return {"bag": stored.get("bag") or "bag", "time": stored.get("time")} | unused


def review_queue(
    model: TargetModel,
    pieces: Iterable[Corpus],
    embed: Callable[[Corpus], BagSet],
    state: Path | None,
) -> pd.DataFrame:
    """One row a bag, riskiest first. The state takes all of the rows or, after an error, none."""
    notes = Counter[str]()
    with _opened(state, model) as database:
        known = {bag for (bag,) in database.execute("SELECT bag FROM streams")}
        spellings = {id_key(bag): bag for bag in sorted(known)}
        for corpus in pieces:
            if state and "time" not in corpus.instances:
                raise InputError("A state needs each text's time. Name its column in --data.time.")
            _read(model, _with_known_ids(corpus, known, spellings), embed, database, notes)
            notes.update(corpus.notes)
        rows = [
            {"bag": bag, **Stream.of(json.loads(stored)).row()}
            for bag, stored in database.execute("SELECT bag, stream FROM streams")
        ]
    if too_old := notes.pop(TOO_OLD, 0):
        notice(notes, f"{too_old:,} {TOO_OLD}. If they are new, feed all rows to a new state.")
    log_notes(notes)
    queue = pd.DataFrame(rows, columns=COLUMNS).astype({"n_read": "Int64", "time": "string"})
    order = {"alert": False, "score": False, "bag": True}
    return queue.sort_values([*order], ascending=[*order.values()], ignore_index=True)


def _with_known_ids(corpus: Corpus, known: set[str], spellings: dict[str, str]) -> Corpus:
    """An id that the state holds in another spelling would start a second stream."""
    types = corpus.column_types
    name = next((name for name in reversed(types) if types[name].kind in ("id", "name")), None)
    if not name or types[name].as_typed or types[name].format:
        return corpus
    respelt, bags = {}, set(corpus.bags["bag"])
    for bag in sorted(bags - known):
        if (other := spellings.get(id_key(bag))) and other not in bags:
            if types[name].kind == "id" and without_decimals(other) != bag:
                raise InputError(f"The id {bag[:40]!r} {respelling(other).replace('COLUMN', name)}")
            respelt[bag] = other
    renamed = corpus.bags["bag"].map(lambda bag: respelt.get(bag, bag))
    return replace(corpus, bags=corpus.bags.assign(bag=renamed))


def _read(
    model: TargetModel,
    corpus: Corpus,
    embed: Callable[[Corpus], BagSet],
    database: sqlite3.Connection,
    notes: Counter[str],
) -> None:
    if "time" not in corpus.instances:
        turns = np.arange(len(corpus.instances)) - corpus.offsets[corpus.owners] + 1
        corpus.instances[["time", "tie", "when"]] = pd.DataFrame(
            {0: turns, 1: 0, 2: turns.astype(str)}
        )
    places = list(
        zip(corpus.instances["time"].tolist(), corpus.instances["tie"].tolist(), strict=True)
    )
    streams, is_new = {}, []
    for bag, (start, end) in zip(corpus.bags["bag"], pairwise(corpus.offsets), strict=True):
        stored = database.execute("SELECT stream FROM streams WHERE bag = ?", [bag]).fetchone()
        streams[bag] = Stream.of(json.loads(stored[0])) if stored else Stream()
        is_new += streams[bag].unread(places[start:end], notes)
    if not any(is_new):
        return
    new = corpus.with_instances(np.flatnonzero(is_new))
    evidence = model.text_evidence(embed(new)).tolist()
    times, ties, typed = (new.instances[name].tolist() for name in ("time", "tie", "when"))
    texts = new.texts.to_pylist() if new.texts else [f"row {row}" for row in new.instances["row"]]
    shown = (
        shorten(" ".join(text.split()), LONGEST_SHOWN) if effect > 0 else ""
        for text, effect in zip(texts, evidence, strict=True)
    )
    posts = list(map(Post, times, ties, evidence, typed, shown))
    for bag, (start, end) in zip(new.bags["bag"], pairwise(new.offsets), strict=True):
        streams[bag].read(posts[start:end], model.alarm)
        database.execute(
            "REPLACE INTO streams VALUES (?, ?)", [bag, json.dumps(vars(streams[bag]))]
        )


@contextmanager
def _opened(state: Path | None, model: TargetModel) -> Iterator[sqlite3.Connection]:
    """One transaction. Without a state, it is of a temporary database."""
    arrays = (np.asarray(array).tobytes() for array in model.alarm.arrays().values())
    digest = hashlib.sha256(b"".join(arrays)).hexdigest()
    if state:
        state.mkdir(parents=True, exist_ok=True)
    file = state / STATE_FILE if state else ""
    try:
        with closing(sqlite3.connect(file, SECONDS_TO_WAIT)) as database, database:
            database.execute("BEGIN IMMEDIATE")
            if not database.execute("SELECT * FROM sqlite_master").fetchone():
                database.execute("CREATE TABLE about (format_version, model)")
                database.execute("CREATE TABLE streams (bag TEXT PRIMARY KEY, stream TEXT)")
                database.execute("INSERT INTO about VALUES (?, ?)", [FORMAT_VERSION, digest])
            version, owner = database.execute("SELECT format_version, model FROM about").fetchone()
            require_known_format(Path(file), version, FORMAT_VERSION)
            if owner != digest:
                raise InputError(f"{state} is the state of another model. Choose another --state.")
            yield database
    except sqlite3.DatabaseError as error:
        raise InputError(f"Cannot use the state {file} ({error}). It is left as it was.") from error
