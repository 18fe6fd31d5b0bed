"""Speed, each figure as a ratio of two timings in one run."""

import multiprocessing
import platform
import re
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import plain_loops
import pyarrow as pa
import torch
from common import forum, options, record, toxic
from skim import fit as fit_by_command
from skim import predict

from lightning_mil.cluster.trainers import make_trainer
from lightning_mil.console import quieten, without_epochs
from lightning_mil.corpus.corpus import Corpus
from lightning_mil.data import BagDataModule, ToxicDataModule
from lightning_mil.recipes.parser import RecipeParser
from lightning_mil.recipes.recipe import Recipe
from lightning_mil.runs.training import Training
from lightning_mil.schema import EncoderChoice
from lightning_mil.tasks import FineTunedMIL, PaperRLMIL, ReinforcedMIL
from lightning_mil.text.encoders.encoder import best_device, has_fast_bf16
from lightning_mil.text.encoders.loading import load_encoder
from lightning_mil.text.encoders.pretrained import DEFAULT_ENCODER

DEVICE = best_device()
FASTEST = "bf16-mixed" if has_fast_bf16(DEVICE) else "32-true"


def timed(work):
    """Seconds, and the result."""
    start = time.perf_counter()
    result = work()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def in_new_process(function, *arguments):
    """For peak memory, which a process can only raise."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), quieten) as pool:
        return pool.submit(function, *arguments).result()


def peak_megabytes():
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated() / 2**20
    # Not ru_maxrss, which a new process inherits from its parent.
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**10


def fit(task, data, **settings):
    make_trainer({"devices": 1, "enable_progress_bar": False} | settings).fit(task, data)


class Noise(BagDataModule):
    """Random features in bags of the given sizes."""

    def __init__(self, sizes, n_features=384):
        super().__init__()
        ids, n = np.arange(len(sizes)), sum(sizes)
        bags = pd.DataFrame({"bag": ids, "group": ids, "label": ids % 2}).astype(str)
        features = np.empty((n, n_features), np.float16)
        for block in np.array_split(features, n // 4096 + 1):
            block[:] = torch.randn(block.shape).numpy()
        rows, offsets = pd.DataFrame({"row": np.arange(n)}), np.cumsum([0, *sizes])
        self.corpus = Corpus(bags, rows, offsets, features=features)
        self.embed()


def embedding(given):
    """All in fp32, and on the same tokens: each text is cut where sentence-transformers cuts it."""
    from sentence_transformers import SentenceTransformer

    comments = pd.read_parquet(given.data / "toxic/comments.parquet")["comment_text"]
    texts, theirs = comments[:1000].tolist(), SentenceTransformer(DEFAULT_ENCODER)
    ways, setup = {"sentence-transformers": theirs.encode}, {}
    for name, layers in (("default", "several"), ("fast", "lower")):
        choice = EncoderChoice(DEFAULT_ENCODER, layers=layers)
        encoder = load_encoder(choice, DEVICE, "fp32").to(DEVICE)
        setup[name] = timed(lambda own=encoder: own.expect(pa.array(comments)))[0]
        ways[name] = lambda texts, own=encoder: own.embed(texts)[0]
    for embed in ways.values():
        embed(texts[:50])
    rounds, features = {name: [] for name in ways}, {}
    for name, embed in [*ways.items()] * 2:  # in turn, since a machine's speed drifts
        took, features[name] = timed(lambda own=embed: own(texts))
        rounds[name].append(took)
    seconds = {name: np.mean(own) for name, own in rounds.items()}
    last = torch.tensor(features["default"][:, -theirs.get_embedding_dimension() :]).float()
    cosines = torch.cosine_similarity(last, torch.tensor(features["sentence-transformers"]))
    return {
        "texts a second": {name: len(texts) / own for name, own in seconds.items()},
        "seconds to set up": setup,
        "least cosine of the last layer": cosines.min().item(),
    }


def paper_epoch(given):
    data, task = Noise([50] * 1508, n_features=768), PaperRLMIL()
    fit(first := task.first_stage(), data, max_steps=1, precision=FASTEST)  # it pays for imports
    task.start_from(first)
    ours = timed(lambda: fit(task, data, max_epochs=2, precision=FASTEST))[0]
    plain = timed(lambda: plain_loops.algorithm_1(task.to(DEVICE), data, epochs=2))[0]
    return {"seconds an epoch": ours / 2, "against the plain loop": plain / ours}


def default_fit(given):
    data = RecipeParser(toxic(given.data)).recipe().data
    data.embed()

    def ours(epochs):
        task = ReinforcedMIL(epochs=epochs, patience=epochs, blend=[])
        with tempfile.TemporaryDirectory() as folder, without_epochs():
            Training(Recipe(data, task, trainer={"devices": 1}), Path(folder)).run()

    ours(1)
    pairs = [
        (timed(lambda: ours(10))[0], timed(lambda: plain_loops.reinforce(data, 10, DEVICE))[0])
        for _ in range(2)
    ]
    seconds, bare = np.min(pairs, axis=0)
    return {"seconds for 10 epochs": seconds, "times the bare loop's": seconds / bare}


def _cost_of(sizes):
    data = Noise(sizes)
    fit(ReinforcedMIL(blend=[]), Noise([2] * 20), max_steps=1)
    task = ReinforcedMIL(blend=[])
    seconds = timed(lambda: (fit(task, data, max_epochs=4), task.model.read(data.embed())))[0]
    return np.array([seconds, peak_megabytes() - data.corpus.features.nbytes / 2**20])


def scaling(given):
    usual = in_new_process(_cost_of, [50] * 1508)
    cases = {
        "10 times the bags": [50] * 15080,
        "10 times the super-bag": [500] * 1508,
        "one bag of 100,000": [100_000] + [50] * 1507,
    }
    return {
        name: dict(zip(("time", "memory"), in_new_process(_cost_of, sizes) / usual, strict=True))
        for name, sizes in cases.items()
    }


def predict_memory(given):
    """The default, on the forum's sentences drawn again and again, so their features are cached."""
    fit_by_command(forum(given.data), out := given.work / "memory")
    sentences, figures = pd.read_parquet(given.data / "forum/sentences.parquet")["text"], {}
    for size in (100_000, 1_000_000):
        texts = sentences.sample(size, replace=True, random_state=0).to_numpy()
        table = pd.DataFrame({"user": np.arange(size) // 50, "text": texts})
        table.to_csv(file := given.work / "memory-input.csv", index=False)
        figures[size] = predict(out, file)._asdict()
    return {"texts": figures}


def static_fit(given):
    """Whole commands on 30 rows, in CPU seconds, which other work on the machine hardly changes."""

    def cpu_seconds(method):
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        data = [f"--data.path={folder}/rows.csv", f"--data.cache_dir={folder}/cache"]
        fit_by_command([*data, f"--config=methods/{method}"], Path(folder, method))
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime

    comments = pd.read_parquet(given.data / "toxic/comments.parquet").groupby("toxic").head(15)
    rows = pd.DataFrame({"text": comments["comment_text"], "label": comments["toxic"]})
    with tempfile.TemporaryDirectory() as folder:
        rows.assign(bag=range(len(rows))).to_csv(f"{folder}/rows.csv", index=False)
        rounds = [{name: cpu_seconds(name) for name in ("static", "fast")} for _ in range(3)]
    first, later = rounds[0], pd.DataFrame(rounds[1:]).mean().to_dict()
    return {
        "CPU seconds": {"first fit": first, "later fits": later},
        "a later static fit, in first fast fits": later["static"] / first["fast"],
        "a later static fit, in later fast fits": later["static"] / later["fast"],
    }


def _fine_tuning_steps(folder, bag_size, n_steps=4):
    data = ToxicDataModule(folder / "toxic/comments.parquet", max_length=96)
    task = FineTunedMIL(bag_size=bag_size, blend=[])
    fit(first := task.first_stage(), data, max_epochs=4)
    task.start_from(first)
    before = peak_megabytes()
    limits = {"limit_train_batches": n_steps, "limit_val_batches": 0}
    seconds = timed(lambda: fit(task, data, max_epochs=1, precision=FASTEST, **limits))[0]
    return {"seconds a step": seconds / n_steps, "megabytes more": peak_megabytes() - before}


def fine_tuning(given):
    selected, whole = (in_new_process(_fine_tuning_steps, given.data, size) for size in (10, 50))
    ratios = {name: whole[name] / max(selected[name], 1e-9) for name in selected}
    return {"10 selected": selected, "all 50": whole, "ratio": ratios}


PARTS = {
    part.__name__.replace("_", "-"): part
    for part in (
        embedding,
        paper_epoch,
        default_fit,
        scaling,
        predict_memory,
        static_fit,
        fine_tuning,
    )
}

if __name__ == "__main__":
    given = options(__doc__, PARTS)
    name = torch.cuda.get_device_name() if DEVICE.type == "cuda" else platform.machine()
    hardware = {"device": name, "threads": torch.get_num_threads(), "fastest precision": FASTEST}
    for part in given.parts:
        record(f"speed-{part}", {"hardware": hardware} | PARTS[part](given))
