"""How a question came to be asked."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lightning_mil.errors import InputError
from lightning_mil.tables.cells import as_number

DRAW_COLUMNS = ("chance", "round", "draw")
# A spreadsheet rounds numbers, but leaves this text alone.
DRAW_CELL = re.compile(r"p(\d(?:\.\d+)?(?:e-\d+)?)_r(\d{1,12})_n([1-9]\d{0,11})_x([0-9a-f]{16})")


@dataclass(frozen=True)
class Draw:
    """A question's chance, and the rows that it was drawn from. The log stores it as JSON."""

    chance: float  # that one random draw gave this question. 0 if rounding has lost it
    round: int  # how many had been asked before
    n_rows: int | None = None  # of the table that it was drawn from, if that is known
    fingerprint: str = ""  # of that table, as ``Population`` takes it

    def cells(self) -> dict[str, Any]:
        """In a table of verdicts."""
        whole = f"p{float(self.chance)}_r{self.round}_n{self.n_rows}_x{self.fingerprint}"
        return {"chance": self.chance, "round": self.round, "draw": whole if self.n_rows else ""}

    @classmethod
    def from_cells(cls, cells: Mapping[str, str]) -> "Draw | None":
        """From the ``DRAW_COLUMNS`` of a row. One that the table lacks is empty."""
        if whole := cells["draw"].strip().lower():
            if not (parts := DRAW_CELL.fullmatch(whole)) or not 0 < float(parts[1]) <= 1:
                raise InputError("the cell in the column draw must stay as suggest wrote it.")
            return cls(float(parts[1]), int(parts[2]), int(parts[3]), parts[4])
        chance, round_ = as_number(cells["chance"] or "0"), as_number(cells["round"] or "-1")
        if chance is None or round_ is None or not 0 <= chance <= 1 or (chance and round_ < 0):
            raise InputError("chance and round must stay as suggest wrote them.")
        return cls(chance, int(round_)) if cells["chance"] and round_ >= 0 else None
