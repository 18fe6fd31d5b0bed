"""Stratified splits that no group crosses."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from lightning_mil.errors import InputError

SPLITS = ("train", "val", "test")
ALIASES = {"training": "train", "testing": "test"} | dict.fromkeys(
    ("dev", "valid", "validation"), "val"
)
HELD_OUT_SHARE = 0.1
GROUPS_PER_QUANTILE = 30


def check_classes(groups: np.ndarray, classes: np.ndarray, names: Sequence[str]) -> None:
    """Refuse classes that cannot be in all three splits."""
    if len(set(classes)) < 2:
        raise InputError(f"Every bag has the label {names[classes[0]]!r}: a single class.")
    counts = pd.Series(groups).groupby(classes).nunique().reindex(range(len(names)), fill_value=0)
    if counts.min() < len(SPLITS):
        hint = " If the labels are scores, set --data.target regression." * (len(names) > 10)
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
    group_of_bag, by_stratum = _shuffled_groups(groups, strata, seed)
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


def _shuffled_groups(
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
