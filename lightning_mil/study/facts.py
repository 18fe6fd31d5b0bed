"""The facts of a study's methods section, each taken from what was run."""

import re
from collections import Counter
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from lightning_mil.corpus.corpus import Corpus
from lightning_mil.data.view import DataView
from lightning_mil.evaluation.bootstrap import RESAMPLES
from lightning_mil.evidence.decisions import cut_off
from lightning_mil.recipes.recipe import Recipe
from lightning_mil.runs.cells import SplitResult
from lightning_mil.study import findings, splitting
from lightning_mil.study.language import Language
from lightning_mil.study.questions import Questions
from lightning_mil.tables.labels import is_labelled
from lightning_mil.tables.notices import NOTICE
from lightning_mil.tables.outcomes import Outcome
from lightning_mil.targets import Target

# The answers that ``classes`` excludes are counted with their outcome.
EXCLUSION = re.compile(r"(?!bags whose )(.*?),? (?:left out|dropped)(?: \(first: .*\))?")
# These notes count blanks together with the answers that a setting left out.
UNUSABLE = re.compile(r"without (?:a|the) (label|covariate)")
LINKED = "linked to a held-out bag"  # those are left out of one fold's training, and still tested


def data_facts(view: DataView, questions: Questions) -> dict[str, Any]:
    """Of any study, with or without labels."""
    data, corpus, encoder = view.source, view.split.corpus, view.encoder
    sizes, notes = np.diff(corpus.offsets), +corpus.notes
    excluded = ((EXCLUSION.fullmatch(what), count) for what, count in notes.items())
    left_out = [f"{n:,} {match[1]}" for match, n in excluded if match and LINKED not in match[1]]
    return {
        "version": version("lightning_mil"),
        "n_bags": len(corpus),
        "n_people": _n_people(corpus),
        "n_texts": int(sizes.sum()),
        "median_texts": float(np.median(sizes)),
        "has_texts": corpus.texts is not None,
        "are_sentences": "start" in corpus.instances,
        "has_groups": "person" in corpus.bags,
        "groups": [str(name) for name in np.atleast_1d(getattr(data, "group", None) or [])],
        "left_out": [UNUSABLE.sub(r"without a usable \1", what) for what in left_out],
        "warnings": [note for note in notes if note.startswith(NOTICE)],
        "encoder": encoder,
        "encoder_name": encoder and Path(data.embedding.encoder.name).name,
        "is_static": encoder and data.embedding.encoder.static,
        "seed": data.seed,
        "weight": questions.weight,
        "dictionaries": questions.dictionaries,
        "has_split_words": bool(questions.dictionaries)
        and any(splitting.RUN.search(text.as_py()) for text in corpus.texts or ()),
        "concepts": questions.concepts,
    }


def label_facts(recipe: Recipe, language: Language, tests: Sequence[SplitResult]) -> dict[str, Any]:
    view, comparisons = language.view, language.comparisons
    data, corpus, targets = recipe.data, view.split.corpus, view.split.targets
    read, task, notes = view.source.corpus, recipe.model, +corpus.notes
    size = None if "bag_size" in task.ignored_options() else task.options.get("bag_size")
    label_columns = [name for name in read.bags if name.startswith("label:")] or ["label"]
    return {
        "drops_linked": any(LINKED in what for what in notes),
        "codings": [
            _coding(outcome, target, corpus.subset(places))
            | {"unused": _unused(read, column, outcome)}
            for outcome, column, target, (places, _) in zip(
                data.outcomes, label_columns, targets, targets.truths(view.split.truth), strict=True
            )
        ],
        "unused_covariates": {
            name: _unused(read, f"covariate:{name}") for name in read.columns("covariate")
        },
        "cut_offs": {target.name: _cut_offs(target, tests) for target in targets},
        "has_passages": view.all_bags.passages is not None,
        "has_convnet": recipe.convnet is not None,
        "model": task,
        "model_name": type(task).__name__,
        "bag_size": size,
        "n_selecting": int((view.all_bags.n_passages > size).sum()) if size else 0,
        "has_verdicts": data.has_verdicts and data.trains_on_verdicts,
        "covariates": list(corpus.columns("covariate")),
        "is_size_added": any("so n_texts is controlled for" in what for what in notes),
        "folds": data.folds,
        "resamples": RESAMPLES,
        "comparisons": {(each.target.name, each.level): each for each in comparisons},
        "clusters": [*comparisons[0].sampling.clusters] if comparisons else [],
        "n_themes": len(language.themes.names),
        "planned": [measure.name for measure in language.measures],
        "thresholds": (findings.FEWEST_USERS, findings.LEAST_SHARE, findings.MOST_TERMS),
    }


def _n_people(corpus: Corpus) -> int:
    return int(corpus.bags.get("person", corpus.bags["group"]).nunique())


def _coding(outcome: Outcome, target: Target, labelled: Corpus) -> dict[str, Any]:
    """How one label was read, and how many bags have it."""
    steps, recoded = outcome.classes, []
    if isinstance(steps, list) and outcome.is_numeric:
        recoded = [(str(step), str(number)) for number, step in enumerate(steps, 1)]
    elif isinstance(steps, dict):
        for left, right in steps.items():
            olds, new = (right, left) if isinstance(right, list) else ([left], right)
            recoded += [(str(old), str(new)) for old in olds if new is not None]
    return {
        "target": target,
        "kind": "bins" if outcome.bins else outcome.kind,
        "recoded": recoded,
        "n_bags": len(labelled),
        "n_people": _n_people(labelled),
    }


def _unused(read: Corpus, column: str, outcome: Outcome | None = None) -> dict[str, Any]:
    """Why bags have no value: a blank, an answer that was taken as missing, or an excluded one."""
    typed, emptied = read.bags[column].tolist(), read.emptied.get(column, {})
    kept = outcome.recoded(typed, Counter()) if outcome else typed
    usable = is_labelled(kept, outcome.is_numeric) if outcome else map(bool, kept)
    excluded, missing = Counter[str](), Counter[str]()
    for bag, answer, recoded, is_usable in zip(read.bags["bag"], typed, kept, usable, strict=True):
        if not is_usable:
            (excluded if answer and not recoded else missing)[answer or emptied.get(bag, "")] += 1
    n_blank = missing.pop("", 0)
    return {"n_read": len(read), "blank": n_blank, "excluded": excluded, "missing": missing}


def _cut_offs(target: Target, tests: Sequence[SplitResult]) -> list[float]:
    """Of each fold's model of the texts, if there are two classes."""
    return [
        cut_off(np.broadcast_to(test["shift"], 2), label=1)
        for test in (tests if len(target.labels) == 2 else ())
        if test["row"]["method"] == "default"
        and test["row"].get("target", target.name) == target.name
    ]
