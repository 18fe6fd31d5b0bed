"""The one way in which small models are fitted: a likelihood, under Gaussian priors."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.optimize import Bounds, minimize


def posterior_mode(
    loss: Callable[[np.ndarray], Any],
    means: np.ndarray,
    deviations: np.ndarray,
    lowest: np.ndarray | float = -np.inf,
    has_gradient: bool = True,
    method: str = "L-BFGS-B",
    **options: float,
) -> np.ndarray:
    """The values, shaped like ``means``, that minimise ``loss`` plus their priors' penalty.

    ``loss`` gives minus the log-likelihood and, with ``has_gradient``, a pair with its gradient.
    The search is in units of the priors, in which all values have a like scale.
    """

    def cost(standard: np.ndarray) -> Any:
        found = loss(means + deviations * standard.reshape(means.shape))
        if not has_gradient:
            return found + standard @ standard / 2
        return found[0] + standard @ standard / 2, (found[1] * deviations).ravel() + standard

    bounds = Bounds(((lowest - means) / deviations).ravel()) if np.isfinite(lowest).any() else None
    start = np.zeros(means.size)
    best = minimize(cost, start, jac=has_gradient, method=method, bounds=bounds, options=options)
    return np.asarray(means + deviations * best.x.reshape(means.shape))
