"""What the benchmarks share: where the data is, and how results are kept."""

import argparse
import json
from pathlib import Path

from lightning_mil.experiments.console import quieten
from lightning_mil.files import write_json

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


def record(name, figures):
    """Keep and print one benchmark's figures."""
    rounded = json.loads(json.dumps(figures), parse_float=lambda text: round(float(text), 4))
    write_json(RESULTS / f"{name}.json", rounded)
    print(json.dumps({name: rounded}, indent=2))
