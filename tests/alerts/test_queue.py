"""A state over time: batches, edits, verdicts, erasures and new models."""

import os
import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import lightning_mil
from lightning_mil import InputError
from lightning_mil.alerts.queue.assessing import Assessment
from lightning_mil.cli.main import main
from lightning_mil.data import TableDataModule
from lightning_mil.state.formats import stream_of_format_1
from lightning_mil.tasks import ReinforcedMIL
from tests.alerts.fixtures import RUDE, assert_same, rows, verdict
from tests.corpora import points, streams
from tests.processes import finish, spawn

pytestmark = pytest.mark.xdist_group("alerts")


def monitor_until_killed(run, table, state):
    assess, calls = Assessment._finish, iter(range(99))
    Assessment._finish = lambda *given: (
        assess(*given) if next(calls) < 3 else os.kill(os.getpid(), 9)
    )
    lightning_mil.load(run).monitor(table, state)


def test_ten_pieces_and_a_kill_give_the_alerts_of_the_whole(alerting, model, cli):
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
    assert f"{len(table)} texts read before" in printed.err
    pieces, whole = (pd.read_csv(f, index_col="bag") for f in ("alerts.csv", "whole-alerts.csv"))
    assert 5 < whole["alert"].sum() < 18
    assert_same(pieces, whole)


@pytest.mark.parametrize("seed", range(3))
def test_batches_in_any_order_give_the_scores_of_the_whole(seed, send):
    random = np.random.default_rng(seed)
    table = rows("a", range(90), seed=seed)
    table["text"] += np.where(random.random(90) < 0.05, RUDE, "")
    for batch in np.array_split(random.permutation(90), 4):
        found = send(table.iloc[batch])
    assert_same(
        found[["is_new", "status", "current_score", "n_texts"]],
        send(table, None)[["is_new", "status", "current_score", "n_texts"]],
    )


def test_a_late_row_takes_its_place_and_moves_no_alert(model):
    rude, rows = "w1 awful awful awful awful", streams(1).drop(columns="label")
    assert not model.monitor(rows, "state")["alert"].item()
    late = pd.DataFrame({"bag": "u0", "text": [rude, rude + " w2"], "at": [2.5, 2.6]})
    queue = model.monitor(late, "state")
    assert queue["alert"].item()
    pd.testing.assert_frame_equal(queue, model.monitor(pd.concat([late, rows])), atol=1e-4)
    earlier = model.monitor(late.assign(at=-1), "state")
    assert earlier[["time", "n_texts"]].to_numpy().tolist() == [[queue["time"].item(), 16]]


def test_posts_that_come_after_seventy_newer_ones_alert(send):
    newer, late = rows("a", range(100, 170)), rows("a", range(5), RUDE)
    assert not send(newer)["alert"].item()
    assert send(late)["is_new"].item()
    assert_same(send(), send(pd.concat([late, newer]), None))


def test_the_life_of_an_alert(send):
    first = send(pd.concat([rows("a", range(2), RUDE), rows("b", range(3), RUDE)])).loc["a"]
    assert (first["status"], first["is_new"]) == ("open", 1)
    worse = send(rows("a", range(2, 12), RUDE * 2, seed=1))
    assert [*worse.index] == ["a", "b"]
    assert worse.loc["a", ["status", "is_new", "score"]].tolist() == ["open", 0, first["score"]]
    assert worse.loc["a", "current_score"] > first["current_score"]
    assert set(worse.loc["a", "evidence_ids"].split(" | ")) - {"a-0", "a-1"}

    judged = send(verdicts=pd.concat([verdict("a", "dismissed"), verdict("b", "Rude")]))
    assert judged["status"].to_dict() == {"b": "confirmed", "a": "dismissed"}
    assert judged["alert"].tolist() == [1, 0]
    resent = pd.concat([rows("a", range(2), RUDE), rows("a", range(12, 50))])
    assert send(resent).loc["a", ["status", "evidence"]].tolist() == ["dismissed", ""]
    again = send(rows("a", range(50, 55), RUDE)).loc["a"]
    assert (again["status"], again["is_new"], again["n_texts"]) == ("open", 1, 55)
    assert again["n_read"] > 50
    assert all(int(each[2:]) >= 50 for each in again["evidence_ids"].split(" | "))


def test_a_verdict_is_about_the_revision_that_was_seen(send):
    seen = verdict("a", "dismissed", revision=send(rows("a", range(3), RUDE))["revision"].item())
    send(rows("a", range(3, 6), RUDE))
    for _ in "12":
        assert send(verdicts=seen).loc["a", ["status", "n_read"]].tolist() == ["open", 4]
    assert send(verdicts=verdict("a", "confirmed"))["status"].item() == "confirmed"
    assert send(verdicts=seen)["status"].item() == "confirmed"


def test_the_queue_file_serves_as_verdicts_and_those_as_training_data(alerting, cli, refusal):
    table = streams(12, seed=3).assign(bag=lambda t: "@" + t["bag"])
    table.to_csv("new.csv", index=False)
    monitor = ["monitor", "--run", alerting, "--state=state"]
    cli(*monitor, "--data.path=new.csv")
    queue = pd.read_csv("alerts.csv")
    is_rude = queue["bag"].str[3:].astype(int) % 2 == 1
    queue.assign(status=np.where(is_rude, "confirmed", "dismissed"))[1:].to_csv("v.csv", sep=";")
    assert "overwrite the input" in refusal(*monitor, "--verdicts=v.csv", "--output=v.csv")
    cli(*monitor, "--verdicts=v.csv", "--labelled=labelled.parquet")
    corpus = TableDataModule("labelled.parquet", time="at").corpus
    expected = table[table["bag"] != queue["bag"][0][1:]].groupby("bag")["label"].first()
    assert corpus.bags.set_index("bag")["label"].to_dict() == expected.to_dict()
    assert len(corpus.instances) == 11 * 12


def test_an_edit_replaces_its_post_and_a_resent_batch_does_not_undo_it(send):
    table = rows("a", range(6))
    send(table)
    edited = table.assign(text=table["text"] + np.where(table["at"] > 3, RUDE, ""))
    edited.loc[0, "at"] = 9
    after = send(edited)
    assert_same(after, send(edited, None), "revision")
    assert after.loc["a", ["status", "n_texts"]].tolist() == ["open", 6]
    assert_same(send(table), after)


def test_an_edit_does_not_wipe_the_evidence_of_an_alert(send):
    before = send(table := rows("a", range(2), RUDE))
    assert_same(send(table.assign(text="w1 w2")), before, "revision")
    again = send(alert={"base_rate": 0.45}).loc["a"]
    assert (again["status"], again["evidence"]) == ("open", before["evidence"].item())
    # A post counts once, however often it is edited.
    for ending in (" w1", " w2", " w3"):
        edited = send(table.assign(text=table["text"] + ending))
    assert edited["evidence"].item().count("|") == 1
    assert edited["n_texts"].item() == 2
    send(verdicts=verdict("a", "confirmed", revision=2), labelled="judged.csv")
    assert pd.read_csv("judged.csv")["text"].tolist() == table["text"].tolist()


def test_an_edit_replaces_every_sentence_of_its_row(send):
    row = rows("a", [1])
    assert send(row.assign(text="One. Two. Three."), sentences=True)["n_texts"].item() == 3
    assert send(row.assign(text="One. Four."), sentences=True)["n_texts"].item() == 2


def test_a_long_post_counts_once(send):
    queue = send(rows("a", [1], (" w3 w4" + RUDE + ".") * 60))
    assert queue.loc["a", ["n_texts", "n_read", "evidence_ids"]].tolist() == [1, 1, "a-1"]


@pytest.mark.parametrize("again", ["edited", "spaced", "to the minute", "with ids"])
def test_rows_without_ids_that_are_sent_again(again, send):
    table = rows("a", range(8))
    table["at"] = pd.Timestamp("2024-03-01 10:00:07.5") + pd.to_timedelta(table["at"] * 1013, "s")
    before = send(table, id=None)
    sent = {
        "edited": table.assign(text=table["text"] + " (edited)"),
        "spaced": table.assign(text=table["text"] + " "),
        "to the minute": table.assign(at=table["at"].dt.strftime("%Y-%m-%d %H:%M")),
    }
    after = send(sent[again], id=None) if again in sent else send(table)
    assert after["n_texts"].item() == 8
    if again != "edited":
        assert_same(after, before, "evidence_ids")
    assert send(table.assign(text="w9", post=table["post"] + "b"))["n_texts"].item() == 16


def test_the_same_text_a_second_later_is_a_new_post(send):
    for second in range(3):
        queue = send(rows("a", [1_711_929_660 + second]), id=None)
    assert queue["n_texts"].item() == 3


def test_a_quiet_hour_and_a_call_without_rows_show_the_same_queue(alerting, cli, refusal):
    monitor, table = ["monitor", "--run", alerting, "--state=state"], streams(4, seed=2)
    assert "no state" in refusal(*monitor)
    table.to_csv("rows-1.csv", index=False)
    cli(*monitor, "--data.path=rows-1.csv")
    expected = pd.read_csv("alerts.csv", index_col="bag")
    table[:0].to_csv("header.csv", index=False)
    table[:3].assign(text="").to_csv("pictures.csv", index=False)
    Path("rows-2.csv").touch()
    Path("none.json").write_text("[]")
    assert "is empty" in refusal(*monitor, "--data.path=rows-*.csv")
    cli(*monitor)
    assert_same(pd.read_csv("alerts.csv", index_col="bag"), expected)
    for file in ("header.csv", "pictures.csv", "rows-2.csv", "none.json"):
        found = lightning_mil.load(alerting).monitor(file, "state")
        assert found["n_texts"].tolist() == [12] * 4
    rows("u0", [50]).to_csv("one.csv")
    cli(*monitor, "--data.path=one.csv", "--changed")
    assert pd.read_csv("alerts.csv")[["bag", "n_texts"]].to_numpy().tolist() == [["u0", 13]]


def test_an_erased_person_leaves_no_bytes_and_stays_out(alerting, send, cli):
    secret = rows("Zebediah", range(60), RUDE + " xylophone" * 50)
    table = pd.concat(
        [secret, rows("007", range(3)), *(rows(f"p{n}", range(30)) for n in range(5))]
    )
    send(table.sample(frac=1, random_state=0), verdicts=verdict("Zebediah", "confirmed"))
    assert b"xylophone" in Path("state/state.sqlite").read_bytes()
    erasing = ["--forget", "Zebediah", "nobody", "--forget", "007"]
    assert "had no 'nobody'" in cli("monitor", "--run", alerting, "--state=state", *erasing).err
    respelt = secret.assign(bag="@zebediah")
    for batch in (table, respelt):
        assert len(send(batch, verdicts=verdict("Zebediah", "confirmed"), forget="007")) == 5
    for file in Path("state").iterdir():
        assert not any(word in file.read_bytes().lower() for word in (b"zebediah", b"xylophone"))


def test_an_operating_point_stays_with_the_state(alerting, send, cli, refusal):
    table = pd.concat([rows("a", range(1), RUDE), rows("b", range(12), RUDE)])
    assert send(table)["alert"].sum() == 2
    monitor = ["monitor", "--run", alerting, "--state=state"]
    said = cli(*monitor, "--alert.false_alarms=1e-6", "--alert.base_rate", "0.02").err
    assert "1 open alerts withdrawn" in said
    assert "base rate of 2%" in said
    assert "cannot support" in refusal(*monitor, "--alert.precision=0.9")
    assert_same(send(), send(table, None, alert={"false_alarms": 1e-6, "base_rate": 0.02}))


@pytest.mark.usefixtures("without_reports", "short_epochs")
def test_a_retrained_model_takes_over(stream_arguments, send, cli):
    table = pd.concat(rows(bag, range(4), RUDE * (bag != "e"), seed=ord(bag)) for bag in "abcde")
    send(table)
    send(verdicts=pd.concat([verdict("a", "dismissed"), verdict("b", "confirmed")]), forget=["c"])
    cli("fit", *stream_arguments, "--alert.label=rude", "--model.members=2", "--out=second")
    assert "Scored 16 posts again" in cli("monitor", "--run=second", "--state=state").err
    second = lightning_mil.load("second")
    found, fresh = (second.monitor(table, s, id="post").set_index("bag") for s in ("state", None))
    assert found["status"].to_dict() == {"a": "dismissed", "b": "confirmed", "d": "open", "e": ""}
    assert_same(found.loc[["d", "e"]], fresh.loc[["d", "e"]])


@pytest.mark.usefixtures("without_reports", "short_epochs")
def test_a_state_of_numeric_features(send):
    def table(n_bags, seed):
        return points(n_bags, seed=seed).assign(at=lambda t: t.index)

    data = TableDataModule(table(100, 0), features="f*", time="at")
    lightning_mil.fit(data, "run", ReinforcedMIL(bag_size=3, epochs=3, members=2, alert={}))
    model, new = lightning_mil.load("run"), table(6, 1)
    model.monitor(new[::2], "numbers")
    found = model.monitor(new[new.columns[::-1]], "numbers", features="f*")
    assert_same(
        *(
            t.set_index("bag")[["is_new", "n_texts", "current_score"]]
            for t in (found, model.monitor(new))
        )
    )
    with pytest.raises(InputError, match="are about '1'"):
        send(state="numbers")


def test_a_migrated_total_is_kept(model):
    running = model.model.only.alarm.running
    posts = [[float(at), at, 2.0, str(at), "rude"] for at in range(5)]
    stream = {"n_earlier": 300, "total": -7.5, "strongest": posts[:3], "recent": posts[3:]}
    person, found = stream_of_format_1(1, "a", stream | {"alert": None}, running.totals)
    assert (person["n_texts"], person["read_before"]) == (302, 3.0)
    found = sorted(found, key=lambda post: (post["time"], post["tie"]))
    assert running.totals(np.array([p["evidence"] for p in found]))[299] == pytest.approx(-7.5)


def test_a_damaged_state_is_refused_and_the_queue_file_stays(alerting, send, refusal):
    send(rows("a", range(3), RUDE)).to_csv("alerts.csv")
    rows("b", [1]).to_csv("new.csv")
    before, file = Path("alerts.csv").read_bytes(), Path("state/state.sqlite")
    monitor = ["monitor", "--run", alerting, "--state=state", "--data.path=new.csv"]
    with closing(sqlite3.connect(file, isolation_level=None)) as database:
        database.execute("UPDATE about SET format_version = 99")
    assert "Upgrade lightning_mil" in refusal(*monitor)
    for content, cause in ((file.read_bytes()[:5000], "Cannot use the state"), (b"", "emptied")):
        file.write_bytes(content)
        assert cause in refusal(*monitor)
        assert (file.read_bytes(), Path("alerts.csv").read_bytes()) == (content, before)


def test_what_is_refused(alerting, run, model, send, refusal):
    table = streams(2)
    assert "--alert.label" in refusal("monitor", "--run", run)
    table.drop(columns="at").to_csv("timeless.csv")
    assert "no column 'at'" in refusal("monitor", "--run", alerting, "--data.path=timeless.csv")
    assert main(["predict", f"--run={alerting}", "--data.path=timeless.csv"]) == 0
    before = send(rows("007", range(3), RUDE))
    refused = {
        "needs each text's time": {"table": table, "time": None},
        "no column 'bag'": {"table": table.drop(columns="bag")},
        "row 1: the state has no 'b'": {"table": table, "verdicts": verdict("b", "yes")},
        "row 1: the verdict 'maybe'": {"verdicts": verdict("007", "maybe")},
        "revisions from 1 to 3": {"verdicts": verdict("007", "no", revision=4)},
        "has no '7', but it has '007'": {"forget": "7"},
        "--forget has no effect": {"table": table, "forget": "a", "state": None},
        "--alert.label has no effect": {"alert": {"label": "calm"}},
        "--data.thread has no effect": {"table": table, "thread": "at"},
        "--dry_run has no effect": {"table": table, "dry_run": True, "state": None},
        "folder or a postgresql": {"state": "mysql://"},
    }
    for cause, options in refused.items():
        with pytest.raises(InputError, match=cause):
            model.monitor(**{"state": "state"} | options)
    assert_same(send(), before)
