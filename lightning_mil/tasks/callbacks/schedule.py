"""The callbacks that take a task through its phases. They keep their state in the task."""

import logging
import math
from dataclasses import replace
from typing import Any

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import LearningRateFinder

from lightning_mil.cluster import ranks
from lightning_mil.tasks.callbacks.averaging import restart_averages
from lightning_mil.tasks.callbacks.best_epoch import restore_best
from lightning_mil.tasks.callbacks.progress import Limits, Progress

log = logging.getLogger(__name__)
SHOWN = ("train/loss", "train/reward", "val/macro_f1", "val/r2")


class Preparation(Callback):
    """Runs before the user's callbacks, some of which copy the layers or read ``max_epochs``."""

    def setup(self, trainer: Trainer, task: Any, stage: str) -> None:
        ranks.listen(trainer)
        task.prepare(stage)
        if stage == "fit":
            _reset_early_stopping(trainer)
            if not any(isinstance(each, LearningRateFinder) for each in trainer.callbacks):  # type: ignore[attr-defined]
                plan(trainer, task)  # a search may take more epochs than the fit

    def on_fit_start(self, trainer: Trainer, task: Any) -> None:
        plan(trainer, task)  # a checkpoint may have moved the phase

    def on_exception(self, trainer: Trainer, task: Any, exception: BaseException) -> None:
        task.limits.apply(trainer)


class TrainingSchedule(Callback):
    """Records each epoch, ends a phase when its epochs or its patience are spent, and moves on."""

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        plan(trainer, task)  # a Tuner's callback may have run the loop, and set it back

    def on_train_epoch_end(self, trainer: Trainer, task: Any) -> None:
        phase, epoch = task.phase, task.phase_epoch - 1
        metrics = task.epoch_log.finish(task)
        task.history.setdefault(phase.name, []).append({"epoch": epoch, **metrics})
        if trainer.is_global_zero:
            keys = SHOWN if metrics.keys() & SHOWN[2:] else (*SHOWN, "val/score")
            shown = "  ".join(f"{key} {metrics[key]:.3f}" for key in keys if key in metrics)
            name = type(task).__name__ + " pretraining" * (phase.name == "pretrain")
            log.info("%s epoch %d  %s", name, epoch, shown)
        if phase.name == "main":
            trainer.should_stop |= is_over(trainer, task)
            lacks_steps = trainer.global_step < (trainer.min_steps or 0)
            if lacks_steps and task.limits.max_epochs is None:
                most = max(trainer.max_epochs or 0, trainer.current_epoch + 2)
                trainer.fit_loop.max_epochs = most
            return
        _reset_early_stopping(trainer, waiting_too=False)  # it counts only in the main phase
        if is_over(trainer, task):
            restore_best(task.model, task.progress)
            task.end_pretraining()
            restart_averages(trainer)
            n_targets, next_epoch = len(task.progress.best), trainer.current_epoch + 1
            task.progress = Progress.start(n_targets, next_epoch, trainer.global_step)
            plan(trainer, task)


def plan(trainer: Trainer, task: Any) -> None:
    """The Trainer's maxima hold for each phase, and its minima for the main one."""
    limits: Limits = task.limits
    if not task.model.has_network:
        return Limits(max_epochs=0).apply(trainer)
    start, phases = task.progress, dict.fromkeys([task.phase, task.main_phase])
    epochs = [limits.epochs_of(phase) for phase in phases]
    planned = replace(
        limits,
        max_epochs=-1 if -1 in epochs else start.first_epoch + sum(epochs),
        min_epochs=limits.min_epochs and start.first_epoch + limits.min_epochs,
        max_steps=start.first_step + limits.max_steps if limits.max_steps > 0 else limits.max_steps,
        min_steps=limits.min_steps and start.first_step + limits.min_steps,
        reload_every=1 if task.has_pretraining else limits.reload_every,  # phases' batches differ
    )
    planned.apply(trainer)
    trainer.should_stop |= not task.learning


def is_over(trainer: Trainer, task: Any) -> bool:
    """Whether the present phase has ended."""
    planned = task.limits.epochs_of(task.phase)
    was_whole = trainer.is_last_batch or not trainer.should_stop
    return (
        not task.learning
        or (0 <= planned <= task.phase_epoch and was_whole)
        or 0 < trainer.max_steps <= trainer.global_step
    )


def _reset_early_stopping(trainer: Trainer, waiting_too: bool = True) -> None:
    for stopper in trainer.early_stopping_callbacks:
        worst = -math.inf if stopper.mode == "max" else math.inf
        stopper.best_score = stopper.best_score.new_tensor(worst)
        stopper.wait_count *= not waiting_too
