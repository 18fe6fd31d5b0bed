"""Bags as every layer sees them: row numbers into one flat table, and padded batches of those."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

INSTANCES_PER_BATCH = 16384


class Batch(NamedTuple):
    """Padded bags. ``mask`` is True where an instance is real."""

    features: Tensor  # (bags, instances, features)
    mask: Tensor  # (bags, instances)
    rows: Tensor  # (bags, instances): positions in ``texts``
    keys: Tensor  # (bags, instances): a hash of each instance, for randomness that follows it
    bags: Tensor  # (bags,): positions in the BagSet
    targets: Tensor  # (bags,)
    texts: pa.Array | None = None

    def to(self, device: torch.device, **options: Any) -> "Batch":
        """The same batch on a device. Lightning calls this in place of its slower search."""
        parts: list[Any] = [p.to(device, **options) if isinstance(p, Tensor) else p for p in self]
        return Batch(*parts)


class Selection(NamedTuple):
    """Positions within each bag, ``(draws, bags, selected)``, and which of them are real."""

    positions: Tensor
    mask: Tensor

    def gather(self, values: Tensor) -> Tensor:
        """``(bags, instances, ...)`` to ``(draws, bags, selected, ...)``."""
        starts = torch.arange(len(values), device=values.device)[:, None] * values.shape[1]
        picked = values.flatten(0, 1).index_select(0, (self.positions + starts).flatten())
        return picked.unflatten(0, self.positions.shape)  # type: ignore[no-any-return]

    def draw(self, index: int) -> "Selection":
        """One of the draws."""
        return Selection(self.positions[index, None], self.mask[index, None])


@dataclass(frozen=True)
class Problem:
    """What a model must know of its data in order to build its layers."""

    n_features: int
    n_classes: int  # 0 for regression
    seed: int = 0
    encoder: str | None = None  # the transformer that made the features, if one did

    @property
    def n_outputs(self) -> int:
        return self.n_classes or 1


@dataclass(frozen=True, eq=False)
class BagSet:
    """Bags over a corpus. Bag ``i`` holds the corpus rows ``rows[offsets[i]:offsets[i + 1]]``."""

    features: Tensor  # (distinct instances, features), often memory-mapped
    feature_rows: np.ndarray  # for each corpus row, its row in ``features``
    keys: np.ndarray  # for each corpus row, an int64 hash
    texts: pa.Array | None  # for each corpus row
    rows: np.ndarray
    offsets: np.ndarray
    targets: np.ndarray

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.diff(self.offsets)

    @cached_property
    def owners(self) -> np.ndarray:
        """The bag of each instance."""
        return np.repeat(np.arange(len(self)), self.sizes)

    def subset(self, bags: np.ndarray) -> "BagSet":
        """Some bags, in the order given. A bag may be named twice."""
        members, offsets = take_ranges(self.offsets, bags)
        return replace(self, rows=self.rows[members], offsets=offsets, targets=self.targets[bags])

    def keep(self, instances: np.ndarray) -> "BagSet":
        """The same bags, with only the instances that are marked True."""
        sizes = np.bincount(self.owners[instances], minlength=len(self))
        return replace(self, rows=self.rows[instances], offsets=offsets_of(sizes))

    def ranks(self, scores: np.ndarray) -> np.ndarray:
        """Each instance's place in its bag, from 0 for the highest score."""
        ranks = np.empty(len(scores), dtype=np.int64)
        order = np.lexsort((-scores, self.owners))
        ranks[order] = np.arange(len(scores)) - self.offsets[self.owners]
        return ranks

    def cut(self, size: int, seed: int) -> "BagSet":
        """At most ``size`` random instances of each bag."""
        return self.keep(self.ranks(np.random.default_rng(seed).random(len(self.rows))) < size)

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Add values of instances up by bag."""
        return np.add.reduceat(values, self.offsets[:-1], axis=0)

    def instance_features(self, instances: np.ndarray | slice) -> Tensor:
        """``(instances, features)`` in fp32, on the CPU."""
        rows = torch.from_numpy(self.feature_rows[self.rows[instances]])
        return self.features.index_select(0, rows.to(self.features.device)).float().cpu()

    def sample_features(self, most: int) -> Tensor:
        """The features of at most ``most`` evenly spaced instances."""
        return self.instance_features(slice(None, None, -(-len(self.rows) // most)))

    def batch(self, bags: np.ndarray) -> Batch:
        """Gather bags in one read. Padding repeats a bag's first instance."""
        places = np.arange(self.sizes[bags].max())
        mask = places < self.sizes[bags, None]
        rows = self.rows[self.offsets[bags, None] + places * mask]
        wanted = torch.from_numpy(self.feature_rows[rows].ravel()).to(self.features.device)
        features = self.features.index_select(0, wanted).unflatten(0, rows.shape)
        parts = (mask, rows, self.keys[rows], bags, self.targets[bags])
        return Batch(features, *map(torch.from_numpy, parts), texts=self.texts)  # type: ignore[misc]

    def by_size(self, most: int = INSTANCES_PER_BATCH) -> Iterator[np.ndarray]:
        """Every bag once, in groups of like size that pad to at most ``most`` instances."""
        group: list[int] = []
        for bag in np.argsort(self.sizes, kind="stable").tolist():
            if group and (len(group) + 1) * self.sizes[bag] > most:
                yield np.array(group)
                group = []
            group.append(bag)
        if group:
            yield np.array(group)


def offsets_of(sizes: np.ndarray) -> np.ndarray:
    """Where each of several consecutive ranges starts, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(sizes)]).astype(np.int64)


def take_ranges(offsets: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The members of the chosen ranges, and the offsets of those ranges among them."""
    sizes = offsets[chosen + 1] - offsets[chosen]
    new_offsets = offsets_of(sizes)
    shifts = np.repeat(offsets[chosen] - new_offsets[:-1], sizes)
    return np.arange(new_offsets[-1]) + shifts, new_offsets
