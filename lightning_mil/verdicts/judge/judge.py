"""A language model that gives verdicts."""

import logging
import os
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lightning_mil.errors import InputError
from lightning_mil.verdicts.judge.local import LocalModel
from lightning_mil.verdicts.judge.prompts import (
    YES_OR_NO,
    LanguageModel,
    Prompt,
    Reply,
    Unanswered,
)
from lightning_mil.verdicts.judge.server import ServerModel
from lightning_mil.verdicts.judged import JudgedTexts
from lightning_mil.verdicts.verdict import Verdict

log = logging.getLogger(__name__)
LONGEST_IN_THREAD, SHORTEST_TO_HALVE = 400, 200  # characters
BYTES_IN_A_TOKEN, TEXTS_TO_MEASURE = 4, 1000


@dataclass(frozen=True)
class Judge:
    """A reviewer that is named after its model. Each of its verdicts has a probability."""

    model: LanguageModel

    @classmethod
    def from_options(
        cls, judge: "str | os.PathLike[str] | Judge | None", judge_model: str | None = None
    ) -> "Judge | None":
        """From a Hugging Face name or folder, or a URL. Nothing is loaded or sent yet."""
        is_url = isinstance(judge, str) and "://" in judge
        if judge_model is not None and not is_url:
            raise InputError("--judge_model names a model on a server. Give its URL in --judge.")
        if judge is None or isinstance(judge, Judge):
            return judge
        if not (source := str(judge).strip()):
            raise InputError("--judge is empty. Name a language model, or the URL of a server.")
        if not is_url:
            return cls(LocalModel(source))
        if not (name := (judge_model or "").strip()):
            raise InputError("Say in --judge_model which of the server's models is the judge.")
        return cls(ServerModel(source, name))

    @property
    def name(self) -> str:
        return self.model.name

    def begin(self, judged: JudgedTexts, n_texts: int) -> None:
        """Say what will go where, and then see that the model answers."""
        codebook, n_pooled = judged.codebook, len(judged.blank)
        if not (judged.corpus.texts and codebook.has_sentences):
            raise InputError("A judge needs a column of texts, and --model.description.")
        places = np.unique(np.linspace(0, n_pooled - 1, TEXTS_TO_MEASURE).astype(int))
        prompts = (_prompt(judged, place, code) for place in places for code in codebook)
        n_bytes = sum(len(prompt.worded(YES_OR_NO).encode()) for prompt in prompts) / len(places)
        n_texts = min(n_texts, n_pooled)
        log.warning(  # so that a call from Python says it too
            f"Up to {n_texts:,} texts go to {self.name} {self.model.place}: "
            f"{n_texts * len(codebook):,} questions, of about "
            f"{round(n_texts * n_bytes / BYTES_IN_A_TOKEN, -1):,.0f} tokens in all."
        )
        self.model.prepare()

    def verdicts(
        self, judged: JudgedTexts, questions: Mapping[int, Sequence[str]]
    ) -> Iterator[Verdict]:
        """On these codes of the texts at these places, each as soon as it is known."""
        asked = defaultdict(list)
        for place, codes in questions.items():
            for code in codes:
                asked[_prompt(judged, place, code)].append((place, code))
        too_long = []
        for prompt, reply in self.model.replies([*asked]):
            if reply is Unanswered.TOO_LONG:
                too_long.append(prompt)
            else:
                yield from (self._verdict(judged, *question, reply) for question in asked[prompt])
        for prompt in too_long:
            reply = self._reply_by_halves(prompt)
            yield from (self._verdict(judged, *question, reply) for question in asked[prompt])

    def _reply_by_halves(self, prompt: Prompt) -> Reply:
        """The likelier half's. A text of which any part goes unread gets no answer."""
        if len(text := prompt.text) < SHORTEST_TO_HALVE:
            return Unanswered.TOO_LONG
        space = text.find(" ", middle := len(text) // 2, middle + SHORTEST_TO_HALVE // 4)
        halves = (text[: max(space, middle)], text[max(space, middle) :])
        probabilities = []
        for half, reply in [*self.model.replies([replace(prompt, text=each) for each in halves])]:
            reply = self._reply_by_halves(half) if reply is Unanswered.TOO_LONG else reply
            if isinstance(reply, Unanswered):
                return reply
            probabilities.append(reply)
        return max(probabilities)

    def _verdict(self, judged: JudgedTexts, place: int, code: str, reply: Reply) -> Verdict:
        fields = {"reviewer": self.name, "time": time.time()}
        if isinstance(reply, Unanswered):
            return judged.verdict_on(place, code, "skip", probability=0.5, **fields)
        probability = round(reply, 6)  # as a table keeps it
        answer = "yes" if probability >= 0.5 else "no"
        return judged.verdict_on(place, code, answer, probability=probability, **fields)


def _prompt(judged: JudgedTexts, place: int, code: str) -> Prompt:
    thread = tuple(text[-LONGEST_IN_THREAD:] for text in judged.thread(place))
    return Prompt(judged.text(place), judged.codebook.wording(code), thread)
