"""The checks of options, which run before any work."""

import inspect
import os
from collections.abc import Iterable, Mapping
from functools import cache
from numbers import Integral, Real
from types import UnionType
from typing import Any, Literal, Self, Union, get_args, get_origin, get_type_hints

import numpy as np

from lightning_mil.errors import InputError, suggest

# An option's name has one range, in whichever class it is.
ABOVE_ZERO = {
    *("accumulate", "alpha", "bag_size", "batch_size", "decay", "encoder_batch_size", "epochs"),
    *("folds", "k", "learning_rate", "max_grad_norm", "max_length", "max_texts"),
    *("n_maps", "patience", "policy_batch_size", "pretrain_epochs", "sentence_window"),
    *("vocabulary_size", "word_size", "word_window"),
}
AT_LEAST_ZERO = {
    *("beta", "bottleneck", "classifier_learning_rate", "encoder_learning_rate", "hidden_size"),
    *("instance_weight", "min_texts", "min_words", "policy_learning_rate", "warmup_epochs"),
    *("epsilon", "members", "seed", "weight_decay"),
}
BELOW_ONE = {"dropout", "feature_dropout"}
# Python callers pass NumPy's scalars, paths and tuples too.
ACCEPTED: dict[Any, Any] = {
    int: Integral,
    float: Real,
    bool: bool | np.bool_,
    str: str | os.PathLike,
    list: list | tuple,
}


class KeepsArguments:
    """A base of its own, since jsonargparse would read a class's options from this ``__new__``."""

    arguments: dict[str, Any]  # those that its constructor was given

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        instance = super().__new__(cls)
        names = [*inspect.signature(cls.__init__).parameters][1:]
        instance.arguments = dict(zip(names, args, strict=False)) | kwargs
        return instance


def check_options(owner: type, arguments: Mapping[str, Any]) -> None:
    """Refuse a value that the annotations of ``owner``'s constructor do not allow."""
    for name, hint in _hints_of(owner).items():
        value = arguments.get(name)
        if name in arguments and not _is_instance(value, hint):
            raise InputError(_complaint(name, value, hint))
        if not isinstance(value, int | float | np.number):
            continue
        if name in ABOVE_ZERO and not value > 0:
            raise InputError(f"{name} must be above 0, not {value}.")
        if name in AT_LEAST_ZERO and not value >= 0:
            raise InputError(f"{name} must be at least 0, not {value}.")
        if name in BELOW_ONE and not 0 <= value < 1:
            raise InputError(f"{name} must be at least 0 and below 1, not {value}.")


def refuse_ignored(
    section: str, owner: type, values: Mapping[str, Any], reasons: Mapping[str, str]
) -> None:
    """``reasons`` says why options have no effect. Those must be left at their defaults."""
    defaults = defaults_of(owner)
    for name, reason in reasons.items():
        if name in defaults and values.get(name, defaults[name]) != defaults[name]:
            raise InputError(f"--{section}.{name} has no effect: {reason}. Leave it out.")


def as_list(given: Any) -> list[Any]:
    """Of several items, of one, or of None."""
    if isinstance(given, Iterable) and not isinstance(given, str):
        return list(given)
    return [] if given is None else [given]


def as_names(given: Any) -> list[Any]:
    """The same, but a string may hold several, with commas, as on the command line."""
    if isinstance(given, str):
        return [name.strip() for name in given.split(",") if name.strip()]
    return as_list(given)


@cache
def parameters_of(owner: type) -> dict[str, inspect.Parameter]:
    """The arguments of a class, with those that it hands on to its bases."""
    found: dict[str, inspect.Parameter] = {}
    for base in owner.__mro__:
        if "__init__" in vars(base):
            added = inspect.signature(vars(base)["__init__"]).parameters
            found = {k: p for k, p in added.items() if k not in ("self", "kwargs")} | found
            if "kwargs" not in added:
                break
    return found


def defaults_of(owner: type) -> dict[str, Any]:
    return {name: parameter.default for name, parameter in parameters_of(owner).items()}


@cache
def _hints_of(owner: type) -> dict[str, Any]:
    return get_type_hints(vars(owner)["__init__"])


def _is_instance(value: Any, hint: Any) -> bool:
    origin, inner = get_origin(hint) or hint, get_args(hint)
    if origin in (Union, UnionType):
        return any(_is_instance(value, each) for each in inner)
    if origin is Literal:
        return isinstance(value, str) and value in inner
    if origin is Any:
        return True
    if not isinstance(value, ACCEPTED.get(origin, origin)):
        return False
    items = value.values() if origin is dict else value
    return not inner or all(_is_instance(item, inner[-1]) for item in items)


def _choices(hint: Any) -> list[str]:
    if get_origin(hint) is Literal:
        return list(get_args(hint))
    return [choice for each in get_args(hint) for choice in _choices(each)]


def _complaint(name: str, value: Any, hint: Any) -> str:
    items = value.values() if isinstance(value, dict) else value
    given = items if isinstance(value, list | tuple | dict) else [value]
    if choices := _choices(hint):
        for item in given:
            if isinstance(item, str) and item not in choices:
                return f"{name} has no choice {item!r}. {suggest(item, choices)}"
    expected = inspect.formatannotation(hint).replace(" | None", "")
    return f"{name} takes {expected}, not {repr(value)[:80]}."
