"""Reading what earlier releases stored. Each function takes any version, and gives today's.

Version 1 had one member, no character n-grams, and a blend that lay outside the module.
Version 2 had one target, which ``Schema.of`` reads as it is.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_mil.errors import require_known_format
from lightning_mil.storable import as_bytes

CHECKPOINT_VERSION = 3
DESCRIPTION = "_extra_state"  # its key in a state dict
SEEN_FILE = "trained_on.json"
BLEND_OF_VERSION_1 = ["words", "features", "calibration"]


def upgrade_checkpoint(checkpoint: dict[str, Any]) -> None:
    """In place, as Lightning's hook must."""
    stored = checkpoint["lightning_mil"]
    require_known_format("This checkpoint", stored["version"], CHECKPOINT_VERSION)
    if stored["version"] > 1:
        return
    kept = checkpoint.get("callbacks", {}).pop("KeepBest", {})
    history = kept.pop("history", checkpoint.get("history", []))
    # It has no names for its classes and no hash of its split. It takes them from its data.
    labels = {"names": [str(number) for number in range(stored["n_classes"])], "edges": []}
    encoder = stored["encoder"] and {"name": stored["encoder"]}
    description = _description(stored, labels, encoder, {}) | {
        "history": {"main": history},
        "words": checkpoint.get("words", []),
    }
    checkpoint["state_dict"][DESCRIPTION] = torch.from_numpy(as_bytes(description))
    checkpoint["lightning_mil"] = {"version": CHECKPOINT_VERSION, "progress": kept}


def upgrade_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    if manifest["format_version"] > 1:
        return manifest
    problem, record, encoder = manifest["problem"], manifest["record"], manifest["encoder"]
    if encoder:
        reading = {key: encoder[key] for key in ("token_pooling", "max_length")}
        encoder = reading | {"name": record["encoder"], "is_transformer": bool(problem["encoder"])}
    description = _description(problem, manifest["labels"], encoder, manifest["table"]) | {
        "history": record["history"],
        "seen": {"bags": record.get("trained_on", [])},
    }
    return manifest | {"model": description}


def upgrade_blend(manifest: dict[str, Any], arrays: dict[str, Tensor]) -> dict[str, Tensor]:
    if "numbers" not in arrays:
        return arrays
    network_weight, usual_amount, caution = arrays.pop("numbers")
    base = arrays.pop("base")
    # Each part's own weight was multiplied in.
    weights = [float(network_weight), *(1.0 for name in arrays if name.endswith(".weights"))]
    mix = {
        "matrix": torch.from_numpy(np.kron(np.array(weights)[:, None], np.eye(len(base)))),
        "bias": arrays.pop("bias"),
        "base": base,
        "usual_amount": usual_amount,
        "caution": caution,
        "reads_texts": torch.tensor(bool(manifest["encoder"] or manifest["table"].get("text"))),
    }
    return arrays | {f"mix.{name}": value for name, value in mix.items()}


def seen_by_encoder(folder: Path) -> dict[str, list[int]]:
    """The hashes of what an encoder's folder was trained on, if anything."""
    if (folder / SEEN_FILE).is_file():
        return dict(json.loads((folder / SEEN_FILE).read_bytes()))
    if (folder / "convnet.json").is_file():
        return {"bags": json.loads((folder / "convnet.json").read_bytes()).get("trained_on", [])}
    if folder.name == "reader" and (manifest := folder.parent / "manifest.json").is_file():
        return {"bags": json.loads(manifest.read_bytes())["record"].get("trained_on", [])}
    return {}


def _description(
    problem: dict[str, Any], labels: dict[str, Any], encoder: Any, table: dict[str, Any]
) -> dict[str, Any]:
    target = {"labels": labels["names"], "edges": labels["edges"]}
    return {
        "schema": {
            "target": target,
            "n_features": problem["n_features"],
            "encoder": encoder,
            "table": table,
        },
        "seed": problem["seed"],
        "split": {"seed": problem["seed"], "version": 1},
        "seen": {},
        "inherited": {},
        "members": 1,
        "phase": "main",
        "status": "unknown",
    }
