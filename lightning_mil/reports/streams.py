"""The report's part on alerts: each bag's score over time, and what a delay buys."""

from typing import Any

import numpy as np
from scipy.special import expit

from lightning_mil.bags import BagSet
from lightning_mil.data.corpus import Corpus
from lightning_mil.io.notices import shorten
from lightning_mil.model.target_model import TargetModel
from lightning_mil.reports import figures

MOST_STREAMS, MOST_POINTS, MOST_MOVES = 500, 100, 5


def streams_data(
    model: TargetModel, corpus: Corpus, bags: BagSet, labelled: bool, hide_text: bool
) -> dict[str, Any] | None:
    if (alarm := model.blend.alarm) is None:
        return None
    evidence, logits, delays = model.score_streams(bags)
    peaks = np.maximum.reduceat(logits, bags.offsets[:-1])
    streams = []
    for bag in np.lexsort((-peaks, delays == 0))[:MOST_STREAMS].tolist():
        start, size, delay = bags.offsets[bag], bags.sizes[bag], int(delays[bag])
        scores, effects = expit(logits[start : start + size]), evidence[start : start + size]
        moves = np.argsort(-np.abs(effects[: delay or size]), kind="stable")[:MOST_MOVES]
        marked = sorted({*moves.tolist(), *([delay - 1] if delay else [])})
        drawn = np.union1d(np.linspace(0, size - 1, MOST_POINTS).astype(int), marked)
        spots = np.column_stack([10 + 380 * np.arange(size) / max(size - 1, 1), 90 - 80 * scores])
        streams.append(
            {
                "bag": bags.ids[bag],
                "truth": model.target.labels[bags.targets[bag]] if labelled else None,
                "size": size,
                "delay": delay,
                "line": " ".join(f"{x:.0f},{y:.0f}" for x, y in spots[drawn]),
                "moves": [
                    {"place": n + 1, "score": scores[n], "raises": effects[n] > 0}
                    | {"spot": spots[n].round(), **_about(corpus, start + n, hide_text)}
                    for n in marked
                ],
            }
        )
    return {
        "label": model.target.labels[alarm.label],
        "n_alerts": int((delays > 0).sum()),
        "streams": streams,
        "by_delay": _by_delay(delays, bags.targets == alarm.label) if labelled else None,
    }


def _about(corpus: Corpus, row: int, hide_text: bool) -> dict[str, str]:
    text = "" if hide_text or corpus.texts is None else shorten(corpus.texts[row].as_py(), 280)
    return {
        "text": text,
        "when": corpus.instances["when"][row] if "when" in corpus.instances else "",
    }


def _by_delay(delays: np.ndarray, truth: np.ndarray) -> str | None:
    deadlines, kinds = np.unique(delays[delays > 0], return_inverse=True)
    if not len(deadlines) or not truth.any():
        return None
    right, alerts = np.bincount(kinds, truth[delays > 0]).cumsum(), np.bincount(kinds).cumsum()
    shares = {"precision": right / alerts, "recall": right / truth.sum()}
    series = {name: (deadlines.tolist(), own.tolist()) for name, own in shares.items()}
    return figures.inline(figures.lines(series, "Texts read", "Of the alerts so far"))
