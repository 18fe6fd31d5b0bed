"""From a table's rows to a corpus's bags."""

import fnmatch
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from lightning_mil.bags import offsets_of
from lightning_mil.corpus.corpus import Corpus
from lightning_mil.errors import InputError, NoTexts, suggest
from lightning_mil.options import as_list
from lightning_mil.tables.cells import LONGEST_TEXT, NO_NUMBER, Table, as_number, as_text, fold_name
from lightning_mil.tables.labels import label_key
from lightning_mil.tables.lists import LISTS, cells_or_lists
from lightning_mil.text.sentences import all_sentence_spans

LARGEST_BAG = 1_000_000
BAG_ROLES = ("label", "group", "split", "subgroup", "context", "covariates")
# A trained model names these, so a new table may lack them.
OPTIONAL_COLUMNS = ("group", "covariates", "time", "id", "thread", "parent")
Names = str | Sequence[str] | None


@dataclass(frozen=True)
class Columns:
    """The column that plays each role. Without ``bag``, each row is a bag."""

    bag: str | None = None
    text: Names = None
    label: Names = None
    group: Names = None
    split: str | None = None
    subgroup: Names = None
    context: str | None = None
    witness: str | None = None
    covariates: Names = None
    time: str | None = None
    verdict: str | None = None
    id: str | None = None
    thread: str | None = None
    parent: str | None = None

    @property
    def texts(self) -> list[str]:
        return as_list(self.text)

    @property
    def names(self) -> list[str]:
        others = (names for role, names in vars(self).items() if role != "text")
        return [*self.texts, *(name for names in others for name in as_list(names))]

    @property
    def of_bags(self) -> dict[str, str]:
        """The columns of a corpus's ``bags``, and the table's column for each."""
        labels, groups = as_list(self.label), as_list(self.group)
        subgroups = [*dict.fromkeys(as_list(self.subgroup))]
        return {
            **{"label" + f":{name}" * (len(labels) > 1): name for name in labels},
            **{"group" + f":{name}" * (place > 0): name for place, name in enumerate(groups)},
            **({"split": self.split} if self.split else {}),
            **{"subgroup" + f":{name}" * (len(subgroups) > 1): name for name in subgroups if name},
            **({"context": self.context} if self.context else {}),
            **{f"covariate:{name}": name for name in as_list(self.covariates)},
        }


def assemble(
    table: Table,
    columns: Columns,
    features: Sequence[str] = (),
    sentences: bool = False,
    elsewhere: Collection[str] = (),
    cache_dir: Path | None = None,
) -> Corpus:
    """Group rows into bags, in the order in which the bags first appear.

    ``elsewhere`` names those of ``columns.of_bags`` that another table will give.
    """
    of_bags = {role: name for role, name in columns.of_bags.items() if role not in elsewhere}
    of_texts = filter(None, (columns.witness, columns.time, columns.verdict, columns.id))
    used = [*columns.texts, *as_list(columns.bag), *of_bags.values(), *of_texts]
    for name in used:
        table.require(name)
    notes = table.notes
    notes["rows read"] = len(table.rows)
    ids = np.array(table.names(columns.bag) if columns.bag else row_ids(table), object)
    named = np.flatnonzero(ids != "")
    if len(named) < len(ids):
        first = table.rows[int(np.argmax(ids == ""))]
        notes[f"rows without a bag id dropped (first: row {first})"] = len(ids) - len(named)
    codes = np.full(len(ids), -1)
    codes[named], bag_ids = pd.factorize(ids[named])
    bags = _describe_bags(table, of_bags, codes, bag_ids)
    named = named[~np.isin(named, [*table.dropped])]

    if features:
        instances = pd.DataFrame({"position": named})
        if columns.text:
            cells = [table.cells(name) for name in columns.texts]
            instances["text"] = [
                table.mend(" ".join(as_text(text[row]) for text in cells)) for row in named
            ]
    else:
        names = [*dict.fromkeys(columns.texts)]
        parts = [_read_texts(table, name, named, sentences, cache_dir) for name in names]
        if len(parts) > 1:
            parts = [part.assign(column=name) for name, part in zip(names, parts, strict=True)]
        instances = pd.concat([part for part in parts if len(part)] or parts)
    if instances.empty:
        raise NoTexts(f"{table.source} holds no texts.")
    instances = instances.iloc[np.lexsort((instances["position"], codes[instances["position"]]))]
    positions = instances["position"].to_numpy()
    instances["row"] = np.asarray(table.rows)[positions]
    if table.files:
        instances["file"] = np.asarray(table.files, dtype=object)[positions]
    if columns.witness:
        instances["witness"] = table.numbers(columns.witness)[positions] > 0
    if columns.verdict:
        instances["verdict"] = np.array(table.names(columns.verdict), dtype=object)[positions]
    sizes = np.bincount(codes[positions], minlength=len(bags))
    if sizes.max() > LARGEST_BAG:
        name = bag_ids[sizes.argmax()]
        raise InputError(f"{table.source}: bag {name!r} has over {LARGEST_BAG:,} texts, the limit.")
    notes["bags read"] = len(bags)
    notes["bags without any text dropped"] = int((sizes == 0).sum())
    texts = instances.pop("text").tolist() if "text" in instances else None
    vectors = [_read_feature(table, name) for name in features]
    return Corpus(
        bags[sizes > 0].reset_index(drop=True),
        instances.reset_index(drop=True),
        offsets_of(sizes[sizes > 0]),
        None if texts is None else pa.array(texts, pa.large_string()),
        np.column_stack(vectors).astype(np.float32)[positions] if vectors else None,
        tuple(features),
        notes,
        emptied=emptied_answers(table, of_bags, codes, bag_ids),
    )


def emptied_answers(
    table: Table, columns: dict[str, str], codes: np.ndarray, bag_ids: np.ndarray
) -> dict[str, dict[str, str]]:
    """See ``Corpus.emptied``. ``codes`` has each row's place among ``bag_ids``, or -1."""
    return {
        role: {bag_ids[code]: c for code, c in zip(codes, cells, strict=True) if code >= 0 and c}
        for role, name in columns.items()
        if (cells := table.emptied.get(table.require(name)))
    }


def row_ids(table: Table) -> list[str]:
    if table.files:
        return [f"{file}:{row}" for file, row in zip(table.files, table.rows, strict=True)]
    return [*map(str, table.rows)]


def _describe_bags(
    table: Table, columns: dict[str, str], codes: np.ndarray, bag_ids: np.ndarray
) -> pd.DataFrame:
    bags = pd.DataFrame({"bag": bag_ids, "label": ""})
    for role, name in columns.items():
        folded = not role.startswith("group")
        bags[role] = one_value_a_bag(table, name, codes, bag_ids, folded)
    if "group" not in bags:
        return bags.assign(group=bags["bag"])
    if (ungrouped := bags["group"] == "").any():
        table.notes["bags without a group, each made its own"] = int(ungrouped.sum())
        bags.loc[ungrouped, "group"] = "bag " + bags["bag"]
    return bags.assign(person=bags["group"])


def one_value_a_bag(
    table: Table, name: str, codes: np.ndarray, bag_ids: np.ndarray, folded: bool = True
) -> list[str]:
    """Each bag's value, which may be left out on some of its rows but may not differ."""
    cells = table.names(name)
    key = {cell: label_key(cell) if folded else cell for cell in set(cells)}
    first_rows: dict[int, int] = {}
    for index, (code, cell) in enumerate(zip(codes.tolist(), cells, strict=True)):
        if code >= 0 and cell:
            first = first_rows.setdefault(code, index)
            if key[cell] == key[cells[first]] or _gives_way(key[cell], key[cells[first]]):
                continue
            if _gives_way(key[cells[first]], key[cell]):
                first_rows[code] = index
            else:
                there = table.place(first) if table.files else f"row {table.rows[first]}"
                raise table.error(
                    index,
                    f"bag {bag_ids[code]!r} has two values of {name!r}: {cell[:40]!r} here and "
                    f"{cells[first][:40]!r} in {there}. A bag takes one label.",
                )
    return [cells[first_rows[code]] if code in first_rows else "" for code in range(len(bag_ids))]


def _gives_way(key: str, other: str) -> bool:
    """R writes NA on the rows of a bag that do not repeat its score."""
    return key in NO_NUMBER and as_number(other) is not None


def _read_texts(
    table: Table, name: str, positions: np.ndarray, sentences: bool, cache_dir: Path | None
) -> pd.DataFrame:
    cells = table.cells(name)
    found: list[tuple[Any, ...]] = []
    for index in positions.tolist():
        for cell in cells[index] if isinstance(cells[index], LISTS) else [cells[index]]:
            if isinstance(cell, (*LISTS, dict)):
                raise table.error(index, f"{name!r} must be a text or a list of texts.")
            text = as_text(cell)
            if len(text) > LONGEST_TEXT:
                raise table.error(index, f"a text has over {LONGEST_TEXT:,} characters, the limit.")
            text = table.mend(text)
            if not text.strip():
                table.notes["empty texts dropped"] += 1
            else:
                found.append((index, text))
    if not sentences:
        return pd.DataFrame(found, columns=["position", "text"])
    spans = all_sentence_spans([text for _, text in found], cache_dir).tolist()
    rows = [(found[n][0], found[n][1][start:end], start, end) for n, start, end in spans]
    return pd.DataFrame(rows, columns=["position", "text", "start", "end"])


def feature_columns(table: Table, patterns: Sequence[str], taken: set[str]) -> list[str]:
    free = [name for name in table.columns if name not in taken]
    names: list[str] = []
    by_fold: dict[str, list[str]] = {}
    for name in free:
        by_fold.setdefault(fold_name(name), []).append(name)
    for pattern in patterns:
        exact = by_fold.get(fold_name(pattern), [])
        matches = exact or [n for n in free if fnmatch.fnmatchcase(n.lower(), pattern.lower())]
        if not matches:
            raise InputError(f"{table.source} has no column {pattern!r}. {suggest(pattern, free)}")
        names += matches
    return list(dict.fromkeys(names))


def _read_feature(table: Table, name: str) -> np.ndarray:
    """A column of numbers, or of whole vectors."""
    cells = cells_or_lists(table, name) if table.stored_numbers(name) is None else [None]
    if not isinstance(cells[0], LISTS):
        return table.numbers(name)
    vectors = np.empty((len(cells), len(cells[0])), dtype=np.float32)
    for index, cell in enumerate(cells):
        try:
            vectors[index] = np.asarray_chkfinite(cell, np.float32).reshape(vectors.shape[1])
        except (ValueError, TypeError):
            raise table.error(index, f"{name!r} must hold {vectors.shape[1]} numbers.") from None
    return vectors
