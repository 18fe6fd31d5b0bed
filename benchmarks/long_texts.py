"""Whole texts against cut ones: ratings of long reviews, and a toxic comment in a long post."""

import json

import numpy as np
import pandas as pd
from accuracy import keep
from common import RESULTS, options

import lightning_mil
from lightning_mil.data import TableDataModule
from lightning_mil.tables.files import write_table, write_text
from lightning_mil.tasks import ReinforcedMIL

LONG = 400  # words
N_REVIEWS = 500
N_BAGS, BAG_SIZE, N_TOXIC = 300, 15, 3  # of the people that the alerts learn from
N_LONG_POSTS, N_WATCHED, N_POSTS = 200, 2000, (2, 15)  # people are drawn from those posts
SEEDS = (2, 3, *range(10, 16))  # settings were tried on the others below 10


def reviews(given):
    """Each review is a bag of one text. The cut model reads its first 256 tokens."""
    table = pd.read_parquet(given.data / "reviews/imdb.parquet").drop_duplicates("text")
    long = table[table["text"].str.split().str.len() > LONG].sample(N_REVIEWS, random_state=0)
    write_table(file := given.work / "long-reviews.parquet", long[["text", "rating"]])
    write_text(cut := given.work / "cut.yaml", json.dumps({"data": {"max_length": 256}}))
    data = TableDataModule(file, label="rating", target="regression")
    methods, out = ["tfidf", str(cut), "default"], given.work / "long-reviews"
    lightning_mil.compare(data, out, methods, folds=5)
    keep("long-reviews", out)


def hidden_comments(given):
    table = pd.DataFrame([{"seed": seed} | shares_alerted(given, seed) for seed in SEEDS]).round(4)
    write_table(RESULTS / "long-posts.csv", table)
    print(table.to_string())


def shares_alerted(given, seed):
    """Of people with a toxic comment in each post, and of harmless ones."""
    comments = pd.read_parquet(given.data / "toxic/comments.parquet")
    comments = comments.sample(frac=1, random_state=seed)
    comments = comments[comments["comment_text"].str.split().str.len().between(3, LONG)]
    harmless, toxic = (iter(own["comment_text"]) for _, own in comments.groupby("toxic"))
    random = np.random.default_rng(0)
    rows = [
        (bag, next(toxic if bag % 2 and place < N_TOXIC else harmless), bag % 2)
        for bag in range(N_BAGS)
        for place in random.permutation(BAG_SIZE)
    ]
    data = TableDataModule(pd.DataFrame(rows, columns=["bag", "text", "label"]), seed=0)
    lightning_mil.fit(
        data, run := given.work / f"long-posts-{seed}", ReinforcedMIL(alert={"label": "1"})
    )

    posts = {"alone": [], "in a long post": [], "the long post without it": []}
    for _ in range(N_LONG_POSTS):
        remark, parts = next(toxic), []
        while len(" ".join(parts).split()) < LONG:
            parts.append(next(harmless))
        posts["the long post without it"].append(" ".join(parts))
        parts.insert(random.integers(len(parts) + 1), remark)
        posts["alone"].append(remark)
        posts["in a long post"].append(" ".join(parts))
    model, rows = lightning_mil.load(run), {"bag": np.arange(len(posts["alone"]))}
    alarm, shares = model.model.only.alarm, {}
    for name, texts in posts.items():
        bags = model.reader.inputs(pd.DataFrame(rows | {"text": texts}), {}).bags
        evidence = model.model.only.text_evidence(bags)
        for n_posts in N_POSTS:
            people = (random.choice(evidence, n_posts, replace=False) for _ in range(N_WATCHED))
            shares[f"{name}, {n_posts}"] = np.mean([alarm.read(each)[1].any() for each in people])
    return shares


PARTS = {"reviews": reviews, "hidden-comments": hidden_comments}

if __name__ == "__main__":
    given = options(__doc__, PARTS)
    for part in given.parts:
        PARTS[part](given)
