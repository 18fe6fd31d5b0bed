"""Rubin's Bayesian bootstrap over groups, with a pseudo-group for what the sample lacks.

A bootstrap never draws a mistake that the sample lacks, so ten right answers would give an interval
of zero width. Therefore a pseudo-group joins the real ones: a bad one for the lower end, and a good
one for the upper. For a plain share of right answers, that is the interval of Clopper and Pearson.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from lightning_mil.evaluation.metrics import WEIGHTED
from lightning_mil.targets import Target

RESAMPLES = 1000
RESAMPLES_AT_ONCE = 100
FEW = 5000  # groups, whose weights are kept for the next interval
PSEUDO_WEIGHT = 1 / 2  # in groups
PSEUDO_WEIGHT_IN_A_GAIN = 1 / 3  # less for classes, since it acts on both models
AUROC_SHARE = 0.4  # a bag that looks like another class outranks only a part of that class
FAR = 2.5  # standard deviations between groups
# How far beyond the most extreme group a number's pseudo-group lies. Large errors are the rarer.
BEYOND, BEYOND_IF_BAD = 1.3, 1.75
WITHOUT_SPREAD = 20  # times the score: so wide that one group's interval claims nothing


class ScoredBags(NamedTuple):
    """One test of one model, or the pooled tests of a cross-validation."""

    outputs: np.ndarray  # (draws, bags, outputs)
    truth: np.ndarray
    groups: np.ndarray
    folds: np.ndarray | None = None  # if pooled, the fold that tested each bag

    def subset(self, bags: np.ndarray) -> "ScoredBags":
        folds = None if self.folds is None else self.folds[bags]
        return ScoredBags(self.outputs[:, bags], self.truth[bags], self.groups[bags], folds)

    @staticmethod
    def pooled(folds: Sequence["ScoredBags"]) -> "ScoredBags":
        """Tests of different bags, each by a model that was trained on the others."""
        numbers = np.arange(len(folds)).repeat([len(fold.truth) for fold in folds])
        return ScoredBags(
            np.concatenate([fold.outputs for fold in folds], 1),
            np.concatenate([fold.truth for fold in folds]),
            np.concatenate([fold.groups for fold in folds]),
            numbers if len(folds) > 1 else None,
        )


class Bootstrap:
    """Of a metric's mean in ``tests``, less its mean in any ``rivals`` on the same bags."""

    def __init__(
        self,
        target: Target,
        metric: str,
        tests: Sequence[ScoredBags],
        rivals: Sequence[ScoredBags] = (),
    ) -> None:
        self.target, self.metric, self.is_gain = target, metric, bool(rivals)
        # A group that several seeds test has one weight in all of them: it is still one person.
        groups = pd.Index(np.concatenate([tested.groups for tested in tests])).unique()
        self.n_groups = len(groups)
        self.tests = [
            _Sample(
                groups.get_indexer(tested.groups),
                tested.truth,
                {1: tested.outputs} | ({-1: rivals[place].outputs} if rivals else {}),
            )
            for place, tested in enumerate(tests)
        ]

    def ends(self) -> tuple[float, float]:
        """The 2.5% and 97.5% quantiles."""
        if self.n_groups < 2 and not self.target.labels:
            value = self._mean_score(np.ones((1, self.n_groups)))[0]
            reach = WITHOUT_SPREAD * max(abs(value), self.metric != "mae")
            return float(value - reach), float(value + reach)
        low, high = self._of_classes() if self.target.labels else self._of_numbers()
        return float(np.quantile(low, 0.025)), float(np.quantile(high, 0.975))

    def _mean_score(self, of_groups: np.ndarray) -> np.ndarray:
        scores = [test.score(self.metric, of_groups.take(test.groups, 1)) for test in self.tests]
        return np.asarray(np.mean(scores, 0))

    def _of_numbers(self) -> np.ndarray:
        """The pseudo-group moves the score a little further than any real group does."""
        moves = np.mean([test.moves(self.metric, self.n_groups) for test in self.tests], 0)
        far = FAR * moves.std() * stats.t.ppf(0.975, self.n_groups - 1) / stats.norm.ppf(0.975)
        bad_way = 0 if self.is_gain else 1 if self.metric == "mae" else -1
        reaches = [
            way * max((way * moves).max(), far) * (BEYOND_IF_BAD if way == bad_way else BEYOND)
            for way in (-1, 1)
        ]
        shifts = np.outer(reaches, _pseudo_weights(PSEUDO_WEIGHT, 1, RESAMPLES))
        scores = np.concatenate([*map(self._mean_score, self._group_weights())])
        if self.metric != "pearson_r":
            return np.asarray(scores + shifts)
        scores = scores.clip(-0.999999, 0.999999)  # on Fisher's scale, r has no ends to pass
        return np.asarray(np.tanh(np.arctanh(scores) + shifts / (1 - scores.mean() ** 2)))

    def _of_classes(self) -> np.ndarray:
        """Each class has a pseudo-group, whose bags are all wrong or all right."""
        weight = PSEUDO_WEIGHT_IN_A_GAIN if self.is_gain else PSEUDO_WEIGHT
        of_pseudo = _pseudo_weights(weight, self.target.n_outputs, RESAMPLES)
        sizes = [self._pseudo_sizes(test) for test in self.tests]
        scores = np.zeros((2, RESAMPLES))
        for number, of_groups in enumerate(self._group_weights()):
            chunk = slice(number * RESAMPLES_AT_ONCE, (number + 1) * RESAMPLES_AT_ONCE)
            for test, size in zip(self.tests, sizes, strict=True):
                weights = np.hstack([of_groups.take(test.groups, 1), size * of_pseudo[chunk]])
                for end, way in enumerate((-1, 1)):
                    padded = test.with_pseudo_bags(self.target, way)
                    scores[end, chunk] += padded.score(self.metric, weights) / len(self.tests)
        return scores

    def _pseudo_sizes(self, test: "_Sample") -> np.ndarray:
        """In bags, for each class: a whole group where a group's bags err together, else fewer."""
        mistakes, counts = test.mistakes(self.metric), np.bincount(test.groups)
        sizes = np.full(self.target.n_outputs, counts[test.groups].mean())
        share = AUROC_SHARE if self.metric == "auroc" else 1.0
        for label in np.unique(test.truth):
            members = pd.factorize(test.groups[test.truth == label])[0]
            centred = mistakes[test.truth == label] - mistakes[test.truth == label].mean()
            whole, totals = np.bincount(members)[members].mean(), np.bincount(members, centred)
            if len(totals) > 1:
                between = totals @ totals / (len(totals) - 1)
                # One more mistake counts as a whole group's, since few say little on clustering.
                design_effect = (len(totals) * between + whole) / (centred @ centred + 1)
                far = FAR * np.sqrt(between) / share
                sizes[label] = np.clip(max(design_effect, far), 1, whole)
        # Tests of different groups share one pseudo-group out.
        return np.asarray(share * sizes * np.count_nonzero(counts) / self.n_groups)

    def _group_weights(self) -> Iterable[np.ndarray]:
        shape = (self.n_groups, RESAMPLES, RESAMPLES_AT_ONCE)
        return _remembered(*shape) if self.n_groups < FEW else _group_weights(*shape)


class _Sample(NamedTuple):
    groups: np.ndarray  # each bag's, as a number
    truth: np.ndarray
    outputs: dict[int, np.ndarray]  # by the sign with which their score counts

    def _combined(self, measure: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
        """The mean of ``measure(outputs, truth)`` over our draws, less that over any rival's."""
        terms = (
            sign / len(draws) * measure(draw, self.truth)
            for sign, draws in self.outputs.items()
            for draw in draws
        )
        return np.asarray(sum(terms))

    def score(self, metric: str, weights: np.ndarray) -> np.ndarray:
        return self._combined(partial(WEIGHTED[metric], weights))

    def mistakes(self, metric: str) -> np.ndarray:
        return self._combined(partial(_mistakes, metric))

    def moves(self, metric: str, n_groups: int) -> np.ndarray:
        """How much each group moves a number's score."""
        return np.bincount(self.groups, self._combined(partial(derivatives, metric)), n_groups)

    def with_pseudo_bags(self, target: Target, way: int) -> "_Sample":
        """With one more bag of each class, which moves the score up (1) or down (-1)."""
        classes, outputs = np.arange(target.n_outputs), {}
        for sign, draws in self.outputs.items():
            pseudo = target.as_outputs(classes if sign == way else np.roll(classes, 1))
            outputs[sign] = np.stack([np.vstack([draw, pseudo]) for draw in draws])
        return self._replace(truth=np.concatenate([self.truth, classes]), outputs=outputs)


@lru_cache
def _pseudo_weights(mean: float, n_pseudo: int, total: int) -> np.ndarray:
    """Evenly spaced quantiles in random order, since the ends rest on their long tail."""
    weights = stats.gamma.ppf((np.arange(total) + 0.5) / total, mean) + 1e-12
    return np.random.default_rng(1).permuted(np.tile(weights[:, None], n_pseudo), axis=0)


def _group_weights(n_groups: int, total: int, at_once: int) -> Iterator[np.ndarray]:
    random = np.random.default_rng(0)
    return (random.exponential(size=(at_once, n_groups)) for _ in range(total // at_once))


@lru_cache(1)
def _remembered(*shape: int) -> list[np.ndarray]:
    return list(_group_weights(*shape))


def derivatives(metric: str, outputs: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Of a number's metric, by each bag's weight."""
    values = outputs[:, 0]
    errors, centred = values - truth, truth - truth.mean()
    if metric == "mae":
        return np.asarray((np.abs(errors) - np.abs(errors).mean()) / len(truth))
    if not np.ptp(truth) or (metric == "pearson_r" and not np.ptp(values)):
        return np.zeros(len(truth))
    if metric == "r2":
        total = centred @ centred
        return np.asarray((errors @ errors / total * centred**2 - errors**2) / total)
    x, y = (values - values.mean()) / values.std(), centred / truth.std()
    return np.asarray((x * y - np.mean(x * y) * (x**2 + y**2) / 2) / len(truth))


def _mistakes(metric: str, logits: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """From 0 to 1. For AUROC, the share of other classes' bags that outrank it in its own class."""
    if metric != "auroc":
        return np.asarray(logits.argmax(-1) != truth, float)
    shares = np.zeros(len(truth))
    for label in np.unique(truth):
        in_class = truth == label
        odds = logits[:, label] - np.logaddexp.reduce(np.delete(logits, label, 1), 1)
        above = stats.rankdata(-odds)[in_class] - stats.rankdata(-odds[in_class])
        shares[in_class] = above / max((~in_class).sum(), 1)
    return shares
