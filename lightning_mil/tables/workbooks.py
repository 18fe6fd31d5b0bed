"""Excel files."""

import io
import re
from collections.abc import Iterable, Sequence
from typing import IO, Any

import openpyxl
import pandas as pd

from lightning_mil.errors import InputError, suggest
from lightning_mil.tables.cells import Table
from lightning_mil.tables.delimited import most_named, table_from_rows
from lightning_mil.tables.notices import listed

MERGED = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
MOST_ROWS, LONGEST_CELL = 1_048_575, 32_767  # of a sheet under its header; characters
# What XML cannot hold or would change, and text that would be read as an escape.
NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")


def read_workbook(
    source: str, data: bytes, expected: Sequence[str], header: bool, name: str | None
) -> Table:
    """The named sheet, or that with the most expected columns. A merged cell fills its rows."""
    with io.BytesIO(data) as file:
        sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
        for sheet in sheets:
            sheet.reset_dimensions()  # some writers state them wrongly
        sheet = _chosen(source, sheets, expected, name)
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
    table = table_from_rows(source, rows, expected, header)
    table.notes[f"sheets besides {sheet.title!r}, not read"] = len(sheets) - 1
    return table


def _chosen(source: str, sheets: list[Any], expected: Sequence[str], name: str | None) -> Any:
    by_title = {sheet.title: sheet for sheet in sheets}
    if name:
        if name not in by_title:
            raise InputError(f"{source} has no sheet {name!r}. {suggest(name, by_title)}")
        return by_title[name]
    fits = {title: most_named(sheet.values, expected) for title, sheet in by_title.items()}
    best = [title for title, fit in fits.items() if fit == max(fits.values())]
    if len(best) > 1 and fits[best[0]] > 1:
        raise InputError(
            f"{source}: the sheets {listed(best)} all have your columns. Choose one with "
            "--data.sheet or, to read them all, save each as a file in one folder."
        )
    return by_title[best[0]]


def _unescape(cell: Any) -> Any:
    return openpyxl.utils.escape.unescape(cell) if isinstance(cell, str) else cell


def write_workbook(file: IO[bytes], parts: Iterable[pd.DataFrame]) -> None:
    """One sheet. Each text is stored as text, so no id is rounded and no formula runs."""
    tables, advice = [], "Write a .csv or .parquet file."
    for table in parts:
        tables.append(table)
        if sum(map(len, tables)) > MOST_ROWS:
            raise InputError(f"An .xlsx file holds at most {MOST_ROWS:,} rows. {advice}")
    whole = pd.concat(tables).astype(object)
    rows = [[*whole.columns], *whole.where(whole.notna(), None).to_numpy()]
    if any(isinstance(cell, str) and len(cell) > LONGEST_CELL for row in rows for cell in row):
        raise InputError(f"A cell of .xlsx holds at most {LONGEST_CELL:,} characters. {advice}")
    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet()
    for row in rows:
        sheet.append([_text_cell(sheet, cell) if isinstance(cell, str) else cell for cell in row])
    with io.BytesIO() as saved:  # a compressed file cannot seek
        workbook.save(saved)
        file.write(saved.getvalue())


def _text_cell(sheet: Any, text: str) -> Any:
    if not text:
        return None
    cell = openpyxl.cell.WriteOnlyCell(sheet, "")
    # The public setter would take "=1+1" for a formula and "#N/A" for an error.
    cell._value = NEEDS_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", text)
    cell.quotePrefix = True  # it stays text when it is edited
    return cell
