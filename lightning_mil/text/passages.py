"""Cutting a long text into passages. An export holds a copy of this file, so it imports little."""

import math
import re

# In bytes of UTF-8, which say more about the number of tokens than characters do.
LONGEST_PASSAGE = 360
USUAL_SHARE = 0.7  # of the longest, which leaves room to reach a sentence's end
# Where a passage may end, best first: after a sentence, after a clause, after a word.
BREAKS = (
    re.compile(
        r"(?:[.!?\u2026\u061f\u0964][\"')\u201d\u2019]*\s|[\n\u3002\uff01\uff1f]|<br\s?/?>)\s*"
    ),
    re.compile(r"(?:[,;:\u060c]\s|[\u3001\uff0c\uff1b])\s*"),
    re.compile(r"\s+"),
)


def passage_edges(text: str, longest: int) -> list[int]:
    """Where each passage starts, and where the last one ends. Together they are the whole text."""
    edges = [0]
    while True:
        start = edges[-1]
        most = max(len(text[start : start + longest].encode()[:longest].decode(errors="ignore")), 1)
        if (remaining := len(text) - start) <= most:
            break
        # Equal parts, so that no scrap is left over at the end.
        ideal = remaining // math.ceil(remaining / (USUAL_SHARE * most)) or 1
        first, last = start + ideal // 3, start + min(most, remaining - ideal // 3)
        each = ([found.end() for found in kind.finditer(text, first, last)] for kind in BREAKS)
        ends = next(filter(None, each), [start + ideal])
        edges.append(min(ends, key=lambda end: abs(end - start - ideal)))
    # A long run of spaces joins the passage before it.
    ends = [*edges[1:], len(text)]
    starts = [start for start, end in zip(edges, ends, strict=True) if text[start:end].strip()]
    return [0, *starts[1:], len(text)]
