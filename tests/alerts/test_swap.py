"""Several harms in one queue, and the trial of a model that would take it over."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import lightning_mil
from lightning_mil import InputError
from lightning_mil.alerts.queue.reading import read_state
from lightning_mil.alerts.queue.trial import WorseModel
from lightning_mil.data import TableDataModule
from lightning_mil.tasks import ReinforcedMIL
from tests.alerts.fixtures import assert_same, verdict
from tests.corpora import plain_trainer, points
from tests.verdicts import worlds

pytestmark = pytest.mark.xdist_group("alerts")


def stream(n_bags, seed, prefix=""):
    """``label`` shows in ``f0``, and ``spam`` in ``f1``."""
    table = points(n_bags, 6, seed).assign(at=lambda t: t.index, spam=lambda t: t["bag"] // 2 % 2)
    table["f1"] += 5 * table["spam"] * (table["at"] % 6 < 2)
    return table.assign(bag=prefix + table["bag"].astype(str))


def fitted(table, seed=0, label="label"):
    data = TableDataModule(table, features="f*", time="at", label=label, seed=seed)
    task = ReinforcedMIL(bag_size=3, epochs=2, members=2, alert={})
    plain_trainer().fit(task, data)
    return task.predictor()


def relabelled(table, labels):
    return table.assign(label=np.repeat(np.array(labels), 6))


@pytest.fixture(scope="module")
def present():
    return fitted(stream(120, 0, "t"))


def judge_all(model, table, most=None):
    work = model.monitor(table, "state").dropna(subset="to_review").sort_values("to_review")[:most]
    truth = table.groupby("bag")["label"].first()
    return model.monitor(None, "state", verdicts=work.assign(status=truth[work["bag"]].to_numpy()))


@pytest.mark.parametrize(("n_people", "n_judged"), [(60, None), (60, 3), (2, 0)])
def test_a_model_of_shuffled_labels_is_stopped(n_people, n_judged, present):
    before = judge_all(present, table := stream(n_people, 1), n_judged)
    training = pd.concat([stream(120, 0, "t"), table])  # it was fitted to all judged people
    labels = np.random.default_rng(n_people).permutation(training["label"][::6])
    shuffled = fitted(relabelled(training, labels))
    with pytest.raises(WorseModel, match="give --force"):
        shuffled.monitor(None, "state", output="alerts.csv")
    assert not Path("alerts.csv").exists()
    assert_same(present.monitor(None, "state"), before)


def test_a_trial_changes_nothing_and_going_back_is_one_command(present, cli, refusal):
    table = stream(60, 1)
    before = judge_all(present, table, 20)
    fitted(relabelled(table := stream(120, 2, "t"), 1 - table["label"][::6])).save("reversed")
    fitted(table, seed=1).save("good")
    present.save("present")
    stored = Path("state/state.sqlite").read_bytes()
    said = {
        run: cli("monitor", f"--run={run}", "--state=state", "--dry_run").err
        for run in ("good", "reversed")
    }
    assert "It would take over" in said["good"]
    assert "clearly worse" in said["reversed"]
    assert "It would be stopped" in said["reversed"]
    assert (Path("state/state.sqlite").read_bytes(), Path("alerts.csv").exists()) == (stored, False)

    reversed_ = lightning_mil.load("reversed")
    (trial,) = reversed_.monitor(None, "state", dry_run=True).attrs["trial"]
    after = reversed_.monitor(None, "state", force=True)
    was_open, is_open = ({*t["bag"][t["status"] == "open"]} for t in (before, after))
    assert (trial["n_opened"], trial["n_closed"]) == (
        len(is_open - was_open),
        len(was_open - is_open),
    )
    assert trial["n_closed"] > 5
    assert "To go back" in cli("monitor", "--run=present", "--state=state").err
    assert_same(*(t.set_index("bag") for t in (present.monitor(None, "state"), before)))
    with pytest.raises(WorseModel):
        reversed_.monitor(None, "state")


def test_two_harms_share_a_queue(present, cli):
    both, table = fitted(stream(120, 0, "t"), label=["label", "spam"]), stream(24, 1)
    judge_all(present, table, 2)
    queue = both.monitor(None, "state").set_index(["bag", "harm"])
    truth = table.groupby("bag")[["label", "spam"]].first().stack()
    assert (queue["alert"].reindex(truth.index) == truth).mean() > 0.9
    assert (queue["status"] == "confirmed").sum() == 2
    with pytest.raises(InputError, match="say which harm"):
        both.monitor(None, "state", verdicts=verdict("3", "no"))
    given = [verdict("3", "dismissed", harm="Spam"), pd.DataFrame([{"bag": "7", "spam": "yes"}])]
    for sheet in given:
        after = both.monitor(None, "state", verdicts=sheet, labelled="judged.csv")
    after = after.set_index(["bag", "harm"])
    changed = after["status"][after["status"] != queue["status"].reindex(after.index)]
    assert changed.to_dict() == {("3", "spam"): "dismissed", ("7", "spam"): "confirmed"}
    assert pd.read_csv("judged.csv").groupby("bag")["spam"].first()[[3, 7]].tolist() == [0, 1]

    both.save("both")
    said = cli("monitor", "--run=both", "--state=state", "--alert.false_alarms={spam: 1e-9}").err
    assert "open alerts withdrawn" in said
    assert_same(
        *(
            t.xs("label", level="harm")
            for t in (both.monitor(None, "state").set_index(["bag", "harm"]), after)
        )
    )
    with pytest.raises(InputError, match=r"has verdicts on \['spam'\]"):
        fitted(stream(120, 2, "t")).monitor(None, "state")
    assert len(present.monitor(None, "state")) == 24
    assert len(read_state("state").verdicts) == 4


def of_verdicts(encoder, description, shuffle=None):
    table = worlds.judged(worlds.forum(60)).assign(at=lambda t: t.index)
    if shuffle is not None:
        table.loc[:59, "verdict"] = np.random.default_rng(shuffle).permutation(
            table["verdict"][:60]
        )
    data = TableDataModule(
        table, instance_label="verdict", encoder=encoder, time="at", cache_dir="c"
    )
    plain_trainer().fit(task := ReinforcedMIL(description=description, alert={}), data)
    return task.predictor()


def test_shuffled_verdicts_are_stopped_though_the_description_keeps_the_model_alike(encoder):
    table = worlds.forum(4, seed=1).assign(at=lambda t: t.index)
    of_verdicts(encoder, worlds.DESCRIPTION).monitor(table, "state")
    for seed in range(3):
        shuffled = of_verdicts(encoder, worlds.DESCRIPTION, shuffle=seed)
        assert not shuffled.model.only.alarm.has_read_state
        with pytest.raises(WorseModel, match="no better than chance"):
            shuffled.monitor(None, "state")


def test_a_model_of_verdicts_learns_its_precision_and_keeps_its_wording(encoder, cli):
    model = of_verdicts(encoder, worlds.DESCRIPTION)
    table = worlds.forum(200, seed=1).assign(at=lambda t: t.index, label=lambda t: t["truth"])
    table["bag"] = "new" + table["bag"].astype(str)
    model.monitor(table.drop(columns="label"), "state")
    with pytest.raises(InputError, match=r"--alert\.precision"):
        model.monitor(None, "state", alert={"precision": 0.7})
    judge_all(model, table)
    for options in ({"precision": 0.7}, {}):
        live = pd.DataFrame(model.monitor(None, "state", alert=options).attrs["live"])
        assert live.set_index("period").loc["present", "promised_precision"] > 0.7
    reworded = of_verdicts(encoder, f"{worlds.DESCRIPTION} w1")
    with pytest.raises(InputError, match=r"give --data\.reworded true"):
        reworded.monitor(None, "state", force=True)
    reworded.save("reworded")
    assert (
        "takes over"
        in cli("monitor", "--run=reworded", "--state=state", "--data.reworded=true").err
    )
