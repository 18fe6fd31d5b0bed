"""Finding bags that are copies of each other or share texts, so that no split parts them."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from scipy import sparse

from lightning_mil.corpus.corpus import Corpus
from lightning_mil.corpus.groups import COPIES, Overlap, is_too_large, joined
from lightning_mil.errors import InputError
from lightning_mil.tables.notices import listed
from lightning_mil.text.terms.tfidf import Chunks, counted

SKETCH = 128  # about so many runs of three words stand for a bag
FEWEST = 6  # runs in common. Two people may well both write "thank you"
OVERLAP = 0.6  # of the smaller bag
MOST_HOLDERS = (10, 50)  # a run that more bags hold is a set phrase
SHARES_OF_TEXTS = (0.1, 0.3)  # of the smaller bag. The first that leaves a fair split is used
MOST_FOLLOW = 0.7  # by chance it is a half, of bags with two texts
FEWEST_WORDS = 6  # of a text that two bags share
BYTES_OF_A_WORD = 8  # for scripts without spaces
FEW_COPIES = 0.02  # of the test bags. A split that the user gave then only loses their copies
BAGS_AT_ONCE = 2048


def with_copies_grouped(corpus: Corpus, has_split: bool, overlap: Overlap) -> Corpus:
    """The corpus, with the groups of copies joined. A split that the user gave stays as it is."""
    if overlap == "allow":
        return corpus
    groups, copies = corpus.bags["group"], _copies(corpus)
    sharing, shares = _sharing_texts(corpus)
    for least in (*SHARES_OF_TEXTS, np.inf):  # stock sentences can link everyone by chance
        first, second = np.hstack([copies, sharing[:, shares >= least]])
        if not (too_large := is_too_large(new := joined(groups, first, second), groups)):
            break
    sides = pd.factorize(corpus.bags["split"].str.lower() if has_split else groups)[0]
    if not (apart := sides[first] != sides[second]).any():
        return corpus
    n_bags = len({*first[apart], *second[apart]})
    if not (has_split or too_large):
        corpus.notes["bags that share texts with others, kept in one split"] = n_bags
        return replace(corpus, bags=corpus.bags.assign(group=new))
    n_tested = np.bincount(sides).min() if has_split else 0
    if overlap != "drop" and n_bags > 2 * np.ceil(FEW_COPIES * n_tested):
        ids = corpus.bags["bag"].to_numpy(object)
        pairs = zip(first[apart][:2], second[apart][:2], strict=True)
        raise InputError(
            f"{n_bags} bags share texts with others, such as "
            f"{listed(f'{ids[a]} and {ids[b]}' for a, b in pairs)}. "
            + ("They lie on both sides of your split" if has_split else "Too many to keep together")
            + ", which flatters any score. --data.overlap drop leaves their copies out of "
            "training. If they are independent all the same, give --data.overlap allow."
        )
    sets = pd.Series(joined(corpus.bags["bag"], first, second))
    return replace(corpus, bags=corpus.bags.assign(**{COPIES: sets}))


def _sharing_texts(corpus: Corpus) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of bags that hold the same texts, as windows on one stream do, and the share of those.

    Short texts, and those that many bags hold, do not count. One text may be shared by chance. So
    it counts only if it ends one bag and begins the other, and most single ones do.
    """
    if corpus.features is None:
        sizes = np.diff(counted(Chunks, corpus.texts).offsets)
        sizes = np.maximum(sizes, np.asarray(pc.binary_length(corpus.texts)) // BYTES_OF_A_WORD)
    else:
        sizes = (corpus.features % 1 != 0).sum(1)  # counts and codes may well be equal by chance
    kept = sizes >= FEWEST_WORDS
    held = _rare_only(_held(corpus.short_keys[kept], corpus.owners[kept], len(corpus)))
    shared, n_texts = sparse.triu(held @ held.T, 1).tocoo(), np.diff(corpus.offsets)
    pairs, is_single = np.stack([shared.row, shared.col]), shared.data == 1
    starts, ends = corpus.short_keys[corpus.offsets[:-1]], corpus.short_keys[corpus.offsets[1:] - 1]
    follows = is_single & (starts[pairs] == ends[pairs[::-1]]).any(0)
    counts = ~is_single | (follows & (follows.sum() > MOST_FOLLOW * is_single.sum()))
    shares = shared.data / n_texts[pairs].min(0, initial=np.iinfo(int).max)
    return pairs[:, counts], shares[counts]


def _held(hashes: np.ndarray, owners: np.ndarray, n_bags: int) -> sparse.csr_array:
    """``(bags, distinct hashes)``: 1 where a bag holds one."""
    distinct, columns = np.unique(hashes, return_inverse=True)
    held = sparse.csr_array(
        (np.ones(len(hashes), np.int32), (owners, columns)), (n_bags, len(distinct))
    )
    held.data[:] = 1
    return held


def _rare_only(held: sparse.csr_array) -> sparse.csr_array:
    return held[:, held.sum(0) <= np.clip(held.shape[0] / 20, *MOST_HOLDERS)]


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
    bag_of = corpus.owners.astype(np.int32)[text_of]
    runs = words[:-2] * np.uint64(3) + words[1:-1] * np.uint64(5) + words[2:] * np.uint64(7)
    whole = text_of[:-2] == text_of[2:]
    clauses = plain.str.contains(r"^\P{Latin}{8,}$").to_numpy(bool)[chunks.ids]
    return np.append(runs[whole], words[clauses]), np.append(bag_of[2:][whole], bag_of[clauses])


def _overlapping(hashes: np.ndarray, owners: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Each bag keeps its lowest hashes, so two bags' samples agree where their texts do."""
    rates = np.minimum(SKETCH / sizes.clip(min=1), 1)
    kept = (hashes >> np.uint64(40)) < (rates * 2**24)[owners]
    held = _held(hashes[kept], owners[kept], len(sizes))
    sampled, held = held.sum(1), _rare_only(held)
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
    return _without_stock_phrases(np.hstack(pairs), held)


def _without_stock_phrases(pairs: np.ndarray, held: sparse.csr_array) -> np.ndarray:
    """Copies share some run that few other bags hold. Short texts may share others by chance."""
    if not pairs.size:
        return pairs
    rarities = (held[pairs[0]] * held[pairs[1]]).multiply(1 / held.sum(0)).max(1).toarray().ravel()
    n_copies = 1 + np.bincount(np.unique(np.sort(pairs, 0), axis=1).ravel())
    return pairs[:, rarities * n_copies[pairs].max(0) >= 0.5]
