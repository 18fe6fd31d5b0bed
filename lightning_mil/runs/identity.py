"""A run's identity: everything that can change its results. Stored work is checked against it."""

import hashlib
import inspect
import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import ModelSummary, ProgressBar, Timer
from pytorch_lightning.plugins import Precision

from lightning_mil.corpus.state import StateSource
from lightning_mil.data import BagDataModule
from lightning_mil.errors import InputError
from lightning_mil.options import as_list, parameters_of
from lightning_mil.predictor.stored_run import StoredRun
from lightning_mil.recipes.recipe import Recipe
from lightning_mil.storable import class_path, plain
from lightning_mil.store import migrations
from lightning_mil.store.migrations import NO_EFFECT, WorkKind
from lightning_mil.tables.column_types import COLUMN_TYPES
from lightning_mil.tasks import BagTask
from lightning_mil.tasks.checks import ignored_options

# A job may go on with other hardware, and with another time limit.
HARDWARE = ("accelerator", "devices", "num_nodes", "strategy")
NO_EFFECT_ON_RESULTS = (*HARDWARE, "logger", "enable_progress_bar", "max_time")
Identity = dict[str, Any]


def data_identity(data: BagDataModule) -> Identity:
    """All that a baseline depends on."""
    split = data.split
    columns = data.table_settings() | {"targets": [*map(asdict, split.targets)]}
    identity = {"seed": data.seed, "data": split.fingerprint, "data.columns": columns}
    hashes = {f"data.{role}": digest for role, digest in split.corpus.further_hashes.items()}
    if "verdict" in data.corpus.instances and len(data.corpus) > len(split.corpus):
        hashes["data.verdicts"] = data.corpus.fingerprint  # bags without a label may have some
    if isinstance(data, StateSource) and data.state:
        hashes |= data.hashes
    return dict(json.loads(json.dumps(identity | hashes, default=plain)))


def identity_of(recipe: Recipe) -> Identity:
    """Options are as the user gave them. One that is None counts as absent."""
    data, task, convnet = recipe.data, recipe.model, recipe.convnet
    options = task.options | dict.fromkeys(ignored_options(task, data), NO_EFFECT)
    identity = {
        **data_identity(data),
        **_encoder_identity(recipe),
        "data.batch_size": data.batch_size,
        "data.given verdicts": _verdicts_digest(task.with_optional_labels(data), task),
        "model": class_path(type(task)),
        "blend": None if options.pop("blend") is None else task.blend_parts,
        **{f"model.{name}": value for name, value in options.items()},
        "model weights": _digest(task) if task.has_loaded_weights else None,
        "convnet": convnet and _convnet_identity(convnet),
        **_trainer_identity(recipe.trainer),
    }
    return dict(json.loads(json.dumps(identity, default=plain)))


def require_same(
    kind: WorkKind,
    record: Mapping[str, Any],
    identity: Identity,
    where: object,
    run: StoredRun | None = None,
) -> None:
    """Refuse stored work of another identity. A key that only one of them has is a difference."""
    stored, remark = record["identity"], ""
    if migrations.check_version(kind, record["format_version"], where):
        stored = migrations.upgrade_identity(record, identity, run.config if run else None)
        remark = ", as far as the earlier release that wrote it has recorded"
    # The encoder's hash comes last, since it also changes with a model's choice of features.
    for key in sorted(identity | stored, key=lambda key: key == "data.encoder weights"):
        if _effect_of(key, stored) != _effect_of(key, identity):
            raise InputError(
                f"{where} holds work with another {key}{remark}. "
                "Choose another --out, or delete it."
            )


def _effect_of(key: str, identity: Identity) -> Any:
    """Declaring a column's numbers adds their format, but ``data`` already hashes their values."""
    value = identity.get(key)
    if key != "data.columns" or not value:
        return value
    types = {
        name: column | {"format": None} if column["kind"] == "number" else column
        for name, column in value.get(COLUMN_TYPES, {}).items()
    }
    return value | {COLUMN_TYPES: types}


def _verdicts_digest(data: BagDataModule, task: BagTask) -> str | None:
    """When a verdict was given changes no result."""
    if not (task.takes_verdicts and data.has_verdicts):
        return None
    verdicts = sorted(repr(replace(each, time=None)) for each in data.given_verdicts)
    return hashlib.sha256(json.dumps(verdicts).encode()).hexdigest()


def _encoder_identity(recipe: Recipe) -> Identity:
    embedding = recipe.data.embedding
    if recipe.convnet or recipe.data.corpus.features is not None:
        return {"data.encoder": NO_EFFECT}
    choice, encoder = embedding.encoder, embedding.loaded or embedding.load(torch.device("cpu"))
    reading = [choice.name, choice.token_pooling, choice.max_length, *["static"] * choice.static]
    return {
        "data.encoder": reading,
        "data.layers": recipe.data.given_embedding.encoder.layers,
        "data.passages": recipe.data.given_embedding.encoder.passages,
        "data.encoder weights": encoder.identity,
        "data.precision": None if embedding.precision == "fastest" else embedding.precision,
    }


def _convnet_identity(convnet: BagTask) -> Identity:
    options = {k: v for k, v in convnet.options.items() if k not in ("blend", "interval")}
    return {"class_path": class_path(type(convnet)), "init_args": options}


def _trainer_identity(settings: Mapping[str, Any]) -> Identity:
    defaults = parameters_of(Trainer)
    simple = {
        f"trainer.{name}": value
        for name, value in settings.items()
        if name not in NO_EFFECT_ON_RESULTS
        and isinstance(value, str | int | float)
        and value != getattr(defaults.get(name), "default", None)
    }
    watching = ProgressBar | ModelSummary | Timer
    acting = [each for each in as_list(settings.get("callbacks")) if not isinstance(each, watching)]
    precisions = [each for each in as_list(settings.get("plugins")) if isinstance(each, Precision)]
    objects = {"trainer.callbacks": acting, "trainer.plugins": precisions}
    return simple | {name: [*map(_arguments_of, each)] or None for name, each in objects.items()}


def _arguments_of(instance: Any) -> Identity:
    """Its class, and those of its constructor's arguments that it still shows."""
    kind: type = type(instance)
    names = parameters_of(kind).keys() - {"dirpath"}  # a Trainer fills that in
    values = {name: getattr(instance, name, None) for name in sorted(names)}
    # ``EMAWeightAveraging`` keeps its decay only in the function that it averages with.
    for function in filter(inspect.isfunction, getattr(instance, "_kwargs", {}).values()):
        values |= inspect.getclosurevars(inspect.unwrap(function)).nonlocals
    simple = {name: value for name, value in values.items() if isinstance(value, str | int | float)}
    return {"class_path": class_path(kind)} | simple


def _digest(task: BagTask) -> str:
    weights = (weight.detach().cpu().float().numpy().tobytes() for weight in task.parameters())
    return hashlib.sha256(b"".join(weights)).hexdigest()
