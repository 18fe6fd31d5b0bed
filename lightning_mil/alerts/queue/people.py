"""A person's place in the queue, as it follows from their posts and their verdict."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import sqlalchemy as sa
from scipy.special import expit

from lightning_mil.alerts.alarm import Alarm
from lightning_mil.state.database import posts
from lightning_mil.tables.notices import shorten

Verdict = Literal["dismissed", "confirmed"]
TEXTS_OF_EVIDENCE, LONGEST_SHOWN = 3, 280  # characters
COLUMNS = [
    *("bag", "alert", "score", "time", "n_read", "n_texts", "evidence"),
    *("status", "is_new", "current_score", "evidence_ids", "revision"),
]

_of_person = posts.c.person == sa.bindparam("person")
_counted = _of_person & (posts.c.revision > sa.bindparam("dismissed"))
_numbers = sa.select(posts.c.time, posts.c.tie, posts.c.when, posts.c.evidence).where(_counted)
_LATER = _numbers.where(posts.c.time >= sa.bindparam("time")).order_by(posts.c.time, posts.c.tie)
_EARLIER = (
    _numbers.where(posts.c.time < sa.bindparam("time"))
    .order_by(posts.c.time.desc(), posts.c.tie.desc())
    .limit(sa.bindparam("most"))
)
_STRONGEST = (
    sa.select(posts.c.revision, posts.c.id, posts.c.when, posts.c.text)
    .where(_counted, posts.c.time >= sa.bindparam("time"), posts.c.evidence > 0)
    .where(posts.c.text.is_not(None))
    .order_by(posts.c.evidence.desc(), posts.c.time, posts.c.tie)
    .limit(TEXTS_OF_EVIDENCE)
)
_N_AFTER = sa.select(sa.func.count()).where(
    _of_person,
    posts.c.time >= sa.bindparam("time"),
    (posts.c.time > sa.bindparam("time")) | (posts.c.tie > sa.bindparam("tie")),
)


@dataclass
class Person:
    """A row of the table ``people``."""

    number: int
    bag: str
    spelling: str  # what all spellings of the id share
    status: str = ""  # open, a verdict, or none
    is_new: bool = False  # whether the open alert has yet to be shown
    logit: float = 0.0  # of the current score
    n_texts: int = 0
    revision: int = 0  # counts new posts and edits
    verdict: Verdict | None = None  # the last one
    judged_revision: int = 0  # it is about the posts up to this one
    alert: dict[str, Any] | None = None  # as it was raised
    evidence: list[dict[str, Any]] = field(default_factory=list)
    read_before: float | None = None  # a migrated state has only a total of the earlier posts

    @property
    def dismissed_revision(self) -> int:
        """The posts up to this one count no more."""
        return self.judged_revision if self.verdict == "dismissed" else 0

    def assess(self, connection: Any, alarm: Alarm, since: float = -np.inf) -> None:
        """Bring the score, the alert and the evidence up to date. No earlier post has changed."""
        asked = {"person": self.number, "dismissed": self.dismissed_revision, "time": since}
        memory, earlier = alarm.memory or self.n_texts + 1, []
        if since > -np.inf:
            earlier = connection.execute(_EARLIER, asked | {"most": memory}).all()[::-1]
        stream = [*earlier, *connection.execute(_LATER, asked)]
        if not stream:
            self.logit, self.evidence = alarm.running.prior + alarm.shift, []
            return
        evidence = np.array([post.evidence for post in stream])
        logits, alerts = alarm.read(evidence, is_whole=len(earlier) < memory)
        self.logit, alerts[: len(earlier)] = float(logits[-1]), False
        if alerts.any():
            place = int(alerts.argmax())
            post, start = stream[place], stream[max(place + 1 - memory, 0)].time
            if self.status in ("", "dismissed"):
                after = connection.scalar(_N_AFTER, asked | {"time": post.time, "tie": post.tie})
                self.status, self.is_new = "open", True
                self.alert = {"at": post.time, "time": post.when, "n_read": self.n_texts - after}
                self.alert |= {"score": float(expit(logits[place])), "start": start}
            elif self.alert:
                self.alert["start"] = min(self.alert["start"], start)
        # An alert's evidence goes back to the posts that raised it, however long it waits.
        start = self.alert["start"] if self.alert else stream[-memory:][0].time
        self.evidence = [
            {"revision": post.revision, "id": post.id, "text": _shown(post.text, post.when)}
            for post in connection.execute(_STRONGEST, asked | {"time": start})
        ]

    def assess_anew(self, connection: Any, alarm: Alarm, since: float = -np.inf) -> None:
        """An open alert is withdrawn unless the posts from this time on raise it again."""
        was_open, was_new = self.status == "open", self.is_new
        if was_open:
            self.status, self.is_new, self.alert = self.verdict or "", False, None
        self.assess(connection, alarm, since)
        self.is_new &= was_new or not was_open

    def row(self) -> dict[str, Any]:
        """Of the review queue."""
        alert, ids = self.alert or {}, [post["id"] or "" for post in self.evidence]
        return {
            "bag": self.bag,
            "alert": int(self.status in ("open", "confirmed")),
            "score": alert.get("score", current := float(expit(self.logit))),
            "time": alert.get("time"),
            "n_read": alert.get("n_read"),
            "n_texts": self.n_texts,
            "evidence": " | ".join(post["text"] for post in self.evidence),
            "status": self.status,
            "is_new": int(self.is_new),
            "current_score": current,
            "evidence_ids": " | ".join(ids) if any(ids) else "",
            "revision": self.revision,
        }


def _shown(text: str, timestamp: str) -> str:
    """A row of features has no text."""
    return shorten(" ".join(text.split()), LONGEST_SHOWN) or f"the row at {timestamp}"
