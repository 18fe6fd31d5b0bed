"""The commands that follow streams: ``monitor`` and ``serve``."""

import argparse
from pathlib import Path

import pandas as pd

from lightning_mil.alerts.database import STATE_FILE
from lightning_mil.alerts.goal import OPERATING_OPTIONS
from lightning_mil.alerts.queue import ReviewQueue
from lightning_mil.cli.using import open_run, output_of
from lightning_mil.data import TableDataModule
from lightning_mil.errors import InputError
from lightning_mil.io.files import write_table
from lightning_mil.io.folders import files_of
from lightning_mil.runs.monitor import Call, Monitor
from lightning_mil.runs.outputs import parts_of_run, spare_inputs


def monitor(arguments: list[str]) -> None:
    options, arguments = _operating_options(arguments)
    cli, inputs = open_run("monitor", arguments, "test", False)
    given, output = cli.config, output_of(cli, "monitor")
    call = Call(given.state, given.verdicts, given.forget or (), given.changed, options)
    if given.state and not inputs.is_new:
        raise InputError("Give --state on the command line, not in a config.")
    read = [*inputs.data.sources(), *files_of(given.verdicts), *parts_of_run(inputs.run)]
    read += [Path(given.verdicts).expanduser()] if given.verdicts else []
    spare_inputs([output], read)
    if labelled := given.labelled and Path(given.labelled).expanduser():
        if not given.state:
            raise InputError("--labelled has no effect without --state.")
        spare_inputs([labelled], [*read, output, Path(given.state).expanduser() / STATE_FILE])
    model = Monitor(inputs.model, inputs.encoder)

    def deliver(table: pd.DataFrame, queue: ReviewQueue) -> None:
        if labelled:
            write_table(labelled, model.labelled_table(queue))
        write_table(output, table)

    pieces = inputs.data.pieces() if inputs.is_new else iter([inputs.corpus])
    has_rows = not inputs.is_new or getattr(inputs.data, "path", None) is not None
    queue = model.run(pieces if has_rows else None, call, deliver, inputs.cache_dir)
    print(
        f"Wrote {len(queue):,} bags to {output}, {(queue['status'] == 'open').sum():,} of them "
        f"with an open alert, {queue['is_new'].sum():,} new"
    )


def serve(arguments: list[str]) -> None:
    try:
        from lightning_mil.serve.queue_app import queue_app
        from lightning_mil.serve.server import Address, run
    except ModuleNotFoundError as error:
        raise InputError(f"serve needs {error.name}. Install it: pip install '.[serve]'") from None
    options, arguments = _operating_options(arguments)
    cli, inputs = open_run("serve", arguments, None, False)
    address, data = Address(cli.config.host, cli.config.port), inputs.data
    if not cli.config.state:
        raise InputError("--state is needed: a folder, or a PostgreSQL URL.")
    if not isinstance(data, TableDataModule) or data.path is not None:
        raise InputError("--data.path has no effect: send the rows to /posts, or use monitor.")
    run(queue_app(inputs.model, inputs.encoder, data, cli.config.state, options, address), address)


def _operating_options(arguments: list[str]) -> tuple[dict[str, float], list[str]]:
    """They are taken out, since the parser would read them as options of training."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name in OPERATING_OPTIONS:
        parser.add_argument(f"--alert.{name}", dest=name, type=float, default=argparse.SUPPRESS)
    try:
        options, others = parser.parse_known_args(arguments)
    except argparse.ArgumentError as error:
        raise InputError(str(error)) from None
    return vars(options), others
