"""Fitting the parts that a task names, and each target's blend."""

import logging
from collections.abc import Mapping, Sequence
from typing import Literal

from lightning_mil.alerts.goal import AlertGoal
from lightning_mil.alerts.sample import Sample
from lightning_mil.bags import BagSet
from lightning_mil.blend.fitting import Networks, fit_blend
from lightning_mil.blend.linear import fit_on_selection, fit_part, inputs_for
from lightning_mil.blend.part import CrossFitted
from lightning_mil.blend.witnesses import fit_witnesses
from lightning_mil.errors import InputError
from lightning_mil.model.bag_model import BagModel
from lightning_mil.model.network import Network
from lightning_mil.nn.classifier import evaluating
from lightning_mil.text.terms.tfidf import Vocabulary
from lightning_mil.verdicts.part import VERDICTS

log = logging.getLogger(__name__)
BlendPart = Literal["words", "characters", "features", "witnesses", "reader", "calibration"]
OF_FEATURES = {"features", "witnesses"}
NO_READER = (
    "The blend's reader needs texts, --data.static true, and 2 or more members that have not been "
    "trained before. --config methods/skim has these."
)
NO_ALERTS = (
    "Alerts need a ReinforcedMIL with a blend and 2 or more members that have not been trained "
    "before, as in default, rl, static and skim."
)


def fit_blends(
    model: BagModel,
    part_names: Sequence[BlendPart],
    goals: Mapping[str, AlertGoal],
    train: BagSet,
    val: BagSet,
    features_saw_labels: bool,
    given: Mapping[str, CrossFitted],
    samples: Mapping[str, Sample],
) -> None:
    """``given`` has, by target, the part that has learned from verdicts."""
    if part_names:
        log.info("Fitting the blend: %s", ", ".join(part_names))
    elif not train.covariates and all(target.labels for target in model.targets):
        return
    has_encoder = model.schema.encoder is not None
    names = {*part_names}
    if features_saw_labels and has_encoder and names & OF_FEATURES:
        log.info("The encoder was trained on these labels, so its features stay out of the blend")
        names -= OF_FEATURES
    inputs = inputs_for(names, train, has_encoder)
    reads_texts = has_encoder or any(isinstance(each.view, Vocabulary) for each in inputs.values())
    has_leaked = features_saw_labels or model.provenance.inherited.among(train) > 0
    sides = zip(model, model.targets.labelled(train), model.targets.labelled(val), strict=True)
    with evaluating(model):
        for target_model, trained, (_, validated) in sides:
            target, network, networks = target_model.target, target_model.active, None
            if network and part_names and not has_leaked:
                networks = _cross_fitted(network, trained.bags, validated or trained.bags)
            elif network:
                networks = Networks(network.draws)
            parts = {name: fit_part(each, trained, target) for name, each in inputs.items()}
            passages = trained.bags.in_passages
            if "reader" in part_names:
                if not (networks and networks.out_of_fold and train.transformer_features):
                    raise InputError(NO_READER)
                selected = networks.out_of_fold.selected
                parts["reader"] = fit_on_selection(passages, target, selected)
            if "witnesses" in names and (witnesses := fit_witnesses(passages, target, has_encoder)):
                parts["witnesses"] = witnesses
            alert = goals.get(target.name)
            if of_verdicts := given.get(target.name):
                parts[VERDICTS] = of_verdicts
            if alert and networks and not networks.out_of_fold:
                raise InputError(NO_ALERTS)
            sides_and_options = (
                trained.bags,
                validated,
                reads_texts,
                "calibration" in names,
                alert,
                samples.get(target.name),
            )
            target_model.blend = fit_blend(parts, networks, target, *sides_and_options)


def _cross_fitted(network: Network, train: BagSet, val: BagSet) -> Networks:
    out_of_fold = (network.frozen_rival or network).out_of_fold(train, val)
    return Networks(network.draws, out_of_fold, network.frozen_rival if out_of_fold else None)
