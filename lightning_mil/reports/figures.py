"""Figures, drawn without pyplot and so without a display."""

import base64
import io
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import TightLayoutEngine
from matplotlib.rcsetup import cycler
from matplotlib.ticker import MaxNLocator
from sklearn.manifold import TSNE

from lightning_mil.evaluation.metrics import calibration_bins
from lightning_mil.tables.files import replacing

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000")
MARKERS = "o^sDv<>P*X"
GLYPHS = "\u25cf\u25b2\u25a0\u25c6\u25bc\u25c0\u25b6\u271a\u2605\u2716"  # the same, as text
MOST_POINTS = 3000
STYLE: Any = {
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 10,
    "legend.frameon": False,
    "svg.fonttype": "none",  # the browser has the fonts for any script
    "svg.hashsalt": "lightning_mil",  # so that a rerun writes the same bytes
    "text.parse_math": False,  # a label with dollar signs stays text
}


@contextmanager
def _style() -> Iterator[None]:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


@contextmanager
def drawing(x: str = "", y: str = "", size: tuple[float, float] = (4.4, 3.0)) -> Iterator[Axes]:
    """Labelled axes in our style."""
    with _style():
        axes = Figure(size).subplots()
        axes.set(xlabel=x, ylabel=y)
        yield axes


def svg(axes: Axes) -> bytes:
    _write(axes, drawn := io.BytesIO(), format="svg", metadata={"Date": None})
    return drawn.getvalue()


def save(axes: Axes, path: Path) -> None:
    with replacing(path) as partial:
        _write(axes, partial, dpi=150)


def _write(axes: Axes, file: Any, **options: Any) -> None:
    figure: Any = axes.get_figure(root=True)
    with _style():
        TightLayoutEngine(pad=0.4).execute(figure)  # a figure that owns one is drawn twice
        figure.savefig(file, **options)


def inline(figure: Axes | bytes) -> str:
    """The figure as an address that an ``img`` tag takes."""
    drawn = figure if isinstance(figure, bytes) else svg(figure)
    return "data:image/svg+xml;base64," + base64.b64encode(drawn).decode()


def lines(series: Mapping[str, tuple[Sequence[float], Sequence[float]]], x: str, y: str) -> Axes:
    with drawing(x, y) as axes:
        for number, (name, (xs, ys)) in enumerate(series.items()):
            axes.plot(xs, ys, marker=MARKERS[number % len(MARKERS)], markersize=4, label=name)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        if len(series) > 1:
            axes.legend()
    return axes


def calibration(confidence: np.ndarray, right: np.ndarray) -> Axes:
    bins = calibration_bins(confidence)
    with drawing("Probability of the predicted class", "Share that is right") as axes:
        axes.plot([0, 1], [0, 1], color="grey", linestyle=":")
        for members in (bins == number for number in np.unique(bins)):
            point = (confidence[members].mean(), right[members].mean())
            axes.scatter(*point, s=15 + 250 * members.mean(), color=COLOURS[0], clip_on=False)
            axes.annotate(
                str(members.sum()), point, (0, -18), textcoords="offset points", ha="center"
            )
        axes.set(xlim=(max(confidence.min() - 0.1, 0), 1.02), ylim=(-0.1, 1.05))
    return axes


def predicted_against_true(predicted: np.ndarray, targets: np.ndarray) -> Axes:
    shown = slice(None, None, len(targets) // MOST_POINTS + 1)
    predicted, targets = predicted[shown], targets[shown]
    with drawing("True value", "Prediction") as axes:
        axes.axline((targets.mean(), targets.mean()), slope=1, color="grey", linestyle=":")
        axes.scatter(targets, predicted, s=12, alpha=0.6)
    return axes


def bag_map(representations: np.ndarray, values: np.ndarray, labels: Sequence[str]) -> Axes:
    """t-SNE of bag representations, coloured by class or value."""
    # Identical points make t-SNE divide by zero.
    jitter = np.random.default_rng(0).normal(0, 1e-4, (len(values), representations.shape[1] + 2))
    jitter[:, 2:] += representations
    layout = TSNE(perplexity=min(30, (len(values) - 1) / 3), max_iter=400, random_state=0)
    x, y = layout.fit_transform(jitter).T
    with drawing() as axes:
        axes.set(xticks=[], yticks=[])
        axes.spines[:].set_visible(False)
        if not labels:
            axes.figure.colorbar(axes.scatter(x, y, c=values, s=14, cmap="cividis"))
            return axes
        for n in range(len(labels)):
            axes.scatter(x[values == n], y[values == n], s=14, marker=MARKERS[n % len(MARKERS)])
    return axes


def map_key(labels: Sequence[str]) -> list[tuple[str, str, str]]:
    """Each class's colour, mark and name. A page can wrap long names, and a figure cannot."""
    return list(zip(cycle(COLOURS), cycle(GLYPHS), labels))


def confusion(counts: np.ndarray, labels: Sequence[str]) -> Axes:
    with drawing("Predicted", "True", (3.5 + 0.4 * len(labels), 2.5 + 0.4 * len(labels))) as axes:
        axes.imshow(counts, cmap="Blues", vmin=0, vmax=2 * counts.max())
        for (row, column), count in np.ndenumerate(counts):
            axes.text(column, row, str(count), ha="center", va="center")
        names = [textwrap.fill(label[:60], 16) for label in labels]
        axes.set_xticks(range(len(labels)), names, rotation=45, ha="right")
        axes.set_yticks(range(len(labels)), names)
    return axes


def coverage(curve: Any) -> Axes:
    with drawing("Coverage: share that is not neutral", "Precision") as axes:
        axes.plot(curve["coverage"], curve["precision"])
    return axes


def growth(points: Any, chance: float, x: str, y: str) -> Axes:
    """A table's scores and their intervals, over its sizes on a log scale."""
    sizes = points["size"].tolist()
    with drawing(x, y) as axes:
        axes.axhline(chance, color="grey", linestyle=":")
        axes.fill_between(sizes, points["low"], points["high"], alpha=0.2)
        axes.plot(sizes, points["score"], marker="o")
        axes.set_xscale("log")
        axes.set_xticks(sizes, [f"{size:g}" for size in sizes])
        axes.minorticks_off()
    return axes


def ranking(names: Sequence[str], values: Any, low: Any, high: Any, x: str) -> Axes:
    """Values with intervals, the first on top."""
    with drawing(x, size=(6.0, 1.0 + 0.28 * len(names))) as axes:
        places = np.arange(len(names))[::-1]
        axes.hlines(places, low, high, color=COLOURS[4])
        axes.scatter(values, places, zorder=3)
        axes.set_yticks(places, [name[:48] for name in names])
        axes.set_ylim(-0.7, len(names) - 0.3)
    return axes
