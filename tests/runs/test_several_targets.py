"""One model of several targets, with covariates and groups, in every way in."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from scipy.special import softmax

import lightning_mil
from lightning_mil import InputError, ModelWarning, tasks
from lightning_mil.cli.main import main
from lightning_mil.data import TableDataModule
from tests.corpora import people, plain_trainer, point_data, points, scores_of, trained
from tests.processes import on_two_ranks, run_command

pytestmark = pytest.mark.xdist_group("several")
COLUMNS = ["bag", "pet", "pet_p_cat", "pet_p_dog", "mood", "n_texts"]


@pytest.fixture(scope="module")
def several(people_arguments, tmp_path_factory):
    out = tmp_path_factory.mktemp("several")
    assert main(["fit", *people_arguments, f"--out={out}", "--traceback"]) == 0
    return out


def two_labels(n_bags=200):
    table = points(n_bags)
    high = (table["bag"] // 2 % 2 == 1) & (np.arange(len(table)) % 12 < 2)
    table["f1"] += 5 * high
    return table.assign(size=(table["bag"] // 2 % 2 * 10.0 + 1990).mask(table["bag"] % 5 == 0))


def two_label_data(**options):
    labels = {"label": ["label", "size"], "target": {"size": "regression"}}
    return point_data(two_labels(), **labels | options)


def test_each_target_is_scored_on_the_bags_that_have_its_label(several):
    metrics = json.loads((several / "metrics.json").read_text())
    assert metrics["test/pet/macro_f1"] > 0.9
    assert metrics["test/mood/r2"] > 0.6
    assert {"test/mood/pearson_r", "test/mood/tfidf_r2", "test/pet/group_macro_f1"} < set(metrics)
    assert len(pd.read_csv(several / "splits.csv")) == 240
    predicted = pd.read_csv(several / "predictions.csv")
    assert list(predicted) == [*COLUMNS, "group"]
    source = people(120, 2).drop_duplicates("bag").set_index("bag").loc[predicted["bag"]]
    known = source["person"].str[1:].astype(int).to_numpy() < 96
    errors = (predicted["mood"].to_numpy() - source["mood"].to_numpy())[known]
    assert metrics["test/mood/mae"] == pytest.approx(np.abs(errors).mean())
    assert metrics["test/mood/n_groups"] == known.sum() / 2


def test_each_target_has_its_own_selection_and_exact_evidence(several, cli, tmp_path):
    people(30, seed=1)[["bag", "text"]].to_csv(tmp_path / "new.csv", index=False)
    new = ["--run", several, "--data.path", tmp_path / "new.csv"]
    cli("explain", *new, "--out", tmp_path / "out")
    cli("predict", *new, "--output", tmp_path / "p.csv")
    predicted, evidence = (
        pd.read_csv(tmp_path / "p.csv"),
        pd.read_csv(tmp_path / "out/evidence.csv"),
    )
    pd.testing.assert_frame_equal(predicted, pd.read_csv(tmp_path / "out/predictions.csv"))
    assert list(predicted) == COLUMNS
    sums = evidence.drop(columns="text").groupby("bag", sort=False).sum()
    np.testing.assert_allclose(sums["mood_score"], predicted["mood"], atol=1e-5)
    shares = softmax(sums[["pet_score_cat", "pet_score_dog"]], 1)
    np.testing.assert_allclose(shares[:, 1], predicted["pet_p_dog"], atol=1e-5)
    assert (evidence["pet_selected"] != evidence["mood_selected"]).mean() > 0.2

    model = lightning_mil.load(several)
    bags = evidence.groupby("bag", sort=False)["text"].agg(list).tolist()
    assert [each["pet"] for each in model.predict(bags)] == predicted["pet"].tolist()
    np.testing.assert_allclose(model.of("pet").predict_proba(bags), shares, atol=1e-3)
    assert list(model.explain(bags)) == list(evidence)
    with pytest.raises(InputError, match="Choose one of the targets"):
        model.predict_proba(bags)


def test_a_person_gets_one_prediction(several, cli, tmp_path):
    people(20, 3, seed=1).to_csv(tmp_path / "new.csv", index=False)
    command = ["predict", "--run", several, "--data.path", tmp_path / "new.csv"]
    for _ in range(2):  # its own file is replaced
        assert "20 groups" in cli(*command, "--output", tmp_path / "p.csv").out
    bags, groups = pd.read_csv(tmp_path / "p.csv"), pd.read_csv(tmp_path / "p-groups.csv")
    assert list(groups) == ["group", *COLUMNS[1:-1], "n_bags", "n_texts"]
    np.testing.assert_allclose(groups["mood"], bags.groupby("group", sort=False)["mood"].mean())
    (tmp_path / "q-groups.csv").write_text("mine")
    assert "not ours" in cli(*command, "--output", tmp_path / "q.csv").err
    assert (tmp_path / "q-groups.csv").read_text() == "mine"


def test_a_second_sample_gets_intervals_baselines_and_a_file(several, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    others = people(40, 2, seed=2)
    others.assign(bag="n" + others["bag"], person="n" + others["person"]).to_csv(
        "second.csv", index=False
    )
    printed = cli("test", "--run", several, "--data.path=second.csv")
    assert "tfidf" in printed.out
    assert "unlike" not in printed.err
    scores = json.loads((tmp_path / "test-metrics.json").read_text())
    assert scores["test/mood/r2_low"] < scores["test/mood/r2"] < scores["test/mood/r2_high"]
    assert scores["test/mood/majority_r2"] <= 0 < 0.5 < scores["test/mood/tfidf_r2"]
    assert scores["test/pet/n_groups"] == 40
    cli("test", "--run", several, "--data.path=second.csv", "--data.label=mood", "--output=m.json")
    alone = json.loads((tmp_path / "m.json").read_text())
    assert alone == pytest.approx({key: scores[key] for key in scores if "/mood/" in key})


def test_the_stored_baseline_is_the_one_that_was_tested(several, people_arguments, cli, tmp_path):
    table = pd.read_csv(people_arguments[0].partition("=")[2])
    tested = pd.read_csv(several / "predictions.csv")["bag"]
    table[table["bag"].isin(tested)].to_csv(tmp_path / "t.csv", index=False)
    cli(
        "test", "--run", several, "--data.path", tmp_path / "t.csv", "--output", tmp_path / "t.json"
    )
    again, first = (
        json.loads(f.read_text()) for f in (tmp_path / "t.json", several / "metrics.json")
    )
    assert again == pytest.approx({key: first[key] for key in again}, abs=1e-4)


def test_unlike_texts_and_bags_that_leave_no_choice_are_named(several, cli, tmp_path):
    odd = pd.DataFrame({"bag": range(20), "text": [f"the acting was w{n}" for n in range(20)]})
    odd.to_csv(tmp_path / "odd.csv", index=False)
    new = ["--data.path", tmp_path / "odd.csv", "--output", tmp_path / "p.csv"]
    said = cli("predict", "--run", several, *new).err
    assert "unlike the training texts" in said
    assert "nothing is selected" in said
    with pytest.warns(ModelWarning, match="unlike"):
        lightning_mil.load(several).predict([[text] for text in odd["text"]])


def test_compare_and_tune_take_several(people_arguments, cli, tmp_path):
    quick = [*people_arguments, "--model.epochs=2", "--trainer.limit_train_batches=3"]
    cli("compare", *quick, "--methods=tfidf,full,rl", "--folds=2", "--out", tmp_path / "c")
    summary, predicted = (
        pd.read_csv(tmp_path / f"c/{name}.csv") for name in ("summary", "predictions")
    )
    assert len(summary.groupby(["target", "method"])) == len(summary) == 6
    assert set(predicted.groupby(["target", "method"])["bag"].nunique()) == {192}
    assert len(predicted) == 6 * 192
    cli("tune", *quick, "--trials=1", "--out", tmp_path / "t")
    assert pd.read_csv(tmp_path / "t/trials.csv")["state"].tolist() == ["COMPLETE"]


@pytest.mark.parametrize("method", ["rl-paper", "rl-finetune", "transfer"])
def test_a_method_of_one_target_says_so_before_any_work(
    method, people_arguments, refusal, tmp_path
):
    data = [argument for argument in people_arguments if argument.startswith("--data")]
    for command in (
        ["fit", f"--config=methods/{method}"],
        ["compare", f"--methods=tfidf,{method}"],
    ):
        assert "takes one target" in refusal(*command, *data, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("kind", "epochs"), [(tasks.ReinforcedMIL, 8), (tasks.SupervisedMIL, 15)])
def test_a_target_scores_as_it_does_alone(kind, epochs):
    def scores(**options):
        data = two_label_data(**options)
        selection = {"selection": "all"} if kind is tasks.SupervisedMIL else {"bag_size": 3}
        return scores_of(trained(kind(epochs=epochs, **selection), data), data)

    together, alone = scores(), scores(label="size", target="regression")
    assert together["label/macro_f1"] > 0.85
    assert together["size/r2"] > max(alone["r2"] - 0.15, 0.5)


def test_a_plain_trainer_resumes_exactly_and_its_checkpoint_predicts(tmp_path):
    def model():
        return tasks.ReinforcedMIL(bag_size=3, patience=2, epochs=8, interval=0.9)

    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    short = {"limit_train_batches": 6}
    whole = trained(
        model(), two_label_data(), callbacks=[saver], enable_checkpointing=True, **short
    )
    plain_trainer(**short).fit(
        resumed := model(), two_label_data(), ckpt_path=tmp_path / "epoch=3.ckpt"
    )
    loaded = tasks.ReinforcedMIL.load_from_checkpoint(saver.best_model_path)
    new = TableDataModule(points(9, seed=1).drop(columns="label"), features="f*")
    expected, *others = (
        m.predictions(plain_trainer().predict(m, new)) for m in (whole, resumed, loaded)
    )
    assert list(expected)[-4:] == ["size", "size_low", "size_high", "n_texts"]
    for other in others:
        pd.testing.assert_frame_equal(other, expected)


@pytest.mark.usefixtures("short_epochs")
def test_a_model_can_be_fitted_on_one_target_after_several():
    model = trained(tasks.ReinforcedMIL(epochs=1), two_label_data())
    trained(model, point_data())
    fresh = trained(tasks.ReinforcedMIL(epochs=1), point_data()).state_dict()
    torch.testing.assert_close(model.state_dict(), fresh)


def test_on_two_processes(tmp_path):
    two_labels().to_parquet(tmp_path / "t.parquet")
    data = ["--data.path=t.parquet", "--data.features=f*", "--data.label=[label,size]"]
    data += [
        "--data.target={size: regression}",
        "--model.bag_size=3",
        "--model.patience=2",
        "--model.epochs=8",
    ]
    two = ["--trainer.accelerator=cpu", "--trainer.devices=2", "--trainer.strategy=ddp"]
    on_two_ranks(run_command, ["fit", *data, *two, "--out=run"])
    metrics = json.loads((tmp_path / "run/metrics.json").read_text())
    assert metrics["test/label/macro_f1"] > 0.85
    assert metrics["test/size/r2"] > 0.5


@pytest.mark.parametrize("blend", [None, []])
def test_covariates_join_the_language_where_a_table_has_them(blend, encoder, cli, tmp_path):
    table = people(200).assign(text=lambda t: t["text"].str.replace(" music", ""))
    options = {"label": "age", "target": "regression", "covariates": ["site", "n_texts"]}
    data, model = TableDataModule(table, encoder=encoder, **options), tasks.ReinforcedMIL(epochs=3)
    metrics = lightning_mil.fit(data, tmp_path / "run", model, blend=blend)
    assert (
        metrics["test/language_r2"]
        < 0.2
        < 0.8
        < min(metrics["test/controls_r2"], metrics["test/r2"])
    )
    assert metrics["test/gain_over_controls_low"] < 0 < metrics["test/gain_over_controls_high"]
    assert set(pd.read_csv(tmp_path / "run/subgroups.csv")["subgroup"]) == {"a", "b"}

    new = pd.DataFrame({"bag": [1, 2, 3], "text": "w1 w2", "Site": ["A", "b", None]})
    new.to_csv(tmp_path / "new.csv", index=False)
    command = ["predict", "--run", tmp_path / "run", "--data.path", tmp_path / "new.csv"]
    cli(*command, "--output", tmp_path / "p.csv")
    predicted = pd.read_csv(tmp_path / "p.csv")["prediction"]
    np.testing.assert_allclose(predicted, [30, 50, 40], atol=4)
    in_python = lightning_mil.load(tmp_path / "run").predict(
        [["w1 w2"]] * 3, covariates=new[["Site"]]
    )
    np.testing.assert_allclose(in_python, predicted, atol=1e-2)
    new.drop(columns="Site").to_csv(tmp_path / "new.csv", index=False)
    assert (
        "language alone"
        in cli(*command, "--data.covariates=[]", "--output", tmp_path / "p.csv").err
    )
    assert pd.read_csv(tmp_path / "p.csv")["prediction"].nunique() == 1
