"""Finding the misspelt name in arguments that the parser has refused."""

import pkgutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from lightning_mil import data, nn, tasks
from lightning_mil.errors import suggest
from lightning_mil.options import parameters_of

# The options that take a class, and where one that is named without its module is looked for.
SECTIONS = {
    "data": data,
    "model": tasks,
    "convnet": tasks,
    "model.pooling": nn,
    "model.policy": nn,
    "model.reward": nn,
}


def misspelling(arguments: Sequence[str], options: set[str]) -> str | None:
    """A message about the first unknown class or option. ``options`` are the parser's own."""
    chosen: dict[str, type] = {"convnet": tasks.DocumentConvNet}
    for key, value in _settings(arguments):
        section, _, name = key.rpartition(".")
        if key in SECTIONS and isinstance(value, str) and value.replace(".", "").isidentifier():
            module = SECTIONS[key]
            try:
                chosen[key] = pkgutil.resolve_name(value) if "." in value else vars(module)[value]
            except (ImportError, AttributeError, KeyError):
                if value != "null" and not Path(value).exists():
                    return f"There is no class {value}. {suggest(value, module.__all__)}"
        elif section in chosen:
            if name not in (known := parameters_of(chosen[section]).keys()) | {"help"}:
                owner = chosen[section].__name__
                return f"{owner} has no option {name!r}. {suggest(name, sorted(known))}"
        elif not any(f"--{key}.".startswith(f"{option}.") for option in options - {"--trainer"}):
            return f"There is no option --{key}. {suggest(f'--{key}', sorted(options))}"
    return None


def _settings(arguments: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """Each dotted key with its value, in order, from flags and from configs."""
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=True):
        key, has_value, value = argument.removeprefix("--").partition("=")
        if key == "config":
            text = value if "\n" in value else Path(value).read_bytes()
            yield from _flattened(yaml.safe_load(text))
        elif argument.startswith("--"):
            yield _plain(key), value if has_value else following


def _flattened(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in sorted((config or {}).items(), key=lambda item: item[0] != "class_path"):
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield _plain(f"{prefix}{name}"), value


def _plain(key: str) -> str:
    return key.replace(".init_args", "").removesuffix(".class_path").removesuffix("+")
