"""Texts as sequences of words, in which phrases can be looked up."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from lightning_mil.bags import offsets_of, take_ranges
from lightning_mil.text.tfidf import Chunks, counted
from lightning_mil.text.words import tokenize

WILDCARD = "\0"  # in a pattern. A star may be part of a word


class Tokens:
    """All words of all texts, in order. A place is a position among them."""

    def __init__(self, words: list[str], ids: np.ndarray, owners: np.ndarray) -> None:
        self.words, self.ids, self.owners = words, ids, owners

    @classmethod
    def of_words(cls, texts: pa.Array) -> "Tokens":
        words, ids, owners = tokenize(texts, as_written=True)
        return cls(words.to_pylist(), ids, owners)

    @classmethod
    def of_chunks(cls, texts: pa.Array) -> "Tokens":
        """Whatever stands between spaces, in lower case."""
        chunks = counted(Chunks, texts)
        owners = np.repeat(np.arange(len(texts)), np.diff(chunks.offsets))
        return cls(chunks.distinct.to_pylist(), chunks.ids, owners)

    def matching(self, pattern: str) -> np.ndarray:
        """The ids of the words that fit."""
        order, in_order = self._sorted
        stem, is_wild, rest = pattern.partition(WILDCARD)
        ends = (stem, stem + ("\U0010ffff" if is_wild else "\0"))
        ids: np.ndarray = order[slice(*(bisect_left(in_order, end) for end in ends))]
        if not rest:
            return ids
        whole = re.compile(".*".join(map(re.escape, pattern.split(WILDCARD))))
        return np.array([n for n in ids if whole.fullmatch(self.words[n])], int)

    def starts_of(self, sequence: Sequence[np.ndarray]) -> np.ndarray:
        """The places at which one of each set of ids follows the other, within one text."""
        places, offsets = self._index
        rarest = int(np.argmin([(offsets[ids + 1] - offsets[ids]).sum() for ids in sequence]))
        found = np.sort(places[take_ranges(offsets, sequence[rarest])[0]])
        for step, ids in enumerate(sequence, -rarest):
            found = found[self.has_neighbour(found, step, ids)] if step else found
        return np.asarray(found - rarest)

    def has_neighbour(self, places: np.ndarray, step: int, ids: np.ndarray) -> np.ndarray:
        others = (places + step).clip(0, len(self.ids) - 1)
        is_near = (others == places + step) & (self.owners[others] == self.owners[places])
        return np.asarray(is_near & np.isin(self.ids[others], ids))

    @cached_property
    def _sorted(self) -> tuple[np.ndarray, list[str]]:
        order = sorted(range(len(self.words)), key=self.words.__getitem__)
        return np.array(order, int), [self.words[n] for n in order]

    @cached_property
    def _index(self) -> tuple[np.ndarray, np.ndarray]:
        """The places of each word, word after word."""
        return np.argsort(self.ids), offsets_of(np.bincount(self.ids, minlength=len(self.words)))


def words_of(texts: Sequence[str]) -> list[list[str]]:
    tokens = Tokens.of_words(pa.array(texts, pa.large_string()))
    each: list[list[str]] = [[] for _ in texts]
    for number, owner in zip(tokens.ids.tolist(), tokens.owners.tolist(), strict=True):
        each[owner].append(tokens.words[number])
    return each
