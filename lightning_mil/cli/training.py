"""The commands that start from data."""

import lightning_mil
from lightning_mil.cli.parsing import parse, parse_for, required_path
from lightning_mil.cli.printing import print_scores
from lightning_mil.runs.fit import fit_run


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
    cli, options = parse_for(lightning_mil.embed, arguments)
    recipe = cli.recipe()
    lightning_mil.embed(recipe.data, recipe.model, trainer=recipe.trainer, **options)


def compare(arguments: list[str]) -> None:
    cli, options = parse_for(lightning_mil.compare, arguments)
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


def analyze(arguments: list[str]) -> None:
    from lightning_mil.study.analyze import run_study
    from lightning_mil.study.questions import Questions

    cli, options = parse_for(lightning_mil.analyze, arguments)
    asked = Questions.read(*(options.pop(key) for key in ("dictionary", "concepts", "estimate")))
    study = run_study(cli.recipe(), asked, config=cli.as_dict(), **options)
    if study is None:
        print("Other workers are still busy. The last of them finishes the study.")
        return
    print(study.in_brief())
    print(f"Report: {options['out'] / 'report.html'}")


def tune(arguments: list[str]) -> None:
    cli, options = parse_for(lightning_mil.tune, arguments)
    recipe = cli.recipe()
    # As a config, since best.yaml could not name the callbacks once they are built.
    options |= {"trainer": cli.as_dict()["trainer"], "convnet": recipe.convnet}
    study = lightning_mil.tune(recipe.data, model=recipe.model, **options)
    print(f"Best validation score {study.best_value:.4f}, with {study.best_params}")
    print(f"Train it with: lightning-mil fit --config {options['out'] / 'best.yaml'} --out RUN")
