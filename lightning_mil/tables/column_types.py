"""What each column of a table means. It is decided once, and stored with a model."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from lightning_mil.tables.cells import fold_name
from lightning_mil.tables.notices import listed

# A name is an id whose case, @ and leading zeros do not matter.
Kind = Literal["id", "name", "text", "category", "number", "time"]
COLUMN_TYPES = "column_types"  # their key among a model's table settings
KINDS_IN_WORDS = {
    "id": "ids",
    "name": "ids, in any spelling",
    "text": "texts",
    "category": "categories",
    "number": "numbers",
    "time": "times",
}


class BadCell(Exception):
    """A cell and what is wrong with it. Whoever holds the table adds the row."""

    def __init__(self, cell: str, cause: str) -> None:
        super().__init__(cell, cause)
        self.cell, self.cause = cell, cause


@dataclass(frozen=True)
class ColumnType:
    kind: Kind
    format: str | None = None  # an example of its numbers, a pattern of its times, or "typed"
    day_first: bool | None = None
    missing: tuple[str, ...] = ()  # the ``label_key`` of each cell that means no value
    categories: tuple[str, ...] = ()  # of numbers too, if there are only a few
    range: tuple[float, ...] = ()  # the lowest and the highest number
    limits: tuple[float, ...] = ()  # a later number beyond these is far outside the range
    blank_share: float | None = None  # of the bags, for a covariate
    as_typed: bool = False

    def __str__(self) -> str:
        parts = [KINDS_IN_WORDS[self.kind]]
        if self.kind == "category":
            parts[0] += f" {listed(self.categories)}"
        if self.range:
            parts[0] += " from {:g} to {:g}".format(*self.range)
        parts += [f"written as {self.format}"] * bool(self.format)
        if self.day_first is not None:
            parts.append("day first" if self.day_first else "month first")
        parts += [f"missing: {listed(self.missing)}"] * bool(self.missing)
        return "; ".join(parts + ["as typed"] * self.as_typed)


class ColumnTypes(dict[str, ColumnType]):
    """By the user's names for the columns."""

    @classmethod
    def from_stored(cls, stored: dict[str, dict[str, Any]]) -> "ColumnTypes":
        """The inverse of ``stored``."""
        types = cls()
        for name, column in stored.items():
            fields: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in column.items()}
            types[name] = ColumnType(**fields)
        return types

    def stored(self) -> dict[str, dict[str, Any]]:
        """For JSON, without what is at its default."""
        defaults = asdict(ColumnType("text")) | {"kind": None}
        return {
            name: {
                key: list(value) if isinstance(value, tuple) else value
                for key, value in asdict(column).items()
                if value != defaults[key]
            }
            for name, column in self.items()
        }

    def find(self, name: str) -> ColumnType | None:
        """Whatever the case or spacing of its name."""
        folded = fold_name(name)
        return self.get(name) or next((t for n, t in self.items() if fold_name(n) == folded), None)

    def of_kind(self, *kinds: Kind) -> list[ColumnType]:
        return [column for column in self.values() if column.kind in kinds]
