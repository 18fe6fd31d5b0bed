"""A column of times as people save them: turn numbers, epoch counts, or dates."""

import re
import warnings
from collections.abc import Collection
from datetime import UTC

import numpy as np
import pandas as pd

from lightning_mil.errors import InputError, first_line
from lightning_mil.tables.cells import Table, as_number
from lightning_mil.tables.column_types import BadCell, ColumnType
from lightning_mil.tables.numbers import number_format, read_number

SHORT_DATE = re.compile(r"(?<![\d/.:-])(\d{1,2})([/.-]) ?(\d{1,2})\2 ?(\d{4}|\d{2})(?![\d:])")
NAMED_MONTH = re.compile(r"(?<![\d:])(\d{1,2})([ /-])([A-Za-z]{3,9})\2(\d{2})(?![\d:])")
# Dates that leave no doubt of their day, as a spreadsheet writes those that it has converted.
PLAIN_DATE = re.compile(
    r"\b\d{4}[/.-](?P<month>\d\d?)[/.-](\d\d?)(?!\d)|(?<![\d:])(\d\d?)[ /-][A-Za-z]{3,9}[ /-]\d+"
    r"|[A-Za-z]{3}\.? (\d\d?),? \d{4}"
)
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
LATEST_DATE = 4.2e9  # seconds, in 2103. A number that would be a later date is rather an id
SAME_MOMENT = 0.999e-3  # seconds. One time, written in two units, differs by less
MANY_DAYS = 20  # more than one month has up to its 12th, or after it
ROUNDED_TO, A_DAY = 10_000, 86_400  # seconds. A spreadsheet shows six digits at most
NAME_THE_FORMAT = "Give its pattern with --data.time_format, such as '%y/%m/%d %H:%M'."


def time_cells(table: Table, name: str) -> list[str]:
    return ["" if pd.isna(cell) is True else str(cell).strip() for cell in table.cells(name)]


def dates_in(cells: Collection[str]) -> list[str]:
    """The dates in these cells, without their times of day."""
    return [m[0] for cell in cells if (m := SHORT_DATE.search(cell) or PLAIN_DATE.search(cell))]


def refuse_half_converted(dates: Collection[str]) -> None:
    """Of ``dates_in`` a column. A spreadsheet that expects the month first swaps it with the day
    where it can, and leaves the dates after the 12th as text. So does one that expects the day.
    """
    short = [(int(m[1]), int(m[3]), d) for d in dates if (m := SHORT_DATE.search(d))]
    left_as_text = [date for first, second, date in short if max(first, second) > 12]
    plain = [m for date in dates if (m := PLAIN_DATE.search(date))]
    days = {m.string: int(m[m.lastindex or 0]) for m in plain}
    swappable = [m.string for m in plain if int(m["month"] or 0) != days[m.string] <= 12]
    all_short_are_late = len(left_as_text) == len(short)
    all_plain_are_early = all(day <= 12 for day in days.values())
    is_divided = (all_short_are_late and (all_plain_are_early or len(short) >= MANY_DAYS)) or (
        all_plain_are_early and len(plain) >= MANY_DAYS
    )
    if is_divided and swappable and left_as_text:
        raise BadCell(
            swappable[0],
            "may have its day and month swapped: a spreadsheet seems to have converted the dates "
            f"up to the 12th, and left others such as {left_as_text[0]!r}. Import the original "
            "column as text. If the dates are right, give --data.as_typed '[COLUMN]'.",
        )


def day_comes_first(dates: Collection[str], otherwise: bool | None) -> bool | None:
    """Of ``dates_in`` a column. ``otherwise`` decides where they do not."""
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
    if not is_date.any():
        values = in_unit(values, _units_of_column(cells, values, column.as_typed))
        if not column.as_typed:
            _refuse_misleading_numbers(cells, values, np.bincount(codes))
        return np.asarray(values[codes])
    values = in_unit(values, _units_by_size(np.where(is_date, 0, values)))
    dates = [cell for cell, is_so in zip(cells, is_date, strict=True) if is_so]
    values[is_date], has_zone = _dates(dates, column)
    _refuse(cells, ~is_date & (values < EPOCH_SECONDS[0]), "is a number among dates.")
    if has_zone.any() or not is_date.all():
        _refuse(dates, ~has_zone, "has no time zone, as others there do.")
    return np.asarray(values[codes])


def is_likely_date(seconds: np.ndarray) -> np.ndarray:
    return np.asarray((seconds >= EPOCH_SECONDS[0]) & (seconds < LATEST_DATE))


def in_unit(numbers: np.ndarray, units: np.ndarray | int) -> np.ndarray:
    """The units 0 to 3 are seconds to nanoseconds. States and runs hold exactly this rounding."""
    for step in range(np.max(units, initial=0)):
        numbers = np.where((units > step) & (numbers > 0), numbers / 1000, numbers)
    return numbers


def _units_by_size(numbers: np.ndarray) -> np.ndarray:
    return np.searchsorted(EPOCH_SECONDS[1] * 1000.0 ** np.arange(10), numbers, side="right")


def _units_of_column(cells: list[str], numbers: np.ndarray, as_typed: bool) -> np.ndarray | int:
    """One for the whole column, unless several units make a likely date of each large number."""
    units = _units_by_size(numbers)
    is_date, is_large = is_likely_date(in_unit(numbers, units)), numbers >= EPOCH_SECONDS[0]
    share_of_dates = pd.Series(is_date[is_large]).groupby(units[is_large]).mean()
    if (share_of_dates >= 2 / 3).sum() > 1:
        if is_date[is_large].all():
            return units
        cause = (
            "is no likely date, in a column that seems to mix units such as seconds and "
            "milliseconds. Name it in --data.missing or, if all the numbers are on one scale, as "
            "ids are, give --data.as_typed '[COLUMN]'."
        )
        _refuse(cells, is_large & ~is_date & (not as_typed), cause)
    return int(units.max(initial=0))


def _refuse(cells: list[str], is_bad: np.ndarray | list[bool], cause: str) -> None:
    if np.any(is_bad):
        raise BadCell(cells[int(np.argmax(is_bad))], cause)


def _refuse_misleading_numbers(cells: list[str], values: np.ndarray, counts: np.ndarray) -> None:
    is_round = (values >= EPOCH_SECONDS[0]) & (values % ROUNDED_TO == 0)
    is_round &= (values % A_DAY != 0).any()
    is_round &= np.array([cell.endswith("0") or not cell.isdecimal() for cell in cells], bool)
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
