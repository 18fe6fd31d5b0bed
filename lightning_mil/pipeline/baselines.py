"""What a user would do without this library. Each returns validation and test outputs."""

import copy
import warnings

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge

from lightning_mil.bags import BagSet
from lightning_mil.tasks.metrics import headline
from lightning_mil.text.words import Vocabulary

INVERSE_PENALTIES = (0.1, 1.0, 10.0, 100.0, 1000.0)


def majority(train: BagSet, val: BagSet, test: BagSet, n_classes: int) -> list[np.ndarray]:
    """The commonest class, or the mean, for the validation and the test bags."""
    if n_classes:
        constant = np.log(np.bincount(train.targets) / len(train))
    else:
        constant = np.array([train.targets.mean()])
    return [np.tile(constant, (1, len(bags), 1)) for bags in (val, test)]


def tfidf(train: BagSet, val: BagSet, test: BagSet, n_classes: int) -> list[np.ndarray]:
    """Balanced logistic regression, or ridge, on TF-IDF, with the penalty tuned on validation."""
    vocabulary = Vocabulary.fit(train)
    if not vocabulary.terms:
        return majority(train, val, test, n_classes)
    x_train, x_val, x_test = (vocabulary.transform(bags) for bags in (train, val, test))
    logistic = LogisticRegression(class_weight="balanced", solver="newton-cg", warm_start=True)

    def fitted(c: float) -> LogisticRegression | Ridge:
        model = logistic.set_params(C=c) if n_classes else Ridge(1 / c)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            return copy.deepcopy(model.fit(x_train, train.targets))

    def outputs(model: LogisticRegression | Ridge, inputs: object) -> np.ndarray:
        if n_classes:
            return np.log(model.predict_proba(inputs).astype(float).clip(min=1e-30))
        return np.asarray(model.predict(inputs), dtype=float)[:, None]

    def validation_score(model: LogisticRegression | Ridge) -> float:
        predicted, targets = torch.from_numpy(outputs(model, x_val)), torch.from_numpy(val.targets)
        return float(headline(predicted, targets, n_classes))

    # A tie goes to the weaker penalty, which is usually the better one on text.
    best = max(reversed([fitted(c) for c in INVERSE_PENALTIES]), key=validation_score)
    return [outputs(best, inputs)[None] for inputs in (x_val, x_test)]


BASELINES = {"majority": majority, "tfidf": tfidf}
