"""The command that repeats the RL-MIL paper's study."""

import lightning_mil
from lightning_mil.cli.parsing import parse_for
from lightning_mil.runs.paper import refuse_options_of_tasks


def paper(arguments: list[str]) -> None:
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
