"""Every task with Lightning's own callbacks, limits and Tuner. These use the public interface."""

import pandas as pd
import pytest
import torch
from pytorch_lightning import Callback, callbacks
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.tuner import Tuner

import lightning_mil
from lightning_mil import InputError, tasks
from lightning_mil.data import TableDataModule
from tests.corpora import plain_trainer, point_data, points, trained
from tests.tasks.contract import MODELS, TABLE, UNLABELLED

pytestmark = pytest.mark.usefixtures("without_reports", "short_epochs")
each_model = pytest.mark.parametrize("name", MODELS)
ONE_OPTIMIZER = ["SupervisedMIL", "MeanMLP", "InstanceTransfer", "DocumentConvNet"]


@pytest.fixture
def data(encoder):
    return TableDataModule(TABLE, encoder=encoder, batch_size=16)


def predicted(task):
    return plain_trainer().predict(task, TableDataModule(UNLABELLED))[0].outputs


def weights_of(task):
    return torch.cat([weight.detach().flatten() for weight in task.parameters()]).clone()


class Validated(Callback):
    """The weights with which each validation was read."""

    def __init__(self):
        self.weights = []

    def on_validation_batch_end(self, trainer, task, *batch):
        self.weights += [] if trainer.sanity_checking else [weights_of(task)]


@each_model
def test_callbacks_that_only_watch_change_nothing(name, data, tmp_path):
    watching = [
        callbacks.EarlyStopping("val/loss", patience=9),
        callbacks.ModelCheckpoint(tmp_path, monitor="val/score", mode="max"),
        callbacks.LearningRateMonitor(),
        callbacks.ModelSummary(2),
        callbacks.TQDMProgressBar(),
        callbacks.Timer(),
        callbacks.DeviceStatsMonitor(cpu_stats=False),
        callbacks.OnExceptionCheckpoint(tmp_path),
    ]
    options = {"enable_checkpointing": True, "enable_progress_bar": True, "max_epochs": 2}
    watched = trained(
        MODELS[name](), data, callbacks=watching, logger=CSVLogger(tmp_path), **options
    )
    torch.testing.assert_close(
        predicted(watched), predicted(trained(MODELS[name](), data, max_epochs=2))
    )


@each_model
@pytest.mark.parametrize("kind", ["EMAWeightAveraging", "WeightAveraging"])
def test_the_averaged_weights_are_the_model(name, kind, data, tmp_path):
    def fitted(*more, **options):
        averaging = getattr(callbacks, kind)(**{"decay": 0.7} if "EMA" in kind else {})
        trainer = plain_trainer(
            max_epochs=3, callbacks=[averaging, *more], enable_checkpointing=bool(more)
        )
        trainer.fit(task := MODELS[name](), data, **options)
        return task

    saver = callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    task, plain = (
        fitted(validated := Validated(), saver),
        trained(MODELS[name](), data, max_epochs=3),
    )
    assert any(weights.equal(weights_of(task)) for weights in validated.weights)
    assert not weights_of(task).allclose(weights_of(plain))
    assert task.state_dict().keys() == plain.state_dict().keys()
    loaded = type(task).load_from_checkpoint(saver.best_model_path)
    torch.testing.assert_close(predicted(loaded), predicted(task))
    torch.testing.assert_close(
        predicted(fitted(ckpt_path=tmp_path / "epoch=1.ckpt")), predicted(task)
    )


def test_averaging_holds_through_fit_and_the_blend_is_fitted_on_it():
    def fit(out, **trainer):
        lightning_mil.fit(data, out, tasks.ReinforcedMIL(epochs=3), trainer=trainer)
        return pd.read_csv(f"{out}/predictions.csv")

    data = point_data(points(60))
    averaged = fit("averaged", callbacks=callbacks.EMAWeightAveraging(decay=0.9))
    assert not averaged.equals(fit("plain"))
    model = tasks.ReinforcedMIL.load_from_checkpoint("averaged/checkpoints/main-best.ckpt")
    stored = {key: value.clone() for key, value in model.state_dict().items()}
    model.trainer, model.trainer.datamodule = plain_trainer(), data
    model.fit_blend()
    torch.testing.assert_close(model.state_dict(), stored)


@pytest.mark.parametrize("name", ONE_OPTIMIZER)
def test_stochastic_weight_averaging_is_the_model(name, data):
    averaging = callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=1)
    task = trained(MODELS[name](), data, callbacks=averaging)
    assert averaging.n_averaged == 3
    assert weights_of(task).equal(weights_of(averaging._average_model))


@each_model
def test_a_tuner_leaves_the_fit_as_it_would_be(name, data):
    trainer, task = plain_trainer(), MODELS[name]()
    found = Tuner(trainer).lr_find(task, data, min_lr=1e-5, max_lr=0.03, num_training=22)
    assert len(set(found.results["lr"])) > 12
    assert task.learning_rate == found.suggestion()
    size = Tuner(trainer).scale_batch_size(task, datamodule=data, init_val=4, max_trials=2)
    assert data.batch_size == size != 32
    trainer.fit(task, data)
    expected = trained(MODELS[name](learning_rate=task.learning_rate), data)
    assert len(task.history["main"]) == 4
    torch.testing.assert_close(predicted(task), predicted(expected))


def test_the_finders_as_callbacks(data):
    finders = [callbacks.LearningRateFinder(num_training_steps=22, max_lr=0.03)]
    task = trained(tasks.SupervisedMIL(epochs=3), data, callbacks=finders)
    assert (len(task.history["main"]), task.learning_rate) == (
        3,
        finders[0].optimal_lr.suggestion(),
    )
    task = trained(
        tasks.ReinforcedMIL(epochs=3), data, callbacks=callbacks.BatchSizeFinder(max_trials=2)
    )
    assert len(task.history["main"]) == 3
    with pytest.raises(InputError, match=r"Only Tuner\.lr_find"):
        trained(tasks.ReinforcedMIL(), data, callbacks=finders)


@each_model
def test_the_trainers_minima_hold_for_the_main_phase(name, data):
    task = trained(MODELS[name](epochs=2, patience=1), data, min_epochs=5)
    assert len(task.history["main"]) == 5


def test_min_steps_holds_too(data):
    (trainer := plain_trainer(min_steps=14)).fit(tasks.SupervisedMIL(epochs=1), data)
    assert 14 <= trainer.global_step < 14 + trainer.num_training_batches


@pytest.mark.parametrize("kind", [tasks.PaperRLMIL, tasks.FineTunedMIL])
def test_the_first_stage_has_the_options_of_training(kind):
    options = {"max_grad_norm": 0.5, "monitor": "loss", "weight_decay": 0.2, "learning_rate": 0.1}
    first = kind(**options).first_stage()
    assert {name: first.hparams[name] for name in options} == options
