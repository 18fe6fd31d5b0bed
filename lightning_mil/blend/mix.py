"""The weights that make one output of several parts', and how they are fitted."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow.compute as pc
from scipy.special import expit, softmax

from lightning_mil.bags import BagSet
from lightning_mil.blend.stacking import GaussianPrior, Stacking, shift_for_macro_f1
from lightning_mil.errors import InputError
from lightning_mil.targets import Target

TRUST_IN_A_LEAD, LEAST_COUNT = 0.2, 0.01  # a lead in log-likelihood of 5 is worth a factor of e
# A hundred validation bags are a weak judge, so a lead in their log-likelihood counts a third.
TRUST_IN_VALIDATION = 1 / 3
POWER_OF_CARRIED = 3  # a selection that carries half of the signal starts at odds of 1 to 8
LEAST_TUNED_SHARE, MOST_TUNED_SHARE = 0.1, 0.75
WEIGHT_OF_BOTH = 1.1  # two models that agree are surer than either


@dataclass(frozen=True)
class Mix:
    """``base + confidence * (bias + outputs @ matrix)``, for the parts' outputs side by side.

    ``confidence`` is ``(length / usual_length) ** shrinkage_exponent`` for a bag that is short.
    The result is calibrated. ``decision_shift`` is added to it only to choose a class.
    """

    matrix: np.ndarray
    bias: np.ndarray
    base: np.ndarray
    usual_length: float = 1.0
    shrinkage_exponent: float = 0.0
    decision_shift: np.ndarray | float = 0.0

    @property
    def blocks(self) -> np.ndarray:
        """``(parts, outputs, outputs)``."""
        return self.matrix.reshape(-1, len(self.bias), len(self.bias))

    def confidence(self, lengths: np.ndarray) -> np.ndarray:
        shares = np.minimum(lengths / self.usual_length, 1)
        return np.asarray(shares[:, None] ** self.shrinkage_exponent)

    def __call__(self, outputs: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        return np.asarray(
            self.base + self.confidence(lengths) * (self.bias + outputs @ self.matrix)
        )


@dataclass(frozen=True)
class HeldOut:
    """The parts' outputs, side by side, on bags whose labels none of them was trained on."""

    outputs: np.ndarray
    lengths: np.ndarray
    truth: np.ndarray
    origins: np.ndarray  # the bags that these are, or were cut from

    def subset(self, bags: np.ndarray) -> "HeldOut":
        """Only those whose origin is marked True."""
        return HeldOut(*(values[bags[self.origins]] for values in vars(self).values()))


def lengths_of(bags: BagSet, in_characters: bool) -> np.ndarray:
    """Of each bag: in characters, or else in instances."""
    if not in_characters:
        return bags.sizes
    if bags.texts is None:
        raise InputError(
            "This model reads texts as well as features. Give each instance as a pair of a "
            "text and a vector, or name the column with --data.text."
        )
    return bags.sums(np.asarray(pc.utf8_length(bags.texts))[bags.rows])


def fit_mix(stacking: Stacking, held_out: HeldOut, prior_counts: Sequence[float]) -> Mix:
    """Weigh the last of the parts, which have these prior counts, against each other."""
    target, outputs, n_parts = stacking.target, held_out.outputs, len(prior_counts)
    n_outputs = target.n_outputs
    matrix = np.zeros((outputs.shape[1], n_outputs))
    if not n_parts:
        return Mix(matrix, np.zeros(n_outputs), stacking.prior_output)
    centre = (used := outputs[:, -n_parts * n_outputs :]).mean(0)
    evidence = [target.centred(part) for part in np.hsplit(used - centre, n_parts)]
    # The prior's counts go to the parts that do best alone. With few labels, all do much alike.
    losses = np.array([stacking.loss_alone(each, held_out.truth) for each in evidence])
    counts = sum(prior_counts) * softmax(np.log(prior_counts) - TRUST_IN_A_LEAD * losses)
    weights, bias = stacking.dirichlet_weights(evidence, counts + LEAST_COUNT, held_out.truth)
    blocks = np.kron(weights[:, None], np.eye(n_outputs))
    if n_outputs > 2:
        mixing, shift = stacking.class_mixing(
            np.hstack(evidence), np.hstack(evidence) @ blocks + bias, held_out.truth
        )
        blocks, bias = blocks + mixing, bias + shift
    centring = np.kron(np.eye(n_parts), target.centred(np.eye(n_outputs)))
    matrix[-len(blocks) :] = blocks = centring @ blocks
    return Mix(matrix, bias - centre @ blocks, stacking.prior_output)


def merits_of(target: Target, mix: Mix, held_out: HeldOut) -> dict[str, np.ndarray]:
    """Each part's share of the spread that all bring to the mix, and how well it ranks alone."""
    each = np.hsplit(held_out.outputs, len(mix.blocks)) if len(mix.blocks) else []
    spreads = [
        target.centred(part @ block).std(0).sum()
        for part, block in zip(each, mix.blocks, strict=True)
    ]
    can_rank = len(set(held_out.truth)) > 1
    scores = [
        target.measure(target.ranking_metric, part[None], held_out.truth) if can_rank else np.nan
        for part in each
    ]
    return {"weights": np.array(spreads) / (sum(spreads) or 1), "scores": np.array(scores)}


def add_network(
    stacking: Stacking, others: Mix, val: HeldOut, priors: Sequence[GaussianPrior] = ()
) -> Mix:
    """Give the first part, a network, the weight that these validation bags support."""
    target, n_outputs = stacking.target, stacking.target.n_outputs
    outputs = val.outputs[:, :n_outputs]
    centred = target.centred(outputs - (centre := outputs.mean(0)))
    (scale,), offset = stacking.weights([centred], [stacking.flat_prior(centred)], val.truth, 3.0)
    weight, others_weight, bias = 1.0, 0.0, np.zeros(n_outputs)
    if others.matrix.any():
        evidence = [scale * centred + offset, val.outputs @ others.matrix + others.bias]
        # These bags also chose the epoch. The fewer they are, the more they overrate the network.
        sceptical = GaussianPrior(0.0, 0.8 * len(outputs) / (len(outputs) + 60))
        priors = priors or [sceptical, GaussianPrior(1.0, 0.3)]
        (weight, others_weight), bias = stacking.weights(evidence, priors, val.truth, 0.2)
    matrix = others_weight * others.matrix
    matrix[:n_outputs] = block = weight * scale * target.centred(np.eye(n_outputs))
    bias = others_weight * others.bias + bias + weight * offset - centre @ block
    return Mix(matrix, bias, stacking.prior_output)


def add_tuned_network(stacking: Stacking, frozen: Mix, val: HeldOut, carried: float) -> Mix:
    """The better the first part, a fine-tuned network, validates alone, the larger its share.

    It reads only the selection. ``carried`` is the share of the signal that lay there before
    fine-tuning, which all training bags have measured.
    """
    alone = add_network(stacking, replace(frozen, matrix=0 * frozen.matrix), val)
    tuned_loss, frozen_loss = (
        stacking.target.negative_log_likelihood(each(val.outputs, val.lengths), val.truth)
        for each in (alone, frozen)
    )
    log_odds = TRUST_IN_VALIDATION * (frozen_loss - tuned_loss) + POWER_OF_CARRIED * np.log(carried)
    share = min(expit(log_odds), MOST_TUNED_SHARE)
    if not share >= LEAST_TUNED_SHARE:  # also if training diverged, and the loss is NaN
        return frozen
    priors = [
        GaussianPrior(WEIGHT_OF_BOTH * each, each * (1 - each)) for each in (share, 1 - share)
    ]
    mix = add_network(stacking, frozen, val, priors)
    return replace(frozen, matrix=mix.matrix, bias=mix.bias)


def calibrate(
    stacking: Stacking, mix: Mix, whole: list[HeldOut], short: list[HeldOut], usual_length: float
) -> Mix:
    """Add the shrinkage that best explains bags which were cut short, and the thresholds."""
    target = stacking.target
    if short:
        # Platt's smoothing: 20 right answers are no proof of being right 999 times in 1,000.
        noise = 2 / (len(short[0].truth) + 4)
        exponents = np.arange(target.least_shrinkage_exponent, 2.01, 0.05).tolist()
        mix = min(
            (replace(mix, usual_length=usual_length, shrinkage_exponent=e) for e in exponents),
            key=lambda tried: sum(
                target.negative_log_likelihood(tried(cut.outputs, cut.lengths), cut.truth, noise)
                for cut in short
            ),
        )
    outputs = np.vstack([mix(bags.outputs, bags.lengths) for bags in whole])
    return replace(mix, decision_shift=shift_for_macro_f1(outputs))
