"""Training a recipe: its model, and before that any ConvNet that is to be its encoder."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.loggers import CSVLogger

from lightning_mil.cluster.ranks import ending_together
from lightning_mil.cluster.trainers import LIGHTNINGS_TIPS, make_trainer
from lightning_mil.console import muted
from lightning_mil.corpus.embedding import FeatureOptions
from lightning_mil.data import BagDataModule
from lightning_mil.data.view import DataView, Placement
from lightning_mil.errors import InputError, OutOfTime
from lightning_mil.recipes.recipe import Recipe
from lightning_mil.runs.checkpoints import StageFiles, is_sound
from lightning_mil.tasks import BagTask


class Trained(NamedTuple):
    task: BagTask
    data: DataView  # on this process alone
    history: dict[str, Any]  # of all stages


class Training:
    """With ``resumable``, a rerun in the same folder goes on from the last epoch's end."""

    def __init__(
        self,
        recipe: Recipe,
        folder: Path,
        resumable: bool = True,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        self.recipe, self.folder, self.resumable = recipe, folder, resumable
        self.convnet_trainer = recipe.convnet and self._convnet_trainer(recipe.convnet.epochs)
        self.trainer = self._trainer("main", recipe.trainer, *callbacks)

    def run(self) -> Trained | None:
        """Of several processes, only the first goes on to return the model."""
        try:
            return self._fit_stages()
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()

    @ending_together()
    def _fit_stages(self) -> Trained | None:
        data, task, convnet, history = self.recipe.data, self.recipe.model, self.recipe.convnet, {}
        if convnet and self.convnet_trainer:
            without_verdicts = data.with_options(trains_on_verdicts=False)
            if not self._fit("convnet", convnet, without_verdicts, self.convnet_trainer):
                return None
            history["convnet"] = convnet.history.get("main", [])
            embedding = FeatureOptions.of_trained(convnet.encoder.eval(), self.folder / "cache")
            data = data.with_options(embedding=embedding)
        if not self._fit("main", task, data, self.trainer) or not self.trainer.is_global_zero:
            return None
        task.to(device := self.trainer.strategy.root_device, torch.float32).eval()
        return Trained(task, DataView(data, Placement(device)), history | task.history)

    def run_alone(self) -> Trained:
        """On the first process, or the only one."""
        trained = self.run()
        assert trained is not None
        return trained

    @muted(LIGHTNINGS_TIPS)
    def _fit(self, name: str, task: BagTask, data: BagDataModule, trainer: Trainer) -> bool:
        """Leave the task trained. False on the other processes, if the first is out of time."""
        files = StageFiles(self.folder, name)
        try:
            if is_sound(files.best):
                task.take_trained(torch.load(files.best, "cpu", weights_only=True)["state_dict"])
            else:
                task.train()
                trainer.fit(task, data, ckpt_path=files.last if is_sound(files.last) else None)
        finally:
            data.trainer = task.trainer = None  # from here on, each process works alone
        if task.model.has_network and not task.history:
            raise InputError("The Trainer's settings allow no epoch of training.")
        if task.model.status == "out of time" and self.resumable:
            if not trainer.is_global_zero:
                return False
            epochs = sum(map(len, task.history.values()))
            raise OutOfTime(
                f"The time limit stopped training after epoch {epochs}. It is not finished."
            )
        return True

    def _convnet_trainer(self, epochs: int) -> Trainer:
        """A Trainer keeps these objects for itself, and ``max_epochs`` only caps this stage."""
        settings, cap = self.recipe.trainer, self.recipe.trainer.get("max_epochs")
        objects = {name: settings.get(name) for name in ("strategy", "plugins", "callbacks")}
        limit = {"max_epochs": cap if 0 <= (cap or -1) < epochs else None}
        return self._trainer("convnet", settings | copy.deepcopy(objects) | limit)

    def _trainer(self, name: str, settings: dict[str, Any], *callbacks: Callback) -> Trainer:
        if settings.get("logger") in (None, True):
            settings = settings | {"logger": CSVLogger(self.folder / "logs", name)}
        files = [StageFiles(self.folder, name)] if self.resumable else []
        return make_trainer(settings, [*callbacks, *files], self.folder / "logs")
