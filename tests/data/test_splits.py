import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_mil import InputError
from lightning_mil.corpus.splits import split_groups
from lightning_mil.data import TableDataModule
from lightning_mil.data.loaders import EvaluationLoader, TrainingLoader
from tests.corpora import random_bags


def split_of(labels, columns=None, **options):
    table = pd.DataFrame(
        {"bag": range(len(labels)), "text": "a", "label": labels} | (columns or {})
    )
    return TableDataModule(table, **options).split


@given(
    st.lists(st.tuples(st.integers(0, 25), st.integers(0, 2)), max_size=80),
    st.integers(2, 6),
    st.integers(0, 99),
)
def test_no_group_crosses_and_each_bag_is_tested_once(bags, folds, seed):
    groups, classes = np.array([*bags, *((100 + n, n % 3) for n in range(12))]).T
    splits = [split_groups(groups, classes, seed, folds, fold) for fold in range(folds)]
    assert (sum(split == "test" for split in splits) == 1).all()
    for split in (*splits, split_groups(groups, classes, seed)):
        assert pd.Series(split).groupby(groups).nunique().max() == 1
        assert set(classes[split == "train"]) == {0, 1, 2}


def test_the_split_is_80_10_10_in_each_class_and_follows_the_seed():
    labels = ["a"] * 170 + ["b"] * 30
    split = split_of(labels)
    counts = pd.crosstab(split.truth, split.splits)[["train", "val", "test"]]
    assert counts.to_numpy().tolist() == [[136, 17, 17], [24, 3, 3]]
    assert (split.splits == split_of(labels).splits).all()
    assert (split.splits != split_of(labels, seed=1).splits).any()


def test_a_given_split_is_kept():
    columns = {"part": ["Train"] * 30 + ["TEST"] * 10}
    split = split_of(["a", "b"] * 20, columns, split_column="part")
    assert list(split.members("test")) == list(range(30, 40))
    assert len(split.members("val")) == 4
    with pytest.raises(InputError, match="in two splits"):
        split_of(["a", "b"] * 20, columns | {"g": [*range(20)] * 2}, split_column="part", group="g")


def test_spellings_of_a_label_are_one_class():
    split = split_of(["Dem", "dem ", "DEM", "Dem", "\u53f3", "\u53f3", "\u53f3", ""])
    assert split.targets.only.labels == ("Dem", "\u53f3")
    assert split.truth.tolist() == [0, 0, 0, 0, 1, 1, 1]
    assert any("read as the class 'Dem'" in note for note in split.corpus.notes)
    numbers = split_of(["10", "10.0", "10", "2", "2,0", "2", "NA"])
    assert (numbers.targets.only.labels, len(numbers.truth)) == (("2", "10"), 6)


def test_scores_bins_and_the_training_median():
    scores = [f"{n},5" for n in range(40)]
    values = np.arange(40) + 0.5
    np.testing.assert_array_equal(split_of([*scores, "n/a"], target="regression").truth, values)
    binned = split_of(scores, bins=[10.5, 30])
    assert binned.targets.only.labels == ("<10.5", "10.5 to <30", "30 or more")
    assert np.bincount(binned.truth).tolist() == [10, 20, 10]
    part = {"part": ["train"] * 11 + ["val"] * 4 + ["test"] * 25}
    halved = split_of(scores, part, target="median", split_column="part")
    np.testing.assert_array_equal(halved.truth, values >= 5.5)
    with pytest.raises(InputError, match="Row 41, bag '40': the score '2-' is not"):
        split_of([*scores, "2-"], target="regression")
    with pytest.raises(InputError, match="decimal comma or a thousands separator"):
        split_of(["1,234", "900"] * 5, target="regression")


def test_a_separate_table_of_labels():
    texts = pd.DataFrame({"user": [*"abcdefg"] * 2, "text": "x"})
    labels = pd.DataFrame({"User": [*"fedcbaz"], "y": [*"1110001"]})
    split = TableDataModule(texts, "user", label="y", labels=labels).split
    assert split.truth.tolist() == [0, 0, 0, 1, 1, 1]
    assert split.corpus.notes["bags without a label left out"] == 1
    assert split.corpus.notes["rows of the labels table without texts"] == 1


def loader_of(bags, rank=0, world=1, epoch=0, **options):
    return TrainingLoader(bags, lambda: (rank, world), lambda: epoch, 0, 8, **options)


def test_one_huge_bag_pads_no_other():
    bags = random_bags([50] * 40 + [100_000], n_features=1)
    for loader in (loader_of(bags), EvaluationLoader(bags, lambda: (0, 1))):
        assert sum(batch.mask.numel() for batch in loader) == len(bags.rows)


def test_ranks_take_equal_steps_and_cover_every_bag():
    bags = random_bags([3] * 53)
    plans = [loader_of(bags, rank, 2).plan() for rank in range(2)]
    assert len(plans[0]) == len(plans[1])
    assert set(np.concatenate(plans[0] + plans[1])) == set(range(53))
    assert set(loader_of(bags, epoch=1).plan()[0]) != set(loader_of(bags).plan()[0])


@pytest.mark.parametrize("size_of_rare_bags", [1, 300])
def test_balanced_sampling(size_of_rare_bags):
    bags = random_bags([1, size_of_rare_bags] * 200 + [1] * 1600, n_features=1)
    bags.targets[400:] = 0
    drawn = np.concatenate(loader_of(bags, strata=bags.targets).plan())
    assert bags.targets[drawn].mean() == pytest.approx(0.5, abs=0.04)
