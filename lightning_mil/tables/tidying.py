"""Reading a table's cells as their columns' types say. All of it works in place."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_mil.tables import ids, numbers
from lightning_mil.tables.cells import NO_NUMBER, TRUTH_VALUES, Table, as_number
from lightning_mil.tables.column_types import BadCell, ColumnType, ColumnTypes
from lightning_mil.tables.deciding import (
    CellCounts,
    column_of,
    decide,
    naming_the_row,
    value_labels_of,
)
from lightning_mil.tables.declared import ONLY_TIME, Declared, Role
from lightning_mil.tables.decoding import mended
from lightning_mil.tables.labels import label_key
from lightning_mil.tables.lists import LISTS, cells_or_lists
from lightning_mil.tables.outcomes import Outcome
from lightning_mil.tables.times import time_cells
from lightning_mil.tables.value_types import (
    MISSING_OR_REAL,
    far_value,
    number_type,
    outside,
    read_numbers,
    unexplained_codes,
)

NO_TEXT = {
    *("[deleted]", "[removed]", "[deleted by user]", "[ removed by reddit ]"),
    *("[removed by reddit]", "<media omitted>", "this message was deleted"),
}
LONGEST_PLACEHOLDER = 100  # characters


def decide_and_tidy(
    table: Table, roles: Mapping[str, Role], declared: Declared, outcomes: Sequence[Outcome] = ()
) -> ColumnTypes:
    (survey := CellCounts(roles)).add(table)
    tidy(table, roles, types := decide(survey, declared, outcomes, [table]))
    return types


def tidy(table: Table, roles: Mapping[str, Role], types: ColumnTypes) -> None:
    """Empty what is missing, and write the rest plainly. A clean cell stays as it is."""
    for name, role in roles.items():
        if not (found := column_of(table, name)) or name not in types:
            continue
        column = types[name]
        if role == "text":
            _tidy_texts(table, found, column)
        elif role == "time":
            cells = time_cells(table, found) if column.missing else []
            lost = {cell for cell in set(cells) if label_key(cell) in column.missing}
            why = f"rows without a time in {name.removesuffix(ONLY_TIME)!r} dropped"
            table.drop([row for row, cell in enumerate(cells) if cell in lost], why)
        elif role in ("bag", "group"):
            _replace_cells(table, found, partial(read_id, column=column))
        else:
            labels = value_labels_of(table, found)
            _replace_cells(table, found, partial(_value, column=column, role=role, labels=labels))


def _replace_cells(table: Table, name: str, read: Callable[[str], str]) -> None:
    cells = table.names(name)
    changed = {cell: new for cell in set(cells) if cell and (new := read(cell)) != cell}
    if changed:
        table.columns[name] = [changed.get(cell, cell) for cell in cells]
        table.emptied[name] = [cell if changed.get(cell) == "" else "" for cell in cells]
        n_emptied = sum(map(bool, table.emptied[name]))
        table.notes[f"cells of {name!r} taken as missing"] += n_emptied


def read_id(cell: str, column: ColumnType) -> str:
    if column.missing and label_key(cell) in column.missing:
        return ""
    if column.kind == "name":
        return ids.id_key(cell)
    return cell if column.as_typed or column.format else ids.without_decimals(cell)


def _value(cell: str, column: ColumnType, role: Role, labels: dict[str, str]) -> str:
    named = labels.get(cell, cell)
    if {key := label_key(cell), label_key(named)} & {*column.missing}:
        # These count as no number anyway, and stored models hold a hash of the cells as typed.
        stays = (
            key in NO_NUMBER and column.kind == "number" and (role == "score" or column.as_typed)
        )
        return cell if stays else ""
    if column.kind == "category":
        return named
    number = numbers.read_number(cell, column.format)
    return cell if number in (None, as_number(cell)) else f"{number:.15g}"


def _tidy_texts(table: Table, name: str, column: ColumnType) -> None:
    missing, notes = {*column.missing, *(() if column.as_typed else NO_TEXT)}, table.notes

    def read(cell: Any) -> Any:
        if isinstance(cell, LISTS):
            return [*map(read, cell)]
        if not isinstance(cell, str):
            return cell
        if len(cell) < LONGEST_PLACEHOLDER and " ".join(cell.casefold().split()) in missing:
            notes[f"texts that are only {cell.strip()!r}, taken as empty"] += 1
            return None
        if column.as_typed or (text := mended(cell)) == cell:
            return cell
        notes["texts whose UTF-8 had been read as Latin-1, mended"] += 1
        return text

    table.columns[name] = [*map(read, cells_or_lists(table, name))]


def tidy_features(table: Table, names: Sequence[str], declared: Declared) -> ColumnTypes:
    """Decide and read each column of single numbers. A row that lacks one of them is dropped."""
    types = ColumnTypes()
    for name in names:
        if table.stored_numbers(name) is None:
            table.columns[name] = cells = cells_or_lists(table, name)
            if not cells or isinstance(cells[0], LISTS):
                continue
        with naming_the_row(name, [table]):
            values, types[name] = _feature(table, name, declared)
        table.drop(np.flatnonzero(np.isnan(values)).tolist(), "rows with a missing feature dropped")
        table.columns[name] = pa.array(np.nan_to_num(values))
    return types


def _feature(table: Table, name: str, declared: Declared) -> tuple[np.ndarray, ColumnType]:
    trained, form = declared.trained_type(name), None
    missing = declared.missing_codes(name, lambda key: as_number(key) is None)
    if (values := table.stored_numbers(name)) is None:
        values, form = _read_cells(table.names(name), missing, declared.number_format(name))
    elif np.isnan(values).any() and "" not in missing:
        table.numbers(name)  # names the row
    if np.isinf(values).any():
        table.numbers(name)
    is_lost = np.isin(values, [code for key in missing if (code := as_number(key)) is not None])
    distinct, counts = np.unique(values[~is_lost & ~np.isnan(values)], return_counts=True)

    def refuse(value: float, cause: str) -> None:
        raise BadCell(table.names(name)[int(np.argmax(values == value))], cause)

    for code in unexplained_codes(distinct, counts, trained) if declared.is_checked(name) else []:
        if label_key(str(code)) in declared.shared_missing:
            missing.add(label_key(str(code)))
            is_lost |= values == code
        elif abs(code) in numbers.NINES or (abs(code) > 9 and counts[distinct == code][0] > 2):
            refuse(code, f"looks like a code for no answer. {MISSING_OR_REAL}")
    kept = ~np.isin(distinct, values[is_lost])
    distinct, counts = distinct[kept], counts[kept]
    far = far_value(distinct, counts, trained, "feature")
    if far is not None and not declared.is_as_typed(name):
        refuse(far, outside(trained))
    column = replace(number_type(distinct, counts), format=form, missing=tuple(sorted(missing)))
    return np.where(is_lost, np.nan, values), column


def _read_cells(
    cells: list[str], missing: set[str], form: str | None
) -> tuple[np.ndarray, str | None]:
    kept = [cell for cell in Counter(cells) if not missing or label_key(cell) not in missing]
    if form or any("," in cell for cell in kept):
        form = numbers.number_format(kept, form)
    read = {} if form else {cell: as_number(cell) for cell in kept}  # far quicker
    read |= {cell: float(truth) for cell in kept if (truth := TRUTH_VALUES.get(cell.lower()))}
    if rest := [cell for cell in kept if read.get(cell) is None]:
        read |= read_numbers(rest, form, "feature")
    return np.array([read.get(cell) for cell in cells], dtype=float), form
