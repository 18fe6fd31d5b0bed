"""A regression on codes' shares, from the model's predictions and a sample of verdicts.

Least squares needs the mean product of each two variables. The sample estimates those without
bias, whatever the model's errors, as in design-based supervised learning (Egami et al., 2023).
A product of two shares is a sum over a bag's pairs of texts, so it needs pairs that were judged.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy import linalg, special

from lightning_mil.evaluation.clusters import adder, crossed
from lightning_mil.evaluation.estimates import estimate
from lightning_mil.evaluation.margins import QUANTILE, Z
from lightning_mil.verdicts.sample import Sample

TINY = 1e-150  # in place of a divisor of 0


class CodedTexts(NamedTuple):
    """One code. Each array has a value for each text."""

    answers: np.ndarray  # the share of yes among the people who judged it, or NaN
    predictions: np.ndarray
    weights: np.ndarray  # for how many texts its answer stands: 0 unless it was drawn
    is_covered: np.ndarray  # whether the draws could have given it
    scores: np.ndarray  # the best guess: its answer, or else the model's probability

    @classmethod
    def from_sample(cls, sample: Sample, scores: np.ndarray) -> "CodedTexts":
        weights = np.where(np.isnan(sample.answers), 0, 1 / sample.chances)
        return cls(sample.answers, sample.predictions, weights, sample.is_covered, scores)

    def subset(self, texts: np.ndarray) -> "CodedTexts":
        return CodedTexts(*(values[texts] for values in self))

    def calibrated(self) -> "CodedTexts":
        """The smaller the errors, the less their products vary."""
        line = np.c_[np.ones(len(self.answers)), self.predictions]
        drawn, roots = self.weights > 0, np.sqrt(self.weights[self.weights > 0])
        fit = linalg.lstsq(roots[:, None] * line[drawn], roots * self.answers[drawn], 1e-6)[0]
        return self._replace(predictions=(line @ fit).clip(0, 1))

    @property
    def errors(self) -> np.ndarray:
        return np.asarray(np.nan_to_num(self.answers - self.predictions))


class Shares(NamedTuple):
    """For each bag: the constant 1, and then each code's share."""

    predicted: np.ndarray  # (bags, 1 + codes)
    corrected: np.ndarray  # the same without bias, and far too noisy to be used alone
    products: np.ndarray  # (bags, 1 + codes, 1 + codes), without bias

    @classmethod
    def from_texts(
        cls, codes: Sequence[CodedTexts], owners: np.ndarray, originals: np.ndarray
    ) -> "Shares":
        """``owners`` has each text's bag. Texts with one of the ``originals`` share an answer."""
        codes, ones = [code.calibrated() for code in codes], np.ones(len(owners))
        add, sizes = adder(owners), np.bincount(owners)[:, None]
        predicted = add @ np.column_stack([ones, *(code.predictions for code in codes)]) / sizes
        errors = np.column_stack([0 * ones, *(code.weights * code.errors for code in codes)])
        corrected = predicted + add @ errors / sizes
        products = corrected[:, :, None] * corrected[:, None, :]
        # A text times itself was drawn once, so its weight must count once and not squared.
        n_copies = np.bincount(same := crossed(owners, originals))[same]
        for (row, first), (column, second) in product(enumerate(codes, 1), repeat=2):
            excess = first.weights * second.weights - _weights_of_both(first, second)
            excess *= n_copies * first.errors * second.errors
            products[:, row, column] -= add @ excess / sizes[:, 0] ** 2
        return cls(predicted, corrected, products)


def _weights_of_both(first: CodedTexts, second: CodedTexts) -> np.ndarray:
    """Those of the code that was asked less often, for the texts that have both answers."""
    weights = min(first.weights, second.weights, key=lambda w: (np.count_nonzero(w), w.sum()))
    of_both = weights * ~np.isnan(first.answers + second.answers)
    return np.asarray(of_both * weights.sum() / of_both.sum())


def regression_on_shares(
    shares: Shares, multiples: np.ndarray, weights: np.ndarray, clusters: Sequence[np.ndarray]
) -> np.ndarray:
    """``(3, terms)``: the coefficients, and the ends of their 95% intervals.

    ``multiples`` is ``(bags, 1 + codes, variables)``: a variable is a known number plus a known
    multiple of each share. The last variable is the outcome, and the others are the terms.
    """
    weights = weights / weights.sum()
    units = np.sqrt(weights @ _variables(shares.predicted, multiples) ** 2).clip(TINY)
    multiples, roots = multiples / units, np.sqrt(weights)[:, None]
    by_share, corrected = shares.products @ multiples, _variables(shares.corrected, multiples)
    moments = np.tensordot(weights[:, None, None] * multiples, by_share, ((0, 1), (0, 1)))
    # A variable varies at least as much as the part of it that the predictions explain.
    basis = linalg.orth(
        roots * np.c_[multiples[:, 0], _variables(shares.predicted, multiples)], 1e-9
    )
    loadings = basis.T @ (roots * corrected)
    variances, directions = linalg.eigh(moments - loadings.T @ loadings)
    moments = loadings.T @ loadings + directions * variances.clip(0) @ directions.T
    inverse = linalg.pinvh(moments[:-1, :-1])
    values, margins = inverse @ moments[:-1, -1], []
    for term, row in enumerate(inverse):
        # What the other terms leave of this one. The coefficient's error is that times the
        # residual, over that squared.
        alone, residual = np.append(row, 0) / np.sqrt(row[term]), np.append(-values, 1)
        top, bottom = (((multiples @ alone) * (by_share @ x)).sum(1) for x in (residual, alone))
        explained = basis @ (loadings @ alone) / roots[:, 0] * (corrected @ alone)
        scaled = _ratio_margins(top, bottom, explained, weights, clusters)
        margins.append(np.sqrt(row[term]) * scaled)
    return np.asarray(np.vstack([values, values + np.transpose(margins)]) * units[-1] / units[:-1])


def _variables(shares: np.ndarray, multiples: np.ndarray) -> np.ndarray:
    return np.asarray(np.einsum("bc,bcv->bv", shares, multiples))


def _ratio_margins(
    numerators: np.ndarray,
    denominators: np.ndarray,
    explained: np.ndarray,
    weights: np.ndarray,
    clusters: Sequence[np.ndarray],
) -> np.ndarray:
    """Of a ratio of two means that were estimated as 0 and 1, after Donner and Zou (2012)."""
    add = adder(crossed(clusters[0]))
    first, second = (
        add @ (weights * (each - weights @ each)) for each in (numerators, denominators)
    )
    slope = first @ second / max(second @ second, TINY)  # without it, their errors are unrelated
    top, bottom, known = (
        estimate(values, weights=weights, clusters=clusters)
        for values in (numerators - slope * denominators, denominators, explained)
    )
    margin = (top.high - top.low)[0] / 2  # a few heavy answers make its skew, which tells nothing
    # The fewer people make up its variance, the less sure that is (Satterthwaite, 1946).
    squares = (first - slope * second) ** 2 + TINY
    margin *= special.stdtrit(2 * squares.sum() ** 2 / (squares @ squares), QUANTILE) / Z
    least = max(known.low[0], 0) ** 2 / max(known.value[0], TINY)  # by Cauchy and Schwarz
    below = max(min((bottom.value - bottom.low)[0], 1 - least), 0)
    # On a log scale, since a sample of few pairs often lacks those in which both say yes.
    above = np.expm1(min((bottom.high - bottom.value)[0], 10))
    ends = _lower_end(-slope, margin, below, above), -_lower_end(slope, margin, below, above)
    return np.asarray(slope + np.array(ends))


def _lower_end(ratio: float, margin: float, below: float, above: float) -> float:
    """From the numerator's lower margin, and both margins of the denominator."""
    if ratio > margin:
        squares = ratio**2 - margin**2
        return float(squares / (ratio + np.sqrt(margin**2 + above**2 * squares)))
    if below >= 1:
        return -np.inf
    room = 1 - below**2
    return float((ratio - np.sqrt(room * margin**2 + (below * ratio) ** 2)) / room)
