"""A classifier that reads a selection from each super-bag. Subclasses say how it is selected."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from lightning_mil import nn as poolings
from lightning_mil.bags import BagSet, Batch, Selection
from lightning_mil.errors import require_positive
from lightning_mil.nn import Attention, Pooling, sampling
from lightning_mil.nn.classifier import Classifier
from lightning_mil.nn.members import Classifiers
from lightning_mil.nn.scaling import Scaler
from lightning_mil.storable import build_allowed
from lightning_mil.tasks.base import BagTask
from lightning_mil.tasks.reading import Reading

POOLINGS = tuple(getattr(poolings, name) for name in poolings.__all__)
EVALUATION_DRAWS = 10
INSTANCES_TO_MEASURE = 16384


class MILTask(BagTask):
    """Base class of the models that select, pool and classify.

    Args:
        bag_size: How many instances of a super-bag the classifier reads.
        pooling: Mean, Max, Attention, GatedAttention, RepSet, Additive, SetTransformer, DSMIL, or
            your own class.
        bottleneck: Width of the autoencoder's first layer; 0 for no autoencoder.
        decoder: Whether a second layer returns to the features' width, as in the paper.
        hidden_size: Width of the head's hidden layer; 0 for none.
        dropout: Dropout before the head's last layer.
        average_probabilities: For a sampled selector, average the probabilities of 10 selections.
            Otherwise, as in the paper, each is scored alone and the scores are averaged.
    """

    def __init__(
        self,
        bag_size: int = 20,
        pooling: Pooling | None = None,
        bottleneck: int = 256,
        decoder: bool = True,
        hidden_size: int = 128,
        dropout: float = 0.5,
        average_probabilities: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_positive(bag_size=bag_size)
        given: Any = pooling or self.default_pooling()
        # A checkpoint holds the pooling's config, since it may hold no module.
        self._pooling = [build_allowed(given, POOLINGS) if isinstance(given, dict) else given]
        self.hparams["pooling"] = self._pooling[0].config()
        self.bag_size, self.bottleneck, self.decoder = bag_size, bottleneck, decoder
        self.hidden_size, self.dropout = hidden_size, dropout
        self.average_probabilities = average_probabilities

    def default_pooling(self) -> Pooling:
        return Attention()

    def select(self, batch: Batch, features: Tensor) -> Selection:
        """The selections that are read at test time."""
        raise NotImplementedError

    def new_pooling(self) -> Pooling:
        """An unbuilt copy, so that stages and models never share one."""
        pooling: Pooling = type(self._pooling[0])(**self.hparams["pooling"]["init_args"])
        return pooling

    def new_classifier(self, n_features: int) -> Classifier:
        sizes = [n_features]
        if self.bottleneck:
            sizes += [self.bottleneck, n_features] if self.decoder else [self.bottleneck]
        outputs = self.target.n_outputs
        return Classifier(sizes, self.new_pooling(), self.hidden_size, outputs, self.dropout)

    def classifier_settings(self) -> dict[str, Any]:
        """The arguments with which another task builds the same classifier."""
        names = ("bag_size", "bottleneck", "decoder", "hidden_size", "dropout", "weight_decay")
        return {name: getattr(self, name) for name in names} | {"pooling": self.new_pooling()}

    def build_layers(self) -> None:
        self.scaler = Scaler(self.schema.n_features, self.schema.has_embeddings)
        self.classifier = self.new_classifiers()

    def new_classifiers(self) -> Classifier | Classifiers:
        return self.new_classifier(self.schema.n_features)

    def measure(self, train: BagSet) -> None:
        super().measure(train)
        first, *others = self.per_target
        first.scaler.fit(train.sample_features(INSTANCES_TO_MEASURE))
        for model in others:  # so that a batch is standardised once for all
            model.scaler.load_state_dict(first.scaler.state_dict())

    def untrained_copy(self, **changes: Any) -> Self:
        return super().untrained_copy(pooling=MILTask.new_pooling(self), **changes)

    @property
    def classifiers(self) -> nn.Module:
        """Those of all targets."""
        return nn.ModuleList(model.classifier for model in self.per_target)

    @property
    def final_classifier(self) -> Classifier | Classifiers:
        """The classifier that makes the predictions."""
        return self.classifier

    def resting_output(self) -> np.ndarray:
        if (resting := self.final_classifier.resting_output()) is None:
            return super().resting_output()
        return self.objective.to_target_units(resting).detach().cpu().double().numpy()

    def uniform(self, batch: Batch, n_draws: int, keyed: bool) -> Tensor:
        """Noise for sampling. Keyed noise does not depend on order, batch or rank."""
        if keyed:
            return sampling.keyed_uniform(batch.keys, self.seed, n_draws)
        return torch.rand(n_draws, *batch.mask.shape, device=batch.mask.device, dtype=torch.float32)

    def at_random(self, batch: Batch, redrawn: bool) -> Selection:
        """A new random selection at each call in training or, if not redrawn, always the same."""
        n_draws = EVALUATION_DRAWS if redrawn and not self.training else 1
        noise = self.uniform(batch, n_draws, keyed=not (redrawn and self.training))
        return sampling.top(noise, batch.mask, self.bag_size)

    def standardise(self, batch: Batch) -> Tensor:
        return self.per_target[0].scaler(batch.features).to(self.dtype)  # type: ignore[no-any-return]

    def read(self, batch: Batch) -> Reading:
        features = self.standardise(batch)
        selection = self.select(batch, features)
        if len(selection.mask) == 1:
            projected = self.classifier.project(selection.gather(features))
        else:  # cheaper than projecting each draw
            projected = selection.gather(self.classifier.project(features))
        return self.conclude(batch, selection, projected)

    def conclude(self, batch: Batch, selection: Selection, projected: Tensor) -> Reading:
        """Pool the projected selections, and say what each instance of the first one did."""
        classifier = self.final_classifier
        outputs = self.objective.to_target_units(classifier.combine(projected, selection.mask))
        positions, real = selection.positions[0], selection.mask[0]
        selected = torch.zeros_like(batch.rows).scatter_add_(1, positions, real.long()) > 0
        scores = None
        if self.average_probabilities and len(outputs) > 1:
            outputs = self.objective.average(outputs)
        elif classifier.is_additive:
            weights = (real / real.sum(1, keepdim=True))[..., None]
            shares = self.objective.to_target_units(projected[0]) * weights
            scores = shares.new_zeros(*batch.mask.shape, shares.shape[-1])
            scores.scatter_add_(1, positions[..., None].expand_as(shares), shares)
        return Reading.of(
            batch, outputs, selected, classifier.represent(projected[0], real), scores
        )

    def classifier_loss(self, features: Tensor, selection: Selection, targets: Tensor) -> Tensor:
        selected, models = selection.gather(features), self.per_target
        weighted = len(models) > 1 or not self.demand.balanced  # sampling balances only one
        losses = [
            model.objective(model.classifier(selected, selection.mask), truth, weighted)
            for model, truth in zip(models, targets.view(len(targets), -1).T, strict=True)
        ]
        loss = torch.stack(losses).sum()
        self.track(loss=loss)
        return loss
