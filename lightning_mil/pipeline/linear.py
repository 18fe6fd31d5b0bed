"""Linear models of whole bags, whose outputs split exactly over instances."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import sparse
from sklearn.linear_model import Ridge
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.utils.class_weight import compute_sample_weight

from lightning_mil.bags import BagSet
from lightning_mil.text.words import Vocabulary

INNER_FOLDS = 4
FEW_GROUPS, INNER_FOLDS_OF_FEW = 200, 20  # a small corpus cannot spare a quarter
PAIR_WEIGHT = 0.4  # word pairs are many and rare, and at full weight their noise drowns the words
INSTANCES_AT_ONCE = 4096
MOST_LANDMARKS = 1024
SHARPNESS = (0.5, 1.0, 2.0, 4.0)  # a mix of bandwidths, so that none has to be chosen
PENALTIES = (0.1, 1.0, 10.0, 100.0)  # times the inputs' total variance


@dataclass(eq=False)
class Landmarks:
    """Describes an instance by its Gaussian similarity to some training instances."""

    points: np.ndarray  # (landmarks, features)
    scale: np.ndarray  # (features,)

    def __call__(self, features: torch.Tensor) -> torch.Tensor:
        points, scale = torch.from_numpy(self.points), torch.from_numpy(self.scale)
        centre = points.mean(0)
        distances = torch.cdist((features - centre) / scale, (points - centre) / scale)
        closeness = distances.square_().div_(-len(scale))
        return sum((closeness * s).exp_() for s in SHARPNESS) / len(SHARPNESS)  # type: ignore[return-value]


@dataclass(eq=False)
class LinearPart:
    """A linear model on a bag's TF-IDF, its mean features, or its mean similarity to landmarks."""

    weights: np.ndarray  # (inputs, outputs)
    intercept: np.ndarray
    vocabulary: Vocabulary | None = None
    landmarks: Landmarks | None = None

    def outputs(self, bags: BagSet) -> np.ndarray:
        if self.vocabulary:
            return np.asarray(self.vocabulary.transform(bags) @ self.weights + self.intercept)
        return np.asarray(bags.sums(self.shares(bags)) + self.intercept)

    def shares(self, bags: BagSet) -> np.ndarray:
        """``(instances, outputs)``. A bag's shares and the intercept sum to its outputs."""
        if self.vocabulary:
            return np.asarray(self.vocabulary.shares(bags) @ self.weights)
        scores = [inputs.numpy() @ self.weights for _, inputs in _inputs(bags, self.landmarks)]
        return np.asarray(np.concatenate(scores) / bags.sizes[bags.owners, None])


def fit_words(
    train: BagSet, groups: np.ndarray, n_classes: int
) -> tuple[LinearPart, np.ndarray] | None:
    """The model and its held-out outputs, or None if no two bags share a word."""
    if train.texts is None or not (vocabulary := Vocabulary.fit(train)).terms:
        return None
    vocabulary = vocabulary.weighing_pairs(PAIR_WEIGHT)
    part, held_out = _fit_ridge(vocabulary.transform(train), train.targets, groups, n_classes)
    part.vocabulary = vocabulary
    return part, held_out


def fit_features(
    train: BagSet, groups: np.ndarray, n_classes: int
) -> tuple[LinearPart, np.ndarray]:
    """The model and its held-out outputs."""
    means = _means(train, None)
    deviation = means.std(0)
    scale = np.where(deviation > 1e-6, deviation, np.inf)
    part, held_out = _fit_ridge(means / scale, train.targets, groups, n_classes)
    part.weights = part.weights / scale[:, None]
    return part, held_out


def fit_kernel(train: BagSet, groups: np.ndarray, n_classes: int) -> tuple[LinearPart, np.ndarray]:
    """Ridge with a Gaussian set kernel, by Nystroem's approximation.

    An encoder's features are made to be read linearly. A user's own numbers are not.
    """
    points = train.sample_features(MOST_LANDMARKS)
    deviation = points.std(0, correction=0)
    landmarks = Landmarks(points.numpy(), torch.where(deviation > 0, deviation, 1).numpy())
    values, vectors = np.linalg.eigh(landmarks(points).double().numpy())
    kept = values > 1e-5 * values.max()
    whitening = vectors[:, kept] / np.sqrt(values[kept])
    inputs = _means(train, landmarks) @ whitening
    part, held_out = _fit_ridge(inputs, train.targets, groups, n_classes)
    return LinearPart(whitening @ part.weights, part.intercept, landmarks=landmarks), held_out


def _inputs(bags: BagSet, landmarks: Landmarks | None) -> Iterator[tuple[slice, torch.Tensor]]:
    for start in range(0, len(bags.rows), INSTANCES_AT_ONCE):
        chunk = slice(start, start + INSTANCES_AT_ONCE)
        features = bags.instance_features(chunk)
        yield chunk, landmarks(features) if landmarks else features


def _means(bags: BagSet, landmarks: Landmarks | None) -> np.ndarray:
    width = len(landmarks.points) if landmarks else bags.features.shape[1]
    sums = torch.zeros(len(bags), width, dtype=torch.float64)
    for chunk, inputs in _inputs(bags, landmarks):
        sums.index_add_(0, torch.from_numpy(bags.owners[chunk]), inputs.double())
    return np.asarray(sums.numpy() / bags.sizes[:, None])


def _fit_ridge(
    inputs: Any, targets: np.ndarray, groups: np.ndarray, n_classes: int
) -> tuple[LinearPart, np.ndarray]:
    """Ridge on centred class indicators, with the penalty chosen by grouped cross-validation."""
    if n_classes:
        wanted = np.eye(n_classes)[targets] - 1 / n_classes
        weights = compute_sample_weight("balanced", targets)
    else:
        wanted, weights = (targets - targets.mean())[:, None], np.ones(len(targets))
    mirror = np.array([[1.0, -1.0]]) if n_classes == 2 else np.eye(wanted.shape[1])
    wanted = wanted[:, : len(mirror)]  # the second of two classes is minus the first
    is_sparse = sparse.issparse(inputs)
    variance = max(
        float((inputs * inputs).sum() / len(targets) - (inputs.mean(0) ** 2).sum()), 1e-6
    )
    n_groups = len(set(groups))
    n_folds = min(n_groups, INNER_FOLDS if n_groups > FEW_GROUPS else INNER_FOLDS_OF_FEW)
    folds = GroupKFold(n_folds) if n_folds > 1 else None
    penalties = PENALTIES[:-1] if is_sparse else PENALTIES
    ridges = [Ridge(penalty * variance, tol=3e-3) for penalty in penalties]

    def held_out(ridge: Ridge) -> np.ndarray:
        if folds is None:
            return np.asarray(np.zeros_like(wanted))
        options = {"groups": groups, "cv": folds, "params": {"sample_weight": weights}}
        return np.reshape(cross_val_predict(ridge, inputs, wanted, **options), wanted.shape)

    def agreement(outputs: np.ndarray) -> float:
        # A cosine, not an error: the blend rescales the outputs anyway.
        return float(weights @ (outputs * wanted).sum(1)) / float(
            np.sqrt(weights @ (outputs**2).sum(1)) + 1e-12
        )

    ridge, outputs = max(((r, held_out(r)) for r in ridges), key=lambda pair: agreement(pair[1]))
    ridge.fit(inputs, wanted, sample_weight=weights)
    coefficients = np.atleast_2d(ridge.coef_).T @ mirror
    return LinearPart(coefficients, np.atleast_1d(ridge.intercept_) @ mirror), outputs @ mirror
