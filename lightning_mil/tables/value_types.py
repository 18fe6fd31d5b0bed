"""Whether a column of labels, covariates or features holds numbers or categories, and which."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lightning_mil.errors import InputError
from lightning_mil.tables import numbers
from lightning_mil.tables.cells import as_number
from lightning_mil.tables.column_types import BadCell, ColumnType, ColumnTypes
from lightning_mil.tables.covariates import FEW_VALUES, MOST_CATEGORIES
from lightning_mil.tables.declared import NUMBERS, Declared, Role
from lightning_mil.tables.labels import label_key
from lightning_mil.tables.notices import listed
from lightning_mil.tables.outcomes import Outcome

MISSING_OR_REAL = (
    "Leave it out with --data.missing '{COLUMN: [CELL]}' or, if it is real, give "
    "--data.as_typed '[COLUMN]'."
)
RECODE = "Recode the column as in training or, if it is right, give --data.as_typed '[COLUMN]'."


@dataclass(frozen=True)
class Values:
    """A column's distinct cells."""

    name: str
    role: Role
    counts: Counter[str]
    value_labels: dict[str, str]  # as Stata and SPSS give them to codes
    outcome: Outcome | None = None

    def without(self, missing: Collection[str]) -> "Values":
        kept = {
            cell: count
            for cell, count in self.counts.items()
            if cell and not {label_key(cell), label_key(self.named(cell))} & {*missing}
        }
        return replace(self, counts=Counter(kept))

    def named(self, cell: str) -> str:
        return self.value_labels.get(cell, cell)


def value_type(values: Values, declared: Declared) -> ColumnType:
    name = values.name
    trained, kind = declared.trained_type(name), declared.kind_of(name)
    missing = declared.missing_codes(name, lambda key: True)
    values = values.without(missing)
    if values.role != "covariate":
        is_number = values.role == "score"
    elif kind or trained:
        is_number = trained.kind == "number" if trained else kind in NUMBERS
        if kind and is_number != (kind in NUMBERS):
            raise InputError(f"--data.types has no effect: the model read {name!r} as {trained}.")
    else:
        is_number = _holds_numbers(values)
    column = _number_type(values, declared) if is_number else _category_type(values, declared)
    if declared.is_checked(name) and not kind and declared.trained is None:
        _refuse_negative_code(values.without(column.missing), column)
    missing.update(column.missing)
    return replace(column, missing=tuple(sorted(missing)), as_typed=declared.is_as_typed(name))


def _refuse_negative_code(values: Values, column: ColumnType) -> None:
    """Beside 0 and 1, -1 marks the unlabelled as often as it is a class. -2 to 2 is a scale."""
    outcome = values.outcome
    if values.role == "score" or (outcome and (outcome.order or outcome.is_numeric)):
        return
    read = {n: cell for cell in values.counts if (n := as_number(values.named(cell))) is not None}
    negative = sorted(number for number in read if number < 0)
    is_scale = len(negative) > 2 or (len(negative) == 2 and -negative[0] <= max(read))
    is_quantity = column.kind == "number" and max(read, default=0) > 1
    if is_scale or is_quantity or not {0, 1} <= read.keys() or any(n % 1 for n in read):
        return
    for cell in (read[number] for number in negative):
        if not (outcome and label_key(cell) in outcome.named):
            raise BadCell(
                cell,
                f"may be a {'class' if outcome else 'value'}, or a code for no answer. Leave it "
                "out with --data.missing '{COLUMN: [CELL]}' or, if it is real, give --data.types "
                f"'{{COLUMN: {column.kind}}}' or --data.as_typed '[COLUMN]'.",
            )


def _holds_numbers(values: Values) -> bool:
    cells = [cell for cell in values.counts if not numbers.is_mark(label_key(cell))]
    if values.value_labels.keys() & cells:  # only a scale's ends or a top code may have a name
        return len(set(cells) - values.value_labels.keys()) > FEW_VALUES
    grouped = numbers.GROUPED.values()
    if all(as_number(c) is not None or any(form.fullmatch(c) for form in grouped) for c in cells):
        return bool(cells)
    units = Counter(map(numbers.unit_of, cells))
    read = [
        any(numbers.read_number(c, form) is not None for form in numbers.GROUPED) for c in cells
    ]
    is_code = len(units) > 2 and not units[""]  # such as 1a, 1b and 2c
    return sum(read) > max(FEW_VALUES, len(cells) / 2) and not is_code


def _number_type(values: Values, declared: Declared) -> ColumnType:
    name, trained = values.name, declared.trained_type(values.name)
    marks = {key for cell in values.counts if numbers.is_mark(key := label_key(cell))}
    if declared.is_checked(name):
        names = (label for code, label in values.value_labels.items() if code in values.counts)
        marks |= {label_key(label) for label in names if numbers.NO_ANSWER.search(label)}
    counts = values.without(marks).counts
    form = numbers.number_format(counts, declared.number_format(name))
    if values.role == "score":  # one that is no number is refused where labels are used
        counts = Counter(
            {c: n for c, n in counts.items() if numbers.read_number(c, form) is not None}
        )
    read = read_numbers(counts, form, values.role)
    distinct, places = np.unique([*read.values()], return_inverse=True)
    times = np.bincount(places, [*counts.values()]) if counts else np.zeros(0)
    cell_of = {number: cell for cell, number in reversed(read.items())}
    if declared.is_checked(name):
        for code in unexplained_codes(distinct, times, trained):
            raise BadCell(cell_of[code], f"looks like a code for no answer. {MISSING_OR_REAL}")
    far = far_value(distinct, times, trained, values.role)
    if far is not None and not declared.is_as_typed(name):
        raise BadCell(cell_of[far], outside(trained))
    column = number_type(distinct, times)
    if values.role == "covariate" and len(distinct) <= FEW_VALUES:
        column = replace(column, categories=tuple(f"{value:.15g}" for value in distinct))
    return replace(column, format=form, missing=tuple(marks))


def read_numbers(cells: Collection[str], form: str | None, role: Role) -> dict[str, float]:
    read, units = {}, Counter(map(numbers.unit_of, cells))
    commonest = max(units, key=lambda unit: units[unit], default="")
    for cell in cells:
        number, unit = numbers.read_number(cell, form), numbers.unit_of(cell)
        if number is None or not np.isfinite(number) or (unit and unit != commonest):
            other = " For categories, give --data.types '{COLUMN: category}'."
            raise BadCell(
                cell,
                "is not a plain number, such as -1250.5. If it means no answer, name it in "
                f"--data.missing.{other * (role == 'covariate')}",
            )
        read[cell] = number
    return read


def number_type(distinct: np.ndarray, counts: np.ndarray) -> ColumnType:
    """A later number is far out if it lies beyond the range by the range's own width."""
    if not len(distinct):
        return ColumnType("number")
    low, high = float(distinct[0]), float(distinct[-1])
    width = high - low if len(distinct) > 2 else 0.0  # two values are codes, such as 1 and 2
    median = distinct[np.searchsorted(counts.cumsum(), counts.sum() / 2)]
    has_long_tail = median - low < width / 10
    is_far_from_zero = low >= width / 10 and low > 5
    lowest = max(low - width, low / 100) if is_far_from_zero else low - width
    highest = high + width * (100 if has_long_tail else 1)
    return ColumnType("number", range=(low, high), limits=(lowest, highest))


def unexplained_codes(
    distinct: np.ndarray, counts: np.ndarray, trained: ColumnType | None
) -> list[float]:
    """A later table may be small, so its values are judged together with the training range."""
    if not (trained and trained.range):
        return numbers.suspect_codes(distinct, counts)
    ends = np.setdiff1d(trained.range, distinct)
    found = numbers.suspect_codes(np.append(distinct, ends), np.append(counts, np.ones(len(ends))))
    return [code for code in found if not trained.range[0] <= code <= trained.range[1]]


def far_value(
    distinct: np.ndarray, counts: np.ndarray, trained: ColumnType | None, role: Role
) -> float | None:
    """One that shows a later table's column to be on another scale than in training."""
    if not (trained and trained.range):
        return None
    is_far = (distinct < trained.limits[0]) | (distinct > trained.limits[1])
    if role == "feature":  # among many features, single values far out are usual
        is_far &= 2 * counts[is_far].sum() > counts.sum()
    elif role == "covariate" and not is_far.any():
        is_far = (distinct < trained.range[0]) | (distinct > trained.range[1])
        most = counts.sum() * (0.1 if trained.categories else 0.5)
        is_far &= counts[is_far].sum() > max(2, most)
    return float(distinct[is_far][counts[is_far].argmax()]) if is_far.any() else None


def outside(trained: ColumnType | None) -> str:
    assert trained
    return "lies outside the training range, {:g} to {:g}. ".format(*trained.range) + RECODE


def _category_type(values: Values, declared: Declared) -> ColumnType:
    trained, as_typed = declared.trained_type(values.name), declared.is_as_typed(values.name)
    outcome, marks = values.outcome, set[str]()
    keys = {cell: label_key(values.named(cell)) for cell in values.counts}
    known = {*(trained.categories if trained else ()), *(outcome.named if outcome else ())}
    if outcome and outcome.is_numeric:
        numbers.number_format([cell for cell in keys if as_number(cell) is not None], None)
    # A list of classes says what is kept.
    if declared.is_checked(values.name) and not (outcome and outcome.order):
        marks = _marks(values, {cell: key for cell, key in keys.items() if key not in known})
    keys = {cell: key for cell, key in keys.items() if key not in marks}
    categories = tuple(sorted(set(keys.values())))
    if values.role != "covariate":
        return ColumnType("category", missing=tuple(marks), categories=categories[:MOST_CATEGORIES])
    if trained and not as_typed:
        for cell in (cell for cell, key in keys.items() if key not in known):
            raise BadCell(cell, f"was not in training, which had {listed(sorted(known))}. {RECODE}")
    n_single = sum(values.counts[cell] == 1 for cell in keys)
    is_declared = trained or as_typed or declared.kind_of(values.name)
    if not is_declared and n_single > max(20, values.counts.total() / 2):
        raise BadCell(
            next(cell for cell in keys if values.counts[cell] == 1),
            "is no number, and most such values are in one bag alone, so they control for nothing. "
            "Save the column as numbers or as fewer categories, or give --data.types "
            "'{COLUMN: category}'.",
        )
    return ColumnType("category", missing=tuple(marks), categories=categories)


def _marks(values: Values, keys: dict[str, str]) -> set[str]:
    """Those categories that mean no value. One that may be either stops the command."""
    all_keys = {label_key(values.named(cell)) for cell in values.counts}
    read = Counter[float]()
    for cell, count in values.counts.items():
        if (number := as_number(values.named(cell))) is not None:
            read[number] += count
    has_words = any(as_number(key) is None and not numbers.is_mark(key) for key in all_keys)
    among_numbers = len(read) > 1 and not has_words
    codes = numbers.suspect_codes(np.array([*read]), np.array([*read.values()]))
    if has_words and all(abs(number) in numbers.CODES or number == -1 for number in read):
        codes += [number for number in read if number < 0 or number > 9]
    n_initials = sum(bool(re.fullmatch("[A-Z]{2}", cell)) for cell in values.counts)
    marks = set()
    for cell, key in keys.items():
        is_ordinary = key in ("none", "nat") or (key[:1] == "-" and "+" in all_keys)
        if numbers.SURE_MARK.fullmatch(key) or (among_numbers and numbers.is_mark(key)):
            marks.add(key)
        elif as_number(key) in codes:
            raise BadCell(cell, f"looks like a code for no answer. {MISSING_OR_REAL}")
        elif numbers.is_mark(key) and not is_ordinary:
            # NA may be North America, and a label that is left out must not be a class.
            if values.role != "covariate" or (cell == "NA" and n_initials > 1):
                raise BadCell(cell, f"may be a category, or mean no value. {MISSING_OR_REAL}")
            marks.add(key)
    return marks


def refuse_shared_codes(columns: Sequence[Values], types: ColumnTypes, declared: Declared) -> None:
    """A code that is given for all columns may be an ordinary value in one of them."""
    for key in declared.shared_missing if declared.trained is None else ():
        holders = [column.name for column in columns if key in map(label_key, column.counts)]
        if (code := as_number(key)) is None or len(holders) < 2:
            continue
        for name in holders:
            low, high = types[name].range or (np.inf, -np.inf)
            if low <= code <= high and not types[name].as_typed:
                other = next(other for other in holders if other != name)
                raise InputError(
                    f"--data.missing {key} would also leave out the {key}s of {name!r}, whose "
                    f"values run from {low:g} to {high:g}. Give the codes of each column, as in "
                    f"--data.missing '{{{other}: [{key}]}}'."
                )
