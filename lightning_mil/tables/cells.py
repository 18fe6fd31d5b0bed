"""A table of cells as the user typed them, and the reading of single cells."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_mil.errors import InputError, suggest

LONGEST_TEXT = 5_000_000  # characters
NUMBER = re.compile(r"[+-]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:[eE][+-]?\d{1,3})?", re.ASCII)
NO_NUMBER = {"na", "n/a", "#n/a", "nan", "null", "none"}
TRUTH_VALUES = {"true": "1", "false": "0"}


def fold_name(name: object) -> str:
    """A column's name, whatever its case, its spacing, or the underscores in it."""
    return " ".join(str(name).replace("_", " ").split()).casefold()


def as_text(cell: Any) -> str:
    """A cell as typed. A missing one is empty."""
    if isinstance(cell, str):
        return cell
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if isinstance(cell, bytes):
        return cell.decode(errors="replace")
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell)


def as_number(text: str) -> float | None:
    """The number in a cell, with a decimal point or comma."""
    text = text.strip().replace("\N{MINUS SIGN}", "-")
    return float(text.replace(",", ".")) if NUMBER.fullmatch(text) else None


class LazyColumns(dict[str, Any]):
    """Gathers a column only when it is used."""

    def __init__(self, names: Iterable[str], gather: Callable[[str], Any]) -> None:
        super().__init__(dict.fromkeys(names))
        self.gather = gather

    def __getitem__(self, name: str) -> Any:
        if super().__getitem__(name) is None:
            self[name] = self.gather(name)
        return super().__getitem__(name)


def _inside(cell: Any, path: Sequence[str]) -> Any:
    """What a dotted name means in a nested cell. In a list, it means that of each item."""
    if isinstance(cell, list | np.ndarray) and path:
        return [found for item in cell if (found := _inside(item, path)) is not None] or None
    if isinstance(cell, dict) and path:
        alike = (key for key in cell if fold_name(key) == fold_name(path[0]))
        return _inside(cell.get(path[0] if path[0] in cell else next(alike, None)), path[1:])
    return None if path else cell


@dataclass
class Table:
    """Columns of cells, each row's number in its file, and counts of what reading did."""

    source: str
    columns: dict[str, Any]  # lists or Arrow arrays
    rows: Sequence[int]
    notes: Counter[str] = field(default_factory=Counter)
    files: Sequence[str] = ()  # each row's, if there are several
    lacking: dict[str, str] = field(default_factory=dict)  # columns, and a file without each
    value_labels: dict[str, dict[Any, str]] = field(default_factory=dict)  # as Stata has them
    named_split: bool = False  # whether the column "split" comes from the files' names
    dropped: set[int] = field(default_factory=set)  # the places of rows that give no instance
    emptied: dict[str, list[str]] = field(default_factory=dict)  # cells taken as missing, or ""

    def find(self, name: str) -> str | None:
        """The table's own spelling of a column's name."""
        if name in self.columns:
            return name
        matches = [column for column in self.columns if fold_name(column) == fold_name(name)]
        if len(matches) > 1:
            raise InputError(f"{self.source}: {name!r} could be any of the columns {matches}.")
        head, *path = name.split(".")
        if not matches and path and (parent := self.find(head)):
            cells = [_inside(cell, path) for cell in self.cells(parent)]
            if any(cell is not None for cell in cells):
                self.columns[name] = cells
                return name
        return matches[0] if matches else None

    def require(self, *names: str) -> str:
        """The first of these columns that exists."""
        for name in names:
            if (found := self.find(name)) is not None:
                if found in self.lacking:
                    cause = f"{self.lacking[found]} has no column {name!r}"
                    raise InputError(f"{cause}, as other files of {self.source} do.")
                return found
        hint = suggest(names[0], self.columns)
        raise InputError(f"{self.source} has no column {names[0]!r}. {hint}")

    def error(self, index: int, cause: str) -> InputError:
        return InputError(f"{self.place(index)}: {cause}")

    def place(self, index: int) -> str:
        return f"{self.files[index] if self.files else self.source}, row {self.rows[index]}"

    def cells(self, name: str) -> list[Any]:
        column = self.columns[self.require(name)]
        return column if isinstance(column, list) else column.to_pylist()

    def names(self, name: str) -> list[str]:
        """A column of ids or labels, without the spaces round them."""
        names = []
        for index, cell in enumerate(self.cells(name)):
            if isinstance(cell, list | dict | tuple | np.ndarray):
                raise self.error(index, f"{name!r} holds a list or object, not a single value.")
            if isinstance(cell, float) and abs(cell) >= 1e15:
                cause = f"{name!r} is stored as the number {cell}, which has lost digits."
                raise self.error(index, f"{cause} Save the column as text.")
            names.append(self.mend(as_text(cell).strip()))
        return names

    def drop(self, places: Iterable[int], why: str) -> None:
        new = set(places) - self.dropped
        self.dropped |= new
        self.notes[why] += len(new)

    def stored_numbers(self, name: str) -> np.ndarray | None:
        """The column, if the file itself stores it as numbers."""
        column = self.columns[self.require(name)]
        kind = getattr(column, "type", pa.null())
        if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
            return np.asarray(column.cast(pa.float64(), safe=False))
        return None

    def numbers(self, name: str) -> np.ndarray:
        """A column in which every cell must be a finite number."""
        if (values := self.stored_numbers(name)) is None:
            texts = (TRUTH_VALUES.get(t.lower(), t) for t in map(as_text, self.cells(name)))
            values = np.array([*map(as_number, texts)], dtype=float)
        if not np.isfinite(values).all():
            index = int(np.argmin(np.isfinite(values)))
            cell = as_text(self.cells(name)[index])[:40]
            raise self.error(index, f"{name!r} must be a number, not {cell!r}.")
        return values

    def mend(self, text: str) -> str:
        """Replace halves of characters, which JSON allows and no encoder or file format does."""
        if text.isascii():
            return text
        whole = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        if whole != text:
            self.notes["cells with half a character, which was replaced"] += 1
        return whole
