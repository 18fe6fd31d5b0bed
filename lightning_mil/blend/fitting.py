"""Fitting the blend. It learns only from outputs that did not use their own bag's label."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from lightning_mil.alerts.alarm import Alarm
from lightning_mil.alerts.goal import AlertGoal
from lightning_mil.alerts.sample import Sample
from lightning_mil.bags import BagSet
from lightning_mil.blend.blend import FROZEN, Blend, side_by_side
from lightning_mil.blend.conformal import Conformal
from lightning_mil.blend.controls import fit_controls
from lightning_mil.blend.mix import (
    HeldOut,
    Mix,
    add_network,
    add_tuned_network,
    calibrate,
    fit_mix,
    lengths_of,
    merits_of,
)
from lightning_mil.blend.part import PRIOR_COUNT, CrossFitted, OfTrainingBags, OutOfFold, Part
from lightning_mil.blend.stacking import Stacking
from lightning_mil.targets import Target

CUT_SIZES = (1, 3, 10)
MOST_BAGS_TO_CUT = 300
MOST_TO_CUT_AND_EMBED = 100  # their random texts go through the transformer
VALIDATION_FOLDS = 5
GAIN_BY_CHANCE = 10.0  # in log-likelihood. It keeps the ratio of two tiny gains near 1


class Networks(NamedTuple):
    """One target's trained networks, as far as the blend needs them."""

    draws: Callable[[BagSet], np.ndarray]  # the network's outputs, ``(draws, bags, outputs)``
    out_of_fold: OutOfFold | None = None  # of the network, or of the frozen one if there is one
    frozen: Part | None = None  # a cross-fitted network from before fine-tuning


class Mixed(NamedTuple):
    """A blend with its mix, and its outputs on bags that did not fit that mix."""

    blend: Blend
    bags: BagSet
    outputs: np.ndarray


def fit_blend(
    parts: Mapping[str, CrossFitted],
    networks: Networks | None,
    target: Target,
    train: BagSet,
    val: BagSet,
    reads_texts: bool,
    calibrates: bool,
    alert: AlertGoal | None,
    sample: Sample | None = None,
) -> Blend:
    """On all training bags, unless a network has seen those: validation must say what it adds."""
    out_of_fold, alarm = networks.out_of_fold if networks else None, None
    mixing = _Mixing(target, train, val, parts, reads_texts, calibrates)
    if networks and not (parts or calibrates or out_of_fold):
        mixed = Mixed(Blend(), val, networks.draws(val)[0])
    elif networks and not out_of_fold:
        mixed = mixing.on_validation_bags(networks.draws)
    else:
        network = out_of_fold.outputs if out_of_fold else _no_outputs
        of_network = network(train, np.arange(len(train)))
        mixed = mixing.on_training_bags(of_network, network)
        if alert:
            alone = partial(mixing.of_single_texts, network)
            alarm = Alarm.fit(alert, target, alone(train), train)
            alarm = alarm.for_use(alert, target, sample, alone)
        if networks and networks.frozen:
            carried = mixing.carried_by(of_network, mixed)
            mixed = mixing.with_tuned(mixed.blend, networks.frozen, networks.draws, carried)
    controls, controlled = fit_controls(target, train, mixed.bags, mixed.outputs)
    conformal = None
    if not target.labels:
        conformal = Conformal.fit(train, mixed.bags, mixed.outputs, controlled)
    return replace(mixed.blend, controls=controls, conformal=conformal, alarm=alarm)


def _no_outputs(bags: BagSet, origins: np.ndarray) -> np.ndarray:
    return np.zeros((len(bags), 0))


@dataclass(frozen=True)
class _Mixing:
    """The ways to gather held-out outputs, and the mix that each gives."""

    target: Target
    train: BagSet
    val: BagSet
    ridges: Mapping[str, CrossFitted]
    reads_texts: bool
    calibrates: bool

    def on_training_bags(self, of_network: np.ndarray, network: OfTrainingBags) -> Mixed:
        """``of_network`` are the outputs on the whole bags. ``network`` reads those cut short."""
        train, each = self.train, [network, *(r.out_of_fold for r in self.ridges.values())]
        whole = self._of_training_bags(of_network)
        short = self._cut_short(train, lambda *cut: np.hstack([read(*cut) for read in each]))
        network_count = [PRIOR_COUNT] if of_network.size else []
        mix = fit_mix(self._stacking, whole, [*network_count, *self._prior_counts])
        mix = calibrate(self._stacking, mix, [whole], short, self._usual_length)
        blend = Blend(mix, self._parts, self.reads_texts, merits=merits_of(self.target, mix, whole))
        return Mixed(blend, train, mix(whole.outputs, whole.lengths))

    def on_validation_bags(self, network: Callable[[BagSet], np.ndarray]) -> Mixed:
        stacking, parts = self._stacking, self._parts
        draws = self._beside(outputs := network(self.val), parts, self.val.in_passages)
        whole = self._held_out(self.val, draws[0])
        short = self._cut_short(self.val, lambda cut, _: self._beside(network(cut)[0], parts, cut))
        # The network has seen the training bags, so its mean output stands in for it there.
        trained = self._of_training_bags(np.tile(outputs[0].mean(0), (len(self.train), 1)))
        of_ridges = fit_mix(stacking, trained, self._prior_counts)

        def fit_on(bags: np.ndarray) -> Mix:
            mix = add_network(stacking, of_ridges, whole.subset(bags))
            known = [whole.subset(bags), *([trained] if parts else [])]
            cuts = [cut.subset(bags) for cut in short]
            return calibrate(stacking, mix, known, cuts, self._usual_length)

        return self._cross_validated(parts, draws, fit_on, of_ridges)

    def carried_by(self, of_network: np.ndarray, whole: Mixed) -> float:
        """The share of the whole blend's gain over guessing that the network has alone."""
        train, stacking = self.train, self._stacking
        held_out = self._held_out(train, of_network)
        alone = fit_mix(stacking, held_out, [PRIOR_COUNT])(held_out.outputs, held_out.lengths)
        guesses = np.tile(stacking.prior_output, (len(train), 1))
        of_guesses, *losses = (
            self.target.negative_log_likelihood(outputs, train.targets)
            for outputs in (guesses, alone, whole.outputs)
        )
        gain, whole_gain = (max(of_guesses - loss, 0) + GAIN_BY_CHANCE for loss in losses)
        return min(gain / whole_gain, 1.0)

    def with_tuned(
        self, before: Blend, frozen: Part, tuned: Callable[[BagSet], np.ndarray], carried: float
    ) -> Mixed:
        """Weigh a fine-tuned network against the whole model from before fine-tuning."""
        assert before.mix is not None
        n, parts = self.target.n_outputs, {FROZEN: frozen, **before.parts}
        without = replace(before.mix, matrix=np.vstack([np.zeros((n, n)), before.mix.matrix]))
        draws = self._beside(tuned(self.val), parts, self.val.in_passages)
        whole = self._held_out(self.val, draws[0])

        def fit_on(bags: np.ndarray) -> Mix:
            return add_tuned_network(self._stacking, without, whole.subset(bags), carried)

        return self._cross_validated(parts, draws, fit_on, without)

    def of_single_texts(self, network: OfTrainingBags, bags: BagSet) -> np.ndarray:
        """The out-of-fold outputs on each passage alone, of all that read no selection."""
        origins = pd.Index(self.train.ids).get_indexer(bags.ids)
        # Any fold has left out a bag that is no training bag.
        origins = np.where(origins < 0, np.arange(len(bags)) % len(self.train), origins)

        def alone(read: OfTrainingBags) -> np.ndarray:
            return bags.each_passage_alone(lambda texts, owners: read(texts, origins[owners]))

        ridges = (ridge for ridge in self.ridges.values() if not ridge.part.reads_selection)
        of_ridges = (self._rescaled(ridge, alone(ridge.out_of_fold)) for ridge in ridges)
        return np.hstack([alone(network), *of_ridges])

    def _rescaled(self, ridge: CrossFitted, outputs: np.ndarray) -> np.ndarray:
        """Out-of-fold scores vary less than the final ridge's, so rescale them.

        Otherwise a threshold would let more false alarms through than planned.
        """
        if len((val := self.val).rows) < 2:
            return outputs
        final = val.each_passage_alone(lambda texts, _: ridge.part.outputs(texts))
        of_folds = val.each_passage_alone(
            lambda texts, bags: ridge.out_of_fold(texts, bags % len(self.train))
        )
        scale = np.sqrt(final.var(0).sum() / (of_folds.var(0).sum() + 1e-24))
        return np.asarray(final.mean(0) + scale * (outputs - of_folds.mean(0)))

    def _cross_validated(
        self,
        parts: Mapping[str, Part],
        draws: np.ndarray,
        fit_on: Callable[[np.ndarray], Mix],
        fallback: Mix,
    ) -> Mixed:
        """So that val/* is unbiased, each validation bag is also read by a mix that left it out."""
        val, lengths = self.val, lengths_of(self.val, self.reads_texts)
        folds = val.folds(self.target.strata(val.targets), VALIDATION_FOLDS, seed=0)
        outputs = np.zeros_like(fallback(draws, lengths))
        shifts = np.zeros_like(outputs[0])
        for fold in np.unique(folds):
            mix = fit_on(folds != fold) if (folds != fold).any() else fallback
            outputs[:, folds == fold] = mix(draws, lengths)[:, folds == fold]
            shifts[folds == fold] = mix.decision_shift
        order = val.bag_keys.argsort()
        held_out = {
            "keys": val.bag_keys[order],
            "outputs": outputs[:, order],
            "shifts": shifts[order],
        }
        mix = fit_on(np.ones(len(val), dtype=bool))
        merits = merits_of(self.target, mix, self._held_out(val, draws[0]))
        return Mixed(Blend(mix, parts, self.reads_texts, held_out, merits=merits), val, outputs[0])

    @cached_property
    def _stacking(self) -> Stacking:
        target, truth = self.target, self.train.targets
        return Stacking(target, target.prior_output(truth), target.unit(truth))

    @cached_property
    def _usual_length(self) -> float:
        return max(float(np.quantile(lengths_of(self.train, self.reads_texts), 0.25)), 1.0)

    @property
    def _parts(self) -> dict[str, Part]:
        return {name: ridge.part for name, ridge in self.ridges.items()}

    @property
    def _prior_counts(self) -> list[float]:
        return [ridge.part.prior_count for ridge in self.ridges.values()]

    def _beside(self, network: np.ndarray, parts: Mapping[str, Part], bags: BagSet) -> np.ndarray:
        """The frozen network, which alone reads a selection here, makes that selection itself."""
        return side_by_side(network, parts, bags, np.ones(len(bags.rows), dtype=bool))

    def _held_out(
        self, bags: BagSet, outputs: np.ndarray, origins: np.ndarray | None = None
    ) -> HeldOut:
        origins = np.arange(len(bags)) if origins is None else origins
        return HeldOut(outputs, lengths_of(bags, self.reads_texts), bags.targets, origins)

    def _of_training_bags(self, network: np.ndarray) -> HeldOut:
        outputs = np.hstack([network, *(ridge.held_out for ridge in self.ridges.values())])
        return self._held_out(self.train, outputs)

    def _cut_short(self, bags: BagSet, read: OfTrainingBags) -> list[HeldOut]:
        embeds = any(ridge.part.reads_selection for ridge in self.ridges.values())
        most = MOST_TO_CUT_AND_EMBED if embeds else MOST_BAGS_TO_CUT
        chosen = np.random.default_rng(0).permutation(len(bags))[:most]
        cuts = [bags.subset(chosen).cut(size, seed=0) for size in CUT_SIZES if self.calibrates]
        return [self._held_out(cut, read(cut.in_passages, chosen), chosen) for cut in cuts]
