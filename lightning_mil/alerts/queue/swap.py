"""A model takes over a state from another, unless its trial shows that it is worse."""

import logging
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import sqlalchemy as sa

from lightning_mil.alerts.queue.cases_table import IS_OPEN
from lightning_mil.alerts.queue.harms import Harm
from lightning_mil.alerts.queue.posts import Post
from lightning_mil.alerts.queue.posts_table import PostsTable, Scorer
from lightning_mil.alerts.queue.queue import ReviewQueue
from lightning_mil.alerts.queue.reading import judged_people
from lightning_mil.alerts.queue.trial import Trial, WorseModel
from lightning_mil.errors import InputError
from lightning_mil.state.database import settings_in
from lightning_mil.state.tables import calibrated, cases, verdicts
from lightning_mil.tables.labels import label_key
from lightning_mil.tables.notices import notice
from lightning_mil.verdicts.codebook import ONLY_CODE

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Permissions:
    dry_run: bool = False  # nothing is stored
    force: bool = False  # a worse model may take over
    reworded: bool = False  # verdicts hold for another wording of their harm


@dataclass
class Swap:
    name: str  # of the state
    harms: list[Harm]  # the new model's
    features: list[str]
    score: Scorer
    permissions: Permissions
    new_codes: list[str] = field(default_factory=list)
    _scores: dict[str, tuple[float, ...]] = field(default_factory=dict)  # by a post's content

    def read_ahead(self, connection: Any, digest: str) -> None:
        """Score the posts before the state is locked, so that its servers go on meanwhile."""
        self._matched(connection, digest)
        log.warning("The model in %s is another. Its posts are scored with this one.", self.name)
        for some in PostsTable(connection, Counter()).everyones():
            self._scored([post for _, post in some if post.content and self._can_score(post)])

    def begin(self, connection: Any, digest: str) -> dict[str, dict[str, Any]]:
        """The state's settings for the new harms, by code."""
        stored = self._matched(connection, digest)
        self._earlier, self._people = settings_in(connection), judged_people(connection)
        self._is_return = self._earlier.get("previous") == digest
        self._open = _open_cases(connection)
        self.new_codes = [code for code in stored if code not in self._earlier["harms"]]
        connection.execute(calibrated.delete())
        return stored

    def score_again(self, queue: ReviewQueue) -> None:
        """A post that cannot be scored raises no score any more."""
        queue.cases.follow_harms(self._earlier["harms"])
        before, after, n_lost = [], [], 0
        for some in queue.posts.everyones():
            readable = [post for _, post in some if self._can_score(post)]
            before += [post.evidence for post in readable]
            after += (scores := self._scored(readable))
            n_lost += len(some) - len(readable)
            for _, post in some:
                post.evidence = (min(*post.evidence, 0),) * len(self.harms)
            for post, evidence in zip(readable, scores, strict=True):
                post.evidence = evidence
            queue.posts.save_evidence(some)
        self._evidence = (
            np.reshape(before, (len(before), len(self._earlier["harms"]))),
            np.reshape(after, (len(after), len(self.harms))),
        )
        log.warning("Scored %s posts again. Verdicts and erasures are kept.", f"{len(after):,}")
        notice(
            queue.notes,
            f"{n_lost:,} posts are not scored again, since the earlier release did not keep them. "
            "They count as harmless.",
            n_lost,
        )

    def finish(self, queue: ReviewQueue, run: str | None) -> list[Trial]:
        trials = self._trials(queue)
        for trial in trials:
            log.warning("%s", queue.said_of(queue.harm_named(trial.harm), trial.summary()))
        objections = " ".join(each for trial in trials for each in trial.objections)
        is_stopped = objections and not (self.permissions.force or self._is_return)
        if self.permissions.dry_run:
            log.warning("It would %s.", "be stopped" if is_stopped else "take over")
        elif is_stopped:
            raise WorseModel(
                f"This model does not take over {self.name}, which is left as it was. {objections} "
                "To insist, give --force."
            )
        else:
            earlier_run = shlex.quote(self._earlier.get("run") or "EARLIER_RUN")
            log.warning(
                "This model takes over. To go back, call monitor with --run %s.", earlier_run
            )
        queue.log.change_settings(
            run=run, previous=None if self._is_return else self._earlier["model"]
        )
        return trials

    def _trials(self, queue: ReviewQueue) -> list[Trial]:
        people, now_open, trials = (
            judged_people(queue.connection),
            _open_cases(queue.connection),
            [],
        )
        judged = {*people["number"][people["answer"] != ""]}
        judged -= {*self._people["number"][self._people["answer"] != ""]}  # by this very call
        for code, harm in queue.harms.items():
            if code in self.new_codes:
                before, evidence = self._people[:0], np.zeros((2, 0))
            else:
                before, place = _of(self._people, code), [*self._earlier["harms"]].index(code)
                evidence = np.stack([self._evidence[0][:, place], self._evidence[1][:, harm.place]])
            auroc = self._earlier["harms"].get(code, {"auroc": 0.5}).get("auroc")
            trials.append(
                trial := Trial.from_people(harm, before, _of(people, code), evidence, auroc)
            )
            trial.n_opened = sum(each[1] == code for each in now_open - self._open)
            trial.n_closed = sum(c == code and n not in judged for n, c in self._open - now_open)
        return trials

    def _matched(self, connection: Any, digest: str) -> dict[str, dict[str, Any]]:
        """Verdicts go with a harm, so this refuses a model whose harms mean something else."""
        settings = settings_in(connection)
        earlier, is_return = dict(settings["harms"]), settings.get("previous") == digest
        judged, stored = {*connection.scalars(sa.select(verdicts.c.code).distinct())}, {}
        is_one_each = len(earlier) == len(self.harms) == 1
        for harm in self.harms:
            same = (c for c, old in earlier.items() if _is_same(harm, c, old, is_one_each))
            old = earlier.pop(code := next(same, harm.code), {})
            self._check_meaning(harm, old, code in judged and not is_return)
            stored[code] = harm.settings | {"options": old.get("options", {})}
            stored[code]["wording"] = harm.wording or old.get("wording", "")
        if (lost := sorted(earlier.keys() & judged)) and not (self.permissions.force or is_return):
            names = [earlier[code].get("name", earlier[code].get("label")) for code in lost]
            raise InputError(
                f"{self.name} has verdicts on {names}, on which this model does not alert. Choose "
                "another --state, or give --force to close those cases. Their verdicts stay."
            )
        if settings.get("features", self.features) != self.features:
            raise InputError(
                f"{self.name} holds {settings['features'] or 'texts'}, which this model does not "
                "read. Choose another --state."
            )
        return stored

    def _check_meaning(self, harm: Harm, old: dict[str, Any], has_verdicts: bool) -> None:
        if label_key(old.get("label", harm.label)) != label_key(harm.label):
            raise InputError(
                f"The verdicts in {self.name} are about {old['label']!r}, and this model alerts on "
                f"{harm.label!r}. Choose another --state."
            )
        if not (has_verdicts and harm.wording) or self.permissions.reworded:
            return
        if not old.get("wording"):
            log.warning("The verdicts in %s now count for %r.", self.name, harm.wording)
        elif old["wording"].split() != harm.wording.split():
            raise InputError(
                f"The verdicts in {self.name} were given on {old['wording']!r}, and this model "
                f"looks for {harm.wording!r}. If that means the same, give --data.reworded true. "
                "If not, choose another --state."
            )

    def _can_score(self, post: Post) -> bool:
        return (post.features if self.features else post.text) is not None

    def _scored(self, posts: Sequence[Post]) -> list[tuple[float, ...]]:
        keys = [post.content or f" {post.text}" for post in posts]
        if unread := {
            k: post for k, post in zip(keys, posts, strict=True) if k not in self._scores
        }:
            self._scores |= zip(unread, self.score([*unread.values()]), strict=True)
        return [self._scores[key] for key in keys]


def _is_same(harm: Harm, code: str, old: dict[str, Any], is_one_each: bool) -> bool:
    if code == harm.code or harm.target == old.get("target"):
        return True
    is_unnamed = is_one_each and ONLY_CODE in (code, harm.code)
    return is_unnamed or bool(harm.wording and harm.wording == old.get("wording"))


def _of(people: pd.DataFrame, code: str) -> pd.DataFrame:
    return people[people["code"] == code]


def _open_cases(connection: Any) -> set[tuple[int, str]]:
    return {*map(tuple, connection.execute(sa.select(cases.c.number, cases.c.harm).where(IS_OPEN)))}
