"""What must not cross a split: several columns of groups, and one that the user did not name."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import sparse, stats
from scipy.sparse.csgraph import connected_components

from lightning_mil.data.corpus import Corpus
from lightning_mil.errors import InputError
from lightning_mil.io.cells import Table, as_number, as_text
from lightning_mil.io.labels import label_key
from lightning_mil.io.notices import notice

LARGEST_SHARE = 0.25  # a larger group would leave no fair split
FEWEST_REPEATED = 8  # values of a column, for it to look like an id
LEAST_AGREEMENT = 0.9  # beyond chance; real labels have a few slips
MOST_COLUMNS = 200


def joined(groups: pd.Series, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Each bag's group, once those of the bags ``first`` and ``second`` are made one."""
    codes, names = pd.factorize(groups, sort=True)
    pairs = (codes[first], codes[second])
    links = sparse.coo_array((np.ones(len(first)), pairs), (len(names),) * 2)
    sets = connected_components(links, directed=False)[1]
    return np.asarray(names[np.unique(sets, return_index=True)[1][sets[codes]]], dtype=object)


def is_too_large(new: np.ndarray, old: pd.Series) -> bool:
    largest = pd.Series(new).value_counts().max()
    return bool(largest > max(LARGEST_SHARE * len(new), old.value_counts().max()))


def with_groups_linked(corpus: Corpus) -> Corpus:
    """Bags that share a value in any of the columns of groups become one group."""
    groups, further = corpus.bags["group"], corpus.columns("group")
    for name, values in further.items():
        bags = np.flatnonzero(values != "")
        _, first, kind = np.unique(values[bags], return_index=True, return_inverse=True)
        linked = pd.Series(joined(groups, bags, bags[first[kind]]))
        if is_too_large(linked.to_numpy(), pd.concat([groups, pd.Series(values[bags]) + "\0"])):
            raise InputError(
                f"The columns of --data.group cannot be kept apart at once. With {name!r}, chains "
                f"of shared values link {linked.value_counts().max():,} of the {len(corpus):,} "
                "bags into one group, which leaves no fair split. Name only the column that fixes "
                "the label."
            )
        groups = linked
    if not further:
        return corpus
    corpus.notes["groups, once their columns are linked"] = groups.nunique()
    return replace(corpus, bags=corpus.bags.assign(group=groups))


def notice_unnamed_groups(
    corpus: Corpus, table: Table, bag_ids: Sequence[str], used: Sequence[str]
) -> None:
    """Look for an unused column that repeats across groups and fixes a label, as a person does."""
    bags = corpus.bags.drop_duplicates("group")
    rows = pd.Series(np.arange(len(bag_ids)), bag_ids).groupby(level=0).agg(["first", "last"])
    bags = bags[bags["bag"].isin(rows.index)]
    first, last = rows.loc[bags["bag"]].to_numpy().T
    labels = {
        name: np.array([*map(label_key, cells)], dtype=object)[bags.index]
        for name, cells in corpus.labels.items()
    }
    taken = {table.find(name) for name in used} | {*corpus.feature_names, *table.lacking}
    for column in [name for name in table.columns if name not in taken][:MOST_COLUMNS]:
        ids = _cells_at(table, column, first)
        if (ids == _cells_at(table, column, last)).all() and any(
            _fixes(ids, own) for own in labels.values()
        ):
            notice(
                corpus.notes,
                f"{column!r} looks like an id that several bags share, and it fixes their label. "
                "A model can then recognise the writer, which flatters any score. If it is one, "
                "name it in --data.group.",
            )


def _cells_at(table: Table, name: str, rows: np.ndarray) -> np.ndarray:
    column = table.columns[name]
    cells = (
        [column[row] for row in rows] if isinstance(column, list) else column.take(rows).to_pylist()
    )
    plain = (as_text(cell).strip() if isinstance(cell, str | int | float) else "" for cell in cells)
    return np.array([text if len(text) <= 100 else "" for text in plain], dtype=object)


def _fixes(ids: np.ndarray, labels: np.ndarray) -> bool:
    known = (ids != "") & (labels != "")
    pairs = pd.DataFrame({"id": ids[known], "label": labels[known]})
    repeats = pairs["id"].duplicated()
    if pairs["id"][repeats].nunique() < FEWEST_REPEATED:
        return False
    chance = float((pairs["label"].value_counts(normalize=True) ** 2).sum())
    agree = (pairs["label"] == pairs.groupby("id")["label"].transform("first"))[repeats]
    if agree.mean() - chance <= LEAST_AGREEMENT * (1 - chance):
        return False
    if stats.binom.sf(agree.sum() - 1, len(agree), chance) > 1e-4:
        return False
    return not _is_measure(pairs.drop_duplicates("id"), len(pairs))


def _is_measure(pairs: pd.DataFrame, n_bags: int) -> bool:
    """Whether it is the label in another form, such as the score that a class was cut from."""
    numbers = pairs["id"].map(as_number).astype(float)
    if numbers.isna().any():
        return bool(pairs["label"].is_unique and n_bags > 20 * len(pairs))
    if (numbers % 1).any():
        return True
    in_order = pairs["label"].iloc[numbers.argsort()]
    is_cut = (in_order != in_order.shift()).sum() == in_order.nunique()
    values = in_order.map(as_number).astype(float)
    if in_order.is_unique:
        return bool(values.is_monotonic_increasing or values.is_monotonic_decreasing)
    # People may be numbered class by class too, but their numbers run on without a gap.
    sizes_vary = n_bags > 5 * len(pairs) or np.ptp(numbers) >= len(pairs)
    return bool(is_cut and sizes_vary)
