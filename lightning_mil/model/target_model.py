"""The model of one target."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_mil.alerts.alarm import Alarm, StreamScores
from lightning_mil.bags import BagSet
from lightning_mil.blend.blend import Blend
from lightning_mil.blend.conformal import Margin
from lightning_mil.errors import InputError
from lightning_mil.evaluation.alerts import alert_scores
from lightning_mil.model.network import Network
from lightning_mil.model.output import ModelOutput


class TargetModel(nn.Module):
    """A network and a blend. The blend's arrays are in the state dict, but are no buffers."""

    def __init__(self, network: Network, has_static_features: bool = False) -> None:
        super().__init__()
        self.target, self.network, self.blend = network.target, network, Blend()
        self.has_static_features, self.is_pretraining = has_static_features, False

    @property
    def active(self) -> Network:
        """The network of the present phase."""
        return (self.is_pretraining and self.network.pretrained) or self.network

    @property
    def skims(self) -> bool:
        """Whether only the selected texts go through a transformer."""
        of_blend = (part.reads_selection for part in self.blend.parts.values())
        return self.has_static_features and (self.network.encodes_selection or any(of_blend))

    def read(self, bags: BagSet) -> ModelOutput:
        return self.blended(bags, self.active.read(bags))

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
        shift = self.blend.decision_shift if self.blend.mix else self.active.decision_shift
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
            selected = (self.active.read(bags) if bags.passages else output).selected.numpy()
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
            raise InputError("This model has no alerts. Fit one with --alert.label and a class.")
        return self.blend.alarm

    def single_text_outputs(self, bags: BagSet) -> np.ndarray:
        """Of the network, and of each part that needs no selection, on each passage alone."""
        parts = [self.active, *(p for p in self.blend.parts.values() if not p.reads_selection)]
        return bags.each_passage_alone(
            lambda texts, _: np.hstack([part.outputs(texts) for part in parts])
        )

    def text_evidence(self, bags: BagSet) -> np.ndarray:
        """What each text, read alone, adds to its bag's running score: its strongest passage."""
        evidence = self.alarm.evidence(self.single_text_outputs(bags), self.target)
        return np.asarray(evidence[bags.best_passages(evidence)])

    def score_streams(self, bags: BagSet) -> StreamScores:
        """Read each bag as a stream."""
        return self.alarm.score_streams(self.text_evidence(bags), bags)

    def copy_weights(self) -> dict[str, Tensor]:
        """What training can change in the network, on the CPU."""
        trained = {name: p for name, p in self.network.named_parameters() if p.requires_grad}
        tensors = trained | dict(self.network.named_buffers())
        return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for key, array in self.blend.arrays().items():
            destination[f"{prefix}blend.{key}"] = torch.from_numpy(array)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        start = f"{prefix}blend."
        keys = [key for key in state_dict if key.startswith(start)]
        arrays = {key.removeprefix(start): state_dict.pop(key).cpu().numpy() for key in keys}
        self.blend = Blend.from_arrays(arrays, self.network.frozen_rival)
        super()._load_from_state_dict(state_dict, prefix, *rest)
