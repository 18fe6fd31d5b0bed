"""What each release stored still opens, resumes and predicts as it did."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from pytorch_lightning import Trainer

import lightning_mil
from lightning_mil import InputError, tasks
from lightning_mil.data import TableDataModule
from tests.released.write import COMPARISON, HOME, INTERRUPTIONS, POSTS, RUNS, STUDY


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*.tar.xz")), ids=lambda file: file.name)
def _release(request, tmp_path, monkeypatch):
    shutil.unpack_archive(request.param, tmp_path, filter="data")
    for file in tmp_path.rglob("*"):
        if file.suffix in (".yaml", ".journal") or file.match("run.json") or file.match("cells/*"):
            file.write_text(file.read_text().replace(str(HOME), str(tmp_path)))
    for file in tmp_path.rglob("*.ckpt"):
        checkpoint = torch.load(file)
        if checkpoint["lightning_mil"].get("encoder"):
            checkpoint["lightning_mil"]["encoder"] = str(tmp_path / "encoder")
            torch.save(checkpoint, file)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("lightning_mil.text.loading.has_fast_bf16", lambda device: False)


pytestmark = [pytest.mark.usefixtures("_release"), pytest.mark.usefixtures("without_reports")]


def assert_same_table(found, expected, tolerance=1e-4):
    pd.testing.assert_frame_equal(pd.read_csv(found), pd.read_csv(expected), atol=tolerance)


def history_of(run):
    record = json.loads(Path(run, "model/manifest.json").read_text())["record"]
    return pd.concat(map(pd.DataFrame, record["history"].values()))


@pytest.mark.parametrize("name", RUNS)
def test_a_finished_run_predicts_explains_and_stays_finished(name, cli):
    run = f"finished/{name}"
    cli("explain", "--run", run, "--out=again")
    for file in ("predictions.csv", "evidence.csv"):
        assert_same_table(f"again/{file}", f"{run}/{file}")
    assert "already finished" in cli("fit", *RUNS[name], "--out", run).err

    source = RUNS[name][0].partition("=")[2]
    expected = pd.read_csv(f"{run}/predictions.csv")
    table = pd.read_csv(source)
    table[table["bag"].isin(expected["bag"])].drop(columns="label").to_csv("new.csv", index=False)
    cli("predict", "--run", shutil.copytree(f"{run}/model", "copy"), "--data.path=new.csv")
    assert_same_table("predictions.csv", f"{run}/predictions.csv")


@pytest.mark.parametrize(("name", "checkpoint"), [stop[:2] for stop in INTERRUPTIONS])
def test_an_interrupted_run_ends_as_it_would_have(name, checkpoint, cli):
    run = f"interrupted/{name}.{checkpoint}"
    assert "epoch 0 " not in cli("fit", *RUNS[name], "--out", run).err.split("\n")[2]
    pd.testing.assert_frame_equal(history_of(run), history_of(f"finished/{name}"), atol=1e-4)
    assert_same_table(f"{run}/predictions.csv", f"finished/{name}/predictions.csv", 0.05)
    assert "already finished" in cli("fit", *RUNS[name], "--out", run).err


def test_the_config_of_a_run_repeats_it(cli):
    cli("fit", "--config=finished/default/config.yaml", "--out=again")
    assert_same_table("again/predictions.csv", "finished/default/predictions.csv", 0.05)


def test_a_run_is_not_resumed_as_another_model(refusal):
    again = ["fit", *RUNS["default"], "--out=interrupted/default.main-last"]
    assert "another model.members" in refusal(*again, "--model.members=5")
    assert "another blend" in refusal(*again, "--blend=[words, characters, features, calibration]")


def test_a_checkpoint_is_tested_on_its_own_split():
    model = tasks.InstanceTransfer.load_from_checkpoint(
        "finished/transfer/checkpoints/main-best.ckpt"
    )
    data = TableDataModule("posts.csv", encoder="encoder", cache_dir="cache")
    (metrics,) = Trainer(logger=False).test(model, data)
    stored = json.loads(Path("finished/transfer/metrics.json").read_text())
    assert metrics["test/log_loss"] == pytest.approx(stored["test/log_loss"], abs=1e-4)


def test_features_and_text_are_both_asked_for():
    model, table = lightning_mil.load("finished/numbers-and-text"), pd.read_csv("points.csv")
    expected = pd.read_csv("finished/numbers-and-text/predictions.csv")
    bags = [table[table["bag"] == bag] for bag in expected["bag"]]
    np.testing.assert_allclose(model.predict_proba(bags), expected[["p_0", "p_1"]], atol=1e-4)
    with pytest.raises(InputError, match="texts as well"):
        model.predict([bag.filter(like="f").to_numpy() for bag in bags])


@pytest.mark.parametrize("trained", ["rl-finetune/model/reader", "convnet/model/encoder"])
def test_a_trained_encoder_serves_only_its_own_split(trained):
    TableDataModule("posts.csv", encoder=f"finished/{trained}").embed()
    with pytest.raises(InputError, match="trained on labels of bags that this split tests"):
        TableDataModule("posts.csv", encoder=f"finished/{trained}", seed=1).embed()


def test_the_cache_is_used(cli):
    assert "Embedded 0 new texts" in cli("embed", *POSTS).err


def test_a_comparison_goes_on_with_the_same_methods(cli):
    before = pd.read_csv("comparison/results.csv").drop(columns="seconds")
    for method in ("rl", "tfidf"):
        Path(f"comparison/cells/{method}-seed1-fold0.json").unlink()
    assert cli(*COMPARISON, "--seeds=2").err.count(", seed ") == 2
    after = pd.read_csv("comparison/results.csv").drop(columns="seconds")
    tested = [name for name in before if not name.startswith("val_")]
    pd.testing.assert_frame_equal(after[tested], before[tested], atol=0.02)
    assert cli(*COMPARISON, "--seeds=3").err.count(", seed ") == 2


def test_a_study_goes_on_with_the_same_model(cli):
    assert cli(*STUDY, "--trials=3").err.count("Trial") == 1
    assert pd.read_csv("study/trials.csv")["state"].tolist() == ["COMPLETE"] * 3
    best = yaml.safe_load(Path("study/best.yaml").read_text())
    assert best["model"]["init_args"]["members"] == 1
    assert best["blend"] == ["words", "features", "calibration"]


@pytest.mark.parametrize("module", ["congress", "imdb", "mfq", "sotu", "table", "toxic"])
def test_the_class_paths_in_configs_still_import(module):
    names = vars(__import__(f"lightning_mil.data.{module}", fromlist=["*"]))
    assert set(names) & set(lightning_mil.data.__all__) - {"BagDataModule"}
