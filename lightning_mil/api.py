"""The Python interface: ``fit``, ``analyze``, ``load`` and ``Predictor``."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from lightning_mil.bags import BagSet
from lightning_mil.blend.fitting import BlendPart
from lightning_mil.covariates import N_TEXTS
from lightning_mil.data import BagDataModule, TableDataModule
from lightning_mil.data.adapting import table_arguments, with_table_options
from lightning_mil.data.assembly import as_list
from lightning_mil.data.corpus import Corpus
from lightning_mil.data.embedding import bags_for
from lightning_mil.data.given import corpus_of, covariates_of
from lightning_mil.errors import InputError
from lightning_mil.evidence.cautions import cautions_about
from lightning_mil.evidence.contexts import score_contexts
from lightning_mil.evidence.scores import evidence_table, explain
from lightning_mil.model.bag_model import BagModel
from lightning_mil.recipes.recipe import Recipe, with_blend_and_alert
from lightning_mil.runs.analyze import analyze as run_study
from lightning_mil.runs.fit import fit_run
from lightning_mil.runs.monitor import Call, Monitor, settings_of_streams
from lightning_mil.runs.suggest import suggest as suggest_texts
from lightning_mil.store.folder import ModelFolder
from lightning_mil.study.questions import File, Questions
from lightning_mil.tasks import BagTask, DocumentConvNet, ReinforcedMIL
from lightning_mil.text.encoder import Encoder

Bags = Iterable[Any]


def fit(
    data: BagDataModule,
    out: str | os.PathLike[str],
    model: BagTask | None = None,
    *,
    blend: Sequence[BlendPart] | None = None,
    convnet: DocumentConvNet | None = None,
    hide_text: bool | None = None,
    trainer: dict[str, Any] | None = None,
) -> dict[str, float]:
    """Do what the ``fit`` command does, and return its metrics.

    ``trainer`` holds arguments of Lightning's ``Trainer``. Under DDP, only the first process gets
    the metrics.
    """
    task = with_blend_and_alert(model := model or ReinforcedMIL(), blend)
    metrics = fit_run(
        Recipe(data, task, convnet, trainer or {}), Path(out).expanduser(), hide_text=hide_text
    )
    if task is not model and task.is_built:  # the caller's model ends up trained
        model.take_trained(task.state_dict())
    return metrics or {}


def analyze(
    data: BagDataModule,
    out: str | os.PathLike[str],
    model: BagTask | None = None,
    *,
    folds: int = 5,
    jobs: int = 1,
    dictionary: File | Sequence[File] | None = None,
    concepts: File | dict[str, Any] | None = None,
    estimate: str | Sequence[str] | None = None,
    hide_text: bool | None = None,
    trainer: dict[str, Any] | None = None,
) -> dict[str, pd.DataFrame]:
    """Do what the ``analyze`` command does, and return its tables by the names of their files."""
    recipe = Recipe(data, model or ReinforcedMIL(), trainer=trainer or {})
    asked = Questions.read(dictionary, concepts, estimate)
    study = run_study(recipe, asked, folds, Path(out).expanduser(), jobs, hide_text=hide_text)
    return {**study.tables, "table": study.headline} if study else {}


def suggest(data: BagDataModule, description: str | None = None, n: int = 20) -> pd.DataFrame:
    """The table that the ``suggest`` command writes: the texts that are most worth a verdict."""
    return suggest_texts(data, description, n)[0]


def load(run: str | os.PathLike[str], allow: Iterable[type] = ()) -> "Predictor":
    """Open a run, or a copy of its model folder. ``allow`` names classes of yours that it uses."""
    task, encoder = ModelFolder(Path(run).expanduser(), allow).load()
    return Predictor(task.model, encoder)


class Predictor:
    """A trained model, from ``load``.

    A bag is a list of texts, or of feature vectors for a model that was trained on those. For a
    model that splits documents into sentences, it may also be one string. For one that was trained
    on features and texts, it is a list of ``(text, vector)`` pairs. A DataFrame with the columns
    of the training table is a bag for any model.

    ``covariates`` is a DataFrame, or a dict of lists, with one row for each bag. A model that
    reads covariates needs them, unless an empty list asks for a prediction from the texts alone.
    """

    def __init__(self, model: BagModel, encoder: Encoder | None) -> None:
        self._model, self._encoder = model, encoder

    @property
    def targets(self) -> list[str]:
        return self._model.targets.names

    def of(self, target: str) -> "Predictor":
        """The model of one of its targets."""
        return Predictor(self._model.of(target), self._encoder)

    @property
    def labels(self) -> list[str]:
        """The class names, in the order of ``predict_proba``'s columns. Empty for regression."""
        if len(self.targets) > 1:
            raise InputError(f"Choose one of the targets {self.targets} with `.of(name)`.")
        return list(self._model.only.target.labels)

    def predict(self, bags: Bags, neutral_band: float = 0.0, covariates: Any = None) -> list[Any]:
        """A label or a number for each bag or, of several targets, a dict of those by name.

        With a band, a bag whose probability is that close to 0.5 gets the label ``neutral``.
        """
        if not (listed := list(bags)):
            return []
        table = self.predictions(listed, neutral_band, covariates)
        if len(self.targets) > 1:
            return list(table[self.targets].to_dict("records"))
        return list(table["prediction"].tolist())

    def predictions(
        self, bags: Bags, neutral_band: float = 0.0, covariates: Any = None
    ) -> pd.DataFrame:
        """The predictions file as a table. ``bag`` counts from 0."""
        output = self._model.read(self._checked(list(bags), covariates))
        return self._model.predictions([output], neutral_band).astype({"bag": int})

    def predict_proba(self, bags: Bags, covariates: Any = None) -> np.ndarray:
        """``(bags, labels)``."""
        if not self.labels:
            raise InputError("This model predicts a number, so it has no probabilities.")
        if not (listed := list(bags)):
            return np.zeros((0, len(self.labels)))
        output = self._model.read(self._checked(listed, covariates))
        return output.outputs[0].softmax(-1).numpy()

    def explain(self, bags: Bags) -> pd.DataFrame:
        """``evidence.csv`` as a table. ``bag`` and ``row`` count from 0 in what was given."""
        corpus, embedded = self._read(list(bags))
        evidence = [explain(model, embedded) for model in self._model]
        return evidence_table(self._model.targets, corpus, evidence).astype({"bag": int})

    def running_scores(self, bags: Bags) -> list[np.ndarray]:
        """For each bag, the probability of the alerts' class after each text, in their order."""
        embedded = self._read(list(bags), max_texts=False)[1]
        return np.split(
            expit(self._model.only.score_streams(embedded).logits), embedded.offsets[1:-1]
        )

    def monitor(
        self,
        table: Any = None,
        state: str | os.PathLike[str] | None = None,
        *,
        verdicts: Any = None,
        forget: Sequence[str] | str = (),
        changed: bool = False,
        alert: dict[str, float] | None = None,
        **columns: Any,
    ) -> pd.DataFrame:
        """What the ``monitor`` command writes, for a DataFrame or a file.

        ``columns`` are arguments of ``TableDataModule``, where the training table's differ.
        """
        schema = self._model.schema
        unused = dict.fromkeys(("label", "classes", "group"))
        settings: dict[str, Any] = table_arguments(schema) | unused | settings_of_streams(schema)
        data = with_table_options(TableDataModule(table, **settings | columns), schema, ())
        place = None if state is None else os.fspath(state)
        call = Call(place, verdicts, as_list(forget), changed, alert or {})
        pieces = None if table is None and state else data.pieces()
        return Monitor(self._model, self._encoder).run(pieces, call)

    def score_contexts(
        self, phrases: Sequence[str], bags: Bags, labels: Iterable[Any], contexts: Iterable[Any]
    ) -> pd.DataFrame:
        """Fit a classifier to the labelled bags of each context, and score each phrase in each."""
        corpus, embedded = self._read(list(bags), label=list(labels), context=list(contexts))
        names = corpus.bags["context"].to_numpy(object)
        phrases = [phrases] if isinstance(phrases, str) else phrases
        return score_contexts(self._model, self._encoder, embedded, names, phrases)

    def _checked(self, bags: list[Any], covariates: Any) -> BagSet:
        embedded, table = self._read(bags)[1], self._model.schema.table
        cells = covariates_of(bags, covariates, table)
        if N_TEXTS in (table.get("covariates") or []) and not (
            isinstance(covariates, list) and not covariates
        ):
            cells.setdefault(N_TEXTS, embedded.sizes.astype(str).astype(object))
        cautions_about(self._model, embedded := replace(embedded, covariates=cells))
        return embedded

    def _read(
        self, bags: list[Any], max_texts: bool = True, **of_bags: list[Any]
    ) -> tuple[Corpus, BagSet]:
        schema = self._model.schema
        table = schema.table if max_texts else schema.table | {"max_texts": None}
        corpus = corpus_of(bags, table, has_features=self._encoder is None, **of_bags)
        return corpus, bags_for(
            schema, self._encoder, corpus, None, corpus.labels if "label" in of_bags else None
        )
