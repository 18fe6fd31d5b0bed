"""Ids as people save them: rounded, respelt, or standing for nobody."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence

from lightning_mil.tables.column_types import BadCell
from lightning_mil.tables.labels import label_key
from lightning_mil.tables.numbers import SURE_MARK, is_mark

DELETED = {"[deleted]", "[removed]", "[unknown]", "deleted user", "deleted account"}
PERHAPS_NOBODY = {"deleted", "anonymous", "unknown", "undefined", "-1", "-99", "-999"}
LONGEST_PLACEHOLDER = 20  # characters
SCIENTIFIC = re.compile(r"\d(?:[.,](\d+))?[eE]\+(\d\d)")
WHOLE_DECIMAL = re.compile(r"(-?\d+)[.,]0{1,2}", re.ASCII)
DECIMAL = re.compile(r"\d+[.,]\d+", re.ASCII)
GROUPED = re.compile(r"[1-9]\d{0,2}(?:[., \xa0\u202f]\d{3})+", re.ASCII)
EXCELS_DIGITS = 15


def is_surely_nobody(key: str) -> bool:
    return key in DELETED or bool(SURE_MARK.fullmatch(key))


def may_be_nobody(key: str) -> bool:
    return is_surely_nobody(key) or key in PERHAPS_NOBODY or (is_mark(key) and key != "nat")


def id_key(cell: str) -> str:
    """What the spellings of one id share: Ann and @ann; 7, 007 and 7.0; or 1000 and 1,000."""
    if GROUPED.fullmatch(cell):
        return re.sub(r"\D", "", cell)
    if whole := re.fullmatch(r"0*(\d+?)(?:[.,]0+)?", cell, re.ASCII):
        return whole[1]
    return " ".join(unicodedata.normalize("NFC", cell).casefold().removeprefix("@").split())


def without_decimals(cell: str) -> str:
    """pandas writes 5000 as 5000.0 once the column has an empty cell."""
    return whole[1] if (whole := WHOLE_DECIMAL.fullmatch(cell)) else cell


def has_decimals(cells: Collection[str]) -> bool:
    """Whether the decimals are part of the ids, as in 12.1 for a person's first wave."""
    decimals = filter(DECIMAL.fullmatch, cells)
    return not all(WHOLE_DECIMAL.fullmatch(cell) or GROUPED.fullmatch(cell) for cell in decimals)


def refuse_rounded(cells: Collection[str]) -> None:
    short = [
        m for cell in cells if (m := SCIENTIFIC.fullmatch(cell)) and len(m[1] or "") < int(m[2])
    ]
    # R writes an exact 100000 as 1e+05.
    rounded = [m[0] for m in short if int(m[2]) > 10 or 2 * len(short) > len(cells)]
    long = [cell for cell in cells if cell.isdigit() and len(cell) > EXCELS_DIGITS]
    tails = "".join(cell[EXCELS_DIGITS:] for cell in long)
    if len(tails) >= 4 and len(long) > 1 and not tails.strip("0"):
        rounded += long
    if rounded:
        raise BadCell(
            rounded[0],
            "looks as if a spreadsheet has rounded the id, so different people may share it. "
            "Export the column again, as text. If it is exact, give --data.as_typed '[COLUMN]'.",
        )


def refuse_placeholders(counts: Counter[str]) -> None:
    n_initials = sum(len(cell) == 2 and cell.isalpha() for cell in counts)
    for cell, count in counts.items():
        is_candidate = count > 1 and len(cell) <= LONGEST_PLACEHOLDER
        if is_candidate and may_be_nobody(label_key(cell)) and (cell != "NA" or n_initials < 3):
            raise BadCell(
                cell,
                f"may stand for nobody, and would make its {count:,} rows one person's. Leave them "
                "out with --data.missing '{COLUMN: [CELL]}' or, if it is an id, give "
                "--data.as_typed '[COLUMN]'.",
            )


def refuse_respelt(cells: Collection[str]) -> None:
    first, pairs = dict[str, str](), []
    for cell in cells:
        if (other := first.setdefault(id_key(cell), cell)) != cell:
            pairs.append((cell, other))
    # A lost leading zero would show in many ids, so a single 007 beside 7 is another id.
    if len(pairs) > 1 or (pairs and not (pairs[0][0] + pairs[0][1]).isdigit()):
        raise BadCell(pairs[0][0], respelling(pairs[0][1]))


def respelling(other: str) -> str:
    return (
        f"differs from {other[:40]!r} only in spelling. Give --data.types '{{COLUMN: name}}' if "
        "such ids are one person's, or '{COLUMN: id}' if not."
    )


def matching(ids: Sequence[str], others: Sequence[str]) -> dict[str, str]:
    """For each of ``others`` that is none of ``ids``: the one id that it spells in another way."""
    unmatched, spelt = _sole_spellings(ids, set(others)), _sole_spellings(others, set(ids))
    return {spelt[key]: unmatched[key] for key in unmatched.keys() & spelt.keys()}


def _sole_spellings(cells: Sequence[str], left_out: set[str]) -> dict[str, str]:
    keys = {cell: id_key(cell) for cell in cells}
    n_spellings = Counter(keys.values())
    return {key: c for c, key in keys.items() if n_spellings[key] == 1 and c not in left_out}
