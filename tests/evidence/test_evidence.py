import csv
import json
import re

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import softmax

import lightning_mil
from lightning_mil import nn
from lightning_mil.corpus.given import corpus_of
from lightning_mil.evidence.decisions import decision_rule, decision_terms
from lightning_mil.evidence.scores import explain
from lightning_mil.reports.run import check_evidence, write_report
from lightning_mil.targets import Classes
from lightning_mil.tasks import InstanceTransfer, ReinforcedMIL, SupervisedMIL
from tests.corpora import built, posts, random_bags

HOSTILE = ["<script>document.title='x'</script>", "</script><img src=x>", "{{x}} $a_ $ \\"]
FORMULAS = ["=1+1", "+cmd", "-2+3", "@SUM(A1)", "\t=1", "a\rb\x85c"]


def test_explain_agrees_with_predict_and_its_scores_are_exact(run, posts_csv, cli, tmp_path):
    new = ["--run", run, "--data.path", posts_csv]
    cli("explain", *new, "--out", tmp_path)
    cli("predict", *new, "--output", tmp_path / "p.csv")
    predicted, evidence = pd.read_csv(tmp_path / "p.csv"), pd.read_csv(tmp_path / "evidence.csv")
    pd.testing.assert_frame_equal(predicted, pd.read_csv(tmp_path / "predictions.csv"))
    assert list(evidence) == ["bag", "row", "text", "selected", "score_cat", "score_dog"]
    sums = evidence.groupby("bag", sort=False)[["score_cat", "score_dog", "selected"]].sum()
    np.testing.assert_allclose(
        softmax(sums.iloc[:, :2], 1), predicted[["p_cat", "p_dog"]], atol=1e-6
    )
    assert set(sums["selected"]) == {3}
    source = pd.read_csv(posts_csv).iloc[evidence["row"] - 2]
    assert evidence["text"].tolist() == source["text"].tolist()
    assert (evidence["score_dog"][evidence["text"].str.contains("bark")] > 0).all()


def test_deleting_the_top_texts_hurts_more_than_deleting_random_ones(run):
    tests = json.loads((run / "faithfulness.json").read_text())
    assert (
        tests["deleting_top"]["2"]["probability"]
        < 0.75
        < tests["deleting_random"]["2"]["probability"]
    )
    assert tests["keeping_top"]["2"]["probability"] > tests["keeping_random"]["2"]["probability"]
    assert (
        tests["witnesses"]["average_precision"]
        > 2 * tests["witnesses"]["average_precision_by_chance"]
    )


@pytest.mark.parametrize(
    "task", [SupervisedMIL(bag_size=3), ReinforcedMIL(bag_size=3, pooling=nn.Max())]
)
def test_other_models_score_a_text_by_leaving_it_out(task):
    bags = random_bags([6, 2])
    model = built(task, bags).model.only
    evidence = explain(model, bags)
    for instance, bag in enumerate(bags.owners):
        change = (evidence.outputs - model.read(bags.keep(bags.rows != instance)).outputs.numpy())[
            0, bag
        ]
        np.testing.assert_allclose(evidence.scores[instance], change - change.mean(), atol=1e-6)
    assert not evidence.scores[~evidence.selected].any()


@pytest.mark.parametrize(
    ("task", "rest"),
    [
        (ReinforcedMIL(bag_size=3), []),
        (
            ReinforcedMIL(bag_size=3, pooling=nn.Max()),
            ["Base rate, and what texts do only together"],
        ),
        (InstanceTransfer(), ["From probability to logit"]),
    ],
)
def test_the_terms_of_a_decision_name_what_the_scores_leave_over(task, rest):
    bags = random_bags([6, 2, 9, 1])
    model = built(task, bags).model.only
    torch.manual_seed(0)
    for weights in model.parameters():
        torch.nn.init.normal_(weights, std=0.3)
    evidence = explain(model, bags)
    terms = decision_terms(model, evidence)
    assert [*terms][1:-1] == rest
    shifted = evidence.shifted[0]
    np.testing.assert_allclose(sum(terms.values()), shifted - shifted.mean(1)[:, None], atol=1e-5)


@pytest.mark.parametrize("band", [0.05, 0.2, 0.45])
@pytest.mark.parametrize("shift", [(0, 0), (0, 0.6), (2.5, 0.3)])
def test_the_stated_ends_of_a_neutral_band_give_the_predictions(shift, band):
    target, shift = Classes(("no", "yes")), np.array(shift)
    stated = r"as (\w+) if .* above ([\d.]+), as (\w+) below ([\d.]+), and as neutral between"
    above, high, below, low = re.search(stated, decision_rule(target, shift, band)).groups()
    table = target.columns(np.random.default_rng(0).normal(0, 3, (300, 2)), shift, band)
    chances, ends = table[f"p_{above}"], np.array([low, high], float)
    is_clear = ~np.isclose(chances[:, None], ends, rtol=0.005).any(1)
    expected = np.array([below, "neutral", above])[np.digitize(chances, ends)]
    assert (table["prediction"] == expected)[is_clear].all()


def test_the_stated_factors_give_the_predictions():
    target, shift = Classes(("a", "b", "c")), np.array([0.4, -0.3, 1.2])
    factors = dict(re.findall(r"(\w) (\d+(?:\.\d+)?)", decision_rule(target, shift)))
    table = target.columns(np.random.default_rng(0).normal(size=(50, 3)), shift)
    weighted = pd.DataFrame({name: table[f"p_{name}"] * float(factors[name]) for name in "abc"})
    assert weighted.idxmax(axis=1).tolist() == table["prediction"].tolist()


def test_the_report_searches_filters_and_shows_text_as_typed(encoder, cli, tmp_path, visit):
    table = posts(60)
    number = table["bag"].str[1:].astype(int)
    table["part"] = np.where(number < 40, "train", "test")
    table.loc[number == 41, "label"] = "cat"  # so that the model is wrong once
    table["label"] = table["label"].map({"cat": HOSTILE[1], "dog": "=" + HOSTILE[2]})
    table.loc[table.index[number == 44][: len(HOSTILE)], "text"] = HOSTILE
    table.loc[table.index[number == 47][: len(FORMULAS)], "text"] = FORMULAS
    table.loc[number == 47, "bag"] = "@user"
    table.to_parquet(tmp_path / "t.parquet")
    data = [
        "--data.path",
        tmp_path / "t.parquet",
        "--data.encoder",
        encoder,
        "--data.subgroup=site",
    ]
    cli("fit", *data, "--data.split_column=part", "--model.epochs=3", "--out", tmp_path / "run")
    cli("explain", "--run", tmp_path / "run", "--out", tmp_path)

    page = visit(tmp_path / "report.html")
    assert page.inner_text("h1") == "The texts predict label better than chance"
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 0)")
    assert "Subgroup" in page.inner_text("#shortcuts")
    assert "=" + HOSTILE[2] in page.inner_text("#errors")
    assert page.locator("#list details").count() == 20
    page.fill("#search", "DOCUMENT.title")
    assert page.locator("#list summary b").all_inner_texts() == ["u44"]
    assert all(text in page.inner_text("#list") for text in HOSTILE)
    assert page.title() == f"Test: label ({tmp_path.name})"
    page.fill("#search", "")
    page.check("#mistakes")
    assert "u41" in page.locator("#list summary b").all_inner_texts()
    assert page.locator("#list details").count() == page.locator("#list .mistake").count() < 5
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 375

    cells = set()
    for file in [*tmp_path.glob("*.csv"), *(tmp_path / "run").glob("*.csv")]:
        with file.open(newline="", encoding="utf-8") as lines:
            cells |= {cell for row in csv.reader(lines) for cell in row}
    assert {"'" + text for text in FORMULAS[:-1]} | {"'@user", FORMULAS[-1]} <= cells
    for cell in cells:
        if cell.startswith(("=", "+", "-", "@")):
            assert np.isfinite(float(cell))


def test_private_reports_hold_no_text(run, cli, tmp_path):
    assert "bark" in (run / "report.html").read_text()
    cli("explain", "--run", run, "--out", tmp_path, "--hide_text")
    assert not any("bark bark" in file.read_text() for file in tmp_path.iterdir())
    assert 'class="word"' not in (tmp_path / "report.html").read_text()


def test_a_large_report_stays_small_and_says_what_it_left_out(tmp_path, visit):
    texts = [[f"{bag} {n} " + "<caf\xe9> words " * 30 for n in range(100)] for bag in range(1000)]
    corpus, bags = corpus_of(texts), random_bags([100] * 1000)
    model = built(ReinforcedMIL(), bags).model
    examined = check_evidence(model, corpus, [explain(model.only, bags)], labelled=True)
    write_report(tmp_path / "report.html", model, {}, examined, {}, None, [], False, False)
    assert (tmp_path / "report.html").stat().st_size < 10_000_000
    page = visit(tmp_path / "report.html")
    assert page.inner_text("#count") == "1000 of 1000 bags"
    assert "strongest texts are left out" in page.inner_text("#left-out")


def test_explain_from_python(run):
    table = lightning_mil.load(run).explain([["w1 w2", "", "bark bark bark"], ["purr purr"]])
    assert table[["bag", "row"]].to_numpy().tolist() == [[0, 0], [0, 2], [1, 0]]
    assert table["score_dog"].idxmax() == 1
