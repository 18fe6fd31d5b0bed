"""A fit that learns from a state."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import lightning_mil
from lightning_mil import InputError
from lightning_mil.alerts.goal import goals_of
from lightning_mil.corpus import stream as streams
from lightning_mil.data import TableDataModule
from lightning_mil.errors import ModelWarning
from lightning_mil.recipes.parser import RecipeParser
from lightning_mil.targets import Classes, Number, Targets
from lightning_mil.tasks import ReinforcedMIL
from tests.alerts.fixtures import RUDE, rows, verdict
from tests.corpora import plain_trainer

pytestmark = pytest.mark.xdist_group("alerts")
SIZE = 6


def people(n_bags, seed, prefix, every=2):
    """One in ``every`` has the ``label``, which shows in ``f0``. ``spam`` shows in ``f1``."""
    random, bags = np.random.default_rng(seed), np.arange(n_bags).repeat(SIZE)
    table = pd.DataFrame(random.normal(size=(len(bags), 4))).add_prefix("f")
    table = table.assign(label=1 * (bags % every == 0), spam=1 * (bags % 3 == 0), at=table.index)
    table["f0"] += 3 * table["label"] * (table["at"] % SIZE < 2)
    table["f1"] += 4 * table["spam"] * (table["at"] % SIZE > 3)
    return table.assign(bag=[f"{prefix}{bag}" for bag in bags], id=table.index.astype(str))


def data_of(table, **options):
    return TableDataModule(table, features="f*", time="at", id="id", seed=0, **options)


def fitted(table, alert=None, **options):
    has_labels = options.get("label", "label") is not None
    task = ReinforcedMIL(alert=alert or {}, **{"epochs": 2, "members": 2} if has_labels else {})
    plain_trainer().fit(task, data_of(table, **options))
    return task.predictor()


def judge_queue(model, table):
    work = model.monitor(table, "state").dropna(subset="to_review")
    truth = table.groupby("bag")[["label", "spam"]].first().stack()
    harms = work["harm"] if work["harm"].nunique() > 1 else ["label"] * len(work)
    answers = truth[[*zip(work["bag"], harms, strict=True)]].to_numpy()
    model.monitor(None, "state", verdicts=work.assign(status=answers))
    return work


def classes_in(split):
    return dict(zip(split.corpus.bags["bag"], split.truth.tolist(), strict=True))


FIRST = people(120, 0, "t")


@pytest.fixture(scope="module")
def first():
    return fitted(FIRST)


def assert_honest(model, base_rate):
    fresh, expected = people(1500, 9, "f", round(1 / base_rate)), model.model.only.alarm.expected
    alerted = model.monitor(fresh).query("alert == 1")["bag"]
    precision = fresh.groupby("bag")["label"].first()[alerted].mean()
    assert expected.low <= precision <= expected.high < expected.low + 0.45
    assert expected.base_rate == pytest.approx(base_rate, rel=0.4)


def test_the_promise_is_the_streams_though_only_suspects_were_judged(first):
    work = judge_queue(first, people(800, 1, "s", every=20))
    assert first.model.only.alarm.expected.base_rate == 0.5
    assert_honest(second := fitted(FIRST, state="state"), 0.05)
    assert not np.isnan(second.model.only.alarm.held_out_logits(work["bag"])).any()
    assert np.isnan(second.model.only.alarm.held_out_logits(["nobody"])).all()
    assert not second.monitor(None, "state").attrs["trial"][0]["objections"]


def test_a_model_of_verdicts_takes_a_precision_once_people_are_judged():
    table = FIRST.assign(verdict=(FIRST["label"] * (FIRST["at"] % SIZE < 2))[:200])
    options = {"label": None, "instance_label": "verdict"}
    model, stream = fitted(table, **options), people(600, 1, "s", every=10)
    model.monitor(stream, "state")
    with pytest.raises(InputError, match="10 or more judged people"):
        fitted(table, {"precision": 0.7}, state="state", **options)
    judge_queue(model, stream)
    assert_honest(model := fitted(table, {"precision": 0.7}, state="state", **options), 0.1)
    assert model.model.only.alarm.expected.precision > 0.7


def test_each_harm_learns_from_its_own_verdicts():
    labels = {"label": ["label", "spam"]}
    model = fitted(FIRST, {"precision": {"spam": 0.9}}, **labels)
    assert [each.alarm.goal.precision for each in model.model] == [None, 0.9]
    judge_queue(model, people(300, 1, "s", every=10))
    rates = [each.alarm.expected.base_rate for each in fitted(FIRST, state="state", **labels).model]
    assert rates == pytest.approx([0.1, 1 / 3], rel=0.4)
    with pytest.raises(InputError, match="has verdicts on 'spam'"):
        fitted(FIRST, state="state")


def test_options_by_harm():
    targets = Targets(
        [Classes(("0", "1"), name="a"), Classes(("x", "y"), name="B"), Number(name="n")]
    )
    goals = goals_of({"base_rate": 0.1, "precision": {"b": 0.8}}, targets)
    assert {name: goal.operating_options for name, goal in goals.items()} == {
        "a": {"base_rate": 0.1},
        "B": {"base_rate": 0.1, "precision": 0.8},
    }
    assert [*goals_of({"label": {"b": "y"}}, targets)] == ["B"]
    for bad in ({"c": 0.8}, {"n": 0.8}, {}, {"a": 8}, {"b": 0.8, "B": 0.7}, {"a": "high"}):
        with pytest.raises(InputError, match="precision"):
            goals_of({"precision": bad}, targets)


def test_the_table_keeps_its_split_and_a_verdict_holds_only_for_the_posts_it_saw(first):
    stream = people(8, 1, "s")
    first.monitor(stream[stream["at"] % SIZE < 3], "state")
    for bag, word in (("s0", "confirmed"), ("s1", "dismissed"), ("s2", "dismissed")):
        first.monitor(None, "state", verdicts=verdict(bag, word))
    first.monitor(stream, "state")
    first.monitor(None, "state", verdicts=verdict("s2", "confirmed"))
    split, before = data_of(FIRST, state="state").split, data_of(FIRST).split.table()
    pd.testing.assert_frame_equal(split.table()[:120], before, check_dtype=False)
    assert set(split.splits[120:]) == {"train"}
    sizes = dict(zip(split.corpus.bags["bag"], np.diff(split.corpus.offsets), strict=True))
    found = [(classes_in(split)[bag], sizes[bag]) for bag in ("s0", "s1", "s2")]
    assert found == [(1, 3), (0, 3), (1, 6)]
    waiting = first.monitor(None, "state").query("status == 'open'")["bag"]
    assert len(waiting)
    assert not {*waiting} - {"s1"} & sizes.keys()


def test_a_person_in_both_is_one_bag_and_an_erased_one_is_in_neither(first):
    seen = FIRST[FIRST["bag"].isin(["t0", "t1", "t2", "t3", "t4"])]
    first.monitor(seen[(seen["bag"] != "t2") | (seen["at"] % SIZE > 2)], "state")
    for bag, word in (("t0", "dismissed"), ("t1", "confirmed"), ("t2", "dismissed")):
        first.monitor(None, "state", verdicts=verdict(bag, word))
    first.monitor(None, "state", forget=["t4", "t6"])
    judged = pd.DataFrame({"bag": ["t6", "t8"], "id": ["36", "48"], "verdict": 1})
    data = data_of(FIRST, state="state", verdicts=judged)
    classes = classes_in(data.split)
    assert [classes[f"t{bag}"] for bag in range(4)] == [0, 1, 1, 0]  # t2's verdict saw only half
    assert len(data.corpus.instances) == 118 * SIZE
    assert not {"t4", "t6"} & {*data.corpus.bags["bag"], *(v.bag for v in data.given_verdicts)}
    assert "t8" in {each.bag for each in data.given_verdicts}


def test_a_sample_of_the_unjudged_stands_for_all(first, monkeypatch):
    judge_queue(first, people(400, 1, "s", every=20))
    monkeypatch.setattr(streams, "MOST_PEOPLE", 100)
    ((corpus, judged),) = data_of(FIRST, state="state").samples().values()
    assert len(corpus) < 250
    assert judged.weights.sum() == pytest.approx(400)


def test_what_cannot_be_learned_from_stops_the_fit(first):
    with pytest.raises(InputError, match="no state"):
        fitted(FIRST, state="state")
    judge_queue(first, people(20, 1, "s"))
    named = FIRST.assign(label=FIRST["label"].map({0: "calm", 1: "rude"}))
    for table, options, cause in (
        (named, {"alert": {"label": "rude"}}, "none of the table's classes"),
        (FIRST, {"alert": {"label": 0}}, "are about '1'"),
        (FIRST, {"covariates": "spam"}, "no covariates"),
        (FIRST.drop(columns="f3"), {}, "4 numeric features"),
        (FIRST.drop(columns="bag"), {}, "--data.bag"),
        (FIRST.replace({"bag": {"t1": "S1"}}), {}, "only in spelling"),
    ):
        with pytest.raises(InputError, match=cause):
            fitted(table, state="state", **options)


def test_labels_of_a_few_among_many_people_are_questioned():
    table = pd.concat([FIRST, people(200, 1, "s").drop(columns="label")])
    with pytest.warns(ModelWarning, match="Only 120 of 320 people"):
        fitted(table)


@pytest.mark.parametrize(
    "url",
    ["u:se@c/ret@h/db", "u@h/db?password=secret", "u@h/db?password=secret&sslmode=require"],
)
def test_a_config_holds_no_password(url):
    config = RecipeParser([f"--data.state=postgresql://{url}", "--seed_everything=false"]).as_dict()
    stored = config["data"]["init_args"]["state"]
    assert stored.startswith("postgresql://u@h/db")
    assert "ret" not in stored
    assert ("sslmode" in stored) == ("sslmode" in url)


def test_the_command_learns_marked_posts_from_postgresql(
    stream_arguments, send, postgres, cli, refusal
):
    url = postgres[0].replace("tuner@", "tuner:s3cret@")
    send(pd.concat([rows("a", range(3), RUDE), rows("b", range(3), seed=1)]), url)
    send(state=url, verdicts=verdict("a", "confirmed", marked_ids="a-1"))
    fit = ["fit", *stream_arguments, "--model.epochs=1", "--alert.label=rude", "--out=run"]
    said = cli(*fit, f"--data.state={url}")
    assert "verdicts" in {*lightning_mil.load("run").parts["part"]}
    stored = [file.read_bytes() for file in Path("run").rglob("*") if file.is_file()]
    assert not any(b"s3cret" in each for each in (*stored, (said.out + said.err).encode()))
    verdict("b", "dismissed").to_csv("b.csv")
    cli("monitor", "--run=run", f"--state={url}", "--verdicts=b.csv")
    assert "Choose another --out" in refusal(*fit, f"--data.state={url}")
    tested = lightning_mil.load("run").test()
    assert tested["test/auroc"] == json.loads(Path("run/metrics.json").read_text())["test/auroc"]
