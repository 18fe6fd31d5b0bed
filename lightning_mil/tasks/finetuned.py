"""Fine-tuning a transformer through the selection."""

from dataclasses import replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_mil.bags import Batch
from lightning_mil.errors import InputError
from lightning_mil.model.fitting import NO_ALERTS
from lightning_mil.model.tuned import TunedNetwork, TunedSelection
from lightning_mil.nn import Additive, Policy, Pooling, Reward
from lightning_mil.options import check_options, parameters_of
from lightning_mil.schema import BatchSpec, TokenPooling
from lightning_mil.tasks.base import BagTask
from lightning_mil.tasks.callbacks.progress import Phase
from lightning_mil.tasks.reinforced import DEFAULT_MEMBERS, REINFORCE_OPTIONS, ReinforcedMIL
from lightning_mil.tasks.steps.reinforce import Reinforce, optimizers_for
from lightning_mil.tasks.steps.supervised import CLASSIFIER_OPTIONS

TRANSFORMER = 2  # the place of its optimizer
WARMUP_SHARE = 0.1
HEAD_RATE = 0.3  # of the first stage's, whose batches are larger
DEFAULT_GRAD_NORM = 1.0
SWAPS_IN_A_STEP, SWAP_WEIGHT = 8, 10.0


class FineTunedMIL(BagTask):
    __doc__ = f"""A policy selects by cached features, and a trainable transformer reads those.

    A first phase trains the policy and its cheap classifier as a ``ReinforcedMIL`` would. With
    several members, that frozen model stays, and the validation bags weigh it against the new one.
    Without a ``max_grad_norm``, the second phase clips at 1.

    Args:
        encoder: The transformer to train. By default, the one that made the cached features.
        token_pooling: How that transformer's tokens are pooled.
        max_length: The most tokens that it reads of a text.
        frozen_layers: How many of its lowest layers stay fixed; -2 is all but the top two. By
            default, half of them.
        encoder_learning_rate: Its peak learning rate, which warms up and then falls to zero.
        encoder_batch_size: Bags in a batch.
        accumulate: Batches in an update.
        gradient_checkpointing: Recompute activations, to save memory.
        selection: Train on the policy's top texts or on samples from it. ``random`` ignores the
            policy, at test time too.
        update_policy: Go on training the policy, with rewards from the cheap classifier.
        instance_weight: With additive pooling, the weight of a second loss, in which each selected
            text's own score predicts the label of its bag.
        pretrain_epochs: The most epochs of the first phase.
        {REINFORCE_OPTIONS}
        {CLASSIFIER_OPTIONS}
    """

    network_type = TunedNetwork
    default_blend = ReinforcedMIL.default_blend
    takes_verdicts = has_pretraining = True

    def __init__(
        self,
        encoder: str | None = None,
        token_pooling: TokenPooling = "mean",
        max_length: int = 96,
        frozen_layers: int | None = None,
        encoder_learning_rate: float = 2e-4,
        encoder_batch_size: int = 8,
        accumulate: int = 1,
        gradient_checkpointing: bool = False,
        selection: TunedSelection = "top",
        update_policy: bool = False,
        instance_weight: float = 1.0,
        pretrain_epochs: int = 20,
        bag_size: int = 10,
        epochs: int = 1,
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
        patience: int = 5,
        members: int | None = None,
        alert: dict[str, Any] | None = None,
        pooling: Pooling | None = None,
        policy: Policy | None = None,
        reward: Reward | None = None,
        average_probabilities: bool = False,
        neutral_terms: list[str] | Literal["english"] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, epochs=epochs, patience=patience, **kwargs)
        self.keep_components(pooling=pooling or Additive(), policy=policy, reward=reward)
        check_options(FineTunedMIL, locals() | self.components)
        if alert is not None:
            raise InputError(NO_ALERTS)
        if members == 0:
            raise InputError("Fine-tuning needs a network, so members must be at least 1.")
        self.automatic_optimization = False
        self.members = members or DEFAULT_MEMBERS
        self.blend_parts = [part for part in self.blend_parts if part != "reader"]  # it has its own
        self.batch_spec = BatchSpec(batch_size=encoder_batch_size)
        self.accumulate = accumulate

    def first_stage(self) -> ReinforcedMIL:
        options = self.options | self.components | {"learning_rate": self.learning_rate}
        changes: dict[str, Any] = {
            "interval": None,
            "epochs": options["pretrain_epochs"],
            "members": self.members,
            "blend": [],
        }
        shared: dict[str, Any] = {
            k: v for k, v in options.items() if k in parameters_of(ReinforcedMIL)
        }
        return ReinforcedMIL(**shared | changes)

    @property
    def main_phase(self) -> Phase:
        return replace(super().main_phase, max_grad_norm=self.max_grad_norm or DEFAULT_GRAD_NORM)

    def ignored_options(self) -> dict[str, str]:
        reasons = self.first_stage().ignored_options()
        if self.options["selection"] == "random":
            reasons["update_policy"] = "a random selection ignores the policy"
        if self.options["instance_weight"] and not isinstance(self.components["pooling"], Additive):
            reasons["instance_weight"] = "only additive pooling gives each text its own score"
        return reasons

    def configure_optimizers(self) -> Any:
        network = self.network
        trained = [weight for weight in network.transformer.parameters() if weight.requires_grad]
        each = zip((trained, network.classifier.parameters()), self._peak_rates, strict=True)
        groups = [{"params": weights, "lr": rate} for weights, rate in each]
        tuning = torch.optim.AdamW(groups, weight_decay=self.weight_decay)
        return optimizers_for(self, [network.frozen]) + [tuning] * (not self.searches_rate)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor | None:
        network, options = self.network, self.options
        if batch_idx == 0 or self.epoch_state is None:  # a fit may resume within an epoch
            policy_epochs = self.phase_epoch - options["warmup_epochs"]
            self.epoch_state = Reinforce(self, [network.frozen], batch.source, policy_epochs)
        if self.phase.name == "pretrain":
            return self.epoch_state.step(batch, self.is_warming_up)  # type: ignore[no-any-return]
        if not network.starts_from_cached and self.phase_epoch == batch_idx == 0:
            network.fit_scaler(batch.source)
        loss = self._loss(batch)
        self.epoch_log.update(loss=loss)
        self.manual_backward(loss / self.accumulate)
        n_batches = int(self.trainer.num_training_batches)
        if (batch_idx + 1) % self.accumulate and batch_idx + 1 < n_batches:
            return None
        self._set_learning_rates(self.phase_epoch + (batch_idx + 0.5) / n_batches)
        self.update(TRANSFORMER)
        if options[
            "update_policy"
        ]:  # not between accumulated batches: it may change the fp16 scale
            self.epoch_state.step(batch, warming_up=False)
        return None

    def _loss(self, batch: Batch) -> Tensor:
        network, weight = self.network, self.options["instance_weight"]
        with torch.no_grad():
            selection = network.select(batch, features := network.standardise(batch))
        projected = network.project(batch, features, selection)
        outputs = network.classifier.combine(projected, selection.mask)
        loss: Tensor = network.objective(outputs, batch.targets)
        if weight and network.classifier.is_additive and network.target.labels:
            # Most bags are classified rightly already, so only their texts give much gradient.
            real = selection.mask[0]
            targets = batch.targets[:, None].expand_as(real)[real]
            of_texts = network.objective(projected[0][real] / network.bag_size, targets)
            loss = loss + weight * network.bag_size * of_texts
        if swaps := batch.source.swaps:  # the transformer could learn the terms anew
            named, ordinary = network.read_alone(swaps.sample(SWAPS_IN_A_STEP)).chunk(2)
            loss = loss + SWAP_WEIGHT * F.smooth_l1_loss(named, ordinary)
        return loss

    @property
    def _peak_rates(self) -> tuple[float, float]:
        return self.options["encoder_learning_rate"], self.learning_rate * HEAD_RATE

    def _set_learning_rates(self, epochs_done: float) -> None:
        planned = self.limits.epochs_of(self.main_phase)
        done = epochs_done / (planned if planned > 0 else self.epochs)
        share = max(min(done / WARMUP_SHARE, (1 - done) / (1 - WARMUP_SHARE)), 0)
        groups = self.trainer.optimizers[TRANSFORMER].param_groups
        for group, peak in zip(groups, self._peak_rates, strict=True):
            group["lr"] = peak * share
