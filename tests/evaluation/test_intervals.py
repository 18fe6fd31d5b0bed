"""A 95% interval covers the truth, and is not much wider than it has to be.

With so few samples, a true coverage of 96% may show as 92%. ``benchmarks/intervals.py`` has more.
"""

import numpy as np
import pandas as pd
import pytest

from lightning_mil.evaluation import bootstrap, intervals, metrics
from lightning_mil.evaluation.people import by_person
from lightning_mil.runs.summary import summarise
from lightning_mil.targets import Classes, Number
from tests.evaluation.worlds import DESIGNS, WORLDS, fixed_models, pooled_folds


@pytest.fixture
def _fewer_resamples(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLES", 250)
    monkeypatch.setattr(bootstrap, "RESAMPLES_AT_ONCE", 250)


def check(found, n_people):
    table = pd.DataFrame(found).T
    assert (table["covered"] >= 0.92).all(), table
    assert n_people < 40 or (table["width"] <= 1.5).all(), table


@pytest.mark.usefixtures("_fewer_resamples")
@pytest.mark.parametrize(
    ("world", "n_people", "design"),
    [
        *((world, 10, "one bag") for world in WORLDS),
        ("good", 10, "diary"),
        ("good", 40, "one bag"),
        ("no signal", 40, "alike bags"),
        ("number, no signal", 40, "trait"),
        ("weak number", 40, "one bag"),
        ("weak number", 40, "long diary"),
        ("good number", 10, "diary"),
        ("skewed number", 20, "alike bags"),
    ],
)
def test_coverage_and_width(world, n_people, design):
    repeats = 600 if "number" in world and design != "long diary" else 250  # numbers cost less
    check(fixed_models(world, n_people, design, repeats, seed=0), n_people)


@pytest.mark.usefixtures("_fewer_resamples")
@pytest.mark.parametrize(
    ("world", "design"),
    [
        ("no signal", "one bag"),
        ("number, no signal", "one bag"),
        ("number, nearly constant", "alike bags"),
        ("good number", "one bag"),
    ],
)
def test_pooled_folds_cover_the_score_on_new_people(world, design):
    found = pooled_folds(world, 60, design, repeats=200, seed=0)
    check(found, 60)
    assert next(iter(found.values()))["above"] <= 0.05, "luck passes for a finding"


@pytest.mark.usefixtures("_fewer_resamples")
def test_a_class_of_a_few_people():
    found = fixed_models("rare class", 40, "alike bags", repeats=250, seed=0)
    assert found.pop("auroc")["covered"] >= 0.92  # a high AUROC's interval is wide, as the docs say
    check(found, 40)


def plain_bootstraps_width(target, metric, tested):
    counts = np.random.default_rng(0).multinomial(n := tested.groups[-1] + 1, [1 / n] * n, 1000)
    scores = metrics.WEIGHTED[metric](counts[:, tested.groups], tested.outputs[0], tested.truth)
    return np.ptp(np.quantile(scores, [0.025, 0.975]))


@pytest.mark.parametrize("world", ["good", "weak number"])
@pytest.mark.parametrize(("n_people", "design"), [(40, "long diary"), (100, "diary")])
def test_one_extreme_bag_does_not_weigh_as_a_person(world, n_people, design):
    """Over several samples, since a plain bootstrap's own width varies by a tenth."""
    (target, sample), random = WORLDS[world], np.random.default_rng(0)
    tests = [sample(random, n_people, DESIGNS[design])[0] for _ in range(3)]
    for metric in target.reported:
        width = sum(np.ptp(intervals.interval(target, metric, tested)) for tested in tests)
        plain = sum(plain_bootstraps_width(target, metric, tested) for tested in tests)
        assert 0.95 < width / plain < 1.5


@pytest.mark.usefixtures("_fewer_resamples")
def test_a_gain_in_r2_on_few_bags_is_not_needlessly_wide():
    for world in ("number, no signal", "weak number"):
        gain = fixed_models(world, 20, "one bag", repeats=250, seed=0)["gain in r2"]
        assert gain["covered"] >= 0.92
        assert gain["width"] < 1.5


@pytest.mark.parametrize("bags_each", [1, 30])
def test_ten_right_people_are_no_certainty(bags_each):
    target, groups = Classes(("a", "b")), np.arange(10).repeat(bags_each)
    tested = intervals.ScoredBags(target.as_outputs(groups % 2)[None], groups % 2, groups)
    low, high = intervals.interval(target, "macro_f1", tested)
    assert (low, high) == pytest.approx((0.025**0.1, 1), abs=0.04)  # Clopper and Pearson's


@pytest.mark.parametrize("n_bags", [1, 50])
@pytest.mark.parametrize("world", ["good", "good number"])
def test_one_person_proves_nothing(world, n_bags):
    target, sample = WORLDS[world]
    ours, theirs = (
        own._replace(groups=0 * own.groups)
        for own in sample(np.random.default_rng(0), n_bags, DESIGNS["one bag"])
    )
    for score in (
        intervals.scored(target, target.headline, ours),
        intervals.gained(target, ours, theirs),
    ):
        assert np.isfinite(score).all()
        assert score.high - score.low > 0.5


def test_people_keep_their_folds():
    people = np.array(["b", "a", "b", "c", "a", "c"], object)
    truth, folds = np.array([1.0, 2, 1, 3, 2, 3]), np.array([1, 0, 1, 2, 0, 2])
    persons = by_person(intervals.ScoredBags(truth[None, :, None], truth, people, folds), people)
    assert (persons.truth.tolist(), persons.folds.tolist()) == ([1, 2, 3], [1, 0, 2])


def test_a_comparison_of_small_folds_has_the_interval_of_the_pooled_ones():
    target, sample = WORLDS["good number"]
    tested, cells = sample(np.random.default_rng(0), 40, DESIGNS["one bag"])[0], []
    for fold in range(5):
        own = tested.subset(tested.groups // 8 == fold)
        row = {"method": "rl", "seed": 0, "fold": fold, "val_r2": 0.0}
        row["r2"] = target.measure("r2", own.outputs, own.truth)
        stored = {"groups": own.groups, "targets": own.truth, "predicted": own.outputs[..., 0]}
        cells.append({"row": row, "target": {"labels": []}} | stored)
    pooled = intervals.interval(target, "r2", tested._replace(folds=tested.groups // 8))
    assert summarise(cells).loc[0, ["low", "high"]].tolist() == pytest.approx(pooled)
    assert np.ptp(pooled) > np.ptp(intervals.interval(target, "r2", tested))


@pytest.mark.parametrize("seed", range(8))
def test_rounding_takes_no_perfect_score_past_one(seed):
    random = np.random.default_rng(seed)
    truth, values, groups = np.arange(24) % 2, random.normal(size=24), np.arange(24)
    sure = intervals.ScoredBags(
        (9 * np.eye(2)[truth] + values[:, None] * [0, 1])[None], truth, groups
    )
    exact = intervals.ScoredBags(3 * values[None, :, None], values, groups)
    for metric in ("auroc", "macro_f1", "accuracy"):
        assert 0.999 < max(intervals.scored(Classes(("a", "b")), metric, sure)) <= 1
    assert 0.999 < max(intervals.scored(Number(), "pearson_r", exact)) <= 1
