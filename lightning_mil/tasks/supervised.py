"""The paper's baselines: Non-MIL, MIL and Ensemble-MIL, and MIL on the whole super-bag."""

from typing import Any, Literal

import torch
from torch import Tensor

from lightning_mil.bags import Batch, Selection
from lightning_mil.nn import Mean, Pooling, sampling
from lightning_mil.nn.pooling import masked_mean
from lightning_mil.tasks.mil import EVALUATION_DRAWS, MILTask
from lightning_mil.tasks.readings import Reading

DECAY_PER_EPOCH = 0.9
PLATEAU_PATIENCE = 5


class SupervisedMIL(MILTask):
    """A MIL classifier on selections that are not learned (Ziabari et al., 2024, section 4.2).

    Args:
        selection: ``fixed`` is one random selection for good (the paper's MIL), ``random`` a new
            one in each batch (Ensemble-MIL), ``first`` the first texts, ``all`` the super-bag.
        scheduler: Lower the learning rate when the validation loss stalls, or by 10% an epoch.
        balanced_sampling: Draw classes equally often, as in the paper. Otherwise weigh the loss.
    """

    def __init__(
        self,
        selection: Literal["fixed", "random", "first", "all"] = "fixed",
        scheduler: Literal["plateau", "exponential"] = "plateau",
        balanced_sampling: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.selection, self.scheduler = selection, scheduler
        self.balanced_sampling = balanced_sampling

    def select(self, batch: Batch, features: Tensor) -> Selection:
        if self.selection in ("first", "all"):
            size = self.bag_size if self.selection == "first" else batch.mask.shape[1]
            return sampling.first(batch.mask, size)
        redrawn = self.selection == "random"
        n_draws = EVALUATION_DRAWS if redrawn and not self.training else 1
        noise = self.uniform(batch, n_draws, keyed=not (redrawn and self.training))
        return sampling.top(noise, batch.mask, self.bag_size)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        features = self.scaler(batch.features)
        return self.classifier_loss(features, self.select(batch, features), batch.targets)

    def configure_optimizers(self) -> Any:
        # In mixed precision, Lightning cannot clip the gradients of a fused optimizer.
        fused = self.trainer.precision == "32-true"
        optimizer = self.adamw(self.classifier, self.learning_rate, fused=fused)
        schedulers = torch.optim.lr_scheduler
        if self.scheduler == "exponential":
            return [optimizer], [schedulers.ExponentialLR(optimizer, DECAY_PER_EPOCH)]
        # Lightning would step it after the epoch's checkpoint is written, so it is told never to.
        plateau = schedulers.ReduceLROnPlateau(optimizer, patience=PLATEAU_PATIENCE)
        return [optimizer], [{"scheduler": plateau, "monitor": "val/loss", "frequency": 10**9}]

    def on_train_epoch_end(self) -> None:
        super().on_train_epoch_end()
        if self.scheduler == "plateau" and "val/loss" in self.trainer.callback_metrics:
            self.lr_schedulers().step(float(self.trainer.callback_metrics["val/loss"]))  # type: ignore


class MeanMLP(SupervisedMIL):
    """The paper's Non-MIL baseline: the same network on the mean of a super-bag's features."""

    def new_pooling(self) -> Pooling:
        return Mean()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        return super().training_step(_averaged(batch), batch_idx)

    def forward(self, batch: Batch) -> Reading:
        return super().forward(_averaged(batch))._replace(selected=batch.mask)


def _averaged(batch: Batch) -> Batch:
    return batch._replace(
        features=masked_mean(batch.features.float(), batch.mask)[:, None],
        mask=batch.mask[:, :1],
        rows=batch.rows[:, :1],
        keys=batch.keys[:, :1],
    )
