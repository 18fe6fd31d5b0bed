"""A signed score for each instance and class."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from lightning_mil.bags import BagSet, take_ranges
from lightning_mil.corpus.corpus import Corpus
from lightning_mil.model.output import ModelOutput
from lightning_mil.model.target_model import TargetModel
from lightning_mil.targets import LabelledBags, Targets


@dataclass(frozen=True)
class Evidence:
    """What a model made of some bags. Values of instances are ``(instances, outputs)``."""

    bags: BagSet
    output: ModelOutput
    scores: np.ndarray
    neutral: np.ndarray  # for regression, the part of a score that is only the mean target
    shift: np.ndarray  # added to the outputs to choose a class
    is_exact: bool
    is_skimmed: bool  # whether only the selected texts went through the transformer
    # (instances, 2): in a text of several passages, the characters of the one that most supports
    # the bag's prediction. Otherwise -1.
    marked: np.ndarray

    def for_labelled(self, labelled: LabelledBags) -> "Evidence":
        """That of the bags with one target's label."""
        kept = take_ranges(self.bags.offsets, labelled.places)[0]
        of_instances = {name: getattr(self, name)[kept] for name in ("scores", "neutral", "marked")}
        return replace(
            self, bags=labelled.bags, output=self.output.subset(labelled.places), **of_instances
        )

    @property
    def outputs(self) -> np.ndarray:
        return self.output.outputs.numpy()

    @property
    def shifted(self) -> np.ndarray:
        """The outputs whose largest is the predicted class."""
        return np.asarray(self.outputs + self.shift)

    @property
    def selected(self) -> np.ndarray:
        return self.output.selected.numpy()

    @property
    def signed(self) -> np.ndarray:
        """The scores, with zero meaning neutral for regression too."""
        return np.asarray(self.scores - self.neutral)

    @property
    def support(self) -> np.ndarray:
        """How far each instance pushes its bag towards the bag's own prediction."""
        signed, owners = self.signed, self.bags.owners
        if signed.shape[1] > 1:
            favoured = self.shifted[0].argmax(1)
            return np.asarray(signed[np.arange(len(owners)), favoured[owners]])
        return np.asarray(signed[:, 0] * np.sign(self.bags.sums(signed)[owners, 0]))


def explain(model: TargetModel, bags: BagSet) -> Evidence:
    """The scores explain the language's outputs, without covariates.

    They are exact for additive models, and otherwise found by leaving each text out.
    """
    found = _of_instances(model, bags.in_passages)
    if bags.passages is None:
        return found
    best = found.bags.rows[bags.best_passages(found.support)]
    starts, lengths = bags.passages.starts[best], np.asarray(pc.utf8_length(found.bags.texts))[best]
    is_long = np.diff(bags.passage_offsets)[:, None] > 1
    return replace(
        found,
        bags=bags,
        output=found.output.by_text(bags),
        scores=bags.by_text(found.scores),
        neutral=bags.by_text(found.neutral),
        marked=np.where(is_long, np.column_stack([starts, starts + lengths]), -1),
    )


def _of_instances(model: TargetModel, bags: BagSet) -> Evidence:
    network, blend = model.active, model.blend
    of_network = model.network_output(bags)
    output, neutral = model.blended(bags, of_network), np.zeros((len(bags.rows), 1))
    read, is_exact = of_network.selected.numpy(), of_network.scores is not None or not network
    if of_network.scores is not None and not blend.mix:
        scores = of_network.scores.numpy()
    else:
        network_shares = network.shares(bags, of_network) if network else neutral[:, :0]
        scores = blend.shares(bags, network_shares, read)
    if is_exact:
        read = read | any(not part.reads_selection for part in blend.parts.values())
        neutral = bags.equal_shares(read) * model.mean_target
    if is_exact and blend.mix:
        # No text causes the constants, so all that were read share them, and the sum is exact.
        constants = output.of_language[0].numpy() - bags.sums(scores)
        scores = scores + bags.equal_shares(read) * constants[bags.owners]
    shift = model.decision_shift(output.is_controlled)
    scores, unmarked = model.target.centred(scores), np.full((len(bags.rows), 2), -1)
    return Evidence(bags, output, scores, neutral, shift, is_exact, model.skims, unmarked)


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
    for target, found in zip(targets, evidence, strict=True):
        names = [f"score_{label}" for label in target.labels] or ["score"]
        scores = dict(zip(names, found.scores.T + 0.0, strict=True))
        columns |= targets.headed(target, {"selected": found.selected} | scores)
        if found.bags.passages:
            ends = pd.DataFrame(
                found.marked, columns=["passage_start", "passage_end"], dtype="Int64"
            )
            columns |= targets.headed(target, dict(ends.mask(ends < 0).items()))
    if any(found.is_skimmed for found in evidence):
        columns["read"] = np.any([found.selected for found in evidence], axis=0)
    if "thread" in corpus.instances:
        columns["thread"] = corpus.instances["thread"].map("\n".join) if shown else ""
    table = pd.DataFrame(columns)
    return table.join(corpus.instances.filter(["start", "end", "file", "column"]))
