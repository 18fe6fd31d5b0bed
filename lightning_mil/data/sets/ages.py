"""Matching the speakers of Congress to published birthdays."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import date
from functools import cache
from typing import Any, NamedTuple

import pandas as pd
from nicknames import NickNamer

from lightning_mil.tables.cells import as_number
from lightning_mil.tables.readers import read_table

AGE_GROUPS = ((40, "27-40"), (55, "41-55"), (70, "56-70"), (200, "71+"))
PLAUSIBLE_AGES = range(23, 101)  # on a Congress's first day; one may turn 25 and join later
_nicknames = cache(NickNamer)


class Member(NamedTuple):
    """A row of a birthday file. ``congress`` and ``chamber`` are None if it lists people once."""

    state: str
    birthday: date
    surnames: frozenset[str]
    given_names: frozenset[str]
    congress: int | None
    chamber: str | None


def age_at_start(birthday: date, congress: int) -> int:
    return 1787 + 2 * congress - birthday.year - ((birthday.month, birthday.day) > (1, 3))


def age_group(birthday: Any, congress: int) -> str:
    """The paper's four groups, by the age on the Congress's first day. Empty if unknown."""
    if not isinstance(birthday, date):
        return ""
    return next(name for oldest, name in AGE_GROUPS if age_at_start(birthday, congress) <= oldest)


def match_birthdays(speakers: pd.DataFrame, files: Sequence[str]) -> dict[str, date]:
    """The birthday of each person who can be told apart from everybody else."""
    members = [member for file in files for member in _read_members(file)]
    by_state: dict[str, list[Member]] = defaultdict(list)
    for member in members:
        by_state[member.state].append(member)
    covered = {member.congress for member in members}
    last = max(filter(None, covered), default=None)
    sure: dict[str, set[date]] = defaultdict(set)
    likely: dict[str, set[date]] = defaultdict(set)
    for speaker in speakers.itertuples():
        surnames = _surnames(speaker.lastname)
        namesakes = [
            member
            for member in by_state[speaker.state]
            if member.surnames & surnames
            and age_at_start(member.birthday, speaker.congress) in PLAUSIBLE_AGES
        ]
        serving = [
            member
            for member in namesakes
            if (member.congress, member.chamber) == (speaker.congress, speaker.chamber)
        ]
        named = _with_given_name(serving, speaker.firstname)
        if len(named or {member.birthday for member in serving}) == 1:
            (sure if named else likely)[speaker.person] |= named or {serving[0].birthday}
        elif speaker.congress not in covered or None in covered:
            # Past the file's end a namesake may be a successor, so the given name must agree.
            recent = [member for member in namesakes if member.congress in (None, last)]
            likely[speaker.person] |= _with_given_name(recent, speaker.firstname)
    certain = _unambiguous(sure)
    # Someone known only by a surname must not get the birthday of a namesake who is known for sure.
    taken = {(row.state, certain.get(row.person)) for row in speakers.itertuples()}
    states = dict(zip(speakers["person"], speakers["state"], strict=True))
    others = {p: day for p, day in _unambiguous(likely).items() if (states[p], day) not in taken}
    return others | certain


def _unambiguous(candidates: dict[str, set[date]]) -> dict[str, date]:
    return {person: min(days) for person, days in candidates.items() if len(days) == 1}


def _with_given_name(members: list[Member], given: str) -> set[date]:
    names = {name for name in _words(given) if len(name) > 1}
    for forms in (names, names.union(*map(_other_forms, names))):
        if found := {member.birthday for member in members if member.given_names & forms}:
            return found
    return set()


def _other_forms(name: str) -> set[str]:
    return _nicknames().canonicals_of(name) | _nicknames().nicknames_of(name)


def _words(name: str) -> list[str]:
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    return re.findall("[a-z]+", plain.lower().replace("'", ""))


def _surnames(name: str) -> frozenset[str]:
    """The whole surname, and the parts of a double one."""
    words = _words(name)
    return frozenset(["".join(words), *(word for word in words if len(word) > 3 or len(words) < 3)])


def _read_members(file: str) -> Iterator[Member]:
    table = read_table(file, ("birthday", "state", "state_abbrev", "lastname", "last_name"))
    blanks = [""] * len(table.rows)

    def column(*names: str) -> list[str]:
        return next((table.names(name) for name in names if table.find(name)), blanks)

    states = table.names(table.require("state", "state_abbrev"))
    # A bioname is "SURNAME, Given Names (Nickname)".
    surnames = table.names(table.require("lastname", "last_name", "bioname"))
    given = (column("firstname", "first_name"), column("middlename", "middle_name"))
    typed = table.names("birthday")
    birthdays = pd.to_datetime(typed, format="ISO8601", errors="coerce")
    for index, (cell, born) in enumerate(zip(typed, birthdays, strict=True)):
        if cell and pd.isna(born):  # 03/12/1958 could be in March or in December
            raise table.error(index, f"write the birthday {cell!r} as year-month-day.")
    for state, full, born, congress, chamber, *names in zip(
        states, surnames, birthdays, column("congress"), column("chamber"), *given,
        column("nickname"), strict=True,
    ):  # fmt: skip
        if pd.notna(born):
            surname, _, rest = full.partition(",")
            yield Member(
                state,
                born.date(),
                _surnames(surname),
                frozenset(_words(" ".join([rest, *names]))),
                int(as_number(congress) or 0) or None,
                "".join(_words(chamber))[:1].upper() or None,
            )
