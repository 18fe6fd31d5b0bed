"""Texts that show a finding: they hold its words, and come from the side that it points to."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from lightning_mil.bags import BagSet
from lightning_mil.study.comparisons import Comparison, outcomes_of
from lightning_mil.study.findings import FOUND
from lightning_mil.study.measures import SHORT_TEXT, Measure
from lightning_mil.study.sampling import means_by
from lightning_mil.study.themes import Themes
from lightning_mil.study.tokens import words_of
from lightning_mil.text.sentences import sentence_spans
from lightning_mil.text.terms.tfidf import counted
from lightning_mil.text.terms.words import TermCounts

MOST_SHOWN = {"word": 16, "theme": 6, "measure": 8}
QUOTES_EACH = 2
FEWEST_WORDS = 4  # a shorter text is quoted only for want of any other
LONGEST = 280  # characters
COLUMNS = ["target", "label", "level", "kind", "finding", "bag", "row", "truth", "quote", "marks"]
OUTSIDE_A_WORD = r"(?!(?<=\w)\w)"
Span = tuple[int, int]


def strongest(tests: pd.DataFrame, kind: str) -> pd.DataFrame:
    """One target's clearest findings, from each side in turn so that no class fills the list."""
    found = tests[tests["q"] < FOUND]
    turns = found.groupby([found["label"], found["effect"] > 0]).cumcount().to_numpy()
    shown = found.iloc[np.argsort(turns, kind="stable")[: MOST_SHOWN[kind]]]
    return shown.sort_values(["label", "effect"], ascending=[True, False])


class Quoter:
    """``rows`` has each text's row in the user's table."""

    def __init__(
        self, comparison: Comparison, themes: Themes, measures: Sequence[Measure], rows: np.ndarray
    ) -> None:
        self.comparison, self.themes, self.rows = comparison, themes, rows
        self.measures = {measure.name: measure for measure in measures}
        self.counts = counted(TermCounts, comparison.bags.texts)
        self.lengths = self.counts.matrix[:, : len(self.counts.words)].sum(1)
        outcomes = outcomes_of(comparison.target, comparison.bags.targets)
        people = comparison.sampling.person_numbers
        means = means_by(people, outcomes)
        if comparison.level == "within":
            self.leanings = outcomes - means[people]
        else:  # both the bag and its person must lie on the side in question
            of_bag, of_person = outcomes - means.mean(0), means[people] - means.mean(0)
            self.leanings = of_bag * (of_bag * of_person > 0)

    def quotes(self, tests: pd.DataFrame, kind: str) -> Iterator[dict[str, Any]]:
        """Rows of ``quotes.csv``, for the strongest of these tests."""
        target, bags = self.comparison.target, self.comparison.bags
        shown = strongest(tests[tests["target"] == target.name], kind)
        for test in shown.to_dict("records"):
            for place in self._examples(test, kind, QUOTES_EACH):
                text, bag = bags.rows[place], bags.owners[place]
                quote, marks = excerpt(bags.texts[text].as_py(), self._marks(test, kind, text))  # type: ignore[index]
                about = (target.name, test["label"], self.comparison.level, kind, test[kind])
                source = (bags.ids[bag], self.rows[text], target.decode(bags.targets[[bag]])[0])
                spans = " ".join(f"{start}:{end}" for start, end in marks)
                yield dict(zip(COLUMNS, (*about, *source, quote, spans), strict=True))

    def example_of_theme(self, test: dict[str, Any]) -> str:
        bags = self.comparison.bags
        texts = bags.texts.take(bags.rows[self._examples(test, "theme", 1)])  # type: ignore[union-attr]
        return "".join(excerpt(text, [])[0] for text in texts.to_pylist())

    def _examples(self, test: dict[str, Any], kind: str, most: int) -> np.ndarray:
        """Instances of different people, and with different texts."""
        bags, labels = self.comparison.bags, self.comparison.target.labels or ("",)
        leanings = self.leanings[:, labels.index(test["label"])] * np.sign(test["effect"])
        strengths = self._strengths(test[kind], kind)[bags.rows]
        places = np.flatnonzero((strengths > 0) & (leanings[bags.owners] > 1e-9))
        if not len(places):
            return places
        texts, owners = bags.rows[places], bags.owners[places]
        is_clear = leanings[owners] >= np.median(leanings[leanings > 1e-9]) * (1 - 1e-9)
        order = np.lexsort((-strengths[places], ~is_clear, self.lengths[texts] < FEWEST_WORDS))
        sources = {"text": bags.keys[texts], "person": self.comparison.sampling.people[owners]}
        best = pd.DataFrame(sources, places).iloc[order]
        return np.asarray(best.drop_duplicates("text").drop_duplicates("person").index[:most])

    def _strengths(self, name: str, kind: str) -> np.ndarray:
        if kind == "measure":
            return self.measures[name].of_texts()
        if kind == "theme":
            in_theme = self.themes.of_texts == self.themes.names.index(name)
            return np.asarray(in_theme / (1 + self.themes.distances))
        has_it = self.counts.restricted_to([name]).sum(1) > 0
        return np.asarray(has_it / self.lengths.clip(SHORT_TEXT))

    def _marks(self, test: dict[str, Any], kind: str, text: int) -> list[list[str]]:
        if kind == "measure":
            return self.measures[test[kind]].marks(text)
        if kind == "theme":
            return [[word] for word in self.themes.words[self.themes.names.index(test[kind])]]
        return [test[kind].split(" ")]


def typical_sentences(themes: Themes, bags: BagSet) -> dict[str, str]:
    """By theme: its most central text or, if that is long, the sentence with most of its words."""
    assert bags.texts is not None
    counts = counted(TermCounts, bags.texts)
    is_short = counts.matrix[:, : len(counts.words)].sum(1) < FEWEST_WORDS
    order, typical = np.lexsort((themes.distances, is_short)), {}
    for theme, first in zip(*np.unique(themes.of_texts[order], return_index=True), strict=True):
        text, words = bags.texts[order[first]].as_py(), themes.words[theme]
        if len(text) > LONGEST:
            sentences = [text[start:end] for start, end in sentence_spans(text)] or [text]
            merits = [
                (len(found) >= FEWEST_WORDS, len({*found} & {*words}))
                for found in words_of(sentences)
            ]
            text = sentences[merits.index(max(merits))]
        typical[themes.names[theme]] = excerpt(text, [[word] for word in words])[0]
    return typical


def excerpt(text: str, phrases: Sequence[Sequence[str]]) -> tuple[str, list[Span]]:
    """The part of a text round the first of these phrases, and where they stand in it."""
    text = " ".join(text.split())
    spans = _spans(text, phrases)
    start = 0
    if len(text) > LONGEST and spans and spans[0][1] > LONGEST * 2 // 3:
        start = max(spans[0][0] - LONGEST // 3, 0)
        start = text.find(" ", start, spans[0][0]) + 1 or start
    end = min(start + LONGEST, len(text))
    if end < len(text):
        end = space if (space := text.rfind(" ", end - 30, end)) > 0 else end
    dots = "\N{HORIZONTAL ELLIPSIS}"
    shift = bool(start) - start
    shown = [(first + shift, min(last, end) + shift) for first, last in spans if first < end]
    return dots * bool(start) + text[start:end] + dots * (end < len(text)), shown


def _spans(text: str, phrases: Sequence[Sequence[str]]) -> list[Span]:
    """In order, and without overlaps. A word is found as it was counted, then as it is spelt."""
    chunks = [*re.finditer(r"\S+", text)] if phrases else []
    each = words_of([chunk[0] for chunk in chunks])
    words = [word.removeprefix("#") for of_chunk in each for word in of_chunk]
    homes = [chunk for chunk, of_chunk in zip(chunks, each, strict=True) for _ in of_chunk]
    spans = set[Span]()
    for phrase in ([word.removeprefix("#") for word in typed] for typed in phrases):
        spelling = r"\W*".join(re.escape(word).replace("'", r"\W") for word in phrase)
        whole = re.compile(rf"(?<!\w){spelling}(?!\w)", re.I)
        anywhere = re.compile(spelling, re.I)
        places = [n for n in range(len(words)) if words[n : n + len(phrase)] == phrase]
        if not places:  # a dictionary also finds amour in l'amour, and :( in bad:(
            apart = re.finditer(rf"{OUTSIDE_A_WORD}{spelling}{OUTSIDE_A_WORD}", text, re.I)
            spans |= {match.span() for match in apart}
        for place in places:
            ends = homes[place].start(), homes[place + len(phrase) - 1].end()
            found = [*whole.finditer(text, *ends)] or [*anywhere.finditer(text, *ends)]
            spans |= {match.span() for match in found} or {ends}
        spans |= {chunk.span() for chunk in chunks if [chunk[0].lower()] == phrase}
    kept: list[Span] = []
    for span in sorted(spans):
        kept += [span] * (not kept or span[0] >= kept[-1][1])
    return kept
