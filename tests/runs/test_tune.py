import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import optuna
import pandas as pd
import pytest
import torch
import yaml
from filelock import FileLock

import lightning_mil
from lightning_mil.data import TableDataModule
from lightning_mil.data.view import DataView
from lightning_mil.runs.training import Training
from lightning_mil.tasks import BagTask, SupervisedMIL
from tests.conftest import require
from tests.corpora import points
from tests.processes import COMMAND, STRESS, finish, start, wait_for

pytestmark = pytest.mark.usefixtures("without_reports")


def test_a_study_resumes_survives_failures_and_never_sees_test_bags(
    points_arguments, cli, tmp_path, monkeypatch
):
    space = {
        "model.bag_size": [0, 3, 4],
        "model.learning_rate": {"low": "1e-3", "high": 0.1, "log": True},
    }
    (tmp_path / "space.yaml").write_text(yaml.safe_dump(space))
    arguments = ["tune", *points_arguments, "--model.epochs=2", "--seeds=2", "--out", tmp_path]
    arguments += ["--space", tmp_path / "space.yaml", "--trainer.limit_train_batches=3"]
    asked, bags = set(), DataView.bags
    with monkeypatch.context() as patch:
        patch.setattr(
            DataView, "bags", lambda s, split: asked.add((split, s.source.seed)) or bags(s, split)
        )
        cli(*arguments, "--trials=4")
        assert cli(*arguments, "--trials=7").err.count("Trial") == 3
    assert asked == {("train", 0), ("val", 0)}
    trials = pd.read_csv(tmp_path / "trials.csv")
    assert trials["params_model.learning_rate"].nunique() == 7
    failed = trials["state"] == "FAIL"
    assert failed.any()
    assert (failed == (trials["params_model.bag_size"] == 0)).all()
    best = yaml.safe_load((tmp_path / "best.yaml").read_text())["model"]["init_args"]
    top = trials.loc[trials["value"].idxmax()]
    assert best["learning_rate"] == pytest.approx(top["params_model.learning_rate"])
    assert {"history.png", "importance.png"} <= set(os.listdir(tmp_path))
    cli("fit", "--config", tmp_path / "best.yaml", "--out", tmp_path / "run")


@pytest.mark.parametrize("key", ["seed_everything", "data.fold", "data.init_args.seed"])
def test_seeds_and_folds_cannot_be_tuned(key, points_arguments, refusal, tmp_path):
    (tmp_path / "space.yaml").write_text(f"{key}: [0, 1]")
    arguments = [*points_arguments, "--space", tmp_path / "space.yaml", "--out", tmp_path]
    assert "cannot be tuned" in refusal("tune", *arguments)


def test_only_trials_that_keep_the_split_are_scored(cli, tmp_path):
    bags = np.arange(40).repeat(2 + np.arange(40) % 3)
    table = pd.DataFrame({"bag": bags, "label": bags % 2, "x": np.sin(np.arange(len(bags)))})
    table.to_csv(tmp_path / "points.csv", index=False)
    (tmp_path / "space.yaml").write_text("{data.min_texts: [2, 3], data.max_texts: [3, 4]}")
    data = ["--data.path", tmp_path / "points.csv", "--data.features=x", "--config=methods/full"]
    search = ["--space", tmp_path / "space.yaml", "--trials=6", "--out", tmp_path]
    cli("tune", *data, "--model.epochs=1", *search)
    trials = pd.read_csv(tmp_path / "trials.csv")
    resplit = trials["params_data.min_texts"] == 3
    assert set(trials["state"][~resplit]) == {"COMPLETE"}
    assert set(trials["state"][resplit]) == {"FAIL"}
    assert trials["error"][resplit].str.contains("change the split").all()


def test_poor_trials_are_pruned(points_arguments, cli, tmp_path):
    (tmp_path / "space.yaml").write_text(
        "model.learning_rate: {low: 1.0e-6, high: 1.0e-2, log: true}"
    )
    space = ["--space", tmp_path / "space.yaml", "--config=methods/full", "--model.epochs=4"]
    cli("tune", *points_arguments, *space, "--trials=12", "--out", tmp_path)
    assert set(pd.read_csv(tmp_path / "trials.csv")["state"]) == {"COMPLETE", "PRUNED"}


@pytest.mark.parametrize("first", ["paper-classifier", "paper-repset"])
def test_the_papers_two_searches_follow_each_other(first, points_arguments, cli, tmp_path):
    quick = ["--trials=1", "--trainer.max_epochs=1"]
    cli(
        "tune",
        *points_arguments,
        "--config=methods/mil",
        "--space",
        first,
        *quick,
        "--out",
        tmp_path / "a",
    )
    second = [
        "--config",
        tmp_path / "a/best.yaml",
        "--config=methods/rl-paper",
        "--space=paper-policy",
    ]
    cli("tune", *second, *quick, "--out", tmp_path / "b")
    core, policy = (yaml.safe_load((tmp_path / n / "best.yaml").read_text())["model"] for n in "ab")
    assert policy["class_path"].endswith("PaperRLMIL")
    for name in ("learning_rate", "hidden_size", "pooling"):
        assert policy["init_args"][name] == core["init_args"][name]


@pytest.fixture
def quick_search(points_arguments):
    brief = ["--config=methods/full", "--model.epochs=2", "--trainer.limit_train_batches=2"]
    Path("space.yaml").write_text("model.learning_rate: {low: 1.0e-3, high: 0.1, log: true}")
    return ["tune", *points_arguments, *brief, "--space=space.yaml", "--out=out"]


def states():
    return pd.read_csv("out/trials.csv")["state"].tolist()


def test_the_command_and_the_function_go_on_from_each_other(cli):
    (table := points(60)).to_parquet("t.parquet")
    Path("space.yaml").write_text(
        "model.learning_rate: {low: 1e-3, high: 0.1}\ndata.batch_size: [4, 8]"
    )
    command = ["tune", "--data.path=t.parquet", "--data.features=f*", "--config=methods/full"]
    command += ["--model.epochs=2", "--seed_everything=3", "--space=space.yaml"]
    space = {"model.learning_rate": {"low": 1e-3, "high": 0.1}, "data.batch_size": (4, 8)}
    data, model = (
        TableDataModule(table, features="f*", seed=3),
        SupervisedMIL(selection="all", epochs=2),
    )

    lightning_mil.tune(data, "a", model, trials=1, space=space)
    assert "PL_GLOBAL_SEED" not in os.environ
    assert cli(*command, "--trials=2", "--out=a").err.count("Trial") == 1
    cli(*command, "--trials=1", "--out=b")
    study = lightning_mil.tune(data, "b", model, trials=2, space=space)
    first, second = (pd.read_csv(f"{out}/trials.csv").drop(columns="duration") for out in "ab")
    pd.testing.assert_frame_equal(first, second)
    assert study.best_value == pytest.approx(first["value"].max())
    assert not model.is_built

    # Of a DataFrame, best.yaml lacks only the path.
    cli("fit", "--config=b/best.yaml", "--data.path=t.parquet", "--out=run")
    assert "already finished" in cli("fit", "--config=a/best.yaml", "--out=run").err
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert (metrics["val/macro_f1"] + metrics["val/auroc"]) / 2 == pytest.approx(study.best_value)


def test_best_yaml_keeps_the_commands_callbacks_and_takes_a_tuned_blend(quick_search, cli):
    Path("space.yaml").write_text("model.blend: [[features]]")
    cli(
        *quick_search,
        "--trials=1",
        "--blend=[calibration]",
        "--trainer.callbacks+=EMAWeightAveraging",
    )
    best = yaml.safe_load(Path("out/best.yaml").read_text())
    assert best["blend"] == ["features"]
    assert best["trainer"]["callbacks"][0]["class_path"].endswith("EMAWeightAveraging")


def test_jobs_search_a_dataframe():
    data = TableDataModule(points(40), features="f*", seed=np.int64(1))
    model = SupervisedMIL(epochs=1)
    study = lightning_mil.tune(
        data, "out", model, trials=2, space={"model.bag_size": np.arange(2, 4)}, jobs=2
    )
    assert [trial.state.name for trial in study.trials] == ["COMPLETE"] * 2


def test_a_dangling_lock_is_freed_and_optuna_is_quiet(quick_search):
    Path("out").mkdir()
    Path("out/study.journal").touch()
    Path("out/study.journal.lock").symlink_to("out/study.journal")  # as Optuna makes it
    command = [COMMAND, *quick_search, "--trials=1"]
    printed = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert [line.split()[0] for line in printed.stderr.splitlines()] == ["Trial"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_worker_without_its_gpu_asks_for_no_trial(quick_search, cli, refusal):
    assert "cannot train" in refusal(*quick_search, "--trials=2", "--trainer.accelerator=gpu")
    cli(*quick_search, "--trials=2")
    assert states() == ["COMPLETE"] * 2
    cli(*quick_search, "--trials=2", "--trainer.accelerator=gpu")  # only the results are written


def test_a_broken_worker_stops_and_uses_up_no_trial(quick_search, cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Training, "run", lambda self: 1 / 0)
        with pytest.raises(ValueError, match=r"cannot train.*division by zero"):
            cli(*quick_search, "--trials=5")
    cli(*quick_search, "--trials=5")
    assert states() == ["FAIL"] * 3 + ["COMPLETE"] * 5


def test_settings_that_crash_a_sound_worker_count(quick_search, cli, monkeypatch):
    fit_blend = BagTask.fit_blend
    monkeypatch.setattr(
        BagTask, "fit_blend", lambda task: fit_blend(task) if task.learning_rate == 1e-3 else 1 / 0
    )
    Path("space.yaml").write_text("model.learning_rate: [0.5]")
    with pytest.raises(ValueError, match="No trial finished"):
        cli(*quick_search, "--trials=4")
    assert states() == ["FAIL"] * 4


def journal_study():
    backend = optuna.storages.journal.JournalFileBackend(os.path.abspath("out/study.journal"))
    return optuna.load_study(study_name=None, storage=optuna.storages.JournalStorage(backend))


def test_the_heartbeat_outlasts_a_storage_error(quick_search, cli, monkeypatch):
    set_attribute, fit_blend, beats = optuna.Trial.set_user_attr, BagTask.fit_blend, []

    def fail_once(trial, key, value):
        beats.append(value)
        if len(beats) == 1:
            raise OSError("Stale file handle")
        set_attribute(trial, key, value)

    def after_a_heartbeat(task):
        wait_for(lambda: "heartbeat" in journal_study().trials[0].user_attrs, 10, pause=0.1)
        fit_blend(task)

    monkeypatch.setattr(optuna.Trial, "set_user_attr", fail_once)
    monkeypatch.setattr(BagTask, "fit_blend", after_a_heartbeat)
    cli(*quick_search, "--trials=1", "--grace=1")
    assert states() == ["COMPLETE"]


def test_the_score_of_a_trial_that_was_given_up_is_kept(quick_search, cli, monkeypatch):
    def give_up(task):
        journal_study().tell(0, state=optuna.trial.TrialState.FAIL, skip_if_finished=True)

    monkeypatch.setattr(BagTask, "on_train_start", give_up)
    assert "kept as a new trial" in cli(*quick_search, "--trials=1").err
    assert states() == ["FAIL", "COMPLETE"]
    assert pd.read_csv("out/trials.csv")["params_model.learning_rate"].nunique() == 1


def test_a_missing_driver_is_named(quick_search, refusal, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    url = f"postgresql://tuner@/postgres?host={tmp_path}"
    assert ".[postgres]" in refusal(*quick_search, "--storage", url)


@pytest.fixture
def postgres():
    """The URL of a new server that listens only on a socket in its own folder, and its restart."""
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"))
    require(found, "PostgreSQL")
    user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def control(*arguments):
            command = [found[-1], "--silent", "--pgdata", f"{folder}/data", *arguments]
            subprocess.run(command, user=user, cwd=folder, check=True)

        def start_server():
            control("start", "--log", f"{folder}/log", "-o", f"-k {folder} -c listen_addresses=''")

        def restart(seconds):
            control("stop", "--mode=immediate")
            time.sleep(seconds)
            start_server()

        control("initdb", "-o", "--username=tuner --auth=trust --no-sync")
        start_server()
        yield f"postgresql://tuner@/postgres?host={folder}", restart
        control("stop", "--mode=immediate")


def log_to(file):
    sys.stderr = open(file, "a", buffering=1)  # noqa: SIM115  It lasts as long as the process.


@pytest.mark.parametrize("kind", ["journal", "postgres"])
def test_workers_outlive_kills_and_a_restart(kind, points_arguments, request):
    n_workers, n_trials, n_kills, outage = (4, 40, 10, 15) if STRESS else (3, 5, 1, 1)
    url, restart = request.getfixturevalue(kind) if kind == "postgres" else ("out/s.journal", None)
    arguments = ["tune", *points_arguments, "--model.epochs=4", f"--trials={n_trials}"]
    arguments += ["--trainer.limit_train_batches=6", "--grace=10", "--storage", url, "--out=out"]
    new_worker = partial(start, *arguments, prepare=partial(log_to, "log"))
    workers, random = [new_worker()], np.random.default_rng(0)

    def trials():
        journal = optuna.storages.journal.JournalFileBackend
        storage = url if restart else optuna.storages.JournalStorage(journal(url))
        names = optuna.get_all_study_names(storage)
        return optuna.load_study(study_name=names[0], storage=storage).trials if names else []

    def wait_for_trial(number):
        wait_for(lambda: sum(len(trial.params) == 4 for trial in trials()) > number, pause=0.2)

    wait_for(Path("out/study.lock").exists)
    with FileLock("out/study.lock"):
        pass
    for kill in range(n_kills):
        wait_for_trial(3 * kill)
        workers += [new_worker() for _ in range(n_workers - len(workers))]
        time.sleep(random.uniform(0, 2) if kill else 0)
        workers.pop(random.integers(n_workers) if kill else 0).kill()
        if restart and kill == n_kills // 2:
            wait_for_trial(len(trials()) + 1)  # a worker that starts in an outage would refuse
            restart(outage)
    assert [finish(worker, 600) for worker in workers] == [0] * len(workers)

    log, stored = Path("log").read_text(), trials()
    ended = [trial for trial in stored if trial.state.name in ("COMPLETE", "PRUNED")]
    lost = [trial for trial in stored if trial.state.name == "FAIL"]
    print(f"{len(ended)} trials ended, and {len(lost)} were killed")
    assert (len(ended), len(stored)) == (n_trials, n_trials + len(lost))
    assert 1 <= len(lost) <= n_kills
    assert not any("error" in trial.user_attrs for trial in lost)
    assert "given up" not in log
    assert len({trial.params["model.learning_rate"] for trial in ended}) == n_trials
    for trial in (trial for trial in ended if trial.state.name == "COMPLETE"):
        assert log.count(f"Trial {trial.number}: {trial.value:.4f}") == 1
