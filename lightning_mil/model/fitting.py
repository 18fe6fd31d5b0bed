"""Giving each target's trained network its blend."""

import logging
from collections.abc import Mapping, Sequence

from lightning_mil.alerts.goal import AlertGoal
from lightning_mil.bags import BagSet
from lightning_mil.blend.fitting import BlendPart, Networks, fit_blend
from lightning_mil.blend.linear import CrossFitted, inputs_for
from lightning_mil.errors import InputError
from lightning_mil.model.bag_model import BagModel
from lightning_mil.model.network import Network
from lightning_mil.nn.classifier import evaluating
from lightning_mil.text.tfidf import Vocabulary

log = logging.getLogger(__name__)
NO_READER = (
    "The blend's reader needs texts, --data.static true, and 2 or more members that have not been "
    "trained before. --config methods/skim has these."
)
NO_ALERTS = (
    "Alerts need one target, and a ReinforcedMIL with a blend and 2 or more members that have not "
    "been trained before, as in default, rl, static and skim."
)


def fit_blends(
    model: BagModel,
    wanted: Sequence[BlendPart],
    alert: AlertGoal | None,
    train: BagSet,
    val: BagSet,
    features_saw_labels: bool,
    given: Mapping[str, CrossFitted],
) -> None:
    if wanted:
        log.info("Fitting the blend: %s", ", ".join(wanted))
    elif not train.covariates and all(target.labels for target in model.targets):
        return
    has_encoder = model.schema.encoder is not None
    names = {*wanted}
    if features_saw_labels and has_encoder and "features" in names:
        log.info("The encoder was trained on these labels, so its features stay out of the blend")
        names.remove("features")
    inputs = inputs_for(names, train, has_encoder)
    reads_texts = has_encoder or any(isinstance(own.view, Vocabulary) for own in inputs.values())
    has_leaked = features_saw_labels or model.provenance.inherited.among(train) > 0
    sides = zip(model, model.targets.labelled(train), model.targets.labelled(val), strict=True)
    with evaluating(model):
        for own, trained, (_, validated) in sides:
            networks = Networks(own.active.draws)
            if wanted and not has_leaked:
                networks = _cross_fitted(own.active, trained.bags, validated or trained.bags)
            if "reader" in wanted and not (networks.out_of_fold and train.transformer_features):
                raise InputError(NO_READER)
            if alert and not networks.out_of_fold:
                raise InputError(NO_ALERTS)
            own.blend = fit_blend(
                wanted, inputs, own.target, trained, validated, networks, reads_texts, alert, given
            )


def _cross_fitted(network: Network, train: BagSet, val: BagSet) -> Networks:
    out_of_fold = (network.frozen_rival or network).out_of_fold(train, val)
    return Networks(network.draws, out_of_fold, network.frozen_rival if out_of_fold else None)
