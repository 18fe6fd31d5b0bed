"""Using a finished run: on its own splits, or on a new table."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lightning_mil.bags import BagSet
from lightning_mil.data import BagDataModule
from lightning_mil.data.corpus import Corpus
from lightning_mil.errors import InputError, ModelWarning
from lightning_mil.evidence import figures
from lightning_mil.evidence.contexts import score_contexts
from lightning_mil.evidence.coverage import at_band, plot_coverage, precision_by_coverage
from lightning_mil.evidence.faithfulness import faithfulness
from lightning_mil.evidence.report import write_report
from lightning_mil.evidence.scores import evidence_table, explain
from lightning_mil.experiments.console import log_notes
from lightning_mil.experiments.identity import split_fingerprint
from lightning_mil.experiments.run import read_identity
from lightning_mil.files import write_json, write_table
from lightning_mil.pipeline.model import TrainedModel, band_for_coverage
from lightning_mil.pipeline.scoring import score
from lightning_mil.pipeline.trainers import make_trainer, read_with
from lightning_mil.tasks.readings import Readings

CONTEXTS_TO_PLOT = 30


@dataclass(frozen=True)
class Inputs:
    """A model, and the bags that it is to read."""

    model: TrainedModel
    corpus: Corpus
    bags: BagSet
    labelled: bool

    @classmethod
    def of(cls, model: TrainedModel, corpus: Corpus, cache_dir: Path, labelled: bool) -> "Inputs":
        return cls(model, corpus, model.embed(corpus, cache_dir, labelled), labelled)

    @classmethod
    def of_table(cls, model: TrainedModel, data: BagDataModule, labelled: bool) -> "Inputs":
        inputs = cls.of(model, data.labelled if labelled else data.corpus, data.cache_dir, labelled)
        log_notes(inputs.corpus.notes)
        seen = np.isin(inputs.corpus.bag_keys, model.record.get("trained_on", [])).sum()
        if labelled and seen:
            message = f"The model was trained on {seen} of these bags, which flatters any score."
            warnings.warn(message, ModelWarning, stacklevel=2)
        return inputs

    def read(self, trainer_settings: dict[str, Any]) -> Readings | None:
        """Read the bags on the Trainer's devices. Only the first process gets the result."""
        trainer = make_trainer(trainer_settings | {"enable_progress_bar": False})
        readings = read_with(trainer, self.model.task, self.bags)
        return readings if trainer.is_global_zero else None


def own_split(data: BagDataModule, run: Path, split: str | None) -> Corpus:
    """One of a run's own splits or, with None, all its bags."""
    if split_fingerprint(data.split) != read_identity(run)["data"]:
        raise InputError(f"The data or its split is not what {run} was trained with.")
    return data.split.corpus.subset(data.split.members(split)) if split else data.split.corpus


def neutral_band(inputs: Inputs, outputs: np.ndarray, band: float, coverage: float | None) -> float:
    """The band as given, or the one that leaves ``coverage`` of these bags decided."""
    if (band or coverage is not None) and not inputs.model.labels:
        raise InputError("A neutral band needs classes, and this model predicts a number.")
    if not 0 <= band <= 0.5 or (band and coverage is not None):
        raise InputError("Give either --neutral_band, from 0 to 0.5, or --coverage.")
    return band if coverage is None else band_for_coverage(outputs[0], coverage)


def write_explanation(inputs: Inputs, out: Path, hide_text: bool) -> dict[str, Any]:
    model, corpus = inputs.model, inputs.corpus
    evidence = explain(model, inputs.bags)
    tests = faithfulness(model, corpus, evidence, inputs.labelled)
    write_table(out / "evidence.csv", evidence_table(model, corpus, evidence, hide_text))
    write_table(out / "predictions.csv", model.predictions(corpus, evidence.outputs))
    write_json(out / "faithfulness.json", tests)
    write_json(out / "data.json", +corpus.notes)
    write_report(out / "report.html", model, corpus, evidence, tests, inputs.labelled, hide_text)
    return tests


def write_coverage(
    inputs: Inputs, out: Path, band: float, coverage: float | None
) -> dict[str, float]:
    """Score against labelled bags, such as single sentences, at every neutral band."""
    if not inputs.model.labels:
        raise InputError("Precision needs classes, and this model predicts a number.")
    outputs, targets = inputs.model.outputs(inputs.bags), inputs.bags.targets
    curve = precision_by_coverage(outputs[0], targets)
    metrics = score(outputs, targets, inputs.model.labels)
    metrics |= at_band(curve, neutral_band(inputs, outputs, band, coverage))
    write_table(out / "coverage.csv", curve)
    plot_coverage(curve, out / "coverage.png")
    write_json(out / "sentences.json", metrics)
    return metrics


def write_contexts(inputs: Inputs, phrases: list[str], out: Path) -> pd.DataFrame:
    if "context" not in inputs.corpus.bags:
        raise InputError("Name the column of contexts with --data.context.")
    contexts = inputs.corpus.bags["context"].to_numpy(object)
    table = score_contexts(inputs.model, inputs.bags, contexts, phrases)
    write_table(out / "contexts.csv", table)
    for number, phrase in enumerate(phrases, 1):
        rows = table[table["phrase"] == phrase]
        sound = rows[rows["flag"] == ""]
        rows = rows if len(rows) <= CONTEXTS_TO_PLOT or sound.empty else sound
        if len(rows) > CONTEXTS_TO_PLOT:
            rows = pd.concat([rows.head(CONTEXTS_TO_PLOT // 2), rows.tail(CONTEXTS_TO_PLOT // 2)])
        names = [f"{r.context} ({r.reviews}){'*' * bool(r.flag)}" for r in rows.itertuples()]
        title = f'Score of "{phrase[:40]}" (reviews; * flagged)'
        plot = figures.ranking(names, rows["score"], rows["low"], rows["high"], title)
        figures.save(plot, out / f"contexts-{number}.png")
    return table
