"""A ``VerdictPart`` in torch, for the export to trace."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_mil.verdicts.part import VerdictPart

SMALL_TOTAL = 1e-2  # below it, 1 - exp(-total) would lose its digits in fp32
LOWEST_LOGIT = -50.0


class VerdictGraph:
    def __init__(self, part: VerdictPart) -> None:
        self.weights = torch.tensor(part.scorer.weights[:, 0], dtype=torch.float32)
        self.direction = torch.tensor(part.direction, dtype=torch.float32)
        self.bias, self.spread = float(part.scorer.bias[0]) + part.spread.shift, part.spread

    def __call__(self, features: Tensor, *unused: object) -> Tensor:
        """The outputs of one bag, from its passages' features."""
        logits = (F.normalize(features) @ self.weights + self.bias).clamp(min=LOWEST_LOGIT)
        odds = logits.clamp(max=0).exp()
        each = torch.where(odds < SMALL_TOTAL, odds - odds**2 / 2, F.softplus(logits))
        total, size = each.sum(0, keepdim=True), torch.ones_like(each).sum(0, keepdim=True)
        any_sought = torch.where(total < SMALL_TOTAL, total - total**2 / 2, 1 - (-total).exp())
        prone, rate = self.spread.prone, self.spread.rate
        against = F.softplus(math.log((1 - prone) / prone) - size * math.log1p(-rate))
        return (total + any_sought.log() - against) * self.direction
