"""The commands that start from data. Each calls a public function."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning_mil
from lightning_mil.cli.help import COMMANDS
from lightning_mil.cli.parsing import parse, parse_for, required_path
from lightning_mil.cli.printing import print_scores
from lightning_mil.errors import InputError
from lightning_mil.options import as_names
from lightning_mil.recipes.parser import RecipeParser
from lightning_mil.runs.demo import show_selection
from lightning_mil.store.outputs import spare_inputs


def _call(function: Callable[..., Any], cli: RecipeParser, **options: Any) -> Any:
    """The Trainer's settings go as a config, since a YAML cannot name callbacks that are built."""
    recipe, trainer = cli.recipe(), cli.as_dict()["trainer"]
    options |= {"model": recipe.model, "convnet": recipe.convnet, "trainer": trainer}
    return function(recipe.data, **options)


def fit(arguments: list[str]) -> None:
    cli, options = parse_for(lightning_mil.fit, arguments)
    if metrics := _call(lightning_mil.fit, cli, **options):
        print_scores(metrics)
        print(f"Report: {options['out'] / 'report.html'}")


def demo(arguments: list[str]) -> None:
    cli = parse("demo", ["--config=demo", "--out=runs/demo", *arguments])
    if metrics := _call(lightning_mil.fit, cli, out=(out := required_path(cli, "out"))):
        random_score, examples = show_selection(cli.recipe().data, out)
        print_scores(metrics)
        print(f"  {'random selection':<17}{random_score:.3f}\n\n{examples}")
        print(f"Report: {out / 'report.html'}")


def suggest(arguments: list[str]) -> None:
    cli = parse("suggest", arguments, lightning_mil.suggest)
    output, recipe = required_path(cli, "output"), cli.recipe()
    options: dict[str, Any] = {name: cli.config[name] for name in COMMANDS["suggest"].options}
    options["output"] = output
    for flag in sorted(cli.flags() - {"model.description"}):
        if flag.partition(".")[0] in ("model", "blend", "alert", "convnet", "trainer"):
            raise InputError(f"--{flag} has no effect: suggest trains no network. Leave it out.")
    spare_inputs([output], cli.config_files())
    table = lightning_mil.suggest(recipe.data, recipe.model.description, **options)
    print(*table.attrs["summary"], sep="\n")
    print(
        f"Wrote {len(table):,} texts to {output}"
        + ". No other is left" * (len(table) < options["n"])
    )


def review(arguments: list[str]) -> None:
    cli, options = parse_for(lightning_mil.review, arguments)
    print_scores(_call(lightning_mil.review, cli, **options))
    print(f"Report: {options['out'] / 'report.html'}")


def embed(arguments: list[str]) -> None:
    cli, options = parse_for(lightning_mil.embed, arguments)
    recipe = cli.recipe()
    lightning_mil.embed(recipe.data, recipe.model, trainer=recipe.trainer, **options)


def compare(arguments: list[str]) -> None:
    cli, options = parse_for(lightning_mil.compare, arguments)
    if options["runs"]:
        listed = ([run] if Path(run).exists() else as_names(run) for run in options["runs"])
        return _compare_runs(cli, [run for runs in listed for run in runs], options["out"])
    recipe, given = cli.recipe(), cli.given()
    model_options = given["model"].get("init_args", {})
    typed = {flag.removeprefix("model.").partition(".")[0] for flag in cli.flags()}
    summary = lightning_mil.compare(
        recipe.data,
        model_options=model_options,
        blend=given.get("blend"),
        convnet=recipe.convnet,
        alert={key: value for key, value in given.get("alert", {}).items() if value is not None},
        trainer=cli.as_dict()["trainer"],
        may_be_unused={*model_options, "blend", "convnet"} - typed,
        **options,
    )
    if summary is None:
        print("Other workers are still busy. The last of them writes the whole summary.")
    else:
        print(summary.to_string(index=False, float_format="%.3f", na_rep=""))


def _compare_runs(cli: RecipeParser, runs: list[str], out: Path) -> None:
    """Each run reads the table as it read its own, so only the typed options are passed on."""
    from lightning_mil.runs.finished import compare_runs

    for flag in sorted(cli.flags() - {"runs", "out", "traceback"}):
        if not flag.startswith("data."):
            raise InputError(f"--{flag} has no effect: these runs are already trained.")
    columns = cli.given()["data"].get("init_args", {})
    summary = compare_runs(runs, out, columns.pop("path", None), **columns)
    print(summary.to_string(index=False, float_format="%.3f", na_rep=""))


def analyze(arguments: list[str]) -> None:
    cli, options = parse_for(lightning_mil.analyze, arguments)
    if tables := _call(lightning_mil.analyze, cli, **options):
        print(next(iter(tables.values())).attrs["summary"])
        print(f"Report: {options['out'] / 'report.html'}")
    else:
        print("Other workers are still busy. The last of them finishes the study.")


def tune(arguments: list[str]) -> None:
    cli, options = parse_for(lightning_mil.tune, arguments)
    study = _call(lightning_mil.tune, cli, **options)
    print(f"Best validation score {study.best_value:.4f}, with {study.best_params}")
    print(f"Train it with: lightning-mil fit --config {options['out'] / 'best.yaml'} --out RUN")


def paper(arguments: list[str]) -> None:
    from lightning_mil.runs.paper import refuse_options_of_tasks

    cli, options = parse_for(lightning_mil.paper, arguments)
    refuse_options_of_tasks(cli.flags())
    given = cli.given()
    shared = {key: given[key] for key in ("seed_everything", "trainer") if key in given}
    tables = lightning_mil.paper(data_options=given["data"].get("init_args"), **shared, **options)
    if tables is None:
        print("Other workers are still busy. The last of them writes the tables.")
        return
    for name in [name for name in tables if name.startswith("table")]:
        text = tables[name].to_string(index=False, float_format="%.3f")
        print(f"{options['out'] / name}\n{text}\n")
