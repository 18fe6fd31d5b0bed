"""One ``fit``: from a recipe to a finished run folder."""

import logging
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from lightning_mil.alerts.alarm import AlertGoal
from lightning_mil.data.splits import SplitCorpus
from lightning_mil.errors import InputError, ModelWarning, require_known_format
from lightning_mil.evaluation.baselines import BASELINES
from lightning_mil.evaluation.comparison import is_above_chance
from lightning_mil.evaluation.metrics import prefixed
from lightning_mil.evidence.cautions import nothing_selected
from lightning_mil.evidence.report import examine, write_report
from lightning_mil.evidence.scores import explain
from lightning_mil.io.files import read_json, write_json, write_table, write_text
from lightning_mil.io.folders import written_in
from lightning_mil.recipes.recipe import Recipe
from lightning_mil.runs.checkpoints import is_there
from lightning_mil.runs.console import log_notes
from lightning_mil.runs.explanation import write_tables
from lightning_mil.runs.identity import difference, identity_of
from lightning_mil.runs.outputs import OutFolder
from lightning_mil.runs.scoring import beside_baselines, evaluate, fit_baseline
from lightning_mil.runs.training import Training
from lightning_mil.store.baselines import save_baselines
from lightning_mil.store.folder import check_files, save_model
from lightning_mil.targets import Target
from lightning_mil.tasks import BagTask
from lightning_mil.tasks.reading import Reading

log = logging.getLogger(__name__)
FORMAT_VERSION = 2


def fit_run(
    recipe: Recipe, out: Path, config: dict[str, Any] | None = None, hide_text: bool = False
) -> dict[str, float] | None:
    """Train, test once and write the run, or go on with it. Only the first process gets metrics."""
    folder = OutFolder(out, "fit", recipe.data.sources(), without=[] if config else ["config.yaml"])
    if stored := _begun(out):
        recipe = recipe.of_version(stored["format_version"])
    recipe.check()
    training = Training(recipe, out)
    if not training.trainer.is_global_zero:
        if not _finished(recipe, out):
            training.run()
        return None
    folder.check()
    if metrics := _finished(recipe, out):
        log.warning("%s is already finished, and stays as it is.", out)
        return metrics
    if not recipe.convnet:
        recipe.data.check_encoder()
    with folder.claimed():
        # Another fit may have written here before this one had the lock.
        return _finished(recipe, out) or _fit(training, config, hide_text)


def read_run(run: Path) -> dict[str, Any]:
    stored = read_json(run / "run.json")
    if not isinstance(stored, dict) or not {"format_version", "identity"} <= stored.keys():
        raise InputError(
            f"{run / 'run.json'} is missing or damaged, so nothing tells what {run} was trained "
            "on. Restore it, or fit into another --out. Its model folder still predicts."
        )
    require_known_format(run, stored["format_version"], FORMAT_VERSION)
    return stored


def _begun(out: Path) -> dict[str, Any] | None:
    """``run.json``, if the folder holds work that it describes."""
    has_work = any(is_there(out / name) for name in ("checkpoints", "model", "metrics.json"))
    is_ours = is_there(out / "run.json") or "run.json" in written_in(out)
    return read_run(out) if has_work and is_ours else None


def _finished(recipe: Recipe, out: Path) -> dict[str, float] | None:
    """The metrics, if the run is whole. Work with other settings is never overwritten."""
    if not (stored := _begun(out)):
        return None
    if key := difference(stored["identity"], identity_of(recipe)):
        raise InputError(
            f"{out} holds a run with another {key}. Choose another --out, or delete it."
        )
    if not is_there(out / "metrics.json"):
        return None
    try:
        check_files(out / "model")
        if metrics := read_json(out / "metrics.json"):
            return dict(metrics)
        log.warning("%s is damaged, and is written again.", out / "metrics.json")
    except InputError as damage:
        log.warning("%s", damage)
    return None


def _fit(training: Training, config: dict[str, Any] | None, hide_text: bool) -> dict[str, float]:
    recipe, out, split = training.recipe, training.folder, training.data.split
    write_json(
        out / "run.json", {"format_version": recipe.version, "identity": identity_of(recipe)}
    )
    if config:
        write_text(out / "config.yaml", yaml.safe_dump(recipe.settled(config), sort_keys=False))
    write_table(out / "splits.csv", split.table())
    log_notes(split.corpus.notes)
    known_notes = Counter(split.corpus.notes)
    task = training.run()
    assert task is not None
    training.data.embed()
    log_notes(split.corpus.notes - known_notes)
    with recipe.applied():
        return _finish(training, task, out, hide_text)


def _finish(training: Training, task: BagTask, out: Path, hide_text: bool) -> dict[str, float]:
    data, split = training.data, training.data.split
    log.info("Testing, beside the baselines")
    corpus, test = split.corpus.subset(split.members("test")), data.bags("test")
    evidence = [explain(model, test) for model in task.per_target]
    reading = Reading.beside([own.reading for own in evidence])
    names = BASELINES if corpus.texts is not None else ["majority"]
    baselines = {name: fit_baseline(name, data, training.recipe.version) for name in names}
    metrics = prefixed("val", evaluate(task, "val", split.corpus, data.bags("val")))
    metrics |= prefixed("test", evaluate(task, "test", split.corpus, test, reading))
    metrics |= prefixed("test", beside_baselines(task, test, reading, baselines))
    record: dict[str, Any] = {
        "history": training.history,
        "metrics": metrics,
        "notes": dict(+split.corpus.notes),
        "splits": dict(Counter(split.splits)),
        "duplicates": _duplicates(split),
        "warnings": [
            f"{target.name}: " * (len(evidence) > 1) + message
            for target, own in zip(task.targets, evidence, strict=True)
            for message in _warnings(
                target, own.outputs[0], task.targets.own(target, metrics, "test")
            )
        ],
    }
    if task.alert is not None and (shortfall := task.alarm.shortfall(AlertGoal.of(task.alert))):
        record["shortfall"] = shortfall
    save_model(task, data.encoder, record, out / "model")
    save_baselines(baselines, out)
    write_json(out / "data.json", record["notes"])
    write_tables(task, reading, examined := examine(task, corpus, evidence, labelled=True), out)
    write_report(out / "report.html", task, record, examined, metrics, [], False, hide_text)
    write_json(out / "metrics.json", metrics)  # last, since it marks the run as finished
    if remark := nothing_selected(task, test):
        log.info("%s", remark)
    for message in record["warnings"]:
        warnings.warn(message, ModelWarning, stacklevel=2)
    return metrics


def _duplicates(split: SplitCorpus) -> dict[str, int]:
    tested = split.splits == "test"
    in_test = np.repeat(tested, np.diff(split.corpus.offsets))
    texts, bags = split.corpus.short_keys, split.corpus.bag_keys
    return {
        "texts": int(np.isin(texts[in_test], texts[~in_test]).sum()),
        "of": int(in_test.sum()),
        "bags": int(np.isin(bags[tested], bags[~tested]).sum()),
    }


def _warnings(target: Target, outputs: np.ndarray, metrics: dict[str, float]) -> list[str]:
    messages, metric = [], target.headline
    if len(predicted := set(target.columns(outputs)["prediction"].tolist())) == 1:
        messages.append(f"The model predicts {min(predicted)!r} for every test bag.")
    if metrics[metric] <= metrics[f"majority_{metric}"]:
        messages.append(f"The model does no better than {target.constant_guess}.")
    if not is_above_chance(target, metrics):
        low, chance = metrics[f"{metric}_low"], metrics[f"chance_{metric}"]
        messages.append(
            f"The model is not clearly above chance: its {metric} may be as low as {low:.2f}, and "
            f"guessing gives {chance:.2f}. `analyze` or `compare --folds 5` tests on every bag."
        )
    return messages
