"""Bags that are given as Python lists."""

from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from lightning_mil.corpus.assembly import Columns, assemble
from lightning_mil.corpus.corpus import Corpus
from lightning_mil.corpus.covariate_checks import refuse_blanks
from lightning_mil.errors import InputError
from lightning_mil.options import as_list
from lightning_mil.tables.cells import Table
from lightning_mil.tables.column_types import COLUMN_TYPES, ColumnTypes
from lightning_mil.tables.covariates import N_TEXTS
from lightning_mil.tables.declared import Declared
from lightning_mil.tables.lists import LISTS
from lightning_mil.tables.readers import read_table, with_index_as_columns
from lightning_mil.tables.tidying import decide_and_tidy, tidy_features


def corpus_of(
    bags: list[Any],
    settings: dict[str, Any] | None = None,
    has_features: bool = False,
    **of_bags: list[Any],
) -> Corpus:
    """``settings`` describe a model's table, and ``of_bags`` has one value a bag for each role."""
    settings = settings or {}
    sentences = settings.get("sentences", False)
    bags = [[bag] if sentences and isinstance(bag, str) else bag for bag in bags]
    bags = [_instances(bag, settings) if isinstance(bag, pd.DataFrame) else bag for bag in bags]
    bags = [bag.numpy(force=True) if isinstance(bag, Tensor) else bag for bag in bags]
    if not all(isinstance(bag, (*LISTS, pd.Series)) for bag in bags):
        raise InputError('Each bag must be a list, as in [["a text", "another"], ["a third"]].')
    if any(len(values) != len(bags) for values in of_bags.values()):
        raise InputError(f"Give one {' and one '.join(of_bags)} for each of the {len(bags)} bags.")
    owners = [number for number, bag in enumerate(bags) for _ in range(len(bag))]
    instances = [instance for bag in bags for instance in bag]
    cells: dict[str, Any] = {"bag": owners, "vector" if has_features else "text": instances}
    if not has_features and (odd := _first_that_is_no_text(instances)):
        raise InputError(f"This model reads texts, and these bags hold {odd}.")
    if has_features and instances and all(map(_is_pair, instances)):
        cells["text"], cells["vector"] = map(list, zip(*instances, strict=True))
    cells |= {role: [values[owner] for owner in owners] for role, values in of_bags.items()}
    table = Table("the input", cells, [row for bag in bags for row in range(len(bag))])
    columns = Columns("bag", table.find("text"), **{role: role for role in of_bags})
    declared = _declared(settings) if settings else Declared()
    types = decide_and_tidy(table, {"text": "text"}, declared)
    corpus = assemble(table, columns, ["vector"] if has_features else [], sentences)
    corpus = replace(corpus, column_types=types)
    if empty := set(range(len(bags))) - set(map(int, corpus.bags["bag"])):
        raise InputError(f"Bag {min(empty)} has no text, so nothing can be said of it.")
    return corpus.first_instances(settings["max_texts"]) if settings.get("max_texts") else corpus


def with_given_covariates(
    corpus: Corpus, bags: list[Any], given: Any, settings: dict[str, Any]
) -> Corpus:
    """With a model's covariates, from a row for each bag, or from bags that are tables.

    An empty list says that there are none.
    """
    names = settings.get("covariates") or []
    if not names or (isinstance(given, list) and not given):
        return corpus
    if given is None:
        are_tables = all(isinstance(bag, pd.DataFrame) for bag in bags)
        given = [with_index_as_columns(bag).bfill().iloc[0] if are_tables else {} for bag in bags]
    if len(frame := pd.DataFrame(given)) != len(bags):
        raise InputError(f"Give one row of covariates for each of the {len(bags)} bags.")
    table = read_table(frame.assign(**{"\0": "no row is empty"}))
    if lacking := [name for name in names if name != N_TEXTS and not table.find(name)]:
        raise InputError(
            f"The model reads the covariates {lacking}. Give them in `covariates`, or give "
            "`covariates=[]` to predict from the texts alone."
        )
    declared = _declared(settings)
    types = decide_and_tidy(table, dict.fromkeys(names, "covariate"), declared)
    cells = {name: np.array(table.names(name), dtype=object) for name in types}
    for name, values in cells.items():
        refuse_blanks(name, int((values == "").sum()), len(values), declared.trained_type(name))
    columns = {f"covariate:{name}": values for name, values in cells.items()}
    types = ColumnTypes(corpus.column_types | types)
    corpus = replace(corpus, bags=corpus.bags.assign(**columns), column_types=types)
    return corpus.with_covariates(names, are_optional=True)


def _declared(settings: dict[str, Any]) -> Declared:
    trained = ColumnTypes.from_stored(settings.get(COLUMN_TYPES, {}))
    return Declared(missing=settings.get("missing"), trained=trained)


def holds_vectors(bags: list[Any]) -> bool:
    """Whether the first instance is a vector of numbers, or a pair of a text and one."""
    first = next((bag[0] for bag in bags if isinstance(bag, (*LISTS, Tensor)) and len(bag)), None)
    first = first.numpy(force=True) if isinstance(first, Tensor) else first
    return _is_pair(first) or (isinstance(first, LISTS) and np.asarray(first).dtype.kind in "biuf")


def _first_that_is_no_text(instances: list[Any]) -> str | None:
    """Among texts, a number may be a text that pandas has parsed."""
    if holds_vectors([instances]):
        return "vectors"
    numbers = [each for each in instances if isinstance(each, Real) and not pd.isna(each)]
    return "numbers" if numbers and not any(isinstance(each, str) for each in instances) else None


def _is_pair(instance: Any) -> bool:
    return isinstance(instance, LISTS) and len(instance) == 2 and isinstance(instance[1], LISTS)


def _instances(rows: pd.DataFrame, settings: dict[str, Any]) -> list[Any]:
    """The rows' texts, their vectors, or pairs of both."""
    table, features = read_table(rows), settings.get("features")
    if not features:
        columns = [table.cells(name) for name in as_list(settings.get("text") or "text")]
        return [text for texts in zip(*columns, strict=True) for text in texts]
    tidy_features(table, [*map(table.require, features)], _declared(settings))
    texts = [name for name in as_list(settings["text"]) if table.find(name)]
    corpus = assemble(table, Columns(text=texts), features)
    assert corpus.features is not None
    vectors = list(corpus.features)
    return list(zip(corpus.texts.to_pylist(), vectors, strict=True)) if corpus.texts else vectors
