"""Write the artefacts of one release:  PYTHONPATH=CHECKOUT python write.py COMMIT [PART ...]

They hold absolute paths, so they are made in ``HOME``, which the tests replace.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from unittest import mock

import onnx
import pandas as pd
import torch
import transformers
from fastapi.testclient import TestClient

from lightning_mil.cli.main import main
from lightning_mil.data import TableDataModule
from lightning_mil.tasks import ReinforcedMIL
from tests import corpora
from tests.serve.fixtures import Reviewer
from tests.verdicts import worlds

HOME = Path("/released")
ENCODER = ["--data.encoder=encoder", "--data.cache_dir=cache"]
POSTS = ["--data.path=posts.csv", *ENCODER]
POINTS = ["--data.path=points.csv", "--data.features=f*"]
SMALL = ["--model.bag_size=3", "--model.bottleneck=4", "--model.hidden_size=4"]
CONVNET = ["--convnet=DocumentConvNet", "--convnet.epochs=3", "--convnet.word_size=4"]
RUNS = {
    "default": [*POSTS, "--model.bag_size=3", "--model.epochs=6"],
    "regression": [*POSTS, "--data.label=score", "--data.target=regression", "--model.epochs=3"],
    "numbers": [*POINTS, "--model.bag_size=3", "--model.epochs=6"],
    "numbers-and-text": [*POINTS, "--data.text=note", "--config=methods/rl", "--model.epochs=4"],
    "ensemble": [*POINTS, "--config=methods/ensemble", *SMALL, "--model.epochs=4"],
    "mean-mlp": [*POINTS, "--config=methods/mean-mlp", *SMALL[1:], "--model.epochs=2"],
    "rl-paper": [
        *(*POINTS, "--config=methods/rl-paper", *SMALL),
        *("--model.pretrain_epochs=3", "--model.epochs=3"),
    ],
    "rl-finetune": [
        *(*POSTS, "--config=methods/rl-finetune", "--model.bag_size=3"),
        *("--model.pretrain_epochs=4", "--model.epochs=2"),
    ],
    "transfer": [*POSTS, "--config=methods/transfer", "--model.epochs=3"],
    "convnet": [POSTS[0], "--config=methods/transfer", "--model.epochs=3", *CONVNET],
}
# The first release could not make these, nor an analysis or a monitor's state.
LATER_RUNS = {
    "skim": [*POSTS, "--config=methods/skim", "--model.bag_size=3", "--model.epochs=3"],
    "alerts": [
        *("--data.path=streams.csv", *ENCODER, "--data.time=at", "--alert.label=rude"),
        *("--model.bag_size=3", "--model.epochs=3"),
    ],
}
GPT2_FAST = [POSTS[0], "--data.encoder=gpt2-encoder", ENCODER[1], "--config=methods/fast"]
# From c03ceec on. GPT-2 has a final norm, which that release applied to the middle layer.
LAYER_RUNS = {
    "static": [*POSTS, "--config=methods/static", "--model.epochs=2"],
    "fast": [*POSTS, "--config=methods/fast", "--model.epochs=2"],
    "fast-gpt2": [*GPT2_FAST, "--model.epochs=2"],
    "skim-gpt2": [*GPT2_FAST, "--config=methods/skim", "--model.bag_size=3", "--model.epochs=2"],
}
FORUM = ["--data.path=forum.csv", *ENCODER, "--model.bag_size=3"]
JUDGED, DESCRIBED = "--data.instance_label=verdict", f"--model.description={worlds.DESCRIPTION}"
VERDICT_RUNS = {
    "verdicts": [*FORUM, JUDGED],
    "description": [*FORUM, DESCRIBED],
    "verdicts-and-alerts": [*FORUM, JUDGED, DESCRIBED, "--alert.label=1"],
    "labels-and-verdicts": [*FORUM, JUDGED, "--data.label=truth", "--model.epochs=3"],
}
REVIEW = ["review", *FORUM, "--data.id=post", DESCRIBED, "--out=review"]
ANALYSIS = [
    *("analyze", "--data.path=people.csv", *ENCODER, "--data.group=person", "--folds=2"),
    *("--data.label=[pet,mood]", "--data.target={mood: regression}", "--data.covariates=[age]"),
    *("--model.bag_size=2", "--model.epochs=2", "--out=analysis"),
]
SECOND_SAMPLE = ["--run=analysis", "--data.path=other-people.csv"]
MONITOR = ["monitor", "--run=finished/alerts"]
# RUN.STAGE: the checkpoint after which the run is stopped, and how often that was written.
INTERRUPTIONS = {
    "default.main-last": ("main-last", 3),
    "default.main-best": ("main-best", 1),
    "ensemble.main-last": ("main-last", 2),
    "rl-paper.pretrain-last": ("main-last", 2),
    "rl-paper.main-last": ("main-last", 5),
    "rl-finetune.main-last": ("main-last", 5),
    "convnet.convnet-last": ("convnet-last", 2),
}
COMPARISON = ["compare", *POSTS, "--methods=tfidf,rl", "--model.epochs=3", "--out=comparison"]
SENTENCES = ["embed", "--data.path=documents.csv", "--data.sentences=true", *ENCODER]
TWO_TARGETS = {"label": ["pet", "mood"], "target": {"mood": "regression"}, "covariates": ["age"]}
STUDY = ["tune", *POSTS, "--model.epochs=2", "--out=study"]


def run(*arguments):
    assert main([*arguments, "--traceback"]) == 0


def interrupt(stop, checkpoint, times):
    name, written, replace = stop.partition(".")[0], [], Path.replace

    def counting(partial, path):
        replace(partial, path)
        written.append(path.stem)
        if written.count(checkpoint) == times:
            raise InterruptedError

    with mock.patch.object(Path, "replace", counting):
        assert main(["fit", *RUNS[name], f"--out=interrupted/{stop}"]) == 1


def write_analysis():
    corpora.people(60).to_csv("people.csv", index=False)
    others = corpora.people(24, seed=1)
    others[["bag", "person"]] = "other-" + others[["bag", "person"]]
    others.to_csv("other-people.csv", index=False)
    run(*ANALYSIS)
    run("predict", *SECOND_SAMPLE, "--output=other-predictions.csv")
    run("test", *SECOND_SAMPLE, "--output=other-scores.json")


def write_monitor():
    """A state that has read the first half of each stream, and the alerts of the whole."""
    table = corpora.streams(12, seed=1).drop(columns="label")
    table[table["at"] < 3].to_csv("early.csv", index=False)
    table[table["at"] >= 3].to_csv("late.csv", index=False)
    table.to_csv("whole.csv", index=False)
    run(*MONITOR, "--data.path=early.csv", "--state=state", "--output=early-alerts.csv")
    run(*MONITOR, "--data.path=whole.csv", "--output=whole-alerts.csv")


def write_judged_state():
    """With both verdicts and an erasure, and the queue before and after the later posts."""
    state = shutil.copytree("state", "judged-state")
    verdicts = pd.DataFrame({"bag": ["u1", "u3"], "verdict": ["confirmed", "dismissed"]})
    verdicts.to_csv("people-verdicts.csv", index=False)
    judging = ["--verdicts=people-verdicts.csv", "--forget=u5", "--labelled=judged-posts.csv"]
    run(*MONITOR, f"--state={state}", *judging, "--output=judged-alerts.csv")
    later = shutil.copytree(state, "later-state")
    run(*MONITOR, "--data.path=whole.csv", f"--state={later}", "--output=judged-later-alerts.csv")
    shutil.rmtree(later)


def write_verdicts():
    """Each run with its evidence, and what it makes of new people."""
    worlds.judged(worlds.forum(60)).to_csv("forum.csv", index=False)
    worlds.forum(9, seed=1)[["bag", "text"]].to_csv("new-forum.csv", index=False)
    for name, arguments in VERDICT_RUNS.items():
        write_run(name, arguments)
        run("explain", f"--run=finished/{name}", "--data.path=new-forum.csv", f"--out=new/{name}")
    alerting = ["monitor", "--run=finished/verdicts-and-alerts", "--data.path=new-forum.csv"]
    run(*alerting, "--output=forum-alerts.csv")

    trainer, model = corpora.plain_trainer(), ReinforcedMIL(bag_size=3)
    trainer.fit(model, judged_forum())
    trainer.save_checkpoint("verdicts.ckpt")
    outputs = trainer.predict(model, judged_forum())
    model.predictions(outputs).to_csv("verdicts-predictions.csv", index=False)
    Path("verdicts-selected.json").write_text(json.dumps(outputs[0].selected.tolist()))


def judged_forum():
    options = {"instance_label": "verdict", "encoder": "encoder", "cache_dir": "cache"}
    return TableDataModule("forum.csv", **options)


def review(n_verdicts):
    """Judge so many more texts rightly, and finish."""

    def judge(app, address):
        Reviewer(TestClient(app, base_url="http://127.0.0.1")).judge(n_verdicts)

    with mock.patch("lightning_mil.serve.server.run", judge):
        run(*REVIEW)


def write_review():
    review(40)
    run("explain", "--run=review", "--data.path=new-forum.csv", "--out=new/review")


def write_layers():
    shutil.copytree("encoder", "gpt2-encoder")
    torch.manual_seed(0)
    sizes = {"vocab_size": 80, "n_positions": 32, "n_embd": 8, "n_layer": 2, "n_head": 2}
    model = transformers.GPT2Model(transformers.GPT2Config(**sizes, bos_token_id=2, eos_token_id=2))
    torch.nn.init.normal_(model.ln_f.weight)  # as after training, where it is far from 1
    model.save_pretrained("gpt2-encoder")
    for name, arguments in LAYER_RUNS.items():
        write_run(name, arguments)


def write_export():
    """With what its own script printed."""
    run("fit", *RUNS["default"], "--out=to-export")
    run("export", "--run=to-export", "--out=export")
    for file in Path("export").glob("*.onnx"):
        graph = onnx.load(file)
        for node in graph.graph.node:
            del node.metadata_props[:]  # tracebacks, with the paths of the machine
        onnx.save(graph, file)
    bags = corpora.posts(6, seed=1).groupby("bag")["text"].agg(list).tolist()
    Path("bags.json").write_text(json.dumps(bags))
    printed = subprocess.check_output([sys.executable, "export/example.py", "bags.json"])
    Path("exported.json").write_bytes(printed)


def write_sentences():
    """Only a corpus of over 100,000 characters has its sentences cached."""
    table = corpora.reviews(20)[["text", "label"]]
    table.loc[table.index.repeat(40)].to_csv("documents.csv", index=False)
    run(*SENTENCES)


def write_checkpoint():
    """Of two targets, from a stock Trainer."""
    corpora.people(40).to_csv("few-people.csv", index=False)
    data = TableDataModule("few-people.csv", encoder="encoder", cache_dir="cache", **TWO_TARGETS)
    trainer, model = corpora.plain_trainer(), ReinforcedMIL(bag_size=2, epochs=3, members=2)
    trainer.fit(model, data)
    trainer.save_checkpoint("two-targets.ckpt")
    model.predictions(trainer.predict(model, data)).to_csv("two-targets.csv", index=False)


def write_inputs():
    corpora.write_encoder("encoder", width=8)
    posts = corpora.posts(60)
    posts.assign(score=(posts["label"] == "dog") * 3 + 1.5).to_csv("posts.csv", index=False)


def write_run(name, arguments):
    run("fit", *arguments, f"--out=finished/{name}")
    run("explain", f"--run=finished/{name}", "--out=explained")
    shutil.move("explained/evidence.csv", f"finished/{name}")
    shutil.rmtree("explained")


def write_runs():
    points = corpora.points(60, size=6).round(2)
    points.assign(note="a remark of some length").to_csv("points.csv", index=False)
    corpora.streams(80).to_csv("streams.csv", index=False)
    for name, arguments in (RUNS | LATER_RUNS).items():
        write_run(name, arguments)
    for stop, when in INTERRUPTIONS.items():
        interrupt(stop, *when)
    run(*COMPARISON, "--seeds=2")
    run(*STUDY, "--trials=2")
    write_analysis()
    write_monitor()


PARTS = {
    "verdicts": write_verdicts,
    "review": write_review,
    "layers": write_layers,
    "runs": write_runs,
    "judged-state": write_judged_state,
    "export": write_export,
    "sentences": write_sentences,
    "checkpoint": write_checkpoint,
}


def anonymous(entry):
    if entry.name.endswith((".html", ".png", ".svg", ".lock")) or entry.name.endswith("/logs"):
        return None
    entry.mtime, entry.uname, entry.gname = 0, "", ""
    return entry


if __name__ == "__main__":
    archive = Path(__file__).resolve().with_name(f"{sys.argv[1]}.tar.xz")
    torch.set_num_threads(1)
    HOME.mkdir()
    os.chdir(HOME)
    # In fp32, so that any processor gives the same features.
    with mock.patch("lightning_mil.text.encoders.loading.has_fast_bf16", return_value=False):
        write_inputs()
        for part in sys.argv[2:] or PARTS:
            PARTS[part]()
    with tarfile.open(archive, "w:xz") as packed:
        packed.add(HOME, ".", filter=anonymous)
    shutil.rmtree(HOME)
