"""The MIL classifier."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_mil.nn.pooling import Additive, Max, Pooling


class ReLULayers(nn.Sequential):
    """Linear and ReLU from each size to the next."""

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        for n_in, n_out in pairwise(sizes):
            self.extend([nn.Linear(n_in, n_out), nn.ReLU(inplace=True)])

    def forward(self, input: Tensor) -> Tensor:
        # On more than two dimensions, Linear returns a view, and a view is slow to change in place.
        rows = input.reshape(-1, input.shape[-1])
        for layer in self:
            rows = layer(rows)
        return rows.view(*input.shape[:-1], rows.shape[-1])


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Switch dropout off for a moment. A bare ``eval()`` would last into later epochs."""
    if not module.training:
        yield
        return
    module.eval()
    try:
        yield
    finally:
        module.train()


class SoftThreshold(nn.Module):
    """``softplus(z - threshold)`` and an offset. A single output gets a negative side too."""

    TYPICAL_INPUTS = 384
    GAIN = 20.0  # a mean over a usual selection then acts as a sum
    OFFSET_SPEED = 10.0  # or the weights are bent to do the offset's work

    def __init__(self, threshold: float, n_inputs: int, n_outputs: int) -> None:
        super().__init__()
        # With few inputs, the layer before would take too many steps to reach the threshold.
        self.boost = max(self.TYPICAL_INPUTS / n_inputs, 1) ** 0.5
        self.threshold = threshold
        self.offset = nn.Parameter(torch.zeros(n_outputs))

    def forward(self, outputs: Tensor, offset: Tensor | None = None) -> Tensor:
        """``offset`` stands in for its own, so that one call can serve several members."""
        outputs = self.boost * outputs.float()
        passed = F.softplus(outputs - self.threshold)
        if len(self.offset) == 1:
            passed = passed - F.softplus(-outputs - self.threshold)
        return (
            self.GAIN * passed
            + self.OFFSET_SPEED * (self.offset if offset is None else offset).float()
        )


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
        self.autoencoder = ReLULayers(autoencoder_sizes)
        self.pooling = pooling
        width = pooling.build(autoencoder_sizes[-1])
        self.head = ReLULayers([width, hidden_size] if hidden_size else [])
        last = nn.Linear(hidden_size or width, n_outputs)
        self.head.extend([nn.Dropout(dropout), last])
        if isinstance(pooling, Additive) and pooling.threshold is not None:
            threshold = SoftThreshold(pooling.threshold, last.in_features, n_outputs)
            self.head.append(threshold)
            for weight in last.parameters():  # or the policy would learn to serve a random start
                weight.data /= threshold.boost**2

    @property
    def is_additive(self) -> bool:
        return isinstance(self.pooling, Additive)

    @property
    def last_layer(self) -> nn.Linear:
        return [layer for layer in self.head if isinstance(layer, nn.Linear)][-1]

    def prior_output(self) -> Tensor | None:
        """The output of an instance that is far below the threshold, if there is one."""
        last = self.head[-1]
        return last.OFFSET_SPEED * last.offset.float() if isinstance(last, SoftThreshold) else None

    def project(self, features: Tensor) -> Tensor:
        """``(..., instances, features)`` to hidden states or, if additive, to instance outputs."""
        hidden: Tensor = self.autoencoder(features)
        return self.head(hidden).float() if self.is_additive else hidden

    def combine(self, projected: Tensor, mask: Tensor) -> Tensor:
        """Projected instances to ``(..., outputs)``, in fp32."""
        pooled: Tensor = self.pooling(projected, mask)
        return pooled if self.is_additive else self.head(pooled).float()

    def represent(self, projected: Tensor, mask: Tensor) -> Tensor:
        """Each bag after pooling. If additive: the mean and the maximum of its instance outputs."""
        pooled: Tensor = self.pooling(projected, mask).float()
        return torch.cat([pooled, Max()(projected, mask)], -1) if self.is_additive else pooled

    def forward(self, features: Tensor, mask: Tensor) -> Tensor:
        return self.combine(self.project(features), mask)


def in_fp32(layer: nn.Linear, inputs: Tensor) -> Tensor:
    """In bf16, scores tie too often to rank by, and their sigmoids round to 1."""
    with torch.autocast(inputs.device.type, enabled=False):
        return F.linear(inputs.float(), layer.weight.float(), layer.bias.float())
