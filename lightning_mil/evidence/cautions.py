"""Signs that a model's outputs on some bags mean less than they seem to."""

import warnings

import numpy as np
from torch import Tensor

from lightning_mil.bags import BagSet
from lightning_mil.blend.linear import MeanFeatures
from lightning_mil.errors import ModelWarning
from lightning_mil.model.bag_model import BagModel
from lightning_mil.nn.scaling import Scaler
from lightning_mil.verdicts.summary import MODEL_LABELLED, UNCHECKED

UNLIKE = 0.05  # the mean squared shift of a standardised feature. Other corpora give 0.15 or more
FEWEST_GROUPS, MOST_BAGS, MOST_TEXTS = 5, 500, 50


class _Standardised(MeanFeatures):
    def __init__(self, scaler: Scaler) -> None:
        self.scaler = scaler

    def feature_map(self, features: Tensor) -> Tensor:
        return self.scaler(features.to(self.scaler.mean.device)).cpu()  # type: ignore[no-any-return]


def shift_of(model: BagModel, bags: BagSet) -> float:
    """How far these bags' mean features lie from the training texts', beyond their own spread.

    Products of two different groups' means estimate that without bias. The estimate is lowered by
    twice its standard error, so that a few odd bags do not count.
    """
    bags = bags.subset(np.random.default_rng(0).permutation(len(bags))[:MOST_BAGS])
    bags = bags.subset(np.unique(bags.groups, return_index=True)[1])
    if len(bags) < FEWEST_GROUPS or (scaler := model.first.input_scaler) is None:
        return 0.0
    means = _Standardised(scaler).transform(bags.in_passages.cut(MOST_TEXTS, seed=0))
    with_others = (means * (means.sum(0) - means)).mean(1) / (len(means) - 1)
    return float(with_others.mean() - 4 * with_others.std(ddof=1) / np.sqrt(len(means)))


def unchecked(model: BagModel) -> list[str]:
    """A message, if no person has checked the model."""
    provenance = model.provenance
    return [MODEL_LABELLED if provenance.n_model_labelled else UNCHECKED] * provenance.is_unchecked


def cautions_about(model: BagModel, bags: BagSet) -> list[str]:
    """For bags from a new table. Each is given as a warning too."""
    messages = []
    if shift_of(model, bags) > UNLIKE:
        what = "texts" if model.schema.encoder else "features"
        messages.append(
            f"These {what} are unlike the training {what}, so expect worse predictions than the "
            "model's own test showed. Label a sample of them, and use the test command."
        )
    if (controls := model.first.blend.controls) and (lacking := controls.lacking(bags)):
        messages.append(
            f"The model also reads the covariates {lacking}. They are not given, so "
            "these bags are predicted from their language alone."
        )
    messages += unchecked(model)
    for message in messages:
        warnings.warn(message, ModelWarning, stacklevel=3)
    return messages


def nothing_selected(size: int | None, bags: BagSet) -> str | None:
    """A remark, if a model was to select ``size`` texts and had no choice."""
    if size is None or bags.n_passages.max() > size:
        return None
    return (
        f"No bag has more than {size} texts, the model's bag_size, so nothing is selected: every "
        "text is read, and a witness recall of 1.0 means nothing. To select, lower "
        "--model.bag_size."
    )
