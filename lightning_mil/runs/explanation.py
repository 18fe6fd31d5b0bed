"""The files that describe a model's reading of some bags, as ``fit`` and ``explain`` write them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from lightning_mil.io.files import write_json, write_table
from lightning_mil.model.bag_model import BagModel
from lightning_mil.model.output import ModelOutput
from lightning_mil.reports.run import TestedEvidence


def write_tables(
    model: BagModel, output: ModelOutput, examined: Sequence[TestedEvidence], out: Path
) -> None:
    write_table(out / "predictions.csv", model.predictions([output]))
    tests: dict[str, Any] = {each.model.target.name: each.tests for each in examined}
    write_json(out / "faithfulness.json", tests if len(model.targets) > 1 else examined[0].tests)
    subgroups = [each.subgroups for each in examined if each.subgroups is not None]
    tables = {
        "groups": pd.DataFrame()
        if output.people is None
        else model.predictions([output], by_group=True),
        "subgroups": pd.concat(subgroups) if subgroups else pd.DataFrame(),
    }
    for name, table in tables.items():
        if table.empty:  # an earlier one would describe other bags
            (out / f"{name}.csv").unlink(missing_ok=True)
        else:
            write_table(out / f"{name}.csv", table)
