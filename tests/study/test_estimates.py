import importlib

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

from lightning_mil.study.estimates import PredictionPowered
from lightning_mil.study.formulas import Formula
from lightning_mil.study.sampling import Sampling


@pytest.fixture(scope="module")
def ppi_py():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NUMBA_DISABLE_JIT", "1")  # compiling it would take 8 seconds
        return importlib.import_module("ppi_py")


def world(random, n=600, quality=1.0):
    """Predictions are shrunk, as a model's are, so their own gap between the sexes is too small."""
    terms = np.column_stack([np.ones(n), random.random(n) < 0.5, random.normal(size=n)])
    truth = terms @ [1, 0.8, 0.3] + random.normal(size=n)
    predictions = 1 + 0.4 * (quality * truth + random.normal(0, 0.5, n))
    return terms, np.where(np.arange(n) < n // 3, truth, np.nan), predictions


def alone(n, weights=None):
    return Sampling(np.arange(n), {}, np.ones(n) if weights is None else weights)


@pytest.mark.parametrize("n_terms", [1, 3])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("quality", [1.0, 0.1, -1.0])
def test_estimates_are_those_of_ppi_python(n_terms, is_weighted, quality, ppi_py):
    random = np.random.default_rng(0)
    terms, truth, predictions = world(random, quality=quality)
    terms, weights = terms[:, :n_terms], random.lognormal(0, 0.5 * is_weighted, 600)
    fit = PredictionPowered(terms, truth, predictions, alone(600, weights))
    data = (terms[:200], truth[:200], predictions[:200], terms[200:], predictions[200:])
    options = {"alpha": 0.05, "w": weights[:200], "w_unlabeled": weights[200:]}
    np.testing.assert_allclose(fit.from_everyone()[1:], ppi_py.ppi_ols_ci(*data, **options))
    theirs = sm.WLS(truth[:200], terms[:200], weights[:200]).fit(cov_type="HC0")
    np.testing.assert_allclose(fit.from_labelled().estimate, theirs.params)
    np.testing.assert_allclose(fit.from_labelled()[1:], theirs.conf_int().T, atol=1e-3)
    if n_terms == 1 and not is_weighted:  # its weighted one changes with the scale's zero
        mean = ppi_py.ppi_mean_ci(data[1], data[2], data[4], **options)
        np.testing.assert_allclose(fit.from_everyone()[1:], mean, atol=1e-3)


def test_a_person_counts_once_and_so_does_a_cluster():
    random = np.random.default_rng(0)
    data = world(random)
    once = PredictionPowered(*data, alone(600)).from_everyone()
    people = np.arange(600).repeat(random.integers(1, 5, 600))
    several = Sampling(people, {}, np.ones(len(people)))
    np.testing.assert_allclose(
        PredictionPowered(*(own[people] for own in data), several).from_everyone(), once
    )
    twins = Sampling(np.arange(1200), {"pair": np.arange(1200) // 2}, np.ones(1200))
    paired = PredictionPowered(*(own.repeat(2, 0) for own in data), twins).from_everyone()
    np.testing.assert_allclose(paired, once, atol=2e-3)


@pytest.mark.parametrize(("quality", "widest"), [(1.0, 0.85), (0.0, 1.01)])
def test_intervals_cover_a_gap_that_the_predictions_understate(quality, widest):
    random, covered, widths = np.random.default_rng(0), [], []
    for _ in range(200):
        fit = PredictionPowered(*world(random, quality=quality), alone(600))
        ours, theirs = fit.from_everyone(), fit.from_labelled()
        covered.append(ours.low[1] < 0.8 < ours.high[1])
        widths.append((ours.high - ours.low)[1] / (theirs.high - theirs.low)[1])
    assert np.mean(covered) >= 0.92
    assert np.mean(widths) < widest


def test_a_formula_takes_names_as_r_and_spreadsheets_write_them():
    formula = Formula("`my label` ~ age.group * `hours worked` + log(x) + C(`site.id`)")
    assert formula.outcome == "my label"
    assert formula.variables == ["age.group", "hours worked", "site.id", "x"]
    columns = {
        "age.group": [1.0, 2, 3],
        "hours worked": [5, 7, None],
        "x": 1.0,
        "site.id": [1, 2, 3],
    }
    terms = formula.terms(pd.DataFrame(columns).dropna())
    assert terms.to_numpy().tolist() == [[1, 1, 5, 0, 0, 5], [1, 2, 7, 0, 1, 14]]
