"""One method on one split. Its result is one JSON file, claimed by a lock.

So any number of workers can share a comparison or a study, and a rerun does only what is missing.
"""

import json
import logging
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import chain, product
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from lightning_mil.bags import BagSet
from lightning_mil.cluster.workers import ONE_DEVICE
from lightning_mil.console import without_epochs
from lightning_mil.corpus.splits import SplitCorpus
from lightning_mil.data.view import DataView, Placement
from lightning_mil.evaluation.baselines import BASELINES
from lightning_mil.evaluation.metrics import prefixed
from lightning_mil.model.bag_model import BagModel
from lightning_mil.model.scoring import Answers, answers_by_part, evaluate, fit_baseline
from lightning_mil.recipes.recipe import Recipe
from lightning_mil.runs.identity import Identity, data_identity, identity_of, require_same
from lightning_mil.runs.methods import file_name
from lightning_mil.runs.training import Training
from lightning_mil.store import migrations
from lightning_mil.tables.files import read_json, write_json, write_text
from lightning_mil.targets import Target

log = logging.getLogger(__name__)
FURTHER_METRICS = ("accuracy", "auroc", "calibration_error", "mae", "pearson_r")
DELAY_METRICS = ("median_delay", "erde_5", "erde_50", "latency_f1")
MODEL_METRICS = ("witness_recall", "tokens_read", "alert_precision", "alert_recall", *DELAY_METRICS)
SplitResult = dict[str, Any]  # one method's outputs for one target on one split, as stored
Addition = Callable[[BagModel, DataView], dict[str, Any]]  # stored with a model's first test


@dataclass(frozen=True)
class Cell:
    method: str
    seed: int
    fold: int
    file: Path
    progress: str  # its place among all cells

    @property
    def started(self) -> Path:
        """Holds its identity while it is worked on, in the folder of its checkpoints."""
        return self.file.with_suffix("") / "started.json"

    def identity(self, recipe: Recipe) -> Identity:
        if self.method in BASELINES:
            return data_identity(recipe.data)
        if not self.file.exists():
            recipe.check()
        return identity_of(recipe)

    def run(self, recipe: Recipe, addition: Addition | None = None) -> None:
        """Unless it is done, or another worker has it."""
        claim({self: (identity := self.identity(recipe))})
        with suppress(Timeout), FileLock(self.file.with_suffix(".lock"), blocking=False):
            if not self.file.exists():
                result = {"tests": self._run_timed(recipe, addition)}
                write_text(self.file, json.dumps(migrations.record_of("cell", identity) | result))
            shutil.rmtree(self.started.parent, ignore_errors=True)

    def tests(self) -> list[SplitResult]:
        """None yet, if it is not done."""
        return migrations.tests_in(stored) if (stored := read_json(self.file)) else []

    def _run_timed(self, recipe: Recipe, addition: Addition | None) -> list[SplitResult]:
        split = recipe.data.split
        if self.method in BASELINES:
            testing = self._test_baseline(split)
        else:
            trainer = recipe.trainer | ONE_DEVICE
            trainer["logger"] = trainer.get("logger") or False
            training = Training(replace(recipe, trainer=trainer).untrained(), self.started.parent)
            if not recipe.convnet:  # features are shared by all methods, and count towards none
                placement = Placement(training.trainer.strategy.root_device)
                DataView(recipe.data, placement).bags("train")
            testing = self._test_model(training, addition)
        started = time.perf_counter()
        tests = list(testing)
        seconds, shown = round(time.perf_counter() - started, 2), []
        for test in tests:
            row, metric = test["row"], target_of(test).headline
            row["seconds"] = seconds
            if len(split.targets) == 1:
                del row["target"]
            if row["method"] == self.method:
                shown.append(f"{row.get('target', '')} {metric} {row[metric]:.3f}".strip())
        where = f"{self.progress} {self.method}, seed {self.seed}, fold {self.fold}"
        log.info("%s: %s (%.0f s)", where, ", ".join(shown), seconds)
        return tests

    def _test_baseline(self, split: SplitCorpus) -> Iterator[SplitResult]:
        targets, baselines = split.targets, fit_baseline(self.method, split)
        sides = (targets.labelled(split.bags(name)) for name in ("val", "test"))
        for target, baseline, (_, val), (_, bags) in zip(targets, baselines, *sides, strict=True):
            val_score = target.measure(target.headline, baseline.outputs(val), val.targets)
            answers = Answers.of_baseline(baseline, bags)
            yield self._result(self.method, target, bags, answers, val_score)

    def _test_model(self, training: Training, addition: Addition | None) -> Iterator[SplitResult]:
        """With covariates, the method's own name stands for the language alone."""
        with without_epochs():
            task, data, history = training.run_alone()
        model, corpus, targets = task.model, data.split.corpus, task.model.targets
        output = model.read(tested := data.bags("test"))
        metrics = prefixed("val", evaluate(model, "val", corpus, data.bags("val")))
        metrics |= prefixed("test", evaluate(model, "test", corpus, tested, output))
        names = {"language": self.method, "controls": "controls"}
        names["model"] = f"{self.method}+controls"
        added = addition(model, data) if addition else {}
        for target_model, bags, target_output in model.by_target(tested, output):
            target, parts = target_model.target, answers_by_part(target_model, bags, target_output)
            epochs = [targets.unkeyed(target, each, "val") for each in history.get("main", [])]
            val_score = targets.unkeyed(target, metrics, "val")[target.headline]
            for part in [part for part in names if part in parts]:
                name = names[part] if len(parts) > 1 else self.method
                test = self._result(name, target, bags, parts[part], val_score)
                if part != "controls":
                    is_controlled = name != self.method
                    if margin := target_model.margin(model.interval, is_controlled=is_controlled):
                        test |= margin._asdict()
                    test["epochs"] = _best_epoch(epochs, task.main_phase.warmup_epochs) + 1
                    scores = targets.unkeyed(target, metrics, "test")
                    test["row"] |= {key: scores[key] for key in MODEL_METRICS if key in scores}
                if name != self.method:  # validation scores the language alone
                    del test["row"][f"val_{target.headline}"]
                yield test | added
                added = {}

    def _result(
        self, method: str, target: Target, bags: BagSet, answers: Answers, val: float
    ) -> SplitResult:
        outputs, shift = answers
        scores, metric = target.score(outputs, bags.targets, shift), target.headline
        row = {"target": target.name, "method": method, "seed": self.seed, "fold": self.fold}
        row |= {metric: scores[metric], "seconds": 0.0, f"val_{metric}": val}
        return {
            "row": row | {name: scores[name] for name in FURTHER_METRICS if name in scores},
            "target": asdict(target),
            "bags": bags.ids.tolist(),
            "people": None if bags.people is None else bags.people.tolist(),
            "groups": bags.groups.tolist(),
            "targets": bags.targets.tolist(),
            "predicted": target.decide(outputs + shift).tolist(),
            "outputs": outputs[0].tolist(),
            "shift": shift.tolist(),
        }


def claim(identities: Mapping[Cell, Identity]) -> None:
    """Check that these cells hold no other work, and give each new one its identity.

    So two commands with different options can never fill in each other's cells.
    """
    (folder := next(iter(identities)).file.parent).mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "claim.lock"):
        new = [cell for cell, identity in identities.items() if not _is_claimed(cell, identity)]
        for cell in new:
            write_json(cell.started, migrations.record_of("cell", identities[cell]))


def _is_claimed(cell: Cell, identity: Identity) -> bool:
    for file in (cell.started, cell.file):  # in this order, since a worker may be finishing it
        if stored := read_json(file):
            require_same("cell", stored, identity, file)
            return True
        if file.exists():
            log.warning("%s is damaged, so that cell is run again.", file)
            file.unlink()
            shutil.rmtree(cell.started.parent, ignore_errors=True)
    return False


def cells_in(out: Path, methods: Sequence[str], seeds: Sequence[int], folds: int) -> list[Cell]:
    """In the order in which they are worked on."""
    cells, places = [], [*product(seeds, range(folds), methods)]
    for number, (seed, fold, method) in enumerate(places, 1):
        file = out / "cells" / f"{file_name(method)}-seed{seed}-fold{fold}.json"
        cells.append(Cell(method, seed, fold, file, f"[{number}/{len(places)}]"))
    return cells


def require_continuable(out: Path, *further_records: Any) -> None:
    """Before anything is trained beside what the folder holds."""
    files = [*out.glob("cells/[!.]*.json"), *out.glob("cells/*/started.json")]
    migrations.require_continuable("cell", chain(map(read_json, files), further_records), out)


def target_of(test: SplitResult) -> Target:
    return Target.from_stored(**test["target"])


def _best_epoch(epochs: list[dict[str, float]], warmup_epochs: int) -> int:
    first = max(min(warmup_epochs, len(epochs) - 1), 0)
    return first + int(np.argmax([each.get("score", -np.inf) for each in epochs[first:]] or [0]))
