"""What selecting before the transformer saves, and what it costs in score.

Times are of whole commands, from an empty cache.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from common import RESULTS, options, record, toxic
from sklearn.metrics import f1_score

from lightning_mil.blend.linear import fit_part, inputs_of
from lightning_mil.console import without_epochs
from lightning_mil.model.scoring import evaluate
from lightning_mil.recipes.parser import RecipeParser
from lightning_mil.reports.figures import MARKERS, drawing, save
from lightning_mil.runs.training import Training
from lightning_mil.targets import LabelledBags

METHODS = {"default": [], "skim": ["--config=methods/skim"]}
BASE = "sentence-transformers/all-mpnet-base-v2"
WITNESSES, LONG_BAG, WINDOW = 5, 500, 15
# The clean environment has neither torch nor this package.
EXPORT_NEEDS = ("numpy", "onnxruntime", "tokenizers")


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def run(*arguments, empty_cache=None):
    if empty_cache:
        shutil.rmtree(empty_cache, ignore_errors=True)
        arguments = (*arguments, f"--data.cache_dir={empty_cache}")
    # GNU time, since a process inherits its parent's peak.
    command = ["time", "--format=%M", sys.executable, "-m", "lightning_mil", *arguments]
    started = time.perf_counter()
    done = subprocess.run(command, stderr=subprocess.PIPE, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-2000:])
    return Cost(time.perf_counter() - started, int(done.stderr.split()[-1]) / 2**10)


def fit(arguments, out, **cache):
    shutil.rmtree(out, ignore_errors=True)
    return run("fit", *arguments, f"--out={out}", **cache)


def predict(out, table, **cache):
    return run("predict", f"--run={out}", f"--data.path={table}", f"--output={out}.csv", **cache)


def macro_f1(out, table):
    truth = pd.read_parquet(table, columns=["bag", "label"]).drop_duplicates()
    both = truth.merge(pd.read_csv(f"{out}.csv"))
    return f1_score(both["label"], both["prediction"], average="macro")


def comments(data):
    """The other comments and the toxic ones, in random order."""
    table = pd.read_parquet(data / "toxic/comments.parquet").sample(frac=1, random_state=0)
    table = table[table["comment_text"].str.strip() != ""]
    return [own["comment_text"].to_numpy(object) for _, own in table.groupby("toxic")]


def write_bags(file, pools, n_bags, size):
    """Every second bag hides witnesses. A text comes again only when its pool is used up."""
    random, is_witness = np.random.default_rng(0), np.zeros((n_bags, size), bool)
    is_witness[::2, :WITNESSES] = True
    texts = np.empty(is_witness.shape, object)
    for pool, places in zip(pools, (~is_witness, is_witness), strict=True):
        rounds = range(places.sum() // len(pool) + 1)
        texts[places] = np.concatenate([random.permutation(pool) for _ in rounds])[: places.sum()]
    table = {
        "bag": np.arange(n_bags).repeat(size),
        "text": random.permuted(texts, axis=1).ravel(),
        "label": pa.array(["other", "toxic"]).take(is_witness.any(1).astype(int).repeat(size)),
    }
    pq.write_table(pa.table(table), file)
    return file


def speed(data, work):
    """Toxic-5, and a prediction for 500 such bags."""
    new, figures = write_bags(work / "new.parquet", comments(data), 500, 50), {}
    for name, method in METHODS.items():
        fitting = fit([*toxic(data), *method], work / name, empty_cache=work / f"cache-fit-{name}")
        predicting = predict(work / name, new, empty_cache=work / f"cache-new-{name}")
        figures[name] = {"fit": fitting.seconds, "predict": predicting.seconds}
    return figures | {"ratio": {k: figures["default"][k] / v for k, v in figures["skim"].items()}}


def long_bags(data, work):
    """Training and test have no comment in common."""
    train, test = zip(*(np.array_split(pool, 2) for pool in comments(data)), strict=True)
    known = write_bags(work / "long-train.parquet", train, 600, LONG_BAG)
    scored, figures = write_bags(work / "long-test.parquet", test, 600, LONG_BAG), {}
    for name, method in METHODS.items():
        fit([f"--data.path={known}", "--data.max_length=96", *method], out := work / f"long-{name}")
        predict(out, scored)
        figures[name] = macro_f1(out, scored)
    return figures


def long_speed(data, work):
    """The models of ``long_bags``, on bags that repeat no comment."""
    test = [np.array_split(pool, 2)[1] for pool in comments(data)]
    table = write_bags(work / "long-timed.parquet", test, 140, LONG_BAG)
    costs = {
        m: predict(work / f"long-{m}", table, empty_cache=work / "cache-long") for m in METHODS
    }
    figures = {name: {"predict": cost.seconds} for name, cost in costs.items()}
    return figures | {"ratio": costs["default"].seconds / costs["skim"].seconds}


def windows(texts):
    """Millions of distinct short posts: runs of words."""
    words = " ".join(texts).split()
    return np.array([" ".join(words[at : at + WINDOW]) for at in range(len(words))], object)


def scale(data, work):
    """Posts of 15 words, 500 a person."""
    pools, figures = [windows(pool[:90_000]) for pool in comments(data)], {}
    for command, sizes in {"fit": (200_000, 2_000_000), "predict": (500_000, 5_000_000)}.items():
        costs, cache = [], {"empty_cache": work / "cache-scale"}
        for size in sizes:
            table = write_bags(work / "scale.parquet", pools, size // LONG_BAG, LONG_BAG)
            if command == "fit":
                costs.append(fit([f"--data.path={table}", *METHODS["skim"]], work / "big", **cache))
            else:
                costs.append(predict(work / "big", table, **cache))
            figures[f"{command} {size}"] = costs[-1]._asdict()
        figures[f"{command} ratio"] = Cost(*np.divide(costs[1], costs[0]))._asdict()
    return figures


def export(data, work):
    """The greatest difference from ``predict`` in fp32, for the runs of ``speed``."""
    python, figures = work / "bare/bin/python", {}
    subprocess.run([sys.executable, "-m", "venv", work / "bare"], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", *EXPORT_NEEDS], check=True)
    table = write_bags(work / "few.parquet", comments(data), 40, 50)
    bags = pd.read_parquet(table).groupby("bag")["text"].agg(list).tolist()
    (work / "bags.json").write_text(json.dumps(bags))
    for name in METHODS:
        out, exported = work / name, work / f"{name}-onnx"
        run("export", f"--run={out}", f"--out={exported}")
        run(
            "predict",
            f"--run={out}",
            f"--data.path={table}",
            f"--output={out}.csv",
            "--data.precision=fp32",
        )
        command = [python, exported / "example.py", work / "bags.json"]
        printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": ""})
        expected = pd.read_csv(f"{out}.csv").filter(like="p_").to_numpy()
        figures[name] = f"{np.abs(json.loads(printed) - expected).max():.1e}"
    return figures


def scores_of(arguments, at_random=False):
    """Macro-F1 and tokens read, as means over three folds of one draw of bags."""
    scores = []
    for fold in range(3):
        recipe = RecipeParser([*arguments, "--data.folds=3", f"--data.fold={fold}"]).recipe()
        if at_random:  # the reader's ridge alone, on as many random texts
            data = recipe.data
            cut = (data.view().bags(split).cut(10, seed=0) for split in ("train", "test"))
            train, test = (bags.in_passages for bags in cut)
            known = LabelledBags(np.arange(len(train)), train)
            part = fit_part(inputs_of("reader", train), known, data.split.targets.only).part
            read, whole = (
                test.transformer_features.n_tokens(b.rows).sum()
                for b in (test, data.view().bags("test"))
            )
            score = data.split.targets.only.measure(
                "macro_f1", part.outputs(test)[None], test.targets
            )
            scores.append((read / whole, score))
            continue
        with tempfile.TemporaryDirectory() as folder, without_epochs():
            model = Training(recipe, Path(folder), resumable=False).run().task.model
        own = evaluate(model, "test", recipe.data.split.corpus, recipe.data.view().bags("test"))
        scores.append((own.get("tokens_read", 1.0), own["macro_f1"]))
    tokens, macro_f1 = np.transpose(scores)
    return {"tokens": tokens.mean(), "macro_f1": macro_f1.mean(), "deviation": macro_f1.std(ddof=1)}


def tokens(data, work):
    """Score against tokens read, on Toxic-5."""
    skim, sizes = [*toxic(data), *METHODS["skim"]], (5, 10)
    points = {f"skim, {n}": scores_of([*skim, f"--model.bag_size={n}"]) for n in sizes}
    points["static"] = scores_of([*toxic(data), "--config=methods/static"])
    points["a random 10"] = scores_of(skim, at_random=True)
    points["default"] = scores_of(toxic(data))
    points["skim, 5, mpnet-base"] = scores_of(
        [*skim, "--model.bag_size=5", f"--data.encoder={BASE}"]
    )
    with drawing("Tokens through the transformer (%)", "Test macro-F1", (6.5, 3.6)) as axes:
        for (name, own), marker in zip(points.items(), MARKERS, strict=False):
            place = (100 * own["tokens"], own["macro_f1"], own["deviation"])
            axes.errorbar(*place, marker=marker, linestyle="", label=name)
        axes.set_xscale("symlog", linthresh=20, linscale=2)
        axes.set_xticks(ticks := [0, 5, 10, 15, 20, 50, 100], map(str, ticks))
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    save(axes, RESULTS / "skim-tokens.png")
    return points


PARTS = {
    part.__name__.replace("_", "-"): part
    for part in (speed, long_bags, long_speed, scale, export, tokens)
}

if __name__ == "__main__":
    given = options(__doc__, PARTS)
    given.work.mkdir(parents=True, exist_ok=True)
    for part in given.parts:
        record(f"skim-{part}", PARTS[part](given.data, given.work))
