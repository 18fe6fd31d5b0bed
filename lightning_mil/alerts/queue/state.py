"""A state: the database of a review queue, with the model and operating point that it follows."""

import json
import logging
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from lightning_mil.alerts.alarm import Alarm
from lightning_mil.alerts.goal import AlertGoal
from lightning_mil.alerts.queue.people import Person
from lightning_mil.alerts.queue.posts import Post
from lightning_mil.alerts.queue.queue import ReviewQueue, Scorer
from lightning_mil.errors import InputError
from lightning_mil.state.database import Database, StateError, about, tables
from lightning_mil.store import migrations
from lightning_mil.tables.ids import id_key
from lightning_mil.tables.labels import label_key
from lightning_mil.tables.notices import notice

log = logging.getLogger(__name__)


@dataclass
class State:
    database: Database
    alarm: Alarm  # at the model's own operating point
    label: str  # the class that it alerts on
    features: list[str]  # the numeric columns that it reads, if any
    score: Scorer
    _alarms: dict[str, Alarm] = field(default_factory=dict)  # by the options of each point

    @contextmanager
    def opened(self, options: dict[str, Any], may_create: bool = True) -> Iterator[ReviewQueue]:
        """A transaction that first makes the state this model's, with these ``--alert`` options."""
        with self.database.transaction() as connection:
            if self.database.prepare(connection, may_create):
                self._create(connection, self.alarm.digest)
            version = self._about(connection, about.c.format_version)[0]
            if migrations.check_version("monitor state", version, self.database.name):
                self._migrate(connection)
            owner, settings = self._about(connection, about.c.model, about.c.settings)
            goal = AlertGoal.from_settings(settings["options"]).changed(options)
            options = goal.operating_options
            queue = ReviewQueue(connection, self._alarm_with(options), settings["salt"])
            updated = settings | {"options": options, "rule": _rule(queue.alarm)}
            if is_anothers := owner != self.alarm.digest:
                self._take_over(queue, settings)
            if is_anothers or updated["rule"] != settings["rule"]:
                n_raised, n_withdrawn = queue.decide_again()
                queue.notes["alerts raised, as all posts were weighed again"] = n_raised
                queue.notes["open alerts withdrawn, as all posts were weighed again"] = n_withdrawn
            if is_anothers or updated != settings:
                connection.execute(about.update().values(model=self.alarm.digest, settings=updated))
            yield queue

    @contextmanager
    def transaction(self, writes: bool = True) -> Iterator[ReviewQueue]:
        """Of a state that has been ``opened``. It follows another process's operating point."""
        with self.database.transaction(writes) as connection:
            owner, settings = self._about(connection, about.c.model, about.c.settings)
            alarm = self._alarm_with(settings["options"]) if owner == self.alarm.digest else None
            if alarm is None or _rule(alarm) != settings["rule"]:
                raise StateError(
                    f"Another model has taken over {self.database.name}. Start this server again, "
                    "with that model's --run."
                )
            yield ReviewQueue(connection, alarm, settings["salt"])

    def _alarm_with(self, options: dict[str, Any]) -> Alarm:
        if (key := json.dumps(options, sort_keys=True)) not in self._alarms:
            self._alarms[key] = self.alarm.with_options(options)
        return self._alarms[key]

    def _about(self, connection: Any, *columns: Any) -> Any:
        if (row := connection.execute(sa.select(*columns)).first()) is None:
            raise StateError(f"{self.database.name} has been emptied. Restore it from a backup.")
        return row

    def _create(self, connection: Any, owner: str) -> None:
        tables.create_all(connection, checkfirst=False)
        settings = {"label": self.label, "features": self.features, "options": {}}
        row = {"format_version": migrations.VERSIONS["monitor state"], "model": owner}
        salt_and_rule = {"salt": secrets.token_hex(16), "rule": _rule(self.alarm)}
        connection.execute(about.insert(), [row | {"settings": settings | salt_and_rule}])

    def _migrate(self, connection: Any) -> None:
        is_same_model, streams = migrations.take_streams(
            connection.exec_driver_sql, self.alarm.arrays(), self.alarm.running.totals
        )
        self._create(connection, self.alarm.digest if is_same_model else "")
        queue = ReviewQueue(connection, self.alarm, salt="")
        for number, (person, posts) in enumerate(streams, 1):
            restored = Person(number, spelling=id_key(person["bag"]), **person)
            queue.restore(restored, [Post(**post) for post in posts])
        log.warning(
            "%s is brought up to date. The earlier release cannot read it now.", self.database.name
        )

    def _take_over(self, queue: ReviewQueue, settings: dict[str, Any]) -> None:
        name = self.database.name
        if label_key(settings["label"]) != label_key(self.label):
            raise InputError(
                f"The verdicts in {name} are about {settings['label']!r}, and this model alerts on "
                f"{self.label!r}. Choose another --state."
            )
        if settings["features"] != self.features:
            held = settings["features"] or "texts"
            raise InputError(
                f"{name} holds {held}, which this model does not read. Choose another --state."
            )
        log.warning("This model takes over %s from another, and scores its posts again.", name)
        n_scored, n_lost = queue.score_again(
            self.score, lambda post: (post.features if self.features else post.text) is not None
        )
        log.warning("Scored %s posts again. Verdicts and erasures are kept.", f"{n_scored:,}")
        notice(
            queue.notes,
            f"{n_lost:,} posts are not scored again, since the earlier release did not keep them. "
            "They count as harmless.",
            n_lost,
        )


def _rule(alarm: Alarm) -> str:
    return f"{alarm.threshold:.6f} {alarm.burst_limit:.6f} {alarm.shift:.6f}"
