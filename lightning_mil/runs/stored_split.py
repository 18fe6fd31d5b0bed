"""A finished run's own bags, in the split that its ``splits.csv`` holds."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from lightning_mil.data import BagDataModule
from lightning_mil.data.splits import SplitCorpus
from lightning_mil.errors import InputError
from lightning_mil.io.writers import as_spreadsheet_text
from lightning_mil.runs.fit import read_run
from lightning_mil.targets import Targets


def stored_split(data: BagDataModule, run: Path, targets: Targets) -> SplitCorpus:
    """``data`` must hold the very bags, texts and labels that the run was trained with."""
    identity = read_run(run)["identity"]
    other = InputError(f"The data or its split is not what {run} was trained with.")
    if data.seed != identity["seed"]:
        raise other
    try:
        table = pd.read_csv(run / "splits.csv", dtype=object, na_filter=False)[
            ["bag", "group", "split"]
        ]
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"{run / 'splits.csv'} is missing or damaged. Restore it.") from error
    corpus = data.labelled
    bags = pd.Index(as_spreadsheet_text(corpus.bags["bag"]))
    if not bags.is_unique or sorted(bags) != sorted(table["bag"]):
        raise other
    if ((order := bags.get_indexer(table["bag"])) != np.arange(len(order))).any():
        corpus = corpus.subset(order)
    names = corpus.bags["group"]
    groups = table["group"].map(dict(zip(as_spreadsheet_text(names), names, strict=True)))
    if not groups.astype(object).equals(corpus.bags["group"].astype(object)):
        corpus = replace(corpus, bags=corpus.bags.assign(group=groups))
    truth = targets.encode(data.labels_of(corpus))
    split = SplitCorpus(corpus, targets, truth, table["split"].to_numpy(object))
    texts = corpus.further_hashes.get("text")
    if split.fingerprint != identity["data"] or identity.get("data.text", texts) != texts:
        raise other
    return split
