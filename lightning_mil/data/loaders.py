"""Batches for a Trainer. They are gathered whole, so a DataLoader's workers would only add cost."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from lightning_mil.bags import INSTANCES_PER_BATCH, BagSet, Batch

SMALLEST_BUCKET = 128
SMALLEST_OF_SEVERAL = 16  # each target multiplies the cost of padding


def share_of(batches: Sequence[np.ndarray], rank: int, world_size: int) -> list[np.ndarray]:
    """One rank's batches. Some are repeated, since a rank with fewer steps would hang the rest."""
    n_steps = -(-len(batches) // world_size)
    return [batches[(rank + step * world_size) % len(batches)] for step in range(n_steps)]


@dataclass(eq=False)
class EvaluationLoader:
    """Every bag, in groups of like size."""

    bags: BagSet
    ranks: Callable[[], tuple[int, int]]  # this process's, and how many there are

    def plan(self) -> list[np.ndarray]:
        rank, world_size = self.ranks()
        parts = (np.array_split(group, world_size) for group in self.bags.by_size())
        return share_of([part for split in parts for part in split if len(part)], rank, world_size)

    def __len__(self) -> int:
        return len(self.plan())

    def __iter__(self) -> Iterator[Batch]:
        for bags in self.plan():
            yield Batch(self.bags, bags)


@dataclass(eq=False)
class EmbeddingLoader(EvaluationLoader):
    """Gives the bags of its own rank their features, once that rank is known."""

    embed: Callable[[np.ndarray], BagSet]
    embedded: np.ndarray = field(default_factory=lambda: np.zeros(0, int))

    def __iter__(self) -> Iterator[Batch]:
        self.embedded = np.unique(np.concatenate(self.plan()))
        self.bags = self.embed(self.embedded)
        return super().__iter__()


@dataclass(eq=False)
class TrainingLoader(EvaluationLoader):
    """Shuffled batches that depend only on the seed and the epoch, so that a run can resume.

    Bags are bucketed by size, so one huge bag does not pad the rest. With ``strata``, each of
    those is drawn equally often.
    """

    epoch: Callable[[], int]
    seed: int
    batch_size: int
    strata: np.ndarray | None = None
    min_batches: int = 1

    def plan(self) -> list[np.ndarray]:
        random = np.random.default_rng([self.seed, self.epoch()])
        rank, world_size = self.ranks()
        batches: list[np.ndarray] = []
        while len(batches) < self.min_batches * world_size:
            batches += self._one_pass(random)
        return share_of([batches[i] for i in random.permutation(len(batches))], rank, world_size)

    def _one_pass(self, random: np.random.Generator) -> list[np.ndarray]:
        smallest = SMALLEST_BUCKET if self.bags.targets.ndim == 1 else SMALLEST_OF_SEVERAL
        sizes = self.bags.n_passages
        widths = 2 ** np.ceil(np.log2(sizes.clip(min=smallest))).astype(int)
        batches = []
        for width in np.unique(widths):
            members = random.permutation(np.flatnonzero(widths == width))
            if self.strata is not None and len(counts := np.bincount(self.strata)) > 1:
                weights = 1 / counts[self.strata[members]]
                # A bucket is drawn from as often as its bags' weights say, not as their number.
                n_draws = max(round(len(widths) * weights.sum() / np.count_nonzero(counts)), 1)
                members = random.choice(members, n_draws, p=weights / weights.sum())
            size = self.batch_size
            if width > SMALLEST_BUCKET:
                size = min(size, max(INSTANCES_PER_BATCH // width, 1))
            batches += np.array_split(members, -(-len(members) // size))
        return batches
