"""The part of a model that raises alerts on a stream."""

import warnings
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np

from lightning_mil.alerts import stopping
from lightning_mil.alerts.running import RunningScore
from lightning_mil.bags import BagSet
from lightning_mil.errors import InputError, ModelWarning, suggest
from lightning_mil.evaluation.alerts import first_crossings
from lightning_mil.io.labels import YES_OR_NO, label_key
from lightning_mil.options import check_options
from lightning_mil.targets import Target

Stop = Literal["threshold", "learned"]


@dataclass(frozen=True)
class AlertGoal:
    """What the user asks of the alerts."""

    label: str | int | None = None
    precision: float | None = None
    stop: Stop | None = None

    @classmethod
    def of(cls, settings: dict[str, Any]) -> "AlertGoal":
        for name in settings.keys() - (names := vars(cls()).keys()):
            raise InputError(f"alert has no option {name!r}. {suggest(name, names)}")
        goal = cls(**settings)
        check_options(cls, settings)
        if goal.precision is not None and not 0 < goal.precision < 1:
            raise InputError(f"--alert.precision must be between 0 and 1, not {goal.precision}.")
        return goal

    def class_in(self, target: Target) -> int:
        if not target.labels:
            raise InputError("Alerts need classes. Make them of a number with --data.bins.")
        keys = [*map(label_key, target.labels)]
        answers = [YES_OR_NO.get(key) for key in keys]
        wanted = None if self.label is None else label_key(str(self.label))
        if wanted in keys:
            return keys.index(wanted)
        if (answer := True if wanted is None else YES_OR_NO.get(wanted)) is not None and (
            answers in ([False, True], [True, False])
        ):
            return answers.index(answer)
        raise InputError(f"--alert.label must be one of the classes {list(target.labels)}.")


class StreamScores(NamedTuple):
    """Streams, as an alarm has read them."""

    evidence: np.ndarray  # (texts,)
    logits: np.ndarray  # (texts,): the running score
    delays: np.ndarray  # (bags,)


@dataclass(frozen=True)
class Alarm:
    """It alerts when the policy's value first reaches the threshold."""

    label: int
    running: RunningScore
    policy: np.ndarray
    threshold: float
    least_precision: float  # a lower bound, if one was asked for

    @classmethod
    def fit(cls, goal: AlertGoal, target: Target, outputs: np.ndarray, train: BagSet) -> "Alarm":
        """``outputs`` are of single texts, side by side, by sources that never saw their bag."""
        truth = train.targets == (label := goal.class_in(target))
        running = RunningScore.fit(_contrasts(outputs, target, label), train, truth)
        alarm = cls(label, running, stopping.PLAIN, np.inf, 0.0)
        evidence, logits, _ = alarm.score_streams(alarm.evidence(outputs, target), train)
        observed, policy = alarm.observations(logits, evidence, train.places + 1), stopping.PLAIN
        # The policy learns for the best latency-F1. Held to a precision, it gains nothing.
        if goal.stop == "learned" or (goal.stop is None and goal.precision is None):
            policy = stopping.learn_to_stop(observed, train, truth, running.horizon)
        if goal.precision is None:
            return cls(
                label,
                running,
                policy,
                stopping.best_threshold(observed @ policy, train, truth)[0],
                0.0,
            )
        threshold, bound = stopping.threshold_for(goal.precision, observed @ policy, train, truth)
        alarm = cls(label, running, policy, threshold, bound)
        if shortfall := alarm.shortfall(goal):
            warnings.warn(shortfall, ModelWarning, stacklevel=2)
        return alarm

    def shortfall(self, goal: AlertGoal) -> str | None:
        if goal.precision is None or self.least_precision >= goal.precision:
            return None
        most = np.floor(100 * self.least_precision) / 100
        return (
            f"The training data cannot support alerts at a precision of {goal.precision:g}. The "
            f"threshold is set for the most that it can, {most:g}."
        )

    def evidence(self, outputs: np.ndarray, target: Target) -> np.ndarray:
        return self.running.evidence(_contrasts(outputs, target, self.label))

    def observations(self, logits: np.ndarray, evidence: np.ndarray, n_read: np.ndarray) -> Any:
        return stopping.observations(logits, evidence, np.minimum(n_read, self.running.horizon))

    def values(self, logits: np.ndarray, evidence: np.ndarray, n_read: np.ndarray) -> np.ndarray:
        return np.asarray((self.observations(logits, evidence, n_read) * self.policy).sum(1))

    def score_streams(self, evidence: np.ndarray, bags: BagSet) -> StreamScores:
        totals = [self.running.totals(evidence[a:b]) for a, b in pairwise(bags.offsets)]
        logits = self.running.logits(np.concatenate(totals), n_read := bags.places + 1)
        values = self.values(logits, evidence, n_read)
        return StreamScores(evidence, logits, first_crossings(values, bags.offsets, self.threshold))

    def arrays(self) -> dict[str, Any]:
        own = asdict(self)
        return dict(own.pop("running")) | own

    @classmethod
    def of(cls, arrays: dict[str, np.ndarray]) -> "Alarm":
        own: dict[str, Any] = {k: v if v.ndim else v.item() for k, v in arrays.items()}
        running = RunningScore(*map(own.pop, ("centre", "spread", "weights", "horizon")))
        return cls(running=running, **own)


def _contrasts(outputs: np.ndarray, target: Target, label: int) -> np.ndarray:
    """``(texts, sources)``: how far each source prefers this class to the others."""
    return target.centred(outputs.reshape(len(outputs), -1, target.n_outputs))[..., label]
