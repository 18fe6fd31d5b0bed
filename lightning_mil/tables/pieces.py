"""A large table in pieces of whole bags, so that it never lies in memory at once."""

import io
import pickle
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from lightning_mil.errors import InputError
from lightning_mil.tables.cells import Table
from lightning_mil.tables.decoding import format_of, open_bytes
from lightning_mil.tables.delimited import STATED_SEPARATOR, read_delimited
from lightning_mil.tables.folders import concatenated
from lightning_mil.tables.ids import id_key
from lightning_mil.tables.partials import scratch_folder
from lightning_mil.tables.readers import DAMAGE, from_arrow, from_json, range_index

LARGE_FILE = 8 << 20  # bytes
TEXTS_IN_A_PIECE = 50_000
BYTES_AT_ONCE = 8 << 20
ROWS_AT_ONCE = 8192


def in_pieces(
    path: Path, expected: Sequence[str], text: str, survey: Callable[[Table], str | None]
) -> Iterator[Table] | None:
    """In the order in which the bags first appear. None for a file that must be read whole.

    That is a small one, or one that is not Parquet, or CSV or JSON Lines in plain UTF-8.
    ``survey`` is shown all rows before the first piece is made, and names their column of bags.
    """
    if not path.is_file() or path.stat().st_size < LARGE_FILE:
        return None
    spool = tempfile.TemporaryFile()  # noqa: SIM115 (the iterator closes it)
    numbers, sizes = dict[str, int](), Counter[int]()
    try:
        for table in _blocks(path, expected, text):
            found = {column for name in expected if (column := table.find(name))}
            ids = table.names(bag) if (bag := survey(table)) else None
            columns = {column: table.cells(column) for column in found}
            cells = table.cells(text)
            if ids is None:  # each row is a bag, and so is any run of rows
                codes = np.asarray(table.rows) // 64
            else:
                keys = {each: id_key(each) for each in set(ids)}  # spellings may be joined later
                codes = np.array([numbers.setdefault(keys[each], len(numbers)) for each in ids])
            for code, cell in zip(codes.tolist(), cells, strict=True):
                sizes[code] += len(cell) if isinstance(cell, list) else 1
            pickle.dump((replace(table, columns=columns), codes), spool)
    except (InputError, UnicodeError, *DAMAGE):  # reading it whole will mend that, or name it
        return None
    if not sizes:
        return None
    counts = np.bincount([*sizes], [*sizes.values()])
    piece_of_bag = np.unique((counts.cumsum() - counts) // TEXTS_IN_A_PIECE, return_inverse=True)[1]
    return _regrouped(spool, piece_of_bag)


def _blocks(path: Path, expected: Sequence[str], text: str) -> Iterator[Table]:
    """Runs of rows, with their numbers in the whole file."""
    source, kind, n_before = str(path), format_of(path), 0
    if path.suffix.lower() in (".parquet", ".pq"):
        parquet = pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
        index = range_index(parquet.schema_arrow, parquet.metadata.num_rows)
        for batch in parquet.iter_batches(ROWS_AT_ONCE, use_threads=False):
            end = n_before + len(batch)
            table = from_arrow(source, batch, {name: index[name][n_before:end] for name in index})
            yield replace(table, rows=range(n_before + 1, end + 1))
            n_before = end
        return
    is_json = kind in (".jsonl", ".ndjson")
    if not (is_json or kind in (".csv", ".tsv")):
        return
    with open_bytes(path) as file:
        header = "" if is_json else file.readline(BYTES_AT_ONCE).decode("utf-8-sig")
        if STATED_SEPARATOR.match(header):
            header += file.readline(BYTES_AT_ONCE).decode()
        while block := file.read(BYTES_AT_ONCE) + file.readline(BYTES_AT_ONCE):
            # A line break between quotes does not end a row.
            is_open, ending = not is_json and block.count(b'"') % 2, io.BytesIO()
            while (
                is_open and ending.tell() < BYTES_AT_ONCE and (line := file.readline(BYTES_AT_ONCE))
            ):
                is_open ^= line.count(b'"') % 2
                ending.write(line)
            block += ending.getvalue()
            if not block.endswith(b"\n") and file.read(1):
                raise InputError("A row is too long to find its end.")
            lines = header + block.decode("utf-8-sig")
            if is_json:
                table, n_rows = from_json(source, lines, expected), lines.count("\n")
            else:
                table = read_delimited(source, lines, expected, True, text)
                n_rows = len(table.rows) + table.notes.total() - table.notes["row names skipped"]
            if table.notes["rows above the header skipped"]:
                raise InputError("The first line is no header.")
            yield replace(table, rows=[n_before + row for row in table.rows])
            n_before += n_rows


def _regrouped(spool: Any, piece_of_bag: np.ndarray) -> Iterator[Table]:
    with spool, scratch_folder() as folder:
        notes, names = Counter[str](), dict[str, None]()
        for table, codes in _unpickled(spool):
            notes.update(table.notes)
            names |= dict.fromkeys(table.columns)
            pieces = piece_of_bag[codes]
            for piece in np.unique(pieces):
                rows = np.flatnonzero(pieces == piece).tolist()
                columns = {name: [cells[r] for r in rows] for name, cells in table.columns.items()}
                with Path(folder, str(piece)).open("ab") as file:
                    pickle.dump(Table(table.source, columns, [table.rows[r] for r in rows]), file)
        for piece in range(piece_of_bag.max() + 1):
            with Path(folder, str(piece)).open("rb") as file:
                whole = concatenated(table.source, [*_unpickled(file)], names)
            yield whole if piece else replace(whole, notes=notes)


def _unpickled(file: Any) -> Iterator[Any]:
    """Only of what this process has just written, where no other user can."""
    file.seek(0)
    while file.peek(1):
        yield pickle.load(file)
