"""Scores of a model on labelled bags, and their uncertainty."""

import numpy as np
import pandas as pd
import torch

from lightning_mil.bags import BagSet
from lightning_mil.data.corpus import Corpus
from lightning_mil.pipeline.model import TrainedModel
from lightning_mil.tasks.metrics import score_outputs
from lightning_mil.tasks.readings import Readings

RESAMPLES = 1000


def score(outputs: np.ndarray, targets: np.ndarray, labels: list[str]) -> dict[str, float]:
    return score_outputs(torch.from_numpy(outputs), torch.from_numpy(targets), labels)


def evaluate(
    model: TrainedModel, corpus: Corpus, bags: BagSet, readings: Readings | None = None
) -> tuple[dict[str, float], np.ndarray]:
    """The metrics and the outputs of ``bags``, whose rows are rows of ``corpus``."""
    readings = readings or model.task.read_all(bags)
    outputs = model.outputs(bags, readings)
    metrics = score(outputs, bags.targets, model.labels)
    if "witness" in corpus.instances:
        witnesses = corpus.instances["witness"].to_numpy()[bags.rows]
        if witnesses.any():
            metrics["witness_recall"] = float(readings.selected[witnesses].mean())
    return metrics, outputs


def prefixed(prefix: str, metrics: dict[str, float]) -> dict[str, float]:
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def decisions(outputs: np.ndarray) -> np.ndarray:
    """Class numbers or values, from ``(..., outputs)``."""
    return outputs.argmax(-1) if outputs.shape[-1] > 1 else outputs[..., 0]


def resample_groups(n_groups: int) -> np.ndarray:
    """How often each group is drawn in each bootstrap sample."""
    shares = np.full(n_groups, 1 / n_groups)
    return np.random.default_rng(0).multinomial(n_groups, shares, RESAMPLES).astype(np.float32)


def weighted_scores(
    weights: np.ndarray, predicted: np.ndarray, targets: np.ndarray, n_classes: int
) -> np.ndarray:
    """Macro-F1 or R2 under each row of bag weights, as the mean over ``predicted``'s draws."""
    if not n_classes:
        centred = targets - targets.mean()
        count = weights.sum(1).clip(min=1)
        total = weights @ centred**2 - (weights @ centred) ** 2 / count
        error = weights @ ((predicted - targets) ** 2).mean(0)
        return np.asarray(1 - error / np.where(total > 1e-12 * error, total, np.nan))
    true = np.eye(n_classes, dtype=np.float32)[targets]
    scores = []
    for draw in np.eye(n_classes, dtype=np.float32)[predicted]:
        named = weights @ (true + draw)
        f1 = 2 * (weights @ (true * draw)) / named.clip(min=1e-9)
        scores.append(f1.sum(1) / (named > 0).sum(1).clip(min=1))
    return np.asarray(np.mean(scores, 0))


def central_range(samples: np.ndarray) -> tuple[float, float]:
    """The middle 95% of bootstrap samples."""
    low, high = np.nanquantile(samples, [0.025, 0.975]) if np.isfinite(samples).any() else (0, 0)
    return float(low), float(high)


def interval(outputs: np.ndarray, targets: np.ndarray, groups: np.ndarray) -> tuple[float, float]:
    """A 95% bootstrap interval, over groups, of the headline score."""
    codes, distinct = pd.factorize(groups)
    n_classes = outputs.shape[-1] if outputs.shape[-1] > 1 else 0
    weights = resample_groups(len(distinct))[:, codes]
    return central_range(weighted_scores(weights, decisions(outputs), targets, n_classes))
