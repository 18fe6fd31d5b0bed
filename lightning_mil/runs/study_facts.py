"""The facts of a study's methods section, each taken from what was run."""

import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from lightning_mil.data.corpus import Corpus
from lightning_mil.data.outcomes import Outcome
from lightning_mil.data.view import DataView
from lightning_mil.evaluation.bootstrap import RESAMPLES
from lightning_mil.io.notices import NOTICE
from lightning_mil.recipes.recipe import Recipe
from lightning_mil.study import findings
from lightning_mil.study.comparisons import Comparison
from lightning_mil.study.questions import Questions
from lightning_mil.targets import Target

EXCLUSION = re.compile(r"(.*?),? (?:left out|dropped)(?: \(first: .*\))?")
LINKED = "linked to a held-out bag"  # those are left out of one fold's training, and still tested


def facts_of(
    recipe: Recipe,
    view: DataView,
    questions: Questions,
    comparisons: Sequence[Comparison],
    weight: str | None,
) -> dict[str, Any]:
    data, corpus, targets = recipe.data, view.split.corpus, view.split.targets
    sizes, notes = np.diff(corpus.offsets), +corpus.notes
    excluded = ((EXCLUSION.fullmatch(what), count) for what, count in notes.items())
    groups = [str(name) for name in np.atleast_1d(getattr(data, "group", None) or [])]
    return {
        "version": version("lightning_mil"),
        "n_bags": len(corpus),
        "n_people": _n_people(corpus),
        "n_texts": int(sizes.sum()),
        "median_texts": float(np.median(sizes)),
        "has_texts": corpus.texts is not None,
        "are_sentences": "start" in corpus.instances,
        "has_groups": "person" in corpus.bags,
        "groups": groups,
        "drops_linked": any(LINKED in what for what in notes),
        "left_out": [f"{n:,} {own[1]}" for own, n in excluded if own and LINKED not in own[1]],
        "warnings": [note for note in notes if note.startswith(NOTICE)],
        "codings": [
            _coding(outcome, target, corpus.subset(places), len(corpus))
            for outcome, target, (places, _) in zip(
                data.outcomes, targets, targets.truths(view.split.truth), strict=True
            )
        ],
        "encoder": _encoder(recipe, view),
        "model": _model(recipe, view),
        "covariates": list(corpus.columns("covariate")),
        "is_size_added": any("so n_texts is controlled for" in what for what in notes),
        "folds": data.folds,
        "seed": data.seed,
        "resamples": RESAMPLES,
        "weight": weight,
        "comparisons": {(each.target.name, each.level): each for each in comparisons},
        "clusters": [*comparisons[0].sampling.clusters] if comparisons else [],
        "thresholds": (findings.FEWEST_USERS, findings.LEAST_SHARE, findings.MOST_TERMS),
        "dictionaries": questions.dictionaries,
        "concepts": questions.concepts,
    }


def _n_people(corpus: Corpus) -> int:
    return int(corpus.bags.get("person", corpus.bags["group"]).nunique())


def _coding(outcome: Outcome, target: Target, labelled: Corpus, n_bags: int) -> dict[str, Any]:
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
        "n_lacking": n_bags - len(labelled),
    }


def _encoder(recipe: Recipe, view: DataView) -> dict[str, Any] | None:
    if (encoder := view.encoder) is None:
        return None
    choice = recipe.data.embedding.encoder
    return {
        "name": Path(choice.name).name,
        "is_static": choice.static,
        "layers": encoder.layers,
        "max_length": encoder.max_length,
        "longest_passage": encoder.passage_rule and encoder.passage_rule.longest,
        "has_passages": view.all_bags.passages is not None,
        "gives_way_to_convnet": recipe.convnet is not None,
    }


def _model(recipe: Recipe, view: DataView) -> dict[str, Any]:
    task = recipe.model
    size = None if "bag_size" in task.ignored_options() else task.options.get("bag_size")
    return {
        "name": type(task).__name__,
        "members": task.members,
        "selection": task.options.get("selection"),
        "bag_size": size,
        "n_selecting": int((view.all_bags.in_passages.sizes > size).sum()) if size else 0,
        "blend": task.blend_parts,
        "description": task.description,
        "has_verdicts": view.all_bags.verdicts is not None,
        "interval": task.interval,
    }
