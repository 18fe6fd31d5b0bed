"""A state's database: SQLite or PostgreSQL."""

import json
import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from filelock import FileLock

from lightning_mil.errors import InputError, first_line
from lightning_mil.state.tables import PERSONAL, about
from lightning_mil.tables.files import replacing

STATE_FILE = "state.sqlite"
SCHEMA = "lightning_mil"  # in PostgreSQL, where the user may have tables of the same names
WRITERS_LOCK = int.from_bytes(b"lmil")
APPLICATION_ID = WRITERS_LOCK  # marks an SQLite file that was made here, and has no tables yet
SECONDS_FOR_READERS = 3  # to end, before a scrub gives up
IS_READ = "a backup or another long transaction still reads the earlier rows"
ENGINE_OPTIONS: dict[str, Any] = {
    "hide_parameters": True,
    "json_serializer": partial(json.dumps, default=lambda array: array.tolist()),
}


class StateError(InputError):
    """The state cannot be used at present. What was sent is not at fault."""


class BytesRemain(StateError):
    def __init__(self, name: str, cause: str) -> None:
        super().__init__(
            f"The erasure is stored, but its bytes are still in the files of {name}, since {cause}."
            " Erase the same people again when that has changed."
        )


class Database:
    """Writers take turns, also those of other processes and machines. Readers wait for none."""

    name: str
    engine: Any

    @contextmanager
    def transaction(self, writes: bool = True) -> Iterator[Any]:
        with self._explaining(), self.engine.begin() as connection:
            self._begin(connection, writes)
            yield connection

    @contextmanager
    def rehearsal(self) -> Iterator[Any]:
        """A writer's transaction that is never committed."""
        with self._explaining(), self.engine.connect() as connection:
            self._begin(connection, writes=True)
            yield connection

    def check(self) -> None:
        """Raise a ``StateError`` within seconds, unless the tables can be read and written."""
        with self.transaction(writes=False) as connection:
            self._require_writable(connection)
            settings_in(connection)

    def scrub(self) -> None:
        """Write the tables anew, which leaves no bytes of deleted rows, or raise BytesRemain."""
        try:
            with self.engine.connect() as connection:
                self._scrub(
                    connection.execution_options(isolation_level="AUTOCOMMIT").exec_driver_sql
                )
        except (sa.exc.DBAPIError, sa.exc.TimeoutError) as error:
            cause = f"they cannot be written anew ({first_line(getattr(error, 'orig', error))})"
            raise BytesRemain(self.name, cause) from error

    def is_empty(self, connection: Any) -> bool:
        """Whether it has no tables yet."""
        raise NotImplementedError

    def make_room(self, connection: Any) -> None:
        """For the tables."""

    def require_creation(self, may_create: bool) -> None:
        if not may_create:
            raise StateError(
                f"There is no state in {self.name} yet. Give --data.path to begin one."
            )

    def _begin(self, connection: Any, writes: bool) -> None:
        raise NotImplementedError

    def _require_writable(self, connection: Any) -> None:
        raise NotImplementedError

    def _scrub(self, execute: Callable[[str], Any]) -> None:
        raise NotImplementedError

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (sa.exc.DBAPIError, sa.exc.TimeoutError) as error:
            cause = first_line(getattr(error, "orig", error))
            raise StateError(
                f"Cannot use the state {self.name} ({cause}). It is left as it was."
            ) from error


class SQLite(Database):
    def __init__(self, folder: Path, seconds_to_wait: float, may_create: bool) -> None:
        file = folder / STATE_FILE
        self.name, self._uri = str(file), f"{file.resolve().as_uri()}?mode=rw"
        self._has_written = False
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file, and --state must be a folder.")
        if not file.exists():
            self.require_creation(may_create)
            self._create(file)

        def connect() -> sqlite3.Connection:
            return sqlite3.connect(self._uri, seconds_to_wait, isolation_level=None, uri=True)

        # A connection that stayed open would not notice that its file was replaced.
        self.engine = sa.create_engine(
            "sqlite://", creator=connect, poolclass=sa.NullPool, **ENGINE_OPTIONS
        )

    @contextmanager
    def transaction(self, writes: bool = True) -> Iterator[Any]:
        with super().transaction(writes) as connection:
            yield connection
        # With a write-ahead log, readers go on during a long write. A file that was refused
        # must stay as it was, so the switch comes after a commit. A busy file gets it next time.
        if writes and not self._has_written:
            with suppress(sqlite3.Error), closing(sqlite3.connect(self._uri, 0, uri=True)) as file:
                file.execute("PRAGMA journal_mode = WAL")
                self._has_written = True

    def is_empty(self, connection: Any) -> bool:
        if sa.inspect(connection).has_table(about.name):
            return False
        if connection.exec_driver_sql("PRAGMA application_id").scalar() != APPLICATION_ID:
            raise StateError(
                f"{self.name} has been emptied, or is no state. Restore it from a backup, or "
                "delete it to begin anew without its alerts, verdicts and erasures."
            )
        return True

    def _begin(self, connection: Any, writes: bool) -> None:
        connection.exec_driver_sql("PRAGMA secure_delete = ON")
        connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")

    def _require_writable(self, connection: Any) -> None:
        if not os.access(self.name, os.W_OK):
            raise StateError(f"{self.name} cannot be written.")

    def _scrub(self, execute: Callable[[str], Any]) -> None:
        execute("VACUUM")
        execute(f"PRAGMA busy_timeout = {1000 * SECONDS_FOR_READERS}")
        if execute("PRAGMA wal_checkpoint(TRUNCATE)").scalar():
            raise BytesRemain(self.name, IS_READ)

    @staticmethod
    def _create(file: Path) -> None:
        """It never has 0 bytes, even after a kill. So a file that has was emptied."""
        file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(file.with_name(".lightning_mil.lock")):
            if not file.exists():
                with replacing(file) as unfinished, closing(sqlite3.connect(unfinished)) as new:
                    new.execute(f"PRAGMA application_id = {APPLICATION_ID}")


class PostgreSQL(Database):
    def __init__(self, url: str, seconds_to_wait: float) -> None:
        try:
            address = sa.make_url(url).set(drivername="postgresql+psycopg")
        except (ValueError, sa.exc.ArgumentError):  # their messages may hold the password
            raise InputError("--state is no URL like postgresql://USER@HOST/DATABASE.") from None
        shown = address.set(drivername="postgresql").difference_update_query(["password"])
        self.name, self._milliseconds = shown.render_as_string(), round(1000 * seconds_to_wait)
        address = address.update_query_dict({"client_encoding": "utf8"})
        try:
            engine = sa.create_engine(address, pool_pre_ping=True, **ENGINE_OPTIONS)
        except ImportError:
            raise InputError("PostgreSQL needs its driver: pip install '.[postgres]'") from None

        @sa.event.listens_for(engine, "connect")  # type: ignore[untyped-decorator]
        def note_encoding(connection: Any, _: Any) -> None:
            encoding = connection.info.parameter_status("server_encoding")
            engine.dialect.holds_unicode = encoding in ("UTF8", "SQL_ASCII")  # that takes any bytes

        self.engine = engine.execution_options(schema_translate_map={None: SCHEMA})

    def is_empty(self, connection: Any) -> bool:
        return not sa.inspect(connection).has_table(about.name, SCHEMA)

    def make_room(self, connection: Any) -> None:
        if not sa.inspect(connection).has_schema(SCHEMA):
            connection.execute(sa.schema.CreateSchema(SCHEMA))

    def _begin(self, connection: Any, writes: bool) -> None:
        # A writer must see what was committed while it waited for the lock, whatever the default.
        level = "READ COMMITTED" if writes else "REPEATABLE READ"
        connection.exec_driver_sql(f"SET TRANSACTION ISOLATION LEVEL {level}")
        connection.exec_driver_sql(f"SET LOCAL lock_timeout = {self._milliseconds}")
        if writes:
            connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({WRITERS_LOCK})")

    def _require_writable(self, connection: Any) -> None:
        connection.exec_driver_sql("SET LOCAL lock_timeout = 2000")
        for table in PERSONAL:
            connection.execute(table.delete().where(sa.false()))

    def _scrub(self, execute: Callable[[str], Any]) -> None:
        """VACUUM keeps the rows that an older transaction may read, and skips others' tables."""
        names = [f"{SCHEMA}.{table.name}" for table in PERSONAL]
        of_tables = f"FROM pg_class WHERE oid = ANY ('{{{','.join(names)}}}'::regclass[])"
        now = f"age('{execute('SELECT txid_current()').scalar() % 2**32}'::xid)"
        older = (
            f"SELECT count(*) FROM pg_stat_activity WHERE age(backend_xid) >= {now} OR (age("
            f"backend_xmin) >= {now} AND datname = current_database() AND pid != pg_backend_pid())"
        )
        deadline = time.monotonic() + SECONDS_FOR_READERS
        while execute(older).scalar():
            if time.monotonic() > deadline:
                raise BytesRemain(self.name, IS_READ)
            time.sleep(0.05)
        files = {*execute(f"SELECT relfilenode {of_tables}").scalars()}
        execute("SET lock_timeout = 1000")  # while it waits for a backup, all others wait for it
        execute(f"VACUUM (FULL, ANALYZE) {', '.join(names)}")
        for file, is_old in execute(f"SELECT relfilenode, age(relfrozenxid) >= {now} {of_tables}"):
            if file in files:
                raise BytesRemain(self.name, "only the tables' owner may write them anew")
            if is_old:
                raise BytesRemain(self.name, IS_READ)


def database_at(place: str | Path, seconds_to_wait: float, may_create: bool = True) -> Database:
    scheme, is_url, _ = str(place).partition("://")
    if not is_url:
        return SQLite(Path(place).expanduser(), seconds_to_wait, may_create)
    if scheme.partition("+")[0] not in ("postgresql", "postgres"):
        raise InputError(f"--state takes a folder or a postgresql:// URL, not {scheme[:20]}://.")
    return PostgreSQL(str(place), seconds_to_wait)


def settings_in(connection: Any) -> dict[str, Any]:
    if (settings := connection.scalar(sa.select(about.c.settings))) is None:
        raise StateError("The state has been emptied. Restore it from a backup.")
    return dict(settings)


def change_settings(connection: Any, **changes: Any) -> None:
    if (changed := (settings := settings_in(connection)) | changes) != settings:
        connection.execute(about.update().values(settings=changed))
