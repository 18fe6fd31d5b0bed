"""Reading a dictionary: LIWC's ``.dic``, or a weighted lexicon as a table."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from lightning_mil.errors import InputError
from lightning_mil.io.cells import Table, as_number, as_text, fold_name
from lightning_mil.io.decoding import decode, format_of
from lightning_mil.io.labels import label_key
from lightning_mil.io.readers import existing, read_table

TERM = ("term", "word", "dicterm", "phrase", "token", "ngram", "feat", "entry")
CATEGORY = ("category", "emotion", "sentiment", "class", "label", "topic")
WEIGHT = ("weight", "score", "value", "association", "intensity")
ROW_NAMES = ("id", "", "unnamed: 0")
INTERCEPT = "_intercept"
# A category's number, perhaps with a condition: 12, <of>131/125 or (02 134)125/464.
CODE = re.compile(r"(?:<([^<>]+)>|\(([^()]+)\))(\d+)(?:/(\d+))?|(\d+)")
CODES_AT_THE_END = re.compile(rf"(?:\s+(?:{CODE.pattern}))+$")
CONTEXT = r"\((\w[\w'* ]*)\)"
IN_CONTEXT = re.compile(rf"(?:{CONTEXT} +)?(.*?\w.*?)(?: +{CONTEXT})?")


class Category(NamedTuple):
    """Stands for any word of that category, in a condition."""

    name: str


Pattern = str | Category


class Condition(NamedTuple):
    """A word counts for ``then`` if its neighbour is one of these, and else for ``otherwise``."""

    is_after: bool
    neighbours: tuple[Pattern, ...]
    then: str
    otherwise: str | None


@dataclass(frozen=True)
class Entry:
    """A word or phrase, as typed. It counts only after the words ``before``, and so on."""

    term: str
    weights: Mapping[str, float]  # by category
    conditions: Sequence[Condition] = ()
    before: tuple[Pattern, ...] = ()
    after: tuple[Pattern, ...] = ()


@dataclass(frozen=True)
class Dictionary:
    """LIWC's give percentages, and each word counts for one entry. A lexicon's entries add up."""

    name: str
    categories: Sequence[str]
    entries: Sequence[Entry]
    is_liwc: bool
    intercepts: Mapping[str, float] = field(default_factory=dict)


def read_dictionary(path: Path) -> Dictionary:
    if not existing(path).is_file():
        raise InputError(f"{path} is a folder. Give the dictionary's own file.")
    lines = decode(path, None).text.splitlines() if format_of(path) in (".dic", ".txt") else []
    if format_of(path) == ".dic" or any(_is_divider(line) for line in lines):
        dictionary = _from_dic(path, lines)
    else:
        dictionary = _from_table(path, read_table(path, [*TERM, *CATEGORY, *WEIGHT]))
    if not dictionary.entries:
        raise InputError(f"{path} lists no words.")
    return dictionary


def _is_divider(line: str) -> bool:
    return line.strip() == "%"


def _from_dic(path: Path, lines: list[str]) -> Dictionary:
    dividers = [place for place, line in enumerate(lines) if _is_divider(line)]
    if len(dividers) < 2:
        raise InputError(
            f"{path} is no LIWC dictionary. Those list their categories between two lines of %, "
            "and then their words."
        )
    filled = [(n, line.strip()) for n, line in enumerate(lines) if line.strip() not in ("", "%")]
    names: dict[int, str] = {}
    for place, line in (each for each in filled if dividers[0] < each[0] < dividers[1]):
        number, *words = line.split()
        if not (number.isdecimal() and words):
            raise _error(path, place, line, "is not a category's number and name.")
        if names.setdefault(int(number), name := " ".join(words)) != name:
            raise _error(path, place, line, f"has the number of {names[int(number)]!r}.")
    body = [each for each in filled if each[0] > dividers[1]]
    has_only_tabs = all("\t" in line for _, line in body)
    entries = []
    for place, line in body:
        try:
            entries.append(_entry(line, names, has_only_tabs))
        except ValueError as error:
            raise _error(path, place, line, str(error)) from None
    return Dictionary(path.name, [*dict.fromkeys(names.values())], entries, is_liwc=True)


def _error(path: Path, place: int, line: str, cause: str) -> InputError:
    return InputError(f"{path}, line {place + 1}: {' '.join(line.split())[:60]!r} {cause}")


def _entry(line: str, names: Mapping[int, str], has_only_tabs: bool) -> Entry:
    def category(number: str) -> str:
        if int(number) not in names:
            raise ValueError(f"names the category {number}, which the header lacks.")
        return names[int(number)]

    def patterns(words: str | None) -> tuple[Pattern, ...]:
        return tuple(Category(category(w)) if w.isdecimal() else w for w in (words or "").split())

    if not (codes := CODES_AT_THE_END.search(line)):
        raise ValueError("does not end in the numbers of its categories.")
    term, first_cell = line[: codes.start()], line.partition("\t")[0].strip()
    if "\t" in term:
        raise ValueError("has a cell that is no category's number.")
    if "\t" in line and first_cell != term:  # "catch 22<tab>5", or "happy 1<tab>2"
        numbers = re.findall(r"\d+", first_cell.removeprefix(term))
        if not all(int(number) in names for number in numbers):
            term = first_cell
        elif has_only_tabs and not term.endswith("*"):
            raise ValueError(
                f"may be the phrase {first_cell!r} or the word {term!r}. Put a hyphen before the "
                "number if it is part of the phrase, and a tab if it is a category."
            )
    weights, conditions = {}, []
    for after, before, then, otherwise, plain in CODE.findall(line.removeprefix(term)):
        if plain:
            weights[category(plain)] = 1.0
        else:
            choices = (category(then), category(otherwise) if otherwise else None)
            conditions.append(Condition(bool(after), patterns(after or before), *choices))
    before, term, after = (
        own.groups() if (own := IN_CONTEXT.fullmatch(term)) else (None, term, None)
    )
    return Entry(term, weights, conditions, patterns(before), patterns(after))


def _from_table(path: Path, table: Table) -> Dictionary:
    """A row for each term and category or, without a column of categories, a column for each."""

    def first_of(names: Sequence[str]) -> str | None:
        return next(filter(None, map(table.find, names)), None)

    if not (of_terms := first_of(TERM)):
        raise InputError(
            f"{path} has no column 'term'. A lexicon has the header term,category,weight."
        )
    others = [name for name in table.columns if fold_name(name) not in (*ROW_NAMES, *TERM)]
    of_categories, terms = first_of(CATEGORY), table.names(of_terms)
    if of_categories and _holds_weights(table, of_categories) and not first_of(WEIGHT):
        of_categories = None  # a column such as "sentiment", which holds that category's weights
    if of_categories:
        rest = [name for name in others if name != of_categories]
        of_weights = first_of(WEIGHT)
        if not of_weights and (numeric := [name for name in rest if _holds_weights(table, name)]):
            raise InputError(f"{path}: if {numeric[0]!r} holds the weights, name it 'weight'.")
        columns = [(_as_first_spelt(table.names(of_categories)), of_weights)]
    elif not others or others == [first_of(WEIGHT)]:
        columns = [([path.name.partition(".")[0]] * len(terms), first_of(WEIGHT))]
    else:
        columns = [([name] * len(terms), name) for name in others]
    weights: dict[str, dict[str, float]] = {}
    for categories, name in columns:
        cells = table.names(name) if name else ["1"] * len(terms)
        for row, (term, category, cell) in enumerate(zip(terms, categories, cells, strict=True)):
            if not cell and len(columns) > 1:
                continue
            if (weight := _weight(cell)) is None:
                raise table.error(row, f"{cell[:40]!r} in {name!r} is no weight.")
            if not (term and category):
                raise table.error(row, "the term or its category is empty.")
            if weights.setdefault(term, {}).setdefault(category, weight) != weight:
                raise table.error(
                    row, f"{term[:40]!r} already has another weight for {category!r}."
                )
    found = [*dict.fromkeys(name for categories, _ in columns for name in categories)]
    intercepts, is_liwc = weights.pop(INTERCEPT, {}), fold_name(of_terms) == "dicterm"
    entries = [Entry(term, {k: w for k, w in own.items() if w}) for term, own in weights.items()]
    return Dictionary(path.name, found, entries, is_liwc, intercepts)


def _as_first_spelt(names: Sequence[str]) -> list[str]:
    keys = {name: label_key(name).rstrip(".") for name in set(names)}
    first = {keys[name]: name for name in reversed(names)}
    return [first[keys[name]] for name in names]


def _weight(cell: str) -> float | None:
    return (
        1.0
        if cell.lower() in ("x", "true")
        else 0.0
        if cell.lower() == "false"
        else as_number(cell)
    )


def _holds_weights(table: Table, name: str) -> bool:
    return all(_weight(as_text(cell)) is not None for cell in set(table.names(name)) - {""})
