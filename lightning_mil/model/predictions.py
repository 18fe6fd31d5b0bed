"""A model's output as a table: one row for each bag, or for each person."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from lightning_mil.blend.conformal import Margin
from lightning_mil.errors import InputError
from lightning_mil.evaluation.people import mean_by_person
from lightning_mil.model.output import ModelOutput
from lightning_mil.targets import Target, Targets


def columns_of(
    target: Target,
    outputs: np.ndarray,
    margin: Margin | None,
    shift: np.ndarray | float = 0.0,
    neutral_band: float = 0.0,
) -> dict[str, Any]:
    columns = target.columns(outputs, shift, neutral_band)
    if margin is not None:
        columns |= margin.columns(outputs[:, 0])
    return columns


def predictions_table(
    targets: Targets,
    output: ModelOutput,
    margins: Sequence[Margin | None],
    shifts: Sequence[np.ndarray],
    neutral_band: float,
    by_group: bool,
) -> pd.DataFrame:
    """A person's outputs are the mean of their bags'."""
    outputs, people = output.outputs[0].numpy(), output.people
    table: dict[str, Any] = {"bag": output.ids}
    last: dict[str, Any] = {"n_texts": output.sizes} | ({} if people is None else {"group": people})
    if by_group:
        if people is None:
            raise InputError("These bags have no groups. Name their column with --data.group.")
        sizes = pd.Series(output.sizes).groupby(people, sort=False)
        outputs = mean_by_person(outputs, people).to_numpy()
        table = {"group": sizes.sum().index}
        last = {"n_bags": sizes.size().to_numpy(), "n_texts": sizes.sum().to_numpy()}
    for place, (target, margin) in enumerate(zip(targets, margins, strict=True)):
        of_target = outputs[:, targets.outputs_of(place)]
        columns = targets.headed(
            target, columns_of(target, of_target, margin, shifts[place], neutral_band)
        )
        if clash := table.keys() & columns.keys():
            raise InputError(f"Two targets would both have the column {min(clash)!r}. Rename one.")
        table |= columns
    return pd.DataFrame(table | last)
