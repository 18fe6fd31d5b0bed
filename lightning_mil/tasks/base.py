"""What every LightningModule here shares: its settings, its training, and its scores."""

import logging
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar, Literal, Self, cast

import numpy as np
import pandas as pd
import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor

from lightning_mil.alerts.alarm import Alarm, AlertGoal, Watch
from lightning_mil.bags import BagSet, Batch
from lightning_mil.blend.conformal import margin
from lightning_mil.blend.fitting import BlendPart, Network, describe_parts, fit_blend
from lightning_mil.errors import InputError, ModelWarning, require_positive, suggest
from lightning_mil.evaluation.alerts import alert_scores
from lightning_mil.evaluation.metrics import prefixed, selection_score
from lightning_mil.nn.classifier import evaluating
from lightning_mil.schema import BagSource, epochs_ended
from lightning_mil.targets import Target, Targets
from lightning_mil.tasks.phases import Course, Phase
from lightning_mil.tasks.predictions import predictions_table
from lightning_mil.tasks.reading import Reading, from_all_ranks
from lightning_mil.tasks.state import ModelState

log = logging.getLogger(__name__)
NO_READER = (
    "The blend's reader needs texts, --data.static true, and 2 or more members that have not been "
    "trained before. --config methods/skim has these."
)

NO_ALERTS = (
    "Alerts need one target, and a ReinforcedMIL with a blend and 2 or more members that have not "
    "been trained before, as in default, rl, static and skim."
)


class BagTask(ModelState):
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

    # What a subclass provides.

    def read(self, batch: Batch) -> Reading:
        """What the network alone makes of a batch, as at test time."""
        raise NotImplementedError

    @property
    def is_cross_fitted(self) -> bool:
        """Whether it has members, so that its blend needs no validation bags."""
        return False

    def cross_fitted(self, train: BagSet, val: BagSet) -> Network:
        """For a model with members: the network, as it reads bags that it has not seen."""
        return Network(self.network_outputs, None)

    @property
    def skims(self) -> bool:
        """Whether only the selected texts go through a transformer."""
        return "reader" in self.per_target[0].blend.parts

    def resting_output(self) -> np.ndarray:
        """The part of every bag's network output that no instance has caused."""
        return np.full(self.target.n_outputs, float(self.objective.centre))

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
        self.validated: dict[str, float] = {}
        self._tracked: dict[str, list[Tensor]] = defaultdict(list)
        self._evaluated: list[tuple[BagSet, Reading]] = []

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

    # Reading and scoring.

    def forward(self, batch: Batch) -> Reading:
        """The whole model's reading of a batch."""
        bags = batch.source.subset(batch.chosen)
        return Reading.beside([model.blended(bags, model.read(batch)) for model in self.per_target])

    @torch.no_grad()
    def read_all(self, bags: BagSet, blended: bool = True) -> Reading:
        """Read bags on this process alone, without a Trainer."""
        models, batches = self.per_target, (self.fetch(bags, some) for some in bags.by_size())
        with evaluating(self):
            parts = [[model.read(batch) for model in models] for batch in batches]
        readings = [Reading.join(own) for own in zip(*parts, strict=True)]
        if blended:
            readings = [
                model.blended(bags, own) for model, own in zip(models, readings, strict=True)
            ]
        return Reading.beside(readings)

    def network_outputs(self, bags: BagSet) -> np.ndarray:
        return self.read_all(bags, blended=False).outputs.numpy()

    @property
    def alarm(self) -> Alarm:
        if self.blend.alarm is None:
            raise InputError("This model has no alerts. Fit one with --alert.label and a class.")
        return self.blend.alarm

    def text_evidence(self, bags: BagSet) -> np.ndarray:
        """What each text, read alone, adds to its bag's running score."""
        opinions = self.blend.text_opinions(bags, lambda texts: self.network_outputs(texts)[0])
        return self.alarm.evidence(opinions, self.target)

    def watch(self, bags: BagSet) -> Watch:
        """Read each bag as a stream."""
        return self.alarm.watch(self.text_evidence(bags), bags)

    def fetch(self, bags: BagSet, chosen: np.ndarray) -> Batch:
        return Batch(bags, chosen).to(self.device)

    def blended(self, bags: BagSet, reading: Reading) -> Reading:
        if self.blend.mix:
            outputs = self.blend(bags, reading.outputs.detach().numpy(), reading.selected.numpy())
            reading = reading._replace(outputs=torch.from_numpy(outputs), scores=None)
        if (
            self.blend.controls
            and (both := self.blend.controlled(bags, reading.outputs.detach().numpy())) is not None
        ):
            reading = reading._replace(outputs=torch.from_numpy(both), language=reading.outputs)
        return reading

    def apart(self, bags: BagSet, reading: Reading) -> Iterator[tuple[Self, BagSet, Reading]]:
        """Each target's model, the bags that have its label, and its reading of those."""
        for place, (places, known) in enumerate(self.targets.known(bags)):
            if len(known):
                own = reading.of_target(self.targets, place).subset(places)
                yield self.per_target[place], known, own

    def metrics(self, split: str, bags: BagSet, reading: Reading) -> dict[str, float]:
        """Of one target. Validation chooses settings, and scores the language alone."""
        outputs = reading.outputs.numpy()
        if split == "val":
            outputs = self.blend.for_validation(bags, reading.of_language.numpy())
        metrics = self.target.score(outputs, bags.targets)
        if split == "test" and self.blend.alarm:
            truth = bags.targets == self.alarm.label
            metrics |= alert_scores(self.watch(bags).delays, truth, bags.sizes)
        if split == "test" and bags.reader:
            tokens = bags.reader.n_tokens(bags.rows)
            metrics["tokens_read"] = float(
                self.skims * tokens[reading.selected.numpy()].sum() / tokens.sum()
            )
        return metrics

    def predictions(
        self, readings: Sequence[Reading], neutral_band: float = 0.0, by_group: bool = False
    ) -> pd.DataFrame:
        """What ``Trainer.predict`` returns, as a table of the bags or of their groups."""
        reading = Reading.join(readings)
        widths = [self.margin(model, reading.language is not None) for model in self.per_target]
        return predictions_table(self.targets, reading, widths, neutral_band, by_group)

    def margin(self, model: Self, is_controlled: bool) -> float | None:
        """Half the width of the interval round one target's predictions, if they get one."""
        if self.interval is None or model.target.labels:
            return None
        if not model.blend.errors:
            raise InputError("This model holds no errors to make intervals of. Fit it again.")
        return margin(model.blend.errors["both" if is_controlled else "language"], self.interval)

    def on_validation_start(self) -> None:
        if self.trainer.state.fn == "validate":
            self._check_unseen("val")

    def on_test_start(self) -> None:
        self._check_unseen("test")

    def on_predict_start(self) -> None:
        if not self.is_built:
            raise InputError("This model is not trained. Fit it, or give a checkpoint.")

    def _check_unseen(self, split: str) -> None:
        if not self.is_built:
            self.start(self.source)
            self.eval()
        state = self.source.state_dict()
        if state != self.split and (seen := self.seen.among(self.source.served(split))):
            message = f"The model was trained on {seen} of these bags, which flatters any score."
            if state["corpus"] == self.split.get("corpus"):
                raise InputError(f"{message} Leave out the seed and the fold, and it uses its own.")
            warnings.warn(message, ModelWarning, stacklevel=2)

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._evaluated.append((batch.source, self(batch)))

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def predict_step(self, batch: Batch, batch_idx: int = 0) -> Reading:
        return cast(Reading, self(batch))

    def on_validation_epoch_end(self) -> None:
        metrics = self._log_evaluation("val")
        self.validated = {} if self.trainer.sanity_checking else metrics

    def on_test_epoch_end(self) -> None:
        self._log_evaluation("test")

    def on_predict_epoch_end(self) -> None:
        # Batches come sorted by size, and each rank has read only its share.
        if results := self.trainer.predict_loop.predictions:
            results[:] = [Reading.join(from_all_ranks(list(results), self.trainer.world_size))]

    def _log_evaluation(self, split: str) -> dict[str, float]:
        (served, *_), readings = zip(*self._evaluated, strict=True)
        self._evaluated = []
        reading = Reading.join(from_all_ranks(list(readings), self.trainer.world_size))
        metrics, overall = dict[str, float](), defaultdict(list)
        for model, bags, own in self.apart(served.subset(reading.bags.numpy()), reading):
            scores, truth = model.metrics(split, bags, own), torch.from_numpy(bags.targets)
            truth = (truth.float() if truth.is_floating_point() else truth).to(self.device)
            standard = model.objective.from_target_units(own.outputs.float().to(self.device))
            scores |= {
                "loss": float(model.objective(standard, truth)),
                "score": selection_score(scores),
            }
            metrics |= self.targets.keyed(model.target, scores)
            for name in ("loss", "score"):
                overall[name].append(scores[name])
        return self._log_alike(split, metrics | {k: float(np.mean(v)) for k, v in overall.items()})

    def _log_alike(self, prefix: str, metrics: dict[str, float]) -> dict[str, float]:
        # Every rank holds the same values, and the maximum leaves them exact.
        self.log_dict(named := prefixed(prefix, metrics), sync_dist=True, reduce_fx="max")
        return named
