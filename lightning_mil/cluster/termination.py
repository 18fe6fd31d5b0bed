"""Ending a command at SIGTERM, whatever it is doing.

Every file is written whole or not at all, so nothing has to be finished first. A thread ends the
process, since a Python handler cannot run while the main thread waits for another rank.
"""

import multiprocessing
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakSet

from lightning_mil.tables.partials import remove_unfinished

TERMINATED = 143
SECONDS_TO_CLEAN_UP = 10  # SLURM kills a job 30 seconds after its SIGTERM
launchers: WeakSet[Any] = WeakSet()  # Lightning's, whose ranks must end with this process
_clean_ups: list[Callable[[], None]] = []
_received = threading.Event()


@contextmanager
def exiting_at_sigterm(message: str = "") -> Iterator[None]:
    """For a process that is ours: a command, or one of its workers."""
    if threading.current_thread() is not threading.main_thread():  # only that one gets signals
        yield
        return
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    watcher = threading.Thread(target=_watch, args=(reader, message), daemon=True)
    watcher.start()
    wakeup = signal.set_wakeup_fd(writer.fileno())
    handler = signal.signal(signal.SIGTERM, _leave_to_watcher)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)
        signal.set_wakeup_fd(wakeup)
        writer.shutdown(socket.SHUT_WR)
        watcher.join()  # after a SIGTERM, this never returns
        writer.close()


@contextmanager
def at_sigterm(clean_up: Callable[[], None]) -> Iterator[None]:
    """If a command is terminated meanwhile, another thread calls this first."""
    _clean_ups.append(clean_up)
    try:
        yield
    finally:
        _clean_ups.remove(clean_up)


def wait_if_terminated() -> None:
    """Begin no new work while the clean-ups run."""
    if _received.is_set():
        threading.Event().wait()


def _leave_to_watcher(*_: object) -> None:
    """With any handler in place, Python writes the signal's number to the wakeup socket."""


def _watch(reader: socket.socket, message: str) -> None:
    with reader:
        while number := reader.recv(1):
            if number[0] == signal.SIGTERM:
                try:
                    _stop_everything(message)
                finally:
                    os._exit(TERMINATED)


def _stop_everything(message: str) -> None:
    _received.set()
    _kill_ranks()
    cleaner = threading.Thread(target=_clean_up, daemon=True)
    cleaner.start()
    cleaner.join(SECONDS_TO_CLEAN_UP)
    for worker in multiprocessing.active_children():
        worker.kill()
    remove_unfinished()
    os.write(2, message.encode())  # the main thread may hold the lock of sys.stderr


def _kill_ranks() -> None:
    for launcher in list(launchers):
        ranks = list(launcher.procs)
        launcher.procs.clear()  # or Lightning would answer their deaths by killing this process
        for rank in ranks:
            rank.kill()


def _clean_up() -> None:
    for worker in (workers := multiprocessing.active_children()):
        worker.terminate()
    for clean_up in list(_clean_ups):
        with suppress(Exception):
            clean_up()
    for worker in workers:
        worker.join()


def _forget_in_forked_child() -> None:
    """It has no watcher, and its signals are not its parent's."""
    if signal.getsignal(signal.SIGTERM) is _leave_to_watcher:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.set_wakeup_fd(-1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_forked_child)
