"""Numbers as people write them, and what they write for no number."""

import re
from collections.abc import Collection

import numpy as np

from lightning_mil.tables.cells import NO_NUMBER, as_number
from lightning_mil.tables.column_types import BadCell

POINT, COMMA = "1,234.5", "1.234,5"
THOUSANDS_OR_DECIMALS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
GROUPED = {
    POINT: re.compile(r"[+-]?[1-9]\d{0,2}(?:(?:,\d\d)*(?:,\d{3})+|(?:[ ']\d{3})+)(?:\.\d*)?"),
    COMMA: re.compile(r"[+-]?[1-9]\d{0,2}(?:(?:\.\d{3})+|(?:[ ']\d{3})+)(?:,\d*)?"),
}
PLAIN_SIGNS = str.maketrans("\N{MINUS SIGN}\xa0\u202f\u2009\u2019", "-   '")
CURRENCY = "$\xa3\u20ac\xa5\u20b9"
# A number, and the words or signs round it.
AFFIXED = re.compile(
    r"([^\d.,]*?)([+-]?[\d.,](?:[\d.,' ]*\d)?(?:[eE][+-]?\d{1,3})?)(\D*)", re.ASCII
)
ABOVE, BELOW = (
    r">|over|above|(?:more|older|greater) than",
    r"<|under|below|(?:less|younger|fewer) than",
)
AT_A_BOUND = r"[<>]=|[\u2264\u2265]|at least|at most|up to"
OPEN_END = (
    r"(?:years? )?(?:\+|plus|(?:or|and) (?:more|less|fewer|older|younger|over|under|above|up))"
)
NAME_OF_STEP = r"[-=:(\u2013] ?[^\W\d].*"  # as in 10 - Extremely

# What databases and statistics packages write for a missing value, as ``label_key`` gives it.
SURE_MARK = re.compile(
    r"\\n|\.[a-z_]?|<na>|<null>|\(null\)|#null!|#div/0!|#value!|#n/a|#ref!|#num!"
)
LIKELY_MARK = re.compile(r"nat|\?|[-\u2013\u2014]+|missing|n\.a\.")
NO_ANSWER = re.compile(
    r"refus|don.?t know|do not know|no answer|not (?:applicable|asked|answered)|missing|skipped",
    re.IGNORECASE,
)
NINES = [10**digits - 1 for digits in range(2, 10)]
CODES = [9, 66, 77, 88, 666, 777, 888, 7777, 8888, *(n - less for n in NINES for less in range(3))]


def is_mark(key: str) -> bool:
    """Whether it means no value, among numbers."""
    return key in NO_NUMBER or bool(SURE_MARK.fullmatch(key) or LIKELY_MARK.fullmatch(key))


def _parts(cell: str) -> tuple[str, str, str] | None:
    """What stands before the digits, those with their sign, and what follows."""
    cell = re.sub(r"^\((.*\d.*)\)$", r"-\1", cell.translate(PLAIN_SIGNS).strip())  # as in accounts
    cell = re.sub(rf"^([+-])([{CURRENCY}]) ?", r"\2\1", cell)
    match = AFFIXED.fullmatch(cell) if len(cell) < 100 else None
    return (match[1].strip().lower(), match[2], match[3].strip().lower()) if match else None


def number_format(cells: Collection[str], otherwise: str | None) -> str | None:
    """Which mark is decimal, where cells have more than a plain decimal point."""
    digits = {
        cell: parts[1] for cell in cells if "," in cell or "." in cell if (parts := _parts(cell))
    }
    doubtful = [cell for cell, number in digits.items() if THOUSANDS_OR_DECIMALS.fullmatch(number)]
    shown: dict[str, str] = {}
    has_plain_point = False
    for cell in digits.keys() - set(doubtful):
        fits = [form for form, pattern in GROUPED.items() if pattern.fullmatch(digits[cell])]
        if as_number(digits[cell]) is not None:
            has_plain_point |= "." in digits[cell]
        elif len(fits) == 1:
            shown[fits[0]] = min(cell, shown.get(fits[0], cell))
    if len(shown) > 1:
        raise BadCell(shown[COMMA], f"has a decimal comma, and {shown[POINT]!r} a decimal point.")
    if shown:
        return next(iter(shown))
    with_comma = [cell for cell in digits if "," in digits[cell]]
    has_plain_comma = any(as_number(digits[c]) is not None for c in set(with_comma) - set(doubtful))
    if has_plain_comma:  # which puts 1.234 in doubt
        unclear = [cell for cell in doubtful if "." in digits[cell] and otherwise != COMMA]
        found: str | None = COMMA
    elif with_comma:
        is_english = any(sign in with_comma[0] for sign in "$\xa3")
        found = (
            POINT if is_english else None if has_plain_point and otherwise == COMMA else otherwise
        )
        unclear = [] if found else with_comma
    elif has_plain_point or otherwise:
        return otherwise if otherwise == POINT or not has_plain_point else None
    else:  # 950 beside 1.250 and 12.400 is how German writes whole numbers
        has_hundreds = any(re.fullmatch(r"[1-9]\d\d", cell) for cell in cells)
        found, unclear = None, doubtful if has_hundreds and len(doubtful) > 2 else []
    if unclear:
        raise BadCell(
            unclear[0],
            f"may have a decimal {'comma' if ',' in unclear[0] else 'point'} or a thousands "
            "separator. Say which with --data.types: "
            "'{COLUMN: number}' for 1,234.5, or '{COLUMN: decimal_comma}' for 1.234,5.",
        )
    return found


def unit_of(cell: str) -> str:
    """Such as $, % or years. Empty for a bare number, a bound, or no number."""
    before, _, after = _parts(cell) or ("", "", "")
    if before and before in CURRENCY:
        return before + after
    is_unit = re.fullmatch(rf"[%{CURRENCY}]|[a-z]+", after) and not re.fullmatch(OPEN_END, after)
    return after if is_unit and not before else ""


def read_number(cell: str, form: str | None) -> float | None:
    """A top code such as 65+ is its bound, and >65 the next whole number. A unit is dropped."""
    if form is None and (plain := as_number(cell)) is not None:
        return plain
    if not (parts := _parts(cell)):
        return None
    before, digits, after = parts
    if GROUPED[form or POINT].fullmatch(digits):
        digits = re.sub(r"[. ']" if form == COMMA else r"[, ']", "", digits)
    if (number := as_number(digits)) is None or unit_of(cell):
        return number
    before = before.rstrip(f" {CURRENCY}")
    if not before:
        return number if re.fullmatch(f"|{OPEN_END}|{NAME_OF_STEP}", after) else None
    steps = {ABOVE: number.is_integer(), BELOW: -number.is_integer(), AT_A_BOUND: 0}
    found = (number + step for words, step in steps.items() if re.fullmatch(words, before))
    return next(found, None) if after in ("", "years", "%") else None


def suspect_codes(values: np.ndarray, counts: np.ndarray) -> list[float]:
    """Usual codes for no answer that lie apart from the other distinct values, or pile up."""
    is_code = np.isin(np.abs(values), CODES) | np.isin(values, (-1, -7, -8))
    if len(rest := values[~is_code]) < 2:
        return []
    low, high, median_count = rest.min(), rest.max(), np.median(counts[~is_code])
    found = []
    for code, count in zip(values[is_code].tolist(), counts[is_code], strict=True):
        gap, is_nines = max(low - code, code - high), abs(code) in NINES
        is_alone = not ((values != code) & (np.abs(values - code) <= 1) & ~is_code).any()
        if (
            # Counts have long tails, so one 9 or 77 far above the rest may well be real.
            (gap > high - low and (is_nines or code < 0 or count > 1 or len(rest) <= 11))
            or (code < 0 <= low and (low - code >= 2 or high >= 7) and (is_alone or code == -1))
            or (code == 9 and low >= 0 and high <= 7 and count > 1 and not (rest % 1).any())
            or (is_nines and count > 2 and gap > (high - low) / 10)
            or (is_nines and code != 99 and count > 4 * median_count + 2 and is_alone)
        ):
            found.append(float(code))
    return found
