"""Rows whose errors go together. A clustering gives each row a cluster's number, from 0."""

from collections.abc import Callable, Sequence
from itertools import combinations, permutations

import numpy as np
import pandas as pd
from scipy import sparse


def adder(numbers: np.ndarray) -> sparse.csr_array:
    """The matrix that adds rows up by their numbers, which count from 0."""
    places = (numbers, np.arange(len(numbers)))
    return sparse.csr_array((np.ones(len(numbers), np.float32), places))


def crossed(*columns: np.ndarray) -> np.ndarray:
    """The clustering in which rows are together if they agree in every column."""
    numbers = np.zeros(len(columns[0]), int)
    for column in columns:
        codes = pd.factorize(column, use_na_sentinel=False)[0]
        numbers = pd.factorize(numbers * len(column) + codes)[0]
    return numbers


def lies_within(inner: np.ndarray, outer: np.ndarray) -> bool:
    return bool(crossed(inner, outer).max(initial=0) == crossed(inner).max(initial=0))


def outermost(columns: Sequence[np.ndarray]) -> list[np.ndarray]:
    """A clustering for each column, unless that lies within another."""
    kept = dict(enumerate(map(crossed, columns)))
    for inner, outer in permutations(range(len(columns)), 2):
        if inner in kept and outer in kept and lies_within(kept[inner], kept[outer]):
            del kept[inner]
    return [*kept.values()]


def multiway(
    variance_by: Callable[[np.ndarray], np.ndarray], clusterings: Sequence[np.ndarray], floor: float
) -> np.ndarray:
    """A variance that is clustered in several ways (Cameron et al., 2011).

    Their formula subtracts, and can by luck give too little, or less than 0. So the result is at
    least ``floor`` times that of each way alone.
    """
    one_way = [*map(variance_by, clusterings)]
    variance = np.sum(one_way, 0)
    for size in range(2, len(clusterings) + 1):
        for some in combinations(clusterings, size):
            variance = variance - (-1) ** size * variance_by(crossed(*some))
    return np.asarray(np.maximum(variance, floor * np.max(one_way, 0)))


def clustered_variance(scores: np.ndarray, clusterings: Sequence[np.ndarray]) -> np.ndarray:
    """The variance of each column's sum. It is that of statsmodels, unless that collapses."""

    def variance_by(numbers: np.ndarray) -> np.ndarray:
        sums = adder(numbers) @ scores
        return np.asarray(len(sums) / max(len(sums) - 1, 1) * (sums**2).sum(0))

    return multiway(variance_by, clusterings, floor=0.5)
