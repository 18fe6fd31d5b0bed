"""What a model's layers are built from, so that a stored model opens without its task."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from lightning_mil import nn
from lightning_mil.errors import InputError
from lightning_mil.model.convnet import DocumentNetwork
from lightning_mil.model.ensemble import EnsembleNetwork
from lightning_mil.model.mil import MeanNetwork, SupervisedNetwork
from lightning_mil.model.network import Network
from lightning_mil.model.paper import PaperNetwork
from lightning_mil.model.transfer import InstanceNetwork
from lightning_mil.model.tuned import TunedNetwork
from lightning_mil.nn.component import Component
from lightning_mil.schema import Schema
from lightning_mil.storable import build_allowed
from lightning_mil.targets import Target

NETWORKS = (
    *(DocumentNetwork, EnsembleNetwork, InstanceNetwork, MeanNetwork),
    *(PaperNetwork, SupervisedNetwork, TunedNetwork),
)
# The options that take a class, and the base of each.
COMPONENTS: dict[str, type[Component]] = {
    "pooling": nn.Pooling,
    "policy": nn.Policy,
    "reward": nn.Reward,
}


@dataclass(frozen=True)
class ModelConfig:
    task: str  # the class path of the LightningModule that trains it
    options: dict[str, Any]  # that task's arguments, as JSON
    components: dict[str, Component | None]  # those of the options that are classes, unbuilt
    network_type: Any  # one of ``NETWORKS``
    members: int  # 0 for a model without a network

    @classmethod
    def from_stored(
        cls, described: dict[str, Any], options: dict[str, Any], allow: Iterable[type]
    ) -> "ModelConfig":
        components = {
            name: component_of(name, options.get(name), "pass it in `allow`", allow)
            for name in COMPONENTS
        }
        network_type = {kind.__name__: kind for kind in NETWORKS}[described["network"]]
        return cls(described["task"], options, components, network_type, described["members"])

    def stored(self) -> dict[str, Any]:
        """Without the options, which a manifest and a checkpoint each keep in their own place."""
        return {"task": self.task, "network": self.network_type.__name__, "members": self.members}

    def build_network(self, schema: Schema, target: Target, seed: int) -> Network | None:
        options = self.options | self.components | {"members": self.members}
        return self.network_type(options, schema, target, seed) if self.members else None


def component_of(
    option: str, given: Component | dict[str, Any] | None, advice: str, allow: Iterable[type] = ()
) -> Component | None:
    """A dict comes from a file, and so may name only our own classes and the allowed ones."""
    if isinstance(given, dict):
        given = build_allowed(given, [*(getattr(nn, name) for name in nn.__all__), *allow], advice)
    if not isinstance(given, COMPONENTS[option] | None):
        base = COMPONENTS[option].__name__
        raise InputError(f"{option} takes an instance of lightning_mil.nn.{base}, not {given!r}.")
    return given
