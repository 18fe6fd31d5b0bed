"""A table's texts, with its codebook and its verdicts."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from lightning_mil.corpus.corpus import Corpus
from lightning_mil.data.view import DataView
from lightning_mil.verdicts.answers import corpus_of_texts, pool_corpus
from lightning_mil.verdicts.codebook import Codebook
from lightning_mil.verdicts.finding import TextIndex, locate
from lightning_mil.verdicts.learning import FittedScorers
from lightning_mil.verdicts.pool import Pool
from lightning_mil.verdicts.scorer import FeatureSpace
from lightning_mil.verdicts.verdict import Answer, Subject, Verdict, adopted, standing


@dataclass(frozen=True, eq=False)
class JudgedTexts:
    """What is known of single texts: verdicts, and a codebook of those that are sought.

    The training bags come first in the pools, in their own order.
    """

    index: TextIndex
    codebook: Codebook
    spaces: dict[str, FeatureSpace]
    blank: Pool  # without verdicts
    verdicts: Sequence[Verdict] = ()  # those that stand, with this table's ids
    earlier_places: dict[Subject, int] = field(default_factory=dict)  # in ``blank.earlier``
    _found: dict[Subject, tuple[Subject, int | None]] = field(default_factory=dict)

    @classmethod
    def from_data(cls, data: DataView, only_judged: bool = True) -> "JudgedTexts":
        """Under DDP every rank must call it. ``only_judged`` holds for bags without a label."""
        source = data.source
        verdicts = source.given_verdicts if source.trains_on_verdicts else []
        corpus = pool_corpus(source.corpus, data.split, verdicts if only_judged else None)
        index, bags = TextIndex(corpus), data.with_features(corpus, corpus.as_bags())
        spaces = {
            code: FeatureSpace.from_bags(
                bags.in_passages, data.encoder is not None, _centre(data, sentences)
            )
            for code, sentences in source.codebook.items()
        }
        blank = Pool.from_bags(bags, index.positions.repeat(np.diff(index.offsets)))
        judged = cls(index, source.codebook, spaces, blank)
        return judged._with_earlier_texts(data, verdicts).with_verdicts(verdicts)

    @property
    def corpus(self) -> Corpus:
        return self.index.corpus

    def with_verdicts(self, verdicts: Iterable[Verdict]) -> "JudgedTexts":
        """With these in place of its own. They are in the order of time, as a log has them."""
        verdicts = (adopted(each, self.codebook) for each in verdicts)
        known = (self._relocated(each) for each in verdicts if each.code in self.codebook)
        return replace(self, verdicts=standing(known))

    @cached_property
    def pools(self) -> dict[str, Pool]:
        """One for each code."""
        here, earlier = defaultdict(list), defaultdict(list)
        for verdict in self.verdicts:
            if (place := self.place_of(verdict)) is not None:
                here[verdict.code].append((place, verdict))
            elif (place := self.earlier_places.get(verdict.subject)) is not None:
                earlier[verdict.code].append((place, replace(verdict, text_id="")))
        return {
            code: replace(
                self.blank.with_answers(here[code]),
                earlier=self.blank.earlier and self.blank.earlier.with_answers(earlier[code]),
            )
            for code in self.codebook
        }

    def fit(self) -> dict[str, FittedScorers]:
        return {
            code: FittedScorers.fit(pool, self.spaces[code]) for code, pool in self.pools.items()
        }

    def place_of(self, verdict: Verdict) -> int | None:
        """That of its text in the pools or, for a person, of their bag. None if they lack it."""
        return self._find(verdict)[1]

    def verdict_on(self, place: int, code: str, answer: Answer, **fields: Any) -> Verdict:
        index, wording = self.index, self.codebook.wording(code)
        bag, text_id = index.bag_ids[index.owners[place]], index.ids[place]
        return Verdict(bag, answer, code, text_id, self.text(place), wording=wording, **fields)

    def verdict_on_bag(self, bag: int, code: str, answer: Answer, **fields: Any) -> Verdict:
        name, text, wording = (
            self.index.bag_ids[bag],
            self.index.bag_text(bag),
            self.codebook.wording(code),
        )
        return Verdict(name, answer, code, None, text, wording=wording, **fields)

    def text(self, place: int) -> str:
        return self.index.text(place)

    def thread(self, place: int) -> list[str]:
        """The texts that it answers, the earliest first."""
        threads = self.corpus.instances.get("thread")
        return [] if threads is None else list(threads.iat[self.index.offsets[place]])

    def _find(self, verdict: Verdict) -> tuple[Subject, int | None]:
        if verdict.subject not in self._found:
            found, place = locate(verdict, self.index)
            self._found[verdict.subject] = found.subject, place
        return self._found[verdict.subject]

    def _relocated(self, verdict: Verdict) -> Verdict:
        bag, text_id, text = subject = self._find(verdict)[0]
        if subject == verdict.subject:
            return verdict
        return replace(verdict, bag=bag, text_id=text_id, text=text)

    def _with_earlier_texts(self, data: DataView, verdicts: Sequence[Verdict]) -> "JudgedTexts":
        """Those that were judged in another table, unless their people are held out in this."""
        whole = data.source.corpus
        left_out = set(whole.bags["bag"]) - set(self.index.bag_ids)
        lacking = [v for v in verdicts if v.bag not in left_out and self.place_of(v) is None]
        subjects = [*dict.fromkeys(each.subject for each in lacking if each.text.strip())]
        if not subjects or whole.features is not None:
            return self
        corpus = corpus_of_texts(subjects, whole)
        whole.notes["judged texts of another table, which train the model"] = len(subjects)
        earlier = Pool.from_bags(data.with_features(corpus, corpus.as_bags()), corpus.offsets[1:])
        places = {subject: place for place, subject in enumerate(subjects)}
        return replace(self, blank=replace(self.blank, earlier=earlier), earlier_places=places)


def _centre(data: DataView, sentences: Sequence[str]) -> np.ndarray | None:
    if not (sentences and data.encoder):
        return None
    vectors = data.encoder.embed([*sentences])[0].astype(float)
    return np.asarray((vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).mean(0))
