"""``serve``: its endpoints, and two servers on one PostgreSQL."""

import io
import threading
from pathlib import Path

import httpx2
import numpy as np
import pandas as pd
import psycopg
import pytest
from fastapi.testclient import TestClient

from lightning_mil.data import TableDataModule
from lightning_mil.serve.access import TOKEN_VARIABLE
from lightning_mil.text.encoders.transformer import TransformerEncoder
from tests.alerts.fixtures import RUDE, assert_same, rows, verdict
from tests.processes import STRESS, wait_for

pytestmark = pytest.mark.xdist_group("alerts")


def records(*tables):
    return {"posts": pd.concat(tables).to_dict("records")}


@pytest.fixture
def client(alerting, cli, monkeypatch):
    """Of the app that the command makes, in this process."""
    apps = []
    monkeypatch.setattr(TransformerEncoder, "expect_many", lambda self: None)
    monkeypatch.setattr("lightning_mil.serve.server.run", lambda app, address: apps.append(app))
    cli("serve", "--run", alerting, "--state=state", "--data.id=post")
    return TestClient(apps[0], base_url="http://127.0.0.1")


def test_the_service_and_the_command_agree(client, model):
    table = pd.concat(rows(f"p{n}", range(4), RUDE * (n % 4 > 0), seed=n) for n in range(9))
    for batch in (table[table["at"] < 2], table):
        answer = client.post("/posts", json=records(batch)).json()
        assert (answer["accepted"], answer["refused"], len(answer["people"])) == (len(batch), [], 9)
    expected = model.monitor(table, id="post").set_index("bag")
    assert_same(model.monitor(state="state").set_index("bag"), expected)
    paged, asked = [], {"limit": 4}
    while not paged or asked["after"]:
        page = client.get("/queue", params=asked).json()
        paged, asked["after"] = paged + [each["bag"] for each in page["people"]], page["next"]
    assert paged == [*expected.query("status == 'open'").index]
    assert page["n_open"] == len(paged) == 6
    bags = [["w1 w2", RUDE], ["w3"]]
    predicted = client.post("/predict", json={"bags": bags}).json()["predictions"]
    pd.testing.assert_frame_equal(pd.DataFrame(predicted), model.predictions(bags), atol=1e-6)
    assert client.get("/health").json() == {"status": "ok"}
    assert {"/posts", "/queue", "/forget"} < client.get("/openapi.json").json()["paths"].keys()


def test_a_bad_row_is_refused_by_name_and_the_others_are_kept(client):
    posts = records(rows("a", range(20)))["posts"]
    faults = {
        2: {"at": "yesterday"},
        5: {"text": None},
        6: {"bag": ""},
        9: {"text": {"nested": 1}},
        11: {"bag": "a\0"},
        12: {"bag": ["a"]},
        15: {"at": None},
        17: {"post": ""},
    }
    for place, fault in faults.items():
        posts[place] |= fault
    posts[3]["text"] += "\0"
    answer = client.post("/posts", json={"posts": [*posts, "a row?", posts[0]]}).json()
    assert [each["row"] - 1 for each in answer["refused"]] == [*faults, 20]
    assert answer["refused"][0]["id"] == "a-2"
    assert "row 3: 'yesterday' in 'at'" in answer["refused"][0]["reason"]
    assert (
        client.get("/person", params={"bag": "a"}).json()["n_texts"] == 12 == answer["accepted"] - 1
    )
    half = b'{"posts": [{"bag": "b", "post": "\\ud83d", "at": "\\ud83d", "text": "w1"}]}'
    answer = client.post("/posts", content=half, headers={"Content-Type": "application/json"})
    assert len(answer.json()["refused"]) == 1
    for path, body in (
        ("/posts", [1]),
        ("/posts", {"posts": [{}] * 1001}),
        ("/predict", {"bags": [1]}),
    ):
        assert client.post(path, json=body).status_code == 422
    assert client.post("/posts", json={"posts": []}).json()["accepted"] == 0


def test_verdicts_erasures_and_a_state_that_fails(client):
    posts = records(*(rows(bag, range(3), RUDE, seed=len(bag)) for bag in ("a", "b/1", "Zebediah")))
    client.post("/posts", json=posts)
    given = {"a": "dismissed", "b/1": "confirmed", "nobody": "confirmed", "Zebediah": "maybe"}
    verdicts = [{"bag": bag, "verdict": word} for bag, word in given.items()]
    answer = client.post("/verdicts", json={"verdicts": verdicts}).json()
    assert [each["bag"] for each in answer["refused"]] == ["nobody", "Zebediah"]
    labelled = TableDataModule(pd.read_json(io.StringIO(client.get("/labelled").text), lines=True))
    assert labelled.corpus.bags[["bag", "label"]].to_numpy().tolist() == [
        ["a", "calm"],
        ["b/1", "rude"],
    ]
    assert client.post("/forget", json={"bags": ["Zebediah"]}).json() == {
        "erased": 1,
        "unknown": [],
    }
    assert client.post("/posts", json=posts).json()["people"] == []
    assert client.get("/person", params={"bag": "Zebediah"}).status_code == 404
    assert b"ebediah" not in Path("state/state.sqlite").read_bytes()
    Path("state/state.sqlite").write_bytes(b"")
    assert client.post("/posts", json=posts).status_code == client.get("/health").status_code == 503


def test_what_the_command_refuses(alerting, refusal, monkeypatch):
    serve = ["serve", "--run", alerting, "--port=0"]
    monkeypatch.setattr("lightning_mil.serve.server.run", lambda app, address: None)
    assert "--state is needed" in refusal(*serve)
    assert TOKEN_VARIABLE in refusal(*serve, "--state=state", "--host=0.0.0.0")
    assert "--data.path has no effect" in refusal(*serve, "--state=state", "--data.path=new.csv")
    said = refusal(*serve, f"--state=postgresql://me:hush@/postgres?host={Path.cwd()}")
    assert "Cannot use the state" in said
    assert "hush" not in said


def test_no_request_waits_for_the_faster_engine(alerting, cli, monkeypatch):
    def serve(app, address):
        built.append("serving")
        answer = TestClient(app, base_url="http://127.0.0.1").post("/posts", json=posts)
        assert answer.json()["accepted"] == 20

    built, posts = [], records(rows("a", range(20)))
    monkeypatch.setattr("lightning_mil.text.encoders.transformer.WORTH_AN_ENGINE", 100)
    monkeypatch.setattr(TransformerEncoder, "is_fp32_on_cpu", True)
    monkeypatch.setattr(TransformerEncoder, "_checked_engine", lambda self: built.append("engine"))
    monkeypatch.setattr("lightning_mil.serve.server.run", serve)
    cli("serve", "--run", alerting, "--state=state", "--data.id=post")
    assert built == ["engine", "serving"]


def test_two_servers_count_each_acknowledged_post_once(postgres, serving, alerting, model):
    (state, restart), n_kills = postgres, 10 if STRESS else 2
    command = ["serve", "--run", alerting, "--state", state, "--data.id=post"]
    servers, acknowledged, failures = [serving(*command), serving(*command)], [], []
    is_over = threading.Event()

    def send(sender):
        """The same people from every sender. A batch goes out twice, and until it is answered."""
        random = np.random.default_rng(sender)
        with httpx2.Client(trust_env=False, timeout=60) as http:
            for turn in range(sender, 10**6, 4):
                ending = RUDE * int(random.random() < 0.1)
                batch = pd.concat(rows(f"p{n}", [turn], ending, seed=turn) for n in range(5))
                n_answers = 0
                while n_answers < 1 + turn % 2:
                    try:
                        url = servers[random.integers(2)][1]
                        answer = http.post(f"{url}posts", json=records(batch))
                        n_answers += answer.status_code == 200 and answer.json()["accepted"] == 5
                        failures.extend({answer.status_code} - {200, 503})
                    except httpx2.TransportError:
                        is_over.wait(0.02)
                acknowledged.append(batch)
                if is_over.is_set():
                    return

    def wait_for_more():
        before = len(acknowledged)
        wait_for(lambda: len(acknowledged) > before + 8, 60)

    senders = [threading.Thread(target=send, args=[n], daemon=True) for n in range(4)]
    for sender in senders:
        sender.start()
    for kill in range(n_kills):
        wait_for_more()
        dying, servers[kill % 2] = servers[kill % 2][0], serving(*command)
        dying.kill()
    restart(0)
    wait_for_more()
    is_over.set()
    for sender in senders:
        sender.join(60)
    assert not failures
    table, kept = pd.concat(acknowledged), ["is_new", "n_texts", "revision", "current_score"]
    found = model.monitor(state=state).set_index("bag")
    assert found["n_texts"].tolist() == [len(acknowledged)] * 5
    assert_same(found[kept], model.monitor(table, id="post").set_index("bag")[kept])

    queue = model.monitor(table, state, id="post", forget="p0", verdicts=verdict("p1", "dismissed"))
    assert sorted(queue["bag"]) == ["p1", "p2", "p3", "p4"]
    with httpx2.Client(base_url=servers[0][1], trust_env=False) as http:
        asked = {"status": "dismissed", "search": "P1", "after": "99.5_1"}
        assert [each["bag"] for each in http.get("queue", params=asked).json()["people"]] == ["p1"]
    with psycopg.connect(state, autocommit=True) as database:
        database.execute("CHECKPOINT")
        path = "pg_relation_filepath('lightning_mil.posts')"
        (stored,) = database.execute(f"SELECT pg_read_binary_file({path})").fetchone()
    assert b"p1-" in stored
    assert b"p0-" not in stored
