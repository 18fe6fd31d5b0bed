"""What must not cross a split: several columns of groups, and one that the user did not name."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd
from scipy import sparse, stats
from scipy.sparse.csgraph import connected_components

from lightning_mil.bags import BagSet
from lightning_mil.corpus.corpus import Corpus
from lightning_mil.errors import InputError
from lightning_mil.schema import Provenance
from lightning_mil.tables.cells import Table, as_number, as_text, fold_name
from lightning_mil.tables.labels import label_key

Overlap = Literal["group", "drop", "allow"]
COPIES = "copies"  # a column of a corpus's bags, in which copies of each other share a value
UNNAMED = "unnamed_group"  # another, which holds the name of a table's column of people
UNUSED = "unused"  # the split of a bag that is linked to a held-out one
PERSON = re.compile(
    r"(?i)(?<![a-z])(person|people|user|author|writer|speaker|participant|subject|respondent|"
    r"patient|student|customer|member|account|pid|uid)"
)
# A name that ends so, as user_occupation and JobTitle do, says what people are and not who.
ATTRIBUTE = re.compile(
    r"\b(occupation(al)?|occ|job|profession|employment|work|career|trade|role|position|industry|"
    r"sector|isco|education|degree|major|discipline|income|age|gender|sex|marital|religion|"
    r"ethnicity|race|nationality|language|country|region|state|province|party|diagnosis|segment|"
    r"category|type)s?"
    r"( ?(title|name|code|group|class|level|status|field|label|text|description|of \w+))*[ \d]*$"
)
# Two of these among its cells show a column of occupations, whatever its name.
COMMON_JOBS = re.compile(
    r"(?i)([a-z]+ )*(teacher|nurse|engineer|doctor|lawyer|manager|accountant|driver|electrician|"
    r"cashier|programmer|developer|mechanic|retired|unemployed)"
)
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


def with_groups_linked(corpus: Corpus, overlap: Overlap) -> Corpus:
    """Bags that share a value in any of the columns of groups become one group."""
    if UNNAMED in corpus.bags and overlap != "allow":
        name = corpus.bags[UNNAMED].iloc[0]
        raise InputError(
            f"{name!r} looks like an id that several bags share, and it goes with their label. A "
            "model could then recognise the writer, which flatters any score. If it is one, name "
            f"it in --data.group. If not, give --data.types '{{{name}: ignore}}'."
        )
    groups, further = corpus.bags["group"], {} if overlap == "drop" else corpus.columns("group")
    for name, values in further.items():
        bags = np.flatnonzero(values != "")
        _, first, kind = np.unique(values[bags], return_index=True, return_inverse=True)
        linked = pd.Series(joined(groups, bags, bags[first[kind]]))
        if is_too_large(linked.to_numpy(), pd.concat([groups, pd.Series(values[bags]) + "\0"])):
            raise InputError(
                f"The columns of --data.group cannot be kept apart at once. With {name!r}, chains "
                f"of shared values link {linked.value_counts().max():,} of the {len(corpus):,} "
                "bags into one group, which leaves no fair split. With --data.overlap drop, the "
                "first column makes the split, and a training bag that shares another's value with "
                "a held-out bag is left out."
            )
        groups = linked
    if not further:
        return corpus
    corpus.notes["groups, once their columns are linked"] = groups.nunique()
    return replace(corpus, bags=corpus.bags.assign(group=groups))


def without_linked(corpus: Corpus, splits: np.ndarray) -> np.ndarray:
    """Of bags in two splits that are copies or share a group, the one held out later stays."""
    ranks = pd.Series(splits).map({"train": 0, "val": 1, "test": 2})
    is_linked = np.zeros(len(splits), dtype=bool)
    for _, values in corpus.bags.filter(regex=f"^(group:|{COPIES}$)").items():
        is_linked |= ((ranks < ranks.groupby(values).transform("max")) & (values != "")).to_numpy()
    corpus.notes["bags that are linked to a held-out bag left out"] = int(is_linked.sum())
    return np.where(is_linked, UNUSED, splits)


def has_ids(corpus: Corpus) -> bool:
    """Whether its bags have names that another table could share, and not just row numbers."""
    rows = corpus.instances["row"].to_numpy()[corpus.offsets[:-1]].astype(str)
    ends = corpus.bags["bag"].astype(str).str.rpartition(":")[2]
    return "person" in corpus.bags or bool((ends != rows).any())


def notice_unnamed_groups(
    corpus: Corpus, table: Table, bag_ids: Sequence[str], used: Sequence[str]
) -> None:
    """Look for an unused column that repeats across groups and goes with a label, as a person
    does. It is noted in the corpus, and stops only a split of that.
    """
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
        if _is_attribute(column, ids):
            continue
        is_of_bags = (ids == _cells_at(table, column, last)).all()
        if is_of_bags and any(_tells_label(column, ids, cells) for cells in labels.values()):
            corpus.bags[UNNAMED] = column


def _is_attribute(column: str, cells: np.ndarray) -> bool:
    words = fold_name(re.sub(r"(?<=[a-z])(?=[A-Z])|[.-]", " ", column))
    n_jobs = sum(bool(COMMON_JOBS.fullmatch(cell)) for cell in set(cells))
    return bool(ATTRIBUTE.search(words)) or n_jobs >= max(2, len(set(cells)) / 20)


def _cells_at(table: Table, name: str, rows: np.ndarray) -> np.ndarray:
    column = table.columns[name]
    cells = (
        [column[row] for row in rows] if isinstance(column, list) else column.take(rows).to_pylist()
    )
    plain = (as_text(cell).strip() if isinstance(cell, str | int | float) else "" for cell in cells)
    return np.array([text if len(text) <= 100 else "" for text in plain], dtype=object)


def _tells_label(column: str, ids: np.ndarray, labels: np.ndarray) -> bool:
    """Whether an id all but fixes the label or, in a column that is named for people, whether the
    bags of one id have clearly more similar labels than other bags do.
    """
    pairs = pd.DataFrame({"id": ids, "label": labels})[(ids != "") & (labels != "")]
    repeats = pairs["id"].duplicated()
    if pairs["id"][repeats].nunique() < FEWEST_REPEATED or _is_measure(pairs[~repeats], len(pairs)):
        return False
    chance = float((pairs["label"].value_counts(normalize=True) ** 2).sum())

    def is_beyond_chance(agree: pd.Series) -> bool:
        return bool(stats.binom.sf(agree.sum() - 1, len(agree), chance) < 1e-4)

    by_id = pairs.groupby("id")["label"]
    as_first = (pairs["label"] == by_id.transform("first"))[repeats]
    if as_first.mean() - chance > LEAST_AGREEMENT * (1 - chance) and is_beyond_chance(as_first):
        return True
    if not PERSON.search(column):
        return False
    if (numbers := pairs["label"].map(as_number).astype(float)).isna().any():
        return is_beyond_chance((pairs["label"] == by_id.shift())[repeats])
    scores = [of_id.to_numpy() for _, of_id in numbers.groupby(pairs["id"])]
    return bool(np.ptp(numbers) and stats.f_oneway(*scores).pvalue < 1e-4)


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


def seen_in_training(provenance: Provenance, corpus: Corpus, bags: BagSet) -> np.ndarray:
    """Which of a new table's bags were trained on, or are of a person who was."""
    hashes = provenance.trained_on
    return np.asarray(hashes.has_texts_of(bags) | (hashes.has_people_of(bags) & has_ids(corpus)))


def refuse_seen(is_seen: np.ndarray, can_drop: bool) -> None:
    if is_seen.any():
        raise InputError(
            f"The model was trained on {is_seen.sum():,} of these {len(is_seen):,} bags, or on "
            "people with their ids, which flatters any score. "
            + "--data.overlap drop scores only the others. " * (can_drop and not is_seen.all())
            + "If they are other people under the same ids, give --data.overlap allow."
        )
