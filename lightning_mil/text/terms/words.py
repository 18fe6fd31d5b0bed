"""Counting words and pairs of words."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from lightning_mil.storable import as_bytes, from_bytes
from lightning_mil.text.terms.spelling import UNSPACED, words_in
from lightning_mil.text.terms.tfidf import (
    INSTANCES_IN_A_BLOCK,
    Chunks,
    Vocabulary,
    count,
    counted,
    only,
    stacked,
)

# As a reader counts them: "don't" is one.
A_WORD = rf"[{UNSPACED}]\pM*|[^\s\pZ\pP\pS\pC{UNSPACED}][^\s\pZ{UNSPACED}]*"


class TermCounts:
    """How often each word, and each pair of adjacent words, occurs in each text."""

    as_written = True

    def __init__(self, texts: pa.Array) -> None:
        self.words, word_ids, owners = tokenize(texts, self.as_written)
        adjacent = owners[1:] == owners[:-1]
        pairs = pc.dictionary_encode(self._pair_keys(word_ids[:-1], word_ids[1:])[adjacent])
        self.pair_keys, pair_ids = pairs.dictionary, pairs.indices.to_numpy()
        holders, n_words = owners[1:][adjacent], len(self.words)

        def block(start: int) -> sparse.csr_array:
            ends = np.array([start, min(start + INSTANCES_IN_A_BLOCK, len(texts))], np.int32)
            single, double = (slice(*each.searchsorted(ends)) for each in (owners, holders))
            ids = np.append(word_ids[single], n_words + pair_ids[double])
            rows = np.append(owners[single], holders[double]) - start
            return count(ids, rows, (ends[1] - start, n_words + len(self.pair_keys)))

        self.matrix = stacked(map(block, range(0, len(texts) or 1, INSTANCES_IN_A_BLOCK)))

    def terms(self, columns: np.ndarray) -> list[str]:
        """The names of columns, which must be in ascending order."""
        is_word = columns < len(self.words)
        keys = self.pair_keys.to_numpy()[columns[~is_word] - len(self.words)]
        left, right = (self.words.take(ids) for ids in np.divmod(keys, max(len(self.words), 1)))
        pairs = pc.binary_join_element_wise(left, right, pa.scalar(" ", left.type))
        return [*self.words.take(columns[is_word]).to_pylist(), *pairs.to_pylist()]

    def restricted_to(self, terms: list[str]) -> sparse.csr_array:
        """``(texts, terms)``, with empty columns for terms that occur nowhere."""
        parts = pc.split_pattern(pa.array(terms, self.words.type), " ")
        ids = _find(parts.flatten(), self.words)
        offsets = parts.offsets.to_numpy()
        left, right = ids[offsets[:-1]], ids[offsets[1:] - 1]
        pairs = _find(pa.array(self._pair_keys(left, right)), self.pair_keys)
        known_pair = (pairs >= 0) & (left >= 0) & (right >= 0)
        pair_columns = np.where(known_pair, pairs + len(self.words), -1)
        columns = np.where(np.diff(offsets) == 1, left, pair_columns)
        found = np.flatnonzero(columns >= 0)
        kept = self.matrix[:, columns[found]]
        shape = (kept.shape[0], len(terms))
        return sparse.csr_array(
            (kept.data, found.astype(np.int32)[kept.indices], kept.indptr), shape
        )

    def _pair_keys(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return np.asarray(left.astype(np.int64) * len(self.words) + right)


class LetterRunCounts(TermCounts):
    """The same, where any run of letters is a word."""

    as_written = False


def tokenize(texts: pa.Array, as_written: bool) -> tuple[pa.Array, np.ndarray, np.ndarray]:
    """The distinct words, the number of each token among them, and each token's text."""
    chunks = counted(Chunks, texts)
    each = (words_in(chunk.as_py(), as_written) for chunk in chunks.distinct)
    pieces = pa.array(each, pa.large_list(texts.type))
    words = pc.dictionary_encode(pieces.flatten())
    tokens = pa.LargeListArray.from_arrays(pieces.offsets, words.indices).take(chunks.ids)
    text_offsets = tokens.offsets.to_numpy()[chunks.offsets]
    owners = np.repeat(np.arange(len(texts), dtype=np.int32), np.diff(text_offsets))
    return words.dictionary, tokens.flatten().to_numpy(), owners


def _find(values: pa.Array, among: pa.Array) -> np.ndarray:
    return np.asarray(pc.index_in(values, among).fill_null(-1))


class Words(Vocabulary):
    """Words, and pairs of adjacent words."""

    terms: list[str]
    most_terms = 200_000

    def __init__(self, terms: list[str], idf: np.ndarray, as_written: bool = True) -> None:
        super().__init__(terms, idf)
        self.as_written = as_written

    @classmethod
    def all_counts(cls, texts: pa.Array | None) -> list[sparse.csr_array]:
        return [counted(TermCounts, texts).matrix]

    @classmethod
    def terms_at(cls, texts: pa.Array | None, columns: np.ndarray) -> list[str]:
        return counted(TermCounts, texts).terms(columns)

    def term_counts(self, texts: pa.Array | None) -> list[sparse.csr_array]:
        counter = TermCounts if self.as_written else LetterRunCounts
        return [counted(counter, texts).restricted_to(self.terms)]

    def weighing_pairs(self, weight: float) -> "Words":
        """Make pairs of words count ``weight`` times as much."""
        is_pair = np.array([" " in term for term in self.terms], dtype=bool)
        self.idf = np.where(is_pair, weight * self.idf, self.idf)
        return self

    def ignore(self, words: Sequence[str]) -> None:
        """And none to their pairs with any other word."""
        super().ignore(words)
        ignored = {self.terms[place] for place in np.flatnonzero(self.idf == 0)}
        self.idf[[not ignored.isdisjoint(term.split(" ")) for term in self.terms]] = 0

    def without_pairs(self) -> "Words":
        single = np.flatnonzero([" " not in term for term in self.terms])
        words = Words([self.terms[place] for place in single], self.idf[single], self.as_written)
        words._last = self._last and (self._last[0], only(self._last[1], single))
        return words

    def arrays(self) -> dict[str, np.ndarray]:
        as_written = np.array(self.as_written)
        return {"terms": as_bytes(self.terms), "idf": self.idf, "as_written": as_written}

    @classmethod
    def from_arrays(cls, terms: np.ndarray, idf: np.ndarray, as_written: Any = False) -> "Words":
        return cls(from_bytes(terms), idf, bool(as_written))
