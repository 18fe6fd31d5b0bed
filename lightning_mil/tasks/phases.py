"""The course of one ``Trainer.fit``: its phases, stopping early, the best weights, the blend."""

import logging
import math
import os
import warnings
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import ModelCheckpoint, Timer
from torch import Tensor

from lightning_mil.errors import ModelWarning
from lightning_mil.schema import Demand

if TYPE_CHECKING:
    from lightning_mil.tasks.base import BagTask

log = logging.getLogger(__name__)
LOSS_AS_TIE_BREAK = 0.01
SHOWN = ("train/loss", "train/reward", "val/macro_f1", "val/r2")
SHOWN_OF_SEVERAL = ("train/loss", "train/reward", "val/score")


@dataclass(frozen=True)
class Phase:
    """Some epochs of one kind of training, of which the best is kept."""

    epochs: int
    patience: int
    monitor: str
    max_grad_norm: float | None
    demand: Demand
    warmup_epochs: int = 0  # none of these is kept


@dataclass
class Progress:
    """How far the present phase has come. It is in each checkpoint, so a fit can go on."""

    first_epoch: int = 0
    first_step: int = 0
    best: float = -math.inf
    weights: dict[str, Tensor] | None = None  # the best
    waited: int = 0
    last_weights: dict[str, Tensor] | None = None  # once the best have taken their place


class Course(Callback):
    """What every model asks of its Trainer. The state is the model's own."""

    def on_fit_start(self, trainer: Any, task: Any) -> None:
        self._limits = (
            task.epoch_limit,
            trainer.max_steps,
            trainer.reload_dataloaders_every_n_epochs,
        )
        if task.phase_name == "pretrain":
            trainer.reload_dataloaders_every_n_epochs = 1  # the phases have unlike batches
        self._plan(trainer, task)
        trainer.should_stop |= not task.learning

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        for model in task.per_target:
            model.blend.clear()
        if task.progress.last_weights:  # a finished fit that was given more epochs
            task.load_state_dict(task.progress.last_weights, strict=False)
        task.status, task.progress.last_weights = "training", None

    def on_validation_end(self, trainer: Trainer, task: Any) -> None:
        if trainer.state.fn != "fit" or trainer.sanity_checking or task.is_warming_up:
            return
        for model in task.learning or task.per_target:  # each keeps its own best epoch
            if not (metrics := task.targets.own(model.target, task.validated, "val")):
                continue
            progress, value = model.progress, -metrics["loss"]
            if task.phase.monitor == "score":
                value = metrics["score"] + LOSS_AS_TIE_BREAK * max(value, -1.0)
            progress.waited += 1
            if value > progress.best:
                progress.best, progress.weights, progress.waited = value, model.copy_weights(), 0

    def on_train_epoch_end(self, trainer: Trainer, task: Any) -> None:
        metrics, epoch = task.end_epoch(), task.phase_epoch - 1
        task.history.setdefault(task.phase_name, []).append({"epoch": epoch, **metrics})
        if trainer.is_global_zero:
            name = type(task).__name__ + " pretraining" * (task.phase_name == "pretrain")
            keys = SHOWN if len(task.targets) == 1 else SHOWN_OF_SEVERAL
            shown = "  ".join(f"{key} {metrics[key]:.3f}" for key in keys if key in metrics)
            log.info("%s epoch %d  %s", name, epoch, shown)
        is_over = self._is_over(trainer, task)
        if task.phase_name == "main":
            trainer.should_stop |= is_over
            return
        for stopper in trainer.early_stopping_callbacks:  # these count only in the main phase
            stopper.best_score = stopper.best_score.new_tensor(
                -math.inf if stopper.mode == "max" else math.inf
            )
        if is_over:
            self._keep_best(task)
            task.end_pretraining()
            task.progress = Progress(trainer.current_epoch + 1, trainer.global_step)
            self._plan(trainer, task)

    def on_train_end(self, trainer: Trainer, task: Any) -> None:
        if task.status == "finished" or not task.history:
            return
        timers = [timer for timer in trainer.callbacks if isinstance(timer, Timer)]  # type: ignore[attr-defined]
        is_late = any((timer.time_remaining() or math.inf) <= 0 for timer in timers)
        is_over = task.phase_name == "main" and self._is_over(trainer, task)
        out_of_time = trainer.strategy.broadcast(is_late and not is_over)
        task.progress.last_weights = task.progress.last_weights or task.copy_weights()
        self._keep_best(task)
        if trainer.is_global_zero:
            task.fit_blend(task.source)
        if trainer.world_size > 1:
            for model in task.per_target:
                model.blend.load_state_dict(trainer.strategy.broadcast(model.blend.state_dict()))
        task.status = "out of time" if out_of_time else "finished"
        if out_of_time and trainer.is_global_zero:
            warnings.warn("The time limit ended training early.", ModelWarning, stacklevel=2)
        for saver in trainer.checkpoint_callbacks:
            if isinstance(saver, ModelCheckpoint):
                _save_again(trainer, saver)

    def on_fit_end(self, trainer: Trainer, task: Any) -> None:
        if task.status in ("training", "unknown"):  # resumed after its last epoch, so none ran
            self.on_train_end(trainer, task)
        self._put_back(trainer)

    def on_exception(self, trainer: Trainer, task: Any, exception: BaseException) -> None:
        self._put_back(trainer)

    def _plan(self, trainer: Trainer, task: "BagTask") -> None:
        """The Trainer's limits hold for each phase, and without any the model's own do."""
        progress, max_steps = task.progress, self._limits[1]
        phases = [task.phase] if task.phase_name == "main" else [task.phase, task.main_phase]
        epochs = [task.planned_epochs(phase) for phase in phases]
        trainer.fit_loop.max_epochs = -1 if -1 in epochs else progress.first_epoch + sum(epochs)
        if max_steps > 0:
            trainer.fit_loop.epoch_loop.max_steps = progress.first_step + max_steps
        task.source.demand = replace(task.phase.demand, first_epoch=progress.first_epoch)

    def _put_back(self, trainer: Any) -> None:
        if limits := vars(self).pop("_limits", None):
            trainer.fit_loop.max_epochs, trainer.fit_loop.epoch_loop.max_steps = limits[:2]
            trainer.reload_dataloaders_every_n_epochs = limits[2]

    def _is_over(self, trainer: Trainer, task: "BagTask") -> bool:
        planned = task.planned_epochs(task.phase)
        was_whole = trainer.is_last_batch or not trainer.should_stop
        return (
            not task.learning
            or (0 <= planned <= task.phase_epoch and was_whole)
            or 0 < trainer.max_steps <= trainer.global_step
        )

    def _keep_best(self, task: "BagTask") -> None:
        for model in task.per_target:
            if model.progress.weights:
                model.load_state_dict(model.progress.weights, strict=False)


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
