"""Finding bags that are copies of each other, so that no split parts them."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import sparse

from lightning_mil.data.corpus import Corpus
from lightning_mil.data.groups import is_too_large, joined
from lightning_mil.io.notices import listed, notice
from lightning_mil.text.tfidf import Chunks, counted

SKETCH = 128  # about so many runs of three words stand for a bag
FEWEST = 6  # runs in common. Two people may well both write "thank you"
OVERLAP = 0.6  # of the smaller bag
MOST_HOLDERS = (10, 50)  # a run that more bags hold is a set phrase
BAGS_AT_ONCE = 2048


def with_copies_grouped(corpus: Corpus, has_split: bool) -> Corpus:
    """The corpus, with the groups of copies joined. A split that the user gave stays as it is."""
    groups, ids = corpus.bags["group"], corpus.bags["bag"].to_numpy(object)
    codes = pd.factorize(groups)[0]
    first, second = _copies(corpus)
    sides = pd.factorize(corpus.bags["split"].str.lower())[0] if has_split else codes
    apart = sides[first] != sides[second]
    if not apart.any():
        return corpus
    n_bags = len({*first[apart], *second[apart]})
    examples = listed(
        (f"{ids[a]} and {ids[b]}" for a, b in zip(first[apart][:2], second[apart][:2], strict=True))
    )
    found = f"{n_bags} bags are copies or near copies of others, such as {examples}."
    new = joined(groups, first, second)
    if has_split or is_too_large(new, groups):
        notice(
            corpus.notes,
            f"{found} They lie on both sides of the split, which flatters any score.",
            n_bags,
        )
        return corpus
    notice(corpus.notes, f"{found} Each set stays on one side of the split.", n_bags)
    return replace(corpus, bags=corpus.bags.assign(group=new))


def _copies(corpus: Corpus) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of bags."""
    if corpus.features is not None:
        sizes, near = np.diff(corpus.offsets) * corpus.features.shape[1], np.zeros((2, 0), int)
    else:
        hashes, owners = _runs(corpus)
        sizes = np.bincount(owners, minlength=len(corpus))
        near = _overlapping(hashes, owners, sizes)
    _, earliest, kind = np.unique(corpus.bag_keys, return_index=True, return_inverse=True)
    same = np.flatnonzero((earliest[kind] != np.arange(len(corpus))) & (sizes >= FEWEST))
    return np.append(earliest[kind][same], near[0]), np.append(same, near[1])


def _runs(corpus: Corpus) -> tuple[np.ndarray, np.ndarray]:
    """A hash of each run of three words within a text, and its bag.

    Case and punctuation do not count. In scripts without spaces, a long chunk is a run by itself.
    """
    chunks = counted(Chunks, corpus.texts)
    plain = chunks.distinct.to_pandas().str.replace(r"^\p{P}+|\p{P}+$", "", regex=True)
    words = pd.util.hash_array(plain.to_numpy(object), categorize=False)[chunks.ids]
    text_of = np.repeat(np.arange(len(chunks.offsets) - 1, dtype=np.int32), np.diff(chunks.offsets))
    bag_of = np.repeat(np.arange(len(corpus), dtype=np.int32), np.diff(corpus.offsets))[text_of]
    runs = words[:-2] * np.uint64(3) + words[1:-1] * np.uint64(5) + words[2:] * np.uint64(7)
    whole = text_of[:-2] == text_of[2:]
    clauses = plain.str.contains(r"^\P{Latin}{8,}$").to_numpy(bool)[chunks.ids]
    return np.append(runs[whole], words[clauses]), np.append(bag_of[2:][whole], bag_of[clauses])


def _overlapping(hashes: np.ndarray, owners: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Each bag keeps its lowest hashes, so two bags' samples agree where their texts do."""
    rates = np.minimum(SKETCH / sizes.clip(min=1), 1)
    kept = (hashes >> np.uint64(40)) < (rates * 2**24)[owners]
    distinct, columns = np.unique(hashes[kept], return_inverse=True)
    held = sparse.csr_array(
        (np.ones(kept.sum(), np.int32), (owners[kept], columns)), (len(sizes), len(distinct))
    )
    held.data[:] = 1
    sampled = held.sum(1)
    held = held[:, held.sum(0) <= np.clip(len(sizes) / 20, *MOST_HOLDERS)]
    holders, pairs = held.T.tocsr(), []
    for start in range(0, len(sizes), BAGS_AT_ONCE):
        shared = (held[start : start + BAGS_AT_ONCE] @ holders).tocoo()
        small, large = shared.row + start, shared.col
        expected = sampled[small] * rates[large] / rates[small]
        is_alike = (
            (small != large) & (sizes[small] <= sizes[large]) & (sizes[large] <= 4 * sizes[small])
        )
        found = is_alike & (shared.data >= np.maximum(FEWEST, OVERLAP * expected))
        pairs.append([small[found], large[found]])
    return np.hstack(pairs)
