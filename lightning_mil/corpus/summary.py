"""How a table was read: for the terminal, and for ``data.json``."""

import logging
from pathlib import Path

from lightning_mil.corpus.corpus import Corpus
from lightning_mil.tables.files import write_json

log = logging.getLogger(__name__)
FEATURES_TO_PRINT = 5


def log_columns(corpus: Corpus) -> None:
    unprinted = set(corpus.feature_names[FEATURES_TO_PRINT:])
    for name, column in corpus.column_types.items():
        if name not in unprinted:
            log.info("%9s %r: %s", "column", name, column)


def write_data_summary(folder: Path, corpus: Corpus) -> None:
    write_json(folder / "data.json", {**+corpus.notes, "columns": corpus.column_types.stored()})
