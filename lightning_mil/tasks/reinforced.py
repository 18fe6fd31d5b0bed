"""The recommended model: REINFORCE with a reward for each bag."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from lightning_mil.bags import Batch, Selection
from lightning_mil.errors import InputError
from lightning_mil.nn import Additive, Pooling, sampling
from lightning_mil.nn.classifier import Policy, evaluating
from lightning_mil.nn.losses import reinforce_loss
from lightning_mil.tasks.base import BlendPart
from lightning_mil.tasks.mil import MILTask

WIDTH_BEFORE_POOLING = 64


class ReinforcedMIL(MILTask):
    """A policy selects ``bag_size`` instances, and a MIL classifier reads them.

    Each batch makes one policy step and one classifier step. The policy draws several selections
    from each bag, and a selection's reward is the classifier's log-likelihood of the true label.
    At test time the highest scores are selected.

    Args:
        n_samples: Selections drawn from each bag for a policy step.
        warmup_epochs: First epochs, in which the classifier alone learns, from random selections.
        policy_sizes: Widths of the policy's hidden layers. Without them it is linear.
        policy_learning_rate: The policy's learning rate.
        feature_dropout: Share of the features that is dropped in training.
        bottleneck: Width of a layer before the pooling; 0 for none. By default, none for additive
            pooling and 64 for the others: the maximum of raw features, for one, says little.
    """

    default_blend: ClassVar[tuple[BlendPart, ...]] = ("words", "features", "calibration")
    min_batches = 24  # a small corpus still gets enough steps

    def __init__(
        self,
        n_samples: int = 8,
        warmup_epochs: int = 2,
        policy_sizes: list[int] | None = None,
        policy_learning_rate: float = 2e-3,
        feature_dropout: float = 0.5,
        bottleneck: int | None = None,
        decoder: bool = False,
        hidden_size: int = 0,
        dropout: float = 0.0,
        learning_rate: float = 3e-3,
        epochs: int = 20,
        patience: int = 5,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            bottleneck=bottleneck or 0,
            decoder=decoder,
            hidden_size=hidden_size,
            dropout=dropout,
            learning_rate=learning_rate,
            epochs=epochs,
            patience=patience,
            **kwargs,
        )
        if n_samples < 2:
            raise InputError("n_samples must be at least 2: the others are each one's baseline.")
        if bottleneck is None and not isinstance(self._pooling[0], Additive):
            self.bottleneck = WIDTH_BEFORE_POOLING
        self.automatic_optimization = False
        self.n_samples, self.warmup_epochs = n_samples, warmup_epochs
        self.policy_sizes, self.policy_learning_rate = policy_sizes or [], policy_learning_rate
        self.feature_dropout = feature_dropout

    def default_pooling(self) -> Pooling:
        return Additive()

    def build_layers(self) -> None:
        super().build_layers()
        self.policy = Policy(self.problem.n_features, self.policy_sizes)

    def configure_optimizers(self) -> Any:
        return [
            self.adamw(self.classifier, self.learning_rate),
            self.adamw(self.policy, self.policy_learning_rate),
        ]

    @property
    def first_epoch_to_keep(self) -> int:
        """The end of the warm-up, which takes at most half of a short run."""
        planned = self.trainer.max_epochs or -1
        return min(self.warmup_epochs, planned // 2) if planned > 0 else self.warmup_epochs

    def select(self, batch: Batch, features: Tensor) -> Selection:
        return sampling.top(self.policy(features), batch.mask, self.bag_size)

    def training_step(self, batch: Batch, batch_idx: int) -> None:
        self.alternate(batch, warming_up=self.current_epoch < self.first_epoch_to_keep)

    def alternate(self, batch: Batch, warming_up: bool) -> None:
        """One policy step, then one classifier step."""
        classifier_optimizer, policy_optimizer, *_ = self.all_optimizers()
        features = self.scaler(batch.features)
        if warming_up:
            selection = sampling.top(self.uniform(batch, 1, keyed=False), batch.mask, self.bag_size)
        else:
            loss, selection = self.policy_loss(batch, features)
            self.update(policy_optimizer, loss)
        read = selection.draw(0)
        outputs = self.classifier(self._dropped(read.gather(features)), read.mask)
        loss = self.objective(outputs, batch.targets)
        self.track(loss=loss)
        self.update(classifier_optimizer, loss)

    def policy_loss(self, batch: Batch, features: Tensor) -> tuple[Tensor, Selection]:
        """REINFORCE's loss, and the selections that it was estimated from."""
        scores = self.policy(features)
        with torch.no_grad():
            noise = self.uniform(batch, self.n_samples, keyed=False)
            selection = sampling.without_replacement(scores, batch.mask, self.bag_size, noise)
            rewards = self.rewards(features, selection, batch.targets)
            self.track(reward=rewards, entropy=sampling.entropy(scores, batch.mask))
        log_probabilities = sampling.log_probability(scores, batch.mask, selection)
        weighted = rewards * self.objective.weights(batch.targets)
        return reinforce_loss(log_probabilities, weighted), selection

    def rewards(self, features: Tensor, selection: Selection, targets: Tensor) -> Tensor:
        """The log-likelihood of each bag's target under each selection, without dropout."""
        with evaluating(self.classifier):
            projected = selection.gather(self.classifier.project(features))
            outputs = self.classifier.combine(projected, selection.mask)
        return self.objective.log_likelihood(outputs, targets)

    def _dropped(self, features: Tensor) -> Tensor:
        if not self.feature_dropout:
            return features
        kept = torch.rand_like(features) >= self.feature_dropout
        return features * kept / (1 - self.feature_dropout)
