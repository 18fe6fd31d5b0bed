"""What the user, or a trained model, says of a table's columns."""

import fnmatch
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from lightning_mil.errors import InputError, suggest
from lightning_mil.tables.cells import fold_name
from lightning_mil.tables.column_types import ColumnType, ColumnTypes
from lightning_mil.tables.labels import label_key
from lightning_mil.tables.numbers import COMMA, POINT

DeclaredKind = Literal["number", "decimal_comma", "category", "id", "name", "ignore"]
# A score is a label that is read as a number.
Role = Literal["bag", "group", "text", "label", "score", "covariate", "time", "feature"]
NUMBER_FORMATS = {"number": POINT, "decimal_comma": COMMA}
NUMBERS = tuple(NUMBER_FORMATS)
KINDS_OF_ROLE: dict[Role, tuple[str, ...]] = {
    "bag": ("id", "name"),
    "group": ("id", "name"),
    "label": ("category",),
    "score": NUMBERS,
    "covariate": ("category", *NUMBERS),
    "feature": NUMBERS,
}
# YAML turns a bare yes or no into a truth value.
SPELLINGS = {True: ("true", "yes", "on"), False: ("false", "no", "off")}
ONLY_TIME = " as a time"  # ends the name of a time's type, where its column has another role too


def is_among(name: str, patterns: Collection[str]) -> bool:
    folded = fold_name(name)
    return any(
        folded == fold_name(p) or fnmatch.fnmatchcase(name.lower(), p.lower()) for p in patterns
    )


def keys_of(value: Any) -> tuple[str, ...]:
    """The ``label_key`` of each cell that a value in an option may mean."""
    return SPELLINGS[value] if isinstance(value, bool) else (label_key(str(value)),)


def _keys(codes: Any) -> set[str]:
    each = codes if isinstance(codes, list | tuple) else [] if codes is None else [codes]
    if any(isinstance(code, list | dict) for code in each):
        raise InputError(f"--data.missing holds {codes}. Put quotes round a value in brackets.")
    return {key for code in each for key in keys_of("null" if code is None else code)}


@dataclass(frozen=True)
class Declared:
    """``TableDataModule``'s options of the same names."""

    types: Mapping[str, str] = field(default_factory=dict)
    missing: Any = None
    as_typed: Collection[str] = ()
    time_format: str | None = None
    day_first: bool | None = None
    trained: ColumnTypes | None = None  # None for a table that is to be trained on

    def kind_of(self, name: str) -> str | None:
        return next((k for n, k in self.types.items() if is_among(name, [n])), None)

    def trained_type(self, name: str) -> ColumnType | None:
        return self.trained.find(name) if self.trained else None

    def is_as_typed(self, name: str) -> bool:
        return is_among(name.removesuffix(ONLY_TIME), self.as_typed)

    def number_format(self, name: str) -> str | None:
        trained = self.trained_type(name)
        return NUMBER_FORMATS.get(self.kind_of(name) or "", trained.format if trained else None)

    def missing_codes(self, name: str, may_be_shared: Callable[[str], bool]) -> set[str]:
        """The column's codes or else the model's, and those for all columns that suit it."""
        codes, trained = self._codes_for(name.removesuffix(ONLY_TIME)), self.trained_type(name)
        if codes is None:
            codes = {*trained.missing} if trained else set()
        return codes.union(filter(may_be_shared, self.shared_missing))

    def is_checked(self, name: str) -> bool:
        """Whether codes for no value are looked for. An empty list of them says there are none."""
        return not self.is_as_typed(name) and self._codes_for(name) != set()

    def _codes_for(self, name: str) -> set[str] | None:
        by_name = self.missing if isinstance(self.missing, dict) else {}
        found = [_keys(codes) for pattern, codes in by_name.items() if is_among(name, [pattern])]
        return set().union(*found) if found else None

    @property
    def shared_missing(self) -> set[str]:
        """The codes that are given for all columns."""
        return set() if isinstance(self.missing, dict) else _keys(self.missing)

    def check(self, roles: Mapping[str, Role], others: Collection[str]) -> None:
        """Refuse what would have no effect. ``others`` are the names that may be ignored."""
        named = {
            "types": [name for name, kind in self.types.items() if kind != "ignore"],
            "missing": self.missing if isinstance(self.missing, dict) else (),
            "as_typed": self.as_typed,
        }
        known = [*roles, *(self.trained or ())]
        for option, patterns in named.items():
            for name in patterns:
                if not any(is_among(each, [name]) for each in known):
                    hint = suggest(str(name), known)
                    raise InputError(f"--data.{option} names {name!r}, which is not read. {hint}")
        for name in self.types:
            if not any(is_among(each, [name]) for each in (*known, *others)):
                hint = suggest(str(name), others)
                raise InputError(f"--data.types names {name!r}, which is no column. {hint}")
        for name, role in roles.items():
            if (kind := self.kind_of(name)) and kind not in (fit := KINDS_OF_ROLE.get(role, ())):
                remedy = f"It takes {' or '.join(fit)}." if fit else "Leave it out."
                remedy += " See --data.target." * (role in ("label", "score"))
                raise InputError(f"--data.types calls the {role} {name!r} {kind}. {remedy}")
