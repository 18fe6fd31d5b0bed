"""Bags as every layer sees them: row numbers into one flat table, and padded batches of those."""

import copy
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch import Tensor

from lightning_mil.memory import empty_on_cpu
from lightning_mil.neutral.swaps import Swaps

INSTANCES_PER_BATCH = 16384
ROWS_BEFORE_RELEASE = 2048
TEXTS_TO_SAMPLE = 4096
SHARED_TEXTS = 0.25  # unrelated corpora have fewer in common


class Batch:
    """Bags, padded and gathered in one read. Padding repeats a bag's first instance.

    Its instances are passages, where texts are cut into those.
    It is no tuple or dataclass, whose features and targets Lightning would round to bf16.
    """

    def __init__(self, source: "BagSet", chosen: np.ndarray) -> None:
        instances = source.in_passages
        places = np.arange(instances.sizes[chosen].max())
        mask = places < instances.sizes[chosen, None]
        rows = instances.rows[instances.offsets[chosen, None] + places * mask]
        targets = torch.from_numpy(source.targets[chosen])
        self.source, self.chosen = source, chosen
        self.features: Tensor = instances.gather(rows.ravel()).unflatten(0, rows.shape)
        self.mask = torch.from_numpy(mask)  # (bags, instances): True where an instance is real
        self.rows = torch.from_numpy(rows)  # positions in ``source.in_passages.texts``
        self.keys = torch.from_numpy(instances.keys[rows])  # for randomness that follows each
        self.targets = targets.float() if targets.is_floating_point() else targets

    def changed(self, **tensors: Tensor) -> "Batch":
        batch = copy.copy(self)
        vars(batch).update(tensors)
        return batch

    def to(self, device: torch.device, **options: Any) -> "Batch":
        tensors = {name: part for name, part in vars(self).items() if isinstance(part, Tensor)}
        return self.changed(**{name: part.to(device, **options) for name, part in tensors.items()})

    def texts(self, rows: Tensor) -> list[str]:
        texts = self.source.in_passages.texts
        assert texts is not None
        return list(texts.take(rows.cpu().numpy()).to_pylist())


class Selection(NamedTuple):
    """Positions within each bag, ``(draws, bags, selected)``, and which of them are real."""

    positions: Tensor
    mask: Tensor

    def gather(self, values: Tensor) -> Tensor:
        """``(bags, instances, ...)`` to ``(draws, bags, selected, ...)``."""
        starts = torch.arange(len(values), device=values.device)[:, None] * values.shape[1]
        picked = values.flatten(0, 1).index_select(0, (self.positions + starts).flatten())
        return picked.unflatten(0, self.positions.shape)  # type: ignore[no-any-return]


class FeatureSource(Protocol):
    """Costly features of a corpus's rows, which are made when they are asked for."""

    layer_widths: Sequence[int]

    def fill(self, rows: np.ndarray) -> None: ...

    def features(self, rows: np.ndarray) -> Tensor: ...

    def n_tokens(self, rows: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True, eq=False)
class Passages:
    """A corpus's texts in short pieces. Text ``r`` has the pieces ``offsets[r]:offsets[r + 1]``."""

    offsets: np.ndarray
    starts: np.ndarray  # the character of its text at which each one starts
    texts: pa.Array
    hashes: np.ndarray  # 16 bytes each

    @cached_property
    def keys(self) -> np.ndarray:
        return np.ascontiguousarray(self.hashes.view(np.int64)[::2])


@dataclass(frozen=True, eq=False)
class BagSet:
    """Bags over a corpus. Bag ``i`` holds the corpus rows ``rows[offsets[i]:offsets[i + 1]]``.

    An instance is one of the user's texts. A model reads ``in_passages``, and gives what it finds
    back ``by_text``.
    """

    features: Tensor  # (distinct instances, features), often memory-mapped
    feature_rows: np.ndarray  # for each corpus row, or each passage, its row in ``features``
    keys: np.ndarray  # for each corpus row, an int64 hash
    texts: pa.Array | None  # for each corpus row
    rows: np.ndarray
    offsets: np.ndarray
    targets: np.ndarray  # as ``Targets.encode`` gives them
    ids: np.ndarray
    groups: np.ndarray  # what no split may part
    people: np.ndarray | None = None  # the user's own groups, if there are any
    covariates: Mapping[str, np.ndarray] = field(default_factory=dict)  # as typed
    transformer_features: FeatureSource | None = None  # where ``features`` are static
    release: Callable[[], None] | None = None  # gives a large map's pages back to the system
    passages: Passages | None = None  # if any text has several
    layer_widths: Sequence[int] = ()  # of an encoder's layers, which lie side by side in features
    swaps: Swaps | None = None  # if what learns from these bags must ignore some terms

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.diff(self.offsets)

    @cached_property
    def owners(self) -> np.ndarray:
        """The bag of each instance."""
        return np.repeat(np.arange(len(self)), self.sizes)

    @property
    def places(self) -> np.ndarray:
        """Each instance's place in its bag."""
        return np.asarray(np.arange(len(self.rows)) - self.offsets[self.owners])

    @property
    def in_passages(self) -> "BagSet":
        """The same bags, with each passage as an instance."""
        return self if self.passages is None else self._passage_bags

    @property
    def n_passages(self) -> np.ndarray:
        """Of each bag."""
        return self.in_passages.sizes

    @cached_property
    def _passage_bags(self) -> "BagSet":
        assert self.passages is not None
        rows, starts = take_ranges(self.passages.offsets, self.rows)
        of_passages = {"keys": self.passages.keys, "texts": self.passages.texts}
        return replace(self, rows=rows, offsets=starts[self.offsets], passages=None, **of_passages)

    @cached_property
    def passage_offsets(self) -> np.ndarray:
        """Where each instance starts among those of ``in_passages``, and where the last ends."""
        if self.passages is None:
            return np.arange(len(self.rows) + 1)
        return offsets_of(self.passages.offsets[self.rows + 1] - self.passages.offsets[self.rows])

    def by_text(self, values: np.ndarray) -> np.ndarray:
        """Add the values of ``in_passages`` up by text. Of True and False, any True counts."""
        if self.passages is None or not len(values):
            return values
        return np.asarray(np.add.reduceat(values, self.passage_offsets[:-1], dtype=values.dtype))

    def best_passages(self, scores: np.ndarray) -> np.ndarray:
        """For each text, the instance of ``in_passages`` that has its highest score."""
        if self.passages is None:
            return np.arange(len(self.rows))
        texts = np.repeat(np.arange(len(self.rows)), np.diff(self.passage_offsets))
        return np.asarray(np.lexsort((-scores, texts))[self.passage_offsets[:-1]])

    def each_passage_alone(self, read: Callable[["BagSet", np.ndarray], np.ndarray]) -> np.ndarray:
        """Read each passage as a bag of its own. ``read`` also gets the bags they are from."""
        if self.passages is not None:
            return self.in_passages.each_passage_alone(read)
        parts = []
        for start in range(0, len(self.rows), INSTANCES_PER_BATCH):
            owners, rows = (
                values[start : start + INSTANCES_PER_BATCH] for values in (self.owners, self.rows)
            )
            of_bags = {name: getattr(self, name)[owners] for name in ("targets", "ids", "groups")}
            of_bags |= {"offsets": np.arange(len(rows) + 1), "people": None, "covariates": {}}
            parts.append(read(replace(self, rows=rows, **of_bags), owners))
        return np.concatenate(parts)

    @property
    def bag_keys(self) -> np.ndarray:
        """A hash of each bag's instances, in any order."""
        return self.sums(self.keys[self.rows])

    @property
    def person_keys(self) -> np.ndarray:
        """A hash of each bag's person: its group as the user gave it, or else its own id."""
        names = self.ids if self.people is None else self.people
        digests = (hashlib.blake2b(str(name).encode(), digest_size=8).digest() for name in names)
        return np.frombuffer(b"".join(digests), np.int64)

    def subset(self, bags: np.ndarray) -> "BagSet":
        """Some bags, in the order given. A bag may be named twice."""
        members, offsets = take_ranges(self.offsets, bags)
        of_bags = {name: getattr(self, name)[bags] for name in ("targets", "ids", "groups")}
        of_bags["people"] = None if self.people is None else self.people[bags]
        of_bags["covariates"] = {name: cells[bags] for name, cells in self.covariates.items()}
        return replace(self, rows=self.rows[members], offsets=offsets, **of_bags)

    def keep(self, instances: np.ndarray) -> "BagSet":
        """The same bags, with only the instances that are marked True."""
        sizes = np.bincount(self.owners[instances], minlength=len(self))
        return replace(self, rows=self.rows[instances], offsets=offsets_of(sizes))

    def ranks(self, scores: np.ndarray) -> np.ndarray:
        """Each instance's place in its bag, from 0 for the highest score."""
        ranks = np.empty(len(scores), dtype=np.int64)
        order = np.lexsort((-scores, self.owners))
        ranks[order] = self.places
        return ranks

    def cut(self, size: int, seed: int) -> "BagSet":
        """At most ``size`` random instances of each bag."""
        return self.keep(self.ranks(np.random.default_rng(seed).random(len(self.rows))) < size)

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Add values of instances up by bag."""
        return np.add.reduceat(values, self.offsets[:-1], axis=0) if len(self) else values

    def equal_shares(self, among: np.ndarray) -> np.ndarray:
        """``(instances, 1)``: each bag's 1, shared between its instances that are marked True."""
        return np.asarray((among / self.sums(among.astype(int))[self.owners])[:, None])

    def instance_features(self, instances: np.ndarray | slice) -> Tensor:
        """``(instances, features)`` in fp32, on the CPU."""
        return self.gather(self.rows[instances]).float().cpu()

    def gather(self, rows: np.ndarray) -> Tensor:
        """The features of these rows of the corpus. A text's are the mean of its passages'."""
        if self.passages is not None:
            members, starts = take_ranges(self.passages.offsets, rows)
            features = self.in_passages.gather(members).float()
            lengths = torch.from_numpy(np.diff(starts)).to(features.device)
            return torch.segment_reduce(features, "mean", lengths=lengths, unsafe=True)
        places = torch.from_numpy(self.feature_rows[rows])
        if not self.features.is_cpu:
            return self.features.index_select(0, places.to(self.features.device))
        gathered = empty_on_cpu((len(places), self.features.shape[1]), self.features.dtype)
        for start in range(0, len(places), ROWS_BEFORE_RELEASE):
            some = slice(start, start + ROWS_BEFORE_RELEASE)
            torch.index_select(self.features, 0, places[some], out=gathered[some])
            if self.release:
                self.release()
        return gathered

    def sample_features(self, most: int) -> Tensor:
        """The features of at most ``most`` evenly spaced passages."""
        passages = self.in_passages
        return passages.instance_features(slice(None, None, -(-len(passages.rows) // most)))

    def folds(self, strata: np.ndarray, n_folds: int, seed: int) -> np.ndarray:
        """Each bag's fold. No group is in two, and each stratum is dealt out evenly."""
        group_of_bag, by_stratum = shuffled_groups(self.groups, strata, seed)
        return np.asarray(np.concatenate(by_stratum).argsort()[group_of_bag] % n_folds)

    def by_size(self, most: int = INSTANCES_PER_BATCH) -> Iterator[np.ndarray]:
        """Every bag once, in groups of like size that pad to at most ``most`` instances."""
        group: list[int] = []
        sizes = self.n_passages
        for bag in np.argsort(sizes, kind="stable").tolist():
            if group and (len(group) + 1) * sizes[bag] > most:
                yield np.array(group)
                group = []
            group.append(bag)
        if group:
            yield np.array(group)


@dataclass(frozen=True)
class TrainingHashes:
    """Hashes of the bags whose labels some weights have learned from, of some of their texts,
    and of their people's ids.
    """

    bags: Sequence[int] = ()
    texts: Sequence[int] = ()  # the lowest, so that any other corpus can be sampled alike
    people: Sequence[int] = ()

    @classmethod
    def from_bags(cls, learned: BagSet, tested: BagSet, has_ids: bool) -> "TrainingHashes":
        """What is also in the test split is left out, or it would bar that very split."""
        texts = np.setdiff1d(learned.keys[learned.rows], tested.keys[tested.rows])
        bags = np.setdiff1d(learned.bag_keys, tested.bag_keys)
        people = np.setdiff1d(learned.person_keys, tested.person_keys).tolist() if has_ids else []
        return cls(bags.tolist(), texts[:TEXTS_TO_SAMPLE].tolist(), people)

    def __or__(self, other: "TrainingHashes") -> "TrainingHashes":
        texts = sorted({*self.texts, *other.texts})[:TEXTS_TO_SAMPLE]
        return TrainingHashes(
            sorted({*self.bags, *other.bags}), texts, sorted({*self.people, *other.people})
        )

    def among(self, bags: BagSet) -> int:
        """How many of these bags were learned from, as they are or regrouped."""
        return int(self.has_texts_of(bags).sum())

    def has_people_of(self, bags: BagSet) -> np.ndarray:
        return np.isin(bags.person_keys, self.people)

    def has_texts_of(self, bags: BagSet) -> np.ndarray:
        known, keys = np.isin(bags.bag_keys, self.bags), bags.keys[bags.rows]
        if not known.any() and self.texts:
            sample = np.unique(keys[keys <= self.texts[-1]])
            if np.isin(sample, self.texts).sum() > SHARED_TEXTS * len(sample) + 2:
                known = bags.sums(np.isin(keys, self.texts).astype(int)) > 0
        return known


def shuffled_groups(
    groups: np.ndarray, strata: np.ndarray, seed: int
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Each bag's group, and the groups of each stratum in random order.

    A group with bags of several strata counts for the rarest, which needs it most.
    """
    group_of_bag = pd.factorize(groups, sort=True)[0]
    rarity = np.bincount(strata).argsort(kind="stable").argsort()[strata]
    stratum_of_group = pd.Series(rarity).groupby(group_of_bag).min().to_numpy()
    order = np.random.default_rng(seed).permutation(len(stratum_of_group))
    return group_of_bag, [order[stratum_of_group[order] == s] for s in np.unique(stratum_of_group)]


def offsets_of(sizes: np.ndarray) -> np.ndarray:
    """Where each of several consecutive ranges starts, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(sizes)]).astype(np.int64)


def take_ranges(offsets: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The members of the chosen ranges, and the offsets of those ranges among them."""
    sizes = offsets[chosen + 1] - offsets[chosen]
    new_offsets = offsets_of(sizes)
    shifts = np.repeat(offsets[chosen] - new_offsets[:-1], sizes)
    return np.arange(new_offsets[-1]) + shifts, new_offsets
