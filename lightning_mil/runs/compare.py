"""Methods by seeds by folds, on the same splits."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd

from lightning_mil.data import BagDataModule
from lightning_mil.data.base import ENCODER_OPTIONS
from lightning_mil.errors import InputError, require_positive
from lightning_mil.evaluation.baselines import BASELINES
from lightning_mil.io.files import write_table
from lightning_mil.recipes.parser import RecipeParser
from lightning_mil.runs.cells import Cell, distinct, refuse_to_mix_releases
from lightning_mil.runs.console import log_notes
from lightning_mil.runs.data_summary import log_columns, write_data_summary
from lightning_mil.runs.methods import file_names, method_arguments, refuse_unused
from lightning_mil.runs.outputs import OutFolder
from lightning_mil.runs.summary import out_of_fold, write_summary
from lightning_mil.runs.workers import in_parallel

SAME_CORPUS = ("fold", *ENCODER_OPTIONS)  # whatever these options are


def compare(
    cli: RecipeParser, methods: Sequence[str], folds: int, seeds: int, out: Path, jobs: int = 1
) -> pd.DataFrame | None:
    """Run what is missing. Return the summary, or None while other workers still hold cells."""
    require_positive(folds=folds, seeds=seeds, methods=len(methods))
    names, given, data = file_names(methods), cli.given(), (recipe := cli.recipe()).data
    arguments = {method: method_arguments(method, given) for method in methods}
    recipes = [RecipeParser(arguments[name]).recipe() for name in methods if name not in BASELINES]
    for each in recipes:
        each.check_targets()
    refuse_unused(cli.flags(), recipe, recipes)
    require_no_other_folds(data, folds)
    any_takes_verdicts = any(each.model.takes_verdicts for each in recipes)
    first_seed, cells = data.seed if data.has_own_seed else int(cli.config.seed_everything), {}
    places = list(product(range(first_seed, first_seed + seeds), range(folds), methods))
    for number, (seed, fold, method) in enumerate(places, 1):
        file = out / "cells" / f"{names[method]}-seed{seed}-fold{fold}.json"
        cells[Cell(method, seed, fold, file, f"[{number}/{len(places)}]")] = [
            *arguments[method],
            *(f"--seed_everything={seed}", f"--data.seed={seed}"),
            *(f"--data.folds={folds}", f"--data.fold={fold}"),
        ]
    refuse_to_mix_releases(out, cells)
    with OutFolder(out, "compare", data.sources()).claimed(shared=True):
        in_parallel(partial(_work, cells, any_takes_verdicts), jobs)
    finished = [tests for cell in cells if (tests := cell.tests())]
    if not finished:
        return None
    summary = write_summary(tests := distinct([test for own in finished for test in own]), out)
    # A run in the same folder keeps its own predictions.
    if (table := out_of_fold(tests)) is not None and not (out / "run.json").exists():
        write_table(out / "predictions.csv", table)
    return summary if len(finished) == len(cells) else None


def _work(cells: dict[Cell, list[str]], any_takes_verdicts: bool, job: int) -> None:
    shared = _SharedData()
    for number, (cell, arguments) in enumerate(cells.items()):
        cli = RecipeParser(arguments)
        recipe = cli.recipe()
        data = shared.like(recipe.data, cli.as_dict()["data"])
        data.check()
        corpus = data.split.corpus
        if any_takes_verdicts and not recipe.model.takes_verdicts:
            data = data.with_options(trains_on_verdicts=False)
        if number == job == 0:
            log_columns(corpus)
            log_notes(corpus.notes)
        cell.run(replace(recipe, data=data, shares_data=True))
        if number == job == 0:
            write_data_summary(cell.file.parents[1], corpus)


def require_no_other_folds(data: BagDataModule, folds: int) -> None:
    if data.folds not in (1, folds) or data.fold:
        raise InputError("--data.folds and --data.fold have no effect here. Give --folds.")


class _SharedData:
    """Lets the methods of one split share a DataModule, and the folds of one seed a corpus."""

    def __init__(self) -> None:
        self.last: tuple[BagDataModule, dict[str, Any]] | None = None

    def like(self, data: BagDataModule, config: dict[str, Any]) -> BagDataModule:
        config = config | {"init_args": config["init_args"] | dict.fromkeys(SAME_CORPUS)}
        if self.last and config == self.last[1]:
            names = ("fold", "given_embedding", "given_reading")
            data = self.last[0].with_options(**{name: getattr(data, name) for name in names})
        self.last = (data, config)
        return data
