"""One model from the eight reviewers of ConvAbuse, beside one from their majority's labels."""

import numpy as np
import pandas as pd
from common import RESULTS, options
from pytorch_lightning import Trainer
from sklearn.metrics import average_precision_score, roc_auc_score

from lightning_mil.data import TableDataModule
from lightning_mil.tables.files import write_table
from lightning_mil.tasks import ReinforcedMIL
from lightning_mil.verdicts.agreement import Agreement

CODEBOOK = {"abusive": "An abusive, insulting or harassing message"}
SEEDS, TESTED_SHARE, SIZES = range(5), 1 / 3, (400, None)
QUIET = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}


def majority_of(verdicts):
    """A tie is left out."""
    shares = verdicts.groupby("id")["abusive"].mean()
    return (shares[shares != 0.5] > 0.5).astype(int)


def scores(turns, verdicts, seed):
    random, people = np.random.default_rng(seed), turns["bag"].unique()
    is_tested = turns["bag"].isin(random.choice(people, round(TESTED_SHARE * len(people)), False))
    train, test = turns[~is_tested], turns[is_tested]
    truth = test["id"].map(majority_of(verdicts))
    of_people = truth.groupby(test["bag"]).max().dropna()
    for size in SIZES:
        given = verdicts[verdicts["id"].isin(random.permutation(train["id"])[:size])]
        tables = {"every reviewer": given, "the majority": majority_of(given).reset_index()}
        for source, table in tables.items():
            data = TableDataModule(train, id="id", verdicts=table)
            Trainer(devices=1, **QUIET).fit(task := ReinforcedMIL(description=CODEBOOK), data)
            model, known = task.predictor(), test[truth.notna()]
            flags = model.predictions(test).set_index("bag")["p_1"][of_people.index]
            of_texts = model.predictions(known.assign(bag=known["id"]))["p_1"]
            yield {"seed": seed, "texts": size or len(train), "from": source} | {
                "all": size is None,
                "people": roc_auc_score(of_people, flags),
                "auroc": roc_auc_score(truth.dropna(), of_texts),
                "average_precision": average_precision_score(truth.dropna(), of_texts),
            }


if __name__ == "__main__":
    folder = options(__doc__).data / "abuse"
    turns, verdicts = (
        pd.read_parquet(folder / "turns.parquet"),
        pd.read_csv(folder / "verdicts.csv"),
    )
    data = TableDataModule(turns, id="id", verdicts=verdicts)
    given = ReinforcedMIL(description=CODEBOOK).with_optional_labels(data).given_verdicts
    write_table(RESULTS / "reviewers-agreement.csv", Agreement(given).table().round(4))
    rows = [row for seed in SEEDS for row in scores(turns, verdicts, seed)]
    write_table(RESULTS / "reviewers.csv", pd.DataFrame(rows).round(4))
