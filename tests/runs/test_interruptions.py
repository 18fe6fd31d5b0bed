"""Jobs that are killed, terminated or out of space."""

import os
import resource
import signal
import sys
import time
from functools import partial

import numpy as np
import pandas as pd
import pytest

from lightning_mil.data import TableDataModule
from lightning_mil.model.bag_model import BagModel
from lightning_mil.tasks import BagTask
from lightning_mil.text.encoders import cache
from tests.corpora import posts
from tests.processes import finish, start, wait_for

pytestmark = pytest.mark.usefixtures("without_reports")


def progress(folder, pattern):
    """Changes whenever one of the files is written."""
    try:
        return {file: file.stat().st_mtime_ns for file in folder.rglob(pattern)}
    except FileNotFoundError:
        return None


def kill_ten_times(arguments, folder, pattern, longest_delay, prepare=None):
    random = np.random.default_rng(0)
    for _ in range(10):
        before, process = progress(folder, pattern), start(*arguments, prepare=prepare)
        wait_for(lambda b=before, p=process: progress(folder, pattern) != b or not p.is_alive())
        time.sleep(random.uniform(0, longest_delay))
        process.kill()
        assert finish(process) == -signal.SIGKILL, "the job ended before it could be killed"


@pytest.mark.parametrize(
    "flags",
    [
        ["--model.epochs=36", "--model.patience=36", "--trainer.limit_train_batches=8"],
        ["--config=methods/rl-paper", "--model.pretrain_epochs=12", "--model.epochs=40"],
    ],
    ids=["rl", "rl-paper"],
)
def test_a_killed_fit_ends_with_the_same_weights(flags, points_arguments, cli, tmp_path):
    arguments = ["fit", *points_arguments, "--model.bag_size=3", *flags, "--out"]
    cli(*arguments, tmp_path / "whole")
    kill_ten_times([*arguments, tmp_path / "killed"], tmp_path / "killed", "*-last.ckpt", 0.07)
    cli(*arguments, tmp_path / "killed")
    for name in ("model/manifest.json", "model/weights.safetensors", "metrics.json"):
        assert (tmp_path / "killed" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


def test_a_terminated_fit_says_so_and_goes_on(points_arguments, cli, tmp_path):
    arguments = [
        "fit",
        *points_arguments,
        "--model.epochs=15",
        "--model.patience=15",
        "--trainer.limit_train_batches=6",
        "--out",
        tmp_path,
    ]
    process = start(*arguments)
    wait_for((tmp_path / "checkpoints/main-last.ckpt").exists)
    process.terminate()
    assert finish(process) == 143
    printed = cli(*arguments).err
    assert "epoch 0 " not in printed
    assert "epoch 14 " in printed


def terminate_in(owner, method):
    """The signal comes while a call waits outside Python, as for another rank."""

    def wait(*arguments, **options):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(60)

    setattr(owner, method, wait)


@pytest.mark.parametrize(
    ("command", "method"), [("fit", "fit_blend"), ("tune", "fit_blend"), ("predict", "read")]
)
def test_sigterm_is_heeded_outside_training(command, method, points_arguments, run, cli, tmp_path):
    arguments = [command, *points_arguments, "--trainer.limit_train_batches=2", "--model.epochs=1"]
    arguments += ["--trials=2", "--out=out"] if command == "tune" else ["--out=out"]
    arguments = ["predict", "--run", run, "--output=out"] if command == "predict" else arguments
    owner = BagModel if command == "predict" else BagTask
    process = start(*arguments, prepare=partial(terminate_in, owner, method))
    assert finish(process, seconds=30) == 143
    cli(*arguments)
    if command == "tune":  # the rerun has not had to wait for the first trial's heartbeat
        trials = pd.read_csv("out/trials.csv")
        assert trials["state"].tolist() == ["FAIL", "COMPLETE", "COMPLETE"]
        assert trials["interruption"][0] == "terminated"


def write_in_small_pieces():
    cache.TEXTS_PER_WRITE = 8


@pytest.fixture
def embedding(encoder, tmp_path):
    """A command that fills a cache, and a check of the features in it."""
    table = posts(600)
    table.to_parquet(tmp_path / "t.parquet")
    data = ["--data.path", tmp_path / "t.parquet", "--data.encoder", encoder]

    def check():

        ours = TableDataModule(table, encoder=encoder).view().encoder
        store, texts = cache.FeatureCache(tmp_path / "cache", ours), table["text"].unique().tolist()
        assert len(store.records()) == len(texts)
        stored = store.features()[store.find(cache.text_keys(texts))]
        np.testing.assert_allclose(stored, ours.embed(texts)[0], atol=2e-3)

    return ["embed", *data, "--data.cache_dir", tmp_path / "cache"], check


def test_a_killed_embed_ends_with_the_same_features(embedding, tmp_path):
    arguments, check = embedding
    kill_ten_times(arguments, tmp_path / "cache", "index.bin", 0.03, write_in_small_pieces)
    writers = [start(*arguments, prepare=write_in_small_pieces) for _ in range(2)]
    assert [finish(writer) for writer in writers] == [0, 0]
    check()


def limit_files(size, errors):
    """Writes past ``size`` then fail, as on a full disk."""

    sys.stderr = errors.open("w", buffering=1)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def test_no_room_spoils_no_cache(embedding, cli, tmp_path):
    arguments, check = embedding
    assert finish(start(*arguments, prepare=partial(limit_files, 200_001, tmp_path / "err"))) == 1
    assert "make room" in (tmp_path / "err").read_text()
    cli(*arguments)
    check()


def test_no_room_spoils_no_checkpoint(points_arguments, cli, tmp_path):
    arguments = [
        "fit",
        *points_arguments,
        "--model.epochs=12",
        "--model.patience=12",
        "--trainer.limit_train_batches=6",
        "--out",
        tmp_path,
    ]
    process, last = start(*arguments), tmp_path / "checkpoints/main-last.ckpt"
    wait_for(last.exists)
    process.kill()
    finish(process)
    saved = last.read_bytes()
    assert finish(start(*arguments, prepare=partial(limit_files, 9000, tmp_path / "err"))) == 1
    assert "make room" in (tmp_path / "err").read_text()
    assert last.read_bytes() == saved
    cli(*arguments)
