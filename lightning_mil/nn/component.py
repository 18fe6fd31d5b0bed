"""The base of what a user may replace in a model: a pooling, a policy or a reward."""

import inspect
import json
from typing import Any, Self

from torch import nn

from lightning_mil.errors import InputError
from lightning_mil.storable import class_path


class Component(nn.Module):
    """A subclass keeps each constructor argument in an attribute of the same name."""

    def config(self) -> dict[str, Any]:
        """This component as a config file would name it."""
        kind = type(self)
        names = [] if kind.__init__ is nn.Module.__init__ else inspect.signature(kind).parameters
        try:
            arguments = json.loads(json.dumps({name: getattr(self, name) for name in names}))
        except (AttributeError, TypeError) as error:
            raise InputError(
                f"{kind.__name__} cannot be saved ({error}). Keep each constructor argument in an "
                "attribute of the same name, as a number, a string, or a list or dict of those."
            ) from error
        return {"class_path": class_path(kind), "init_args": arguments}

    def unbuilt_copy(self) -> Self:
        """Each member, target and phase gets its own."""
        return type(self)(**self.config()["init_args"])
