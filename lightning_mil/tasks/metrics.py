"""Scores of predictions."""

import statistics
from collections.abc import Sequence

import torch
import torchmetrics.functional.classification as classification
import torchmetrics.functional.regression as regression
from torch import Tensor

CALIBRATION_BINS = 10


def headline_name(n_classes: int) -> str:
    return "macro_f1" if n_classes else "r2"


def headline(outputs: Tensor, targets: Tensor, n_classes: int) -> Tensor:
    """Macro-F1 of ``(bags, classes)`` logits, or R2 of ``(bags, 1)`` values."""
    if n_classes:
        return classification.multiclass_f1_score(
            outputs.argmax(-1), targets, n_classes, average="macro", validate_args=False
        )
    if len(targets) < 2:
        return outputs.new_zeros(())
    # torchmetrics takes any sum of squares under 1e-4 for zero, so scores must not be tiny.
    spread, centre = torch.std_mean(targets.double())
    spread = torch.where(spread > 0, spread, 1.0)
    return regression.r2_score((outputs[:, 0] - centre) / spread, (targets - centre) / spread)


def selection_score(metrics: dict[str, float]) -> float:
    """What chooses epochs and trials. AUROC steadies macro-F1, which jumps on few bags."""
    return statistics.fmean(
        metrics[name] for name in ("macro_f1", "auroc", "r2") if name in metrics
    )


def score_outputs(outputs: Tensor, targets: Tensor, labels: Sequence[str]) -> dict[str, float]:
    """Every metric of ``(draws, bags, outputs)``, each as the mean over the draws."""
    draws = [_score_draw(draw.double(), targets, labels) for draw in outputs]
    return {name: sum(float(draw[name]) for draw in draws) / len(draws) for name in draws[0]}


def _score_draw(outputs: Tensor, targets: Tensor, labels: Sequence[str]) -> dict[str, Tensor]:
    n = len(labels)
    scores = {headline_name(n): headline(outputs, targets, n)}
    if not n:
        errors = outputs[:, 0] - targets
        return scores | {"mae": errors.abs().mean(), "rmse": errors.square().mean().sqrt()}
    predicted, probabilities = outputs.argmax(-1), outputs.softmax(-1)
    present = targets.unique().tolist()
    scores["accuracy"] = (predicted == targets).double().mean()
    if len(present) > 1:
        areas = [classification.binary_auroc(probabilities[:, c], targets == c) for c in present]
        scores["auroc"] = torch.stack(areas).mean()
    scores["log_loss"] = torch.nn.functional.cross_entropy(outputs, targets)
    scores["calibration_error"] = classification.multiclass_calibration_error(
        probabilities, targets, n, CALIBRATION_BINS
    )
    by_class = classification.multiclass_f1_score(predicted, targets, n, average=None)
    return scores | {f"f1_{label}": f1 for label, f1 in zip(labels, by_class, strict=True)}
