"""Fitting the blend. It learns only from outputs that did not use their own bag's label."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from lightning_mil.alerts.alarm import Alarm, AlertGoal
from lightning_mil.bags import BagSet
from lightning_mil.blend.conformal import ranked_errors
from lightning_mil.blend.controls import fit_controls
from lightning_mil.blend.linear import VIEWS, Described, Fitted, describe, fit_part
from lightning_mil.blend.module import Blend, Mix
from lightning_mil.blend.stacking import Belief, Likelihood, shift_for_macro_f1
from lightning_mil.schema import Schema
from lightning_mil.targets import Known, Target

log = logging.getLogger(__name__)
BlendPart = Literal["words", "characters", "features", "reader", "calibration"]
UnseenReader = Callable[[BagSet, np.ndarray], np.ndarray]
CUT_SIZES = (1, 3, 10)
MOST_BAGS_TO_CUT = 300
MOST_TO_CUT_AND_READ = 100  # their random texts go through the transformer
VALIDATION_FOLDS = 5
TUNED_AND_FROZEN = (Belief(0.3, 0.5), Belief(0.7, 0.5))
# With few labels, terms are the surest guide. With many, the data outweighs this.
VOTES = {
    "network": 1.0,
    "words": 3.0,
    "characters": 3.0,
    "features": 0.5,
    "kernel": 1.0,
    "reader": 1.0,
}


class Network(NamedTuple):
    """The trained network, as far as the blend needs it."""

    read: Callable[[BagSet], np.ndarray]  # to ``(draws, bags, outputs)``
    # If it has members: reads bags cut from these training bags, each by one that never saw it.
    read_unseen: UnseenReader | None
    select_unseen: UnseenReader | None = None  # in the same way, which instances it selects
    read_tuned: Callable[[BagSet], np.ndarray] | None = None  # a rival that saw every training bag


@dataclass(frozen=True)
class Opinions:
    """What the network and the parts say of some bags, side by side."""

    outputs: np.ndarray
    amounts: np.ndarray
    truth: np.ndarray
    origins: np.ndarray  # the bags that these are, or were cut from

    def of(self, bags: np.ndarray) -> "Opinions":
        """Only those whose origin is marked True."""
        return Opinions(*(values[bags[self.origins]] for values in vars(self).values()))


def describe_parts(
    wanted: Collection[BlendPart], schema: Schema, train: BagSet, features_saw_labels: bool
) -> dict[str, Described]:
    """What the linear parts of all targets learn from."""
    names = {"kernel" if part == "features" and not schema.encoder else part for part in wanted} - {
        "reader"
    }
    if features_saw_labels and "features" in names:
        log.info("The encoder was trained on these labels, so its features stay out of the blend")
        names.remove("features")
    return {name: found for name in VIEWS if name in names and (found := describe(name, train))}


def fit_blend(
    wanted: Collection[BlendPart],
    parts: dict[str, Described],
    schema: Schema,
    known: Known,
    val: BagSet,
    network: Network,
    alert: AlertGoal | None = None,
) -> Blend:
    """With members, on all training bags. Otherwise validation must say what the network adds."""
    target, blend, train = schema.target, Blend(), known.bags
    if wanted:
        fitted = {name: fit_part(described, known, target) for name, described in parts.items()}
        if "reader" in wanted and network.select_unseen:
            fitted["reader"] = _fit_reader(train, target, network.select_unseen)
        blend.parts = {name: each.part for name, each in fitted.items()}
        blend.reads_texts = bool(schema.encoder or {"words", "characters"} & fitted.keys())
        usual = max(float(np.quantile(blend.amounts(train), 0.25)), 1.0)
        weigher = _Weigher(target, target.resting(train.targets), target.unit(train.targets), usual)
        fitting = _Fitting(blend, fitted, weigher, CUT_SIZES if "calibration" in wanted else ())
        if network.read_unseen:
            unseen, outputs = train, fitting.on_training_bags(train, network.read_unseen)
            if alert:
                opinions = fitting.text_opinions(train, val, network.read_unseen)
                blend.alarm = Alarm.fit(alert, target, opinions, train)
        else:
            unseen, outputs = val, fitting.on_validation_bags(train, val, network.read)
        if network.read_tuned:
            unseen, outputs = val, fitting.with_tuned(val, network.read, network.read_tuned)
    else:
        unseen, outputs = val, network.read(val)[0]
    held_out = {"language": outputs}
    if train.covariates:
        blend.controls, held_out["both"] = fit_controls(target, train, unseen, outputs)
    if not target.labels:
        blend.errors = {name: ranked_errors(unseen, each) for name, each in held_out.items()}
    return blend


def _fit_reader(train: BagSet, target: Target, select: UnseenReader) -> Fitted:
    """From selections by members that never saw their bags, which are no better than new bags'."""
    selected = train.keep(select(train, places := np.arange(len(train))))
    described = describe("reader", selected)
    assert described is not None
    return fit_part(described, Known(places, selected), target)._replace(select=select)


@dataclass(frozen=True)
class _Fitting:
    """The two ways to give a blend its mix. Each returns the held-out outputs of its bags."""

    blend: Blend
    fitted: dict[str, Fitted]
    weigher: "_Weigher"
    cut_sizes: tuple[int, ...]

    def on_training_bags(self, train: BagSet, read_unseen: UnseenReader) -> np.ndarray:
        readers = [read_unseen, *(each.read_unseen for each in self.fitted.values())]
        whole = self._held_out(train, read_unseen(train, np.arange(len(train))))
        short = self._cut_short(train, lambda *cut: np.hstack([read(*cut) for read in readers]))
        mix = self.weigher.stacked(whole, ["network", *self.fitted])
        self.blend.mix = self.weigher.calibrated(mix, [whole], short)
        return self.blend.mix(whole.outputs, whole.amounts)

    def text_opinions(self, train: BagSet, val: BagSet, read_unseen: UnseenReader) -> np.ndarray:
        """As ``Blend.text_opinions``, each by what left the text's bag out.

        A ridge on all training bags is bolder than one on some. Validation shows by how much,
        without its labels. Otherwise a threshold would let more false alarms through than planned.
        """

        def as_if_whole(fitted: Fitted) -> np.ndarray:
            held_out = train.text_by_text(fitted.read_unseen)
            if len(val.rows) < 2:
                return held_out
            whole = val.text_by_text(lambda texts, _: fitted.part.outputs(texts))
            some = val.text_by_text(
                lambda texts, bags: fitted.read_unseen(texts, bags % len(train))
            )
            boldness = np.sqrt(whole.var(0).sum() / (some.var(0).sum() + 1e-24))
            return np.asarray(whole.mean(0) + boldness * (held_out - some.mean(0)))

        parts = (as_if_whole(each) for name, each in self.fitted.items() if name != "reader")
        return np.hstack([train.text_by_text(read_unseen), *parts])

    def on_validation_bags(
        self, train: BagSet, val: BagSet, read: Callable[[BagSet], np.ndarray]
    ) -> np.ndarray:
        blend, weigher = self.blend, self.weigher
        draws = blend.opinions(val, network := read(val))
        whole = Opinions(draws[0], blend.amounts(val), val.targets, np.arange(len(val)))
        short = self._cut_short(val, lambda cut, _: blend.opinions(cut, read(cut)[0]))
        # Of the training bags, the network can honestly say only what it says on average.
        trained = self._held_out(train, np.tile(network[0].mean(0), (len(train), 1)))
        of_parts = weigher.stacked(trained, [*self.fitted])

        def mix_from(bags: np.ndarray) -> Mix:
            mix = weigher.with_network(of_parts, whole.of(bags))
            known = [whole.of(bags), *([trained] if self.fitted else [])]
            return weigher.calibrated(mix, known, [cut.of(bags) for cut in short])

        return self._validated(val, draws, mix_from, of_parts)

    def with_tuned(
        self,
        val: BagSet,
        read: Callable[[BagSet], np.ndarray],
        read_tuned: Callable[[BagSet], np.ndarray],
    ) -> np.ndarray:
        """Weigh a fine-tuned network against the whole frozen model."""
        blend, weigher, n = self.blend, self.weigher, self.weigher.target.n_outputs
        assert blend.mix is not None
        frozen = replace(blend.mix, matrix=np.vstack([np.zeros((n, n)), blend.mix.matrix]))
        draws = np.concatenate([read_tuned(val), blend.opinions(val, read(val))], -1)
        whole = Opinions(draws[0], blend.amounts(val), val.targets, np.arange(len(val)))

        def mix_from(bags: np.ndarray) -> Mix:
            mix = weigher.with_network(frozen, whole.of(bags), TUNED_AND_FROZEN)
            return replace(frozen, matrix=mix.matrix, bias=mix.bias)

        held_out = self._validated(val, draws, mix_from, frozen)
        tuned, members, parts = np.split(blend.mix.matrix, [n, 2 * n])
        blend.networks = {"tuned": tuned, "frozen": members}
        blend.mix = replace(blend.mix, matrix=np.vstack([np.eye(n), parts]))
        return held_out

    def _validated(
        self, val: BagSet, draws: np.ndarray, mix_from: Callable[[np.ndarray], Mix], without: Mix
    ) -> np.ndarray:
        """So that val/* is honest, each validation bag is also read by a mix that left it out."""
        blend, amounts = self.blend, self.blend.amounts(val)
        blend.mix = mix_from(np.ones(len(val), dtype=bool))
        folds = val.folds(self.weigher.target.strata(val.targets), VALIDATION_FOLDS, seed=0)
        held_out = np.zeros_like(without(draws, amounts))
        for fold in np.unique(folds):
            mix = mix_from(folds != fold) if (folds != fold).any() else without
            held_out[:, folds == fold] = mix(draws, amounts)[:, folds == fold]
        order = val.bag_keys.argsort()
        blend.held_out = {"keys": val.bag_keys[order], "outputs": held_out[:, order]}
        return np.asarray(held_out[0])

    def _held_out(self, train: BagSet, network: np.ndarray) -> Opinions:
        outputs = np.hstack([network, *(each.held_out for each in self.fitted.values())])
        return Opinions(outputs, self.blend.amounts(train), train.targets, np.arange(len(train)))

    def _cut_short(self, bags: BagSet, read: UnseenReader) -> list[Opinions]:
        most = MOST_TO_CUT_AND_READ if "reader" in self.fitted else MOST_BAGS_TO_CUT
        chosen = np.random.default_rng(0).permutation(len(bags))[:most]
        cuts = [bags.subset(chosen).cut(size, seed=0) for size in self.cut_sizes]
        return [Opinions(read(c, chosen), self.blend.amounts(c), c.targets, chosen) for c in cuts]


@dataclass(frozen=True)
class _Weigher(Likelihood):
    usual_amount: float

    def stacked(self, opinions: Opinions, names: list[str]) -> Mix:
        """Weigh the last of the opinions, which have these names, against each other."""
        n_outputs, outputs = len(self.resting), opinions.outputs
        matrix = np.zeros((outputs.shape[1], n_outputs))
        if not names:
            return Mix(matrix, np.zeros(n_outputs), self.resting)
        centre = (used := outputs[:, -len(names) * n_outputs :]).mean(0)
        evidence = [self.target.centred(part) for part in np.hsplit(used - centre, len(names))]
        votes = np.array([VOTES[name] for name in names])
        weights, bias = self.share_out(evidence, votes, opinions.truth)
        own = np.kron(weights[:, None], np.eye(n_outputs))
        if n_outputs > 2:
            mixing, shift = self.mix(
                np.hstack(evidence), np.hstack(evidence) @ own + bias, opinions.truth
            )
            own, bias = own + mixing, bias + shift
        centring = np.kron(np.eye(len(evidence)), self.target.centred(np.eye(n_outputs)))
        matrix[-len(own) :] = own = centring @ own
        return Mix(matrix, bias - centre @ own, self.resting)

    def with_network(self, of_parts: Mix, val: Opinions, beliefs: Sequence[Belief] = ()) -> Mix:
        """Add the network to the linear parts, as far as these validation bags bear it out."""
        n_outputs = len(self.resting)
        outputs = val.outputs[:, :n_outputs]
        centred = self.target.centred(outputs - (centre := outputs.mean(0)))
        (scale,), offset = self.stack([centred], [self.vague(centred)], val.truth, 3.0)
        trust, linear_trust, bias = 1.0, 0.0, np.zeros(n_outputs)
        if of_parts.matrix.any():
            evidence = [scale * centred + offset, val.outputs @ of_parts.matrix + of_parts.bias]
            # These bags also chose the epoch, and the fewer they are, the more they flatter it.
            doubt = Belief(0.0, 0.8 * len(outputs) / (len(outputs) + 60))
            beliefs = beliefs or [doubt, Belief(1.0, 0.3)]
            (trust, linear_trust), bias = self.stack(evidence, beliefs, val.truth, 0.2)
        matrix = linear_trust * of_parts.matrix
        matrix[:n_outputs] = own = trust * scale * self.target.centred(np.eye(n_outputs))
        return Mix(
            matrix,
            linear_trust * of_parts.bias + bias + trust * offset - centre @ own,
            self.resting,
        )

    def calibrated(self, mix: Mix, whole: list[Opinions], short: list[Opinions]) -> Mix:
        """Add the caution that best explains bags which were cut short, and the thresholds."""
        if short:
            # Platt's smoothing: 20 right answers are no proof of being right 999 times in 1,000.
            noise = 2 / (len(short[0].truth) + 4)
            cautions = np.arange(self.target.least_caution, 2.01, 0.05).tolist()
            mix = min(
                (replace(mix, usual_amount=self.usual_amount, caution=c) for c in cautions),
                key=lambda tried: sum(
                    self.target.surprise(tried(cut.outputs, cut.amounts), cut.truth, noise)
                    for cut in short
                ),
            )
        outputs = np.vstack([mix(bags.outputs, bags.amounts) for bags in whole])
        return replace(mix, base=mix.base + shift_for_macro_f1(outputs))
