"""How a model reads bags and is scored: alone, and in a Trainer's evaluation loops."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Self, cast

import numpy as np
import pandas as pd
import torch

from lightning_mil.alerts.alarm import Alarm, Watch
from lightning_mil.bags import BagSet, Batch
from lightning_mil.blend.conformal import margin
from lightning_mil.errors import InputError, ModelWarning
from lightning_mil.evaluation.alerts import alert_scores
from lightning_mil.evaluation.metrics import prefixed, selection_score
from lightning_mil.nn.classifier import evaluating
from lightning_mil.tasks.predictions import predictions_table
from lightning_mil.tasks.reading import Reading, from_all_ranks
from lightning_mil.tasks.state import ModelState


class BagScoring(ModelState):
    """Readings, predictions and metrics. ``BagTask`` adds the settings and the training."""

    interval: float | None
    validated: dict[str, float]  # the metrics of this epoch's validation
    _evaluated: list[tuple[BagSet, Reading]]

    def read(self, batch: Batch) -> Reading:
        """What the network alone makes of a batch, as at test time."""
        raise NotImplementedError

    @property
    def skims(self) -> bool:
        """Whether only the selected texts go through a transformer."""
        return "reader" in self.per_target[0].blend.parts

    def resting_output(self) -> np.ndarray:
        """The part of every bag's network output that no instance has caused."""
        return np.full(self.target.n_outputs, float(self.objective.centre))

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
