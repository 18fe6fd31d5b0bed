"""Bags with rare witnesses. Every seed draws from one pool of texts, so one cache serves all."""

import numpy as np
import pandas as pd

from lightning_mil.tables.files import write_table

SHORTEST, LONGEST = 20, 120  # characters
N_HARMLESS, N_TOXIC = 40_000, 3_000
SHARES = {"train": 0.6, "val": 1 / 15, "test": 1 / 3}  # of the people, and of each pool
# Name: (witnesses in a positive bag, texts in a bag, people).
RARE_TASKS = {
    "2in100": (2, 100, 300),
    "3in40": (3, 40, 360),
    "5in1000": (5, 1000, 300),
    "strategy": (2, 40, 240),
}
STRATEGY = "elicit_pref"


def _distinct(table, column):
    """Without texts that differ from an earlier one only in case, digits, spaces or marks."""
    letters = table[column].str.lower().str.replace("[^a-z]", "", regex=True)
    return table[~letters.duplicated() & (letters != "")]


def toxic_pools(data):
    """The ordinary texts, and the witnesses."""
    comments = pd.read_parquet(data / "toxic/comments.parquet")
    short = comments[comments["comment_text"].str.strip().str.len().between(SHORTEST, LONGEST)]
    short = _distinct(short, "comment_text")
    harmless, toxic = (rows["comment_text"].to_numpy(object) for _, rows in short.groupby("toxic"))
    return harmless[:N_HARMLESS], toxic[:N_TOXIC]


def strategy_pools(data):
    turns = _distinct(pd.read_parquet(data / "casino/strategies.parquet"), "text")
    return tuple(rows["text"].to_numpy(object) for _, rows in turns.groupby(STRATEGY))


def _deal(pool, counts, rng):
    """A hand for each count. A text serves again only when the whole pool has been dealt."""
    deck = pool[:0]
    for count in counts:
        if len(deck) < count:
            deck = rng.permutation(pool)
        yield deck[:count]
        deck = deck[count:]


def rare_bags(pools, n_witnesses, size, n_people, seed):
    """A table of bag, text, label, witness and split. No text is on two sides of the split."""
    rng = np.random.default_rng(seed)
    edges = np.cumsum(list(SHARES.values()))[:-1]
    ordinary, telling = (
        np.split(rng.permutation(pool), (edges * len(pool)).astype(int)) for pool in pools
    )
    bags = []
    for (split, share), others, witnesses in zip(SHARES.items(), ordinary, telling, strict=True):
        labels = np.arange(round(share * n_people)) % 2
        hidden = _deal(witnesses, n_witnesses * labels, rng)
        rest = _deal(others, size - n_witnesses * labels, rng)
        for label, found, filler in zip(labels, hidden, rest, strict=True):
            order = rng.permutation(size)
            texts = {"text": np.append(found, filler)[order], "witness": (order < len(found)) * 1}
            bags.append(pd.DataFrame({"bag": len(bags), "label": label, "split": split} | texts))
    return pd.concat(bags, ignore_index=True)


def rare_task(name, seed, data, work):
    """Write its table, and give the arguments that read it."""
    is_toxic = name != "strategy"
    pools = toxic_pools(data) if is_toxic else strategy_pools(data)
    write_table(file := work / f"{name}-{seed}.parquet", rare_bags(pools, *RARE_TASKS[name], seed))
    arguments = [f"--data.path={file}", "--data.split_column=split", "--data.witness=witness"]
    return arguments + ["--data.max_length=96"] * is_toxic
