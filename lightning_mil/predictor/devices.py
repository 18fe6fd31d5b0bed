"""Reading bags on the devices of a Trainer."""

from collections.abc import Callable
from typing import Any

import numpy as np
from pytorch_lightning import LightningModule, Trainer

from lightning_mil.bags import BagSet, Batch
from lightning_mil.cluster.ranks import from_all_ranks
from lightning_mil.data.loaders import EmbeddingLoader
from lightning_mil.model.bag_model import BagModel
from lightning_mil.model.output import ModelOutput


class _Predicting(LightningModule):
    def __init__(self, model: BagModel) -> None:
        super().__init__()
        self.model = model

    def predict_step(self, batch: Batch) -> Any:
        return self.model(batch)


def read_on_devices(
    trainer: Trainer, model: BagModel, bags: BagSet, embed: Callable[[np.ndarray], BagSet]
) -> tuple[BagSet, BagSet, ModelOutput]:
    """Each process embeds only the bags that it reads."""
    loader = EmbeddingLoader(bags, lambda: (trainer.global_rank, trainer.world_size), embed)
    outputs: Any = trainer.predict(_Predicting(model), dataloaders=loader)
    output = ModelOutput.join(from_all_ranks(outputs, trainer.world_size))
    return loader.bags, loader.bags.subset(loader.embedded), output
