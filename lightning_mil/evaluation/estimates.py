"""A mean or a regression for all rows, from answers for a random part and predictions for all.

The value is prediction-powered (Angelopoulos et al., 2023): the fit to the answers, corrected by
how much a fit to the predictions differs between all rows and the answered ones.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightning_mil.evaluation.clusters import crossed
from lightning_mil.evaluation.least_squares import LeastSquares
from lightning_mil.evaluation.margins import (
    margins_of_these,
    measured_variance,
    score_margins,
    t_margins,
)


class Estimate(NamedTuple):
    """A value and its 95% interval for each term."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray
    prediction_weight: float  # from 0 to 1: the lambda of PPI++


def estimate(
    answers: np.ndarray,
    predictions: np.ndarray | None = None,
    terms: np.ndarray | None = None,
    *,
    weights: np.ndarray | None = None,
    chances: np.ndarray | None = None,
    clusters: Sequence[np.ndarray] = (),
    copies: np.ndarray | None = None,
    left_out: np.ndarray | None = None,
    of_these: bool = False,
    is_share: bool = False,
) -> Estimate:
    """The regression of the answers on the terms, in the population that the rows are a sample of.

    Args:
        answers: NaN for a row that has none. If all are 0 or 1, their mean is a share.
        predictions: Of each row's answer, by a model that has not seen it.
        terms: ``(rows, terms)``, of full rank among the answers. By default, the mean's constant.
        weights: For how much of the population each row stands.
        chances: Each row's chance of getting an answer, if they differ. Read for answered rows.
        clusters: Columns of ids, such as people. Errors may go together where rows share one.
        copies: Rows with the same number share one answer, and so the model's error on it.
        left_out: The rows whose answer showed that they are outside the population of interest.
            Some unanswered rows are too, and the estimate is of those that are not.
        of_these: For a plain share, with probabilities as predictions: whether it is that of
            exactly these rows, had each an answer.
        is_share: Whether answers lie from 0 to 1 and are nearly all at an end, like reviewers'.
    """
    ones, answers = np.ones(len(answers)), np.asarray(answers, float)
    predictions = 0 * ones if predictions is None else np.asarray(predictions, float)
    terms = ones[:, None] if terms is None else terms
    copies = np.arange(len(answers)) if copies is None else crossed(copies)
    weights = ones if weights is None else weights
    left_out = ones == 0 if left_out is None else left_out
    is_kept = ~np.isnan(answers) & ~left_out
    is_answered = is_kept | left_out
    chances = ones if chances is None else np.where(is_answered, chances, 1)
    if not ((chances > 0) & (chances <= 1)).all():
        raise ValueError("An answered row needs a chance above 0, and of at most 1.")
    if is_kept.sum() <= terms.shape[1]:
        raise ValueError(f"{is_kept.sum()} answers are too few for {terms.shape[1]} terms.")

    kept, answered = (
        LeastSquares(terms, weights / chances, rows) for rows in (is_kept, is_answered)
    )
    everyone, unweighted = (
        LeastSquares(terms, weights, ones > 0),
        LeastSquares(terms, ones, is_kept),
    )
    # Unweighted, since a slope that followed a few heavy rows would hide their errors.
    slope = _slope(
        unweighted.residuals(answers) / is_kept[is_answered].mean(),
        LeastSquares(terms, ones, is_answered).residuals(predictions - predictions[0]),
    )
    unanswered = 1 - is_answered.mean()
    prediction_weight = float(np.clip(slope * unanswered, 0, 1))
    given, predictions = (
        predictions,
        predictions * (prediction_weight and prediction_weight / unanswered),
    )

    values = kept.coefficients(answers)
    values += everyone.coefficients(predictions) - answered.coefficients(predictions)
    errors = kept.residuals(answers - predictions)
    if of_these:
        least = np.nansum(answers) / len(answers)
        values = values.clip(least, least + unanswered)
        ends = (
            values + margins_of_these(values[0], answers, errors, given, chances, copies)[:, None]
        )
        low, high = ends.clip(least, least + unanswered)
        return Estimate(values, low, high, prediction_weight)
    parts = [(kept, answers), (answered, -predictions), (everyone, predictions)]
    parts = [(fit, fit.residuals(outcomes)) for fit, outcomes in parts]
    is_share = is_share or bool(np.isin(answers[is_kept], (0, 1)).all())
    probabilities = _probabilities(kept, answers[is_kept], (answers - errors)[is_kept])
    margins = np.zeros((2, len(values)))
    for term, influence in enumerate(kept.influence):
        whole = sum(fit.scores(term, residuals) for fit, residuals in parts)
        scores = np.c_[whole, kept.scores(term, errors)]
        variance = measured_variance(kept, unweighted, term, scores, clusters, copies)
        if is_share:
            margins[:, term] = score_margins(
                variance, kept, term, probabilities, kept.terms @ values
            )
        else:
            margins[:, term] = t_margins(variance, influence, errors[is_kept])
    least, most = _possible_values(everyone) if is_share else (-np.inf, np.inf)
    values = values.clip(least, most)
    low, high = (values + margins).clip(least, most)
    return Estimate(values, low, high, prediction_weight)


def _slope(answers: np.ndarray, predictions: np.ndarray) -> float:
    """Of residuals on residuals. 0 if the terms leave only rounding of the predictions."""
    variation = predictions @ predictions
    is_left = variation > 1e-20 * (answers @ answers) > 0
    return float(answers @ predictions / variation) if is_left else 0.0


def _probabilities(fit: LeastSquares, answers: np.ndarray, fitted: np.ndarray) -> np.ndarray:
    """The fitted values, cut to 0 and 1, and moved until each category keeps its share of yes."""
    for _ in range(50):
        fitted = fitted + fit.terms @ (fit.influence @ (answers - fitted.clip(0, 1)))
    return fitted.clip(0, 1)


def _possible_values(fit: LeastSquares) -> tuple[np.ndarray, np.ndarray]:
    """Whatever rows say yes: from 0 to 1 for a share, and from -1 to 1 for a gap."""
    least, most = fit.influence.clip(None, 0).sum(1), fit.influence.clip(0).sum(1)
    return least.round(9) + 0.0, most.round(9)  # adding 0 turns -0 into 0
