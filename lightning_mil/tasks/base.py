"""What every LightningModule here shares: its settings and its training."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar, Literal, Self, cast

import numpy as np
import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor

from lightning_mil.alerts.alarm import AlertGoal
from lightning_mil.bags import BagSet, Batch
from lightning_mil.blend.fitting import BlendPart, Network, describe_parts, fit_blend
from lightning_mil.errors import InputError, require_positive, suggest
from lightning_mil.schema import BagSource, epochs_ended
from lightning_mil.targets import Target, Targets
from lightning_mil.tasks.phases import Course, Phase
from lightning_mil.tasks.scoring import BagScoring

log = logging.getLogger(__name__)
NO_READER = (
    "The blend's reader needs texts, --data.static true, and 2 or more members that have not been "
    "trained before. --config methods/skim has these."
)

NO_ALERTS = (
    "Alerts need one target, and a ReinforcedMIL with a blend and 2 or more members that have not "
    "been trained before, as in default, rl, static and skim."
)


class BagTask(BagScoring):
    """Base class of the models. Each fit starts afresh, unless weights were loaded just before.

    Args:
        learning_rate: AdamW's learning rate.
        weight_decay: AdamW's weight decay.
        epochs: The most epochs, unless the Trainer has ``max_epochs``.
        patience: Epochs without a better validation result before training stops.
        monitor: What chooses the epoch: the validation loss, or its score, which is the mean of
            macro-F1 and AUROC (for regression, R2).
        max_grad_norm: Clip gradients to this norm.
        blend: What is added to the network; [] for nothing. By default, the model's choice.
        interval: Give each predicted number a conformal interval of this coverage, such as 0.9.
    """

    default_blend: ClassVar[tuple[BlendPart, ...]] = ()
    members = 1
    alert: dict[str, Any] | None = None

    def __init__(
        self,
        learning_rate: float = 1e-3,
        weight_decay: float = 0.01,
        epochs: int = 100,
        patience: int = 10,
        monitor: Literal["score", "loss"] = "score",
        max_grad_norm: float | None = None,
        blend: list[BlendPart] | None = None,
        interval: float | None = None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(ignore="pooling", logger=False)
        require_positive(epochs=epochs, patience=patience, learning_rate=learning_rate)
        self.learning_rate, self.weight_decay = learning_rate, weight_decay
        self.epochs, self.patience, self.monitor = epochs, patience, monitor
        if interval is not None and not 0 < interval < 1:
            raise InputError(f"interval must be between 0 and 1, such as 0.9, not {interval}.")
        self.max_grad_norm, self.interval = max_grad_norm, interval
        self.blend_parts = self.checked_blend(self.default_blend if blend is None else blend)
        self.epoch_limit: int | None = None
        self._clear_logs()

    # What a subclass provides, besides ``read``.

    @property
    def is_cross_fitted(self) -> bool:
        """Whether it has members, so that its blend needs no validation bags."""
        return False

    def cross_fitted(self, train: BagSet, val: BagSet) -> Network:
        """For a model with members: the network, as it reads bags that it has not seen."""
        return Network(self.network_outputs, None)

    @property
    def main_phase(self) -> Phase:
        return Phase(self.epochs, self.patience, self.monitor, self.max_grad_norm, self.demand)

    def checked_blend(self, parts: Sequence[BlendPart]) -> list[BlendPart]:
        for part in set(parts).difference(known := BlendPart.__args__):  # type: ignore[attr-defined]
            raise InputError(f"The blend has no part {part!r}. {suggest(part, known)}")
        return list(parts)

    def check_alert(self, targets: Targets) -> None:
        if self.alert is None:
            return
        if len(targets) > 1 or not (self.is_cross_fitted and self.blend_parts):
            raise InputError(NO_ALERTS)
        AlertGoal.of(self.alert).class_in(targets.only)

    def measure(self, train: BagSet) -> None:
        self.check_alert(self.targets)
        super().measure(train)

    # Training.

    @LightningModule.trainer.setter  # type: ignore[attr-defined,untyped-decorator]
    def trainer(self, trainer: Trainer | None) -> None:
        # Once it runs, a Trainer without max_epochs looks like one with 1,000.
        self.epoch_limit = trainer.max_epochs if trainer else None
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]

    def setup(self, stage: str) -> None:
        self._clear_logs()
        super().setup(stage)

    def _clear_logs(self) -> None:
        self.validated = {}
        self._tracked: dict[str, list[Tensor]] = defaultdict(list)
        self._evaluated = []

    def configure_callbacks(self) -> list[Callback]:
        return [Course()]

    @property
    def phase(self) -> Phase:
        return self._pretraining if self.phase_name == "pretrain" else self.main_phase

    @cached_property
    def _pretraining(self) -> Phase:
        return cast(Phase, self.first_stage().main_phase)

    def planned_epochs(self, phase: Phase) -> int:
        """The Trainer's ``max_epochs`` replaces the main phase's, and caps pretraining's."""
        limit = self.epoch_limit
        is_main = phase == self.main_phase
        return (
            limit if limit is not None and (is_main or 0 <= limit < phase.epochs) else phase.epochs
        )

    @property
    def phase_epoch(self) -> int:
        """How many epochs of the present phase have ended."""
        return epochs_ended(self.trainer) - self.progress.first_epoch

    @property
    def learning(self) -> list[Self]:
        """The models of those targets whose patience is not yet spent."""
        return [model for model in self.per_target if model.progress.waited < self.phase.patience]

    @property
    def is_warming_up(self) -> bool:
        """A warm-up takes at most half of a short run."""
        warmup, planned = self.phase.warmup_epochs, self.planned_epochs(self.phase)
        return self.phase_epoch < (min(warmup, planned // 2) if planned > 0 else warmup)

    def adamw(
        self, module: torch.nn.Module, learning_rate: float, **options: Any
    ) -> torch.optim.AdamW:
        return torch.optim.AdamW(
            module.parameters(), learning_rate, weight_decay=self.weight_decay, **options
        )

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        if batch_idx == 0:  # a checkpoint holds no random state, so each epoch derives its own
            entropy = [self.seed, self.phase_epoch, self.global_rank]
            torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))

    def all_optimizers(self) -> list[Any]:
        return cast(list[Any], self.optimizers())

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if self.trainer.world_size > 1:  # plain DDP waits for a gradient of every weight
            loss = loss + 0 * sum(p.sum() for p in self.parameters() if p.requires_grad)
        super().manual_backward(loss, *args, **kwargs)

    def update(self, optimizer: Any, loss: Tensor | None = None) -> None:
        """One manual update. Each must end before the next begins, for DDP and the fp16 scaler."""
        if loss is not None:
            self.manual_backward(loss)
        optimizer.step()
        (self if self.trainer.world_size > 1 else optimizer).zero_grad()

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if most := self.phase.max_grad_norm:  # only here are fp16 gradients unscaled
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            torch.nn.utils.clip_grad_norm_(weights, most)

    def track(self, **values: Tensor) -> None:
        """Note values, to be logged as means when the epoch ends. This costs no device wait."""
        for name, value in values.items():
            self._tracked[name].append(value.detach().float().mean())

    def best_epoch(self, target: Target) -> int:
        """That of the main phase in which this target's validation score was highest."""
        epochs = [self.targets.own(target, epoch, "val") for epoch in self.history["main"]]
        first = min(self.main_phase.warmup_epochs, len(epochs) - 1)
        return first + int(np.argmax([epoch.get("score", -np.inf) for epoch in epochs[first:]]))

    def end_epoch(self) -> dict[str, float]:
        """Log the epoch's training, and return all of its metrics."""
        means = {name: torch.stack(values).mean() for name, values in self._tracked.items()}
        metrics = {name: float(self.trainer.strategy.reduce(mean)) for name, mean in means.items()}
        metrics = self._log_alike("train", metrics) | self.validated
        self._tracked.clear()
        self.validated = {}
        return dict(sorted(metrics.items()))

    def fit_blend(self, source: BagSource) -> None:
        train, val = source.served("train"), source.served("val")
        if self.blend_parts:
            log.info("Fitting the blend: %s", ", ".join(self.blend_parts))
        elif not train.covariates and all(target.labels for target in self.targets):
            return
        features_saw_labels = source.seen_by_encoder.among(train) > 0
        is_honest = self.is_cross_fitted and not (
            features_saw_labels or self.inherited.among(train)
        )
        if "reader" in self.blend_parts and not (is_honest and train.reader):
            raise InputError(NO_READER)
        if (goal := None if self.alert is None else AlertGoal.of(self.alert)) and not is_honest:
            raise InputError(NO_ALERTS)
        parts = describe_parts(self.blend_parts, self.schema, train, features_saw_labels)
        sides = (self.per_target, self.targets.known(train), self.targets.known(val))
        for model, known, (_, checked) in zip(*sides, strict=True):
            network = Network(model.network_outputs, None)
            if is_honest and self.blend_parts:
                network = model.cross_fitted(known.bags, checked if len(checked) else known.bags)
            model.blend = fit_blend(
                self.blend_parts, parts, model.schema, known, checked, network, goal
            )
