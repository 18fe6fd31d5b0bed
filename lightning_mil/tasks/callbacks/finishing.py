"""The end of a fit: the best weights, the blend, and checkpoints of the whole model."""

import math
import os
import warnings
from typing import Any

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import ModelCheckpoint, Timer

from lightning_mil.alerts.goal import goals_of
from lightning_mil.blend.blend import Blend
from lightning_mil.cluster import ranks
from lightning_mil.errors import ModelWarning
from lightning_mil.evidence.cautions import unchecked
from lightning_mil.model.bag_model import Status
from lightning_mil.model.fitting import fit_blends
from lightning_mil.tasks.callbacks.averaging import replace_averages
from lightning_mil.tasks.callbacks.best_epoch import restore_best
from lightning_mil.tasks.callbacks.schedule import is_over
from lightning_mil.verdicts.fitting import samples_of

FEW_LABELLED = (
    "Only {:,} of {:,} people have a label. If they were judged because they were suspected, the "
    "alerts will be far worse than promised. Leave them out, and give their state in --data.state."
)


class Finishing(Callback):
    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        """A finished fit that was given more epochs goes on from its last weights."""
        last_weights, task.progress.last_weights = task.progress.last_weights, None
        for place, model in enumerate(task.model):
            model.blend = Blend()
            model.load_weights(last_weights and last_weights[place])
        task.model.status, task.has_loaded_weights = "training", False

    def on_train_end(self, trainer: Trainer, task: Any) -> None:
        if task.model.status == "finished" or not task.history:
            return
        timers = [timer for timer in trainer.callbacks if isinstance(timer, Timer)]  # type: ignore[attr-defined]
        is_late = any((timer.time_remaining() or math.inf) <= 0 for timer in timers)
        is_done = task.phase.name == "main" and is_over(trainer, task)
        out_of_time = trainer.strategy.broadcast(is_late and not is_done)
        progress = task.progress
        progress.last_weights = progress.last_weights or [
            each.copy_weights() for each in task.model
        ]
        restore_best(task.model, progress)
        _finish(trainer, task, "out of time" if out_of_time else "finished")
        if out_of_time and trainer.is_global_zero:
            warnings.warn("The time limit ended training early.", ModelWarning, stacklevel=2)

    def on_fit_end(self, trainer: Trainer, task: Any) -> None:
        if not task.model.has_network:  # so no epoch has run
            _finish(trainer, task, "finished")
        elif task.model.status == "training":  # resumed after its last epoch
            self.on_train_end(trainer, task)

    def teardown(self, trainer: Trainer, task: Any, stage: str) -> None:
        trainer.strategy.barrier()  # a rank may still fail in its last hooks
        if cause := ranks.end():
            raise cause

    def on_exception(self, trainer: Trainer, task: Any, exception: BaseException) -> None:
        ranks.listen(trainer)  # it may have failed before any callback was set up
        if cause := ranks.end(exception):
            for logger in trainer.loggers:  # Lightning would do this after the hook
                logger.finalize("failed")
            trainer._teardown()
            raise cause from None


def _finish(trainer: Trainer, task: Any, status: Status) -> None:
    task.fit_blend()
    if trainer.world_size > 1:
        for model in task.model:
            model.load_blend(trainer.strategy.broadcast(model.blend.arrays()))
    task.model.status, task.has_loaded_weights = status, False
    replace_averages(trainer, task)
    for saver in trainer.checkpoint_callbacks:
        if isinstance(saver, ModelCheckpoint):
            _save_again(trainer, saver)


def fit_blends_of(trainer: Trainer, task: Any) -> None:
    """Only the first process fits them."""
    data, verdicts = task.data, task.verdict_fits if task.blend_parts else {}
    goals = goals_of(task.alert, task.model.targets)
    samples = samples_of(data) if goals else {}
    if not trainer.is_global_zero:
        return
    if verdicts and not data.split.has_labels:
        for model in task.model:
            name = model.target.name
            model.blend = verdicts[name].blend_alone(goals.get(name), samples.get(name))
        for message in unchecked(task.model):
            warnings.warn(message, ModelWarning, stacklevel=2)
        return
    n_labelled, n_people = len(data.split.corpus), len(data.source.corpus)
    if goals and not samples and n_labelled < n_people / 2:
        warnings.warn(FEW_LABELLED.format(n_labelled, n_people), ModelWarning, stacklevel=2)
    train, val = data.bags("train"), data.bags("val")
    features_saw_labels = data.encoder_trained_on.among(train) > 0
    given = {name: fit.cross_fitted() for name, fit in verdicts.items()}
    fit_blends(task.model, task.blend_parts, goals, train, val, features_saw_labels, given, samples)


def _save_again(trainer: Trainer, saver: ModelCheckpoint) -> None:
    """A ``ModelCheckpoint`` has saved before the model was whole. Give it the whole one."""
    paths = [saver.last_model_path] if saver.last_model_path else []
    if saver.save_top_k and saver.dirpath:
        if saver.monitor or saver.save_top_k != 1 or not saver.best_model_path:
            # Those files are named for their epochs and scores, so they stay as they are.
            name = f"finished-step={trainer.global_step}{saver.FILE_EXTENSION}"
            saver.best_model_path = os.path.join(saver.dirpath, name)
        paths.append(saver.best_model_path)
    for path in paths:
        if trainer.is_global_zero and os.path.islink(path):
            os.unlink(path)
        trainer.save_checkpoint(path, saver.save_weights_only)
