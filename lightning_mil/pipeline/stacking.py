"""Learning how far to trust each of a few models, from bags that they were not trained on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

MIXING = 0.3  # logits that one deviation of another class's evidence is expected to be worth


class Belief(NamedTuple):
    """A Gaussian prior on a weight. It keeps a small validation set from deciding too much."""

    mean: float
    deviation: float


@dataclass(frozen=True)
class Likelihood:
    """How well evidence, added to a resting output, explains the targets."""

    resting: np.ndarray  # log class shares, or the mean target
    unit: float  # the size of a typical output: 1 for logits, or the targets' deviation

    @classmethod
    def of(cls, train_targets: np.ndarray, n_classes: int) -> "Likelihood":
        if n_classes:
            return cls(np.log(np.bincount(train_targets) / len(train_targets)), 1.0)
        return cls(np.array([train_targets.mean()]), float(train_targets.std()) or 1.0)

    def loss(self, evidence: np.ndarray, targets: np.ndarray, doubt: float = 0.0) -> float:
        """Minus the log-likelihood of the targets, each of which is wrong by chance ``doubt``."""
        outputs, n_classes = self.resting + evidence, len(self.resting)
        if n_classes == 1:
            errors = (outputs[:, 0] - targets) / self.unit
            return float(len(targets) / 2 * np.log(np.mean(errors**2) + 1e-6))
        wanted = np.where(np.eye(n_classes)[targets], 1 - doubt, doubt / (n_classes - 1))
        return -float((wanted * log_softmax(outputs, -1)).sum())

    def vague(self, evidence: np.ndarray) -> Belief:
        """No opinion, in the units of this evidence."""
        size = np.abs(evidence).mean() + 1e-9 * self.unit
        return Belief(0.0, float(3 * self.unit / size))

    def stack(
        self,
        evidence: Sequence[np.ndarray],
        beliefs: Sequence[Belief],
        targets: np.ndarray,
        bias_deviation: float,
    ) -> tuple[np.ndarray, np.ndarray]:
        """A weight for each piece of evidence, none below zero, and a bias."""
        n = len(evidence)
        priors = [*beliefs, *[Belief(0.0, bias_deviation * self.unit)] * len(self.resting)]
        means, deviations = np.array(priors).T

        def cost(standard: np.ndarray) -> float:
            values = means + deviations * standard
            total = np.tensordot(values[:n], evidence, 1) + values[n:]
            return self.loss(total, targets) + float(standard @ standard) / 2

        # A weight never quite reaches zero, so a model's own ranking of instances survives.
        lowest = [(1e-4 - belief.mean / belief.deviation, None) for belief in beliefs]
        bounds = [*lowest, *[(None, None)] * len(self.resting)]
        values = means + deviations * minimize(cost, np.zeros(len(means)), bounds=bounds).x
        return values[:n], values[n:]

    def mix(
        self, evidence: np.ndarray, total: np.ndarray, targets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """A matrix for ``evidence``, and a bias, that improve on ``total``.

        With many classes, evidence for one may speak for its neighbours, as with age groups.
        """
        inputs = np.column_stack([evidence, np.ones(len(evidence))])
        deviations = np.append(MIXING / (evidence.std(0) + 1e-9), 2.0)[:, None]
        truth = np.eye(len(self.resting))[targets]

        def cost(standard: np.ndarray) -> tuple[float, np.ndarray]:
            matrix = deviations * standard.reshape(len(deviations), -1)
            log_p = log_softmax(self.resting + total + inputs @ matrix, -1)
            gradient = deviations * (inputs.T @ (np.exp(log_p) - truth))
            return standard @ standard / 2 - (truth * log_p).sum(), gradient.ravel() + standard

        start = np.zeros(len(deviations) * len(self.resting))
        best = minimize(cost, start, jac=True, method="L-BFGS-B").x
        matrix = deviations * best.reshape(len(deviations), -1)
        return matrix[:-1], matrix[-1]
