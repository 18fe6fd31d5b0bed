"""The instance classifier of Kotzias et al. (2014)."""

import numpy as np
import torch
from torch import Tensor, nn

from lightning_mil.bags import BagSet, Batch
from lightning_mil.errors import InputError
from lightning_mil.model.network import Network, Options
from lightning_mil.model.output import ModelOutput
from lightning_mil.nn.classifier import in_fp32
from lightning_mil.nn.pooling import masked_mean
from lightning_mil.nn.scaling import KeepsStatistics, Scaler
from lightning_mil.schema import Schema
from lightning_mil.targets import Target

INSTANCES_TO_PAIR = 2048


class InstanceNetwork(Network, KeepsStatistics):
    """A logistic classifier of instances. A bag's prediction is the mean of its instances'."""

    bandwidth: Tensor
    score_range: Tensor
    corpus_size: Tensor

    def __init__(self, options: Options, schema: Schema, target: Target, seed: int) -> None:
        if target.n_outputs > 2:
            raise InputError(
                f"Transfer needs two classes or numeric scores, not {target.n_outputs} classes. "
                "For ratings, set --data.target regression."
            )
        super().__init__(target)
        self.scaler = Scaler(schema.n_features, schema.has_embeddings)
        self.classifier = nn.Linear(schema.n_features, 1)
        nn.init.zeros_(self.classifier.weight)
        nn.init.zeros_(self.classifier.bias)
        self.register_buffer("bandwidth", torch.tensor(1.0))
        self.register_buffer("score_range", torch.tensor([0.0, 1.0]))
        self.register_buffer("corpus_size", torch.tensor([1.0, 1.0]))  # bags, instances

    @property
    def input_scaler(self) -> Scaler:
        return self.scaler

    def fit_statistics(self, train: BagSet, truth: np.ndarray) -> None:
        super().fit_statistics(train, truth)
        self.objective.log_prior.zero_()  # its cost does not balance the classes
        self.corpus_size.copy_(torch.tensor([len(train), len(train.rows)]))
        if truth.min() < 0 or truth.max() > 1:
            self.score_range.copy_(torch.tensor([truth.min(), truth.max()]))
        # The typical squared distance to the nearest other instance of a sample.
        sample = self.scaler(train.sample_features(INSTANCES_TO_PAIR).to(self.device)).unique(dim=0)
        if len(sample) > 1:
            distances = torch.cdist(sample, sample).fill_diagonal_(torch.inf)
            self.bandwidth.copy_(distances.amin(1).median().square().clamp(min=1e-6))

    def instance_logits(self, features: Tensor) -> Tensor:
        return in_fp32(self.classifier, features)

    def group_scores(self, targets: Tensor) -> Tensor:
        """Targets as fractions."""
        return ((targets - self.score_range[0]) / self.score_range.diff()).float()

    def forward(self, batch: Batch) -> ModelOutput:
        features = self.scaler(batch.features)
        logits = self.instance_logits(features)
        shares = (batch.mask / batch.mask.sum(1, keepdim=True))[..., None]
        if self.target.labels:
            probabilities = torch.cat([-logits, logits], -1).sigmoid()
            outputs = (probabilities * shares).sum(1).clamp(min=1e-30).log()
            scores = (probabilities - 0.5) * shares  # additive in probability, not in logits
        else:
            scores = (self.score_range[0] + self.score_range.diff() * logits.sigmoid()) * shares
            outputs = scores.sum(1)
        means = masked_mean(features, batch.mask)
        return ModelOutput.from_padded(batch, outputs[None], batch.mask, means, scores)
