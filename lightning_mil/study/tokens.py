"""Texts as sequences of words, in which phrases can be looked up."""

import re
from bisect import bisect_left
from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_mil.bags import offsets_of, take_ranges
from lightning_mil.study import splitting
from lightning_mil.text.terms.tfidf import Chunks, counted
from lightning_mil.text.terms.words import tokenize

WILDCARD = "\0"  # in a pattern. A star may be part of a word


class Tokens:
    """All words and breaks of all texts, in order. A place is a position among them."""

    def __init__(self, words: list[str], ids: np.ndarray, owners: np.ndarray) -> None:
        self.words, self.ids, self.owners = words, ids, owners

    @classmethod
    def of_words(cls, texts: pa.Array) -> "Tokens":
        """A text in a script without spaces is divided, unless it already is."""
        paragraph = f" {splitting.PARAGRAPH} "
        chunks = Chunks(pc.replace_substring_regex(texts, r"\n\s*\n|(?i)<br\b[ /]*>?", paragraph))
        distinct = chunks.distinct.to_pylist()
        whole = [*map(splitting.tokens_in, distinct)]
        if not any(map(splitting.RUN.search, distinct)):
            return cls._of_pieces(whole, chunks.ids, chunks.offsets)
        n_kana, n_han = (
            sum(bool(script.search(chunk)) for chunk in distinct)
            for script in (splitting.KANA, splitting.HAN)
        )
        cut = [
            [word for token in tokens for word in splitting.divided(token, 2 * n_kana > n_han)]
            for tokens in whole
        ]
        is_cut = np.repeat(~_are_divided(chunks, whole, cut), np.diff(chunks.offsets))
        return cls._of_pieces(whole + cut, chunks.ids + is_cut * len(whole), chunks.offsets)

    @classmethod
    def of_signs(cls, texts: pa.Array, signs: Collection[str]) -> "Tokens":
        """Whatever stands between spaces, with these signs set apart."""
        chunks = counted(Chunks, texts)
        pieces = [*map(splitting.sign_splitter(signs), chunks.distinct.to_pylist())]
        return cls._of_pieces(pieces, chunks.ids, chunks.offsets)

    @classmethod
    def _of_pieces(cls, pieces: list[list[str]], ids: np.ndarray, offsets: np.ndarray) -> "Tokens":
        """From the pieces of each distinct chunk, and the ids of each text's chunks."""
        lists = pa.array(pieces, pa.large_list(pa.large_string()))
        words = pc.dictionary_encode(lists.flatten())
        tokens = pa.LargeListArray.from_arrays(lists.offsets, words.indices).take(ids)
        lengths = np.diff(tokens.offsets.to_numpy()[offsets])
        owners = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
        return cls(words.dictionary.to_pylist(), tokens.flatten().to_numpy(), owners)

    def lengths(self, n_texts: int) -> np.ndarray:
        """Each text's number of words. A break is none."""
        is_word = np.array([not splitting.BREAK.fullmatch(word) for word in self.words], bool)
        return np.bincount(self.owners[is_word[self.ids]], minlength=n_texts)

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


def _are_divided(chunks: Chunks, whole: list[list[str]], cut: list[list[str]]) -> np.ndarray:
    """Whether more of a text's words are parted by spaces than a splitter would have to part.

    Where that holds for the corpus, a text is divided if it has such a space or may be one word.
    """
    starts_unspaced, ends_unspaced = (
        np.take([bool(tokens and splitting.RUN.match(tokens[end])) for tokens in whole], chunks.ids)
        for end in (0, -1)
    )
    n_texts = len(chunks.offsets) - 1
    owners = np.repeat(np.arange(n_texts), np.diff(chunks.offsets))
    is_space = ends_unspaced[:-1] & starts_unspaced[1:] & (owners[:-1] == owners[1:])
    spaces = np.bincount(owners[1:], is_space, n_texts)
    cuts_in_chunks = np.subtract([*map(len, cut)], [*map(len, whole)])
    cuts = np.bincount(owners, cuts_in_chunks[chunks.ids], n_texts)
    return (spaces > 0) | (cuts < 2) if spaces.sum() > cuts.sum() else spaces > cuts


def words_of(texts: Sequence[str]) -> list[list[str]]:
    """As the model splits them."""
    distinct, ids, owners = tokenize(pa.array(texts, pa.large_string()), as_written=True)
    words, each = distinct.to_pylist(), [list[str]() for _ in texts]
    for number, owner in zip(ids.tolist(), owners.tolist(), strict=True):
        each[owner].append(words[number])
    return each
