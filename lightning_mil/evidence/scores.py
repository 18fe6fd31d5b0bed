"""A signed score for each instance and class."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from lightning_mil.bags import INSTANCES_PER_BATCH, BagSet
from lightning_mil.data.corpus import Corpus
from lightning_mil.pipeline.model import TrainedModel
from lightning_mil.tasks import BagTask
from lightning_mil.tasks.readings import Readings

MOST_DELETIONS = 256  # a bag; more texts than that are left out in blocks


@dataclass(frozen=True)
class Evidence:
    """What a model made of some bags. ``scores`` is ``(instances, outputs)``."""

    bags: BagSet
    readings: Readings
    outputs: np.ndarray
    scores: np.ndarray
    resting: float  # what a regression model predicts from nothing

    @property
    def is_exact(self) -> bool:
        return self.readings.scores is not None

    @property
    def support(self) -> np.ndarray:
        """How far each instance pushes its bag towards the bag's own prediction."""
        owners = self.bags.owners
        if self.scores.shape[1] > 1:
            return self.scores[np.arange(len(owners)), self.outputs[0].argmax(1)[owners]]
        return np.asarray(self.signed[:, 0] * np.sign(self.outputs[0, owners, 0] - self.resting))

    @property
    def signed(self) -> np.ndarray:
        """The scores, with zero meaning neutral for regression too."""
        if self.scores.shape[1] > 1 or not self.is_exact:
            return self.scores
        read = self.scores != 0
        each = self.resting / self.bags.sums(read.astype(int)).clip(min=1)
        return np.asarray(self.scores - read * each[self.bags.owners])


def explain(model: TrainedModel, bags: BagSet) -> Evidence:
    """Scores are exact for additive models, and otherwise found by leaving each text out."""
    readings = model.task.read_all(bags)
    scores = readings.scores
    if scores is None:
        scores = _leave_one_out(model.task, bags, readings)
    if model.blend:
        exact = readings.scores is not None
        scores = model.blend.scores(bags, scores, readings.selected, with_constants=exact)
    if model.labels:  # softmax ignores what all classes share, so a sign means nothing with it
        scores = scores - scores.mean(1, keepdims=True)
    resting = float(model.task.objective.centre)
    return Evidence(bags, readings, model.outputs(bags, readings), scores, resting)


def _leave_one_out(task: BagTask, bags: BagSet, readings: Readings) -> np.ndarray:
    whole = readings.outputs[0]
    scores = np.zeros((len(bags.rows), whole.shape[1]))
    for bag, size in enumerate(bags.sizes):
        start = bags.offsets[bag]
        if size == 1:  # nothing would be left
            scores[start] = whole[bag] - float(task.objective.centre)
            continue
        read = np.flatnonzero(readings.selected[start : start + size])
        blocks = np.array_split(read, min(len(read), MOST_DELETIONS))
        at_once = max(INSTANCES_PER_BATCH // size, 1)
        for first in range(0, len(blocks), at_once):
            group = blocks[first : first + at_once]
            kept = np.ones((len(group), size), dtype=bool)
            for copy, block in enumerate(group):
                kept[copy, block] = False
            without = task.read_all(bags.subset(np.full(len(group), bag)).keep(kept.ravel()))
            for block, outputs in zip(group, without.outputs[0], strict=True):
                scores[start + block] = (whole[bag] - outputs) / len(block)
    return scores


def evidence_table(
    model: TrainedModel, corpus: Corpus, evidence: Evidence, hide_text: bool = False
) -> pd.DataFrame:
    """One row for each instance of the corpus."""
    shown = corpus.texts is not None and not hide_text
    table = pd.DataFrame(
        {
            "bag": corpus.bags["bag"].to_numpy(object)[evidence.bags.owners],
            "row": corpus.instances["row"],
            "text": corpus.texts.to_pylist() if shown and corpus.texts else "",
            "selected": evidence.readings.selected,
        }
    )
    table[[f"score_{label}" for label in model.labels] or ["score"]] = evidence.scores + 0.0
    return table.join(corpus.instances.filter(["start", "end"]))
