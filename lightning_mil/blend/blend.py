"""The blend: a model's parts, and what makes one output of theirs."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import numpy as np

from lightning_mil.alerts.alarm import Alarm
from lightning_mil.bags import BagSet
from lightning_mil.blend.conformal import Conformal
from lightning_mil.blend.controls import Controls
from lightning_mil.blend.linear import VIEWS, LinearPart
from lightning_mil.blend.mix import Mix, lengths_of
from lightning_mil.blend.part import Part, input_of
from lightning_mil.blend.witnesses import WitnessPart
from lightning_mil.text.terms.words import Words
from lightning_mil.verdicts.part import VERDICTS, VerdictPart
from lightning_mil.verdicts.scorer import Scorer

FROZEN = "frozen"  # the name of a fine-tuned model's first network, as a part
# How each kind of part is restored from its arrays. A mix has the parts in this order.
STORED_PARTS: dict[str, Callable[[dict[str, np.ndarray]], Part]] = {
    **{name: partial(LinearPart.from_arrays, name) for name in VIEWS},
    "witnesses": WitnessPart.from_arrays,
    VERDICTS: VerdictPart.from_arrays,
}


@dataclass(frozen=True, eq=False)
class Blend:
    """An empty one passes the network's outputs on. Its arrays stay on the CPU, in float64."""

    mix: Mix | None = None  # of any network, and then of ``parts``
    parts: Mapping[str, Part] = field(default_factory=dict)
    reads_texts: bool = False
    # If validation bags fitted the mix: their keys, and outputs that did not use their labels.
    held_out: Mapping[str, np.ndarray] = field(default_factory=dict)
    controls: Controls | None = None
    conformal: Conformal | None = None
    alarm: Alarm | None = None
    # For the network and each part: its share of the mix, and its score alone on held-out bags.
    merits: Mapping[str, np.ndarray] = field(default_factory=dict)

    def __call__(self, bags: BagSet, network: np.ndarray, selected: np.ndarray) -> np.ndarray:
        """``network`` is ``(draws, bags, outputs)``. Without a network, it has no outputs."""
        if self.mix is None:
            return network
        lengths = lengths_of(bags, self.reads_texts)
        return self.mix(side_by_side(network, self.parts, bags, selected), lengths)

    def shares(self, bags: BagSet, network_shares: np.ndarray, selected: np.ndarray) -> np.ndarray:
        """What each instance adds to its bag's outputs. This leaves out the constants."""
        if self.mix is None:
            return network_shares
        confidence = self.mix.confidence(lengths_of(bags, self.reads_texts))[bags.owners]
        shares = np.zeros((len(self.parts), len(selected), len(self.mix.bias)))
        for part_shares, part in zip(shares, self.parts.values(), strict=True):
            read = selected if part.reads_selection else slice(None)
            part_shares[read] = part.shares(input_of(part, bags, selected))
        return np.asarray(confidence * (np.hstack([network_shares, *shares]) @ self.mix.matrix))

    def word_effects(self, bags: BagSet) -> tuple[list[str], np.ndarray]:
        """The words and pairs, and ``(terms, outputs)``: what each adds over all of these bags."""
        for place, part in enumerate(self.parts.values(), -len(self.parts)):
            if self.mix and isinstance(part, LinearPart) and isinstance(part.view, Words):
                usage = part.view.transform(bags).sum(0)[:, None]
                return part.view.terms, usage * part.weights @ self.mix.blocks[place]
        return [], np.zeros((0, 1))

    @property
    def text_scorer(self) -> Scorer | None:
        """That of single texts, if it has learned one from a description or verdicts."""
        return next((p.scorer for p in self.parts.values() if isinstance(p, VerdictPart)), None)

    @property
    def decision_shift(self) -> np.ndarray | float:
        """What is added to the logits to choose a class, and not to give its probability."""
        return self.mix.decision_shift if self.mix else 0.0

    def for_validation(
        self, bags: BagSet, outputs: np.ndarray, shift: np.ndarray | float
    ) -> tuple[np.ndarray, np.ndarray | float]:
        """The same outputs and shift, except that no bag is scored by a mix that it helped fit."""
        if not self.held_out:
            return outputs, shift
        keys = self.held_out["keys"]
        places = keys.searchsorted(bags.bag_keys).clip(max=len(keys) - 1)
        is_known = (keys[places] == bags.bag_keys)[:, None]
        shifts = self.held_out.get("shifts", np.zeros((len(keys), 1)))
        return (
            np.where(is_known, self.held_out["outputs"][:, places], outputs),
            np.where(is_known, shifts[places], shift),
        )

    def arrays(self) -> dict[str, np.ndarray]:
        """All of it, under the keys ``GROUP.NAME``."""
        groups: dict[str, Mapping[str, Any]] = {"held_out": self.held_out, "merits": self.merits}
        if self.mix:
            groups["mix"] = asdict(self.mix) | {"reads_texts": self.reads_texts}
        extras = {"controls": self.controls, "errors": self.conformal, "alarm": self.alarm}
        groups |= {name: each.arrays() for name, each in (extras | {**self.parts}).items() if each}
        return {
            f"{group}.{name}": np.array(array, order="C")
            for group, arrays in groups.items()
            for name, array in arrays.items()
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], frozen: Part | None) -> "Blend":
        """The weights of ``frozen`` are the network's, so the arrays only say if it is a part."""
        groups: dict[str, dict[str, Any]] = {}
        for key, array in arrays.items():
            group, name = key.split(".")
            groups.setdefault(group, {})[name] = array
        parts: dict[str, Part] = {FROZEN: frozen} if frozen and FROZEN in groups else {}
        parts |= {name: read(groups[name]) for name, read in STORED_PARTS.items() if name in groups}
        reads_texts = bool(groups.get("mix", {}).pop("reads_texts", False))
        return cls(
            Mix(**groups["mix"]) if "mix" in groups else None,
            parts,
            reads_texts,
            groups.get("held_out", {}),
            Controls.from_arrays(groups["controls"]) if "controls" in groups else None,
            Conformal(**groups["errors"]) if "errors" in groups else None,
            Alarm.from_arrays(groups["alarm"]) if "alarm" in groups else None,
            groups.get("merits", {}),
        )


def side_by_side(
    network: np.ndarray, parts: Mapping[str, Part], bags: BagSet, selected: np.ndarray
) -> np.ndarray:
    """The network's outputs, which may have a first dimension of draws, and then each part's."""
    each = (part.outputs(input_of(part, bags, selected)) for part in parts.values())
    by_draw = (
        np.broadcast_to(outputs, (*network.shape[:-1], outputs.shape[1])) for outputs in each
    )
    return np.concatenate([network, *by_draw], -1)
