"""Methods by seeds by folds, on the same splits."""

import copy
import os
import warnings
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from lightning_mil.cluster.workers import in_parallel
from lightning_mil.console import log_notes
from lightning_mil.corpus.source import ENCODER_OPTIONS
from lightning_mil.corpus.summary import log_columns, write_data_summary
from lightning_mil.data import BagDataModule
from lightning_mil.errors import InputError, ModelWarning, require_positive
from lightning_mil.evaluation.baselines import BASELINES
from lightning_mil.model.fitting import BlendPart
from lightning_mil.recipes.recipe import Recipe
from lightning_mil.runs.cells import Cell, SplitResult, cells_in, require_continuable
from lightning_mil.runs.finished import compare_runs
from lightning_mil.runs.methods import Methods, by_name, method_recipe
from lightning_mil.runs.summary import out_of_fold, write_summary
from lightning_mil.store.outputs import OutFolder
from lightning_mil.tables.files import write_table
from lightning_mil.tasks import DocumentConvNet, ReinforcedMIL

METHODS = "majority,tfidf,full,rl,default"


def compare(
    data: BagDataModule | None,
    out: str | os.PathLike[str],
    methods: Methods = METHODS,
    *,
    runs: Sequence[str | os.PathLike[str]] | None = None,
    folds: int = 1,
    seeds: int = 1,
    jobs: int = 1,
    model_options: dict[str, Any] | None = None,
    blend: Sequence[BlendPart] | None = None,
    convnet: DocumentConvNet | None = None,
    alert: dict[str, Any] | None = None,
    trainer: dict[str, Any] | None = None,
    may_be_unused: Collection[str] = (),
) -> pd.DataFrame | None:
    """Run what is missing. Return the summary, or None while other workers still hold cells.

    A method is a shipped name, a YAML or a model, and a dict gives them names. ``model_options``
    and ``blend`` go to each name or YAML that can use them, except ``default``. An option that no
    method takes is refused, unless it ``may_be_unused``, as those of a config may.

    Finished ``runs`` take the place of methods. They are scored on the bags of ``data`` that are
    new to all of them or, if it is None, on the test bags that they share.
    """
    out, named = Path(out).expanduser(), by_name(methods)
    if runs is not None:
        is_default = (methods, folds, seeds, jobs) == (METHODS, 1, 1, 1)
        if not is_default or any((model_options, blend, convnet, alert, trainer)):
            raise InputError(
                "Finished runs are not trained again, so no such option has an effect."
            )
        return compare_runs(runs, out, data)
    if data is None:
        raise InputError("Give the data to train the methods on, or finished runs.")
    require_positive(folds=folds, seeds=seeds, jobs=jobs, methods=len(named))
    require_no_other_folds(data, folds)
    shared = Recipe(data, ReinforcedMIL(alert=alert or None), convnet, trainer or {})
    options = (model_options or {}) | ({} if blend is None else {"blend": blend})
    recipes, unused = {}, options.keys() - may_be_unused
    for name, method in named.items():
        recipe, taken = method_recipe(method, shared, options)
        recipes[name] = recipe.unread() if jobs > 1 else recipe
        unused -= taken | {k for k, v in recipe.model.options.items() if options.get(k) == v}
    if trained := [recipe for name, recipe in recipes.items() if name not in BASELINES]:
        for recipe in trained:
            recipe.check_targets()
        flags = [f"model.{k}" for k in sorted(unused) if options[k] != shared.model.options.get(k)]
        if convnet and "convnet" not in may_be_unused and not any(r.convnet for r in trained):
            flags.append("convnet")
        if flags:
            raise InputError(
                f"--{flags[0]} has no effect: none of these methods takes it, and default takes "
                "no model option. Leave it out, or write it in a method's YAML."
            )
    cells = cells_in(out, [*named], range(data.seed, data.seed + seeds), folds)
    if not all(cell.tests() for cell in cells):
        require_continuable(out)
    takes_verdicts = any(recipe.model.takes_verdicts for recipe in trained)
    with OutFolder(out, "compare", data.sources()).claimed(shared=True):
        in_parallel(partial(_work, cells, recipes, folds, takes_verdicts), jobs)
    if not (finished := [tests for cell in cells if (tests := cell.tests())]):
        return None
    summary = write_summary(tests := _distinct(finished), out)
    # A run in the same folder keeps its own predictions.
    if (table := out_of_fold(tests)) is not None and not (out / "run.json").exists():
        write_table(out / "predictions.csv", table)
    if len(finished) < len(cells):
        return None
    weak = summary.query("low <= chance and method != 'majority'")
    doubtful = weak["method"] + " on " + weak["target"] if "target" in weak else weak["method"]
    if len(doubtful):
        warnings.warn(f"Not clearly above chance: {', '.join(doubtful)}.", ModelWarning, 2)
    return summary


def require_no_other_folds(data: BagDataModule, folds: int) -> None:
    if data.folds not in (1, folds) or data.fold:
        raise InputError("--data.folds and --data.fold have no effect here. Give --folds.")


def _work(
    cells: list[Cell], recipes: dict[str, Recipe], folds: int, any_takes_verdicts: bool, job: int
) -> None:
    last: BagDataModule | None = None
    for number, cell in enumerate(cells):
        recipe = recipes[cell.method]
        data = recipe.data.with_options(seed=cell.seed, folds=folds, fold=cell.fold)
        if last and _has_same_corpus(data, last):  # which is then read only once
            names = ("fold", "given_embedding", "default_features")
            data = last.with_options(**{name: getattr(data, name) for name in names})
        (last := data).check()
        corpus = data.split.corpus
        if any_takes_verdicts and not recipe.model.takes_verdicts:
            data = data.with_options(trains_on_verdicts=False)
        if number == job == 0:
            log_columns(corpus)
            log_notes(corpus.notes)
        trainer = recipe.trainer | {"logger": copy.deepcopy(recipe.trainer.get("logger"))}
        cell.run(replace(recipe, data=data, trainer=trainer, shares_data=True))
        if number == job == 0:
            write_data_summary(cell.file.parents[1], corpus)


def _has_same_corpus(first: BagDataModule, second: BagDataModule) -> bool:
    names = (first.arguments.keys() | second.arguments.keys()) - {*ENCODER_OPTIONS}
    is_alike = all(first.arguments.get(name) is second.arguments.get(name) for name in names)
    return is_alike and type(first) is type(second) and first.seed == second.seed


def _distinct(by_cell: list[list[SplitResult]]) -> list[SplitResult]:
    """Each model brings the same ``controls`` for a split, and one will do."""
    keys, tests = ("target", "method", "seed", "fold"), [t for each in by_cell for t in each]
    return [*{tuple(map(test["row"].get, keys)): test for test in tests}.values()]
