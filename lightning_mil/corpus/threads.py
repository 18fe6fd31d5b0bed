"""What each text answers. It is shown beside the text, and no model reads it."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from lightning_mil.corpus.assembly import Columns
from lightning_mil.corpus.corpus import Corpus
from lightning_mil.errors import InputError
from lightning_mil.tables.cells import NO_NUMBER, Table
from lightning_mil.tables.ids import without_decimals
from lightning_mil.tables.notices import shorten
from lightning_mil.verdicts.finding import TextIndex, content_of

DEPTH, LONGEST = 2, 1000  # texts; characters of each
LIKE_AN_ID = re.compile(r"[\w:.-]*\d[\w:.-]*", re.ASCII)
REDDITS_PREFIX = re.compile(r"^t\d_")


def with_threads(
    corpus: Corpus, table: Table, columns: Columns, is_whole: bool, is_erased: np.ndarray
) -> Corpus:
    """Unless the table ``is_whole``, all the texts that it answers may lie in another.

    No thread quotes the words of a bag that ``is_erased``.
    """
    index = TextIndex(corpus)
    places_of_erased = np.flatnonzero(is_erased[index.owners]).tolist()
    erased = {content_of(shorten(index.text(place), LONGEST)) for place in places_of_erased}

    def cells_of(name: str | None) -> list[str]:
        cells = table.names(name) if name else [""] * len(table.rows)
        return [without_decimals(cells[position]) for position in index.positions]

    threads = cells_of(columns.thread)
    parents = ["" if cell.lower() in NO_NUMBER else cell for cell in cells_of(columns.parent)]
    named = set(parents) - {""}
    are_ids = 2 * sum(bool(LIKE_AN_ID.fullmatch(cell)) for cell in named) > len(named)
    answered = np.full(len(threads), -1)
    if are_ids or (index.has_ids and 2 * len(named & set(index.ids)) > len(named)):
        answered, parents = _by_id(index, threads, parents, is_whole), [""] * len(parents)
    elif not columns.parent:
        times = corpus.instances.get("time", corpus.instances["position"])
        order = np.lexsort((index.positions, times.to_numpy()[index.offsets[:-1]]))
        before = pd.Series(order).groupby(np.array(threads, object)[order]).shift(fill_value=-1)
        answered[order] = before
        answered[np.array(threads, object) == ""] = -1
    contexts, texts = np.empty(len(threads), object), dict[int, str]()
    for place, parent in enumerate(parents):
        context, earlier = [shorten(parent, LONGEST)] * bool(parent), answered[place]
        while earlier not in (-1, place) and len(context) < DEPTH:
            context.append(texts.setdefault(earlier, shorten(index.text(earlier), LONGEST)))
            earlier = answered[earlier]
        kept = (text for text in context[::-1] if not (erased and content_of(text) in erased))
        contexts[place] = tuple(kept)
    instances = corpus.instances.assign(thread=contexts.repeat(np.diff(index.offsets)))
    return replace(corpus, instances=instances)


def _by_id(index: TextIndex, threads: list[str], parents: list[str], is_whole: bool) -> np.ndarray:
    """The place of each text's parent, or -1."""
    if not index.has_ids:
        if not is_whole:
            return np.full(len(parents), -1)
        raise InputError("--data.parent holds ids. Name the column of those with --data.id.")
    ids, parents = (
        [REDDITS_PREFIX.sub("", cell) for cell in each] for each in (index.ids, parents)
    )
    places = pd.MultiIndex.from_arrays([threads, ids])
    if not places.is_unique:
        raise InputError(
            f"Several texts have the id {places[places.duplicated()][0][1][:40]!r}, so "
            "--data.parent cannot name one. Give their conversations in --data.thread."
        )
    answered = places.get_indexer(pd.MultiIndex.from_arrays([threads, parents]))
    if is_whole and (answered < 0).all():
        raise InputError("No id in the column of --data.parent is one of --data.id.")
    return np.asarray(answered)
