"""Whether a task's options suit each other and its data."""

import warnings
from typing import Any

from pytorch_lightning.callbacks import LearningRateFinder

from lightning_mil.alerts.goal import goals_of
from lightning_mil.corpus.state import StateSource
from lightning_mil.data import BagDataModule
from lightning_mil.errors import InputError, ModelWarning
from lightning_mil.model.fitting import NO_ALERTS, NO_READER
from lightning_mil.neutral.terms import ENGLISH_TERMS
from lightning_mil.options import refuse_ignored
from lightning_mil.text.encoders.languages import are_foreign
from lightning_mil.verdicts.checks import check_verdicts

MOST_TERMS, LONGEST_TERM = 2000, 100
NOT_ENGLISH = (
    "Many texts are not English, and the neutral terms are, so naming a group may still count as "
    "evidence. Give the words of your language in --model.neutral_terms."
)


def check_task(task: Any, data: BagDataModule, section: str = "model") -> None:
    check_targets(task, data)
    data.check()
    split, name = data.split, type(task).__name__
    refuse_ignored(section, type(task), task.options, ignored_options(task, data))
    if data.trains_on_verdicts and data.has_verdicts and not task.takes_verdicts:
        raise InputError(
            f"--data.{'instance_label' if data.verdicts is None else 'verdicts'} "
            f"has no effect: {name} does not learn from verdicts. Leave it out, or use the default "
            "model."
        )
    check_verdicts(task, data)
    _check_neutral_terms(task, data)
    is_chosen = not {"words", "characters", "features"} <= {*task.blend_parts}
    if is_chosen and split.corpus.texts is None and {"words", "characters"} & {*task.blend_parts}:
        raise InputError("The blend's words and characters need texts. Name them with --data.text.")
    if "reader" in task.blend_parts and not (data.embedding.encoder.static and task.members > 1):
        raise InputError(NO_READER)
    given = data.given_embedding.encoder
    reads_selection = "reader" in task.blend_parts or task.has_pretraining
    if given.static and given.layers == "several" and not reads_selection:
        raise InputError("--data.layers several has no effect: static features are of one layer.")
    if task.alert is not None:
        if task.members == 1 or not task.blend_parts:
            raise InputError(NO_ALERTS)
        goals, trained = goals_of(task.alert, split.targets), split.truth[split.splits == "train"]
        if isinstance(data, StateSource) and data.state:
            return data.check_goals(goals)
        for target, (_, truth) in zip(split.targets, split.targets.truths(trained), strict=True):
            if goal := goals.get(target.name):
                sought = goal.class_in(target)
                if split.has_labels:
                    goal.require_enough(truth == sought)


def _check_neutral_terms(task: Any, data: BagDataModule) -> None:
    terms, corpus = task.neutral_terms_for(data), data.corpus
    if corpus.features is not None and task.options.get("neutral_terms"):
        raise InputError(
            "--model.neutral_terms has no effect: the table has its own features, and no encoder "
            "shows how a word moves those. Leave it out."
        )
    if len(terms) > MOST_TERMS or not all(0 < len(term) <= LONGEST_TERM for term in terms):
        raise InputError(
            f"--model.neutral_terms takes up to {MOST_TERMS:,} terms of 1 to {LONGEST_TERM} "
            "characters."
        )
    if terms is ENGLISH_TERMS and corpus.features is None and are_foreign(corpus.sample_texts()):
        warnings.warn(NOT_ENGLISH, ModelWarning, stacklevel=2)


def check_targets(task: Any, data: BagDataModule) -> None:
    """This reads no file."""
    if len(names := [each.name for each in data.outcomes]) > 1 and not task.takes_several_targets:
        raise InputError(
            f"{type(task).__name__} takes one target, not several: {', '.join(names)}. Run it "
            "for each, or use the default model."
        )


def searches_rate(task: Any, trainer: Any) -> bool:
    """Whether ``Tuner.lr_find`` is running, on a task that steps several optimizers itself."""
    finders = [each for each in trainer.callbacks if isinstance(each, LearningRateFinder)]
    if not finders or task.automatic_optimization:
        return False
    if not finders[0]._early_exit or task.has_pretraining != task.model.first.is_pretraining:
        raise InputError(
            f"{type(task).__name__} has several optimizers. Only Tuner.lr_find can search its "
            "learning rate, and only before any pretraining."
        )
    return True


def ignored_options(task: Any, data: BagDataModule) -> dict[str, str]:
    """Those that have no effect on this data, and why. This reads no file."""
    reasons: dict[str, str] = task.ignored_options()
    if not (task.members or task.description or data.has_verdicts):
        reasons["bag_size"] = "without a network or verdicts, nothing selects texts"
    if not any(outcome.kind == "regression" for outcome in data.outcomes):
        reasons["interval"] = "only a predicted number gets an interval, and the labels are classes"
    return reasons
