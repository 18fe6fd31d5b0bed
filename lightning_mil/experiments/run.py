"""One ``fit``: from a recipe to a finished run folder."""

import json
import logging
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from lightning_mil.data.base import SplitCorpus
from lightning_mil.errors import InputError, ModelWarning, require_known_format
from lightning_mil.evidence.faithfulness import faithfulness
from lightning_mil.evidence.report import write_report
from lightning_mil.evidence.scores import explain
from lightning_mil.experiments.console import log_notes
from lightning_mil.experiments.identity import difference, identity_of
from lightning_mil.files import write_json, write_table, write_text
from lightning_mil.pipeline.baselines import BASELINES
from lightning_mil.pipeline.folder import save_model
from lightning_mil.pipeline.model import TrainedModel
from lightning_mil.pipeline.scoring import evaluate, interval, prefixed, score
from lightning_mil.pipeline.stages import Recipe, train
from lightning_mil.pipeline.trainers import make_trainer
from lightning_mil.tasks.metrics import headline_name

log = logging.getLogger(__name__)
FORMAT_VERSION = 1


def fit_run(
    recipe: Recipe, out: Path, config: dict[str, Any] | None = None, hide_text: bool = False
) -> dict[str, float] | None:
    """Train, test once and write the run, or go on with it. Only the first process gets metrics."""
    recipe.check()
    identity = identity_of(recipe)
    finished = _check_folder(out, identity)
    is_first = make_trainer(recipe.trainer).is_global_zero
    if finished:
        log.warning("%s is already finished, and stays as it is.", out)
        return read_metrics(out) if is_first else None
    split = recipe.data.split
    if is_first:
        write_json(out / "run.json", {"format_version": FORMAT_VERSION, "identity": identity})
        if config:
            write_text(out / "config.yaml", yaml.safe_dump(config, sort_keys=False))
        write_table(out / "splits.csv", split.table())
        log_notes(split.corpus.notes)
    known_notes = Counter(split.corpus.notes)
    model = train(recipe, out)
    if model is None:
        return None
    log_notes(split.corpus.notes - known_notes)
    return _finish(recipe, model, out, hide_text)


def read_metrics(run: Path) -> dict[str, float]:
    metrics: dict[str, float] = json.loads((run / "metrics.json").read_bytes())
    return metrics


def read_identity(run: Path) -> dict[str, Any]:
    stored = json.loads((run / "run.json").read_bytes())
    require_known_format(run, stored["format_version"], FORMAT_VERSION)
    identity: dict[str, Any] = stored["identity"]
    return identity


def _check_folder(out: Path, identity: dict[str, Any]) -> bool:
    """Whether the run is finished. Work that was done with other settings is never overwritten."""
    if not any((out / name).exists() for name in ("checkpoints", "model", "metrics.json")):
        return False
    if not (out / "run.json").exists():
        raise InputError(f"{out} holds files that fit would overwrite. Choose another --out.")
    if key := difference(read_identity(out), identity):
        raise InputError(
            f"{out} holds a run with another {key}. Choose another --out, or delete it."
        )
    return (out / "metrics.json").exists()


def _finish(recipe: Recipe, model: TrainedModel, out: Path, hide_text: bool) -> dict[str, float]:
    data, split = recipe.data, recipe.data.split
    log.info("Testing, beside the baselines")
    corpus = split.corpus.subset(split.members("test"))
    test, groups = data.bags("test"), corpus.bags["group"].to_numpy(object)
    evidence = explain(model, test)
    metrics = prefixed("val", evaluate(model, split.corpus, data.bags("val"))[0])
    metrics |= prefixed("test", evaluate(model, split.corpus, test, evidence.readings)[0])
    outputs = {"": evidence.outputs}
    for name, baseline in BASELINES.items():
        if name == "majority" or corpus.texts is not None:
            splits = (data.bags("train"), data.bags("val"), test)
            outputs[f"{name}_"] = baseline(*splits, len(model.labels))[1]
    metric = headline_name(len(model.labels))
    for prefix, values in outputs.items():
        key = f"test/{prefix}{metric}"
        metrics[key] = score(values, test.targets, model.labels)[metric]
        metrics[f"{key}_low"], metrics[f"{key}_high"] = interval(values, test.targets, groups)

    model.record |= {
        "metrics": metrics,
        "notes": dict(+split.corpus.notes),
        "splits": dict(Counter(split.splits)),
        "duplicates": _duplicates(split),
        "trained_on": split.seen_bags(),
        "warnings": _warnings(model, evidence.outputs[0], metrics, metric),
    }
    save_model(model, out / "model")
    write_json(out / "data.json", model.record["notes"])
    write_table(out / "predictions.csv", model.predictions(corpus, evidence.outputs))
    tests = faithfulness(model, corpus, evidence, labelled=True)
    write_json(out / "faithfulness.json", tests)
    write_report(out / "report.html", model, corpus, evidence, tests, True, hide_text)
    write_json(out / "metrics.json", metrics)  # last, since it marks the run as finished
    for message in model.record["warnings"]:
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


def _warnings(
    model: TrainedModel, outputs: np.ndarray, metrics: dict[str, float], metric: str
) -> list[str]:
    messages = []
    if model.labels and len(predicted := set(outputs.argmax(1))) == 1:
        messages.append(f"The model predicts {model.labels[min(predicted)]!r} for every test bag.")
    if metrics[f"test/{metric}"] <= metrics[f"test/majority_{metric}"]:
        baseline = "the majority class" if model.labels else "the mean"
        messages.append(f"The model does no better than {baseline}.")
    return messages
