"""Covariates as typed, and as columns of numbers for a regression."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lightning_mil.errors import InputError
from lightning_mil.io.cells import NO_NUMBER, UNCLEAR_MARK, as_number, unclear_number
from lightning_mil.io.labels import label_key

N_TEXTS = "n_texts"  # a covariate that needs no column
FEW_VALUES = 7  # a number with no more than this is as free as a category
PIECES, BAGS_A_PIECE = (4, 10), 40
MOST_CATEGORIES = 100
NOT_GIVEN = {"", *NO_NUMBER} - {"none"}  # among words, none is an answer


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
    def of(cls, name: str, cells: Sequence[str] | np.ndarray) -> "Covariate":
        counts = Counter(key for key in map(label_key, cells) if key not in NOT_GIVEN)
        words = [key for key in counts if as_number(key) is None and key != "none"]
        if not counts.keys() - {"none"} and len(set(cells)) < 2:
            raise InputError(f"The covariate {name!r} has no values.")
        if not words and counts.keys() - {"none"}:
            values = _numbers(name, cells)
            distinct = np.unique(values := values[~np.isnan(values)])
            n_pieces = np.clip(len(values) // BAGS_A_PIECE, *PIECES)
            spaced = np.quantile(values, np.linspace(0, 1, n_pieces + 1))
            knots = distinct if len(distinct) <= FEW_VALUES else spaced
            return cls(name, (), np.unique(knots).tolist(), float(np.median(values)))
        if len(counts) - len(words) > max(FEW_VALUES, len(words)):
            raise _no_number(name, words[0])
        if len(counts) > MOST_CATEGORIES:
            raise InputError(
                f"The covariate {name!r} has {len(counts):,} categories, and the limit is "
                f"{MOST_CATEGORIES}. If it is an id, name it in --data.group."
            )
        return cls(name, sorted(counts))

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
        name: own
        for name, own in cells.items()
        if name != N_TEXTS
        and (
            len(set(own)) <= FEW_VALUES
            or sum(as_number(c) is None for c in set(own)) > len(set(own)) / 2
        )
    }


def design(covariates: Sequence[Covariate], cells: Mapping[str, np.ndarray]) -> np.ndarray:
    """The columns of all covariates, each with one more that marks a missing value."""
    parts = (covariate.columns(cells[covariate.name]) for covariate in covariates)
    return np.hstack([np.column_stack([columns, ~known]) for columns, known in parts])


def _numbers(name: str, cells: Sequence[str] | np.ndarray) -> np.ndarray:
    if (place := unclear_number(list(cells))) is not None:
        raise InputError(f"{cells[place]!r} in the covariate {name!r} {UNCLEAR_MARK}")
    for cell in set(cells):
        if as_number(cell) is None and label_key(cell) not in {"", *NO_NUMBER}:
            raise _no_number(name, cell)
    return np.array([as_number(cell) for cell in cells], dtype=float)


def _no_number(name: str, cell: str) -> InputError:
    return InputError(
        f"The covariate {name!r} holds numbers, and also {cell[:40]!r}. If that means no answer, "
        "name it in --data.missing."
    )
