"""TF-IDF of whole bags that splits exactly over instances, whatever its terms are."""

import hashlib
import operator
import unicodedata
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from scipy import linalg, sparse
from sklearn.preprocessing import normalize

from lightning_mil.bags import BagSet, offsets_of
from lightning_mil.errors import InputError

T = TypeVar("T")
INSTANCES_AT_ONCE = 2048
INSTANCES_IN_A_BLOCK = 100_000
RECENT = 4
FEWEST_PEOPLE = 3  # who use a term, for a model to store it
WRITTEN_FORMS = ("{}", "{}s", "{}'s", "{}.", "{},", "{}!", "{}?", '"{}"', "#{}")
_counted: dict[tuple[Any, int], Any] = {}


def counted(counter: Callable[[pa.Array], T], texts: pa.Array | None) -> T:
    """Count a corpus once, for as long as it is in memory: every split and model shares it."""
    if texts is None:
        raise InputError("Counting words needs texts, and this table has only features.")
    if (key := (counter, id(texts))) not in _counted:
        _counted[key] = counter(texts)
        pa.default_memory_pool().release_unused()
        weakref.finalize(texts, _counted.pop, key)
    return _counted[key]  # type: ignore[no-any-return]


def count(ids: np.ndarray, owners: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(ids), dtype=np.float32), (owners, ids)), shape)


def stacked(blocks: Iterable[sparse.csr_array]) -> sparse.csr_array:
    """As ``sparse.vstack``, without holding the blocks beside the result."""
    values, columns, lengths, width = np.empty(0, np.float32), np.empty(0, np.int32), [], 0
    for block in blocks:
        for whole, part in ((values, block.data), (columns, block.indices)):
            whole.resize(len(whole) + len(part), refcheck=False)
            whole[len(whole) - len(part) :] = part
        lengths.append(np.diff(block.indptr))
        width = block.shape[1]
    starts = offsets_of(np.concatenate(lengths))
    starts = starts.astype(np.int32) if starts[-1] < 2**31 else starts
    return sparse.csr_array((values, columns, starts), (len(starts) - 1, width))


def in_blocks(bags: BagSet) -> Iterator[BagSet]:
    """Runs of bags that are small enough to work on at once."""
    ends = np.flatnonzero(np.diff(bags.offsets[:-1] // INSTANCES_IN_A_BLOCK)) + 1
    return map(bags.subset, np.split(np.arange(len(bags)), ends))


def by_text(ids: np.ndarray, offsets: np.ndarray, width: int) -> sparse.csr_array:
    """How often each id occurs in each of the consecutive ranges."""
    layout = (np.ones(len(ids), np.float32), ids.astype(np.int32), offsets.astype(np.int32))
    counts = sparse.csr_array(layout, (len(offsets) - 1, width))
    counts.sum_duplicates()
    return counts


class Chunks:
    """Texts, cut at their spaces. Slow work is then done once for each distinct chunk."""

    def __init__(self, texts: pa.Array) -> None:
        chunks = pc.utf8_split_whitespace(texts)
        encoded = pc.dictionary_encode(chunks.flatten())
        self.ids, self.offsets = encoded.indices.to_numpy(), chunks.offsets.to_numpy()
        del chunks
        pa.default_memory_pool().release_unused()
        composed = [unicodedata.normalize("NFC", chunk) for chunk in encoded.dictionary.to_pylist()]
        self.distinct = pc.utf8_lower(pa.array(composed, texts.type))


class Vocabulary(ABC):
    """The terms of the training bags, with sublinear, smoothed and L2-normalised TF-IDF.

    Counts are a list of matrices whose product is ``(texts, terms)``.
    """

    most_terms: ClassVar[int]
    reads_selection: ClassVar[bool] = False

    def __init__(self, terms: Any, idf: np.ndarray) -> None:
        self.terms, self.idf = terms, idf
        self._last: tuple[pa.Array | None, list[sparse.csr_array]] | None = None
        self._recent: dict[bytes, sparse.csr_array] = {}  # each target asks for the same bags

    @classmethod
    @abstractmethod
    def all_counts(cls, texts: pa.Array | None) -> list[sparse.csr_array]:
        """Of every term in the texts."""

    @classmethod
    @abstractmethod
    def terms_at(cls, texts: pa.Array | None, columns: np.ndarray) -> Any:
        """Names for columns of ``all_counts`` that hold in any corpus."""

    @abstractmethod
    def term_counts(self, texts: pa.Array | None) -> list[sparse.csr_array]:
        """Of ``self.terms``."""

    @classmethod
    def fit(cls, bags: BagSet) -> Self:
        """Keep the commonest terms, of those that several people use, in sorted order.

        A rarer term may be someone's name, and the order of reading would spell out texts.
        """
        last = (counts := cls.all_counts(bags.texts))[-1]
        frequencies, people = _holders(bags, counts), _by_person(bags)
        users = frequencies if people is bags else _holders(people, counts)
        frequencies = np.where(users >= FEWEST_PEOPLE, frequencies, 0)
        # A threshold, not a rank: ties would be broken by the order of texts, test texts too.
        most = cls.most_terms
        cutoff = np.sort(frequencies)[-most - 1] if last.shape[1] > most else 0
        terms = cls.terms_at(bags.texts, columns := np.flatnonzero(frequencies > cutoff))
        order = np.asarray(pc.sort_indices(pa.array(terms))) if len(terms) else columns
        terms = [terms[place] for place in order] if isinstance(terms, list) else terms[order]
        idf = np.log((1 + len(bags)) / (1 + frequencies[columns := columns[order]])) + 1
        vocabulary = cls(terms, idf.astype(np.float32))
        vocabulary._last = (bags.texts, only(counts, columns))  # quicker than looking them up
        return vocabulary

    def ignore(self, words: Sequence[str]) -> None:
        """Give no weight to the terms that these words bring into a text."""
        written = " ".join(form.format(word) for word in words for form in WRITTEN_FORMS)
        counts = reduce(operator.matmul, self.term_counts(pa.array([written], pa.large_string())))
        self.idf[counts.indices] = 0

    def transform(self, bags: BagSet) -> sparse.csr_array:
        """``(bags, terms)``."""
        counts = self._counts(bags)
        if len(bags.rows) > 2 * INSTANCES_IN_A_BLOCK:
            return stacked(self._weigh(_by_bag(block, counts)) for block in in_blocks(bags))
        key = hashlib.blake2b(bags.rows.tobytes() + bags.offsets.tobytes()).digest()
        if key not in self._recent:
            self._recent = dict([*self._recent.items()][1 - RECENT :])
            self._recent[key] = self._weigh(_by_bag(bags, counts))
        return self._recent[key]

    def shares(self, bags: BagSet, weights: np.ndarray) -> np.ndarray:
        """``transform(bags) @ weights``, shared out by where each bag's terms occur."""
        first, *others = counts = self._counts(bags)
        totals = _by_bag(bags, counts)
        totals.sort_indices()
        per_occurrence = self._weigh(totals).data / totals.data
        keys = np.repeat(np.arange(len(bags)), np.diff(totals.indptr)) * len(self.idf)
        keys += totals.indices
        parts = []
        for start in range(0, len(bags.rows), INSTANCES_AT_ONCE):
            chunk = slice(start, start + INSTANCES_AT_ONCE)
            shares = reduce(operator.matmul, others, first[bags.rows[chunk]])
            owners = np.repeat(bags.owners[chunk], np.diff(shares.indptr))
            shares.data *= per_occurrence[
                keys.searchsorted(owners * len(self.idf) + shares.indices)
            ]
            parts.append(shares @ weights)
        return np.concatenate(parts)

    @abstractmethod
    def arrays(self) -> dict[str, np.ndarray]:
        """What builds it again."""

    def __getstate__(self) -> dict[str, Any]:
        """A pickled model must not hold its corpus."""
        return vars(self) | {"_last": None, "_recent": {}}

    def _counts(self, bags: BagSet) -> list[sparse.csr_array]:
        if self._last is None or self._last[0] is not bags.texts:
            self._last, self._recent = (bags.texts, self.term_counts(bags.texts)), {}
        return self._last[1]

    def _weigh(self, totals: sparse.csr_array) -> sparse.csr_array:
        weights = totals.copy()
        weights.data = (1 + np.log(weights.data)) * self.idf[weights.indices]
        return normalize(weights, copy=False)


def only(counts: list[sparse.csr_array], columns: np.ndarray) -> list[sparse.csr_array]:
    """The counts of these terms. Those of a large corpus are not copied."""
    *first, last = counts
    if first or last.shape[0] <= 2 * INSTANCES_IN_A_BLOCK:
        return [*first, last[:, columns]]
    renaming = (np.arange(len(columns), dtype=np.int32), columns.astype(np.int32))
    return [last, count(*renaming, (last.shape[1], len(columns)))]


def _holders(bags: BagSet, counts: list[sparse.csr_array]) -> np.ndarray:
    """How many of the bags hold each term."""
    each = (_by_bag(block, counts).indices for block in in_blocks(bags))
    return np.asarray(sum(np.bincount(terms, minlength=counts[-1].shape[1]) for terms in each))


def _by_person(bags: BagSet) -> BagSet:
    """With each group's bags joined."""
    codes = pd.factorize(bags.groups)[0]
    if (sizes := np.bincount(codes, bags.sizes).astype(int)).size == len(bags):
        return bags
    firsts = bags.subset(np.unique(codes, return_index=True)[1])
    return replace(firsts, rows=bags.subset(codes.argsort()).rows, offsets=offsets_of(sizes))


def _by_bag(bags: BagSet, counts: list[sparse.csr_array]) -> sparse.csr_array:
    ones = np.ones(len(bags.rows), dtype=np.float32)
    layout = (ones, bags.rows.astype(np.int32), bags.offsets.astype(np.int32))
    return reduce(
        operator.matmul, counts, sparse.csr_array(layout, (len(bags), counts[0].shape[0]))
    )


class GramFactor:
    """TF-IDF as a square matrix with the same inner products, if there are few enough bags.

    A linear model with an L2 penalty finds the same solution on it, many times faster.
    """

    MOST_BAGS = 3000
    COLUMNS_AT_ONCE = 8192

    def __init__(self, tfidf: sparse.csr_array) -> None:
        self.tfidf = self.inputs = tfidf
        self.products: np.ndarray | None = None
        n_bags, n_terms = tfidf.shape
        if n_bags > min(self.MOST_BAGS, n_terms):
            return
        columns = tfidf.tocsc()
        is_common = np.diff(columns.indptr) > n_bags / 50  # dense products are faster for these
        rare, common = columns[:, ~is_common], columns[:, is_common]
        products = (rare @ rare.T).toarray() + 1e-4 * np.eye(n_bags)  # copies would be singular
        for start in range(0, common.shape[1], self.COLUMNS_AT_ONCE):
            block = common[:, start : start + self.COLUMNS_AT_ONCE].toarray()
            products += block @ block.T
        self.inputs, self.products = np.linalg.cholesky(products), products

    def restore(self, weights: np.ndarray) -> np.ndarray:
        """Weights of ``inputs`` as weights of the terms."""
        if self.inputs is self.tfidf:
            return weights
        dual = linalg.solve_triangular(self.inputs.T, weights)
        return np.asarray(self.tfidf.T @ dual)
