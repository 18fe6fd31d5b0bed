"""What a run's folder adds to its model: the data that it was trained on, and its split."""

import pkgutil
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lightning_mil.corpus.source import BagSource
from lightning_mil.corpus.splits import SplitCorpus
from lightning_mil.corpus.table import TableSource
from lightning_mil.errors import InputError
from lightning_mil.store import migrations
from lightning_mil.store.outputs import STUDY_CONFIG, parts_of_run
from lightning_mil.store.yamls import read_yaml
from lightning_mil.tables.files import read_json
from lightning_mil.tables.folders import files_of
from lightning_mil.tables.writers import as_spreadsheet_text
from lightning_mil.targets import Targets


@dataclass(frozen=True)
class StoredRun:
    """``path`` may also be a study, a lone model folder or a checkpoint, which name no split."""

    path: Path

    @cached_property
    def config(self) -> dict[str, Any]:
        for file in filter(Path.is_file, (self.path / "config.yaml", self.path / STUDY_CONFIG)):
            if {"seed_everything", "data"} <= (config := read_yaml(file)).keys():  # not the user's
                return config
        return {}

    @property
    def data_options(self) -> dict[str, Any]:
        return dict(self.config.get("data", {}).get("init_args", {}))

    @property
    def names_its_data(self) -> bool:
        return bool(self.config) and not (self.path / STUDY_CONFIG).exists()

    @property
    def cache_dir(self) -> str | None:
        """That of its training, if this machine has it."""
        folder = self.data_options.get("cache_dir")
        return folder if folder and Path(folder).is_dir() else None

    def files(self) -> list[Path]:
        """Those that no output may replace: its own, and the data that it was trained on."""
        tables = (self.data_options.get(name) for name in ("path", "labels"))
        return [*parts_of_run(self.path), *(file for table in tables for file in files_of(table))]

    def source(self, changes: dict[str, Any]) -> BagSource:
        """Its training data, with other options such as the path of a file that has moved."""
        if (self.path / STUDY_CONFIG).exists():
            raise InputError(
                f"The model of {self.path} was trained on all its bags. Give --data.path."
            )
        if not self.config:
            raise InputError(
                f"{self.path} has no config.yaml that names its data. Give --data.path."
            )
        name = self.config["data"]["class_path"]
        is_table = name.startswith("lightning_mil.") and name.endswith(".TableDataModule")
        kind = TableSource if is_table else pkgutil.resolve_name(name)
        if not (isinstance(kind, type) and issubclass(kind, BagSource)):
            raise InputError(f"The config of {self.path} names {name}, which is no DataModule.")
        source = kind(**self.data_options | changes)
        if source.has_own_seed:
            return source
        return source.with_options(seed=int(self.config["seed_everything"]))

    def split(self, source: BagSource, targets: Targets) -> SplitCorpus:
        """That of ``splits.csv``. ``source`` must hold the very bags that the run was given."""
        run, identity = self.path, read_run(self.path)["identity"]
        other = InputError(f"The data or its split is not what {run} was trained with.")
        if source.seed != identity["seed"]:
            raise other
        try:
            table = pd.read_csv(run / "splits.csv", dtype=object, na_filter=False)
            table = table[["bag", "group", "split"]]
        except (OSError, ValueError, KeyError) as error:
            raise InputError(f"{run / 'splits.csv'} is missing or damaged. Restore it.") from error
        corpus = source.labelled
        bags = pd.Index(as_spreadsheet_text(corpus.bags["bag"]))
        if has_state := "data.state" in identity:  # it has grown since, and adds no test bag
            table = table[table["bag"].isin(bags)].reset_index(drop=True)
        if not bags.is_unique or not (has_state or sorted(bags) == sorted(table["bag"])):
            raise other
        if not np.array_equal(order := bags.get_indexer(table["bag"]), np.arange(len(bags))):
            corpus = corpus.subset(order)
        names = corpus.bags["group"]
        groups = table["group"].map(dict(zip(as_spreadsheet_text(names), names, strict=True)))
        if not groups.astype(object).equals(corpus.bags["group"].astype(object)):
            corpus = replace(corpus, bags=corpus.bags.assign(group=groups))
        truth = targets.encode(source.labels_of(corpus))
        split = SplitCorpus(corpus, targets, truth, table["split"].to_numpy(object))
        if has_state:
            if source.corpus.fingerprint != identity["data.table"]:
                raise other
            return split
        texts = corpus.further_hashes.get("text")
        if split.fingerprint != identity["data"] or identity.get("data.text", texts) != texts:
            raise other
        return split


def read_run(run: Path) -> dict[str, Any]:
    stored = read_json(run / "run.json")
    if not isinstance(stored, dict) or not {"format_version", "identity"} <= stored.keys():
        raise InputError(
            f"{run / 'run.json'} is missing or damaged, so nothing tells what {run} was trained "
            "on. Restore it, or fit into another --out. Its model folder still predicts."
        )
    migrations.check_version("run", stored["format_version"], run)
    return stored
