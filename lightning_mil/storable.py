"""Storing classes and values, and building them again without running unknown code."""

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from lightning_mil.errors import InputError

DESCRIPTION = "_extra_state"  # the key in a state dict of all that is no weight


def class_path(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def build_allowed(
    config: dict[str, Any], allowed: Iterable[type], how: str = "pass it in `allow`"
) -> Any:
    """Build the class that a stored config names. Importing it by name would run unknown code."""
    for kind in allowed:
        if config["class_path"] == class_path(kind):
            return kind(**config["init_args"])
    raise InputError(
        f"The model needs the class {config['class_path']!r}, which is not lightning_mil's own. "
        f"If you trust it, {how}."
    )


def plain(value: Any) -> Any:
    """For JSON: NumPy's scalars and paths, which Python callers may give as options."""
    return value.item() if isinstance(value, np.generic) else os.fspath(value)


def as_bytes(value: Any) -> np.ndarray:
    """JSON as an array, since a state dict and safetensors hold nothing else."""
    return np.frombuffer(bytearray(json.dumps(value, default=plain).encode()), np.uint8)


def from_bytes(array: np.ndarray) -> Any:
    return json.loads(array.tobytes())


def as_tensor(value: Any) -> torch.Tensor:
    return torch.from_numpy(as_bytes(value))


def description_in(state: Mapping[str, torch.Tensor], prefix: str = "") -> Any:
    """None if the state dict is of a model that was never trained."""
    stored = state.get(prefix + DESCRIPTION)
    return None if stored is None else from_bytes(stored.cpu().numpy())
