"""The tables of a state, in SQLite or PostgreSQL."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from filelock import FileLock

from lightning_mil.errors import InputError, first_line
from lightning_mil.state.text import AnyText
from lightning_mil.tables.files import replacing

STATE_FILE = "state.sqlite"
SCHEMA = "lightning_mil"  # in PostgreSQL, where the user may have tables of the same names
WRITERS_LOCK = int.from_bytes(b"lmil")
APPLICATION_ID = WRITERS_LOCK  # marks an SQLite file that was made here, and has no tables yet
IN_ONE_QUERY = 500

tables = sa.MetaData()
about = sa.Table(
    "about",
    tables,
    sa.Column("format_version", sa.Integer),
    sa.Column("model", sa.Text),
    sa.Column("settings", sa.JSON),
)
people = sa.Table(
    "people",
    tables,
    sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("bag", sa.Text),
    sa.Column("spelling", sa.Text, index=True),
    sa.Column("status", sa.Text),
    sa.Column("is_new", sa.Boolean, index=True),
    sa.Column("logit", sa.Double),
    sa.Column("n_texts", sa.Integer),
    sa.Column("revision", sa.Integer),
    sa.Column("verdict", sa.Text),
    sa.Column("judged_revision", sa.Integer),
    sa.Column("alert", sa.JSON),
    sa.Column("evidence", sa.JSON),
    sa.Column("read_before", sa.Double),
    sa.Index("queue", "status", "logit", "number"),
)
posts = sa.Table(
    "posts",
    tables,
    sa.Column("person", sa.Integer, primary_key=True),
    sa.Column("revision", sa.Integer, primary_key=True),
    sa.Column("time", sa.Double),
    sa.Column("tie", sa.BigInteger),
    sa.Column("evidence", sa.Double),
    sa.Column("id", sa.Text),
    sa.Column("part", sa.Integer),
    sa.Column("when", sa.Text),
    sa.Column("content", sa.Text),
    sa.Column("versions", sa.JSON),
    sa.Column("text", sa.Text),
    sa.Column("features", sa.LargeBinary),
    sa.Index("posts_by_time", "person", "time", "tie"),
    sa.Index("posts_by_id", "person", "id"),
)
verdicts = sa.Table(
    "verdicts",
    tables,
    sa.Column("number", sa.Integer, primary_key=True),
    *(sa.Column(name, AnyText) for name in ("bag", "text_id", "text", "code", "reviewer")),
    sa.Column("details", sa.JSON),
    sa.Index("verdicts_by_bag", "bag", postgresql_using="hash"),
    sqlite_autoincrement=True,
)
erased = sa.Table("erased", tables, sa.Column("digest", sa.Text, primary_key=True))


class StateError(InputError):
    """The state cannot be used at present. What was sent is not at fault."""


class Database:
    """Writers take turns, also those of other processes and machines."""

    name: str
    engine: Any

    @contextmanager
    def transaction(self, writes: bool = True) -> Iterator[Any]:
        with self._explaining(), self.engine.begin() as connection:
            self._begin(connection, writes)
            yield connection

    def check(self) -> None:
        """Raise a ``StateError`` within seconds, unless the tables can be read and written."""
        with self.transaction(writes=False) as connection:
            settings_in(connection)

    def scrub(self) -> None:
        """Write the tables anew, which leaves no bytes of deleted rows in them."""
        with self._explaining(), self.engine.connect() as connection:
            connection.execution_options(isolation_level="AUTOCOMMIT").exec_driver_sql(self._vacuum)

    def prepare(self, connection: Any, may_create: bool) -> bool:
        """Whether the state is new, and ready for its tables."""
        raise NotImplementedError

    _vacuum: str

    def _begin(self, connection: Any, writes: bool) -> None:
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

    def _require_creation(self, may_create: bool) -> None:
        if not may_create:
            raise StateError(
                f"There is no state in {self.name} yet. Give --data.path to begin one."
            )


class SQLite(Database):
    _vacuum = "VACUUM"

    def __init__(self, folder: Path, seconds_to_wait: float, may_create: bool) -> None:
        file = folder / STATE_FILE
        self.name = str(file)
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file, and --state must be a folder.")
        if not file.exists():
            self._require_creation(may_create)
            self._create(file)

        def connect() -> sqlite3.Connection:
            uri = f"{file.resolve().as_uri()}?mode=rw"
            return sqlite3.connect(uri, seconds_to_wait, isolation_level=None, uri=True)

        # A connection that stayed open would not notice that its file was replaced.
        self.engine = sa.create_engine(
            "sqlite://", creator=connect, poolclass=sa.NullPool, hide_parameters=True
        )

    def prepare(self, connection: Any, may_create: bool) -> bool:
        if sa.inspect(connection).has_table(about.name):
            return False
        if connection.exec_driver_sql("PRAGMA application_id").scalar() != APPLICATION_ID:
            raise StateError(
                f"{self.name} has been emptied, or is no state. Restore it from a backup, or "
                "delete it to begin anew without its alerts, verdicts and erasures."
            )
        self._require_creation(may_create)
        return True

    def _begin(self, connection: Any, writes: bool) -> None:
        connection.exec_driver_sql("PRAGMA secure_delete = ON")
        connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")

    @staticmethod
    def _create(file: Path) -> None:
        """It never has 0 bytes, even after a kill. So a file that has was emptied."""
        file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(file.with_name(".lightning_mil.lock")):
            if not file.exists():
                with replacing(file) as partial, closing(sqlite3.connect(partial)) as new:
                    new.execute(f"PRAGMA application_id = {APPLICATION_ID}")


class PostgreSQL(Database):
    _vacuum = f"VACUUM (FULL, ANALYZE) {SCHEMA}.people, {SCHEMA}.posts"

    def __init__(self, url: str, seconds_to_wait: float) -> None:
        try:
            address = sa.make_url(url).set(drivername="postgresql+psycopg")
        except (ValueError, sa.exc.ArgumentError):  # their messages may hold the password
            raise InputError("--state is no URL like postgresql://USER@HOST/DATABASE.") from None
        shown = address.set(drivername="postgresql").difference_update_query(["password"])
        self.name, self._milliseconds = shown.render_as_string(), round(1000 * seconds_to_wait)
        try:
            engine = sa.create_engine(address, pool_pre_ping=True, hide_parameters=True)
        except ImportError:
            raise InputError("PostgreSQL needs its driver: pip install '.[postgres]'") from None
        self.engine = engine.execution_options(schema_translate_map={None: SCHEMA})

    def prepare(self, connection: Any, may_create: bool) -> bool:
        found = sa.inspect(connection)
        if found.has_table(about.name, SCHEMA):
            return False
        self._require_creation(may_create)
        if not found.has_schema(SCHEMA):
            connection.execute(sa.schema.CreateSchema(SCHEMA))
        return True

    def _begin(self, connection: Any, writes: bool) -> None:
        if writes:
            connection.exec_driver_sql(f"SET LOCAL lock_timeout = {self._milliseconds}")
            connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({WRITERS_LOCK})")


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


def change_settings(connection: Any, changes: dict[str, Any]) -> None:
    connection.execute(about.update().values(settings=settings_in(connection) | changes))


def chunks(values: Iterable[Any]) -> Iterator[list[Any]]:
    """As many as one query may name."""
    listed = list(values)
    return (listed[start : start + IN_ONE_QUERY] for start in range(0, len(listed), IN_ONE_QUERY))
