"""A scikit-learn estimator over lists of texts, or of feature vectors."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from lightning_mil.cluster.trainers import LIGHTNINGS_TIPS, make_trainer
from lightning_mil.cluster.workers import ONE_DEVICE
from lightning_mil.console import muted
from lightning_mil.corpus.corpus import Corpus
from lightning_mil.corpus.given import corpus_of, holds_vectors
from lightning_mil.data import BagDataModule
from lightning_mil.tasks import ReinforcedMIL
from lightning_mil.text.encoders.pretrained import DEFAULT_ENCODER

Bags = Iterable[Any]


class _Lists(BagDataModule):
    held_out = ("val",)  # the caller tests

    def __init__(self, corpus: Corpus, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.given = corpus

    def read(self) -> Corpus:
        return self.given


class MILClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """The default model. A fifth of the groups is held out, to choose the epoch.

    Args:
        bag_size: How many texts of a bag are selected.
        encoder: A transformers model's name or folder.
        max_length: The most tokens read of a text.
        epochs: The most epochs.
        cache_dir: Where features are kept. By default, the user's cache folder.
        random_state: The seed.
    """

    def __init__(
        self,
        bag_size: int = 20,
        encoder: str = DEFAULT_ENCODER,
        max_length: int | None = None,
        epochs: int = 20,
        cache_dir: str | None = None,
        random_state: int = 0,
    ) -> None:
        self.bag_size, self.encoder, self.max_length = bag_size, encoder, max_length
        self.epochs, self.cache_dir, self.random_state = epochs, cache_dir, random_state

    def fit(self, bags: Bags, labels: Sequence[Any], groups: Sequence[Any] | None = None) -> Self:
        """``groups`` keeps each group on one side of the inner validation split."""
        self.classes_, numbers = np.unique(labels, return_inverse=True)
        roles = {"label": numbers.tolist()} | ({} if groups is None else {"group": list(groups)})
        data = _Lists(
            corpus_of(bags := list(bags), None, holds_vectors(bags), **roles),
            encoder=self.encoder,
            max_length=self.max_length,
            cache_dir=self.cache_dir,
            seed=self.random_state,
        )
        task = ReinforcedMIL(bag_size=self.bag_size, epochs=self.epochs)
        with muted(LIGHTNINGS_TIPS):
            make_trainer(ONE_DEVICE | {"max_epochs": self.epochs}).fit(task, data)
        self.predictor_ = task.predictor()
        return self

    def predict_proba(self, bags: Bags) -> np.ndarray:
        check_is_fitted(self)
        return self.predictor_.predict_proba(bags)

    def predict(self, bags: Bags) -> np.ndarray:
        check_is_fitted(self)
        return np.asarray(self.classes_[[*map(int, self.predictor_.predict(bags))]])
