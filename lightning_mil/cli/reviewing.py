"""The commands that ask a reviewer for verdicts."""

import lightning_mil
from lightning_mil.cli.parsing import parse, parse_for, required_path
from lightning_mil.cli.printing import print_scores
from lightning_mil.errors import InputError
from lightning_mil.store.outputs import spare_inputs


def suggest(arguments: list[str]) -> None:
    cli = parse("suggest", arguments)
    output, recipe = required_path(cli, "output"), cli.recipe()
    of_training = ("model", "blend", "alert", "convnet", "trainer")
    for flag in sorted(cli.flags() - {"model.description"}):
        if flag.partition(".")[0] in of_training:
            raise InputError(f"--{flag} has no effect: suggest trains no network. Leave it out.")
    spare_inputs([output], cli.config_files())
    table = lightning_mil.suggest(recipe.data, recipe.model.description, cli.config.n, output)
    print(*table.attrs["summary"], sep="\n")
    print(
        f"Wrote {len(table):,} texts to {output}"
        + ". No other is left" * (len(table) < cli.config.n)
    )


def review(arguments: list[str]) -> None:
    cli, options = parse_for(lightning_mil.review, arguments)
    recipe = cli.recipe()
    options |= {"model": recipe.model, "convnet": recipe.convnet}
    print_scores(lightning_mil.review(recipe.data, trainer=cli.as_dict()["trainer"], **options))
    print(f"Report: {options['out'] / 'report.html'}")
