"""What a state holds, for training and for estimates. It needs no model, and changes nothing."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import sqlalchemy as sa

from lightning_mil.alerts.queue.posts import text_id_of
from lightning_mil.errors import InputError
from lightning_mil.state.database import database_at
from lightning_mil.state.erasures import Erasures
from lightning_mil.state.formats import is_current, make_current
from lightning_mil.state.tables import cases, people, posts
from lightning_mil.verdicts.log import VerdictLog
from lightning_mil.verdicts.verdict import Verdict

SECONDS_TO_WAIT = 600  # for another writer of the same state


@dataclass(frozen=True)
class StateContents:
    posts: pd.DataFrame  # each person's in order. One that ``is_replaced`` has been edited since
    people: pd.DataFrame  # as ``judged_people`` gives them
    verdicts: list[Verdict]  # the whole log
    labels: dict[str, str]  # by code: the class that is alerted on
    targets: dict[str, str]  # by code: the name of the present model's target
    erasures: Erasures


def read_state(place: str | Path) -> StateContents:
    database = database_at(place, SECONDS_TO_WAIT, may_create=False)
    try:
        with database.transaction(writes=False) as connection:
            if is_current(database, connection):
                return _contents(connection, database.name)
        with database.rehearsal() as connection:
            make_current(database, connection, may_create=False)
            return _contents(connection, database.name)
    finally:
        database.engine.dispose()


def judged_people(connection: Any) -> pd.DataFrame:
    """A row for each person and harm, judged or not.

    ``answer`` is yes, no or empty, and is about the posts up to ``revision``. ``chance`` is that of
    coming before a reviewer: 1 with an alert, that of the draw for an audit, and otherwise NaN.
    """
    columns = cases.c["number", "lot", "answer", "chance", "audited_in", "peak", "held_out"]
    query = sa.select(
        *(people.c.bag, cases.c.harm.label("code"), cases.c.judged_revision.label("revision")),
        *(*columns, people.c.first_time.label("time")),
        *cases.c["alert_time", "alert_revision"],
    ).join(people, people.c.number == cases.c.person)
    table = _frame(connection, query.order_by(cases.c.number))
    numbers = [
        "lot",
        "chance",
        "audited_in",
        "peak",
        "held_out",
        "time",
        "alert_time",
        "alert_revision",
    ]
    table = table.astype(dict.fromkeys(numbers, float))
    was_alerted = table["alert_time"].notna()
    is_undecided = (table["answer"] == "tied") | (table["revision"] < table["alert_revision"])
    # Someone whom one audit passed over could have been reached by a later one.
    latest_first = table["chance"][table["audited_in"].dropna().sort_values().index[::-1]]
    return table.assign(
        answer=table["answer"].mask(is_undecided, ""),
        was_alerted=was_alerted,
        chance=latest_first.cummax().reindex(table.index).mask(was_alerted, 1.0),
        time=table["alert_time"].fillna(table["time"]),
        peak=table["held_out"].fillna(table["peak"]),
    ).drop(columns=["audited_in", "held_out", "alert_time", "alert_revision"])


def _contents(connection: Any, name: str) -> StateContents:
    log = VerdictLog(connection)
    if not (harms := log.settings.get("harms")):
        raise InputError(f"{name} holds no queue. Give a review's table in --data.verdicts.")
    columns = posts.c["revision", "id", "part", "time", "timestamp", "text", "features"]
    query = (
        sa.select(people.c.bag, *columns, posts.c.first_revision, posts.c.is_replaced)
        .join(people, people.c.number == posts.c.person)
        .order_by(posts.c.person, posts.c.time, posts.c.tie_breaker)
    )
    table = _frame(connection, query)
    ids = table["id"].fillna(""), table["revision"], table["part"]
    table["text_id"] = np.array([*map(text_id_of, *ids)], object)
    return StateContents(
        table,
        judged_people(connection),
        log.verdicts(),
        {code: harm["label"] for code, harm in harms.items()},
        {code: harm.get("target", "") for code, harm in harms.items()},
        log.erasures.detached(),
    )


def _frame(connection: Any, query: Any) -> pd.DataFrame:
    result = connection.execute(query)
    return pd.DataFrame(result.all(), columns=[*result.keys()])
