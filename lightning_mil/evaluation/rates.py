"""How well flags match the answers, of which only a sample is known."""

import numpy as np

from lightning_mil.evaluation.estimates import estimate
from lightning_mil.evaluation.intervals import Score

# Where all answers agree, Jeffreys' estimate lies this far inside Wilson's interval.
INSIDE = 0.125


def flag_rates(
    answers: np.ndarray,
    predictions: np.ndarray,
    is_flagged: np.ndarray,
    chances: np.ndarray,
    copies: np.ndarray | None = None,
) -> dict[str, Score]:
    """The ``share`` of yes among exactly these rows, and the flags' ``precision`` and ``recall``.

    The arguments are those of ``estimate``. A figure for which answers are too few is left out.
    """

    def share_among(rows: np.ndarray) -> Score | None:
        n_answered = np.count_nonzero(~np.isnan(answers[rows]))
        if n_answered == rows.sum():
            return Score(*[float(answers[rows].sum() / max(n_answered, 1))] * 3)
        if n_answered < 2:
            return None
        found = estimate(
            answers[rows],
            predictions[rows],
            chances=chances[rows],
            copies=None if copies is None else copies[rows],
            of_these=True,
        )
        return _inside(*(float(each[0]) for each in found[:3]))

    is_flagged = np.asarray(is_flagged, bool)
    share, flagged, unflagged = map(share_among, (is_flagged | True, is_flagged, ~is_flagged))
    rates = {"share": share, "precision": flagged if is_flagged.any() else None}
    if flagged and unflagged:
        found, missed = (
            np.multiply(flagged, is_flagged.sum()),
            np.multiply(unflagged, (~is_flagged).sum()),
        )
        rates["recall"] = first_of_both(found, missed)
    return {name: rate for name, rate in rates.items() if rate and len(answers)}


def _inside(value: float, low: float, high: float) -> Score:
    margin = INSIDE * (high - low)
    return Score(float(np.clip(value, low + margin, high - margin)), float(low), float(high))


def first_of_both(first: np.ndarray, second: np.ndarray) -> Score | None:
    """Its share of two independent counts, from their intervals (Donner and Zou, 2012)."""
    if not (first[0] or second[0]):
        return None
    value = first[0] / (first[0] + second[0])
    return _inside(value, _lowest_share(first, second), 1 - _lowest_share(second, first))


def _lowest_share(first: np.ndarray, second: np.ndarray) -> float:
    """The share r for which the interval of ``(1 - r) * first - r * second`` begins at 0."""
    (value, low, _), (other, _, high) = first, second
    if low <= 0:
        return 0.0
    product, spread = value * other, low * (2 * value - low)
    other_to_first = (
        product + np.sqrt(max(product**2 - spread * high * (2 * other - high), 0))
    ) / spread
    return float(1 / (1 + other_to_first))
