"""What a user would do without this library. Each returns validation and test outputs."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import normalize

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
    """Balanced logistic regression, or ridge, on TF-IDF.

    Validation chooses the penalty, and whether pairs of words count.
    """
    vocabulary = Vocabulary.fit(train)
    if not vocabulary.terms:
        return majority(train, val, test, n_classes)
    with_pairs = [vocabulary.transform(bags) for bags in (train, val, test)]
    words = np.flatnonzero([" " not in term for term in vocabulary.terms])
    words_only = [normalize(inputs[:, words]) for inputs in with_pairs]
    candidates = [
        outputs
        for inputs in (words_only, with_pairs)
        for outputs in _by_penalty(inputs, train.targets, n_classes)
    ]

    def validation_score(outputs: list[np.ndarray]) -> float:
        return float(
            headline(torch.from_numpy(outputs[0][0]), torch.from_numpy(val.targets), n_classes)
        )

    # A tie goes to pairs and the weaker penalty, which are usually better on text.
    return list(max(reversed(candidates), key=validation_score))


def _by_penalty(
    inputs: list[Any], targets: np.ndarray, n_classes: int
) -> Iterator[list[np.ndarray]]:
    train, *held_out = inputs
    logistic = LogisticRegression(class_weight="balanced", solver="newton-cg", warm_start=True)
    for c in INVERSE_PENALTIES:
        if n_classes:
            with warnings.catch_warnings(action="ignore"):  # of slow convergence
                logistic.set_params(C=c).fit(train, targets)
            outputs = [np.log(logistic.predict_proba(x).clip(min=1e-30)) for x in held_out]
        else:
            ridge = Ridge(1 / c).fit(train, targets)
            outputs = [ridge.predict(x)[:, None] for x in held_out]
        yield [values[None].astype(float) for values in outputs]


BASELINES = {"majority": majority, "tfidf": tfidf}
