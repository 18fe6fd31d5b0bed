"""Tables that are rows under a header: CSV, TSV and spreadsheets."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from lightning_mil.errors import InputError, NoTexts
from lightning_mil.tables.cells import LONGEST_TEXT, Table, as_text, fold_name

SEPARATORS = ",\t;|"
LINES_TO_SEARCH = 50
QUOTED_NAMES = re.compile(r'"[^"]+"( "[^"]+")+\s*')  # as R's write.table separates them
STATED_SEPARATOR = re.compile(r'"?sep=([^\r\n"])"?[,;\t]*(?:\r\n?|\n)', re.IGNORECASE)  # Excel's
# Stands in for a carriage return that is part of a text. No decoded file can hold it.
LONE_RETURN = "\udc0d"

Row = Sequence[Any]


def read_delimited(
    source: str, text: str, expected: Sequence[str], header: bool, text_column: str | None = None
) -> Table:
    """Read with the separator under which some early line names the most expected columns."""
    csv.field_size_limit(max(csv.field_size_limit(), 20 * LONGEST_TEXT))
    first_ending = re.search(r"\r\n?|\n", text)
    if first_ending and first_ending[0] != "\r":
        text = re.sub(r"\r(?!\r?\n|\Z)", LONE_RETURN, text)  # pandas writes these unquoted
    if stated := STATED_SEPARATOR.match(text):
        text = text[stated.end() :]  # a spreadsheet does not show that line as a row
    head = list(islice(io.StringIO(text[: 1 << 20], newline=""), LINES_TO_SEARCH))
    separator = max(SEPARATORS, key=lambda mark: _header_fit(head, mark, expected, header))
    separator = " " if head and QUOTED_NAMES.fullmatch(head[0]) else separator
    separator = stated[1] if stated else separator
    # Spaces after separators are layout only if the header has them too. Else they are text.
    top = max(head, key=lambda line: _n_named(line.split(separator), expected), default="")
    rows = _parse(source, text, separator, 0 < top.count(separator) == top.count(f"{separator} "))
    if LONE_RETURN in text:
        rows = [[cell.replace(LONE_RETURN, "\r") for cell in row] for row in rows]
    return table_from_rows(source, rows, expected, header, text_column)


def _header_fit(
    head: list[str], mark: str, expected: Sequence[str], header: bool
) -> tuple[int, ...]:
    rows = [next(csv.reader([line], delimiter=mark), []) for line in head if line.strip()]
    named = most_named(rows, expected) if header else 0
    width, count = (Counter(map(len, rows)).most_common(1) or [(0, 0)])[0]
    return named, count * (width > 1), len(rows[0]) if rows else 0


def most_named(rows: Iterable[Row], expected: Sequence[str]) -> int:
    """The most expected columns that one of the first rows names."""
    return max((_n_named(row, expected) for row in islice(rows, LINES_TO_SEARCH)), default=0)


def _n_named(row: Row, expected: Sequence[str]) -> int:
    return len({fold_name(as_text(cell)) for cell in row} & set(map(fold_name, expected)))


def _parse(source: str, text: str, separator: str, spaced: bool) -> list[list[str]]:
    def reader(**dialect: Any) -> Iterator[list[str]]:
        return csv.reader(io.StringIO(text, newline=""), delimiter=separator, **dialect)

    rows: list[list[str]] = []
    problem = None
    try:
        rows.extend(reader(strict=True, skipinitialspace=spaced))
    except csv.Error as error:
        problem = error
    if separator in "\t|":
        # Such files are often written with no quoting, and then a quote is just a character.
        plain = list(reader(quoting=csv.QUOTE_NONE))
        even = len({len(row) for row in plain if row}) == 1
        if even and (problem or len(plain) > len(rows)):
            return plain
    if problem and '\\"' in text:  # as R's write.table writes a quote
        return _parse(source, text.replace('\\"', '""'), separator, spaced)
    if problem:
        raise InputError(
            f"{source}, row {len(rows) + 1}: a quote is out of place ({problem}). "
            'Inside a quoted text, write a quote as "".'
        )
    return rows


def table_from_rows(
    source: str,
    rows: Iterable[Row],
    expected: Sequence[str],
    header: bool,
    text_column: str | None = None,
) -> Table:
    """Find the header among the first rows, and check each row below against it."""
    numbered = list(enumerate(rows, 1))
    filled = [(n, row) for n, row in numbered if any(as_text(cell).strip() for cell in row)]
    if not filled:
        raise NoTexts(f"{source} is empty.")
    notes = Counter({"empty rows skipped": len(numbered) - len(filled)})
    names = [f"c{number}" for number in range(1, len(filled[0][1]) + 1)]
    if header:
        fits = [_n_named(row, expected) for _, row in filled[:LINES_TO_SEARCH]]
        if not any(fits):  # the widest row makes the best suggestions
            fits = [sum(as_text(cell) != "" for cell in row) for _, row in filled[:3]]
        top = fits.index(max(fits))
        names = [as_text(cell).strip() for cell in filled[top][1]]
        body = [(n, row) for n, row in filled[top + 1 :] if row != filled[top][1]]
        notes["rows above the header skipped"] = top
        notes["repeated headers skipped"] = len(filled) - top - 1 - len(body)
        filled = _without_survey_headers(names, body)
        notes["further headers of a survey skipped"] = len(body) - len(filled)
        if _has_row_names(source, names, [row for _, row in filled], text_column):
            names, notes["row names skipped"] = ["", *names], len(filled)
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if _n_named(repeated, expected):
        raise InputError(f"{source}: the header names a column twice: {repeated}.")
    width = max((place for place, name in enumerate(names, 1) if name), default=0)
    for number, row in filled:
        if len(row) < width or any(as_text(cell).strip() for cell in row[len(names) :]):
            raise InputError(
                f"{source}, row {number}: {len(row)} cells where the first row has {len(names)}. "
                "A text that holds the separator or a line break needs quotes round it."
            )
    columns = {name: [row[place] for _, row in filled] for place, name in enumerate(names) if name}
    return Table(source, columns, [number for number, _ in filled], notes)


def _without_survey_headers(names: list[str], body: list[tuple[int, Row]]) -> list[tuple[int, Row]]:
    """Qualtrics puts the questions under the header, and under those its ids for them."""

    def has_ids(row: Row) -> bool:
        return any(as_text(cell).startswith(('{"ImportId"', "{'ImportId'")) for cell in row)

    def repeats_names(row: Row) -> bool:  # its Excel files have no row of ids
        pairs = {(name.lower(), as_text(cell)) for name, cell in zip(names, row, strict=False)}
        return bool(pairs & {("responseid", "Response ID"), ("startdate", "Start Date")})

    top = [row for _, row in body[:2]]
    n_headers = max(
        (n for n, row in enumerate(top, 1) if has_ids(row) or repeats_names(row)), default=0
    )
    return [(number, row) for number, row in body if row not in top[:n_headers]]


def _has_row_names(source: str, names: list[str], rows: list[Row], text_column: str | None) -> bool:
    """R's write.table starts each row with a name of its own, and gives those no header."""
    if not rows or any(len(row) != len(names) + 1 for row in rows):
        return False
    firsts = [as_text(row[0]) for row in rows]
    if len(set(firsts)) < len(rows):
        return False
    # If not, each row ends in a separator or has one too many. Where the texts lie tells which.
    folded = list(map(fold_name, names))
    place = folded.index(fold_name(text_column)) if fold_name(text_column) in folded else None
    here, there = (place is not None and _holds_texts(rows, place + shift) for shift in (0, 1))
    is_counted = len(rows) > 1 and all(map(str.isdigit, firsts))
    if any(as_text(row[-1]).strip() for row in rows):
        return len(rows) > 2 and (there or place is None) and (is_counted or not here)
    if here == there and is_counted:
        raise InputError(
            f"{source}: each row has one cell more than the header, and it may be a row name or "
            "an empty last cell. Give the header a name for it."
        )
    return there and not here


def _holds_texts(rows: list[Row], place: int) -> bool:
    cells = [as_text(row[place]).strip() for row in rows[:1000]]
    wordy = {cell for cell in cells if " " in cell or not cell.isascii()}
    return 2 * len(wordy) > len(cells)
