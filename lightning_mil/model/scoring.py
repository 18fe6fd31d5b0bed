"""Scores of a trained model, and of the baselines, on a run's bags."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lightning_mil.bags import BagSet
from lightning_mil.corpus.corpus import Corpus
from lightning_mil.corpus.splits import SplitCorpus
from lightning_mil.evaluation.baselines import BASELINES, Baseline
from lightning_mil.evaluation.comparison import compared
from lightning_mil.evaluation.intervals import ScoredBags
from lightning_mil.model.bag_model import BagModel
from lightning_mil.model.output import ModelOutput
from lightning_mil.model.target_model import TargetModel


def evaluate(
    model: BagModel, split: str, corpus: Corpus, bags: BagSet, output: ModelOutput | None = None
) -> dict[str, float]:
    """The metrics of ``bags``, whose rows are rows of ``corpus``."""
    all_metrics: dict[str, float] = {}
    for target_model, labelled, target_output in model.by_target(bags, output or model.read(bags)):
        metrics = target_model.metrics(split, labelled, target_output)
        if "witness" in corpus.instances:
            witnesses = corpus.instances["witness"].to_numpy()[labelled.rows]
            if witnesses.any():
                metrics["witness_recall"] = float(target_output.selected.numpy()[witnesses].mean())
        all_metrics |= model.targets.keyed(target_model.target, metrics)
    return all_metrics


def baseline_names(corpus: Corpus) -> list[str]:
    return ["majority", *["tfidf"] * (corpus.texts is not None)]


def fit_baseline(name: str, split: SplitCorpus) -> list[Baseline]:
    """One for each target."""
    return BASELINES[name](split.targets, split.bags("train"), split.bags("val"))


class Answers(NamedTuple):
    """What a model or a baseline says of some bags."""

    outputs: np.ndarray  # (draws, bags, outputs): calibrated logits, or numbers
    shift: np.ndarray  # added to logits to choose a class

    @classmethod
    def of_baseline(cls, baseline: Baseline, bags: BagSet) -> "Answers":
        return cls(baseline.outputs(bags) + baseline.log_prior, -baseline.log_prior)


def answers_by_part(model: TargetModel, bags: BagSet, output: ModelOutput) -> dict[str, Answers]:
    """Of one target's whole ``model`` and, with covariates, of ``language`` and ``controls``."""
    answers = {"model": Answers(output.outputs.numpy(), model.decision_shift(output.is_controlled))}
    if output.language is not None and (controls := model.blend.controls):
        alone = controls.alone(controls.columns(bags))[None]
        answers["language"] = Answers(output.language.numpy(), model.decision_shift())
        answers["controls"] = Answers(
            alone, np.zeros(alone.shape[-1]) + controls.alone.decision_shift
        )
    return answers


def beside_baselines(
    model: BagModel, bags: BagSet, output: ModelOutput, baselines: Mapping[str, Sequence[Baseline]]
) -> dict[str, float]:
    """The main scores with their intervals, the baselines', the gains, and those by person."""
    scores: dict[str, float] = {}
    for target_model, labelled, target_output in model.by_target(bags, output):
        place, answers = (
            list(model).index(target_model),
            answers_by_part(target_model, labelled, target_output),
        )
        answers |= {k: Answers.of_baseline(each[place], labelled) for k, each in baselines.items()}
        truth = (labelled.targets, labelled.groups)
        tests = {
            name: ScoredBags(each.outputs + each.shift, *truth) for name, each in answers.items()
        }
        ranking = ScoredBags(answers["model"].outputs, *truth)
        scores |= model.targets.keyed(
            target_model.target, compared(target_model.target, tests, labelled.people, ranking)
        )
    return scores
