"""The running score, the stop, the report, and reviewers' verdicts on single texts."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lightning_mil
from lightning_mil.alerts import stopping
from lightning_mil.alerts.metrics import alert_scores, first_crossings
from lightning_mil.data import TableDataModule
from lightning_mil.tasks import ReinforcedMIL
from tests.corpora import point_data, points, random_bags, streams, trained

pytestmark = pytest.mark.xdist_group("alerts")
TEXTS = st.lists(st.sampled_from(["w1 w2", "w3", "awful awful w4", "w5 great", "new"]), min_size=1)


def test_the_metrics_by_hand():
    delays, truth = np.array([1, 5, 0, 2, 0, 0]), np.array([1, 1, 1, 0, 0, 0], bool)
    expected = {
        "alert_precision": 2 / 3,
        "alert_recall": 2 / 3,
        "median_delay": 3,
        "latency_f1": 2 / 3 * (1 - 0.25),  # the penalties are 0 and, at the median length, 0.5
        "erde_5": (1 - 1 / (1 + np.exp(-4)) + 0.5 + 1 + 0.5) / 6,
        "erde_50": 1.5 / 6,
    }
    assert alert_scores(delays, truth, np.full(6, 5)) == pytest.approx(expected)
    values, offsets = np.array([0, 2, 3, 0, 0, 2]), np.array([0, 3, 5, 6])
    assert first_crossings(values, offsets, 2).tolist() == [2, 0, 1]


def test_a_fit_alerts_early_and_the_monitor_agrees(alerting, cli, tmp_path):
    metrics = json.loads((alerting / "metrics.json").read_text())
    assert metrics["test/alert_precision"] > 0.8
    assert metrics["test/alert_recall"] > 0.8
    assert metrics["test/median_delay"] <= 5
    cli("monitor", "--run", alerting)
    queue = pd.read_csv(tmp_path / "alerts.csv")
    assert [*queue] == [
        *("bag", "alert", "score", "time", "n_read", "n_texts", "evidence"),
        *("status", "is_new", "current_score", "evidence_ids", "revision"),
        *("harm", "to_review", "is_audit", "marked_ids", "last_verdict"),
    ]
    assert queue["alert"].is_monotonic_decreasing
    assert all(own.is_monotonic_decreasing for _, own in queue.groupby("alert")["current_score"])
    right = queue[(queue["alert"] == 1) & (queue["bag"].str[1:].astype(int) % 2 == 1)]
    assert len(right) / queue["alert"].sum() == metrics["test/alert_precision"]
    assert right["n_read"].median() == metrics["test/median_delay"]
    assert (right["time"] == (right["n_read"] - 1) // 2).all()
    assert right["evidence"].str.contains("awful").mean() > 0.8


@given(TEXTS, TEXTS, TEXTS)
def test_later_texts_change_no_earlier_score_or_alert(model, start, ending, other):
    bags = [start, start + ending, start + other * 5]
    first, *longer = model.running_scores(bags)
    for scores in longer:
        np.testing.assert_allclose(scores[: len(start)], first, atol=1e-5)
    rows = [(bag, text, at) for bag, own in enumerate(bags) for at, text in enumerate(own)]
    queue = model.monitor(pd.DataFrame(rows, columns=["bag", "text", "at"]))
    n_read = queue["n_read"].fillna(0)
    assert n_read.where(n_read <= len(start), 0).nunique() == 1


def test_the_running_score_is_calibrated_for_short_bags():
    def table(n_bags, seed):
        rows = points(n_bags, seed=seed)
        return rows.sample(frac=1, random_state=seed).sort_values("bag", kind="stable")

    task = trained(ReinforcedMIL(bag_size=3, epochs=6, alert={}), point_data(table(500, 0)))
    new = point_data(table(1000, 1)).embed()
    scores = (
        torch.tensor(task.model.only.score_streams(new).logits).sigmoid().numpy().reshape(-1, 12)
    )
    for after in (0, 3, 11):
        for side in (scores[:, after] < 0.6, scores[:, after] >= 0.6):
            assert scores[side, after].mean() == pytest.approx(new.targets[side].mean(), abs=0.1)


def test_what_a_fit_refuses(alerting, stream_arguments, refusal, cli):
    fit = ["fit", *stream_arguments, "--out=new"]
    assert "['calm', 'rude']" in refusal(*fit, "--alert.precision=0.9")
    assert "between 0 and 1" in refusal(*fit, "--alert.label=rude", "--alert.precision=90")
    assert "2 or more members" in refusal(*fit, "--alert.label=rude", "--model.members=1")
    assert "another model.alert" in refusal(*fit, f"--out={alerting}")
    said = refusal(*fit, "--alert.label=rude", "--alert.precision=0.9", "--alert.base_rate=0.01")
    assert "cannot support alerts with a precision of 0.9 at a base rate of 0.01" in said
    assert not Path("new").exists()
    noise = points().assign(f0=0.0)
    with pytest.raises(lightning_mil.InputError, match="cannot support"):
        trained(ReinforcedMIL(epochs=1, alert={"precision": 0.95}), point_data(noise))


def test_the_learned_stop_beats_any_threshold_where_early_scores_mislead():
    random, bags = np.random.default_rng(0), random_bags([40] * 300)
    truth, n_read = bags.targets == 1, bags.places + 1
    logits = random.normal(size=12000) * np.where(n_read < 3, 3, 0.3) + 2 * truth[bags.owners]
    seen = stopping.observations(logits, 0 * logits, n_read)
    learned = stopping.learn_to_stop(seen, bags.offsets, truth, 40)
    plain, better = (
        stopping.best_threshold(seen @ w, bags.offsets, truth)[1] for w in (stopping.PLAIN, learned)
    )
    assert better > plain + 0.03


def test_a_checkpoint_holds_the_alarm(alerting, model, encoder):
    task = ReinforcedMIL.load_from_checkpoint(alerting / "checkpoints/main-best.ckpt")
    bags = TableDataModule(streams(30), encoder=encoder).embed()
    texts = streams(30).groupby("bag", sort=False)["text"].agg(list)
    scores = torch.tensor(task.model.only.score_streams(bags).logits).sigmoid()
    np.testing.assert_allclose(scores, np.concatenate(model.running_scores(texts)), atol=1e-3)


def test_the_report_shows_each_stream(alerting, model, visit, cli, tmp_path):
    page, threshold = visit(alerting / "report.html"), model.model.only.alarm.alerting_score
    assert page.locator("#alerts details polyline").count() == 20
    assert "awful" in page.locator("#alerts details[open] ul").inner_text()
    assert page.locator("#alerts img").is_visible()
    said = page.locator("#alerts").inner_text()
    assert f"threshold of {threshold:.4g}" in said
    assert "precision asked for was 90%" in said
    for chart in page.locator("#alerts svg").all()[::5]:
        height = float(chart.locator(".threshold").get_attribute("d").split()[1].split("h")[0])
        assert height == pytest.approx(110 - 100 * threshold, abs=0.1)
        points = chart.locator("polyline").get_attribute("points").split()
        line = [tuple(map(float, point.split(","))) for point in points]
        for dot in chart.locator("circle").all():
            place = line.index(tuple(float(dot.get_attribute(name)) for name in ("cx", "cy")))
            rise = line[place - 1][1] - line[place][1]
            assert rise >= 0 if dot.get_attribute("class") == "for" else rise <= 0
    page.check("#alerted-only")
    n_alerts = int(re.search(r"alerted on (\d+)", said)[1])
    assert page.locator("#alerts details:visible").count() == n_alerts < 20
    text = page.locator("#alerts details:visible li p").last.text_content()
    page.fill("#alert-search", text.upper())
    assert text in page.locator("#alerts details:visible").inner_text()
    page.set_viewport_size({"width": 320, "height": 600})
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    cli("explain", "--run", alerting, "--hide_text", "--out=hidden")
    assert "awful" not in (tmp_path / "hidden/report.html").read_text()


def test_the_report_has_the_alerts_of_each_harm(visit, tmp_path):
    table = points(60, 6).assign(spam=lambda rows: rows["bag"] // 2 % 2)
    table["f1"] += 5 * table["spam"]
    data = TableDataModule(table, features="f*", label=["label", "spam"], seed=0)
    lightning_mil.fit(data, tmp_path / "run", ReinforcedMIL(members=0, alert={}))
    page = visit(tmp_path / "run/report.html")
    n_bags = page.locator("#alerts details:visible").count()
    page.check("#alerted-only-2")
    assert 0 < page.locator("#alerts-2 details:visible").count() < n_bags
    assert page.locator("#alerts details:visible").count() == n_bags
