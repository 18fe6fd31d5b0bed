"""Finding the shipped YAML files, and composing them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from lightning_mil.errors import InputError, suggest
from lightning_mil.store.migrations import upgrade_config

PACKAGE = Path(__file__).parents[1]
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parent / "conf"
DEEPEST_INCLUDE = 10


def find_yaml(name: str, folder: str = "") -> Path:
    """A file, or else a shipped one by its name, such as ``toxic5`` or ``conf/toxic5.yaml``."""
    if (file := Path(name).expanduser()).is_file():
        return file
    shipped = {
        file.relative_to(CONF / folder).with_suffix("").as_posix(): file
        for file in sorted((CONF / folder).rglob("*.yaml"))
    }
    short = name.removeprefix("conf/").removeprefix(f"{folder}/").removesuffix(".yaml")
    if short not in shipped:
        raise InputError(f"{name} is no file and no shipped name. {suggest(short, shipped)}")
    return shipped[short]


def read_yaml(file: Path) -> dict[str, Any]:
    try:
        content = yaml.safe_load(file.read_bytes()) or {}
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{file} is not YAML: {' '.join(str(error).split())[:200]}") from error
    if not isinstance(content, dict):
        raise InputError(f"{file} must hold keys and values.")
    return upgrade_config(content, file)


def layers_of(file: Path, depth: int = 0) -> Iterator[dict[str, Any]]:
    """The files that ``include`` names, in order, and then the file itself."""
    if depth > DEEPEST_INCLUDE:
        raise InputError(f"{file} includes itself.")
    content = read_yaml(file)
    included = content.pop("include", [])
    for name in [included] if isinstance(included, str) else included:
        beside = file.parent / name
        yield from layers_of(beside if beside.is_file() else find_yaml(name), depth + 1)
    yield content


def config_argument(config: dict[str, Any]) -> str:
    return f"--config={yaml.safe_dump(config, sort_keys=False)}"


def as_arguments(file: Path) -> list[str]:
    """A config with what it includes, as LightningCLI's parser can read them."""
    if (layers := [*layers_of(file)]) == [yaml.safe_load(file.read_bytes())]:
        return [f"--config={file}"]  # the parser finds paths beside a file that it reads itself
    return [*map(config_argument, layers)]
