"""A reading as a table: one row for each bag, or for each person."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from lightning_mil.errors import InputError
from lightning_mil.evaluation.people import mean_by_person
from lightning_mil.targets import Target, Targets
from lightning_mil.tasks.reading import Reading


def columns_of(
    target: Target, outputs: np.ndarray, margin: float | None, neutral_band: float = 0.0
) -> dict[str, Any]:
    columns = target.columns(outputs, neutral_band)
    if margin is not None:
        columns |= {"low": outputs[:, 0] - margin, "high": outputs[:, 0] + margin}
    return columns


def predictions_table(
    targets: Targets,
    reading: Reading,
    margins: Sequence[float | None],
    neutral_band: float,
    by_group: bool,
) -> pd.DataFrame:
    """A person's outputs are the mean of their bags'."""
    outputs, people = reading.outputs[0].numpy(), reading.people
    table: dict[str, Any] = {"bag": reading.ids}
    last: dict[str, Any] = {"n_texts": reading.sizes} | (
        {} if people is None else {"group": people}
    )
    if by_group:
        if people is None:
            raise InputError("These bags have no groups. Name their column with --data.group.")
        sizes = pd.Series(reading.sizes).groupby(people, sort=False)
        outputs = mean_by_person(outputs, people).to_numpy()
        table = {"group": sizes.sum().index}
        last = {"n_bags": sizes.size().to_numpy(), "n_texts": sizes.sum().to_numpy()}
    for place, (target, margin) in enumerate(zip(targets, margins, strict=True)):
        own = outputs[:, targets.outputs_of(place)]
        columns = targets.headed(target, columns_of(target, own, margin, neutral_band))
        if clash := table.keys() & columns.keys():
            raise InputError(f"Two targets would both have the column {min(clash)!r}. Rename one.")
        table |= columns
    return pd.DataFrame(table | last)
