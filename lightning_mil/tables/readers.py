"""Any source of rows, as a ``Table``."""

import glob
import io
import json
import lzma
import math
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from lightning_mil.errors import InputError, NoTexts, first_line, suggest
from lightning_mil.tables import folders
from lightning_mil.tables.cells import LazyColumns, Table, fold_name
from lightning_mil.tables.decoding import LOST, decode, format_of, read_bytes
from lightning_mil.tables.delimited import read_delimited
from lightning_mil.tables.notices import listed, notice
from lightning_mil.tables.workbooks import read_workbook

T = TypeVar("T")
HUB_NAME = re.compile(r"[\w-]+/[\w-]+(?:\.\d+)*")
DAMAGE = (
    OSError,
    EOFError,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
    pa.ArrowException,
    KeyError,
)
JSON_FORMATS = (".jsonl", ".ndjson", ".json")
UNREAD_FORMATS = (".xls", ".ods", ".pkl", ".rds", ".rdata", ".tar", ".tgz", ".7z", ".rar", ".pdf")
DOCUMENT_FORMATS = (".docx", ".doc", ".rtf", ".odt", ".pdf")
ARROW_FORMATS = (".parquet", ".pq", ".arrow", ".feather")
EXCEL_FORMATS = (".xlsx", ".xlsm")
STATISTICS_FORMATS = (".dta", ".sav", ".zsav")
TABLE_FORMATS = (".csv", ".tsv", *JSON_FORMATS, *ARROW_FORMATS, *EXCEL_FORMATS, *STATISTICS_FORMATS)


@dataclass(frozen=True)
class Layout:
    """What the caller expects. It helps to find the header, and names a text folder's columns."""

    expected: Sequence[str] = ()  # names of columns
    header: bool = True
    encoding: str | None = None
    bag: str | None = None
    text: str | None = None
    besides: Any = None  # a table of labels, which may lie in the same folder
    sheet: str | None = None


def read_table(
    source: Any,
    expected: Sequence[str] = (),
    header: bool = True,
    encoding: str | None = None,
    **options: Any,
) -> Table:
    """Read a file, a folder, a glob, a DataFrame or a Hugging Face data set. See ``Layout``."""
    layout = Layout(expected, header, encoding, **options)
    if source is None:
        raise InputError("Give the data's file with --data.path.")
    if isinstance(source, Table):
        return source
    if isinstance(source, pd.DataFrame | pd.Series):
        return _from_frame(pd.DataFrame(source))
    if not isinstance(source, str | int | os.PathLike):
        return _from_dataset("the data set", source)
    path = Path(str(source)).expanduser()
    if path.is_dir() and folders.is_data_set(path):
        return _from_hub(str(path))
    if path.is_dir() or (not path.exists() and glob.has_magic(str(path))):
        return _from_folder(path, layout)
    if not path.exists() and HUB_NAME.fullmatch(str(source)):
        return _from_hub(str(source))
    return _guarded(_from_file, existing(path), layout)


def existing(path: Path) -> Path:
    """The path, or an error that names its nearest neighbours."""
    if path.exists():
        return path
    neighbours = os.listdir(path.parent) if path.parent.is_dir() else []
    hint = suggest(path.name, neighbours) if neighbours else ""
    raise InputError(f"{path} does not exist. {hint if hint.endswith('?') else ''}".strip())


def _from_folder(path: Path, layout: Layout) -> Table:
    besides = {file.resolve() for file in folders.files_of(layout.besides)}
    files = [file for file in folders.files_of(path) if file.resolve() not in besides]
    formats = {file: format_of(file) for file in files if file.suffix.lower() != ".zip"}
    tables = [file for file in files if formats.get(file) in TABLE_FORMATS]
    texts = [
        file for file in files if formats.get(file) == ".txt" and file.stem.lower() != "readme"
    ]
    if texts and _has_header(texts[0], layout):
        tables, texts = sorted(tables + texts, key=files.index), []
    if not path.is_dir() and not texts:  # a glob names its files, whatever their suffix
        tables = files
    if len(texts) > len(tables):
        read, table = texts, _from_texts(path, texts, layout)
    elif read := tables:
        try:
            table = folders.joined(path, {f: _guarded(_from_file, f, layout) for f in tables})
        except NoTexts as error:  # the other files may have some
            raise InputError(str(error)) from None
    else:
        raise InputError(f"{path} holds no table and no .txt file.")
    about_data = {file for file in files if file.name.lower().startswith(("readme", "licen"))}
    skipped = sorted(set(files) - set(read) - about_data)
    of_data = {*TABLE_FORMATS, *UNREAD_FORMATS, ".zip"} - {*DOCUMENT_FORMATS}
    of_data |= {*DOCUMENT_FORMATS} if read is texts else set()
    if lost := [file.name for file in skipped if formats.get(file, ".zip") in of_data]:
        raise InputError(
            f"{path} holds data that would not be read: {listed(lost)}. Convert or unpack that, or "
            f"name the files to read with a glob in --data.path, such as '*{read[0].suffix}'."
        )
    names = listed(file.name for file in skipped)
    notice(table.notes, f"These files of {path} were not read: {names}.", len(skipped))
    return table


def _from_texts(source: Path, files: list[Path], layout: Layout) -> Table:
    decoded = {file: _guarded(decode, file, layout.encoding) for file in files}
    texts = [each.text for each in decoded.values()]
    table = folders.documents(source, files, texts, layout.bag, layout.text)
    stated = layout.encoding or "utf"
    odd = [str(f) for f, each in decoded.items() if each.n_lost or stated not in each.encoding]
    message = f"These files have bytes of another encoding: {listed(odd)}. See --data.encoding."
    notice(table.notes, message, len(odd))
    return table


def _has_header(file: Path, layout: Layout) -> bool:
    """Whether a .txt file is a table, as Excel's "Unicode text" is."""
    first = _guarded(decode, file, layout.encoding).text.partition("\n")[0]
    names = {fold_name(name.strip('"')) for name in re.split(r"[,\t;|]", first.strip())}
    return len(names & set(map(fold_name, layout.expected))) > 1


def _guarded(read: Callable[..., T], path: Path, *options: Any) -> T:
    try:
        return read(path, *options)
    except DAMAGE as error:
        raise InputError(f"{path} cannot be read: {first_line(error)}") from error


def _from_file(path: Path, layout: Layout) -> Table:
    suffix, expected = format_of(path), layout.expected
    if suffix in ARROW_FORMATS:
        data = read_bytes(path, math.inf)
        if suffix in (".parquet", ".pq"):
            arrow = pq.read_table(pa.BufferReader(data))
        else:
            opener = pa.ipc.open_file if data.startswith(b"ARROW1") else pa.ipc.open_stream
            arrow = opener(data).read_all()
        return from_arrow(str(path), arrow, range_index(arrow.schema, len(arrow)))
    if suffix in EXCEL_FORMATS:
        return read_workbook(
            str(path), read_bytes(path, math.inf), expected, layout.header, layout.sheet
        )
    if layout.sheet:
        raise InputError(f"--data.sheet has no effect: {path} is no workbook. Leave it out.")
    if suffix in STATISTICS_FORMATS:
        return _from_statistics(path, suffix)
    if suffix in UNREAD_FORMATS:
        raise InputError(f"{path}: {suffix} is not read. Use CSV, .xlsx, JSON Lines or Parquet.")
    text, encoding, n_lost = decode(path, layout.encoding)
    if not text.strip():
        raise NoTexts(f"{path} is empty.")
    if suffix in JSON_FORMATS or (not suffix and text.startswith('{"')):
        table = from_json(str(path), text, expected)
    else:
        table = read_delimited(str(path), text, expected, layout.header, layout.text)
    if encoding == "cp1252" and not layout.encoding:
        notice(table.notes, f"{path} is not UTF-8, and was read as cp1252. See --data.encoding.")
    if n_lost:
        cells = zip(*(table.columns[name] for name in table.columns), strict=True)
        rows = [row for row, of_row in zip(table.rows, cells, strict=True) if LOST in str(of_row)]
        where = f"row {listed(rows)}" if rows else "the header"
        message = f"{path}, {where}: bytes that are not {encoding} were replaced."
        notice(table.notes, f"{message} See --data.encoding.", n_lost)
    return table


def from_json(source: str, text: str, expected: Sequence[str]) -> Table:
    def parse(part: str, line: int) -> Any:
        try:  # whole numbers stay as typed, so that long ids keep their digits
            return json.loads(part, parse_int=str, strict=False)
        except json.JSONDecodeError as error:
            where = f"{source}, row {line + error.lineno - 1}"
            raise InputError(f"{where}: not JSON ({error.msg}). Give one object a line.") from None
        except RecursionError:
            raise InputError(f"{source}, row {line}: JSON is nested past the limit.") from None

    if re.match(r"\s*\[", text):
        records = dict(enumerate(parse(text, 1), 1))
    elif re.match(r"\s*\{\s*[\r\n]", text):  # one indented object, as apps export their data
        records = dict(enumerate(_rows_within(parse(text, 1), expected), 1))
    else:
        lines = enumerate(text.split("\n" if "\n" in text else "\r"), 1)
        records = {number: parse(line, number) for number, line in lines if line.strip()}
        if len(records) == 1 and isinstance(whole := next(iter(records.values())), dict):
            rows = _rows_within(whole, expected)
            records = records if rows == [whole] else dict(enumerate(rows, 1))
    for number, record in records.items():
        if not isinstance(record, dict):
            raise InputError(f"{source}, row {number}: each row must be a JSON object.")
    rows = list(records.values())  # each may have keys of its own
    columns = LazyColumns(
        (key for row in rows for key in row), lambda key: [row.get(key) for row in rows]
    )
    return Table(source, columns, list(records))


def _rows_within(whole: dict[str, Any], expected: Sequence[str]) -> list[Any]:
    """The list of objects that names the most expected columns."""
    heads = {fold_name(name.partition(".")[0]) for name in expected}
    lists = [
        value
        for value in whole.values()
        if isinstance(value, list) and value and isinstance(value[0], dict)
    ]
    return max([[whole], *lists], key=lambda rows: len(heads & set(map(fold_name, rows[0]))))


def _from_statistics(path: Path, suffix: str) -> Table:
    """Stata and SPSS. What they declare as missing is empty."""
    import pyreadstat

    read = pyreadstat.read_dta if suffix == ".dta" else pyreadstat.read_sav
    try:
        frame, about = read(io.BytesIO(read_bytes(path, math.inf)))
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError) as error:
        raise InputError(f"{path} cannot be read: {first_line(error)}") from error
    return replace(_from_frame(frame), source=str(path), value_labels=about.variable_value_labels)


def from_arrow(source: str, table: pa.Table, index: Mapping[str, range] = {}) -> Table:
    columns = {name: pa.chunked_array([pa.array(ids)]) for name, ids in index.items()}
    columns |= zip(table.column_names, table.columns, strict=True)
    return Table(source, columns, range(1, len(table) + 1))


def range_index(schema: pa.Schema, n_rows: int) -> dict[str, range]:
    """pandas saves an index of evenly spaced numbers as a description, and any other as columns."""
    taken = set(map(fold_name, schema.names))
    ranges = {
        str(index["name"]): range(index["start"], index["stop"], index["step"])
        for index in (schema.pandas_metadata or {}).get("index_columns", ())
        if isinstance(index, dict) and index["name"] is not None
    }
    return {n: ids for n, ids in ranges.items() if len(ids) == n_rows and fold_name(n) not in taken}


def with_index_as_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """Each level of the index that has a name, unless a column has that name too."""
    taken = set(map(fold_name, frame.columns))
    levels = {
        fold_name(name): level
        for level, name in enumerate(frame.index.names)
        if name is not None and fold_name(name) not in taken
    }
    return frame.reset_index([*levels.values()]) if levels else frame


def _from_frame(frame: pd.DataFrame) -> Table:
    columns = {
        str(name): pa.array(column, from_pandas=True)
        if pd.api.types.is_numeric_dtype(column)
        else column.astype(object).where(column.notna(), None).tolist()
        for name, column in with_index_as_columns(frame).items()
    }
    return Table("the DataFrame", columns, range(1, len(frame) + 1))


def _from_hub(name: str) -> Table:
    import datasets  # slow to import, and files do not need it

    saved = any((Path(name) / marker).exists() for marker in folders.SAVED_DATA_SET)
    try:
        dataset = datasets.load_from_disk(name) if saved else datasets.load_dataset(name)
    except Exception as error:
        cause = first_line(error)
        raise InputError(f"{name} is no file and no Hugging Face data set: {cause}") from error
    return _from_dataset(name, dataset)


def _from_dataset(source: str, dataset: Any) -> Table:
    import datasets

    if isinstance(dataset, datasets.DatasetDict):
        dataset = datasets.concatenate_datasets(
            [
                part if "split" in part.features else part.add_column("split", [name] * len(part))
                for name, part in dataset.items()
            ]
        )
    if not isinstance(dataset, datasets.Dataset):
        raise InputError(f"Give a path, a DataFrame or a Dataset, not a {type(dataset).__name__}.")
    table = from_arrow(source, dataset.with_format("arrow")[:])
    for name, feature in dataset.features.items():
        if isinstance(feature, datasets.ClassLabel):
            names = dict(enumerate(feature.names))  # -1 means unlabelled
            table.columns[name] = [names.get(code) for code in table.cells(name)]
    return table
