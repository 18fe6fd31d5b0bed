"""Real servers on loopback, a real nginx before them, and reviewers in a real browser."""

import os
import re
import shutil
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import httpx2
import pytest
from playwright.sync_api import expect

from lightning_mil.serve.access import TOKEN_VARIABLE
from lightning_mil.text.encoders.transformer import TransformerEncoder
from tests.conftest import require
from tests.processes import finish, start, wait_for

__all__ = ["nginx", "serving", "sign_in"]
MARKUP = '<img src=x onerror="document.title=1"><script>document.title=2</script>'
TOKENS = {"Ann": "a-secret-of-some-length", "Bø": "another-secret-of-some-length"}
PHONE = {"viewport": {"width": 320, "height": 600}, "has_touch": True, "is_mobile": True}
PATIENCE = 60_000  # milliseconds
NGINX = """
daemon off; master_process off; pid nginx.pid; events {{}}
http {{
    access_log off; client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp;
    uwsgi_temp_path temp; scgi_temp_path temp;
    server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass {url}; {directives} }} }}
}}
"""


def prepare(log, token):
    sys.stdout = open(log, "w", buffering=1)  # noqa: SIM115  It lasts as long as the process.
    os.environ[TOKEN_VARIABLE] = token
    TransformerEncoder.expect_many = lambda self: None  # it takes seconds, and has its own test


def write_tokens():
    rows = (f"{name},{token}\n" for name, token in TOKENS.items())
    Path("reviewers.csv").write_text("".join(["reviewer,token\n", *rows]), encoding="utf-8")
    return "--reviewers=reviewers.csv"


@pytest.fixture
def serving():
    """Start a command's server on a free port. It gives the process and its URL."""
    processes = []

    def launch(*arguments, token=""):
        (log := Path(f"server-{len(processes)}.log")).touch()
        arguments = (*arguments, "--traceback", *["--port=0"] * ("--port" not in str(arguments)))
        processes.append(process := start(*arguments, prepare=partial(prepare, log, token)))
        wait_for(lambda: "Ctrl-C" in log.read_text() or not process.is_alive())
        return process, re.search(r"http://127.0.0.1:\d+/", log.read_text())[0]

    yield launch
    for process in processes:
        finish(process, 0)


@pytest.fixture
def nginx(tmp_path):
    """Put one before a URL, with nothing but these directives. It gives its own URL."""
    require(program := shutil.which("nginx") or shutil.which("/usr/sbin/nginx"), "nginx")
    processes = []

    def launch(url, directives=""):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        (folder := tmp_path / f"nginx-{port}").mkdir()
        (folder / "nginx.conf").write_text(NGINX.format(port=port, url=url, directives=directives))
        command = [program, "-p", folder, "-c", "nginx.conf", "-e", "error.log"]
        processes.append(subprocess.Popen(command))
        wait_for((folder / "nginx.pid").exists, 30)
        return f"http://127.0.0.1:{port}/"

    yield launch
    for process in processes:
        process.terminate()
        process.wait()


@pytest.fixture
def sign_in(browser):
    """Open the page in a browser of its own. No script may fail, and no text may become markup."""
    pages, errors = [], []
    expect.set_options(timeout=PATIENCE)

    def open_page(url, name=None, token=None, **device):
        pages.append(page := browser.new_context(**device).new_page())
        page.set_default_timeout(PATIENCE)
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(url)
        for field, value in (("#token", token), ("#name", name)):
            if value:
                expect(page.locator(field)).to_be_focused()
                page.keyboard.type(f"{value}\n")
        if name or token:
            expect(page.locator("#headline")).to_be_visible()
        return page

    yield open_page
    expect.set_options(timeout=None)
    for page in pages:
        if not page.is_closed():
            errors += page.locator("body img, body script").all() + [1] * (page.title() != "Review")
        page.context.close()
    assert errors == []


def go(page, tab):
    page.locator("#tabs").get_by_text(tab).click()
    expect(page.locator(f"#{tab.lower()}-view")).to_be_visible()


def press(page, key):
    """Once the page takes a decision again."""
    expect(page.locator("main .decides:visible, #undo:visible").first).to_be_enabled()
    page.keyboard.press(key)


def choose(page, label):
    page.locator("#dialog").get_by_role("button", name=label).click()


def fits_the_phone(page):
    expect(page.locator("#saved")).to_be_in_viewport(ratio=1)
    return page.evaluate("document.documentElement.scrollWidth") <= PHONE["viewport"]["width"]


def http(url, token=None):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return httpx2.Client(base_url=url, headers=headers, trust_env=False, timeout=60)


class Reviewer:
    """Makes the page's requests on a table, for the many verdicts that need no browser."""

    def __init__(self, client, name="", words=(("verdict", "awful"),)):
        self.client, self.headers, self.words = client, {"X-Reviewer": name}, dict(words)

    def get(self, path, **query):
        answer = self.client.get(f"/page/{path}", params=query, headers=self.headers)
        assert answer.status_code == 200, answer.text
        return answer.json()

    def post(self, path, **body):
        return self.client.post(f"/page/{path}", json=body, headers=self.headers)

    def status(self):
        return self.post("presence", is_here=False).json()

    def question(self):
        return self.post("question").json()["question"]

    def judge(self, n=1, is_right=True):
        """A text has a code if it has that code's word. It gives the questions."""
        questions = []
        while len(questions) < n and (question := self.question()):
            said = " ".join(text["text"] for text in question["texts"])
            answers = {
                code: "yes" if (self.words[code] in said) == is_right else "no"
                for code in question["codes"]
            }
            subject = {name: question[name] for name in ("bag", "text_id")}
            answer = self.post("answers", **subject, answers=answers, was_asked=True)
            assert answer.status_code == 200, answer.text
            questions.append(question)
        return questions

    def undo(self):
        return self.post("undo", last_act=self.status()["last_act"])

    def wait_for_model(self):
        wait_for(lambda: not self.post("question").json()["is_learning"], 60, 0.05)
