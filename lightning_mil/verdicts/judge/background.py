"""``review --judge``: a language model works ahead of the team."""

import logging
import threading
from collections.abc import Callable

from lightning_mil.errors import InputError, first_line
from lightning_mil.verdicts.agreement import Agreement
from lightning_mil.verdicts.judge.judge import Judge
from lightning_mil.verdicts.judge.rounds import answers, is_by, next_round
from lightning_mil.verdicts.judged import JudgedTexts
from lightning_mil.verdicts.verdict import Verdict

log = logging.getLogger(__name__)
MOST_TEXTS, TEXTS_AHEAD = 800, 400  # the others are texts that the team has judged
SECONDS_TO_REST, SECONDS_TO_END = 2.0, 10.0


class BackgroundJudge:
    """A thread that asks the judge.

    Args:
        judge: The model.
        current: Gives the texts with all verdicts so far: the same object, until one comes.
        save: Adds verdicts to the log.
        seed: Of the draws.
    """

    def __init__(
        self,
        judge: Judge,
        current: Callable[[], JudgedTexts],
        save: Callable[[list[Verdict]], object],
        seed: int = 0,
    ) -> None:
        self.judge, self.current, self.save, self.seed = judge, current, save, seed
        self._progress, self._problem = list[str](), list[str]()
        self._is_closed, self._saving = threading.Event(), threading.Lock()
        self._thread = threading.Thread(target=self._run, name="judge", daemon=True)

    def start(self) -> None:
        self.judge.begin(self.current(), MOST_TEXTS)
        self._thread.start()

    def status(self) -> list[str]:
        """Sentences for the page."""
        return self._progress + self._problem

    def close(self) -> None:
        """Nothing is saved after it returns."""
        self._is_closed.set()
        if self._thread.is_alive():
            self._thread.join(SECONDS_TO_END)
        with self._saving:
            self.save = lambda verdicts: None

    def _run(self) -> None:
        try:
            self._work()
        except Exception as error:  # the team must hear of it, and can go on without the judge
            cause = str(error) if isinstance(error, InputError) else first_line(error)
            self._problem = [f"The judge has stopped. {cause} Start the review again to go on."]
            log.warning(self._problem[0])

    def _work(self) -> None:
        judged = None
        while not self._is_closed.is_set():
            if judged is (judged := self.current()):
                self._is_closed.wait(SECONDS_TO_REST)
                continue
            spent = [each for each in judged.verdicts if is_by(self.judge, each)]
            self._progress = self._sentences(judged, spent)
            questions = next_round(self.judge, judged, spent, MOST_TEXTS, TEXTS_AHEAD, self.seed)
            for verdict in answers(self.judge, judged, questions) if questions else ():
                with self._saving:
                    self.save([verdict])
                # Another index means an erasure, and the rest of the round may be that person's.
                if self._is_closed.is_set() or self.current().index is not judged.index:
                    break

    def _sentences(self, judged: JudgedTexts, spent: list[Verdict]) -> list[str]:
        name, n_texts = self.judge.name, len({each.subject for each in spent})
        sentences = [f"{name} has judged {n_texts:,} texts. Its answers are model-labelled."]
        agreements = Agreement(judged.verdicts).with_judges()
        for row in agreements[agreements["reviewer"] == name].itertuples():
            about = f"On {row.code}, it" if judged.codebook.is_named else "It"
            ranking = f", and ranks a Yes above a No {row.auroc:.0%} of the time" * (row.auroc >= 0)
            n_same = round(row.agreement * row.n)
            sentences.append(f"{about} agrees with the team on {n_same} of {row.n} texts{ranking}.")
        return sentences + ["No person has checked it yet."] * (len(sentences) == 1)
