"""Whole studies with ``analyze``, and several targets against one. Embed the texts first."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
from common import RESULTS, congress, forum, options, record

from lightning_mil.study.findings import FOUND
from lightning_mil.tables.files import write_table
from lightning_mil.text.encoders.pretrained import MULTILINGUAL_ENCODER

FOUNDATIONS = ("Care", "Fairness", "Loyalty", "Authority", "Purity")
SATISFACTION = [
    *("Extremely dissatisfied", "Slightly dissatisfied", "Undecided"),
    *("Slightly satisfied", "Extremely satisfied"),
]


def labels(numbers, classes=(), **steps):
    return [
        f"--data.label={json.dumps([*numbers, *classes])}",
        f"--data.target={json.dumps(dict.fromkeys(numbers, 'regression'))}",
        *([f"--data.classes={json.dumps(steps)}"] if steps else []),
    ]


def studies(data):
    traits = ["openness", "conscientiousness", "extraversion", "agreeableness", "neuroticism"]
    return {
        "congress": congress(data, "[party, gender, age]"),
        "mfq": ["--config=mfq-all", f"--data.path={data}/mfq/participants.jsonl.gz"],
        "casino": [
            *(
                f"--data.path={data}/casino/turns.parquet",
                f"--data.labels={data}/casino/people.csv",
            ),
            *("--data.group=person", "--data.covariates=[age, gender]", "--model.bag_size=3"),
            *labels(
                ["points_scored", "satisfaction", "extraversion", "agreeableness"],
                ["svo"],
                satisfaction=SATISFACTION,
                svo=["proself", "prosocial"],
            ),
        ],
        "persona": [
            *(
                f"--data.path={data}/persona/chats.parquet",
                f"--data.labels={data}/persona/people.csv",
            ),
            *(
                "--data.bag=person",
                f"--data.encoder={MULTILINGUAL_ENCODER}",
                "--data.max_length=32",
            ),
            *labels(traits, ["gender"], gender=["Male", "Female"]),
        ],
        "forum": [*forum(data), "--data.covariates=n_texts", "--model.bag_size=3"],
    }


def timed(command, arguments, out):
    """The seconds of the whole command, in a new folder."""
    shutil.rmtree(out, ignore_errors=True)
    started = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "lightning_mil", command, *arguments, f"--out={out}"], check=True
    )
    return time.perf_counter() - started


def results_of(out):
    """The study's opening table, with each target's second metric, findings and coverage."""
    table, summary = pd.read_csv(out / "table.csv"), pd.read_csv(out / "summary.csv")
    second = summary[summary["metric"].isin(["pearson_r", "auroc"])].set_index(["method", "target"])
    ours = table["against"].map({"tfidf": "default", "controls": "default+controls"})
    for name, methods in (("second", ours), ("second_baseline", table["against"])):
        table[name] = (
            second["score"].loc[list(zip(methods, table["target"], strict=True))].to_numpy()
        )
    for name, kind in {"words": "word", "themes": "theme", "within": "word"}.items():
        if (out / f"{name}.csv").exists():
            tests = pd.read_csv(out / f"{name}.csv", keep_default_na=False)
            found = tests[kind].where(tests["q"] < FOUND)
            table[name] = table["target"].map(found.groupby(tests["target"]).nunique())
    predicted = pd.read_csv(out / "predictions.csv", dtype={"truth": str, "prediction": str})
    if "low" in predicted:
        own = predicted.dropna(subset="low").query("method == 'default'")
        covered = own["truth"].astype(float).between(own["low"], own["high"])
        table["coverage"] = table["target"].map(covered.groupby(own["target"]).mean())
    return table


def against_separate_runs(arguments, work, seconds):
    """Each foundation alone, beside all five in one model."""
    figures = {"analyze, five": seconds, "fit, five": timed("fit", arguments, work / "fit")}
    alone = {}
    for name in FOUNDATIONS:
        own = [*arguments, f"--data.label={name}"]
        alone[name] = {
            "fit": timed("fit", own, work / "fit"),
            "analyze": timed("analyze", own, work / name),
        }
        alone[name]["r2"] = pd.read_csv(work / name / "table.csv")["model"].item()
    means = pd.DataFrame(alone).mean(axis=1)
    ratios = {
        f"{name}, ratio": figures[f"{name}, five"] / means[name] for name in ("fit", "analyze")
    }
    record("study-separate", figures | ratios | alone)


if __name__ == "__main__":
    given = options(__doc__, parts=list(studies(Path())))
    for name in given.parts:
        arguments, out = studies(given.data)[name], given.work / f"study-{name}"
        seconds = timed("analyze", arguments, out)
        write_table(RESULTS / f"study-{name}.csv", results_of(out).assign(seconds=seconds).round(4))
        if name == "mfq":
            against_separate_runs(arguments, given.work, seconds)
