"""How each column of labels is to be read: as classes or numbers, and what is kept or merged."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from lightning_mil.errors import InputError, suggest
from lightning_mil.tables.cells import NO_NUMBER, fold_name
from lightning_mil.tables.declared import keys_of
from lightning_mil.tables.labels import label_key
from lightning_mil.tables.notices import listed

TargetKind = Literal["classes", "median", "regression"]
OUR_COLUMNS = ("bag", "group", "n texts", "n bags")


@dataclass(frozen=True)
class Outcome:
    """A column of labels, and the settings that hold for it."""

    name: str
    kind: TargetKind = "classes"
    bins: list[float] | None = None
    classes: list[Any] | dict[Any, Any] | None = None

    @property
    def is_numeric(self) -> bool:
        return bool(self.bins) or self.kind != "classes"

    @property
    def order(self) -> list[str]:
        """The classes, if the user has listed them."""
        return self.named if isinstance(self.classes, list) else []

    @property
    def named(self) -> list[str]:
        """The labels of which ``classes`` says what becomes of them."""
        return [key for name in self._names for key in _keys(name)]

    @property
    def _names(self) -> list[Any]:
        if not isinstance(self.classes, dict):
            return list(self.classes or [])
        merged = (old if isinstance(old, list) else [key] for key, old in self.classes.items())
        return [name for names in merged for name in names]

    def recoded(self, labels: Sequence[str], notes: Counter[str]) -> list[str]:
        """The labels under ``classes``. An empty one is left out."""
        if not self.classes:
            return list(labels)
        counts = Counter(label for label in labels if label)
        new = self._by_list(counts) if isinstance(self.classes, list) else self._by_map(counts)
        for label, count in counts.items():
            if label_key(new[label]) != label_key(label):
                what = f"read as {new[label]!r}" if new[label] else "left out"
                notes[f"bags whose {self.name} is {label!r}, {what}"] = count
        return [new.get(label, "") for label in labels]

    def require_listed(self, labels: Sequence[str]) -> None:
        """A misspelt class would otherwise be left out in silence."""
        found = set(map(label_key, set(labels)))
        for name in [] if self.is_numeric else self._names:
            if not found.intersection(_keys(name)):
                raise InputError(
                    f"--data.classes names {name!r}, which no bag's {self.name} is. "
                    + suggest(str(name), sorted(set(labels) - {""}))
                )

    def _by_list(self, counts: Counter[str]) -> dict[str, str]:
        places = {key: n for n, name in enumerate(self.classes or [], 1) for key in _keys(name)}
        if not self.is_numeric:
            return {label: label if label_key(label) in places else "" for label in counts}
        if odd := [label for label in counts if label_key(label) not in {*places, *NO_NUMBER}]:
            raise InputError(
                f"The scale of {self.name} in --data.classes lacks {listed(odd)}. Add that in its "
                "place or, if it means no answer, name it in --data.missing."
            )
        return {label: str(places.get(label_key(label), "")) for label in counts}

    def _by_map(self, counts: Counter[str]) -> dict[str, str]:
        assert isinstance(self.classes, dict)
        found, becomes = set(map(label_key, counts)), dict[str, str]()
        for left, right in self.classes.items():
            olds, new = (right, left) if isinstance(right, list) else ([left], right)
            spelt = next((key for key in _keys(new) if key in found), None)
            for old in olds:
                name = spelt if isinstance(new, bool) and spelt else new
                becomes |= dict.fromkeys(_keys(old), "" if name is None else str(name))
        return {label: becomes.get(label_key(label), label) for label in counts}


def _keys(name: Any) -> tuple[str, ...]:
    if isinstance(name, list | dict):
        raise InputError(
            f"--data.classes holds {name}. Give a list, such as [low, high], or a mapping, such "
            "as {other: null, Dem: D}."
        )
    return keys_of(name)


def outcomes_of(names: Sequence[str], target: Any, bins: Any, classes: Any) -> list[Outcome]:
    """Each setting holds for all labels, or is a mapping from their names."""
    folded = [fold_name(name) for name in names]
    classes = list(classes) if isinstance(classes, tuple) else classes
    if len(set(folded)) < len(names):
        raise InputError(f"--data.label names a column twice: {list(names)}.")
    if len(names) > 1 and (taken := [n for n in names if fold_name(n) in OUR_COLUMNS]):
        raise InputError(f"The predictions have a column {taken[0]!r}. Rename that label's.")

    def each(option: str, value: Any, by_name: bool) -> list[Any]:
        if not by_name:
            return [value] * len(names)
        for name in value:
            if fold_name(name) not in folded:
                hint = suggest(str(name), names)
                raise InputError(f"--data.{option} names {name!r}, which is no label. {hint}")
        return [*map({fold_name(name): setting for name, setting in value.items()}.get, folded)]

    are_named = isinstance(classes, dict) and (
        len(names) > 1
        or any(fold_name(k) in folded and isinstance(v, list | dict) for k, v in classes.items())
    )
    settings: tuple[list[Any], ...] = (
        [kind or "classes" for kind in each("target", target, isinstance(target, dict))],
        each("bins", bins, isinstance(bins, dict)),
        each("classes", classes, are_named),
    )
    outcomes = [Outcome(*fields) for fields in zip(names, *settings, strict=True)]
    for outcome in outcomes:
        if outcome.bins and outcome.kind != "classes":
            raise InputError(f"bins make classes, so they cannot go with target {outcome.kind!r}.")
        if not isinstance(outcome.classes, list | dict | None):
            raise InputError(f"--data.classes needs a list or a mapping for {outcome.name!r}.")
    return outcomes
