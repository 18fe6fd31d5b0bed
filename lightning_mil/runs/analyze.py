"""A whole study: cross-validation, a model of all the bags, the findings, and one report."""

import logging
import shutil
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from filelock import FileLock

from lightning_mil.data import BagDataModule
from lightning_mil.errors import InputError
from lightning_mil.evaluation.metrics import prefixed
from lightning_mil.evidence.cautions import nothing_selected
from lightning_mil.evidence.findings import findings
from lightning_mil.evidence.learning import learning_curves
from lightning_mil.evidence.study import Study
from lightning_mil.evidence.themes import find_themes
from lightning_mil.io.files import write_json, write_text
from lightning_mil.io.notices import NOTICE
from lightning_mil.recipes.recipe import Recipe
from lightning_mil.runs.cells import Cell, Test
from lightning_mil.runs.console import log_notes, without_epochs
from lightning_mil.runs.outputs import STUDY_CONFIG, OutFolder
from lightning_mil.runs.pooled import pooled_results
from lightning_mil.runs.scoring import fit_baseline
from lightning_mil.runs.training import Training
from lightning_mil.runs.workers import ONE_DEVICE, in_parallel
from lightning_mil.store.baselines import save_baselines
from lightning_mil.store.folder import check_files, save_model

log = logging.getLogger(__name__)
COVERAGE = 0.9  # of a predicted number's interval, unless the model has its own


def analyze(
    new_recipe: Callable[[], Recipe],
    folds: int,
    out: Path,
    jobs: int = 1,
    config: dict[str, Any] | None = None,
    hide_text: bool = False,
) -> Study | None:
    """Run what is missing. None while other workers still hold folds."""
    if folds < 2:
        raise InputError(f"A study needs 2 or more folds, not {folds}.")
    recipe = _prepared(new_recipe, folds)
    folder = OutFolder(out, "analyze", recipe.data.sources(), [] if config else [STUDY_CONFIG])
    folder.check()
    recipe.check()
    if not recipe.convnet:
        recipe.data.check_encoder()
    corpus, seed = recipe.data.split.corpus, recipe.data.seed
    methods = ["majority", *["tfidf"] * (corpus.texts is not None), "default"]
    places = [(fold, method) for fold in range(folds) for method in methods]
    cells = [
        Cell(
            method,
            seed,
            fold,
            out / "cells" / f"{method}-seed{seed}-fold{fold}.json",
            f"[{n}/{len(places)}]",
        )
        for n, (fold, method) in enumerate(places, 1)
    ]
    log_notes(corpus.notes)
    with folder.claimed(shared=True):
        if any(
            file.stem.split("-seed")[-1].split("-")[0] != str(seed)
            for file in out.glob("cells/[!.]*.json")
        ):
            raise InputError(f"{out} holds work with another seed. Choose another --out.")
        source = (lambda: recipe) if jobs == 1 else partial(_prepared, new_recipe, folds)
        in_parallel(partial(_work, source, cells), jobs)
        if not all(finished := [cell.tests() for cell in cells]):
            return None
        with FileLock(out / "cells" / "final.lock"):
            if config:
                write_text(out / STUDY_CONFIG, yaml.safe_dump(config, sort_keys=False))
            return _finish(recipe, [test for own in finished for test in own], out, hide_text)


def _prepared(new_recipe: Callable[[], Recipe], folds: int) -> Recipe:
    recipe = new_recipe()
    model = recipe.model
    if model.interval is None:
        model = model.untrained_copy(interval=COVERAGE)
    return replace(recipe, model=model, data=recipe.data.on_fold(folds, 0))


def _work(source: Callable[[], Recipe], cells: list[Cell], job: int) -> None:
    recipe = source()
    data = recipe.data
    for cell in cells:
        data = data if data.fold == cell.fold else data.on_fold(data.folds, cell.fold)
        cell.run(replace(recipe, data=data))


def _finish(recipe: Recipe, tests: list[Test], out: Path, hide_text: bool) -> Study:
    data = recipe.data.on_fold(recipe.data.folds, 0)
    with recipe.applied() as task:
        needs_no_validation = task.is_cross_fitted and task.blend_parts and not recipe.convnet
    data.held_out = () if needs_no_validation else ("val",)
    split, bags = data.split, data.embed()
    results, tables = pooled_results(split, bags, tests)
    metrics: dict[str, float] = {}
    for result in results:
        metrics |= prefixed("test", split.to_predict.keyed(result.target, result.scores))
    epochs = round(float(np.median([test["epochs"] for test in tests if "epochs" in test])))
    if not _is_whole(out / "model"):
        log.info("Training the final model on every bag")
        _final_model(recipe, data, epochs, metrics, out)
    log.info("Testing words and themes")
    themes = find_themes(bags, data.seed, hide_text)
    tables["words"], tables["themes"] = findings(split.to_predict, bags, *themes[:2])
    examples = {name: next(iter(own), "") for name, own in zip(*themes[1:], strict=True)}
    tables["themes"]["example"] = tables["themes"]["theme"].map(examples)
    if hide_text:
        tables["words"]["word"] = ""
    log.info("Measuring what more data would bring")
    tables["curves"] = learning_curves(data.schema, bags, data.seed)
    write_json(out / "data.json", +split.corpus.notes)
    write_json(out / "metrics.json", metrics)
    with recipe.applied() as task:
        facts = {
            "version": version("lightning_mil"),
            "model": type(task).__name__,
            "settings": {"bag_size": getattr(task, "bag_size", None), "members": task.members},
            "blend": task.blend_parts,
            "interval": task.interval,
            "nothing_selected": nothing_selected(task, bags),
        }
    facts |= _facts_of(data) | {"n_themes": len(themes.names)}
    (study := Study(results, tables, themes, facts, hide_text)).write(out)
    return study


def _is_whole(model: Path) -> bool:
    try:
        return bool(check_files(model))
    except InputError:
        return False


def _final_model(
    recipe: Recipe, data: BagDataModule, epochs: int, metrics: dict[str, float], out: Path
) -> None:
    """Without validation bags, it trains for as long as was usually best in the folds."""
    trainer = recipe.trainer | ONE_DEVICE | {"logger": False}
    if not data.held_out:
        trainer |= {"max_epochs": epochs, "limit_val_batches": 0, "callbacks": None}
    final = replace(recipe, data=data, trainer=trainer)
    training = Training(final, out / "cells" / "final")
    with without_epochs():
        task = training.run()
    assert task is not None
    with_validation = data.on_fold(data.folds, 0)
    with_validation.held_out = ("val",)
    names = ["majority", *["tfidf"] * (data.split.corpus.texts is not None)]
    save_baselines(
        {name: fit_baseline(name, with_validation, recipe.version) for name in names}, out
    )
    record = {
        "history": training.history,
        "metrics": metrics,
        "notes": dict(+data.split.corpus.notes),
        "splits": {"all, after cross-validation": len(data.split.corpus)},
    }
    with final.applied():
        save_model(task, training.data.encoder, record, out / "model")
    shutil.rmtree(out / "cells" / "final")


def _facts_of(data: BagDataModule) -> dict[str, Any]:
    corpus = data.split.corpus
    sizes, notes = np.diff(corpus.offsets), +corpus.notes
    return {
        "n_bags": len(corpus),
        "n_groups": corpus.bags["group"].nunique(),
        "n_texts": int(sizes.sum()),
        "median_texts": float(np.median(sizes)),
        "has_texts": corpus.texts is not None,
        "left_out": {what: count for what, count in notes.items() if what.endswith("left out")},
        "warnings": [note for note in notes if note.startswith(NOTICE)],
        "encoder": data.encoder and Path(data.encoder_name).name,
        "max_length": data.encoder and data.encoder.max_length,
        "covariates": list(corpus.columns("covariate")),
        "medians": [outcome.name for outcome in data.outcomes if outcome.kind == "median"],
        "folds": data.folds,
        "seed": data.seed,
    }
