"""The files that describe a model's reading of some bags, as ``fit`` and ``explain`` write them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from lightning_mil.evidence.report import Examined
from lightning_mil.io.files import write_json, write_table
from lightning_mil.tasks import BagTask
from lightning_mil.tasks.reading import Reading


def write_tables(task: BagTask, reading: Reading, examined: Sequence[Examined], out: Path) -> None:
    write_table(out / "predictions.csv", task.predictions([reading]))
    tests: dict[str, Any] = {each.model.target.name: each.tests for each in examined}
    write_json(out / "faithfulness.json", tests if len(task.targets) > 1 else examined[0].tests)
    subgroups = [each.subgroups for each in examined if each.subgroups is not None]
    tables = {
        "groups": pd.DataFrame()
        if reading.people is None
        else task.predictions([reading], by_group=True),
        "subgroups": pd.concat(subgroups) if subgroups else pd.DataFrame(),
    }
    for name, table in tables.items():
        if table.empty:  # an earlier one would describe other bags
            (out / f"{name}.csv").unlink(missing_ok=True)
        else:
            write_table(out / f"{name}.csv", table)
