"""A state in SQLite and in real PostgreSQL servers, as they are set up and used in the wild."""

import sqlite3
import subprocess
import threading
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from lightning_mil.alerts.queue.monitor import Monitor
from lightning_mil.state.database import BytesRemain, StateError
from lightning_mil.verdicts.draws import Draw
from lightning_mil.verdicts.log import StoredLog
from lightning_mil.verdicts.verdict import Verdict
from tests.alerts.fixtures import RUDE, rows, verdict

pytestmark = pytest.mark.xdist_group("alerts")
SECRET = Verdict("Zebediah", "yes", text_id="1", text="a xylophone")


def connect(url):
    return pytest.importorskip("psycopg").connect(url, autocommit=True)


def execute(url, *statements):
    with connect(url) as connection:
        for statement in statements:
            connection.execute(statement)


def has_bytes(url):
    """In the files of the state's tables, their indexes and their long values."""
    with connect(url) as connection:
        connection.execute("CHECKPOINT")
        files = connection.execute(
            "SELECT pg_relation_filepath(oid) FROM pg_class WHERE oid > 16383"
        )
        paths = [Path(url.partition("host=")[2], "data", file) for (file,) in files if file]
    return any(b"xylophone" in path.read_bytes() for path in paths)


def with_secret(place):
    stored = StoredLog(place, 5)
    with stored.transaction() as log:
        log.append([SECRET, Verdict("other", "no")])
    return stored


def erase(stored):
    with stored.transaction() as log:
        log.erase(SECRET.bag)
    stored.database.scrub()


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr("lightning_mil.state.database.SECONDS_FOR_READERS", 0.5)


def check_any_text(place, model, send):
    texts = ["Какой ДУРАК", "ΟΔΟΣ", "Cafe\N{COMBINING ACUTE ACCENT} 100%_ (x)", "😡\0\x1a000041"]
    given = [
        Verdict("Ярослав", "yes", text_id=f"é{n}", text=t, time=1.0) for n, t in enumerate(texts)
    ]
    given[0] = replace(given[0], reviewer="Zoë", draw=Draw(np.float32(0.25), np.int64(3), 9, "ab"))
    table = rows("Ярослав", range(4), RUDE).assign(text=lambda t: t["text"] + " " + texts)
    send(table.assign(at=[f"2024-03-01 10:0{n}\0" for n in range(4)]), place)
    assert send(None, place, verdicts=verdict("Ярослав", "yes"))["status"].item() == "confirmed"
    state = Monitor(model.model, model.reader.encoder).state_at(place, 5)
    with state.transaction() as queue:
        assert [entry.verdict for entry in queue.log.append(given)] == given
        for words, number in {
            "дурак": 0,
            "οδος": 1,
            "CAFÉ": 2,
            "%_ (": 2,
            "😡": 3,
            "é3": 3,
        }.items():
            assert [entry.verdict for entry in queue.log.search(words)] == [given[number]]
        for words, n_found in {"дурак": 1, "ЯРОС": 1, "дура.": 0, "1%": 0}.items():
            assert len(queue.page(None, None, 9, words)) == n_found
    state.database.engine.dispose()


def test_sqlite_holds_and_finds_any_text(model, send):
    check_any_text("state", model, send)


def test_postgresql_does_so_in_any_encoding(postgres, model, send):
    for encoding in ("UTF8", "SQL_ASCII", "LATIN1"):
        name = encoding.lower()
        execute(
            postgres[0], f"CREATE DATABASE {name} ENCODING {encoding} LOCALE 'C' TEMPLATE template0"
        )
        check_any_text(postgres[0].replace("/postgres?", f"/{name}?"), model, send)


def test_writers_take_turns_under_any_isolation(postgres):
    execute(url := postgres[0], "ALTER ROLE tuner SET default_transaction_isolation = serializable")

    def count(stored):
        for _ in range(10):
            with stored.transaction() as log:
                log.change_settings(count=log.settings.get("count", 0) + 1)

    threads = [threading.Thread(target=lambda: count(StoredLog(url))) for _ in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        [*map(step, threads)]
    with StoredLog(url).transaction(writes=False) as log:
        assert log.settings["count"] == 40


def test_an_erasure_in_postgresql_says_when_its_bytes_remain(postgres):
    stored = with_secret(url := postgres[0])
    with connect(url) as other:
        other.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
        other.execute("SELECT 1")
        with pytest.raises(BytesRemain, match="long transaction"):
            erase(stored)
    assert has_bytes(url)
    grants = ["USAGE ON SCHEMA", "ALL ON ALL TABLES IN SCHEMA"]
    execute(url, "CREATE ROLE guest LOGIN", *(f"GRANT {g} lightning_mil TO guest" for g in grants))
    with pytest.raises(BytesRemain, match="owner"):
        erase(StoredLog(url.replace("tuner@", "guest@")))
    assert has_bytes(url)
    erase(stored)
    assert not has_bytes(url)


def test_an_erasure_during_a_backup_freezes_nothing(postgres):
    stored = with_secret(url := postgres[0])
    with stored.transaction() as log:
        log.append([Verdict("other", "no", text_id=str(n), text="x" * 999) for n in range(999)])
    dump = sorted(Path("/usr/lib/postgresql").glob("*/bin/pg_dump"))[-1]
    with subprocess.Popen([dump, url], stdout=subprocess.PIPE) as backup:
        backup.stdout.read(1)  # it now waits for its reader, and holds its locks
        with pytest.raises(BytesRemain, match="backup"):
            erase(stored)
        stored.database.check()
        with stored.transaction() as log:
            assert log.about([SECRET.bag]) == []
        backup.stdout.read()
    erase(stored)
    assert not has_bytes(url)
    with connect(url) as other:
        other.execute("BEGIN; LOCK lightning_mil.posts")
        with pytest.raises(StateError, match="lock timeout"):
            stored.database.check()


def test_an_erasure_in_sqlite_says_when_its_bytes_remain():
    stored = with_secret("state")
    with closing(sqlite3.connect("state/state.sqlite", isolation_level=None)) as other:
        other.executescript("BEGIN; SELECT * FROM verdicts")
        with pytest.raises(BytesRemain, match="long transaction"):
            erase(stored)
        other.execute("COMMIT")
        erase(stored)
        assert not any(b"xylophone" in file.read_bytes() for file in Path("state").iterdir())
    with stored.transaction() as log:
        assert log.append([Verdict("third", "no")])[0].number == 3


def test_readers_of_sqlite_go_on_during_a_large_write():
    reader = with_secret("state")
    with StoredLog("state").transaction() as writing:
        writing.append([Verdict("a", "no", text_id=str(n), text="x" * 50_000) for n in range(200)])
        reader.database.check()
        with reader.transaction(writes=False) as log:
            assert log.last_number == 2


def test_an_erasure_sees_what_only_vacuum_knows(postgres):
    """A prepared transaction holds the rows back, and is no session."""
    url, restart = postgres
    execute(url, "ALTER SYSTEM SET max_prepared_transactions = 1")
    restart(0)
    stored = with_secret(url)
    execute(url, "BEGIN", "SELECT txid_current()", "PREPARE TRANSACTION 'held'")
    with pytest.raises(BytesRemain, match="long transaction"):
        erase(stored)
    assert has_bytes(url)
