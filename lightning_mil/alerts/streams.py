"""One person's stream, of which only a bounded part is remembered."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from lightning_mil.alerts.alarm import Alarm

RECENT_TEXTS, TEXTS_OF_EVIDENCE = 64, 3
TOO_OLD = f"texts from before a bag's last {RECENT_TEXTS}, taken as read already"


class Post(NamedTuple):
    time: float
    tie: int  # orders posts of one time, and tells a repeat
    evidence: float
    when: str  # the time as typed
    text: str  # empty unless it may be shown


@dataclass
class Stream:
    """The recent posts can still be put in order. The earlier ones are only a total."""

    n_earlier: int = 0
    total: float = 0.0
    strongest: list[Post] = field(default_factory=list)  # of the earlier ones
    recent: list[Post] = field(default_factory=list)
    score: float = 0.0
    alert: dict[str, Any] | None = None

    @classmethod
    def of(cls, stored: dict[str, Any]) -> "Stream":
        posts = {name: [Post(*post) for post in stored[name]] for name in ("strongest", "recent")}
        arguments: dict[str, Any] = stored | posts
        return cls(**arguments)

    def unread(self, places: Iterable[tuple[float, int]], notes: Counter[str]) -> list[bool]:
        """Which of these times and ties are new."""
        known, found = {post[:2] for post in self.recent}, []
        for place in places:
            is_old = bool(self.n_earlier) and place[0] < self.recent[0].time
            found.append(not is_old and place not in known)
            if not found[-1]:
                notes[TOO_OLD if is_old else "texts that were read before"] += 1
            elif self.recent and place[0] < self.recent[-1].time:
                notes["texts that came late, and were put in their place"] += 1
        return found

    def read(self, new: list[Post], alarm: Alarm) -> None:
        if self.alert and self.recent[-1].time == self.alert["at"] in {post.time for post in new}:
            self.alert = None  # it was raised before all texts of its time had come
        posts = sorted([*self.recent, *new])
        evidence = np.array([post.evidence for post in posts])
        totals = alarm.running.totals(evidence, self.n_earlier, self.total)
        n_read = self.n_earlier + 1 + np.arange(len(posts))
        logits = alarm.running.logits(totals, n_read)
        self.score = float(expit(logits[-1]))
        alerts = alarm.values(logits, evidence, n_read) >= alarm.threshold
        if not self.alert and alerts.any():
            first = int(alerts.argmax())
            self.alert = {
                "at": posts[first].time,
                "score": float(expit(logits[first])),
                "time": posts[first].when,
                "n_read": int(n_read[first]),
                "evidence": self._shown(posts[: first + 1]),
            }
        # Posts of one time are forgotten together, so that the time alone tells what was read.
        oldest = posts[-RECENT_TEXTS:][0].time
        if n_old := sum(post.time < oldest for post in posts):
            self.n_earlier, self.total = self.n_earlier + n_old, float(totals[n_old - 1])
            self.strongest = self._strongest(posts[:n_old])
        self.recent = posts[n_old:]

    def row(self) -> dict[str, Any]:
        """Of the review queue."""
        waiting = {"score": self.score, "evidence": self._shown(self.recent)}
        n_texts = self.n_earlier + len(self.recent)
        return {"alert": int(bool(self.alert)), "n_texts": n_texts} | (self.alert or waiting)

    def _strongest(self, posts: list[Post]) -> list[Post]:
        shown = (post for post in (*self.strongest, *posts) if post.text)
        return sorted(shown, key=lambda post: -post.evidence)[:TEXTS_OF_EVIDENCE]

    def _shown(self, posts: list[Post]) -> str:
        return " | ".join(post.text for post in self._strongest(posts))
