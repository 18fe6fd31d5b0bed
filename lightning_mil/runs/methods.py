"""The methods of a comparison: each is the user's config with a YAML laid over it."""

from collections.abc import Collection, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from lightning_mil.errors import InputError, suggest
from lightning_mil.evaluation.baselines import BASELINES
from lightning_mil.options import defaults_of, parameters_of
from lightning_mil.recipes.parser import RecipeParser
from lightning_mil.recipes.recipe import Recipe
from lightning_mil.recipes.yamls import CONF, config_argument, expand_configs, find_yaml
from lightning_mil.tasks.checks import ignored_options

NAMED = sorted(file.stem for file in (CONF / "methods").glob("*.yaml"))
MODEL_KEYS = ("model", "blend", "convnet")


def method_arguments(method: str, given: dict[str, Any]) -> list[str]:
    """The command line of one method. ``given`` is what the user set for all of them.

    A method takes those of the user's model settings that have an effect on it and its YAML does
    not set.
    """
    shared = [config_argument({k: v for k, v in given.items() if k not in MODEL_KEYS})]
    if method in (*BASELINES, "default"):
        return shared
    if method not in NAMED and not method.endswith((".yaml", ".yml")):
        hint = suggest(method, [*BASELINES, "default", *NAMED])
        raise InputError(f"There is no method {method!r}. {hint}")
    file = find_yaml(f"methods/{method}" if method in NAMED else method)
    overlay = expand_configs(["--config", str(file)])
    own = RecipeParser([*shared, *overlay]).given()["model"]
    module, _, name = own["class_path"].rpartition(".")
    known = parameters_of(getattr(import_module(module), name))
    settings = {k: v for k, v in given["model"].get("init_args", {}).items() if k in known}
    given = {"blend": settings.pop("blend")} | given if "blend" in settings else given
    ours = {key: given[key] for key in ("blend", "convnet") if key in given}

    def with_settings(settings: dict[str, Any]) -> list[str]:
        model = {"class_path": own["class_path"], "init_args": settings}
        return [*shared, config_argument(ours | {"model": model}), *overlay]

    if settings:
        recipe = RecipeParser(with_settings(settings)).recipe()
        ignored = ignored_options(recipe.model, recipe.data)
        settings = {name: value for name, value in settings.items() if name not in ignored}
    return with_settings(settings)


def refuse_unused(flags: Collection[str], given: Recipe, recipes: Sequence[Recipe]) -> None:
    """A model option that was typed must reach one of the methods that train a model."""
    typed = {
        flag.removeprefix("model.").partition(".")[0] for flag in flags if flag.startswith("model.")
    }
    options, defaults = given.model.options, defaults_of(type(given.model))
    unused = [
        f"model.{name}"
        for name in sorted((typed | {"blend"} & {*flags}) & options.keys())
        if options[name] != defaults[name]
        and all(recipe.model.options.get(name) != options[name] for recipe in recipes)
    ]
    unused += ["convnet"] * (
        "convnet" in flags and bool(given.convnet) and not any(r.convnet for r in recipes)
    )
    if recipes and unused:
        raise InputError(
            f"--{unused[0]} has no effect: none of these methods takes it, and default takes no "
            "model option. Leave it out, or write it in a method's YAML."
        )


def file_names(methods: Sequence[str]) -> dict[str, str]:
    """A name for each method's files."""
    names = {method: Path(method).name.replace(".", "-") for method in methods}
    if len(set(names.values())) < len(methods):
        raise InputError(f"Two of the methods {list(methods)} have the same name.")
    return names
