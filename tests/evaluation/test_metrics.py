"""Our resampling metrics give what the usual libraries give."""

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score, r2_score, roc_auc_score
from torchmetrics import functional

from lightning_mil.evaluation import bootstrap, metrics


@pytest.mark.parametrize("seed", range(5))
def test_weighted_metrics_equal_scikit_learns(seed):
    random = np.random.default_rng(seed)
    logits, truth = random.normal(size=(30, 3)).round(), random.integers(0, 2 + seed % 2, 30)
    weights = random.integers(1, 4, (1, 30))
    options = {"sample_weight": weights[0]}
    expected = f1_score(truth, logits.argmax(1), average="macro", **options)
    assert metrics.macro_f1(weights, logits, truth) == pytest.approx(expected)
    expected = roc_auc_score(truth % 2, logits[:, 1] - logits[:, 0], **options)
    assert metrics.auroc(weights, logits[:, :2], truth % 2) == pytest.approx(expected)
    values = random.normal(size=30)
    expected = r2_score(values, logits[:, 0], **options)
    assert metrics.r2(weights, logits[:, :1], values) == pytest.approx(expected)


@pytest.mark.parametrize("n_classes", [2, 4])
def test_a_weighted_class_metric_is_torchmetrics_on_repeated_bags(n_classes):
    random = np.random.default_rng(n_classes)
    truth, counts = np.arange(60) % n_classes, random.integers(0, 4, (3, 60))
    logits = random.normal(size=(60, n_classes)) + np.eye(n_classes)[truth]
    for name, theirs, average in (
        ("macro_f1", functional.f1_score, "macro"),
        ("auroc", functional.auroc, "macro"),
        ("accuracy", functional.accuracy, "micro"),
    ):
        options = {"task": "multiclass", "num_classes": n_classes, "average": average}
        expected = [
            theirs(*(torch.tensor(each.repeat(own, 0)) for each in (logits, truth)), **options)
            for own in counts
        ]
        np.testing.assert_allclose(metrics.WEIGHTED[name](counts, logits, truth), expected, 1e-5)


@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        ("r2", functional.r2_score),
        ("pearson_r", functional.pearson_corrcoef),
        ("mae", functional.mean_absolute_error),
    ],
)
def test_a_weighted_number_metric_is_torchmetrics_on_repeated_bags(name, theirs):
    random = np.random.default_rng(0)
    values, counts = random.exponential(size=60), random.integers(0, 4, (3, 60))
    truth = values + random.normal(size=60)
    expected = [
        theirs(*(torch.tensor(each.repeat(own)) for each in (values, truth))) for own in counts
    ]
    ours = metrics.WEIGHTED[name](counts, values[:, None], truth)
    np.testing.assert_allclose(ours, expected, 1e-5)


def test_the_calibration_error_is_torchmetrics():
    random = np.random.default_rng(0)
    shares, truth = random.dirichlet([1, 1, 1], 200), random.integers(0, 3, 200)
    expected = functional.calibration_error(
        torch.tensor(shares), torch.tensor(truth), "multiclass", n_bins=10, num_classes=3
    )
    ours = metrics.calibration_error(shares.max(1), shares.argmax(1) == truth)
    assert ours == pytest.approx(expected.item(), abs=1e-6)


@pytest.mark.parametrize("name", ["r2", "pearson_r", "mae"])
def test_a_bags_influence_is_the_slope_of_the_metric(name):
    values, truth = np.random.default_rng(0).normal(size=(2, 20))
    nudged, plain = (
        metrics.WEIGHTED[name](1 + step * np.eye(20), values[:, None], truth) for step in (1e-6, 0)
    )
    slopes = (nudged - plain) / 1e-6
    np.testing.assert_allclose(
        bootstrap.derivatives(name, values[:, None], truth), slopes, atol=1e-5
    )
