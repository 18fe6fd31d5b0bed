"""``report.html`` of a model on some bags: one page that works offline."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import softmax

from lightning_mil.alerts.report import streams_data
from lightning_mil.corpus.corpus import Corpus
from lightning_mil.evaluation.comparison import breakdown, subgroup_columns
from lightning_mil.evaluation.intervals import ScoredBags
from lightning_mil.evidence.cautions import nothing_selected
from lightning_mil.evidence.decisions import cut_off, decision_rule
from lightning_mil.evidence.faithfulness import SIZES, faithfulness
from lightning_mil.evidence.scores import Evidence
from lightning_mil.model.bag_model import BagModel
from lightning_mil.model.target_model import TargetModel
from lightning_mil.reports import figures
from lightning_mil.reports.browser import BUDGET, browser_data, shown_scores
from lightning_mil.reports.conclusion import conclusion
from lightning_mil.reports.page import MOST_CLASSES, confusion_of, write_page
from lightning_mil.tables.notices import NOTICE, shorten
from lightning_mil.verdicts.codebook import ONLY_CODE, Codebook
from lightning_mil.verdicts.summary import AT_CHANCE, Summary

STRONGEST_TEXTS, STRONGEST_WORDS = 5, 20
BAGS_TO_MAP = range(8, 501)
STAGES = {"pretrain": "In pretraining. ", "convnet": "While the ConvNet trained. "}
# The series of each figure of training, its axis, and what it shows.
CURVES = (
    (
        {"train/loss": "training bags", "val/loss": "validation bags"},
        "Loss (lower is better)",
        "How wrong the network is after each pass over the training bags, an epoch. If the orange "
        "line rises while the blue one falls, it is learning the training bags by heart.",
    ),
    (
        {"val/score": "validation bags"},
        "Validation score",
        "The score on bags that were held out to choose the epoch. Higher is better.",
    ),
    (
        {"train/reward": "reward", "train/entropy": "spread of its picks"},
        "Learning to select",
        "The blue line rises as the selected texts make the true label likelier. The orange line "
        "falls as the model grows surer of which texts to select.",
    ),
)


class TestedEvidence(NamedTuple):
    """One target's evidence on a corpus's bags, and the tests of that evidence."""

    model: TargetModel
    corpus: Corpus
    evidence: Evidence
    tests: dict[str, Any]
    subgroups: pd.DataFrame | None  # None without labels


def check_evidence(
    bag_model: BagModel, corpus: Corpus, evidence: Sequence[Evidence], labelled: bool
) -> list[TestedEvidence]:
    """With labels, each target is examined on the bags that have its own."""
    if not labelled:
        return [
            TestedEvidence(model, corpus, each, faithfulness(model, corpus, each, False), None)
            for model, each in zip(bag_model, evidence, strict=True)
        ]
    examined, parts = [], bag_model.targets.labelled(evidence[0].bags)
    for model, whole, known in zip(bag_model, evidence, parts, strict=True):
        if len(known.bags):
            part = corpus if len(known.bags) == len(corpus) else corpus.subset(known.places)
            kept, bags = whole.for_labelled(known), known.bags
            tested = ScoredBags(kept.shifted, bags.targets, bags.groups)
            columns, alarm = subgroup_columns(part.bags, bags), model.blend.alarm
            subgroups = breakdown(model.target, tested, bags, columns, alarm.label if alarm else -1)
            tests = faithfulness(model, part, kept, True)
            examined.append(TestedEvidence(model, part, kept, tests, subgroups))
    return examined


def write_report(
    path: Path,
    bag_model: BagModel,
    record: Mapping[str, Any],
    examined: Sequence[TestedEvidence],
    metrics: Mapping[str, float],
    group_effects: pd.DataFrame | None,
    cautions: Sequence[str],
    is_new: bool,
    hide_text: bool,
) -> None:
    """``metrics`` are of these very bags, if they have labels. ``is_new`` if they are no run's."""
    first = examined[0]
    notices = [note for note in first.corpus.notes if note.startswith(NOTICE)]
    flags = first.subgroups is None and not bag_model.provenance.has_labels
    section_of = _flagged_people if flags else partial(_section, metrics=metrics)
    is_flagged = (
        np.any([each.evidence.shifted[0].argmax(1) for each in examined], 0) if flags else []
    )
    page = {
        "record": record,
        "at_chance": AT_CHANCE,
        "n_flagged": int(np.sum(is_flagged)),
        "is_new": is_new,
        "warnings": [*cautions, *notices],
        "nothing_selected": not flags
        and nothing_selected(first.model.selection_size, first.evidence.bags),
        "hide_text": hide_text,
        "curves": _curves(record.get("history", {})),
        "sections": [
            section_of(bag_model, record, each, hide_text)
            | {"group_effects": _largest_effects(each.model, group_effects)}
            for each in examined
        ],
    }
    write_page(path, "verdicts.html" if flags else "report.html", page)


def _flagged_people(
    bag_model: BagModel, record: Mapping[str, Any], examined: TestedEvidence, hide_text: bool
) -> dict[str, Any]:
    """The section of one code, for a moderator."""
    model, corpus, evidence, _, _ = examined
    codebook = Codebook.from_description(bag_model.config.options["description"])
    code = model.target.name if codebook.is_named else ONLY_CODE
    budget = BUDGET // len(bag_model.targets)
    summary = Summary(Summary(record.get("metrics", {})).by_code.get(code, {}))
    return {
        "target": model.target,
        "n_bags": len(corpus),
        "sought": codebook.wording(code),
        "remarks": [*(figure.sentence for figure in summary.figures), *summary.remarks],
        "cut_off": cut_off(evidence.shift, 1),
        "scores": {},
        "alerts": streams_data(model, corpus, evidence.bags, False, hide_text),
        "browser": browser_data(model, corpus, evidence, False, hide_text, budget, flags=True),
    }


def _section(
    bag_model: BagModel,
    record: Mapping[str, Any],
    examined: TestedEvidence,
    hide_text: bool,
    metrics: Mapping[str, float],
) -> dict[str, Any]:
    model, corpus, evidence, tests, subgroups = examined
    target, labelled, n_targets = model.target, subgroups is not None, len(bag_model.targets)
    scores, earlier = (
        bag_model.targets.unkeyed(target, m, "test") for m in (metrics, record.get("metrics", {}))
    )
    concluded = conclusion(target, scores or earlier) if scores or earlier else None
    bags, has_maps = evidence.bags, n_targets == 1 and model.network  # maps are slow
    return {
        "target": target,
        "n_bags": len(corpus),
        "n_people": None if bags.people is None else len(set(bags.people)),
        "scores": scores,
        "conclusion": concluded if scores else None,
        "doubt": concluded and concluded.doubt,
        "has_covariates": evidence.output.language is not None,
        "rule": decision_rule(target, evidence.shift) if target.labels else None,
        "tests": tests,
        "parts": bag_model.for_target(target.name).parts().dropna().to_dict("records"),
        "alerts": streams_data(model, corpus, bags, labelled, hide_text),
        "is_skimmed": evidence.is_skimmed,
        "deletion": _deletion(tests, bool(target.labels), bags.sizes),
        "strongest": [] if hide_text else _strongest(model, corpus, evidence),
        "maps": _maps(model, evidence, labelled) if has_maps else {},
        "map_key": figures.map_key(target.labels[:MOST_CLASSES]),
        "browser": browser_data(model, corpus, evidence, labelled, hide_text, BUDGET // n_targets),
        "checks": _against_labels(model, evidence) if labelled else None,
        "subgroups": [] if subgroups is None else subgroups.to_dict("records"),
    }


def _against_labels(model: TargetModel, evidence: Evidence) -> dict[str, Any]:
    bags, outputs, sizes = evidence.bags, evidence.shifted, evidence.bags.sizes
    tested, quartiles = ScoredBags(outputs, bags.targets, bags.groups), [0.25, 0.5, 0.75]
    quarters = pd.Series(sizes).groupby(np.quantile(sizes, quartiles).searchsorted(sizes))
    ends = zip(quarters.transform("min"), quarters.transform("max"), strict=True)
    ranges = np.array([" to ".join(map(str, dict.fromkeys(pair))) for pair in ends], dtype=object)
    by_size = breakdown(model.target, tested, bags, {"Texts in the bag": ranges}, positive=None)
    checks = {
        "by_size": sorted(
            by_size.to_dict("records"), key=lambda row: int(row["subgroup"].split()[0])
        )
    }
    if not model.target.labels:
        drawn = figures.predicted_against_true(outputs[0, :, 0], bags.targets)
        return checks | {"fit": figures.inline(drawn)}
    right = (decided := outputs[0].argmax(1)) == bags.targets
    confidence = softmax(evidence.outputs[0], 1)[np.arange(len(bags)), decided]
    return checks | {
        "confusion": confusion_of(model.target, tested),
        "calibration": figures.inline(figures.calibration(confidence, right)),
    }


def _largest_effects(model: TargetModel, effects: pd.DataFrame | None) -> list[Any]:
    """Each term's on the class of the alerts, the second of two, or else the one that it raises."""
    if effects is None:
        return []
    labels, alarm = model.target.labels, model.blend.alarm
    effects = effects[effects["target"] == model.target.name]
    if alarm or len(labels) == 2:
        effects = effects[effects["label"] == labels[alarm.label if alarm else 1]]
    largest_first = effects.sort_values("change", ascending=False, kind="stable")
    return list(largest_first.drop_duplicates("term").to_dict("records"))


def _curves(history: Mapping[str, list[dict[str, float]]]) -> list[dict[str, str]]:
    curves = []
    for stage, epochs in history.items():
        table = pd.DataFrame(epochs)
        for names, axis, caption in CURVES:
            series = {
                name: (table["epoch"].tolist(), table[key].tolist())
                for key, name in names.items()
                if key in table
            }
            if series:
                image = figures.inline(figures.lines(series, "Epoch", axis))
                curves.append({"caption": STAGES.get(stage, "") + caption, "image": image})
    return curves


def _deletion(tests: dict[str, Any], has_classes: bool, sizes: np.ndarray) -> dict[str, Any]:
    """The figures, and a number of texts that most bags can lose. Nothing if none has two."""
    if not (possible := [size for size in SIZES if size < sizes.max()]):
        return {}
    n_deleted = max(size for size in SIZES if size == 1 or size <= min(5, np.median(sizes) / 2))
    images: dict[str, Any] = {"size": n_deleted, "n_smaller": int((sizes <= n_deleted).sum())}
    for action, x, measure, y in (
        ("deleting", "Texts deleted, at most", "probability", "Probability of the answer"),
        ("keeping", "Texts kept, at most", "flipped", "Share of answers that change"),
    ):
        if not has_classes:
            measure, y = "mean_change", "Mean change in the prediction"
        start = {0: tests["whole"]} if action == "deleting" else {}
        series = {}
        for order in ("top", "random"):
            effects = start | {size: tests[f"{action}_{order}"][str(size)] for size in possible}
            series[f"{order} texts"] = (list(effects), [e[measure] for e in effects.values()])
        images[action] = figures.inline(figures.lines(series, x, y))
    return images


def _strongest(model: TargetModel, corpus: Corpus, evidence: Evidence) -> list[dict[str, Any]]:
    if corpus.texts is None:
        return []
    labels = model.target.labels
    names = labels[:MOST_CLASSES] or ["a high value", "a low value"]
    directions = np.eye(len(labels)) if labels else np.array([[1.0], [-1.0]])
    shown, owners = shown_scores(evidence), evidence.bags.owners
    words, effects = model.word_effects(evidence.bags)
    strongest = []
    for place, (name, direction) in enumerate(zip(names, directions, strict=False)):
        scores = evidence.signed @ direction
        if len(directions) > 2:  # the page scores a text for its bag's prediction alone
            scores = scores * (evidence.shifted[0].argmax(1) == place)[owners]
        order = np.argsort(-scores, kind="stable")[: (scores > 0).sum()]
        best = order[~pd.Index(corpus.short_keys[order]).duplicated()][:STRONGEST_TEXTS]
        texts = [
            (shown[i], shorten(corpus.texts[i].as_py(), 280), corpus.bags["bag"].iat[owners[i]])
            for i in best
        ]
        effect = effects @ direction if words else np.zeros(0)
        best_words = np.argsort(-effect)[:STRONGEST_WORDS]
        terms = [shorten(words[i], 40) for i in best_words if effect[i] > 0]
        strongest.append({"label": name, "texts": texts, "words": terms})
    return strongest


def _maps(model: TargetModel, evidence: Evidence, labelled: bool) -> dict[str, str]:
    """A map of random texts is drawn only of bags in which those are mostly other texts."""
    chosen = np.random.default_rng(0).permutation(len(evidence.bags))
    size, sizes = model.selection_size, evidence.bags.n_passages[chosen]
    large = chosen[sizes >= 2 * size] if size else chosen[:0]
    is_compared = len(large) >= max(BAGS_TO_MAP[0], len(chosen) / 4)
    chosen = (large if is_compared else chosen)[: BAGS_TO_MAP[-1]]
    if len(chosen) not in BAGS_TO_MAP:
        return {}
    bags, outputs = evidence.bags.subset(chosen), evidence.shifted[0, chosen]
    values = bags.targets if labelled else model.target.decide(outputs)
    representations = {"the texts that it reads": evidence.output.representations.numpy()[chosen]}
    if is_compared and size:
        at_random = model.network_output(bags.in_passages.cut(size, seed=0))
        representations["as many random texts"] = at_random.representations.numpy()
    return {
        title: figures.inline(figures.bag_map(points, values, model.target.labels))
        for title, points in representations.items()
    }
