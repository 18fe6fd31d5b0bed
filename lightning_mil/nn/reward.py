"""Rewards say how good each of a policy's sampled selections was."""

from dataclasses import dataclass

from torch import Tensor

from lightning_mil.bags import Selection
from lightning_mil.nn.component import Component


@dataclass(frozen=True)
class Samples:
    """Selections that one step has drawn. Each member's copy of a bag counts as a bag."""

    log_likelihood: Tensor  # (draws, bags): of the true label, or minus the squared error
    outputs: Tensor  # (draws, bags, outputs): the classifier's logits, or a standardised number
    targets: Tensor  # (bags,): the class number, or the standardised number
    positions: Tensor  # (draws, bags, selected): places in the bag
    mask: Tensor  # (draws, bags, selected): False where a short bag has run out
    _features: Tensor  # of the batch, which the members share

    @property
    def instances(self) -> Tensor:
        """The selected instances' features, ``(draws, bags, selected, features)``."""
        by_member = (
            part.reshape(-1, len(self._features), part.shape[-1])
            for part in (self.positions, self.mask)
        )
        return Selection(*by_member).gather(self._features).view(*self.mask.shape, -1)


class Reward(Component):
    """Base class. A subclass keeps each constructor argument in an attribute of the same name."""

    def forward(self, samples: Samples) -> Tensor:
        """``(draws, bags)``. Only the differences between one bag's draws matter."""
        raise NotImplementedError


class LogLikelihood(Reward):
    """The classifier's log-likelihood of the true label, or minus its squared error."""

    def forward(self, samples: Samples) -> Tensor:
        return samples.log_likelihood
