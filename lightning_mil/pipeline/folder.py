"""The model folder: a manifest and its parts, in JSON and safetensors."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from lightning_mil import tasks
from lightning_mil.bags import Problem
from lightning_mil.classes import build_allowed, class_path
from lightning_mil.data.labels import LabelScheme
from lightning_mil.errors import InputError, first_line, require_known_format
from lightning_mil.files import replacing
from lightning_mil.pipeline.blend import Blend
from lightning_mil.pipeline.card import model_card
from lightning_mil.pipeline.model import TrainedModel
from lightning_mil.tasks.mil import POOLINGS
from lightning_mil.text.encoder import best_device
from lightning_mil.text.loading import load_encoder

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
TASKS = tuple(getattr(tasks, name) for name in tasks.__all__)


def task_config(task: tasks.BagTask) -> dict[str, Any]:
    return {"class_path": class_path(type(task)), "init_args": dict(task.hparams)}


def save_model(model: TrainedModel, folder: Path) -> None:
    with replacing(folder) as partial:
        partial.mkdir()
        model.task.save_weights(partial)
        encoder = None
        if model.encoder:
            model.encoder.save(partial / "encoder")
            encoder = {
                "token_pooling": model.encoder.settings().get("token_pooling", "mean"),
                "max_length": model.encoder.max_length,
                "fingerprint": model.encoder.fingerprint,
            }
        if model.blend:
            model.blend.save(partial)
        files = sorted(file for file in partial.rglob("*") if file.is_file())
        manifest = {
            "format_version": FORMAT_VERSION,
            "task": task_config(model.task),
            "problem": asdict(model.task.problem),
            "labels": asdict(model.scheme),
            "encoder": encoder,
            "table": model.table_settings,
            "record": model.record,
            "files": {file.relative_to(partial).as_posix(): _digest(file) for file in files},
        }
        (partial / MANIFEST).write_text(json.dumps(manifest, indent=2))
        (partial / "README.md").write_text(model_card(model), encoding="utf-8")


class ModelFolder:
    """A checked model folder. ``path`` is a run, or a copy of its ``model`` folder."""

    def __init__(self, path: Path, allow: Iterable[type] = ()) -> None:
        self.path = path / "model" if (path / "model").is_dir() else path
        if not (self.path / MANIFEST).is_file():
            raise InputError(f"{path} holds no finished model: {MANIFEST} is missing.")
        try:
            self.manifest = json.loads((self.path / MANIFEST).read_bytes())
            self._check_files()
            self.task = self._build_task((*TASKS, *POOLINGS, *allow))
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise self._damaged(
                f"{MANIFEST} is not as it was saved ({first_line(error)})"
            ) from error

    def load(
        self, task: tasks.BagTask | None = None, device: torch.device | None = None
    ) -> TrainedModel:
        """Load the weights into the saved task, or into one like it with other settings."""
        task, device, manifest = task or self.task, device or best_device(), self.manifest
        try:
            task.load_weights(self.path, Problem(**manifest["problem"]))
            scheme = LabelScheme(*(tuple(manifest["labels"][key]) for key in ("names", "edges")))
            if len(scheme.names) != task.problem.n_classes:
                raise ValueError("the number of labels is wrong")
            encoder = None
            if settings := manifest["encoder"]:
                name = str(self.path / "encoder")
                encoder = load_encoder(
                    name, settings["token_pooling"], settings["max_length"], device
                )
            blend = Blend.load(self.path) if "blend.safetensors" in manifest["files"] else None
            table, record = manifest["table"], manifest["record"]
        except (ValueError, KeyError, TypeError, RuntimeError, OSError) as error:
            raise self._damaged(
                f"its settings and weights disagree ({first_line(error)})"
            ) from error
        return TrainedModel(task.to(device).eval(), encoder, scheme, blend, table, record)

    def _check_files(self) -> None:
        require_known_format(self.path, self.manifest["format_version"], FORMAT_VERSION)
        if pickled := next(self.path.rglob("*.bin"), None):  # transformers would unpickle it
            raise self._damaged(f"{pickled.name} does not belong in it")
        for name, digest in self.manifest["files"].items():
            if not (self.path / name).is_file():
                raise self._damaged(f"{name} is missing")
            if _digest(self.path / name) != digest:
                raise self._damaged(f"{name} is not as it was saved")

    def _build_task(self, allowed: tuple[type, ...]) -> tasks.BagTask:
        config = self.manifest["task"]
        arguments = dict(config["init_args"])
        if "pooling" in arguments:
            arguments["pooling"] = build_allowed(arguments["pooling"], allowed)
        task: tasks.BagTask = build_allowed(config | {"init_args": arguments}, allowed)
        return task

    def _damaged(self, cause: str) -> InputError:
        return InputError(f"The model folder {self.path} is damaged: {cause}.")


def _digest(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
