"""The running score, the stop, the monitor and reviewers' verdicts."""

import json
import os
import signal
import sqlite3

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lightning_mil
from lightning_mil.alerts import stopping
from lightning_mil.alerts.streams import Stream
from lightning_mil.cli.main import main
from lightning_mil.data import TableDataModule
from lightning_mil.evaluation.alerts import alert_scores, first_crossings
from lightning_mil.tasks import ReinforcedMIL
from tests.corpora import point_data, points, random_bags, streams, trained
from tests.processes import finish, spawn

pytestmark = pytest.mark.xdist_group("alerts")
TEXTS = st.lists(st.sampled_from(["w1 w2", "w3", "awful awful w4", "w5 great", "new"]), min_size=1)


@pytest.fixture(scope="module")
def arguments(encoder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alerts")
    streams(200).to_csv(folder / "t.csv", index=False)
    data = [f"--data.path={folder}/t.csv", f"--data.encoder={encoder}", "--data.time=at"]
    return [*data, f"--data.cache_dir={folder}/c", "--model.bag_size=3", "--model.epochs=5"]


@pytest.fixture(scope="module")
def alerting(arguments, tmp_path_factory):
    out, goal = tmp_path_factory.mktemp("run"), ["--alert.label=Rude", "--alert.precision=0.9"]
    assert main(["fit", *arguments, *goal, f"--out={out}", "--traceback"]) == 0
    return out


@pytest.fixture(scope="module")
def model(alerting):
    return lightning_mil.load(alerting)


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
    assert [*queue] == ["bag", "alert", "score", "time", "n_read", "n_texts", "evidence"]
    assert queue["score"].is_monotonic_decreasing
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


def monitor_until_killed(run, table, state):
    read, calls = Stream.read, iter(range(99))
    Stream.read = lambda *given: read(*given) if next(calls) < 3 else os.kill(os.getpid(), 9)
    lightning_mil.load(run).monitor(table, state)


def test_ten_pieces_and_a_kill_give_the_alerts_of_the_whole(alerting, model, cli, tmp_path):
    table = pd.concat(
        [streams(20, seed=1), streams(2, 301, 2).assign(bag=lambda t: "x" + t["bag"])]
    )
    table = table.sample(frac=1, random_state=0).sort_values("at", kind="stable")
    table.to_csv("whole.csv", index=False)
    cli("monitor", "--run", alerting, "--data.path=whole.csv", "--output=whole-alerts.csv")
    ends = [0, 13, 31, 57, 90, 131, 190, 251, 400, 601, len(table)]
    for number in range(10):
        table[max(ends[number] - 5, 0) : ends[number + 1]].to_csv("piece.csv", index=False)
        if number == 3:
            killed = spawn(monitor_until_killed, alerting, "piece.csv", "state")
            assert finish(killed) == -signal.SIGKILL
        model.monitor("piece.csv", "state")
    printed = cli("monitor", "--run", alerting, "--data.path=whole.csv", "--state=state")
    assert "taken as read already" in printed.err
    whole = pd.read_csv("whole-alerts.csv")
    assert 5 < whole["alert"].sum() < 18
    pieces, whole = (t.set_index("bag").sort_index() for t in (pd.read_csv("alerts.csv"), whole))
    pd.testing.assert_frame_equal(pieces, whole, atol=1e-3)
    stored = sqlite3.connect("state/state.sqlite").execute("SELECT stream FROM streams")
    assert max(len(json.loads(stream)["recent"]) for (stream,) in stored) <= 65


def test_a_late_row_takes_its_place_and_moves_no_alert(model):
    table, rude = streams(10), "w1 awful awful awful awful"
    rows = table[table["bag"] == (calmest := model.monitor(table)["bag"].iloc[-1])]
    assert not model.monitor(rows, "state")["alert"].item()
    late = pd.DataFrame({"bag": calmest, "text": [rude, rude + " w2"], "at": [2.5, 2.6]})
    queue = model.monitor(late, "state")
    assert queue["alert"].item()
    pd.testing.assert_frame_equal(queue, model.monitor(pd.concat([late, rows])), atol=1e-4)
    earlier = model.monitor(late.assign(at=-1), "state")
    assert earlier[["time", "n_texts"]].to_numpy().tolist() == [[queue["time"].item(), 16]]


def test_what_is_refused(alerting, arguments, run, model, refusal, tmp_path):
    fit, table = ["fit", *arguments, "--out=new"], streams(2)
    assert "['calm', 'rude']" in refusal(*fit, "--alert.precision=0.9")
    assert "between 0 and 1" in refusal(*fit, "--alert.label=rude", "--alert.precision=90")
    assert "2 or more members" in refusal(*fit, "--alert.label=rude", "--model.members=1")
    assert "another model.alert" in refusal(*fit, f"--out={alerting}")
    assert "--alert.label" in refusal("monitor", "--run", run)
    table.drop(columns="at").to_csv("timeless.csv")
    assert "no column 'at'" in refusal("monitor", "--run", alerting, "--data.path=timeless.csv")
    assert main(["predict", f"--run={alerting}", "--data.path=timeless.csv"]) == 0
    with pytest.raises(lightning_mil.InputError, match="needs each text's time"):
        model.monitor(table, "state", time=None)
    with pytest.raises(lightning_mil.InputError, match="no column 'bag'"):
        model.monitor(table.drop(columns="bag"), "state")
    model.monitor(table, "state")
    with sqlite3.connect("state/state.sqlite") as database:
        database.execute("UPDATE about SET model = 'other'")
    with pytest.raises(lightning_mil.InputError, match="another model"):
        model.monitor(table, "state")


def test_a_precision_is_kept_on_new_streams_or_said_to_be_out_of_reach():
    random, bags = np.random.default_rng(0), random_bags([20] * 400)
    truth, precisions = bags.targets == 1, []
    for _ in range(30):
        known, new = random.normal(size=(2, 8000)) + 0.7 * truth[bags.owners]
        threshold, bound = stopping.threshold_for(0.85, known, bags, truth)
        delays = first_crossings(new, bags.offsets, threshold)
        precisions += [truth[delays > 0].mean()] * (bound >= 0.85)
    assert len(precisions) > 15
    assert 0.83 < np.mean(precisions) < 0.92
    noise = points().assign(f0=0.0)
    with pytest.warns(lightning_mil.ModelWarning, match="cannot support"):
        trained(ReinforcedMIL(epochs=1, alert={"precision": 0.95}), point_data(noise))


def test_the_learned_stop_beats_any_threshold_where_early_scores_mislead():
    random, bags = np.random.default_rng(0), random_bags([40] * 300)
    truth, n_read = bags.targets == 1, bags.places + 1
    logits = random.normal(size=12000) * np.where(n_read < 3, 3, 0.3) + 2 * truth[bags.owners]
    seen = stopping.observations(logits, 0 * logits, n_read)
    learned = stopping.learn_to_stop(seen, bags, truth, 40)
    plain, better = (
        stopping.best_threshold(seen @ w, bags, truth)[1] for w in (stopping.PLAIN, learned)
    )
    assert better > plain + 0.03


def test_a_checkpoint_holds_the_alarm(alerting, model, encoder):
    task = ReinforcedMIL.load_from_checkpoint(alerting / "checkpoints/main-best.ckpt")
    bags = TableDataModule(streams(30), encoder=encoder).embed()
    texts = streams(30).groupby("bag", sort=False)["text"].agg(list)
    scores = torch.tensor(task.model.only.score_streams(bags).logits).sigmoid()
    np.testing.assert_allclose(scores, np.concatenate(model.running_scores(texts)), atol=1e-3)


def test_the_report_shows_each_stream(alerting, visit, cli, tmp_path):
    page = visit(alerting / "report.html")
    assert page.locator("#alerts details polyline").count() == 20
    assert "awful" in page.locator("#alerts details[open] ol").inner_text()
    assert page.locator("#alerts img").is_visible()
    page.set_viewport_size({"width": 320, "height": 600})
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    cli("explain", "--run", alerting, "--hide_text", "--out=hidden")
    assert "awful" not in (tmp_path / "hidden/report.html").read_text()
