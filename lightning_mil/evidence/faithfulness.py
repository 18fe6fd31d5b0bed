"""Tests of the evidence: does the prediction really rest on the texts with the top scores?"""

from typing import Any

import numpy as np
from scipy.special import softmax
from sklearn.metrics import average_precision_score

from lightning_mil.bags import take_ranges
from lightning_mil.corpus.corpus import Corpus
from lightning_mil.evidence.scores import Evidence
from lightning_mil.model.target_model import TargetModel

SIZES = (1, 2, 5, 10)
MOST_BAGS = 500
MOST_SKIMMED = 40  # each deletion sends more texts through the transformer


def faithfulness(
    model: TargetModel, corpus: Corpus, evidence: Evidence, labelled: bool
) -> dict[str, Any]:
    """Delete, or keep only, each bag's top texts and as many random ones. One text always stays."""
    random = np.random.default_rng(0)
    most_bags = MOST_SKIMMED if evidence.is_skimmed else MOST_BAGS
    chosen = np.sort(random.permutation(len(evidence.bags))[:most_bags])
    bags, before = evidence.bags.subset(chosen), evidence.outputs[0, chosen]
    support = evidence.support[take_ranges(evidence.bags.offsets, chosen)[0]]
    orders = {"top": bags.ranks(support), "random": bags.ranks(random.random(len(support)))}
    most_deleted = bags.sizes[bags.owners] - 1
    predicted = (before + evidence.shift).argmax(1)

    def effect_of(after: np.ndarray) -> dict[str, Any]:
        if not model.target.labels:
            return {"mean_change": float(np.abs(after - before).mean())}
        flipped = (after + evidence.shift).argmax(1) != predicted
        effects: dict[str, Any] = {
            "probability": float(softmax(after, 1)[np.arange(len(after)), predicted].mean()),
            "flipped": float(flipped.mean()),
        }
        if labelled:
            effects["right_answers_flipped"] = {
                label: float(flipped[right].mean())
                for number, label in enumerate(model.target.labels)
                if (right := (predicted == number) & (bags.targets == number)).any()
            }
        return effects

    def effect(kept: np.ndarray) -> dict[str, Any]:
        return effect_of(model.read(bags.keep(kept)).outputs[0].numpy())

    results: dict[str, Any] = {"bags": len(bags), "exact_scores": evidence.is_exact}
    results["whole"] = effect_of(before)
    for name, ranks in orders.items():
        deleted = {str(k): effect(ranks >= np.minimum(k, most_deleted)) for k in SIZES}
        results[f"deleting_{name}"] = deleted
        results[f"keeping_{name}"] = {str(k): effect(ranks < k) for k in SIZES}
    witnesses = corpus.instances["witness"].to_numpy() if "witness" in corpus.instances else None
    if labelled and witnesses is not None and witnesses.any():
        results["witnesses"] = _witness_scores(witnesses, evidence)
    return results


def _witness_scores(witnesses: np.ndarray, evidence: Evidence) -> dict[str, float]:
    """Rank all texts of all bags by their score for the class that the witnesses carry."""
    carried = 0
    if evidence.scores.shape[1] > 1:
        carried = int(np.bincount(evidence.bags.targets[evidence.bags.owners[witnesses]]).argmax())
    return {
        "recall": float(evidence.selected[witnesses].mean()),
        "recall_by_chance": float(evidence.selected.mean()),
        "average_precision": float(average_precision_score(witnesses, evidence.signed[:, carried])),
        "average_precision_by_chance": float(witnesses.mean()),
    }
