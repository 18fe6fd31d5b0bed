"""A study in a journal file, which outlives a killed worker and a full disk."""

import itertools
import json
import logging
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend, JournalFileSymlinkLock

from lightning_mil.errors import InputError

log = logging.getLogger(__name__)
JOURNAL_START = b'{"op_code"'
SECONDS_OF_A_WRITE = 3


class _JournalLock(JournalFileSymlinkLock):
    """Optuna's lock, a symlink that a killed worker leaves behind, within the system's own.

    Other programs that write to the journal know only the link. Whoever holds the system's lock is
    the only one of our workers to wait for the link, and so may safely remove a stale one.
    """

    def __init__(self, journal: Path) -> None:
        super().__init__(str(journal), grace_period=SECONDS_OF_A_WRITE)
        self.journal, self.link = journal, journal.with_name(f"{journal.name}.lock")
        self.system_lock = FileLock(journal.with_name(f".{journal.name}.flock"))

    def acquire(self) -> bool:
        self.system_lock.acquire()
        try:
            if self.link.is_symlink() and not self.link.exists():  # Optuna would wait for ever
                self.link.unlink(missing_ok=True)
            super().acquire()
            if _ends_torn(self.journal):
                _mend(self.journal)
            return True
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        try:
            self.link.unlink(missing_ok=True)
        finally:
            self.system_lock.release()


def open_journal(path: Path) -> JournalStorage:
    path.parent.mkdir(parents=True, exist_ok=True)
    path = path.absolute()
    backend = JournalFileBackend(str(path), lock := _JournalLock(path))
    lock.acquire()
    try:
        _mend(path)
    finally:
        lock.release()
    return JournalStorage(backend)


def _ends_torn(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
        return file.read(1) not in (b"", b"\n")


def _mend(path: Path) -> None:
    """Drop the torn line that a full disk leaves. Optuna would append to it."""
    content = path.read_bytes()
    if not (content.startswith(JOURNAL_START) or JOURNAL_START.startswith(content)):
        raise InputError(f"{path} is not the journal of a study. Choose another --storage.")
    sound = itertools.takewhile(_is_whole, content.splitlines(keepends=True))
    if (length := sum(map(len, sound))) < len(content):
        # What follows a torn line may refer to it, so that goes too. A copy keeps it all.
        shutil.copy(path, copy := path.with_name(f"{path.name}.torn-{int(time.time())}"))
        os.truncate(path, length)
        log.warning(
            "%s had a torn line, and goes on from before it. %s has all of it.", path, copy.name
        )


def _is_whole(line: bytes) -> bool:
    with suppress(ValueError):
        return bool(json.loads(line)) and line.endswith(b"\n")
    return False
