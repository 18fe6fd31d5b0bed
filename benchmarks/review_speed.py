"""How soon a reviewer gets the next text, with 100,000 texts and four reviewers at once.

``review`` runs in a process of its own, on SQLite, and retrains without a pause. Each reviewer
makes the page's requests, and takes half a second for a text, which is as fast as the page allows.
The features are those of Toxic-5, some of them used twice with a little noise.
"""

import multiprocessing
import os
import re
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest import mock

import httpx2
import numpy as np
import pandas as pd
import torch
from common import options, record
from reviews import World

import lightning_mil
from lightning_mil.data import TableDataModule
from lightning_mil.data.view import DataView

CORPUS, TEXTS, TEXTS_EACH = "Toxic-5", 100_000, 50
REVIEWERS, VERDICTS_EACH, SECONDS_TO_READ = ("Ann", "Bo", "Cy", "Di"), 100, 0.5


def serve(data_folder, rows, work):
    world = World(CORPUS, data_folder)
    texts = [f"{text} {n}" for n, text in enumerate(world.corpus.texts.take(rows).to_pylist())]
    table = pd.DataFrame({"bag": np.arange(TEXTS) // TEXTS_EACH, "text": texts})
    features, random = world.bags.gather(rows), np.random.default_rng(0)
    features[rows.max() + 1 :] *= torch.from_numpy(random.uniform(0.9, 1.1, features.shape[1]))

    def with_features(view, corpus, bags):
        return replace(bags, features=features, layer_widths=world.bags.layer_widths)

    data = TableDataModule(table.assign(id=np.arange(TEXTS)), id="id")
    sys.stdout = (work / "printed").open("w")
    with mock.patch.object(DataView, "with_features", with_features):
        lightning_mil.review(data, work / "out", world.codebook.description, port=0, overlap=0.1)


def review(url, name, truth):
    """The seconds from each verdict to the next text."""
    headers, seconds = {"X-Reviewer": name}, []
    with httpx2.Client(
        base_url=f"{url}page/", headers=headers, trust_env=False, timeout=60
    ) as http:

        def post(path, **body):
            return http.post(path, json=body).raise_for_status().json()

        question = post("question")["question"]
        for _ in range(VERDICTS_EACH):
            time.sleep(SECONDS_TO_READ)
            is_sought = truth[[int(text["id"]) for text in question["texts"]]].any()
            subject = {key: question[key] for key in ("bag", "text_id")}
            start, answers = time.perf_counter(), {"verdict": "yes" if is_sought else "no"}
            post("answers", **subject, answers=answers, was_asked=True)
            post("presence", is_here=True)
            question = post("question")["question"]
            seconds.append(time.perf_counter() - start)
    return seconds


def cpu_seconds(pid):
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def speed(data_folder, work):
    shutil.rmtree(work, ignore_errors=True)
    work.mkdir(parents=True)
    (printed := work / "printed").touch()
    rows = np.arange(TEXTS) % len(truth := World(CORPUS, data_folder).truth["verdict"])
    spawn = multiprocessing.get_context("spawn")  # a fork would hang in torch's threads
    server = spawn.Process(target=serve, args=(data_folder, rows, work))
    server.start()
    try:
        while not (url := re.search(r"http://\S+", printed.read_text())) and server.is_alive():
            time.sleep(0.5)
        start, before = time.perf_counter(), cpu_seconds(server.pid)
        with ThreadPoolExecutor(len(REVIEWERS)) as pool:
            seconds = [*pool.map(lambda name: review(url[0], name, truth[rows]), REVIEWERS)]
        used = (cpu_seconds(server.pid) - before) / (time.perf_counter() - start)
    finally:
        server.kill()
    shares = {"median": 0.5, "95th percentile": 0.95, "slowest": 1}
    return {
        "texts": TEXTS,
        "reviewers": len(REVIEWERS),
        "verdicts": int(np.size(seconds)),
        "milliseconds": {name: 1000 * np.quantile(seconds, q) for name, q in shares.items()},
        "cores": os.cpu_count(),
        "cores that the server used": used,
        "load": os.getloadavg()[0],
    }


if __name__ == "__main__":
    given = options(__doc__)
    record("review-speed", speed(given.data, given.work / "review-speed"))
