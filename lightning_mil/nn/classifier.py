"""The MIL classifier, the policy network and the scaling of their input."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise

import torch
from torch import Tensor, nn

from lightning_mil.nn.pooling import Additive, Pooling

LARGEST_DEVIATION = 20.0


def relu_layers(sizes: Sequence[int]) -> nn.Sequential:
    """Linear and ReLU from each size to the next."""
    layers = ((nn.Linear(n_in, n_out), nn.ReLU()) for n_in, n_out in pairwise(sizes))
    return nn.Sequential(*(part for layer in layers for part in layer))


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Switch dropout off for a moment. A bare ``eval()`` would last into later epochs."""
    was_training = module.training
    module.eval()
    try:
        yield
    finally:
        module.train(was_training)


class Scaler(nn.Module):
    """Standardises features by statistics of the training instances."""

    mean: Tensor
    scale: Tensor

    def __init__(self, n_features: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(n_features))
        self.register_buffer("scale", torch.ones(n_features))

    def fit(self, features: Tensor) -> None:
        deviation = features.std(0, correction=0)
        self.mean.copy_(features.mean(0))
        self.scale.copy_(torch.where(deviation > 1e-6, deviation, 1.0))  # some are constant

    def forward(self, features: Tensor) -> Tensor:
        standard = (features - self.mean).div_(self.scale)
        return standard.clamp_(-LARGEST_DEVIATION, LARGEST_DEVIATION)


class Classifier(nn.Module):
    """Autoencoder, pooling and head (Ziabari et al., 2024, section 3.3).

    ``project`` does all the work that concerns one instance, so that many selections from a bag
    can share it, and ``combine`` does the rest.
    """

    def __init__(
        self,
        autoencoder_sizes: Sequence[int],
        pooling: Pooling,
        hidden_size: int,
        n_outputs: int,
        dropout: float,
    ) -> None:
        super().__init__()
        self.autoencoder = relu_layers(autoencoder_sizes)
        self.pooling = pooling
        width = pooling.build(autoencoder_sizes[-1])
        self.head = relu_layers([width, hidden_size] if hidden_size else [])
        self.head.extend([nn.Dropout(dropout), nn.Linear(hidden_size or width, n_outputs)])

    @property
    def is_additive(self) -> bool:
        return isinstance(self.pooling, Additive)

    def project(self, features: Tensor) -> Tensor:
        """``(..., instances, features)`` to hidden states or, if additive, to instance outputs."""
        hidden: Tensor = self.autoencoder(features)
        if isinstance(self.pooling, Additive):
            return self.pooling.limit(self.head(hidden)).float()
        return hidden

    def combine(self, projected: Tensor, mask: Tensor) -> Tensor:
        """Projected instances to ``(..., outputs)``, in fp32."""
        pooled: Tensor = self.pooling(projected, mask)
        return pooled if self.is_additive else self.head(pooled).float()

    def represent(self, features: Tensor, mask: Tensor) -> Tensor:
        """Each bag's pooled hidden state."""
        return self.pooling(self.autoencoder(features), mask).float()  # type: ignore[no-any-return]

    def forward(self, features: Tensor, mask: Tensor) -> Tensor:
        return self.combine(self.project(features), mask)


class Policy(nn.Module):
    """Gives each instance a logit for being selected."""

    def __init__(self, n_features: int, hidden_sizes: Sequence[int]) -> None:
        super().__init__()
        sizes = [n_features, *hidden_sizes]
        self.hidden = relu_layers(sizes)
        self.score = nn.Linear(sizes[-1], 1)

    def forward(self, features: Tensor) -> Tensor:
        hidden = self.hidden(features)
        # Scores in bf16 tie too often to rank by.
        with torch.autocast(features.device.type, enabled=False):
            return self.score(hidden.float()).squeeze(-1)  # type: ignore[no-any-return]
