"""Ridge regression from the inner products of a few thousand bags."""

import numpy as np
from scipy import linalg


def kernel_ridge(
    products: np.ndarray, bags: np.ndarray, wanted: np.ndarray, penalties: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A weight for every bag, and a free intercept, which scikit-learn's ``KernelRidge`` lacks."""
    system = products.take(bags, 0).take(bags, 1)
    system[np.diag_indices(len(bags))] += penalties
    factor = linalg.cho_factor(system.T, overwrite_a=True, check_finite=False)
    solved = linalg.cho_solve(
        factor,
        np.column_stack([wanted, np.ones(len(bags))]).astype(system.dtype),
        check_finite=False,
    )
    intercept = solved[:, :-1].sum(0) / solved[:, -1].sum()
    dual = np.zeros((len(products), wanted.shape[1]))
    dual[bags] = solved[:, :-1] - solved[:, -1:] * intercept
    return dual, intercept
