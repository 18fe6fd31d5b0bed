"""Whether a description and verdicts suit a task and its data."""

import warnings
from collections import Counter
from typing import Any

from lightning_mil.alerts import alarm
from lightning_mil.corpus.assembly import Columns
from lightning_mil.data import BagDataModule
from lightning_mil.errors import InputError, ModelWarning
from lightning_mil.options import refuse_ignored
from lightning_mil.verdicts.answers import are_labels_of, pool_corpus
from lightning_mil.verdicts.fitting import has_judged_people
from lightning_mil.verdicts.summary import one_kind
from lightning_mil.verdicts.verdict import standing

NO_LABELS = "no bag has a label, so the model learns from the description and the verdicts alone"
ONLY_LABELS = "No verdict outside the validation and test bags is yes, so only labels are used."
OF_LABELLED_DATA = (
    *("target", "bins", "classes", "covariates", "folds", "fold", "batch_size", "overlap"),
    *("split_column", "split_by_time", "subgroup"),
)


def check_verdicts(task: Any, data: BagDataModule) -> None:
    """This embeds nothing."""
    split, codebook = data.split, data.codebook
    if task.description is not None and not task.blend_parts:
        raise InputError("--model.description has no effect without a blend. Leave one out.")
    has_verdicts = data.trains_on_verdicts and data.has_verdicts
    if has_verdicts or task.description is not None:
        check_codebook(data)
    if not split.has_labels:
        _refuse_unused(task, data)
    if not has_verdicts:
        return
    trained = set(pool_corpus(data.corpus, split, None).bags["bag"])
    held_out = set(data.corpus.bags["bag"]) - trained
    verdicts = [each for each in standing(data.given_verdicts) if each.bag not in held_out]
    answers = Counter(each.answer for each in verdicts if each.is_decided)
    has_guesses = any(each.is_model_labelled for each in verdicts)
    if split.has_labels:
        if not (answers["yes"] or task.description):
            warnings.warn(ONLY_LABELS, ModelWarning, stacklevel=2)
    elif not (answers or has_guesses or codebook.has_sentences):
        raise InputError(
            "No bag has a label, and no text has a verdict. To start, say in "
            "--model.description which texts are sought."
        )
    elif (message := one_kind(answers["yes"], answers["no"])) and not has_guesses:
        raise InputError(message)


def check_codebook(data: BagDataModule) -> None:
    if data.codebook.has_sentences and data.corpus.features is not None:
        raise InputError("A description needs an encoder, and this table has its own features.")
    if data.split.has_labels and not are_labels_of(data.outcomes, data.codebook):
        raise InputError(
            "Verdicts and a description need one target, with classes. For several targets, give "
            "a codebook whose codes are named after them."
        )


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
    has_labels = any(any(cells) for cells in data.corpus.labels.values())
    if has_labels and not are_labels_of(data.outcomes, data.codebook):
        labels = [each.name for each in data.outcomes]
        raise InputError(
            f"The codes {[*data.codebook]} are not the labels {labels}. "
            "Name a column of classes for each code in --data.label, or give --data.label null to "
            "learn from the codebook alone. analyze takes codes beside other labels."
        )
    if task.alert and task.alert.get("precision") and not has_judged_people(data):
        raise InputError(alarm.NO_LABELS)
    check_data(data)
    unused = [*task.network_options, "members", "blend", "interval"]
    refuse_ignored("model", type(task), task.options, dict.fromkeys(unused, NO_LABELS))
