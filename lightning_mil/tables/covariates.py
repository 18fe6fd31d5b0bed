"""Covariates as typed, and as columns of numbers for a regression."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from lightning_mil.errors import InputError
from lightning_mil.tables.cells import NO_NUMBER, as_number
from lightning_mil.tables.labels import label_key

N_TEXTS = "n_texts"  # a covariate that needs no column
FEW_VALUES = 7  # a number with no more than this is as free as a category
PIECES, BAGS_A_PIECE = (4, 10), 40
MOST_CATEGORIES = 100


@dataclass(frozen=True)
class Covariate:
    """Categories, or a number whose effect is a line that may bend at each of its knots.

    Without the bends, language could take the credit for a covariate's curved effect.
    """

    name: str
    categories: Sequence[str] = ()
    knots: Sequence[float] = ()  # the first and the last bound the values
    median: float = 0.0

    @classmethod
    def from_cells(cls, name: str, cells: np.ndarray | pd.Categorical) -> "Covariate":
        keys = set(map(label_key, set(cells))) - {""}
        is_number = not isinstance(cells, pd.Categorical)
        if not keys - (NO_NUMBER if is_number else set()):
            raise InputError(f"The covariate {name!r} has no values.")
        if is_number:
            values = _numbers(name, cells)
            distinct = np.unique(values := values[~np.isnan(values)])
            n_pieces = np.clip(len(values) // BAGS_A_PIECE, *PIECES)
            spaced = np.quantile(values, np.linspace(0, 1, n_pieces + 1))
            knots = distinct if len(distinct) <= FEW_VALUES else spaced
            return cls(name, (), np.unique(knots).tolist(), float(np.median(values)))
        if len(keys) > MOST_CATEGORIES:
            raise InputError(
                f"The covariate {name!r} has {len(keys):,} categories, and the limit is "
                f"{MOST_CATEGORIES}. If it is an id, name it in --data.group."
            )
        return cls(name, sorted(keys))

    def columns(self, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """``(bags, columns)`` from 0 to 1, and which bags have a value."""
        if not self.knots:
            keys = np.array([*map(label_key, cells)], dtype=object)
            is_each = keys[:, None] == np.array(self.categories, dtype=object)
            return is_each.astype(float), is_each.any(1)
        values, knots = _numbers(self.name, cells), np.array(self.knots)
        known = ~np.isnan(values)
        values = np.where(known, values, self.median)
        if self.name == N_TEXTS and knots[0] >= 0:  # a few people write far more than the rest
            values, knots = np.log1p(values.clip(0)), np.log1p(knots)
        return ((values[:, None] - knots[:-1]) / np.diff(knots)).clip(0, 1), known


def categorical(cells: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Those covariates that part people into subgroups."""
    return {
        name: np.asarray(column, dtype=object)
        for name, column in cells.items()
        if name != N_TEXTS
        and (isinstance(column, pd.Categorical) or len(set(column)) <= FEW_VALUES)
    }


def design(covariates: Sequence[Covariate], cells: Mapping[str, np.ndarray]) -> np.ndarray:
    """The columns of all covariates, each with one more that marks a missing value."""
    parts = (covariate.columns(cells[covariate.name]) for covariate in covariates)
    return np.hstack([np.column_stack([columns, ~known]) for columns, known in parts])


def _numbers(name: str, cells: np.ndarray | pd.Categorical) -> np.ndarray:
    for cell in set(cells):
        if as_number(cell) is None and label_key(cell) not in {"", *NO_NUMBER}:
            raise InputError(
                f"The covariate {name!r} holds numbers, and also {cell[:40]!r}. If that means no "
                "answer, name it in --data.missing."
            )
    return np.array([as_number(cell) for cell in cells], dtype=float)
