"""Bags as streams: their posts' ids, their order in time, and a split by time."""

from dataclasses import replace

import numpy as np
import pandas as pd

from lightning_mil.corpus.corpus import Corpus
from lightning_mil.corpus.splits import HELD_OUT_SHARE
from lightning_mil.errors import InputError
from lightning_mil.tables.cells import Table
from lightning_mil.tables.column_types import BadCell, ColumnType
from lightning_mil.tables.deciding import naming_the_row
from lightning_mil.tables.ids import refuse_rounded, without_decimals
from lightning_mil.tables.times import EPOCH_SECONDS, SAME_MOMENT, read_times, time_cells

LONGEST_ID = 500  # characters
FLOAT_DIGITS = 15
FLOAT_ERROR = 0.75e-6  # seconds, of an epoch count that has been through a float


def with_post_ids(corpus: Corpus, table: Table, name: str) -> Corpus:
    """Give each instance its row's ``id``."""
    used, _, row_of = _rows_of(corpus)
    cells = table.names(name)
    ids = [without_decimals(cells[position]) for position in used]
    for position, post_id in zip(used.tolist(), ids, strict=True):
        if not post_id:
            raise table.error(position, f"the text has no id in {name!r}.")
        if len(post_id) > LONGEST_ID:
            raise table.error(position, f"{name!r} has over {LONGEST_ID} characters, the limit.")
    try:
        refuse_rounded(ids)
    except BadCell as bad:
        raise table.error(
            used[ids.index(bad.cell)],
            f"{bad.cell!r} in {name!r} looks as if a spreadsheet has rounded the id. Export the "
            "column again, as text.",
        ) from None
    return replace(corpus, instances=corpus.instances.assign(id=np.array(ids, object)[row_of]))


def without_replaced(corpus: Corpus, table: Table, name: str, takes_edits: bool) -> Corpus:
    """Of a bag's rows with one id, the last one counts.

    Unless ``takes_edits``, those rows must say the same: the column may be no id at all.
    """
    used, first, row_of = _rows_of(corpus)
    ids = corpus.instances["id"].to_numpy(object)[first]
    rows = pd.DataFrame({"bag": corpus.owners[first], "id": ids})
    is_replaced = rows.duplicated(keep="last").to_numpy()
    if not is_replaced.any():
        return corpus
    contents = np.zeros(len(used), np.int64)
    np.add.at(contents, row_of, corpus.short_keys)
    is_edit = (rows.duplicated() & ~rows.assign(content=contents).duplicated()).to_numpy()
    if is_edit.any() and not takes_edits:
        place = int(is_edit.argmax())
        raise table.error(
            used[place],
            f"an earlier row of this bag has the id {ids[place][:40]!r} in {name!r} too, with "
            "another text. Keep one of them, or name another column in --data.id.",
        )
    corpus.notes["rows replaced by a later one with their id"] = int(is_replaced.sum())
    return corpus.with_instances(np.flatnonzero(~is_replaced[row_of]))


def _rows_of(corpus: Corpus) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The positions of the table's rows, the first instance of each, and each instance's row."""
    return np.unique(corpus.instances["position"], return_index=True, return_inverse=True)


def in_time_order(corpus: Corpus, table: Table, name: str, column: ColumnType) -> Corpus:
    """The file's order decides nothing: rows of one time follow a hash of what they say.

    A row that repeats another's bag, time and texts counts once, unless their ids differ.
    """
    used, first, row_of = _rows_of(corpus)
    typed = np.array(time_cells(table, name), dtype=object)[used]
    with naming_the_row(name, [table], time_cells, used):
        times = read_times(typed.tolist(), column)
    within = np.arange(len(row_of)) - first[row_of]  # a row may hold several texts
    keys = np.zeros(len(used), np.int64)
    np.add.at(keys, row_of, corpus.short_keys)
    instances = corpus.instances.assign(
        time=times[row_of],
        timestamp=typed[row_of],
        tie_breaker=keys[row_of] // 2 + within,
    )
    places = instances.filter(["time", "tie_breaker", "id"]).assign(bag=corpus.owners)
    kept_places = _without_repeats(places, instances["timestamp"].str.len())
    order = ["bag", *places.columns[:-1]]
    if all(len(cell) > FLOAT_DIGITS and cell.isdecimal() for cell in typed):
        # Long ids that are close together become one float.
        kept_places["digits"] = instances["timestamp"].str.zfill(2 * FLOAT_DIGITS)
        order.insert(2, "digits")
    kept = kept_places.sort_values(order).index.to_numpy()
    corpus.notes["texts that were given twice, counted once"] = len(places) - len(kept)
    return replace(corpus, instances=instances).with_instances(kept)


def _without_repeats(places: pd.DataFrame, lengths: pd.Series) -> pd.DataFrame:
    """In another unit, a time has another length as typed, and is rounded in another way."""
    same_post = [name for name in places if name != "time"]
    places = places.sort_values([*same_post, "time"])
    lengths, gaps = lengths[places.index], places["time"].diff()
    is_rounding = gaps < np.where(lengths.diff() == 0, FLOAT_ERROR, SAME_MOMENT)
    is_same_time = (gaps == 0) | (is_rounding & (places["time"] >= EPOCH_SECONDS[0]))
    is_repeat = places.duplicated(same_post) & is_same_time
    return places.loc[lengths.groupby((~is_repeat).cumsum()).idxmin()]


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
