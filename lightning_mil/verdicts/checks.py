"""Whether a description and verdicts suit a task and its data."""

import warnings
from typing import Any

from lightning_mil.alerts import alarm
from lightning_mil.corpus.assembly import Columns
from lightning_mil.data import BagDataModule
from lightning_mil.errors import InputError, ModelWarning
from lightning_mil.options import refuse_ignored
from lightning_mil.verdicts.answers import codes_of, pool_corpus, pool_of
from lightning_mil.verdicts.summary import one_kind

NO_LABELS = "no bag has a label, so the model learns from the description and the verdicts alone"
OF_LABELLED_DATA = (
    *("target", "bins", "classes", "covariates", "folds", "fold", "batch_size", "overlap"),
    *("split_column", "split_by_time", "subgroup"),
)


def check_verdicts(task: Any, data: BagDataModule) -> None:
    """This embeds nothing."""
    split = data.split
    if task.description is not None:
        check_description(task.description, data)
        if not task.blend_parts:
            raise InputError("--model.description has no effect without a blend. Leave one out.")
    if not split.has_labels:
        _refuse_unused(task, data)
    if not (data.trains_on_verdicts and "verdict" in data.corpus.instances):
        return
    codes_of(data.corpus, split)  # refuses what it cannot read
    corpus = pool_corpus(data.corpus, split, only_judged=True)
    pool = pool_of(corpus, corpus.as_bags(), split)
    if not split.has_labels:
        if message := one_kind(pool.n_yes, pool.n_no):
            raise InputError(message)
        if not (len(pool.judged) or task.description):
            raise InputError(
                "No bag has a label, and no text has a verdict. To start, say in "
                "--model.description which texts are sought."
            )
    elif not (pool.n_yes or task.description):
        message = "No verdict outside the validation and test bags is yes, so only labels are used."
        warnings.warn(message, ModelWarning, stacklevel=2)


def check_description(description: str, data: BagDataModule) -> None:
    if not description.strip():
        raise InputError("The description is empty. Say in a sentence which texts are sought.")
    if data.corpus.features is not None:
        raise InputError("A description needs an encoder, and this table has its own features.")
    if len(targets := data.split.targets) > 1 or not targets.only.labels:
        raise InputError("A description needs one target, with classes.")


def check_data(data: BagDataModule) -> None:
    """Refuse the options that would have no effect."""
    data.check()
    if not data.split.has_labels:
        columns = vars(getattr(data, "columns", Columns()))
        values = vars(data) | columns | {"split_column": columns["split"]}
        values["covariates"] = data.covariates or None
        refuse_ignored("data", type(data), values, dict.fromkeys(OF_LABELLED_DATA, NO_LABELS))


def _refuse_unused(task: Any, data: BagDataModule) -> None:
    if task.needs_bag_labels:
        raise InputError(f"{type(task).__name__} needs labels of bags. Name them in --data.label.")
    if task.alert and task.alert.get("precision"):
        raise InputError(alarm.NO_LABELS)
    check_data(data)
    unused = [*task.network_options, "members", "blend", "interval"]
    refuse_ignored("model", type(task), task.options, dict.fromkeys(unused, NO_LABELS))
