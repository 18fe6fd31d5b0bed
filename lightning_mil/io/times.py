"""A column of times as people save them: turn numbers, epoch counts, or dates."""

import re
import warnings
from collections.abc import Collection
from datetime import UTC

import numpy as np
import pandas as pd

from lightning_mil.errors import InputError, first_line
from lightning_mil.io.cells import Table, as_number
from lightning_mil.io.column_types import BadCell, ColumnType
from lightning_mil.io.numbers import number_format, read_number

SHORT_DATE = re.compile(r"(?<![\d/.:-])(\d{1,2})([/.-]) ?(\d{1,2})\2 ?(\d{4}|\d{2})(?![\d:])")
NAMED_MONTH = re.compile(r"(?<![\d:])(\d{1,2})([ /-])([A-Za-z]{3,9})\2(\d{2})(?![\d:])")
CLOCK = r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)? ?(?:[aApP]\.?[mM]\.?)?"
DOTTED_CLOCK = re.compile(r"(?<=[ T])(\d\d?)[.h](\d\d)(?:\.(\d\d))?(?=$| ?[A-Za-z+-])")
HAS_ZONE = re.compile(r"\d:\d\d.*(?:Z|[+-]\d\d(?::?\d\d)?)(?: \d{4})?$|T\d{4,6}(?:Z|[+-]\d+)$")
HAS_YEAR = re.compile(rf"\d{{4}}|{NAMED_MONTH.pattern}|[A-Za-z]{{3}}\.? \d\d?,? '?\d\d(?![\d:])")
# pandas would read GMT+2 as POSIX does, two hours to the west.
BEFORE_OFFSET = re.compile(r"\b(?:GMT|UTC)(?=[+-]\d)| ?\(.*\)$|^\[|\]$", re.IGNORECASE)
ZONE_NAME = re.compile(r"(?<=[\dMm]) ?\b(?![AP]M\b)([A-Z]{1,4}T|UTC|MSK)\b(?=$| \d{4}$)")
# Hours east of UTC. CST and IST, among others, mean several zones.
ZONES = {"EST": -5, "EDT": -4, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7, "BST": 1}
ZONES |= {"UTC": 0, "GMT": 0, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "JST": 9}
EPOCH_SECONDS = (1e8, 1e11)  # 1973 to 5138. Larger counts are of smaller units
ROUNDED_TO, A_DAY = 10_000, 86_400  # seconds. A spreadsheet shows six digits at most
NAME_THE_FORMAT = "Give its pattern with --data.time_format, such as '%y/%m/%d %H:%M'."


def time_cells(table: Table, name: str) -> list[str]:
    return ["" if pd.isna(cell) is True else str(cell).strip() for cell in table.cells(name)]


def short_dates(cells: Collection[str]) -> list[str]:
    """The dates in these cells whose order of day, month and year has to be decided."""
    return [m[0] for cell in cells if (m := SHORT_DATE.search(cell) or NAMED_MONTH.search(cell))]


def day_comes_first(dates: Collection[str], otherwise: bool | None) -> bool | None:
    """Of a column's distinct ``short_dates``. ``otherwise`` decides where they do not."""
    _refuse_year_first(dates, is_settled=otherwise is not None)
    fields = [(int(m[1]), int(m[3]), date) for date in dates if (m := SHORT_DATE.search(date))]
    by_day = [date for first, _, date in fields if first > 12]
    by_month = [date for _, second, date in fields if second > 12]
    if by_day and by_month:
        raise BadCell(by_day[0], f"has the day first, and {by_month[0]!r} the month.")
    if by_day or by_month:
        return bool(by_day)
    if otherwise is None and (unclear := [date for a, b, date in fields if a != b]):
        cause = (
            "may have the day or the month first. Say which with --data.day_first true or false."
        )
        raise BadCell(unclear[0], cause)
    return otherwise


def _refuse_year_first(dates: Collection[str], is_settled: bool) -> None:
    """Of two-digit years. Days vary more than years do, which shows that the year is last."""
    found = [m for date in dates if (m := SHORT_DATE.search(date) or NAMED_MONTH.search(date))]
    could_be = all(
        len(m[1]) == len(m[4]) == 2 and 1 <= int(m[4]) <= 31 and (as_number(m[3]) or 0) <= 12
        for m in found
    )
    n_first, n_last = (len({m[field] for m in found}) for field in (1, 4))
    is_unclear = n_first < n_last or (n_first == n_last > 1 and not is_settled)
    for match in found:
        if int(match[1]) > 31 or (could_be and is_unclear):
            raise BadCell(match[0], f"may have the year first. {NAME_THE_FORMAT}")


def fits_format(cells: Collection[str], pattern: str) -> bool:
    """Whether any of them does."""
    return bool(np.isfinite(_seconds(list(cells), pattern)).any())


def read_times(cells: list[str], column: ColumnType) -> np.ndarray:
    """Seconds since 1970, or the user's own small numbers."""
    codes, distinct = pd.factorize(np.array(cells, dtype=object))
    cells = distinct.tolist()
    if "" in cells:
        raise BadCell(
            "", "is empty. To leave such rows out, give --data.missing '{COLUMN: [CELL]}'."
        )
    if column.format:
        values = _seconds(cells, column.format)
        _refuse(cells, np.isnan(values), f"does not fit --data.time_format {column.format!r}.")
        return np.asarray(values[codes])
    numeric = [cell for cell in cells if re.fullmatch(r"[\d.,eE+\N{MINUS SIGN}-]+", cell)]
    form = number_format([cell for cell in numeric if "," in cell and "." in cell], None)
    form = form or number_format([cell for cell in numeric if as_number(cell) is not None], None)
    numbers = {cell: read_number(cell, form) for cell in numeric if not SHORT_DATE.fullmatch(cell)}
    values = np.array([numbers.get(cell) for cell in cells], dtype=float)
    is_date = ~np.isfinite(values)
    while (is_fine := ~is_date & (values >= EPOCH_SECONDS[1])).any():
        values[is_fine] /= 1000
    if not is_date.any():
        if not column.as_typed:
            _refuse_misleading_numbers(cells, values, np.bincount(codes))
        return np.asarray(values[codes])
    dates = [cell for cell, is_so in zip(cells, is_date, strict=True) if is_so]
    values[is_date], has_zone = _dates(dates, column)
    _refuse(cells, ~is_date & (values < EPOCH_SECONDS[0]), "is a number among dates.")
    if has_zone.any() or not is_date.all():
        _refuse(dates, ~has_zone, "has no time zone, as others there do.")
    return np.asarray(values[codes])


def _refuse(cells: list[str], is_bad: np.ndarray | list[bool], cause: str) -> None:
    if np.any(is_bad):
        raise BadCell(cells[int(np.argmax(is_bad))], cause)


def _refuse_misleading_numbers(cells: list[str], values: np.ndarray, counts: np.ndarray) -> None:
    is_round = (values >= EPOCH_SECONDS[0]) & (values % ROUNDED_TO == 0)
    is_round &= (values % A_DAY != 0).any()
    if 2 * counts[is_round].sum() > counts.sum() and (counts.sum() > 2 or "E" in cells[0]):
        cause = (
            "looks as if a spreadsheet has rounded the time, which loses the order. Export the "
            "column again, as text. If it is exact, give --data.as_typed '[COLUMN]'."
        )
        _refuse(cells, is_round, cause)
    shapes = {
        "a date with the year last": (r"[0-3]?\d[0-3]\d(?:19|20)\d\d", 3),
        "a time of day": (r"(?:[01]?\d|2[0-3])\.[0-5]\d", 15),
    }
    for what, (pattern, fewest) in shapes.items():
        is_so = len(cells) >= fewest and all(re.fullmatch(pattern, cell) for cell in cells)
        cause = f"may be {what}. {NAME_THE_FORMAT} For numbers, give --data.as_typed '[COLUMN]'."
        _refuse(cells, [is_so], cause)


def _dates(cells: list[str], column: ColumnType) -> tuple[np.ndarray, np.ndarray]:
    """Seconds, and which have a zone. The others are taken as UTC."""
    is_clock = [bool(re.fullmatch(CLOCK, cell)) for cell in cells]
    if not (all(is_clock) and column.as_typed):
        cause = (
            "has no date, so different days would be mixed. If all is of one day, give its "
            "pattern with --data.time_format, such as '%H:%M:%S'."
        )
        _refuse(cells, is_clock, cause)
    plain = [
        f"1970-01-01 {cell}" if is_so else _respelt(cell, column.day_first)
        for cell, is_so in zip(cells, is_clock, strict=True)
    ]
    seconds = _seconds(plain, "mixed")
    cause = (
        f"is no number or date. {NAME_THE_FORMAT} If it means no time, name it in --data.missing."
    )
    has_digit = np.array([bool(re.search(r"\d", cell)) for cell in plain])
    _refuse(cells, ~has_digit, cause)  # pandas reads "now" and "today"
    _refuse(cells, [not HAS_YEAR.search(cell) for cell in plain], "has no year.")
    _refuse(cells, np.isnan(seconds), cause)
    return seconds, np.array([bool(HAS_ZONE.search(cell)) for cell in plain])


def _respelt(cell: str, day_first: bool | None) -> str:
    """With what pandas would guess anew for each cell, or not know, written out."""

    def year_first(match: re.Match[str]) -> str:
        day, month = (match[1], match[3]) if day_first else (match[3], match[1])
        century = "" if len(match[4]) == 4 else "20" if int(match[4]) < 69 else "19"
        return f"{century}{match[4]}-{month:0>2}-{day:0>2}"

    def offset(match: re.Match[str]) -> str:
        if match[1] not in ZONES:
            raise BadCell(cell, f"has the zone {match[1]}, which is unclear. Write it like +02:00.")
        return f" {ZONES[match[1]]:+03}00"

    text = SHORT_DATE.sub(year_first, BEFORE_OFFSET.sub("", cell[:100]), count=1)
    text = DOTTED_CLOCK.sub(lambda m: ":".join(filter(None, m.groups())), " ".join(text.split()))
    if re.match(r"\d{4}[/.-](?:1[3-9]|[23]\d)[/.-]", text):  # pandas would swap day and month
        raise BadCell(cell, f"is no number or date. {NAME_THE_FORMAT}")
    return ZONE_NAME.sub(offset, text) if ":" in text else text


def _seconds(cells: list[str], pattern: str) -> np.ndarray:
    try:
        with warnings.catch_warnings(action="ignore"):
            stamps = pd.to_datetime(cells, format=pattern, utc=True, errors="coerce")
    except (ValueError, re.error) as error:
        raise InputError(f"--data.time_format {pattern!r}: {first_line(error)}") from None
    return np.array((stamps - pd.Timestamp(0, tz=UTC).as_unit("s")).total_seconds()).round(6)
