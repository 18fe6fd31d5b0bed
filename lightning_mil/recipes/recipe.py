"""What to train on what."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from lightning_mil.data import BagDataModule
from lightning_mil.errors import InputError
from lightning_mil.model.fitting import NO_ALERTS, BlendPart
from lightning_mil.tasks import BagTask, DocumentConvNet
from lightning_mil.tasks.checks import check_targets, check_task


@dataclass(frozen=True)
class Recipe:
    """``trainer`` holds the arguments of ``Trainer``."""

    data: BagDataModule
    model: BagTask
    convnet: DocumentConvNet | None = None
    trainer: dict[str, Any] = field(default_factory=dict)
    shares_data: bool = False  # with other methods, which may use an encoder that it does not

    def __post_init__(self) -> None:
        if not self.model.is_built:  # a trained one brings its features with it
            data = self.data.with_options(default_features=self.model.default_features)
            object.__setattr__(self, "data", data)

    def check(self) -> None:
        """Refuse what would fail later or be ignored, before anything is embedded or written."""
        if isinstance(self.model, DocumentConvNet):
            raise InputError(
                "DocumentConvNet trains an encoder: give it as --convnet, not --model."
            )
        accumulates = (self.trainer.get("accumulate_grad_batches") or 1) > 1
        clips = self.trainer.get("gradient_clip_val")
        if (accumulates or clips) and not self.model.automatic_optimization:
            raise InputError(
                "This model steps its own optimizers. Clip with --model.max_grad_norm, and "
                "accumulate, when fine-tuning, with --model.accumulate."
            )
        self.check_targets()
        self.model.check(self.data)
        if self.convnet:
            if self.convnet.blend_parts or self.convnet.interval:
                raise InputError("A ConvNet that is an encoder takes no blend and no interval.")
            check_task(self.convnet, self.data.with_options(trains_on_verdicts=False), "convnet")
            if not self.shares_data:
                self.data.refuse_encoder_options("--convnet trains the encoder")

    def check_targets(self) -> None:
        for model in filter(None, (self.model, self.convnet)):
            check_targets(model, self.data)

    def untrained(self) -> "Recipe":
        """For one of several fits. A callback, like a model, keeps what a fit has left in it."""
        convnet = self.convnet and self.convnet.with_options()
        trainer = self.trainer | {"callbacks": copy.deepcopy(self.trainer.get("callbacks"))}
        return replace(self, model=self.model.with_options(), convnet=convnet, trainer=trainer)

    def unread(self) -> "Recipe":
        """For a worker process, which reads the data and loads the encoder for itself."""
        return replace(self, data=self.data.with_arguments())


def untrained_copy(model: BagTask) -> BagTask:
    if model.has_loaded_weights:
        raise InputError("Each fit here starts afresh. Give a new model, not one that was loaded.")
    return model.with_options()


def with_blend_and_alert(
    model: BagTask, blend: Sequence[BlendPart] | None, alert: dict[str, Any] | None = None
) -> BagTask:
    """Itself, or a copy that has these options too, and any weights that it has just loaded."""
    model_blend, changes = model.options["blend"], dict[str, Any]()
    if blend is not None and model_blend is not None and list(blend) != list(model_blend):
        raise InputError(f"The blend is given twice: as {blend}, and the model's as {model_blend}.")
    if blend is not None and model_blend is None:
        changes["blend"] = blend
    if alert and "alert" not in model.options:
        raise InputError(NO_ALERTS)
    if alert:
        changes["alert"] = (model.alert or {}) | alert
    if not changes:
        return model
    changed = model.with_options(**changes)
    if model.has_loaded_weights:
        changed.load_state_dict(model.state_dict())
    return changed
