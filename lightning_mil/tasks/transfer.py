"""Multi-instance transfer: an instance classifier that is learned from the scores of groups."""

from typing import Any

import torch
from torch import Tensor

from lightning_mil.bags import Batch
from lightning_mil.errors import InputError
from lightning_mil.model.transfer import INSTANCES_TO_PAIR, InstanceNetwork
from lightning_mil.nn.losses import similarity_cost
from lightning_mil.nn.pooling import masked_mean
from lightning_mil.options import check_options
from lightning_mil.schema import BatchSpec
from lightning_mil.tasks.base import BagTask


class InstanceTransfer(BagTask):
    """A logistic classifier of instances, trained on the cost of Kotzias et al. (2014).

    ``J = sum_ij W(x_i, x_j) (y_i - y_j)^2 + alpha |I|^2 / |G| sum_g (mean_{i in g} y_i - s_g)^2``

    Each batch estimates ``J / |I|^2``. The targets are two classes, or numbers, which are scaled
    to run from 0 to 1. A bag's prediction is the mean of its instances'.

    Args:
        alpha: Weight of the group term against the similarity term.
        similarity: Whether to include the similarity term.
    """

    network_type = InstanceNetwork
    has_papers_features = True
    batch_spec = BatchSpec(min_batches=24)

    def __init__(
        self,
        alpha: float = 10.0,
        similarity: bool = True,
        learning_rate: float = 3e-3,
        epochs: int = 30,
        patience: int = 8,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, epochs=epochs, patience=patience, **kwargs)
        check_options(InstanceTransfer, locals())
        if self.blend_parts:
            raise InputError("Transfer predicts the mean of its sentences, so it takes no blend.")
        self.alpha, self.similarity = alpha, similarity

    def configure_optimizers(self) -> Any:
        return self.adamw(self.network.classifier, self.learning_rate)

    def cost(self, batch: Batch) -> Tensor:
        """An estimate of ``J / |I|^2`` from random bags. It is exact when given all of them."""
        features = self.network.scaler(batch.features)
        predictions = self.network.instance_logits(features).sigmoid()
        means = masked_mean(predictions, batch.mask)[:, 0]
        cost: Tensor = (
            self.alpha * (means - self.network.group_scores(batch.targets)).square().mean()
        )
        if self.similarity:
            cost = cost + self._similarity(features[batch.mask], predictions[batch.mask], batch)
        return cost

    def _similarity(self, features: Tensor, predictions: Tensor, batch: Batch) -> Tensor:
        n_bags, n_instances = self.network.corpus_size
        owners, size = batch.mask.nonzero()[:, 0], len(batch.mask)
        n, kept = len(owners), min(len(owners), INSTANCES_TO_PAIR)
        sample = torch.randperm(n, device=owners.device)[:kept]
        # Each pair counts by the inverse of its chance of being here.
        within = n_bags / size * n * (n - 1) / max(kept * (kept - 1), 1) / n_instances**2
        across = within * (n_bags - 1) / max(size - 1, 1)
        weights = torch.where(owners[sample, None] == owners[sample], within, across)
        return similarity_cost(
            features[sample], predictions[sample], weights, self.network.bandwidth
        )

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        cost = self.cost(batch)
        self.epoch_log.update(loss=cost)
        return cost
