"""A verdict, and which of many still stand."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from lightning_mil.verdicts.codebook import ONLY_CODE, Codebook
from lightning_mil.verdicts.draws import Draw

Answer = Literal["yes", "no", "skip", "withdrawn"]
Subject = tuple[str, str | None, str]  # the bag, the text's id and the text


@dataclass(frozen=True)
class Verdict:
    """One reviewer's answer on one code, about a text or, without ``text_id``, about a person."""

    bag: str
    answer: Answer
    code: str = ONLY_CODE
    text_id: str | None = None
    text: str = ""  # as it was seen
    revision: int | None = None  # of a person in a stream: the verdict is on the posts up to it
    reviewer: str = ""
    wording: str = ""  # of the code, if it is known
    time: float | None = None  # in epoch seconds
    draw: Draw | None = None  # if the question was drawn with a known chance
    probability: float | None = None  # of a yes. Only a language model's verdict has one
    settles: bool = False  # whether it overrules the earlier verdicts of other people

    @property
    def is_model_labelled(self) -> bool:
        return self.probability is not None

    @property
    def is_decided(self) -> bool:
        """Whether a person has said yes or no."""
        return self.answer in ("yes", "no") and not self.is_model_labelled

    @property
    def subject(self) -> Subject:
        return self.bag, self.text_id, self.text


def adopted(verdict: Verdict, codebook: Codebook) -> Verdict:
    """A verdict on a lone description goes to the code that now has its wording."""
    if verdict.code != ONLY_CODE or not codebook.is_named:
        return verdict
    same = (
        code for code in codebook if len(codebook) == 1 or codebook.wording(code) == verdict.wording
    )
    return replace(verdict, code=next(same, ONLY_CODE))


def latest(verdicts: Iterable[Verdict]) -> list[Verdict]:
    """Each reviewer's last word on each subject and code, in order, unless it was withdrawn.

    It has the draw by which that question first came to people.
    """
    last, draws = dict[object, Verdict](), dict[object, Draw]()
    for verdict in verdicts:
        question = verdict.subject, verdict.code, verdict.is_model_labelled
        draw = draws.setdefault(question, verdict.draw) if verdict.draw else draws.get(question)
        last.pop(key := (question[:2], verdict.reviewer, verdict.settles), None)
        last[key] = verdict if draw == verdict.draw else replace(verdict, draw=draw)
    return [verdict for verdict in last.values() if verdict.answer != "withdrawn"]


def standing(verdicts: Iterable[Verdict]) -> list[Verdict]:
    """The latest ones, without people's that a later one has settled."""
    settled, kept = set[object](), []
    for verdict in reversed(latest(verdicts)):
        question = verdict.subject, verdict.code
        if verdict.is_model_labelled or question not in settled:
            kept.append(verdict)
        if verdict.settles:
            settled.add(question)
    return kept[::-1]
