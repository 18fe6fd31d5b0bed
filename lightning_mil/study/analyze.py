"""A whole study, of labels, of a codebook's codes or of both, and its report."""

import logging
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import yaml
from filelock import FileLock

from lightning_mil.console import log_notes
from lightning_mil.corpus.summary import log_columns
from lightning_mil.data import BagDataModule
from lightning_mil.errors import InputError, ModelWarning, suggest
from lightning_mil.model.fitting import BlendPart
from lightning_mil.recipes.configs import config_to_repeat, with_built_trainer
from lightning_mil.recipes.recipe import Recipe, with_blend_and_alert
from lightning_mil.runs.compare import require_no_other_folds
from lightning_mil.store.outputs import STUDY_CONFIG, OutFolder
from lightning_mil.study.coding import Coding
from lightning_mil.study.describing import descriptives
from lightning_mil.study.facts import data_facts
from lightning_mil.study.measures import as_table, measure
from lightning_mil.study.questions import File, Questions
from lightning_mil.study.report import Study
from lightning_mil.study.separating import has_labels, with_codes, with_study_columns
from lightning_mil.study.validation import CrossValidation
from lightning_mil.tables.files import write_text
from lightning_mil.tasks import BagTask, DocumentConvNet, ReinforcedMIL
from lightning_mil.verdicts.checks import NO_LABELS, check_verdicts

log = logging.getLogger(__name__)
FOLDS = 5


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
    if getattr(data, "state", None):
        raise InputError(
            "--data.state is for fit. A queue's people were mostly judged because they raised an "
            "alert, so a study of them would mislead. Leave it out."
        )
    require_no_other_folds(data, folds)
    questions = Questions.read(dictionary, concepts, estimate, data.weight)
    model = with_blend_and_alert(model or ReinforcedMIL(), blend)
    recipe = Recipe(data, model, convnet, trainer or {})
    # A config names a file of concepts, and cannot hold them.
    config = None if isinstance(concepts, Mapping) else config_to_repeat(recipe)
    recipe = with_built_trainer(recipe)
    unread = recipe.unread() if jobs > 1 else recipe
    recipe = with_study_columns(recipe, questions)
    questions = with_codes(questions, recipe, is_labelled := has_labels(recipe))
    out, inputs = Path(out).expanduser(), [*recipe.data.sources(), *questions.files]
    folder = OutFolder(out, "analyze", inputs, [] if config else [STUDY_CONFIG])
    folder.check()
    config = config and config | {"folds": folds, **questions.options}
    if not is_labelled:
        if (out / "cells").exists():
            raise InputError(f"{out} holds a study of labels. Give those, or choose another --out.")
        if (folds, jobs) != (FOLDS, 1):
            log.warning("--folds and --jobs have no effect: no bag has a label to cross-validate.")
        study = _study_without_labels(recipe, questions)
        with folder.claimed():
            return _published(study, folder, config, folder.hides_text(hide_text))
    with questions.advising_on_concepts():
        validation = CrossValidation(recipe, questions, folds, out)
        # Too few verdicts stop it, so it comes before the folds.
        codes = Coding(recipe, questions, validation.data).study() if questions.codebook else None
    with folder.claimed(shared=True):
        hide_text = folder.hides_text(hide_text)
        if not (tests := validation.run_folds(unread, jobs)):
            return {}
        with FileLock(out / "cells" / "final.lock"):
            study = validation.study(tests, hide_text)
            return _published(
                study.with_codes(codes) if codes else study, folder, config, hide_text
            )


def _study_without_labels(recipe: Recipe, questions: Questions) -> Study:
    """It has no folds, and no tests of words."""
    if recipe.convnet or recipe.model.alert:
        raise InputError(f"--convnet and --model.alert have no effect: {NO_LABELS}.")
    with questions.advising_on_concepts():
        for formula in questions.formulas_of_labels:
            hint = suggest(formula.outcome, [*questions.codebook])
            raise formula.error(f"names no code, and no bag has a label. {hint}")
        coding = Coding(recipe, questions, labelled=None)
    check_verdicts(recipe.model, coding.data)
    questions.check(coding.corpus)
    log_columns(coding.corpus)
    log_notes(coding.corpus.notes)
    codes, view, bags = coding.study(), coding.view, coding.view.all_bags
    measures = as_table(measure(questions, view.encoder, bags), len(bags)).assign(bag=bags.ids)
    described = descriptives(dict(coding.of_bags.items()), bags, coding.sampling)
    tables = {"descriptives": described, "measures": measures}
    return Study(coding.corpus, (), tables, {}, data_facts(view, questions)).with_codes(codes)


def _published(
    study: Study, folder: OutFolder, config: dict[str, Any] | None, hide_text: bool
) -> dict[str, pd.DataFrame]:
    for message in study.cautions:
        warnings.warn(message, ModelWarning, stacklevel=1)
    folder.keep_hiding(hide_text)
    if config:
        config = config | {"hide_text": hide_text or None}
        write_text(folder.path / STUDY_CONFIG, yaml.safe_dump(config, sort_keys=False))
    replace(study, hide_text=hide_text).write(folder.path)
    summary = study.in_brief()
    for table in study.tables.values():
        table.attrs["summary"] = summary
    return dict(study.tables)
