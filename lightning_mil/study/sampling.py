"""Whose each bag is, what else bags share, and their survey weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, permutations

import numpy as np
import pandas as pd
from scipy import sparse

from lightning_mil.data.corpus import Corpus


@dataclass(frozen=True)
class Sampling:
    """Each array has one value for each bag."""

    people: np.ndarray
    clusters: Mapping[str, np.ndarray]  # further columns within which errors may go together
    weights: np.ndarray

    @classmethod
    def of(cls, corpus: Corpus, weights: np.ndarray | None = None) -> "Sampling":
        """Where no person is named, copies of one bag count as one person."""
        bags, further = corpus.bags, corpus.columns("group")
        people = bags.get("person", bags["group"]).to_numpy(object)
        if (bags["group"] != people).any():  # the split has linked these people
            further = {" and ".join(further) or "shared texts": bags["group"].to_numpy(object)}
        clusters = {
            name: np.where(cells == "", "\0" + people, cells) for name, cells in further.items()
        }
        return cls(people, clusters, np.ones(len(bags)) if weights is None else weights)

    def subset(self, bags: np.ndarray) -> "Sampling":
        clusters = {name: cells[bags] for name, cells in self.clusters.items()}
        return Sampling(self.people[bags], clusters, self.weights[bags])

    @property
    def person_numbers(self) -> np.ndarray:
        return np.asarray(pd.factorize(self.people)[0])

    @property
    def shares(self) -> np.ndarray:
        """One over the number of the person's bags, so that each person counts once."""
        return np.asarray(1 / np.bincount(people := self.person_numbers)[people])

    @property
    def clusterings(self) -> list[np.ndarray]:
        """Each bag's cluster, by person and by each column, unless that lies within another."""
        columns = [pd.factorize(cells)[0] for cells in (self.people, *self.clusters.values())]
        kept = dict(enumerate(columns))
        for inner, outer in permutations(range(len(columns)), 2):
            if outer in kept and lies_within(columns[inner], columns[outer]):
                kept.pop(inner, None)
        return [*kept.values()]


def lies_within(inner: np.ndarray, outer: np.ndarray) -> bool:
    return len(set(zip(inner, outer, strict=True))) == len(set(inner))


def adder(numbers: np.ndarray) -> sparse.csr_array:
    """The matrix that adds rows up by their numbers, which count from 0."""
    places = (numbers, np.arange(len(numbers)))
    return sparse.csr_array((np.ones(len(numbers), np.float32), places))


def means_by(numbers: np.ndarray, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Weighted means of the rows of ``values``, one for each number."""
    add = adder(numbers)
    return np.asarray(add @ (weights[:, None] * values) / (add @ weights)[:, None])


def clustered_variance(
    scores: np.ndarray, clusterings: Sequence[np.ndarray], corrected: bool = True
) -> np.ndarray:
    """The variance of each column's sum, clustered in several ways (Cameron et al., 2011)."""
    variance = np.zeros(scores.shape[1])
    for size in range(1, len(clusterings) + 1):
        for some in combinations(clusterings, size):
            cells = np.unique(np.column_stack(some), axis=0, return_inverse=True)[1]
            sums = adder(cells) @ scores
            correction = len(sums) / max(len(sums) - 1, 1) if corrected else 1.0
            variance -= (-1) ** size * correction * (sums**2).sum(0)
    return variance
