"""Parsing a command's recipe and its own options."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning_mil.cli.help import COMMANDS
from lightning_mil.cli.options import OPTIONS, flag_of
from lightning_mil.errors import InputError
from lightning_mil.io.writers import check_writable
from lightning_mil.recipes.parser import RecipeParser


def parse(command: str, arguments: Sequence[str]) -> RecipeParser:
    def add_options(parser: Any) -> None:
        for name in COMMANDS[command].options:
            parser.add_argument(f"--{flag_of(name)}", **OPTIONS[name])

    cli = RecipeParser(arguments, command, add_options)
    for file in filter(None, map(cli.config.get, ("output", "labelled"))):
        check_writable(Path(file).expanduser())
    return cli


def required_path(cli: RecipeParser, option: str) -> Path:
    if not cli.config[option]:
        raise InputError(f"--{option} is needed. {OPTIONS[option]['help']}")
    return Path(cli.config[option]).expanduser()
