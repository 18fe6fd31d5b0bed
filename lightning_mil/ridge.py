"""Ridge regression: on dense inputs, on the inner products of bags, or on sparse terms."""

from typing import Any

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import LinearOperator, lsqr

TOLERANCE = 1e-4


def dense_ridge(
    inputs: np.ndarray, responses: np.ndarray, weights: np.ndarray, penalty: float
) -> tuple[np.ndarray, np.ndarray]:
    """The inputs' weights and the intercept. ``Ridge`` spends longer on checks than on this."""
    centre, mean_response = (weights @ side / weights.sum() for side in (inputs, responses))
    x, y = (
        np.sqrt(weights)[:, None] * side for side in (inputs - centre, responses - mean_response)
    )
    is_wide = x.shape[1] > len(x)
    system = x @ x.T if is_wide else x.T @ x
    system[np.diag_indices(len(system))] += penalty
    factor = linalg.cho_factor(system.T, overwrite_a=True, check_finite=False)
    solved = x.T @ linalg.cho_solve(factor, y) if is_wide else linalg.cho_solve(factor, x.T @ y)
    return solved, mean_response - centre @ solved


def kernel_ridge(
    products: np.ndarray, bags: np.ndarray, responses: np.ndarray, penalties: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A weight for every bag, and a free intercept, which scikit-learn's ``KernelRidge`` lacks."""
    system = products.take(bags, 0).take(bags, 1)
    system[np.diag_indices(len(bags))] += penalties
    factor = linalg.cho_factor(system.T, overwrite_a=True, check_finite=False)
    solved = linalg.cho_solve(
        factor,
        np.column_stack([responses, np.ones(len(bags))]).astype(system.dtype),
        check_finite=False,
    )
    intercept = solved[:, :-1].sum(0) / solved[:, -1].sum()
    dual = np.zeros((len(products), responses.shape[1]))
    dual[bags] = solved[:, :-1] - solved[:, -1:] * intercept
    return dual, intercept


def sparse_ridge(
    inputs: sparse.csr_array,
    bags: np.ndarray,
    responses: np.ndarray,
    weights: np.ndarray,
    penalty: float,
) -> tuple[np.ndarray, np.ndarray]:
    """The inputs' weights and the intercept. scikit-learn's ``Ridge`` would copy the inputs."""
    roots, truth = (
        np.zeros(inputs.shape[0], np.float32),
        np.zeros((inputs.shape[0], responses.shape[1])),
    )
    roots[bags], truth[bags] = np.sqrt(weights), responses
    shares = roots**2 / (roots @ roots)
    centre, mean_response = shares @ inputs, shares @ truth
    centred = LinearOperator(
        inputs.shape,
        lambda vector: roots * (inputs @ vector.astype(np.float32) - centre @ vector),
        lambda errors: (roots * errors).astype(np.float32) @ inputs - centre * (roots @ errors),
        dtype=np.float32,
    )
    solved = [
        lsqr(centred, roots * vector, penalty**0.5, TOLERANCE, TOLERANCE)[0]
        for vector in (truth - mean_response).T
    ]
    return np.column_stack(solved).astype(np.float32), mean_response - np.array(solved) @ centre


def rows_of(inputs: Any, places: np.ndarray) -> Any:
    """All of them, in order, need no copy."""
    return inputs if len(places) == inputs.shape[0] else inputs[places]
