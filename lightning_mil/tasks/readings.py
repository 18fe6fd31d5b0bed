"""What a model makes of bags, for one batch and gathered for a whole set."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lightning_mil.bags import BagSet, Batch, take_ranges

T = TypeVar("T")


class Reading(NamedTuple):
    """One batch. A sampled selector makes several draws; the details describe the first."""

    outputs: Tensor  # (draws, bags, outputs): logits, or values for regression
    selected: Tensor  # (bags, instances)
    representations: Tensor  # (bags, width)
    scores: Tensor | None = None  # (bags, instances, outputs), where they are exact


class BatchResult(NamedTuple):
    """A ``Reading`` on the CPU, without its padding. ``Trainer.predict`` returns these."""

    bags: Tensor
    outputs: Tensor
    selected: Tensor
    representations: Tensor
    scores: Tensor | None

    @classmethod
    def of(cls, batch: Batch, reading: Reading) -> "BatchResult":
        return cls(
            batch.bags.cpu(),
            reading.outputs.cpu(),
            reading.selected[batch.mask].cpu(),
            reading.representations.cpu(),
            None if reading.scores is None else reading.scores[batch.mask].cpu(),
        )


@dataclass(frozen=True)
class Readings:
    """A whole BagSet, in its order. Values of instances are flat, like ``BagSet.rows``."""

    outputs: np.ndarray
    selected: np.ndarray
    representations: np.ndarray
    scores: np.ndarray | None

    @classmethod
    def assemble(cls, bags: BagSet, results: Sequence[BatchResult]) -> "Readings":
        """Put batches in order. A bag that was read twice counts once."""
        order = torch.cat([result.bags for result in results]).numpy()
        bag_places = np.unique(order, return_index=True)[1]
        instance_places = take_ranges(bags.subset(order).offsets, bag_places)[0]
        scores = [result.scores for result in results if result.scores is not None]
        return cls(
            torch.cat([result.outputs for result in results], 1).double().numpy()[:, bag_places],
            torch.cat([result.selected for result in results]).numpy()[instance_places],
            torch.cat([result.representations for result in results]).numpy()[bag_places],
            torch.cat(scores).double().numpy()[instance_places] if scores else None,
        )


def from_all_ranks(items: list[T], world_size: int) -> list[T]:
    """Join every rank's list. Unlike ``all_gather``, it takes lists of unlike lengths."""
    if world_size == 1:
        return items
    lists: list[list[T]] = [[] for _ in range(world_size)]
    with torch.inference_mode(False):
        dist.all_gather_object(lists, items)
    return [item for part in lists for item in part]
