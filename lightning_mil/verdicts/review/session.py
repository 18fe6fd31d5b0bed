"""A review of a table: questions for each reviewer, and a model that keeps up with the answers."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from lightning_mil.errors import InputError, first_line
from lightning_mil.serve.desk import Answers, Desk, Json, OutOfTurn, Status
from lightning_mil.serve.team import Team
from lightning_mil.store.outputs import VERDICTS_FILE
from lightning_mil.verdicts.judge.background import BackgroundJudge
from lightning_mil.verdicts.judge.judge import Judge
from lightning_mil.verdicts.log import Entry, VerdictLog
from lightning_mil.verdicts.loop import Question, ReviewLoop
from lightning_mil.verdicts.review import views
from lightning_mil.verdicts.review.finishing import Finishing, remove_files_with_people
from lightning_mil.verdicts.review.folder import ReviewFolder
from lightning_mil.verdicts.verdict import Verdict

log = logging.getLogger(__name__)
SECONDS_RESERVED = 60  # for which a question waits for a reviewer who has stopped looking at it


class Review(Desk):
    is_table = True

    def __init__(
        self,
        folder: ReviewFolder,
        stop: Callable[[], None],
        overlap: float = 0.0,
    ) -> None:
        """``stop`` ends the server, once the team has finished."""
        self.folder, self.records = folder, (records := folder.records)
        self.team = Team(each.reviewer for each in records.verdicts)
        self.database, self.metrics = records.stored.database, dict[str, float]()
        self.codes = {code: records.codebook.wording(code) for code in records.codebook}
        self._writing_run = threading.Lock()  # meanwhile a language model adds no verdict
        self.finishing = Finishing(self.team, self.write_run, stop)
        self.judge: BackgroundJudge | None = None
        self._seed, self.overlap = folder.recipe.data.seed, overlap
        self._lock, self._is_stale, self._is_closed = threading.RLock(), threading.Event(), False
        self._problems: dict[str, str] = {}  # by their source
        self._questions = defaultdict[str, list[Question]](list)  # each reviewer sees their last
        self._last_looks: dict[str, float] = {}
        self._entries = self._learned_from = records.catch_up()
        self._erased = records.erased
        self._loop = ReviewLoop.fit(folder.load(), self._seed)
        self._summary = self._loop.summary()
        for index in (records.index, self._loop.judged.index):
            index.texts_named("", "")  # or the first verdict would wait for the index of ids
        self._learner = threading.Thread(target=self._keep_learning, daemon=True)
        self._learner.start()

    def start_judge(self, judge: Judge) -> None:
        def save(verdicts: list[Verdict]) -> None:
            with self._writing_run:
                self._append(lambda log: verdicts)

        self.judge = BackgroundJudge(judge, lambda: self.loop().judged, save, self._seed)
        self.judge.start()

    def write_run(self) -> str:
        """It says where the run is, and keeps its ``metrics``."""
        with self._writing_run:
            self.metrics = self.folder.write_run()
        return str(self.folder.sheet.file.parent)

    def close(self) -> None:
        self._is_closed = True
        self._is_stale.set()
        self.finishing.close()
        if self.judge:
            self.judge.close()
        self._learner.join()

    def loop(self) -> ReviewLoop:
        """With every verdict of the log, and the latest model."""
        self.records.catch_up()
        with self._lock:
            entries, erased = self.records.entries, self.records.erased
            if erased != self._erased:
                self._begin_without(erased)
            if entries is not self._entries:
                self._loop = self._loop.with_verdicts(entry.verdict for entry in entries)
                self._entries = entries
                self._is_stale.set()
            return self._loop

    # Questions.

    def question(self, reviewer: str) -> Json:
        with self._lock:
            loop, questions = self.loop(), self._questions[reviewer]
            self._last_looks[reviewer] = time.monotonic()
            questions[:] = [each for each in questions if not _has_answered(loop, reviewer, each)]
            if not questions:
                questions += self._abandoned(loop, reviewer) or loop.next_questions(
                    1,
                    reviewer,
                    [q for some in self._questions.values() for q in some],
                    self.overlap,
                )
            question = questions[-1] if questions else None
        answered = {
            (v.subject, v.reviewer) for v in loop.judged.verdicts if not v.is_model_labelled
        }
        n_mine = sum(name == reviewer for _, name in answered)
        return {
            "question": question and views.question(loop.judged, question),
            "progress": f"{n_mine:,} answer{'s' * (n_mine != 1)} from you, "
            f"{len(answered):,} from the team.",
            "is_learning": self._learned_from is not self._entries,
        }

    def verdicts_of(self, given: Answers, reviewer: str) -> list[Verdict]:
        with self._lock:
            loop, questions = self.loop(), self._questions[reviewer]
            question = questions[-1] if questions else None
        place = views.place_of(loop.judged, given.bag, given.text_id)
        asked = Question(-1 if place is None else place, given.text_id is None, (*given.answers,))
        is_shown = question and question[:2] == asked[:2] and {*question.codes} == {*asked.codes}
        if given.was_asked and question and is_shown:
            asked = question
        elif given.was_asked or place is None:
            raise OutOfTurn("That is no longer the one shown to you, so nothing was saved.")
        return [loop.verdict_on(asked, code, answer) for code, answer in given.answers.items()]

    def answer(self, given: Answers, reviewer: str) -> None:
        with self._lock:  # or two tabs could both answer one question
            super().answer(given, reviewer)
            if given.was_asked:
                self._questions[reviewer].pop()
        self.finishing.declare(reviewer, False)
        self._export()

    def undo(self, reviewer: str, last_act: int) -> list[Verdict]:
        """A question whose answer is taken back is asked again."""
        with self._lock:
            first, *_ = undone = super().undo(reviewer, last_act)
            if first.draw and (place := self.loop().judged.place_of(first)) is not None:
                codes = tuple(each.code for each in undone if each.code in self.codes)
                again = Question(place, first.text_id is None, codes, first.draw)
                self._questions[reviewer] += [again] if codes else []
        self._export()
        return undone

    # The log.

    def reading(self) -> AbstractContextManager[VerdictLog]:
        return self.records.stored.transaction(writes=False)

    def located(self, verdict: Verdict) -> Verdict:
        return self.records.located(verdict)

    def entries(self, log: VerdictLog, bags: Iterable[str] | None = None) -> list[Entry]:
        entries, named = self.records.catch_up(log), None if bags is None else {*bags}
        return entries if named is None else [e for e in entries if e.verdict.bag in named]

    def record(self, decide: Callable[[VerdictLog], Sequence[Verdict]]) -> list[Entry]:
        if self.finishing.is_writing:
            raise OutOfTurn("The model is being written, so nothing was saved.")
        return self._append(decide)

    def forget(self, bags: Sequence[str]) -> list[bool]:
        if self.finishing.is_writing:
            raise OutOfTurn("The model is being written, so nobody was erased.")
        were_known = self.records.erase(bags)
        remove_files_with_people(self.folder.sheet.file.parent)
        self.folder.sheet.write(drops_edits=True)
        self.loop()
        self.database.scrub()
        return were_known

    # What the page shows.

    def status(self, reviewer: str) -> Json:
        problems = [*self._problems.values(), self.finishing.problem]
        return super().status(reviewer) | {
            "problems": [*filter(None, problems)],
            "finish": self.finishing.status(reviewer),
            "judge": self.judge.status() if self.judge else [],
        }

    def people(self, status: Status | None, code: str | None, search: str, most: int) -> Json:
        people = views.people(self.loop(), status, code, search, most)
        return people | {"caution": views.caution(self._summary)}

    def person(self, bag: str, most_texts: int) -> Json | None:
        return views.person(self.loop(), bag, most_texts)

    def figures(self) -> Json:
        return views.figures(self._summary, self.codes)

    def _append(self, decide: Callable[[VerdictLog], Sequence[Verdict]]) -> list[Entry]:
        with self.records.stored.transaction() as log:
            entries = self.records.append(log, decide(log))
        self._is_stale.set()
        return entries

    def _export(self) -> None:
        """The verdict is saved already, so a file that cannot be written only gets a warning."""
        try:
            self.folder.sheet.keep_up()
            self._problems.pop("export", None)
        except (InputError, OSError) as error:
            self._problems["export"] = f"{VERDICTS_FILE} is not up to date. {error}"

    def _abandoned(self, loop: ReviewLoop, reviewer: str) -> list[Question]:
        """A question that was drawn must get an answer, or the estimates would lean."""
        for other, questions in self._questions.items():
            if time.monotonic() - self._last_looks.get(other, 0) > SECONDS_RESERVED:
                for question in questions:
                    if not _has_answered(loop, reviewer, question):
                        questions.remove(question)
                        return [question]
        return []

    def _begin_without(self, erased: frozenset[str]) -> None:
        """Every text gets another place, also in the open questions."""
        earlier, loop = self._loop, ReviewLoop.fit(self.folder.load(), self._seed)
        for questions in self._questions.values():
            places = [
                loop.judged.place_of(earlier.verdict_on(q, q.codes[0], "skip")) for q in questions
            ]
            moved = zip(questions, places, strict=True)
            questions[:] = [
                each._replace(place=place) for each, place in moved if place is not None
            ]
        self._loop, self._erased = loop, erased

    def _keep_learning(self) -> None:
        # Learning clears the event, also one that was set to close.
        while not self._is_closed and self._is_stale.wait() and not self._is_closed:
            try:
                self._learn()
                self._problems.pop("learner", None)
            except Exception as error:  # the last model goes on asking, whatever it was
                log.exception("The model could not learn.")
                self._problems["learner"] = (
                    f"The model could not learn from the latest verdicts ({first_line(error)}). "
                    "They are saved, and it tries again with the next."
                )

    def _learn(self) -> None:
        with self._lock:
            try:
                loop, entries = self.loop(), self._entries
            finally:
                self._is_stale.clear()
        self._export()  # a language model's verdicts too
        refitted = loop.refitted()
        with self._lock:
            if refitted.judged.index is self._loop.judged.index:  # unless someone was erased
                self._loop = replace(refitted, judged=self._loop.judged)
        self._summary, self._learned_from = refitted.summary(), entries


def _has_answered(loop: ReviewLoop, reviewer: str, question: Question) -> bool:
    subject = loop.verdict_on(question, question.codes[0], "skip").subject
    return any(
        each.reviewer == reviewer and each.subject == subject and each.code in question.codes
        for each in loop.judged.verdicts
    )
