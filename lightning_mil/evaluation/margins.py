"""How far a coefficient's 95% interval reaches below and above it, also from few answers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import optimize, special

from lightning_mil.evaluation.clusters import adder, crossed, multiway, outermost
from lightning_mil.evaluation.least_squares import LeastSquares

QUANTILE = 0.975
Z = float(special.ndtri(QUANTILE))
# A variance that is measured on few rows is often too small. So it is pulled towards a model's,
# which counts for this many yes answers, or for this many degrees of freedom.
BINOMIAL_PRIOR, POOLED_PRIOR = 2.0, 3.0
# The predictions' variance counts for so many errors, and at least this share of it stands.
ERRORS_PRIOR, LEAST_EFFECT = 4.0, 0.9
ANSWERS_FOR_A_DEGREE = 3  # of freedom: most answers are as predicted, and tell little of the errors
COPIES_AGREE = 0.5
FAR = 40.0  # a shift of log-odds that leaves no doubt


@dataclass(frozen=True)
class Variance:
    """A coefficient's, from the residuals."""

    of_answers: float  # from the model's errors on the answered rows
    of_predictions: float  # the rest, which would remain if the model made no errors
    degrees: float
    is_clustered: bool


def measured_variance(
    fit: LeastSquares,
    unweighted: LeastSquares,
    term: int,
    scores: np.ndarray,
    clusters: Sequence[np.ndarray],
    copies: np.ndarray,
) -> Variance:
    """``scores`` has two columns: each row's whole score, and that of the model's error."""
    rows, columns = np.arange(len(scores)), []
    for clustering in map(crossed, clusters):
        # A cluster with a term to itself has residuals that add up to 0. Its rows count singly.
        has_term = fit.leverage(term, clustering).corrections == 0
        columns.append(np.where(has_term[clustering], -1 - rows, clustering))
    clusterings = outermost(columns) or [rows]

    def variance_by(clustering: np.ndarray) -> np.ndarray:
        sums = adder(clustering) @ scores
        return np.asarray(fit.leverage(term, clustering).corrections @ sums**2)

    total, of_answers = multiway(variance_by, clusterings, floor=1.0)
    # Copies share the error alone. Their writers were still sampled one by one.
    errors = scores[:, 1]
    of_copies = max(((adder(copies) @ errors) ** 2).sum() - errors @ errors, 0.0)
    weighted, plain = (
        min(each.leverage(term, clustering).degrees for clustering in clusterings)
        for each in (fit, unweighted)
    )
    # With a few heavy weights, Satterthwaite's degrees are too few. Kish's effective size is not.
    efficiency = (unweighted.influence[term] ** 2).sum() / (fit.influence[term] ** 2).sum()
    return Variance(
        min(of_answers, total) + of_copies,
        max(total - of_answers, 0.0),
        max(weighted, efficiency * plain),
        any(np.bincount(clustering[fit.rows]).max() > 1 for clustering in clusterings),
    )


def t_margins(variance: Variance, influence: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """For a number: a t interval that reaches further on the side of the residuals' long tail."""
    total, degrees = variance.of_answers + variance.of_predictions, variance.degrees
    if not variance.is_clustered and total:  # the predictions' part is known from many more rows
        degrees /= max(variance.of_answers / total, 0.1)
    pooled = (influence**2).sum() * np.mean(residuals**2)
    total += max(pooled - variance.of_answers, 0) * POOLED_PRIOR / (POOLED_PRIOR + degrees)
    if not total:
        return np.zeros(2)
    margin = special.stdtrit(degrees, QUANTILE) * np.sqrt(total)
    third_moment = (influence**3).sum() * np.mean(residuals**3)
    shift = (2 * Z**2 + 1) / 6 * third_moment / (pooled + variance.of_predictions or total)
    # That is the Cornish-Fisher shift. It is uncertain itself, so the near end moves by half.
    return np.array([min(shift, shift / 2) - margin, max(shift, shift / 2) + margin])


def score_margins(
    variance: Variance, fit: LeastSquares, term: int, probabilities: np.ndarray, shares: np.ndarray
) -> np.ndarray:
    """For yes or no: a score interval, which judges each end by the variance that it would have.

    Each fitted row has a probability of a yes, given its terms and its prediction, and the share
    of yes, given its terms alone. These are tilted until the score test rejects them. Without
    predictions, that gives Wilson's interval for a share, and that of Mee for a gap.
    """
    influence, direction = fit.influence[term], fit.influence_per_weight[term]
    spreads = probabilities * (1 - probabilities) + 1e-9  # so that they never are all 0
    binomial = influence**2 @ spreads
    one_yes = (influence**4).sum() / (influence**2).sum()  # the variance that a typical yes adds
    design_effect = max(
        variance.of_answers / max(binomial, one_yes / 10),
        (variance.of_answers + BINOMIAL_PRIOR * one_yes) / (binomial + BINOMIAL_PRIOR * one_yes),
    )
    shares = shares.clip(0.02, 0.98)  # predictions vary even where nobody said yes
    # Each pace makes the tilt begin with the variance of its part.
    answers_pace = design_effect * binomial / ((influence * direction) @ spreads)
    predictions_pace = variance.of_predictions / ((influence * direction) @ (shares * (1 - shares)))
    starts = np.stack([probabilities, shares])
    directions = np.outer([answers_pace, predictions_pace], direction)
    critical = special.stdtrit(variance.degrees, QUANTILE) if variance.is_clustered else Z

    def shift(tilt: float) -> float:
        return float((_tilted(starts, tilt * directions) - starts).sum(0) @ influence)

    def margin(unit: float) -> float:
        def excess(power: float) -> float:  # the squared score statistic is tilt times shift
            return float(unit * 10**power * shift(unit * 10**power) - critical**2)

        power = optimize.brentq(excess, -6, 6, xtol=1e-7) if excess(6) > 0 else 6
        return shift(unit * 10**power)

    return np.array([margin(sign / np.linalg.norm(influence)) for sign in (-1, 1)])


def margins_of_these(
    share: float,
    answers: np.ndarray,
    errors: np.ndarray,
    predictions: np.ndarray,
    chances: np.ndarray,
    copies: np.ndarray,
) -> np.ndarray:
    """For the share of yes among exactly these rows: a score interval, as in ``score_margins``.

    The variance at each end is that of the predictions, with their log-odds shifted to give that
    share. So the rare rows with a low chance count as the model expects, drawn with a yes or not.
    """
    is_answered = ~np.isnan(answers)
    weights, n_answers = 1 / chances[is_answered], is_answered.sum()
    together = copies[is_answered]
    of_copies = np.bincount(together, weights)[together] - weights
    # Less 1, since an answered row's own error is known. It is the same for the row's copies, but
    # they often would get the same answer.
    squares = weights * (weights - 1 + of_copies * (1 - COPIES_AGREE / weights) + 1e-9)
    squares /= weights.sum() ** 2
    floor = min(0.5 / n_answers, 0.1)
    logits = special.logit(predictions.clip(floor, 1 - floor))

    def share_at(shift: float) -> float:
        return float(special.expit(logits + shift).mean())

    def variances_at(shift: float) -> np.ndarray:
        probabilities = special.expit(logits[is_answered] + shift)
        return np.asarray(squares * probabilities * (1 - probabilities))

    centre = optimize.brentq(lambda s: share_at(s) - np.clip(share, 1e-9, 1 - 1e-9), -FAR, FAR)
    expected = variances_at(centre)
    prior = ERRORS_PRIOR * squares @ expected / expected.sum()
    design_effect = (squares @ errors[is_answered] ** 2 + prior) / (expected.sum() + prior)
    degrees = max(len(set(together)) / ANSWERS_FOR_A_DEGREE, 2)
    factor = special.stdtrit(degrees, QUANTILE) ** 2 * max(design_effect, LEAST_EFFECT)

    def excess(shift: float) -> float:
        return float((share_at(shift) - share) ** 2 - factor * variances_at(shift).sum())

    ends = [
        optimize.brentq(excess, centre, far, xtol=1e-4) if excess(far) > 0 > excess(centre) else far
        for far in (-FAR, FAR)
    ]
    return np.array([share_at(end) - share for end in ends])


def _tilted(probabilities: np.ndarray, tilts: np.ndarray) -> np.ndarray:
    """The p that solves ``p - probability = tilt * p * (1 - p)``, in forms that keep its digits."""
    root = np.sqrt(((1 - tilts) ** 2 + 4 * tilts * probabilities).clip(0))
    with np.errstate(all="ignore"):
        mild, steep = 2 * probabilities / (1 - tilts + root), (tilts - 1 + root) / (2 * tilts)
    return np.asarray(np.where(tilts < 1, mild, steep))
