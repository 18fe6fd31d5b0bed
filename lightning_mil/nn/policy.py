"""Policies score the instances of a bag. The higher its score, the likelier one is selected."""

from torch import Tensor, nn

from lightning_mil.nn.classifier import ReLULayers, in_fp32
from lightning_mil.nn.component import Component


class Policy(Component):
    """Base class. A subclass keeps each constructor argument in an attribute of the same name."""

    def build(self, n_features: int) -> None:
        """Create the layers, now that their input is known."""

    def forward(self, instances: Tensor, mask: Tensor) -> Tensor:
        """``(bags, instances, features)`` to logits, ``(bags, instances)``.

        ``mask`` is False for padding, whose scores are ignored.
        """
        raise NotImplementedError


class MLPPolicy(Policy):
    """Scores each instance alone.

    Args:
        hidden_sizes: Widths of the hidden layers. Without them it is linear.
    """

    def __init__(self, hidden_sizes: list[int] | None = None) -> None:
        super().__init__()
        self.hidden_sizes = hidden_sizes

    def build(self, n_features: int) -> None:
        sizes = [n_features, *(self.hidden_sizes or [])]
        self.hidden = ReLULayers(sizes)
        self.score = nn.Linear(sizes[-1], 1)

    def forward(self, instances: Tensor, mask: Tensor) -> Tensor:
        return in_fp32(self.score, self.hidden(instances)).squeeze(-1)
