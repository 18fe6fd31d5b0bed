"""A signed score for each instance and class."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from lightning_mil.bags import INSTANCES_PER_BATCH, BagSet, take_ranges
from lightning_mil.data.corpus import Corpus
from lightning_mil.targets import Known, Targets
from lightning_mil.tasks import BagTask
from lightning_mil.tasks.reading import Reading

MOST_DELETIONS = 256  # a bag; more texts than that are left out in blocks


@dataclass(frozen=True)
class Evidence:
    """What a model made of some bags. Values of instances are ``(instances, outputs)``."""

    bags: BagSet
    reading: Reading
    scores: np.ndarray
    neutral: np.ndarray  # for regression, the part of a score that is only the mean target
    is_exact: bool
    is_skimmed: bool  # whether only the selected texts went through the transformer

    def of(self, known: Known) -> "Evidence":
        """That of the bags with one target's label."""
        kept = take_ranges(self.bags.offsets, known.places)[0]
        reading = self.reading.subset(known.places)
        return Evidence(
            known.bags,
            reading,
            self.scores[kept],
            self.neutral[kept],
            self.is_exact,
            self.is_skimmed,
        )

    @property
    def outputs(self) -> np.ndarray:
        return self.reading.outputs.numpy()

    @property
    def selected(self) -> np.ndarray:
        return self.reading.selected.numpy()

    @property
    def signed(self) -> np.ndarray:
        """The scores, with zero meaning neutral for regression too."""
        return np.asarray(self.scores - self.neutral)

    @property
    def support(self) -> np.ndarray:
        """How far each instance pushes its bag towards the bag's own prediction."""
        signed, owners = self.signed, self.bags.owners
        if signed.shape[1] > 1:
            favoured = self.outputs[0].argmax(1)
            return np.asarray(signed[np.arange(len(owners)), favoured[owners]])
        return np.asarray(signed[:, 0] * np.sign(self.bags.sums(signed)[owners, 0]))


def explain(task: BagTask, bags: BagSet) -> Evidence:
    """For a model of one target. The scores explain the language's outputs, without covariates.

    They are exact for additive models, and otherwise found by leaving each text out.
    """
    network, blend = task.read_all(bags, blended=False), task.blend
    reading, neutral = task.blended(bags, network), np.zeros((len(bags.rows), 1))
    if network.scores is None:
        scores = blend.shares(bags, _leave_one_out(task, bags, network), network.selected.numpy())
    else:
        scores, read = network.scores.numpy(), network.selected.numpy()
        if blend.mix:
            caused = scores - _equal_shares(bags, read) * task.resting_output()
            scores, read = blend.shares(bags, caused, read), read | bool(blend.parts)
            # No text causes the constants, so all that were read share them, and the sum is exact.
            constants = reading.of_language[0].numpy() - bags.sums(scores)
            scores = scores + _equal_shares(bags, read) * constants[bags.owners]
        neutral = _equal_shares(bags, read) * float(task.objective.centre)
    return Evidence(
        bags, reading, task.target.centred(scores), neutral, network.scores is not None, task.skims
    )


def _equal_shares(bags: BagSet, among: np.ndarray) -> np.ndarray:
    return np.asarray((among / bags.sums(among.astype(int))[bags.owners])[:, None])


def _leave_one_out(task: BagTask, bags: BagSet, network: Reading) -> np.ndarray:
    whole, selected = network.outputs[0].numpy(), network.selected.numpy()
    scores = np.zeros((len(bags.rows), whole.shape[1]))
    for bag, size in enumerate(bags.sizes):
        start = bags.offsets[bag]
        if size == 1:  # nothing would be left
            scores[start] = whole[bag] - float(task.objective.centre)
            continue
        read = np.flatnonzero(selected[start : start + size])
        blocks = np.array_split(read, min(len(read), MOST_DELETIONS))
        at_once = max(INSTANCES_PER_BATCH // size, 1)
        for first in range(0, len(blocks), at_once):
            group = blocks[first : first + at_once]
            kept = np.ones((len(group), size), dtype=bool)
            for copy, block in enumerate(group):
                kept[copy, block] = False
            without = task.read_all(
                bags.subset(np.full(len(group), bag)).keep(kept.ravel()), blended=False
            )
            for block, outputs in zip(group, without.outputs[0].numpy(), strict=True):
                scores[start + block] = (whole[bag] - outputs) / len(block)
    return scores


def evidence_table(
    targets: Targets, corpus: Corpus, evidence: Sequence[Evidence], hide_text: bool = False
) -> pd.DataFrame:
    """One row for each instance of the corpus, from each target's evidence."""
    shown = corpus.texts is not None and not hide_text
    columns = {
        "bag": corpus.bags["bag"].to_numpy(object)[evidence[0].bags.owners],
        "row": corpus.instances["row"],
        "text": corpus.texts.to_pylist() if shown and corpus.texts else "",
    }
    for target, own in zip(targets, evidence, strict=True):
        names = [f"score_{label}" for label in target.labels] or ["score"]
        scores = dict(zip(names, own.scores.T + 0.0, strict=True))
        columns |= targets.headed(target, {"selected": own.selected} | scores)
    if any(own.is_skimmed for own in evidence):
        columns["read"] = np.any([own.selected for own in evidence], axis=0)
    table = pd.DataFrame(columns)
    return table.join(corpus.instances.filter(["start", "end", "file", "column"]))
