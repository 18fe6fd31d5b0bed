"""Writing files whole or not at all."""

import csv
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

# A leading apostrophe stops a spreadsheet from running the cell. Plain numbers are harmless.
FORMULA = r"^(?![+-]?\d+(?:\.\d+)?\Z)(?=\s*[=+\-@]|[\t\r])"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary name for a file or folder, which becomes ``path`` once it is written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield partial
        for file in partial.rglob("*") if partial.is_dir() else [partial]:
            if file.is_file():
                with file.open("rb+") as written:
                    os.fsync(written.fileno())
        if partial.is_dir() and path.is_dir():
            shutil.rmtree(path)
        partial.replace(path)
    finally:
        if partial.is_dir():
            shutil.rmtree(partial)
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def write_table(path: Path, table: pd.DataFrame) -> None:
    """Write CSV that is safe to open in a spreadsheet or, by the suffix, Parquet as typed."""
    write_in_parts(path, [table])


def write_in_parts(path: Path, parts: Iterable[pd.DataFrame]) -> None:
    """One table, of parts that are written as they come."""
    with replacing(path) as partial, ExitStack() as opened:
        for number, table in enumerate(parts):
            if path.suffix == ".parquet":
                part = pa.Table.from_pandas(table, preserve_index=False)
                if not number:
                    writer = opened.enter_context(pq.ParquetWriter(partial, part.schema))
                writer.write_table(part)
                continue
            safe = table.copy()
            for column in table.select_dtypes(include=["object", "string", "category"]):
                safe[column] = as_spreadsheet_text(table[column])
            safe.columns = pd.Index(as_spreadsheet_text(pd.Series(table.columns)))
            # Only with this line ending does the csv module quote a lone carriage return.
            ending = csv.excel.lineterminator
            safe.to_csv(partial, mode="a", header=not number, index=False, lineterminator=ending)


def as_spreadsheet_text(cells: pd.Series) -> pd.Series:
    return cells.astype(object).replace(FORMULA, "'", regex=True)


def read_json(path: Path) -> Any:
    """What ``write_json`` wrote, or None if the file is absent or damaged."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError, RecursionError):
        return None
