"""Scores of a trained model, and of the baselines, on a run's bags."""

from collections.abc import Mapping, Sequence

import numpy as np

from lightning_mil.bags import BagSet
from lightning_mil.data import BagDataModule
from lightning_mil.data.corpus import Corpus
from lightning_mil.evaluation.baselines import BASELINES, Baseline
from lightning_mil.evaluation.comparison import compared
from lightning_mil.evaluation.intervals import Tested
from lightning_mil.tasks import BagTask
from lightning_mil.tasks.reading import Reading


def evaluate(
    task: BagTask, split: str, corpus: Corpus, bags: BagSet, reading: Reading | None = None
) -> dict[str, float]:
    """The metrics of ``bags``, whose rows are rows of ``corpus``."""
    all_metrics: dict[str, float] = {}
    for model, known, own in task.apart(bags, reading or task.read_all(bags)):
        metrics = model.metrics(split, known, own)
        if "witness" in corpus.instances:
            witnesses = corpus.instances["witness"].to_numpy()[known.rows]
            if witnesses.any():
                metrics["witness_recall"] = float(own.selected.numpy()[witnesses].mean())
        all_metrics |= task.targets.keyed(model.target, metrics)
    return all_metrics


def fit_baseline(name: str, data: BagDataModule, version: int) -> list[Baseline]:
    """One for each target. Work of version 1 goes on without character n-grams."""
    return BASELINES[name](data.split.to_predict, data.bags("train"), data.bags("val"), version > 1)


def outputs_by_part(model: BagTask, bags: BagSet, reading: Reading) -> dict[str, np.ndarray]:
    """Of one target's whole ``model`` and, with covariates, of ``language`` and ``controls``."""
    outputs = {"model": reading.outputs.numpy()}
    if reading.language is not None and (controls := model.blend.controls):
        outputs["language"] = reading.language.numpy()
        outputs["controls"] = controls.alone(controls.columns(bags))[None]
    return outputs


def beside_baselines(
    task: BagTask, bags: BagSet, reading: Reading, baselines: Mapping[str, Sequence[Baseline]]
) -> dict[str, float]:
    """The main scores with their intervals, the baselines', the gains, and those by person."""
    scores: dict[str, float] = {}
    for model, known, own in task.apart(bags, reading):
        place, outputs = task.per_target.index(model), outputs_by_part(model, known, own)
        outputs |= {name: each[place].outputs(known) for name, each in baselines.items()}
        tests = {name: Tested(each, known.targets, known.groups) for name, each in outputs.items()}
        scores |= task.targets.keyed(model.target, compared(model.target, tests, known.people))
    return scores
