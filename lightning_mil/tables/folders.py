"""Folders and globs: which files they mean, and those files as one table."""

import glob
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa

from lightning_mil.tables.cells import LazyColumns, Table, fold_name
from lightning_mil.tables.notices import listed, notice

LEDGER = ".lightning_mil.json"  # names what we wrote in a folder
SAVED_DATA_SET = ("state.json", "dataset_dict.json")
# Dot files, Excel's locks, and what Spark and macOS add. A person may well be named _ann.
HIDDEN = re.compile(
    r"\..*|~\$.*|_(SUCCESS|temporary|delta_log|_MACOSX|\w*metadata|(started|committed)_.*)"
)
SPLIT_WORD = re.compile(
    r"(?<![a-z])(?:(?P<train>train)(?:ing)?|(?P<test>test)(?:ing)?|(?P<val>val|dev)(?:id|idation)?)"
    r"(?![a-z])"
)


def written_in(folder: Path) -> set[str]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return set(json.loads((folder / LEDGER).read_bytes())["files"])
    return set()


def is_data_set(folder: Path) -> bool:
    """Saved by ``datasets``, or described by a data set card."""
    card = folder / "README.md"
    has_card = card.is_file() and re.match(
        rb"---\s.*?^(configs|dataset_info):", card.read_bytes(), re.S | re.M
    )
    return bool(has_card) or any((folder / marker).exists() for marker in SAVED_DATA_SET)


def files_of(source: Any) -> list[Path]:
    """The files that a path or a glob means, in natural order. A folder's leave out our own."""
    if not isinstance(source, str | os.PathLike):
        return []
    path = Path(source).expanduser()
    found = [path] if path.exists() else map(Path, glob.glob(str(path), recursive=True))
    files = {
        file
        for each in found
        if each == path or not HIDDEN.fullmatch(each.name)
        for file in _walk(each)
    }
    return sorted(
        files,
        key=lambda file: [p.zfill(20) if p.isdigit() else p for p in re.split(r"(\d+)", str(file))],
    )


def _walk(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    ours = written_in(path)
    for inner in path.iterdir():
        if not (HIDDEN.fullmatch(inner.name) or inner.name in ours or (inner / LEDGER).exists()):
            yield from _walk(inner)


def _root(source: Path) -> Path:
    return next(path for path in (source, *source.parents) if path.is_dir())


def joined(source: Path, tables: dict[Path, Table]) -> Table:
    """Columns are matched by name. Those in the folders' own names, as in label=cat, count too."""
    names = {file: file.relative_to(_root(source)).as_posix() for file in tables}
    spellings: dict[str, str] = {}
    for file, table in tables.items():
        for column, value in _partition(Path(names[file])).items():
            table.columns.setdefault(column, [value] * len(table.rows))
        for column in table.columns:
            spellings.setdefault(fold_name(column), column)
    whole = concatenated(str(source), [*tables.values()], spellings.values())
    whole.files = [names[file] for file, table in tables.items() for _ in table.rows]
    whole.notes[f"files read: {listed(names.values(), 20)}"] = len(names)
    for file, table in tables.items():
        whole.lacking |= {name: str(file) for name in whole.columns if not table.find(name)}
        for name, labels in table.value_labels.items():
            whole.value_labels.setdefault(spellings[fold_name(name)], {}).update(labels)
    differing = [f"{names[Path(file)]} has no {name}" for name, file in whole.lacking.items()]
    notice(whole.notes, f"The files' columns differ: {listed(differing)}.", len(differing))
    _add_split(whole, {name: name for name in names.values()})
    return whole


def concatenated(source: str, tables: Sequence[Table], names: Iterable[str]) -> Table:
    """Their rows in turn. Those of a table that lacks a column are empty in it."""

    def gather(name: str) -> Any:
        parts: list[Any] = [
            table.columns[found] if (found := table.find(name)) else [None] * len(table.rows)
            for table in tables
        ]
        if all(isinstance(part, pa.ChunkedArray) and part.type == parts[0].type for part in parts):
            return pa.chunked_array([*chain(*(part.chunks for part in parts))], parts[0].type)
        return [*chain(*(part if isinstance(part, list) else part.to_pylist() for part in parts))]

    rows = [row for table in tables for row in table.rows]
    notes = sum((table.notes for table in tables), Counter[str]())
    return Table(source, LazyColumns(names, gather), rows, notes)


def _partition(name: Path) -> dict[str, Any]:
    if not (folders := [part for part in name.parent.parts if "=" in part]):
        return {}
    import pyarrow.dataset as ds

    keys = [folder.partition("=")[0] for folder in folders]
    hive = ds.HivePartitioning(pa.schema([(key, pa.string()) for key in keys]))  # as typed
    return dict.fromkeys(keys) | dict(ds.get_partition_keys(hive.parse("/".join(folders) + "/")))


def _add_split(table: Table, paths: dict[str, str]) -> None:
    """By a word in each file's path, if there are both training and test files.

    Any other file's split is empty.
    """
    found = {file: SPLIT_WORD.search(path.lower()) for file, path in paths.items()}
    splits = {file: word.lastgroup for file, word in found.items() if word}
    if {"train", "test"} <= set(splits.values()) and not table.find("split"):
        table.columns["split"] = [splits.get(file, "") for file in table.files]
        table.named_split = True


def documents(
    source: Path, files: list[Path], texts: list[str], bag: str | None, text: str | None
) -> Table:
    """One row a file. Its bag is the folder that it lies in or, at the top, the file itself."""
    names = [file.relative_to(_root(source)) for file in files]
    stems = [(name.parent / name.name.partition(".txt")[0]).as_posix() for name in names]
    folder = [name.parent.name for name in names]
    # Folders of one name in two places may hold two people.
    is_clear = len(set(folder)) == len({name.parent for name in names})
    bags = [
        (name.parent.name if is_clear else name.parent.as_posix()) if name.parent.name else stem
        for name, stem in zip(names, stems, strict=True)
    ]
    columns = {bag or "bag": bags, "file": stems, "folder": folder, text or "text": texts}
    parents = {name.as_posix(): name.parent.as_posix() for name in names}
    table = Table(str(source), columns, range(1, len(files) + 1), files=[*parents])
    table.notes["text files read"] = len(files)
    _add_split(table, parents)
    return table
