"""What each release stored still opens and predicts as it did."""

import json
import re
import shutil
import subprocess
import sys
import warnings
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sqlalchemy as sa
import torch
import yaml
from pytorch_lightning import Trainer

import lightning_mil
from lightning_mil import InputError, ModelWarning, tasks
from lightning_mil.alerts.queue.reading import read_state
from lightning_mil.data import TableDataModule
from lightning_mil.recipes.parser import RecipeParser
from lightning_mil.storable import as_bytes, from_bytes
from lightning_mil.store import example
from lightning_mil.store.migrations import DESCRIPTION
from tests.corpora import network_of, plain_trainer, point_data
from tests.released import write
from tests.released.write import (
    COMPARISON,
    HOME,
    INTERRUPTIONS,
    LATER_RUNS,
    LAYER_RUNS,
    POSTS,
    RUNS,
    STUDY,
    VERDICT_RUNS,
)
from tests.runs.test_tune import postgres

__all__ = ["postgres"]
FIRST, SECOND, THIRD = RELEASES = ["6992402", "691b280", "c03ceec"]
LATER = [SECOND, THIRD]
EXPORTING = ["a7aead5", THIRD]  # a7aead5 is the second, with the parts that its archive lacks
# An option that only this class has, of those that follow it.
KINDS = {
    "accumulate": "FineTunedMIL",
    "n_samples": "ReinforcedMIL",
    "sampler": "PaperRLMIL",
    "scheduler": "SupervisedMIL",
    "n_maps": "DocumentConvNet",
}


def written_by(releases):
    return pytest.mark.parametrize("release", releases, indirect=True)


@cache
def unpacked(release, home):
    """A folder of its files, as if they had been written in ``home``."""

    def moved(text):
        return text.replace(str(HOME), str(home))

    folder = home.with_name(f"release-{release}")
    shutil.unpack_archive(Path(__file__).with_name(f"{release}.tar.xz"), folder, filter="data")
    for file in folder.rglob("*"):
        if any(map(file.match, ("*.yaml", "*.journal", "run.json", "manifest.json", "cells/*"))):
            file.write_text(moved(file.read_text()))
    for file in folder.rglob("*.ckpt"):
        checkpoint = torch.load(file)
        own, weights = checkpoint["lightning_mil"], checkpoint["state_dict"]
        if own.get("encoder"):
            own["encoder"] = str(home / "encoder")
        if DESCRIPTION in weights:
            description = moved(json.dumps(from_bytes(weights[DESCRIPTION].numpy())))
            weights[DESCRIPTION] = torch.from_numpy(as_bytes(json.loads(description)))
        torch.save(checkpoint, file)
    return folder


@pytest.fixture
def release(request, tmp_path_factory, monkeypatch):
    """Work in a fresh copy of its files."""
    home = tmp_path_factory.getbasetemp() / "released"
    shutil.rmtree(home, ignore_errors=True)
    monkeypatch.chdir(shutil.copytree(unpacked(request.param, home), home))
    monkeypatch.setattr("lightning_mil.text.encoders.loading.has_fast_bf16", lambda device: False)
    return request.param


pytestmark = pytest.mark.usefixtures("release", "without_reports")


def features_of(release):
    return [] if release == THIRD else ["--data.layers=last", "--data.passages=false"]


def assert_same_table(found, expected, tolerance=1e-4):
    pd.testing.assert_frame_equal(pd.read_csv(found), pd.read_csv(expected), atol=tolerance)


def contents(folder):
    files = (file for file in Path(folder).rglob("*") if file.is_file())
    return {file: file.read_bytes() for file in files if not file.name.startswith(".")}


@pytest.mark.parametrize(
    ("release", "name"),
    [*product(RELEASES, RUNS), *product(LATER, LATER_RUNS), *product([THIRD], LAYER_RUNS)],
    indirect=["release"],
)
def test_a_finished_run_predicts_explains_and_stays_finished(release, name, cli, refusal):
    run, arguments = f"finished/{name}", (RUNS | LATER_RUNS | LAYER_RUNS)[name]
    cli("explain", "--run", run, "--out=again")
    for file in ("predictions.csv", "evidence.csv"):
        assert_same_table(f"again/{file}", f"{run}/{file}")
    cli("test", "--run", run, "--output=again.json")
    found, stored = (json.loads(Path(f).read_text()) for f in ("again.json", f"{run}/metrics.json"))
    both = found.keys() & stored.keys()
    if release != THIRD:  # their intervals were made in another way
        both = {name for name in both if not name.endswith(("_low", "_high"))}
    if release == FIRST:  # it stored no baseline, so today's is fitted
        both = {name for name in both if "tfidf" not in name}
    assert both & {"test/log_loss", "test/rmse"}
    assert {k: found[k] for k in both} == pytest.approx({k: stored[k] for k in both}, abs=1e-4)
    if name == "numbers-and-text" and release != THIRD:  # nothing shows which texts it read
        assert "another data.text" in refusal("fit", *arguments, "--out", run)
    elif name.endswith("gpt2"):  # today's command would read the middle layer without the norm
        assert "another data.encoder weights" in refusal("fit", *arguments, "--out", run)
    else:
        assert "already finished" in cli("fit", *arguments, "--out", run).err

    source = arguments[0].partition("=")[2]
    expected = pd.read_csv(f"{run}/predictions.csv")
    table = pd.read_csv(source)
    table[table["bag"].isin(expected["bag"])].drop(columns="label").to_csv("new.csv", index=False)
    cli("predict", "--run", shutil.copytree(f"{run}/model", "copy"), "--data.path=new.csv")
    assert_same_table("predictions.csv", f"{run}/predictions.csv")


@written_by([THIRD])
@pytest.mark.parametrize("name", VERDICT_RUNS)
def test_a_run_of_verdicts_predicts_explains_selects_and_stays_finished(name, release, cli):
    run = f"finished/{name}"
    cli("explain", "--run", run, "--out=again")
    model = shutil.copytree(f"{run}/model", "copy")
    cli("explain", "--run", model, "--data.path=new-forum.csv", "--out=new-again")
    for file in ("predictions.csv", "evidence.csv"):
        assert_same_table(f"again/{file}", f"{run}/{file}")
        assert_same_table(f"new-again/{file}", f"new/{name}/{file}")
    assert "already finished" in cli("fit", *VERDICT_RUNS[name], "--out", run).err


@written_by([THIRD])
@pytest.mark.parametrize("name", [*VERDICT_RUNS, *LAYER_RUNS])
def test_a_runs_checkpoint_predicts_as_its_model_folder(name):
    file = f"finished/{name}/checkpoints/main-best.ckpt"
    model = tasks.ReinforcedMIL.load_from_checkpoint(file)
    table, folder = ("new-forum.csv", "new") if name in VERDICT_RUNS else ("posts.csv", "finished")
    outputs = Trainer(logger=False).predict(model, TableDataModule(table, cache_dir="cache"))
    model.predictions(outputs).to_csv("again.csv", index=False)
    assert_same_table("again.csv", f"{folder}/{name}/predictions.csv")


@written_by([THIRD])
def test_a_stock_trainers_checkpoint_of_verdicts_predicts_and_selects():
    model = tasks.ReinforcedMIL.load_from_checkpoint("verdicts.ckpt")
    outputs = Trainer(logger=False).predict(model, write.judged_forum())
    model.predictions(outputs).to_csv("again.csv", index=False)
    assert_same_table("again.csv", "verdicts-predictions.csv")
    assert outputs[0].selected.tolist() == json.loads(Path("verdicts-selected.json").read_text())


@written_by([THIRD])
def test_a_model_of_verdicts_alerts(cli):
    cli("monitor", "--run=finished/verdicts-and-alerts", "--data.path=new-forum.csv")
    assert_same_alerts(pd.read_csv("alerts.csv"), pd.read_csv("forum-alerts.csv"))


@written_by([THIRD])
def test_a_review_explains_and_goes_on_from_its_verdicts(cli):
    cli("explain", "--run=review", "--data.path=new-forum.csv", "--out=again")
    for file in ("predictions.csv", "evidence.csv"):
        assert_same_table(f"again/{file}", f"new/review/{file}")
    before = pd.read_csv("review/verdicts.csv")[["id", "bag", "text", "verdict", "chance"]]
    write.review(2)
    after = pd.read_csv("review/verdicts.csv")[:-2]
    after["chance"] = after["chance"].where(before["chance"].notna())
    pd.testing.assert_frame_equal(after[[*before]], before)


@written_by(RELEASES)
@pytest.mark.parametrize("stop", INTERRUPTIONS)
def test_an_interrupted_run_opens_and_is_not_continued(stop, refusal):
    before = contents(run := f"interrupted/{stop}")
    said = refusal("fit", *RUNS[stop.partition(".")[0]], "--out", run)
    assert "begun by an earlier release" in said
    assert "start anew" in said
    assert contents(run) == before
    for file in Path(run).glob("checkpoints/*.ckpt"):
        options = torch.load(file)["hyper_parameters"]
        kind = next(getattr(tasks, name) for key, name in KINDS.items() if key in options)
        with warnings.catch_warnings(action="ignore", category=ModelWarning):
            assert kind.load_from_checkpoint(file).model.targets


@written_by([FIRST, SECOND])
def test_a_checkpoint_is_not_resumed_but_its_weights_train_on():
    file, data = (
        "finished/numbers/checkpoints/main-best.ckpt",
        point_data(pd.read_csv("points.csv")),
    )
    with pytest.raises(InputError, match="earlier release"):
        plain_trainer().fit(tasks.ReinforcedMIL(), data, ckpt_path=file)
    before, after = (
        tasks.ReinforcedMIL.load_from_checkpoint(file, learning_rate=1e-9) for _ in "ab"
    )
    plain_trainer(max_epochs=1).fit(after, data)
    torch.testing.assert_close(
        *(network_of(own).classifier.state_dict() for own in (before, after))
    )


@written_by(RELEASES)
def test_the_config_of_a_run_repeats_it(release, cli):
    cli("fit", "--config=finished/default/config.yaml", "--out=again")
    # The same parts, which each release has weighed in its own way.
    assert_same_table("again/predictions.csv", "finished/default/predictions.csv", 0.05)
    parts = (lightning_mil.load(run).parts["part"] for run in ("again", "finished/default"))
    pd.testing.assert_series_equal(*parts)


@written_by(RELEASES)
@pytest.mark.parametrize(
    ("option", "key"),
    [
        ("--model.members=3", "model.members"),
        ("--blend=[words]", "blend"),
        ("--data.subgroup=site", "data.subgroup"),
        ("--data.witness=witness", "data.witness"),
        ("--trainer.callbacks+=EMAWeightAveraging", "trainer.callbacks"),
    ],
)
def test_a_finished_run_does_not_pass_for_another(option, key, refusal):
    said = refusal("fit", *RUNS["default"], option, "--out=finished/default")
    assert re.search(rf"another {key}[,.] ", said)


@written_by([FIRST])
def test_a_runs_split_is_that_of_its_file(cli, monkeypatch):
    monkeypatch.setattr("lightning_mil.corpus.splits.HELD_OUT_SHARE", 0.3)
    cli("predict", "--run=finished/default")
    assert_same_table("predictions.csv", "finished/default/predictions.csv")


@written_by(RELEASES)
def test_a_checkpoint_is_tested_on_its_own_split():
    model = tasks.InstanceTransfer.load_from_checkpoint(
        "finished/transfer/checkpoints/main-best.ckpt"
    )
    data = TableDataModule("posts.csv", encoder="encoder", cache_dir="cache")
    (metrics,) = Trainer(logger=False).test(model, data)
    stored = json.loads(Path("finished/transfer/metrics.json").read_text())
    assert metrics["test/log_loss"] == pytest.approx(stored["test/log_loss"], abs=1e-4)


@written_by(RELEASES)
def test_features_and_text_are_asked_for_as_before(release):
    model, table = lightning_mil.load("finished/numbers-and-text"), pd.read_csv("points.csv")
    expected = pd.read_csv("finished/numbers-and-text/predictions.csv")
    bags = [table[table["bag"] == bag] for bag in expected["bag"]]
    np.testing.assert_allclose(model.predict_proba(bags), expected[["p_0", "p_1"]], atol=1e-4)
    vectors = [bag.filter(like="f").to_numpy() for bag in bags]
    if release == FIRST:  # its calibration counts characters, even where no part reads them
        with pytest.raises(InputError, match="texts as well"):
            model.predict(vectors)
    else:
        found = model.predict_proba(vectors)
        np.testing.assert_allclose(found, expected[["p_0", "p_1"]], atol=1e-4)


@written_by(RELEASES)
@pytest.mark.parametrize("trained", ["rl-finetune/model/reader", "convnet/model/encoder"])
def test_a_trained_encoder_serves_only_its_own_split(trained):
    TableDataModule("posts.csv", encoder=f"finished/{trained}").embed()
    with pytest.raises(InputError, match="trained on labels of bags that this split tests"):
        TableDataModule("posts.csv", encoder=f"finished/{trained}", seed=1).embed()


@written_by(RELEASES)
def test_the_cache_is_used(release, cli):
    assert "Embedded 0 new texts" in cli("embed", *POSTS, *features_of(release)).err


@written_by([THIRD])
def test_cached_lower_layers_are_used_unless_they_were_normed(cli):
    assert "Embedded 0 new texts" in cli("embed", *POSTS, "--data.layers=lower").err
    assert "Embedded 540 new texts" in cli("embed", *write.GPT2_FAST).err


@written_by(RELEASES)
def test_a_comparison_opens(release, cli, refusal):
    before = pd.read_csv("comparison/results.csv")
    Path("comparison/results.csv").unlink()
    assert ", seed " not in cli(*COMPARISON, "--seeds=2").err
    pd.testing.assert_frame_equal(pd.read_csv("comparison/results.csv"), before)
    assert "begun by an earlier release" in refusal(*COMPARISON, "--seeds=3")


@written_by(RELEASES)
def test_a_search_opens(release, cli, refusal):
    assert "Trial" not in cli(*STUDY, "--trials=2").err
    assert pd.read_csv("study/trials.csv")["state"].tolist() == ["COMPLETE"] * 2
    best = yaml.safe_load(Path("study/best.yaml").read_text())
    blend = ["words", *["characters"] * (release != FIRST), "features", "calibration"]
    expected = (1 if release == FIRST else None, blend)
    assert (best["model"]["init_args"]["members"], best["blend"]) == expected
    assert "begun by an earlier release" in refusal(*STUDY, "--trials=3")


@written_by(LATER)
def test_an_analysis_predicts_and_tests_a_second_sample(cli):
    cli("predict", *write.SECOND_SAMPLE, "--output=again.csv")
    assert_same_table("again.csv", "other-predictions.csv")
    cli("test", *write.SECOND_SAMPLE, "--output=again.json")
    found, stored = (json.loads(Path(f).read_text()) for f in ("again.json", "other-scores.json"))
    stored = {name: stored[name] for name in stored if not name.endswith(("_low", "_high"))}
    assert {name: found[name] for name in stored} == pytest.approx(stored, abs=1e-3)


@written_by(LATER)
def test_an_analysis_opens(release, cli, refusal):
    def predictions():
        table = pd.read_csv("analysis/predictions.csv")  # one column has classes and numbers
        numbers = pd.to_numeric(table["prediction"], errors="coerce")
        return table.assign(prediction=table["prediction"].where(numbers.isna()), number=numbers)

    before = predictions()
    Path("analysis/predictions.csv").unlink()
    assert ", seed " not in cli(*write.ANALYSIS).err
    pd.testing.assert_frame_equal(predictions(), before, atol=1e-6)
    Path("analysis/cells/default-seed0-fold1.json").unlink()
    assert "begun by an earlier release" in refusal(*write.ANALYSIS)
    shutil.rmtree("analysis/cells")
    with pytest.raises(InputError, match="begun by an earlier release"):
        cli(*write.ANALYSIS)


@written_by(LATER)
def test_a_monitor_goes_on_from_its_state(cli):
    cli(*write.MONITOR, "--data.path=late.csv", "--state=state", "--output=again.csv")
    found, stored = (pd.read_csv(f, index_col="bag") for f in ("again.csv", "whole-alerts.csv"))
    found = found.loc[stored.index]
    stored = stored.drop(columns="is_new", errors="ignore")  # the state has shown some already
    for own, earlier in zip(found.pop("evidence"), stored.pop("evidence").dropna(), strict=False):
        assert earlier in own  # it is now of all posts so far
    assert_same_alerts(found, stored)


def assert_same_alerts(found, stored):
    """Between alerts, today's score moves in another way."""
    stored = stored.drop(columns="current_score", errors="ignore")
    found, stored = (t.assign(score=t["score"].where(t["time"].notna())) for t in (found, stored))
    pd.testing.assert_frame_equal(found[[*stored]], stored, atol=1e-3)


def assert_same_queue(file):
    found, stored = (pd.read_csv(each, index_col="bag") for each in ("alerts.csv", file))
    found = found.loc[stored.index]
    found.loc[found["is_audit"] == 1, "evidence"] = stored["evidence"]
    assert_same_alerts(found, stored)


def in_postgresql(folder, url):
    """A released state, with the tables that its release made in PostgreSQL."""
    released = sa.create_engine(f"sqlite:///{folder}/state.sqlite")
    (tables := sa.MetaData()).reflect(released)
    server = sa.create_engine(url.replace("postgresql", "postgresql+psycopg"))
    with released.connect() as source, server.begin() as target:
        target.exec_driver_sql("CREATE SCHEMA lightning_mil; SET search_path = lightning_mil")
        for table in tables.sorted_tables:
            rows = source.execute(table.select()).mappings().all()
            for column in table.columns:
                column.type = column.type.as_generic()
            table.create(target)
            target.execute(table.insert(), rows)
    server.dispose()
    return url


@written_by([THIRD])
@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_a_state_keeps_its_verdicts_and_its_erasure(kind, cli, request):
    state, before = "judged-state", contents("judged-state")
    if kind == "postgres":
        state = in_postgresql(state, request.getfixturevalue("postgres")[0])
    read = read_state(state)
    assert [(each.bag, each.answer) for each in read.verdicts] == [("u1", "yes"), ("u3", "no")]
    assert (len(read.posts), read.erasures.among(["u5", "U5", "u6"])) == (66, {"u5", "U5"})
    monitor = [*write.MONITOR, f"--state={state}"]
    cli(*monitor, "--dry_run")
    assert contents("judged-state") == before
    cli(*monitor, "--labelled=again.csv")
    assert_same_queue("judged-alerts.csv")
    assert_same_table("again.csv", "judged-posts.csv")
    cli(*monitor, "--data.path=whole.csv")
    assert_same_queue("judged-later-alerts.csv")
    queue = pd.read_csv("alerts.csv", index_col="bag")
    assert queue["status"]["u1"] == "confirmed"
    assert "u5" not in queue.index
    Path("v.csv").write_text("bag,verdict\nu3,confirmed")
    cli(*monitor, "--verdicts=v.csv")
    assert pd.read_csv("alerts.csv", index_col="bag")["time"].notna()["u3"]


@written_by(EXPORTING)
def test_an_export_predicts_with_its_own_script_and_with_todays(cli):
    expected, bags = (json.loads(Path(f).read_text()) for f in ("exported.json", "bags.json"))
    printed = subprocess.check_output([sys.executable, "export/example.py", "bags.json"])
    np.testing.assert_allclose(json.loads(printed), expected, atol=1e-5)
    cli("export", "--run=to-export", "--out=again")
    for folder in ("export", "again"):
        model = example.Model(Path(folder))
        np.testing.assert_allclose([*map(model.predict, bags)], expected, atol=1e-4)


@written_by(EXPORTING)
def test_cached_sentences_are_not_split_again(release, cli, monkeypatch):
    monkeypatch.delattr("lightning_mil.text.sentences.sentence_spans")
    assert "Embedded 0 new texts" in cli(*write.SENTENCES, *features_of(release)).err


@written_by(EXPORTING)
def test_a_stock_trainers_checkpoint_of_two_targets_predicts():
    model = tasks.ReinforcedMIL.load_from_checkpoint("two-targets.ckpt")
    data = TableDataModule("few-people.csv", cache_dir="cache", **write.TWO_TARGETS)
    found = model.predictions(Trainer(logger=False).predict(model, data))
    pd.testing.assert_frame_equal(found, pd.read_csv("two-targets.csv"), atol=1e-4)


@written_by([FIRST])
@pytest.mark.parametrize(
    "name", ["congress.Congress", "imdb.IMDb", "mfq.MFQ", "sotu.StateOfTheUnion", "toxic.Toxic"]
)
def test_the_class_paths_in_configs_still_open(name):
    config = {"data": {"class_path": f"lightning_mil.data.{name}DataModule"}}
    Path("old.yaml").write_text(yaml.safe_dump(config))
    data = RecipeParser(["--config=old.yaml"]).recipe().data
    assert type(data).__name__ == f"{name.partition('.')[2]}DataModule"
