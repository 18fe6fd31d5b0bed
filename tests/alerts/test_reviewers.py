"""Verdicts on a queue: several reviewers, corrections, sheets, and single posts."""

from itertools import permutations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from lightning_mil import InputError
from lightning_mil.alerts.queue.monitor import Monitor
from lightning_mil.alerts.queue.reading import read_state
from lightning_mil.verdicts.log import Clash
from tests.alerts.fixtures import RUDE, assert_same, rows, verdict

pytestmark = pytest.mark.xdist_group("alerts")


@pytest.fixture
def state(model):
    return Monitor(model.model, model.reader.encoder).state_at("state", 5)


def answer(state, bag, word, seen=None, **fields):
    with state.transaction() as queue:
        case = queue.case(queue.find(bag))
        return queue.record([queue.verdict_on(case, word, **fields)], seen)[0].number


def undo(state, number):
    with state.transaction() as queue:
        queue.record([queue.log.undoing(number)])


@pytest.mark.parametrize("dropped", [[], ["last_verdict"], ["last_verdict", "alert", "is_audit"]])
def test_an_untouched_sheet_changes_nothing(dropped, send):
    send(pd.concat([rows("a", range(2), RUDE), rows("b", range(2), RUDE)]))
    send(verdicts=pd.concat([verdict("a", "dismissed"), verdict("b", "confirmed")]))
    sheet = send(pd.concat([rows("a", [2]), rows("b", [2])])).reset_index().drop(columns=dropped)
    before = send(rows("a", [3]))
    assert_same(send(verdicts=sheet, labelled="judged.csv"), before)
    assert len(pd.read_csv("judged.csv")) == 4


def test_an_old_sheet_undoes_no_later_verdict(send, state):
    sheet = send(pd.concat([rows(bag, range(2), RUDE) for bag in "ab"])).reset_index()
    send(verdicts=(filled := sheet[sheet["bag"] == "a"].assign(status="dismissed")))
    untouched = send().reset_index()
    send(verdicts=verdict("a", "confirmed"))
    for old in (filled, untouched):
        assert send(verdicts=old).loc["a", "status"] == "confirmed"
    answer(state, "b", "yes", reviewer="Ann")
    assert send(verdicts=sheet.assign(status="dismissed")).loc["b", "status"] == "open"


def test_a_second_alert_is_dismissed_in_a_sheet(send):
    send(rows("a", range(2), RUDE), verdicts=verdict("a", "dismissed"))
    sheet = send(rows("a", range(2, 5), RUDE)).reset_index()
    assert sheet["status"].item() == "open"
    assert send(verdicts=sheet.assign(status="dismissed"))["status"].item() == "dismissed"


@pytest.mark.parametrize(
    ("given", "status"),
    [
        ([("Ann", "confirmed"), ("Bo", "")], "confirmed"),
        ([("", "dismissed"), ("", "open")], "dismissed"),
        ([("Ann", "confirmed"), ("Bo", "dismissed")], "open"),
        ([("Ann", "yes"), ("Bo", "no"), ("Cy", "no")], "dismissed"),
        ([("", "confirmed"), ("", "dismissed")], None),
        ([("Ann", "confirmed"), ("Ann", "dismissed")], None),
        ([("Ann", "confirmed"), ("", "dismissed")], None),
    ],
)
def test_the_order_of_rows_on_one_person_means_nothing(given, status, send):
    for number, order in enumerate([given, given[::-1]]):
        table = pd.DataFrame(order, columns=["reviewer", "verdict"]).assign(bag="a")
        arguments = {"table": rows("a", range(2), RUDE), "state": f"s{number}", "verdicts": table}
        if status:
            assert send(**arguments)["status"].item() == status
        else:
            with pytest.raises(InputError, match=r"row 2 contradicts .* row 1"):
                send(**arguments)


def test_a_tie_waits_until_it_is_settled(send):
    send(rows("a", range(2)))
    for reviewer, word in (("Ann", "confirmed"), ("Bo", "dismissed")):
        tied = send(verdicts=verdict("a", word, reviewer=reviewer))
    assert tied[["status", "to_review"]].to_numpy().tolist() == [["open", 1]]
    assert send(alert={"base_rate": 0.4})["status"].item() == "open"
    assert send(verdicts=verdict("a", "dismissed"))["status"].item() == "dismissed"
    assert [each.reviewer for each in read_state("state").verdicts] == ["Ann", "Bo", ""]


def test_a_corrected_dismissal_gets_its_alert_back(send, state):
    raised = send(rows("a", range(4), RUDE))
    dismissal = answer(state, "a", "no", reviewer="Ann")
    assert send()["time"].isna().item()
    undo(state, dismissal)
    assert_same(send(), raised, "last_verdict")
    send(verdicts=verdict("a", "dismissed"), alert={"false_alarms": 1e-6})
    corrected = send(verdicts=verdict("a", "confirmed"))
    record = ["score", "time", "n_read", "evidence"]
    pd.testing.assert_frame_equal(corrected[record], raised[record])


def test_an_undo_brings_back_the_verdict_before(send, state):
    send(rows("a", range(2), RUDE))
    answer(state, "a", "no", reviewer="Ann")
    second = send(rows("a", range(2, 5), RUDE))
    undo(state, answer(state, "a", "yes", reviewer="Ann"))
    assert_same(send(), second, "last_verdict")


def test_a_verdict_on_what_another_has_just_decided_is_refused(send, state):
    send(rows("a", range(2), RUDE))
    number = answer(state, "a", "yes", seen=0, reviewer="Ann")
    with pytest.raises(Clash, match="Ann"):
        answer(state, "a", "no", seen=0, reviewer="Bo")
    answer(state, "a", "no", seen=number, reviewer="Bo", settles=True)
    assert send()["status"].item() == "dismissed"


def test_verdicts_on_posts_stand_in_the_evidence_and_the_score(send):
    before = send(pd.concat([rows("a", range(3), RUDE), rows("b", range(30))]))
    strongest = before.loc["a", "evidence_ids"].split(" | ")[0]
    on_posts = [verdict("a", "no", id=strongest, text="x"), verdict("b", "yes", id="b-1", text="x")]
    after = send(verdicts=pd.concat(on_posts))
    assert strongest not in after.loc["a", "evidence_ids"]
    assert after.loc["a", "current_score"] < before.loc["a", "current_score"]
    later = send(rows("b", range(30, 60))).loc["b"]
    assert (later["status"], later["evidence_ids"], later["marked_ids"]) == ("open", "b-1", "b-1")
    assert later["current_score"] > 0.98
    with pytest.raises(InputError, match="has no post 'b-99'"):
        send(verdicts=verdict("b", "yes", marked_ids="b-99"))


def test_the_posts_that_made_a_reviewer_confirm_reach_training(send):
    table = rows("a", range(3), RUDE)
    sheet = send(table).reset_index().assign(status="confirmed", marked_ids="a-2 | a-0")
    for _ in "12":
        send(verdicts=sheet)
    send(verdicts=send(table.assign(text="w1")).reset_index())
    contents = read_state("state")
    marked = {each.text_id: each.text for each in contents.verdicts if each.text_id}
    assert marked == {"a-0": table["text"][0], "a-2": table["text"][2]}
    assert len(contents.verdicts) == 3
    assert contents.people[["answer", "chance"]].to_numpy().tolist() == [["yes", 1]]


@pytest.mark.parametrize(
    "typed",
    [{"status": "confirmed"}, {"status": "confimed"}, {"verdict": "no"}, {"marked_ids": "a-0"}],
)
@pytest.mark.parametrize("state", ["state", None])
def test_verdicts_typed_into_the_output_are_not_overwritten(typed, state, send):
    send(table := rows("a", range(2), RUDE), state, output="alerts.csv")
    pd.read_csv("alerts.csv").assign(**typed).to_csv("alerts.csv", index=False, sep=";")
    saved = Path("alerts.csv").read_bytes()
    with pytest.raises(InputError, match="row 2 has a verdict that would be overwritten"):
        send(table, state, output="alerts.csv")
    assert Path("alerts.csv").read_bytes() == saved
    if state and typed != {"status": "confimed"}:
        Path("copy.csv").write_bytes(saved)
        send(verdicts="copy.csv", output="alerts.csv")
        assert pd.read_csv("alerts.csv")["last_verdict"].item() == 1


@pytest.mark.parametrize(
    ("erased", "kept_out", "others"),
    [
        ("aB3x", ["aB3x", "@aB3x"], ["Ab3X", "AB3X"]),
        ("ab3x", ["ab3x"], ["aB3x"]),
        ("Ann Lee", ["ann lee", "ANN LEE", "@Ann Lee"], []),
        ("7", ["7.0", "007"], ["70"]),
    ],
)
def test_whom_an_erasure_keeps_out(erased, kept_out, others, send):
    send(rows(erased, [1]))
    send(forget=erased)
    for bag in kept_out:
        assert send(rows(bag, [2])).empty
    for bag in others:
        assert bag in send(rows(bag, [2])).index
        send(forget=bag)


def test_declared_ids_and_names_are_erased_as_such(send):
    send(rows("p", [1]), forget=["Ann", "JoDoe"])
    assert "ann" in send(rows("ann", [1]), types={"bag": "id"}).index
    assert "jodoe" not in send(rows("jodoe", [1]), types={"bag": "name"}).index


def test_the_status_follows_from_the_log_however_it_came(send):
    random = np.random.default_rng(0)
    given = [verdict("a", w, reviewer=r) for r, w in zip("ABC", ["yes", "no", "yes"], strict=True)]
    found = []
    for number, order in enumerate(random.permutation([*permutations(range(3))])[:3]):
        send(rows("a", range(4), RUDE), f"s{number}")
        found.append([send(None, f"s{number}", verdicts=given[place]) for place in order][-1])
        assert_same(found[-1], found[0])
    assert found[0]["status"].item() == "confirmed"
