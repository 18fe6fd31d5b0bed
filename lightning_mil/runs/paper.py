"""The study of RL-MIL (Ziabari et al., 2024): each method on each task, searched and then repeated.

Any number of workers share it. Each takes the next entry of the tables that is neither done nor
held by another, and the last writes the tables.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock, Timeout

from lightning_mil.errors import InputError, require_positive
from lightning_mil.io.files import read_json, write_json, write_table
from lightning_mil.recipes.parser import RecipeParser
from lightning_mil.recipes.yamls import read_yaml
from lightning_mil.runs.cells import Cell
from lightning_mil.runs.outputs import OutFolder
from lightning_mil.runs.tune import Search, read_space, tune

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


@dataclass(frozen=True)
class Entry:
    """One number of the paper's tables."""

    task: str
    method: str
    pooling: str = ""

    @property
    def name(self) -> str:
        return f"{self.task}/{self.method}-{self.pooling.lower()}".removesuffix("-")


@dataclass(frozen=True)
class PaperStudy:
    """``tasks`` has each task's arguments: where its data is, and the user's other options."""

    tasks: dict[str, list[str]]
    poolings: Sequence[str]
    trials: int
    seeds: int
    grace: float
    out: Path

    def run(self) -> dict[str, pd.DataFrame] | None:
        """The tables by their files' names, or None while other workers still hold entries."""
        require_positive(trials=self.trials, seeds=self.seeds, grace=self.grace)
        sources = [
            source
            for task in self.tasks
            for source in self._parser([f"--config=paper/{task}"], task).recipe().data.sources()
        ]
        with OutFolder(self.out, "paper", sources).claimed(shared=True):
            while [entry for entry in self.entries() if self._take(entry)]:
                pass  # look again: a worker may have died meanwhile
        results = [self._results(entry) for entry in self.entries()]
        if not all(results):
            return None
        tables = tables_of(pd.DataFrame([row for rows in results for row in rows]))
        for name, table in tables.items():
            write_table(self.out / name, table)
        return tables

    def entries(self) -> Iterator[Entry]:
        """The policies come last, since each needs its classifier's search."""
        for method in METHODS:
            for pooling in [""] if method == "mean-mlp" else self.poolings:
                yield from (Entry(task, method, pooling) for task in self.tasks)

    def _folder(self, entry: Entry) -> Path:
        return self.out / "entries" / entry.name

    def _asked(self, entry: Entry) -> dict[str, Any]:
        return {"arguments": self.tasks[entry.task], "trials": self.trials, "seeds": self.seeds}

    def _results(self, entry: Entry) -> list[dict[str, Any]]:
        """One row a seed, once it is done. Under other options, its work is checked anew."""
        stored = read_json(self._folder(entry) / "done.json") or {}
        return stored["rows"] if stored.get("asked") == self._asked(entry) else []

    def _take(self, entry: Entry) -> bool:
        """Whether this worker has just done it."""
        (folder := self._folder(entry)).mkdir(parents=True, exist_ok=True)
        with suppress(Timeout), FileLock(folder / "entry.lock", blocking=False):
            if not self._results(entry):
                log.info("%s", entry.name)
                rows = list(self._repeat(entry, self._search(entry)))
                write_json(folder / "done.json", {"asked": self._asked(entry), "rows": rows})
                return True
        return False

    def _parser(self, arguments: list[str], task: str) -> RecipeParser:
        return RecipeParser([*arguments, *self.tasks[task]])

    def _search(self, entry: Entry) -> Path:
        """The file of the best settings. A search that another worker is at, this one joins."""
        out = self._folder(entry) / "search"
        config, space = self._policy(entry) if entry.method == "rl-paper" else self._core(entry)
        journal = str(out / "study.journal")
        tune(Search(config, read_space(space), self.trials, 1, out, journal, "paper", self.grace))
        return out / "best.yaml"

    def _core(self, entry: Entry) -> tuple[dict[str, Any], str]:
        """Appendix A.4."""
        arguments = [f"--config=paper/{entry.task}", f"--config=methods/{entry.method}"]
        arguments += [f"--model.pooling={entry.pooling}"] * bool(entry.pooling)
        space = "paper-repset" if entry.pooling == "RepSet" else "paper-classifier"
        return self._parser(arguments, entry.task).as_dict(), space

    def _policy(self, entry: Entry) -> tuple[dict[str, Any], str]:
        """Appendix A.5. The classifier is pretrained with the best settings of MIL."""
        core = self._search(replace(entry, method="mil"))
        epochs = read_yaml(core)["model"]["init_args"]["epochs"]
        arguments = [f"--config={core}", "--config=paper/parts/rl-mil"]
        arguments += [f"--model.pretrain_epochs={epochs}", "--model.patience=100"]
        return RecipeParser(arguments).as_dict(), "paper-policy"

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


def task_arguments(paths: dict[str, str | None], names: Sequence[str]) -> dict[str, list[str]]:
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
    of_toxic = {f"{task} {of}": spread[of, task] for task in toxic for of in ("mean", "deviation")}
    tables = {"results.csv": results}
    if len(speakers.columns):
        tables["table2.csv"] = speakers.assign(average=speakers.mean(axis=1)).reset_index()
    if toxic:
        tables["table3.csv"] = best[toxic].reset_index()
        tables["table4.csv"] = pd.DataFrame(of_toxic).reset_index()
    return tables
