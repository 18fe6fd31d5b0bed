"""How a bag's scores become its prediction: the cut-off, and a sum that ends in the decision."""

import numpy as np
from scipy.special import expit, logit

from lightning_mil.evidence.scores import Evidence
from lightning_mil.model.target_model import TargetModel
from lightning_mil.tables.notices import shorten
from lightning_mil.targets import Classes, Target

MOST_FACTORS = 30


def cut_off(shift: np.ndarray, label: int, shifted: float = 0.5) -> float:
    """The probability of one of two classes that the decision shift turns into ``shifted``."""
    return float(expit(logit(shifted) + shift[1 - label] - shift[label]))


def _favoured(shift: np.ndarray) -> int:
    """Of two classes, the one whose cut-off is at most a half. It is usually the rarer."""
    return int(shift[1] >= shift[0])


def decision_rule(target: Target, shift: np.ndarray, neutral_band: float = 0.0) -> str:
    """In words, for classes."""
    assert isinstance(target, Classes)
    labels, start = [shorten(label, 80) for label in target.labels], f"A bag's {target.name} is"
    if len(labels) == 2:
        favoured = _favoured(shift)
        low, high = (
            f"{cut_off(shift, favoured, 0.5 + end):.3g}" for end in (-neutral_band, neutral_band)
        )
        rule = f"{start} predicted as {labels[favoured]} if the probability of that is above "
        other = labels[1 - favoured]
        if neutral_band:
            return f"{rule}{high}, as {other} below {low}, and as {target.undecided} between."
        return f"{rule}the cut-off of {high}, and otherwise as {other}."
    rule = f"{start} predicted as the class with the highest probability"
    if np.ptp(shift):
        factors = zip(labels[:MOST_FACTORS], np.exp(shift - shift.min()), strict=False)
        rule += ", after each is multiplied by its cut-off factor: "
        rule += "; ".join(f"{label} {factor:.3g}" for label, factor in factors)
        rule += "; and so on" * (len(labels) > MOST_FACTORS)
    if neutral_band:
        lead = f"{2 * neutral_band:.3g} of the sum over all classes"
        rule += f". It is {target.undecided} if that class leads the next by under {lead}"
    return f"{rule}."


def decision_terms(model: TargetModel, evidence: Evidence) -> dict[str, np.ndarray]:
    """``(bags, outputs)`` by name, the texts' first. They add up to the predicted number, or to
    a total for each class, of which the predicted one has the largest.
    """
    target, outputs = model.target, evidence.outputs[0]
    language = target.centred(evidence.output.of_language[0].numpy())
    mean = model.mean_target
    terms = {"Texts": (texts := evidence.bags.sums(evidence.signed))}
    if not target.labels:
        terms["Mean of the training bags"] = np.full_like(outputs, mean)
    if not np.allclose(language, mean + texts, atol=1e-4 * np.abs(texts).max()):
        rest = "Base rate, and what texts do only together"
        terms["From probability to logit" if evidence.is_exact else rest] = language - mean - texts
    if evidence.output.is_controlled and model.blend.controls:
        weight = float(model.blend.controls.joint.language_weight)
        reweighted = f"Texts count {weight:.2f} times beside the covariates"
        terms[reweighted] = (weight - 1) * (language - mean)
        terms["Covariates"] = target.centred(outputs) - sum(terms.values())
    if target.labels:
        name = "Cut-off factor"
        if len(target.labels) == 2:
            favoured = _favoured(evidence.shift)
            name = f"Cut-off of {cut_off(evidence.shift, favoured):.3g} for "
            name += shorten(target.labels[favoured], 80)
        terms[name] = np.broadcast_to(target.centred(evidence.shift), outputs.shape)
    return terms
