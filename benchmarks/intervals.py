"""How often the 95% intervals hold the true value, and how wide they are, in simulated studies."""

import sys
from itertools import product
from pathlib import Path

import pandas as pd
from common import RESULTS

from lightning_mil.evaluation import bootstrap
from lightning_mil.tables.files import write_table

sys.path.append(str(Path(__file__).parents[1]))
from tests.evaluation.worlds import LEARNABLE, WORLDS, fixed_models, pooled_folds

SEED = 100  # not that of the tests
REPEATS, REPEATS_OF_NUMBERS = 300, 600  # numbers cost less
SIZES = [(10, "one bag"), (10, "diary"), (20, "alike bags"), (40, "one bag"), (40, "alike bags")]
SIZES += [(150, "one bag")]
LONG = [("good", (40, "trait")), ("rare class", (40, "diary")), ("good number", (40, "trait"))]
LONG += [("skewed number", (40, "trait")), ("weak number", (40, "long diary"))]
LONG += [("weak number", (100, "diary")), ("number, no signal", (40, "long diary"))]
POOLED_SIZES = [(40, "alike bags"), (150, "one bag")]

if __name__ == "__main__":
    bootstrap.RESAMPLES = bootstrap.RESAMPLES_AT_ONCE = 250  # for time
    studies = [(fixed_models, *own) for own in (*product(WORLDS, SIZES), *LONG)]
    studies += [(pooled_folds, *own) for own in product(LEARNABLE, POOLED_SIZES)]
    rows = []
    for simulate, world, (people, design) in studies:
        repeats = REPEATS_OF_NUMBERS if "number" in world else REPEATS
        about = {"pooled": simulate is pooled_folds, "world": world, "people": people}
        for metric, own in simulate(world, people, design, repeats, SEED).items():
            rows.append(about | {"design": design, "metric": metric} | own)
            print(*rows[-1].values(), sep="\t", flush=True)
    write_table(RESULTS / "intervals.csv", pd.DataFrame(rows).round(3))
