"""The user's own table."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lightning_mil.covariates import N_TEXTS
from lightning_mil.data.assembly import (
    BAG_ROLES,
    Columns,
    as_list,
    assemble,
    one_value_a_bag,
    row_ids,
)
from lightning_mil.data.base import BagDataModule
from lightning_mil.data.corpus import Corpus
from lightning_mil.data.groups import notice_unnamed_groups
from lightning_mil.data.tidying import matching, suspect_codes, tidy
from lightning_mil.data.timeline import in_time_order, split_by_time
from lightning_mil.errors import InputError
from lightning_mil.io.cells import Table
from lightning_mil.io.notices import notice
from lightning_mil.io.pieces import in_pieces
from lightning_mil.io.readers import read_table
from lightning_mil.options import check_options, refuse_ignored


class TableDataModule(BagDataModule):
    """A table with one row a text, or one row a bag with a list of texts.

    Args:
        path: A CSV, TSV, Excel, JSON Lines, Parquet, Stata or SPSS file, a folder or glob of such
            files or of .txt files, or a Hugging Face data set's name. In Python also a DataFrame
            or a ``datasets.Dataset``.
        bag: The column of bag ids. By default ``bag`` if there is one; else each row is a bag.
        text: The column of texts, or a list of columns. By default ``text``.
        label: The column of labels, or a list of columns for one model of several targets.
        group: The column of what must not cross a split, or a list of columns, of which the first
            is the person. By default, the bag.
        labels: A second table, with one row a bag, that holds the label column.
        features: Numeric columns to use instead of an encoder: names, or patterns such as f*.
        sentences: Split each text into sentences.
        split_column: A column of train, val and test, to use instead of a random split.
        subgroup: A column by which the report breaks the score down.
        context: A column, such as the product, for the ``contexts`` command.
        witness: A column that is 1 for texts known to carry the label. It is only used to score.
        header: Whether the table has one. If not, its columns are c1, c2 and so on.
        encoding: The file's encoding, if it is not UTF-8, UTF-16 or cp1252.
        missing: Values that mean no label, such as -99, and placeholders for an id or a text.
        time: A column of turn numbers, epoch counts or dates, which orders each bag.
        day_first: Whether 03/04/2024 is in April, where the column itself does not show it.
        split_by_time: Train on the people who began first, and test on those who began last.
        instance_label: A mostly empty column of reviewers' verdicts on single texts: 1 or 0, or a
            class. Those in training bags are trained on.
    """

    def __init__(
        self,
        path: Any = None,
        bag: str | None = None,
        text: list[str] | str | None = None,
        label: list[str] | str | None = "label",
        group: list[str] | str | None = None,
        labels: Any = None,
        features: list[str] | str | None = None,
        sentences: bool = False,
        split_column: str | None = None,
        subgroup: str | None = None,
        context: str | None = None,
        witness: str | None = None,
        header: bool = True,
        encoding: str | None = None,
        missing: list[int | float | str] | int | float | str | None = None,
        time: str | None = None,
        day_first: bool | None = None,
        split_by_time: bool = False,
        instance_label: str | None = None,
        **kwargs: Any,
    ) -> None:
        check_options(TableDataModule, locals())
        self.label = label
        super().__init__(**kwargs)
        self.group = group
        self.path, self.labels_path, self.sentences = path, labels, sentences
        self.header, self.encoding = header, encoding
        self.missing = (
            list(map(str, missing if isinstance(missing, list | tuple) else [missing]))
            if missing is not None
            else []
        )
        self.features = features.split(",") if isinstance(features, str) else features or []
        text = text or (None if features else "text")
        self.columns = Columns(bag, text, label, None, split_column, subgroup, context, witness)
        self.columns = replace(self.columns, verdict=instance_label)
        self.time, self.day_first, self.split_by_time = time, day_first, split_by_time

    def check(self) -> None:
        reasons = {} if self.time else {"day_first": "--data.time names no column of dates"}
        if self.features:
            reasons["sentences"] = "each row of features is one instance"
        if self.folds > 1:
            reasons["split_column"] = "folds split the bags anew, also those that it marks as test"
        values = vars(self) | {"split_column": self.columns.split}
        refuse_ignored("data", TableDataModule, values, reasons)
        super().check()

    def read(self) -> Corpus:
        wanted = self._wanted
        layout = {"bag": self.columns.bag, "text": next(iter(self.columns.texts), None)}
        table = read_table(
            self.path,
            wanted,
            self.header,
            self.encoding,
            **layout,
            besides=self.labels_path,
        )
        labels = None
        if self.labels_path is not None:
            labels = read_table(self.labels_path, wanted, encoding=self.encoding)
        columns = self._present(self.choose_columns(table), [table, *filter(None, [labels])])
        tidy(table, columns, self.missing, self._numeric)
        if table.named_split and not columns.split and columns.label:
            columns = _with_named_split(table, columns)
        if labels:
            corpus = self._read_with_labels(table, labels, columns)
        else:
            corpus = self._assemble(table, columns)
        if columns.time:
            corpus = in_time_order(corpus, table, columns.time, self.day_first)
        if columns.label and not columns.bag and corpus.offsets[-1] == len(corpus):
            corpus.notes["bags of one row each, since --data.bag names no column"] = len(corpus)
        for source in filter(None, (table, labels) if columns.label else ()):
            ids = source.names(columns.bag) if columns.bag else row_ids(source)
            notice_unnamed_groups(corpus, source, ids, columns.names)
        return corpus

    @cached_property
    def grouped(self) -> Corpus:
        if not self.split_by_time:
            return super().grouped
        if self.folds > 1:
            raise InputError("--data.split_by_time makes one split, so it takes no folds.")
        return split_by_time(super().grouped)

    def pieces(self) -> Iterator[Corpus]:
        path, texts = self.path, self.columns.texts
        is_plain = self.header and not (
            self.encoding or self.features or self.labels_path is not None
        )
        tables = None
        if is_plain and isinstance(path, str | Path) and type(self) is TableDataModule:
            tables = in_pieces(
                Path(path).expanduser(),
                self._wanted,
                lambda table: self.choose_columns(table).bag,
                texts[0],
            )
        if tables is None:
            yield self.corpus
        for table in tables or ():
            yield self.with_options(path=table).corpus

    @property
    def _wanted(self) -> list[str]:
        named = [*as_list(self.group), *as_list(self.covariates), *as_list(self.time)]
        return [*self.columns.names, *named, *self.features, self.columns.bag or "bag"]

    @property
    def _numeric(self) -> list[str]:
        return [each.name for each in self.outcomes if each.is_numeric and not each.classes]

    def _present(self, columns: Columns, tables: list[Table]) -> Columns:
        """New bags may lack the columns that only training needs, or that only the model names."""

        def has(name: str) -> bool:
            return any((found := t.find(name)) and found not in t.lacking for t in tables)

        covariates = [name for name in as_list(self.covariates) if name != N_TEXTS or has(name)]
        columns = replace(columns, group=self.group, covariates=covariates, time=self.time)
        optional = set(self.optional_columns)
        if not self.needs_labels and self.labels_path is None:
            optional |= {*BAG_ROLES, "verdict"}
        absent = [
            role
            for role in optional.intersection([*BAG_ROLES, "time", "verdict"])
            if not all(map(has, as_list(getattr(columns, role))))
        ]
        return replace(columns, **dict.fromkeys(absent))

    def choose_columns(self, table: Table) -> Columns:
        return replace(self.columns, bag=self.columns.bag or table.find("bag"))

    def table_settings(self) -> dict[str, Any]:
        timed = {"time": self.time, "day_first": self.corpus.day_first} if self.time else {}
        return (
            super().table_settings()
            | timed
            | {
                "bag": self.columns.bag,
                "text": self.columns.text,
                "label": self.columns.label,
                "group": self.group,
                "features": list(self.corpus.feature_names) or None,
                "sentences": self.sentences,
                "header": self.header,
                "missing": self.missing or None,
            }
        )

    def _assemble(self, table: Table, columns: Columns, elsewhere: Collection[str] = ()) -> Corpus:
        corpus = assemble(
            table, columns, self.features, self.sentences, elsewhere, self.embedding.cache_dir
        )
        if corpus.features is not None and len(corpus.feature_names) == corpus.features.shape[1]:
            for name, values in zip(corpus.feature_names, corpus.features.T, strict=True):
                for code in (
                    suspect_codes(values) if values.min() <= -9 or values.max() >= 97 else []
                ):
                    notice(
                        corpus.notes,
                        f"{code:g} in {name!r} looks like a code for no answer, and is read as a "
                        "number.",
                    )
        return corpus

    def _read_with_labels(self, table: Table, labels: Table, columns: Columns) -> Corpus:
        if not columns.bag:
            raise InputError("Name the column that joins the two tables with --data.bag.")
        joined = {
            role: name
            for role, name in columns.of_bags.items()
            if role.startswith("label") or not table.find(name)
        }
        tidy(labels, replace(columns, text=None), self.missing, self._numeric)
        corpus = self._assemble(table, columns, joined)
        bag_ids = corpus.bags["bag"].to_numpy(object)
        ids = labels.names(columns.bag)
        respelt = matching(list(bag_ids), ids)
        corpus.notes["ids of the labels table joined under another spelling"] = len(respelt)
        codes = pd.Index(bag_ids).get_indexer([respelt.get(cell, cell) for cell in ids])
        for role, name in joined.items():
            values = np.array(one_value_a_bag(labels, name, codes, bag_ids), dtype=object)
            corpus.bags[role] = np.where(values == "", corpus.bags.get(role, ""), values)
        if "group" in joined:
            corpus.bags["person"] = corpus.bags["group"]
        corpus.notes.update(labels.notes)
        corpus.notes["rows of the labels table without texts"] = int((codes < 0).sum())
        return corpus


def _with_named_split(table: Table, columns: Columns) -> Columns:
    """Files that are named for training and test keep that split, unless it parts a person."""
    for name in (*as_list(columns.bag), *as_list(columns.group)):
        if (
            table.find(name)
            and pd.Series(table.cells("split"))
            .groupby(table.names(name))
            .nunique()
            .drop("", errors="ignore")
            .max()
            > 1
        ):
            notice(
                table.notes,
                f"Some of {name!r} are in the files of two splits, so the bags are split anew.",
            )
            return columns
    table.notes["rows whose split is taken from their file's name"] = len(table.rows)
    return replace(columns, split="split")
