"""How many of 40 studies of CaSiNo have any finding once its labels are shuffled, in each family.

Each shuffle moves both partners' labels to another dialogue, so partners' labels still go together.
The planned measures are 50 lists of 10 random words, from the 1,000 commonest.
"""

from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
from common import RESULTS, options
from study import SATISFACTION

from lightning_mil.data import TableDataModule
from lightning_mil.study.comparisons import compare
from lightning_mil.study.findings import FOUND, by_bag, open_search, planned_tests
from lightning_mil.study.sampling import Sampling
from lightning_mil.study.themes import find_themes
from lightning_mil.tables.files import write_table
from lightning_mil.text.terms.tfidf import counted
from lightning_mil.text.terms.words import TermCounts

STUDIES = 40


def word_lists(bags, random):
    counts = counted(TermCounts, bags.texts)
    totals = by_bag(bags, counts.matrix[:, : len(counts.words)])
    common = np.argsort(-totals.sum(0))[:1000]
    lists = {f"list {n}": totals[:, random.choice(common, 10)].sum(1) for n in range(50)}
    return pd.DataFrame(lists).div(totals.sum(1), axis=0)


if __name__ == "__main__":
    folder, random = options(__doc__).data / "casino", np.random.default_rng(0)
    data = TableDataModule(
        str(folder / "turns.parquet"),
        labels=str(folder / "people.csv"),
        label="satisfaction",
        target="regression",
        classes=SATISFACTION,
        group=["person", "dialogue"],
        overlap="drop",
        covariates=["age", "gender"],
    )
    bags, targets, sampling = (
        data.embed(),
        data.split.targets,
        Sampling.from_corpus(data.split.corpus),
    )
    themes, measures = find_themes(bags, 0, hide_text=True), word_lists(bags, random)
    weights = random.lognormal(0, 0.7, len(bags))[sampling.person_numbers]
    designs = {
        "plain": replace(sampling, clusters={}),
        "weighted, with clusters": replace(sampling, weights=weights),
    }
    pairs, alarms = np.argsort(sampling.clusters["dialogue"]).reshape(-1, 2), Counter()
    for seed in range(STUDIES):
        truth = np.empty(len(bags))
        truth[pairs] = bags.targets[np.random.default_rng(seed).permutation(pairs)]
        (known,) = targets.labelled(replace(bags, targets=truth))
        for name, design in designs.items():
            for level in ("between", "within"):
                comparisons = [compare(targets.only, known, design, level)]
                families = {
                    "open": pd.concat(open_search(comparisons, themes)),
                    "planned": planned_tests(comparisons, measures),
                }
                for family, tests in families.items():
                    alarms[name, f"{family}_{level}"] += int((tests["q"] < FOUND).any())
    table = pd.Series(alarms).unstack().rename_axis("design").reset_index().assign(studies=STUDIES)
    print(table.to_string())
    write_table(RESULTS / "false-findings.csv", table)
