"""A regression for a population of which a random part is labelled. Each person counts once."""

from functools import partial

import numpy as np
import pandas as pd

from lightning_mil.evaluation.clusters import adder, crossed, lies_within
from lightning_mil.evaluation.estimates import estimate
from lightning_mil.study.sampling import Sampling, means_by


def estimates_table(
    terms: pd.DataFrame,
    truth: np.ndarray,
    predictions: np.ndarray,
    left_out: np.ndarray,
    sampling: Sampling,
) -> pd.DataFrame:
    """A row for each term, from a value for each bag. ``truth`` is NaN without a kept label."""
    is_labelled, matrix = ~np.isnan(truth), terms.to_numpy()
    clusters = [sampling.person_numbers, *sampling.clusters.values()]
    rows = np.arange(len(truth))
    if lies_within(sampling.people[is_labelled], truth[is_labelled]):
        # A label that no person changes is one answer, however many bags repeat it.
        rows = crossed(*clusters, *matrix.T, truth, left_out)
    firsts, weights = np.unique(rows, return_index=True)[1], sampling.weights * sampling.shares
    estimate_with = partial(
        estimate,
        truth[firsts],
        terms=matrix[firsts],
        weights=adder(rows) @ weights,
        clusters=[ids[firsts] for ids in clusters],
        left_out=left_out[firsts],
    )
    everyone = estimate_with(means_by(rows, predictions[:, None], weights)[:, 0])
    labelled = estimate_with(None)
    return pd.DataFrame(
        {
            "term": terms.columns,
            "estimate": everyone.value,
            "low": everyone.low,
            "high": everyone.high,
            "labelled_estimate": labelled.value,
            "labelled_low": labelled.low,
            "labelled_high": labelled.high,
            "n_labelled": len(set(sampling.people[is_labelled])),
            "n_unlabelled": len(set(sampling.people[~is_labelled & ~left_out])),
            "lambda": everyone.prediction_weight,
        }
    )
