"""Reading a dictionary: LIWC's ``.dic``, or a weighted lexicon as a table."""

import re
from collections.abc import Mapping
from pathlib import Path

import regex

from lightning_mil.errors import InputError, first_line
from lightning_mil.study.lexicons import in_context, read_lexicon
from lightning_mil.study.matching import Category, Condition, Dictionary, Entry, Pattern
from lightning_mil.tables.decoding import decode, format_of
from lightning_mil.tables.readers import DAMAGE, existing

# A category's number, perhaps with a condition: 12, <of>131/125 or (02 134)125/464.
CODE = re.compile(r"(?:<([^<>]+)>|\(([^()]+)\))(\d+)(?:/(\d+))?|(\d+)")
CODES_AT_THE_END = regex.compile(rf"(?:\s+(?:{CODE.pattern}))+", regex.REVERSE)


def read_dictionary(path: Path) -> Dictionary:
    if not existing(path).is_file():
        raise InputError(f"{path} is a folder. Give the dictionary's own file.")
    try:
        suffix = format_of(path)
        lines = decode(path, None).text.splitlines() if suffix in (".dic", ".txt") else []
        is_dic = suffix == ".dic" or sum(map(_is_divider, lines)) > 1
        dictionary = _from_dic(path, lines) if is_dic else read_lexicon(path)
    except DAMAGE as error:
        raise InputError(f"{path} cannot be read: {first_line(error)}") from error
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

    def patterns(words: str) -> tuple[Pattern, ...]:
        return tuple(Category(category(w)) if w.isdecimal() else w for w in words.split())

    if not (codes := CODES_AT_THE_END.match(line)):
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
    before, term, after = in_context(term)
    return Entry(term, weights, conditions, patterns(before), patterns(after))
