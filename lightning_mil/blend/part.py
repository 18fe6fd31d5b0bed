"""What a blend mixes."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from lightning_mil.bags import BagSet

PRIOR_COUNT = 2.0  # of the network and of each ridge, in the Dirichlet prior of the mix
# Takes bags that were cut from training bags, and the place of each one's training bag.
OfTrainingBags = Callable[[BagSet, np.ndarray], np.ndarray]


class Part(Protocol):
    """A model of bags whose outputs split over their instances. It is given ``in_passages``."""

    @property
    def reads_selection(self) -> bool:
        """Whether it is given only the selected instances of each bag."""

    def outputs(self, bags: BagSet) -> np.ndarray:
        """``(bags, outputs)``."""

    def shares(self, bags: BagSet) -> np.ndarray:
        """``(passages, outputs)``: what each adds to its bag's outputs, without the constants."""

    def arrays(self) -> dict[str, np.ndarray]:
        """What a blend must store of it."""


class OutOfFold(NamedTuple):
    """A cross-fitted network, which reads each training bag by the member that left it out."""

    outputs: OfTrainingBags  # to ``(bags, outputs)``
    selected: OfTrainingBags  # to a mask of the passages


def input_of(part: Part, bags: BagSet, selected: np.ndarray) -> BagSet:
    return bags.keep(selected) if part.reads_selection else bags
