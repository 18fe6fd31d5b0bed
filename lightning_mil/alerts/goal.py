"""What the user asks of the alerts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from scipy.special import expit, logit

from lightning_mil.errors import InputError, suggest
from lightning_mil.options import check_options
from lightning_mil.tables.cells import fold_name
from lightning_mil.tables.labels import YES_OR_NO, label_key
from lightning_mil.targets import Target, Targets

Stop = Literal["threshold", "learned"]
OPERATING_OPTIONS = ("precision", "base_rate", "false_alarms")  # a trained model takes these
ERROR_RATE = 0.2  # the chance that the true precision is lower than the bound on it


@dataclass(frozen=True)
class AlertGoal:
    """The ``--alert`` options of one harm."""

    label: str | int | None = None
    precision: float | None = None
    stop: Stop | None = None
    base_rate: float | None = None
    false_alarms: float | None = None

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> "AlertGoal":
        for name in settings.keys() - (names := vars(cls()).keys()):
            raise InputError(f"alert has no option {name!r}. {suggest(name, names)}")
        check_options(cls, settings)
        for name, most in zip(OPERATING_OPTIONS, (1, 1, 1000), strict=True):
            if (value := settings.get(name)) is not None and not 0 < value < most:
                raise InputError(f"--alert.{name} must be between 0 and {most}, not {value}.")
        if settings.get("stop") == "learned" and settings.get("false_alarms"):
            raise InputError(
                "--alert.stop has no effect: with --alert.false_alarms, only bursts alert."
            )
        return cls(**settings)

    def changed(self, settings: dict[str, Any]) -> "AlertGoal":
        """A new precision or rate of false alarms replaces both. The base rate is a fact apart."""
        asked = AlertGoal.from_settings(settings)
        for name in settings.keys() - OPERATING_OPTIONS:
            raise InputError(f"--alert.{name} has no effect: this model is already trained.")
        goal = replace(self, base_rate=asked.base_rate or self.base_rate)
        if asked.precision or asked.false_alarms:
            return replace(goal, precision=asked.precision, false_alarms=asked.false_alarms)
        return goal

    @property
    def operating_options(self) -> dict[str, float]:
        return {name: float(value) for name in OPERATING_OPTIONS if (value := getattr(self, name))}

    @property
    def has_early_test(self) -> bool:
        """A rate of false alarms must hold for a person's first texts as for any others."""
        return not self.false_alarms

    def class_in(self, target: Target) -> int:
        if not target.labels:
            raise InputError("Alerts need classes. Make them of a number with --data.bins.")
        keys = [*map(label_key, target.labels)]
        answers = [YES_OR_NO.get(key) for key in keys]
        asked_key = None if self.label is None else label_key(str(self.label))
        if asked_key in keys:
            return keys.index(asked_key)
        answer = True if asked_key is None else YES_OR_NO.get(asked_key)
        if answer is not None and answers in ([False, True], [True, False]):
            return answers.index(answer)
        raise InputError(f"--alert.label must be one of the classes {list(target.labels)}.")

    def shift(self, base_rate: float) -> float:
        """What takes log-odds from that base rate to the one that was asked for."""
        return float(logit(self.base_rate) - logit(base_rate)) if self.base_rate else 0.0

    def require_enough(self, truth: np.ndarray) -> None:
        """Before training: could a perfect model show the precision on these bags?"""
        if not self.precision:
            return
        most = expit(logit(ERROR_RATE ** (1 / truth.sum())) + self.shift(truth.mean()))
        if most < self.precision:
            shortfall = self.shortfall(most, truth.sum(), (~truth).sum())
            raise InputError(f"{shortfall} Label more people, or ask for less.")

    def shortfall(self, most: float, n_positive: int, n_others: int) -> str:
        rate = f" at a base rate of {self.base_rate:g}" if self.base_rate else ""
        return (
            f"The training data cannot support alerts with a precision of {self.precision:g}{rate}"
            f": its {n_positive:,} positive and {n_others:,} other bags support at most "
            f"{np.floor(100 * most) / 100:g}."
        )


def check_settings(settings: Mapping[str, Any]) -> None:
    """Before the harms are known."""
    named = [name for value in settings.values() if isinstance(value, Mapping) for name in value]
    for of_harm in settings_by_harm(settings, [*map(str, named)] or [""]).values():
        AlertGoal.from_settings(of_harm)


def settings_by_harm(
    settings: Mapping[str, Any], harms: Sequence[str]
) -> dict[str, dict[str, Any]]:
    """An option has one value for all harms, or is a mapping from some of them to theirs."""
    by_harm: dict[str, dict[str, Any]] = {harm: {} for harm in harms}
    for option, given in settings.items():
        values = given if isinstance(given, Mapping) else dict.fromkeys(harms, given)
        if not values:
            raise InputError(f"--alert.{option} names no harm. Give a value, or {{HARM: VALUE}}.")
        for name, value in values.items():
            harm = _harm_named(str(name), harms, option)
            if option in by_harm[harm]:
                raise InputError(f"--alert.{option} names {harm!r} twice.")
            by_harm[harm][option] = value
    return by_harm


def goals_of(settings: Mapping[str, Any] | None, targets: Targets) -> dict[str, AlertGoal]:
    """By target: each that has classes is a harm, unless ``label`` is a mapping that omits it."""
    if settings is None:
        return {}
    harms = [target.name for target in targets if target.labels] or targets.names
    if isinstance(labels := settings.get("label"), Mapping) and labels:
        harms = [_harm_named(str(name), targets.names, "label") for name in labels]
    by_harm = settings_by_harm(settings, harms)
    return {harm: AlertGoal.from_settings(of_harm) for harm, of_harm in by_harm.items()}


def _harm_named(name: str, harms: Sequence[str], option: str) -> str:
    for harm in harms:
        if fold_name(harm) == fold_name(name):
            return harm
    raise InputError(f"--alert.{option} names {name[:40]!r}, which is none of {[*harms]}.")
