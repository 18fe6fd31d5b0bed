"""The reading of a person's stored posts, which gives a case its score, alert and evidence."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import sqlalchemy as sa
from scipy.special import expit, logit

from lightning_mil.alerts.alarm import Alarm
from lightning_mil.alerts.queue.cases import Case
from lightning_mil.state.tables import posts
from lightning_mil.tables.notices import shorten

TEXTS_OF_EVIDENCE, LONGEST_SHOWN = 3, 280  # characters
LEAST_LOGIT_IF_MARKED = float(logit(0.99))  # of a person with a post that was found harmful

_of_person = posts.c.person == sa.bindparam("person")
_NUMBERS = sa.select(
    *posts.c["time", "tie_breaker", "timestamp", "evidence", "id"],
    *posts.c["revision", "first_revision", "is_replaced"],
    posts.c.text.is_not(None).label("has_text"),
).where(_of_person)
_WHOLE = _NUMBERS.order_by(posts.c.time, posts.c.tie_breaker)
_LATEST = (
    _NUMBERS.where(posts.c.revision > sa.bindparam("dismissed"))
    .order_by(posts.c.time.desc(), posts.c.tie_breaker.desc())
    .limit(sa.bindparam("most"))
)
_TEXTS = sa.select(posts.c.revision, posts.c.text).where(
    _of_person, posts.c.revision.in_(sa.bindparam("revisions", expanding=True))
)


@dataclass
class Assessment:
    connection: Any
    case: Case
    alarm: Alarm

    def of_all_posts(self, since: float = -np.inf) -> None:
        """Posts from before ``since`` have had their chance to raise an alert."""
        case, stored = self.case, self._stored()
        if has_verdicts := bool(case.answer or case.marked):
            judged = self.judged_evidence(stored)
            case.peak = float(self.alarm.read(judged)[0].max()) if len(judged) else None
        stream = self._counted([post for post in stored if post.revision > case.dismissed_revision])
        if not stream:
            case.logit, case.evidence = self.alarm.running.prior + self.alarm.shift, []
            return case.derive_status()
        evidence, marks = self._evidence(stream), case.marks
        is_harmful = np.array([marks.get(post.revision, False) for post in stream])
        is_harmless = np.array([marks.get(post.revision) is False for post in stream])
        evidence[is_harmless] = np.minimum(evidence[is_harmless], 0)
        evidence[is_harmful] = np.maximum(evidence[is_harmful], 0)
        logits, alerts = self.alarm.read(evidence)
        case.peak = case.peak if has_verdicts else float(logits.max())
        logits = np.maximum(logits, np.where(is_harmful.cumsum(), LEAST_LOGIT_IF_MARKED, -np.inf))
        alerts = is_harmful | (alerts & np.array([post.time >= since for post in stream]))
        self._take_alerts(stream, logits, alerts, stored)
        strengths = np.where(is_harmful, np.inf, np.where(is_harmless, -np.inf, evidence))
        self._finish(stream, strengths, float(logits[-1]), [])

    def of_latest_posts(self, n_new: int, since: float) -> None:
        """They are from ``since`` on, which is later than all others, and no other has changed."""
        case, memory = self.case, self.alarm.memory
        if not memory or case.marked or case.is_audit or case.person.n_texts == n_new:
            return self.of_all_posts(since)
        asked = {"person": case.person.number, "dismissed": case.dismissed_revision}
        stream = self.connection.execute(_LATEST, asked | {"most": memory + n_new}).all()[::-1]
        if any(post.is_replaced for post in stream):
            return self.of_all_posts(since)
        evidence = self._evidence(stream)
        logits, alerts = self.alarm.read_on(evidence[:-n_new], case.logit, evidence[-n_new:])
        if not case.answer:
            case.peak = float(max(logits.max(), -np.inf if case.peak is None else case.peak))
        earlier = (len(stream) - n_new, 0)
        self._take_alerts(stream, np.pad(logits, earlier), np.pad(alerts, earlier), stream)
        self._finish(stream, evidence, float(logits[-1]), case.evidence if case.alert else [])

    def anew(self, since: float = -np.inf) -> None:
        """An open alert is withdrawn unless the posts from this time on raise it again."""
        case = self.case
        was_open, was_new = case.status == "open", case.is_new
        case.withdraw_open_alert()
        self.of_all_posts(since)
        case.is_new &= was_new or not was_open

    def recover_alert(self) -> None:
        """Of a case that was judged, and has lost the record of it."""
        stored = self._stored()
        stream = self._counted([p for p in stored if p.revision <= self.case.judged_revision])
        logits, alerts = self.alarm.read(self._evidence(stream)) if stream else (None, np.zeros(0))
        if alerts.any():
            self.case.alerts.insert(0, self._record(stream, logits, int(alerts.argmax()), stored))

    def judged_evidence(self, stored: Sequence[Any] | None = None) -> np.ndarray:
        """The model's own, of the posts that the verdict is about or, without one, of all."""
        last = self.case.judged_revision or self.case.person.revision
        judged = [post for post in stored or self._stored() if post.revision <= last]
        return self._evidence(self._counted(judged))

    def _stored(self) -> Sequence[Any]:
        return list(self.connection.execute(_WHOLE, {"person": self.case.person.number}))

    def _counted(self, stored: Sequence[Any]) -> list[Any]:
        """Of a post's versions, the strongest counts."""
        if not any(post.is_replaced for post in stored):
            return list(stored)
        marks = self.case.marks
        ranked = sorted(
            stored, key=lambda p: (marks.get(p.revision, 0.5), self.case.evidence_in(p), p.revision)
        )
        strongest = {post.first_revision: post.revision for post in ranked}
        return [post for post in stored if strongest[post.first_revision] == post.revision]

    def _evidence(self, stream: Sequence[Any]) -> np.ndarray:
        return np.array([*map(self.case.evidence_in, stream)])

    def _take_alerts(
        self, stream: Sequence[Any], logits: np.ndarray, alerts: np.ndarray, stored: Sequence[Any]
    ) -> None:
        if not alerts.any():
            return
        case, record = self.case, self._record(stream, logits, int(alerts.argmax()), stored)
        if case.alert:
            case.alert["start"] = min(case.alert["start"], record["start"])
        elif case.answer in ("", "no"):
            case.alerts, case.is_new = [*case.alerts, record], True

    def _record(
        self, stream: Sequence[Any], logits: Any, place: int, stored: Sequence[Any]
    ) -> dict[str, Any]:
        post, first = stream[place], max(place + 1 - (self.alarm.memory or len(stream)), 0)
        moment = post.time, post.tie_breaker
        n_later = sum((p.time, p.tie_breaker) > moment and not p.is_replaced for p in stored)
        return {
            "at": post.time,
            "time": post.timestamp,
            "n_read": self.case.person.n_texts - n_later,
            "score": float(expit(logits[place])),
            "start": stream[first].time,  # of the posts that it rests on
            "post": post.revision,
            "revision": max(each.revision for each in stream[first : place + 1]),
        }

    def _finish(
        self, stream: Sequence[Any], strengths: np.ndarray, last_logit: float, earlier: list[Any]
    ) -> None:
        """An alert's evidence goes back to the posts that raised it, however long it waits."""
        case = self.case
        case.logit = last_logit
        case.derive_status()
        start = case.alert["start"] if case.alert else stream[-(self.alarm.memory or 0) :][0].time
        start, least = (-np.inf, -np.inf) if case.is_audit else (start, 0)
        candidates = {post["revision"]: post for post in earlier}
        for post, strength in zip(stream, strengths.tolist(), strict=True):
            is_marked = strength == np.inf
            if post.has_text and strength > least and (post.time >= start or is_marked):
                rank = [not is_marked, -case.evidence_in(post), post.time, post.tie_breaker]
                found = {"revision": post.revision, "id": post.id, "rank": rank}
                candidates.setdefault(post.revision, found | {"timestamp": post.timestamp})
        chosen = sorted(candidates.values(), key=lambda post: post["rank"])[:TEXTS_OF_EVIDENCE]
        texts = {post["revision"]: post["text"] for post in case.evidence}
        if unread := [post["revision"] for post in chosen if post["revision"] not in texts]:
            asked = {"person": case.person.number, "revisions": unread}
            for revision, text in self.connection.execute(_TEXTS, asked):
                texts[revision] = shorten(" ".join(text.split()), LONGEST_SHOWN)
        case.evidence = [  # a row of features has no text
            post | {"text": texts[post["revision"]] or f"the row at {post['timestamp']}"}
            for post in chosen
        ]
