"""The commands that ask a reviewer for verdicts."""

import signal
from contextlib import suppress
from functools import partial
from importlib.util import find_spec

from lightning_mil.cli.parsing import parse, required_path
from lightning_mil.cli.printing import print_scores
from lightning_mil.errors import InputError
from lightning_mil.io.files import write_table
from lightning_mil.runs import suggest as suggesting
from lightning_mil.runs.outputs import VERDICTS_FILE
from lightning_mil.runs.review import opened_review, write_run


def suggest(arguments: list[str]) -> None:
    cli = parse("suggest", arguments)
    output, recipe = required_path(cli, "output"), cli.recipe()
    of_training = ("model", "blend", "alert", "convnet", "trainer")
    for flag in sorted(cli.flags() - {"model.description"}):
        if flag.partition(".")[0] in of_training:
            raise InputError(f"--{flag} has no effect: suggest trains no network. Leave it out.")
    data = recipe.data.with_options(may_lack_labels=True)
    suggesting.spare_verdicts(output, data, cli.config_files())
    table, summary = suggesting.suggest(data, recipe.model.description, cli.config.n)
    write_table(output, table)
    print(*summary.lines(), sep="\n")
    print(
        f"Wrote {len(table):,} texts to {output}"
        + ". No other is left" * (len(table) < cli.config.n)
    )


def review(arguments: list[str]) -> None:
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise InputError("review needs more packages: pip install 'lightning_mil[serve]'.")
    from lightning_mil.serve.review import review_app
    from lightning_mil.serve.server import Address, run

    cli = parse("review", arguments)
    out, recipe, address = required_path(cli, "out"), cli.recipe(), Address(port=cli.config.port)
    metrics: dict[str, float] = {}

    def finish() -> str:
        metrics.update(write_run(recipe, out, cli.as_dict()))
        return str(out)

    with opened_review(recipe, out) as opened:
        stop = partial(signal.raise_signal, signal.SIGINT)  # as Ctrl-C does
        with suppress(KeyboardInterrupt):
            run(review_app(opened, recipe.model.description, address, finish, stop), address)
        if opened.entries:
            print(f"The verdicts are in {out / VERDICTS_FILE}. The same command goes on from them.")
        if not metrics:
            finish()
    print_scores(metrics)
    print(f"Report: {out / 'report.html'}")
