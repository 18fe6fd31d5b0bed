"""Marks for what is missing, and signs that a table was spoilt before it came here."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from lightning_mil.data.assembly import Columns, as_list
from lightning_mil.io.cells import NO_NUMBER, Table, as_number, as_text
from lightning_mil.io.labels import label_key
from lightning_mil.io.notices import listed, notice

# What databases and statistics packages write for a missing value.
MARK = re.compile(r"\\n|\.[a-z_]?|<na>|<null>|\(null\)|#null!|#div/0!|#value!|nat|\?|-+|missing")
CODES = {1, 7, 8, 9, 66, 77, 88, 97, 98, 99, 888, 997, 998, 999, 9998, 9999, 99999}
NOBODY = {"[deleted]", "[removed]", "[unknown]", "deleted user", "deleted", "anonymous", "unknown"}
NO_TEXT = {"[deleted]", "[removed]", "<media omitted>", "this message was deleted"}
PRINTED_NULLS = {"nan", "NaN", "NULL", "\\N", "<NA>", "#N/A", "#NAME?"}
ROUNDED = re.compile(r"\d(?:[.,](\d+))?[eE]\+(\d\d)")
# UTF-8 that was read as Latin-1 or cp1252.
MISREAD = re.compile(
    "[\xc2\xc3][\x80-\xbf]|\xe2[\x80\u20ac].|\xf0[\x9f\u0178]|[\xd0-\xef][\x80-\x9f]"
)
REMEDY = "To leave it out, name it in --data.missing."


def tidy(
    table: Table, columns: Columns, missing: Collection[str], numeric: Collection[str]
) -> None:
    """Blank what the user calls missing, and give notice of what else looks so. In place.

    ``numeric`` names the labels that are read as numbers.
    """
    declared = set(map(label_key, missing))
    for role, given in columns.of_bags.items():
        if role.startswith("group") or not (name := _whole(table, given)):
            continue
        is_label, is_covariate = role.startswith("label"), role.startswith("covariate")
        keys = declared if is_label or is_covariate else set()
        _blank(table, name, keys)
        if (labels := table.value_labels.get(name)) and not (is_label and given in numeric):
            table.columns[name] = [labels.get(cell, cell) for cell in table.cells(name)]
            _blank(table, name, keys)
        if is_label or is_covariate:
            has_numbers = is_covariate and all(map(_is_number_or_none, set(table.names(name))))
            read_as = "label" if is_label else "value"
            _check_labels(table, name, given in numeric or has_numbers, read_as)
    ids = {_whole(table, name) for name in (columns.bag, *as_list(columns.group))}
    for name in ids - {None}:
        assert name
        _blank(table, name, {key for key in declared if _is_nobody(key)})
        _check_ids(table, name)
    for name in filter(None, (_whole(table, text) for text in columns.texts)):
        _check_texts(table, name, declared)


def _is_number_or_none(cell: str) -> bool:
    key = label_key(cell)
    return not key or as_number(key) is not None or key in NO_NUMBER or bool(MARK.fullmatch(key))


def _whole(table: Table, name: str | None) -> str | None:
    found = table.find(name) if name else None
    return None if found in table.lacking else found


def _blank(table: Table, name: str, keys: Collection[str]) -> None:
    if keys:
        cells = table.names(name)
        blank = {cell for cell in set(cells) if label_key(cell) in keys}
        if blank:
            pairs = zip(cells, table.cells(name), strict=True)
            table.columns[name] = [None if cell in blank else own for cell, own in pairs]
            table.notes[f"cells of {name!r} taken as missing"] += sum(
                cell in blank for cell in cells
            )


def _check_labels(table: Table, name: str, numeric: bool, read_as: str) -> None:
    counts = Counter(table.names(name))
    numbers = {cell: number for cell in counts if (number := as_number(cell)) is not None}
    words = set(counts) - set(numbers) - {""}
    marks = {cell for cell in words if MARK.fullmatch(label_key(cell))}
    # Among numbers NA is no label, and among words it may be a class.
    if not numeric and (
        words - marks - {w for w in words if label_key(w) in NO_NUMBER} or len(numbers) < 2
    ):
        marks |= {cell for cell in words if label_key(cell) in NO_NUMBER - {"none"}}
    if not numeric and {"+", "-"} <= words:
        marks.discard("-")
    for mark in sorted(marks):
        effect = "It is left out." if numeric else f"It is read as a class. {REMEDY}"
        notice(
            table.notes,
            f"{mark!r} in {name!r} looks like a mark for no label. {effect}",
            counts[mark],
        )
    if numeric:
        _blank(table, name, set(map(label_key, marks)))
    for code in suspect_codes(np.array(list(numbers.values()))):
        count = sum(counts[cell] for cell, number in numbers.items() if number == code)
        notice(
            table.notes,
            f"{code:g} in {name!r} looks like a code for no answer, and is read as a {read_as}. "
            f"{REMEDY}",
            count,
        )


def suspect_codes(values: np.ndarray) -> list[float]:
    """Usual codes for a missing answer, where they lie well apart from the other values."""
    values = np.unique(values)
    is_code = np.isin(np.abs(values), list(CODES)) & ~np.isin(values, (1, 7, 8))
    if len(rest := values[~is_code]) < 2:
        return []
    low, high = rest[0], rest[-1]
    return [
        float(code)
        for code in values[is_code]
        if max(low - code, code - high) > high - low
        or (code < 0 <= low and (low - code >= 2 or high >= 7))
        or (code == 9 and high <= 7 and low >= 0 and not (rest % 1).any())
    ]


def _is_nobody(key: str) -> bool:
    return (
        key in NOBODY
        or key in NO_NUMBER
        or bool(MARK.fullmatch(key) and key != "nat")
        or key in ("-1", "-99")
    )


def _check_ids(table: Table, name: str) -> None:
    cells = table.names(name)
    counts, spellings = Counter(cells), dict[str, list[str]]()
    del counts[""]
    for cell, count in counts.items():
        if (match := ROUNDED.fullmatch(cell)) and len(match[1] or "") < int(match[2]) > 10:
            raise table.error(
                cells.index(cell),
                f"a spreadsheet has rounded the id {cell!r}, so different people may share it. "
                f"Export {name!r} again, as text, and do not save the file from a spreadsheet.",
            )
        key = id_key(cell)
        spellings.setdefault(key, []).append(cell)
        if _is_nobody(label_key(cell)) and count > 1:
            notice(
                table.notes,
                f"{cell!r} in {name!r} looks like a placeholder, and its {count} rows are read "
                f"as one person's. {REMEDY}",
                count,
            )
    long = [cell for cell in counts if cell.isdigit() and len(cell) > 16]
    if len(long) > 2 and all(not cell[15:].strip("0") for cell in long):
        notice(
            table.notes,
            f"The ids in {name!r} end in zeros after 15 digits, as if a spreadsheet had rounded "
            "them. Different people may share one.",
            len(long),
        )
    alike = [" and ".join(same[:3]) for same in spellings.values() if len(same) > 1]
    notice(
        table.notes,
        f"Ids in {name!r} differ only in spelling, and are read as different: {listed(alike, 3)}.",
        len(alike),
    )


def id_key(cell: str) -> str:
    """What the spellings of one id share: Ann and @ann, or 7, 007 and 7.0."""
    if whole := re.fullmatch(r"0*(\d+?)(?:[.,]0+)?", cell, re.ASCII):
        return whole[1]
    return " ".join(unicodedata.normalize("NFC", cell).casefold().removeprefix("@").split())


def _check_texts(table: Table, name: str, declared: Collection[str]) -> None:
    cells = table.cells(name)
    texts = [
        as_text(text) for cell in cells for text in (cell if isinstance(cell, list) else [cell])
    ]
    short = Counter(text.strip() for text in texts if len(text) < 30)
    placeholders = {
        text
        for text, count in short.items()
        if text.lower() in NO_TEXT or (text in PRINTED_NULLS and count > max(1, len(texts) / 1000))
    }
    if blank := {text for text in short if label_key(text) in declared and as_number(text) is None}:

        def kept(cell: object) -> object:
            if isinstance(cell, list):
                return list(map(kept, cell))
            return None if isinstance(cell, str) and cell.strip() in blank else cell

        table.columns[name] = list(map(kept, cells))
    for text in sorted(placeholders - blank):
        notice(
            table.notes,
            f"{text!r} in {name!r} looks like a placeholder, and is read as a text. {REMEDY}",
            short[text],
        )
    misread = [text for text in texts if not text.isascii() and MISREAD.search(text)]
    notice(
        table.notes,
        f"{len(misread)} texts in {name!r} hold UTF-8 that was read as Latin-1 (mojibake), as in "
        "Facebook's and Instagram's exports. "
        "Mend them first, with text.encode('latin-1').decode('utf-8') or the ftfy package.",
        len(misread),
    )


def matching(ids: Sequence[str], others: Sequence[str]) -> dict[str, str]:
    """For each of ``others`` that is none of ``ids``: the one id that it spells in another way."""
    sides = []
    for own, opposite in ((ids, set(others)), (others, set(ids))):
        by_key: dict[str, list[str]] = {}
        for cell in set(own):
            by_key.setdefault(id_key(cell), []).append(cell)
        sides.append(
            {k: same[0] for k, same in by_key.items() if len(same) == 1 and same[0] not in opposite}
        )
    return {sides[1][key]: sides[0][key] for key in sides[0].keys() & sides[1].keys()}
