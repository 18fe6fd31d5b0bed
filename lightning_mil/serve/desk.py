"""What the page works on: a table or a stream, with one log of verdicts behind both."""

import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from itertools import groupby, islice
from typing import Any, Literal

from lightning_mil.errors import InputError
from lightning_mil.serve.team import Team
from lightning_mil.state.database import Database
from lightning_mil.verdicts.log import Entry, VerdictLog
from lightning_mil.verdicts.verdict import Answer, Verdict, standing

Json = dict[str, Any]
Status = Literal["open", "confirmed", "dismissed", "none"]
Whose = Literal["team", "mine", "model"]


class OutOfTurn(InputError):
    """A request about something that has changed since it was shown, as from a second tab."""


class DecidedAlready(OutOfTurn):
    """The reviewer may insist."""


@dataclass
class Answers:
    """One decision of a reviewer, on a text or, without ``text_id``, on a person."""

    bag: str
    answers: dict[str, Answer]  # by code
    text_id: str | None = None
    revision: int | None = None  # of the person, as they were shown
    marked: list[str] = field(default_factory=list)  # the ids of the texts that made one confirm
    corrects: int | None = None  # the number of a verdict, whose subject this one has
    seen: int | None = None  # the last number of the log when this was shown
    was_asked: bool = False  # whether it answers the reviewer's own question, blind
    overrules: bool = False


class Desk(ABC):
    """Any thread may call it. A verdict is on disk before the call returns."""

    is_table: bool
    database: Database
    team: Team
    codes: dict[str, str]  # the wording of each
    overlap: float  # the share of questions that a second reviewer answers too

    @abstractmethod
    def reading(self) -> AbstractContextManager[VerdictLog]: ...

    @abstractmethod
    def record(self, decide: Callable[[VerdictLog], Sequence[Verdict]]) -> list[Entry]:
        """Add the verdicts that ``decide`` gives. Nobody else writes meanwhile."""

    @abstractmethod
    def question(self, reviewer: str) -> Json:
        """This reviewer's ``question``, the same until it is answered, and their ``progress``."""

    @abstractmethod
    def verdicts_of(self, given: Answers, reviewer: str) -> list[Verdict]:
        """One for each code, and then one for each marked text."""

    @abstractmethod
    def people(self, status: Status | None, code: str | None, search: str, most: int) -> Json:
        """The ``people``, riskiest first, a ``headline`` and any ``caution``."""

    @abstractmethod
    def person(self, bag: str, most_texts: int) -> Json | None:
        """Their standing on each of the ``codes``, their ``evidence`` and their ``texts``."""

    @abstractmethod
    def figures(self) -> Json:
        """The ``remarks``, any ``details``, and by code the ``estimates`` and their ``weeks``."""

    @abstractmethod
    def forget(self, bags: Sequence[str]) -> list[bool]:
        """Erase these people. Whether each was known."""

    def status(self, reviewer: str) -> Json:
        """What the page shows in every view."""
        with self.reading() as log:
            last_act = _last_act(log, reviewer)
        return {
            "reviewer": reviewer,
            "others": self.team.besides(reviewer),
            "is_table": self.is_table,
            "codes": [*self.codes.items()],
            "last_act": last_act[0].number if last_act else None,
            "has_questions": self.is_table or bool(self.overlap),
            "problems": [],
            "judge": [],
        }

    def is_asked(self, reviewer: str, verdict: Verdict) -> bool:
        """Whether its subject is the question that this reviewer now has."""
        shown = self.question(reviewer)["question"]
        return bool(shown) and (shown["bag"], shown["text_id"]) == verdict.subject[:2]

    def located(self, verdict: Verdict) -> Verdict:
        """With the ids and the code that it has at present."""
        return verdict

    def entries(self, log: VerdictLog, bags: Iterable[str] | None = None) -> list[Entry]:
        """All, or those on these people and their texts."""
        return log.entries() if bags is None else log.about(bags)

    def answer(self, given: Answers, reviewer: str) -> None:
        if not given.answers or given.answers.keys() - self.codes.keys():
            raise InputError(f"Answer one or more of the codes {[*self.codes]}.")
        is_correction = given.corrects is not None
        verdicts = (self._correction if is_correction else self.verdicts_of)(given, reviewer)

        def decide(log: VerdictLog) -> list[Verdict]:
            now, earlier = time.time(), self.entries(log, [verdicts[0].bag])
            signed = [replace(each, reviewer=reviewer, time=now) for each in verdicts]
            if given.was_asked:
                return signed
            return [_in_view_of(earlier, each, given) for each in signed]

        self.record(decide)

    def undo(self, reviewer: str, last_act: int) -> list[Verdict]:
        """Take back this reviewer's last decision, whose verdicts it returns."""
        undone: list[Verdict] = []

        def decide(log: VerdictLog) -> list[Verdict]:
            if not (act := _last_act(log, reviewer)) or act[0].number != last_act:
                raise OutOfTurn("That is no longer your last verdict, so nothing was taken back.")
            undone.extend(self.located(entry.verdict) for entry in reversed(act))
            withdrawals = [replace(each, answer="withdrawn") for each in undone]
            earlier = (log.undoing(entry.number) for entry in reversed(act))
            restored, now = [each for each in earlier if each.answer != "withdrawn"], time.time()
            return [replace(each, time=now) for each in (*withdrawals, *restored)]

        self.record(decide)
        return undone

    def history(self, reviewer: str, whose: Whose, search: str, most: int) -> Json:
        with self.reading() as log:
            found = _latest_first(log, search, reviewer if whose == "mine" else None)
            listed = (
                each for each in found if each.verdict.is_model_labelled == (whose == "model")
            )
            shown = [Entry(n, self.located(verdict)) for n, verdict in islice(listed, most + 1)]
            related = self.entries(log, {entry.verdict.bag for entry in shown})
        numbers = {entry.number for entry in standing_entries(related)}
        return {
            "verdicts": [
                as_json(each) | {"stands": each.number in numbers} for each in shown[:most]
            ],
            "has_more": len(shown) > most,
            "seen": max((entry.number for entry in related), default=0),
        }

    def with_verdicts(self, bag: str, most_texts: int) -> Json | None:
        """A person, and the verdicts that stand on them and their texts."""
        with self.reading() as log:  # first, so that a verdict in between counts as unseen
            entries = self.entries(log, [bag])
        person = self.person(bag, most_texts)
        if not (person or entries):
            return None
        known_from_verdicts = {"bag": bag, "n_texts": 0, "codes": [], "evidence": [], "texts": []}
        # A language model's answer is shown only after a person's, whom it would sway.
        judged = {(each.subject, each.code) for _, each in entries if each.is_decided}
        shown = (
            entry
            for entry in standing_entries(entries)
            if (entry.verdict.subject, entry.verdict.code) in judged
        )
        return (person or known_from_verdicts) | {
            "verdicts": [as_json(each) | {"text": ""} for each in shown],
            "seen": entries[-1].number if entries else 0,
        }

    def _correction(self, given: Answers, reviewer: str) -> list[Verdict]:
        with self.reading() as log:
            corrected = dict(self.entries(log, [given.bag])).get(given.corrects or 0)
        if corrected is None or [*given.answers] != [corrected.code]:
            raise OutOfTurn("That verdict is no longer there, so nothing was saved.")
        answer, wording = given.answers[corrected.code], self.codes[corrected.code]
        return [replace(corrected, answer=answer, wording=wording, probability=None, draw=None)]


def check_overlap(overlap: float) -> None:
    if not 0 <= overlap <= 1:
        raise InputError(f"--overlap is a share from 0 to 1, not {overlap}.")


def standing_entries(entries: Sequence[Entry]) -> list[Entry]:
    by_answer = {_whose_answer(entry.verdict): entry for entry in entries}
    return [by_answer[_whose_answer(each)] for each in standing(each for _, each in entries)]


def as_json(entry: Entry) -> Json:
    names = ("bag", "text_id", "text", "code", "answer", "reviewer", "time", "probability")
    fields = (*names, "settles", "is_model_labelled")
    return {"number": entry.number} | {name: getattr(entry.verdict, name) for name in fields}


def _whose_answer(verdict: Verdict) -> object:
    return verdict.subject, verdict.code, verdict.reviewer, verdict.settles


def _in_view_of(earlier: Sequence[Entry], verdict: Verdict, given: Answers) -> Verdict:
    """One that is given in sight of other people's verdicts replaces them, after a question."""
    if verdict.answer == "withdrawn":
        return verdict
    related = [
        (given.seen is not None and number > given.seen, other)
        for number, other in standing_entries(earlier)
        if other.is_decided and (other.subject, other.code) == (verdict.subject, verdict.code)
    ]
    is_mark, settles = verdict.text_id in given.marked, False
    for is_unseen, other in related:
        is_outdated = other.answer == "no" and (other.revision or 0) < (verdict.revision or 0)
        is_anothers = other.reviewer != verdict.reviewer and not is_outdated
        is_contradicted = is_anothers and other.answer != verdict.answer
        if (is_contradicted or (is_unseen and not is_mark)) and not given.overrules:
            raise DecidedAlready(_what_was_decided(other, is_unseen))
        settles |= is_anothers or is_unseen or other.settles
    return replace(verdict, settles=settles)


def _what_was_decided(verdict: Verdict, is_recent: bool) -> str:
    deed = f"answered {verdict.answer.title()} to this text"
    if verdict.text_id is None:
        deed = f"{'confirmed' if verdict.answer == 'yes' else 'dismissed'} {verdict.bag}"
    return f"{verdict.reviewer or 'An unnamed reviewer'} has {'just ' * is_recent}{deed}."


def _latest_first(log: VerdictLog, search: str, reviewer: str | None) -> Iterator[Entry]:
    """It reads more and more at once, since a caller may need only the first few."""
    before, most = None, 4
    while some := log.search(search, reviewer, before, most):
        yield from some
        if len(some) < most:
            return
        before, most = some[-1].number, 4 * most


def _last_act(log: VerdictLog, reviewer: str) -> list[Entry]:
    """The verdicts, latest first, of the last decision that this reviewer has not taken back.

    Those of one decision share a person and a time. One from a spreadsheet may have no time.
    """
    timed = (entry for entry in _latest_first(log, "", reviewer) if entry.verdict.time)
    withdrawals = Counter[object]()
    for _, group in groupby(timed, lambda entry: (entry.verdict.time, entry.verdict.bag)):
        act = [*group]
        if withdrawn := [each for _, each in act if each.answer == "withdrawn"]:
            withdrawals.update(map(_whose_answer, withdrawn))
        elif left := [entry for entry in act if not withdrawals[_whose_answer(entry.verdict)]]:
            return left
        else:
            withdrawals.subtract(_whose_answer(each) for _, each in act)
    return []
