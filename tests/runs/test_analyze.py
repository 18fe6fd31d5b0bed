import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import f1_score, r2_score

import lightning_mil
from lightning_mil.cli.main import main
from lightning_mil.data import TableDataModule
from lightning_mil.tasks import ReinforcedMIL
from tests.corpora import people, point_data, points
from tests.processes import forking

pytestmark = pytest.mark.xdist_group("study")


@pytest.fixture(scope="module")
def command(people_arguments):
    labels = ["--data.label=[pet,mood,age]", "--data.target={mood: regression, age: regression}"]
    return ["analyze", *people_arguments, *labels, "--data.covariates=[site]", "--folds=3"]


@pytest.fixture(scope="module")
def study(command, tmp_path_factory):
    out = tmp_path_factory.mktemp("study")
    assert main([*command, f"--out={out}", "--traceback"]) == 0
    return out


def table_of(study, name):
    return pd.read_csv(study / f"{name}.csv", keep_default_na=False, na_values=[""])


def test_the_summary_follows_from_the_out_of_fold_predictions(study):
    summary, predicted = table_of(study, "summary"), table_of(study, "predictions")
    assert list(summary) == ["target", "method", "metric", "score", "low", "high", "n"]
    assert list(predicted)[:6] == ["bag", "target", "method", "fold", "truth", "prediction"]
    assert set(summary["method"]) == {"default", "tfidf", "controls", "default+controls"}
    assert (predicted.groupby("group")["fold"].nunique() == 1).all()
    assert summary["score"].between(summary["low"], summary["high"]).all()
    scores = summary.set_index(["target", "method", "metric"])
    for (target, method), own in predicted.groupby(["target", "method"]):
        assert own["bag"].is_unique
        assert len(own) == (240 if target == "age" else 192)
        if target == "pet":
            expected = {"macro_f1": f1_score(own["truth"], own["prediction"], average="macro")}
        else:
            truth, values = own["truth"].astype(float), own["prediction"].astype(float)
            means = [side.groupby(own["group"]).mean() for side in (truth, values)]
            expected = {"r2": r2_score(truth, values), "group_r2": r2_score(*means)}
            expected["pearson_r"] = stats.pearsonr(truth, values).statistic
        for metric, value in expected.items():
            assert scores.loc[(target, method, metric), "score"] == pytest.approx(value)
    assert scores.loc[("age", "default", "group_r2"), "n"] == 120


def test_language_that_only_tracks_a_covariate_is_no_finding_and_no_gain(study):
    table = table_of(study, "table").set_index(["target", "against"])
    assert table.loc[("age", "tfidf"), "model"] > 0.5, "the language does predict it"
    assert table.loc[("age", "controls"), "low"] < 0 < table.loc[("age", "controls"), "high"]
    assert table.loc[("mood", "controls"), "low"] > 0.3
    words = table_of(study, "words")
    assert list(words)[:9] == [
        "target",
        "label",
        "word",
        "effect",
        "low",
        "high",
        "p",
        "q",
        "n_bags",
    ]
    found = words[words["q"] < 0.05].fillna("").assign(rises=lambda t: t["effect"] > 0)
    found = set(found[["target", "label", "word", "rises"]].itertuples(index=False, name=None))
    assert {("pet", "dog", "purr", False), ("pet", "dog", "bark", True)} <= found
    assert ("mood", "", "great", True) in found
    assert ("age", "", "music", True) not in found
    themes = table_of(study, "themes").query("target == 'pet' and label == 'dog'")
    assert "bark" in themes.loc[themes["effect"].idxmax(), ["theme", "example"]].str.cat()


def test_the_final_model_saw_every_bag_and_its_intervals_cover_new_people(study, cli, tmp_path):
    assert (
        len(json.loads((study / "model/manifest.json").read_text())["model"]["trained_on"]["bags"])
        == 240
    )
    new, shares = people(1000, seed=1), []
    truth = new.drop_duplicates("bag").reset_index()
    for columns in (["bag", "text", "site"], ["bag", "text"]):
        new[columns].to_csv(tmp_path / "new.csv", index=False)
        cli(
            "predict",
            "--run",
            study,
            "--data.path",
            tmp_path / "new.csv",
            "--output",
            tmp_path / "p.csv",
            *["--data.covariates=[]"] * ("site" not in columns),
        )
        predicted = pd.read_csv(tmp_path / "p.csv")
        for name in ("mood", "age"):
            covered = truth[name].between(predicted[f"{name}_low"], predicted[f"{name}_high"])
            shares.append(covered.mean())
    assert min(shares) > 0.85
    assert 0.87 < np.mean(shares) < 0.96


def test_a_rerun_does_only_what_is_missing_and_can_hide_the_text(study, command, cli, tmp_path):
    again = shutil.copytree(study, tmp_path / "again")
    (again / "cells/default-seed0-fold1.json").unlink()
    said = cli(*command, "--out", again, "--hide_text").err
    assert said.count(", seed ") == 1
    assert "[6/9]" in said
    assert "final model" not in said
    for name in ("summary", "predictions", "curves"):
        pd.testing.assert_frame_equal(table_of(again, name), table_of(study, name))
    for file in [*again.glob("*.*"), *again.glob("figures/*"), *again.glob("cells/*.json")]:
        if file.suffix != ".safetensors":
            assert not {"purr", "bark", "awful"} & set(file.read_text().replace(",", " ").split())
    assert table_of(again, "themes")["typical"].isna().all()
    with pytest.raises(lightning_mil.InputError, match="another data"):
        cli(*command, "--out", again, "--folds=4")
    with pytest.raises(lightning_mil.InputError, match="work of analyze"):
        cli("fit", *command[1:-1], "--out", again)


def test_the_report(study, visit):
    page = visit(study / "report.html")
    first = [
        page.locator(f"#table {part} tr:first-child > *").all_inner_texts()
        for part in ("thead", "tbody")
    ]
    row, expected = dict(zip(*first, strict=True)), table_of(study, "table").iloc[0]
    assert [row[name] for name in ("Bags", "People", "Baseline")] == ["192", "96", "TF-IDF"]
    assert row["Baseline's score"] == f"{expected['baseline']:.3f}"
    assert page.locator("#table tbody tr").count() == 6
    assert page.title() == f"Study: pet, mood and age ({study.name})"
    methods = page.inner_text("#methods")
    assert "the other 48 bags were left out for this outcome only" in methods
    assert "48 had a blank for pet" in methods
    stated = re.search(r"as dog if .*? bags: (.*?)\. ", methods)[1]
    cut_offs = [*map(float, re.findall(r"0\.\d+", stated))]
    pets = table_of(study, "predictions").query("target == 'pet' and method == 'default'")
    chances = pets.groupby("prediction")["p_dog"]
    assert chances.min()["dog"] > min(cut_offs) - 5e-4
    assert chances.max()["cat"] < max(cut_offs) + 5e-4
    assert "In the 240 bags with more than 2 texts, a policy" in methods
    assert not page.locator(".within").count(), "no label changes within a person"
    assert "add nothing clear to the covariates" in page.inner_text("header")
    assert "nothing survives" in page.inner_text("#target-3")
    assert "Error by subgroup" in page.inner_text("#target-1")
    assert "3-fold" in page.inner_text("#methods")
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 0)")
    assert page.locator("img").count() == len(list(study.glob("figures/*.svg"))) - 1
    assert set(table_of(study, "curves")["axis"]) == {"people", "texts"}
    page.set_viewport_size({"width": 320, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 320


@pytest.mark.usefixtures("short_epochs")
@pytest.mark.parametrize("is_joined", [False, True])
def test_the_methods_tell_a_blank_from_an_answer_that_a_setting_left_out(
    is_joined, tmp_path, visit
):
    """Joined, the answers come from a second table, and there is a second outcome."""
    answers = pd.DataFrame({"bag": range(100), "gender": ["woman", "man"] * 50})
    answers = answers.assign(age=(20 + answers["bag"] % 31).astype(str), side=answers["bag"] // 50)
    answers.loc[:13, "gender"] = [""] * 2 + ["other"] * 3 + ["both"] * 4 + ["declined"] * 5
    answers.loc[20:32, "age"] = [""] * 6 + ["-99"] * 7
    table = points(100, size=2).drop(columns="label")
    data = point_data(
        table if is_joined else table.merge(answers),
        labels=answers if is_joined else None,
        label=["gender", "side"] if is_joined else "gender",
        classes={"gender": ["woman", "man"]},
        missing={"gender": ["declined"], "age": [-99]},
        covariates="age",
    )
    lightning_mil.analyze(data, tmp_path, ReinforcedMIL(epochs=1, members=2), folds=2)
    methods = visit(tmp_path / "report.html").inner_text("#methods")
    methods = re.sub("[\u201c\u201d]", '"', methods)
    for said in (
        "Of the 100 bags that were read, 2 had a blank for gender.",
        'excluded the answer to gender in 7 bags ("both" in 4, "other" in 3).',
        'the answer to gender as missing in 5 bags ("declined").',
        "6 had a blank for age.",
        'the answer to age as missing in 7 bags ("-99").',
    ):
        assert said in methods
    left_out = re.search(r"Before that, we left out (.*?)\.", methods)[1]
    n_analysed = int(re.search(r"There were (\d+) bags", methods)[1])
    assert (
        sum(map(int, re.findall(r"\d+", left_out))) == 100 - n_analysed == (13 if is_joined else 27)
    )


def test_from_python_without_texts_or_members(tmp_path):
    model = ReinforcedMIL(bag_size=3, epochs=4, members=1)
    tables = lightning_mil.analyze(point_data(points(120)), tmp_path, model, folds=2)
    assert tables["table"][["against", "n"]].to_numpy().tolist() == [["majority", 120]]
    assert tables["table"]["low"].item() > 0.2
    assert tables["words"].empty
    assert lightning_mil.load(tmp_path).predict([np.zeros((12, 8))]) == ["0"]


def test_the_number_of_texts_is_a_control_by_default(encoder, cli, tmp_path, monkeypatch):
    context = forking()
    monkeypatch.setattr("multiprocessing.get_context", lambda method: context)
    table = people(100).assign(text=lambda t: t["text"].str[:7])
    table[(table["pet"] == "dog") | (table.index % 7 < 3)].to_csv(tmp_path / "t.csv", index=False)
    data = ["--data.path", tmp_path / "t.csv", "--data.encoder", encoder, "--data.label=pet"]
    data += ["--folds=2", "--model.epochs=1", "--trainer.limit_train_batches=3"]
    assert (
        "Add n_texts" in cli("analyze", *data, "--data.covariates=[]", "--out", tmp_path / "a").out
    )
    cli("analyze", *data, "--jobs=2", "--out", tmp_path / "b")
    assert table_of(tmp_path / "b", "table").set_index("against").loc["controls", "baseline"] == 1


def test_too_few_folds_are_refused(tmp_path):
    with pytest.raises(lightning_mil.InputError, match="2 or more folds"):
        lightning_mil.analyze(TableDataModule(people(30), label="pet"), tmp_path, folds=1)


def test_the_command_repeats_a_study_from_python(cli):
    points(40).to_csv("t.csv", index=False)
    data, model = TableDataModule("t.csv", features="f*"), ReinforcedMIL(epochs=1, members=2)
    tables = lightning_mil.analyze(data, "d", model, folds=2)
    again = cli("analyze", "--config=d/study.yaml", "--out=d")
    assert ", seed " not in again.err
    assert tables["table"].attrs["summary"] in again.out
