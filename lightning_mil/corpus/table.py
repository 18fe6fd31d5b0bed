"""The user's own table."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lightning_mil.corpus.assembly import (
    BAG_ROLES,
    OPTIONAL_COLUMNS,
    Columns,
    assemble,
    emptied_answers,
    feature_columns,
    one_value_a_bag,
    row_ids,
)
from lightning_mil.corpus.corpus import Corpus
from lightning_mil.corpus.covariate_checks import refuse_numbered_categories, with_blanks_filled
from lightning_mil.corpus.groups import notice_unnamed_groups
from lightning_mil.corpus.source import BagSource
from lightning_mil.corpus.splits import SplitCorpus
from lightning_mil.corpus.threads import with_threads
from lightning_mil.corpus.timeline import (
    in_time_order,
    split_by_time,
    with_post_ids,
    without_replaced,
)
from lightning_mil.errors import InputError, NoTexts, suggest
from lightning_mil.options import as_list, check_options, refuse_ignored
from lightning_mil.tables.cells import Table, fold_name
from lightning_mil.tables.column_types import COLUMN_TYPES, ColumnType, ColumnTypes
from lightning_mil.tables.covariates import N_TEXTS
from lightning_mil.tables.deciding import CellCounts, column_of, decide
from lightning_mil.tables.declared import ONLY_TIME, Declared, DeclaredKind, Role, is_among
from lightning_mil.tables.folders import files_of
from lightning_mil.tables.ids import matching
from lightning_mil.tables.pieces import in_pieces
from lightning_mil.tables.readers import read_table
from lightning_mil.tables.tidying import decide_and_tidy, read_id, tidy, tidy_features
from lightning_mil.verdicts.answers import column_of_verdicts
from lightning_mil.verdicts.tables import as_sources, with_typed_cells

OF_POSTS = ("time", "id", "thread", "parent")
SPLIT_ANEW = "To split the bags anew, give --data.types '{split: ignore}'."


class TableSource(BagSource):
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
        subgroup: A column, or a list of columns, by which the score and errors are broken down.
        context: A column, such as the product, for the ``contexts`` command.
        witness: A column that is 1 for texts known to carry the label. It is only used to score.
        header: Whether the table has one. If not, its columns are c1, c2 and so on.
        encoding: The file's encoding, if it is not UTF-8, UTF-16 or cp1252.
        missing: Values that mean no answer, such as -99: a list for all columns, or a list for
            each, as in {health: [9]}.
        time: A column of turn numbers, epoch counts or dates, which orders each bag.
        day_first: Whether 03/04/2024 is in April, where the column itself does not show it.
        split_by_time: Train on the people who began first, and test on those who began last.
        instance_label: A mostly empty column of reviewers' verdicts on single texts: 1 or 0, or a
            class. Those in training bags are trained on.
        types: What columns hold, where their cells leave doubt, as in {site: category}. A
            decimal_comma is a number like 1.234,5, and a name is an id whose case does not matter.
            An unused column that only looks like an id takes ignore.
        time_format: The pattern of the times, in the codes of Python's strptime.
        sheet: The sheet of a workbook, if several have your columns.
        id: The column of the rows' own ids, such as a post's. They need differ only within a bag.
        verdicts: Tables of ``suggest`` or ``review`` whose verdicts are filled in: a file, a glob
            or a list.
        labels_key: The column of bag ids in ``labels``, if it has another name than ``bag``.
        thread: The column of conversations' ids. A text is shown after those before it there.
        parent: The column of what a text answers: that text itself, or its ``id``. Neither this nor
            a thread is counted against the author.
        reworded: Keep verdicts that were given on another wording of their code.
        state: The folder or URL of a state of ``monitor``. Its posts and verdicts train too.
    """

    whole_types: ColumnTypes | None = None  # for a piece, those of the table that it is from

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
        subgroup: list[str] | str | None = None,
        context: str | None = None,
        witness: str | None = None,
        header: bool = True,
        encoding: str | None = None,
        missing: dict[str, Any] | list[Any] | int | float | str | None = None,
        time: str | None = None,
        day_first: bool | None = None,
        split_by_time: bool = False,
        instance_label: str | None = None,
        types: dict[str, DeclaredKind] | None = None,
        time_format: str | None = None,
        sheet: str | None = None,
        id: str | None = None,
        verdicts: Any = None,
        labels_key: str | None = None,
        thread: str | None = None,
        parent: str | None = None,
        reworded: bool = False,
        state: str | None = None,
        **kwargs: Any,
    ) -> None:
        check_options(TableSource, locals())
        if labels_key is not None and labels is None:
            raise InputError("--data.labels_key has no effect: --data.labels names no table.")
        self.label, self.labels_key = label, labels_key
        super().__init__(**kwargs)
        self.group = group
        self.path, self.labels_path, self.sentences = path, labels, sentences
        self.header, self.encoding = header, encoding
        self.missing, self.types, self.time_format = missing, types or {}, time_format
        self.sheet, self.id, self.verdicts = sheet, id, verdicts
        self.thread, self.parent, self.reworded, self.state = thread, parent, reworded, state
        self.features = features.split(",") if isinstance(features, str) else features or []
        text = text or (None if features else "text")
        self.columns = Columns(bag, text, label, None, split_column, subgroup, context, witness)
        self.columns = replace(self.columns, verdict=instance_label)
        self.time, self.day_first, self.split_by_time = time, day_first, split_by_time

    def check(self) -> None:
        reasons = {}
        if not self.has_verdicts:
            reasons["reworded"] = "no verdicts are given"
        if not self.time:
            reasons["day_first"] = reasons["time_format"] = "--data.time names no column of dates"
        elif self.time_format:
            reasons["day_first"] = "--data.time_format says where the day is"
        if self.features:
            reasons["sentences"] = "each row of features is one instance"
        if self.folds > 1:
            reasons["split_column"] = "folds split the bags anew, also those that it marks as test"
        values = vars(self) | {"split_column": self.columns.split}
        refuse_ignored("data", TableSource, values, reasons)
        if self.folds > 1 and "split" in self.corpus.bags:
            raise InputError(
                f"Folds would mix the files that are named train and test. {SPLIT_ANEW}"
            )
        super().check()

    def read(self) -> Corpus:
        layout = {"bag": self.columns.bag, "text": next(iter(self.columns.texts), None)}
        layout |= {"besides": self.labels_path, "sheet": self.sheet}
        table = read_table(self.path, self._expected, self.header, self.encoding, **layout)
        if not (table.columns or len(table.rows)):
            raise NoTexts(f"{table.source} holds no texts.")
        labels = None
        if self.labels_path is not None:
            of_labels = [*self._expected, *as_list(self.labels_key)]
            labels = read_table(self.labels_path, of_labels, encoding=self.encoding)
        tables = [table, *filter(None, [labels])]
        columns = self._columns_in(*tables)
        ignored = [name for each in tables for name in each.columns if self.ignores(name)]
        taken = {*filter(None, map(table.find, columns.names)), *ignored}
        features = feature_columns(table, self.features, taken)
        of_texts = [name for name in self.text_columns if table.find(name)]
        roles = self._roles(replace(columns, covariates=[*as_list(columns.covariates), *of_texts]))
        others = [N_TEXTS, "split", *(name for each in tables for name in each.columns)]
        studied: dict[str, Role] = dict.fromkeys(self.study_columns, "covariate")
        key: dict[str, Role] = dict.fromkeys(as_list(self.labels_key), "bag")
        self._declared.check(key | studied | roles | dict.fromkeys(features, "feature"), others)
        types = self._tidy(table, roles)
        types.update(tidy_features(table, features, self._declared))
        if table.named_split and columns.label and not (columns.split or self.ignores("split")):
            columns = self._with_named_split(table, columns)
        joined = {
            role: name
            for role, name in columns.of_bags.items()
            if labels and (role.startswith("label") or not table.find(name))
        }
        cache_dir = self.given_embedding.cache_dir
        corpus = assemble(table, columns, features, self.sentences, joined, cache_dir)
        for name in of_texts:
            cells = np.array(table.names(name), object)
            corpus.instances[f"column:{name}"] = cells[corpus.instances["position"]]
        if labels:
            types.update(self._join(corpus, labels, columns, joined))
        corpus = with_blanks_filled(replace(corpus, column_types=types), self._declared)
        if columns.id:
            corpus = with_post_ids(corpus, table, columns.id)
        if columns.verdict:
            corpus = replace(corpus, column_verdicts=column_of_verdicts(corpus, table))
        if columns.id:
            corpus = without_replaced(corpus, table, columns.id, self.trained_types is not None)
        if columns.time:
            corpus = in_time_order(corpus, table, columns.time, *types.of_kind("time"))
        corpus = with_typed_cells(corpus, self.verdicts)
        is_erased = corpus.bags["bag"].isin(self.erased).to_numpy()
        if columns.thread or columns.parent:
            corpus = with_threads(corpus, table, columns, self.trained_types is None, is_erased)
        if is_erased.any():
            corpus = corpus.subset(np.flatnonzero(~is_erased))
        if columns.label and not columns.bag and corpus.offsets[-1] == len(corpus):
            corpus.notes["bags of one row each, since --data.bag names no column"] = len(corpus)
        for source in tables if columns.label else ():
            bag = (source is labels and self.labels_key) or columns.bag
            ids = source.names(bag) if bag else row_ids(source)
            used = [*columns.names, *as_list(bag), *ignored, *studied]
            notice_unnamed_groups(corpus, source, ids, used)
        return corpus

    @property
    def has_verdicts(self) -> bool:
        return bool(self.columns.verdict) or self.verdicts is not None

    def sources(self) -> list[Path]:
        given = (each for each in as_sources(self.verdicts) if isinstance(each, str | Path))
        return [*super().sources(), *(file for each in given for file in files_of(each))]

    def ignores(self, column: str) -> bool:
        return self._declared.kind_of(column) == "ignore"

    @cached_property
    def split(self) -> SplitCorpus:
        split, declared = super().split, self._declared
        guessed = [
            name
            for name, column in split.corpus.column_types.items()
            if name in split.corpus.covariates and column.kind == "number"
            if not (declared.kind_of(name) or column.as_typed or name == N_TEXTS)
        ]
        refuse_numbered_categories(split, guessed if self.trained_types is None else [])
        return split

    @cached_property
    def grouped(self) -> Corpus:
        if not self.split_by_time:
            return super().grouped
        if self.folds > 1:
            raise InputError("--data.split_by_time makes one split, so it takes no folds.")
        return split_by_time(super().grouped)

    def pieces(self) -> Iterator[Corpus]:
        tables, survey = None, CellCounts({})

        def add_to_survey(table: Table) -> str | None:
            survey.roles = survey.roles or self._roles(self._columns_in(table))
            survey.add(table)
            return self.bag_column(table)

        is_plain = self.header and not (self.encoding or self.features) and self.labels_path is None
        if is_plain and isinstance(self.path, str | Path) and type(self).read is TableSource.read:
            file = Path(self.path).expanduser()
            tables = in_pieces(file, self._expected, self.columns.texts[0], add_to_survey)
        if tables is not None:
            types = decide(survey, self._declared, self.outcomes, tables)
        if tables is None or survey.may_need_filling(types):  # pieces may part a person's bags
            yield self.corpus
            return
        # A piece has only the columns that are read.
        declared = {name: kind for name, kind in self.types.items() if kind != "ignore"}
        for table in tables:
            piece = self.with_options(path=table, whole_types=types, types=declared)
            bag = self.bag_column(table)
            # The rows of deleted accounts may fill a piece by themselves.
            if not bag or any(read_id(cell, types[bag]) for cell in set(table.names(bag))):
                with suppress(NoTexts):  # other pieces may have some
                    yield piece.corpus

    @property
    def _all_columns(self) -> Columns:
        """With those that a model may name."""
        named = {role: getattr(self, role) for role in OPTIONAL_COLUMNS}
        return replace(self.columns, **named)

    @property
    def _expected(self) -> list[str]:
        return [*self._all_columns.names, *self.features, self.columns.bag or "bag"]

    @property
    def _declared(self) -> Declared:
        options = (self.types, self.missing, self.as_typed, self.time_format, self.day_first)
        return Declared(*options, self.trained_types)

    def _roles(self, columns: Columns) -> dict[str, Role]:
        """A column with several roles has the last of them, and its time besides."""
        numeric = {each.name for each in self.outcomes if each.is_numeric and not each.classes}
        named: list[tuple[str, Role]] = [
            *((name, "group") for name in as_list(columns.group)),
            *((name, "bag") for name in as_list(columns.bag)),
            *((name, "text") for name in columns.texts),
            *((name, "score" if name in numeric else "label") for name in as_list(columns.label)),
            *((name, "covariate") for name in as_list(columns.covariates)),
        ]
        roles = dict({fold_name(name): (name, role) for name, role in named}.values())
        if time := columns.time:
            roles[time + ONLY_TIME * (fold_name(time) in map(fold_name, roles))] = "time"
        return roles

    def _tidy(self, table: Table, roles: dict[str, Role]) -> ColumnTypes:
        if self.whole_types is None:
            return decide_and_tidy(table, roles, self._declared, self.outcomes)
        tidy(table, roles, self.whole_types)
        return ColumnTypes(self.whole_types)

    def _columns_in(self, *tables: Table) -> Columns:
        """New bags may lack the columns that only training needs, or that only the model names."""

        def has(name: str) -> bool:
            return any(column_of(table, name) for table in tables)

        covariates = [name for name in as_list(self.covariates) if name != N_TEXTS or has(name)]
        columns = replace(self._all_columns, bag=self.bag_column(tables[0]), covariates=covariates)
        if self.trained_types is not None or "covariates" in self.optional_columns:
            for name in (name for name in covariates if not has(name)):
                raise InputError(
                    f"The model reads the covariate {name!r}, and {tables[-1].source} has no such "
                    "column. Add it, or predict from the texts alone with --data.covariates '[]'."
                )
        optional = set(self.optional_columns)
        if not self.needs_labels and self.labels_path is None:
            optional |= {*BAG_ROLES, "verdict"}
        if self.may_lack_labels and self.label == "label" and self.labels_path is None:
            optional.add("label")
        absent = [
            role
            for role in optional.intersection([*BAG_ROLES, *OPTIONAL_COLUMNS, "verdict"])
            if not all(map(has, as_list(getattr(columns, role))))
        ]
        return replace(columns, **dict.fromkeys(absent))

    def bag_column(self, table: Table) -> str | None:
        return self.columns.bag or table.find("bag")

    def table_settings(self) -> dict[str, Any]:
        return {
            **super().table_settings(),
            **{role: name for role in OF_POSTS if (name := getattr(self, role))},
            "bag": self.columns.bag,
            "text": self.columns.text,
            "label": self.columns.label,
            "group": self.group,
            "features": list(self.corpus.feature_names) or None,
            "sentences": self.sentences,
            "header": self.header,
            COLUMN_TYPES: self.corpus.column_types.stored(),
        }

    def _join(
        self, corpus: Corpus, labels: Table, columns: Columns, joined: dict[str, str]
    ) -> dict[str, ColumnType]:
        """Give the bags the ``joined`` columns of ``labels``, and return the types of those."""
        if not columns.bag:
            raise InputError("Name the column that joins the two tables with --data.bag.")
        key = self.labels_key or columns.bag
        if not (self.labels_key or labels.find(key)):
            raise InputError(
                f"{labels.source} has no column {key!r}. Name its column of bag ids with "
                f"--data.labels_key. {suggest(key, labels.columns)}"
            )
        roles = self._roles(replace(columns, bag=key, text=None, time=None))
        typed = labels.names(key)
        given = self._tidy(labels, {n: r for n, r in roles.items() if n in (key, *joined.values())})
        bag_ids = corpus.bags["bag"].to_numpy(object)
        ids = labels.names(key)
        if given[key].kind == "id":  # 1.0 may have been 1 or 01, which is for ``matching``
            ids = [cell and as_typed for cell, as_typed in zip(ids, typed, strict=True)]
        respelt = matching(list(bag_ids), ids)
        corpus.notes["ids of the labels table joined under another spelling"] = len(respelt)
        codes = pd.Index(bag_ids).get_indexer([respelt.get(cell, cell) for cell in ids])
        for role, name in joined.items():
            values = np.array(one_value_a_bag(labels, name, codes, bag_ids), dtype=object)
            corpus.bags[role] = np.where(values == "", corpus.bags.get(role, ""), values)
        if "group" in joined:
            corpus.bags["person"] = corpus.bags["group"]
        corpus.emptied.update(emptied_answers(labels, joined, codes, bag_ids))
        corpus.notes.update(labels.notes)
        corpus.notes["rows of the labels table without texts"] = int((codes < 0).sum())
        return {name: column for name, column in given.items() if name != key}

    def _with_named_split(self, table: Table, columns: Columns) -> Columns:
        """Files that are named for training and test keep that split."""
        splits, cause = pd.Series(table.cells("split")), None
        if (splits == "").any():
            file = table.files[int((splits == "").argmax())]
            cause = f"{file} is not named for a split, as other files are."
        for name in filter(table.find, (*as_list(columns.bag), *as_list(columns.group))):
            n_splits = splits.groupby(table.names(name)).nunique().drop("", errors="ignore")
            if n_splits.max() > 1 and not cause:
                cause = f"{n_splits.idxmax()!r} of {name!r} is in the files of two splits."
        if cause and (self.trained_types is not None or is_among("split", self.as_typed)):
            return columns
        if cause:
            raise InputError(f"{table.source}: {cause} {SPLIT_ANEW}")
        table.notes["rows whose split is taken from their file's name"] = len(table.rows)
        return replace(columns, split="split")
