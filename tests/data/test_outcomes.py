"""Untidy labels, covariates, and groups of several columns."""

import numpy as np
import pandas as pd
import pytest

from lightning_mil import InputError
from lightning_mil.data import CongressDataModule, TableDataModule
from lightning_mil.recipes.parser import RecipeParser
from lightning_mil.tables.covariates import Covariate
from tests.corpora import write_congress

SCALE = ["Disagree", "Neither", "Agree"]


def survey(n=60, **columns):
    cells = {name: np.resize(np.array(own, dtype=object), n) for name, own in columns.items()}
    return pd.DataFrame({"bag": range(n), "text": [f"word{row}" for row in range(n)]} | cells)


def split_of(table, tmp_path, *arguments):
    table.to_csv(tmp_path / "t.csv", index=False)
    return RecipeParser([f"--data.path={tmp_path}/t.csv", *arguments]).recipe().data.split


@pytest.mark.parametrize(
    ("classes", "labels", "counts"),
    [
        ("[male, Female]", ("male", "female"), [29, 30]),
        ("{other: female}", ("female", "male"), [31, 29]),
        ("{other: null}", ("female", "male"), [30, 29]),
        ("{not male: [female, other]}", ("male", "not male"), [29, 31]),
        ("{label: [female, male]}", ("female", "male"), [30, 29]),
    ],
)
def test_a_rare_class_is_left_out_or_merged(classes, labels, counts, tmp_path):
    table = survey(label=["male", "female"])
    table.loc[0, "label"] = "other"
    with pytest.raises(InputError, match=r"'other' is too rare.*--data\.classes"):
        split_of(table, tmp_path)
    split = split_of(table, tmp_path, f"--data.classes={classes}")
    assert (split.targets.only.labels, np.bincount(split.truth).tolist()) == (labels, counts)


def test_yes_and_no_are_classes_though_yaml_reads_them_as_truth_values(tmp_path):
    table = survey(label=["Yes", "No", "Maybe"])
    assert split_of(table, tmp_path, "--data.classes=[yes, no]").targets.only.labels == (
        "Yes",
        "No",
    )
    merged = split_of(table, tmp_path, "--data.classes={maybe: no}")
    assert np.bincount(merged.truth).tolist() == [40, 20]


def test_the_steps_of_a_scale_are_numbers(tmp_path):
    table = survey(likes=["agree", "NA", "Disagree", "Neither"], pet=["cat", "dog", ""])
    several = ["--data.label=[pet, likes]", "--data.target={likes: regression}"]
    with pytest.raises(InputError, match=r"not a plain number.*--data\.classes"):
        split_of(table, tmp_path, *several)
    split = split_of(table, tmp_path, *several, f"--data.classes={{likes: {SCALE}}}")
    np.testing.assert_equal(split.truth[:4], [[0, 3], [1, np.nan], [np.nan, 1], [0, 2]])
    assert len(split.corpus) == 55


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data.classes=[Agree, Disagre]"], "Did you mean 'Disagree'"),
        (["--data.classes=[Agree, Disagree]", "--data.target=regression"], "lacks 'Neither'"),
        (["--data.target={lable: regression}"], "Did you mean 'label'"),
        (["--data.label=[label, Label]"], "twice"),
        (["--data.label=[label, same]", "--data.types={age: ignore}"], "same: Every bag"),
        (["--data.covariates=[label]"], "both a label and a covariate"),
        (["--data.covariates=[age]"], "row 22: 'forty' in 'age' is not a plain number"),
        (["--data.covariates=[agee]"], "Did you mean 'age'"),
        (["--data.min_words=2"], "2 or more words"),
    ],
)
def test_what_cannot_be_read_is_named(arguments, message, tmp_path):
    with pytest.raises(InputError, match=message):
        split_of(
            survey(label=SCALE, same=["a"], age=[*range(20, 40), "forty"]), tmp_path, *arguments
        )


def test_covariates_as_people_type_them():
    typed = survey(
        label=SCALE, age=["20,5", "NA", "-99", ".", "40"], sex=["F", "f ", "", "M", "NA"]
    )
    cells = TableDataModule(typed, covariates=["Age", "sex"], missing=-99).corpus.covariates
    age, sex = (Covariate.from_cells(name, own).columns(own[:5]) for name, own in cells.items())
    assert age[1].tolist() == [True, False, False, False, True]
    assert age[0][[0, 4]].tolist() == [[0], [1]]
    assert sex[0].tolist() == [[1, 0], [1, 0], [0, 0], [0, 1], [0, 0]]


def test_bags_with_too_few_words_are_left_out_and_counted():
    texts = [
        "don't stop \u2014 now",
        "one two three four",
        "\u79c1\u306f\u732b\u3060",
        "a, b, c, d, e",
    ]
    corpus = TableDataModule(survey(8, label=["a"]).assign(text=texts * 2), min_words=4).labelled
    assert corpus.texts.to_pylist() == texts[1:] * 2
    assert corpus.notes["bags of under 4 words left out"] == 2


def test_no_column_of_groups_crosses_a_split(tmp_path):
    rows = np.arange(240)
    table = survey(240, label=["a", "b"], person=rows // 2, dialogue=rows // 4 * 2 + rows % 2)
    split = split_of(table, tmp_path, "--data.group=[person, dialogue]")
    for column in ("person", "dialogue"):
        assert pd.Series(split.splits).groupby(table[column]).nunique().max() == 1
    assert split.corpus.bags["group"].nunique() == 60
    assert split.corpus.bags["person"].nunique() == 120
    with pytest.raises(InputError, match="link 240 of the 240 bags"):
        split_of(
            table.assign(dialogue=(rows + 1) // 2), tmp_path, "--data.group=[person, dialogue]"
        )


@pytest.mark.parametrize("target", ["classes", "regression"])
def test_an_unused_id_that_fixes_the_label_stops_a_split(target):
    random = np.random.default_rng(0)
    person = random.integers(60, size=200)
    score = random.integers(20, 70, 60)[person]
    label = score if target == "regression" else score > 45
    others = {"dialogue": np.arange(200) // 2, "born": 2020 - score, "half": score / 2}
    table = survey(200, label=label, worker=person, site=["a", "b", "c"], **others)
    for data in (
        TableDataModule(table, target=target),
        TableDataModule(table[["bag", "text"]], labels=table.drop(columns="text"), target=target),
    ):
        with pytest.raises(InputError, match=r"'worker' looks like an id.*'\{worker: ignore\}'"):
            _ = data.split
    for options in ({"group": "worker"}, {"types": {"Worker": "ignore"}}):
        assert len(TableDataModule(table, target=target, **options).split.corpus) == 200


def test_congress_has_several_labels_and_covariates(tmp_path):
    folder = write_congress(tmp_path / "hein")
    options = {"ages": str(folder / "ages.csv"), "target": {"age": "regression"}}
    split = CongressDataModule(
        str(folder), ["party", "age"], covariates=["gender"], **options
    ).split
    assert split.truth[:2].tolist() == [[0, 32], [1, 47]]
    assert split.corpus.columns("covariate")["gender"][:4].tolist() == [*"FFMM"]
