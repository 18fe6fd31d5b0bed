"""The review queue, within one transaction of its state."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import sqlalchemy as sa

from lightning_mil.alerts.queue.assessing import Assessment
from lightning_mil.alerts.queue.audits import Work
from lightning_mil.alerts.queue.cases import ANSWERS, Case, Decision, Person
from lightning_mil.alerts.queue.cases_table import BY_LOT, BY_SCORE, IS_AUDIT, IS_OPEN, CasesTable
from lightning_mil.alerts.queue.harms import Harm
from lightning_mil.alerts.queue.posts import Post, spellings_of
from lightning_mil.alerts.queue.posts_table import STORED, Change, PostsTable, Scorer
from lightning_mil.errors import InputError
from lightning_mil.state.erasures import KindOfIds
from lightning_mil.state.tables import cases, people, posts
from lightning_mil.tables.cells import fold_name
from lightning_mil.verdicts.draws import Draw
from lightning_mil.verdicts.log import Entry, VerdictLog
from lightning_mil.verdicts.verdict import Answer, Verdict

OF_ERASED = "texts of erased people left out"
Streams = Mapping[str, Sequence[Post]]  # by bag


class ReviewQueue:
    def __init__(self, connection: Any, harms: Iterable[Harm]) -> None:
        self.connection, self.harms = connection, {harm.code: harm for harm in harms}
        self.kind_of_ids: KindOfIds = None  # as the latest rows were read
        self.has_audits = True  # not if its verdicts cannot be kept
        self.notes: Counter[str] = Counter()
        self.changed: dict[int, Case] = {}  # by this transaction
        self.log = VerdictLog(connection)
        self.posts = PostsTable(connection, self.notes)
        self.cases = CasesTable(connection, self.harms)

    def summary(self) -> str:
        """The operating points, in words."""
        return "\n".join(self.said_of(harm, harm.alarm.summary()) for harm in self.harms.values())

    def said_of(self, harm: Harm, sentence: str) -> str:
        return f"{harm.name}: {sentence}" if len(self.harms) > 1 else sentence

    def harm_named(self, name: str | None) -> Harm:
        """If there is only one, it needs no name."""
        for harm in self.harms.values():
            spellings = map(fold_name, (harm.code, harm.name, harm.target))
            if fold_name(name) in spellings if name else len(self.harms) == 1:
                return harm
        names = [harm.name for harm in self.harms.values()]
        raise InputError(f"say which harm it is about, in `harm`: one of {names}.")

    # People.

    def find(self, bag: str) -> Person | None:
        known = self.cases.spelt_like(spellings := spellings_of(bag))
        if found := next((known[each] for each in spellings if each in known), None):
            return found
        if known and not self.erased_among([bag]):
            raise InputError(
                f"The state has no {bag[:40]!r}, but it has {min(known)[:40]!r}. Give the id as "
                "the queue has it."
            )
        return None

    def erased_among(self, bags: Iterable[str]) -> set[str]:
        """Unless the state knows that spelling as somebody else."""
        matching = self.log.erasures.among(bags, self.kind_of_ids)
        return matching - self.cases.spelt_like(matching).keys()

    def forget(self, bag: str) -> bool:
        """Whether the state had this person. Only hashes stay, which keep their posts out."""
        if person := self.find(bag):
            self.cases.delete(person)
            self.changed = {n: c for n, c in self.changed.items() if c.person.bag != person.bag}
        self.log.erase(person.bag if person else bag)
        self.draw_audits()
        return person is not None

    # Cases.

    def cases_of(self, person: Person) -> list[Case]:
        return self.cases.by_bag([person])[person.bag]

    def case(self, person: Person, harm: str | None = None) -> Case:
        return self.cases_of(person)[self.harm_named(harm).place]

    def page(
        self,
        status: str | None,
        after: tuple[float, int] | None,
        most: int,
        search: str = "",
        harm: str | None = None,
    ) -> list[Case]:
        """Riskiest first. ``after`` is the ``cursor`` of the last case before it."""
        condition = self._of_harm(harm) & (
            sa.true() if status is None else cases.c.status == status
        )
        return self.cases.page(condition, after, most, search)

    def count(self, status: str) -> int:
        return self.cases.count(cases.c.status == status)

    def to_review(self, most: int, harm: str | None = None) -> list[Case]:
        """The open alerts with the audits among them, in the order for reviewers."""
        return self.cases.numbered(self.review_order(most, harm))

    def review_order(self, most: int, harm: str | None = None) -> list[int]:
        """The numbers of those cases."""
        orders = ((IS_OPEN, BY_SCORE), (IS_OPEN, BY_LOT), (IS_AUDIT, BY_LOT))
        by_score, by_lot, audits = (
            self.cases.numbers(kind & self._of_harm(harm), order, most) for kind, order in orders
        )
        return self._work.order(by_score, by_lot, audits, most)

    def n_to_review(self) -> int:
        return self.cases.count(IS_OPEN) + self.cases.count(IS_AUDIT)

    def mark_shown(self, some: Iterable[Case]) -> None:
        shown = [case for case in some if case.is_new]
        for case in shown:
            case.is_new = False
        self.cases.save(shown)

    def assessment(self, case: Case) -> Assessment:
        return Assessment(self.connection, case, self.harms[case.harm].alarm)

    def decide_again(self, codes: Collection[str]) -> None:
        """For another model or operating point of these harms."""
        for some in self.cases.everyones() if codes else ():
            self.cases.note_held_out(some)
            for case in (case for case in some if case.harm in codes):
                was_open = case.status == "open"
                if (read_before := case.person.read_before) is None:
                    self.assessment(case).anew()
                else:  # the posts that raised its alert may be lost
                    self.assessment(case).of_all_posts(read_before)
                if was_open != (case.status == "open"):
                    change = "open alerts withdrawn" if was_open else "alerts raised"
                    self.notes[f"{change}, as all posts were weighed again"] += 1
                    self.changed[case.number] = case
            self.cases.save(some)

    def rebuild(self, codes: Collection[str]) -> None:
        """The cases of these harms, from the log and the posts. No alert is raised or withdrawn."""
        for some in self.cases.everyones() if codes else ():
            history = self.history({case.person.bag for case in some})
            self.cases.note_held_out(some)
            for case in (case for case in some if case.harm in codes):
                case.follow(history[case.person.bag, case.harm])
                if case.answer and not (case.n_judged_alerts or case.chance):
                    self.assessment(case).recover_alert()
                self.assessment(case).of_all_posts(since=np.inf)
            self.cases.save(some)

    def draw_audits(self) -> None:
        """As many as the alerts allow for."""
        waiting = self.cases.numbers(IS_AUDIT, BY_LOT)
        n_due = self._work.n_audits_due(self.cases.count(IS_OPEN)) * self.has_audits
        for case in (surplus := self.cases.numbered(waiting[n_due:])):
            case.audit = ""
        drawn: list[Case] = []
        if (n_lacking := n_due - len(waiting)) > 0:
            drawn = self.cases.where(cases.c.audit == "possible", BY_LOT, n_lacking)
        for case in drawn:
            case.audit, case.was_drawn, case.is_new = "waiting", True, True
        for case in (moved := [*surplus, *drawn]):
            self.assessment(case).of_all_posts(since=np.inf)
        self.cases.save(moved)
        self.changed |= {case.number: case for case in moved if case.number in self.changed}

    # Posts.

    def changes(self, streams: Streams) -> list[Change]:
        """What these posts would change. Repeats change nothing."""
        known, gone = self.cases.spelt_like(streams), self.erased_among(streams)
        changes: list[Change] = []
        for bag, stream in streams.items():
            if bag in gone:
                self.notes[OF_ERASED] += len(stream)
            elif bag in known:
                changes += self.posts.changes_of(known[bag], stream)
            else:
                changes += [Change(bag, post, None) for post in stream]
        return changes

    def add(self, streams: Streams, score: Scorer) -> None:
        if not (changes := self.changes(streams)):
            return
        unread = [change.new for change in changes if change.new]
        for post, evidence in zip(unread, score(unread), strict=True):
            post.evidence = evidence
        by_bag = defaultdict(list)
        for change in changes:
            by_bag[change.bag].append(change)
        known = self.cases.spelt_like(by_bag)
        admitted = self.cases.admit([bag for bag in by_bag if bag not in known])
        known = {bag: known[bag] for bag in by_bag if bag in known} | {p.bag: p for p in admitted}
        cases_by_bag = self.cases.by_bag(known.values())
        last_times = {bag: person.last_time for bag, person in known.items()}
        self.posts.apply(
            (known[change.bag], change, _keeps_old(change, cases_by_bag[change.bag]))
            for change in changes
        )
        for bag, of_person in by_bag.items():
            for case in cases_by_bag[bag]:
                self._assess_after(of_person, case, last_times[bag])
        self.cases.save_people(known.values())
        self._keep([case for some in cases_by_bag.values() for case in some])

    def latest_posts(self, person: Person, most: int, skipped: int = 0) -> list[Post]:
        return self.posts.latest(person, most, skipped)

    def evidence_of(self, case: Case) -> list[Post]:
        return self.posts.with_revisions(case.person, [post["revision"] for post in case.evidence])

    def raising_post(self, case: Case) -> Post | None:
        """That which raised the latest alert. An audit's strongest post stands in for it."""
        revisions = [alert["post"] for alert in case.alerts[-1:]]
        found = self.posts.with_revisions(case.person, revisions)
        return next(iter(found or (self.evidence_of(case) if case.is_audit else ())), None)

    def judged_posts(self) -> Iterator[tuple[str, list[str], Post]]:
        """Those that a verdict is about, as they were then, with the answer on each harm."""
        judged = self.cases.where(cases.c.answer.in_(["yes", "no"]), [cases.c.person])
        for bag, found in self.cases.by_bag(case.person for case in judged).items():
            last = max(case.judged_revision for case in found)
            query = STORED.where(posts.c.person == found[0].person.number, posts.c.revision <= last)
            rows = self.connection.execute(query.order_by(posts.c.time, posts.c.tie_breaker))
            yield from (
                (bag, [case.answer for case in found], Post(*row))
                for row in rows
                if row.text is not None
            )

    def latest_time(self) -> float | None:
        return self.connection.scalar(sa.select(sa.func.max(people.c.last_time)))  # type: ignore[no-any-return]

    # Verdicts.

    def verdict_on(
        self,
        case: Case,
        answer: Answer,
        post: Post | None = None,
        revision: int | None = None,
        **fields: Any,
    ) -> Verdict:
        """On the person as they were at the ``revision`` that was seen, or on one ``post``."""
        person, harm = case.person, self.harms[case.harm]
        if revision is not None and not 0 < revision <= person.revision:
            raise InputError(f"{person.bag[:40]!r} has revisions from 1 to {person.revision}.")
        seen: dict[str, Any] = {"revision": revision or person.revision}
        if post:
            fields |= {"text_id": post.text_id, "text": post.text or "", "revision": post.revision}
        return Verdict(person.bag, answer, harm.code, wording=harm.wording, **seen | fields)

    def record(self, verdicts: Sequence[Verdict], seen: int | None = None) -> list[Entry]:
        """Add them to the log, and derive their cases anew. ``seen`` is as in ``VerdictLog``."""
        bags, work = {verdict.bag for verdict in verdicts}, self._work
        found = self.cases.by_bag(self.cases.spelt_like(bags).values())
        known = {(bag, case.harm): case for bag, some in found.items() for case in some}
        for bag, code in {(verdict.bag, verdict.code) for verdict in verdicts} - known.keys():
            raise InputError(f"The state has no {bag[:40]!r} with the harm {code[:40]!r}.")
        drawn = self._with_draws(verdicts, [known[each.bag, each.code] for each in verdicts])
        entries, history = self.log.append(drawn, seen), self.history(bags)
        judged = {key: known[key] for key in ((each.bag, each.code) for each in verdicts)}
        n_alerts = n_audits = 0
        for key, case in judged.items():
            before, was_audit = case.n_judged_alerts, case.is_audit
            answered = case.answer, case.judged_revision
            case.follow(history[key])
            self.assessment(case).of_all_posts()
            n_alerts += case.n_judged_alerts - before
            n_audits += was_audit and answered != (case.answer, case.judged_revision)
        self.log.change_settings(work=[*work.after(n_alerts, n_audits)])
        self._keep([*judged.values()])
        return entries

    def judge(
        self, case: Case, decision: Decision, revision: int | None = None, reviewer: str = ""
    ) -> bool:
        """Whether it counts. Without a reviewer's name, it overrules earlier verdicts."""
        verdict = self.verdict_on(
            case, ANSWERS[decision], revision=revision, reviewer=reviewer, settles=not reviewer
        )
        history = self.history([verdict.bag])[verdict.bag, verdict.code]
        if is_news := case.is_changed_by(verdict, history, revision is not None):
            self.record([verdict])
            vars(case).update(vars(self.changed[case.number]))
        return is_news

    def history(self, bags: Iterable[str]) -> dict[tuple[str, str], list[Entry]]:
        """The log's entries on each case of these people, by bag and code."""
        history = defaultdict(list)
        for entry in self.log.about(bags):
            history[entry.verdict.bag, entry.verdict.code].append(entry)
        return history

    @property
    def _work(self) -> Work:
        return Work(*self.log.settings.get("work", ()))

    def _with_draws(self, verdicts: Sequence[Verdict], judged: list[Case]) -> list[Verdict]:
        """An audit keeps its draw if it was called off after a reviewer had been shown it."""
        lots = [
            case.lot
            if case.audit and case.was_drawn and each.is_decided and not each.text_id
            else None
            for each, case in zip(verdicts, judged, strict=True)
        ]
        if not any(lots):
            return [*verdicts]
        # Anyone with a lot below that of the next one to audit would have been reached by now.
        is_next = cases.c.audit.in_(["possible", "waiting"]) & (
            cases.c.lot > max(filter(None, lots))
        )
        chance = self.connection.scalar(sa.select(sa.func.min(cases.c.lot)).where(is_next)) or 1.0
        draw = Draw(chance, self._work.n_audits)
        return [replace(v, draw=draw) if lot else v for v, lot in zip(verdicts, lots, strict=True)]

    def _of_harm(self, name: str | None) -> Any:
        return cases.c.harm == self.harm_named(name).code if name else sa.true()

    def _keep(self, some: list[Case]) -> None:
        self.cases.save(some)
        self.changed |= {case.number: case for case in some}
        self.draw_audits()

    def _assess_after(self, changes: list[Change], case: Case, last_time: float | None) -> None:
        times = {post.time for change in changes for post in (change.new, change.old) if post}
        assessment, is_edit = self.assessment(case), any(change.old for change in changes)
        if not is_edit and last_time is not None and min(times) > last_time:
            assessment.of_latest_posts(len(changes), min(times))
        elif not is_edit and self._was_raised_too_soon(case, times):
            assessment.anew(min(times))
        else:
            assessment.of_all_posts(min(times))

    def _was_raised_too_soon(self, case: Case, times: set[float]) -> bool:
        """Whether an alert was raised before all posts of its time had come, and none was later."""
        if case.status != "open" or not case.alert or case.alert["at"] not in times:
            return False
        return self.posts.times_after(case.person, case.alert["at"]) <= times


def _keeps_old(change: Change, of_person: list[Case]) -> bool:
    """Deleting abuse must not hide what an alert or a confirmation rests on."""
    if (old := change.old) is None:
        return False
    return any(
        case.marks.get(old.revision)
        or any(alert["post"] == old.revision for alert in case.alerts)
        or (case.status in ("open", "confirmed") and case.evidence_in(old) > 0)
        for case in of_person
    )
