"""Stratified splits that no group crosses."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
import pandas as pd

from lightning_mil.bags import BagSet, TrainingHashes, shuffled_groups
from lightning_mil.corpus.corpus import Corpus
from lightning_mil.corpus.groups import has_ids, without_linked
from lightning_mil.errors import InputError
from lightning_mil.tables.covariates import Covariate
from lightning_mil.tables.labels import label_values
from lightning_mil.tables.outcomes import Outcome
from lightning_mil.targets import Classes, Target, Targets

SPLITS = ("train", "val", "test")
ALIASES = {"training": "train", "testing": "test"} | dict.fromkeys(
    ("dev", "valid", "validation"), "val"
)
HELD_OUT_SHARE = 0.1
GROUPS_PER_QUANTILE = 30


@dataclass(frozen=True)
class SplitCorpus:
    """The labelled bags, with each one's target and split."""

    corpus: Corpus
    targets: Targets
    truth: np.ndarray
    splits: np.ndarray
    has_labels: ClassVar[bool] = True

    @classmethod
    def from_corpus(
        cls, corpus: Corpus, outcomes: Sequence[Outcome], seed: int, folds: int, fold: int
    ) -> "SplitCorpus":
        groups = corpus.bags["group"].to_numpy(object)
        columns = [np.array(cells, dtype=object) for cells in corpus.labels.values()]
        found = [_target_of(*each, groups, corpus) for each in zip(outcomes, columns, strict=True)]
        strata = _joint_strata(found)
        if "split" in corpus.bags and folds == 1:
            assigned = complete_split(corpus.bags["split"], groups, strata, seed)
        else:
            assigned = split_groups(groups, strata, seed, folds, fold)
        assigned = without_linked(corpus, assigned)
        targets = []
        for outcome, labels, (target, _) in zip(outcomes, columns, found, strict=True):
            trained = labels[(assigned == "train") & (labels != "")].tolist()
            if outcome.kind == "median" and trained:
                target = Classes.of_median(label_values(trained))
            targets.append(replace(target, name=outcome.name))
        split = cls(corpus, Targets(targets), Targets(targets).encode(corpus.labels), assigned)
        split._check()
        return split

    def members(self, split: str) -> np.ndarray:
        return np.flatnonzero(self.splits == split)

    @cached_property
    def all_bags(self) -> BagSet:
        """Without an encoder's features."""
        return self.corpus.as_bags(self.truth)

    def bags(self, split: str) -> BagSet:
        return self.all_bags.subset(self.members(split))

    def corpus_of(self, split: str) -> Corpus:
        return self.corpus.subset(self.members(split))

    @property
    def has_joined_groups(self) -> bool:
        """Whether copies, or further columns of groups, have joined any of the user's groups."""
        bags = self.corpus.bags
        return bool((bags["group"] != bags.get("person", bags["bag"])).any())

    def training_hashes(self) -> TrainingHashes:
        """Of the bags whose labels training sees."""
        learned = self.all_bags.subset(np.flatnonzero(np.isin(self.splits, ("train", "val"))))
        return TrainingHashes.from_bags(learned, self.bags("test"), has_ids(self.corpus))

    def table(self) -> pd.DataFrame:
        return self.corpus.bags[["bag", "group"]].assign(split=self.splits)

    @cached_property
    def fingerprint(self) -> str:
        parts = (self.corpus.fingerprint, self.splits.tolist(), self.truth.tolist())
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def _check(self) -> None:
        truths = self.targets.truths(self.truth)
        for target, (places, truth) in zip(self.targets, truths, strict=True):
            whose = f" with a label for {target.name}" * (len(self.targets) > 1)
            for name in SPLITS:
                if not len(found := truth[self.splits[places] == name]):
                    raise InputError(f"Too few groups to split: none{whose} is left for {name}.")
                absent = sorted(set(range(len(target.labels))) - set(found))
                if absent and name == "train":
                    label = target.labels[absent[0]]
                    raise InputError(f"Too few groups to split: no training bag is {label!r}.")
                if absent:
                    self.corpus.notes[f"classes{whose} missing from the {name} split"] = len(absent)
        for name, cells in self.all_bags.covariates.items():
            Covariate.from_cells(name, cells)  # refuses what it cannot read


def _target_of(
    outcome: Outcome, labels: np.ndarray, groups: np.ndarray, corpus: Corpus
) -> tuple[Target, np.ndarray]:
    """A target, and each bag's stratum for it: -1 without a label."""
    known, strata = labels != "", np.full(len(labels), -1)
    given, target = labels[known].tolist(), Target.from_stored([])
    try:
        if not given:
            raise InputError("No bag has this label.")
        if outcome.kind != "classes":
            strata[known] = quantile_strata(groups[known], label_values(given))
            return target, strata
        if outcome.bins:
            target = Classes.of_bins(outcome.bins)
        else:
            target = Classes.of_labels(given, corpus.notes, outcome.order)
        strata[known] = target.encode(given)
        check_classes(groups[known], strata[known], target.labels)
    except InputError as error:
        raise InputError(f"{outcome.name}: {error}") if len(corpus.labels) > 1 else error from None
    return target, strata


def _joint_strata(found: Sequence[tuple[Target, np.ndarray]]) -> np.ndarray:
    """A bag counts for the target where it is rarest: by its class, or by having a number."""
    sizes, numbered, first = [], [], 0
    for target, strata in found:
        known = strata >= 0
        size = np.bincount(strata[known])[strata] if target.labels else known.sum()
        sizes.append(np.where(known, size, np.inf))
        numbered.append(first + strata)
        first += strata.max() + 1
    joint = np.array(numbered)[np.argmin(sizes, 0), np.arange(len(sizes[0]))]
    return np.asarray(joint)


def check_classes(groups: np.ndarray, classes: np.ndarray, names: Sequence[str]) -> None:
    """Refuse classes that cannot be in all three splits."""
    if len(set(classes)) < 2:
        raise InputError(f"Every bag has the label {names[classes[0]]!r}: a single class.")
    counts = pd.Series(groups).groupby(classes).nunique().reindex(range(len(names)), fill_value=0)
    if counts.min() < len(SPLITS):
        hint = " If the labels are scores, set --data.target regression." * (len(names) > 10)
        hint = hint or (
            " To leave that class out, name it in --data.missing. To merge it with another, or to "
            "list those to keep, use --data.classes."
        )
        raise InputError(
            f"Too few groups to split: the class {names[counts.idxmin()]!r} is too rare, with "
            f"{counts.min()} of the 3 groups that training, validation and test need.{hint}"
        )


def quantile_strata(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Strata for numeric targets."""
    if len(set(values)) < 2:
        raise InputError(f"Every bag has the score {values[0]:g}, so there is nothing to learn.")
    n_groups = len(set(groups))
    if n_groups < 2 * len(SPLITS):
        raise InputError(f"Too few groups to split: {n_groups}, where scores need at least 6.")
    means = pd.Series(values).groupby(groups).mean()
    n_strata = np.clip(n_groups // GROUPS_PER_QUANTILE, 1, 10)
    strata = (means.rank(method="first") - 1) * n_strata // n_groups
    return np.asarray(strata.loc[groups].to_numpy().astype(int))


def split_groups(
    groups: np.ndarray, strata: np.ndarray, seed: int, folds: int = 1, fold: int = 0
) -> np.ndarray:
    """Each bag's split: 80/10/10 or, with folds, a test fold and validation cut from the rest."""
    if not 0 <= fold < folds:
        raise InputError(f"fold is {fold}, but must be from 0 to {folds - 1}.")
    group_of_bag, by_stratum = shuffled_groups(groups, strata, seed)
    if folds > group_of_bag.max() + 1:
        raise InputError(f"Too few groups to split: {group_of_bag.max() + 1} for {folds} folds.")
    splits = np.full(group_of_bag.max() + 1, "train", dtype=object)
    dealt = 0
    for members in by_stratum:
        held_out = max(round(len(members) * HELD_OUT_SHARE), 1)
        places = np.arange(len(members))
        tested = places < held_out if folds == 1 else (places + dealt) % folds == fold
        dealt += len(members)
        splits[members[tested]] = "test"
        rest = np.roll(members[~tested], -fold * held_out)  # each fold validates on other groups
        splits[rest[: min(held_out, len(rest) - 1)]] = "val"
    return np.asarray(splits[group_of_bag])


def complete_split(
    given: pd.Series, groups: np.ndarray, strata: np.ndarray, seed: int
) -> np.ndarray:
    """The user's own split. Validation is cut from training if there is none."""
    splits = given.str.lower().replace(ALIASES).to_numpy(dtype=object, copy=True)
    if unknown := set(splits) - set(SPLITS):
        raise InputError(f"The split column holds {min(unknown)!r}. Use train, val or test.")
    if missing := {"train", "test"} - set(splits):
        raise InputError(f"The split column has no {min(missing)} bags.")
    crossing = pd.Series(splits).groupby(groups).nunique()
    if crossing.max() > 1:
        raise InputError(f"The group {crossing.idxmax()!r} is in two splits.")
    if "val" not in set(splits):
        train = np.flatnonzero(splits == "train")
        held_out = split_groups(groups[train], strata[train], seed) == "test"
        splits[train[held_out]] = "val"
    return np.asarray(splits)
