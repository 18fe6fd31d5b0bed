"""Methods by seeds by folds, on the same splits."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd

from lightning_mil.data import BagDataModule
from lightning_mil.errors import require_positive
from lightning_mil.evaluation.baselines import BASELINES
from lightning_mil.io.files import write_json, write_table
from lightning_mil.recipes.parser import RecipeParser
from lightning_mil.runs.cells import Cell, defaults_in, distinct
from lightning_mil.runs.console import log_notes
from lightning_mil.runs.methods import file_names, method_arguments
from lightning_mil.runs.outputs import OutFolder
from lightning_mil.runs.summary import out_of_fold, write_summary
from lightning_mil.runs.workers import in_parallel


def compare(
    cli: RecipeParser, methods: Sequence[str], folds: int, seeds: int, out: Path, jobs: int = 1
) -> pd.DataFrame | None:
    """Run what is missing. Return the summary, or None while other workers still hold cells."""
    require_positive(folds=folds, seeds=seeds, methods=len(methods))
    names, given, data = file_names(methods), cli.given(), cli.recipe().data
    arguments = {method: method_arguments(method, given) for method in methods}
    for method in [name for name in methods if name not in BASELINES and len(data.outcomes) > 1]:
        RecipeParser(arguments[method]).recipe().check_targets()
    first_seed, cells = int(cli.config.seed_everything), {}
    places = list(product(range(first_seed, first_seed + seeds), range(folds), methods))
    for number, (seed, fold, method) in enumerate(places, 1):
        file = out / "cells" / f"{names[method]}-seed{seed}-fold{fold}.json"
        cells[Cell(method, seed, fold, file, f"[{number}/{len(places)}]")] = [
            *arguments[method],
            *(f"--seed_everything={seed}", f"--data.seed={seed}"),
            *(f"--data.folds={folds}", f"--data.fold={fold}"),
        ]
    version = defaults_in(out)
    with OutFolder(out, "compare", data.sources()).claimed(shared=True):
        in_parallel(partial(_work, cells, version), jobs)
    finished = [tests for cell in cells if (tests := cell.tests())]
    if not finished:
        return None
    summary = write_summary(tests := distinct([test for own in finished for test in own]), out)
    # A run in the same folder keeps its own predictions.
    if (table := out_of_fold(tests)) is not None and not (out / "run.json").exists():
        write_table(out / "predictions.csv", table)
    return summary if len(finished) == len(cells) else None


def _work(cells: dict[Cell, list[str]], version: int, job: int) -> None:
    shared = _SharedData()
    for number, (cell, arguments) in enumerate(cells.items()):
        cli = RecipeParser(arguments)
        recipe = cli.recipe().of_version(version)
        recipe.data = shared.like(recipe.data, cli.as_dict()["data"])
        if number == job == 0:
            log_notes(recipe.data.split.corpus.notes)
            write_json(cell.file.parents[1] / "data.json", +recipe.data.split.corpus.notes)
        cell.run(recipe)


class _SharedData:
    """Lets the methods of one split share a DataModule, and the folds of one seed a corpus."""

    def __init__(self) -> None:
        self.last: tuple[BagDataModule, dict[str, Any]] | None = None

    def like(self, data: BagDataModule, config: dict[str, Any]) -> BagDataModule:
        if self.last:
            previous, previous_config = self.last
            if config == previous_config:
                return previous
            same_fold = config["init_args"] | {"fold": previous.fold}
            if config | {"init_args": same_fold} == previous_config:
                data = previous.on_fold(data.folds, data.fold)
        self.last = (data, config)
        return data
