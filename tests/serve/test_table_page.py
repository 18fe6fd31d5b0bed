"""The page on a table: two reviewers at once, in a real browser and against a real server."""

import os
import re
import signal
from pathlib import Path

import pandas as pd
import pytest
from playwright.sync_api import expect
from sklearn.metrics import roc_auc_score

import lightning_mil
from tests.corpora import SIGNALS
from tests.processes import finish
from tests.serve.fixtures import (
    MARKUP,
    PHONE,
    TOKENS,
    Reviewer,
    choose,
    fits_the_phone,
    go,
    http,
    press,
    write_tokens,
)
from tests.verdicts.worlds import forum


@pytest.fixture
def review(encoder, tmp_path):
    data = ["--data.path=posts.csv", "--data.id=post", f"--data.cache_dir={tmp_path}/cache"]
    return ["review", *data, f"--data.encoder={encoder}", "--out=out"]


def saved(reviewer=None):
    table = pd.read_csv("out/verdicts.csv", dtype=object, na_filter=False)
    return table[table["reviewer"] == reviewer] if reviewer else table


def wait_for_count(page, n):
    expect(page.locator("#counts")).to_contain_text(re.compile(f"^{n} answers? from you"))


def right_key(page):
    return "y" if "awful" in page.inner_text("#text") else "n"


def test_two_reviewers_go_from_an_empty_folder_through_a_kill_to_a_model(review, serving, sign_in):
    table = forum().drop(columns=["rude", "truth"])
    table.assign(text=table["text"] + f" {MARKUP}", bag="<b>" + table["bag"]).to_csv("posts.csv")
    review.append("--model.description=awful <i>")
    process, url = serving(*review)
    ann, bo = sign_in(url, "Ann"), sign_in(url, "Bø", **PHONE)
    expect(ann.locator("#filters")).to_contain_text("Unchecked")
    for page in (ann, bo):
        go(page, "Judge")
    assert (first := ann.inner_text("#text")) != bo.inner_text("#text")
    assert first.endswith(MARKUP)

    # Each of these doubles judges one text.
    press(ann, key := right_key(ann))
    wait_for_count(ann, 1)
    ann.keyboard.press(key)
    ann.dblclick("#skip", delay=150)
    wait_for_count(ann, 2)
    box = bo.locator("#skip").bounding_box()
    bo.tap("#skip")
    bo.wait_for_timeout(200)
    bo.touchscreen.tap(box["x"] + 9, box["y"] + 9)
    for page in (ann, bo):
        expect(page.locator("#skip")).to_be_enabled()
        expect(page.locator("#saved")).to_have_text("Saved")
    assert saved()["reviewer"].tolist() == ["Ann", "Ann", "Bø"]
    assert fits_the_phone(bo)

    # An undo takes back the reviewer's own answer, and asks again.
    skipped = saved("Ann")["text"].iloc[-1]
    press(ann, "u")
    expect(ann.locator("#text")).to_have_text(skipped)
    assert saved()["reviewer"].tolist() == ["Ann", "Bø"]

    # Finish waits for the other, and a model that cannot be made ends nothing.
    ann.click("#finish")
    expect(ann.locator("#finishing")).to_contain_text("finished or left: Bø")
    expect(bo.locator("#finishing")).to_contain_text("waiting for you: Ann")
    bo.tap("#finish")
    expect(ann.locator("#notices")).to_contain_text("No new model was written. All 1 verdicts are")

    # A verdict that was acknowledged outlives a kill, and one that was not is shown as not saved.
    held = []
    ann.route(re.compile("/answers"), lambda route: held.append(route), times=1)
    press(ann, right_key(ann))
    expect(ann.locator("#saved")).to_have_text("Saving…")
    while not held:
        ann.wait_for_timeout(20)
    held[0].continue_()
    wait_for_count(ann, 2)
    process.kill()
    process.join()
    bo.tap("#no")
    expect(bo.locator("#saved")).to_have_text("Not saved")
    expect(bo.locator("#problem")).to_contain_text("does not answer")
    bo.evaluate("scrollTo(0, 9999)")
    assert fits_the_phone(bo)
    Path("out/verdicts.csv").unlink()
    process, _ = serving(*review, f"--port={url.split(':')[-1].strip('/')}")
    assert saved()["reviewer"].tolist() == ["Ann", "Bø", "Ann"]
    expect(bo.locator("#problem")).to_be_hidden()

    with http(url) as client:
        others = Reviewer(client, "Cy")
        for _ in range(6):
            others.judge(10)
            others.wait_for_model()
    go(ann, "People")
    expect(ann.locator("#people li").first).to_contain_text("awful")
    expect(ann.locator("#evidence li").first).to_contain_text("awful")
    go(ann, "Quality")
    expect(ann.locator("#quality-view")).to_contain_text("texts would get a yes")
    for tab in ("People", "History", "Quality"):
        go(bo, tab)
        assert fits_the_phone(bo)
        assert not re.search(r"\bbags?\b|predicted", bo.inner_text("main"))
    ann.click("#finish")
    bo.goto("about:blank")
    expect(ann.locator("#finishing")).to_contain_text("The model and its report are in out")
    bo.close()
    assert finish(process) == 0
    new = forum(45, seed=1).groupby("bag").agg({"text": list, "truth": "first"})
    bags = [[f"{text} {MARKUP}" for text in texts] for texts in new["text"]]
    assert roc_auc_score(new["truth"], lightning_mil.load("out").predict_proba(bags)[:, 1]) > 0.9


@pytest.mark.parametrize("database", ["SQLite", "PostgreSQL behind nginx"])
def test_a_team_corrects_settles_and_erases(database, review, serving, sign_in, nginx, request):
    table = forum(20).drop(columns=["rude", "truth"])
    table.to_csv("posts.csv")
    review += ["--model.description=awful", "--overlap=1", write_tokens()]
    if database != "SQLite":
        review.append(f"--state={request.getfixturevalue('postgres')[0]}")
    process, url = serving(*review)
    if database != "SQLite":
        url = nginx(url, "proxy_set_header Host $host;")
    with http(url, TOKENS["Ann"]) as client:
        asked = Reviewer(client, "Mallory").judge(30)
    with http(url, TOKENS["Bø"]) as client:
        assert Reviewer(client).judge(29) == asked[:29]
    ann, bo = (sign_in(url, token=token) for token in TOKENS.values())
    expect(bo.locator("#reviewer")).to_have_text("Bø")

    # The second opinion is blind, and a disagreement can be settled.
    go(bo, "Judge")
    expect(bo.locator("#text")).to_have_text(disputed := asked[29]["texts"][0]["text"])
    assert not re.search("Ann|%", bo.inner_text("#question"))
    go(ann, "Quality")
    press(bo, "n" if "awful" in disputed else "y")
    expect(ann.locator(".disagreements li")).to_contain_text(disputed)
    expect(ann.locator(".alpha")).to_contain_text(re.compile(r"agree at 0\.\d\d \(.* on the 30"))
    expect(ann.locator(".team td:first-child")).to_have_text(["Ann", "Bø"])
    agreement = ann.inner_text(".alpha")
    ann.get_by_role("button", name="Settle").click()
    choose(ann, "Yes" if "awful" in disputed else "No")
    expect(ann.locator(".disagreements li")).to_have_count(0)
    assert ann.inner_text(".alpha") == agreement

    # An early verdict is found by its id, and changed. Typing judges nothing.
    early, before = next(q for q in asked if "awful" in q["texts"][0]["text"]), saved()
    go(ann, "History")
    ann.locator("#history-filters").get_by_text("Mine").click()
    press(ann, "/")
    ann.keyboard.type("yncdsu")
    expect(ann.locator("#history")).to_contain_text("No verdict is here")
    ann.fill("#history-search", early["text_id"])
    expect(ann.locator("#history li")).to_have_count(1)
    ann.reload()
    expect(ann.locator("#history-search")).to_have_value(early["text_id"])
    ann.get_by_role("button", name="Change").click()
    choose(ann, "No")
    expect(ann.locator("#dialog")).to_contain_text("Bø has answered Yes")
    choose(ann, "Put my verdict in its place")
    expect(ann.locator("#history li")).to_have_count(2)
    assert saved()[:-1].drop(columns="as_of").equals(before.drop(columns="as_of"))

    # That No stands on the person's page, and Back leads to the search.
    ann.locator("#history a").first.click()
    expect(ann.locator("#bag")).to_have_text(bag := early["bag"])
    expect(ann.locator("#texts li", has_text=f"id {early['text_id']}")).to_contain_text(
        "No (final)"
    )
    assert early["texts"][0]["text"] not in ann.inner_text("#evidence")
    ann.go_back()
    expect(ann.locator("#history li")).to_have_count(2)
    ann.go_forward()

    # Nothing of an erased person is left in the folder, and they stay out of the model.
    ann.click("#erase")
    choose(ann, "Cancel")
    assert bag in set(saved()["bag"])
    go(bo, "People")
    expect(bo.locator("#people li")).to_have_count(20)
    ann.click("#erase")
    choose(ann, "Erase for good")
    expect(bo.locator("#people li")).to_have_count(19)
    os.kill(process.pid, signal.SIGINT)
    assert finish(process) == 0
    assert len(pd.read_csv("out/predictions.csv")) == 19
    for file in filter(Path.is_file, Path("out").rglob("*")):
        content = file.read_bytes().decode("latin-1")
        assert not any(text in content for text in table.query("bag == @bag")["text"]), file
        assert not re.search(rf"{bag}\b", content), file
    assert Path("out/state.sqlite").exists() == (database == "SQLite")


def test_three_codes_are_judged_by_number_keys_with_the_thread(review, serving, sign_in):
    words = dict(zip(("rude", "pets", "walks"), ("awful", *[*SIGNALS.values()][:2]), strict=True))
    table = forum(30).drop(columns=["rude", "truth"])
    table.loc[::5, "text"] += f" {words['pets']}" * 3
    table.loc[::7, "text"] += f" {words['walks']}" * 3
    table.assign(parent="Said before " + table["post"]).to_csv("posts.csv")
    codebook = ", ".join(f"{code}: {word}" for code, word in words.items())
    _, url = serving(*review, f"--model.description={{{codebook}}}", "--data.parent=parent")
    page = sign_in(url, "Ann")
    go(page, "Judge")
    for n, keys in enumerate(["13", "122", ""], 1):
        thread = page.inner_text("#card .thread")
        for key in (*keys, "Enter"):
            press(page, key)
        wait_for_count(page, n)
        assert thread.endswith(f"Said before {saved()['id'].iloc[-1]}")
    ticked = [["yes", "no", "yes"], ["yes", "no", "no"], ["no", "no", "no"]]
    assert saved()[[*words]].to_numpy().tolist() == ticked

    # Once there is a model, it asks about a whole person too.
    with http(url) as client:
        ann = Reviewer(client, "Ann", words)
        ann.judge(30)
        ann.wait_for_model()
        while ann.question()["text_id"] is not None:
            ann.judge()
    expect(page.locator("#question h1")).to_contain_text("has this person written")
    expect(page.locator("#card li")).to_have_count(8)
    press(page, "2")
    press(page, "Enter")
    expect(page.locator("#text")).to_be_visible()
    assert saved()[["id", *words]].iloc[-1].tolist() == ["", "no", "yes", "no"]
    go(page, "People")
    page.locator("#filters a", has_text="walks").click()
    expect(page.locator("#people li .tag").first).to_contain_text("walks")
    expect(page.locator("#evidence")).to_contain_text(words["walks"])
    expect(page.locator(".decision")).to_have_count(3)
    page.locator("#evidence").get_by_role("button", name="Judge").first.click()
    choose(page, "pets")
    choose(page, "Yes")
    expect(page.locator("#evidence")).to_contain_text("pets: Yes · Ann")
