"""A run's checkpoints, from which a killed job goes on exactly."""

import logging
import os
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.plugins.io import TorchCheckpointIO

from lightning_mil.tables.files import replacing

log = logging.getLogger(__name__)


def is_there(path: Path) -> bool:
    """By listing its folder: NFS remembers for up to a minute that a name was absent."""
    try:
        return path.name in os.listdir(path.parent)
    except (FileNotFoundError, NotADirectoryError):
        return False


def is_sound(checkpoint: Path) -> bool:
    """Whether it is there and whole. The work of a damaged one is done again."""
    if not is_there(checkpoint):
        return False
    with suppress(zipfile.BadZipFile, OSError, ValueError), zipfile.ZipFile(checkpoint) as archive:
        if archive.testzip() is None:
            return True
    log.warning("%s is damaged, so its training is done again.", checkpoint)
    return False


class _WholeFileIO(TorchCheckpointIO):
    """Writes a checkpoint beside its place and renames it, so that none is ever half written."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        for name in [name for name in checkpoint.get("callbacks", {}) if name.startswith("Timer")]:
            del checkpoint["callbacks"][name]  # each job has the whole time limit
        with replacing(Path(path)) as partial, partial.open("wb") as file:
            torch.save(checkpoint, file)


class StageFiles(Checkpoint):
    """``STAGE-last.ckpt`` while a stage trains, and then ``STAGE-best.ckpt``, the whole model."""

    def __init__(self, folder: Path, stage: str) -> None:
        self.last = folder / "checkpoints" / f"{stage}-last.ckpt"
        self.best = folder / "checkpoints" / f"{stage}-best.ckpt"

    def on_train_epoch_end(self, trainer: Trainer, task: Any) -> None:
        if trainer.is_last_batch:
            self._save(trainer, self.last, weights_only=False)

    def on_fit_end(self, trainer: Trainer, task: Any) -> None:
        if task.model.status == "finished":
            self._save(trainer, self.best, weights_only=True)
            if trainer.is_global_zero:
                self.last.unlink(missing_ok=True)

    def _save(self, trainer: Trainer, path: Path, weights_only: bool) -> None:
        # The user's own plugin may write later, or elsewhere. It serves the user's checkpoints.
        users_plugin, trainer.strategy.checkpoint_io = (
            trainer.strategy.checkpoint_io,
            _WholeFileIO(),
        )
        try:
            trainer.save_checkpoint(path, weights_only)
        finally:
            trainer.strategy.checkpoint_io = users_plugin
