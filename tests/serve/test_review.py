"""``review`` in this process: its log, its files, and what may go wrong."""

import json
import shutil
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
from fastapi.testclient import TestClient

import lightning_mil
from lightning_mil import InputError
from lightning_mil.data import TableDataModule
from lightning_mil.tables.folders import LEDGER
from lightning_mil.verdicts.judge.judge import Judge
from lightning_mil.verdicts.log import StoredLog
from lightning_mil.verdicts.loop import ReviewLoop
from lightning_mil.verdicts.review import sheet
from lightning_mil.verdicts.verdict import latest
from tests.processes import wait_for
from tests.serve.fixtures import Reviewer
from tests.verdicts.worlds import forum

FILE = Path("out/verdicts.csv")
ODD_TEXTS = ["=1+1", "'quoted", "-3", "007", "a\r\nb", "nan", "Ёж \0 😀", " w1  w2 ", '"', "1/2"]


class Ended(Exception):
    """It ends a sitting as a kill would, with no model written."""


@pytest.fixture
def sitting(encoder):
    """Run ``review`` on a table, and hand its client to a function in place of serving."""

    def run(work=lambda client: None, table=None, description="awful", writes=False, **options):
        def serve(app, address):
            results.append(work(TestClient(app, base_url="http://127.0.0.1")))
            if not writes:
                raise Ended

        table, results = forum(12) if table is None else table, []
        columns = {"id": "post"} | options.pop("data", {})
        data = TableDataModule(table.filter(["post", "bag", "text"]), encoder=encoder, **columns)
        with mock.patch("lightning_mil.serve.server.run", serve), suppress(Ended):
            lightning_mil.review(data, options.pop("out", "out"), description, **options)
        return results[0]

    return run


def judging(n, name="Ann", **options):
    return lambda client: Reviewer(client, name, **options).judge(n)


def saved():
    return pd.read_csv(FILE, dtype=object, na_filter=False)


def logged():
    with StoredLog("out").transaction(writes=False) as log:
        return log.verdicts()


def flipped(table, row):
    table = table.copy()
    table.loc[row, "verdict"] = "yes" if table.loc[row, "verdict"] == "no" else "no"
    return table


def test_a_request_out_of_turn_changes_nothing(sitting):
    def work(client):
        ann, bo = Reviewer(client, "Ann"), Reviewer(client, "Bo")
        assert ann.post("undo", last_act=1).status_code == 409
        first = {key: ann.question()[key] for key in ("bag", "text_id")} | {"was_asked": True}
        for answers in ({"verdict": "maybe"}, {"other": "yes"}, {}):
            assert ann.post("answers", **first, answers=answers).status_code == 422
        first["answers"] = {"verdict": "yes"}
        assert [r.post("answers", **first).status_code for r in (bo, ann, ann)] == [409, 200, 409]
        assert [r.post("undo", last_act=1).status_code for r in (bo, ann, ann)] == [409, 200, 409]
        assert len(ann.judge(9)) == 6
        assert bo.question() is None

    sitting(work, forum(2, size=3))
    assert len(saved()) == 6


def test_undo_goes_back_through_corrections_and_sittings(sitting):
    def correct(client):
        ann = Reviewer(client, "Ann")
        ann.judge(3)
        Reviewer(client, "Bo").judge(2)
        states = [saved()[["id", "verdict"]]]
        for answer in ("yes", "skip", "no"):
            first = ann.get("history", whose="mine")["verdicts"][-1]
            ann.post("answers", bag=first["bag"], corrects=1, answers={"verdict": answer})
            states.append(saved()[["id", "verdict"]])
        return states

    def undo(client):
        ann = Reviewer(client, "ANN")
        for state in states[-2::-1]:
            assert not ann.undo().json()["is_asked_again"]
            assert sorted(saved()[["id", "verdict"]].values.tolist()) == sorted(
                state.values.tolist()
            )
        for text_id in states[0]["id"][2::-1]:
            assert ann.undo().json()["is_asked_again"]
            assert ann.question()["text_id"] == text_id
        assert ann.status()["last_act"] is None

    states = sitting(correct)
    sitting(undo)
    assert saved()["reviewer"].tolist() == ["Bo", "Bo"]


def test_an_edit_that_is_being_saved_during_a_verdict_is_not_lost(sitting):
    def work(client):
        ann = Reviewer(client, "Ann")
        ann.judge(3)
        edited, question = flipped(saved(), 0), ann.question()
        subject = {name: question[name] for name in ("bag", "text_id")}
        saving = FILE.open("w")  # which empties it

        def finish_saving(seconds):
            if not saving.closed:
                with saving:
                    edited.to_csv(saving, index=False)

        with mock.patch.object(sheet, "time", mock.Mock(time=time.time, sleep=finish_saving)):
            ann.post("answers", **subject, answers={"verdict": "no"}, was_asked=True)
        finish_saving(0)
        assert len(saved()) == 4
        assert saved().set_index("id")["verdict"][edited["id"][0]] == edited["verdict"][0]

    sitting(work)


def test_edits_of_the_file_go_into_the_log_and_a_stale_copy_deletes_nothing(sitting):
    def work(client):
        ann = Reviewer(client, "Ann")
        ann.judge(5)
        copy = saved()
        ann.judge(2)
        edited = flipped(copy, 0).drop(index=1)[::-1].assign(text="All of them were retyped")
        edited.to_csv(FILE, index=False, sep=";", encoding="utf-8-sig")
        ann.judge(1)
        assert len(saved()) == 7
        assert "retyped" not in FILE.read_text()
        assert copy["id"][1] not in set(saved()["id"])
        assert saved().set_index("id")["verdict"][copy["id"][0]] == edited["verdict"][0]

        saved().assign(verdict="maybe").to_csv(FILE, index=False)
        ann.judge(1)
        assert "verdicts.csv is not up to date" in ann.status()["problems"][0]
        assert set(saved()["verdict"]) == {"maybe"}

    sitting(work)
    with pytest.raises(InputError, match=r"row 2: the verdict 'maybe'.* Mend it or delete it"):
        sitting()
    FILE.unlink()
    sitting()
    before = saved()
    assert len(before) == len(latest(logged()))
    flipped(before, 2)[:-1].assign(note="On " + before["id"]).to_csv(FILE, index=False)
    sitting()
    assert saved()["verdict"].iloc[-1] != before["verdict"][2]
    assert set(saved()["id"]) == set(before["id"][:-1])
    sitting(judging(1))
    assert saved()["note"].tolist() == [*("On " + saved()["id"][:-1]), ""]


@pytest.mark.parametrize("columns", [{"id": "post"}, {"id": None}])
def test_it_goes_on_with_next_months_table(sitting, columns):
    january, february = forum(5, size=4), forum(5, size=4, seed=1)
    january.loc[: len(ODD_TEXTS) - 1, "text"] = ODD_TEXTS
    sitting(judging(20), january, data=columns)
    verdicts, appended = logged(), saved()
    assert len(verdicts) >= 18
    sitting(table=january, data=columns)
    assert saved().drop(columns="as_of").equals(appended.drop(columns="as_of"))
    for table in (february, january[::-1], february):
        sitting(table=table, data=columns)
        assert logged() == verdicts
    asked = sitting(judging(99), pd.concat([february, january]), data=columns)
    assert {each["bag"] for each in asked if each["text_id"]} == set(february["bag"])


def test_given_verdicts_are_taken_once_and_can_be_corrected(sitting):
    given = forum(12)[:6].rename(columns={"post": "id"}).assign(verdict="no", reviewer="Ann")
    given = given[["id", "verdict", "reviewer"]]

    def correct(client):
        ann = Reviewer(client, "Ann")
        assert ann.status()["last_act"] is None
        assert ann.post("answers", bag="u0-0", corrects=1, answers={"verdict": "yes"}).is_success

    sitting(correct, data={"verdicts": given})
    for table, n_yes in ((given, 1), (flipped(given, 3), 2), (given, 1)):
        sitting(data={"verdicts": table})
        assert (len(saved()), sum(saved()["verdict"] == "yes")) == (6, n_yes)


def test_a_changed_description_stops_and_an_added_code_is_unjudged(sitting):
    sitting = partial(sitting, table=forum(4, size=3))
    sitting(judging(10))
    with pytest.raises(InputError, match=r"answer 'awful'.* now 'lovely'.*reworded"):
        sitting(description="lovely")
    sitting(description="so awful", data={"reworded": True})
    codebook = {"rude": "awful", "other": "w1"}
    sitting(description=codebook)
    assert (set(saved()["rude"]), set(saved()["other"])) == ({"yes", "no"}, {""})
    asked = sitting(judging(99, words=codebook), description=codebook)
    assert sum(each["codes"] == ["other"] for each in asked) == 10


@pytest.mark.usefixtures("without_reports")
def test_a_failed_finish_keeps_the_last_model_and_an_erasure_its_files(sitting):
    def files():
        found = filter(Path.is_file, Path("out").rglob("*"))
        return {f: f.read_bytes() for f in found if f.stem not in ("state", "verdicts")}

    def fail(client):
        ann = Reviewer(client, "Ann")
        ann.judge(3)
        with mock.patch("lightning_mil.runs.fit.write_explanation", side_effect=OSError("Full")):
            ann.post("finish", has_finished=True)
            wait_for(lambda: ann.status()["problems"], pause=0.1)
        assert ann.status()["problems"] == ["No new model was written. Full"]
        assert files() == before
        ann.judge(1)
        assert client.post("/forget", json={"bags": ["u0-3", "x"]}).json()["unknown"] == ["x"]
        assert not [file for file, content in files().items() if b"u0-3" in content]

    sitting(judging(20), writes=True)
    before = files()
    sitting(fail)
    assert lightning_mil.load("out").predict_proba([["awful"]]).shape == (1, 2)
    sitting(writes=True)
    assert len(pd.read_csv("out/predictions.csv")) == 11
    assert json.loads(Path("out/metrics.json").read_text())["bags/all"] == 11


def test_a_learner_that_fails_is_shown_and_goes_on(sitting):
    def work(client):
        ann = Reviewer(client, "Ann")
        with mock.patch.object(ReviewLoop, "refitted", side_effect=MemoryError("No room")):
            ann.judge(2)
            wait_for(lambda: "No room" in str(ann.status()["problems"]), 30)
        ann.judge(1)
        ann.wait_for_model()
        wait_for(lambda: not ann.status()["problems"], 30)

    sitting(work)
    assert len(saved()) == 3


def test_a_verdict_that_cannot_be_saved_is_not_taken(sitting):
    def work(client):
        ann = Reviewer(client, "Ann")
        question = ann.question()
        assert client.get("/health").status_code == 200
        shutil.move("out/state.sqlite", "aside")
        assert client.get("/health").status_code == 503
        given = {key: question[key] for key in ("bag", "text_id")} | {"was_asked": True}
        assert ann.post("answers", **given, answers={"verdict": "no"}).status_code == 503
        shutil.move("aside", "out/state.sqlite")
        assert ann.judge() == [question]

    sitting(work)


def test_a_question_that_its_reviewer_left_goes_to_the_next(sitting, monkeypatch):
    def work(client):
        left = Reviewer(client, "Ann").question()
        assert Reviewer(client, "Bo").question() != left
        monkeypatch.setattr("lightning_mil.verdicts.review.session.SECONDS_RESERVED", 0)
        assert Reviewer(client, "Cy").question() == left

    sitting(work)


class KnowsTheWord:
    name, place = "a-model", "in this process"

    def prepare(self):
        pass

    def replies(self, prompts):
        return ((prompt, 0.4 if "awful" in prompt.text else 0.1) for prompt in prompts)


def test_a_judge_works_ahead_and_is_compared_with_the_team(sitting):
    def work(client):
        ann = Reviewer(client, "Ann")
        wait_for(lambda: "judged 24 texts" in str(ann.status()["judge"]), 60, 0.1)
        wait_for(lambda: "model-labelled" in ann.get("people")["caution"], 60, 0.1)
        assert not ann.get("history")["verdicts"]
        assert not ann.get("person", bag="u0-0")["verdicts"]
        assert len(ann.get("history", whose="model")["verdicts"]) == 24
        ann.judge(24)
        wait_for(lambda: "with the team on 22 of 24" in str(ann.status()["judge"]), 60, 0.1)
        assert [each["reviewer"] for each in ann.get("quality")["codes"][0]["reviewers"]] == ["Ann"]

    sitting(work, forum(3), judge=Judge(KnowsTheWord()))
    assert saved().query("reviewer == 'a-model'")["verdict"].str.match("model-labelled").all()


def test_what_is_refused(sitting):
    (run := Path("run")).mkdir()
    (run / "run.json").write_text("{}")
    (run / LEDGER).write_text('{"format_version": 1, "files": ["run.json"]}')
    Path("verdicts.csv").write_text("mine")
    sitting(judging(1))
    for options, cause in (
        ({"out": run}, "no review has made"),
        ({"out": "."}, "did not write"),
        ({"overlap": 20}, "from 0 to 1"),
        ({"state": ""}, "is empty"),
        ({"state": "elsewhere"}, "Leave out --state"),
        ({"host": "0.0.0.0"}, "--reviewers"),
        ({"judge_model": "a-model"}, "Give its URL"),
        ({"description": None, "out": "new"}, "--model.description"),
    ):
        with pytest.raises(InputError, match=cause):
            sitting(**options)
