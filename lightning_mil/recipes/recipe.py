"""What to train on what."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from lightning_mil.blend.fitting import BlendPart
from lightning_mil.data import BagDataModule
from lightning_mil.errors import InputError
from lightning_mil.store.migrations import BLEND_OF_VERSION_1
from lightning_mil.tasks import BagTask, DocumentConvNet, FineTunedMIL, ReinforcedMIL
from lightning_mil.tasks.base import NO_READER


@dataclass
class Recipe:
    """``trainer`` holds the arguments of ``Trainer``, and ``blend`` stands in for the model's."""

    data: BagDataModule
    model: BagTask
    blend: Sequence[BlendPart] | None = None
    convnet: DocumentConvNet | None = None
    trainer: dict[str, Any] = field(default_factory=dict)
    version: int = 2  # of the work that this goes on with, which decides the defaults
    alert: dict[str, Any] | None = None  # stands in for the model's

    def check(self) -> None:
        """Refuse what would fail later, before anything is embedded or written."""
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
        if "reader" in self.blend_parts and not (self.data.static and self.members > 1):
            raise InputError(NO_READER)
        self.data.follow(None, {})
        with self.applied() as task:
            task.check_alert(self.data.split.to_predict)

    def check_targets(self) -> None:
        for model in filter(None, (self.model, self.convnet)):
            model.check_targets([outcome.name for outcome in self.data.outcomes])

    def of_version(self, version: int) -> "Recipe":
        return replace(self, version=min(version, self.version), data=self.data.of_version(version))

    @property
    def blend_parts(self) -> list[BlendPart]:
        own = self.model.hparams.get("blend")
        if self.blend is not None and own is not None and list(self.blend) != list(own):
            raise InputError(
                f"The blend is given twice: as {self.blend}, and the model's as {own}."
            )
        if self.blend is None and own is None and self.version == 1:
            known = ["calibration"] if isinstance(self.model, FineTunedMIL) else BLEND_OF_VERSION_1
            return [part for part in self.model.default_blend if part in known]
        return self.model.checked_blend(
            self.model.blend_parts if self.blend is None else self.blend
        )

    @property
    def members(self) -> int:
        if isinstance(self.model, ReinforcedMIL):
            return self.model.hparams["members"] or (
                1 if self.version == 1 else self.model.default_members
            )
        return 1

    @contextmanager
    def applied(self) -> Iterator[BagTask]:
        """The model with this recipe's settings. They do not outlast it."""
        task = self.model
        own = (task.blend_parts, task.members, task.alert)
        task.blend_parts, task.members = self.blend_parts, self.members
        task.alert = (task.alert or {}) | self.alert if self.alert else task.alert
        try:
            yield task
        finally:
            task.blend_parts, task.members, task.alert = own

    def settled(self, config: dict[str, Any]) -> dict[str, Any]:
        """The config, with any defaults of an earlier version written out."""
        if self.version > 1 or not isinstance(self.model, ReinforcedMIL):
            return config
        arguments = config["model"]["init_args"] | {"members": self.members}
        return config | {
            "blend": self.blend_parts,
            "model": config["model"] | {"init_args": arguments},
        }
