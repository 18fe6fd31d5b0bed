"""The model folder: a manifest and its parts, in JSON and safetensors."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from lightning_mil import tasks
from lightning_mil.errors import InputError, first_line, require_known_format
from lightning_mil.io.files import read_json, replacing
from lightning_mil.io.notices import NOTICE
from lightning_mil.model.tuned import TunedNetwork
from lightning_mil.schema import Schema
from lightning_mil.storable import build_allowed, class_path, from_bytes, plain
from lightning_mil.store import migrations
from lightning_mil.store.card import model_card
from lightning_mil.tasks.components import COMPONENT_OPTIONS, OUR_COMPONENTS
from lightning_mil.text.encoder import Encoder, best_device
from lightning_mil.text.loading import Precision, load_encoder

MANIFEST, WEIGHTS, BLEND, VOCABULARY = (
    "manifest.json",
    "weights.safetensors",
    "blend.safetensors",
    "vocabulary.json",
)
TUNED = "reader"  # the folder of a fine-tuned transformer
FIRST_BLEND, TUNED_WEIGHTS = (
    "model.target_models.0.blend.",
    "model.target_models.0.network.transformer.",
)
TASKS = tuple(getattr(tasks, name) for name in tasks.__all__)


def task_config(task: tasks.BagTask) -> dict[str, Any]:
    """The arguments with which it trains, with the defaults that may change written out."""
    resolved = {"members": task.members, "blend": task.blend_parts}
    options = {name: resolved.get(name, value) for name, value in task.options.items()}
    return {"class_path": class_path(type(task)), "init_args": options}


def save_model(
    task: tasks.BagTask, encoder: Encoder | None, record: dict[str, Any], folder: Path
) -> None:
    """The module's state dict, spread over files, and the encoder that makes its features."""
    state, model = task.state_dict(), task.model
    # A notice may quote ids and texts, and this folder is made to be shared.
    notes = {what: n for what, n in record.get("notes", {}).items() if not what.startswith(NOTICE)}
    record = record | {"notes": notes}
    blend = {k.removeprefix(FIRST_BLEND): v for k, v in state.items() if k.startswith(FIRST_BLEND)}
    with replacing(folder) as partial:
        partial.mkdir()
        apart = (migrations.DESCRIPTION, FIRST_BLEND, TUNED_WEIGHTS)
        save_file({k: v for k, v in state.items() if not k.startswith(apart)}, partial / WEIGHTS)
        if "words.terms" in blend:
            (partial / VOCABULARY).write_bytes(blend.pop("words.terms").numpy().tobytes())
        if blend:
            save_file(blend, partial / BLEND)
        if isinstance(network := model.first.network, TunedNetwork):
            network.transformer.trained_on = model.provenance.trained_on
            network.transformer.save(partial / TUNED)
        if encoder:
            encoder.save(partial / "encoder")
        files = sorted(file for file in partial.rglob("*") if file.is_file())
        manifest = {
            "format_version": migrations.MODEL_VERSION,
            "task": task_config(task),
            "model": task.describe(),
            "encoder": encoder
            and {"max_length": encoder.max_length, "fingerprint": encoder.fingerprint},
            "record": record,
            "files": {file.relative_to(partial).as_posix(): _digest(file) for file in files},
        }
        (partial / MANIFEST).write_text(json.dumps(manifest, indent=2, default=plain))
        card = model_card(model, type(task).__name__, record)
        (partial / "README.md").write_text(card, encoding="utf-8")


class ModelFolder:
    """A checked model folder. ``path`` is a run, or a copy of its ``model`` folder."""

    def __init__(self, path: Path, allow: Iterable[type] = ()) -> None:
        self.path = path / "model" if (path / "model").is_dir() else path
        self.run = self.path.parent if self.path.name == "model" else self.path
        self.manifest = check_files(self.path)
        try:
            described = migrations.upgrade_description(migrations.description_in(self.manifest))
            self.record, self.schema = self.manifest["record"], Schema.of(described["schema"])
            self.task = self._build_task((*TASKS, *OUR_COMPONENTS, *allow))
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise _damaged(
                self.path, f"{MANIFEST} is not as it was saved ({first_line(error)})"
            ) from error

    def load(
        self,
        task: tasks.BagTask | None = None,
        device: torch.device | None = None,
        precision: Precision = "fastest",
    ) -> tuple[tasks.BagTask, Encoder | None]:
        """The saved task, or one like it with other settings, and the encoder of its features."""
        task, device, manifest = task or self.task, device or best_device(), self.manifest
        try:
            blend = load_file(self.path / BLEND) if BLEND in manifest["files"] else {}
            if VOCABULARY in manifest["files"]:
                terms = bytearray((self.path / VOCABULARY).read_bytes())
                blend["words.terms"] = torch.frombuffer(terms, dtype=torch.uint8)
            state = migrations.state_in_folder(manifest, load_file(self.path / WEIGHTS), blend)
            if (self.path / TUNED).is_dir():
                task = task.with_options(encoder=str(self.path / TUNED))
                task.restore(from_bytes(state[migrations.DESCRIPTION].numpy()))
                state |= {k: v for k, v in task.state_dict().items() if k.startswith(TUNED_WEIGHTS)}
            task.load_state_dict(state)
            encoder = None
            if choice := self.schema.encoder:
                own = {
                    "name": str(self.path / "encoder"),
                    "max_length": manifest["encoder"]["max_length"],
                }
                encoder = load_encoder(replace(choice, **own), device, precision).to(device)
        except (ValueError, KeyError, TypeError, RuntimeError, OSError) as error:
            raise _damaged(
                self.path, f"its settings and weights disagree ({first_line(error)})"
            ) from error
        return task.to(device).eval(), encoder

    def _build_task(self, allowed: tuple[type, ...]) -> tasks.BagTask:
        config = self.manifest["task"]
        arguments = dict(config["init_args"])
        for name in filter(arguments.get, COMPONENT_OPTIONS):
            arguments[name] = build_allowed(arguments[name], allowed)
        task: tasks.BagTask = build_allowed(config | {"init_args": arguments}, allowed)
        return task


def check_files(folder: Path) -> dict[str, Any]:
    """The manifest, if every part of the model folder is as it was saved."""
    if not (folder / MANIFEST).is_file():
        raise InputError(f"{folder} holds no finished model: {MANIFEST} is missing.")
    manifest = read_json(folder / MANIFEST)
    if not isinstance(manifest, dict) or not {"format_version", "files"} <= manifest.keys():
        raise _damaged(folder, f"{MANIFEST} is not as it was saved")
    require_known_format(folder, manifest["format_version"], migrations.MODEL_VERSION)
    if pickled := next(folder.rglob("*.bin"), None):  # transformers would unpickle it
        raise _damaged(folder, f"{pickled.name} does not belong in it")
    for name, digest in manifest["files"].items():
        if not (folder / name).is_file():
            raise _damaged(folder, f"{name} is missing")
        if _digest(folder / name) != digest:
            raise _damaged(folder, f"{name} is not as it was saved")
    return manifest


def _damaged(folder: Path, cause: str) -> InputError:
    return InputError(
        f"The model folder {folder} is damaged: {cause}. The run's fit command writes it again."
    )


def _digest(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
