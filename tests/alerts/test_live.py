"""Audits, and the live figures."""

import numpy as np
import pandas as pd
import pytest

from lightning_mil.alerts.queue.audits import Work
from lightning_mil.alerts.queue.live import _figures
from lightning_mil.alerts.queue.reading import read_state
from tests.alerts.fixtures import RUDE, rows

pytestmark = pytest.mark.xdist_group("alerts")
MONDAY, WEEK = 1_711_929_600, 7 * 24 * 3600


def week_of(number, n_rude, n_calm):
    times = [MONDAY + number * WEEK + second for second in (1, 2)]
    rude = [rows(f"r{number}-{n}", times, RUDE, n) for n in range(n_rude)]
    return pd.concat([*rude, *(rows(f"c{number}-{n}", times, seed=n) for n in range(n_calm))])


def work_of(queue):
    return queue.dropna(subset="to_review").sort_values("to_review")


def test_audits_are_a_fifth_of_the_work_and_leave_the_documented_columns(send):
    queue = send(table := week_of(0, 13, 40))
    assert work_of(queue)["is_audit"].tolist() == [0, 0, 0, 0, 1] * 3 + [0]
    assert queue["status"].tolist()[:16] == ["open"] * 13 + [""] * 3
    audits = queue[queue["is_audit"] == 1]
    assert not audits[["alert", "is_new"]].to_numpy().any()
    assert audits["evidence_ids"].str.count("c0-").tolist() == [2] * 3
    assert not send(table, None)["is_audit"].any()
    # One by one, the work comes in the same order.
    for bag in work_of(queue).index[:6]:
        sheet = work_of(send())[:1]
        assert sheet.index.item() == bag
        send(verdicts=sheet.reset_index().assign(status="dismissed"))
    drawn = [each for each in read_state("state").verdicts if each.draw]
    assert [each.bag for each in drawn] == [audits.index[0]]
    assert 0.02 < drawn[0].draw.chance < 0.3
    assert not send(alert={"false_alarms": 1e-9})[lambda t: t["is_audit"] == 1].size


def test_a_newcomer_is_audited_again_once_they_have_written_much_more(send):
    work = work_of(send(week_of(0, 4, 1)))
    send(verdicts=work.reset_index().assign(status="dismissed"))
    assert not send(week_of(1, 4, 0))["is_audit"].any()
    sheet = send(rows("c0-0", range(MONDAY + 9, MONDAY + 13))).loc[["c0-0"]]
    assert sheet[["is_audit", "status"]].to_numpy().tolist() == [[1, ""]]
    done = send(verdicts=sheet.reset_index().assign(status="dismissed"))
    assert done.loc["c0-0", ["is_audit", "status"]].tolist() == [0, "dismissed"]


def test_a_queue_that_nothing_checks_says_so(alerting, send, cli):
    assert send(week_of(0, 0, 200))["to_review"].isna().all()
    assert (
        "nothing checks what the model misses"
        in cli("monitor", "--run", alerting, "--state=state").err
    )


def test_audits_that_were_passed_over_do_not_bury_the_alerts():
    work = Work().after(400, 0)
    assert work.n_audits_due(8) == 3
    assert work.order([1, 2, 3, 4, 5], [5, 4, 3, 2, 1], [7, 8, 9], 99) == [7, 1, 2, 5, 3, 8, 4]


def test_the_live_figures_come_by_week_and_say_when_a_promise_is_broken(alerting, send, cli):
    for number, is_right in enumerate([True, False]):
        work = work_of(send(week_of(number, 16, 30))).reset_index()
        is_confirmed = (work["is_audit"] == 0) & is_right
        work.assign(status=np.where(is_confirmed, "confirmed", "dismissed")).to_csv("v.csv")
        said = cli(
            "monitor", "--run", alerting, "--state=state", "--verdicts=v.csv", "--live=l.csv"
        )
        assert ("or more was promised" in said.err) != is_right
    assert "32 of 32 alerts are judged, and 8 people without one are audited" in said.err
    live = pd.read_csv("l.csv", index_col="period")
    periods = ["all", "2024-04-01", "2024-04-08"]
    assert live.loc[periods, "precision"].tolist() == pytest.approx([0.5, 1, 0])
    assert live.loc["all", "base_rate"] == pytest.approx(16 / 92)
    low, recall, high = live.loc["all", ["recall_low", "recall", "recall_high"]]
    assert low < 0.5 < recall < high == 1  # no audit found anyone, which proves little
    moved = pd.DataFrame(send(alert={"base_rate": 0.4}).attrs["live"]).set_index("period")
    assert moved.loc[["all", "present"], "n_judged"].tolist() == [32, 0]


@pytest.mark.parametrize("in_turn", [True, False])
def test_the_intervals_hold_when_reviewers_leave_the_rest(in_turn):
    """The riskiest alerts are nearly all right, and the others mostly wrong."""
    random, covered = np.random.default_rng(0), []
    for _ in range(20):
        risks = np.r_[np.linspace(1, 0, 200), np.full(1000, 0.05)]
        people = pd.DataFrame({"lot": random.random(1200), "was_alerted": np.arange(1200) < 200})
        by_lot = people["lot"].argsort().to_numpy()
        alerts, others = by_lot[by_lot < 200], by_lot[by_lot >= 200]
        done = Work().order(range(200), alerts if in_turn else range(200), others, 125)
        truth = pd.Series(np.where(random.random(1200) < risks, "yes", "no"))
        people["answer"] = truth.where(people.index.isin(done), "")
        row = _figures(people.assign(chance=np.where(people["answer"] != "", 0.025, np.nan)))
        true = {"precision": 0.5, "recall": 100 / 150, "base_rate": 150 / 1200}
        covered.append([row[f"{n}_low"] <= value <= row[f"{n}_high"] for n, value in true.items()])
    assert np.mean(covered, 0).min() >= 0.9
