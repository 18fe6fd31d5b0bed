"""Every LightningModule is the whole model, in a stock Trainer."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint

import lightning_mil
from lightning_mil import InputError, ModelWarning, tasks
from lightning_mil.data import TableDataModule
from tests.corpora import (
    network_of,
    plain_trainer,
    point_data,
    points,
    posts,
    trained,
    write_encoder,
)
from tests.processes import on_two_ranks
from tests.tasks.contract import MODELS, TABLE, UNLABELLED, scaled_fp16, train_as_one_rank

pytestmark = pytest.mark.usefixtures("without_reports")

each_model = pytest.mark.parametrize("name", MODELS)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def data(encoder, short_epochs):
    return TableDataModule(TABLE, encoder=encoder)


def predicted(task):
    """For every bag, from a table that names neither labels nor an encoder."""
    return plain_trainer().predict(task, TableDataModule(UNLABELLED))[0].outputs


def test_no_model_is_left_out():
    assert {*MODELS, "BagTask"} == set(tasks.__all__)


@each_model
def test_fit_test_predict_checkpoint_resume_and_refit(name, data, encoder, tmp_path):
    each_epoch = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    trainer = plain_trainer(callbacks=each_epoch, enable_checkpointing=True)
    trainer.fit(task := MODELS[name](), data)
    assert len(task.history["main"]) == 4
    assert (task.model.only.blend.mix is not None) == bool(task.blend_parts)
    expected = predicted(task)
    table = task.predictions(trainer.predict(task, TableDataModule(UNLABELLED)))
    assert table["bag"].tolist() == TABLE["bag"].unique().tolist()
    assert table["n_texts"].sum() == len(TABLE)

    (metrics,) = trainer.test(task, data, verbose=False)
    tested = data.split.members("test")
    alone = task.model.only.target.score(expected[:, tested].numpy(), data.split.truth[tested])
    assert metrics["test/log_loss"] == pytest.approx(alone["log_loss"], abs=1e-4)
    assert trainer.predict(task, data)[0].ids.tolist() == table["bag"][tested].tolist()

    loaded = type(task).load_from_checkpoint(each_epoch.best_model_path, weights_only=True)
    torch.testing.assert_close(predicted(loaded), expected)

    for epoch in (0, 1, trainer.current_epoch - 1):
        plain_trainer().fit(
            resumed := MODELS[name](), data, ckpt_path=tmp_path / f"epoch={epoch}.ckpt"
        )
        assert resumed.history == task.history
        torch.testing.assert_close(predicted(resumed), expected)

    other = TableDataModule(posts(30, classes=("owl", "cat"), seed=1), encoder=encoder, seed=3)
    assert trained(task, other).model.only.target.labels == ("cat", "owl")
    torch.testing.assert_close(predicted(trained(task, data)), expected)


@pytest.mark.parametrize(
    ("accelerator", "precision"),
    [
        *(("cpu", name) for name in ("bf16-mixed", "scaled-16", "bf16-true", "64-true")),
        *(pytest.param("gpu", n, marks=needs_gpu) for n in ("32-true", "bf16-mixed", "16-mixed")),
    ],
)
@each_model
def test_each_precision(name, accelerator, precision, data):
    options = {"plugins": scaled_fp16()} if precision == "scaled-16" else {"precision": precision}
    trainer = plain_trainer(
        max_epochs=2, limit_train_batches=4, accelerator=accelerator, devices=1, **options
    )
    trainer.fit(task := MODELS[name](), data)
    assert all(weight.isfinite().all() for weight in task.parameters())
    assert np.isfinite(list(trainer.test(task, data, verbose=False)[0].values())).all()
    outputs = trainer.predict(task, TableDataModule(UNLABELLED))[0].outputs
    torch.testing.assert_close(
        outputs.softmax(-1), predicted(task.float()).softmax(-1), atol=0.1, rtol=0
    )


def test_bf16_weights_round_neither_targets_nor_features():
    table = points(200)
    table["label"] = 1985 + table.groupby("bag")["f1"].transform("mean")
    table["f1"] += 1985
    task = tasks.SupervisedMIL(selection="all", epochs=10, learning_rate=0.01, dropout=0)
    (trainer := plain_trainer(precision="bf16-true")).fit(
        task, data := point_data(table, target="regression")
    )
    assert trainer.test(task, data, verbose=False)[0]["test/r2"] > 0.7


def test_two_processes_end_alike_and_read_as_one_does(encoder, data, tmp_path):
    on_two_ranks(train_as_one_rank, encoder, tmp_path)
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    assert len(first) == 2 * len(MODELS)
    assert len(data.view().bags("test")) % 2 == 1
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    for (name, _), ours in first.items():
        (task := MODELS[name]()).load_state_dict(ours["state"])
        torch.testing.assert_close(ours["predicted"], predicted(task), atol=1e-4, rtol=1e-4)
        (alone,) = plain_trainer().test(task, data, verbose=False)
        assert ours["metrics"] == pytest.approx(alone, abs=1e-4), name


@pytest.mark.parametrize("max_epochs", [None, 25])
def test_the_default_equals_that_of_fit(max_epochs, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    metrics = lightning_mil.fit(data, "run", trainer={"max_epochs": max_epochs})
    (trainer := Trainer(max_epochs=max_epochs)).fit(model := tasks.ReinforcedMIL(), data)
    (only_file,) = Path("lightning_logs").rglob("*.ckpt")
    expected = pd.read_csv("run/predictions.csv")
    for file in (None, only_file, "run/checkpoints/main-best.ckpt"):
        task = tasks.ReinforcedMIL.load_from_checkpoint(file) if file else model
        found = task.predictions(trainer.predict(task, data))
        pd.testing.assert_frame_equal(found, expected, atol=1e-5, check_dtype=False)
    assert trainer.validate(model, data)[0]["val/log_loss"] == pytest.approx(
        metrics["val/log_loss"], abs=1e-5
    )


def test_the_network_alone(data):
    task = trained(tasks.ReinforcedMIL(epochs=2, blend=[]), data)
    (reading,) = plain_trainer().predict(task, data)
    assert not any(".blend." in name for name in task.state_dict())
    np.testing.assert_allclose(
        data.view().bags("test").sums(reading.scores.numpy()), reading.outputs[0], atol=1e-5
    )


def test_checkpoints_from_the_middle_say_so_and_a_finished_one_goes_on(data, tmp_path):
    saver = ModelCheckpoint(tmp_path, monitor="val/loss", save_last=True)
    task = trained(
        tasks.ReinforcedMIL(), data, max_epochs=4, callbacks=saver, enable_checkpointing=True
    )
    with pytest.warns(ModelWarning, match="no blend yet"):
        tasks.ReinforcedMIL.load_from_checkpoint(next(tmp_path.glob("epoch=*")))
    for file in (saver.best_model_path, saver.last_model_path):
        torch.testing.assert_close(
            predicted(tasks.ReinforcedMIL.load_from_checkpoint(file)), predicted(task)
        )
    plain_trainer(max_epochs=6).fit(task, data, ckpt_path=saver.last_model_path)
    torch.testing.assert_close(
        predicted(task), predicted(trained(tasks.ReinforcedMIL(), data, max_epochs=6))
    )


def test_the_same_trainer_again_changes_nothing(data):
    (trainer := plain_trainer(max_epochs=2)).fit(task := MODELS["PaperRLMIL"](), data)
    expected = predicted(task)
    trainer.fit(task, data)
    torch.testing.assert_close(predicted(task), expected)


def test_the_trainers_limits_hold_for_each_phase(data):
    stopper = EarlyStopping("val/loss", min_delta=10, patience=2)
    task = trained(tasks.PaperRLMIL(pretrain_epochs=4), data, callbacks=stopper)
    assert [len(epochs) for epochs in task.history.values()] == [4, 2]
    task = trained(tasks.PaperRLMIL(), data, max_steps=2)
    assert list(task.history) == ["pretrain", "main"]


def test_loaded_weights_train_on_but_not_for_a_split_that_they_saw(data, encoder, tmp_path):
    (trainer := plain_trainer()).fit(first := MODELS["ReinforcedMIL"](), data)
    trainer.save_checkpoint(file := tmp_path / "saved.ckpt")
    slow = tasks.ReinforcedMIL.load_from_checkpoint(file, learning_rate=1e-9)
    trained(slow, TableDataModule(posts(30, seed=1), encoder=encoder))
    torch.testing.assert_close(
        *(network_of(task).classifier.state_dict() for task in (slow, first))
    )
    with pytest.raises(InputError, match="bags that this split tests"):
        trained(tasks.ReinforcedMIL.load_from_checkpoint(file), TableDataModule(TABLE, seed=1))


def test_new_data_is_read_as_the_model_needs_it(data, tmp_path):
    task = trained(
        tasks.ReinforcedMIL(epochs=3),
        TableDataModule(
            posts(60, classes=("cat", "dog", "owl")), encoder=data.embedding.encoder.name
        ),
    )
    others = posts(60, classes=("dog", "owl"), seed=1)
    with pytest.raises(InputError, match="people with their ids"):
        plain_trainer().test(task, TableDataModule(others))
    two_classes = TableDataModule(others.assign(bag="new " + others["bag"]))
    assert plain_trainer().test(task, two_classes, verbose=False)[0]["test/macro_f1"] == 1
    assert len(plain_trainer().predict(task, two_classes)[0].bags) == 60
    with pytest.raises(InputError, match="encoder gives others"):
        plain_trainer().predict(
            task, TableDataModule(UNLABELLED, encoder=write_encoder(tmp_path, seed=1))
        )
    with pytest.raises(InputError, match="not trained"):
        predicted(tasks.ReinforcedMIL())
