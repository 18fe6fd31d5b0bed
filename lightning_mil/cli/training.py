"""The commands that start from data."""

import os
import warnings
from functools import partial

from lightning_mil.cli.parsing import parse, required_path
from lightning_mil.cli.printing import print_scores
from lightning_mil.errors import InputError, ModelWarning
from lightning_mil.recipes.parser import recipe_of
from lightning_mil.runs.embed import fill_cache, launched_shard
from lightning_mil.runs.fit import fit_run
from lightning_mil.runs.workers import in_parallel


def fit(arguments: list[str]) -> None:
    cli = parse("fit", arguments)
    out = required_path(cli, "out")
    if metrics := fit_run(cli.recipe(), out, cli.as_dict(), cli.config.hide_text):
        print_scores(metrics)
        print(f"Report: {out / 'report.html'}")


def demo(arguments: list[str]) -> None:
    from lightning_mil.runs.demo import show_selection

    cli = parse("demo", ["--config=demo", "--out=runs/demo", *arguments])
    out, recipe = required_path(cli, "out"), cli.recipe()
    if metrics := fit_run(recipe, out, cli.as_dict()):
        random_score, examples = show_selection(recipe, out)
        print_scores(metrics)
        print(f"  {'random selection':<17}{random_score:.3f}\n\n{examples}")
        print(f"Report: {out / 'report.html'}")


def embed(arguments: list[str]) -> None:
    cli = parse("embed", arguments)
    index, _, count = (cli.config.shard or launched_shard()).partition("/")
    if not (index.isdigit() and count.isdigit() and int(index) < int(count)):
        raise InputError(f"--shard must be like 0/4 to 3/4, not {cli.config.shard!r}.")
    jobs = cli.config.jobs
    in_parallel(partial(fill_cache, cli.as_dict(), int(index), int(count), jobs), jobs)


def compare(arguments: list[str]) -> None:
    from lightning_mil.runs.compare import compare as run_comparison

    cli = parse("compare", arguments)
    out, options = required_path(cli, "out"), cli.config
    methods = [name.strip() for name in options.methods.split(",") if name.strip()]
    summary = run_comparison(cli, methods, options.folds, options.seeds, out, options.jobs)
    if summary is None:
        print("Other workers are still busy. The last of them writes the whole summary.")
    else:
        print(summary.to_string(index=False, float_format="%.3f", na_rep=""))
        weak = summary.query("low <= chance and method != 'majority'")
        doubtful = weak["method"] + " on " + weak["target"] if "target" in weak else weak["method"]
        if len(doubtful):
            warnings.warn(
                f"Not clearly above chance: {', '.join(doubtful)}.", ModelWarning, stacklevel=1
            )


def analyze(arguments: list[str]) -> None:
    from lightning_mil.runs.analyze import analyze as run_study
    from lightning_mil.study.questions import Questions

    cli = parse("analyze", arguments)
    out, options, config = required_path(cli, "out"), cli.config, cli.as_dict()
    new_recipe = cli.recipe if options.jobs == 1 else partial(recipe_of, config)
    asked = Questions.read(options.dictionary, options.concepts, options.estimate)
    study = run_study(
        new_recipe, asked, options.folds, out, options.jobs, config, options.hide_text
    )
    if study is None:
        print("Other workers are still busy. The last of them finishes the study.")
        return
    print(study.in_brief())
    print(f"Report: {out / 'report.html'}")


def tune(arguments: list[str]) -> None:
    from lightning_mil.runs import tune as tuning

    cli = parse("tune", arguments)
    out, options = required_path(cli, "out"), cli.config
    search = tuning.Search(
        config=cli.as_dict(),
        space=tuning.read_space(options.space),
        trials=options.trials,
        seeds=options.seeds,
        out=out,
        storage=os.path.expanduser(options.storage or out / "study.journal"),
        study=options.study or "lightning_mil",
        grace=options.grace,
    )
    best = tuning.tune(search, options.jobs)
    print(f"Best validation score {best.value:.4f}, with {best.params}")
    print(f"Train it with: lightning-mil fit --config {out / 'best.yaml'} --out RUN")
