"""How the commands' options are parsed. Each takes its default from the function that it is for."""

import inspect
from collections.abc import Callable
from typing import Any

from lightning_mil.cli.help import COMMAND_OPTIONS
from lightning_mil.predictor.predictor import Predictor

SEVERAL = {"nargs": "+", "action": "extend", "default": None}
# Any other option has the type of its default or, without one, is a string.
KINDS: dict[str, dict[str, Any]] = {
    "hide_text": {"type": bool | None},
    "coverage": {"type": float | None},
    "forget": SEVERAL | {"type": None},  # ids are taken as typed
    **{name: SEVERAL | {"type": str} for name in ("phrase", "dictionary", "estimate", "runs")},
}


def options_of(*functions: Callable[..., Any]) -> dict[str, dict[str, Any]]:
    """For each option, the arguments of ``add_argument``."""
    parameters = (p for each in functions for p in inspect.signature(each).parameters.values())
    defaults = {p.name: p.default for p in parameters if p.default not in (None, p.empty)}
    typed = {name: {"type": type(value), "default": value} for name, value in defaults.items()}
    return {
        name: {"help": text, "type": str | None} | typed.get(name, {}) | KINDS.get(name, {})
        for name, text in COMMAND_OPTIONS.items()
    }


# Of the commands that start from a trained model.
OPTIONS = options_of(*filter(inspect.isfunction, vars(Predictor).values()))
