"""Which of a transformer's layers make its features."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_mil.schema import Layers

# As shares of the depth. 0 is the token embeddings.
DEPTHS: dict[Layers, tuple[float, ...]] = {
    "several": (0, 1 / 2, 1),
    "lower": (0, 1 / 2),
    "last": (1,),
}


def layers_to_read(layers: Layers, states: Sequence[torch.Tensor]) -> list[int]:
    """Places among the hidden states. Some models shorten the text in their middle layers."""
    usable = [place for place, state in enumerate(states) if state.shape[1] == states[0].shape[1]]
    return sorted({usable[round(share * (len(usable) - 1))] for share in DEPTHS[layers]})


def stacks_of(model: Any) -> list[nn.ModuleList]:
    """The lists of modules that have one for each layer."""
    lists = (part for part in model.modules() if isinstance(part, nn.ModuleList))
    return [each for each in lists if len(each) == getattr(model.config, "num_hidden_layers", 0)]


@contextmanager
def only_lowest(model: Any, n_layers: int) -> Iterator[None]:
    """Within this, a pass skips the other layers, if the model keeps its layers in one list."""
    if len(stacks := stacks_of(model)) != 1:
        yield
        return
    upper = stacks[0][n_layers:]
    del stacks[0][n_layers:]
    try:
        yield
    finally:
        stacks[0].extend(upper)


def checkpoint_gradients(model: Any, trained: nn.ModuleList) -> None:
    """Recompute the layers' activations in the backward pass, instead of keeping them."""
    if model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        return
    for layer in trained:
        layer.forward = partial(checkpoint, type(layer).forward, layer, use_reentrant=False)


@contextmanager
def called_with(model: nn.Module, **overrides: Any) -> Iterator[list[Any]]:
    """Change the options of passes that some other module starts, and collect their outputs."""
    forward, was_changed, outputs = model.forward, "forward" in vars(model), []

    def changed(*inputs: Any, **options: Any) -> Any:
        outputs.append(forward(*inputs, **options | overrides))
        return outputs[-1]

    model.forward = changed
    try:
        yield outputs
    finally:
        del model.forward
        if was_changed:
            model.forward = forward
