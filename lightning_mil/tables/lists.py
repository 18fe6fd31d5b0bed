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
    cells = [*map(_joined, table.cells(name))]
    n_filled = sum(cell is not None and not (isinstance(cell, str) and not cell) for cell in cells)
    printed = {
        index: cell.strip()
        for index, cell in enumerate(cells)
        if isinstance(cell, str) and cell.strip()[:1] == "["
    }
    if 2 * len(printed) <= n_filled:
        return cells
    lists = {index: items for index, cell in printed.items() if (items := _parse(cell)) is not None}
    if 2 * len(lists) <= n_filled:
        return cells
    odd = [index for index, cell in enumerate(cells) if index not in lists and cell]
    for index in odd:
        if re.match(r"""\s*\[\s*['"\d]""", str(cells[index])):
            raise table.error(index, f"the list in {name!r} is broken, or was cut short.")
    table.notes[f"cells of {name!r} that are no list, each read as one item"] += len(odd)
    for index, items in lists.items():
        if ... in items:
            cause = f"the list in {name!r} was shortened with ... when it was saved."
            raise table.error(index, f"{cause} Save the table as Parquet or JSON Lines.")
    table.notes["cells read as lists"] += len(cells)
    return [lists.get(index, [cell] * bool(cell)) for index, cell in enumerate(cells)]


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
