"""The Python interface: ``fit``, ``load`` and ``Predictor``."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax

from lightning_mil.bags import BagSet
from lightning_mil.data import BagDataModule
from lightning_mil.data.assembly import LISTS, Columns, assemble
from lightning_mil.data.cells import Table
from lightning_mil.data.corpus import Corpus
from lightning_mil.errors import InputError
from lightning_mil.evidence.contexts import score_contexts
from lightning_mil.evidence.scores import evidence_table, explain
from lightning_mil.experiments.run import fit_run
from lightning_mil.pipeline.folder import ModelFolder
from lightning_mil.pipeline.model import TrainedModel
from lightning_mil.pipeline.stages import Recipe
from lightning_mil.tasks import BagTask, DocumentConvNet, ReinforcedMIL
from lightning_mil.tasks.base import BlendPart

Bags = Iterable[Any]


def fit(
    data: BagDataModule,
    out: str | os.PathLike[str],
    model: BagTask | None = None,
    *,
    blend: Sequence[BlendPart] | None = None,
    convnet: DocumentConvNet | None = None,
    hide_text: bool = False,
    trainer: dict[str, Any] | None = None,
) -> dict[str, float]:
    """Do what the ``fit`` command does, and return its metrics.

    ``trainer`` holds arguments of Lightning's ``Trainer``. Under DDP, only the first process gets
    the metrics.
    """
    recipe = Recipe(data, model or ReinforcedMIL(), blend, convnet, trainer or {})
    return fit_run(recipe, Path(out).expanduser(), hide_text=hide_text) or {}


def load(run: str | os.PathLike[str], allow: Iterable[type] = ()) -> "Predictor":
    """Open a run, or a copy of its model folder. ``allow`` names classes of yours that it uses."""
    return Predictor(ModelFolder(Path(run).expanduser(), allow).load())


class Predictor:
    """A trained model, from ``load``.

    A bag is a list of texts, or of feature vectors for a model that was trained on those. For a
    model that splits documents into sentences, it may also be one string.
    """

    def __init__(self, model: TrainedModel) -> None:
        self._model = model

    @property
    def labels(self) -> list[str]:
        """The class names, in the order of ``predict_proba``'s columns. Empty for regression."""
        return self._model.labels

    def predict(self, bags: Bags, neutral_band: float = 0.0) -> list[Any]:
        """A label or, for regression, a number for each bag.

        With a band, a bag whose probability is that close to 0.5 gets the label ``neutral``.
        """
        if not (listed := list(bags)):
            return []
        corpus, embedded = self._read(listed)
        table = self._model.predictions(corpus, self._model.outputs(embedded), neutral_band)
        return list(table["prediction"].tolist())

    def predict_proba(self, bags: Bags) -> np.ndarray:
        """``(bags, labels)``."""
        if not self.labels:
            raise InputError("This model predicts a number, so it has no probabilities.")
        if not (listed := list(bags)):
            return np.zeros((0, len(self.labels)))
        return np.asarray(softmax(self._model.outputs(self._read(listed)[1])[0], -1))

    def explain(self, bags: Bags) -> pd.DataFrame:
        """``evidence.csv`` as a table. ``bag`` and ``row`` count from 0 in what was given."""
        corpus, embedded = self._read(list(bags))
        table = evidence_table(self._model, corpus, explain(self._model, embedded))
        return table.astype({"bag": int})

    def score_contexts(
        self, phrases: Sequence[str], bags: Bags, labels: Iterable[Any], contexts: Iterable[Any]
    ) -> pd.DataFrame:
        """Fit a classifier to the labelled bags of each context, and score each phrase in each."""
        corpus, embedded = self._read(list(bags), label=list(labels), context=list(contexts))
        names = corpus.bags["context"].to_numpy(object)
        phrases = [phrases] if isinstance(phrases, str) else phrases
        return score_contexts(self._model, embedded, names, phrases)

    def _read(self, bags: list[Any], **of_bags: list[Any]) -> tuple[Corpus, BagSet]:
        settings = self._model.table_settings
        has_texts = self._model.encoder is not None
        corpus = corpus_of(bags, has_texts, settings.get("sentences", False), **of_bags)
        if settings.get("max_texts"):
            corpus = corpus.first_instances(settings["max_texts"])
        return corpus, self._model.embed(corpus, None, labelled="label" in of_bags)


def corpus_of(bags: list[Any], has_texts: bool, sentences: bool, **of_bags: list[Any]) -> Corpus:
    """A corpus of Python lists, with one value a bag for each role in ``of_bags``."""
    if sentences:
        bags = [[bag] if isinstance(bag, str) else bag for bag in bags]
    if not all(isinstance(bag, (*LISTS, pd.Series)) for bag in bags):
        raise InputError('Each bag must be a list, as in [["a text", "another"], ["a third"]].')
    if any(len(values) != len(bags) for values in of_bags.values()):
        raise InputError(f"Give one {' and one '.join(of_bags)} for each of the {len(bags)} bags.")
    owners = [number for number, bag in enumerate(bags) for _ in range(len(bag))]
    cells = {"bag": owners, "instance": [instance for bag in bags for instance in bag]}
    cells |= {role: [values[owner] for owner in owners] for role, values in of_bags.items()}
    table = Table("the input", cells, [row for bag in bags for row in range(len(bag))])
    columns = Columns("bag", "instance" if has_texts else None, **{role: role for role in of_bags})
    corpus = assemble(table, columns, [] if has_texts else ["instance"], sentences)
    if empty := set(range(len(bags))) - set(map(int, corpus.bags["bag"])):
        raise InputError(f"Bag {min(empty)} has no text, so nothing can be said of it.")
    return corpus
