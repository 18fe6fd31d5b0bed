"""The study of RL-MIL (Ziabari et al., 2024): each method on each task, searched and then repeated.

Any number of workers share it. Each takes the next entry of the tables that is neither done nor
held by another, and the last writes the tables.
"""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock, Timeout

from lightning_mil.errors import InputError, require_positive, suggest
from lightning_mil.options import as_names
from lightning_mil.recipes.configs import as_config
from lightning_mil.recipes.parser import RecipeParser
from lightning_mil.runs.cells import Cell
from lightning_mil.runs.tune import tune
from lightning_mil.store.outputs import OutFolder
from lightning_mil.store.yamls import config_argument, read_yaml
from lightning_mil.tables.files import read_json, write_json, write_table

log = logging.getLogger(__name__)
FOUNDATIONS = ("authority", "care", "fairness", "loyalty", "purity")
TOXIC_TASKS = ("toxic10", "toxic5")
TASKS = (
    *("congress-age", "congress-gender", "congress-party"),
    *(f"mfq-{name}" for name in FOUNDATIONS),
    *TOXIC_TASKS,
)
POOLINGS = ("Attention", "Max", "Mean", "RepSet")
METHODS = ("mean-mlp", "mil", "ensemble", "rl-paper")
TASK_OPTIONS = ("data.path", "data.label", "data.ages", "data.class_path")
METHOD_SECTIONS = ("model", "blend", "convnet", "alert", "config")
File = str | os.PathLike[str]


@dataclass(frozen=True)
class Entry:
    """One number of the paper's tables."""

    task: str
    method: str
    pooling: str = ""

    @property
    def name(self) -> str:
        return f"{self.task}/{self.method}-{self.pooling.lower()}".removesuffix("-")


def paper(
    out: File,
    *,
    toxic: File | None = None,
    congress: File | None = None,
    ages: File | None = None,
    mfq: File | None = None,
    tasks: str | Sequence[str] | None = None,
    poolings: str | Sequence[str] | None = None,
    trials: int = 50,
    seeds: int = 10,
    grace: float = 120.0,
    seed_everything: int = 0,
    data_options: dict[str, Any] | None = None,
    trainer: dict[str, Any] | None = None,
) -> dict[str, pd.DataFrame] | None:
    """The tables by their files' names, or None while other workers still hold entries.

    ``data_options``, such as the encoder, go to every task's DataModule.
    """
    require_positive(trials=trials, seeds=seeds, grace=grace)
    refuse_options_of_tasks([f"data.{name}" for name in data_options or {}])
    shared = {"seed_everything": seed_everything, "trainer": trainer}
    shared = {key: value for key, value in shared.items() if value}
    config = config_argument(as_config(shared | {"data": {"init_args": data_options or {}}}))
    paths = {"toxic": toxic, "congress": congress, "ages": ages, "mfq": mfq}
    by_task = _data_arguments(paths, _chosen(tasks, TASKS))
    arguments = {task: [*flags, config] for task, flags in by_task.items()}
    chosen, out = _chosen(poolings, POOLINGS) or POOLINGS, Path(out).expanduser()
    study = _PaperStudy(arguments, chosen, trials, seeds, grace, out)
    recipes = (RecipeParser([f"--config=paper/{t}", *arguments[t]]).recipe() for t in arguments)
    sources = [file for recipe in recipes for file in recipe.data.sources()]
    with OutFolder(out, "paper", sources).claimed(shared=True):
        while [entry for entry in study.entries() if study.take(entry)]:
            pass  # look again: a worker may have died meanwhile
    if not all(results := [study.results(entry) for entry in study.entries()]):
        return None
    tables = tables_of(pd.DataFrame([row for rows in results for row in rows]))
    for name, table in tables.items():
        write_table(out / name, table)
    return tables


def refuse_options_of_tasks(flags: Iterable[str]) -> None:
    for flag in sorted(flags):
        if flag in TASK_OPTIONS or flag.partition(".")[0] in METHOD_SECTIONS:
            raise InputError(
                f"--{flag} cannot be given: the study sets its own tasks and models. "
                "Their data is --toxic, --congress with --ages, and --mfq."
            )


def _chosen(given: str | Sequence[str] | None, known: Sequence[str]) -> list[str]:
    for name in (names := as_names(given)):
        if name not in known:
            raise InputError(f"The paper has no {name!r}. {suggest(name, known)}")
    return [name for name in known if name in names]


@dataclass(frozen=True)
class _PaperStudy:
    """``tasks`` has each task's arguments: where its data is, and the user's other options."""

    tasks: dict[str, list[str]]
    poolings: Sequence[str]
    trials: int
    seeds: int
    grace: float
    out: Path

    def entries(self) -> Iterator[Entry]:
        """The policies come last, since each needs its classifier's search."""
        for method in METHODS:
            for pooling in [""] if method == "mean-mlp" else self.poolings:
                yield from (Entry(task, method, pooling) for task in self.tasks)

    def _folder(self, entry: Entry) -> Path:
        return self.out / "entries" / entry.name

    def _asked(self, entry: Entry) -> dict[str, Any]:
        return {"arguments": self.tasks[entry.task], "trials": self.trials, "seeds": self.seeds}

    def results(self, entry: Entry) -> list[dict[str, Any]]:
        """One row a seed, once it is done. Under other options, its work is checked anew."""
        stored = read_json(self._folder(entry) / "done.json") or {}
        return stored["rows"] if stored.get("asked") == self._asked(entry) else []

    def take(self, entry: Entry) -> bool:
        """Whether this worker has just done it."""
        (folder := self._folder(entry)).mkdir(parents=True, exist_ok=True)
        with suppress(Timeout), FileLock(folder / "entry.lock", blocking=False):
            if not self.results(entry):
                log.info("%s", entry.name)
                rows = list(self._repeat(entry, self._search(entry)))
                write_json(folder / "done.json", {"asked": self._asked(entry), "rows": rows})
                return True
        return False

    def _search(self, entry: Entry) -> Path:
        """The file of the best settings. A search that another worker has begun, this one joins."""
        arguments, space = self._policy(entry) if entry.method == "rl-paper" else self._core(entry)
        recipe, out = (cli := RecipeParser(arguments)).recipe(), self._folder(entry) / "search"
        search = partial(tune, trials=self.trials, study="paper", grace=self.grace)
        search(recipe.data, out, recipe.model, space=space, trainer=cli.as_dict()["trainer"])
        return out / "best.yaml"

    def _core(self, entry: Entry) -> tuple[list[str], str]:
        """Appendix A.4."""
        arguments = [f"--config=paper/{entry.task}", f"--config=methods/{entry.method}"]
        arguments += [f"--model.pooling={entry.pooling}"] * bool(entry.pooling)
        space = "paper-repset" if entry.pooling == "RepSet" else "paper-classifier"
        return [*arguments, *self.tasks[entry.task]], space

    def _policy(self, entry: Entry) -> tuple[list[str], str]:
        """Appendix A.5. The classifier is pretrained with the best settings of MIL."""
        core = self._search(replace(entry, method="mil"))
        epochs = read_yaml(core)["model"]["init_args"]["epochs"]
        arguments = [f"--config={core}", "--config=paper/parts/rl-mil"]
        arguments += [f"--model.pretrain_epochs={epochs}", "--model.patience=100"]
        return arguments, "paper-policy"

    def _repeat(self, entry: Entry, best: Path) -> Iterator[dict[str, Any]]:
        """Only the training seed changes. Another split would test on bags that the search saw."""
        recipe = RecipeParser([f"--config={best}"]).recipe()
        recipe.check()  # it reads the data once for all seeds
        for number in range(self.seeds):
            seed = recipe.data.seed + number
            file = self._folder(entry) / "cells" / f"seed{seed}.json"
            cell = Cell(entry.method, seed, 0, file, f"[{number + 1}/{self.seeds}]")
            cell.run(replace(recipe, data=recipe.data.with_options(training_seed=seed)))
            (test,) = cell.tests()
            yield vars(entry) | test["row"]


def _data_arguments(paths: dict[str, File | None], names: Sequence[str]) -> dict[str, list[str]]:
    """Where each task's data is. Without ``names``, every task whose data is given."""
    found = {}
    for task in TASKS:
        needed = {"path": "toxic" if task in TOXIC_TASKS else task.partition("-")[0]}
        needed |= {"ages": "ages"} if task == "congress-age" else {}
        if lacking := [flag for flag in needed.values() if not paths[flag]]:
            if task in names or (not names and lacking == ["ages"]):
                raise InputError(f"The task {task} needs --{lacking[0]}. Or choose with --tasks.")
        elif task in names or not names:
            found[task] = [
                f"--data.{option}={Path(paths[flag] or '').expanduser().absolute()}"
                for option, flag in needed.items()
            ]
    if not found:
        raise InputError("Give the data of at least one task: --toxic, --congress or --mfq.")
    return found


def tables_of(results: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Test macro-F1. Tables 2 and 3 take the seed that validated best, and table 4 the mean."""
    seeds = results.groupby(["method", "pooling", "task"], sort=False)
    chosen = results.loc[seeds["val_macro_f1"].idxmax()]
    rows = ["method", "pooling"]
    best = chosen.pivot_table("macro_f1", rows, "task", sort=False)
    toxic = [task for task in TOXIC_TASKS if task in best]
    speakers = best.drop(columns=toxic)
    spread = seeds["macro_f1"].agg(["mean", "std"]).rename(columns={"std": "deviation"})
    spread = spread.unstack("task").reindex(best.index)
    toxic_columns = {
        f"{task} {name}": spread[name, task] for task in toxic for name in ("mean", "deviation")
    }
    tables = {"results.csv": results}
    if len(speakers.columns):
        tables["table2.csv"] = speakers.assign(average=speakers.mean(axis=1)).reset_index()
    if toxic:
        tables["table3.csv"] = best[toxic].reset_index()
        tables["table4.csv"] = pd.DataFrame(toxic_columns).reset_index()
    return tables
