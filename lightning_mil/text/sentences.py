"""Splitting documents into sentences that keep their place."""

import hashlib
import itertools
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import numpy as np
from syntok import segmenter

from lightning_mil.store.migrations import VERSIONS
from lightning_mil.tables.files import replacing

WORTH_KEEPING = 100_000  # characters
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


def all_sentence_spans(documents: Sequence[str], cache_dir: Path | None) -> np.ndarray:
    """Each sentence's document, start and end. The cache keeps them for all documents at once."""
    file = None
    if cache_dir and sum(map(len, documents)) > WORTH_KEEPING:
        key = hashlib.sha256(json.dumps([version("syntok"), *documents]).encode()).hexdigest()
        file = cache_dir / f"sentences-v{VERSIONS['sentence cache']}" / f"{key[:32]}.npy"
        with suppress(OSError, ValueError, EOFError):
            return np.asarray(np.load(file))
    found = [(n, *span) for n, text in enumerate(documents) for span in sentence_spans(text)]
    spans = np.array(found, dtype=np.int64).reshape(-1, 3)
    if file:
        with suppress(PermissionError), replacing(file) as partial:
            np.save(partial, spans)
    return spans
