"""The phases of a fit, and how far it has come."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from torch import Tensor

from lightning_mil.schema import BatchSpec

Weights = dict[str, Tensor]


@dataclass(frozen=True)
class Phase:
    """Some epochs of one kind of training, of which the best is kept."""

    name: Literal["pretrain", "main"]
    epochs: int
    patience: int
    monitor: str
    max_grad_norm: float | None
    batch_spec: BatchSpec
    warmup_epochs: int = 0  # none of these is kept


@dataclass
class BestEpoch:
    """Of one target."""

    score: float = -math.inf
    weights: Weights | None = None
    epochs_since: int = 0


@dataclass
class Progress:
    """Of the present phase. It is in each checkpoint, so a fit can go on."""

    best: list[BestEpoch] = field(default_factory=list)
    first_epoch: int = 0
    first_step: int = 0
    last_weights: list[Weights] | None = None  # once the best have taken their place

    @classmethod
    def start(cls, n_targets: int, epoch: int = 0, step: int = 0) -> "Progress":
        return cls([BestEpoch() for _ in range(n_targets)], epoch, step)

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Progress":
        return replace(cls(**stored), best=[BestEpoch(**each) for each in stored["best"]])

    def stored(self) -> dict[str, Any]:
        return vars(self) | {"best": [dict(vars(each)) for each in self.best]}


@dataclass(frozen=True)
class Limits:
    """A Trainer's limits as the user set them. A fit changes them for each phase, and back."""

    max_epochs: int | None = None
    min_epochs: int | None = None
    max_steps: int = -1
    min_steps: int | None = None
    reload_every: int = 0
    sanity_steps: int = 0

    @classmethod
    def from_trainer(cls, trainer: Any) -> "Limits":
        epochs = (trainer.max_epochs, trainer.min_epochs)
        steps = (trainer.max_steps, trainer.min_steps)
        return cls(
            *epochs, *steps, trainer.reload_dataloaders_every_n_epochs, trainer.num_sanity_val_steps
        )

    def apply(self, trainer: Any) -> None:
        loop = trainer.fit_loop
        loop.max_epochs, loop.min_epochs = self.max_epochs, self.min_epochs or 0
        loop.epoch_loop.max_steps, loop.epoch_loop.min_steps = self.max_steps, self.min_steps
        trainer.reload_dataloaders_every_n_epochs = self.reload_every
        trainer.num_sanity_val_steps = self.sanity_steps

    def epochs_of(self, phase: Phase) -> int:
        """``max_epochs`` replaces the main phase's epochs, and caps pretraining's. -1 is no end."""
        most = self.max_epochs
        if phase.name == "main":
            return max(phase.epochs, self.min_epochs or 0) if most is None else most
        return most if most is not None and 0 <= most < phase.epochs else phase.epochs
