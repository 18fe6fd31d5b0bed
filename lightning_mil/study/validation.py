"""The study of labels: cross-validation, a model of all the bags, and the findings."""

import logging
import shutil
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pytorch_lightning.callbacks import Checkpoint, EarlyStopping

from lightning_mil.cluster.workers import ONE_DEVICE, in_parallel
from lightning_mil.console import log_notes, without_epochs
from lightning_mil.corpus.summary import log_columns
from lightning_mil.data import BagDataModule
from lightning_mil.data.view import DataView
from lightning_mil.errors import InputError
from lightning_mil.evaluation.metrics import prefixed
from lightning_mil.model.scoring import baseline_names, fit_baseline
from lightning_mil.options import as_list
from lightning_mil.recipes.recipe import Recipe
from lightning_mil.runs.cells import Cell, SplitResult, cells_in, claim, require_continuable
from lightning_mil.runs.identity import Identity, require_same
from lightning_mil.runs.training import Training
from lightning_mil.store import migrations
from lightning_mil.store.baselines import save_baselines
from lightning_mil.store.folder import check_files, save_model
from lightning_mil.study.facts import data_facts, label_facts
from lightning_mil.study.findings import length_matters
from lightning_mil.study.language import Language
from lightning_mil.study.learning import learning_curves
from lightning_mil.study.pooled import pooled_results
from lightning_mil.study.population import Population
from lightning_mil.study.questions import Questions
from lightning_mil.study.report import Study
from lightning_mil.study.sampling import Sampling
from lightning_mil.study.separating import for_labels, placement_of, with_study_columns
from lightning_mil.study.variables import bag_columns, weights_of
from lightning_mil.tables.covariates import N_TEXTS
from lightning_mil.tables.files import write_table

log = logging.getLogger(__name__)
COVERAGE = 0.9  # of a predicted number's interval, unless the model has its own


class _Prepared(NamedTuple):
    recipe: Recipe
    sampling: Sampling  # of the labelled bags
    population: Population | None  # if there are formulas of labels to estimate


class CrossValidation:
    """Making it reads and checks everything, and trains nothing."""

    def __init__(self, recipe: Recipe, questions: Questions, folds: int, out: Path) -> None:
        self.questions, self.folds, self.out = questions, folds, out
        recipe, _, population = self.prepared = _prepared(recipe, questions, folds)
        recipe.check_targets()
        self.data = data = recipe.data
        methods = [*baseline_names(data.split.corpus), "default"]
        self.cells, final = cells_in(out, methods, [data.seed], folds), _final_record(out)
        if not (final and _all_tests(self.cells, population)):
            require_continuable(out, final)
            recipe.check()
        by_fold = [replace(recipe, data=data.with_options(fold=fold)) for fold in range(folds)]
        self.identities = {cell: cell.identity(by_fold[cell.fold]) for cell in self.cells}
        # The first fold's stands for the final model's.
        self.identity = self.identities[self.cells[len(methods) - 1]]
        log_columns(data.split.corpus)
        log_notes(data.split.corpus.notes)

    def run_folds(self, unread: Recipe, jobs: int) -> list[SplitResult]:
        """Empty while other workers still hold some. Each job reads the data for itself."""
        out, population = self.out, self.prepared.population
        first_folds = out.glob("cells/[!.]*-fold0.json")
        if not all(file.stem.endswith(f"-seed{self.data.seed}-fold0") for file in first_folds):
            raise InputError(f"{out} holds work with another seed. Choose another --out.")
        _has_final_model(out, self.identity)
        claim(self.identities)
        for cell in _without_population(self.cells, population):
            log.info("Fold %s is trained again, to predict the unlabelled bags", cell.fold)
            cell.file.unlink(missing_ok=True)
        anew = partial(_prepared, unread, self.questions, self.folds)
        in_parallel(partial(_work, anew if jobs > 1 else lambda: self.prepared, self.cells), jobs)
        return _all_tests(self.cells, population)

    def study(self, tests: list[SplitResult], hide_text: bool) -> Study:
        """It trains the final model, unless that is there."""
        (recipe, sampling, population), task = self.prepared, self.prepared.recipe.model
        needs_validation = (
            task.members == 1 or not task.blend_parts or task.has_pretraining or recipe.convnet
        )
        data = recipe.data.with_options(held_out=("val",) if needs_validation else ())
        recipe, view = replace(recipe, data=data), DataView(data, placement_of(recipe))
        split, bags = view.split, view.all_bags
        results, tables = pooled_results(split, bags, tests)
        metrics: dict[str, float] = {}
        for result in results:
            metrics |= prefixed("test", split.targets.keyed(result.target, result.scores))
        if not _has_final_model(self.out, self.identity):
            log.info("Training the final model on every bag")
            epochs = round(float(np.median([test["epochs"] for test in tests if "epochs" in test])))
            _final_model(recipe, self.identity, epochs, metrics, self.out)
        log.info("Testing words and themes")
        language = Language(view, self.questions, sampling, hide_text)
        tables |= language.tables()
        log.info("Measuring what more data would bring")
        tables["curves"] = learning_curves(view.schema, bags, data.seed)
        tables |= population.tables(tests) if population else {}
        cautions = [*population.cautions(tables["population"])] if population else []
        facts = data_facts(view, self.questions) | label_facts(recipe, language, tests)
        return Study(split.corpus, results, tables, metrics, facts, cautions)


def _prepared(recipe: Recipe, questions: Questions, folds: int) -> _Prepared:
    recipe = for_labels(with_study_columns(recipe, questions), questions.codebook)
    model, data, formulas = recipe.model, recipe.data, questions.formulas_of_labels
    if model.interval is None and any(outcome.kind == "regression" for outcome in data.outcomes):
        model = model.with_options(interval=COVERAGE)
    questions.check(data.corpus)
    data, weight = with_size_controlled(data.with_options(folds=folds)), questions.weight
    names = [*as_list(weight), *(name for formula in formulas for name in formula.variables)]
    corpus, columns = data.split.corpus, bag_columns(data, names)
    return _Prepared(
        replace(recipe, model=model, data=data),
        Sampling.from_corpus(corpus, weights_of(corpus, columns, weight)),
        Population(data, formulas, columns, weight) if formulas else None,
    )


def _without_population(cells: list[Cell], population: Population | None) -> list[Cell]:
    """The finished folds that lack the predictions which the estimates need."""
    if population is None:
        return []
    finished = (cell for cell in cells if cell.method == "default" and cell.file.exists())
    return [cell for cell in finished if not population.is_predicted_in(cell.tests())]


def _all_tests(cells: list[Cell], population: Population | None) -> list[SplitResult]:
    """Empty unless every fold is finished."""
    finished = [cell.tests() for cell in cells]
    if not all(finished) or _without_population(cells, population):
        return []
    return [test for tests in finished for test in tests]


def _work(source: Callable[[], _Prepared], cells: list[Cell], job: int) -> None:
    recipe, *_, population = source()
    for cell in cells:
        recipe = replace(recipe, data=recipe.data.with_options(fold=cell.fold))
        cell.run(recipe, population.predict if population else None)


def _final_record(out: Path) -> dict[str, Any] | None:
    """That of the final model, if it is there and whole."""
    try:
        return dict(check_files(out / "model")["record"])
    except InputError:
        return None


def _has_final_model(out: Path, identity: Identity) -> bool:
    """That of another study is refused."""
    if (record := _final_record(out)) and "identity" in record:
        require_same("cell", record, identity, out / "model")
    return bool(record)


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
    save_model(task.model, view.encoder, record, out / "model")
    write_table(out / "parts.csv", task.model.parts())
    shutil.rmtree(cell.started.parent)


def with_size_controlled(data: BagDataModule) -> BagDataModule:
    """With the number of texts as a covariate, if that alone goes with a label.

    One test of all labelled bags decides it for every fold, before any model is fitted.
    """
    named = as_list(data.covariates)
    if data.covariates == [] or N_TEXTS in named or data.ignores(N_TEXTS):
        return data
    split = data.split
    sides = zip(split.targets, split.targets.labelled(split.all_bags), strict=True)
    if not any(length_matters(target, known.bags) for target, known in sides):
        return data
    data = data.with_options(covariates=[*named, N_TEXTS])
    what = f"bags whose number of texts goes with a label, so {N_TEXTS} is controlled for"
    data.corpus.notes[what] = len(split.corpus)
    return data
