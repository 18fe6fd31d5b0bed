"""The making of a state's tables, and the bringing of earlier formats up to date.

Format 1 held a total and a few posts of each person. Format 2 had one harm and no log.
"""

import hashlib
import json
import secrets
from collections.abc import Iterator
from typing import Any

import numpy as np
import sqlalchemy as sa
from scipy.special import logit

from lightning_mil.state import tables
from lightning_mil.state.database import Database, StateError, settings_in
from lightning_mil.state.tables import IN_ONE_QUERY, about
from lightning_mil.store.migrations import VERSIONS, check_version
from lightning_mil.tables.ids import id_key
from lightning_mil.verdicts.codebook import ONLY_CODE

Row = dict[str, Any]
Streams = Iterator[tuple[Row, list[Row]]]  # each person with their posts, in format 2
ANSWERS = {"confirmed": "yes", "dismissed": "no", None: ""}
ALARM_OF_FORMAT_1 = (
    *("centre", "spread", "weights", "horizon"),
    *("label", "policy", "threshold", "least_precision"),
)


def format_of(database: Database, connection: Any) -> int | None:
    """None if it has no tables yet."""
    if database.is_empty(connection):
        return None
    if (version := connection.scalar(sa.select(about.c.format_version))) is None:
        raise StateError(f"{database.name} has been emptied. Restore it from a backup.")
    check_version("monitor state", version, database.name)
    return int(version)


def is_current(database: Database, connection: Any) -> bool:
    return format_of(database, connection) == VERSIONS["monitor state"]


def make_current(database: Database, connection: Any, may_create: bool, alarm: Any = None) -> bool:
    """Whether it had an earlier format. Format 1 can only be read with a model's ``alarm``."""
    if (version := format_of(database, connection)) == VERSIONS["monitor state"]:
        return False
    if version is None:
        database.require_creation(may_create)
        database.make_room(connection)
        _create(connection, {})
    elif version == 2:
        _upgrade_format_2(connection)
    elif alarm:
        _upgrade_format_1(connection, alarm)
    else:
        raise StateError(f"{database.name} is of an early release. Open it with monitor first.")
    return version is not None


def _create(connection: Any, settings: Row) -> None:
    tables.tables.create_all(connection)
    settings = {"salt": secrets.token_hex(16)} | settings
    row = {"format_version": VERSIONS["monitor state"], "settings": settings}
    connection.execute(about.insert(), [row])


def _upgrade_format_2(connection: Any) -> None:
    schema = connection.schema_for_object(about)
    prefix, execute = f"{schema}." * bool(schema), connection.exec_driver_sql
    old, model = settings_in(connection), execute(f"SELECT model FROM {prefix}about").scalar()
    execute(f"DROP TABLE {prefix}about")
    for name in ("people", "posts"):
        execute(f"ALTER TABLE {prefix}{name} RENAME TO earlier_{name}")
    people, posts = (
        sa.Table(f"earlier_{name}", sa.MetaData(), schema=schema, autoload_with=connection)
        for name in ("people", "posts")
    )
    harm = {name: old[name] for name in ("label", "options", "rule")}
    kept = {name: old[name] for name in ("salt", "features")}
    _create(connection, kept | {"model": model, "harms": {ONLY_CODE: harm}})

    def streams() -> Streams:
        last, query = 0, people.select().order_by(people.c.number).limit(IN_ONE_QUERY)
        while some := connection.execute(query.where(people.c.number > last)).mappings().all():
            for person in some:
                of_person = posts.select().where(posts.c.person == (last := person["number"]))
                yield dict(person), [*map(dict, connection.execute(of_person).mappings())]

    _restore(connection, streams())
    for table in (people, posts):
        table.drop(connection)


def _upgrade_format_1(connection: Any, alarm: Any) -> None:
    execute, arrays = connection.exec_driver_sql, alarm.arrays()
    parts = (np.asarray(arrays[name]).tobytes() for name in ALARM_OF_FORMAT_1)
    digest = hashlib.sha256(b"".join(parts)).hexdigest()
    model = alarm.digest if execute("SELECT model FROM about").scalar() == digest else ""
    stored = execute("SELECT bag, stream FROM streams").all()
    for table in ("about", "streams"):
        execute(f"DROP TABLE {table}")
    _create(connection, {"model": model, "harms": {ONLY_CODE: {}}})
    streams = (
        stream_of_format_1(number, bag, json.loads(stream), alarm.running.totals)
        for number, (bag, stream) in enumerate(stored, 1)
    )
    _restore(connection, streams)


def stream_of_format_1(number: int, bag: str, stream: Row, totals: Any) -> tuple[Row, list[Row]]:
    """It kept only a total of old posts. Posts without text stand in, and add up to it."""
    strongest, recent, alert = sorted(stream["strongest"]), stream["recent"], stream["alert"]
    first, stand_ins = [*strongest, *recent][0][0] - 1, []
    if n_lost := stream["n_earlier"] - len(strongest):
        known = np.r_[np.zeros(n_lost), [post[2] for post in strongest]]
        each = (stream["total"] - totals(known)[-1]) / totals(np.arange(len(known)) < n_lost)[-1]
        stand_ins = [(first, place, float(each), "", "") for place in range(n_lost)]
    columns = ("time", "tie", "evidence", "when")
    posts = [
        dict(zip(columns, values, strict=True), text=text or None, revision=revision)
        | {"person": number, "part": 0, "versions": []}
        for revision, (*values, text) in enumerate([*stand_ins, *strongest, *recent], 1)
    ]
    person = {"number": number, "bag": bag, "spelling": id_key(bag), "verdict": None}
    person |= {"n_texts": len(posts), "revision": len(posts), "judged_revision": 0}
    person |= {"read_before": recent[0][0] if stream["n_earlier"] else None}
    person |= {"status": "open" if alert else "", "is_new": False, "logit": 0.0, "evidence": []}
    raised = alert and {name: alert[name] for name in ("at", "time", "n_read", "score")}
    return person | {"alert": raised and raised | {"start": first}}, posts


def _restore(connection: Any, streams: Streams) -> None:
    """Scores and evidence stay as they are until a model opens the state."""
    for person, posts in streams:
        times, answer = [post["time"] for post in posts], ANSWERS[person["verdict"]]
        kept = {name: person[name] for name in person.keys() & tables.people.c.keys()}
        kept |= {"first_time": min(times), "last_time": max(times)}
        connection.execute(tables.people.insert(), [kept])
        connection.execute(tables.cases.insert(), [_case_of(person, posts)])
        for post in posts:
            post |= {"tie_breaker": post.pop("tie"), "timestamp": post.pop("when")}
            post |= {"evidence": [post["evidence"]], "first_revision": post["revision"]}
        connection.execute(tables.posts.insert().values(is_replaced=False), posts)
        if answer:
            details = {"answer": answer, "revision": person["judged_revision"], "settles": True}
            row = {"bag": person["bag"], "text": "", "code": ONLY_CODE, "reviewer": ""}
            connection.execute(tables.verdicts.insert(), [row | {"details": details}])


def _case_of(person: Row, posts: list[Row]) -> Row:
    same = ("number", "status", "is_new", "logit", "evidence", "judged_revision")
    case = {name: person[name] for name in same} | {"person": person["number"], "harm": ONLY_CODE}
    case |= {"answer": ANSWERS[person["verdict"]], "alerts": [], "marked": [], "audit": ""}
    # A dismissal has reset the score and deleted the alert.
    case["peak"] = None if case["answer"] == "no" else person["logit"]
    if alert := person["alert"]:
        raising = min(posts, key=lambda post: (abs(post["time"] - alert["at"]), -post["evidence"]))
        judged, revision = person["judged_revision"], raising["revision"]
        seen = max(revision, judged + 1) if case["status"] == "open" else min(revision, judged)
        case["alerts"] = [alert | {"post": revision, "revision": seen}]
        case |= {"alert_time": alert["at"], "alert_revision": seen}
        case["peak"] = max(person["logit"], float(logit(min(alert["score"], 1 - 1e-12))))
    return case
