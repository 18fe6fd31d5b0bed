"""Which texts are suggested, their way through a spreadsheet, and the estimates."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import check_grad

import lightning_mil
from lightning_mil import InputError
from lightning_mil.data import TableDataModule
from lightning_mil.tables.files import write_table
from lightning_mil.verdicts.choosing import choose
from lightning_mil.verdicts.estimates import estimates
from lightning_mil.verdicts.learning import FittedScorers
from lightning_mil.verdicts.pool import SKIPPED, Pool
from lightning_mil.verdicts.scorer import FeatureSpace, verdict_loss
from lightning_mil.verdicts.summary import Summary
from tests.corpora import random_bags
from tests.verdicts.worlds import DESCRIPTION, forum, reviewed, vectors


def test_the_gradient_of_verdicts_on_several_passages():
    texts, is_yes = random_bags([1, 3, 2]), np.array([True, True, False])

    def loss(logits):
        return verdict_loss(texts, logits[:, None], is_yes, np.array([[1], [0.5], [2]]), 0.05)

    assert check_grad(lambda z: loss(z)[0], lambda z: loss(z)[1][:, 0], np.arange(6.0) - 3) < 1e-5


@given(st.integers(0, 99), st.lists(st.integers(1, 25), min_size=1, max_size=4))
def test_no_text_and_no_copy_of_one_comes_twice(seed, sizes):
    bags, random = random_bags([5] * 12, seed=seed), np.random.default_rng(seed)
    bags.keys[:] = random.integers(40, size=60)
    pool, space, seen = (
        Pool.from_bags(bags, bags.rows),
        FeatureSpace.from_bags(bags, False, None),
        [],
    )
    for n in sizes:
        texts, chances = choose(pool, space, 9 * random.normal(size=60), n, seed)
        assert len(texts) == min(n, len(set(bags.keys)) - len(seen))
        seen += bags.keys[texts].tolist()
        pool = pool.with_verdicts(texts, random.choice([0, 1, SKIPPED], len(texts)), chances)
    assert len(seen) == len(set(seen))
    assert (pool.chances > 0).sum() == len(seen) // 5


def test_first_the_likeliest_and_then_the_least_certain():
    pool, space, _ = vectors()
    logits = np.random.default_rng(0).normal(-3, 3, len(pool))
    assert logits[choose(pool, space, logits, 4, 0).texts].min() > 5
    pool = pool.with_verdicts(np.arange(40), np.arange(40) % 2)
    assert np.abs(logits[choose(pool, space, logits, 4, 0).texts]).max() < 0.2


def test_one_person_and_one_flood_do_not_fill_the_table():
    bags = random_bags([100] * 30, n_features=64)
    logits = np.random.default_rng(0).normal(size=3000)
    logits[:100] += 1.5
    flood = np.arange(100, 3000, 4)
    bags.features[flood], logits[flood] = bags.features[100] + 0.1 * bags.features[flood], 9
    texts, chances = choose(
        Pool.from_bags(bags, bags.rows), FeatureSpace.from_bags(bags, False, None), logits, 20, 0
    )
    assert np.isin(texts[chances == 0], flood).sum() <= 1
    assert 0 < (texts[chances == 0] < 100).sum() < 10


def test_a_text_is_drawn_as_often_as_its_chance_says():
    pool, space, _ = vectors(n_bags=3, size=10)
    logits, totals = np.linspace(-6, 3, 30), np.zeros(30)
    for seed in range(600):
        texts, chances = choose(pool, space, logits, 20, seed)
        totals[texts[chances > 0]] += 1 / (4 * chances[chances > 0])
    np.testing.assert_allclose((totals / 600).reshape(3, 10).mean(1), 1, atol=0.12)


def test_the_intervals_cover_where_the_chosen_texts_mislead():
    pool, space, truth = vectors(gap=2.0)
    logits, covered, plain = FittedScorers.fit(pool, space).text_logits, [], []
    is_flagged = logits > np.quantile(logits, 0.95)
    hits = (truth & is_flagged).sum()
    true = {
        "share": truth.mean(),
        "precision": hits / is_flagged.sum(),
        "recall": hits / truth.sum(),
    }
    for seed in range(40):
        own = pool
        for _ in range(4):
            texts, chances = choose(own, space, logits, 50, seed)
            own = own.with_verdicts(texts, truth[texts], chances, len(own.asked))
        found = estimates(own, is_flagged)
        covered.append([found[name].low <= true[name] <= found[name].high for name in true])
        plain.append((own.n_yes / 200, *found["share"]))
    assert np.mean(covered, 0).min() >= 0.9
    unweighted, weighted, low, high = np.mean(plain, 0)
    assert unweighted > 2 * true["share"]
    assert weighted == pytest.approx(true["share"], rel=0.3)
    assert high - low < 0.2


def test_it_says_when_more_verdicts_have_stopped_helping():
    pool, space, truth = vectors(gap=6.0)
    early, late = reviewed(pool, space, truth, 20), reviewed(pool, space, truth, 200, at_once=50)
    assert "stopped helping" not in str(
        Summary.from_scorers(FittedScorers.fit(early, space)).remarks
    )
    assert "stopped helping" in str(Summary.from_scorers(FittedScorers.fit(late, space)).remarks)
    noise = np.random.default_rng(0).random(len(pool)) < 0.3
    guessed = reviewed(pool, space, noise, 200, at_once=50)
    assert "should still help" in str(
        Summary.from_scorers(FittedScorers.fit(guessed, space)).remarks
    )


@pytest.mark.usefixtures("without_reports")
def test_three_rounds_through_a_spreadsheet(encoder, cli, refusal):
    (table := forum()).drop(columns=["rude", "truth"]).to_csv("posts.csv", index=False)
    given = ["--data.path=posts.csv", "--data.id=post", f"--data.encoder={encoder}"]
    given += [f"--model.description={DESCRIPTION}"]
    truth, seen = table.set_index("post")["rude"].map({0: "No", 1: "yes "}), []
    for number in range(3):
        earlier = ["--data.verdicts=round-*.csv"] * bool(number)
        printed = cli("suggest", *given, *earlier, f"--output=round-{number}.csv").out
        assert ("Unchecked" in printed) == (number == 0)
        rows = pd.read_csv(f"round-{number}.csv")
        assert [*rows][:5] == ["id", "bag", "text", "score", "verdict"]
        assert rows["verdict"].isna().all()
        seen += rows["id"].tolist()
        rows = rows.assign(verdict=truth[rows["id"]].tolist()).sort_values("text")
        rows.to_csv(f"round-{number}.csv", index=False, sep=";", decimal=",", encoding="utf-8-sig")
    assert len(set(seen)) == 60
    assert "would be lost" in refusal("suggest", *given, "--output=round-1.csv")
    assert "no table of suggest" in refusal("suggest", *given, f"--output={encoder}/config.json")
    assert "has no effect" in refusal("suggest", *given, "--model.epochs=2", "--output=x.csv")
    assert "recall on texts" in cli("fit", *given, *earlier, "--out=run").out
    assert "Unchecked" not in Path("run/model/README.md").read_text()


def test_verdicts_in_the_tables_own_column_are_not_asked_again(encoder):
    table = forum(12).assign(verdict=None)
    for _ in range(3):
        data = TableDataModule(table, id="post", instance_label="verdict", encoder=encoder)
        chosen = table["post"].isin(lightning_mil.suggest(data, DESCRIPTION, n=40)["id"])
        assert table["verdict"][chosen].isna().all()
        table["verdict"] = table["verdict"].mask(chosen, table["rude"])
    assert table["verdict"].notna().all()


def test_no_text_of_a_held_out_person_is_suggested(encoder):
    table = forum(40, size=2)
    data = TableDataModule(
        table.assign(label=table["truth"].where(table.index < 60)), encoder=encoder
    )
    held_out = data.split.table().query("split != 'train'")["bag"]
    suggested = lightning_mil.suggest(data, DESCRIPTION, n=80)["bag"]
    assert set(suggested) == set(table["bag"]) - set(held_out)


TEXTS = pd.DataFrame(
    {"bag": [*"aab"], "post": ["007", "-x", "007"], "text": ["=one()", "caf\xe9 two", "three"]}
)


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
def test_a_table_comes_back_as_a_spreadsheet_saves_it(suffix):
    rows = TEXTS.rename(columns={"post": "id"}).assign(verdict=["1", "skip", "FALSE"])
    write_table(Path("v.csv"), rows.replace({"007": "7", "caf\xe9 two": "caf? two"}))
    saved = pd.read_csv("v.csv", dtype=str)[::-1]
    getattr(saved, f"to_{suffix.replace('xlsx', 'excel')}")(f"v.{suffix}", index=False)
    corpus = TableDataModule(TEXTS, label=None, id="post", verdicts=f"v.{suffix}").corpus
    assert corpus.instances["verdict"].tolist() == ["1", "skip", "FALSE"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({"id": ["-x"], "text": "another"}, "is not this one"),
        ({"id": ["9"]}, "no text has the id '9'"),
        ({"id": ["007"]}, "several texts have"),
        ({"id": ["-x", "-x"], "verdict": ["yes", "no"]}, "'no' here and 'yes' elsewhere"),
        ({"id": ["-x"], "verdict": "perhaps"}, "'perhaps' is neither"),
        ({"id": ["-x"], "chance": 7}, "must stay as suggest wrote"),
    ],
)
def test_a_table_that_does_not_suit_is_refused(rows, message):
    verdicts = pd.DataFrame({"verdict": "yes"} | rows)
    with pytest.raises(InputError, match=message):
        TableDataModule(TEXTS, label=None, id="post", verdicts=verdicts).read()
