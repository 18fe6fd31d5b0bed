"""From bags to the people, or other groups, that they belong to."""

import numpy as np
import pandas as pd

from lightning_mil.evaluation.intervals import ScoredBags

MOST_CHANGING = 0.1  # of those with several bags; with more, the label is no trait of a person


def mean_by_person(values: np.ndarray, people: np.ndarray) -> pd.DataFrame:
    """One row a person, in the order in which they first appear."""
    return pd.DataFrame(values).groupby(people, sort=False).mean()


def by_person(tested: ScoredBags, people: np.ndarray | None) -> ScoredBags | None:
    """A person's output is the mean of their bags'. Those whose label changes are left out.

    None if nobody has several bags, or if the label belongs to the bag and not to the person.
    """
    if people is None:
        return None
    labels = pd.Series(tested.truth).groupby(people, sort=False)
    steady, n_with_several = labels.nunique().to_numpy() == 1, (labels.size() > 1).sum()
    if not n_with_several or (~steady).sum() > MOST_CHANGING * n_with_several:
        return None
    outputs = np.stack([mean_by_person(draw, people).to_numpy() for draw in tested.outputs])
    first_bags = np.flatnonzero(~pd.Series(people).duplicated())
    return tested.subset(first_bags)._replace(outputs=outputs).subset(steady)
