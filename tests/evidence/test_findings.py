from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from statsmodels.stats.multitest import multipletests

from lightning_mil.data import TableDataModule
from lightning_mil.study.findings import associations, findings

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


def findings_in(split, bags):
    return findings(split.targets, bags, np.arange(len(bags)) % 6, [*"abcdef"])


def test_effects_intervals_and_p_values_are_those_of_statsmodels():
    random = np.random.default_rng(0)
    controls = np.column_stack([np.ones(80), random.normal(size=(80, 2))])
    usage = random.poisson(0.4, (80, 30)) ** 0.5
    outcome = controls[:, 1] + usage[:, 0] + random.exponential(size=80)
    ours, kinds = associations(usage, outcome, np.hstack([controls, controls])), set()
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
