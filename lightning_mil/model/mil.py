"""Networks that select from each super-bag by a fixed rule, pool and classify."""

from dataclasses import dataclass, fields
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from lightning_mil.bags import Batch, Selection
from lightning_mil.model.network import Network, Options
from lightning_mil.model.output import ModelOutput
from lightning_mil.nn import Mean, Pooling, sampling
from lightning_mil.nn.classifier import Classifier
from lightning_mil.nn.members import Classifiers
from lightning_mil.nn.pooling import masked_mean
from lightning_mil.nn.scaling import Scaler
from lightning_mil.schema import Schema
from lightning_mil.targets import Target

EVALUATION_DRAWS = 10
FixedRule = Literal["fixed", "random", "first", "all"]


@dataclass(frozen=True)
class Architecture:
    """The options of a task that shape its classifier."""

    bag_size: int
    pooling: Pooling
    bottleneck: int
    decoder: bool
    hidden_size: int
    dropout: float
    average_probabilities: bool

    @classmethod
    def from_options(cls, options: Options) -> "Architecture":
        return cls(**{field.name: options[field.name] for field in fields(cls)})

    def classifier(self, n_features: int, target: Target) -> Classifier:
        sizes = [n_features]
        if self.bottleneck:
            sizes += [self.bottleneck, n_features] if self.decoder else [self.bottleneck]
        pooling = self.pooling.unbuilt_copy()
        return Classifier(sizes, pooling, self.hidden_size, target.n_outputs, self.dropout)


class MILNetwork(Network):
    """``classifier(select(scaler(features)))``. A subclass may replace the ``rule`` by a policy."""

    def __init__(
        self,
        target: Target,
        architecture: Architecture,
        scaler: Scaler,
        classifier: Classifier | Classifiers,
        seed: int,
        rule: FixedRule = "fixed",
    ) -> None:
        super().__init__(target)
        self.architecture, self.bag_size = architecture, architecture.bag_size
        self.scaler, self.classifier, self.seed, self.rule = scaler, classifier, seed, rule

    @property
    def input_scaler(self) -> Scaler:
        return self.scaler

    @property
    def selection_size(self) -> int | None:
        return None if self.rule == "all" else self.bag_size

    def standardise(self, batch: Batch) -> Tensor:
        return self.in_own_dtype(self.input_scaler.in_blocks(batch.features))

    def select(self, batch: Batch, features: Tensor) -> Selection:
        if self.rule in ("first", "all"):
            return sampling.first(batch.mask, self.selection_size or batch.mask.shape[1])
        is_redrawn = self.rule == "random"
        n_draws = EVALUATION_DRAWS if is_redrawn and not self.training else 1
        noise = self.noise(batch, n_draws, keyed=not (is_redrawn and self.training))
        return sampling.top(noise, batch.mask, self.bag_size)

    def noise(self, batch: Batch, n_draws: int, keyed: bool) -> Tensor:
        """Uniform, for sampling. Keyed noise does not depend on order, batch or rank."""
        if keyed:
            return sampling.keyed_uniform(batch.keys, self.seed, n_draws)
        return sampling.uniform(batch.mask, n_draws)

    def project(self, batch: Batch, features: Tensor, selection: Selection) -> Tensor:
        if len(selection.mask) == 1:
            return self.classifier.project(selection.gather(features))
        return selection.gather(self.classifier.project(features))  # cheaper for many draws

    def loss(self, features: Tensor, selection: Selection, truth: Tensor, weighted: bool) -> Tensor:
        outputs = self.classifier(selection.gather(features), selection.mask)
        return self.objective(outputs, truth, weighted)  # type: ignore[no-any-return]

    def forward(self, batch: Batch) -> ModelOutput:
        features, classifier = self.standardise(batch), self.classifier
        selection = self.select(batch, features)
        projected = self.project(batch, features, selection)
        outputs = self.objective.to_target_units(classifier.combine(projected, selection.mask))
        positions, real = selection.positions[0], selection.mask[0]
        selected = torch.zeros_like(batch.rows).scatter_add_(1, positions, real.long()) > 0
        scores = None
        if self.architecture.average_probabilities and len(outputs) > 1:
            outputs = self.objective.average(outputs)
        elif classifier.is_additive:
            weights = (real / real.sum(1, keepdim=True))[..., None]
            shares = self.objective.to_target_units(projected[0]) * weights
            scores = shares.new_zeros(*batch.mask.shape, shares.shape[-1])
            scores.scatter_add_(1, positions[..., None].expand_as(shares), shares)
        representations = classifier.represent(projected[0], real)
        return ModelOutput.from_padded(batch, outputs, selected, representations, scores)

    def prior_output(self) -> np.ndarray:
        if (prior := self.classifier.prior_output()) is None:
            return super().prior_output()
        return self.objective.to_target_units(prior).detach().cpu().double().numpy()


class SupervisedNetwork(MILNetwork):
    """One classifier, on a selection that is not learned."""

    def __init__(self, options: Options, schema: Schema, target: Target, seed: int) -> None:
        architecture, width = Architecture.from_options(options), schema.n_features
        layers = (Scaler(width, schema.has_embeddings), architecture.classifier(width, target))
        super().__init__(target, architecture, *layers, seed, options["selection"])


class MeanNetwork(SupervisedNetwork):
    """The same network, on the mean of a super-bag's features."""

    def __init__(self, options: Options, schema: Schema, target: Target, seed: int) -> None:
        super().__init__(options | {"pooling": Mean(), "selection": "fixed"}, schema, target, seed)

    @property
    def selection_size(self) -> None:
        return None

    def forward(self, batch: Batch) -> ModelOutput:
        whole = super().forward(averaged(batch))
        return ModelOutput.from_padded(batch, whole.outputs, batch.mask, whole.representations)


def averaged(batch: Batch) -> Batch:
    """Each bag as one instance, its mean."""
    return batch.changed(
        features=masked_mean(batch.features.float(), batch.mask)[:, None],
        mask=batch.mask[:, :1],
        rows=batch.rows[:, :1],
        keys=batch.keys[:, :1],
    )
