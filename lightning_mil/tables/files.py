"""Writing files whole or not at all."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from lightning_mil.tables.partials import partial_path
from lightning_mil.tables.writers import endings_of, write_parts


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary name for a file or folder, which becomes ``path`` once it is written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with partial_path(path.parent, path.name) as partial:
        yield partial
        for file in partial.rglob("*") if partial.is_dir() else [partial]:
            if file.is_file():
                with file.open("rb+") as written:
                    os.fsync(written.fileno())
        if partial.is_dir() and path.is_dir():
            shutil.rmtree(path)
        partial.replace(path)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def write_table(path: Path, table: pd.DataFrame) -> None:
    """In the format that the ending names. No text in it runs as a formula in a spreadsheet."""
    write_in_parts(path, [table])


def write_in_parts(path: Path, parts: Iterable[pd.DataFrame]) -> None:
    """One table, of parts that are written as they come."""
    with replacing(path) as partial:
        write_parts(partial, path, parts)


def write_metrics(path: Path, metrics: dict[str, float]) -> None:
    """A JSON object or, if the ending names another format, a table with one row a metric."""
    if endings_of(path) in ((".json", ""), (".txt", ""), ("", "")):
        write_json(path, metrics)
    else:
        write_table(path, pd.DataFrame(metrics.items(), columns=["metric", "value"]))


def read_json(path: Path) -> Any:
    """What ``write_json`` wrote, or None if the file is absent or damaged."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError, RecursionError):
        return None
