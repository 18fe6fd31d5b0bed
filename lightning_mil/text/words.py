"""TF-IDF of whole bags, over words and pairs of words, that splits exactly over instances."""

import unicodedata
import weakref
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse
from sklearn.preprocessing import normalize

from lightning_mil.bags import BagSet, offsets_of
from lightning_mil.errors import InputError

MOST_TERMS = 200_000
NOT_A_WORD = r"[^\pL\pM\pN_]+"
# These scripts put no spaces between words, so each letter counts as one, and pairs do the rest.
UNSPACED_LETTER = r"([\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]\pM*)"


class TermCounts:
    """How often each word, and each pair of adjacent words, occurs in each text."""

    def __init__(self, texts: pa.Array) -> None:
        self.words, word_ids, owners = _tokenize(texts)
        adjacent = owners[1:] == owners[:-1]
        pairs = pc.dictionary_encode(self._pair_keys(word_ids[:-1], word_ids[1:])[adjacent])
        self.pair_keys = pairs.dictionary
        words = _count(word_ids, owners, (len(texts), len(self.words)))
        shape = (len(texts), len(self.pair_keys))
        self.matrix = sparse.hstack(
            [words, _count(pairs.indices.to_numpy(), owners[1:][adjacent], shape)], format="csr"
        )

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


def _tokenize(texts: pa.Array) -> tuple[pa.Array, np.ndarray, np.ndarray]:
    """The distinct words, the number of each token among them, and each token's text."""
    chunks = pc.utf8_split_whitespace(texts)
    distinct = pc.dictionary_encode(chunks.flatten())
    # The regular expression is the slow part, so it sees each distinct chunk only once.
    composed = [unicodedata.normalize("NFC", chunk) for chunk in distinct.dictionary.to_pylist()]
    spaced = pc.replace_substring_regex(pa.array(composed, texts.type), UNSPACED_LETTER, r" \1 ")
    pieces = pc.split_pattern_regex(pc.utf8_lower(spaced), NOT_A_WORD)
    real = pc.not_equal(pieces.flatten(), "").to_numpy(zero_copy_only=False)
    words = pc.dictionary_encode(pieces.flatten().filter(real))
    piece_offsets = offsets_of(real)[pieces.offsets.to_numpy()]
    tokens = pa.LargeListArray.from_arrays(piece_offsets, words.indices).take(distinct.indices)
    text_offsets = tokens.offsets.to_numpy()[chunks.offsets.to_numpy()]
    owners = np.repeat(np.arange(len(texts), dtype=np.int32), np.diff(text_offsets))
    return words.dictionary, tokens.flatten().to_numpy(), owners


def _count(ids: np.ndarray, owners: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(ids), dtype=np.float32), (owners, ids)), shape)


def _find(values: pa.Array, among: pa.Array) -> np.ndarray:
    return np.asarray(pc.index_in(values, among).fill_null(-1))


_counted: dict[int, TermCounts] = {}


def count_terms(texts: pa.Array | None) -> TermCounts:
    """Count a corpus once, for as long as it is in memory: every split and model shares it."""
    if texts is None:
        raise InputError("Counting words needs texts, and this table has only features.")
    if id(texts) not in _counted:
        _counted[id(texts)] = TermCounts(texts)
        weakref.finalize(texts, _counted.pop, id(texts))
    return _counted[id(texts)]


def _by_bag(bags: BagSet, counts: sparse.csr_array) -> sparse.csr_array:
    ones = np.ones(len(bags.rows), dtype=np.float32)
    layout = (ones, bags.rows.astype(np.int32), bags.offsets.astype(np.int32))
    return sparse.csr_array(layout, (len(bags), counts.shape[0])) @ counts


@dataclass(eq=False)
class Vocabulary:
    """The terms of the training bags, with sublinear, smoothed and L2-normalised TF-IDF."""

    terms: list[str]
    idf: np.ndarray
    _last: tuple[pa.Array | None, sparse.csr_array] | None = None

    @classmethod
    def fit(cls, bags: BagSet) -> "Vocabulary":
        """Keep the commonest terms, of those that occur in at least two bags."""
        counts = count_terms(bags.texts)
        frequencies = np.bincount(_by_bag(bags, counts.matrix).indices)
        # A threshold, not a rank: ties would be broken by the order of texts, test texts too.
        cutoff = np.sort(frequencies)[-MOST_TERMS - 1] if len(frequencies) > MOST_TERMS else 0
        columns = np.flatnonzero(frequencies > max(cutoff, 1))
        idf = np.log((1 + len(bags)) / (1 + frequencies[columns])) + 1
        return cls(counts.terms(columns), idf.astype(np.float32))

    def weighing_pairs(self, weight: float) -> "Vocabulary":
        """The same terms, with pairs of words counting ``weight`` times as much."""
        is_pair = np.array([" " in term for term in self.terms], dtype=bool)
        return replace(self, idf=np.where(is_pair, weight * self.idf, self.idf))

    def transform(self, bags: BagSet) -> sparse.csr_array:
        """``(bags, terms)``."""
        return self._weigh(_by_bag(bags, self._counts(bags)))

    def shares(self, bags: BagSet) -> sparse.csr_array:
        """``(instances, terms)``: each bag's TF-IDF, shared out by where its terms occur."""
        totals = _by_bag(bags, self._counts(bags))
        totals.sort_indices()
        per_occurrence = self._weigh(totals).data / totals.data
        shares = self._counts(bags)[bags.rows]
        bag_of_total = np.repeat(np.arange(len(bags)), np.diff(totals.indptr))
        bag_of_share = np.repeat(bags.owners, np.diff(shares.indptr))
        places = np.searchsorted(
            bag_of_total * len(self.terms) + totals.indices,
            bag_of_share * len(self.terms) + shares.indices,
        )
        shares.data = shares.data * per_occurrence[places]
        return shares

    def _counts(self, bags: BagSet) -> sparse.csr_array:
        last = self._last
        if last is None or last[0] is not bags.texts:
            last = self._last = (bags.texts, count_terms(bags.texts).restricted_to(self.terms))
        return last[1]

    def _weigh(self, totals: sparse.csr_array) -> sparse.csr_array:
        weights = totals.copy()
        weights.data = (1 + np.log(weights.data)) * self.idf[weights.indices]
        return normalize(weights, copy=False)
