"""Naming classes in stored files, and building them again without running unknown code."""

from collections.abc import Iterable
from typing import Any

from lightning_mil.errors import InputError


def class_path(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def build_allowed(config: dict[str, Any], allowed: Iterable[type]) -> Any:
    """Build the class that a stored config names. Importing it by name would run unknown code."""
    for kind in allowed:
        if config["class_path"] == class_path(kind):
            return kind(**config["init_args"])
    raise InputError(
        f"The model needs the class {config['class_path']!r}, which is not lightning_mil's own. "
        "If you trust it, pass it in `allow`."
    )
