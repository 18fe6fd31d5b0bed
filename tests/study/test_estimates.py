import importlib

import formulaic
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import optimize, stats
from statsmodels.stats.proportion import proportion_confint

import lightning_mil
from lightning_mil import InputError
from lightning_mil.data import TableDataModule
from lightning_mil.evaluation.clusters import clustered_variance
from lightning_mil.evaluation.estimates import estimate
from lightning_mil.evaluation.least_squares import LeastSquares
from lightning_mil.study.comparisons import compare
from lightning_mil.study.describing import coefficients
from lightning_mil.study.formulas import Formula
from lightning_mil.study.population import estimates_table
from lightning_mil.study.regression import Design, associations
from lightning_mil.study.sampling import Sampling
from lightning_mil.tasks import ReinforcedMIL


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
    return np.where(np.arange(n) < n // 3, truth, np.nan), predictions, terms


def yes_or_no(random, share=0.3, trait=None):
    """400 people's answers, of which the first 100 are known, and a good model's predictions."""
    trait = stats.norm.ppf(share) + (random.normal(size=400) if trait is None else trait)
    answers = np.where(np.arange(400) < 100, trait > 0, np.nan)
    return answers, stats.norm.cdf(trait + random.normal(0, 0.7, 400))


@pytest.mark.parametrize("n_terms", [1, 3])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("quality", [1.0, 0.1, -1.0])
def test_with_many_labels_values_are_those_of_ppi_python(n_terms, is_weighted, quality, ppi_py):
    random = np.random.default_rng(0)
    truth, predictions, terms = world(random, 6000, quality)
    terms, weights = terms[:, :n_terms], random.lognormal(0, 0.5 * is_weighted, 6000)
    ours = estimate(truth, predictions, terms, weights=weights)
    data = (terms[:2000], truth[:2000], predictions[:2000], terms[2000:], predictions[2000:])
    options = {"w": weights[:2000], "w_unlabeled": weights[2000:]}
    widths, theirs = ours.high - ours.low, ppi_py.ppi_ols_ci(*data, alpha=0.05, **options)
    assert (widths < 1.03 * (theirs[1] - theirs[0])).all()
    # It fits the unlabelled rows' predictions, where we fit everyone's.
    values = ppi_py.ppi_ols_pointestimate(*data, lam=ours.prediction_weight, **options)
    assert (np.abs(ours.value - values) < 0.02 * widths).all()
    alone = sm.WLS(truth[:2000], terms[:2000], weights[:2000]).fit()
    np.testing.assert_allclose(estimate(truth, None, terms, weights=weights).value, alone.params)


@pytest.mark.parametrize("n_yes", [0, 1, 10, 39, 40])
def test_a_share_has_wilsons_interval_and_a_gap_a_score_interval(n_yes):
    answers, is_other = np.r_[np.arange(40) < n_yes, np.arange(60) < 20], np.arange(100) >= 40
    _, low, high, _ = estimate(answers, terms=np.c_[np.ones(100), is_other])
    wilson = proportion_confint(n_yes, 40, method="wilson")
    np.testing.assert_allclose([low[0], high[0]], wilson, atol=0.003)  # ours divides by n - 1
    for gap in (low[1], high[1]):
        likeliest = optimize.minimize_scalar(
            lambda p, gap=gap: -stats.binom.logpmf([n_yes, 20], [40, 60], [p, p + gap]).sum(),
            bounds=(max(0, -gap), min(1, 1 - gap)),
        ).x
        shares = likeliest + np.array([0, gap])
        error = np.sqrt((shares * (1 - shares) / [40, 60]).sum())
        assert abs(20 / 60 - n_yes / 40 - gap) / error == pytest.approx(1.96, abs=0.03)


def test_leverage_and_degrees_are_those_of_the_full_matrices():
    random = np.random.default_rng(0)
    terms, clusters = world(random, 60)[2], random.integers(7, size=60)
    fit = LeastSquares(terms, random.lognormal(size=60), np.ones(60, bool))
    by_cluster = (clusters == np.arange(7)[:, None]) * fit.influence[1]
    scores = by_cluster @ (np.eye(60) - terms @ fit.influence)
    corrections = (by_cluster**2).sum(1) / (scores**2).sum(1)
    sizes = np.linalg.eigvalsh(scores.T @ (corrections[:, None] * scores))
    ours = fit.leverage(1, clusters)
    np.testing.assert_allclose(ours.corrections, corrections)
    assert ours.degrees == pytest.approx(sizes.sum() ** 2 / (sizes @ sizes))


def small_category(random):
    return estimate(*yes_or_no(random), np.c_[np.ones(400), np.arange(400) % 100 < 6]), 0.0


def rare_share(random):
    return estimate(*yes_or_no(random, 0.03)), 0.03


def five_clusters(random):
    clusters = random.integers(5, size=400)
    trait = 0.6 * random.normal(size=5)[clusters] + 0.8 * random.normal(size=400)
    return estimate(*yes_or_no(random, trait=trait), clusters=[clusters]), 0.3


def clusters_that_have_terms(random):
    sites = np.arange(400) % 2
    return estimate(*yes_or_no(random), np.eye(2)[sites], clusters=[sites]), 0.3


def skewed_weights(random):
    return estimate(*yes_or_no(random), weights=random.lognormal(0, 1.5, 400)), 0.3


def unequal_chances(random):
    trait = stats.norm.ppf(0.1) + random.normal(size=2000)
    predictions = stats.norm.cdf(trait + random.normal(0, 0.7, 2000))
    chances = 0.03 + 0.3 * predictions
    answers = np.where(random.random(2000) < chances, trait > 0, np.nan)
    return estimate(answers, predictions, chances=chances), 0.1


def a_class_left_out(random):
    kinds = random.choice(3, 400, p=[0.35, 0.35, 0.3])
    predictions = (kinds > 0) + random.normal(0, 0.2, 400)
    is_labelled = np.arange(400) < 100
    answers = np.where(is_labelled & (kinds < 2), kinds, np.nan)
    return estimate(answers, predictions, left_out=is_labelled & (kinds == 2)), 0.5


@pytest.mark.parametrize(
    "design",
    [
        *(small_category, rare_share, five_clusters, clusters_that_have_terms),
        *(skewed_weights, unequal_chances, a_class_left_out),
    ],
)
def test_intervals_cover_from_few_answers(design):
    random = np.random.default_rng(0)
    found, truths = zip(*(design(random) for _ in range(200)), strict=True)
    values, lows, highs = np.array([each[:3] for each in found])[:, :, -1].T
    assert np.mean((lows <= truths) & (truths <= highs)) >= 0.92
    assert np.mean(highs - lows) < 2 * 3.92 * values.std(), "it does not cover by width alone"


def test_a_share_stays_within_0_and_1_whatever_the_model_and_the_design():
    random = np.random.default_rng(0)
    for _ in range(100):
        answers, predictions = yes_or_no(random, random.choice([0.001, 0.02, 0.98, 0.999]))
        sites = np.eye(3)[np.arange(400) % 3]
        values, lows, highs, _ = estimate(
            answers,
            predictions * random.choice([0, 1, 50]),
            np.c_[np.ones(400), sites[:, 1:]],
            weights=random.lognormal(0, random.choice([0, 2]), 400),
            clusters=[random.integers(n, size=400) for n in random.integers(1, 30, 2)],
        )
        assert 0 <= lows[0] <= values[0] <= highs[0] <= 1
        assert (highs - lows > 0.05).all()


def test_a_person_counts_once_and_so_does_a_cluster():
    random = np.random.default_rng(0)

    def table(truth, predictions, terms, bags, people, **clusters):
        sampling = Sampling(people, clusters, np.ones(len(bags)))
        of_bags = pd.DataFrame(terms[bags]), truth[bags], predictions[bags], bags < 0
        return estimates_table(*of_bags, sampling).iloc[:, 1:7]

    truth, predictions, terms = world(random)
    each, several = np.arange(600), np.arange(600).repeat(random.integers(1, 5, 600))
    for answers in (truth, truth * 0):
        once = table(answers, predictions, terms, each, each)
        repeated = table(answers, predictions, terms, several, several)
        np.testing.assert_allclose(repeated, once, atol=1e-8)
    twins = table(truth, predictions, terms, each.repeat(2), np.arange(1200), pair=each.repeat(2))
    np.testing.assert_allclose(twins, table(truth, predictions, terms, each, each), atol=0.005)


@pytest.mark.parametrize(("quality", "widest"), [(1.0, 0.85), (0.0, 1.01)])
def test_intervals_cover_a_gap_that_the_predictions_understate(quality, widest):
    random, covered, widths = np.random.default_rng(0), [], []
    for _ in range(200):
        truth, predictions, terms = world(random, quality=quality)
        ours, theirs = estimate(truth, predictions, terms), estimate(truth, None, terms)
        covered.append(ours.low[1] < 0.8 < ours.high[1])
        widths.append((ours.high - ours.low)[1] / (theirs.high - theirs.low)[1])
    assert np.mean(covered) >= 0.92
    assert np.mean(widths) < widest


def studied(people, out, formulas, **options):
    """Each person has two instances, which show their ``signal``."""
    table = people.assign(bag=range(len(people))).loc[people.index.repeat(2)]
    noise = np.random.default_rng(0).normal(0, 0.3, (2, len(table)))
    table = table.assign(f0=table.pop("signal") + noise[0], f1=noise[1])
    data = TableDataModule(table.reset_index(drop=True), features="f*", seed=0, **options)
    model = ReinforcedMIL(epochs=1, members=2)
    return lightning_mil.analyze(data, out, model, folds=2, estimate=formulas)


@pytest.mark.usefixtures("short_epochs")
@pytest.mark.filterwarnings("error:.*a random part")
def test_a_class_that_is_left_out_is_left_out_of_the_unlabelled_too(tmp_path):
    kinds = pd.Series(np.resize(["calm", "cross", "calm", "cross", "spam"], 600))
    people = pd.DataFrame({"label": kinds.where(kinds.index < 150), "signal": kinds != "calm"})
    study = studied(people, tmp_path, "label ~ 1", classes=["calm", "cross"])
    share = study["estimates"].iloc[0]
    assert share["estimate"] == pytest.approx(0.5, abs=0.02)
    assert share["high"] - share["low"] < share["labelled_high"] - share["labelled_low"]
    assert share["among"] == "those whose label is not 'spam'"
    assert (share["n_labelled"], share["n_unlabelled"]) == (120, 450)


@pytest.mark.usefixtures("short_epochs")
def test_a_rare_label_gets_wilsons_interval_in_a_study(tmp_path):
    n_yes, place = np.repeat([0, 1, 12], 60), np.arange(180) % 60
    people = pd.DataFrame({"center": np.repeat([*"abc"], 60), "exp": place % 7 + 0.5, "signal": 0})
    people["label"] = np.where(place >= 40, "", np.where(place < n_yes, "yes", "no"))
    formulas = ["label ~ 0 + center", "label ~ center", "label ~ center(exp)"]
    table = studied(people, tmp_path, formulas)["estimates"].set_index("term")
    wilson = np.transpose(proportion_confint([0, 1, 0], 40, method="wilson"))
    np.testing.assert_allclose(table[["low", "high"]].iloc[[0, 1, 3]], wilson, atol=0.01)
    assert table.index[[0, 4, 7]].tolist() == ["center[a]", "center[T.b]", "center(exp)"]
    assert set(table["among"]) == {"everyone"}


def test_clustering_in_two_ways_always_gives_an_error():
    """On a chequerboard, errors cancel in each row and column: the formula goes below 0."""
    rows, columns = np.divmod(np.arange(144), 12)
    noise = np.random.default_rng(0).normal(0, 0.1, (2, 144))
    outcome = (-1.0) ** (rows + columns) + noise[0]
    one_way = max(clustered_variance(outcome[:, None], [way]) for way in (rows, columns))
    assert clustered_variance(outcome[:, None], [rows, columns]) == one_way / 2

    table = pd.DataFrame({"bag": range(144), "y": outcome, "age": rows + 0.5, "f0": noise[1]})
    options = {"label": "y", "target": "regression", "covariates": "age", "features": "f0"}
    split = TableDataModule(table, **options).split
    sampling = Sampling(rows, {"item": columns}, np.ones(144))
    known = (np.arange(144), split.all_bags)
    found = coefficients(compare(split.targets[0], known, sampling, "between"))
    assert (found["low"] < found["high"]).tolist() == [True, True]

    shared = 3.0 * (-1) ** rows + 3.0 * (-1) ** (columns // 6)
    design = Design(np.ones((144, 1)), np.ones(144), rows, [rows, columns])
    words = associations(np.c_[outcome, noise[1]], shared + noise[0], design)
    assert (words["low"] < words["high"]).tolist() == [True, True]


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


@pytest.fixture(scope="module")
def variables():
    numbers = np.random.default_rng(0).uniform(1, 3, (30, 2))
    return pd.DataFrame(numbers, columns=["age", "pay"]).assign(site=pd.Categorical([*"abc"] * 10))


@pytest.mark.parametrize(
    "right",
    [
        *("scale(age) * site", "center(age) + standardize(pay, ddof=1)", "poly(age, degree=2)"),
        *("bs(age, df=4) + cr(pay, df=3)", "cc(age, df=3)", "np.log(scale(age) + 1e1) + exp(pay)"),
        *("C(site, Sum)", "C(site, contr.treatment('b'))", "C(site, Treatment(reference='c'))"),
        *(
            "C(site, contrasts=Helmert)",
            "C(site, levels=['c', 'b', 'a'])",
            "hashed(site, levels=4)",
        ),
        *("{age ** 2} + I(np.pi * pay.mean() * age)", "I((age > 1.5).astype(int))", "Q('age') - 1"),
        *("(age + pay + site) ** 2", "age %in% site", "I(site == 'a') + np.maximum(age, pay)"),
    ],
)
def test_transforms_give_what_formulaic_gives(right, variables):
    formula, theirs = Formula(f"y ~ {right}"), formulaic.model_matrix(right, variables, context={})
    assert formula.variables == [name for name in variables if name in right]
    ours = formula.terms(variables[formula.variables])
    np.testing.assert_allclose(ours, theirs.astype(float))
    assert [*ours] == [name.replace("Q('age')", "age") for name in theirs]


@pytest.mark.parametrize(
    "name",
    [
        *("center", "exp", "scale", "C", "I", "Q", "np", "Sum", "class", "lambda", "int", "index"),
        *("2020wave", "größe", "年齢", "age.group", "`in`", "`a ~ b`", "`it's 5% (net)`", "`1`"),
    ],
)
def test_a_column_may_have_any_name(name, variables):
    right = "{0} + center({0}):pay + exp({0})"
    formula = Formula("`y ~ z` ~ " + right.format(name))
    assert (formula.outcome, set(formula.variables)) == ("y ~ z", {name.strip("`"), "pay"})
    terms = formula.terms(variables.rename(columns={"age": name.strip("`")}))
    assert [*terms] == ["Intercept", name.strip("`"), f"exp({name})", f"center({name}):pay"]
    np.testing.assert_allclose(terms, Formula("y ~ " + right.format("age")).terms(variables))


@pytest.mark.parametrize(
    "right", ["scale(site)", "unknown(age)", "bs(age)[:, 9]", "age ~ pay", "."]
)
def test_a_formula_that_cannot_be_computed_is_named_as_it_was_written(right, variables):
    with pytest.raises(InputError, match="--estimate 'y ~ ") as refusal:
        Formula(f"y ~ {right}").terms(variables)
    assert "_column_" not in str(refusal.value)


def test_copies_widen_an_interval_only_as_far_as_the_model_errs_on_them():
    random = np.random.default_rng(0)
    predictions = random.beta(0.2, 0.6, 2000)
    answers = np.where(np.arange(2000) % 5, np.nan, random.random(2000) < predictions)
    copies, chances = np.maximum(np.arange(2000), 199), np.r_[np.ones(200), np.full(1800, 0.2)]

    def width(prediction, copies):
        answers[:200], predictions[:200] = 0, prediction
        found = estimate(answers, predictions, chances=chances, copies=copies)
        return (found.high - found.low).item()

    assert width(0.0, copies) == pytest.approx(width(0.0, None), rel=0.1)
    assert width(0.6, copies) > 1.5 * width(0.6, None)
