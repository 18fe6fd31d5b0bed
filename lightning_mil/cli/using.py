"""The commands that start from a finished run."""

import argparse
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from lightning_mil.alerts.database import STATE_FILE
from lightning_mil.cli.parsing import parse, required_path
from lightning_mil.cli.printing import print_scores
from lightning_mil.data import TableDataModule
from lightning_mil.data.adapting import OPTIONAL_COLUMNS, table_arguments
from lightning_mil.data.base import ENCODER_OPTIONS
from lightning_mil.errors import InputError
from lightning_mil.io.files import write_metrics
from lightning_mil.io.folders import files_of
from lightning_mil.options import defaults_of
from lightning_mil.recipes.parser import RECIPE_KEYS, RecipeParser
from lightning_mil.recipes.yamls import config_argument, read_yaml
from lightning_mil.runs import using
from lightning_mil.runs.monitor import settings_of_streams
from lightning_mil.runs.outputs import (
    STUDY_CONFIG,
    WRITES,
    OutFolder,
    hides_text,
    is_free,
    is_scores,
    parts_of_run,
    spare_inputs,
    spare_unless_predictions,
)
from lightning_mil.runs.stored_split import stored_split
from lightning_mil.runs.using import Inputs
from lightning_mil.store.folder import ModelFolder, task_config

AT_TEST_TIME = ("interval", "bag_size", "average_probabilities", "selection", "sampler")
OF_TRAINING_DATA = (
    *(name for name in ENCODER_OPTIONS if name != "precision"),
    *("target", "bins", "batch_size", "folds", "fold", "seed", "split_column", "split_by_time"),
    *("instance_label", "verdicts"),
)
CONTEXTS_TO_PRINT = 10
USUAL_OUTPUTS = {"predict": "predictions.csv", "monitor": "alerts.csv"}
SCORES_FILE = Path("test-metrics.json")


def validate(arguments: list[str]) -> None:
    _evaluate("validate", "val", arguments)


def test(arguments: list[str]) -> None:
    _evaluate("test", "test", arguments)


def predict(arguments: list[str]) -> None:
    cli, inputs = open_run("predict", arguments, "test", False)
    using.write_predictions(inputs, output_of(cli), cli.config.neutral_band, cli.config.coverage)


def export(arguments: list[str]) -> None:
    from lightning_mil.store.export import check_exportable, export_model

    cli = parse("export", arguments)
    for flag in sorted(flag for flag in cli.flags() if flag.partition(".")[0] in RECIPE_KEYS):
        raise InputError(f"--{flag} has no effect: a model is exported as it was trained.")
    folder = ModelFolder(required_path(cli, "run"), _allowed(cli.config.allow))
    task, encoder = folder.load(device=torch.device("cpu"), precision="fp32")
    check_exportable(task.model, encoder, cli.config.without_alerts)
    with _claimed(cli, "export") as out:
        export_model(task.model, encoder, out, cli.config.without_alerts)
    print(f"Try it with: python {out / 'example.py'} bags.json")


def explain(arguments: list[str]) -> None:
    cli, inputs = open_run("explain", arguments, "test", False)
    folder = OutFolder(out := required_path(cli, "out"), "explain", inputs=[])
    asked = hides_text(inputs.run) or None if cli.config.hide_text is None else cli.config.hide_text
    with folder.claimed():
        folder.keep_hiding(hide_text := folder.hides_text(asked))
        using.write_explanation(inputs, out, hide_text)
    print(f"Wrote {out / 'evidence.csv'} and {out / 'report.html'}")


def sentences(arguments: list[str]) -> None:
    cli, inputs = open_run("sentences", arguments, "test", True)
    with _claimed(cli, "sentences") as out:
        _print_metrics(
            using.write_coverage(inputs, out, cli.config.neutral_band, cli.config.coverage)
        )


def contexts(arguments: list[str]) -> None:
    cli, inputs = open_run("contexts", arguments, None, True)
    with _claimed(cli, "contexts") as out:
        table = using.write_contexts(inputs, cli.config.phrase, out)
    top = table.groupby("phrase").head(CONTEXTS_TO_PRINT)
    print(top.to_string(index=False, float_format="%.3f"))
    for phrase, ranks in table.groupby("phrase")["rank"]:
        if unranked := ranks.isna().sum():
            print(f"For {phrase!r}, {unranked} of {len(ranks)} contexts cannot be told apart.")
    print(f"Wrote {out / 'contexts.csv'}")


def _evaluate(command: str, split: str, arguments: list[str]) -> None:
    cli, inputs = open_run(command, arguments, split, True)
    if read := inputs.read():
        metrics, output = inputs.scores(split, read), cli.config.output and output_of(cli)
        _print_metrics(metrics)
        if inputs.is_new and split == "test":
            print_scores(metrics)
            output = output or (is_free(SCORES_FILE, is_scores) and SCORES_FILE)
        if output:
            write_metrics(output, metrics)
            print(f"Wrote {output}")


def output_of(cli: RecipeParser, command: str = "predict") -> Path:
    return Path(cli.config.output or USUAL_OUTPUTS[command]).expanduser()


@contextmanager
def _claimed(cli: RecipeParser, command: str) -> Iterator[Path]:
    out = required_path(cli, "out")
    with OutFolder(out, command, inputs=[]).claimed():  # ``_check_outputs`` has seen to those
        yield out


def _check_outputs(cli: RecipeParser, command: str, run: Path, stored: dict[str, Any]) -> None:
    """Before any work. The data that the run was trained on counts as an input too."""
    trained_on = stored.get("data", {}).get("init_args", {})
    inputs = [
        *cli.recipe().data.sources(),
        *files_of(trained_on.get("path")),
        *files_of(trained_on.get("labels")),
    ]
    if command in WRITES:
        OutFolder(required_path(cli, "out"), command, inputs).check()
    elif cli.config.get("output") or command in USUAL_OUTPUTS:
        if state := cli.config.get("state"):
            inputs.append(Path(state).expanduser() / STATE_FILE)
        spare_inputs([output_of(cli, command)], [*inputs, *cli.config_files(), *parts_of_run(run)])
        if not cli.config.output:
            spare_unless_predictions(output_of(cli, command))


def _print_metrics(metrics: dict[str, float]) -> None:
    for name, value in metrics.items():
        print(f"{name:<27} {value:.4f}")


def open_run(
    command: str, arguments: list[str], split: str | None, needs_labels: bool
) -> tuple[RecipeParser, Inputs]:
    """The run's model, with a new table if ``--data.path`` gives one, or else its own data."""
    # The run supplies the defaults of all other options, so it must be known before they are read.
    early = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name in ("run", "allow", "state"):
        early.add_argument(f"--{name}")
    for name in ("path", "label"):
        early.add_argument(f"--data.{name}", f"--data.init_args.{name}", dest=name)
    known = early.parse_known_args(arguments)[0]
    if not known.run:
        required_path(parse(command, arguments), "run")
    run = Path(known.run).expanduser()
    folder = ModelFolder(run, _allowed(known.allow))
    stored = read_yaml(run / "config.yaml") if (run / "config.yaml").exists() else {}
    stored = stored if {"seed_everything", "data"} <= stored.keys() else {}  # it may be the user's
    labelled = needs_labels or known.label is not None
    defaults = {"model": task_config(folder.task), "trainer": {"devices": 1}}

    def parse_with(data: dict[str, Any]) -> RecipeParser:
        return parse(command, [config_argument(defaults | data), *arguments])

    lacks_table = known.path is None and not (known.state or command == "serve")
    has_split = "verdicts" not in folder.record
    if stored and not has_split and lacks_table:
        if labelled:
            raise InputError(
                f"{run} was trained without labels. Give labelled bags in --data.path."
            )
        cli = parse_with({key: stored[key] for key in ("seed_everything", "data")})
        _refuse_training_options(cli, folder, stored, is_new=False)
        _check_outputs(cli, command, run, stored)
        recipe = cli.recipe()
        whole = recipe.data.with_options(may_lack_labels=True).split.corpus
        return cli, Inputs(folder, recipe, False, whole)
    # Scoring the training file as a new table would score the training bags too.
    if stored and has_split and (lacks_table or command in ("validate", "test")):
        corpus = None
        with suppress(*([] if known.path is None else [InputError])):
            cli = parse_with({key: stored[key] for key in ("seed_everything", "data")})
            recipe = cli.recipe()
            own = stored_split(recipe.data, run, folder.schema.targets)
            corpus = own.corpus_of(split) if split else own.corpus
        if corpus:
            _refuse_training_options(cli, folder, stored, is_new=False)
            _check_outputs(cli, command, run, stored)
            return cli, Inputs(folder, recipe, True, corpus)
    if (run / STUDY_CONFIG).exists() and not stored:
        stored = read_yaml(run / STUDY_CONFIG)
        if lacks_table:
            raise InputError(f"The model of {run} was trained on all its bags. Give --data.path.")
    if lacks_table:
        raise InputError(f"{run} has no config.yaml that names its data. Give --data.path.")
    table = table_arguments(folder.schema) | {"cache_dir": _usable_cache(stored)}
    table |= dict.fromkeys(OPTIONAL_COLUMNS)  # ``Inputs`` asks for those itself
    if command in ("monitor", "serve"):
        table |= settings_of_streams(folder.schema)
    table |= {} if labelled else {"label": None, "classes": None}
    if len(folder.schema.targets) > 1 and labelled:
        table["label"] = folder.schema.targets.names
    table |= {"bag": None, "sentences": False} if command == "sentences" else {}
    table |= {"covariates": []} if command in ("sentences", "contexts") else {}
    cli = parse_with({"data": {"init_args": table}})
    _refuse_training_options(cli, folder, stored, is_new=True)
    _check_outputs(cli, command, run, stored)
    is_scored = labelled and command not in ("predict", "monitor", "contexts")
    if not is_scored and "data.overlap" in cli.flags():
        raise InputError("--data.overlap has no effect: nothing is scored against labels.")
    return cli, Inputs(folder, cli.recipe(), labelled, is_scored=is_scored)


def _refuse_training_options(
    cli: RecipeParser, folder: ModelFolder, stored: dict[str, Any], is_new: bool
) -> None:
    """A trained model ignores them. One that only repeats the run's own value may stand."""
    given, encoder = cli.as_dict(), folder.schema.encoder
    trained, asked = (task_config(each) for each in (folder.task, cli.recipe().model))
    options = trained["init_args"]
    free = {*AT_TEST_TIME} - cli.recipe().model.ignored_options().keys()
    free -= {"interval"} if all(target.labels for target in folder.schema.targets) else set()
    changed = [
        "alert.*" if name == "alert" else f"model.{name}"
        for name, value in asked["init_args"].items()
        if name not in free and _as_parsed(value) != _as_parsed(options.get(name))
    ]
    changed += ["model"] * (asked["class_path"] != trained["class_path"])
    changed += ["convnet"] * (given["convnet"] not in (None, stored.get("convnet")))
    of_run = stored.get("data", {}).get("init_args", {})
    of_encoder = vars(encoder) | {"encoder": encoder.name} if encoder else {}
    defaults, of_data = defaults_of(TableDataModule), given["data"]["init_args"]
    fixed = OF_TRAINING_DATA if is_new else (*OF_TRAINING_DATA, "overlap")
    for name in [name for name in fixed if f"data.{name}" in cli.flags()]:
        usual = [of_run.get(name, defaults[name]), of_encoder.get(name, defaults[name])]
        changed += [f"data.{name}"] * (of_data[name] not in usual)
    if changed:
        raise InputError(
            f"--{changed[0]} has no effect: this model is already trained. Leave it out."
        )
    if is_new and not (of_data.get("time") or folder.schema.table.get("time")):
        for flag in sorted({"data.day_first", "data.time_format"} & cli.flags()):
            raise InputError(f"--{flag} has no effect: --data.time names no column of dates.")


def _as_parsed(value: Any) -> Any:
    """The parser turns the label "1" in a stored dict into a number."""
    has_label = isinstance(value, dict) and "label" in value
    return value | {"label": str(value["label"]).lower()} if has_label else value


def _allowed(names: str | None) -> list[type]:
    return [pkgutil.resolve_name(name) for name in names.split(",")] if names else []


def _usable_cache(stored: dict[str, Any]) -> str | None:
    """The run's cache folder, if this machine has it."""
    folder = stored.get("data", {}).get("init_args", {}).get("cache_dir")
    return folder if folder and Path(folder).is_dir() else None
