"""The labels and columns that a study's formulas and weights name."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from lightning_mil.corpus.corpus import Corpus
from lightning_mil.data import BagDataModule
from lightning_mil.errors import InputError
from lightning_mil.options import as_list
from lightning_mil.tables.cells import as_number, fold_name
from lightning_mil.tables.column_types import BadCell, ColumnType
from lightning_mil.tables.labels import is_labelled, label_key
from lightning_mil.tables.times import dates_in, day_comes_first, read_times

MONTHS = ("%Y-%m", "%m/%Y", "%b %Y", "%B %Y", "%b-%y", "%b", "%B")


def as_variables(cells: Mapping[str, Any]) -> pd.DataFrame:
    """Columns as typed, as numbers or as categories under their first spelling. Blanks are NaN."""
    columns: dict[str, Any] = {}
    for name, column in cells.items():
        if isinstance(column, pd.Categorical):
            spellings = {label_key(cell): cell for cell in reversed(column.unique())} | {"": None}
            keys = sorted(filter(None, spellings), key=lambda key: (as_number(key) or 0, key))
            names = [spellings[label_key(cell)] for cell in column]
            columns[name] = pd.Categorical(names, [spellings[key] for key in keys])
        else:
            columns[name] = np.array([*map(as_number, column)], float)
    return pd.DataFrame(columns)


def dates_of(name: str, cells: list[str], day_first: bool | None) -> pd.DatetimeIndex | None:
    """None unless all are months, or all are dates."""
    for pattern in MONTHS:
        if (months := pd.to_datetime(cells, format=pattern, errors="coerce")).notna().all():
            return months
    if len(dates := dates_in(cells)) < len(cells):
        return None
    try:
        column = ColumnType("time", day_first=day_comes_first(dates, day_first))
        return pd.to_datetime(read_times(cells, column), unit="s")
    except BadCell as bad:
        cause = bad.cause.partition(". ")[0].removesuffix(".")
        raise InputError(f"{bad.cell!r} in {name!r} {cause}. Write dates as 2024-03-31.") from None


def with_dates_read(
    variables: pd.DataFrame, day_first: bool | None
) -> tuple[pd.DataFrame, dict[str, str]]:
    """Months stay categories, in their order. Days become numbers, whose units are given too."""
    columns, units = {}, {}
    for name, column in variables.select_dtypes("category").items():
        categories = column.cat.categories
        if (dates := dates_of(name, [*categories], day_first)) is None or dates.empty:
            continue
        if dates.is_month_start.all() and dates.is_normalized:
            columns[name] = column.cat.reorder_categories(categories[dates.argsort()], ordered=True)
        else:
            days = (dates - (first := dates.min().normalize())) / pd.Timedelta(days=1)
            columns[name] = np.append(days, np.nan)[column.cat.codes]
            units[name] = f"in days since {first:%Y-%m-%d}"
    return variables.assign(**columns), units


def bag_columns(data: BagDataModule, names: Sequence[str]) -> pd.DataFrame:
    """By bag id. They are read as covariates are, but no model reads them."""
    named = {fold_name(name): name for name in (*names, *as_list(data.covariates))}
    is_read = len(named) == len(as_list(data.covariates))
    corpus = (data if is_read else data.with_options(covariates=[*named.values()])).corpus
    cells = corpus.covariates
    columns = as_variables({name: cells[named[fold_name(name)]] for name in names})
    return columns.reindex(range(len(corpus))).set_axis(corpus.bags["bag"])


def changing_columns(corpus: Corpus) -> pd.DataFrame:
    """Those of its ``text_columns`` that differ within a bag, with a row for each instance."""
    cells = {}
    for key, column in corpus.instances.filter(regex="^column:").items():
        name, typed = str(key).partition(":")[2], column.to_numpy(object)
        has_categories = (kind := corpus.column_types.find(name)) and kind.kind == "category"
        cells[name] = pd.Categorical(typed) if has_categories else typed
    columns = as_variables(cells).reindex(corpus.instances.index)
    return columns.loc[:, (columns.groupby(corpus.owners).nunique() > 1).any()]


def label_column(data: BagDataModule, corpus: Corpus, place: int) -> pd.Series:
    """One of the labels of a corpus's bags, as the model's classes or numbers, or NaN."""
    target, outcome = data.split.targets[place], data.outcomes[place]
    labels = np.array(outcome.recoded([*corpus.labels.values()][place], Counter()), object)
    has_label = is_labelled(labels.tolist(), outcome.is_numeric)
    truth = target.encode(labels[has_label].tolist())
    values = pd.Categorical.from_codes(truth, target.labels) if target.labels else truth
    return pd.Series(values, np.flatnonzero(has_label)).reindex(range(len(corpus)))


def label_columns(data: BagDataModule, names: Sequence[str]) -> dict[str, pd.Series]:
    """Those of the names that are labels, by bag id."""
    places = {fold_name(outcome.name): place for place, outcome in enumerate(data.outcomes)}
    return {
        name: label_column(data, data.corpus, places[fold_name(name)]).set_axis(
            data.corpus.bags["bag"]
        )
        for name in names
        if fold_name(name) in places
    }


def outcomes_in(column: pd.Series) -> dict[str, np.ndarray]:
    """The number itself, or an indicator of each class. Of two classes, only the second."""
    if not isinstance(column.dtype, pd.CategoricalDtype):
        return {"": column.to_numpy(float)}
    classes = column.cat.categories
    return {
        name: np.where(column.isna(), np.nan, column == name)
        for name in classes[len(classes) == 2 :]
    }


def weights_of(corpus: Corpus, columns: pd.DataFrame, name: str | None) -> np.ndarray | None:
    if name is None:
        return None
    weights = columns[name].loc[corpus.bags["bag"]]
    if isinstance(weights.dtype, pd.CategoricalDtype):
        raise InputError(f"--data.weight names {name!r}, which holds categories and not numbers.")
    if len(odd := weights[~(weights >= 0)]):
        raise InputError(
            f"{len(odd):,} bags, such as {odd.index[0]!r}, have no weight of 0 or more in "
            f"{name!r}. Give a bag the weight 0 to leave it out of the tests and estimates."
        )
    if not weights.any():
        raise InputError(f"Every weight in {name!r} is 0.")
    return np.asarray(weights, float)
