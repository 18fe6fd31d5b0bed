"""The page on a stream: two reviewers at once, in a real browser and against a real server."""

import re

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect

from lightning_mil.verdicts.log import StoredLog
from lightning_mil.verdicts.verdict import standing
from tests.alerts.fixtures import RUDE, rows
from tests.corpora import SIGNALS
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
from tests.serve.test_service import records
from tests.verdicts.worlds import forum

pytestmark = pytest.mark.xdist_group("alerts")
SHARED_TOKEN = "the-token-of-the-programs"
MONDAY, WEEK = 1711929600, 7 * 24 * 3600  # 2024-04-01


def verdicts_in(state):
    stored = StoredLog(state)
    with stored.transaction(writes=False) as log:
        verdicts = standing(log.verdicts())
    stored.database.engine.dispose()
    return verdicts


def wait_for_person(page, bag):
    expect(page.locator("#bag")).to_have_text(bag)


@pytest.mark.parametrize("database", ["SQLite behind nginx", "PostgreSQL"])
def test_two_reviewers_work_the_queue(database, alerting, serving, sign_in, nginx, request):
    state = request.getfixturevalue("postgres")[0] if database == "PostgreSQL" else "state"
    command = ["serve", "--run", alerting, "--state", state, "--data.id=post", write_tokens()]
    process, url = serving(*command, token=SHARED_TOKEN)
    url = url if database == "PostgreSQL" else nginx(url)
    marked = f"<b>c</b>{MARKUP}"
    long = rows(marked, range(25), RUDE + MARKUP + " w1" * 3).assign(post=lambda t: t["at"])
    with http(url, SHARED_TOKEN) as program, http(url) as stranger:
        assert stranger.get("queue").status_code == 401
        program.post("posts", json=records(long, rows("a", [1], RUDE), rows("b", [1], RUDE, 1)))
        ann = sign_in(url, token=TOKENS["Ann"])
        bo = sign_in(url, token=TOKENS["Bø"], **PHONE)
        order = ann.locator("#people bdi").all_inner_texts()
        assert order[0] == marked

        def row(bag):
            return program.get("person", params={"bag": bag}).json()

        wait_for_person(ann, marked)
        expect(ann.locator("#evidence li", has_text="Led to this review")).to_contain_text(MARKUP)
        press(ann, "o")
        expect(ann.locator("#texts li")).to_have_count(25)

        # Typing judges nobody, and a double key only one.
        press(ann, "/")
        ann.keyboard.type("dc%\ndc")
        expect(ann.locator("#people")).to_contain_text("Nobody is here")
        ann.fill("#search", "")
        wait_for_person(ann, marked)
        ann.keyboard.press("Escape")
        press(ann, "j")
        wait_for_person(ann, order[1])
        alert = row(order[1])
        press(ann, "d")
        wait_for_person(ann, order[2])
        ann.keyboard.press("d")
        expect(bo.locator("#headline")).to_have_text("2 to review")
        assert [(v.bag, v.reviewer) for v in verdicts_in(state)] == [(order[1], "Ann")]

        # Back and reload keep the view. A corrected dismissal gets its alert's record back.
        ann.go_back()
        ann.reload()
        wait_for_person(ann, order[1])
        expect(ann.locator("#person-verdicts")).to_have_text("Dismissed · Ann")
        press(ann, "c")
        expect(ann.locator("#person-verdicts")).to_have_text("Confirmed · Ann")
        record = ("score", "time", "n_read", "evidence")
        assert [row(order[1])[name] for name in record] == [alert[name] for name in record]

        # Both have one person open. The later decision asks first.
        bo.locator("#people a", has_text=marked).tap()
        expect(ann.locator("#people li").first).to_contain_text("with Bø")
        ann.locator("#people a", has_text=marked).click()
        for page in (ann, bo):
            wait_for_person(page, marked)
        bo.locator("#texts input").last.check()
        assert fits_the_phone(bo)
        bo.get_by_role("button", name="Confirm").tap()
        wait_for_person(bo, order[2])
        assert row(marked)["marked_ids"] == "5"
        press(ann, "d")
        expect(ann.locator("#dialog")).to_contain_text(re.compile("Bø has (just )?confirmed"))
        ann.keyboard.press("Enter")
        expect(ann.locator("#saved")).to_have_text("Not saved")
        assert row(marked)["status"] == "confirmed"
        press(ann, "d")
        choose(ann, "Put my verdict in its place")
        expect(ann.locator("#person-verdicts")).to_have_text("Dismissed (final) · Ann")
        for page, status in ((ann, "Confirmed"), (bo, "To review")):
            page.click("#undo")
            expect(ann.locator(".decision .tag")).to_have_text(status)
        assert (row(marked)["status"], row(marked)["marked_ids"]) == ("open", "")

        # A new alert appears unasked, and a search finds a person under any status.
        program.post("posts", json=records(rows("Ярослав", [1], RUDE, 2)))
        expect(ann.locator("#people li", has_text="Ярослав")).to_contain_text("new")
        ann.fill("#search", f"{order[1]}-1")
        expect(ann.locator("#people li")).to_have_text([re.compile("Confirmed")])
        ann.fill("#search", "ЯРОС")
        wait_for_person(ann, "Ярослав")
        ann.click("#erase")
        choose(ann, "Erase for good")
        expect(ann.locator("#people")).to_contain_text("Nobody is here")
        assert program.get("person", params={"bag": "Ярослав"}).status_code == 404

    wait_for_person(bo, marked)
    bo.get_by_role("button", name="Dismiss").tap()
    wait_for_person(bo, order[2])
    process.kill()
    kept = [(each.bag, each.answer, each.reviewer) for each in verdicts_in(state)]
    assert kept == [(order[1], "yes", "Ann"), (marked, "no", "Bø")]


def test_behind_nginx_a_server_without_tokens_serves_nothing(alerting, serving, sign_in, nginx):
    _, url = serving("serve", "--run", alerting, "--state=state")
    for directives in ("", "proxy_set_header Host $host;", "proxy_http_version 1.1;"):
        proxied = nginx(url, directives)
        expect(sign_in(proxied).locator("#problem")).to_contain_text("Give each reviewer a token")
        with http(proxied) as client:
            assert client.get("health").status_code == 200
            assert client.get("queue").status_code == 403
    with http(url) as client:  # while those proxies run
        assert client.get("queue").status_code == 200


def test_an_audit_two_harms_and_the_live_figures(encoder, cli, serving, sign_in):
    words = {"rude": "awful", "pets": next(iter(SIGNALS.values()))}
    table = forum(60, size=4).assign(at=lambda t: t.index)
    table.loc[::7, "text"] += f" {words['pets']}" * 3
    table.filter(["bag", "post", "at", "text"]).to_csv("posts.csv")
    answers = {code: table["text"].str.contains(word) for code, word in words.items()}
    table[["post"]].rename(columns={"post": "id"}).assign(**answers).to_csv("verdicts.csv")
    codebook = ", ".join(f"{code}: {word}" for code, word in words.items())
    data = ["--data.path=posts.csv", "--data.id=post", "--data.time=at", "--data.encoder", encoder]
    model = [f"--model.description={{{codebook}}}", "--alert.label=1"]
    cli("fit", *data, "--data.verdicts=verdicts.csv", *model, "--out=run")
    _, url = serving("serve", "--run=run", "--state=state", token=SHARED_TOKEN)
    both = RUDE + f" {words['pets']}" * 4
    endings = [both, *np.resize([RUDE, "", "", f" {words['pets']}" * 4, ""], 79)]
    times = (MONDAY + WEEK * (n % 2) + np.arange(2) for n in range(80))
    posts = pd.concat(map(rows, (f"p{n}" for n in range(80)), times, endings, range(80)))
    with http(url, SHARED_TOKEN) as client:
        changed = client.post("posts", json=records(posts)).json()["people"]
        page = sign_in(url, "Ann", SHARED_TOKEN)

        # Each harm of a person gets its own decision.
        page.locator("#people a", has=page.get_by_text("p0", exact=True)).click()
        wait_for_person(page, "p0")
        expect(page.locator(".decision .tag")).to_have_text(["To review"] * 2)
        press(page, "c")
        expect(page.locator(".decision .tag")).to_have_text(["Confirmed", "To review"])
        press(page, "d")
        expect(page.locator("#bag")).not_to_have_text("p0")
        assert [(v.code, v.answer) for v in verdicts_in("state")] == [
            ("rude", "yes"),
            ("pets", "no"),
        ]

        # Someone without an alert is listed and shown as the others are.
        alerted = {each["bag"] for each in changed if each["alert"]}
        listed = page.locator("#people bdi").all_inner_texts()
        audit = next(bag for bag in listed if bag not in alerted)
        page.locator("#people a", has=page.get_by_text(audit, exact=True)).click()
        wait_for_person(page, audit)
        expect(page.locator("#evidence")).to_contain_text("Led to this review")
        expect(page.locator(".decision .tag.open")).to_have_text("To review")
        assert not re.search("(?i)audit|%", page.inner_text("#people-view"))
        press(page, "d")
        expect(page.locator("#bag")).not_to_have_text(audit)
        assert 0 < verdicts_in("state")[-1].draw.chance < 1

        go(page, "Quality")
        bo = Reviewer(client, "Bo")
        while waiting := bo.get("people", status="open")["people"]:
            said = " ".join(posts["text"][posts["bag"] == (bag := waiting[0]["bag"])])
            code = waiting[0]["codes"][0]["code"]
            answer = "yes" if words[code] in said else "no"
            assert bo.post("answers", bag=bag, answers={code: answer}).is_success
    for code in words:
        section = page.locator(f"#quality-view section[data-code={code}]")
        expect(section.locator(".estimate")).to_have_count(3)
        expect(section.locator(".estimate").first).to_contain_text("% of the alerts are right")
        expect(section.locator(".weeks td:first-child")).to_have_text(["2024-04-08", "2024-04-01"])
        expect(section.locator(".team td:first-child")).to_have_text(["Ann", "Bo"])


def test_a_second_reviewer_decides_again_blind(alerting, serving, sign_in):
    _, url = serving("serve", "--run", alerting, "--state=state", "--overlap=1")
    with http(url) as program:
        program.post("posts", json=records(rows("a", [1, 2], RUDE), rows("b", [1], RUDE, 1)))
        ann, bo = sign_in(url, "Ann"), sign_in(url, "Bo")
        ann.locator("#people a", has=ann.get_by_text("a", exact=True)).click()
        wait_for_person(ann, "a")
        press(ann, "c")
        wait_for_person(ann, "b")
        program.post("posts", json=records(rows("a", [3], "written later")))
        go(ann, "Judge")
        expect(ann.locator("#question")).to_have_text("Nothing is left to ask you.")
        go(bo, "Judge")
        expect(bo.locator("#question")).to_contain_text("2 texts from a")
        expect(bo.locator("#judge-view")).not_to_contain_text("Confirmed")
        press(bo, "y")
        expect(bo.locator("#question")).to_have_text("Nothing is left to ask you.")
        bo.click("#undo")
        expect(bo.locator("#question")).to_contain_text("2 texts from a")
        press(bo, "n")
        expect(ann.locator("#saved")).to_have_text("Saved")
        expect(bo.locator("#question")).to_have_text("Nothing is left to ask you.")
        assert program.get("person", params={"bag": "a"}).json()["status"] == "open"
        (quality,) = program.get("page/quality").json()["codes"]
        assert (quality["n_disagreements"], quality["alpha"]["n_texts"]) == (1, 1)
