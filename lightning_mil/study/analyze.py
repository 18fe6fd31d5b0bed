"""A whole study: cross-validation, a model of all the bags, the findings, and one report."""

import logging
import shutil
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import yaml
from filelock import FileLock
from pytorch_lightning.callbacks import Checkpoint, EarlyStopping

from lightning_mil.cluster.trainers import make_trainer
from lightning_mil.cluster.workers import ONE_DEVICE, in_parallel
from lightning_mil.console import log_notes, without_epochs
from lightning_mil.corpus.summary import log_columns
from lightning_mil.data import BagDataModule
from lightning_mil.data.view import DataView, Placement
from lightning_mil.errors import InputError, ModelWarning, suggest
from lightning_mil.evaluation.metrics import prefixed
from lightning_mil.model.fitting import BlendPart
from lightning_mil.model.scoring import baseline_names, fit_baseline
from lightning_mil.options import as_list
from lightning_mil.recipes.configs import config_to_repeat, with_built_trainer
from lightning_mil.recipes.recipe import Recipe, with_blend_and_alert
from lightning_mil.runs.cells import Cell, SplitResult, cells_in, claim, require_continuable
from lightning_mil.runs.compare import require_no_other_folds
from lightning_mil.runs.identity import Identity, require_same
from lightning_mil.runs.training import Training
from lightning_mil.store import migrations
from lightning_mil.store.baselines import save_baselines
from lightning_mil.store.folder import check_files, save_model
from lightning_mil.store.outputs import STUDY_CONFIG, OutFolder
from lightning_mil.study.coding import Coding
from lightning_mil.study.describing import descriptives
from lightning_mil.study.facts import data_facts, label_facts
from lightning_mil.study.findings import length_matters
from lightning_mil.study.language import Language
from lightning_mil.study.learning import learning_curves
from lightning_mil.study.measures import as_table, measure
from lightning_mil.study.pooled import pooled_results
from lightning_mil.study.population import Population
from lightning_mil.study.questions import File, Questions
from lightning_mil.study.report import Study
from lightning_mil.study.sampling import Sampling
from lightning_mil.study.separating import for_codes, for_labels, has_labels, with_codes
from lightning_mil.study.variables import bag_columns, weights_of
from lightning_mil.tables.covariates import N_TEXTS
from lightning_mil.tables.files import write_table, write_text
from lightning_mil.tasks import BagTask, DocumentConvNet, ReinforcedMIL
from lightning_mil.verdicts.checks import NO_LABELS, check_verdicts

log = logging.getLogger(__name__)
FOLDS = 5
COVERAGE = 0.9  # of a predicted number's interval, unless the model has its own


class _Prepared(NamedTuple):
    recipe: Recipe
    sampling: Sampling  # of the labelled bags
    population: Population | None  # if there are formulas of labels to estimate


def analyze(
    data: BagDataModule,
    out: File,
    model: BagTask | None = None,
    *,
    folds: int = FOLDS,
    jobs: int = 1,
    dictionary: File | Sequence[File] | None = None,
    concepts: File | dict[str, Any] | None = None,
    estimate: str | Sequence[str] | None = None,
    blend: Sequence[BlendPart] | None = None,
    convnet: DocumentConvNet | None = None,
    hide_text: bool | None = None,
    trainer: dict[str, Any] | None = None,
) -> dict[str, pd.DataFrame]:
    """Do what the ``analyze`` command does, and return its tables by the names of their files.

    There are none while other workers still hold folds. Each table's ``attrs["summary"]`` has what
    the command prints.
    """
    if folds < 2:
        raise InputError(f"A study needs 2 or more folds, not {folds}.")
    require_no_other_folds(data, folds)
    questions = Questions.read(dictionary, concepts, estimate, data.weight)
    model = with_blend_and_alert(model or ReinforcedMIL(), blend)
    recipe = Recipe(data, model, convnet, trainer or {})
    # A config names a file of concepts, and cannot hold them.
    config = None if isinstance(concepts, Mapping) else config_to_repeat(recipe)
    recipe = with_built_trainer(recipe)
    unread, recipe = recipe.unread() if jobs > 1 else recipe, _reading_for(questions, recipe)
    questions = with_codes(questions, recipe, is_labelled := has_labels(recipe))
    out, inputs = Path(out).expanduser(), [*recipe.data.sources(), *questions.files]
    folder = OutFolder(out, "analyze", inputs, [] if config else [STUDY_CONFIG])
    folder.check()
    config = config and config | {"folds": folds, **questions.options}
    if not is_labelled:
        if (folds, jobs) != (FOLDS, 1):
            log.warning("--folds and --jobs have no effect: no bag has a label to cross-validate.")
        with questions.advising_on_concepts():
            study = _study_of_codes(recipe, questions, out)
        with folder.claimed():
            return _published(
                replace(study, hide_text=folder.hides_text(hide_text)), folder, config
            )
    unlabelled = _unlabelled_view(recipe, questions, is_labelled) if questions.codebook else None
    with questions.advising_on_concepts():
        recipe, _, population = prepared = _prepared(recipe, questions, folds)
        coding = Coding(unlabelled, recipe.data, questions) if unlabelled else None
    recipe.check_targets()
    corpus, seed = recipe.data.split.corpus, recipe.data.seed
    methods = [*baseline_names(corpus), "default"]
    cells, final = cells_in(out, methods, [seed], folds), _final_record(out)
    if not (final and _all_tests(cells, population)):
        require_continuable(out, final)
        recipe.check()
    by_fold = [replace(recipe, data=recipe.data.with_options(fold=fold)) for fold in range(folds)]
    identities = {cell: cell.identity(by_fold[cell.fold]) for cell in cells}
    identity = identities[cells[len(methods) - 1]]  # the first fold's stands for the final model's
    log_columns(corpus)
    log_notes(corpus.notes)
    codes = coding.study() if coding else None  # it may stop for lack of verdicts, so it is first
    with folder.claimed(shared=True):
        first_folds = out.glob("cells/[!.]*-fold0.json")
        if not all(file.stem.endswith(f"-seed{seed}-fold0") for file in first_folds):
            raise InputError(f"{out} holds work with another seed. Choose another --out.")
        _has_final_model(out, identity)
        claim(identities)
        for cell in _without_population(cells, population):
            log.info("Fold %s is trained again, to predict the unlabelled bags", cell.fold)
            cell.file.unlink(missing_ok=True)
        hide_text = folder.hides_text(hide_text)
        source = partial(_prepared, unread, questions, folds) if jobs > 1 else lambda: prepared
        in_parallel(partial(_work, source, cells), jobs)
        if not (tests := _all_tests(cells, population)):
            return {}
        with FileLock(out / "cells" / "final.lock"):
            untrained = None if _has_final_model(out, identity) else identity
            study = _study_of_labels(prepared, questions, tests, out, untrained, hide_text)
            return _published(study.with_codes(codes) if codes else study, folder, config)


def _published(
    study: Study, folder: OutFolder, config: dict[str, Any] | None
) -> dict[str, pd.DataFrame]:
    for message in study.cautions:
        warnings.warn(message, ModelWarning, stacklevel=1)
    folder.keep_hiding(study.hide_text)
    if config:
        config = config | {"hide_text": study.hide_text or None}
        write_text(folder.path / STUDY_CONFIG, yaml.safe_dump(config, sort_keys=False))
    study.write(folder.path)
    summary = study.in_brief()
    for table in study.tables.values():
        table.attrs["summary"] = summary
    return dict(study.tables)


def _reading_for(questions: Questions, recipe: Recipe) -> Recipe:
    names = [*as_list(questions.weight), *(n for each in questions.formulas for n in each.names)]
    return replace(recipe, data=recipe.data.with_options(weight=None, study_columns=(*names,)))


def _device_of(recipe: Recipe) -> Placement:
    return Placement(make_trainer(recipe.trainer | ONE_DEVICE).strategy.root_device)


def _unlabelled_view(recipe: Recipe, questions: Questions, is_labelled: bool) -> DataView:
    data = for_codes(recipe.data, questions.codebook, is_labelled)
    return DataView(data, _device_of(recipe), neutral_terms=recipe.model.neutral_terms_for(data))


def _study_of_codes(recipe: Recipe, questions: Questions, out: Path) -> Study:
    """Without labels there are no folds, and no tests of words."""
    if (out / "cells").exists():
        raise InputError(f"{out} holds a study of labels. Give those, or choose another --out.")
    if recipe.convnet or recipe.model.alert:
        raise InputError(f"--convnet and --model.alert have no effect: {NO_LABELS}.")
    for formula in questions.formulas_of_labels:
        hint = suggest(formula.outcome, [*questions.codebook])
        raise formula.error(f"names no code, and no bag has a label. {hint}")
    coding = Coding(_unlabelled_view(recipe, questions, is_labelled=False), None, questions)
    check_verdicts(recipe.model, coding.data)
    questions.check(coding.corpus)
    log_columns(coding.corpus)
    log_notes(coding.corpus.notes)
    codes, view = coding.study(), coding.view
    bags = view.all_bags
    measures = as_table(measure(questions, view.encoder, bags), len(bags)).assign(bag=bags.ids)
    described = descriptives(dict(coding.of_bags.items()), bags, coding.sampling)
    tables = {"descriptives": described, "measures": measures}
    return Study(view.split.corpus, (), tables, {}, data_facts(view, questions)).with_codes(codes)


def _prepared(recipe: Recipe, questions: Questions, folds: int) -> _Prepared:
    recipe = for_labels(_reading_for(questions, recipe), questions.codebook)
    model, data, formulas = recipe.model, recipe.data, questions.formulas_of_labels
    if model.interval is None and any(outcome.kind == "regression" for outcome in data.outcomes):
        model = model.with_options(interval=COVERAGE)
    questions.check(data.corpus)
    data, weight = with_size_controlled(data.with_options(folds=folds)), questions.weight
    names = [*as_list(weight), *(name for formula in formulas for name in formula.variables)]
    corpus, columns = data.split.corpus, bag_columns(data, [*dict.fromkeys(names)])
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


def _study_of_labels(
    prepared: _Prepared,
    questions: Questions,
    tests: list[SplitResult],
    out: Path,
    identity: Identity | None,
    hide_text: bool,
) -> Study:
    """With an ``identity``, the final model is trained."""
    recipe, sampling, population = prepared
    task = recipe.model
    needs_no_validation = (
        task.members != 1 and task.blend_parts and not task.has_pretraining and not recipe.convnet
    )
    data = recipe.data.with_options(held_out=() if needs_no_validation else ("val",))
    recipe = replace(recipe, data=data)
    view = DataView(data, _device_of(recipe))
    split, bags = view.split, view.all_bags
    results, tables = pooled_results(split, bags, tests)
    metrics: dict[str, float] = {}
    for result in results:
        metrics |= prefixed("test", split.targets.keyed(result.target, result.scores))
    epochs = round(float(np.median([test["epochs"] for test in tests if "epochs" in test])))
    if identity:
        log.info("Training the final model on every bag")
        _final_model(recipe, identity, epochs, metrics, out)
    log.info("Testing words and themes")
    language = Language(view, questions, sampling, hide_text)
    tables |= language.tables()
    log.info("Measuring what more data would bring")
    tables["curves"] = learning_curves(view.schema, bags, data.seed)
    cautions: list[str] = []
    if population:
        tables |= population.tables(tests)
        cautions += population.cautions(tables["population"])
    facts = data_facts(view, questions) | label_facts(recipe, view, language.comparisons, tests)
    facts |= {
        "n_themes": len(language.themes.names),
        "planned": [m.name for m in language.measures],
    }
    return Study(split.corpus, results, tables, metrics, facts, cautions, hide_text)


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
