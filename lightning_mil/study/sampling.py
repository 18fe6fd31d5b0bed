"""Whose each bag is, what else bags share, and their survey weights."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from lightning_mil.corpus.corpus import Corpus
from lightning_mil.evaluation.clusters import adder, outermost


@dataclass(frozen=True)
class Sampling:
    """Each array has one value for each bag."""

    people: np.ndarray
    clusters: Mapping[str, np.ndarray]  # further columns within which errors may go together
    weights: np.ndarray

    @classmethod
    def from_corpus(cls, corpus: Corpus, weights: np.ndarray | None = None) -> "Sampling":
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
        return outermost([self.people, *self.clusters.values()])


def means_by(
    numbers: np.ndarray, values: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    """Means of the rows of ``values``, one for each number."""
    add, weights = adder(numbers), np.ones(len(numbers)) if weights is None else weights
    return np.asarray(add @ (weights[:, None] * values) / (add @ weights)[:, None])
