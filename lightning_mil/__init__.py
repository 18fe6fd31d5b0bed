"""Multiple-instance learning on text."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightning_mil.errors import InputError, ModelWarning, OutOfTime

if TYPE_CHECKING:
    from lightning_mil.api import Predictor, analyze, fit, load, suggest
    from lightning_mil.estimator import MILClassifier

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "MILClassifier",
    "ModelWarning",
    "OutOfTime",
    "Predictor",
    "analyze",
    "fit",
    "load",
    "suggest",
]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `lightning-mil --help` should not wait for.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "estimator" if name == "MILClassifier" else "api"
    return getattr(import_module(f"{__name__}.{module}"), name)
