"""A trained model with all its parts."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import softmax

from lightning_mil.bags import BagSet
from lightning_mil.data.corpus import Corpus
from lightning_mil.data.embedding import bare_bags, embed
from lightning_mil.data.labels import LabelScheme
from lightning_mil.errors import InputError
from lightning_mil.pipeline.blend import Blend
from lightning_mil.tasks import BagTask
from lightning_mil.tasks.readings import Readings
from lightning_mil.text.encoder import Encoder

NEUTRAL = "neutral"


@dataclass(eq=False)
class TrainedModel:
    """Everything between a corpus and its predictions."""

    task: BagTask
    encoder: Encoder | None
    scheme: LabelScheme
    blend: Blend | None
    table_settings: dict[str, Any]
    record: dict[str, Any] = field(default_factory=dict)  # how it was trained, for reports

    @property
    def labels(self) -> list[str]:
        return list(self.scheme.names)

    def embed(self, corpus: Corpus, cache_dir: Path | None, labelled: bool = False) -> BagSet:
        """A corpus's bags, with this model's features. Without a cache, nothing is written."""
        targets = self.scheme.encode(corpus.bags["label"].tolist()) if labelled else None
        bags = bare_bags(corpus, targets)
        expected = self.task.problem.n_features
        if self.encoder is None or corpus.features is not None:
            if bags.features.shape[1] != expected:
                found = bags.features.shape[1]
                raise InputError(f"The model reads {expected} numeric features, not {found}.")
            return bags
        assert corpus.texts is not None
        encoder = self.encoder.to(self.task.device)
        if cache_dir is not None:
            return embed(corpus, bags, encoder, cache_dir)
        return replace(bags, features=torch.from_numpy(encoder.embed(corpus.texts.to_pylist())[0]))

    def outputs(self, bags: BagSet, readings: Readings | None = None) -> np.ndarray:
        """``(draws, bags, outputs)``: logits, or values for regression."""
        outputs = (readings or self.task.read_all(bags)).outputs
        return self.blend.outputs(bags, outputs) if self.blend else outputs

    def predictions(
        self, corpus: Corpus, outputs: np.ndarray, neutral_band: float = 0.0
    ) -> pd.DataFrame:
        """The predictions file. A sampled selector predicts from its first draw."""
        table = corpus.bags[["bag"]].assign(prediction=outputs[0, :, 0])
        if self.labels:
            probabilities = softmax(outputs[0], -1)
            names = np.array(self.labels, dtype=object)[probabilities.argmax(1)]
            undecided = margins(outputs[0]) < neutral_band
            table["prediction"] = np.where(undecided, NEUTRAL, names)
            table[[f"p_{label}" for label in self.labels]] = probabilities
        return table.assign(n_texts=np.diff(corpus.offsets))


def margins(logits: np.ndarray) -> np.ndarray:
    """Half the lead of the likeliest class. With two classes, the distance from 0.5."""
    probabilities = np.sort(softmax(logits, -1))
    return np.asarray((probabilities[:, -1] - probabilities[:, -2]) / 2)


def band_for_coverage(logits: np.ndarray, coverage: float) -> float:
    """The widest neutral band that leaves this share of the bags decided. It uses no label."""
    if not 0 < coverage <= 1:
        raise InputError(f"coverage must be above 0 and at most 1, not {coverage}.")
    return float(np.sort(margins(logits))[-int(np.ceil(round(coverage * len(logits), 6)))])
