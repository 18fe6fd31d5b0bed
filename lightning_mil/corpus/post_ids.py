"""The ids of a table's rows, by which a post is found again and an edit is told from a new post."""

from dataclasses import replace

import numpy as np
import pandas as pd

from lightning_mil.corpus.corpus import Corpus
from lightning_mil.tables.cells import Table
from lightning_mil.tables.column_types import BadCell
from lightning_mil.tables.ids import refuse_rounded, without_decimals

LONGEST_ID = 500  # characters


def with_post_ids(corpus: Corpus, table: Table, name: str, takes_edits: bool) -> Corpus:
    """Give each instance its row's ``id``. Of a bag's rows with one id, the last one counts.

    Unless ``takes_edits``, those rows must say the same: the column may be no id at all.
    """
    used, first, row_of = np.unique(
        corpus.instances["position"], return_index=True, return_inverse=True
    )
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
    corpus = replace(corpus, instances=corpus.instances.assign(id=np.array(ids, object)[row_of]))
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
