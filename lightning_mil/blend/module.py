"""The blend: a network's outputs and some linear parts, weighed and calibrated."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pyarrow.compute as pc
import torch
from torch import nn

from lightning_mil.alerts.alarm import Alarm
from lightning_mil.bags import BagSet
from lightning_mil.blend.controls import Controls
from lightning_mil.blend.linear import VIEWS, LinearPart, view_of
from lightning_mil.errors import InputError


@dataclass(frozen=True)
class Mix:
    """``base + confidence * (bias + opinions @ matrix)``.

    Opinions are the network's outputs and each linear part's, side by side. ``confidence`` is
    ``(amount / usual_amount) ** caution`` for a bag with less to read than usual.
    """

    matrix: np.ndarray
    bias: np.ndarray
    base: np.ndarray
    usual_amount: float = 1.0
    caution: float = 0.0

    def confidence(self, amounts: np.ndarray) -> np.ndarray:
        return np.asarray(np.minimum(amounts / self.usual_amount, 1)[:, None] ** self.caution)

    def __call__(self, opinions: np.ndarray, amounts: np.ndarray) -> np.ndarray:
        return np.asarray(
            self.base + self.confidence(amounts) * (self.bias + opinions @ self.matrix)
        )


class Blend(nn.Module):
    """Until it is fitted, it passes the network's outputs on.

    Its arrays are in the state dict, but are no buffers: they stay on the CPU, in float64.
    """

    def __init__(self) -> None:
        super().__init__()
        self.clear()

    def clear(self) -> None:
        self.mix: Mix | None = None
        self.parts: dict[str, LinearPart] = {}
        self.reads_texts = False
        # If validation bags fitted the mix: their keys, and outputs that did not use their labels.
        self.held_out: dict[str, np.ndarray] = {}
        self.controls: Controls | None = None
        self.alarm: Alarm | None = None
        # Of a fine-tuned model: the matrices that make one output of its two networks'.
        self.networks: dict[str, np.ndarray] = {}
        # For a number: ``ranked_errors`` of the language alone and, with controls, of both.
        self.errors: dict[str, np.ndarray] = {}

    def amounts(self, bags: BagSet) -> np.ndarray:
        """How much each bag has to read: characters, or else instances."""
        if not self.reads_texts:
            return bags.sizes
        if bags.texts is None:
            raise InputError(
                "This model reads texts as well as features. Give each instance as a pair of a "
                "text and a vector, or name the column with --data.text."
            )
        return bags.sums(np.asarray(pc.utf8_length(bags.texts))[bags.rows])

    def opinions(
        self, bags: BagSet, network: np.ndarray, selected: np.ndarray | None = None
    ) -> np.ndarray:
        """``network`` may have a first dimension of draws. The reader sees only the selected."""
        linear = [
            np.broadcast_to(part.outputs(_seen_by(name, bags, selected)), network.shape)
            for name, part in self.parts.items()
        ]
        return np.concatenate([network, *linear], -1)

    def forward(self, bags: BagSet, network: np.ndarray, selected: np.ndarray) -> np.ndarray:
        if self.mix is None:
            return network
        amounts = self.amounts(bags)
        return self.mix(self.opinions(bags, network, selected), amounts)

    def text_opinions(self, bags: BagSet, network: Callable[[BagSet], np.ndarray]) -> np.ndarray:
        """The network's and the parts' on each text alone. The reader needs a selection."""
        parts = [part.outputs for name, part in self.parts.items() if name != "reader"]
        return bags.text_by_text(
            lambda texts, _: np.hstack([read(texts) for read in (network, *parts)])
        )

    def controlled(self, bags: BagSet, language: np.ndarray) -> np.ndarray | None:
        """The outputs with the covariates, if both the model and the bags have them."""
        if self.controls is None or self.controls.lacking(bags):
            return None
        return self.controls.joint(self.controls.columns(bags), language)

    def shares(self, bags: BagSet, network_shares: np.ndarray, selected: np.ndarray) -> np.ndarray:
        """What each instance adds to its bag's outputs. This leaves out the constants."""
        if self.mix is None:
            return network_shares
        confidence = self.mix.confidence(self.amounts(bags))[bags.owners]
        linear = np.zeros((len(self.parts), *network_shares.shape))
        for own, (name, part) in zip(linear, self.parts.items(), strict=True):
            seen = selected if name == "reader" else slice(None)
            own[seen] = part.view.shares(_seen_by(name, bags, selected), part.weights)
        return np.asarray(confidence * (np.hstack([network_shares, *linear]) @ self.mix.matrix))

    def pull_of_words(self, bags: BagSet) -> tuple[list[str], np.ndarray]:
        """The words and pairs, and ``(terms, outputs)``: what each adds over all of these bags."""
        if self.mix is None or "words" not in self.parts:
            return [], np.zeros((0, 1))
        words: Any = self.parts["words"]
        own = np.split(self.mix.matrix, len(self.parts) + 1)[[*self.parts].index("words") + 1]
        return words.view.terms, words.view.transform(bags).sum(0)[:, None] * words.weights @ own

    def for_validation(self, bags: BagSet, outputs: np.ndarray) -> np.ndarray:
        """The same outputs, except that no bag is scored by a mix that it helped to fit."""
        if not self.held_out:
            return outputs
        keys, held_out = self.held_out["keys"], self.held_out["outputs"]
        places = keys.searchsorted(bags.bag_keys).clip(max=len(keys) - 1)
        return np.where((keys[places] == bags.bag_keys)[:, None], held_out[:, places], outputs)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        groups: dict[str, dict[str, Any]] = {"errors": self.errors, "networks": self.networks}
        if self.mix:
            groups["mix"] = asdict(self.mix) | {"reads_texts": self.reads_texts}
        if self.controls:
            groups["controls"] = self.controls.arrays()
        if self.alarm:
            groups["alarm"] = self.alarm.arrays()
        for name, part in self.parts.items():
            groups[name] = {"weights": part.weights, "intercept": part.intercept}
            groups[name] |= part.view.arrays()
        for group, arrays in (groups | {"held_out": self.held_out}).items():
            for name, array in arrays.items():
                destination[f"{prefix}{group}.{name}"] = torch.from_numpy(
                    np.array(array, order="C")
                )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        groups: dict[str, dict[str, Any]] = {}
        for key, tensor in state_dict.items():
            if key.startswith(prefix):
                group, name = key.removeprefix(prefix).split(".")
                groups.setdefault(group, {})[name] = tensor.cpu().numpy()
        self.clear()
        self.errors, self.networks = groups.get("errors", {}), groups.get("networks", {})
        if "controls" in groups:
            self.controls = Controls.of(groups["controls"])
        if "alarm" in groups:
            self.alarm = Alarm.of(groups["alarm"])
        if "mix" in groups:
            self.reads_texts = bool(groups["mix"].pop("reads_texts"))
            self.mix, self.held_out = Mix(**groups["mix"]), groups.get("held_out", {})
        for name in VIEWS:
            if arrays := groups.get(name):
                weights, intercept = arrays.pop("weights"), arrays.pop("intercept")
                self.parts[name] = LinearPart(view_of(name, arrays), weights, intercept)


def _seen_by(part: str, bags: BagSet, selected: np.ndarray | None) -> BagSet:
    if part != "reader":
        return bags
    assert selected is not None
    return bags.keep(selected)
