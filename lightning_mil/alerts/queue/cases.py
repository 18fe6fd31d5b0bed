"""A case: one person and one harm. Its status follows from their posts and from the log."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from scipy.special import expit

from lightning_mil.verdicts.log import Entry
from lightning_mil.verdicts.verdict import Verdict, standing

Decision = Literal["dismissed", "confirmed"]
ANSWERS: dict[str, Any] = {"confirmed": "yes", "dismissed": "no"}
GROWTH_FOR_ANOTHER_AUDIT = 3  # an audit of a newcomer says little about their later posts
COLUMNS = [
    *("bag", "alert", "score", "time", "n_read", "n_texts", "evidence"),
    *("status", "is_new", "current_score", "evidence_ids", "revision"),
    *("harm", "to_review", "is_audit", "marked_ids", "last_verdict"),
]


@dataclass
class Person:
    """A row of the table ``people``."""

    number: int
    bag: str
    spelling: str  # what all spellings of the id share
    n_texts: int = 0
    revision: int = 0  # counts new posts and edits
    first_time: float | None = None
    last_time: float | None = None
    read_before: float | None = None  # a migrated state has only a total of the earlier posts


@dataclass
class Case:
    """A row of the table ``cases``."""

    number: int
    person: Person
    harm: str  # its code
    status: str = ""  # open, confirmed, dismissed, or none
    is_new: bool = False  # whether the open alert, or the audit, has yet to be shown
    logit: float = 0.0  # of the current score
    peak: float | None = None  # the model's highest logit: on the judged posts, if there are any
    held_out: float | None = None  # the same out of fold, if the model was fitted to this person
    alerts: list[dict[str, Any]] = field(default_factory=list)  # each as it was raised
    alert_time: float | None = None  # of the first, for queries
    alert_revision: int | None = None
    evidence: list[dict[str, Any]] = field(default_factory=list)
    answer: str = ""  # of the reviewers together: yes, no, tied, or none
    judged_revision: int = 0  # it is about the posts up to this one
    last_verdict: int | None = None  # its number in the log
    marked: list[dict[str, Any]] = field(default_factory=list)  # the posts with an answer
    lot: float | None = None  # its lasting random number: the lowest are drawn first
    audit: str = ""  # "possible", "waiting", or neither
    was_drawn: bool = False  # for an audit, at any time
    chance: float | None = None  # of its last audit that was judged
    audited_in: int | None = None  # the number of that verdict
    harm_name: str = ""  # this and the next are the harm's, and are not stored
    harm_place: int = 0

    def __post_init__(self) -> None:
        if self.lot is None:
            key = f"{self.harm}\0{self.person.bag}".encode()
            self.lot = (int.from_bytes(hashlib.sha256(key).digest()[:6]) + 0.5) / 2**48

    @property
    def dismissed_revision(self) -> int:
        """The posts up to this one count no more."""
        return self.judged_revision if self.answer == "no" else 0

    @property
    def alert(self) -> dict[str, Any] | None:
        """The latest one, unless it was dismissed."""
        is_standing = self.alerts and self.alerts[-1]["revision"] > self.dismissed_revision
        return self.alerts[-1] if is_standing else None

    @property
    def is_audit(self) -> bool:
        return self.audit == "waiting"

    @property
    def marks(self) -> dict[int, bool]:
        """Whether a post was found harmful, by its revision."""
        return {post["revision"]: post["is_harmful"] for post in self.marked}

    @property
    def cursor(self) -> tuple[float, int]:
        """Its place among those of one status."""
        return self.logit, self.number

    @property
    def n_judged_alerts(self) -> int:
        judged = self.judged_revision if self.answer in ("yes", "no") else 0
        return sum(alert["revision"] <= judged for alert in self.alerts)

    def evidence_in(self, post: Any) -> float:
        return float(post.evidence[self.harm_place])

    def follow(self, history: Sequence[Entry]) -> None:
        """Take the answers from all of the log's entries on this case."""
        was_dismissed, verdicts = self.dismissed_revision, [entry.verdict for entry in history]
        self.answer, self.judged_revision = answer_on_person(verdicts)
        self.last_verdict = history[-1].number if history else None
        if self.dismissed_revision > was_dismissed:  # later posts must alert by themselves
            self.alerts = [each for each in self.alerts if each["revision"] <= self.judged_revision]
        by_post = defaultdict(list)
        for verdict in standing(verdicts):
            if verdict.text_id is not None and verdict.is_decided:
                by_post[verdict.revision, verdict.text_id].append(verdict)
        self.marked = [
            {"revision": revision, "id": text_id, "is_harmful": answer == "yes"}
            for (revision, text_id), votes in by_post.items()
            if (answer := _majority(votes)) != "tied"
        ]
        audits = [(n, each.draw.chance) for n, each in history if each.draw and not each.text_id]
        self.audited_in, self.chance = audits[-1] if audits and self.answer else (None, None)

    def is_changed_by(self, verdict: Verdict, history: Sequence[Entry], is_dated: bool) -> bool:
        """Not if its reviewer has given it before, or has judged the person on later posts.

        It ``is_dated`` if the reviewer has said which revision they saw.
        """
        earlier = [
            each
            for each in standing(entry.verdict for entry in history)
            # A verdict without a name speaks for all.
            if each.subject == verdict.subject and verdict.reviewer in ("", each.reviewer)
        ]
        last = max((each.revision or 0 for each in earlier), default=0)
        if last > (verdict.revision or 0):
            return False
        is_waiting = self.status == "open" or self.is_audit
        is_on_more = last < (verdict.revision or 0) and (is_dated or is_waiting)
        return is_on_more or {each.answer for each in earlier} != {verdict.answer}

    def withdraw_open_alert(self) -> None:
        if self.answer not in ("yes", "tied"):
            self.alerts = self.alerts[: self.n_judged_alerts]

    def derive_status(self) -> None:
        first = self.alerts[0] if self.alerts else {}
        self.alert_time, self.alert_revision = first.get("at"), first.get("revision")
        has_grown = self.person.revision >= GROWTH_FOR_ANOTHER_AUDIT * self.judged_revision
        is_due = not self.answer or (self.answer == "no" and bool(self.chance) and has_grown)
        self.audit = (self.audit or "possible") if is_due and not self.alerts else ""
        if self.answer == "yes":
            self.status = "confirmed"
        elif self.alert or self.answer == "tied":
            self.status = "open"
        else:
            self.status = "dismissed" if self.answer and not self.is_audit else ""
        self.is_new &= self.status == "open" or self.is_audit

    def row(self) -> dict[str, Any]:
        """Of the review queue."""
        alert, ids = self.alert or {}, [post["id"] or "" for post in self.evidence]
        return {
            "bag": self.person.bag,
            "alert": int(self.status in ("open", "confirmed")),
            "score": alert.get("score", current := float(expit(self.logit))),
            "time": alert.get("time"),
            "n_read": alert.get("n_read"),
            "n_texts": self.person.n_texts,
            "evidence": " | ".join(post["text"] for post in self.evidence),
            "status": self.status,
            "is_new": int(self.is_new and self.status == "open"),
            "current_score": current,
            "evidence_ids": " | ".join(ids) if any(ids) else "",
            "revision": self.person.revision,
            "harm": self.harm_name,
            "is_audit": int(self.is_audit),
            "marked_ids": " | ".join(post["id"] for post in self.marked if post["is_harmful"]),
            "last_verdict": self.last_verdict or 0,
        }


def answer_on_person(verdicts: Sequence[Verdict]) -> tuple[str, int]:
    """Of one case's verdicts, with the last revision that any of them is about."""
    votes = [each for each in standing(verdicts) if each.text_id is None and each.is_decided]
    confirmed = max((each.revision or 0 for each in votes if each.answer == "yes"), default=0)
    # Someone who dismissed the person earlier had not seen what made another confirm.
    votes = [each for each in votes if each.answer == "yes" or (each.revision or 0) >= confirmed]
    return (_majority(votes), max(each.revision or 0 for each in votes)) if votes else ("", 0)


def _majority(votes: Sequence[Verdict]) -> str:
    by_reviewer = {each.reviewer: each.answer == "yes" for each in votes}
    return ("tied", "yes", "no")[int(np.sign(2 * sum(by_reviewer.values()) - len(by_reviewer)))]
