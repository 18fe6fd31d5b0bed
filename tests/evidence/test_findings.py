from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import stats
from statsmodels.stats.multitest import multipletests

from lightning_mil.corpus.given import corpus_of
from lightning_mil.data import TableDataModule
from lightning_mil.study.comparisons import compare
from lightning_mil.study.describing import coefficients, descriptives, labels_and_covariates
from lightning_mil.study.findings import open_search, planned_tests
from lightning_mil.study.quotes import excerpt, typical_sentences
from lightning_mil.study.regression import Design, associations
from lightning_mil.study.sampling import Sampling
from lightning_mil.study.themes import Themes

WORDS = np.array([f"w{number}" for number in range(1500)])
ZIPF = 1 / np.arange(1, 1501) / (1 / np.arange(1, 1501)).sum()


def writers(n, bags_each, random):
    """Each has habits of their own, and writes a little or a lot."""
    rows = []
    for person in range(n):
        habits = random.dirichlet(300 * ZIPF)
        for bag in range(bags_each):
            text = " ".join(random.choice(WORDS, int(random.lognormal(3.5, 0.8)) + 2, p=habits))
            rows.append((f"{person}-{bag}", person, text))
    return pd.DataFrame(rows, columns=["bag", "person", "text"])


def words_of(table, **options):
    split = TableDataModule(table, group="person", **options).split
    return findings_in(split, split.all_bags)


def comparisons_in(split, bags, level="between", weights=None):
    sides = zip(split.targets, split.targets.labelled(bags), strict=True)
    return [
        *filter(
            None,
            (compare(*side, Sampling.from_corpus(split.corpus, weights), level) for side in sides),
        )
    ]


def themes_of(bags):
    return Themes(np.arange(len(bags)) % 6, None, [*"abcdef"], None, None)


def findings_in(split, bags, level="between"):
    return open_search(comparisons_in(split, bags, level), themes_of(bags))


def test_effects_intervals_and_p_values_are_those_of_statsmodels():
    random = np.random.default_rng(0)
    controls = np.column_stack([np.ones(80), random.normal(size=(80, 2))])
    usage = random.poisson(0.4, (80, 30)) ** 0.5
    outcome = controls[:, 1] + usage[:, 0] + random.exponential(size=80)
    design = Design(np.hstack([controls, controls]), np.ones(80), np.arange(80))
    ours, kinds = associations(usage, outcome, design), set()
    for column, row in ours.iterrows():
        model = sm.OLS(
            outcome / outcome.std(), np.c_[usage[:, column] / usage[:, column].std(), controls]
        )
        fits = [model.fit(), model.fit(cov_type="HC3", use_t=True)]
        theirs = max(fits, key=lambda fit: fit.bse[0])
        kinds.add(theirs.cov_type)
        np.testing.assert_allclose(
            row, [theirs.params[0], *theirs.conf_int()[0], theirs.pvalues[0]]
        )
    assert len(ours) == 30
    assert len(kinds) == 2


@pytest.mark.parametrize("bins", [[0], [0, 1]])
def test_a_test_of_two_classes_is_listed_and_corrected_once(bins):
    """The bags of a third bin have no weight."""
    random = np.random.default_rng(0)
    table = writers(60, 1, random).assign(y=random.normal(size=60), z=np.arange(60) % 3)
    split = TableDataModule(table, label=["y", "z"], bins={"y": bins}).split
    counts = (table["y"] < 1).to_numpy()
    comparisons = comparisons_in(split, split.all_bags, weights=counts.astype(float))
    words, themes = open_search(comparisons, themes_of(split.all_bags))
    tests = pd.concat([words, themes])
    np.testing.assert_allclose(tests["q"], multipletests(tests["p"], method="fdr_bh")[1])
    assert words.groupby("word")["target"].agg(sorted).map("".join).unique().tolist() == ["yzzz"]
    usage = table["text"].str.split().map(lambda own: own.count("w5") / len(own)) ** 0.5
    effect = words.query("target == 'y' and word == 'w5'")["effect"].item()
    assert effect == pytest.approx(usage[counts].corr(table["y"] >= 0))


def test_a_theme_is_shown_by_a_whole_sentence_near_its_centre():
    long = "It was a day like any other day. " * 12 + "My dog chased the ball. Dog, ball!"
    texts = ["so wet", "the rain was cold today", "it may rain later on", long, "a dog and a ball"]
    bags = corpus_of([texts]).as_bags()
    words = [["rain"], ["dog", "ball"], []]
    themes = Themes(np.array([0, 0, 0, 1, 1]), np.array([1, 3, 2, 1, 2]), [*"abc"], words, None)
    assert typical_sentences(themes, bags) == {"a": texts[2], "b": "My dog chased the ball."}


@pytest.mark.parametrize(
    ("text", "word", "marked"),
    [("c'est l'Amour", "amour", ["Amour"]), ("so bad:(", ":(", [":("]), ("my dog", "do", [])],
)
def test_a_quote_marks_what_a_dictionary_counts(text, word, marked):
    quote, spans = excerpt(text, [[word]])
    assert [quote[start:end] for start, end in spans] == marked


def test_a_person_counts_once_and_all_tests_are_one_family():
    random = np.random.default_rng(0)
    table = writers(60, 3, random)
    table["y"], table["z"] = random.normal(size=(2, 60))[:, table["person"]]
    words, themes = words_of(table, label=["y", "z"], target="regression")
    tests = pd.concat([words, themes])
    np.testing.assert_allclose(tests["q"], multipletests(tests["p"], method="fdr_bh")[1])
    by_person = table.groupby("person").agg({"text": " ".join, "y": "first"})
    usage = by_person["text"].str.split().map(lambda own: own.count("w5") / len(own)) ** 0.5
    row = words.query("target == 'y' and word == 'w5'").iloc[0]
    assert row["effect"] == pytest.approx(usage.corr(by_person["y"]))
    assert (row["n_people"], row["n_bags"]) == (60, table["text"].str.contains(r"\bw5\b").sum())


@pytest.mark.parametrize("bags_each", [1, 4])
def test_shuffled_labels_seldom_give_a_finding(bags_each):
    random = np.random.default_rng(bags_each)
    table, alarms = writers(200, bags_each, random), 0
    labels = {
        "even": np.arange(200) % 2,
        "rare": np.arange(200) % 10 == 0,
        "three": np.arange(200) % 7 % 3,
        "skewed": random.lognormal(size=200),
    }
    table = table.assign(**{name: own[table["person"]] for name, own in labels.items()})
    options = {"group": "person", "label": [*labels], "target": {"skewed": "regression"}}
    split = TableDataModule(table, **options).split
    bags = split.all_bags
    for _ in range(40):
        shuffled = random.permuted(split.truth[::bags_each], axis=0).repeat(bags_each, 0)
        tests = findings_in(split, replace(bags, targets=shuffled))
        alarms += (pd.concat(tests)["q"] < 0.05).any()
    assert len(tests[0]) > 1000
    assert alarms <= 4


def test_a_planted_word_is_found_and_one_that_tracks_a_covariate_is_not():
    random = np.random.default_rng(0)
    table, age, trait = (
        writers(400, 1, random),
        random.uniform(18, 80, 400),
        random.normal(size=400),
    )
    table["text"] += np.where(trait + random.normal(size=400) > 1, " planted", "")
    table["text"] += np.where(np.abs(age - 50) + random.normal(0, 5, 400) < 12, " mortgage", "")
    # The covariate's effect is curved, and a fifth of its values are missing.
    table["label"] = trait - ((age - 50) / 15) ** 2
    table["age"] = np.where(random.random(400) < 0.2, np.nan, age)

    def found(**options):
        return set(words_of(table, target="regression", **options)[0].query("q < 0.05")["word"])

    assert "mortgage" in found()
    controlled = found(covariates=["age"])
    assert "planted" in controlled
    assert "mortgage" not in controlled


@pytest.fixture(scope="module")
def panel():
    """Three bags a person. Errors go together in teams and in dialogues, and grow with x."""
    random, n = np.random.default_rng(0), 450
    table = pd.DataFrame({"bag": np.arange(n), "person": np.arange(n) // 3})
    table = table.assign(team=table["person"] // 3, dialogue=random.permutation(n) // 2)

    def shared(column):
        return random.normal(size=n)[table[column]]

    table["x"] = shared("team") + shared("dialogue") + shared("person")
    table["w"], table["z"] = np.exp(0.5 * shared("person")), random.integers(2, size=n)
    noise = (shared("team") + shared("dialogue")) * (0.3 + table["x"] ** 2)
    text = table["bag"].map("text {}".format)
    return table.assign(text=text, y=0.5 * table["x"] + table["z"] + noise)


def planned_in(panel, level, group, weight):
    options = {"overlap": "drop"} if "dialogue" in group else {}
    data = TableDataModule(
        panel, label="y", target="regression", group=group, covariates="z", as_typed="*", **options
    )
    comparisons = comparisons_in(data.split, data.split.all_bags, level, weight.to_numpy())
    return planned_tests(comparisons, panel[["x"]]).iloc[0], comparisons[0]


def deviation(values, weights):
    return np.sqrt(np.cov(values, aweights=weights, ddof=0))


def assert_same(ours, fit, scale):
    theirs = [*(scale * np.array([fit.params["x"], *fit.conf_int().loc["x"]])), fit.pvalues["x"]]
    np.testing.assert_allclose(ours[["effect", "low", "high", "p"]].astype(float), theirs, 1e-6)


def clustered(table, columns):
    return {
        "cov_type": "cluster",
        "cov_kwds": {"groups": table[columns].to_numpy(int).squeeze()},
        "use_t": True,
    }


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("further", [[], ["team"], ["dialogue"]])
def test_weights_and_clustered_errors_are_those_of_statsmodels(panel, further, is_weighted):
    panel = panel if is_weighted else panel.assign(w=1.0)
    ours, _ = planned_in(panel, "between", ["person", *further], panel["w"])
    means = rows = panel.drop(columns="text").groupby("person", as_index=False).mean()
    options = clustered(rows, further) if further else {"cov_type": "HC3", "use_t": True}
    if further == ["dialogue"]:  # each of a person's bags is in another
        rows = panel.assign(**{name: means[name].to_numpy().repeat(3) for name in "xz"})
        options = clustered(rows, ["person", "dialogue"])
    fit = smf.wls("y ~ x + z", rows, weights=rows["w"]).fit(**options)
    assert_same(ours, fit, deviation(means["x"], means["w"]) / deviation(means["y"], means["w"]))


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("further", [[], ["dialogue"]])
def test_fixed_effects_are_those_of_statsmodels(panel, further, is_weighted):
    panel = panel if is_weighted else panel.assign(w=1.0)
    ours, _ = planned_in(panel, "within", ["person", *further], panel["w"])
    changes = panel[[*"xyz"]] - panel.groupby("person")[[*"xyz"]].transform("mean")
    scale = deviation(changes["x"], panel["w"]) / deviation(changes["y"], panel["w"])
    options = clustered(panel, ["person", *further])
    assert_same(ours, smf.wls("y ~ 0 + x + z", changes, weights=panel["w"]).fit(**options), scale)
    with_dummies = smf.wls("y ~ x + z + C(person)", panel, weights=panel["w"]).fit()
    assert ours["effect"] == pytest.approx(scale * with_dummies.params["x"])


def test_descriptives_and_coefficients_count_people_by_their_weights(panel):
    panel = panel.assign(site=np.array([*"BAC"])[panel["person"] % 3])[5:]
    data = TableDataModule(
        panel, label="y", target="regression", group="person", covariates="z,site", as_typed="*"
    )
    split, weights = data.split, panel["w"].to_numpy()
    ours = coefficients(*comparisons_in(split, split.all_bags, "between", weights))
    shares = 1 / panel.groupby("person")["w"].transform("size")
    fit = smf.wls("y ~ z + site", panel, weights=weights * shares).fit(
        **clustered(panel, ["person"])
    )
    theirs = pd.concat([fit.params, fit.conf_int(), fit.pvalues], axis=1).iloc[[0, 3, 1, 2]]
    assert ours["term"].tolist() == ["Intercept", "z", "site: B", "site: C"]
    np.testing.assert_allclose(ours[["estimate", "low", "high", "p"]], theirs)
    lone = panel.assign(site=panel["site"].mask(panel["person"] == 9, "0"))
    other = TableDataModule(
        lone, label="y", target="regression", group="person", covariates="site"
    ).split
    ours = coefficients(*comparisons_in(other, other.all_bags)).set_index("term")
    assert ours["p"].isna().to_dict() == dict.fromkeys(ours.index[:-1], False) | {"site: 0": True}
    variables = labels_and_covariates(split.targets, split.all_bags)
    table = descriptives(variables, split.all_bags, Sampling.from_corpus(split.corpus, weights))
    by_site = panel.drop_duplicates("person").groupby("site")["w"]
    sites, y = table.query("variable == 'site'"), table.iloc[0]
    np.testing.assert_allclose(sites["share"], by_site.sum() / by_site.sum().sum())
    assert (sites["n"].tolist(), *set(sites["unit"])) == (by_site.size().tolist(), "people")
    assert (y["unit"], y["n"], y["max"]) == ("bags", 445, pytest.approx(panel["y"].max()))
    assert y["mean"] == pytest.approx(np.average(panel["y"], weights=weights))
    assert y["sd"] == pytest.approx(deviation(panel["y"], weights) * np.sqrt(445 / 444))


@pytest.mark.parametrize("is_complex", [False, True])
def test_shuffled_labels_seldom_give_a_finding_in_any_family(is_complex):
    """The complex study has uneven weights, and teams that share their words and their label."""
    random = np.random.default_rng(0)
    table = writers(200, 3, random).assign(team=lambda t: t["person"] // 4)
    if is_complex:
        table["text"] += " " + writers(50, 1, random)["text"].to_numpy()[table["team"]]
    table["y"] = random.normal(size=50)[table["team"]] * is_complex + random.lognormal(size=600)
    table["rare"] = table["y"] > table["y"].quantile(0.9)
    options = {"label": ["y", "rare"], "target": {"y": "regression"}, "overlap": "allow"}
    split = TableDataModule(table, group=["person", "team"][: 1 + is_complex], **options).split
    weights = random.lognormal(0, 0.7 * is_complex, 200).repeat(3)
    words, bags = table["text"].str.split(), split.all_bags
    measures = pd.DataFrame(
        {
            n: [np.isin(own, WORDS[10 * n : 10 * n + 10]).mean() for own in words]
            for n in range(0, 150, 10)
        }
    )
    alarms = pd.Series(0, pd.MultiIndex.from_product([["between", "within"], ["open", "planned"]]))
    for _ in range(40):
        teams = split.truth.reshape(50, 12, 2)[random.permutation(50)][:, random.permutation(12)]
        shuffled = replace(bags, targets=teams.reshape(600, 2))
        for level in ("between", "within"):
            comparisons = comparisons_in(split, shuffled, level, weights)
            tests = pd.concat(open_search(comparisons, themes_of(bags)))
            planned = planned_tests(comparisons, measures)
            assert len(tests) > 500
            assert len(planned) > 20
            alarms[level, "open"] += (tests["q"] < 0.05).any()
            alarms[level, "planned"] += (planned["q"] < 0.05).any()
    assert alarms.max() <= 4


def test_a_word_planted_within_people_is_found_there_and_one_between_them_is_not():
    random = np.random.default_rng(0)
    table = writers(150, 4, random)
    usual, today = random.normal(size=150).repeat(4), random.normal(size=(150, 4))
    is_worst = stats.rankdata(today, axis=1).ravel() == 4
    table["text"] += np.where(is_worst, " deadline", "")
    table["text"] += np.where((usual > 0.5) & (random.random(600) < 0.7), " mortgage", "")
    split = TableDataModule(
        table.assign(label=usual + today.ravel()), group="person", target="regression"
    ).split
    between, within = (
        set(findings_in(split, split.all_bags, level)[0].query("q < 0.05")["word"])
        & {"deadline", "mortgage"}
        for level in ("between", "within")
    )
    assert (between, within) == ({"mortgage"}, {"deadline"})
