"""Recipes from command lines and YAML, through LightningCLI."""

import inspect
import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentError
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI

from lightning_mil import data, nn, tasks
from lightning_mil.classes import class_path
from lightning_mil.errors import InputError, suggest
from lightning_mil.pipeline.recipes import config_argument, expand_configs
from lightning_mil.pipeline.stages import Recipe
from lightning_mil.tasks.base import BlendPart

RECIPE_KEYS = ("seed_everything", "data", "model", "blend", "convnet", "trainer")
PATH_KEYS = ("path", "labels", "ages", "encoder", "cache_dir")
DEFAULT_CLASSES = {
    "data": {"class_path": class_path(data.TableDataModule)},
    "model": {"class_path": class_path(tasks.ReinforcedMIL)},
}


class RecipeCLI(LightningCLI):
    """LightningCLI's parser, with our defaults. It runs nothing, since a recipe has stages."""

    def __init__(
        self,
        args: Sequence[str],
        command: str = "fit",
        add_options: Callable[[LightningArgumentParser], None] = lambda parser: None,
    ) -> None:
        self._add_options = add_options
        self._args = [config_argument(DEFAULT_CLASSES), *expand_configs(args)]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "LightningCLI's args parameter")
            super().__init__(
                tasks.BagTask,
                data.BagDataModule,
                subclass_mode_model=True,
                subclass_mode_data=True,
                args=self._args,
                run=False,
                seed_everything_default=0,
                save_config_callback=None,
                auto_configure_optimizers=False,
                load_from_checkpoint_support=False,
                parser_kwargs={
                    "prog": f"lightning-mil {command}",
                    "exit_on_error": False,
                    "description": "List the options of the default data and model with "
                    "--data.help TableDataModule and --model.help ReinforcedMIL.",
                },
            )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "--blend",
            type=list[BlendPart] | None,
            help="What is added to the MIL model; [] for nothing. By default, the model's choice.",
        )
        parser.add_argument(
            "--convnet",
            type=tasks.DocumentConvNet | None,
            help="Train a DocumentConvNet first, and use it as the encoder.",
        )
        self._add_options(parser)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        try:
            self.config = parser.parse_args(args)
        except ArgumentError as error:
            raise InputError(_explain(str(error), parser)) from error

    def instantiate_classes(self) -> None:
        """Nothing is built until ``recipe`` is called."""

    def recipe(self) -> Recipe:
        try:
            built = self.parser.instantiate_classes(self.config)
        except ValueError as error:
            cause: BaseException | None = error
            while cause and not isinstance(cause, InputError):
                cause = cause.__cause__
            raise cause or error from None
        return Recipe(built.data, built.model, built.blend, built.convnet, built.trainer.as_dict())

    def as_dict(self) -> dict[str, Any]:
        """Everything needed to repeat the run, from any working directory."""
        dumped = yaml.safe_load(self.parser.dump(self.config, skip_none=False))
        for section in ("data", "model"):
            arguments = dumped[section].get("init_args", {})
            for key in arguments.keys() & PATH_KEYS:
                arguments[key] = _absolute(arguments[key])
        return {key: dumped[key] for key in RECIPE_KEYS}

    def given(self) -> dict[str, Any]:
        """Only what the user set, without any defaults."""
        config = self.parser.parse_args(self._args, defaults=False)
        return {key: value for key, value in config.as_dict().items() if key in RECIPE_KEYS}


def parameters_of(kind: type) -> set[str]:
    """The arguments of a class, with those that it hands on to its bases."""
    names: set[str] = set()
    for base in kind.__mro__:
        if "__init__" in vars(base):
            parameters = inspect.signature(vars(base)["__init__"]).parameters
            names |= parameters.keys() - {"self", "kwargs"}
            if "kwargs" not in parameters:
                break
    return names


def _absolute(value: Any) -> Any:
    if isinstance(value, list):
        return [_absolute(item) for item in value]
    return str(Path(value).resolve()) if isinstance(value, str) and Path(value).exists() else value


def _explain(message: str, parser: LightningArgumentParser) -> str:
    """One line from the parser's error, with the nearest names if one is misspelt."""
    classes = {
        section: [getattr(module, name) for name in module.__all__]
        for section, module in (("data", data), ("model", tasks), ("model.pooling", nn))
    }
    known = {option for action in parser._actions for option in action.option_strings}
    for section, kinds in (*classes.items(), ("convnet", [tasks.DocumentConvNet])):
        known |= {f"--{section}.{name}" for kind in kinds for name in parameters_of(kind)}
    if wrong_class := re.search(r"dot import path string: (\w+)", message):
        names = [kind.__name__ for kinds in classes.values() for kind in kinds]
        return f"There is no class {wrong_class[1]}. {suggest(wrong_class[1], names)}"
    if unknown := re.search(r"'([\w.]+)' is not (?:accepted|expected)", message):
        owner = re.findall(r"class_path '[\w.]+\.(\w+)'", message)
        kinds = [
            kind for group in classes.values() for kind in group if [kind.__name__] == owner[-1:]
        ]
        names = sorted(parameters_of(kinds[0]) if kinds else {option[2:] for option in known})
        subject = f"{owner[-1]} has" if owner else "There is"
        return f"{subject} no option {unknown[1]!r}. {suggest(unknown[1], names)}"
    if unknown := re.search(r"[Uu]nrecognized arguments: (-[^\s=]+)", message):
        return f"There is no option {unknown[1]}. {suggest(unknown[1], sorted(known))}"
    # The parser reports each type of a union that it tried. The innermost key has the cause.
    innermost = message[max(message.rfind("Parser key"), 0) :].partition("Given value type")[0]
    lines = [line.strip(" -") for line in innermost.splitlines() if "NoneType" not in line]
    return " ".join(filter(None, lines))[:300]
