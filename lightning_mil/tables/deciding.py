"""Deciding each column's type from all of its cells. What is unclear stops the command."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from lightning_mil.errors import InputError
from lightning_mil.tables import ids
from lightning_mil.tables.cells import Table, as_number, as_text
from lightning_mil.tables.column_types import BadCell, ColumnType, ColumnTypes
from lightning_mil.tables.declared import ONLY_TIME, Declared, Role
from lightning_mil.tables.labels import label_key
from lightning_mil.tables.outcomes import Outcome
from lightning_mil.tables.times import (
    dates_in,
    day_comes_first,
    fits_format,
    refuse_half_converted,
    time_cells,
)
from lightning_mil.tables.value_types import Values, refuse_shared_codes, value_type

PRINTED_NULLS = {"nan", "NaN", "NULL", "\\N", "<NA>", "#N/A", "#NAME?"}
MOST_WITHOUT_ID = 0.05  # of the rows
TIMES_TO_TRY = 20


@dataclass
class CellCounts:
    """The distinct cells of a table's columns, gathered from all of its parts."""

    roles: Mapping[str, Role]
    counts: dict[str, Counter[str]] = field(default_factory=dict)
    value_labels: dict[str, dict[str, str]] = field(default_factory=dict)
    n_rows: int = 0
    first_times: list[str] = field(default_factory=list)

    def add(self, table: Table) -> None:
        """A label or a covariate counts once a bag, and an empty id only beside a text."""
        self.n_rows += len(table.rows)
        present = {name: found for name in self.roles if (found := column_of(table, name))}
        texts = [table.cells(present[name]) for name in present if self.roles[name] == "text"]
        bag = next((present[name] for name in present if self.roles[name] == "bag"), None)
        bags = table.names(bag) if bag else None
        for name, column in present.items():
            role, counts = self.roles[name], self.counts.setdefault(name, Counter())
            if role == "text":
                counts.update(_printed_nulls(table.cells(column)))
            elif role == "time":
                cells = dict.fromkeys(time_cells(table, column))
                counts.update(dates_in(cells))
                self.first_times = self.first_times or [*cells][:TIMES_TO_TRY]
            elif role == "bag":
                counts.update(
                    cell
                    for row, cell in enumerate(bags or ())
                    if cell or not texts or any(as_text(text[row]).strip() for text in texts)
                )
            elif role == "group" or not bags:
                counts.update(table.names(column))
            else:
                pairs = dict.fromkeys(zip(bags, table.names(column), strict=True))
                counts.update(cell for _, cell in pairs)
            self.value_labels[name] = value_labels_of(table, column)

    def may_need_filling(self, types: ColumnTypes) -> bool:
        """Whether a covariate has blanks, and there are people whose other bags may fill those."""
        return "group" in self.roles.values() and any(
            self.roles[name] == "covariate"
            and {"", *types[name].missing} & {*map(label_key, counts)}
            for name, counts in self.counts.items()
        )


def column_of(table: Table, name: str) -> str | None:
    """The table's own name for it, if all of its files have it."""
    found = table.find(name.removesuffix(ONLY_TIME))
    return None if found in table.lacking else found


def value_labels_of(table: Table, column: str) -> dict[str, str]:
    return {as_text(code): label for code, label in table.value_labels.get(column, {}).items()}


def _printed_nulls(cells: Iterable[object]) -> Iterator[str]:
    for cell in cells:
        for text in cell if isinstance(cell, list | tuple | np.ndarray) else [cell]:
            if isinstance(text, str) and text in PRINTED_NULLS:
                yield text


@contextmanager
def naming_the_row(
    name: str,
    tables: Iterable[Table],
    cells_of: Callable[[Table, str], list[str]] = Table.names,
    rows: np.ndarray | None = None,
) -> Iterator[None]:
    """Turn a ``BadCell`` into a message with its row, and with options that can be copied."""
    name = name.removesuffix(ONLY_TIME)
    try:
        yield
    except BadCell as bad:
        cell = bad.cell[:40]
        quoted = json.dumps(cell, ensure_ascii=False)
        cause = bad.cause.replace("COLUMN", name).replace("CELL", quoted)
        is_date = cells_of is time_cells and bool(bad.cell)  # it may be a part of its cell
        for table in tables:
            cells = cells_of(table, name)
            for row in range(len(cells)) if rows is None else rows:
                if cells[row] == bad.cell or (is_date and bad.cell in dates_in([cells[row]])):
                    raise table.error(row, f"{cells[row][:40]!r} in {name!r} {cause}") from None
        raise InputError(f"{cell!r} in {name!r} {cause}") from None


def decide(
    survey: CellCounts, declared: Declared, outcomes: Collection[Outcome], tables: Iterable[Table]
) -> ColumnTypes:
    """``tables`` are the parts that were surveyed. They are read only to name a bad row."""
    types, values = ColumnTypes(), []
    by_name = {outcome.name: outcome for outcome in outcomes}
    for name, counts in survey.counts.items():
        role = survey.roles[name]
        with naming_the_row(name, tables, time_cells if role == "time" else Table.names):
            if role in ("bag", "group"):
                types[name] = _id_type(name, role, counts, declared)
            elif role == "text":
                types[name] = _text_type(name, counts, survey.n_rows, declared)
            elif role == "time":
                types[name] = _time_type(name, counts, survey.first_times, declared)
            else:
                column = Values(name, role, counts, survey.value_labels[name], by_name.get(name))
                types[name] = value_type(column, declared)
                values.append(column)
    refuse_shared_codes(values, types, declared)
    return types


def _id_type(name: str, role: Role, counts: Counter[str], declared: Declared) -> ColumnType:
    trained, kind = declared.trained_type(name), declared.kind_of(name)
    # A code for all columns holds only where it could not be an ordinary cell.
    missing = declared.missing_codes(name, lambda key: not key or ids.may_be_nobody(key))
    if declared.is_as_typed(name) or (trained and trained.as_typed):
        return ColumnType("id", missing=tuple(sorted(missing)), as_typed=True)
    keys = {cell: label_key(cell) for cell in counts if len(cell) <= ids.LONGEST_PLACEHOLDER}
    if declared.is_checked(name):
        missing |= set(filter(ids.is_surely_nobody, keys.values()))
    has_many_empty = counts[""] > max(2, MOST_WITHOUT_ID * counts.total())
    if role == "bag" and "" not in missing and has_many_empty:
        raise BadCell(
            "",
            f"is empty, as in {counts['']:,} of {counts.total():,} rows. Fill in their ids, or "
            "leave those rows out with --data.missing '{COLUMN: [CELL]}'.",
        )
    kept = Counter({c: n for c, n in counts.items() if c and keys.get(c) not in missing})
    ids.refuse_rounded(kept)
    if declared.is_checked(name):
        ids.refuse_placeholders(kept)
    form = trained.format if trained else None
    if kind == "id" or ids.has_decimals(kept):
        form = "typed"  # so 7.0 is not 7, and no spelling is questioned
    if kind == "name" or (not kind and trained and trained.kind == "name"):
        return ColumnType("name", missing=tuple(sorted(missing)))
    if not form:
        ids.refuse_respelt(dict.fromkeys(map(ids.without_decimals, kept)))
    return ColumnType("id", form, missing=tuple(sorted(missing)))


def _text_type(name: str, nulls: Counter[str], n_rows: int, declared: Declared) -> ColumnType:
    missing = declared.missing_codes(name, lambda key: bool(key) and as_number(key) is None)
    trained = None if declared.trained is None else declared.trained.of_kind("text")
    # A model that was trained on texts as they were typed reads later ones so too.
    is_as_trained = trained is not None and all(column.as_typed for column in trained)
    if is_as_trained or not declared.is_checked(name):
        return ColumnType("text", missing=tuple(sorted(missing)), as_typed=True)
    missing |= {label_key(text) for text, count in nulls.items() if count > max(1, n_rows / 1000)}
    return ColumnType("text", missing=tuple(sorted(missing)))


def _time_type(name: str, dates: Counter[str], first: list[str], declared: Declared) -> ColumnType:
    trained = next(iter(declared.trained.of_kind("time") if declared.trained else ()), None)
    missing = declared.missing_codes(name, lambda key: not re.fullmatch(r"\d+", key))
    as_typed = declared.is_as_typed(name) or bool(trained and trained.as_typed)
    column = partial(ColumnType, "time", missing=tuple(sorted(missing)), as_typed=as_typed)
    if declared.time_format:
        return column(format=declared.time_format)
    if trained and trained.format and fits_format(first, trained.format):
        return column(format=trained.format)
    if not as_typed:
        refuse_half_converted(dates)
    otherwise = trained.day_first if declared.day_first is None and trained else declared.day_first
    return column(day_first=day_comes_first(dates, otherwise))
