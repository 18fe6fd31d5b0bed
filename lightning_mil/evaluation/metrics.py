"""Each metric, once. Each takes ``(resamples, bags)`` weights, and gives one value a resample."""

import numpy as np

CALIBRATION_BINS = 10


def _totals(weights: np.ndarray, kinds: np.ndarray, n_kinds: int) -> np.ndarray:
    """The weight of each kind of bag."""
    cells = n_kinds * np.arange(len(weights))[:, None] + kinds
    totals = np.bincount(cells.ravel(), weights.ravel(), len(weights) * n_kinds)
    return totals.reshape(len(weights), n_kinds)


def class_f1(weights: np.ndarray, logits: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """``(resamples, classes)``. NaN for a class that is neither true nor predicted."""
    predicted, n = logits.argmax(-1), logits.shape[-1]
    named = _totals(weights, truth, n) + _totals(weights, predicted, n)
    right = _totals(weights * (predicted == truth), truth, n)
    return np.asarray(2 * right / np.where(named > 0, named, np.nan))


def macro_f1(weights: np.ndarray, logits: np.ndarray, truth: np.ndarray) -> np.ndarray:
    return np.asarray(np.nanmean(class_f1(weights, logits, truth), 1))


def auroc(weights: np.ndarray, logits: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """The mean, over the classes that occur, of the area for one class against the rest."""
    areas = []
    for label in np.unique(truth):
        # Log-odds, since the probabilities of sure answers round to ties.
        odds = logits[:, label] - np.logaddexp.reduce(np.delete(logits, label, 1), 1)
        levels, level = np.unique(odds, return_inverse=True)
        inside, outside = (
            _totals(weights * side, level, len(levels)) for side in (truth == label, truth != label)
        )
        outranked = outside.cumsum(1) - outside / 2
        areas.append((inside * outranked).sum(1) / (inside.sum(1) * outside.sum(1)))
    return np.asarray(np.mean(areas, 0).clip(0, 1))  # rounding can pass 1


def r2(weights: np.ndarray, values: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """0 where the truth does not vary."""
    centred = truth - truth.mean()
    total = weights @ centred**2 - (weights @ centred) ** 2 / weights.sum(1)
    error = weights @ (values[:, 0] - truth) ** 2
    varies = (total > 0) & (np.ptp(truth) > 0)
    return np.where(varies, 1 - error / np.where(varies, total, 1), 0.0)


def pearson_r(weights: np.ndarray, values: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """0 where either side does not vary."""
    if not (np.ptp(values) and np.ptp(truth)):
        return np.zeros(len(weights))
    shares = weights / weights.sum(1, keepdims=True)
    x, y = values[:, 0] - values.mean(), truth - truth.mean()
    xy, xx, yy = (
        shares @ (a * b) - (shares @ a) * (shares @ b) for a, b in ((x, y), (x, x), (y, y))
    )
    return np.asarray((xy / np.sqrt((xx * yy).clip(1e-300))).clip(-1, 1))


def mae(weights: np.ndarray, values: np.ndarray, truth: np.ndarray) -> np.ndarray:
    return np.asarray(weights @ np.abs(values[:, 0] - truth) / weights.sum(1))


def accuracy(weights: np.ndarray, logits: np.ndarray, truth: np.ndarray) -> np.ndarray:
    return np.asarray((weights @ (logits.argmax(-1) == truth) / weights.sum(1)).clip(0, 1))


def calibration_bins(confidence: np.ndarray) -> np.ndarray:
    return np.asarray(np.minimum(confidence * CALIBRATION_BINS, CALIBRATION_BINS - 1), dtype=int)


def calibration_error(confidence: np.ndarray, right: np.ndarray) -> float:
    """The expected gap between the predicted class's probability and its being right."""
    gaps = np.bincount(calibration_bins(confidence), confidence - right)
    return float(np.abs(gaps).sum() / len(right))


def selection_score(metrics: dict[str, float]) -> float:
    """What chooses epochs and trials. AUROC steadies macro-F1, which jumps on few bags."""
    return float(np.mean([metrics[name] for name in CHOOSING if name in metrics]))


def prefixed(prefix: str, metrics: dict[str, float]) -> dict[str, float]:
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


WEIGHTED = {each.__name__: each for each in (macro_f1, auroc, accuracy, r2, pearson_r, mae)}
CHOOSING = ("macro_f1", "auroc", "r2")
NAMES = {
    "macro_f1": "macro-F1",
    "auroc": "AUROC",
    "accuracy": "accuracy",
    "r2": "R\N{SUPERSCRIPT TWO}",
    "pearson_r": "Pearson's r",
    "mae": "MAE",
}
