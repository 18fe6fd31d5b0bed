"""A state: the database of a review queue, with the model and operating points that it follows."""

import io
import json
import logging
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import sqlalchemy as sa

from lightning_mil.alerts.alarm import Alarm
from lightning_mil.alerts.goal import AlertGoal, settings_by_harm
from lightning_mil.alerts.queue.harms import Harm
from lightning_mil.alerts.queue.posts_table import Scorer
from lightning_mil.alerts.queue.queue import ReviewQueue
from lightning_mil.alerts.queue.reading import judged_people
from lightning_mil.alerts.queue.swap import Permissions, Swap
from lightning_mil.alerts.queue.trial import Trial
from lightning_mil.alerts.sample import JudgedPeople
from lightning_mil.errors import InputError
from lightning_mil.state.database import Database, StateError, settings_in
from lightning_mil.state.formats import is_current, make_current
from lightning_mil.state.tables import calibrated
from lightning_mil.verdicts.log import VerdictLog

log = logging.getLogger(__name__)
MOST_UNJUDGED = 5000  # that stand for all others in a calibration


@dataclass
class State:
    database: Database
    harms: list[Harm]  # the model's, at its own operating points
    features: list[str]  # the numeric columns that it reads, if any
    score: Scorer
    run: str | None = None  # where the model was loaded from
    trials: list[Trial] = field(default_factory=list)  # of this model, if it has taken over
    _alarms: dict[str, Alarm] = field(default_factory=dict)  # by harm and operating point

    @property
    def digest(self) -> str:
        return " ".join(harm.alarm.digest for harm in self.harms)

    @contextmanager
    def opened(
        self,
        options: dict[str, Any],
        may_create: bool = True,
        permissions: Permissions = Permissions(),  # noqa: B008  It cannot change.
        take_verdicts: Callable[[ReviewQueue], None] = lambda queue: None,
    ) -> Iterator[ReviewQueue]:
        """A transaction that first makes the state this model's, with these ``--alert`` options.

        It calls ``take_verdicts`` before any alert is decided again: they are on the earlier ones.
        """
        asked = settings_by_harm(options, [harm.target for harm in self.harms])
        swap = Swap(self.database.name, self.harms, self.features, self.score, permissions)
        with self.database.transaction(writes=False) as connection:
            if is_current(self.database, connection) and self._is_anothers(connection):
                swap.read_ahead(connection, self.digest)
        begin = self.database.rehearsal if permissions.dry_run else self.database.transaction
        with begin() as connection:
            is_migrated = make_current(self.database, connection, may_create, self.harms[0].alarm)
            stored = self._stored_harms(connection)
            if is_swap := self._is_anothers(connection):
                stored = swap.begin(connection, self.digest)
            elif not stored or is_migrated:
                stored = {h.code: h.settings | _old_point(stored) for h in self.harms}
            queue = ReviewQueue(connection, self._followed(stored, connection, is_swap))
            if is_swap:
                swap.score_again(queue)
            queue.rebuild([*stored] if is_migrated else swap.new_codes)
            take_verdicts(queue)
            self._move_points(queue, stored, asked, is_swap)
            queue.log.change_settings(model=self.digest, features=self.features, harms=stored)
            queue.draw_audits()
            if is_swap:
                self.trials = swap.finish(queue, self.run)
            elif self.run and "run" not in queue.log.settings:
                queue.log.change_settings(run=self.run)
            if is_migrated and not permissions.dry_run:
                name = self.database.name
                log.warning("%s is brought up to date. No earlier release can read it now.", name)
            yield queue

    @contextmanager
    def transaction(self, writes: bool = True) -> Iterator[ReviewQueue]:
        """Of a state that has been ``opened``. It follows another process's operating point."""
        with self.database.transaction(writes) as connection:
            if (settings := settings_in(connection)).get("model") == self.digest:
                harms = self._followed(stored := settings["harms"], connection)
                if all(harm.rule == stored[harm.code]["rule"] for harm in harms):
                    yield ReviewQueue(connection, harms)
                    return
            raise StateError(
                f"Another model has taken over {self.database.name}. Start this server again, "
                "with that model's --run."
            )

    def _is_anothers(self, connection: Any) -> bool:
        return bool(settings_in(connection).get("model", self.digest) != self.digest)

    def _stored_harms(self, connection: Any) -> dict[str, dict[str, Any]]:
        """By code, in the order of the model's harms."""
        settings = settings_in(connection)
        if "harms" not in settings and (len(settings) > 1 or VerdictLog(connection).last_number):
            raise InputError(f"{self.database.name} holds a review. Choose another --state.")
        return dict(settings.get("harms", {}))

    def _followed(
        self, stored: dict[str, Any], connection: Any, is_swap: bool = False
    ) -> list[Harm]:
        """The model's harms with the state's codes and, but for a swap, its operating points."""
        harms = [replace(harm, code=code) for harm, code in zip(self.harms, stored, strict=True)]
        return harms if is_swap else [self._at(h, stored[h.code], connection) for h in harms]

    def _at(self, harm: Harm, point: dict[str, Any], connection: Any) -> Harm:
        key = json.dumps([harm.place, point["options"], point.get("calibration")], sort_keys=True)
        if key not in self._alarms:
            alarm = self.harms[harm.place].alarm
            if point.get("calibration"):
                stored = sa.select(calibrated.c.alarm).where(calibrated.c.harm == harm.code)
                alarm = Alarm.from_arrays(dict(np.load(io.BytesIO(connection.scalar(stored)))))
            self._alarms[key] = alarm.with_options(point["options"])
        return replace(harm, alarm=self._alarms[key])

    def _move_points(
        self, queue: ReviewQueue, stored: dict[str, Any], asked: dict[str, Any], is_swap: bool
    ) -> None:
        moved = []
        for code, harm in queue.harms.items():
            point, goal = stored[code], AlertGoal.from_settings(stored[code]["options"])
            options = goal.changed(asked[harm.target]).operating_options
            is_asked_anew = is_swap or options.get("precision") != goal.precision
            if (
                "precision" in options
                and is_asked_anew
                and not self.harms[harm.place].alarm.has_labels
            ):
                point["calibration"] = _calibrate(queue, harm, self.harms[harm.place].alarm)
            point["options"] = options
            queue.harms[code] = self._at(harm, point, queue.connection)
            rule, earlier = queue.harms[code].rule, point.get("rule")
            if is_swap or (earlier and rule != earlier) or options != goal.operating_options:
                moved.append(code)
                point["since"] = queue.latest_time()
            point["rule"] = rule
        queue.decide_again(moved)


def _old_point(stored: dict[str, Any]) -> dict[str, Any]:
    """Of a new state, or of a migrated one, which has one harm."""
    return {"options": {}} | dict(next(iter(stored.values()), {}))


def _calibrate(queue: ReviewQueue, harm: Harm, alarm: Alarm) -> str:
    """Store an alarm that knows its precision from the state's people. Its name is returned."""
    people = judged_people(queue.connection)
    people = people[people["code"] == harm.code].sort_values("lot")
    is_other = (people["answer"] == "") & ~people["was_alerted"]
    weight = max(is_other.sum() / MOST_UNJUDGED, 1)
    people = people.assign(weight=np.where(is_other, weight, 1))
    people = people[~is_other | (is_other.cumsum() <= MOST_UNJUDGED)]
    cases = queue.cases.numbered(people["number"].tolist())
    judged = JudgedPeople(
        people["answer"].map({"yes": 1, "no": 0, "": -1}).to_numpy(),
        people["was_alerted"].to_numpy(),
        people["chance"].to_numpy(),
        people["weight"].to_numpy(),
    )
    checked = alarm.calibrated_on([queue.assessment(c).judged_evidence() for c in cases], judged)
    np.savez(file := io.BytesIO(), **checked.arrays())
    queue.connection.execute(calibrated.delete().where(calibrated.c.harm == harm.code))
    queue.connection.execute(calibrated.insert(), [{"harm": harm.code, "alarm": file.getvalue()}])
    return secrets.token_hex(8)
