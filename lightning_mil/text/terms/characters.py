"""Counting runs of 3 to 5 characters, which see spelling, endings and punctuation."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from lightning_mil.text.terms.tfidf import Chunks, Vocabulary, by_text, count, counted

SHORTEST, LONGEST = 3, 5
# Stored models name their terms by this hash, so it may never change.
MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class GramCounts:
    """Runs stay within a chunk and the spaces round it, so texts need only count their chunks."""

    def __init__(self, texts: pa.Array) -> None:
        chunks = counted(Chunks, texts)
        n_chunks = len(chunks.distinct)
        padded = f" {'  '.join(chunks.distinct.to_pylist())} "
        letters = np.frombuffer(padded.encode("utf-32-le"), np.uint32)
        widths = pc.utf8_length(chunks.distinct).to_numpy() + 2
        chunk_of = np.repeat(np.arange(n_chunks, dtype=np.int32), widths)
        hashes, runs, holders = np.zeros(len(chunk_of) + 1, np.uint64), [], []
        for length in range(1, LONGEST + 1):
            hashes = (hashes[:-1] + letters[length - 1 : len(chunk_of)]) * MULTIPLIER
            hashes ^= hashes >> np.uint64(29)
            if length >= SHORTEST:
                starts = chunk_of[: len(hashes)]
                whole = starts == chunk_of[length - 1 :]
                runs.append(hashes[whole].view(np.int64))
                holders.append(starts[whole])
        grams = pc.dictionary_encode(np.concatenate(runs))
        self.hashes = grams.dictionary
        shape = (n_chunks, len(self.hashes))
        self.chunks_of_texts = by_text(chunks.ids, chunks.offsets, n_chunks)
        self.grams_of_chunks = count(grams.indices.to_numpy(), np.concatenate(holders), shape)


class Characters(Vocabulary):
    """Character n-grams, known by their hashes."""

    terms: np.ndarray
    most_terms = 100_000

    @classmethod
    def all_counts(cls, texts: pa.Array | None) -> list[sparse.csr_array]:
        counts = counted(GramCounts, texts)
        return [counts.chunks_of_texts, counts.grams_of_chunks]

    @classmethod
    def terms_at(cls, texts: pa.Array | None, columns: np.ndarray) -> np.ndarray:
        return np.asarray(counted(GramCounts, texts).hashes.to_numpy()[columns])

    def term_counts(self, texts: pa.Array | None) -> list[sparse.csr_array]:
        counts = counted(GramCounts, texts)
        term_of = np.asarray(pc.index_in(counts.hashes, pa.array(self.terms)).fill_null(-1))
        known = np.flatnonzero(term_of >= 0).astype(np.int32)
        renaming = count(term_of[known], known, (len(term_of), len(self.terms)))
        return [counts.chunks_of_texts, counts.grams_of_chunks @ renaming]

    def arrays(self) -> dict[str, np.ndarray]:
        return {"terms": self.terms, "idf": self.idf}
