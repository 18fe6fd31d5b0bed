"""Each person has a word of their own and a coin for a label, so only a leak beats chance."""

import json

import numpy as np
import pandas as pd
import pytest

from lightning_mil import InputError
from lightning_mil.data import TableDataModule
from tests.corpora import filler

pytestmark = pytest.mark.usefixtures("without_reports", "short_epochs")


def habits(n_people=60, n_texts=20, first=0):
    random = np.random.default_rng(first)
    rows = [
        (f"p{person}", turn, f"{filler(random, 8)} own{person}", person % 2)
        for person in range(first, first + n_people)
        for turn in range(n_texts)
    ]
    return pd.DataFrame(rows, columns=["person", "turn", "text", "label"])


def weeks(table):
    return table.assign(bag=table["person"] + "-" + (table["turn"] // 5).astype(str))


def splits_of_each_person(table, **options):
    split = TableDataModule(table, **options).split.table()
    used = split[split["split"] != "unused"]
    return used.groupby(used["bag"].str.split("-").str[0])["split"].nunique()


@pytest.mark.parametrize("name", ["person", "Author ID", "x7"])
@pytest.mark.parametrize("folds", [1, 5])
def test_an_unused_column_of_people_stops(name, folds):
    table = weeks(habits()).drop(columns="turn").rename(columns={"person": name})
    with pytest.raises(InputError, match=f"'{name}' looks like an id.*--data.group"):
        splits_of_each_person(table, folds=folds)
    assert splits_of_each_person(table, group=name, folds=folds).max() == 1
    assert splits_of_each_person(table, overlap="allow", folds=folds).max() > 1


def test_so_does_one_whose_scores_vary_within_a_person():
    table, random = weeks(habits()).drop(columns="turn"), np.random.default_rng(0)
    people, bags = table["person"].factorize()[0], table["bag"].factorize()[0]
    table["label"] = (random.normal(size=60)[people] + random.normal(size=240)[bags]).round(2)
    with pytest.raises(InputError, match="'person' looks like an id"):
        splits_of_each_person(table, target="regression")


@pytest.mark.parametrize(("width", "step"), [(8, 4), (10, 8), (6, 1), (4, 3)])
def test_windows_on_one_persons_texts_stay_together(width, step):
    table = habits()
    windows = pd.concat(
        table[table["turn"].between(start, start + width - 1)].assign(
            bag=table["person"] + f"-{start}"
        )
        for start in range(0, 21 - width, step)
    )
    assert splits_of_each_person(windows[["bag", "text", "label"]]).max() == 1


def test_a_greeting_that_everyone_writes_links_nobody():
    table = habits(n_texts=4).rename(columns={"person": "bag"})
    table.loc[table["turn"] == 0, "text"] = "good morning to all of you and welcome back again"
    assert TableDataModule(table).grouped.bags["group"].nunique() == 60


@pytest.mark.parametrize("n_texts", [2, 3, 6])
def test_nor_do_stock_sentences_that_two_people_share_by_chance(n_texts):
    stock = np.random.default_rng(0).integers(2000, size=200 * n_texts)
    table = pd.DataFrame({"text": [f"{n} is what I always say" for n in stock]})
    table = table.assign(bag=table.index // n_texts, label=table.index // n_texts % 2)
    assert table["text"].duplicated().sum() > 20
    assert TableDataModule(table).grouped.bags["group"].nunique() >= 195


def test_nor_do_short_texts_of_one_pattern_though_copies_among_them_stay_together():
    a, b, c = np.random.default_rng(0).integers(36, size=(3, 1200))
    texts = [
        f"{n} saw {a[n]} near a {b[n]} with some {c[n]} before the deadline" for n in range(1200)
    ]
    table = pd.DataFrame({"text": texts + [f"{texts[0]} again"] * 5 + [f"so {texts[1]}"]})
    groups = TableDataModule(table.assign(label=table.index % 2)).grouped.bags["group"]
    assert groups.nunique() >= 1190
    assert groups[1200:].tolist() == [groups[0]] * 5 + [groups[1]]


def copied(n_copies):
    table = habits(120, n_texts=5).rename(columns={"person": "bag"})
    table["split"] = np.where(table.index < 400, "train", "test")
    copies = table.head(5 * n_copies).assign(bag=table["bag"] + "-copy", split="test")
    return pd.concat([table, copies])


def test_copies_across_a_given_split_stop_or_leave_training():
    with pytest.raises(InputError, match=r"both sides of your split.*--data.overlap drop"):
        splits_of_each_person(copied(30), split_column="split")
    split = TableDataModule(copied(30), split_column="split", overlap="drop").split
    assert set(split.bags("unused").ids) == {f"p{person}" for person in range(30)}
    assert len(split.bags("test")) == 70


def test_a_second_column_that_links_everyone_has_a_way_on():
    table, random = weeks(habits(150, 10)).drop(columns="turn"), np.random.default_rng(0)
    bags = table["bag"].unique()
    table["dialogue"] = table["bag"].map(
        dict(zip(random.permutation(bags), np.arange(300) // 2, strict=True))
    )
    with pytest.raises(InputError, match=r"--data.overlap drop"):
        splits_of_each_person(table, group=["person", "dialogue"])
    split = TableDataModule(table, group=["person", "dialogue"], overlap="drop").split.table()
    used = table.merge(split[split["split"] != "unused"], on="bag")
    assert [used.groupby(name)["split"].nunique().max() for name in ("person", "dialogue")] == [
        1,
        1,
    ]
    assert (split["split"] == "train").sum() > 150


@pytest.fixture
def waves(encoder):
    table = weeks(habits(40))
    is_late = table.pop("turn") >= 15
    table[~is_late].to_csv("1.csv", index=False)
    table[is_late].to_csv("2.csv", index=False)
    others = weeks(habits(20, 5, first=100)).drop(columns="turn")
    pd.concat([table[is_late], others]).to_csv("mixed.csv", index=False)
    return (
        "--data.path=1.csv",
        "--data.group=person",
        f"--data.encoder={encoder}",
        "--model.epochs=1",
    )


def test_a_model_is_not_scored_on_its_training_people(waves, cli, refusal, tmp_path):
    cli("fit", *waves, "--out=run")
    trained = pd.read_csv("run/splits.csv").query("split != 'test'")["group"].nunique()
    for command in (["test"], ["explain", "--data.label=label", "--out=explained"]):
        message = refusal(*command, "--run=run/model", "--data.path=2.csv")
        assert f"trained on {trained} of these 40 bags" in message
    cli("predict", "--run=run", "--data.path=2.csv", "--output=p.csv")
    cli("test", "--run=run", "--data.path=2.csv", "--data.overlap=allow")
    mixed = ("--data.path=mixed.csv", "--data.label=label", "--data.overlap=drop")
    cli("explain", "--run=run", *mixed, "--out=new")
    assert pd.read_csv("new/evidence.csv")["bag"].nunique() == 60 - trained
    assert (
        json.loads((tmp_path / "new/data.json").read_text())["bags of training people left out"]
        == trained
    )


def test_nor_is_a_study_on_its_own_table_or_a_second_wave(waves, cli, refusal):
    cli("analyze", *waves, "--folds=2", "--out=study")
    for table in ("1.csv", "2.csv"):
        assert "which flatters any score" in refusal("test", "--run=study", f"--data.path={table}")
