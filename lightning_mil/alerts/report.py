"""The report's part on alerts: each bag's score over time, and what a delay buys."""

from typing import Any

import numpy as np
from scipy.special import expit

from lightning_mil.alerts.alarm import Alarm
from lightning_mil.bags import BagSet
from lightning_mil.corpus.corpus import Corpus
from lightning_mil.model.target_model import TargetModel
from lightning_mil.reports import figures
from lightning_mil.tables.notices import shorten

MOST_STREAMS, MOST_POINTS, MOST_MOVES = 500, 100, 5
CHARACTERS_IN_FULL, SHORTENED = 1_000_000, 280  # texts past this budget of the page are shortened
LEFT, WIDTH, BOTTOM, HEIGHT = 40, 270, 110, 100  # of a chart's frame


def streams_data(
    model: TargetModel, corpus: Corpus, bags: BagSet, labelled: bool, hide_text: bool
) -> dict[str, Any] | None:
    if (alarm := model.blend.alarm) is None:
        return None
    evidence, logits, delays = model.score_streams(bags)
    peaks = np.maximum.reduceat(logits, bags.offsets[:-1])
    streams, budget = [], CHARACTERS_IN_FULL
    for bag in np.lexsort((-peaks, delays == 0))[:MOST_STREAMS].tolist():
        start, size, delay = bags.offsets[bag], bags.sizes[bag], int(delays[bag])
        texts = slice(start, start + size)
        stream = _chart(alarm, expit(logits[texts]), evidence[texts], delay)
        for move in stream["moves"]:
            move |= _about(corpus, start + move["place"] - 1, hide_text, max(budget, SHORTENED))
            budget -= len(move["text"])
        truth = model.target.labels[bags.targets[bag]] if labelled else None
        streams.append(
            stream | {"bag": bags.ids[bag], "truth": truth, "size": size, "delay": delay}
        )
    threshold = alarm.alerting_score
    return {
        "label": model.target.labels[alarm.label],
        "n_alerts": int((delays > 0).sum()),
        "operating_point": alarm.summary(),
        "asked": alarm.goal.precision,
        "base_rate": alarm.goal.base_rate,
        "threshold": threshold,
        "threshold_height": threshold and round(BOTTOM - HEIGHT * threshold, 1),
        "streams": streams,
        "is_shortened": budget < 0,
        "by_delay": _by_delay(delays, bags.targets == alarm.label) if labelled else None,
    }


def _chart(alarm: Alarm, scores: np.ndarray, evidence: np.ndarray, delay: int) -> dict[str, Any]:
    """The line starts at the base rate, before any text. Its dots are the weightiest texts."""
    line, size = np.append(expit(alarm.running.prior + alarm.shift), scores), len(scores)
    weightiest = np.argsort(-np.abs(evidence[: delay or size]), kind="stable")[:MOST_MOVES] + 1
    marked = np.union1d(weightiest, [delay] if delay else []).astype(int)
    # With the point before each dot, the line as it is drawn moves the dot's way.
    drawn = np.unique(np.r_[np.linspace(0, size, MOST_POINTS).astype(int), marked, marked - 1])
    spots = np.column_stack([LEFT + WIDTH * np.arange(size + 1) / size, BOTTOM - HEIGHT * line])
    return {
        "line": " ".join(f"{x:.1f},{y:.1f}" for x, y in spots[drawn]),
        "moves": [
            {"place": n, "before": line[n - 1], "score": line[n], "spot": spots[n].round(1)}
            | {"raises": bool(evidence[n - 1] > 0 or line[n] > line[n - 1])}
            for n in marked.tolist()
        ],
    }


def _about(corpus: Corpus, row: int, hide_text: bool, longest: int) -> dict[str, str]:
    text = "" if hide_text or corpus.texts is None else corpus.texts[row].as_py()
    facts = {
        name: corpus.instances[name][row]
        for name in ("timestamp", "id")
        if name in corpus.instances
    }
    return {"text": shorten(text, longest), **facts}


def _by_delay(delays: np.ndarray, truth: np.ndarray) -> str | None:
    deadlines, kinds = np.unique(delays[delays > 0], return_inverse=True)
    if not len(deadlines) or not truth.any():
        return None
    right, alerts = np.bincount(kinds, truth[delays > 0]).cumsum(), np.bincount(kinds).cumsum()
    shares = {"precision": right / alerts, "recall": right / truth.sum()}
    series = {name: (deadlines.tolist(), share.tolist()) for name, share in shares.items()}
    return figures.inline(figures.lines(series, "Texts read", "Of the alerts so far"))
