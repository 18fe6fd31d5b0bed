"""An Optuna study that many workers share, any of which may die."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Literal, TypeVar

import optuna
from filelock import FileLock
from optuna.exceptions import StorageInternalError, UpdateFinishedTrialError
from optuna.samplers import TPESampler
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy.exc import DBAPIError

from lightning_mil.cluster.termination import at_sigterm, wait_if_terminated
from lightning_mil.errors import InputError, causes, first_line
from lightning_mil.runs.identity import Identity
from lightning_mil.runs.journal import open_journal
from lightning_mil.store import migrations

log = logging.getLogger(__name__)
BEATS_PER_GRACE = 6
GRACES_TO_RETRY = 5
STORAGE_ERRORS = (OSError, DBAPIError, StorageInternalError)
Result = TypeVar("Result")


class StorageLost(InputError):
    """The study's storage has failed for too long. That is no fault of a trial."""


class SharedStudy:
    """Hands out trials until ``total`` have ended.

    A journal file has no heartbeat of its own, so each trial gets one here, for any storage. A
    trial that is silent for ``grace`` seconds is failed, and does not count towards the total.
    """

    def __init__(
        self, storage: str, name: str, out: Path, total: int, grace: float, identity: Identity
    ) -> None:
        self.total, self.grace = total, grace
        self.last_outage = -float("inf")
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
        if sum(map(_has_ended, self.study.get_trials(deepcopy=False))) < total:
            migrations.require_continuable("search", [self.record], f"The study {name!r}")

    def trials(self, seed: int) -> Iterator[optuna.Trial]:
        """This worker's trials. It waits for the others' too, in case one must be made up for."""
        while True:
            wait_if_terminated()
            if trial := self.retrying(self._ask):
                # Workers with one seed would all draw the same parameters.
                sampler_seed = (seed * 1_000_003 + trial.number) % 2**32
                self.study.sampler = TPESampler(seed=sampler_seed, constant_liar=True)
                give_up = partial(self.fail, trial, "interruption", "terminated")
                with self._beating(trial), at_sigterm(give_up):
                    yield trial
            elif self.is_finished():
                return
            else:
                time.sleep(self._pause)

    def is_finished(self) -> bool:
        trials = self.retrying(partial(self.study.get_trials, deepcopy=False))
        is_running = any(trial.state == TrialState.RUNNING for trial in trials)
        return sum(map(_has_ended, trials)) >= self.total and not is_running

    def in_memory(self) -> optuna.Study:
        """A copy, which needs no storage."""
        copy = optuna.create_study(study_name=self.study.study_name, direction="maximize")
        copy.add_trials(self.study.get_trials(deepcopy=False))
        return copy

    def end(self, trial: optuna.Trial, state: TrialState, value: float | None = None) -> None:
        wait_if_terminated()
        self.retrying(partial(self._end, trial, state, value))

    def fail(self, trial: optuna.Trial, kind: Literal["error", "interruption"], cause: str) -> None:
        """An error of its settings counts towards the total. An interruption is made up for."""
        with suppress(UpdateFinishedTrialError):
            self.retrying(partial(trial.set_user_attr, kind, cause))
            self.retrying(partial(self.study.tell, trial, None, TrialState.FAIL, True))

    def retrying(self, use_storage: Callable[[], Result]) -> Result:
        """Outlast a database's restart or a file server's. A repeated call must do no harm."""
        patience = GRACES_TO_RETRY * self.grace
        deadline, has_warned = time.monotonic() + patience, False
        while True:
            try:
                return use_storage()
            except STORAGE_ERRORS as error:
                self.last_outage, cause = time.monotonic(), first_line(error)
                if self.last_outage > deadline:
                    raise StorageLost(
                        f"The study's storage has failed for {patience:.0f} seconds ({cause}). "
                        "Run the same command again to go on."
                    ) from error
                if not has_warned:
                    log.warning("The study's storage failed, and is tried again: %s", cause)
                has_warned = True
                time.sleep(self._pause)

    @property
    def _pause(self) -> float:
        return min(self.grace / BEATS_PER_GRACE, 2)

    def _ask(self) -> optuna.Trial | None:
        with self.lock:
            # During an outage no worker could send its heartbeat.
            if time.monotonic() - self.last_outage > self.grace:
                self._fail_silent_trials()
            return self.study.ask() if self._has_room() else None

    def _has_room(self) -> bool:
        trials = self.study.get_trials(deepcopy=False)
        return sum(_has_ended(t) or t.state == TrialState.RUNNING for t in trials) < self.total

    def _fail_silent_trials(self) -> None:
        for trial in self.study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
            started = trial.datetime_start.timestamp() if trial.datetime_start else 0
            if time.time() - trial.user_attrs.get("heartbeat", started) > self.grace:
                with suppress(UpdateFinishedTrialError):
                    self.study.tell(trial.number, state=TrialState.FAIL, skip_if_finished=True)

    def _end(self, trial: optuna.Trial, state: TrialState, value: float | None) -> None:
        with suppress(UpdateFinishedTrialError):
            self.study.tell(trial, value, state, skip_if_finished=True)
        stored = self.study.get_trials(deepcopy=False)[trial.number]
        if value is not None and stored.state == TrialState.FAIL:
            self._keep_late_score(stored, value)

    def _keep_late_score(self, given_up: FrozenTrial, value: float) -> None:
        """Its worker was suspended or cut off. Optuna cannot reopen a trial, so it gets a copy."""
        wait_if_terminated()
        with self.lock:
            trials, number = self.study.get_trials(deepcopy=False), given_up.number
            if any(trial.user_attrs.get("copy_of") == number for trial in trials):
                return
            outcome = "The study has all its trials, so its score is left out"
            if self._has_room():
                copy = deepcopy(given_up)
                copy.state, copy.value = TrialState.COMPLETE, value
                copy.user_attrs = {"copy_of": number}
                self.study.add_trial(copy)
                outcome = "Its score is kept as a new trial"
        log.warning("Trial %d was given up for dead by another worker. %s.", number, outcome)

    @contextmanager
    def _beating(self, trial: optuna.Trial) -> Iterator[None]:
        done = threading.Event()

        def beat() -> None:
            with suppress(UpdateFinishedTrialError):
                while not done.is_set():
                    try:
                        trial.set_user_attr("heartbeat", time.time())
                    except STORAGE_ERRORS:
                        self.last_outage = time.monotonic()
                    done.wait(self.grace / BEATS_PER_GRACE)

        thread = threading.Thread(target=beat, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()


def _has_ended(trial: FrozenTrial) -> bool:
    """One that failed without an error was given up, and is made up for."""
    was_lost = trial.state == TrialState.FAIL and "error" not in trial.user_attrs
    return trial.state.is_finished() and not was_lost


def _open_storage(storage: str) -> optuna.storages.BaseStorage:
    if "://" not in storage:
        return open_journal(Path(storage))
    try:
        return optuna.storages.RDBStorage(storage, engine_kwargs={"pool_pre_ping": True})
    except Exception as error:
        cause = first_line([*causes(error)][-1] if isinstance(error, ImportError) else error)
        if isinstance(error, ImportError) and storage.startswith("postgresql://"):
            cause += ". Install its driver: pip install '.[postgres]'"
        raise InputError(f"Cannot open the study's database: {cause}") from error
