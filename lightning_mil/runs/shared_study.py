"""An Optuna study that many workers share, any of which may die."""

import itertools
import json
import logging
import os
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import optuna
from filelock import FileLock
from optuna.storages.journal import JournalFileBackend, JournalFileSymlinkLock
from optuna.trial import FrozenTrial, TrialState

from lightning_mil.errors import InputError, first_line
from lightning_mil.runs.identity import Identity, begun_by_earlier_release, require_same
from lightning_mil.store import migrations

log = logging.getLogger(__name__)
BEATS_PER_GRACE = 6
JOURNAL_START = b'{"op_code"'


class SharedStudy:
    """Hands out trials until ``total`` have ended.

    A journal file has no heartbeat of its own, so each trial gets one here, for any storage. A
    trial that is silent for ``grace`` seconds is failed, and does not count towards the total.
    """

    def __init__(
        self,
        storage: str,
        name: str,
        out: Path,
        total: int,
        grace: float,
        identity: Identity,
    ) -> None:
        self.total, self.grace = total, grace
        out.mkdir(parents=True, exist_ok=True)
        self.lock = FileLock(out / "study.lock")
        with self.lock:
            self.storage = _open_storage(storage)
            self.study = optuna.create_study(
                storage=self.storage,
                study_name=name,
                direction="maximize",
                pruner=optuna.pruners.MedianPruner(n_warmup_steps=2),
                load_if_exists=True,
            )
            if "identity" not in self.study.user_attrs:
                for key, value in migrations.record_of("search", identity).items():
                    self.study.set_user_attr(key, value)
            self.record = self.study.user_attrs
        where = f"The study {name!r}"
        if migrations.is_of_earlier_release("search", self.record, where):
            ended = (each for each in self.study.get_trials(deepcopy=False) if _has_ended(each))
            if len([*ended]) < total:
                raise begun_by_earlier_release(where)
        require_same("search", self.record, identity, where)

    def trials(self, seed: int) -> Iterator[optuna.Trial]:
        """This worker's trials. It waits for the others' too, in case one must be made up for."""
        while True:
            with self.lock:
                counted = self._counted()
                trial = self.study.ask() if len(counted) < self.total else None
            if trial:
                # Workers with one seed would all draw the same parameters.
                sampler_seed = (seed * 1_000_003 + trial.number) % 2**32
                self.study.sampler = optuna.samplers.TPESampler(
                    seed=sampler_seed, constant_liar=True
                )
                with self._beating(trial):
                    yield trial
            elif any(other.state == TrialState.RUNNING for other in counted):
                time.sleep(min(self.grace / BEATS_PER_GRACE, 2))
            else:
                return

    def end(self, trial: optuna.Trial, state: TrialState, value: float | None = None) -> None:
        # It may have been given up for dead, if this worker was suspended.
        self.study.tell(trial, value, state, skip_if_finished=True)

    def _counted(self) -> list[FrozenTrial]:
        for trial in self.study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
            started = trial.datetime_start.timestamp() if trial.datetime_start else 0
            if time.time() - trial.user_attrs.get("heartbeat", started) > self.grace:
                with suppress(optuna.exceptions.UpdateFinishedTrialError):
                    self.study.tell(trial.number, state=TrialState.FAIL, skip_if_finished=True)
        trials = self.study.get_trials(deepcopy=False)
        return [t for t in trials if _has_ended(t) or not t.state.is_finished()]

    @contextmanager
    def _beating(self, trial: optuna.Trial) -> Iterator[None]:
        done = threading.Event()

        def beat() -> None:
            with suppress(optuna.exceptions.UpdateFinishedTrialError):
                trial.set_user_attr("heartbeat", time.time())
                while not done.wait(self.grace / BEATS_PER_GRACE):
                    trial.set_user_attr("heartbeat", time.time())

        thread = threading.Thread(target=beat, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()


def _has_ended(trial: FrozenTrial) -> bool:
    """One that failed without an error was given up for dead, and is made up for."""
    was_lost = trial.state == TrialState.FAIL and "error" not in trial.user_attrs
    return trial.state.is_finished() and not was_lost


def _open_storage(storage: str) -> optuna.storages.BaseStorage:
    if "://" not in storage:
        Path(storage).parent.mkdir(parents=True, exist_ok=True)
        _mend_journal(Path(storage))
        return optuna.storages.JournalStorage(JournalFileBackend(storage))
    try:
        return optuna.storages.RDBStorage(storage)
    except Exception as error:
        raise InputError(f"Cannot open the study's database: {first_line(error)}") from error


def _mend_journal(path: Path) -> None:
    """Drop the torn line that a full disk leaves. Optuna would append to it."""
    if not path.exists():
        return
    (lock := JournalFileSymlinkLock(str(path))).acquire()
    try:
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
    finally:
        lock.release()


def _is_whole(line: bytes) -> bool:
    with suppress(ValueError):
        return bool(json.loads(line)) and line.endswith(b"\n")
    return False
