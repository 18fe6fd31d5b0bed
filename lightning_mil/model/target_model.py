"""The model of one target."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_mil.alerts.alarm import Alarm, StreamScores
from lightning_mil.alerts.metrics import alert_scores
from lightning_mil.bags import BagSet, Batch
from lightning_mil.blend.blend import Blend
from lightning_mil.blend.conformal import Margin
from lightning_mil.blend.part import Part
from lightning_mil.errors import InputError
from lightning_mil.model.config import ModelConfig
from lightning_mil.model.network import Network
from lightning_mil.model.output import ModelOutput
from lightning_mil.nn.scaling import Scaler
from lightning_mil.schema import Schema
from lightning_mil.targets import Target

INSTANCES_TO_MEASURE = 16384
NO_ALARM = "This model has no alerts. Fit one with --alert.label and a class."


class TargetModel(nn.Module):
    """A blend of parts. One of them may be a network, which a Trainer trains.

    The blend's arrays are in the state dict, but are no buffers.
    """

    def __init__(self, config: ModelConfig, schema: Schema, target: Target, seed: int) -> None:
        super().__init__()
        self.target, self.blend, self.is_pretraining = target, Blend(), False
        self.network = config.build_network(schema, target, seed)
        self.scaler = None if self.network else Scaler(schema.n_features, schema.has_embeddings)
        self.has_static_features = bool(schema.encoder and schema.encoder.static)
        self.bag_size: int | None = config.options.get("bag_size")

    @property
    def active(self) -> Network | None:
        """The network of the present phase."""
        return (self.network and self.is_pretraining and self.network.pretrained) or self.network

    @property
    def input_scaler(self) -> Scaler | None:
        """The statistics of the training features, if it reads features."""
        return self.network.input_scaler if self.network else self.scaler

    @property
    def selection_size(self) -> int | None:
        """How many passages of a bag it selects, if not all."""
        if self.network:
            return self.network.selection_size
        return self.bag_size if self.blend.text_scorer else None

    @property
    def skims(self) -> bool:
        """Whether only the selected texts go through a transformer."""
        is_tuned = self.network is not None and self.network.encodes_selection
        of_blend = (part.reads_selection for part in self.blend.parts.values())
        return self.has_static_features and (is_tuned or any(of_blend))

    @property
    def mean_target(self) -> float:
        """That of the training bags, for a number. For classes, 0."""
        if self.active:
            return float(self.active.objective.centre)
        return float(self.blend.mix.base[0]) if self.blend.mix and not self.target.labels else 0.0

    def fit_statistics(self, train: BagSet, truth: np.ndarray) -> None:
        """``truth`` is of those training bags that have this target's label."""
        if scaler := self.input_scaler:
            scaler.fit(train.sample_features(INSTANCES_TO_MEASURE))
        if self.network:
            self.network.fit_statistics(train.in_passages, truth)

    def forward(self, batch: Batch) -> ModelOutput:
        bags = batch.source.subset(batch.chosen)
        if self.active:
            return self.blended(bags, self.active(batch))
        return self.read(bags)._replace(bags=torch.from_numpy(batch.chosen))

    def read(self, bags: BagSet) -> ModelOutput:
        return self.blended(bags, self.network_output(bags))

    def network_output(self, bags: BagSet) -> ModelOutput:
        """Without a network, a scorer of single texts selects, or else all texts count."""
        if self.active:
            return self.active.read(bags)
        bags = bags.in_passages
        selected = np.ones(len(bags.rows), dtype=bool)
        if scorer := self.blend.text_scorer:
            selected = bags.ranks(scorer.logits(bags)[:, 0]) < self.bag_size
        return ModelOutput.without_network(bags, selected)

    def blended(self, bags: BagSet, output: ModelOutput) -> ModelOutput:
        """The whole model's output, from the network's."""
        controls = self.blend.controls
        if self.blend.mix:
            of_network = output.outputs.detach().numpy(), output.selected.numpy()
            mixed = self.blend(bags.in_passages, *of_network)
            output = output._replace(outputs=torch.from_numpy(mixed), scores=None)
        if controls and not controls.lacking(bags):
            both = controls.joint(controls.columns(bags), output.outputs.detach().numpy())
            output = output._replace(outputs=torch.from_numpy(both), language=output.outputs)
        return output.by_text(bags)

    def decision_shift(self, is_controlled: bool = False) -> np.ndarray:
        """Added to the logits to choose a class. Without it, a rare class is seldom named."""
        shift = (self.blend if self.blend.mix or not self.active else self.active).decision_shift
        if is_controlled and self.blend.controls:
            shift = self.blend.controls.joint.decision_shift
        return np.zeros(self.target.n_outputs) + shift

    def metrics(self, split: str, bags: BagSet, output: ModelOutput) -> dict[str, float]:
        """Validation chooses settings, and scores the language alone."""
        shift: np.ndarray | float = self.decision_shift(output.is_controlled)
        outputs = output.outputs.numpy()
        if split == "val":
            language = output.of_language.numpy()
            outputs, shift = self.blend.for_validation(bags, language, self.decision_shift())
        metrics = self.target.score(outputs, bags.targets, shift)
        if split == "test" and self.blend.alarm:
            truth = bags.targets == self.alarm.label
            metrics |= alert_scores(self.score_streams(bags).delays, truth, bags.sizes)
        if split == "test" and bags.transformer_features:
            tokens = bags.transformer_features.n_tokens(bags.in_passages.rows)
            selected = (self.network_output(bags) if bags.passages else output).selected.numpy()
            read = tokens[selected].sum() if self.skims else 0
            metrics["tokens_read"] = float(read / tokens.sum())
        return metrics

    def margin(self, level: float | None, is_controlled: bool) -> Margin | None:
        """Of the interval round its predictions, if they get one."""
        if level is None or self.target.labels:
            return None
        if self.blend.conformal is None:
            raise InputError("This model holds no errors to make intervals of. Fit it again.")
        return self.blend.conformal.margin(level, is_controlled)

    @property
    def alarm(self) -> Alarm:
        if self.blend.alarm is None:
            raise InputError(NO_ALARM)
        return self.blend.alarm

    def single_text_outputs(self, bags: BagSet) -> np.ndarray:
        """Of the network, and of each part that needs no selection, on each passage alone."""
        parts: list[Part] = [self.active] if self.active else []
        parts += [part for part in self.blend.parts.values() if not part.reads_selection]
        return bags.each_passage_alone(
            lambda texts, _: np.hstack([part.outputs(texts) for part in parts])
        )

    def text_evidence(self, bags: BagSet) -> np.ndarray:
        """What each text, read alone, adds to its bag's running score."""
        return self.alarm.text_evidence(self.single_text_outputs(bags), self.target, bags)

    def score_streams(self, bags: BagSet) -> StreamScores:
        """Read each bag as a stream."""
        return self.alarm.score_streams(self.text_evidence(bags), bags)

    def word_effects(self, bags: BagSet) -> tuple[list[str], np.ndarray]:
        return self.blend.word_effects(bags.in_passages)

    def copy_weights(self) -> dict[str, Tensor]:
        """What training can change in the network, on the CPU."""
        assert self.network is not None
        trained = {name: p for name, p in self.network.named_parameters() if p.requires_grad}
        tensors = trained | dict(self.network.named_buffers())
        return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}

    def load_weights(self, weights: dict[str, Tensor] | None) -> None:
        if self.network and weights:
            self.network.load_state_dict(weights, strict=False)

    def load_blend(self, arrays: dict[str, np.ndarray]) -> None:
        self.blend = Blend.from_arrays(arrays, self.network and self.network.frozen_rival)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for key, array in self.blend.arrays().items():
            destination[f"{prefix}blend.{key}"] = torch.from_numpy(array)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        start = f"{prefix}blend."
        keys = [key for key in state_dict if key.startswith(start)]
        self.load_blend({k.removeprefix(start): state_dict.pop(k).cpu().numpy() for k in keys})
        super()._load_from_state_dict(state_dict, prefix, *rest)
