"""A table in the format that its file's ending names."""

import csv
import lzma
import re
import zipfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from lightning_mil.errors import InputError
from lightning_mil.tables.decoding import OPENERS
from lightning_mil.tables.workbooks import write_workbook

# A leading apostrophe stops a spreadsheet from running the cell. Plain numbers are harmless.
FORMULA = r"^(?![+-]?\d+(?:\.\d+)?\Z)(?=\s*[=+\-@]|[\t\r])"
ARROW_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
Parts = Iterable[pd.DataFrame]


def as_spreadsheet_text(cells: pd.Series) -> pd.Series:
    return cells.astype(object).replace(FORMULA, "'", regex=True)


def _write_delimited(file: IO[bytes], parts: Parts, separator: str = ",") -> None:
    for number, table in enumerate(parts):
        safe = table.copy()
        for column in table.select_dtypes(include=["object", "string", "category"]):
            safe[column] = as_spreadsheet_text(table[column])
        safe.columns = pd.Index(as_spreadsheet_text(pd.Series(table.columns)))
        # Only with this line ending does the csv module quote a lone carriage return.
        ending = csv.excel.lineterminator
        text = safe.to_csv(sep=separator, header=not number, index=False, lineterminator=ending)
        file.write(text.encode())


def _json_lines(parts: Parts) -> Iterable[bytes]:
    for table in parts:
        text = table.to_json(orient="records", lines=True, force_ascii=False, double_precision=15)
        yield from filter(None, text.encode().split(b"\n"))


def _write_json_lines(file: IO[bytes], parts: Parts) -> None:
    file.writelines(line + b"\n" for line in _json_lines(parts))


def _write_json_list(file: IO[bytes], parts: Parts) -> None:
    file.write(b"[")
    for number, line in enumerate(_json_lines(parts)):
        file.write((b",\n" if number else b"\n") + line)
    file.write(b"\n]\n")


def _write_parquet(file: IO[bytes], parts: Parts) -> None:
    with ExitStack() as opened:
        for number, table in enumerate(parts):
            part = pa.Table.from_pandas(table, preserve_index=False)
            if not number:
                writer = opened.enter_context(pq.ParquetWriter(file, part.schema))
            writer.write_table(part)


WRITERS: dict[str, Callable[[IO[bytes], Parts], None]] = {
    **dict.fromkeys((".csv", ".txt", ""), _write_delimited),
    ".tsv": partial(_write_delimited, separator="\t"),
    **dict.fromkeys((".jsonl", ".ndjson"), _write_json_lines),
    ".json": _write_json_list,
    **dict.fromkeys((".parquet", ".pq"), _write_parquet),
    ".xlsx": write_workbook,
}


def endings_of(path: Path) -> tuple[str, str]:
    """That of its format and that of its compression, in lower case. Either may be empty."""
    compression = path.suffix.lower() if path.suffix.lower() in OPENERS else ""
    ending = Path(path.stem if compression else path.name).suffix.lower()
    # The end of alerts.2024-03-01 names no format.
    return ending if re.fullmatch(r"\.\d?[a-z]\w*", ending) else "", compression


def check_writable(path: Path) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file to write.")
    if (ending := endings_of(path)[0]) not in WRITERS:
        raise InputError(
            f"{path}: {ending} is not written. End the name in .csv, .tsv, .xlsx, .json, .jsonl "
            "or .parquet."
        )


def write_parts(place: Path, final: Path, parts: Parts) -> None:
    """Write at ``place`` what the name ``final`` says."""
    ending, compression = endings_of(final)
    with ExitStack() as opened:
        file: IO[bytes] = opened.enter_context(place.open("wb"))
        if compression == ".zip":
            archive = opened.enter_context(zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED))
            file = opened.enter_context(archive.open(final.stem, "w", force_zip64=True))
        elif compression == ".xz":
            file = opened.enter_context(lzma.open(file, "wb"))
        elif compression:
            file = opened.enter_context(pa.output_stream(file, ARROW_CODECS[compression]))
        WRITERS[ending](file, parts)
