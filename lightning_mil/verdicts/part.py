"""From the scores of single texts to those of bags."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import expit, logit

from lightning_mil.bags import BagSet
from lightning_mil.verdicts.scorer import AnsweredScorer, Scorer, noisy_or

VERDICTS = "verdicts"  # its name among the parts of a blend
HIGHEST_RATE, NEARLY_ALL = 0.99, 0.999
# How much of the variance of being prone the scores must explain, for a fitted share to count
# at all, and to count in full.
EXPLAINED = (0.35, 0.55)


@dataclass(frozen=True)
class Spread:
    """How the sought passages are spread over bags.

    A share ``prone`` of the bags has them, at one ``rate``, and the other bags have none. With a
    share of 1, a bag's probability is the plain noisy-or of its passages'.
    """

    prone: float
    rate: float

    @classmethod
    def fit(cls, bags: BagSet, logits: np.ndarray) -> "Spread":
        """By maximum likelihood, from calibrated scores of passages. It needs no label.

        Where bags are too short to be told apart, a person's style would pass for being prone.
        All bags then count as prone.
        """
        share = float(np.clip(expit(logits).mean(), 1e-6, HIGHEST_RATE - 0.01))

        def spread_at(prone: float) -> Spread:
            return cls(float(prone), share / float(prone))

        def log_ratios(spread: Spread) -> np.ndarray:
            """How much likelier each bag's scores are if it is prone."""
            return bags.sums(np.logaddexp(0, logits + spread.shift) + np.log1p(-spread.rate))

        def cost(prone: float) -> float:
            return float(
                -np.logaddexp(np.log1p(-prone), np.log(prone) + log_ratios(spread_at(prone))).sum()
            )

        prone = minimize_scalar(cost, bounds=(share / HIGHEST_RATE, NEARLY_ALL), method="bounded").x
        chances = expit(logit(prone) + log_ratios(spread_at(prone)))
        explained = 1 - (chances * (1 - chances)).mean() / (prone * (1 - prone))
        return spread_at(np.interp(explained, EXPLAINED, (NEARLY_ALL, prone)))

    @property
    def shift(self) -> float:
        """What a passage's log-odds gain if its bag is known to be prone."""
        return float(logit(self.rate) - logit(self.prone * self.rate))

    def bag_logits(self, bags: BagSet, logits: np.ndarray) -> np.ndarray:
        """The log-odds that each bag holds a sought passage. ``logits`` has a column a scorer."""
        sizes = bags.sizes[:, None]
        against = np.logaddexp(0, -logit(self.prone) - sizes * np.log1p(-self.rate))
        return np.asarray(noisy_or(bags, logits + self.shift) - against)


@dataclass(frozen=True, eq=False)
class VerdictPart:
    """A ``Part`` whose output is the log-odds that a bag holds a text of the sought kind."""

    reads_selection: ClassVar[bool] = False
    prior_count: ClassVar[float] = 6.0  # its weight in the mix's Dirichlet prior
    scorer: Scorer
    spread: Spread
    direction: np.ndarray  # (outputs,): 1 for the class whose bags hold such texts, and else 0

    def outputs(self, bags: BagSet) -> np.ndarray:
        """Those of several scorers lie side by side."""
        return np.kron(self.spread.bag_logits(bags, self.scorer.logits(bags)), self.direction)

    def shares(self, bags: BagSet) -> np.ndarray:
        return np.kron(
            np.logaddexp(0, self.scorer.logits(bags) + self.spread.shift), self.direction
        )

    def arrays(self) -> dict[str, Any]:
        return vars(self.scorer) | vars(self.spread) | {"direction": self.direction}

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "VerdictPart":
        scorer = Scorer(arrays["weights"], arrays["bias"], bool(arrays["unit_length"]))
        if "answered_keys" in arrays:
            keys, logits = arrays["answered_keys"], arrays["answered_logits"]
            scorer = AnsweredScorer(**vars(scorer), answered_keys=keys, answered_logits=logits)
        spread = Spread(float(arrays["prone"]), float(arrays["rate"]))
        return cls(scorer, spread, arrays["direction"])
