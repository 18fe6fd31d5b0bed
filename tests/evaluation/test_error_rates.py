"""False positives and negatives by subgroup."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from lightning_mil.data import TableDataModule
from lightning_mil.evaluation.comparison import error_rates
from lightning_mil.evaluation.intervals import ScoredBags
from tests import corpora


def rates_of(truth, predicted, is_member, people=None):
    people = np.arange(len(truth)) if people is None else np.array(people)
    tested = ScoredBags(np.eye(3)[predicted][None], np.array(truth), people)
    return error_rates(tested, 1, np.array(is_member, bool))


def test_rates_count_one_class_against_all_others():
    truth, predicted = [0, 0, 2, 2, 1, 1, 0, 0, 1, 1], [1, 2, 0, 2, 1, 1, 1, 1, 2, 1]
    rates = rates_of(truth, predicted, [1] * 6 + [0] * 4)
    expected = {"fpr": 0.25, "fpr_n": 4, "fpr_gap": -0.75, "fnr": 0, "fnr_n": 2, "fnr_gap": -0.5}
    assert {key: rates[key] for key in expected} == pytest.approx(expected)
    assert rates["fnr_high"] > 0.6  # no miss among two says little


def test_one_person_or_none_settles_nothing():
    rates = rates_of([0] * 8, [0] * 8, [1] * 5 + [0] * 3, people=[0] * 5 + [1, 2, 3])
    assert (rates["fpr"], rates["fpr_high"], rates["fpr_gap_low"]) == (0, 1, -1)
    assert np.isnan([rates["fnr"], rates["fnr_gap"]]).all()
    assert np.isnan(rates_of([0, 0], [0, 1], [1, 1])["fpr_gap"])


@pytest.mark.parametrize(
    ("n_members", "n_bags", "of_members", "of_others"),
    [(8, 1, -3, -3), (40, 1, -2, -4), (6, 8, -2, -2), (15, 5, -2, -4.5)],
)
def test_intervals_cover(n_members, n_bags, of_members, of_others):
    """Errors are rare, and some people's bags are wrong far more often than others'."""
    random, covered = np.random.default_rng(0), []
    leanings = 1.5 * random.normal(size=100_000)
    rate, other_rate = (expit(logit + leanings).mean() for logit in (of_members, of_others))
    for _ in range(150):
        people = np.arange(n_members + 60).repeat(random.integers(1, n_bags + 1, n_members + 60))
        logits = np.where(people < n_members, of_members, of_others)
        chances = expit(logits + random.choice(leanings, n_members + 60)[people])
        is_wrong = random.random(len(people)) < chances
        rates = rates_of(0 * people, 1 * is_wrong, people < n_members, people)
        true = {"fpr": rate, "fpr_gap": rate - other_rate}
        covered.append([rates[f"{k}_low"] <= v <= rates[f"{k}_high"] for k, v in true.items()])
    assert np.mean(covered, 0).min() >= 0.91  # 95%, less two standard errors


def test_subgroups_change_no_split_and_one_is_hashed_as_before():
    table = corpora.posts().assign(shift=lambda rows: rows["site"].map({"a": "day", "b": "night"}))
    none, one, listed, both = (
        TableDataModule(table, subgroup=names).split
        for names in (None, "site", ["site"], ["site", "shift"])
    )
    assert len({split.fingerprint for split in (none, one, listed, both)}) == 1
    assert one.corpus.further_hashes == listed.corpus.further_hashes != both.corpus.further_hashes
    assert {*both.corpus.further_hashes} == {"subgroup"}


@pytest.mark.usefixtures("short_epochs")
@pytest.mark.parametrize("command", ["fit", "analyze"])
def test_several_columns_reach_the_table_and_the_report(command, cli, encoder, tmp_path):
    rows = corpora.posts(90)
    number = rows["bag"].str[1:].astype(int)
    rows["label"] = np.where(number % 7, rows["label"], "cat")  # so that some are wrong
    rows.assign(shift=np.where(number % 3, "day", "night")).to_csv("t.csv", index=False)
    data = ["--data.path=t.csv", f"--data.encoder={encoder}", "--data.subgroup=[site, shift]"]
    cli(command, *data, "--model.members=0", "--out=out")
    table = pd.read_csv("out/subgroups.csv").set_index(["column", "subgroup"])
    assert {*table.index} == {("site", "a"), ("site", "b"), ("shift", "day"), ("shift", "night")}
    assert {*table["positive"]} == {"dog"}
    assert (table["fpr_n"] + table["fnr_n"] == table["n_bags"]).all()
    n_wrong = (table["fpr"] * table["fpr_n"]).fillna(0) + (table["fnr"] * table["fnr_n"]).fillna(0)
    assert n_wrong.sum() > 0
    assert np.allclose(n_wrong, table["error"] * table["n_bags"])
    (page,) = (tmp_path / "out").glob("*.html")
    assert page.read_text().count("<th>False positives</th>") == 2
