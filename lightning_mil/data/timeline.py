"""Bags as streams: their texts in the order of time, and a split by time."""

from dataclasses import replace

import numpy as np
import pandas as pd

from lightning_mil.data.corpus import Corpus
from lightning_mil.data.deciding import naming_the_row
from lightning_mil.data.splits import HELD_OUT_SHARE
from lightning_mil.errors import InputError
from lightning_mil.io.cells import Table
from lightning_mil.io.column_types import ColumnType
from lightning_mil.io.times import read_times, time_cells


def in_time_order(corpus: Corpus, table: Table, name: str, column: ColumnType) -> Corpus:
    """The file's order decides nothing: rows of one time follow a hash of what they say.

    A row that repeats another's bag, time and texts counts once, unless their ids differ.
    """
    used, first, row_of = np.unique(corpus.instances["at"], return_index=True, return_inverse=True)
    typed = np.array(time_cells(table, name), dtype=object)[used]
    with naming_the_row(name, [table], time_cells, used):
        times = read_times(typed.tolist(), column)
    within = np.arange(len(row_of)) - first[row_of]  # a row may hold several texts
    keys = np.zeros(len(used), np.int64)
    np.add.at(keys, row_of, corpus.short_keys)
    instances = corpus.instances.assign(
        time=times[row_of],
        when=typed[row_of],
        tie=keys[row_of] // 2 + within,
    )
    places = instances.filter(["time", "tie", "id"]).assign(bag=corpus.owners)
    kept = places.drop_duplicates().sort_values(["bag", *places.columns[:-1]]).index.to_numpy()
    corpus.notes["texts that were given twice, counted once"] = len(places) - len(kept)
    return replace(corpus, instances=instances).with_instances(kept)


def split_by_time(corpus: Corpus) -> Corpus:
    """The groups that began last are tested, and those before them validate."""
    if "time" not in corpus.instances or "split" in corpus.bags:
        raise InputError("--data.split_by_time needs --data.time, and no other split.")
    began = pd.Series(corpus.instances["time"].to_numpy()[corpus.offsets[:-1]])
    groups = began.groupby(corpus.bags["group"]).min()
    held_out = max(round(len(groups) * HELD_OUT_SHARE), 1)
    ahead = groups.rank(method="min", ascending=False)  # groups that began together stay so
    splits = np.select([ahead <= held_out, ahead <= 2 * held_out], ["test", "val"], "train")
    if "train" not in splits:
        raise InputError("Nearly all bags begin at the same time, so they cannot be split by it.")
    split = corpus.bags["group"].map(pd.Series(splits, groups.index))
    return replace(corpus, bags=corpus.bags.assign(split=split))
