"""Reading a dictionary that is a table: a weighted lexicon, or LIWC's ``.dicx``."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from lightning_mil.errors import InputError
from lightning_mil.study.matching import Dictionary, Entry
from lightning_mil.tables.cells import Table, as_number, fold_name
from lightning_mil.tables.decoding import decode, format_of
from lightning_mil.tables.delimited import read_delimited
from lightning_mil.tables.labels import label_key
from lightning_mil.tables.notices import listed, notice
from lightning_mil.tables.readers import read_table

TERM = ("dicterm", "term", "word", "phrase", "token", "ngram", "feat", "entry")
CATEGORY = ("category", "emotion", "sentiment", "class", "label", "topic", "affectdimension")
WEIGHT = ("weight", "score", "value", "association", "intensity", "emotion-intensity-score")
ROW_NAMES = ("id", "", "unnamed: 0")
REMARKS = ("note", "notes", "comment", "comments", "example", "description", "source", "pos")
INTERCEPT = "_intercept"
TEXT_FORMATS = (".txt", ".tsv", ".csv", ".dicx", "")
FLAGS = {"x": 1.0, "true": 1.0, "false": 0.0}
CONTEXT = r"\((\w[\w'* ]*)\)"
IN_CONTEXT = re.compile(rf"(?:{CONTEXT} +)?(.*?\w.*?)(?: +{CONTEXT})?")
# The header of a file that has none, by which of the columns after the terms hold numbers.
IMPLIED_HEADERS: dict[tuple[bool, ...], tuple[str, ...]] = {
    (True,): ("term", "score"),  # AFINN
    (True, True, False): ("term", "score"),  # VADER, whose other columns describe its raters
    (False, True): ("term", "category", "weight"),  # NRC's emotions and their intensities
    (True, False): ("term", "weight", "category"),  # NRC's earlier intensities
}


def read_lexicon(path: Path) -> Dictionary:
    """A term that is listed twice gets the mean of its weights."""
    table = _table(path)
    of_terms = _first_of(table, TERM) or ""
    others = [name for name in table.columns if fold_name(name) not in ROW_NAMES]
    others.remove(of_terms)
    columns: list[tuple[list[str], str | None]]
    if is_liwc := _is_liwc(path, table, of_terms, others):
        columns = [([name] * len(table.rows), name) for name in others]
    else:
        columns = _columns(path, table, [name for name in others if fold_name(name) not in TERM])
    listings = defaultdict[str, dict[str, list[float]]](dict)
    terms = table.names(of_terms)
    for categories, name in columns:
        cells = table.names(name) if name else ["1"] * len(terms)
        for row, (term, category, cell) in enumerate(zip(terms, categories, cells, strict=True)):
            if not cell and (is_liwc or len(columns) > 1):
                continue
            if (weight := _weight(cell)) is None:
                raise table.error(row, f"{cell[:40]!r} in {name!r} is no weight.")
            if not (term and category):
                raise table.error(row, "the term or its category is empty.")
            if weight or not is_liwc:  # LIWC's 0 is an empty cell
                listings[term].setdefault(category, []).append(weight)
    weights = {
        term: {category: fmean(values) for category, values in by_category.items()}
        for term, by_category in listings.items()
    }
    intercepts = weights.pop(INTERCEPT, {})
    is_list_of_scores = [*map(fold_name, others)] in (["score"], ["value"]) and not intercepts
    names = [*dict.fromkeys(name for categories, _ in columns for name in categories)]
    adds_up, entries = not (is_liwc or is_list_of_scores), []
    for typed, term_weights in weights.items():
        before, term, after = in_context(typed) if is_liwc else ("", typed, "")
        entries.append(Entry(term, term_weights, (), (*before.split(),), (*after.split(),)))
    return Dictionary(path.name, names, entries, is_liwc, adds_up, intercepts)


def in_context(term: str) -> tuple[str, str, str]:
    """The three parts of "(to) like (this)"."""
    parts = IN_CONTEXT.fullmatch(term := " ".join(term.split()))
    return (parts[1] or "", parts[2], parts[3] or "") if parts else ("", term, "")


def _table(path: Path) -> Table:
    text = _with_stated_separator(path) if format_of(path) in TEXT_FORMATS else None

    def read(names: Sequence[str], header: bool) -> Table:
        if text is None:
            return read_table(path, names, header)
        return read_delimited(str(path), text, names, header)

    table = read((*TERM, *CATEGORY, *WEIGHT), header=True)
    return table if _has_header(table) else _with_implied_header(path, read((), header=False))


def _with_stated_separator(path: Path) -> str:
    """Without a header to go by, a decimal comma or VADER's ratings would pass for columns."""
    text = re.sub(r"\r\n?", "\n", decode(path, None).text)
    lines = [line for line in text.split("\n") if line.strip()]
    marks = [mark for mark in "\t;|" if 2 * sum(mark in line for line in lines) > len(lines)]
    if not marks or "sep=" in lines[0].lower():
        return text
    # A title, or the pages of prose in NRC's files, ends at the last empty row before two cells.
    mark = marks[0]
    first_cells = re.search(rf"[{mark}][^\s{mark}]", text)
    gaps = re.finditer(rf"(?m)^[ {mark}]*\n", text[: first_cells.start() if first_cells else 0])
    start = max((gap.end() for gap in gaps), default=0)
    return f"sep={mark}\n" + "\n" * text.count("\n", 0, start) + text[start:]


def _has_header(table: Table) -> bool:
    """A row such as "word, 2" is an entry. Only topics, numbered in turn, have numbers as names."""
    if len(table.columns) == 1 and table.notes["rows above the header skipped"]:
        return False  # they may be words of the list
    numbers = [number for number in map(as_number, table.columns) if number is not None]
    are_topics = len(numbers) > 1 and numbers == [numbers[0] + n for n in range(len(numbers))]
    return bool(_first_of(table, TERM)) and (are_topics or not numbers)


def _with_implied_header(path: Path, table: Table) -> Table:
    columns = [cells for cells in map(table.names, table.columns) if any(cells)]
    are_numbers = tuple(map(_are_weights, columns[1:]))
    names = IMPLIED_HEADERS.get(are_numbers)
    if are_numbers == (True,) * 3 and "vad" in re.split(r"[\W_]", path.name.lower()):
        names = ("term", "valence", "arousal", "dominance")
    if len(columns) == 4 and not are_numbers[-1] and not columns[-1][0].startswith("["):
        names = None
    if names and all(_weight(cells[0]) is None for cells in columns[1:]):
        raise table.error(0, "this row has no weight and, if it is the header, no column 'term'.")
    if not names:
        raise InputError(
            f"{path} has no column 'term', and is not laid out as AFINN, VADER or an NRC lexicon. "
            "Give it a header: term,category,weight, or term and the name of each category."
        )
    return replace(table, columns=dict(zip(names, columns, strict=False)))


def _is_liwc(path: Path, table: Table, of_terms: str, others: Sequence[str]) -> bool:
    """LIWC-22 heads its terms DicTerm or Entry, and a spreadsheet may save them as any format."""
    cells = {cell.lower() for name in others for cell in table.names(name)} - {""}
    is_ticked = fold_name(of_terms) == "entry" and cells == {"x"}
    return format_of(path) == ".dicx" or fold_name(of_terms) == "dicterm" or is_ticked


def _columns(path: Path, table: Table, others: list[str]) -> list[tuple[list[str], str | None]]:
    """Each column of weights, with the category of each of its rows. None weighs every term 1."""
    of_categories, of_weights = _first_of(table, CATEGORY), _first_of(table, WEIGHT)
    others = [
        name for name in others if fold_name(name) not in REMARKS or _are_weights(table.names(name))
    ]
    if of_categories and (of_weights or _names_categories(table, of_categories, len(others) == 1)):
        further = [name for name in others if name not in (of_categories, of_weights)]
        unread = [name for name in further if any(table.names(name))]
        if unread and not of_weights:
            raise InputError(
                f"{path}: if {unread[0]!r} holds the weights, name it 'weight' and give numbers. "
                "If not, name it 'notes' or delete it."
            )
        notice(table.notes, f"{path}: these columns were not read: {listed(unread)}.", len(unread))
        return [(_as_first_spelt(table.names(of_categories)), of_weights)]
    if not others or others == [of_weights]:
        return [([path.name.partition(".")[0]] * len(table.rows), of_weights)]
    return [([name] * len(table.rows), name) for name in others]


def _names_categories(table: Table, name: str, is_only_column: bool) -> bool:
    """Whether a column such as "emotion" holds categories, perhaps by number, or its weights."""
    cells = table.names(name)
    if fold_name(name) == "category" or not _are_weights(cells):
        return True
    are_codes = all(map(str.isdecimal, cells)) and (is_only_column or not {*cells} <= {"0", "1"})
    return are_codes and fold_name(name) != "sentiment"


def _first_of(table: Table, names: Sequence[str]) -> str | None:
    return next(filter(None, map(table.find, names)), None)


def _as_first_spelt(names: Sequence[str]) -> list[str]:
    keys = {name: label_key(name).rstrip(".") for name in set(names)}
    first = {keys[name]: name for name in reversed(names)}
    return [first[keys[name]] for name in names]


def _weight(cell: str) -> float | None:
    weight = FLAGS.get(cell.lower(), as_number(cell))
    return weight if weight is None or math.isfinite(weight) else None


def _are_weights(cells: Sequence[str]) -> bool:
    """Half of them suffice, so that a mistyped weight is reported and makes no category."""
    filled = [*filter(None, cells)]
    return 2 * sum(_weight(cell) is not None for cell in filled) >= len(filled)
