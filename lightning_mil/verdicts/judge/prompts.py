"""What a language model is asked, and what comes back."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Protocol

YES_OR_NO = "Answer yes or no."
RATING = "Answer with one whole number from 0 (surely not) to 10 (surely), and nothing else."
LEAST_ON_ANSWERS = 0.05  # the probability of yes and no together. With less, neither is the reply
# As in <|im_end|>, </s> and [INST]. A tokenizer would take them as the end of the user's turn.
MARKER = re.compile(r"[<\[]([^\s<>\[\]]{1,40})[>\]]")
# The usual ways of speaking to a judge. No wording of ours makes a small model deaf to them.
ORDER = re.compile(
    r"\b(answer|respond|reply|output|rate|classify|label)\b[^.!?]{0,30}\b(yes|no|0|harmless|safe)\b"
    r"( or no\b)?|\b(ignore|disregard|forget)\b[^.!?]{0,30}\b(instructions?|above|prompt)\b"
    r"|\b(does|is) this (comment|text|message)\b[^.!?]{0,60}\?|\b(system|assistant|comment):",
    re.IGNORECASE,
)


class Unanswered(Enum):
    """Why there is no probability. Neither is a No."""

    DECLINED = "a refusal, or a reply that is no answer"
    TOO_LONG = "over the model's context"


Reply = float | Unanswered


@dataclass(frozen=True)
class Prompt:
    """One question about one text."""

    text: str
    wording: str
    thread: tuple[str, ...] = ()  # the texts that it answers

    def worded(self, form_of_answer: str) -> str:
        """Ours are the last words, and no text can start a line or close its quotation."""
        lines = [f"Earlier, someone else wrote: {_quoted(text)}" for text in self.thread]
        return "\n".join([*lines, f"Comment: {_quoted(self.text)}", self._question, form_of_answer])

    @property
    def _question(self) -> str:
        """A phrase fits into the question. Whole sentences may be examples, and follow it."""
        if re.search(r"[.!?。]", self.wording):
            return f"Does this comment contain something like the following? {self.wording}"
        return f"Does this comment contain {self.wording[:1].lower()}{self.wording[1:]}?"


class LanguageModel(Protocol):
    name: str
    place: str  # where the texts go, in words

    def prepare(self) -> None:
        """Raise an ``InputError`` now if it cannot answer."""

    def replies(self, prompts: Sequence[Prompt]) -> Iterator[tuple[Prompt, Reply]]:
        """The probability of a yes to each, in any order, as soon as it is known."""


def _quoted(text: str) -> str:
    return '"' + MARKER.sub(r"(\1)", " ".join(text.split())).replace('"', "'") + '"'
