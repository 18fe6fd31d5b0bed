"""Signs that a model's outputs on some bags mean less than they seem to."""

import warnings

import numpy as np
from torch import Tensor

from lightning_mil.bags import BagSet
from lightning_mil.blend.linear import MeanFeatures
from lightning_mil.errors import ModelWarning
from lightning_mil.tasks import BagTask

UNLIKE = 0.05  # the mean squared shift of a standardised feature. Other corpora give 0.15 or more
FEWEST_GROUPS, MOST_BAGS, MOST_TEXTS = 5, 500, 50


class _Standardised(MeanFeatures):
    def __init__(self, model: BagTask) -> None:
        self.model = model

    def describe(self, features: Tensor) -> Tensor:
        return self.model.scaler(features.to(self.model.device)).cpu()  # type: ignore[operator,no-any-return]


def shift_of(task: BagTask, bags: BagSet) -> float:
    """How far these bags' mean features lie from the training texts', beyond their own spread.

    Products of two different groups' means estimate that without bias. The estimate is lowered by
    twice its standard error, so that a few odd bags do not count.
    """
    bags = bags.subset(np.random.default_rng(0).permutation(len(bags))[:MOST_BAGS])
    bags = bags.subset(np.unique(bags.groups, return_index=True)[1])
    if len(bags) < FEWEST_GROUPS or not hasattr(model := task.per_target[0], "scaler"):
        return 0.0
    means = _Standardised(model).transform(bags.cut(MOST_TEXTS, seed=0))
    with_others = (means * (means.sum(0) - means)).mean(1) / (len(means) - 1)
    return float(with_others.mean() - 4 * with_others.std(ddof=1) / np.sqrt(len(means)))


def cautions_about(task: BagTask, bags: BagSet) -> list[str]:
    """For bags from a new table. Each is given as a warning too."""
    messages = []
    if shift_of(task, bags) > UNLIKE:
        what = "texts" if task.schema.encoder else "features"
        messages.append(
            f"These {what} are unlike the training {what}, so expect worse predictions than the "
            "model's own test showed. Label a sample of them, and use the test command."
        )
    if (controls := task.per_target[0].blend.controls) and (lacking := controls.lacking(bags)):
        messages.append(
            f"The model also reads the covariates {lacking}. These bags lack some of those, so "
            "they are predicted from their language alone."
        )
    for message in messages:
        warnings.warn(message, ModelWarning, stacklevel=3)
    return messages


def nothing_selected(task: BagTask, bags: BagSet) -> str | None:
    """A remark, if the model was to select and had no choice."""
    size = getattr(task, "bag_size", 0)
    if bags.sizes.max() > size or task.hparams.get("selection") == "all":
        return None
    return (
        f"No bag has more than {size} texts, the model's bag_size, so nothing is selected: every "
        "text is read, and a witness recall of 1.0 means nothing. To select, lower "
        "--model.bag_size."
    )
