"""The running score: a bag's log-odds after each text, from that text and earlier ones alone."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import minimize
from scipy.signal import lfilter
from torch import Tensor

from lightning_mil.bags import BagSet

MOST_TEXTS_TO_FIT = 200_000
# The weights' prior: a few telling texts count most, and evidence grows with its root.
PRIOR = {"gain": 1.0, "threshold": 2.0, "drift": 0.0, "bias": 0.0, "by_length": 0.0, "damping": 0.0}


@dataclass(frozen=True)
class RunningScore:
    """Each text adds its ``evidence`` to a total, which is all that a stream must remember.

    Past ``horizon`` texts, the total forgets old ones, so it stays in the range that it learned.
    """

    centre: np.ndarray  # of the outputs on single texts
    spread: np.ndarray
    weights: np.ndarray  # those of ``PRIOR``, then two for each source
    horizon: int

    @classmethod
    def fit(cls, outputs: np.ndarray, bags: BagSet, truth: np.ndarray) -> "RunningScore":
        """``outputs`` is ``(texts, sources)``, each from a source that never saw that bag."""
        horizon, n_sources = max(int(np.quantile(bags.sizes, 0.99)), 2), outputs.shape[1]
        centre, spread = np.median(outputs, 0), outputs.std(0) + 1e-9
        counts = bags.places + 1
        share = MOST_TEXTS_TO_FIT / (counts <= horizon).sum()
        used = (counts <= horizon) & (np.random.default_rng(0).random(len(bags)) < share)[
            bags.owners
        ]
        inputs = torch.from_numpy(_standard(outputs[used], centre, spread))
        n_read = torch.from_numpy(counts[used]).double()
        wanted = torch.from_numpy(truth[bags.owners[used]]).double()
        starts = torch.arange(len(n_read)) - n_read.long() + 1
        # A weight that depended on a bag's whole length would spoil the calibration.
        weight = (1 / n_read) * (n_read == 1).sum() / (1 / n_read).sum()
        prior = np.r_[[*PRIOR.values()], np.full(n_sources, n_sources**-0.5), np.zeros(n_sources)]

        def cost(values: np.ndarray) -> tuple[float, np.ndarray]:
            weights = torch.tensor(values, requires_grad=True)
            sums = F.pad(_evidence(weights, inputs).cumsum(0), (1, 0))
            logits = _logits(weights, sums[1:] - sums[starts], n_read)
            loss = F.binary_cross_entropy_with_logits(logits, wanted, weight, reduction="sum")
            loss = loss + (weights - torch.from_numpy(prior)).square().sum() / 4
            return loss.item(), torch.autograd.grad(loss, weights)[0].numpy()

        with torch.inference_mode(False), torch.enable_grad():
            best = minimize(cost, prior, jac=True, method="L-BFGS-B", options={"maxiter": 200})
        return cls(centre, spread, best.x, horizon)

    def evidence(self, outputs: np.ndarray) -> np.ndarray:
        """What each text adds to its stream's total."""
        inputs = torch.from_numpy(_standard(outputs, self.centre, self.spread))
        return _evidence(torch.from_numpy(self.weights), inputs).numpy()

    def totals(self, evidence: np.ndarray, n_before: int = 0, total: float = 0.0) -> np.ndarray:
        """After each further text of one stream."""
        n_whole, kept = max(int(self.horizon) - n_before, 0), 1 - 1 / int(self.horizon)
        totals = np.cumsum(np.append(total, evidence[:n_whole]))
        if len(late := evidence[n_whole:]):
            totals = np.append(totals, lfilter([1], [1, -kept], late, zi=[kept * totals[-1]])[0])
        return totals[1:]

    def logits(self, totals: np.ndarray, n_read: np.ndarray) -> np.ndarray:
        parts = (self.weights, totals, np.minimum(n_read, self.horizon).astype(float))
        return _logits(*map(torch.from_numpy, parts)).numpy()


def _standard(outputs: np.ndarray, centre: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """Far values are drawn in, so that no single text decides everything."""
    return np.asarray(2 * np.arcsinh((outputs - centre) / spread / 2))


def _named(weights: Tensor) -> dict[str, Any]:
    return dict(zip(PRIOR, weights, strict=False))


def _evidence(weights: Tensor, outputs: Tensor) -> Tensor:
    own, (telling, diffuse) = _named(weights), weights[len(PRIOR) :].chunk(2)
    passed = F.softplus((outputs * telling).sum(1) - own["threshold"])
    return own["gain"] * passed + (outputs * diffuse).sum(1) + own["drift"]  # type: ignore[no-any-return]


def _logits(weights: Tensor, totals: Tensor, n_read: Tensor) -> Tensor:
    own = _named(weights)
    damped = totals * n_read ** -own["damping"].sigmoid()
    return own["bias"] + own["by_length"] * n_read.log() + damped  # type: ignore[no-any-return]
