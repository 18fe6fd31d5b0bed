"""What a blend mixes."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple, Protocol

import numpy as np

from lightning_mil.bags import BagSet

PRIOR_COUNT = 2.0
# Takes bags that were cut from training bags, and the place of each one's training bag.
OfTrainingBags = Callable[[BagSet, np.ndarray], np.ndarray]


class Part(Protocol):
    """A model of bags whose outputs split over their instances. It is given ``in_passages``."""

    prior_count: ClassVar[float]  # its count in the Dirichlet prior of the mix

    @property
    def reads_selection(self) -> bool:
        """Whether it is given only the selected instances of each bag."""

    def outputs(self, bags: BagSet) -> np.ndarray:
        """``(bags, outputs)``."""

    def shares(self, bags: BagSet) -> np.ndarray:
        """``(passages, outputs)``: what each adds to its bag's outputs, without the constants."""

    def arrays(self) -> dict[str, np.ndarray]:
        """What a blend must store of it."""


class CrossFitted(NamedTuple):
    """A part, and what lets it read a training bag as if it had not learned from it."""

    part: Part
    held_out: np.ndarray  # (training bags, outputs)
    by_fold: Part  # the outputs of each fold's model, side by side
    folds: np.ndarray
    select: OfTrainingBags | None = None  # if it reads a selection

    def out_of_fold(self, bags: BagSet, origins: np.ndarray) -> np.ndarray:
        """The outputs of bags that were cut from the training bags ``origins``."""
        bags = bags.keep(self.select(bags, origins)) if self.select else bags
        outputs = self.by_fold.outputs(bags).reshape(len(bags), -1, self.held_out.shape[1])
        return np.asarray(outputs[np.arange(len(bags)), self.folds[origins]])


class OutOfFold(NamedTuple):
    """A cross-fitted network, which reads each training bag by the member that left it out."""

    outputs: OfTrainingBags  # to ``(bags, outputs)``
    selected: OfTrainingBags  # to a mask of the passages


def input_of(part: Part, bags: BagSet, selected: np.ndarray) -> BagSet:
    return bags.keep(selected) if part.reads_selection else bags
