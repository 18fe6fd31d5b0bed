"""What the ranks of a job tell each other: their results, and the first error of any of them.

The others may be inside a collective, so the error travels through the process group's store, and
a thread of each rank listens for it. torch is imported late, since every command starts here.
"""

import itertools
import json
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

from lightning_mil.errors import InputError, OutOfTime

POLL_SECONDS = 0.1
SECONDS_TO_FAIL_ALIKE = 2  # if all ranks fail by themselves, their connections stay open
SECONDS_TO_END, SECONDS_TO_LEAVE = 10, 3
OUTCOME, N_ENDED, N_LEFT = "outcome", "ended", "left"  # keys in the store
UNUSED_TAG = 2**20
T = TypeVar("T")
Exit = Callable[[Exception], None]

_numbers = itertools.count()
_listener: "_Listener | None" = None
_exits: list[Exit | None] = []  # one for each open ``ending_together``


@contextmanager
def ending_together(exit_now: Exit | None = None) -> Iterator[None]:
    """For work around Trainers. The other ranks wait at its end, since the first still writes.

    If another rank has failed and this one stays busy, a thread calls ``exit_now``.
    """
    _exits.append(exit_now)
    try:
        try:
            yield
        finally:
            _exits.pop()
    except BaseException as error:
        if cause := end(error):
            raise cause from None
        raise
    if cause := end():
        raise cause


def from_all_ranks(items: Sequence[T], world_size: int) -> list[T]:
    """Join every rank's list. Unlike ``all_gather``, it takes lists of unlike lengths."""
    import torch

    by_rank = [items] * world_size
    if world_size > 1:
        with torch.inference_mode(False):
            torch.distributed.all_gather_object(by_rank, items)
    return [item for of_rank in by_rank for item in of_rank]


def connect(trainer: Any) -> None:
    """Join ranks that are already running, so that they hear of errors before the Trainer runs."""
    environment = _has_peers(trainer) and trainer.strategy.cluster_environment
    if _exits and environment and environment.creates_processes_externally:
        trainer.strategy.setup_environment()
        listen(trainer)


def listen(trainer: Any) -> None:
    import torch.distributed as dist

    global _listener
    if not _listener and _has_peers(trainer) and dist.is_initialized():
        _listener = _Listener(trainer, next(filter(None, _exits), None))


def end(error: BaseException | None = None) -> Exception | None:
    """Tell the others how this rank has ended. Another's error is returned, to be raised here."""
    global _listener
    has_failed = error is not None and not isinstance(error, OutOfTime)  # each sees that itself
    if not _listener or (_exits and not has_failed):
        return None
    listener, _listener = _listener, None
    cause = listener.end(error if has_failed else None)
    # A broken collective raises a RuntimeError. Any other error is this rank's own.
    return cause if error is None or isinstance(error, RuntimeError) else None


def _has_peers(trainer: Any) -> bool:
    """The parent of spawned ranks ends them and raises their error itself."""
    from pytorch_lightning.strategies.launchers import _MultiProcessingLauncher

    is_spawned = isinstance(trainer.strategy.launcher, _MultiProcessingLauncher)
    return trainer.world_size > 1 and not is_spawned


class _Listener:
    """The outcome is the first error of any rank, or else the first rank's success."""

    def __init__(self, trainer: Any, exit_now: Exit | None) -> None:
        import torch.distributed as dist

        store = dist.distributed_c10d._get_default_store()
        self._store = dist.PrefixStore(f"lightning_mil/{next(_numbers)}", store)  # type: ignore[attr-defined]
        self._rank, self._n_ranks = trainer.global_rank, trainer.world_size
        self._launcher, self._exit_now = trainer.strategy.launcher, exit_now
        self._error: Exception | None = None  # of another rank
        self._has_ended = False
        self._thread = threading.Thread(target=self._listen, daemon=True)
        self._thread.start()

    def end(self, error: BaseException | None) -> Exception | None:
        self._has_ended = True
        if self._error and not self._thread.is_alive():  # the others have given up waiting
            return self._error
        with suppress(RuntimeError):  # the store has gone with the first rank
            if error or not self._rank:
                failure = error and [self._rank, isinstance(error, InputError), self._said(error)]
                self._store.compare_set(OUTCOME, "", json.dumps(failure))
            self._store.add(N_ENDED, 1)
            self._thread.join()
            self._store.add(N_LEFT, 1)
        if not self._rank:  # it holds the store
            self._all_counted(N_LEFT, SECONDS_TO_LEAVE)
        return self._error

    def _said(self, error: BaseException) -> str:
        if isinstance(error, InputError):
            return str(error)
        return f"Rank {self._rank} failed with {type(error).__name__}: {error}"

    def _listen(self) -> None:
        failure = None
        with suppress(RuntimeError):
            while not self._store.check([OUTCOME]):
                time.sleep(POLL_SECONDS)
            failure = json.loads(self._store.get(OUTCOME))
        if not failure:
            return
        rank, is_input_error, message = failure
        if rank != self._rank:
            self._error = (InputError if is_input_error else RuntimeError)(message)
        # Or Lightning would answer the others' exits by killing this process.
        getattr(self._launcher, "procs", []).clear()
        if not self._all_counted(N_ENDED, SECONDS_TO_FAIL_ALIKE):
            _break_connections()
            self._all_counted(N_ENDED, SECONDS_TO_END)
        if self._error and self._exit_now and not self._has_ended:
            self._exit_now(self._error)

    def _all_counted(self, key: str, seconds: float) -> bool:
        """Wait at most so long for every rank to add to this key."""
        deadline = time.monotonic() + seconds
        with suppress(RuntimeError):
            while time.monotonic() < deadline:
                if self._store.add(key, 0) == self._n_ranks:
                    return True
                time.sleep(POLL_SECONDS)
        return False


def _break_connections() -> None:
    """Any collective that this rank waits in, or comes to, then raises."""
    import torch
    import torch.distributed as dist

    with suppress(RuntimeError, ValueError):
        if dist.get_backend() != "gloo":
            dist.distributed_c10d._abort_process_group()
        elif receiving := dist.irecv(torch.empty(1), tag=UNUSED_TAG):
            receiving.wait(timedelta(milliseconds=1))  # gloo has no abort, but a timeout closes all
