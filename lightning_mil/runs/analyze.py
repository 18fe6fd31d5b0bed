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
from pytorch_lightning.callbacks import Checkpoint, EarlyStopping

from lightning_mil.data import BagDataModule
from lightning_mil.data.view import DataView, Placement
from lightning_mil.errors import InputError
from lightning_mil.evaluation.metrics import prefixed
from lightning_mil.evidence.cautions import nothing_selected
from lightning_mil.io.files import write_json, write_text
from lightning_mil.io.notices import NOTICE
from lightning_mil.recipes.recipe import Recipe
from lightning_mil.reports.study import Study
from lightning_mil.runs.cells import Cell, Test, claim, refuse_to_mix_releases
from lightning_mil.runs.compare import require_no_other_folds
from lightning_mil.runs.console import log_notes, without_epochs
from lightning_mil.runs.data_summary import log_columns, write_data_summary
from lightning_mil.runs.identity import Identity, begun_by_earlier_release, require_same
from lightning_mil.runs.outputs import STUDY_CONFIG, OutFolder
from lightning_mil.runs.pooled import pooled_results
from lightning_mil.runs.scoring import baseline_names, fit_baseline
from lightning_mil.runs.size_control import with_size_controlled
from lightning_mil.runs.trainers import as_list, make_trainer
from lightning_mil.runs.training import Training
from lightning_mil.runs.workers import ONE_DEVICE, in_parallel
from lightning_mil.store import migrations
from lightning_mil.store.baselines import save_baselines
from lightning_mil.store.folder import check_files, save_model
from lightning_mil.study.findings import findings
from lightning_mil.study.learning import learning_curves
from lightning_mil.study.themes import find_themes

log = logging.getLogger(__name__)
COVERAGE = 0.9  # of a predicted number's interval, unless the model has its own


def analyze(
    new_recipe: Callable[[], Recipe],
    folds: int,
    out: Path,
    jobs: int = 1,
    config: dict[str, Any] | None = None,
    hide_text: bool | None = None,
) -> Study | None:
    """Run what is missing. None while other workers still hold folds."""
    if folds < 2:
        raise InputError(f"A study needs 2 or more folds, not {folds}.")
    recipe = _prepared(new_recipe, folds)
    folder = OutFolder(out, "analyze", recipe.data.sources(), [] if config else [STUDY_CONFIG])
    folder.check()
    recipe.check_targets()
    corpus, seed = recipe.data.split.corpus, recipe.data.seed
    methods = [*baseline_names(corpus), "default"]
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
    is_earlier = refuse_to_mix_releases(out, cells)
    if not is_earlier:
        recipe.check()
    by_fold = [replace(recipe, data=recipe.data.with_options(fold=fold)) for fold in range(folds)]
    identities = {cell: cell.identity(by_fold[cell.fold]) for cell in cells}
    identity = identities[cells[len(methods) - 1]]  # the first fold's stands for the final model's
    log_columns(corpus)
    log_notes(corpus.notes)
    with folder.claimed(shared=True):
        if any(
            not file.stem.endswith(f"-seed{seed}-fold0")
            for file in out.glob("cells/[!.]*-fold0.json")
        ):
            raise InputError(f"{out} holds work with another seed. Choose another --out.")
        _has_final_model(out, identity, is_earlier)
        claim(identities)
        hide_text = folder.hides_text(hide_text)
        source = (lambda: recipe) if jobs == 1 else partial(_prepared, new_recipe, folds)
        in_parallel(partial(_work, source, cells), jobs)
        if not all(finished := [cell.tests() for cell in cells]):
            return None
        with FileLock(out / "cells" / "final.lock"):
            folder.keep_hiding(hide_text)
            if config:
                options = {"folds": folds, "hide_text": hide_text or None}
                write_text(out / STUDY_CONFIG, yaml.safe_dump(config | options, sort_keys=False))
            tests = [test for own in finished for test in own]
            trains = not _has_final_model(out, identity, is_earlier)
            return _finish(recipe, tests, out, identity if trains else None, hide_text)


def _prepared(new_recipe: Callable[[], Recipe], folds: int) -> Recipe:
    recipe = new_recipe()
    model, data = recipe.model, recipe.data
    require_no_other_folds(data, folds)
    if model.interval is None and any(outcome.kind == "regression" for outcome in data.outcomes):
        model = model.with_options(interval=COVERAGE)
    data = with_size_controlled(data.with_options(folds=folds))
    return replace(recipe, model=model, data=data)


def _work(source: Callable[[], Recipe], cells: list[Cell], job: int) -> None:
    recipe = source()
    for cell in cells:
        recipe = replace(recipe, data=recipe.data.with_options(fold=cell.fold))
        cell.run(recipe)


def _has_final_model(out: Path, identity: Identity, has_earlier_cells: bool) -> bool:
    """Whether it is there and whole. That of another study is refused."""
    try:
        record = check_files(out / "model")["record"]
    except InputError:
        record = None
    if record and "identity" in record:
        require_same("cell", record, identity, out / "model")
    elif bool(record) != has_earlier_cells:  # such a model is known only by its cells
        raise begun_by_earlier_release(out)
    return bool(record)


def _finish(
    recipe: Recipe, tests: list[Test], out: Path, identity: Identity | None, hide_text: bool
) -> Study:
    """With an ``identity``, the final model is trained."""
    task = recipe.model
    needs_no_validation = (
        task.members > 1 and task.blend_parts and not task.has_pretraining and not recipe.convnet
    )
    data = recipe.data.with_options(held_out=() if needs_no_validation else ("val",))
    view = DataView(data, Placement(make_trainer(recipe.trainer | ONE_DEVICE).strategy.root_device))
    split, bags = view.split, view.all_bags
    results, tables = pooled_results(split, bags, tests)
    metrics: dict[str, float] = {}
    for result in results:
        metrics |= prefixed("test", split.targets.keyed(result.target, result.scores))
    epochs = round(float(np.median([test["epochs"] for test in tests if "epochs" in test])))
    if identity:
        log.info("Training the final model on every bag")
        _final_model(replace(recipe, data=data), identity, epochs, metrics, out)
    log.info("Testing words and themes")
    themes = find_themes(bags, data.seed, hide_text)
    tables["words"], tables["themes"] = findings(split.targets, bags, *themes[:2])
    examples = {name: next(iter(own), "") for name, own in zip(*themes[1:], strict=True)}
    tables["themes"]["example"] = tables["themes"]["theme"].map(examples)
    if hide_text:
        tables["words"]["word"] = ""
    log.info("Measuring what more data would bring")
    tables["curves"] = learning_curves(view.schema, bags, data.seed)
    write_data_summary(out, split.corpus)
    write_json(out / "metrics.json", metrics)
    size = None if "bag_size" in task.ignored_options() else task.options.get("bag_size")
    facts = _facts_of(data, view) | {
        "version": version("lightning_mil"),
        "model": type(task).__name__,
        "settings": {"bag_size": size, "members": task.members},
        "blend": task.blend_parts,
        "interval": task.interval,
        "nothing_selected": nothing_selected(size, bags),
        "n_themes": len(themes.names),
    }
    (study := Study(results, tables, themes, facts, hide_text)).write(out)
    return study


def _final_model(
    recipe: Recipe, identity: Identity, epochs: int, metrics: dict[str, float], out: Path
) -> None:
    """Without validation bags, it trains for as long as was usually best in the folds."""
    data, trainer = recipe.data, recipe.trainer | ONE_DEVICE | {"logger": False}
    if not data.held_out:
        callbacks = as_list(trainer.get("callbacks"))
        callbacks = [each for each in callbacks if not isinstance(each, Checkpoint | EarlyStopping)]
        trainer |= {"max_epochs": epochs, "limit_val_batches": 0, "callbacks": callbacks}
    claim({(cell := Cell("default", data.seed, 0, out / "cells" / "final.json", "")): identity})
    with without_epochs():
        training = Training(replace(recipe, trainer=trainer).untrained(), cell.started.parent)
        task, view, history = training.run_alone()
    split = data.with_options(held_out=("val",)).split
    save_baselines({name: fit_baseline(name, split) for name in baseline_names(split.corpus)}, out)
    record = migrations.record_of("cell", identity) | {
        "history": history,
        "metrics": metrics,
        "notes": dict(+split.corpus.notes),
        "splits": {"all, after cross-validation": len(split.corpus)},
    }
    save_model(task, view.encoder, record, out / "model")
    shutil.rmtree(cell.started.parent)


def _facts_of(data: BagDataModule, view: DataView) -> dict[str, Any]:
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
        "encoder": view.encoder and Path(data.embedding.encoder.name).name,
        "max_length": view.encoder and view.encoder.max_length,
        "covariates": list(corpus.columns("covariate")),
        "medians": [outcome.name for outcome in data.outcomes if outcome.kind == "median"],
        "folds": data.folds,
        "seed": data.seed,
    }
