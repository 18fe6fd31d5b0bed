"""From labels as typed to targets."""

import itertools
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lightning_mil.data.cells import NO_NUMBER, UNCLEAR_MARK, as_number, unclear_number
from lightning_mil.errors import InputError, suggest

Target = Literal["classes", "median", "regression"]


def label_key(label: str) -> str:
    """What all spellings of one label share: ``Dem`` and ``dem``, or ``1`` and ``1.0``."""
    number = as_number(label)
    if number is not None and abs(number) < 1e15:
        return f"{number + 0.0:.15g}"
    return " ".join(unicodedata.normalize("NFC", label).casefold().split())


def is_labelled(labels: Sequence[str], numeric: bool) -> np.ndarray:
    """``NA`` and its like mean no label among numbers. Among words they may be a class."""
    keys = set(map(label_key, set(labels))) - {""}
    others = keys - NO_NUMBER
    if numeric or (len(others) > 1 and all(as_number(key) is not None for key in others)):
        keys = others
    return np.array([label_key(label) in keys for label in labels], dtype=bool)


def label_values(labels: Sequence[str]) -> np.ndarray:
    """Labels that must be numbers."""
    if (place := unclear_number(labels)) is not None:
        raise InputError(f"The score {labels[place]!r} {UNCLEAR_MARK}")
    values = np.array([as_number(label) for label in labels], dtype=float)
    if not np.isfinite(values).all():
        odd = labels[int(np.argmin(np.isfinite(values)))]
        raise InputError(f"The score {odd[:40]!r} is not a number.")
    return values


@dataclass(frozen=True)
class LabelScheme:
    """Class names, and for classes made from numbers, the edges between them.

    A value at an edge belongs to the class above. With no names the target is the number itself.
    """

    names: tuple[str, ...] = ()
    edges: tuple[float, ...] = ()

    @classmethod
    def of_classes(cls, labels: Sequence[str], notes: Counter[str]) -> "LabelScheme":
        """Sorted classes, each under its commonest spelling."""
        spellings: dict[str, list[str]] = {}
        for label, _ in sorted(Counter(labels).items(), key=lambda item: (-item[1], item[0])):
            spellings.setdefault(label_key(label), []).append(label)
        names = []
        for key in sorted(spellings, key=lambda key: (as_number(key) or 0, key)):
            names.append(spellings[key][0] if as_number(key) is None else key)
            if len(spellings[key]) > 1 or key in NO_NUMBER:
                count = sum(label in spellings[key] for label in labels)
                notes[f"bags labelled {spellings[key]}, read as the class {names[-1]!r}"] = count
        return cls(tuple(names))

    @classmethod
    def of_bins(cls, edges: Sequence[float]) -> "LabelScheme":
        if not edges or sorted(set(edges)) != list(edges):
            raise InputError(f"bins must be in rising order, not {list(edges)}.")
        between = [f"{low:g} to <{high:g}" for low, high in itertools.pairwise(edges)]
        return cls((f"<{edges[0]:g}", *between, f"{edges[-1]:g} or more"), tuple(edges))

    @classmethod
    def of_median(cls, training_values: np.ndarray) -> "LabelScheme":
        median = float(np.median(training_values))
        if median == training_values.min():
            raise InputError(
                f"The training median, {median:g}, is also the lowest score, so a split there "
                "leaves a single class. Use --data.bins or regression."
            )
        return cls(("0", "1"), (median,))

    @property
    def is_numeric(self) -> bool:
        return bool(self.edges) or not self.names

    def encode(self, labels: Sequence[str]) -> np.ndarray:
        """Class numbers, or values for regression."""
        if self.is_numeric:
            values = label_values(labels)
            return np.digitize(values, self.edges) if self.edges else values
        numbers = {label_key(name): number for number, name in enumerate(self.names)}
        for label in set(labels):
            if label_key(label) not in numbers:
                raise InputError(f"The model has no class {label!r}. {suggest(label, self.names)}")
        return np.array([numbers[label_key(label)] for label in labels], dtype=np.int64)
