"""What is compared in a test: people with each other, or each person's bags with each other."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
from scipy import sparse

from lightning_mil.bags import BagSet
from lightning_mil.evaluation.clusters import adder, lies_within
from lightning_mil.study.regression import Design, associations
from lightning_mil.study.sampling import Sampling, means_by
from lightning_mil.tables.covariates import Covariate
from lightning_mil.targets import LabelledBags, Target

Level = Literal["between", "within"]
FEWEST_CHANGING = 8  # people whose label changes, for tests within people


@dataclass(frozen=True)
class Comparison:
    """One target's regression. A unit, whose texts are pooled, is a person or a bag."""

    target: Target
    level: Level
    places: np.ndarray  # of its bags, among all labelled bags
    bags: BagSet
    sampling: Sampling
    unit_of_bag: np.ndarray
    unit_of_row: np.ndarray
    outcomes: np.ndarray  # (rows, outputs): the value, or the share of each class
    design: Design

    @property
    def n_people(self) -> int:
        return int(self.design.people.max() + 1)

    @property
    def share_within(self) -> float:
        """Of the target's variance, within people: one less the intraclass correlation, ICC(1)."""
        values, people = outcomes_of(self.target, self.bags.targets), self.sampling.person_numbers
        sizes, n_bags, n_people = np.bincount(people), len(people), self.n_people
        means = means_by(people, values)[people]
        within = ((values - means) ** 2).sum() / max(n_bags - n_people, 1)
        between = ((means - values.mean(0)) ** 2).sum() / max(n_people - 1, 1)
        typical_size = (n_bags - sizes @ sizes / n_bags) / max(n_people - 1, 1)
        return float(within / (within + max(between - within, 0) / typical_size))

    def totals(self, of_bags: sparse.csr_array) -> sparse.csr_array:
        """``(units, columns)``, from a row for each of its bags."""
        return adder(self.unit_of_bag) @ of_bags

    def means(self, of_bags: np.ndarray) -> np.ndarray:
        return means_by(self.unit_of_bag, of_bags)

    def users(self, of_bags: sparse.csr_array) -> np.ndarray:
        """For each column, how many people have it, or how many clusters if those are fewer.

        Within people, only those whose label changes count.
        """
        telling = np.ones(len(self.bags), bool)
        if self.level == "within":
            telling = _changes(self.bags.targets, self.sampling.person_numbers)
        totals = (adder(ids[telling]) @ of_bags[telling] for ids in self.sampling.clusterings)
        counts = [np.bincount(total.indices, minlength=of_bags.shape[1]) for total in totals]
        return np.asarray(np.min(counts, 0))

    def test(self, of_units: np.ndarray) -> pd.DataFrame:
        """Its index has the columns that were tested."""
        usage = of_units[self.unit_of_row]
        return pd.concat(
            associations(usage, outcome, self.design).assign(target=self.target.name, label=label)
            for label, outcome in to_test(self.target, self.outcomes)
        )


def outcomes_of(target: Target, truth: np.ndarray) -> np.ndarray:
    """``(bags, outputs)``: the value, or an indicator of each class."""
    return np.eye(target.n_outputs)[truth] if target.labels else truth[:, None]


def to_test(target: Target, outcomes: np.ndarray) -> list[tuple[str, np.ndarray]]:
    """Each class that occurs, with its column. Of two, only the second: they test the same."""
    if not target.labels:
        return [("", outcomes[:, 0])]
    sides = [side for side in zip(target.labels, outcomes.T, strict=True) if side[1].any()]
    return sides[len(sides) == 2 :]


def changes_within(truth: np.ndarray, people: np.ndarray) -> bool:
    """Whether enough people's labels change from bag to bag."""
    return len(set(people[_changes(truth, people)])) >= FEWEST_CHANGING


def _changes(truth: np.ndarray, people: np.ndarray) -> np.ndarray:
    return np.asarray(pd.Series(truth).groupby(people).transform("nunique") > 1)


def compare(
    target: Target, known: LabelledBags, sampling: Sampling, level: Level
) -> Comparison | None:
    """None if there is nothing to compare. ``sampling`` is that of all labelled bags.

    A bag that lacks a covariate is left out: its words could stand in for that covariate.
    """
    places, bags = known
    parts = [
        Covariate.from_cells(name, cells).columns(cells) for name, cells in bags.covariates.items()
    ]
    controls = np.hstack([np.ones((len(bags), 1)), *(columns for columns, _ in parts)])
    kept = np.flatnonzero(np.all([sampling.weights[places] > 0, *(has for _, has in parts)], 0))
    if level == "within":
        kept = kept[sampling.subset(places[kept]).shares < 1]
    places, bags, controls = places[kept], bags.subset(kept), controls[kept]
    sampling, outcomes = sampling.subset(places), outcomes_of(target, bags.targets)
    people, clusterings = sampling.person_numbers, sampling.clusterings
    is_repeated = bags.people is not None and changes_within(bags.targets, people)
    if not len(bags) or (level == "within" and not is_repeated):
        return None
    of_bags = (target, level, places, bags, sampling)
    if level == "within":
        design = Design(controls, sampling.weights, people, clusterings, has_fixed_effects=True)
        return Comparison(*of_bags, np.arange(len(bags)), np.arange(len(bags)), outcomes, design)
    controls, weights = means_by(people, controls), means_by(people, sampling.weights[:, None])
    if not all(lies_within(people, numbers) for numbers in clusterings):
        # A person's bags lie in different clusters, so each bag needs a row for its own error.
        design = Design(controls[people], weights[people, 0] * sampling.shares, people, clusterings)
        return Comparison(*of_bags, people, people, outcomes, design)
    firsts, each = np.unique(people, return_index=True)[1], np.arange(len(controls))
    shared = [numbers[firsts] for numbers in clusterings if numbers.max() < people.max()]
    design = Design(controls, weights[:, 0], each, shared)
    return Comparison(*of_bags, people, each, means_by(people, outcomes), design)
