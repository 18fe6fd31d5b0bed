"""What ten posts cost in a small state and in a large one, and the service beside its encoder."""

import contextlib
import http.client
import io
import itertools
import json
import re
import shutil
import subprocess
import sys
import time
from dataclasses import asdict

import numpy as np
import pandas as pd
from common import RESULTS, forum, options, record

import lightning_mil
from lightning_mil.alerts.queue.monitor import Monitor
from lightning_mil.alerts.queue.posts import Post
from lightning_mil.cli.main import main
from lightning_mil.state.tables import cases, posts
from lightning_mil.tables.files import write_table

SIZES, POSTS_EACH, ROUNDS = {"few": 100, "many": 100_000}, 5, 30


def fill(monitor, place, n_people, texts):
    """Straight into the tables: embedding half a million posts is not what is measured."""
    with monitor.state_at(place, 60).opened({}) as queue:
        for start in range(0, n_people, 10_000):
            numbers = range(start + 1, min(start + 10_000, n_people) + 1)
            admitted = queue.cases.admit([f"u{n}" for n in numbers])
            for person in admitted:
                person.n_texts = person.revision = POSTS_EACH
                person.first_time, person.last_time = 1, POSTS_EACH
            queue.cases.save_people(admitted)
            rows = [
                asdict(Post(k, 0, str(k), texts[(n + k) % len(texts)], id=f"old{k}"))
                | {"person": n, "revision": k, "first_revision": k, "evidence": [-0.2]}
                for n in numbers
                for k in range(1, POSTS_EACH + 1)
            ]
            queue.connection.execute(posts.insert(), rows)
        queue.connection.execute(cases.update().values(audit="possible", logit=-cases.c.lot))


def timed(call, *arguments):
    start = time.perf_counter()
    call(*arguments)
    return 1000 * (time.perf_counter() - start)


@contextlib.contextmanager
def serving(run, place):
    """A function that posts rows to a new server."""
    command = [sys.executable, "-m", "lightning_mil", "serve", f"--run={run}", f"--state={place}"]
    with subprocess.Popen([*command, "--port=0", "--data.id=id"], stdout=subprocess.PIPE) as server:
        port = int(re.search(rb":(\d+)/", server.stdout.readline())[1])

        def post(rows):
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
                kind = {"Content-Type": "application/json"}
                connection.request("POST", "/posts", json.dumps({"posts": rows}), kind)
                assert json.load(connection.getresponse())["notes"]["new texts"] == len(rows)

        try:
            yield post
        finally:
            server.terminate()


def measure(run, places, texts, work):
    """The ways take turns on the same texts, so that a busy machine slows them alike."""
    reader = lightning_mil.load(run).reader
    reader.encoder.expect_many()  # as the service does
    monitor, random, ids = (
        Monitor(reader.model, reader.encoder),
        np.random.default_rng(0),
        itertools.count(9),
    )
    for size, place in places.items():
        fill(monitor, place, SIZES[size], texts)

    def batch(size, own):
        users = random.choice(SIZES[size], len(own), replace=False) + 1
        each = zip(users.tolist(), own, ids, strict=False)
        return [{"user": f"u{user}", "text": text, "post": n, "id": n} for user, text, n in each]

    def command(size, own):
        pd.DataFrame(batch(size, own)).to_csv(work / "ten.csv", index=False)
        files = [f"--data.path={work}/ten.csv", f"--output={work}/changed.csv", "--data.id=id"]
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            assert not main(
                ["monitor", f"--run={run}", f"--state={places[size]}", "--changed", *files]
            )

    times = []
    with serving(run, places["few"]) as few, serving(run, places["many"]) as many:
        for turn in range(ROUNDS):
            own = random.choice(texts, 100).tolist()
            row = {"few": timed(few, batch("few", own[:10]))}
            row |= {
                "many": timed(many, batch("many", own[:10])),
                "encoder": timed(reader.encoder.embed, own[:10]),
            }
            if turn % 3 == 0:
                row |= {
                    "100": timed(many, batch("many", own)),
                    "encoder 100": timed(reader.encoder.embed, own),
                }
                row |= {f"command {size}": timed(command, size, own[:10]) for size in SIZES}
            times.append(row)
    return pd.DataFrame(times[1:])


if __name__ == "__main__":
    given = options(__doc__)
    work, run = given.work / "queue", given.work / "queue-run"
    assert not main(
        ["fit", *forum(given.data), "--data.time=post", "--alert.label=1", f"--out={run}"]
    )
    shutil.rmtree(work, ignore_errors=True)
    texts = pd.read_parquet(given.data / "forum/sentences.parquet")["text"].tolist()
    times = measure(run, {size: str(work / size) for size in SIZES}, texts, work)
    ways = {"The service": "", "`monitor --changed`, imports aside": "command "}
    rows = [
        {"way": way} | {size: times[own + size].median() for size in SIZES}
        for way, own in ways.items()
    ]
    write_table(RESULTS / "alerts-speed.csv", table := pd.DataFrame(rows).round(1))
    print(table)
    shares = {"10": times["encoder"] / times["many"], "100": times["encoder 100"] / times["100"]}
    record(
        "alerts-throughput",
        {f"share of the encoder's, {n} posts": own.median() for n, own in shares.items()},
    )
