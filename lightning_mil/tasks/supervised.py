"""The paper's baselines: Non-MIL, MIL and Ensemble-MIL, and MIL on the whole super-bag."""

from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau

from lightning_mil.bags import Batch, Selection
from lightning_mil.nn import Mean, Pooling, sampling
from lightning_mil.nn.pooling import masked_mean
from lightning_mil.schema import Demand
from lightning_mil.tasks.mil import MILTask
from lightning_mil.tasks.reading import Reading

DECAY_PER_EPOCH = 0.9
PLATEAU_PATIENCE = 5


class SupervisedMIL(MILTask):
    """A MIL classifier on selections that are not learned (Ziabari et al., 2024, section 4.2).

    Args:
        selection: ``fixed`` is one random selection for good (the paper's MIL), ``random`` a new
            one in each batch (Ensemble-MIL), ``first`` the first texts, ``all`` the super-bag.
        scheduler: Lower the learning rate when the validation loss stalls, or by 10% an epoch.
        balanced_sampling: Draw classes equally often, as in the paper. Otherwise weigh the loss,
            as is always done for several targets.
    """

    takes_several = True

    def __init__(
        self,
        selection: Literal["fixed", "random", "first", "all"] = "fixed",
        scheduler: Literal["plateau", "exponential"] = "plateau",
        balanced_sampling: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.selection, self.scheduler = selection, scheduler
        self.demand = Demand(balanced=balanced_sampling)

    def select(self, batch: Batch, features: Tensor) -> Selection:
        if self.selection in ("first", "all"):
            size = self.bag_size if self.selection == "first" else batch.mask.shape[1]
            return sampling.first(batch.mask, size)
        return self.at_random(batch, redrawn=self.selection == "random")

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        features = self.standardise(batch)
        return self.classifier_loss(features, self.select(batch, features), batch.targets)

    def configure_optimizers(self) -> Any:
        optimizer, scheduler = supervised_optimizer(self, self.scheduler)
        # Lightning would step it after the epoch's checkpoint is written, so it is told never to.
        return [optimizer], [{"scheduler": scheduler, "monitor": "val/loss", "frequency": 10**9}]

    def end_epoch(self) -> dict[str, float]:
        step_schedule(self.lr_schedulers(), metrics := super().end_epoch())
        return metrics


def supervised_optimizer(task: MILTask, scheduler: str) -> tuple[torch.optim.Optimizer, Any]:
    # In mixed precision, Lightning cannot clip the gradients of a fused optimizer.
    fused = task.trainer.precision == "32-true"
    optimizer = task.adamw(task.classifiers, task.learning_rate, fused=fused)
    if scheduler == "exponential":
        return optimizer, ExponentialLR(optimizer, DECAY_PER_EPOCH)
    return optimizer, ReduceLROnPlateau(optimizer, patience=PLATEAU_PATIENCE)


def step_schedule(scheduler: Any, metrics: dict[str, float]) -> None:
    if not isinstance(scheduler, ReduceLROnPlateau):
        scheduler.step()
    elif "val/loss" in metrics:
        scheduler.step(metrics["val/loss"])


class MeanMLP(SupervisedMIL):
    """The paper's Non-MIL baseline: the same network on the mean of a super-bag's features."""

    def new_pooling(self) -> Pooling:
        return Mean()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        return super().training_step(_averaged(batch), batch_idx)

    def read(self, batch: Batch) -> Reading:
        whole = super().read(_averaged(batch))
        return Reading.of(batch, whole.outputs, batch.mask, whole.representations)


def _averaged(batch: Batch) -> Batch:
    return batch.changed(
        features=masked_mean(batch.features.float(), batch.mask)[:, None],
        mask=batch.mask[:, :1],
        rows=batch.rows[:, :1],
        keys=batch.keys[:, :1],
    )
