"""Keeping the best epoch, and a checkpoint from which a killed job goes on exactly."""

import logging
import math
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.plugins.io import TorchCheckpointIO

from lightning_mil.files import replacing
from lightning_mil.tasks import BagTask

log = logging.getLogger(__name__)
LOSS_AS_TIE_BREAK = 0.01


class WholeFileIO(TorchCheckpointIO):
    """Writes a checkpoint beside its place and renames it, so that none is ever half written."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        with replacing(Path(path)) as partial, partial.open("wb") as file:
            torch.save(checkpoint, file)


class KeepBest(Checkpoint):
    """Early stopping and the best weights, inside the one checkpoint that each epoch writes.

    With two files, a kill between them would leave a best epoch that the last knows nothing of.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.state: dict[str, Any] = {
            "best": -math.inf,
            "weights": None,
            "waited": 0,
            "history": [],
        }

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        assert isinstance(pl_module, BagTask)
        self.state = checkpoint["callbacks"][self.state_key]
        trainer.should_stop = self.state["waited"] >= pl_module.patience

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, BagTask)
        metrics = {name: float(value) for name, value in sorted(trainer.callback_metrics.items())}
        self.state["history"].append({"epoch": trainer.current_epoch, **metrics})
        shown = ("train/loss", "train/reward", "val/macro_f1", "val/r2")
        summary = "  ".join(f"{name} {metrics[name]:.3f}" for name in shown if name in metrics)
        if trainer.is_global_zero:
            log.info("%s epoch %d  %s", type(pl_module).__name__, trainer.current_epoch, summary)
        if "val/loss" in metrics and trainer.current_epoch >= pl_module.first_epoch_to_keep:
            value = -metrics["val/loss"]
            if pl_module.monitor == "score":
                value = metrics["val/score"] + LOSS_AS_TIE_BREAK * max(value, -1.0)
            self.state["waited"] += 1
            if value > self.state["best"]:
                weights = {k: v.to("cpu", copy=True) for k, v in pl_module.state_dict().items()}
                self.state.update(best=value, weights=weights, waited=0)
            trainer.should_stop |= self.state["waited"] >= pl_module.patience
        trainer.save_checkpoint(self.path, weights_only=False)


def best_of(last: Path) -> dict[str, Any]:
    """A checkpoint of the best weights alone, from the last epoch's."""
    checkpoint = read_checkpoint(last)
    kept = checkpoint.pop("callbacks")[KeepBest.__qualname__]
    for unneeded in ("optimizer_states", "lr_schedulers"):
        del checkpoint[unneeded]
    weights = kept["weights"] or checkpoint["state_dict"]
    return checkpoint | {"state_dict": weights, "history": kept["history"]}


def read_checkpoint(path: Path) -> dict[str, Any]:
    checkpoint: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
    return checkpoint
