"""Splitting documents into sentences that keep their place."""

import itertools
import re

from syntok import segmenter

LINE_BREAK_TAG = re.compile(r"<br\s*/?>", re.IGNORECASE)


def sentence_spans(document: str) -> list[tuple[int, int]]:
    """Where each sentence starts and ends in ``document``."""
    # A tag becomes a paragraph break of the same length, so that offsets still hold.
    text = LINE_BREAK_TAG.sub(lambda tag: "\n" * len(tag[0]), document)
    starts = [
        sentence[0].offset
        for paragraph in segmenter.analyze(text)
        for sentence in paragraph
        if sentence and sentence[0].value
    ]
    edges = [0, *starts[1:], len(text)]
    spans = []
    for start, end in itertools.pairwise(edges):
        piece = text[start:end]
        if piece.strip():
            spans.append((end - len(piece.lstrip()), start + len(piece.rstrip())))
    return spans
