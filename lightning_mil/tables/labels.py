"""Labels as typed."""

import unicodedata
from collections.abc import Sequence

import numpy as np

from lightning_mil.errors import InputError
from lightning_mil.tables.cells import NO_NUMBER, as_number

YES_OR_NO = dict.fromkeys(("1", "true", "yes", "y"), True)
YES_OR_NO |= dict.fromkeys(("0", "false", "no", "n"), False)


def label_key(label: str) -> str:
    """What all spellings of one label share: ``Dem`` and ``dem``, or ``1`` and ``1.0``."""
    number = as_number(label)
    if number is not None and abs(number) < 1e15:
        return f"{number + 0.0:.15g}"
    return " ".join(unicodedata.normalize("NFKC", label).casefold().split())


def is_labelled(labels: Sequence[str], numeric: bool) -> np.ndarray:
    """``NA`` and its like mean no label among numbers. Among words they may be a class."""
    keys = set(map(label_key, set(labels))) - {""}
    others = keys - NO_NUMBER
    if numeric or (len(others) > 1 and all(as_number(key) is not None for key in others)):
        keys = others
    return np.array([label_key(label) in keys for label in labels], dtype=bool)


def label_values(labels: Sequence[str]) -> np.ndarray:
    """Labels that must be numbers."""
    values = np.array([as_number(label) for label in labels], dtype=float)
    if not np.isfinite(values).all():
        odd = labels[int(np.argmin(np.isfinite(values)))]
        raise InputError(f"The score {odd[:40]!r} is not a number.")
    return values
