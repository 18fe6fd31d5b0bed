"""The commands that start from a trained model. Each calls a method of ``Predictor``."""

import argparse
import pkgutil
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import jsonargparse
import yaml

from lightning_mil.alerts.goal import OPERATING_OPTIONS
from lightning_mil.cli.help import COMMANDS
from lightning_mil.cli.options import OPTIONS
from lightning_mil.cli.printing import print_metrics, print_scores
from lightning_mil.corpus.table import TableSource
from lightning_mil.errors import InputError
from lightning_mil.loading import load, task_of
from lightning_mil.predictor.predictor import Predictor
from lightning_mil.storable import class_path
from lightning_mil.store.folder import open_model
from lightning_mil.store.outputs import is_free, is_scores, spare_inputs, spare_unless_predictions
from lightning_mil.store.yamls import config_argument
from lightning_mil.tables.folders import files_of

CONTEXTS_TO_PRINT = 10
SCORES_FILE = Path("test-metrics.json")


class Invocation(NamedTuple):
    """A command line, as the arguments of a method."""

    predictor: Predictor
    table: Any  # None for the run's own data
    options: dict[str, Any]  # the command's own
    columns: dict[str, Any]

    def required(self, option: str) -> Any:
        if not self.options[option]:
            raise InputError(f"--{option} is needed. {OPTIONS[option]['help']}")
        return self.options[option]

    def with_output(self, default: str) -> "Invocation":
        if not self.options["output"]:
            spare_inputs([Path(default)], files_of(self.table))
            spare_unless_predictions(Path(default))
        return self._replace(options=self.options | {"output": self.options["output"] or default})


def validate(arguments: list[str]) -> None:
    predictor, table, options, columns = _parse("validate", arguments)
    if metrics := predictor.validate(table, **options, **columns):
        print_metrics(metrics)


def test(arguments: list[str]) -> None:
    predictor, table, options, columns = _parse("test", arguments)
    output = options["output"]
    if not output and table is not None and is_free(SCORES_FILE, is_scores):
        output = SCORES_FILE
    if metrics := predictor.test(table, output, **columns):
        print_metrics(metrics)
        print_scores(metrics)
        if output:
            print(f"Wrote {output}")


def predict(arguments: list[str]) -> None:
    predictor, table, options, columns = _parse("predict", arguments).with_output("predictions.csv")
    for line in predictor.write_predictions(bags=table, **options, **columns):
        print(line)


def explain(arguments: list[str]) -> None:
    out = Path((invocation := _parse("explain", arguments)).required("out"))
    invocation.predictor.explain(invocation.table, **invocation.options, **invocation.columns)
    print(f"Wrote {out / 'evidence.csv'} and {out / 'report.html'}")


def export(arguments: list[str]) -> None:
    for flag in (each.partition("=")[0] for each in arguments):
        if flag.partition(".")[0] in ("--data", "--model", "--blend", "--alert", "--trainer"):
            raise InputError(f"{flag} has no effect: a model is exported as it was trained.")
    out = Path((invocation := _parse("export", arguments)).required("out"))
    invocation.predictor.export(**invocation.options)
    print(f"Try it with: python {out / 'example.py'} bags.json")


def sentences(arguments: list[str]) -> None:
    (invocation := _parse("sentences", arguments)).required("out")
    print_metrics(
        invocation.predictor.score_sentences(
            invocation.table, **invocation.options, **invocation.columns
        )
    )


def contexts(arguments: list[str]) -> None:
    out = Path((invocation := _parse("contexts", arguments)).required("out"))
    ranked = invocation.predictor.score_contexts(
        invocation.options["phrase"], invocation.table, out=out, **invocation.columns
    )
    top = ranked.groupby("phrase").head(CONTEXTS_TO_PRINT)
    print(top.to_string(index=False, float_format="%.3f"))
    for phrase, ranks in ranked.groupby("phrase")["rank"]:
        if unranked := ranks.isna().sum():
            print(f"For {phrase!r}, {unranked} of {len(ranks)} contexts cannot be told apart.")
    print(f"Wrote {out / 'contexts.csv'}")


def monitor(arguments: list[str]) -> None:
    alert, arguments = _operating_point(arguments)
    predictor, table, options, columns = _parse("monitor", arguments).with_output("alerts.csv")
    queue = predictor.monitor(table, alert=alert, **options, **columns)
    if options["dry_run"]:
        return print("That was a dry run: the state is as it was, and no file is written.")
    bags, n_audits = queue["bag"], queue["is_audit"].sum()
    n_open, n_new = bags[queue["status"] == "open"].nunique(), bags[queue["is_new"] == 1].nunique()
    audits = f", and {n_audits:,} to audit" if n_audits else ""
    print(
        f"Wrote {bags.nunique():,} bags to {options['output']}, "
        f"{n_open:,} of them with an open alert, {n_new:,} new{audits}"
    )


def serve(arguments: list[str]) -> None:
    alert, arguments = _operating_point(arguments)
    (invocation := _parse("serve", arguments)).required("state")
    if invocation.table is not None:
        raise InputError("--data.path has no effect: send the rows to /posts, or use monitor.")
    if "overlap" in invocation.columns:
        raise InputError("--data.overlap has no effect. For a second reviewer, give --overlap.")
    invocation.predictor.serve(alert=alert, **invocation.options, **invocation.columns)


def _operating_point(arguments: list[str]) -> tuple[dict[str, Any], list[str]]:
    """Its options are taken out, since the parser would read them as options of training."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name in OPERATING_OPTIONS:
        parser.add_argument(f"--alert.{name}", dest=name, type=by_harm, default=argparse.SUPPRESS)
    try:
        options, others = parser.parse_known_args(arguments)
    except argparse.ArgumentError as error:
        raise InputError(str(error)) from None
    return vars(options), others


def by_harm(typed: str) -> float | dict[str, float]:
    """One number, or a mapping from harms to theirs."""
    if not typed.lstrip().startswith("{"):
        return float(typed)
    try:
        return {harm: float(n) for harm, n in yaml.load(typed, yaml.BaseLoader).items()}
    except (yaml.YAMLError, AttributeError) as error:
        raise ValueError(typed) from error


def _parse(command: str, arguments: list[str]) -> Invocation:
    """LightningCLI is slow to import, so it reads only what has more than a table's options."""
    names = COMMANDS[command].options
    switches = [f"--{name}" for name in names if OPTIONS[name]["type"] is bool]
    arguments = [
        f"{each}=true" if each in switches and following.startswith("-") else each
        for each, following in pairwise([*arguments, "--"])
    ]
    parser = jsonargparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name in names:
        parser.add_argument(f"--{name}", **OPTIONS[name])
    parser.add_class_arguments(TableSource, "data")
    settings: dict[str, Any] = {}
    try:
        given = parser.parse_args(arguments, defaults=False).as_dict()
    except jsonargparse.ArgumentError:
        given, settings = _with_lightning_cli(command, arguments)
    options = {name: given.get(name, OPTIONS[name].get("default")) for name in names}
    run, allow = options.pop("run"), _allowed(options.pop("allow"))
    if not run:
        raise InputError(f"--run is needed. {OPTIONS['run']['help']}")
    columns = given.get("data", {})
    table, precision = columns.pop("path", None), columns.pop("precision", "fastest")
    return Invocation(load(run, allow, precision=precision, **settings), table, options, columns)


def _with_lightning_cli(
    command: str, arguments: list[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """What ``_parse`` reads itself, and the further arguments of ``load``."""
    from lightning_mil.cli.parsing import parse

    # The model decides which options there are, so it must be known before they are read.
    early = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name in ("run", "allow"):
        early.add_argument(f"--{name}")
    if not (known := early.parse_known_args(arguments)[0]).run:
        parse(command, arguments)  # it prints any help
        return {}, {}
    allow = _allowed(known.allow)
    trained = task_of(open_model(Path(known.run).expanduser(), allow).model, allow)
    model = {"class_path": class_path(type(trained)), "init_args": trained.options}
    cli = parse(command, [config_argument({"model": model}), *arguments])
    recipe, typed = cli.recipe(), cli.given()
    if type(recipe.model) is not type(trained) or "convnet" in cli.flags():
        flag = "convnet" if "convnet" in cli.flags() else "model"
        raise InputError(f"--{flag} has no effect: this model is already trained. Leave it out.")
    if output := cli.config.get("output"):
        spare_inputs([Path(output).expanduser()], cli.config_files())
    columns = typed["data"].get("init_args", {})
    columns |= {"seed": typed["seed_everything"]} if "seed_everything" in cli.flags() else {}
    if not typed["data"]["class_path"].endswith(".TableDataModule"):
        columns = {"path": recipe.data}
    stored = parse(command, [config_argument({"model": model})]).recipe().model.options
    changes = {name: value for name, value in recipe.model.options.items() if value != stored[name]}
    trainer = {name: recipe.trainer[name] for name in typed.get("trainer", {})}
    given = {name: cli.config[name] for name in COMMANDS[command].options}
    return given | {"data": columns}, changes | {"trainer": trainer}


def _allowed(names: str | None) -> list[type]:
    return [pkgutil.resolve_name(name) for name in names.split(",")] if names else []
