"""Recipes from command lines and YAML, through LightningCLI."""

import re
import warnings
from argparse import SUPPRESS
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from types import GenericAlias
from typing import Any, get_args

import yaml
from jsonargparse import ArgumentError
from pytorch_lightning import Trainer
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI

from lightning_mil import data, tasks
from lightning_mil.alerts.goal import Stop
from lightning_mil.errors import InputError, causes
from lightning_mil.model.fitting import BlendPart
from lightning_mil.options import parameters_of
from lightning_mil.recipes.hints import misspelling
from lightning_mil.recipes.recipe import Recipe, with_blend_and_alert
from lightning_mil.storable import class_path
from lightning_mil.store.yamls import as_arguments, config_argument, find_yaml
from lightning_mil.tables.folders import files_of

RECIPE_KEYS = ("seed_everything", "data", "model", "blend", "convnet", "alert", "trainer")
PATH_KEYS = ("path", "labels", "verdicts", "state", "ages", "encoder", "cache_dir")
PASSWORD = re.compile(r"(?P<user>://[^:/]*):.*(?=@)|(?<=[?&])(?:ssl)?password=[^&]*&?")  # in a URL
ALERT_OPTIONS: tuple[tuple[str, Any, str], ...] = (
    ("label", str | bool | int, "The class to alert on early."),
    ("precision", float, "The share of alerts that must be right. By default, the best F1."),
    ("base_rate", float, "The share of the stream's people who are of that class."),
    ("false_alarms", float, "The most false alarms in 1,000 texts of harmless people."),
    ("stop", Stop, "Alert at a threshold of the running score, or by a learned policy."),
)
DEFAULT_CLASSES = {
    "data": {"class_path": class_path(data.TableDataModule)},
    "model": {"class_path": class_path(tasks.ReinforcedMIL)},
}


class RecipeParser(LightningCLI):
    """LightningCLI's parser, with our defaults. It runs nothing itself."""

    def __init__(
        self,
        args: Sequence[str],
        command: str = "fit",
        add_options: Callable[[LightningArgumentParser], None] = lambda parser: None,
    ) -> None:
        self._add_options, self._given = add_options, [*_with_values(args)]
        self._args = [config_argument(DEFAULT_CLASSES)]
        for argument in self._given:
            file = _config_file(argument)
            self._args += as_arguments(file) if file else [argument]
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
        parser.add_argument("--blend", type=list[BlendPart] | None, help="As --model.blend.")
        parser.add_argument(
            "--convnet",
            type=tasks.DocumentConvNet | None,
            help="Train a DocumentConvNet first, and use it as the encoder.",
        )
        for name, kind, text in ALERT_OPTIONS:
            by_harm = GenericAlias(dict, (str, kind))
            parser.add_argument(f"--alert.{name}", type=by_harm | kind | None, help=text)
        self._add_options(parser)
        if "--hide_text" not in parser._option_string_actions:  # a run's config has it
            parser.add_argument("--hide_text", type=bool | None, help=SUPPRESS)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        try:
            self.config = parser.parse_args(args)
        except ArgumentError as error:
            options = set(parser._option_string_actions)
            innermost = [each for each in causes(error) if isinstance(each, ArgumentError)][-1]
            cause = misspelling(args, options) or " ".join(str(innermost).split())[:600]
            raise InputError(cause) from error

    def instantiate_classes(self) -> None:
        """Nothing is built until ``recipe`` is called."""

    def recipe(self) -> Recipe:
        try:
            built = self.parser.instantiate_classes(self.config)
        except ValueError as error:
            raise next((e for e in causes(error) if isinstance(e, InputError)), error) from None
        alert = {name: value for name, value in built.alert.items() if value is not None}
        model = with_blend_and_alert(built.model, built.blend, alert)
        return Recipe(built.data, model, built.convnet, built.trainer.as_dict())

    def as_dict(self) -> dict[str, Any]:
        """Everything needed to repeat the run, from any working directory."""
        dumped = yaml.safe_load(self.parser.dump(self.config, skip_none=False))
        for section in ("data", "model"):
            arguments = dumped[section].get("init_args", {})
            for key in arguments.keys() & PATH_KEYS:
                arguments[key] = _absolute(arguments[key])
        if state := (of_data := dumped["data"].get("init_args", {})).get("state"):
            of_data["state"] = PASSWORD.sub(lambda found: found["user"] or "", state)
        if isinstance(limit := self.config.trainer.max_time, dict):  # it is dumped as a string
            dumped["trainer"]["max_time"] = limit
        return {key: dumped[key] for key in RECIPE_KEYS}

    def config_files(self) -> list[Path]:
        return [*filter(None, map(_config_file, self._given))]

    def flags(self) -> set[str]:
        """The keys that were typed as options, and did not come from a config."""
        keys = (each[2:].partition("=")[0] for each in self._given if each.startswith("--"))
        return {key.replace(".init_args", "").removesuffix("+") for key in keys}

    def given(self, instead: Sequence[str] | None = None) -> dict[str, Any]:
        """Only what the user set, or what other arguments would, without any defaults."""
        arguments = self._args if instead is None else [self._args[0], *instead]
        config = self.parser.parse_args(arguments, defaults=False)
        return {key: value for key, value in config.as_dict().items() if key in RECIPE_KEYS}


def _with_values(args: Sequence[str]) -> Iterator[str]:
    """A config is joined to its option, and a yes-or-no option without a value means true."""
    classes = [getattr(module, name) for module in (data, tasks) for name in module.__all__]
    parameters = (p for kind in (*classes, Trainer) for p in parameters_of(kind).values())
    switches = {p.name for p in parameters if bool in (p.annotation, *get_args(p.annotation))}
    switches |= {"hide_text", "changed"}
    for argument, following in (pairs := pairwise([*args, "--"])):
        is_bare = argument.startswith("--") and "=" not in argument and following.startswith("-")
        if argument in ("--config", "-c"):
            yield f"--config={next(pairs, [''])[0]}"
        elif is_bare and argument[2:].rpartition(".")[2] in switches:
            yield f"{argument}=true"
        else:
            yield argument


def _config_file(argument: str) -> Path | None:
    """The file that it names, unless it is another option, or holds a config itself."""
    option, _, value = argument.partition("=")
    return find_yaml(value) if option in ("--config", "-c") and "\n" not in value else None


def _absolute(value: Any) -> Any:
    if isinstance(value, list):
        return [_absolute(item) for item in value]
    if isinstance(value, str) and (Path(value).expanduser().exists() or files_of(value)):
        return str(Path(value).expanduser().resolve())
    return value
