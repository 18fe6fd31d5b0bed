"""A code's share along a column, such as the turn or the month, and in each group."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from lightning_mil.evaluation.clusters import lies_within
from lightning_mil.reports.figures import COLOURS, MARKERS, drawing
from lightning_mil.study.coded_table import ENDS, CodedTable
from lightning_mil.study.formulas import Formula
from lightning_mil.tables.cells import as_text

COLUMNS = ["formula", "code", "along", "value", "by", "group", *ENDS, "uncorrected", "n_drawn"]
FEWEST_DRAWN, DRAWN_FOR_A_RANGE = 8, 35  # texts, for a point to be shown; and what is aimed at
MOST_VALUES, MOST_GROUPS = 12, 4


def points(table: CodedTable, formula: Formula) -> Iterator[tuple[Any, ...]]:
    """Rows of trends.csv. There are none unless the only code is on the left."""
    if table.codes.keys() & set(formula.variables) or not formula.variables:
        return
    table, code = table.having(formula.names), formula.outcome
    columns = table.variables

    def merit_as_axis(name: str) -> tuple[bool, bool, int]:
        changes = not lies_within(table.owners, columns[name].to_numpy())
        return changes, columns[name].dtype == float, columns[name].nunique()

    along, *others = sorted(formula.variables, key=merit_as_axis, reverse=True)
    by = next((name for name in others if columns[name].nunique() <= MOST_GROUPS), "")
    groups = columns[by] if by else pd.Series("", columns.index)
    n_ranges = table.is_drawn.sum() // (DRAWN_FOR_A_RANGE * groups.nunique())
    steps = _steps(columns[along], np.clip(n_ranges, 3, MOST_VALUES))
    for (value, group), texts in steps.groupby([steps, groups], observed=True):
        point = table.subset(texts.index.to_numpy())
        if (n_drawn := point.is_drawn.sum()) < FEWEST_DRAWN:
            continue
        if not isinstance(value, str):
            value = np.average(point.variables[along], weights=point.weights).round(9)
        about = (formula.text, code, along, value, by, as_text(group))
        uncorrected = np.average(point.codes[code].scores, weights=point.weights)
        yield *about, *point.of_code(code)[:, 0], uncorrected, n_drawn


def _steps(column: pd.Series, n_ranges: int) -> pd.Series:
    """Categories in their order, a few numbers as they are, and more in ranges of equal size."""
    if column.dtype != float or column.nunique() <= MOST_VALUES:
        return column
    return np.floor(n_ranges * column.rank(pct=True).clip(upper=1 - 1e-9))


def draw(trend: pd.DataFrame, units: Mapping[str, str], months: Collection[str]) -> Axes:
    """One formula's rows of ``points``. Only numbers and months are joined by lines."""
    code, along, by = trend.iloc[0][["code", "along", "by"]]
    values, groups = trend["value"], trend.groupby("group", sort=False)
    names = [value for value in values.unique() if isinstance(value, str)]
    places = values.map(names.index) if names else values.astype(float)
    is_joined, gap = not names or along in months, max(np.ptp(places), 1e-9) / 60
    with drawing(f"{along[:30]} {units.get(along, '')}", f"Share of {code[:30]}") as axes:
        for n, (group, rows) in enumerate(groups):
            x, colour = places[rows.index] + gap * (n - (len(groups) - 1) / 2), COLOURS[n]
            axes.vlines(x, rows["low"], rows["high"], colour, alpha=0.45)
            style: dict[str, Any] = {"color": colour, "marker": MARKERS[n], "markersize": 4}
            axes.plot(x, rows["estimate"], ls="-" * is_joined, label=f"{group[:24]}", **style)
            axes.plot(x, rows["uncorrected"], ls=":" * is_joined, mfc="white", lw=1, **style)
        if names:
            shown = range(0, len(names), len(names) // MOST_VALUES + 1)
            slant: dict[str, Any] = {"rotation": 40, "ha": "right"}
            is_long = sum(map(len, names)) > 30
            axes.set_xticks(shown, [names[n][:18] for n in shown], **(slant if is_long else {}))
            axes.set_xlim(-0.5, len(names) - 0.5)
        axes.set_ylim(bottom=0)
        if by:
            axes.legend(title=by[:24], fontsize=8)
    return axes
