"""Training a recipe, as a short list of stages. A rerun skips those that are finished."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch.distributed as dist
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.loggers import CSVLogger

from lightning_mil.data import BagDataModule
from lightning_mil.errors import InputError
from lightning_mil.pipeline.blend import fit_blend
from lightning_mil.pipeline.checkpoints import KeepBest, WholeFileIO, best_of, read_checkpoint
from lightning_mil.pipeline.model import TrainedModel
from lightning_mil.pipeline.trainers import LIGHTNINGS_TIPS, make_trainer, muted
from lightning_mil.tasks import BagTask, DocumentConvNet, InstanceTransfer
from lightning_mil.tasks.base import BlendPart

log = logging.getLogger(__name__)


@dataclass
class Recipe:
    """What to train on what. ``trainer`` holds the arguments of ``Trainer``."""

    data: BagDataModule
    model: BagTask
    blend: Sequence[BlendPart] | None = None
    convnet: DocumentConvNet | None = None
    trainer: dict[str, Any] = field(default_factory=dict)

    @property
    def blend_parts(self) -> list[BlendPart]:
        return list(self.model.default_blend if self.blend is None else self.blend)

    def check(self) -> None:
        """Refuse what would fail later, before anything is embedded or written."""
        if isinstance(self.model, DocumentConvNet):
            raise InputError(
                "DocumentConvNet trains an encoder: give it as --convnet, not --model."
            )
        if isinstance(self.model, InstanceTransfer) and self.blend_parts:
            raise InputError("Transfer predicts the mean of its sentences, so it takes no blend.")
        accumulates = (self.trainer.get("accumulate_grad_batches") or 1) > 1
        clips = self.trainer.get("gradient_clip_val")
        if (accumulates or clips) and not self.model.automatic_optimization:
            raise InputError(
                "This model steps its own optimizers. Clip with --model.max_grad_norm, and "
                "accumulate, when fine-tuning, with --model.accumulate."
            )
        _ = self.data.split
        if not self.convnet:
            _ = self.data.encoder


def train(recipe: Recipe, folder: Path, callbacks: Sequence[Callback] = ()) -> TrainedModel | None:
    """Train every stage. Of several processes, only the first goes on to return the model."""
    data, task = recipe.data, recipe.model
    history: dict[str, Any] = {}

    def run(name: str, stage: BagTask, is_last: bool = False) -> Trainer:
        trainer, history[name] = _run_stage(recipe, name, stage, folder, is_last, callbacks)
        return trainer

    if recipe.convnet:
        run("convnet", recipe.convnet)
        encoder = recipe.convnet.encoder.eval()
        # A test bag with a copy in training is reported, and must not bar the encoder's own split.
        tested = data.split.corpus.bag_keys[data.split.members("test")].tolist()
        encoder.trained_on = sorted(set(data.split.seen_bags()).difference(tested))
        data.use_encoder(encoder, folder / "cache")
    if first := task.first_stage():
        run("pretrain", first)
        task.start_from(first)
    trainer = run("main", task, is_last=True)
    if dist.is_initialized():
        dist.destroy_process_group()
    if not trainer.is_global_zero:
        return None

    data.trainer = task.trainer = None  # from here on, one process works alone
    data.embed()
    task.to(trainer.strategy.root_device)
    blend = None
    if recipe.blend_parts:
        log.info("Fitting the blend: %s", ", ".join(recipe.blend_parts))
        groups = data.split.corpus.bags["group"].to_numpy(object)[data.split.members("train")]
        for_features = {"features": "features" if data.encoder else "kernel"}
        blend = fit_blend(
            [for_features.get(part, part) for part in recipe.blend_parts],
            data.bags("train"),
            groups,
            data.bags("val"),
            lambda bags: task.read_all(bags).outputs[0],
            task.problem.n_classes,
        )
    record = {"history": history, "encoder": data.encoder and data.encoder_name}
    return TrainedModel(task, data.encoder, data.split.scheme, blend, data.table_settings(), record)


@muted(LIGHTNINGS_TIPS)
def _run_stage(
    recipe: Recipe,
    name: str,
    task: BagTask,
    folder: Path,
    is_last: bool,
    callbacks: Sequence[Callback],
) -> tuple[Trainer, list[dict[str, float]]]:
    """Leave ``task`` with its best weights, and return its metrics by epoch."""
    last, best = (folder / "checkpoints" / f"{name}-{which}.ckpt" for which in ("last", "best"))
    settings = dict(recipe.trainer)
    epochs = settings.get("max_epochs")
    # --trainer.max_epochs replaces the last stage's epochs, and caps those of the others.
    applies = epochs is not None and (is_last or 0 <= epochs < task.epochs)
    settings["max_epochs"] = epochs if applies else task.epochs
    if settings.get("logger") in (None, True):
        settings["logger"] = CSVLogger(folder / "logs", name)
    trainer = make_trainer(settings, [KeepBest(last), *(callbacks if is_last else ())])
    if not best.exists():
        trainer.fit(task, datamodule=recipe.data, ckpt_path=last if last.exists() else None)
        if trainer.is_global_zero:
            if not last.exists():
                raise InputError("The Trainer's settings allow no epoch of training.")
            WholeFileIO().save_checkpoint(best_of(last), best)
            last.unlink()
        trainer.strategy.barrier()
    checkpoint = read_checkpoint(best)
    task.on_load_checkpoint(checkpoint)
    task.load_state_dict(checkpoint["state_dict"])
    return trainer, checkpoint["history"]
