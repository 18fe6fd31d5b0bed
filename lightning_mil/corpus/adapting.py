"""The copy of a source of bags that a trained model needs."""

from collections.abc import Iterable
from typing import Any, TypeVar

from lightning_mil.corpus.assembly import OPTIONAL_COLUMNS
from lightning_mil.corpus.source import BagSource
from lightning_mil.options import as_list
from lightning_mil.schema import Schema
from lightning_mil.tables.cells import fold_name
from lightning_mil.tables.column_types import COLUMN_TYPES, ColumnTypes
from lightning_mil.targets import Targets

Source = TypeVar("Source", bound=BagSource)
TABLE_OPTIONS = ("sentences", "max_texts", "classes", "day_first", *OPTIONAL_COLUMNS)


def for_model(data: Source, schema: Schema, split: dict[str, Any]) -> Source:
    """With the model's table options, encoder and split, wherever the user gave none."""
    data = with_encoder_of(with_table_options(data, schema, TABLE_OPTIONS), schema)
    free = [*["seed"] * (not data.has_own_seed), *["folds", "fold"] * (data.folds == 1)]
    alike = data.with_options(**{name: split[name] for name in free if name in split})
    is_training_data = alike is data or split.get("corpus") in (None, alike.corpus.fingerprint)
    return alike if is_training_data else data


def with_table_options(data: Source, schema: Schema, names: Iterable[str]) -> Source:
    taken = {
        name: schema.table[name]
        for name in names
        if schema.table.get(name) is not None
        and getattr(data, name, True) is (False if name == "sentences" else None)
    }
    data = data.with_options(**taken, optional_columns=data.optional_columns.union(taken))
    types = ColumnTypes.from_stored(schema.table.get(COLUMN_TYPES, {}))
    read = vars(data).get("corpus")
    if read and read.column_types == types:  # the model's own table is not read again
        return data
    return data.with_options(trained_types=types)


def table_arguments(schema: Schema) -> dict[str, Any]:
    """Those of ``TableDataModule``. ``with_table_options`` adds the types of the columns."""
    return {name: value for name, value in schema.table.items() if name != COLUMN_TYPES}


def with_encoder_of(data: Source, schema: Schema) -> Source:
    loaded = data.embedding.loaded
    if schema.encoder is None or (loaded and loaded.identity == schema.encoder.identity):
        return data
    return data.with_options(embedding=data.given_embedding.with_defaults(vars(schema.encoder)))


def with_labels_as(data: Source, targets: Targets) -> Source:
    """It reads numbers wherever these targets do."""
    numeric, classes = {fold_name(t.name) for t in targets if t.reads_numbers}, data.classes
    kinds = {
        name: "regression"
        for name in as_list(data.label)
        if (numeric if len(targets) == 1 else fold_name(name) in numeric)
    }
    if len(targets) > 1 and isinstance(classes, dict):  # a new table may lack some
        names = set(map(fold_name, as_list(data.label)))
        classes = {name: rule for name, rule in classes.items() if fold_name(name) in names} or None
    return data.with_options(bins=None, target=kinds, classes=classes)
