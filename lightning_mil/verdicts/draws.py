"""How a question came to be asked."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lightning_mil.errors import InputError
from lightning_mil.tables.cells import as_number

DRAW_COLUMNS = ("chance", "round")


@dataclass(frozen=True)
class Draw:
    """A question's chance. Its fields are plain values, which the log stores as JSON."""

    chance: float  # that one random draw gave this question
    round: int  # how many had been asked before

    def cells(self) -> dict[str, Any]:
        """In a table of verdicts."""
        return {"chance": self.chance, "round": self.round}

    @classmethod
    def from_cells(cls, cells: Mapping[str, str]) -> "Draw | None":
        """From the ``DRAW_COLUMNS`` of a row. One that the table lacks is empty."""
        chance, round_ = as_number(cells["chance"] or "0"), as_number(cells["round"] or "-1")
        if chance is None or round_ is None or not 0 <= chance <= 1 or (chance and round_ < 0):
            raise InputError("chance and round must stay as suggest wrote them.")
        return cls(chance, int(round_)) if chance else None
