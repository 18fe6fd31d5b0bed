"""The bags that a trained model is to read, from a table, from lists or from its own split."""

import logging
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lightning_mil.bags import BagSet
from lightning_mil.console import log_notes
from lightning_mil.corpus.adapting import (
    for_model,
    table_arguments,
    with_labels_as,
    with_table_options,
)
from lightning_mil.corpus.assembly import OPTIONAL_COLUMNS
from lightning_mil.corpus.corpus import Corpus
from lightning_mil.corpus.embedding import bags_for, with_features_of, with_passages
from lightning_mil.corpus.given import corpus_of, with_given_covariates
from lightning_mil.corpus.groups import refuse_seen, seen_in_training
from lightning_mil.corpus.source import ENCODER_OPTIONS, BagSource
from lightning_mil.corpus.splits import SplitCorpus
from lightning_mil.corpus.summary import log_columns
from lightning_mil.corpus.table import TableSource
from lightning_mil.errors import InputError, suggest
from lightning_mil.evidence.cautions import cautions_about, nothing_selected
from lightning_mil.model.bag_model import BagModel
from lightning_mil.model.output import ModelOutput
from lightning_mil.options import as_list, defaults_of
from lightning_mil.predictor.stored_run import StoredRun
from lightning_mil.tables.cells import fold_name
from lightning_mil.tables.readers import with_index_as_columns
from lightning_mil.text.encoders.encoder import Encoder

log = logging.getLogger(__name__)
OPTIONS_OF_TRAINING = (
    *(name for name in ENCODER_OPTIONS if name != "precision"),
    *("target", "bins", "batch_size", "folds", "fold", "seed", "split_column", "split_by_time"),
    *("instance_label", "verdicts", "reworded", "state"),
)


@dataclass(frozen=True)
class Reader:
    """Finds the bags in whatever a user gives a model."""

    model: BagModel
    encoder: Encoder | None
    run: StoredRun | None

    @property
    def needs_features(self) -> bool:
        """Whether bags must bring their own, so that texts will not do."""
        return self.encoder is None and self.model.schema.n_features > 0

    def inputs(
        self,
        bags: Any,
        columns: dict[str, Any],
        split: str | None = "test",
        is_scored: bool = False,
        defaults: Mapping[str, Any] = {},
    ) -> "Inputs":
        """``columns`` are the user's options of a table, and ``defaults`` the caller's.

        Without ``bags``, they are the ``split`` of the run's own data, or all of that.
        """
        if bags is None:
            return self._of_run(columns, split, is_scored)
        if not is_table(bags):
            return self._of_lists(bags, columns, defaults)
        is_labelled = is_scored or columns.get("label") is not None or "label" in defaults
        source = self.source(bags, columns, is_labelled, defaults)
        if "overlap" in columns and not is_scored:
            raise InputError("--data.overlap has no effect: nothing is scored against labels.")
        return Inputs(self, source, is_labelled, is_scored)

    def held_out(self, table: Any, columns: dict[str, Any], split: str) -> "Inputs":
        """The bags to score. Of the training table, wherever it lies now, that is the ``split``."""
        if table is None:
            return self._of_run(columns, split, needs_labels=True)
        if not is_table(table):
            raise InputError("Scores need a table with a row for each text, and with labels.")
        provenance = self.model.provenance
        if "overlap" in columns or not provenance.has_labels:
            return self.inputs(table, columns, is_scored=True)
        if self.run and self.run.names_its_data and isinstance(table, str | os.PathLike):
            with suppress(InputError):
                return self._of_run(columns | {"path": table}, split, needs_labels=True)
        inputs = self.inputs(table, columns, is_scored=True)
        if inputs.source.corpus.fingerprint == provenance.split.get("corpus"):
            source = table if isinstance(table, BagSource) else inputs.source
            whole = for_model(source, self.model.schema, provenance.split).split
            if whole.fingerprint == provenance.split["split"]:
                return Inputs.from_split(self, source, whole, split)
        return inputs

    def source(
        self, table: Any, columns: dict[str, Any], is_labelled: bool, defaults: Mapping[str, Any]
    ) -> BagSource:
        """It reads a table as the model's own was read, unless ``columns`` say otherwise."""
        schema, targets = self.model.schema, self.model.targets
        if isinstance(table, BagSource):
            for name in columns:
                raise InputError(f"Give {name} to the DataModule, not beside it.")
            source = for_model(table.with_options(needs_labels=is_labelled), schema, {})
            if schema.encoder and source.embedding.encoder.name != schema.encoder.name:
                raise InputError(f"The model reads the features of {schema.encoder.name}.")
            return with_labels_as(source, targets)
        self._refuse_options_of_training(columns)
        for name in columns.keys() - (known := defaults_of(TableSource)).keys():
            raise InputError(f"A table has no option {name!r}. {suggest(name, known)}")
        settings: dict[str, Any] = table_arguments(schema) | dict.fromkeys(OPTIONAL_COLUMNS)
        settings |= {} if is_labelled else {"label": None, "classes": None}
        settings |= {"label": targets.names} if is_labelled and len(targets) > 1 else {}
        settings |= {"cache_dir": self.run and self.run.cache_dir, **defaults, **columns}
        for name in sorted({"day_first", "time_format"} & columns.keys()):
            if columns[name] is not None and not (settings["time"] or schema.table.get("time")):
                raise InputError(f"--data.{name} has no effect: --data.time names no column.")
        unnamed = [name for name in OPTIONAL_COLUMNS if name not in columns]
        source = with_table_options(TableSource(table, **settings), schema, unnamed)
        return with_labels_as(source, targets)

    def _of_run(self, changes: dict[str, Any], split: str | None, needs_labels: bool) -> "Inputs":
        if self.run is None:
            raise InputError("This model has no run folder that names its data. Give a table.")
        source = self.run.source(changes)
        if self.model.provenance.has_labels:
            whole = self.run.split(source, self.model.targets)
        elif needs_labels:
            raise InputError(
                f"{self.run.path} was trained without labels. Give labelled bags in --data.path."
            )
        else:
            whole, split = source.with_options(may_lack_labels=True).split, None
        self._refuse_options_of_training(changes, "overlap")
        return Inputs.from_split(self, source, whole, split)

    def _of_lists(self, bags: Any, given: dict[str, Any], defaults: Mapping[str, Any]) -> "Inputs":
        """``given`` may have a value for each bag: its covariates, its label or its context."""
        of_bags, schema = dict(given), self.model.schema
        covariates = of_bags.pop("covariates", defaults.get("covariates"))
        for name in of_bags.keys() - {"label", "context"}:
            raise InputError(f"{name} is an option of a table, and these bags are lists.")
        bags = pd.Series(bags, dtype=object) if isinstance(bags, Mapping) else bags
        if isinstance(bags, pd.Series) and not schema.table.get("sentences"):
            is_by_text = all(isinstance(cell, str) for cell in bags)
            bags = bags.groupby(level=0, sort=False).agg(list) if is_by_text else bags
        listed, settings = list(bags), schema.table | {**defaults}
        corpus = corpus_of(listed, settings, self.needs_features, **of_bags)
        corpus = with_given_covariates(corpus, listed, covariates, settings)
        ids = bags.index if isinstance(bags, pd.Series) else pd.RangeIndex(len(listed))
        return Inputs(self, None, "label" in of_bags, given_corpus=corpus, given_ids=ids)

    def _refuse_options_of_training(self, columns: dict[str, Any], *others: str) -> None:
        """A trained model ignores them. One that only repeats the run's own value may stand."""
        encoder, of_run = self.model.schema.encoder, self.run.data_options if self.run else {}
        of_model = {"seed": self.model.provenance.split.get("seed")}
        of_model |= vars(encoder) | {"encoder": encoder.name} if encoder else {}
        for name in columns.keys() & {*OPTIONS_OF_TRAINING, *others}:
            default = defaults_of(TableSource)[name]
            if columns[name] not in (of_run.get(name, default), of_model.get(name, default)):
                raise InputError(
                    f"--data.{name} has no effect: this model is already trained. Leave it out."
                )


@dataclass(eq=False)
class Inputs:
    """Bags that are read and embedded when they are first needed."""

    reader: Reader
    source: Any  # a ``BagSource``, unless the bags are lists
    is_labelled: bool
    is_scored: bool = False  # against its labels, which must then be new to the model
    given_corpus: Corpus | None = None
    given_ids: pd.Index | None = None
    training_split: SplitCorpus | None = None  # if these are bags of the training table
    cautions: list[str] = field(default_factory=list)

    @classmethod
    def from_split(
        cls, reader: Reader, source: BagSource, whole: SplitCorpus, split: str | None
    ) -> "Inputs":
        corpus = whole.corpus_of(split) if split else whole.corpus
        return cls(reader, source, whole.has_labels, given_corpus=corpus, training_split=whole)

    @property
    def is_new(self) -> bool:
        return self.training_split is None

    @property
    def cache_dir(self) -> Path | None:
        return self.source.given_embedding.cache_dir if self.source else None

    def files(self) -> list[Path]:
        """Those that no output may replace."""
        run = self.reader.run
        return [*(self.source.sources() if self.source else []), *(run.files() if run else [])]

    @cached_property
    def corpus(self) -> Corpus:
        if self.given_corpus is not None:
            return self.given_corpus
        corpus: Corpus = self.source.labelled if self.is_labelled else self.source.corpus
        if self.source.overlap == "allow" or not self.is_scored:
            return corpus
        is_seen = seen_in_training(self.reader.model.provenance, corpus, corpus.as_bags())
        if self.source.overlap != "drop" or is_seen.all():
            refuse_seen(is_seen, can_drop=True)
        corpus.notes["bags of training people left out"] = int(is_seen.sum())
        return corpus.subset(np.flatnonzero(~is_seen)) if is_seen.any() else corpus

    def pieces(self) -> Iterator[Corpus]:
        """A large table is read a part at a time."""
        is_whole = self.is_labelled or self.given_corpus is not None
        yield from [self.corpus] if is_whole else self.source.pieces()

    @cached_property
    def bags(self) -> BagSet:
        """All of them, embedded by this process."""
        bags = self._embedded(self.corpus)
        self._remark_on(self.corpus, bags, bags)
        log_notes(self.corpus.notes if self.is_new and self.source else Counter())
        return bags

    def read(self, trainer: Any = None) -> Iterator[tuple[BagSet, ModelOutput]]:
        """Each piece and the model's output. Of a Trainer's processes, only the first gets them."""
        notes, model = Counter[str](), self.reader.model
        for number, corpus in enumerate(self.pieces()):
            if trainer is None:
                bags = embedded = self._embedded(corpus)
                output = model.read(bags)
            else:
                bags, embedded, output = self._read_on_devices(corpus, trainer)
            if trainer is None or trainer.is_global_zero:
                if not number:
                    self._remark_on(corpus, bags, embedded)
                notes.update(corpus.notes)
                yield bags, output
        log_notes(notes if self.is_new and self.source else Counter())

    def with_users_ids(self, table: pd.DataFrame) -> pd.DataFrame:
        """Ids are read as text. Those of a DataFrame or a Series go back as they came."""
        frame = getattr(self.source, "path", None)
        if self.given_ids is not None and "bag" in table:
            return table.assign(bag=self.given_ids[table["bag"].astype(int)].to_flat_index())
        if not isinstance(frame, pd.DataFrame):
            return table
        cells = {fold_name(str(k)): cells for k, cells in with_index_as_columns(frame).items()}
        corpus = self.corpus
        places = corpus.instances["row"].to_numpy()[corpus.offsets[:-1]] - 1
        names = {
            "bag": self.source.columns.bag or "bag",
            "group": [*as_list(self.source.group), ""][0],
        }
        for role, column in {"bag": "bag", "group": "person"}.items():
            originals = cells.get(fold_name(names[role]), frame.index if role == "bag" else None)
            if role in table and originals is not None:
                by_id = dict(zip(corpus.bags[column], pd.Index(originals)[places], strict=True))
                table = table.assign(**{role: table[role].map(by_id)})
        return table

    def _labels(self, corpus: Corpus) -> dict[str, list[str]] | None:
        if not self.is_labelled:
            return None
        return dict(self.source.labels_of(corpus)) if self.source else corpus.labels

    def _embedded(self, corpus: Corpus) -> BagSet:
        schema, encoder = self.reader.model.schema, self.reader.encoder
        return bags_for(schema, encoder, corpus, self.cache_dir, self._labels(corpus))

    def _read_on_devices(self, corpus: Corpus, trainer: Any) -> tuple[BagSet, BagSet, ModelOutput]:
        """All bags, those that this process has embedded, and the output on all."""
        from lightning_mil.predictor.devices import read_on_devices

        model, encoder, labels = self.reader.model, self.reader.encoder, self._labels(corpus)
        bags = corpus.as_bags(None if labels is None else model.targets.encode(labels))
        bags = with_passages(corpus, bags, encoder)
        embed = partial(with_features_of, model.schema, encoder, corpus, bags, self.cache_dir)
        return read_on_devices(trainer, model, bags, embed)

    def _remark_on(self, corpus: Corpus, bags: BagSet, embedded: BagSet) -> None:
        model = self.reader.model
        if self.is_new:
            self.cautions = cautions_about(model, embedded)
        if self.is_new and self.source:
            log_columns(corpus)
            if remark := nothing_selected(model.first.selection_size, bags):
                log.info("%s", remark)


def is_table(bags: Any) -> bool:
    """Whether it has a row for each text, as against a list for each bag."""
    is_dataset = hasattr(bags, "column_names")  # of Hugging Face, which is slow to import
    return is_dataset or isinstance(bags, pd.DataFrame | str | os.PathLike | BagSource)
