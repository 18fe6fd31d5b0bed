"""One ``fit``: from a recipe to a finished run folder."""

import logging
import os
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from lightning_mil.cluster.ranks import ending_together
from lightning_mil.console import log_notes
from lightning_mil.corpus.splits import SplitCorpus
from lightning_mil.corpus.summary import log_columns, write_data_summary
from lightning_mil.data import BagDataModule
from lightning_mil.data.view import DataView
from lightning_mil.errors import InputError, ModelWarning
from lightning_mil.evaluation.comparison import is_above_chance
from lightning_mil.evaluation.metrics import prefixed
from lightning_mil.evidence.cautions import nothing_selected, unchecked
from lightning_mil.evidence.scores import Evidence, explain
from lightning_mil.loading import load
from lightning_mil.model.bag_model import BagModel
from lightning_mil.model.fitting import BlendPart
from lightning_mil.model.output import ModelOutput
from lightning_mil.model.scoring import baseline_names, beside_baselines, evaluate, fit_baseline
from lightning_mil.predictor.files import write_explanation
from lightning_mil.predictor.inputs import Inputs, Reader
from lightning_mil.predictor.predictor import Predictor
from lightning_mil.predictor.stored_run import StoredRun, read_run
from lightning_mil.recipes.configs import config_to_repeat, with_built_trainer
from lightning_mil.recipes.recipe import Recipe, with_blend_and_alert
from lightning_mil.runs.checkpoints import is_there
from lightning_mil.runs.identity import identity_of, require_same
from lightning_mil.runs.training import Trained, Training
from lightning_mil.store import migrations
from lightning_mil.store.baselines import save_baselines
from lightning_mil.store.folder import check_files, save_model
from lightning_mil.store.outputs import OutFolder, hides_text
from lightning_mil.tables.files import read_json, write_json, write_table, write_text
from lightning_mil.tables.folders import written_in
from lightning_mil.targets import Target
from lightning_mil.tasks import BagTask, DocumentConvNet, ReinforcedMIL
from lightning_mil.verdicts.agreement import Agreement
from lightning_mil.verdicts.judged import JudgedTexts
from lightning_mil.verdicts.loop import ReviewLoop

log = logging.getLogger(__name__)


def fit(
    data: BagDataModule,
    out: str | os.PathLike[str],
    model: BagTask | None = None,
    *,
    blend: Sequence[BlendPart] | None = None,
    convnet: DocumentConvNet | None = None,
    hide_text: bool | None = None,
    trainer: dict[str, Any] | None = None,
) -> dict[str, float]:
    """Do what the ``fit`` command does, leave ``model`` trained, and return the metrics.

    ``trainer`` holds arguments of Lightning's ``Trainer``, as objects or as a YAML names them.
    Under DDP, only the first process gets the metrics.
    """
    task, folder = with_blend_and_alert(model or ReinforcedMIL(), blend), Path(out).expanduser()
    metrics = fit_run(Recipe(data, task, convnet, trainer or {}), folder, hide_text)
    if model and metrics:  # the folder may have been finished before
        stored = _stored_predictor(folder, model)
        model.take_trained(stored.model.whole_state())
        model.embedding = stored.embedding
    elif model and model is not task and task.is_built:
        model.take_trained(task.state_dict())
    return metrics or {}


@ending_together()
def fit_run(recipe: Recipe, out: Path, hide_text: bool | None = None) -> dict[str, float] | None:
    """Train, test once and write the run, or go on with it. Only the first process gets metrics."""
    config, recipe = config_to_repeat(recipe), with_built_trainer(recipe)
    recipe = replace(recipe, data=recipe.model.with_optional_labels(recipe.data))
    folder = OutFolder(out, "fit", recipe.data.sources(), without=[] if config else ["config.yaml"])
    training = Training(recipe, out)
    is_first = training.trainer.is_global_zero
    if is_first:
        folder.check()
    if metrics := _finished(recipe, out):
        if is_first and hide_text not in (None, hides_text(out)):
            with folder.claimed():
                _write_report_again(recipe, out, bool(hide_text))
                folder.keep_hiding(bool(hide_text))
        elif is_first:
            log.warning("%s is already finished, and stays as it is.", out)
        return metrics if is_first else None
    recipe.check()
    if not is_first:
        training.run()
        return None
    run = migrations.record_of("run", identity_of(recipe))  # which refuses a bad encoder
    with folder.claimed():
        # Another fit may have written here before this one had the lock.
        folder.keep_hiding(hide_text := folder.hides_text(hide_text))
        if metrics := _finished(recipe, out):
            return metrics
        write_json(out / "run.json", run)
        if config:
            _write_config(out, config, hide_text)
        return _finish(_train(training), run, out, hide_text)


def _finished(recipe: Recipe, out: Path) -> dict[str, float] | None:
    """The metrics, if the run is whole. Work with other settings is never overwritten."""
    has_work = any(is_there(out / name) for name in ("checkpoints", "model", "metrics.json"))
    if not (has_work and (is_there(out / "run.json") or "run.json" in written_in(out))):
        return None
    stored = read_run(out)
    metrics, manifest = _whole_run(out)
    if not metrics:
        migrations.require_continuable("run", [stored], out)
    require_same("run", stored, identity := identity_of(recipe), out, StoredRun(out))
    if "identity" in manifest.get("record", {}):
        require_same("run", manifest["record"], identity, out / "model")
    return metrics


def _whole_run(out: Path) -> tuple[dict[str, float] | None, dict[str, Any]]:
    """Its metrics and its model's manifest, unless one of them is missing or damaged."""
    if not is_there(out / "metrics.json"):
        return None, {}
    try:
        manifest = check_files(out / "model")
        if metrics := read_json(out / "metrics.json"):
            return dict(metrics), manifest
        log.warning("%s is damaged, and is written again.", out / "metrics.json")
    except InputError as damage:
        log.warning("%s", damage)
    return None, {}


def _write_config(out: Path, config: dict[str, Any], hide_text: bool) -> None:
    config = config | {"hide_text": hide_text or None}
    write_text(out / "config.yaml", yaml.safe_dump(config, sort_keys=False))


def _train(training: Training) -> Trained:
    split = training.recipe.data.split
    write_table(training.folder / "splits.csv", split.table())
    log_columns(split.corpus)
    log_notes(split.corpus.notes)
    known_notes = Counter(split.corpus.notes)
    trained = training.run_alone()
    trained.data.bags("test")  # a resumed run may not have embedded yet
    log_notes(split.corpus.notes - known_notes)
    return trained


def _finish(trained: Trained, run: dict[str, Any], out: Path, hide_text: bool) -> dict[str, float]:
    """It shows the test bags or, where no bag has a label, all bags."""
    task, data, history = trained
    model, split = task.model, data.split
    shown = "test" if split.has_labels else "train"
    inputs = Inputs.from_split(Reader(model, data.encoder, None), data.source, split, shown)
    inputs.bags = data.bags(shown)
    evidence = [explain(each, inputs.bags) for each in model]
    record = run | {"history": history, "splits": dict(Counter(split.splits))}
    record |= _tested(model, data, evidence, out) if split.has_labels else _estimated(model, data)
    record["notes"], metrics = dict(+split.corpus.notes), record["metrics"]
    for each in (each for each in model if each.blend.alarm):
        log.info("%s%s", f"{each.target.name}: " * (len(evidence) > 1), each.alarm.summary())
    save_model(model, data.encoder, record, out / "model")
    write_data_summary(out, split.corpus)
    if data.source.has_verdicts and len(agreement := Agreement(data.source.given_verdicts).table()):
        write_table(out / "agreement.csv", agreement)
    write_explanation(out, inputs, evidence, record, metrics, hide_text)
    write_json(out / "metrics.json", metrics)  # last, since it marks the run as finished
    if split.has_labels:
        if remark := nothing_selected(model.first.selection_size, inputs.bags):
            log.info("%s", remark)
        for message in record["warnings"]:
            warnings.warn(message, ModelWarning, stacklevel=2)
    return dict(metrics)


def _estimated(model: BagModel, data: DataView) -> dict[str, Any]:
    """The verdicts' estimates take the place of a test."""
    summary = ReviewLoop.fit(JudgedTexts.from_data(data), data.source.seed).summary()
    return {"metrics": summary.metrics, "warnings": unchecked(model)}


def _tested(model: BagModel, data: DataView, evidence: list[Evidence], out: Path) -> dict[str, Any]:
    log.info("Testing, beside the baselines")
    split, test = data.split, evidence[0].bags
    output = ModelOutput.beside([each.output for each in evidence])
    baselines = {name: fit_baseline(name, split) for name in baseline_names(split.corpus)}
    save_baselines(baselines, out)
    metrics = prefixed("val", evaluate(model, "val", split.corpus, data.bags("val")))
    metrics |= prefixed("test", evaluate(model, "test", split.corpus, test, output))
    metrics |= prefixed("test", beside_baselines(model, test, output, baselines))
    messages = [
        f"{target.name}: " * (len(evidence) > 1) + message
        for target, found in zip(model.targets, evidence, strict=True)
        for message in _warnings(
            target, found.shifted[0], model.targets.unkeyed(target, metrics, "test")
        )
    ]
    return {"metrics": metrics, "duplicates": _duplicates(split), "warnings": messages}


def _stored_predictor(out: Path, task: BagTask) -> Predictor:
    return load(out, allow=map(type, task.components.values()))


def _write_report_again(recipe: Recipe, out: Path, hide_text: bool) -> None:
    log.warning("%s is already finished. Only its report is written again.", out)
    stored, split = _stored_predictor(out, recipe.model), recipe.data.split
    shown = "test" if split.has_labels else "train"
    inputs = Inputs.from_split(stored.reader, recipe.data, split, shown)
    evidence = [explain(each, inputs.bags) for each in stored.model]
    write_explanation(out, inputs, evidence, stored.record, stored.record["metrics"], hide_text)
    if "config.yaml" in written_in(out) and is_there(file := out / "config.yaml"):
        _write_config(out, yaml.safe_load(file.read_bytes()), hide_text)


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
