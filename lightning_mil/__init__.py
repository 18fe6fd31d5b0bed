"""Multiple-instance learning on text."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightning_mil.errors import InputError, ModelWarning, OutOfTime

if TYPE_CHECKING:
    from lightning_mil.estimator import MILClassifier as MILClassifier
    from lightning_mil.loading import load as load
    from lightning_mil.predictor.predictor import Predictor as Predictor
    from lightning_mil.runs.compare import compare as compare
    from lightning_mil.runs.embed import embed as embed
    from lightning_mil.runs.fit import fit as fit
    from lightning_mil.runs.paper import paper as paper
    from lightning_mil.runs.tune import tune as tune
    from lightning_mil.study.analyze import analyze as analyze
    from lightning_mil.verdicts.review.command import review as review
    from lightning_mil.verdicts.review.suggest import suggest as suggest

__version__ = "0.1.0"
_MODULES = {
    "MILClassifier": "estimator",
    "Predictor": "predictor.predictor",
    "analyze": "study.analyze",
    "compare": "runs.compare",
    "embed": "runs.embed",
    "fit": "runs.fit",
    "load": "loading",
    "paper": "runs.paper",
    "review": "verdicts.review.command",
    "suggest": "verdicts.review.suggest",
    "tune": "runs.tune",
}
__all__ = ["InputError", "ModelWarning", "OutOfTime", *_MODULES]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `lightning-mil --help` should not wait for.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
