"""Contexts that are mixed from IMDb reviews so that their true order is known, and the similarity
term with few labelled reviews."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from common import RESULTS, options, record
from scipy import stats

from lightning_mil.console import without_epochs
from lightning_mil.corpus.embedding import bags_for
from lightning_mil.data import TableDataModule
from lightning_mil.evidence.contexts import score_contexts
from lightning_mil.recipes.recipe import Recipe
from lightning_mil.reports.figures import drawing, save
from lightning_mil.runs.training import Training
from lightning_mil.tables.files import write_table
from lightning_mil.tasks import InstanceTransfer

PHRASE, POOL, LONGEST = "acting", 220, 900
SHARES = np.linspace(0.1, 0.9, 8)  # of the reviews with the phrase, those that are positive
MENTIONING = 0.3
READING = {"sentences": True, "max_length": 64}


def trained(reviews, seed=0, **settings):
    data = TableDataModule(reviews[["text", "label"]], seed=seed, **READING)
    with tempfile.TemporaryDirectory() as folder, without_epochs():
        task = Training(Recipe(data, InstanceTransfer(**settings)), Path(folder), False).run().task
    return task.model, data.embedding


def mixed(pools, sizes, shares, random):
    """The reviews without the phrase lean the other way, and outweigh those with it."""
    chosen = []
    for size, share in zip(sizes, shares, strict=True):
        n_with = round(MENTIONING * size)
        for mentions, n, positive in ((True, n_with, share), (False, size - n_with, 1 - share)):
            labels = np.bincount(random.random(n) < positive, minlength=2)
            chosen += [random.choice(pools[mentions, k], labels[k], replace=False) for k in (0, 1)]
    return np.concatenate(chosen), np.arange(len(shares)).repeat(sizes).astype(str).astype(object)


def contexts(train, test):
    """A review may serve in several contexts. The model has seen none of them."""
    model, embedding = trained(train)
    mentions = test["text"].str.contains(rf"(?i)\b{PHRASE}\b")
    test = test.assign(mentions=mentions).groupby(["mentions", "label"]).head(POOL)
    corpus = TableDataModule(test[["text", "label"]], **READING).corpus
    bags = bags_for(model.schema, embedding.loaded, corpus, embedding.cache_dir, corpus.labels)
    pools, random, figures = (
        test.groupby(["mentions", "label"]).indices,
        np.random.default_rng(1),
        {},
    )
    cases = {
        "300 reviews": ([300] * 8, SHARES, 10),
        "30 reviews": ([30] * 8, SHARES, 10),
        "30, all alike": ([30] * 8, [0.5] * 8, 150),
        "10 to 100, all alike": ([10, 15, 20, 30, 50, 100], [0.5] * 6, 60),
    }
    for name, (sizes, shares, draws) in cases.items():
        rows = []
        for _ in range(draws):
            chosen, names = mixed(pools, sizes, shares, random)
            table = score_contexts(model, embedding.loaded, bags.subset(chosen), names, [PHRASE])
            table = table.set_index("context").sort_index()
            table["overall"] = pd.Series(bags.targets[chosen]).groupby(names).mean()
            has_rank = table["rank"].notna()
            rows.append({"unranked": 1 - has_rank.mean(), "any ranked": float(has_rank.any())})
            if len(set(shares)) > 1:
                true_ranks = stats.rankdata(-shares)
                holds = (table["best_rank"] <= true_ranks) & (true_ranks <= table["worst_rank"])
                rows[-1] |= {"true rank in range": holds.mean()}
                for key in ("score", "phrase_score", "overall"):
                    rows[-1][f"spearman of {key}"] = stats.spearmanr(table[key], shares).statistic
        figures[name] = pd.DataFrame(rows).agg(["mean", "std"]).to_dict()
    record("contexts", figures)


def similarity(train, sentences):
    """``alpha`` weighs the labels against the term, so a lower one gives the term more say."""
    rows, ways = [], {"no term": {"similarity": False}, "alpha 10": {}, "alpha 0.3": {"alpha": 0.3}}
    for size in (20, 100, 500):
        for seed in range(5):
            reviews = train.groupby("label").sample(size // 2, random_state=seed)
            for name, settings in ways.items():
                model, embedding = trained(reviews, seed, **settings)
                bags = bags_for(
                    model.schema, embedding.loaded, sentences, embedding.cache_dir, sentences.labels
                )
                right = model.read(bags).outputs[0].argmax(1).numpy() == bags.targets
                rows.append({"reviews": size, "term": name, "sentences": right.mean()})
    table = pd.DataFrame(rows).groupby(["term", "reviews"])["sentences"].agg(["mean", "std"])
    write_table(RESULTS / "similarity.csv", table.reset_index().round(4))
    with drawing("Labelled reviews", "Sentences that are right") as axes:
        for shift, name in enumerate(ways, -1):
            own = table.loc[name]
            axes.errorbar(own.index * 1.06**shift, own["mean"], own["std"], marker="o", label=name)
        axes.set_xscale("log")
        axes.set_xticks(own.index, map(str, own.index))
        axes.minorticks_off()
        axes.legend()
    save(axes, RESULTS / "similarity.png")


if __name__ == "__main__":
    given = options(__doc__, ["contexts", "similarity"])
    reviews = pd.read_parquet(given.data / "reviews/imdb.parquet").sample(frac=1, random_state=0)
    short = reviews[reviews["text"].str.len() < LONGEST].drop_duplicates("text")  # for time
    test, train = (own for _, own in short.groupby("split"))
    if "contexts" in given.parts:
        contexts(train[:600], test)
    if "similarity" in given.parts:
        labelled = given.data / "reviews/imdb_labelled.txt"
        similarity(
            train[:1500], TableDataModule(labelled, text="c1", label="c2", header=False).corpus
        )
