"""Excel files."""

import io
import re
from collections.abc import Sequence
from typing import Any

import openpyxl

from lightning_mil.errors import InputError, suggest
from lightning_mil.io.cells import Table
from lightning_mil.io.delimited import most_named, table_from_rows
from lightning_mil.io.notices import listed

MERGED = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')


def read_workbook(
    source: str, data: bytes, wanted: Sequence[str], header: bool, name: str | None
) -> Table:
    """The named sheet, or that with the most wanted columns. A merged cell fills its rows."""
    with io.BytesIO(data) as file:
        sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
        for sheet in sheets:
            sheet.reset_dimensions()  # some writers state them wrongly
        sheet = _chosen(source, sheets, wanted, name)
        rows = [list(row) for row in sheet.values]
        with sheet._get_source() as xml:  # read-only sheets do not give their merged ranges
            merged = MERGED.findall(xml.read())
    width = max(map(len, rows), default=0)
    for row in rows:
        row[:] = [_unescape(cell) for cell in row] + [None] * (width - len(row)) if row else []
    for cells in merged:
        column, top, _, bottom = openpyxl.utils.range_boundaries(cells.decode())
        first, *below = rows[top - 1 : bottom] or [[]]
        for row in below:
            if column <= len(first) and any(cell is not None for cell in row):
                row[column - 1] = first[column - 1]
    table = table_from_rows(source, rows, wanted, header)
    table.notes[f"sheets besides {sheet.title!r}, not read"] = len(sheets) - 1
    return table


def _chosen(source: str, sheets: list[Any], wanted: Sequence[str], name: str | None) -> Any:
    by_title = {sheet.title: sheet for sheet in sheets}
    if name:
        if name not in by_title:
            raise InputError(f"{source} has no sheet {name!r}. {suggest(name, by_title)}")
        return by_title[name]
    fits = {title: most_named(sheet.values, wanted) for title, sheet in by_title.items()}
    best = [title for title, fit in fits.items() if fit == max(fits.values())]
    if len(best) > 1 and fits[best[0]] > 1:
        raise InputError(
            f"{source}: the sheets {listed(best)} all have your columns. Choose one with "
            "--data.sheet or, to read them all, save each as a file in one folder."
        )
    return by_title[best[0]]


def _unescape(cell: Any) -> Any:
    return openpyxl.utils.escape.unescape(cell) if isinstance(cell, str) else cell
