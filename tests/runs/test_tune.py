import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import optuna
import pandas as pd
import pytest
import yaml
from filelock import FileLock

from lightning_mil.data import BagDataModule
from tests.conftest import require
from tests.processes import finish, start, wait_for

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
    asked, bags = set(), BagDataModule.bags
    with monkeypatch.context() as patch:
        patch.setattr(
            BagDataModule, "bags", lambda s, split: asked.add((split, s.seed)) or bags(s, split)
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
def postgres():
    """The URL of a new server that listens only on a socket in its own folder."""
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"))
    require(found, "PostgreSQL")
    user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def control(*arguments):
            command = [found[-1], "--silent", "--pgdata", f"{folder}/data", *arguments]
            subprocess.run(command, user=user, cwd=folder, check=True)

        control("initdb", "-o", "--username=tuner --auth=trust --no-sync")
        control("start", "--log", f"{folder}/log", "-o", f"-k {folder} -c listen_addresses=''")
        yield f"postgresql+psycopg2://tuner@/postgres?host={folder}"
        control("stop", "--mode=immediate")


@pytest.mark.parametrize("kind", ["journal", "postgres"])
def test_three_workers_share_a_study_and_one_is_killed(kind, points_arguments, tmp_path, request):
    url = request.getfixturevalue(kind) if kind == "postgres" else str(tmp_path / "study.journal")
    arguments = ["tune", *points_arguments, "--model.epochs=4", "--trials=5", "--grace=10"]
    arguments += ["--trainer.limit_train_batches=6", "--storage", url, "--out", tmp_path]
    victim = start(*arguments)

    def trials():
        journal = optuna.storages.journal.JournalFileBackend
        storage = url if kind == "postgres" else optuna.storages.JournalStorage(journal(url))
        names = optuna.get_all_study_names(storage)
        return optuna.load_study(study_name=names[0], storage=storage).trials if names else []

    wait_for((tmp_path / "study.lock").exists)
    with FileLock(tmp_path / "study.lock"):
        pass
    wait_for(lambda: any(len(trial.params) == 4 for trial in trials()), pause=0.1)
    others = [start(*arguments) for _ in range(2)]
    victim.kill()
    assert [finish(worker) for worker in others] == [0, 0]
    states = [trial.state.name for trial in trials()]
    assert (states.count("FAIL"), states.count("RUNNING"), len(states)) == (1, 0, 6)
    assert len({trial.params["model.learning_rate"] for trial in trials()}) == 6
