"""A recipe of Python objects as a config, so that YAMLs and options can be laid over it."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from lightning_mil.data import BagDataModule
from lightning_mil.errors import InputError
from lightning_mil.nn.component import Component
from lightning_mil.options import parameters_of
from lightning_mil.recipes.parser import RecipeParser
from lightning_mil.recipes.recipe import Recipe
from lightning_mil.storable import class_path, plain
from lightning_mil.store.yamls import config_argument
from lightning_mil.tasks import BagTask

Config = dict[str, Any]
# A config names a class by its public path.
INNER_MODULE = re.compile(r"^(lightning_mil\.\w+)\..*\.")


def as_config(value: Any) -> Any:
    """In YAML's types. What has no such form, such as a DataFrame, is refused."""
    if isinstance(value, Component):
        return as_config(value.config())
    if isinstance(value, BagTask):
        return as_config({"class_path": class_path(type(value)), "init_args": value.options})
    if isinstance(value, Mapping):
        config = {as_config(key): as_config(item) for key, item in value.items()}
        if "<locals>" in (path := config.get("class_path", "")):
            raise InputError(f"A config cannot name {path}. Define it outside any function.")
        return config | {"class_path": INNER_MODULE.sub(r"\1.", path)} if path else config
    if isinstance(value, list | tuple | range | np.ndarray):
        return [*map(as_config, value)]
    try:
        return value if value is None or type(value) in (str, int, float, bool) else plain(value)
    except TypeError:
        raise InputError(f"A config cannot hold a {type(value).__name__}.") from None


def config_of(recipe: Recipe) -> Config:
    """Without the arguments that no config can hold."""
    model = as_config(recipe.model)
    kind: type = type(recipe.data)
    config = {"model": model, "blend": model["init_args"].pop("blend")}
    config["alert"] = model["init_args"].pop("alert", None) or {}
    config |= {"convnet": as_config(recipe.convnet), "trainer": _writable(recipe.trainer)}
    arguments = _writable(recipe.data.arguments)
    if "batch_size" in parameters_of(kind):  # Lightning's Tuner may have set it
        arguments["batch_size"] = recipe.data.batch_size
    if _is_nameable(recipe.data) or kind.__module__.startswith("lightning_mil."):
        config["data"] = as_config({"class_path": class_path(kind), "init_args": arguments})
    return config


def _is_nameable(data: BagDataModule) -> bool:
    """Whether a config can hold its class and all its arguments."""
    is_local = "<locals>" in type(data).__qualname__
    return not is_local and len(_writable(data.arguments)) == len(data.arguments)


def parsed(config: Config, *arguments: str) -> RecipeParser:
    """It leaves the seed of the caller's process alone."""
    return RecipeParser([config_argument(config), *arguments, "--seed_everything=false"])


def rebuilt(recipe: Recipe, config: Config, *arguments: str) -> Recipe:
    """``arguments`` laid over the recipe's ``config``. What that cannot hold stays as it is."""
    cli = parsed(config, *arguments)
    built, given, data = cli.recipe(), cli.given(), recipe.data
    before = cli.given([config_argument(config)])["data"].get("init_args", {})
    after = given["data"].get("init_args", {})
    if "data" in config and type(built.data) is not type(data):
        data = built.data
    elif changes := {k: v for k, v in after.items() if k not in before or before[k] != v}:
        data = data.with_arguments(**changes)
    trainer = recipe.trainer | {name: built.trainer[name] for name in given.get("trainer", {})}
    return replace(built, data=data, trainer=trainer)


def whole_config(recipe: Recipe, config: Config, *arguments: str) -> Config:
    """The same with every default, for a file. What it cannot hold is left for its user to give."""
    whole = (cli := parsed(config, *arguments)).as_dict()
    for name in recipe.data.arguments.keys() - _writable(recipe.data.arguments).keys():
        whole["data"]["init_args"].pop(name, None)
    if "data" not in config:
        whole["data"] = {"init_args": cli.given()["data"].get("init_args", {})}
    return whole | {"seed_everything": int(recipe.data.seed)}


def config_to_repeat(recipe: Recipe) -> Config | None:
    """A run's ``config.yaml``, unless its data or its model cannot be named in one."""
    if _is_nameable(recipe.data) and not recipe.model.has_loaded_weights:
        with suppress(InputError):
            return whole_config(recipe, config_of(recipe))
    return None


def with_built_trainer(recipe: Recipe) -> Recipe:
    """With objects in place of the classes that the Trainer's settings name as a config does."""
    named = {k: v for k, v in _writable(recipe.trainer).items() if "class_path" in str(v)}
    built = parsed({"trainer": named}).recipe().trainer if named else {}
    return replace(recipe, trainer=recipe.trainer | {name: built[name] for name in named})


def _writable(arguments: Mapping[str, Any]) -> Config:
    config = {}
    for name, value in arguments.items():
        with suppress(InputError):
            config[name] = as_config(value)
    return config
