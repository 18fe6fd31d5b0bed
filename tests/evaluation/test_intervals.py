"""A 95% interval covers the truth, however few the test bags."""

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import f1_score, r2_score, roc_auc_score

from lightning_mil.evaluation import intervals, metrics
from lightning_mil.targets import Classes, Number

REPEATS = 250


def sizes_of_groups(random, n_bags, grouped):
    """Each bag's group. A group's bags share their label and most of their error."""
    sizes = random.integers(1, 6, n_bags) if grouped else np.ones(n_bags, int)
    return np.arange(n_bags).repeat(sizes)[:n_bags]


def errors(random, groups, width, draw):
    shared = draw((groups.max() + 1, width))[groups]
    return 0.9 * shared + 0.44 * random.normal(size=shared.shape)


def classes(shares, strength):
    def sample(random, n_bags, grouped):
        groups = sizes_of_groups(random, n_bags, grouped)
        truth = random.choice(len(shares), n_bags, p=shares)[groups]
        noise = errors(random, groups, len(shares), lambda size: random.normal(size=size))
        logits = noise + strength * np.eye(len(shares))[truth] + np.log(shares) / 2
        return intervals.ScoredBags(logits[None], truth, groups)

    return Classes(tuple("abcd"[: len(shares)])), sample


def numbers(noise, skewed):
    def sample(random, n_bags, grouped):
        draw = (
            (lambda size: random.exponential(size=size) - 1) if skewed else random.standard_normal
        )
        groups = sizes_of_groups(random, n_bags, grouped)
        signal, error = errors(random, groups, 2, draw).T
        return intervals.ScoredBags(signal[None, :, None], signal + noise * error, groups)

    return Number(), sample


WORLDS = {
    "weak": classes([0.5, 0.5], 0.4),
    "nearly perfect": classes([0.5, 0.5], 2.6),
    "rare class": classes([0.85, 0.15], 1.5),
    "four classes": classes([0.4, 0.3, 0.2, 0.1], 1.2),
    "weak number": numbers(3.0, skewed=False),
    "good number": numbers(0.5, skewed=False),
    "skewed number": numbers(1.0, skewed=True),
}
CASES = [
    (world, metric)
    for world, (target, _) in WORLDS.items()
    for metric in (("macro_f1", "auroc") if target.labels else target.reported)
]


def coverage(world, metric, n_bags, grouped, repeats=REPEATS):
    """The share of intervals that hold the true value, and their median width."""
    (target, sample), random = WORLDS[world], np.random.default_rng(n_bags)
    true_value = target.measure(metric, *sample(random, 100_000, grouped)[:2])
    ends = []
    while len(ends) < repeats:
        tested = sample(random, n_bags, grouped)
        if len(set(tested.truth)) > 1:
            ends.append(intervals.interval(target, metric, tested))
    low, high = np.array(ends).T
    return np.mean((low <= true_value) & (true_value <= high)), np.median(high - low)


@pytest.fixture
def _fewer_resamples(monkeypatch):
    monkeypatch.setattr(intervals, "RESAMPLES", 200)
    monkeypatch.setattr(intervals, "RESAMPLES_AT_ONCE", 200)


@pytest.mark.usefixtures("_fewer_resamples")
@pytest.mark.parametrize(("n_bags", "grouped"), [(10, False), (10, True), (50, True), (150, False)])
@pytest.mark.parametrize(("world", "metric"), CASES)
def test_coverage(world, metric, n_bags, grouped):
    """``benchmarks/intervals.py`` has the sizes between."""
    covered, width = coverage(world, metric, n_bags, grouped)
    assert covered >= (0.9 if metric in ("pearson_r", "mae") else 0.92)
    if n_bags == 150 and not grouped and metric != "mae":
        assert width < 0.45, "an interval that says nothing always covers"


def test_ten_right_answers_are_no_certainty():
    target, truth = Classes(("a", "b")), np.arange(10) % 2
    tested = intervals.ScoredBags(target.as_outputs(truth)[None], truth, np.arange(10))
    low, high = intervals.interval(target, "macro_f1", tested)
    assert (low, high) == pytest.approx((0.025**0.1, 1), abs=0.04)  # Clopper and Pearson's


@pytest.mark.usefixtures("_fewer_resamples")
@pytest.mark.parametrize("world", ["weak", "nearly perfect", "good number"])
@pytest.mark.parametrize("n_bags", [10, 50])
def test_equal_methods_seldom_show_a_gain(world, n_bags):
    (target, sample), random = WORLDS[world], np.random.default_rng(0)
    covered = []
    for _ in range(150):
        tested = sample(random, n_bags, grouped=False)
        ours, theirs = (
            [tested._replace(outputs=tested.outputs + noise)]
            for noise in random.normal(0, 0.5, (2, *tested.outputs.shape))
        )
        low, high = intervals.gain_interval(target, ours, theirs)
        covered.append(low <= 0 <= high)
    assert np.mean(covered) >= 0.92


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


@pytest.mark.usefixtures("_fewer_resamples")
@pytest.mark.parametrize("n_bags", [20, 150])
@pytest.mark.parametrize("world", ["weak number", "skewed number"])
@pytest.mark.parametrize("shrunk_to", [0.0, 0.9])
def test_the_coverage_of_a_gain_in_a_number(world, n_bags, shrunk_to):
    (target, sample), random = WORLDS[world], np.random.default_rng(n_bags)

    def pair(n):
        ours = sample(random, n, True)
        return ours, ours._replace(outputs=shrunk_to * ours.outputs)

    true_gain = np.subtract(*(target.measure("r2", *tested[:2]) for tested in pair(100_000)))
    _, low, high = np.array([intervals.gained(target, *pair(n_bags)) for _ in range(REPEATS)]).T
    assert np.mean((low <= true_gain) & (true_gain <= high)) >= 0.92


def test_pearsons_r_is_scipys():
    tested = WORLDS["skewed number"][1](np.random.default_rng(0), 50, False)
    expected = stats.pearsonr(tested.outputs.ravel(), tested.truth).statistic
    assert Number().score(*tested[:2])["pearson_r"] == pytest.approx(expected)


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
