"""A stream's people, of whom mostly the suspected were judged, and what the others may be."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from lightning_mil.bags import BagSet
from lightning_mil.posterior import posterior_mode

UNJUDGED = -1
FEWEST_JUDGED = 10
TABLE_COUNTS_AS = 100  # of the stream's people at most, since it may be unlike them
# Priors of a person's log-odds: those of a typical person of the stream and of the table, the
# slope by the score, and what an alert adds to that, as it may have been another model's.
MEANS, DEVIATIONS = np.array([-3.0, -1.0, 1.0, 0.5]), np.array([2.0, 3.0, 0.5, 0.7])
WIDEST_GAP = 6.0  # in log-odds. Scores further from the typical one tell no more


class Masses(NamedTuple):
    """How many positive and harmless people each bag stands for, in each of several scenarios."""

    positive: np.ndarray  # (scenarios, bags)
    harmless: np.ndarray

    @classmethod
    def from_truth(cls, truth: np.ndarray) -> "Masses":
        return cls(truth[None] * 1.0, ~truth[None] * 1.0)

    @property
    def base_rates(self) -> np.ndarray:
        """In each scenario."""
        return np.asarray(self.positive.sum(1) / (self.positive + self.harmless).sum(1))


@dataclass(frozen=True)
class JudgedPeople:
    """All of a stream's people, or a sample of them, and how each came to be judged."""

    answers: np.ndarray  # 1, 0 or UNJUDGED
    was_alerted: np.ndarray
    chances: np.ndarray  # of being judged. NaN for one whom a reviewer chose
    weights: np.ndarray  # how many of the stream's people each stands for

    @property
    def is_telling(self) -> np.ndarray:
        """Who tells of the unjudged. One whom a reviewer chose may have been reported."""
        return np.asarray((self.answers != UNJUDGED) & (self.was_alerted | (self.chances > 0)))

    @property
    def are_enough(self) -> bool:
        return bool(self.is_telling.sum() >= FEWEST_JUDGED)

    def masses(self, peaks: np.ndarray, table_peaks: np.ndarray, table_truth: np.ndarray) -> Masses:
        """Of these people and then of a labelled table's, which are weighed to the same base rate.

        One who is not judged is positive by the chance that judged people with their score show.
        """
        chances = self._chances_of_yes(peaks, table_peaks, table_truth)
        positive = self.weights * np.where(self.answers == UNJUDGED, chances, self.answers)
        stream = Masses(positive, self.weights - positive)
        rates, count = stream.base_rates[:, None], min(len(table_truth), TABLE_COUNTS_AS)
        shares = [kind / max(kind.sum(), 1) for kind in (table_truth, ~table_truth)]
        return Masses(
            np.hstack([stream.positive, count * rates * shares[0]]),
            np.hstack([stream.harmless, count * (1 - rates) * shares[1]]),
        )

    def _chances_of_yes(
        self, peaks: np.ndarray, table_peaks: np.ndarray, table_truth: np.ndarray
    ) -> np.ndarray:
        """``(scenarios, people)``: a logistic regression, at the sigma points of its posterior."""
        in_table = np.arange(len(peaks) + len(table_peaks)) >= len(peaks)
        gaps = (np.append(peaks, table_peaks) - np.median(peaks)) / WIDEST_GAP
        was_alerted = np.append(self.was_alerted, np.zeros(len(table_peaks)))
        inputs = np.column_stack([~in_table, in_table, WIDEST_GAP * np.tanh(gaps), was_alerted])
        truth = np.append(self.answers == 1, table_truth)
        counts = np.append(self._counts(), np.ones(len(table_peaks)))

        def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
            logits = inputs @ values
            total = counts @ (np.logaddexp(0, logits) - truth * logits)
            return total, (counts * (expit(logits) - truth)) @ inputs

        mode = posterior_mode(loss, MEANS, DEVIATIONS)
        fitted = expit(inputs @ mode)
        curvature = (inputs.T * counts * fitted * (1 - fitted)) @ inputs + np.diag(DEVIATIONS**-2)
        steps = np.linalg.cholesky(len(mode) * np.linalg.inv(curvature)).T
        return np.asarray(expit(np.vstack([mode + steps, mode - steps]) @ inputs[~in_table].T))

    def _counts(self) -> np.ndarray:
        """Those who were drawn count by their inverse chances, which add up to their number."""
        counts, is_drawn = self.is_telling * 1.0, self.is_telling & ~self.was_alerted
        inverse = 1 / self.chances[is_drawn]
        counts[is_drawn] = len(inverse) * inverse / inverse.sum()
        return np.asarray(counts)


class Sample(NamedTuple):
    """Those people with their posts."""

    bags: BagSet
    people: JudgedPeople
    is_of_state: bool = False  # or they are a table's
