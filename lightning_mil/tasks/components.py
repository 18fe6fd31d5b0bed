"""The options that take a class: ``pooling``, ``policy`` and ``reward``."""

from typing import Any

from lightning_mil import nn
from lightning_mil.errors import InputError
from lightning_mil.nn.component import Component
from lightning_mil.storable import build_allowed

BASES: dict[str, type[Component]] = {
    "pooling": nn.Pooling,
    "policy": nn.Policy,
    "reward": nn.Reward,
}
COMPONENT_OPTIONS = tuple(BASES)
OUR_COMPONENTS = tuple(getattr(nn, name) for name in nn.__all__)


def component_of(option: str, given: Component | dict[str, Any] | None) -> Component | None:
    """A dict comes from a checkpoint, and so may name only our own classes."""
    if isinstance(given, dict):
        advice = f"pass one as `{option}=`"
        given = build_allowed(given, OUR_COMPONENTS, advice)
    if not isinstance(given, BASES[option] | None):
        base = BASES[option].__name__
        raise InputError(f"{option} takes an instance of lightning_mil.nn.{base}, not {given!r}.")
    return given
