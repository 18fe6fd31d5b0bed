"""10-fold accuracy on MUSK1, a table of numbers with no text."""

import pandas as pd
from common import options, record

from lightning_mil import compare
from lightning_mil.data import TableDataModule

if __name__ == "__main__":
    given = options(__doc__)
    data = TableDataModule(
        given.data / "classic/musk1.csv", header=False, label="c1", bag="c2", features="c*"
    )
    compare(data, given.work / "musk1", ["majority", "default"], folds=10, seeds=5)
    by_seed = (
        pd.read_csv(given.work / "musk1/results.csv").groupby(["method", "seed"])["accuracy"].mean()
    )
    record("musk1", by_seed.groupby("method").agg(["mean", "std"]).to_dict("index"))
