"""Parsing a command's recipe and its own options."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from lightning_mil.cli.help import COMMANDS
from lightning_mil.cli.options import OPTIONS, options_of
from lightning_mil.errors import InputError
from lightning_mil.recipes.parser import RecipeParser
from lightning_mil.store.yamls import config_argument


def parse(
    command: str, arguments: Sequence[str], function: Callable[..., Any] | None = None
) -> RecipeParser:
    """An option's default is that of the ``function`` which the command calls."""
    options = options_of(function) if function else OPTIONS

    def add_options(parser: Any) -> None:
        for name in COMMANDS[command].options:
            parser.add_argument(f"--{name}", **options[name])

    return RecipeParser([*_with_description_as_typed(arguments)], command, add_options)


def _with_description_as_typed(arguments: Sequence[str]) -> Iterator[str]:
    """Only from a config does the parser take a string with a colon or a brace as it is."""
    for argument in (rest := iter(arguments)):
        option, is_joined, value = argument.partition("=")
        if option.replace(".init_args", "") != "--model.description":
            yield argument
            continue
        yield f"{option}=null"  # it still counts as typed
        if (value := value if is_joined else next(rest, "")) != "null":
            yield config_argument({"model": {"init_args": {"description": value}}})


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
