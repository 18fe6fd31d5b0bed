"""Telling whether stored work was done with the same data and settings."""

import inspect
import json
from typing import Any

from pytorch_lightning import Trainer

from lightning_mil.recipes.recipe import Recipe
from lightning_mil.store.folder import task_config

HARDWARE = ("accelerator", "devices", "num_nodes", "strategy")
NO_EFFECT_ON_RESULTS = (*HARDWARE, "logger", "callbacks", "enable_progress_bar", "max_time")
# What work was done with before these were settings.
MODEL_UNLESS_STORED: dict[str, Any] = {"model.members": 1, "model.alert": None}
CONVNET_UNLESS_STORED = {"epsilon": 1e-8, "decay": 1.0, "rescale_words": True}


def identity_of(recipe: Recipe) -> dict[str, Any]:
    """What must be the same for a run to be the same run."""
    with recipe.applied() as task:
        data, model = recipe.data, task_config(task)
    convnet = recipe.convnet and task_config(recipe.convnet)
    if convnet:
        del convnet["init_args"]["blend"], convnet["init_args"]["interval"]
    defaults = {name: p.default for name, p in inspect.signature(Trainer).parameters.items()}
    trainer = {
        f"trainer.{name}": value
        for name, value in recipe.trainer.items()
        if name not in NO_EFFECT_ON_RESULTS
        and isinstance(value, str | int | float)
        and value != defaults.get(name)  # a later Lightning may add arguments
    }
    identity = {
        "seed": data.seed,
        "data": data.split.fingerprint,
        "data.encoder": [
            data.encoder_name,
            data.encoder_choice.token_pooling,
            data.max_length,
            *["static"] * data.static,
        ],
        "data.batch_size": data.batch_size,
        "model": model["class_path"],
        "blend": model["init_args"].pop("blend"),
        **{f"model.{name}": value for name, value in model["init_args"].items()},
        "convnet": convnet,
        **trainer,
    }
    return dict(json.loads(json.dumps(identity)))


def difference(stored: dict[str, Any], identity: dict[str, Any]) -> str | None:
    """The first setting that differs. One that a later version adds does not count."""
    stored = MODEL_UNLESS_STORED | stored
    if convnet := stored.get("convnet"):
        stored["convnet"] = convnet | {"init_args": CONVNET_UNLESS_STORED | convnet["init_args"]}
    keys = [key for key in identity if key in stored or key.startswith("trainer.")]
    keys += [key for key in stored if key.startswith("trainer.")]
    return next((key for key in keys if stored.get(key) != identity.get(key)), None)
