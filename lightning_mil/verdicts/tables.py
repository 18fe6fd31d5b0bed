"""The table that ``suggest`` and ``review`` write, and its way back from a spreadsheet."""

import re
import unicodedata
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lightning_mil.corpus.corpus import Corpus
from lightning_mil.tables.cells import Table, as_number, as_text
from lightning_mil.tables.ids import id_key
from lightning_mil.tables.labels import label_key
from lightning_mil.tables.readers import read_table
from lightning_mil.verdicts.answers import CODES, NO_VERDICT, SKIP

COLUMNS = ("id", "bag", "text", "score", "verdict", "chance", "round")
LETTERS_TO_COMPARE = 40


class FilledRow(NamedTuple):
    place: int  # in its own table
    position: int  # of the row that it speaks of, in the table of texts
    verdict: str
    chance: float
    round: int


def ids_of(corpus: Corpus, places: np.ndarray | slice = slice(None)) -> np.ndarray:
    """For each of these instances, its row's own id, or else the row's number."""
    instances = corpus.instances.iloc[places]
    if "id" in instances:
        return np.asarray(instances["id"].to_numpy(object))
    rows = instances["row"].astype(str)
    return np.asarray((instances["file"] + ":" + rows if "file" in instances else rows), object)


def whole_text(corpus: Corpus, instances: np.ndarray) -> str:
    """That of one row, whose instances may be its sentences."""
    return " ".join(corpus.texts.take(instances).to_pylist()) if corpus.texts else ""


def as_sources(given: Any) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def with_verdict_tables(corpus: Corpus, sources: Any) -> Corpus:
    """The corpus, with these tables' verdicts beside those of its own column."""
    instances = corpus.instances
    cells = instances["verdict"] if "verdict" in instances else pd.Series("", instances.index)
    of_rows = cells.groupby(instances["position"]).first()
    known = {
        position: cell
        for position, cell in of_rows.items()
        if cell and label_key(cell) not in NO_VERDICT
    }
    filled: dict[int, FilledRow] = {}
    for source in as_sources(sources):
        for row in filled_rows(corpus, table := read_table(source, ("id", "verdict"))):
            earlier = known.get(row.position, SKIP)
            if meaning(earlier) == meaning(SKIP) or meaning(earlier) == meaning(row.verdict):
                known[row.position] = row.verdict
                filled[row.position] = max(
                    row, filled.get(row.position, row), key=lambda each: each.chance
                )
            elif meaning(row.verdict) != meaning(SKIP):
                cause = f"the verdict is {row.verdict!r} here and {earlier!r} elsewhere"
                raise table.error(row.place, f"{cause}. Keep one of them.")
    position = instances["position"]
    columns = {
        "verdict": position.map(known).fillna("").astype(object),
        "chance": position.map({key: row.chance for key, row in filled.items()}).fillna(0.0),
        "round": position.map({key: row.round for key, row in filled.items()})
        .fillna(-1)
        .astype(int),
    }
    return replace(corpus, instances=instances.assign(**columns))


def meaning(verdict: str) -> int | str:
    """What all spellings of a verdict share."""
    return CODES.get(key := label_key(verdict), key)


def filled_rows(corpus: Corpus, table: Table) -> list[FilledRow]:
    """Those with a verdict. One that does not suit the corpus is refused."""
    verdicts, ids, n_rows = table.names("verdict"), table.names("id"), len(table.rows)
    bags, texts, chances, rounds = (
        [*map(as_text, table.cells(name))] if table.find(name) else [""] * n_rows
        for name in ("bag", "text", "chance", "round")
    )
    places = [n for n, cell in enumerate(verdicts) if label_key(cell) not in NO_VERDICT]
    row_ids, owners, positions = (
        ids_of(corpus),
        corpus.owners,
        corpus.instances["position"].to_numpy(),
    )
    keys, bag_ids = pd.Series([*map(_key, row_ids)]), corpus.bags["bag"].to_numpy(object)
    keys = keys[keys.isin({_key(ids[place]) for place in places})]
    candidates, classes = keys.groupby(keys).groups, set(map(label_key, set(corpus.bags["label"])))
    rows = []
    for place in places:
        if label_key(verdicts[place]) not in {*CODES, *classes}:
            cause = (
                f"the verdict {verdicts[place][:40]!r} is neither 1 or 0, yes or no, nor {SKIP}."
            )
            raise table.error(place, cause)
        found = np.asarray(candidates.get(_key(ids[place]), []), int)
        if len(set(positions[found])) > 1:  # ids need differ only within a bag
            found = found[_are_named(bag_ids[owners[found]], bags[place])]
            found = found[_are_named(row_ids[found], ids[place])]
        if len(set(positions[found])) != 1:
            cause = "several texts have" if len(found) else "no text has"
            raise table.error(place, f"{cause} the id {ids[place][:40]!r}. {_ADVICE}")
        if not _is_same_text(texts[place], whole_text(corpus, found)):
            cause = f"the table's text with the id {ids[place][:40]!r} is not this one."
            raise table.error(place, f"{cause} {_ADVICE}")
        chance, round_ = as_number(chances[place] or "0"), as_number(rounds[place] or "-1")
        if chance is None or round_ is None or not 0 <= chance <= 1 or (chance and round_ < 0):
            raise table.error(place, "chance and round must stay as suggest wrote them.")
        rows.append(
            FilledRow(place, int(positions[found[0]]), verdicts[place], chance, int(round_))
        )
    return rows


_ADVICE = (
    "Give the table and the options that it was suggested from. Without --data.id, an id is a "
    "row's number, so new rows must go at the end."
)


def _key(cell: str) -> str:
    """A spreadsheet may drop leading zeros, or keep the apostrophe that made a cell text."""
    return id_key(cell.removeprefix("'"))


def _are_named(names: np.ndarray, name: str) -> np.ndarray:
    """Exactly or, failing that, in another spelling. No name rules out none."""
    is_named = (names == name) | (name == "")
    return np.asarray(is_named if is_named.any() else [_key(n) == _key(name) for n in names], bool)


def _is_same_text(saved: str, present: str) -> bool:
    """By the first ASCII letters, which outlast any encoding. A cell may have become a date."""
    starts = (unicodedata.normalize("NFC", text[:2000]).lower() for text in (saved, present))
    first, second = (re.sub("[^a-z]", "", start) for start in starts)
    is_lost = len(saved) < 12 and (saved[:1] == "#" or any(map(str.isdigit, saved)))
    most = LETTERS_TO_COMPARE
    return is_lost or not first or not second or first[:most] == second[:most]
