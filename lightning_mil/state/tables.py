"""The tables of a state. A review of a table fills only the first three."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import sqlalchemy as sa

from lightning_mil.state.text import AnyText

IN_ONE_QUERY = 500


class Floats(sa.TypeDecorator):  # type: ignore[misc]
    """A tuple of numbers."""

    impl, cache_ok = sa.LargeBinary, True

    def process_bind_param(self, value: Any, dialect: Any) -> bytes:
        return np.asarray(value, "<f8").tobytes()

    def process_result_value(self, value: Any, dialect: Any) -> tuple[float, ...]:
        return tuple(np.frombuffer(value, "<f8").tolist())


tables = sa.MetaData()
about = sa.Table(
    "about",
    tables,
    sa.Column("format_version", sa.Integer),
    sa.Column("settings", sa.JSON),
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
people = sa.Table(
    "people",
    tables,
    sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("bag", AnyText),
    sa.Column("spelling", AnyText),
    sa.Column("n_texts", sa.Integer),
    sa.Column("revision", sa.Integer),
    sa.Column("first_time", sa.Double),
    sa.Column("last_time", sa.Double),
    sa.Column("read_before", sa.Double),
    sa.Index("people_by_spelling", "spelling"),
)
posts = sa.Table(
    "posts",
    tables,
    sa.Column("person", sa.Integer, primary_key=True),
    sa.Column("revision", sa.Integer, primary_key=True),
    sa.Column("first_revision", sa.Integer),
    sa.Column("is_replaced", sa.Boolean),
    sa.Column("time", sa.Double),
    sa.Column("tie_breaker", sa.BigInteger),
    sa.Column("evidence", Floats),
    sa.Column("id", AnyText),
    sa.Column("part", sa.Integer),
    sa.Column("timestamp", AnyText),
    sa.Column("content", sa.Text),
    sa.Column("versions", sa.JSON),
    sa.Column("text", AnyText),
    sa.Column("features", sa.LargeBinary),
    sa.Index("posts_in_order", "person", "time", "tie_breaker"),
    sa.Index("posts_with_id", "person", "id"),
)
cases = sa.Table(
    "cases",
    tables,
    sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("person", sa.Integer, index=True),
    sa.Column("harm", AnyText),
    sa.Column("status", sa.Text),
    sa.Column("is_new", sa.Boolean, index=True),
    sa.Column("logit", sa.Double),
    sa.Column("peak", sa.Double),
    sa.Column("held_out", sa.Double),
    sa.Column("alerts", sa.JSON),
    sa.Column("alert_time", sa.Double),
    sa.Column("alert_revision", sa.Integer),
    sa.Column("evidence", sa.JSON),
    sa.Column("answer", sa.Text),
    sa.Column("judged_revision", sa.Integer),
    sa.Column("last_verdict", sa.Integer),
    sa.Column("marked", sa.JSON),
    sa.Column("lot", sa.Double),
    sa.Column("audit", sa.Text),
    sa.Column("was_drawn", sa.Boolean),
    sa.Column("chance", sa.Double),
    sa.Column("audited_in", sa.Integer),
    sa.Index("cases_by_score", "status", "logit", "number"),
    sa.Index("cases_by_lot", "audit", "lot"),
)
calibrated = sa.Table(
    "calibrated",
    tables,
    sa.Column("harm", AnyText, primary_key=True),
    sa.Column("alarm", sa.LargeBinary),
)
PERSONAL = (verdicts, people, posts, cases)  # those that an erasure deletes from


def chunks(values: Iterable[Any]) -> Iterator[list[Any]]:
    """As many as one query may name."""
    listed = list(values)
    return (listed[start : start + IN_ONE_QUERY] for start in range(0, len(listed), IN_ONE_QUERY))
