"""Cutting a long text into passages. An export holds a copy of this file, so it imports little."""

import math
import re
from itertools import pairwise
from typing import NamedTuple

# In bytes of UTF-8, which say more about the number of tokens than characters do.
LONGEST_PASSAGE = 360
TYPICAL_SHARE = 0.7  # of the longest, which leaves room to reach a sentence's end
SHORTEST_SENTENCE = 20  # a shorter one joins the next. Joining longer ones waters a remark down
# Where a passage may end, best first: after a sentence, after a clause, after a word.
BREAKS = (
    re.compile(
        r"(?:[.!?\u2026\u061f\u0964][\"')\u201d\u2019]*\s|[\n\u3002\uff01\uff1f]|<br\s?/?>)\s*"
    ),
    re.compile(r"(?:[,;:\u060c]\s|[\u3001\uff0c\uff1b])\s*"),
    re.compile(r"\s+"),
)


class PassageRule(NamedTuple):
    """How a text of over ``longest`` bytes is cut."""

    longest: int
    by_sentence: bool = False  # then a remark shares no passage with harmless words
    shortest_sentence: int = SHORTEST_SENTENCE

    def edges(self, text: str) -> list[int]:
        """Where each passage starts, and where the last ends. Together they are the whole text."""
        if self.by_sentence and len(text.encode()) > self.longest:
            starts = [
                first + start
                for first, last in pairwise(
                    [*_sentence_starts(text, self.shortest_sentence), len(text)]
                )
                for start in _equal_parts(text[first:last], self.longest // 2)
            ]
        else:
            starts = _equal_parts(text, self.longest)
        # A long run of spaces joins the passage before it.
        starts = [start for start, end in pairwise([*starts, len(text)]) if text[start:end].strip()]
        return [0, *starts[1:], len(text)]


def _sentence_starts(text: str, shortest: int) -> list[int]:
    starts = [0]
    for found in BREAKS[0].finditer(text, 0, len(text) - shortest // 2):
        if len(text[starts[-1] : found.end()].encode()) >= shortest:
            starts.append(found.end())
    return starts


def _equal_parts(text: str, longest: int) -> list[int]:
    """Where each starts. They are of like length, so that no scrap is left over at the end."""
    starts = [0]
    while True:
        start = starts[-1]
        most = max(len(text[start : start + longest].encode()[:longest].decode(errors="ignore")), 1)
        if (remaining := len(text) - start) <= most:
            return starts
        ideal = remaining // math.ceil(remaining / (TYPICAL_SHARE * most)) or 1
        first, last = start + ideal // 3, start + min(most, remaining - ideal // 3)
        each = ([found.end() for found in kind.finditer(text, first, last)] for kind in BREAKS)
        ends = next(filter(None, each), [start + ideal])
        starts.append(min(ends, key=lambda end: abs(end - start - ideal)))
