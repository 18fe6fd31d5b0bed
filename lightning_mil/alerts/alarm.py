"""The part of a model that raises alerts on a stream."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field, fields, replace
from math import ceil
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from lightning_mil.alerts import stopping
from lightning_mil.alerts.calibration import Calibration, Expected, burst_rates
from lightning_mil.alerts.goal import OPERATING_OPTIONS, AlertGoal
from lightning_mil.alerts.metrics import auroc_of, first_crossings
from lightning_mil.alerts.running import RunningScore, following
from lightning_mil.alerts.sample import FEWEST_JUDGED, JudgedPeople, Sample
from lightning_mil.bags import BagSet
from lightning_mil.errors import InputError
from lightning_mil.targets import Target

OfBags = Callable[[BagSet], np.ndarray]  # the sources' outputs on each passage alone, out of fold
FADING_LENGTHS = 1.0  # usual lengths. A longer first test adds false alarms, and hardly any recall
NOT_CALIBRATED = (
    "This model holds no out-of-fold scores, and its false alarms grow with a stream's length. "
    "Fit it again: the new model takes over the state."
)
NO_LABELS = (
    f"--alert.precision needs labels of bags, or {FEWEST_JUDGED} or more judged people who were "
    "alerted or drawn at random. Judge more, and give their state in --data.state."
)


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
    n_fading: float = 0  # over the last so many of those, the first test's odds fade to nothing
    burst_limit: float = np.inf
    goal: AlertGoal = field(default_factory=AlertGoal)
    calibration: Calibration | None = None
    has_labels: bool = True  # or the calibration rests on a model's own guesses of them
    text_auroc: np.ndarray = field(default_factory=lambda: np.zeros(0))  # as ``auroc_of`` gives it
    has_read_state: bool = False  # whether its model was fitted with ``--data.state``

    @classmethod
    def fit(
        cls,
        goal: AlertGoal,
        target: Target,
        outputs: np.ndarray,
        train: BagSet,
        guesses: np.ndarray | None = None,
    ) -> "Alarm":
        """At the default operating point. ``with_goal`` sets another.

        ``outputs`` are of single passages, side by side, by sources that never saw their bag.
        For bags without labels, ``guesses`` has the model's own probability of each.
        """
        label, has_labels = goal.class_in(target), guesses is None
        truth = train.targets == label if guesses is None else _drawn(guesses)
        chances = truth * 1.0 if guesses is None else guesses
        contrasts = _contrasts(outputs, target, label)
        running = RunningScore.fit(contrasts, chances, train.in_passages.owners)
        if train.passages:  # a text counts as its strongest passage, which only a first fit tells
            strongest = train.best_passages(running.evidence(contrasts))
            running = RunningScore.fit(contrasts[strongest], chances, train.owners)
        evidence, n_passages = running.evidence(contrasts), np.diff(train.passage_offsets)
        is_harmless = ~truth[train.owners]
        of_harmless = evidence[is_harmless.repeat(n_passages)], n_passages[is_harmless]
        running = running.for_passages(*of_harmless)
        streams = np.split(running.of_texts(evidence, n_passages), train.offsets[1:-1])
        running = running.for_streams(streams, truth)
        n_usual, n_fading = running.usual_length, FADING_LENGTHS * running.usual_length
        alarm = cls(label, running, stopping.PLAIN, np.inf, 0.0, n_usual + n_fading, n_fading)
        if goal.stop == "learned":
            observed = np.concatenate([alarm._observed(stream) for stream in streams])
            policy = stopping.learn_to_stop(observed, train.offsets, truth, round(n_usual))
            alarm = replace(alarm, policy=stopping.in_log_odds(policy))
        calibration = Calibration(
            truth,
            *alarm._peaks(streams),
            *burst_rates([streams[bag] for bag in np.flatnonzero(~truth)], running),
            int(train.sizes[~truth].sum()),
            _hashes(train.ids),
        )
        if not has_labels:
            calibration = replace(calibration, positive=chances[None], harmless=1 - chances[None])
        return replace(alarm, calibration=calibration, has_labels=has_labels).with_goal(AlertGoal())

    def calibrated_on(
        self, streams: list[np.ndarray], people: JudgedPeople, ids: Iterable[str] | None = None
    ) -> "Alarm":
        """With the base rate and the precision of a stream, from each of its people's evidence."""
        if (before := self.calibration) is None:
            raise InputError(NOT_CALIBRATED)
        if not people.are_enough:
            raise InputError(NO_LABELS)
        hashes = np.zeros(len(streams), np.int64) if ids is None else _hashes(ids)
        early, bursts = self._peaks(streams)
        is_of_table = self.has_labels and not before.is_of_stream
        kept = np.flatnonzero(~np.isin(before.people, hashes) & is_of_table)
        of_stream = replace(
            before,
            truth=np.append(people.answers == 1, before.truth[kept]),
            early_peaks=np.append(early, before.early_peaks[kept]),
            burst_peaks=np.append(bursts, before.burst_peaks[kept]),
            people=np.append(hashes, before.people[kept]),
        )
        peaks = of_stream.peaks(AlertGoal(), self.threshold, self.burst_limit)
        masses = people.masses(peaks[: len(streams)], peaks[len(streams) :], before.truth[kept])
        of_stream = replace(of_stream, positive=masses.positive, harmless=masses.harmless)
        return replace(self, calibration=of_stream, has_labels=True).with_goal(self.goal)

    def for_use(
        self, goal: AlertGoal, target: Target, sample: Sample | None, outputs: OfBags
    ) -> "Alarm":
        """At the goal's operating point, on a ``sample`` of the stream if enough are judged."""
        alarm = replace(self, has_read_state=bool(sample and sample.is_of_state))
        if sample and sample.people.are_enough:
            evidence = self.text_evidence(outputs(sample.bags), target, sample.bags)
            streams = np.split(evidence, sample.bags.offsets[1:-1])
            alarm = alarm.calibrated_on(streams, sample.people, sample.bags.ids)
        return alarm.with_goal(AlertGoal.from_settings(goal.operating_options))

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
        if self.calibration is None or not self.has_labels:
            return None
        return self.calibration.expected(self.goal, self.threshold, self.burst_limit)

    @property
    def held_out_auroc(self) -> tuple[float, int, int] | None:
        """Of the people known to be positive against all others or, without labels, of texts."""
        if self.calibration and self.has_labels:
            peaks = self.calibration.peaks(self.goal, self.threshold, self.burst_limit)
            return auroc_of(peaks, self.calibration.truth)
        if not len(self.text_auroc):
            return None
        auroc, n_yes, n_no = self.text_auroc.tolist()
        return auroc, int(n_yes), int(n_no)

    @property
    def shift(self) -> float:
        """What the stream's base rate adds to each logit."""
        if self.calibration is None:
            return 0.0
        return float(logit(self.goal.base_rate or self.calibration.base_rate)) - self.running.prior

    @property
    def alerting_score(self) -> float | None:
        """The score that raises an alert. A learned policy has none."""
        is_plain = np.array_equal(self.policy, stopping.PLAIN) or not self.goal.has_early_test
        return float(expit(self.threshold + self.shift)) if is_plain else None

    @property
    def memory(self) -> int | None:
        """How many of the latest texts the tests read, if not all."""
        return ceil(max(self.running.horizon, self.n_early)) if self.n_early < np.inf else None

    @property
    def digest(self) -> str:
        """The same at every operating point."""
        parts = (self.running.centre, self.running.spread, self.running.weights, self.policy)
        return hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()

    def summary(self) -> str:
        """The operating point, in words."""
        if self.calibration is None:
            return NOT_CALIBRATED
        score, asked = self.alerting_score, self.goal.precision
        rule = "by a learned policy" if score is None else f"at a score of {score:.4g}"
        if (expected := self.expected) is None:
            return f"Alerts are raised {rule}. No precision is promised: too few people are judged."
        people = (
            "the stream's people" if self.calibration.is_of_stream else "the people in training"
        )
        wish = f"; asked for {asked:g}" if asked else ""
        precision = f"the precision is unknown, since none of {people} reaches that"
        if expected.precision is not None:
            precision = (
                f"expect a precision of {expected.precision:.2f} (95% interval {expected.low:.2f} "
                f"to {expected.high:.2f}{wish}) and a recall of {expected.recall:.2f}"
            )
        return (
            f"Alerts are raised {rule}. At a base rate of {100 * expected.base_rate:.3g}%, "
            f"{precision}. Of harmless people who write like {people}, "
            f"{expected.harmless_alerted:.1%} are alerted. Longer streams add about "
            f"{expected.false_alarms:.2g} false alarms in 1,000 harmless texts."
        )

    def evidence(self, outputs: np.ndarray, target: Target) -> np.ndarray:
        return self.running.evidence(_contrasts(outputs, target, self.label))

    def text_evidence(self, outputs: np.ndarray, target: Target, bags: BagSet) -> np.ndarray:
        """From the outputs on single passages."""
        return self.running.of_texts(self.evidence(outputs, target), np.diff(bags.passage_offsets))

    def held_out_logits(self, people: Iterable[str]) -> np.ndarray:
        """Each one's highest logit, out of fold, or NaN if the alarm was not fitted to them."""
        keys, calibration = _hashes(people), self.calibration
        if calibration is None or not len(calibration.people):
            return np.full(len(keys), np.nan)
        peaks = calibration.peaks(self.goal, self.threshold, self.burst_limit) + self.shift
        return np.asarray(pd.Series(peaks).groupby(calibration.people).max().reindex(keys))

    def read(self, evidence: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """After each text of a stream: the score's logit, and whether that calls for an alert."""
        logits, alerts = self._tested(evidence, is_whole=True)
        return following(self.running.prior + self.shift, logits, evidence, alerts), alerts

    def read_on(
        self, earlier: np.ndarray, last_logit: float, evidence: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The same for more texts, from the logit so far and the last ``memory`` texts."""
        is_whole = self.memory is None or len(earlier) < self.memory
        tested = self._tested(np.append(earlier, evidence), is_whole)
        logits, alerts = (values[len(earlier) :] for values in tested)
        return following(last_logit, logits, evidence, alerts), alerts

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

    def _peaks(self, streams: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Each stream's highest value in the first test, and its highest burst."""
        early = np.array([self._early(stream)[1].max() for stream in streams])
        return early, np.array([self.running.bursts(stream).max() for stream in streams])

    def _observed(self, evidence: np.ndarray) -> np.ndarray:
        n_read = np.minimum(np.arange(len(evidence)) + 1, self.running.horizon)
        logits = self.running.logits(self.running.totals(evidence), n_read)
        return stopping.observations(logits, evidence, n_read.clip(max=self.running.usual_length))

    def _early(self, evidence: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The logits after a stream's first texts, and the policy's values."""
        observed = self._observed(evidence[: ceil(min(self.n_early, len(evidence)))])
        n_left = self.n_early - np.arange(len(observed))
        fading = np.log(np.minimum(n_left / (self.n_fading + 1), 1))
        return observed[:, 0] + fading, observed @ self.policy + fading


def _contrasts(outputs: np.ndarray, target: Target, label: int) -> np.ndarray:
    """``(texts, sources)``: how far each source prefers this class to the others."""
    return target.centred(outputs.reshape(len(outputs), -1, target.n_outputs))[..., label]


def _drawn(chances: np.ndarray) -> np.ndarray:
    truth = chances > np.random.default_rng(0).random(len(chances))
    truth[[chances.argmin(), chances.argmax()]] = False, True  # a calibration needs both kinds
    return np.asarray(truth)


def _hashes(ids: Iterable[str]) -> np.ndarray:
    """A model holds no ids."""
    digests = (hashlib.blake2b(str(each).encode(), digest_size=8).digest() for each in ids)
    return np.frombuffer(b"".join(digests), np.int64)
