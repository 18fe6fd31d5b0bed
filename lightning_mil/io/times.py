"""A column of times as people save them: turn numbers, epoch counts, or dates."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np
import pandas as pd
from dateutil import parser

from lightning_mil.io.cells import UNCLEAR_MARK, Table, as_number, unclear_number

DAY_AND_MONTH = re.compile(r"(?<![\d/.:-])(\d{1,2})([/.-]) ?(\d{1,2})\2 ?(?:\d{4}|\d{2})(?!\d)")
FULL_DATE = re.compile(r"\d{4}-\d\d-\d\d")
ISO_ZONE = re.compile(r"[T ]\d.*(?:Z|[+-]\d\d(?::?\d\d)?)$")
# dateutil would read GMT+2 as POSIX does, two hours to the west.
BEFORE_OFFSET = re.compile(r"\b(?:GMT|UTC)(?=[+-]\d)| ?\(.*\)$", re.IGNORECASE)
# Hours east of UTC. CST and IST, among others, mean several zones.
ZONES = {"EST": -5, "EDT": -4, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7, "BST": 1}
ZONES |= {"UTC": 0, "GMT": 0, "Z": 0, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "JST": 9}
NO_DATE = datetime(4, 1, 1)
EPOCH_SECONDS = (1e8, 1e11)  # 1973 to 5138. Larger counts are of smaller units


class Times(NamedTuple):
    values: np.ndarray  # seconds since 1970, or the user's own small numbers
    typed: list[str]
    day_first: bool | None


def read_times(table: Table, name: str, rows: np.ndarray, day_first: bool | None) -> Times:
    """Of the rows at these places. ``day_first`` decides where the column itself does not."""
    cells = table.cells(name)
    typed = ["" if pd.isna(cells[row]) is True else str(cells[row]).strip() for row in rows]
    codes, distinct = pd.factorize(np.array(typed, dtype=object))
    try:
        day_first = _day_comes_first(distinct, day_first)
        return Times(_values(distinct.tolist(), day_first)[codes], typed, day_first)
    except _Unreadable as error:
        cell, cause = error.args
        raise table.error(rows[typed.index(cell)], f"{cell[:40]!r} in {name!r} {cause}") from None


class _Unreadable(Exception):
    """Its arguments are a cell and the cause."""


def _day_comes_first(cells: Sequence[str], otherwise: bool | None) -> bool | None:
    dates = [(int(m[1]), int(m[3]), cell) for cell in cells if (m := DAY_AND_MONTH.search(cell))]
    by_day = [cell for first, _, cell in dates if first > 12]
    by_month = [cell for _, second, cell in dates if second > 12]
    if by_day and by_month:
        raise _Unreadable(by_day[0], f"has the day first, and {by_month[0][:40]!r} the month.")
    if by_day or by_month:
        return bool(by_day)
    if otherwise is None and (unclear := [cell for a, b, cell in dates if a != b]):
        cause = (
            "may have the day or the month first. Say which with --data.day_first true or false."
        )
        raise _Unreadable(unclear[0], cause)
    return otherwise


def _values(cells: list[str], day_first: bool | None) -> np.ndarray:
    if "" in cells:
        raise _Unreadable("", "is empty. Every text needs a time.")
    values = np.array([as_number(cell) for cell in cells], dtype=float)
    numbers, dates = np.flatnonzero(np.isfinite(values)), np.flatnonzero(~np.isfinite(values))
    if (place := unclear_number([cells[n] for n in numbers])) is not None:
        raise _Unreadable(cells[numbers[place]], UNCLEAR_MARK)
    while (is_fine := np.isfinite(values) & (values >= EPOCH_SECONDS[1])).any():
        values[is_fine] /= 1000
    if not len(dates):
        return values
    values[dates], has_zone = _dates([cells[n] for n in dates], day_first)
    if len(numbers) and values[numbers].min() < EPOCH_SECONDS[0]:
        raise _Unreadable(cells[numbers[values[numbers].argmin()]], "is a number among dates.")
    if not has_zone.all() and (has_zone.any() or len(numbers)):
        raise _Unreadable(cells[dates[has_zone.argmin()]], "has no time zone, as others there do.")
    if (no_year := values[dates] < -6e10).any() and not no_year.all():
        raise _Unreadable(cells[dates[no_year.argmax()]], "has no date, as others there do.")
    return values


def _dates(cells: list[str], day_first: bool | None) -> tuple[np.ndarray, np.ndarray]:
    """Seconds, and which have a zone. The others are taken as UTC."""
    plain = [cell if FULL_DATE.match(cell) else "" for cell in cells]
    stamps = pd.to_datetime(plain, format="ISO8601", utc=True, errors="coerce")
    seconds = np.array((stamps - pd.Timestamp(0, tz=UTC)).total_seconds())
    has_zone = np.array([bool(ISO_ZONE.search(cell)) for cell in plain])
    for place in np.flatnonzero(np.isnan(seconds)):
        moment = _parsed(cells[place], day_first)
        has_zone[place] = moment.tzinfo is not None
        seconds[place] = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return seconds.round(6), has_zone


def _parsed(cell: str, day_first: bool | None) -> datetime:
    def offset(zone: str | None, seconds: int | None) -> int | None:
        if seconds is None and zone and zone not in ZONES:
            raise _Unreadable(cell, f"has the zone {zone}, which is unclear. Write it like +02:00.")
        return 3600 * ZONES[zone] if seconds is None and zone else seconds

    is_day_first = bool(day_first and DAY_AND_MONTH.search(cell))
    text = BEFORE_OFFSET.sub("", cell[:100])
    try:
        moment: datetime = parser.parse(
            text, default=NO_DATE, dayfirst=is_day_first, tzinfos=offset
        )
    except (ValueError, OverflowError):
        raise _Unreadable(
            cell, "is no number or date. Write dates like 2024-01-31 13:05."
        ) from None
    if moment.year == NO_DATE.year and not re.match(r"\d\d?:\d\d[\d:., apm]*$", text.lower()):
        raise _Unreadable(cell, "has no year.")
    return moment
