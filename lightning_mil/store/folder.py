"""Stored models: the model folder, in JSON and safetensors, and Lightning's checkpoints."""

import hashlib
import json
import pickle
import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from lightning_mil.errors import InputError, ModelWarning, first_line
from lightning_mil.model.bag_model import BagModel
from lightning_mil.model.config import ModelConfig
from lightning_mil.model.tuned import TunedNetwork
from lightning_mil.schema import EncoderChoice, Schema
from lightning_mil.storable import DESCRIPTION, description_in, plain
from lightning_mil.store import migrations
from lightning_mil.store.card import model_card
from lightning_mil.tables.files import read_json, replacing
from lightning_mil.tables.notices import NOTICE
from lightning_mil.text.encoders.encoder import Encoder

MANIFEST, VOCABULARY = "manifest.json", "vocabulary.json"
WEIGHTS, BLEND = "weights.safetensors", "blend.safetensors"
TUNED = "reader"  # the folder of a fine-tuned transformer
FIRST_BLEND = "model.target_models.0.blend."
TUNED_WEIGHTS = "model.target_models.0.network.transformer."
NO_BLEND_YET = "This checkpoint is from the middle of training, so it has no blend yet."
# What a file that was edited, or cut short, may raise as it is read.
DAMAGE = (ValueError, LookupError, TypeError, AttributeError, RuntimeError, OSError, EOFError)


class StoredModel(NamedTuple):
    model: BagModel
    encoder: EncoderChoice | None  # where the encoder of its features lies now
    record: dict[str, Any]  # of its training, if a command trained it


def save_model(
    model: BagModel, encoder: Encoder | None, record: dict[str, Any], folder: Path
) -> None:
    """Its state dict, spread over files, and the encoder that makes its features."""
    state, config = model.whole_state(), model.config
    # A notice may quote ids and texts, and this folder is made to be shared.
    notes = {what: n for what, n in record.get("notes", {}).items() if not what.startswith(NOTICE)}
    record = record | {"notes": notes}
    blend = {k.removeprefix(FIRST_BLEND): v for k, v in state.items() if k.startswith(FIRST_BLEND)}
    with replacing(folder) as partial:
        partial.mkdir()
        apart = (DESCRIPTION, FIRST_BLEND, TUNED_WEIGHTS)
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
            "format_version": migrations.VERSIONS["model"],
            "task": {"class_path": config.task, "init_args": config.options},
            "model": model.describe(),
            "encoder": encoder
            and {"max_length": encoder.max_length, "fingerprint": encoder.fingerprint},
            "record": record,
            "files": {file.relative_to(partial).as_posix(): _digest(file) for file in files},
        }
        (partial / MANIFEST).write_text(json.dumps(manifest, indent=2, default=plain))
        (partial / "README.md").write_text(model_card(model, record), encoding="utf-8")


def require_replaceable(folder: Path) -> None:
    """Saving replaces a folder, so that may hold nothing but an earlier model, and no run's."""
    if not folder.exists():
        return
    manifest = read_json(folder / MANIFEST) if folder.is_dir() else None
    ours = {MANIFEST, "README.md", *manifest.get("files", ())} if isinstance(manifest, dict) else ()
    found = (file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())
    is_of_run = folder.name == "model" and (folder.parent / "metrics.json").exists()
    if folder.is_file() or is_of_run or any(name not in ours for name in found):
        raise InputError(f"{folder} holds other work, which would be lost. Name a new folder.")


def open_model(path: Path, allow: Iterable[type] = ()) -> StoredModel:
    """``path`` is a run, a model folder or a checkpoint."""
    folder = path / "model" if (path / "model").is_dir() else path
    try:
        return _open_checkpoint(path, allow) if path.is_file() else _open_folder(folder, allow)
    except InputError:
        raise
    except (*DAMAGE, pickle.UnpicklingError) as error:
        if path.is_file():
            cause = f"{type(error).__name__}: {first_line(error)[:120]}"
            raise InputError(
                f"{path} is no whole checkpoint of lightning_mil ({cause})."
            ) from error
        cause = f"{MANIFEST} and the weights disagree ({first_line(error)})"
        raise _damaged(folder, cause) from error


def _open_folder(folder: Path, allow: Iterable[type]) -> StoredModel:
    manifest = check_files(folder)
    blend = load_file(folder / BLEND) if BLEND in manifest["files"] else {}
    if VOCABULARY in manifest["files"]:
        terms = bytearray((folder / VOCABULARY).read_bytes())
        blend["words.terms"] = torch.frombuffer(terms, dtype=torch.uint8)
    state = migrations.state_in_folder(manifest, load_file(folder / WEIGHTS), blend)
    tuned = {"encoder": str(folder / TUNED)} if (folder / TUNED).is_dir() else {}
    model = _built(state, manifest["task"]["init_args"] | tuned, allow)
    state |= {k: v for k, v in model.whole_state().items() if k.startswith(TUNED_WEIGHTS)}
    model.load_whole_state(state)
    if choice := model.schema.encoder:
        max_length = manifest["encoder"]["max_length"]
        choice = replace(choice, name=str(folder / "encoder"), max_length=max_length)
    return StoredModel(model, choice, manifest["record"])


def _open_checkpoint(file: Path, allow: Iterable[type]) -> StoredModel:
    checkpoint = torch.load(file, "cpu", weights_only=True)
    migrations.upgrade_checkpoint(checkpoint, resumes=False)
    options = {k: v for k, v in checkpoint["hyper_parameters"].items() if not k.startswith("_")}
    model = _built(checkpoint["state_dict"], options, allow)
    model.load_whole_state(checkpoint["state_dict"])
    if not model.schema.table:
        raise InputError(f"{file} does not hold its classes' names. Open its run folder instead.")
    if model.status == "training" and options.get("blend") != []:
        warnings.warn(NO_BLEND_YET, ModelWarning, stacklevel=4)
    return StoredModel(model, model.schema.encoder, {"history": model.history})


def _built(state: dict[str, Tensor], options: dict[str, Any], allow: Iterable[type]) -> BagModel:
    described = description_in(state)
    config = ModelConfig.from_stored(described, migrations.upgrade_options(options), allow)
    return BagModel(config, Schema.from_stored(described["schema"]), described["seed"])


def check_files(folder: Path) -> dict[str, Any]:
    """The manifest, if every part of the model folder is as it was saved."""
    if not (folder / MANIFEST).is_file():
        raise InputError(f"{folder} holds no finished model: {MANIFEST} is missing.")
    manifest = read_json(folder / MANIFEST)
    if not isinstance(manifest, dict) or not {"format_version", "files"} <= manifest.keys():
        raise _damaged(folder, f"{MANIFEST} is not as it was saved")
    migrations.check_version("model", manifest["format_version"], folder)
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
