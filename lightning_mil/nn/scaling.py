"""Statistics of the training data."""

from collections.abc import Callable
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_mil.memory import empty_on_cpu

LARGEST_DEVIATION = 20.0
VALUES_IN_A_BLOCK = 2**18  # they stay in the processor's cache


class KeepsStatistics(nn.Module):
    """Its buffers follow it to a device, but stay fp32: in bf16, a mean year would be 8 off."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        exact = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for name, moved in dict(self.named_buffers(recurse=False)).items():
            setattr(self, name, exact[name].to(moved.device))
        return self


class Scaler(KeepsStatistics):
    """Standardises features by statistics of the training instances.

    With ``unit_length`` they are first scaled to length 1: the length of a transformer's embedding
    mostly tells how short the text is.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, n_features: int, unit_length: bool) -> None:
        super().__init__()
        self.unit_length = unit_length
        self.register_buffer("mean", torch.zeros(n_features))
        self.register_buffer("scale", torch.ones(n_features))

    def fit(self, features: Tensor) -> None:
        features = F.normalize(features.float(), dim=-1) if self.unit_length else features.float()
        deviation = features.std(0, correction=0)
        self.mean.copy_(features.mean(0))
        self.scale.copy_(torch.where(deviation > 1e-6, deviation, 1.0))  # some are constant

    def forward(self, features: Tensor) -> Tensor:
        values = features.to(torch.float32, copy=True)
        buffer = None if values.requires_grad else values  # a batch is large, so one copy serves
        if self.unit_length:
            values = F.normalize(values, dim=-1, out=buffer)
        values = torch.addcmul(-self.mean / self.scale, values, 1 / self.scale, out=buffer)
        return values.clamp_(-LARGEST_DEVIATION, LARGEST_DEVIATION)

    def in_blocks(self, features: Tensor) -> Tensor:
        """The same values. On a CPU, a large batch is then read from memory only once."""
        if not features.is_cpu or features.requires_grad or features.numel() <= VALUES_IN_A_BLOCK:
            return self.forward(features)
        rows = features.flatten(0, -2)
        values, size = (
            empty_on_cpu(rows.shape, torch.float32),
            VALUES_IN_A_BLOCK // rows.shape[1] + 1,
        )
        for block, standardised in zip(rows.split(size), values.split(size), strict=True):
            standardised.copy_(self.forward(block))
        return values.view(features.shape)
