"""Keeping each target's best weights."""

from typing import Any

from pytorch_lightning import Callback, Trainer

from lightning_mil.model.bag_model import BagModel
from lightning_mil.tasks.callbacks.averaging import averages_after_training
from lightning_mil.tasks.callbacks.progress import Progress, Weights

LOSS_AS_TIE_BREAK = 0.01


class KeepBestEpoch(Callback):
    """Counts the epochs since each target's best, too."""

    def on_validation_batch_start(self, trainer: Trainer, task: Any, *batch: Any) -> None:
        # Not later: ``WeightAveraging`` puts its weights in only while the batches are read.
        if "_validated" not in vars(self) and self._counts(trainer, task):
            self._validated: list[Weights] = [model.copy_weights() for model in task.model]

    def on_validation_end(self, trainer: Trainer, task: Any) -> None:
        if (validated := vars(self).pop("_validated", None)) is None:
            return
        counted = task.learning or list(task.model)
        for model, best, weights in zip(task.model, task.progress.best, validated, strict=True):
            metrics = task.model.targets.unkeyed(model.target, task.epoch_log.validation, "val")
            if not metrics or model not in counted:
                continue
            score = -metrics["loss"]
            if task.phase.monitor == "score":
                score = metrics["score"] + LOSS_AS_TIE_BREAK * max(score, -1.0)
            best.epochs_since += 1
            if score > best.score:
                best.score, best.weights, best.epochs_since = score, weights, 0

    def _counts(self, trainer: Trainer, task: Any) -> bool:
        is_training = trainer.state.fn == "fit" and not trainer.sanity_checking
        return is_training and not task.is_warming_up and not averages_after_training(trainer)


def restore_best(model: BagModel, progress: Progress) -> None:
    for target_model, best in zip(model, progress.best, strict=True):
        target_model.load_weights(best.weights)
