"""Lists that were printed into cells, as happens when a table of lists is saved as CSV."""

import ast
import json
import re
import warnings
from typing import Any

import numpy as np

from lightning_mil.tables.cells import Table

LISTS = (list, tuple, np.ndarray)
# A quoted text or a bare value, and the gap before the next where NumPy leaves the comma out.
# The closing quote is optional, or each stray quote would be followed to the cell's end.
ITEM = re.compile(
    r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[\w.+-]+)(\s+(?=['"\w.+-]))?""", re.DOTALL
)


def cells_or_lists(table: Table, name: str) -> list[Any]:
    """A column's cells, as lists if most of them are printed lists."""
    if table.require(name) in table.parsed:
        return table.cells(name)
    cells = [*map(_joined, table.cells(name))]
    n_filled = sum(cell is not None and not (isinstance(cell, str) and not cell) for cell in cells)
    bracketed = [isinstance(cell, str) and cell.strip()[:1] == "[" for cell in cells]
    if 2 * sum(bracketed) <= n_filled:
        return cells
    lists = [
        _parse(cell.strip()) if is_so else None
        for cell, is_so in zip(cells, bracketed, strict=True)
    ]
    if 2 * sum(items is not None for items in lists) <= n_filled:
        return cells
    parsed = [
        [cell] * bool(cell) if items is None else items
        for cell, items in zip(cells, lists, strict=True)
    ]
    odd = [index for index, items in enumerate(lists) if items is None and cells[index]]
    for index in odd:
        if re.match(r"""\s*\[\s*['"\d]""", str(cells[index])):
            raise table.error(index, f"the list in {name!r} is broken, or was cut short.")
    table.notes[f"cells of {name!r} that are no list, each read as one item"] += len(odd)
    for index, items in enumerate(parsed):
        if ... in items:
            cause = f"the list in {name!r} was shortened with ... when it was saved."
            raise table.error(index, f"{cause} Save the table as Parquet or JSON Lines.")
    table.notes["cells read as lists"] += len(cells)
    return parsed


def _joined(cell: Any) -> Any:
    """Telegram saves a text with a link or a bold word as a list of its parts."""
    if not (isinstance(cell, list) and any(isinstance(part, dict) for part in cell)):
        return cell
    parts: list[Any] = [p.get("text") if isinstance(p, dict) and "type" in p else p for p in cell]
    return "".join(parts) if all(isinstance(part, str) for part in parts) else cell


def _parse(cell: str) -> list[Any] | None:
    for parse in (json.loads, _parse_python):
        try:
            with warnings.catch_warnings(action="ignore"):
                value = parse(cell)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        return value if isinstance(value, list) and value != [...] else None
    return None


def _parse_python(cell: str) -> Any:
    """Without the commas, Python would join an array's texts into one."""

    def literal(item: re.Match[str]) -> str:
        return ("None" if item[1] == "nan" else item[1]) + ("," if item[2] else "")

    return ast.literal_eval(ITEM.sub(literal, cell))
