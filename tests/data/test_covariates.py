"""Language gains nothing from covariates that are numbered or blank, and later tables must fit."""

import json
import re

import numpy as np
import pandas as pd
import pytest

import lightning_mil
from lightning_mil import InputError
from lightning_mil.cli.main import main
from lightning_mil.data import TableDataModule
from lightning_mil.study.validation import with_size_controlled
from lightning_mil.tasks import ReinforcedMIL
from tests.corpora import filler, plain_trainer, point_data, points, streams

pytestmark = pytest.mark.usefixtures("without_reports", "short_epochs")


def with_texts(table, tells=False):
    random = np.random.default_rng(0)
    ends = np.where(np.broadcast_to(tells, len(table)), " purr purr purr", "")
    return table.assign(bag=range(len(table)), text=[filler(random) + end for end in ends])


def sites(seed=0, name="place"):
    random = np.random.default_rng(seed)
    site, levels = np.arange(240) % 24, random.choice([-4, 4], 24)
    table = pd.DataFrame({name: site + 1, "label": levels[site] + random.normal(0, 1.5, 240)})
    return with_texts(table, levels[site] > 0)


def waves():
    random, person = np.random.default_rng(0), np.arange(240) // 3
    label = 7 * (person % 2) + random.normal(0, 2, 240)
    sex = np.where(person % 2, "female", "male")
    return with_texts(pd.DataFrame({"person": person, "sex": sex, "label": label}), person % 2)


def survey(n=100):
    random = np.random.default_rng(3)
    age, sex = random.integers(18, 81, n), np.resize(["female", "male"], n)
    mood = 6 * (sex == "male") + age / 10 + random.normal(size=n)
    return with_texts(pd.DataFrame({"sex": sex, "age": age, "label": mood}))


def gain(table, encoder, tmp_path, **options):
    data = TableDataModule(table, encoder=encoder, target="regression", folds=3, **options)
    metrics = lightning_mil.fit(data, tmp_path / "run", ReinforcedMIL(epochs=1, members=2))
    assert metrics["test/language_r2"] > 0.4
    return metrics["test/gain_over_controls"]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("target", ["regression", "median"])
def test_numbered_sites_are_asked_about(seed, target):
    with pytest.raises(InputError, match=r"jumps.*'\{place: category\}'"):
        _ = TableDataModule(sites(seed), covariates="place", target=target).split


def test_a_name_that_suggests_codes_is_asked_about():
    table = sites(name="Clinic_ID").assign(label=np.arange(240) % 7)
    with pytest.raises(InputError, match="its name suggests codes"):
        _ = TableDataModule(table, covariates="Clinic_ID").split
    data = TableDataModule(table, covariates="Clinic_ID", types={"clinic id": "number"})
    assert data.split.corpus.column_types["Clinic_ID"].kind == "number"


@pytest.mark.parametrize("seed", range(10))
def test_an_age_is_a_number_whatever_its_curve(seed):
    random = np.random.default_rng(seed)
    person = np.arange(600) // 3
    age, trait = random.integers(18, 70, 200)[person], random.normal(size=200)[person]
    table = with_texts(pd.DataFrame({"person": person, "age": age}))
    for label, target in ((trait + np.sin(age / 9), "regression"), (trait > 1.5, "classes")):
        data = TableDataModule(
            table.assign(label=label), covariates="age", group="person", target=target
        )
        assert data.split.corpus.column_types["age"].kind == "number"


def test_sites_that_are_declared_leave_no_gain(encoder, tmp_path):
    assert gain(sites(), encoder, tmp_path, covariates="place", types={"place": "category"}) < 0.05


def test_a_covariate_of_the_first_wave_holds_for_the_person():
    table = waves()
    once = table.assign(sex=table["sex"].where(table.index % 3 == 0))
    options = {"group": "person", "covariates": "sex", "target": "regression"}
    filled, clean = (TableDataModule(each, **options).split for each in (once, table))
    assert filled.fingerprint == clean.fingerprint
    once.loc[1, "sex"] = "female"  # so it may change, and nothing is known of the other waves
    assert len(TableDataModule(once, **options).labelled) == 81


def test_language_does_not_gain_by_guessing_a_covariate(encoder, tmp_path):
    table = waves().drop(columns="person")
    table["sex"] = table["sex"].where(np.random.default_rng(1).random(240) < 0.5)
    assert gain(table, encoder, tmp_path / "a", covariates="sex") < 0.05
    assert gain(table, encoder, tmp_path / "b", covariates="sex", as_typed="sex") > 0.15


def test_a_study_controls_for_the_number_of_texts_only_where_it_goes_with_the_label():
    def covariates(table, **options):
        return with_size_controlled(TableDataModule(table, **options)).covariates

    table = survey().assign(label=np.arange(100) % 2)
    longer = table.loc[table.index.repeat(1 + 2 * table["label"] + table.index % 3)]
    assert covariates(longer) == ["n_texts"]
    assert covariates(longer, covariates="age") == ["age", "n_texts"]
    assert covariates(longer, types={"n_texts": "ignore"}) is None
    assert covariates(table.loc[table.index.repeat(1 + table.index % 3)]) is None


@pytest.fixture(scope="module")
def trained(tmp_path_factory, encoder):
    folder = tmp_path_factory.mktemp("survey")
    survey().to_csv(folder / "t.csv", index=False)
    data = [
        f"--data.path={folder}/t.csv",
        f"--data.encoder={encoder}",
        f"--data.cache_dir={folder}/c",
    ]
    options = ["--data.target=regression", "--data.covariates=[sex, age]", "--data.missing=[-7]"]
    model = ["--model.epochs=1", "--model.members=2"]
    assert main(["fit", *data, *options, *model, f"--out={folder}/run"]) == 0
    return folder / "run"


def test_the_types_are_printed_and_saved(trained, cli):
    columns = json.loads((trained / "data.json").read_text())["columns"]
    assert (columns["sex"]["categories"], columns["age"]["range"]) == (["female", "male"], [18, 79])
    survey(9).assign(age=[-7, *range(30, 38)]).to_csv("new.csv", index=False)
    printed = cli("predict", "--run", trained, "--data.path=new.csv").err
    assert "'age': numbers from 30 to 37; missing: '-7'" in printed


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.assign(sex=t["sex"].str[0]), "'f' in 'sex' was not in training"),
        (lambda t: t.assign(sex=t.index % 2), "'0' in 'sex' was not in training"),
        (lambda t: t.drop(columns="sex"), "reads the covariate.*'sex'"),
        (lambda t: t.assign(sex=t["sex"].where(t.index > 10)), "11 of 30 bags have no value"),
        (lambda t: t.assign(age=t["age"] * 12), "outside the training range, 18 to 79"),
        (lambda t: t.assign(age=t["age"] / 10), "outside the training range"),
        (lambda t: t.assign(age=t["age"].where(t.index > 0, 999)), "'999' in 'age' looks like a"),
        (lambda t: t.assign(age=t["age"].where(t.index > 0, 300)), "'300' in 'age' lies outside"),
    ],
)
def test_a_later_table_that_is_coded_anew_stops(change, message, trained, refusal):
    (table := change(survey(30))).to_csv("new.csv", index=False)
    for command in ("predict", "test"):
        assert re.search(message, refusal(command, "--run", trained, "--data.path=new.csv"))
    with pytest.raises(InputError, match=message):
        lightning_mil.load(trained).predict([["w1"]] * 30, covariates=table)
    task = ReinforcedMIL.load_from_checkpoint(trained / "checkpoints/main-best.ckpt")
    with pytest.raises(InputError, match=message):
        plain_trainer().predict(task, TableDataModule(table))


def test_the_ways_on_from_a_later_table(trained, cli):
    def predicted(table, *flags):
        table.drop(columns="label").to_csv("new.csv", index=False)
        cli("predict", "--run", trained, "--data.path=new.csv", *flags)
        return pd.read_csv("predictions.csv")["prediction"]

    table = survey(30)
    assert predicted(table.assign(age=table["age"].where(table.index > 0, 85))).std() > 2
    assert predicted(table.assign(age=300), "--data.as_typed=[age]").std() > 2
    alone = predicted(table.drop(columns="sex"), "--data.covariates=[]")
    with pytest.warns(lightning_mil.ModelWarning, match="language alone"):
        found = lightning_mil.load(trained).predict([[t] for t in table["text"]], covariates=[])
    np.testing.assert_allclose(found, alone, atol=1e-2)


def test_features_on_another_scale_stop():
    plain_trainer().fit(model := ReinforcedMIL(epochs=1, members=2), point_data(points(40)))
    with pytest.raises(InputError, match="in 'f3' lies outside the training range"):
        plain_trainer().predict(model, point_data(points(9).assign(f3=lambda t: 100 * t["f3"])))


def test_a_later_batch_keeps_its_people_and_the_format_of_its_times(encoder, cli, refusal):
    table = streams(40).assign(bag=lambda t: 5000 + t["bag"].str[1:].astype(int))
    table["at"] = "24/03/0" + (table["at"] + 1).astype(str)
    table.to_csv("t.csv", index=False)
    data = ["--data.path=t.csv", "--data.encoder", encoder, "--data.time=at"]
    cli(
        "fit",
        *data,
        "--data.time_format=%y/%m/%d",
        "--alert.label=rude",
        "--model.epochs=1",
        "--out=run",
    )
    is_early, monitor = table["at"] < "24/03/04", ["monitor", "--run=run", "--state=state"]
    table[is_early].to_csv("early.csv", index=False)
    table[~is_early].astype({"bag": float}).to_csv("floats.csv", index=False)
    table[~is_early].assign(bag="0" + table["bag"].astype(str)).to_csv("zeros.csv", index=False)
    for name in ("early", "floats"):
        cli(*monitor, f"--data.path={name}.csv")
    assert pd.read_csv("alerts.csv")["n_texts"].tolist() == [12] * 40
    assert "'05000' differs from '5000' only" in refusal(*monitor, "--data.path=zeros.csv")
    cli(*monitor, "--data.path=zeros.csv", "--data.types={bag: name}")
    assert pd.read_csv("alerts.csv")["n_texts"].tolist() == [12] * 40
