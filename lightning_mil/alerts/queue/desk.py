"""A stream's queue, as the page takes it. An audit looks like an alert until it is judged."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from scipy.special import expit

from lightning_mil.alerts.queue.cases import Case
from lightning_mil.alerts.queue.live import ALL, PRESENT, RECENT, LiveFigures, live_figures
from lightning_mil.alerts.queue.overlap import awaiting_second_opinion
from lightning_mil.alerts.queue.posts import Post, checked_id
from lightning_mil.alerts.queue.state import State
from lightning_mil.serve.desk import Answers, Desk, Json, OutOfTurn, Status
from lightning_mil.serve.team import Team
from lightning_mil.verdicts.log import Entry, VerdictLog
from lightning_mil.verdicts.verdict import Verdict

SECONDS_FRESH = 30  # for which the live figures stand, unless a verdict comes
POSTS_IN_A_QUESTION = 200  # the latest, and those that raised an alert
AUDITS = (
    "Up to one in five of those to review is an audit: someone without an alert, drawn at random. "
    "Their verdicts show how many harmful people the alerts miss, so judge them like the others."
)
# By the column of the live figures: the heading of its weeks, and its sentence.
RATES = {
    "precision": ("Alerts that are right", "Between {} and {} of the alerts are right."),
    "recall": ("Harmful people found", "It finds between {} and {} of the harmful people."),
    "base_rate": ("People who are harmful", "Between {} and {} of all people are harmful."),
}


class QueueDesk(Desk):
    is_table = False

    def __init__(self, state: State, overlap: float = 0.0) -> None:
        self.state, self.database, self.overlap = state, state.database, overlap
        with state.transaction(writes=False) as queue:
            self.team = Team(each.reviewer for each in queue.log.verdicts())
            self.codes = {code: harm.wording or harm.name for code, harm in queue.harms.items()}
        self._live: tuple[int, float, LiveFigures] | None = None  # the last verdict, and the time

    @contextmanager
    def reading(self) -> Iterator[VerdictLog]:
        with self.state.transaction(writes=False) as queue:
            yield queue.log

    def record(self, decide: Callable[[VerdictLog], Sequence[Verdict]]) -> list[Entry]:
        with self.state.transaction() as queue:
            return queue.record(decide(queue.log))

    def question(self, reviewer: str) -> Json:
        """A person whom another reviewer has decided on, with the posts that that one saw."""
        with self.state.transaction(writes=False) as queue:
            waiting = awaiting_second_opinion(queue.log, reviewer, self.overlap)
            waiting = [each for each in waiting if each.code in self.codes]
            if not (waiting and (person := queue.find((first := waiting[0]).bag))):
                return {"question": None, "progress": ""}
            case = next(case for case in queue.cases_of(person) if case.harm == first.code)
            seen = first.revision or person.revision
            raising = [alert["post"] for alert in case.alerts if alert["revision"] <= seen]
            posts = queue.posts.up_to(person, seen, POSTS_IN_A_QUESTION, raising)
        asked = {"bag": first.bag, "text_id": None, "revision": seen, "codes": [first.code]}
        return {
            "question": asked | {"texts": [*map(_text, posts)]},
            "progress": f"Second opinions to give: {len(waiting):,}.",
        }

    def verdicts_of(self, given: Answers, reviewer: str) -> list[Verdict]:
        with self.state.transaction(writes=False) as queue:
            if given.was_asked and not any(
                (each.bag, [each.code]) == (given.bag, [*given.answers])
                for each in awaiting_second_opinion(queue.log, reviewer, self.overlap)
            ):
                raise OutOfTurn("That needs no second opinion any more, so nothing was saved.")
            if not (person := queue.find(checked_id(given.bag))):
                raise OutOfTurn("That person is no longer here, so nothing was saved.")
            cases = {case.harm: case for case in queue.cases_of(person)}
            verdicts = [
                queue.verdict_on(cases[code], answer, revision=given.revision)
                for code, answer in given.answers.items()
            ]
            posts = [queue.posts.with_text_id(person, n, given.revision) for n in {*given.marked}]
            if given.text_id is not None or None in posts:
                raise OutOfTurn("That post is no longer here, so nothing was saved.")
            return verdicts + [
                queue.verdict_on(cases[code], "yes", post)
                for code, answer in given.answers.items()
                for post in (posts if answer == "yes" else ())
            ]

    def forget(self, bags: Sequence[str]) -> list[bool]:
        with self.state.transaction() as queue:
            were_known = [queue.forget(checked_id(bag)) for bag in bags]
        self._live = None
        self.database.scrub()
        return were_known

    def people(self, status: Status | None, code: str | None, search: str, most: int) -> Json:
        most_cases = most * (1 if code else len(self.codes))
        with self.state.transaction(writes=False) as queue:
            if status == "open" and not search:
                cases = queue.to_review(most_cases, code)
            else:
                cases = queue.page(
                    "" if status == "none" else status, None, most_cases, search, code
                )
            n_waiting = queue.n_to_review()
        people: dict[str, Json] = {}
        for case in cases:
            text = case.evidence[0]["text"] if case.evidence else ""
            row: Json = {
                "bag": case.person.bag,
                "score": _score_of(case, [case]),
                "text": text,
                "codes": [],
            }
            row = people.setdefault(case.person.bag, row | {"is_new": case.is_new})
            row["codes"].append({"code": case.harm, "status": _status_of(case)})
        caution = " ".join(self._live_figures(follows_verdicts=False).warnings)
        return {
            "people": [*people.values()],
            "headline": f"{n_waiting:,} to review",
            "caution": caution,
        }

    def person(self, bag: str, most_texts: int) -> Json | None:
        with self.state.transaction(writes=False) as queue:
            if not (person := queue.find(checked_id(bag))):
                return None
            cases, evidence = queue.cases_of(person), dict[int, Json]()
            flagged = [case for case in cases if _status_of(case) in ("open", "confirmed")]
            for case in flagged or cases:
                raising = queue.raising_post(case) if flagged else None
                name = f"{case.harm}: " * (len(cases) > 1)
                for post in (*queue.evidence_of(case), *filter(None, [raising])):
                    evidence.setdefault(post.revision, _text(post))
                if raising:
                    evidence[raising.revision]["remarks"].append(f"{name}Led to this review")
            posts = queue.latest_posts(person, most_texts)
        return {
            "bag": person.bag,
            "revision": person.revision,
            "n_texts": person.n_texts,
            "is_new": any(case.is_new for case in cases),
            "codes": [
                {"code": case.harm, "status": _status_of(case), "score": _score_of(case, cases)}
                for case in cases
            ],
            "evidence": [*evidence.values()],
            "texts": [*map(_text, posts)],
        }

    def figures(self) -> Json:
        live = self._live_figures(follows_verdicts=True)
        with self.state.transaction(writes=False) as queue:
            codes, promise = (
                {harm.name: code for code, harm in queue.harms.items()},
                queue.summary(),
            )
        estimates, weeks = dict[str, list[Json]](), dict[str, list[Json]]()
        for row in live.table.to_dict("records"):
            code, rates = codes[row["harm"]], {name: _rate(row, name) for name in RATES}
            if row["period"] == PRESENT:
                estimates[code] = [_in_words(name, rate) for name, rate in rates.items() if rate]
            elif row["period"] not in (ALL, RECENT):
                by_heading = {RATES[name][0]: rate for name, rate in rates.items()}
                week = {"start": str(row["period"]), "estimates": by_heading}
                weeks.setdefault(code, []).insert(
                    0, week | {"n_judged": row["n_judged"] + row["n_audited"]}
                )
        return {
            "estimates": estimates,
            "weeks": weeks,
            "remarks": [*live.warnings, AUDITS],
            "details": [*live.lines, *promise.splitlines()],
        }

    def _live_figures(self, follows_verdicts: bool) -> LiveFigures:
        """They take a reading of every case."""
        with self.state.transaction(writes=False) as queue:
            last_verdict, now, known = queue.log.last_number, time.monotonic(), self._live
            is_behind = follows_verdicts and known and known[0] != last_verdict
            if not known or is_behind or now - known[1] > SECONDS_FRESH:
                known = self._live = last_verdict, now, live_figures(queue)
        return known[2]


def _status_of(case: Case) -> str:
    return "open" if case.is_audit else case.status or "none"


def _score_of(case: Case, of_person: Sequence[Case]) -> float | None:
    """None while the person waits for a reviewer, whom a low score would tell it is an audit."""
    return None if "open" in map(_status_of, of_person) else float(expit(case.logit))


def _text(post: Post) -> Json:
    remarks = ["Edited since"] * post.is_replaced
    return {"id": post.text_id, "time": post.timestamp, "text": post.text, "remarks": remarks}


def _rate(row: dict[Any, Any], name: str) -> Json | None:
    rate = {"value": row[name], "low": row[f"{name}_low"], "high": row[f"{name}_high"]}
    return rate if all(map(math.isfinite, rate.values())) else None


def _in_words(name: str, rate: Json) -> Json:
    return rate | {"sentence": RATES[name][1].format(f"{rate['low']:.0%}", f"{rate['high']:.0%}")}
