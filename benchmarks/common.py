"""What the benchmarks share: where the data is, and how results are kept."""

import argparse
import json
from pathlib import Path

import pandas as pd

from lightning_mil.console import quieten
from lightning_mil.tables.files import write_json, write_table
from lightning_mil.text.encoders.pretrained import MULTILINGUAL_ENCODER

RESULTS = Path(__file__).parent / "results"


def options(description, parts=()):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True, help="The folder of public data sets.")
    parser.add_argument("--work", type=Path, default=Path("runs/benchmarks"), help="For runs.")
    if parts:
        parser.add_argument("parts", nargs="*", default=list(parts), help=" ".join(parts))
    quieten()
    return parser.parse_args()


def toxic(data, recipe="toxic5"):
    return ["--config", recipe, f"--data.path={data}/toxic/comments.parquet"]


def congress(data, label):
    path, ages = data / "congress/hein-layout", data / "congress/data_aging_congress.csv.gz"
    return [
        "--config=congress",
        f"--data.path={path}",
        f"--data.ages={ages}",
        f"--data.label={label}",
    ]


def mfq(data):
    labels = ["--data.label=[Loyalty, Authority, Purity]"]  # the other two have next to no signal
    return ["--config=mfq-all", f"--data.path={data}/mfq/participants.jsonl.gz", *labels]


def _by_gender(people, file):
    """Labels of men and women."""
    write_table(file, people[people["gender"].str.lower().isin(["male", "female"])])
    return [f"--data.labels={file}", "--data.label=gender"]


def casino(data, work):
    labels = _by_gender(pd.read_csv(data / "casino/people.csv"), work / "casino.csv")
    return [f"--data.path={data}/casino/turns.parquet", *labels, "--data.group=person"]


def persona(data, work):
    labels = _by_gender(pd.read_csv(data / "persona/people.csv"), work / "persona.csv")
    encoder = f"--data.encoder={MULTILINGUAL_ENCODER}"
    texts = [f"--data.path={data}/persona/chats.parquet", "--data.bag=person"]
    return [*texts, *labels, encoder, "--data.max_length=32", "--data.max_texts=100"]


def forum(data):
    return [f"--data.path={data}/forum/sentences.parquet", "--data.bag=user"]


def record(name, figures):
    """Keep and print one benchmark's figures."""
    rounded = json.loads(json.dumps(figures), parse_float=lambda text: round(float(text), 4))
    write_json(RESULTS / f"{name}.json", rounded)
    print(json.dumps({name: rounded}, indent=2))
