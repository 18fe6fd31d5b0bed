"""The part of a model that raises alerts on a stream."""

import hashlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

from lightning_mil.alerts import stopping
from lightning_mil.alerts.calibration import Calibration, Expected, burst_rates
from lightning_mil.alerts.goal import OPERATING_OPTIONS, AlertGoal
from lightning_mil.alerts.metrics import first_crossings
from lightning_mil.alerts.running import RunningScore, following
from lightning_mil.bags import BagSet
from lightning_mil.errors import InputError
from lightning_mil.targets import Target

EARLY_LENGTHS = 1.5  # usual lengths. A longer first test adds false alarms, and hardly any recall
NOT_CALIBRATED = (
    "This model holds no out-of-fold scores, and its false alarms grow with a stream's length. "
    "Fit it again: the new model takes over the state."
)
NO_LABELS = "--alert.precision needs labels of bags, and this model learns without any."


class StreamScores(NamedTuple):
    """Streams, as an alarm has read them."""

    evidence: np.ndarray  # (texts,)
    logits: np.ndarray  # (texts,): the running score
    delays: np.ndarray  # (bags,)


@dataclass(frozen=True)
class Alarm:
    """It alerts on a person's first texts by their log-odds, and at any time on a burst.

    The first test can be wrong only once for each person, so its threshold may be low. The second
    goes on for ever, so its limit is set for a rate of false alarms.
    """

    label: int
    running: RunningScore
    policy: np.ndarray  # gives the value of the first texts that is compared with the threshold
    threshold: float
    least_precision: float  # a lower bound
    n_early: float = np.inf  # how many texts count as the first
    burst_limit: float = np.inf
    goal: AlertGoal = field(default_factory=AlertGoal)
    calibration: Calibration | None = None
    has_labels: bool = True  # or the calibration rests on a model's own guesses of them

    @classmethod
    def fit(cls, goal: AlertGoal, target: Target, outputs: np.ndarray, train: BagSet) -> "Alarm":
        """``outputs`` are of single passages, side by side, by sources that never saw their bag."""
        truth = train.targets == (label := goal.class_in(target))
        contrasts = _contrasts(outputs, target, label)
        running = RunningScore.fit(contrasts, truth, train.in_passages.owners)
        if train.passages:  # a text counts as its strongest passage, which only a first fit tells
            strongest = train.best_passages(running.evidence(contrasts))
            running = RunningScore.fit(contrasts[strongest], truth, train.owners)
        evidence = running.evidence(contrasts)
        streams = np.split(evidence[train.best_passages(evidence)], train.offsets[1:-1])
        running = running.for_streams(streams, truth)
        n_early = min(round(EARLY_LENGTHS * running.usual_length), running.horizon)
        alarm = cls(label, running, stopping.PLAIN, np.inf, 0.0, n_early)
        if goal.stop == "learned":
            observed = np.concatenate([alarm._observed(stream) for stream in streams])
            policy = stopping.learn_to_stop(
                observed, train.offsets, truth, int(running.usual_length)
            )
            policy = stopping.in_log_odds(policy)
            alarm = replace(alarm, policy=policy, n_early=running.usual_length)
        calibration = Calibration(
            truth,
            np.array([alarm._early(stream)[1].max() for stream in streams]),
            np.array([running.bursts(stream).max() for stream in streams]),
            *burst_rates([streams[bag] for bag in np.flatnonzero(~truth)], running),
            int(train.sizes[~truth].sum()),
            _hashes(train.ids),
        )
        return replace(alarm, calibration=calibration).with_goal(
            AlertGoal.from_settings(goal.operating_options)
        )

    @classmethod
    def from_probabilities(
        cls, goal: AlertGoal, target: Target, outputs: np.ndarray, bags: BagSet, logits: np.ndarray
    ) -> "Alarm":
        """For bags without labels: it is calibrated on a draw from the model's own ``logits``."""
        drawn = (logits > np.random.default_rng(0).logistic(size=len(logits))).astype(np.int64)
        drawn[[logits.argmin(), logits.argmax()]] = 0, 1  # a calibration needs both kinds
        alarm = cls.fit(goal, target, outputs, replace(bags, targets=drawn))
        return replace(alarm, has_labels=False)

    def with_goal(self, goal: AlertGoal) -> "Alarm":
        """The same model at another operating point."""
        if self.calibration is None:
            raise InputError(f"--alert options cannot be changed. {NOT_CALIBRATED}")
        if goal.precision and not self.has_labels:
            raise InputError(NO_LABELS)
        threshold, limit = self.calibration.thresholds(goal, self.running)
        least = self.calibration.expected(goal, threshold, limit).low
        return replace(
            self, threshold=threshold, burst_limit=limit, least_precision=least, goal=goal
        )

    def with_options(self, settings: dict[str, Any]) -> "Alarm":
        return self.with_goal(self.goal.changed(settings)) if settings else self

    @property
    def expected(self) -> Expected | None:
        if self.calibration is None:
            return None
        return self.calibration.expected(self.goal, self.threshold, self.burst_limit)

    @property
    def shift(self) -> float:
        """What the stream's base rate adds to each logit."""
        return self.goal.shift(self.calibration.truth) if self.calibration else 0.0

    @property
    def alerting_score(self) -> float | None:
        """The score that raises an alert. A learned policy has none."""
        is_plain = np.array_equal(self.policy, stopping.PLAIN) or not self.goal.has_early_test
        return float(expit(self.threshold + self.shift)) if is_plain else None

    @property
    def memory(self) -> int | None:
        """How many of the latest texts the tests read, if not all."""
        return self.running.horizon if np.isfinite(self.n_early) else None

    @property
    def digest(self) -> str:
        """The same at every operating point."""
        parts = (self.running.centre, self.running.spread, self.running.weights, self.policy)
        return hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()

    def summary(self) -> str:
        """The operating point, in words."""
        if (expected := self.expected) is None:
            return NOT_CALIBRATED
        score, asked = self.alerting_score, self.goal.precision
        rule = "by a learned policy" if score is None else f"at a score of {score:.4g}"
        if not self.has_labels:
            return f"Alerts are raised {rule}. How many are right is unchecked: no bag had a label."
        wish = f"; asked for {asked:g}" if asked else ""
        precision = "the precision is unknown, since no training bag reaches that"
        if expected.precision is not None:
            precision = (
                f"expect a precision of {expected.precision:.2f} (95% interval {expected.low:.2f} "
                f"to {expected.high:.2f}{wish}) and a recall of {expected.recall:.2f}"
            )
        return (
            f"Alerts are raised {rule}. At a base rate of {100 * expected.base_rate:.3g}%, "
            f"{precision}. Of harmless people with streams like the "
            f"training bags, {expected.harmless_alerted:.1%} are alerted. Longer streams add about "
            f"{expected.false_alarms:.2g} false alarms in 1,000 harmless texts."
        )

    def evidence(self, outputs: np.ndarray, target: Target) -> np.ndarray:
        return self.running.evidence(_contrasts(outputs, target, self.label))

    def held_out_logits(self, people: Iterable[str]) -> np.ndarray:
        """Each one's highest logit, out of fold, or NaN if the alarm was not fitted to them."""
        keys, calibration = _hashes(people), self.calibration
        if calibration is None or not len(calibration.people):
            return np.full(len(keys), np.nan)
        peaks = calibration.peaks(self.goal, self.threshold, self.burst_limit) + self.shift
        return np.asarray(pd.Series(peaks).groupby(calibration.people).max().reindex(keys))

    def read(self, evidence: np.ndarray, is_whole: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """After each text of a stream: the score's logit, and whether that calls for an alert."""
        logits, alerts = self._tested(evidence, is_whole)
        return following(self.running.prior + self.shift, logits, evidence, alerts), alerts

    def read_on(
        self, earlier: np.ndarray, logit: float, evidence: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The same for more texts, from the ``logit`` so far and the last ``memory`` texts."""
        is_whole = self.memory is None or len(earlier) < self.memory
        tested = self._tested(np.append(earlier, evidence), is_whole)
        logits, alerts = (values[len(earlier) :] for values in tested)
        return following(logit, logits, evidence, alerts), alerts

    def score_streams(self, evidence: np.ndarray, bags: BagSet) -> StreamScores:
        each = map(self.read, np.split(evidence, bags.offsets[1:-1]))
        logits, alerts = map(np.concatenate, zip(*each, strict=True))
        return StreamScores(evidence, logits, first_crossings(alerts, bags.offsets, 1))

    def arrays(self) -> dict[str, Any]:
        values = asdict(self)
        parts = values.pop("running") | (values.pop("calibration") or {})
        del values["goal"]
        return dict(parts | values | self.goal.operating_options)

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "Alarm":
        values: dict[str, Any] = {k: v if v.ndim else v.item() for k, v in arrays.items()}
        running, calibration = (
            {each.name: values.pop(each.name) for each in fields(kind) if each.name in values}
            for kind in (RunningScore, Calibration)
        )
        goal = AlertGoal(**{name: values.pop(name) for name in OPERATING_OPTIONS if name in values})
        values["calibration"] = Calibration(**calibration) if calibration else None
        return cls(running=RunningScore(**running), goal=goal, **values)

    def _tested(self, evidence: np.ndarray, is_whole: bool) -> tuple[np.ndarray, np.ndarray]:
        """The higher logit of the two tests after each text, and whether either alerts."""
        logits = self.running.bursts(evidence) - self.burst_limit + self.threshold
        alerts = logits >= self.threshold
        if is_whole and self.goal.has_early_test:
            early, values = self._early(evidence)
            logits[: len(early)] = np.maximum(logits[: len(early)], early)
            alerts[: len(early)] |= values >= self.threshold
        return logits + self.shift, alerts

    def _observed(self, evidence: np.ndarray) -> np.ndarray:
        n_read = np.minimum(np.arange(len(evidence)) + 1, self.running.horizon)
        logits = self.running.logits(self.running.totals(evidence), n_read)
        return stopping.observations(logits, evidence, n_read)

    def _early(self, evidence: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The logits after a stream's first texts, and the policy's values."""
        observed = self._observed(evidence[: int(min(self.n_early, len(evidence)))])
        return observed[:, 0], observed @ self.policy


def _contrasts(outputs: np.ndarray, target: Target, label: int) -> np.ndarray:
    """``(texts, sources)``: how far each source prefers this class to the others."""
    return target.centred(outputs.reshape(len(outputs), -1, target.n_outputs))[..., label]


def _hashes(ids: Iterable[str]) -> np.ndarray:
    """A model holds no ids."""
    digests = (hashlib.blake2b(str(each).encode(), digest_size=8).digest() for each in ids)
    return np.frombuffer(b"".join(digests), np.int64)
