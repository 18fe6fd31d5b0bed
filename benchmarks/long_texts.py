"""Whole texts against cut ones: ratings of long reviews, and a toxic comment in a long post."""

import json

import numpy as np
import pandas as pd
from accuracy import keep
from common import options, record

import lightning_mil
from lightning_mil.data import TableDataModule
from lightning_mil.tables.files import write_table, write_text
from lightning_mil.tasks import ReinforcedMIL

LONG = 400  # words
N_REVIEWS = 500
N_BAGS, BAG_SIZE, N_TOXIC = 300, 15, 3  # of the people that the alerts learn from
N_WATCHED, N_POSTS = 100, 2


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
    """The share of people alerted, when each of their posts holds a toxic comment."""
    comments = pd.read_parquet(given.data / "toxic/comments.parquet").sample(frac=1, random_state=0)
    comments = comments[comments["comment_text"].str.split().str.len().between(3, LONG)]
    harmless, toxic = (iter(own["comment_text"]) for _, own in comments.groupby("toxic"))
    random = np.random.default_rng(0)
    rows = [
        (bag, next(toxic if bag % 2 and place < N_TOXIC else harmless), bag % 2)
        for bag in range(N_BAGS)
        for place in random.permutation(BAG_SIZE)
    ]
    data = TableDataModule(pd.DataFrame(rows, columns=["bag", "text", "label"]), seed=0)
    lightning_mil.fit(data, run := given.work / "long-posts", ReinforcedMIL(alert={"label": "1"}))

    posts = {"alone": [], "in a long post": [], "the long post without it": []}
    for _ in range(N_WATCHED * N_POSTS):
        remark, parts = next(toxic), []
        while len(" ".join(parts).split()) < LONG:
            parts.append(next(harmless))
        posts["the long post without it"].append(" ".join(parts))
        parts.insert(random.integers(len(parts) + 1), remark)
        posts["alone"].append(remark)
        posts["in a long post"].append(" ".join(parts))
    model, people = lightning_mil.load(run), np.arange(N_WATCHED).repeat(N_POSTS)
    queues = {k: model.monitor(pd.DataFrame({"bag": people, "text": v})) for k, v in posts.items()}
    record("long-posts", {name: queue["alert"].mean() for name, queue in queues.items()})


PARTS = {"reviews": reviews, "hidden-comments": hidden_comments}

if __name__ == "__main__":
    given = options(__doc__, PARTS)
    for part in given.parts:
        PARTS[part](given)
