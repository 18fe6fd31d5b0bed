"""One method on one split. Its result is one JSON file, claimed by a lock.

So any number of workers can share a comparison or a study, and a rerun does only what is missing.
"""

import json
import logging
import shutil
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from lightning_mil.bags import BagSet
from lightning_mil.errors import InputError, require_known_format
from lightning_mil.evaluation.baselines import BASELINES
from lightning_mil.evaluation.metrics import prefixed
from lightning_mil.io.files import read_json, write_json, write_text
from lightning_mil.recipes.recipe import Recipe
from lightning_mil.runs.console import without_epochs
from lightning_mil.runs.identity import difference, identity_of
from lightning_mil.runs.scoring import evaluate, fit_baseline, outputs_by_part
from lightning_mil.runs.training import Training
from lightning_mil.runs.workers import ONE_DEVICE
from lightning_mil.targets import Target

log = logging.getLogger(__name__)
FORMAT_VERSION = 3
EXTRAS = ("accuracy", "auroc", "calibration_error", "mae", "pearson_r")
OF_MODELS: tuple[str, ...] = (
    "witness_recall",
    "tokens_read",
    "alert_precision",
    "alert_recall",
    "median_delay",
)
OF_MODELS += ("erde_5", "erde_50", "latency_f1")
Test = dict[str, Any]  # one method's outputs for one target on one split, as stored


@dataclass(frozen=True)
class Cell:
    method: str
    seed: int
    fold: int
    file: Path
    progress: str  # its place among all cells

    def run(self, recipe: Recipe) -> None:
        """Unless it is done, or another worker has it."""
        recipe.trainer = (
            recipe.trainer | ONE_DEVICE | {"logger": recipe.trainer.get("logger") or False}
        )
        identity = identity_of(recipe)
        if self.method in BASELINES:
            identity = {key: identity[key] for key in ("seed", "data")}
        self.file.parent.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(self.file.with_suffix(".lock"), blocking=False):
                self._claimed(recipe, identity)
        except Timeout:
            return

    def tests(self) -> list[Test]:
        """None yet, if it is not done. Before version 3, a cell was one test."""
        stored = read_json(self.file)
        return list(stored.get("tests", [stored])) if stored else []

    def _claimed(self, recipe: Recipe, identity: dict[str, Any]) -> None:
        work = self.file.with_suffix("")
        for record in (self.file, work / "started.json"):
            if record.exists() and not (stored := read_json(record)):
                log.warning("%s is damaged, so that cell is run again.", record)
                record.unlink()
                shutil.rmtree(work, ignore_errors=True)
            elif record.exists():
                require_known_format(record, stored["format_version"], FORMAT_VERSION)
                if key := difference(stored["identity"], identity):
                    raise InputError(f"{record} was run with another {key}. Choose another --out.")
        if self.file.exists():
            return
        if self.method not in BASELINES:
            recipe.check()
        result = {
            "format_version": FORMAT_VERSION,
            "defaults": recipe.version,
            "identity": identity,
        }
        write_json(work / "started.json", result)
        write_text(self.file, json.dumps(result | {"tests": self._timed(recipe, work)}))
        shutil.rmtree(work)

    def _timed(self, recipe: Recipe, work: Path) -> list[Test]:
        training = None if self.method in BASELINES else Training(recipe, work)
        if training and not recipe.convnet:
            recipe.data.run_on(training.trainer.strategy.root_device)
            recipe.data.embed()  # shared by all methods, so it counts towards none
        started = time.perf_counter()
        tests = list(self._of_model(training) if training else self._of_baseline(recipe))
        seconds, shown = round(time.perf_counter() - started, 2), []
        for test in tests:
            row, metric = test["row"], target_of(test).headline
            row["seconds"] = seconds
            if row["method"] == self.method:
                shown.append(f"{row.get('target', '')} {metric} {row[metric]:.3f}".strip())
        where = f"{self.progress} {self.method}, seed {self.seed}, fold {self.fold}"
        log.info("%s: %s (%.0f s)", where, ", ".join(shown), seconds)
        return tests

    def _of_baseline(self, recipe: Recipe) -> Iterator[Test]:
        data, targets = recipe.data, recipe.data.split.to_predict
        baselines = fit_baseline(self.method, data, recipe.version)
        sides = (targets.known(data.bags(split)) for split in ("val", "test"))
        for target, baseline, (_, val), (_, bags) in zip(targets, baselines, *sides, strict=True):
            checked = target.measure(target.headline, baseline.outputs(val), val.targets)
            yield self._test(
                self.method, target, bags, baseline.outputs(bags), checked, len(targets)
            )

    def _of_model(self, training: Training) -> Iterator[Test]:
        """With covariates, the method's own name stands for the language alone."""
        with without_epochs():
            task = training.run()
        assert task is not None
        data, targets = training.data, task.targets
        reading = task.read_all(tested := data.served("test"))
        metrics = prefixed("val", evaluate(task, "val", data.split.corpus, data.served("val")))
        metrics |= prefixed("test", evaluate(task, "test", data.split.corpus, tested, reading))
        for model, bags, own in task.apart(tested, reading):
            target, parts = model.target, outputs_by_part(model, bags, own)
            names = {
                "language": self.method,
                "controls": "controls",
                "model": f"{self.method}+controls",
            }
            checked = targets.own(target, metrics, "val")[target.headline]
            for part in [part for part in names if part in parts]:
                name = names[part] if len(parts) > 1 else self.method
                test = self._test(name, target, bags, parts[part], checked, len(targets))
                if part != "controls":
                    test["margin"] = task.margin(model, is_controlled=name != self.method)
                    test["epochs"] = task.best_epoch(target) + 1
                    scores = targets.own(target, metrics, "test")
                    test["row"] |= {key: scores[key] for key in OF_MODELS if key in scores}
                if name != self.method:  # validation scores the language alone
                    del test["row"][f"val_{target.headline}"]
                yield test

    def _test(
        self,
        method: str,
        target: Target,
        bags: BagSet,
        outputs: np.ndarray,
        val: float,
        n_targets: int,
    ) -> Test:
        scores, metric = target.score(outputs, bags.targets), target.headline
        row = {"method": method, "seed": self.seed, "fold": self.fold}
        row = ({"target": target.name} if n_targets > 1 else {}) | row
        row |= {metric: scores[metric], "seconds": 0.0, f"val_{metric}": val}
        return {
            "row": row | {name: scores[name] for name in EXTRAS if name in scores},
            "target": asdict(target),
            "bags": bags.ids.tolist(),
            "people": None if bags.people is None else bags.people.tolist(),
            "groups": bags.groups.tolist(),
            "targets": bags.targets.tolist(),
            "predicted": target.decide(outputs).tolist(),
            "outputs": outputs[0].tolist(),
        }


def target_of(test: Test) -> Target:
    if "target" in test:
        return Target.of(**test["target"])
    return Target.of([str(number) for number in range(test["n_classes"])])


def defaults_in(out: Path) -> int:
    """Work that an earlier release began goes on with that release's defaults."""
    begun = map(read_json, [*out.glob("cells/[!.]*.json"), *out.glob("cells/*/started.json")])
    found = (stored.get("defaults", stored["format_version"]) for stored in begun if stored)
    return int(min([Recipe.version, *found]))


def distinct(tests: list[Test]) -> list[Test]:
    """Each model brings the same ``controls`` for a split, and one will do."""
    keys = [
        tuple(test["row"].get(k) for k in ("target", "method", "seed", "fold")) for test in tests
    ]
    return list(dict(zip(keys, tests, strict=True)).values())
