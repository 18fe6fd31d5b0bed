"""The page of ``review``, in a real browser and against a real server on this machine."""

import os
import re
import signal
import sys
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
from fastapi.testclient import TestClient
from playwright.sync_api import expect
from sklearn.metrics import roc_auc_score

import lightning_mil
from lightning_mil import InputError
from lightning_mil.data import TableDataModule
from lightning_mil.recipes.recipe import Recipe
from lightning_mil.serve.server import Address
from lightning_mil.tasks import ReinforcedMIL
from lightning_mil.verdicts.review.app import review_app
from lightning_mil.verdicts.review.session import opened_review
from tests.processes import finish, start, wait_for
from tests.verdicts.worlds import DESCRIPTION, forum

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>"


def print_into(name):
    os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT), 1)
    sys.stdout.reconfigure(line_buffering=True)


@pytest.fixture
def serve(encoder, tmp_path):
    """Start ``review``, and return its process and its URL."""
    processes = []

    def started():
        printed = tmp_path / f"printed-{len(processes)}"
        printed.touch()
        arguments = [f"--data.path={tmp_path}/posts.csv", "--data.id=post", f"--out={tmp_path}/out"]
        arguments += [f"--data.encoder={encoder}", f"--data.cache_dir={tmp_path}/cache", "--port=0"]
        description = f"--model.description={DESCRIPTION} <i>"
        process = start("review", *arguments, description, prepare=partial(print_into, printed))
        processes.append(process)
        wait_for(lambda: "http" in printed.read_text() or not process.is_alive())
        return process, re.search(r"http://127\.0\.0\.1:\d+/", printed.read_text())[0]

    yield started
    for process in processes:
        process.kill()


def saved():
    return pd.read_csv("out/verdicts.csv")


def test_from_an_empty_folder_through_a_kill_to_a_model(serve, browser):
    table = forum().drop(columns=["rude", "truth"])
    table.assign(text=table["text"] + f" {MARKUP}", bag="<b>" + table["bag"]).to_csv("posts.csv")
    page, problems = browser.new_page(), []
    page.on("dialog", lambda dialog: problems.append(dialog.message))
    page.on("pageerror", lambda error: problems.append(error))
    page.set_default_timeout(60_000)

    def wait_until(n_verdicts):
        expect(page.locator("#counts")).to_contain_text(
            re.compile(f"^{n_verdicts} v"), timeout=60_000
        )

    def judge(first, last):
        for n in range(first, last):
            wait_until(n)
            text = page.inner_text("#text")
            assert text.endswith(MARKUP)
            if n % 10:
                page.keyboard.press("y" if "awful" in text else "n")
            else:
                page.click("#yes" if "awful" in text else "#no")
            wait_until(n + 1)
            assert saved()["text"].iloc[-1] == text

    process, url = serve()
    page.goto(url)
    expect(page.locator("#remarks")).to_contain_text("Unchecked")
    judge(0, 1)
    page.click("#finish")
    expect(page.locator("#problem")).to_contain_text("All 1 verdicts are", timeout=60_000)
    judge(1, 30)
    last = saved()["text"].iloc[-1]
    page.keyboard.press("u")
    wait_until(29)
    assert (page.inner_text("#text"), len(saved())) == (last, 29)
    page.keyboard.press("s")
    expect(page.locator("#counts")).to_contain_text("1 skipped")
    process.kill()
    process.join()
    page.keyboard.press("y")
    expect(page.locator("#problem")).to_contain_text("does not answer")

    process, url = serve()
    page.goto(url)
    judge(29, 60)
    expect(page.locator("#learning")).to_be_hidden(timeout=60_000)
    assert "awful" in page.inner_text("#riskiest li >> nth=0")
    assert "recall" in page.inner_text("#estimates")
    assert page.locator(".context p").count()
    assert not page.locator("img, i, b b, body script").count()
    page.set_viewport_size({"width": 320, "height": 600})
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    page.click("#finish")
    expect(page.locator("#ended")).to_contain_text("The model and its report", timeout=120_000)
    assert (finish(process), problems) == (0, [])
    page.close()
    assert saved()["id"].nunique() == 61
    new = forum(45, seed=1).groupby("bag").agg({"text": list, "truth": "first"})
    bags = [[f"{text} {MARKUP}" for text in texts] for texts in new["text"]]
    assert roc_auc_score(new["truth"], lightning_mil.load("out").predict_proba(bags)[:, 1]) > 0.9

    # Another sitting replaces the model, and Ctrl-C ends it as the button does.
    saved()[:-1].to_csv("out/verdicts.csv", index=False)
    process, _ = serve()
    os.kill(process.pid, signal.SIGINT)
    assert finish(process) == 0
    assert "From 59 verdicts" in Path("out/report.html").read_text()


@pytest.fixture
def recipe(encoder):
    data = TableDataModule(forum(2, size=3), encoder=encoder)
    return Recipe(data, ReinforcedMIL(description=DESCRIPTION))


def test_a_request_out_of_turn_changes_nothing(recipe):
    with opened_review(recipe, Path("out")) as review:
        app = review_app(review, None, Address(), str, print)
        client = TestClient(app, base_url="http://127.0.0.1:8000")
        assert client.post("/undo", json={"entries": 0}).status_code == 409
        first = {"place": client.get("/state").json()["shown"]["place"], "answer": "yes"}
        assert client.post("/verdict", json=first | {"answer": "maybe"}).status_code == 422
        assert [client.post("/verdict", json=first).status_code for _ in "ab"] == [200, 409]
        assert [client.post("/undo", json={"entries": 1}).status_code for _ in "ab"] == [200, 409]
        for _ in range(6):
            review.judge(review.shown.text, "no")
        assert client.get("/state").json()["shown"] is None
    assert len(saved()) == 6


def test_a_verdict_that_cannot_be_saved_is_not_taken(recipe):
    with opened_review(recipe, Path("out")) as review:
        Path("out/verdicts.csv/in the way").mkdir(parents=True)
        before = review.state()
        with pytest.raises(OSError, match="irectory"):
            review.judge(review.shown.text, "yes")
        assert review.state() == before


def test_a_folder_with_other_work_is_refused(recipe, run):
    with pytest.raises(InputError, match="no review has made"), opened_review(recipe, run):
        pass
    Path("verdicts.csv").write_text("mine")
    with pytest.raises(InputError, match="did not write"), opened_review(recipe, Path()):
        pass
