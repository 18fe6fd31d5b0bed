"""All the targets of one model, and how their labels, keys and columns lie side by side."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lightning_mil.bags import BagSet
from lightning_mil.errors import InputError
from lightning_mil.evaluation import metrics
from lightning_mil.tables.cells import fold_name
from lightning_mil.targets.kinds import Target


class LabelledBags(NamedTuple):
    """The bags that have one target's label."""

    places: np.ndarray  # among all the bags
    bags: BagSet  # with that label alone


class Targets(tuple[Target, ...]):
    """All that one model predicts. The outputs of several lie side by side.

    With one target, the truth is that target's own, and keys and columns carry no name.
    """

    @property
    def only(self) -> Target:
        if len(self) > 1:
            raise InputError(f"This takes one target, and there are several: {self.names}.")
        return self[0]

    @property
    def names(self) -> list[str]:
        return [target.name for target in self]

    def is_like(self, other: "Targets") -> bool:
        """Whether both encode labels alike. Several targets are matched by name."""
        return self == other and (len(self) == 1 or self.names == other.names)

    def encode(self, labels: Mapping[str, Sequence[str]]) -> np.ndarray:
        """From the labels of each column. Of several, ``(bags, targets)`` with NaN for none."""
        if len(self) == len(labels) == 1:
            return self[0].encode(*labels.values())
        by_name = {fold_name(name): np.array(cells, dtype=object) for name, cells in labels.items()}
        if len(self) == 1 or not by_name.keys() & set(map(fold_name, self.names)):
            raise InputError(f"The model predicts {self.names}, and the labels are {[*labels]}.")
        truth = np.full((len(next(iter(by_name.values()))), len(self)), np.nan)
        for column, target in zip(truth.T, self, strict=True):
            if (cells := by_name.get(fold_name(target.name))) is not None:
                column[cells != ""] = target.encode(cells[cells != ""].tolist())
        return truth

    def truths(self, truth: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each target, the places of the bags that have its label, and their truth."""
        for target, column in zip(self, truth.reshape(len(truth), len(self)).T, strict=True):
            places = np.flatnonzero(~np.isnan(column))
            yield places, column[places].astype(np.int64 if target.labels else float)

    def labelled(self, bags: BagSet) -> list[LabelledBags]:
        """One for each target."""
        return [
            LabelledBags(places, replace(bags.subset(places), targets=truth))
            for places, truth in self.truths(bags.targets)
        ]

    def outputs_of(self, place: int) -> slice:
        start = sum(target.n_outputs for target in self[:place])
        return slice(start, start + self[place].n_outputs)

    def keyed(self, target: Target, values: dict[str, float]) -> dict[str, float]:
        return metrics.prefixed(target.name, values) if len(self) > 1 else values

    def unkeyed(self, target: Target, values: Mapping[str, float], split: str) -> dict[str, float]:
        """One target's metrics of a split, under their bare names."""
        prefix = f"{split}/" + f"{target.name}/" * (len(self) > 1)
        return {k.removeprefix(prefix): v for k, v in values.items() if k.startswith(prefix)}

    def headed(self, target: Target, columns: Mapping[str, Any]) -> dict[str, Any]:
        """One target's columns, as a table of all of them names them."""
        if len(self) == 1:
            return dict(columns)
        return {
            target.name + ("" if name == "prediction" else f"_{name}"): cells
            for name, cells in columns.items()
        }
