"""Synthetic bags in which a few known texts carry the label."""

import numpy as np

from lightning_mil.corpus.assembly import Columns, assemble
from lightning_mil.corpus.corpus import Corpus
from lightning_mil.errors import InputError
from lightning_mil.tables.cells import Table, as_text


def hide_witnesses(
    table: Table,
    text: str,
    is_witness: np.ndarray,
    n_witnesses: int,
    bag_size: int,
    labels: tuple[str, str],
    seed: int,
    most_pairs: int | None = None,
) -> Corpus:
    """Pairs of bags, one with ``n_witnesses`` witnesses and one with none. No row is used twice.

    As in RL-MIL, half as many pairs are made as the rows would allow.
    """
    if not 0 < n_witnesses <= bag_size:
        raise InputError(f"witnesses must be from 1 to {bag_size}, not {n_witnesses}.")
    texts = table.cells(text)
    filled = np.array([bool(as_text(cell).strip()) for cell in texts], dtype=bool)
    random = np.random.default_rng(seed)
    positives = random.permutation(np.flatnonzero(filled & is_witness))
    negatives = random.permutation(np.flatnonzero(filled & ~is_witness))
    n_others = 2 * bag_size - n_witnesses
    n_pairs = min(len(positives) // n_witnesses, len(negatives) // n_others) // 2
    n_pairs = min(n_pairs, most_pairs or n_pairs)
    if not n_pairs:
        raise InputError(
            f"{table.source}: {len(positives)} {labels[1]} and {len(negatives)} other texts are "
            "too few to make bags."
        )
    hidden = positives[: n_pairs * n_witnesses].reshape(n_pairs, -1)
    others = negatives[: n_pairs * n_others].reshape(n_pairs, -1)
    members = random.permutation(np.hstack([hidden, others]).reshape(-1, bag_size))
    members = random.permuted(members, axis=1)
    rows = members.ravel()
    columns = {
        "bag": np.arange(len(members)).astype(str).repeat(bag_size).tolist(),
        "text": [texts[row] for row in rows],
        "label": np.array(labels)[is_witness[members].any(1).astype(int)].repeat(bag_size).tolist(),
    }
    bags = Table(table.source, columns, np.asarray(table.rows)[rows].tolist(), table.notes)
    corpus = assemble(bags, Columns("bag", "text", "label"))
    corpus.instances["witness"] = is_witness[rows]
    corpus.notes["rows read"] = len(texts)
    corpus.notes["empty texts dropped"] = int((~filled).sum())
    corpus.notes["texts not needed for the bags"] = int(filled.sum()) - len(rows)
    return corpus
