"""Combining the MIL model with linear evidence, and calibrating the result."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import torch
from safetensors.numpy import load_file, save_file

from lightning_mil.bags import BagSet
from lightning_mil.pipeline.linear import Landmarks, LinearPart, fit_features, fit_kernel, fit_words
from lightning_mil.pipeline.stacking import Belief, Likelihood
from lightning_mil.tasks.metrics import headline
from lightning_mil.text.words import Vocabulary

CUT_SIZES = (1, 3, 10)
TILTS = (0.0, 0.25, 0.5, 0.75, 1.0)
TILT_COST = 0.005  # macro-F1 that a full tilt must gain, since it costs calibration


@dataclass(eq=False)
class Blend:
    """``base + confidence * (bias + task_weight * task + the linear parts)``.

    ``confidence`` is ``(amount / usual_amount) ** caution`` for a bag with less to read than usual.
    """

    base: np.ndarray
    bias: np.ndarray
    task_weight: float
    parts: dict[str, LinearPart] = field(default_factory=dict)  # their weights are multiplied in
    usual_amount: float = 1.0
    caution: float = 0.0

    def evidence(self, bags: BagSet, task_outputs: np.ndarray) -> np.ndarray:
        linear = sum(part.outputs(bags) for part in self.parts.values())
        return np.asarray(self.bias + self.task_weight * task_outputs + linear)

    def confidence(self, bags: BagSet) -> np.ndarray:
        return np.asarray(
            np.minimum(amount_to_read(bags) / self.usual_amount, 1)[:, None] ** self.caution
        )

    def outputs(self, bags: BagSet, task_outputs: np.ndarray) -> np.ndarray:
        return np.asarray(self.base + self.confidence(bags) * self.evidence(bags, task_outputs))

    def shares(self, bags: BagSet, task_scores: np.ndarray) -> np.ndarray:
        """What each instance adds to its bag's outputs. This leaves out the constants."""
        shares = self.task_weight * task_scores + sum(p.shares(bags) for p in self.parts.values())
        return np.asarray(self.confidence(bags)[bags.owners] * shares)

    def save(self, folder: Path) -> None:
        arrays = {"base": self.base, "bias": self.bias}
        numbers = (self.task_weight, self.usual_amount, self.caution)
        arrays["numbers"] = np.array(numbers, dtype=float)
        for name, part in self.parts.items():
            arrays |= {f"{name}.weights": part.weights, f"{name}.intercept": part.intercept}
            if part.landmarks:
                arrays |= {
                    "kernel.points": part.landmarks.points,
                    "kernel.scale": part.landmarks.scale,
                }
            if part.vocabulary:
                arrays[f"{name}.idf"] = part.vocabulary.idf
                (folder / "vocabulary.json").write_text(json.dumps(part.vocabulary.terms))
        whole = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        save_file(whole, folder / "blend.safetensors")

    @classmethod
    def load(cls, folder: Path) -> "Blend":
        arrays = load_file(folder / "blend.safetensors")
        parts = {
            name: LinearPart(arrays[f"{name}.weights"], arrays[f"{name}.intercept"])
            for name in ("words", "features", "kernel")
            if f"{name}.weights" in arrays
        }
        if "kernel" in parts:
            parts["kernel"].landmarks = Landmarks(arrays["kernel.points"], arrays["kernel.scale"])
        if "words" in parts:
            terms = json.loads((folder / "vocabulary.json").read_bytes())
            parts["words"].vocabulary = Vocabulary(terms, arrays["words.idf"])
        task_weight, usual_amount, caution = arrays["numbers"].tolist()
        return cls(arrays["base"], arrays["bias"], task_weight, parts, usual_amount, caution)


def amount_to_read(bags: BagSet) -> np.ndarray:
    """Each bag's characters or, without texts, its instances."""
    if bags.texts is None:
        return bags.sizes
    return bags.sums(np.asarray(pc.utf8_length(bags.texts))[bags.rows])


def fit_blend(
    wanted: Collection[str],
    train: BagSet,
    groups: np.ndarray,
    val: BagSet,
    read: Callable[[BagSet], np.ndarray],
    n_classes: int,
) -> Blend:
    """Fit the wanted parts. ``read`` gives the MIL model's ``(bags, outputs)``."""
    likelihood = Likelihood.of(train.targets, n_classes)
    blend, held_out = _fit_linear(wanted, train, groups, likelihood, n_classes)

    # The MIL model has seen every training bag, so only validation can say what it adds.
    outputs = read(val)
    centre = outputs.mean(1, keepdims=True) if n_classes else likelihood.resting
    centred = outputs - centre
    (scale,), offset = likelihood.stack([centred], [likelihood.vague(centred)], val.targets, 3.0)
    trust, bias = 1.0, np.zeros_like(offset)
    if blend.parts:
        evidence = [scale * centred + offset, blend.evidence(val, outputs)]
        # These bags also chose the model's epoch, and the fewer they are, the more they flatter it.
        beliefs = [Belief(0.0, 0.8 * len(val) / (len(val) + 60)), Belief(1.0, 0.3)]
        (trust, linear_trust), bias = likelihood.stack(evidence, beliefs, val.targets, 0.2)
        _rescale(blend, linear_trust)
    blend.task_weight = float(trust * scale)
    blend.bias = (
        blend.bias + bias + trust * offset - (0 if n_classes else blend.task_weight * centre)
    )

    if n_classes:
        seen = np.concatenate([held_out, blend.evidence(val, outputs)])
        targets = np.concatenate([train.targets[: len(held_out)], val.targets])
        blend.base = _tilted(likelihood.resting, seen, targets)
    if "calibration" in wanted:
        blend.usual_amount = max(float(np.quantile(amount_to_read(train), 0.25)), 1.0)
        blend.caution = _fit_caution(blend, val, read, likelihood, least=0.5 if n_classes else 0)
    return blend


def _fit_linear(
    wanted: Collection[str],
    train: BagSet,
    groups: np.ndarray,
    likelihood: Likelihood,
    n_classes: int,
) -> tuple[Blend, np.ndarray]:
    """The linear parts, weighed on their cross-validated outputs, and the evidence that gave."""
    blend = Blend(likelihood.resting, np.zeros_like(likelihood.resting), task_weight=0.0)
    held_out = []
    for name, fit in (("words", fit_words), ("features", fit_features), ("kernel", fit_kernel)):
        if name in wanted and (fitted := fit(train, groups, n_classes)):
            blend.parts[name] = fitted[0]
            held_out.append(fitted[1])
    if not held_out:
        return blend, np.zeros((0, len(blend.base)))
    beliefs = [likelihood.vague(outputs) for outputs in held_out]
    weights, blend.bias = likelihood.stack(held_out, beliefs, train.targets, bias_deviation=2.0)
    stacked = np.hstack(held_out)
    matrix = np.kron(weights[:, None], np.eye(len(blend.base)))
    if n_classes > 2:
        mixing, shift = likelihood.mix(stacked, stacked @ matrix + blend.bias, train.targets)
        matrix, blend.bias = matrix + mixing, blend.bias + shift
    for part, own in zip(blend.parts.values(), np.split(matrix, len(held_out)), strict=True):
        part.weights, part.intercept = part.weights @ own, part.intercept @ own
    return blend, stacked @ matrix + blend.bias


def _rescale(blend: Blend, factor: float) -> None:
    blend.bias = blend.bias * factor
    for part in blend.parts.values():
        part.weights, part.intercept = part.weights * factor, part.intercept * factor


def _tilted(log_shares: np.ndarray, evidence: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Class shares, evened out as far as that helps macro-F1. Else a rare class is never named."""

    def gain(tilt: float) -> float:
        logits = torch.from_numpy((1 - tilt) * log_shares + evidence)
        return (
            float(headline(logits, torch.from_numpy(targets), len(log_shares))) - TILT_COST * tilt
        )

    return np.asarray((1 - max(TILTS, key=gain)) * log_shares)


def _fit_caution(
    blend: Blend,
    val: BagSet,
    read: Callable[[BagSet], np.ndarray],
    likelihood: Likelihood,
    least: float,
) -> float:
    """The exponent that best explains validation bags which were cut short."""
    cuts = [val.cut(size, seed=0) for size in CUT_SIZES]
    evidence = np.concatenate([blend.evidence(bags, read(bags)) for bags in cuts])
    amounts = np.concatenate([amount_to_read(bags) for bags in cuts])
    shares = np.minimum(amounts / blend.usual_amount, 1)[:, None]
    targets = np.tile(val.targets, len(cuts))
    candidates = np.arange(least, 2.01, 0.05).tolist()
    # Platt's smoothing: 20 right answers are no proof of being right 999 times in 1,000.
    doubt = 2 / (len(val) + 4)
    return float(
        min(candidates, key=lambda c: likelihood.loss(shares**c * evidence, targets, doubt))
    )
