"""Lightning's own strategies, plugins and callbacks, through ``fit``."""

import datetime
import json
import os

import nbclient
import nbformat
import pandas as pd
import pytest
from pytorch_lightning.callbacks import ModelCheckpoint, TQDMProgressBar
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.plugins.io import AsyncCheckpointIO
from pytorch_lightning.strategies import DDPStrategy, SingleDeviceStrategy

import lightning_mil
from lightning_mil.data import TableDataModule
from lightning_mil.tasks import DocumentConvNet, PaperRLMIL
from tests.corpora import posts
from tests.processes import on_two_ranks

pytestmark = pytest.mark.usefixtures("without_reports")


def fit(out, **trainer):
    """Three trainings in all: a ConvNet, and two phases."""
    model, convnet = (
        PaperRLMIL(epochs=2, pretrain_epochs=2, blend=["words"]),
        DocumentConvNet(epochs=2),
    )
    return lightning_mil.fit(
        TableDataModule(posts(30)), out, model, convnet=convnet, trainer=trainer
    )


def test_objects_change_no_result(tmp_path, monkeypatch):
    expected = fit(tmp_path / "plain")
    for name, value in {"NTASKS": "1", "JOB_NAME": "job", "PROCID": "0"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    saver = ModelCheckpoint(tmp_path / "mine", monitor="val/score", mode="max")
    options = {"callbacks": [saver, TQDMProgressBar()], "strategy": SingleDeviceStrategy()}
    assert (
        fit(tmp_path / "run", plugins=[AsyncCheckpointIO(), LightningEnvironment()], **options)
        == expected
    )
    assert PaperRLMIL.load_from_checkpoint(saver.best_model_path).model.only.blend.parts.keys() == {
        "words"
    }


@pytest.mark.parametrize("precision", ["bf16-true", "64-true"])
def test_objects_and_precisions_by_flags(precision, points_arguments, cli, tmp_path):
    flags = ["--trainer.callbacks+=ModelCheckpoint", "--trainer.callbacks+=TQDMProgressBar"]
    flags += [
        "--trainer.plugins=AsyncCheckpointIO",
        "--trainer.strategy={class_path: SingleDeviceStrategy}",
    ]
    cli(
        "fit",
        *points_arguments,
        *flags,
        f"--trainer.precision={precision}",
        "--model.epochs=6",
        "--out",
        tmp_path,
    )
    cli("test", "--run", tmp_path, "--output", tmp_path / "again.json")
    fitted, again = (json.loads((tmp_path / n).read_text()) for n in ("metrics.json", "again.json"))
    assert fitted["test/macro_f1"] > 0.8
    assert again == pytest.approx({name: fitted[name] for name in again}, abs=1e-6)


def fit_in_a_folder_of_its_own():
    strategy = DDPStrategy(timeout=datetime.timedelta(seconds=200))
    lightning_mil.fit(
        TableDataModule("posts.csv"),
        "rank" + os.environ["LOCAL_RANK"],
        PaperRLMIL(epochs=2, pretrain_epochs=2, blend=["words"]),
        convnet=DocumentConvNet(epochs=1),
        trainer={"accelerator": "cpu", "devices": 2, "strategy": strategy},
    )


def test_a_ddp_object_serves_processes_that_share_no_files(tmp_path):
    posts(60).to_csv(tmp_path / "posts.csv", index=False)
    on_two_ranks(fit_in_a_folder_of_its_own)
    assert json.loads((tmp_path / "rank0/metrics.json").read_text())["test/macro_f1"] == 1
    assert not list(tmp_path.glob("rank1/**/*.ckpt"))


IN_A_NOTEBOOK = """
import lightning_mil, pytorch_lightning as pl
from lightning_mil.data import TableDataModule
from lightning_mil.tasks import ReinforcedMIL

two = {{"accelerator": "cpu", "devices": 2, "limit_train_batches": 8}}
data = TableDataModule("posts.csv", encoder={encoder!r}, cache_dir="cache")
lightning_mil.fit(data, "run", ReinforcedMIL(epochs=3), trainer=two)
pl.Trainer(**two).fit(model := ReinforcedMIL(epochs=3), data)
model.predictions(pl.Trainer().predict(model, data)).to_csv("stock.csv", index=False)
"""


def test_two_devices_from_a_notebook(encoder, tmp_path):
    posts(60).to_csv(tmp_path / "posts.csv", index=False)
    cell = nbformat.v4.new_code_cell(IN_A_NOTEBOOK.format(encoder=encoder))
    nbclient.execute(nbformat.v4.new_notebook(cells=[cell]), cwd=tmp_path, timeout=300)
    stock, fitted = (pd.read_csv(tmp_path / n) for n in ("stock.csv", "run/predictions.csv"))
    pd.testing.assert_frame_equal(stock, fitted, atol=1e-5)
    assert (fitted["p_dog"] - 0.5).abs().min() > 0.2
