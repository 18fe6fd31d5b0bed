"""Unfinished files. They may hold people's texts, so those of a killed process are removed."""

import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

PARTIAL_NAME = re.compile(r"\.partial-[0-9a-f]{8}-.+", re.DOTALL)
_unfinished: set[Path] = set()  # of this process


@contextmanager
def partial_path(folder: Path, name: str) -> Iterator[Path]:
    """A hidden name for a file or folder. Whatever still has that name at the end is removed.

    Its lock is taken before it exists, and is the system's own. So a free lock means a dead writer.
    """
    remove_abandoned(folder)
    partial = folder / f".partial-{uuid.uuid4().hex[:8]}-{name}"
    with _locked(partial):
        _unfinished.add(partial)
        try:
            yield partial
        finally:
            _remove(partial)
            _unfinished.discard(partial)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder that no other user can read."""
    with partial_path(Path(tempfile.gettempdir()), "lightning_mil") as folder:
        folder.mkdir(mode=0o700)
        yield folder


def remove_abandoned(folder: Path) -> None:
    for partial in folder.glob(".partial-*"):
        if PARTIAL_NAME.fullmatch(partial.name):
            # Its writer may be alive, or be another user.
            with suppress(OSError), _locked(partial):
                _remove(partial)


def remove_unfinished() -> None:
    """For a process that is about to exit while one of its threads may be writing."""
    for partial in list(_unfinished):
        with suppress(OSError):  # renamed first, so that no half-removed folder is put in place
            _remove(partial.rename(f"{partial}-removed"))
            _lock_file(partial).unlink()


def _lock_file(partial: Path) -> Path:
    return partial.with_name(f".lightning_mil-{partial.name.split('-')[1]}.lock")


@contextmanager
def _locked(partial: Path) -> Iterator[None]:
    with FileLock(_lock_file(partial), timeout=0):
        try:
            yield
        finally:
            _lock_file(partial).unlink(missing_ok=True)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
