"""Finding the text or person that a verdict is about, in a table that may have changed since."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import numpy as np

from lightning_mil.corpus.corpus import Corpus
from lightning_mil.tables.ids import id_key
from lightning_mil.tables.notices import shorten
from lightning_mil.verdicts.verdict import Verdict

LONGEST_SHOWN = 32_000  # characters, of the 32,767 that a spreadsheet's cell holds
LONGEST_COMPARED = 30_000


class TextIndex:
    """A corpus's texts by their places. A text is a row of the table, however it was cut up."""

    def __init__(self, corpus: Corpus) -> None:
        self.corpus, instances = corpus, corpus.instances
        positions = np.asarray(instances.get("position", instances.index))
        self.offsets = np.flatnonzero(np.diff(positions, prepend=-1, append=-1))
        firsts = instances.iloc[self.offsets[:-1]]
        self.positions, self.owners = positions[self.offsets[:-1]], corpus.owners[self.offsets[:-1]]
        self.bag_ids, self.has_ids = corpus.bags["bag"].to_numpy(object), "id" in instances
        rows = firsts["row"].astype(str)
        numbers = firsts["file"] + ":" + rows if "file" in firsts else rows
        self.ids = np.asarray(firsts.get("id", numbers), object)  # its own, or the row's number
        self._by_content: dict[int, dict[str, int]] = {}

    def text(self, place: int) -> str:
        """Empty for a row of features."""
        start, end = self.offsets[place : place + 2]
        texts = self.corpus.texts[start:end].to_pylist() if self.corpus.texts else []
        return shorten(" ".join(texts), LONGEST_SHOWN)

    def texts_of(self, bag: int) -> range:
        return range(*self.owners.searchsorted([bag, bag + 1]))

    def bag_text(self, bag: int) -> str:
        """All of a person's texts, as a reviewer sees them."""
        return shorten("\n".join(map(self.text, self.texts_of(bag)[:LONGEST_SHOWN])), LONGEST_SHOWN)

    def bags_named(self, name: str) -> list[int]:
        return _named(self._bags_by_key, self.bag_ids, name)

    def texts_named(self, text_id: str, bag: str) -> list[int]:
        """Ids need differ only within a bag. No bag rules out none."""
        places, owners = self._texts_by_key.get(_key(text_id), []), self.bags_named(bag)
        places = [place for place in places if not bag or self.owners[place] in owners]
        return [place for place in places if self.ids[place] == text_id] or places

    def matches(self, verdict: Verdict) -> list[int]:
        """The places of the texts, or of the bags, that it may be about."""
        if verdict.text_id is None:
            return self._find_bags(verdict.bag, verdict.text)
        return self._find_texts(verdict.text_id, verdict.bag, verdict.text)

    def _find_texts(self, text_id: str, bag: str, text: str) -> list[int]:
        """The surest matches. Any of the three may be empty, as a table may lack its column."""
        named, content = self.texts_named(text_id, bag), content_of(text)
        if not text:
            return named or self.texts_named(text_id, "")
        if same := [place for place in named if content_of(self.text(place)) == content]:
            return same
        if not (self.has_ids and text_id):  # rows' numbers change when a table is sorted
            owners = self.bags_named(bag) if bag else range(len(self.bag_ids))
            moved = (self._contents_of(owner).get(content) for owner in owners)
            if found := [place for place in moved if place is not None]:
                return found
        elsewhere = [] if self.bags_named(bag) else self.texts_named(text_id, "")
        return [place for place in named if _is_damaged(text, self.text(place))] or [
            place for place in elsewhere if content_of(self.text(place)) == content
        ]

    def _find_bags(self, bag: str, text: str) -> list[int]:
        """A verdict on a person does not hold for texts that came after it."""
        return [
            owner
            for owner in self.bags_named(bag)
            if not text or is_same_text(text, self.bag_text(owner))
        ]

    def _contents_of(self, bag: int) -> dict[str, int]:
        if bag not in self._by_content:
            places = reversed(self.texts_of(bag))
            self._by_content[bag] = {content_of(self.text(place)): place for place in places}
        return self._by_content[bag]

    @cached_property
    def _texts_by_key(self) -> dict[str, list[int]]:
        return _by_key(self.ids)

    @cached_property
    def _bags_by_key(self) -> dict[str, list[int]]:
        return _by_key(self.bag_ids)


def locate(verdict: Verdict, index: TextIndex) -> tuple[Verdict, int | None]:
    """With the ids and the text that this table has for its subject, and that one's place."""
    if len(places := index.matches(verdict)) != 1:
        return verdict, None
    if verdict.text_id is None:
        bag, text_id, text = places[0], None, index.bag_text(places[0])
    else:
        bag, text_id, text = index.owners[places[0]], index.ids[places[0]], index.text(places[0])
    return replace(verdict, bag=index.bag_ids[bag], text_id=text_id, text=text), places[0]


def content_of(text: str) -> str:
    """What a spreadsheet leaves as it is: all but spacing, case, and signs that start a formula."""
    return "".join(unicodedata.normalize("NFC", text).lower().split()).lstrip("'=+-@")[
        :LONGEST_COMPARED
    ]


def is_same_text(saved: str, present: str) -> bool:
    return content_of(saved) == content_of(present) or _is_damaged(saved, present)


def _is_damaged(saved: str, present: str) -> bool:
    """Whether a spreadsheet made the one of the other: a date, an error, or another encoding."""
    if len(saved) < 12 and (saved[:1] == "#" or any(map(str.isdigit, saved))):
        return len(present) < 12 or present[:1] in "=+-@"
    has_lost_letters = saved.encode("cp1252", "ignore").decode("cp1252") == saved.replace(
        "\ufffd", ""
    )
    first, second = (re.sub("[^a-z0-9]", "", content_of(text)) for text in (saved, present))
    return first == second and (has_lost_letters or len(first) > 20)


def _key(cell: str) -> str:
    """A spreadsheet may drop leading zeros, or keep the apostrophe that made a cell text."""
    return id_key(cell.removeprefix("'"))


def _by_key(names: Iterable[str]) -> dict[str, list[int]]:
    places = defaultdict(list)
    for place, name in enumerate(names):
        places[_key(name)].append(place)
    return places


def _named(by_key: dict[str, list[int]], names: np.ndarray, name: str) -> list[int]:
    """Exactly or, failing that, in another spelling."""
    places = by_key.get(_key(name), [])
    return [place for place in places if names[place] == name] or places
