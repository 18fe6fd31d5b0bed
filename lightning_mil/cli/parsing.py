"""Parsing a command's recipe and its own options."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from lightning_mil.cli.help import COMMANDS
from lightning_mil.cli.options import OPTIONS, options_of
from lightning_mil.errors import InputError
from lightning_mil.recipes.parser import RecipeParser


def parse(
    command: str, arguments: Sequence[str], function: Callable[..., Any] | None = None
) -> RecipeParser:
    """An option's default is that of the ``function`` which the command calls."""
    options = options_of(function) if function else OPTIONS

    def add_options(parser: Any) -> None:
        for name in COMMANDS[command].options:
            parser.add_argument(f"--{name}", **options[name])

    return RecipeParser(arguments, command, add_options)


def parse_for(
    function: Callable[..., Any], arguments: Sequence[str]
) -> tuple[RecipeParser, dict[str, Any]]:
    """For the command of a function's name. The command's options come as keyword arguments."""
    cli = parse(function.__name__, arguments, function)
    flags = COMMANDS[function.__name__].options
    return cli, {f: required_path(cli, f) if f == "out" else cli.config[f] for f in flags}


def required_path(cli: RecipeParser, option: str) -> Path:
    if not cli.config[option]:
        raise InputError(f"--{option} is needed. {OPTIONS[option]['help']}")
    return Path(cli.config[option]).expanduser()
