"""``fit``, ``embed``, ``paper``, ``review`` and ``analyze``'s jobs, called from Python."""

import asyncio
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import pandas as pd
import pytest
import yaml
from fastapi.testclient import TestClient

import lightning_mil
from lightning_mil import InputError
from lightning_mil.data import TableDataModule
from lightning_mil.tasks import SupervisedMIL
from tests.corpora import comments, points, posts
from tests.verdicts.worlds import DESCRIPTION, forum


def judge_eight(client):
    client.headers["X-Reviewer"] = "Ann"
    for _ in range(8):
        asked = client.post("/page/question").json()["question"]
        answers = {"verdict": "yes" if "awful" in asked["texts"][0]["text"] else "no"}
        body = {"bag": asked["bag"], "text_id": asked["text_id"], "was_asked": True}
        client.post("/page/answers", json=body | {"answers": answers}).raise_for_status()


@pytest.mark.usefixtures("without_reports")
def test_a_fit_of_a_file_is_a_run_like_the_commands(cli):
    (table := points(40)).to_csv("t.csv", index=False)
    stop = {"class_path": "EarlyStopping", "init_args": {"monitor": "val/score"}}
    data, model = TableDataModule("t.csv", features="f*", seed=3), SupervisedMIL(epochs=1)
    metrics = lightning_mil.fit(data, "run", model, trainer={"callbacks": [stop]})
    assert lightning_mil.load("run").test()["test/macro_f1"] == metrics["test/macro_f1"]
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    assert config["data"]["init_args"]["path"] == str(Path("t.csv").resolve())
    assert "EarlyStopping" in Path("run/run.json").read_text()
    assert "already finished" in cli("fit", "--config=run/config.yaml", "--out=run").err
    lightning_mil.fit(TableDataModule(table, features="f*"), "frame", SupervisedMIL(epochs=1))
    assert not Path("frame/config.yaml").exists()


@pytest.mark.usefixtures("without_reports")
def test_a_review_runs_within_an_event_loop(encoder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def judge_and_finish():
        retrying = httpx2.HTTPTransport(retries=7)  # until the server listens
        page = httpx2.Client(base_url=f"http://127.0.0.1:{port}", transport=retrying, timeout=60)
        try:
            judge_eight(page)
            page.post("/page/finish", json={"has_finished": True}).raise_for_status()
        except Exception:
            signal.raise_signal(signal.SIGINT)  # or the review would never end
            raise
        finally:
            page.close()

    def review():
        data = TableDataModule(forum(12)[["post", "bag", "text"]], id="post", encoder=encoder)
        return lightning_mil.review(data, "out", DESCRIPTION, port=port)

    async def as_in_jupyter():
        return review()

    with ThreadPoolExecutor(1) as pool:
        reviewer = pool.submit(judge_and_finish)
        # Playwright, if an earlier test has started it, keeps a loop running in this thread.
        metrics = review() if asyncio._get_running_loop() else asyncio.run(as_in_jupyter())
        reviewer.result()
    assert metrics["verdicts/yes"] + metrics["verdicts/no"] == 8


def test_embed_fills_the_cache_that_the_command_reads(encoder, cli):
    (table := posts(10)).to_csv("t.csv", index=False)
    data = TableDataModule(table, encoder=encoder)
    for shard in ("0/2", "1/2"):
        lightning_mil.embed(data, shard=shard)
    assert "Embedded 0 new" in cli("embed", "--data.path=t.csv", "--data.encoder", encoder).err
    with pytest.raises(InputError, match="like 0/4"):
        lightning_mil.embed(data, shard="2/2")


def test_the_papers_study_is_the_commands(encoder, cli):
    comments(2000).to_csv("comments.csv")
    tables = lightning_mil.paper(
        "out",
        toxic=Path("comments.csv"),
        tasks=["toxic5"],
        poolings=["Max"],
        trials=1,
        seeds=1,
        data_options={"encoder": encoder, "max_length": 16},
        trainer={"max_epochs": 1},
    )
    assert tables["table3.csv"]["method"].tolist() == ["mean-mlp", "mil", "ensemble", "rl-paper"]
    next(Path("out").glob("entries/toxic5/rl-paper-*/done.json")).unlink()
    arguments = ["--toxic=comments.csv", "--tasks=toxic5", "--poolings=Max", "--trials=1"]
    arguments += [f"--data.encoder={encoder}", "--data.max_length=16", "--trainer.max_epochs=1"]
    printed = cli("paper", *arguments, "--seeds=1", "--out=out").err
    assert ("Trial" in printed, "seed" in printed) == (False, False)
    pd.testing.assert_frame_equal(
        pd.read_csv("out/table3.csv").fillna(""), tables["table3.csv"], check_names=False
    )


def test_jobs_analyze_a_dataframe_as_one_process_does():
    data, model = TableDataModule(points(40), features="f*"), SupervisedMIL(epochs=1)
    one, two = (lightning_mil.analyze(data, f"d{n}", model, folds=2, jobs=n) for n in (1, 2))
    pd.testing.assert_frame_equal(one["predictions"], two["predictions"])


@pytest.mark.usefixtures("without_reports")
def test_a_review_of_a_dataframe_goes_on_from_the_command_line(encoder, cli, monkeypatch):
    def judge(app, address):
        judge_eight(TestClient(app, base_url=f"http://127.0.0.1:{address.port}"))

    monkeypatch.setattr("lightning_mil.serve.server.run", judge)
    (table := forum(12)[["post", "bag", "text"]]).to_csv("t.csv", index=False)
    metrics = lightning_mil.review(
        TableDataModule(table, id="post", encoder=encoder), "out", DESCRIPTION
    )
    assert metrics["verdicts/yes"] + metrics["verdicts/no"] == 8
    assert len(lightning_mil.load("out").predict([["w1 w2"]])) == 1
    data = ["--data.path=t.csv", f"--data.encoder={encoder}", f"--model.description={DESCRIPTION}"]
    cli("review", *data, "--data.id=post", "--out=out")
    assert len(pd.read_csv("out/verdicts.csv")) == 16
    assert "already finished" in cli("fit", "--config=out/config.yaml", "--out=out").err
