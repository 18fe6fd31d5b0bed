"""The methods of a comparison: each is a model, or a YAML laid over the user's options."""

import os
import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning_mil.errors import InputError, suggest
from lightning_mil.evaluation.baselines import BASELINES
from lightning_mil.options import as_names, parameters_of
from lightning_mil.recipes.configs import as_config, config_of, parsed, rebuilt
from lightning_mil.recipes.recipe import Recipe, untrained_copy, with_blend_and_alert
from lightning_mil.store.yamls import CONF, find_yaml
from lightning_mil.tasks import BagTask
from lightning_mil.tasks.checks import ignored_options

NAMED = sorted(file.stem for file in (CONF / "methods").glob("*.yaml"))
Method = str | os.PathLike[str] | BagTask
Methods = Method | Sequence[Method] | Mapping[str, Method]


def by_name(methods: Methods) -> dict[str, str | BagTask]:
    """A model is named after its class, unless a mapping names it."""
    given: list[Any] = [*methods.values()] if isinstance(methods, Mapping) else as_names(methods)
    if wrong := [each for each in given if not isinstance(each, str | os.PathLike | BagTask)]:
        raise InputError(f"A method is a name, a YAML or a model object, not {wrong[0]!r}.")
    given = [each if isinstance(each, BagTask) else os.fspath(each) for each in given]
    names = [each if isinstance(each, str) else type(each).__name__ for each in given]
    names = [*map(str, methods)] if isinstance(methods, Mapping) else names
    if len(set(map(file_name, names))) < len(names):
        raise InputError(f"Two of the methods {names} have the same name.")
    for name, method in zip(names, given, strict=True):
        if name != method and {name, method} & {*BASELINES, "controls"}:
            raise InputError(f"{name!r} cannot be that method's name: a baseline keeps its name.")
    return dict(zip(names, given, strict=True))


def file_name(method: str) -> str:
    return Path(method).name.replace(".", "-")


def method_recipe(
    method: str | BagTask, shared: Recipe, options: dict[str, Any]
) -> tuple[Recipe, set[str]]:
    """Its recipe, and those of the model's ``options`` that it takes.

    It takes those that have an effect on it, and that its YAML does not set.
    """
    if isinstance(method, BagTask):
        model = with_blend_and_alert(untrained_copy(method), None, shared.model.alert)
        return replace(shared, model=model), set()
    config: dict[str, Any] = config_of(shared) | {"model": {"init_args": {}}}
    if method in (*BASELINES, "default"):
        return rebuilt(shared, config | {"convnet": None}), set()
    if method not in NAMED and not method.endswith((".yaml", ".yml")):
        hint = suggest(method, [*BASELINES, "default", *NAMED])
        raise InputError(f"There is no method {method!r}. {hint}")
    overlay = f"--config={find_yaml(f'methods/{method}' if method in NAMED else method)}"
    in_yaml = parsed(config, overlay).given()
    kind = in_yaml["model"]["class_path"]

    def with_options(names: set[str]) -> Recipe:
        taken = {name: as_config(options[name]) for name in names}
        blend, model = taken.pop("blend", None), {"class_path": kind, "init_args": taken}
        return rebuilt(shared, config | {"blend": blend, "model": model}, overlay)

    known = options.keys() & parameters_of(pkgutil.resolve_name(kind))
    recipe = with_options(known)
    if ignored := known & ignored_options(recipe.model, recipe.data).keys():
        recipe = with_options(known - ignored)
    overridden = {*in_yaml["model"].get("init_args", {})}
    overridden |= set() if in_yaml.get("blend") is None else {"blend"}
    return recipe, known - ignored - overridden
