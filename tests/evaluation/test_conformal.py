"""The interval round a predicted number covers new people, and stays on the label's scale."""

from dataclasses import replace

import numpy as np
import pytest

from lightning_mil.blend.conformal import Conformal, Margin, scale_of
from tests.corpora import random_bags
from tests.evaluation.worlds import varying


def fitted(truth, outputs, groups):
    bags = replace(random_bags([1] * len(truth), n_features=1), targets=truth, groups=groups)
    return Conformal.fit(bags, bags, outputs[:, None], None)


@pytest.mark.parametrize("level", [0.9, 0.95])
@pytest.mark.parametrize("shared", [0, 0.3, 0.8, 1])
@pytest.mark.parametrize(("n_people", "bags_each"), [(40, 1), (40, 30), (100, 10)])
def test_coverage_and_width(n_people, bags_each, shared, level):
    random, groups = np.random.default_rng(0), np.arange(n_people).repeat(bags_each)
    new, covered, margins = random.normal(size=(2, 20_000)), [], []
    for _ in range(50):
        outputs, errors = varying(random.normal, groups, 2, shared).T
        margin = fitted(outputs + errors, outputs, groups).margin(level, is_controlled=False)
        ends = margin.columns(new[0])
        covered.append(np.mean((ends["low"] <= new.sum(0)) & (new.sum(0) <= ends["high"])))
        margins.append(margin.margin)
    assert np.mean(covered) > level - 0.01
    assert np.median(margins) < (1.35 if shared > 0.5 or bags_each == 1 else 1.1) * np.quantile(
        np.abs(new[1]), level
    )


def test_an_interval_stays_on_the_scale():
    random = np.random.default_rng(0)
    truth = random.integers(1, 6, 200).astype(float)
    conformal = fitted(truth, truth + random.normal(size=200), np.arange(200))
    ends = Conformal(**conformal.arrays()).margin(0.9, False).columns(np.array([0.8, 3, 4.1]))
    assert (ends["low"][0], ends["high"][2]) == (1, 5)
    assert 1 < ends["low"][1] < ends["high"][1] < 5


@pytest.mark.parametrize(
    ("labels", "ends"),
    [
        ([1.2, 3, 4.8], [1, 5]),
        ([1, 2, 5], [1, 5]),
        ([0.03, 0.7], [0, 0.7]),
        ([18, 18, 40, 73], [18, 80]),
        ([-2.5, -2.5, 2.5, 2.5], [-2.5, 2.5]),
        ([3, 3], [3, 3]),
    ],
)
def test_the_ends_of_a_scale(labels, ends):
    assert scale_of(np.array(labels, float), np.arange(len(labels))) == pytest.approx(ends)


def test_too_few_people_give_an_infinite_interval():
    truth = np.arange(8.0)
    assert fitted(truth, truth + 0.1, np.arange(8)).margin(0.9, False) == Margin(np.inf)


def test_errors_that_were_stored_without_a_scale_give_an_unbounded_interval():
    stored = np.stack([np.arange(1.0, 20), np.arange(1, 20) / 20])
    ends = Conformal(language=stored).margin(0.9, False).columns(np.zeros(1))
    assert (ends["low"], ends["high"]) == (-19, 19)
