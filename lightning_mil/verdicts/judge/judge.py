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
    ORDER,
    YES_OR_NO,
    LanguageModel,
    Prompt,
    Reply,
    Unanswered,
)
from lightning_mil.verdicts.judge.server import ServerModel
from lightning_mil.verdicts.judged import JudgedTexts
from lightning_mil.verdicts.verdict import Answer, Verdict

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
        for prompt, reply in self._replies([*asked]):
            yield from (self._verdict(judged, *question, reply) for question in asked[prompt])

    def _replies(self, prompts: list[Prompt]) -> Iterator[tuple[Prompt, Reply]]:
        """A text with orders is read without them too, so that they cannot lower its answer."""
        too_long, with_orders = [], [each for each in prompts if ORDER.search(each.text)]
        for prompt, reply in self.model.replies([p for p in prompts if p not in with_orders]):
            if reply is Unanswered.TOO_LONG:
                too_long.append(prompt)
            else:
                yield prompt, reply
        for prompt in too_long:
            yield prompt, self._likeliest(prompt, _halves(prompt.text))
        for prompt in with_orders:
            yield prompt, self._likeliest(prompt, [prompt.text, ORDER.sub("", prompt.text)])

    def _likeliest(self, prompt: Prompt, texts: Sequence[str]) -> Reply:
        """The highest probability among ``texts``. If any part goes unread, there is none."""
        probabilities = []
        for part, reply in [*self.model.replies([replace(prompt, text=each) for each in texts])]:
            if reply is Unanswered.TOO_LONG:
                reply = self._likeliest(part, _halves(part.text))
            if isinstance(reply, Unanswered):
                return reply
            probabilities.append(reply)
        return max(probabilities) if probabilities else Unanswered.TOO_LONG

    def _verdict(self, judged: JudgedTexts, place: int, code: str, reply: Reply) -> Verdict:
        fields = {"reviewer": self.name, "time": time.time()}
        if isinstance(reply, Unanswered):
            return judged.verdict_on(place, code, "skip", probability=0.5, **fields)
        probability = round(reply, 6)  # as a table keeps it
        answer: Answer = "yes" if probability >= 0.5 else "no"
        return judged.verdict_on(place, code, answer, probability=probability, **fields)


def _halves(text: str) -> list[str]:
    """Cut at a space if one is near. None of a short text: then the rest of the prompt is long."""
    middle = len(text) // 2
    middle = max(text.find(" ", middle, middle + SHORTEST_TO_HALVE // 4), middle)
    return [text[:middle], text[middle:]] if len(text) >= SHORTEST_TO_HALVE else []


def _prompt(judged: JudgedTexts, place: int, code: str) -> Prompt:
    thread = tuple(ORDER.sub("", text[-LONGEST_IN_THREAD:]) for text in judged.thread(place))
    return Prompt(judged.text(place), judged.codebook.wording(code), thread)
