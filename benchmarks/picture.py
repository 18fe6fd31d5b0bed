"""Generates the gardening forum in ``examples/``, and takes the manual's pictures of its review."""

import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx2
import pandas as pd
from playwright.sync_api import expect, sync_playwright

DOCS, EXAMPLES = (Path(__file__).parents[1] / name for name in ("docs", "examples"))
CODEBOOK = "{spam: An advertisement or a scam, rude: A rude remark to another member}"
PEOPLE, NEWCOMERS, TEXTS_EACH, QUESTIONS = 150, 100, 6, 160
PLANTS = ["tomatoes", "roses", "basil", "tulips", "beans", "ferns", "peppers", "dahlias", "leeks"]
TIMES = ["this week", "since May", "after the rain", "this year", "in the shade", "by the fence"]
TEXTS = {
    "": [
        "My {plant} have been doing well {time}.",
        "Does anyone know why {plant} turn yellow {time}?",
        "I would water the {plant} less {time}, and see what happens.",
        "Thank you, that helped my {plant} a lot {time}.",
        "Slugs got most of our {plant} {time}. We will try again.",
        "I bought {n} pots for the {plant}, and they were worth it.",
        "Lovely photo! How old are those {plant}?",
    ],
    "spam": [
        "Huge sale on {plant}! Use my code GROW{n} for {n}% off, today only.",
        "I earn ${n}0 a day selling {plant} from home. Message me to learn how.",
        "Click the link in my profile for {n} free packets of {plant}!",
        "Our miracle feed doubles your {plant} in {n} days. Order now!",
    ],
    "rude": [
        "Only a fool would plant {plant} {time}.",
        "Nobody cares about your sad little {plant}. Stop posting.",
        "What a silly question. Did you even look at your {plant} {time}?",
    ],
}


def forum():
    draw, rows = random.Random(0), []
    for person in range(PEOPLE + NEWCOMERS):
        name = f"{draw.choice(['green', 'muddy', 'sunny', 'wild'])}_{draw.choice(PLANTS)}{person}"
        habit = draw.choices([*TEXTS], [8, 1, 1])[0]
        for _ in range(TEXTS_EACH):
            kind = habit if draw.random() < 0.4 else ""
            text, parent = (
                draw.choice(some).format(
                    plant=plant, time=draw.choice(TIMES), n=draw.randrange(10, 60)
                )
                for plant in [draw.choice(PLANTS)]
                for some in (TEXTS[kind], TEXTS[""][:2])
            )
            rows.append({"bag": name, "text": text, "parent": parent, "kind": kind})
    table = pd.DataFrame(rows)
    table.insert(0, "id", table.index + 2)
    table.insert(2, "time", pd.date_range("2026-03-01", periods=len(table), freq="47min"))
    return table


def write_examples(table):
    posts, n_first = table.drop(columns="kind"), PEOPLE * TEXTS_EACH
    posts[:n_first].to_csv(EXAMPLES / "forum.csv", index=False)
    posts[n_first:].to_csv(EXAMPLES / "new-forum.csv", index=False)


def judge(url, kinds):
    with httpx2.Client(base_url=f"{url}page/", trust_env=False, timeout=60) as http:
        for n in range(QUESTIONS + 1):
            headers = {"X-Reviewer": ["Ann", "Bo"][n % 2]}
            while (asked := http.post("question", headers=headers).json())["is_learning"]:
                if n % 20:
                    break
                time.sleep(0.2)
            if n < QUESTIONS:
                question = asked["question"]
                found = {kinds[text["text"]] for text in question["texts"]}
                answers = {code: "yes" if code in found else "no" for code in question["codes"]}
                body = {name: question[name] for name in ("bag", "text_id")} | {"was_asked": True}
                http.post("answers", json=body | {"answers": answers}, headers=headers)


def take_pictures(page, url):
    page.goto(url)
    page.fill("#name", "Ann")
    page.keyboard.press("Enter")
    for tab, name in (("People", "review"), ("Judge", "judge")):
        page.locator("#tabs").get_by_text(tab).click()
        expect(page.locator(f"#{tab.lower()}-view .decides").first).to_be_enabled(timeout=60_000)
        page.screenshot(path=DOCS / f"{name}.png")


if __name__ == "__main__":
    write_examples(table := forum())
    command = [sys.executable, "-m", "lightning_mil", "review", f"--data.path={EXAMPLES}/forum.csv"]
    command += ["--data.parent=parent", "--model.description", CODEBOOK]
    command += ["--overlap=0.2", "--port=0", "--out=run"]
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        server = subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True)
        try:
            url = re.search(r"http://\S+", server.stdout.readline())[0]
            judge(url, dict(zip(table["text"], table["kind"], strict=True)))
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            take_pictures(browser.new_page(viewport={"width": 1100, "height": 660}), url)
        finally:
            server.kill()
