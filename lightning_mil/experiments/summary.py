"""The tables and the plot of a comparison."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lightning_mil.evidence import figures
from lightning_mil.files import write_table
from lightning_mil.pipeline.scoring import central_range, resample_groups, weighted_scores
from lightning_mil.tasks.metrics import headline_name

HONEST_BASELINES = ("majority", "tfidf", "full")


def write_summary(cells: list[dict[str, Any]], out: Path) -> pd.DataFrame:
    results = pd.DataFrame([cell["row"] for cell in cells])
    write_table(out / "results.csv", results)
    summary = summarise(cells)
    write_table(out / "summary.csv", summary)
    metric = headline_name(cells[0]["n_classes"])
    mean, spread = summary["mean"], summary["deviation"].fillna(0)
    title = f"Test {metric}: mean and standard deviation"
    plot = figures.ranking(summary["method"].tolist(), mean, mean - spread, mean + spread, title)
    figures.save(plot, out / "summary.png")
    return summary


def summarise(cells: list[dict[str, Any]], against: str | None = None) -> pd.DataFrame:
    """One row a method, best first, each set against the strongest baseline or ``against``."""
    metric = headline_name(cells[0]["n_classes"])
    results = pd.DataFrame([cell["row"] for cell in cells])
    means = results.groupby("method")[metric].mean().sort_values(ascending=False, kind="stable")
    against = against or next((name for name in means.index if name in HONEST_BASELINES), None)
    rows = []
    for method in means.index:
        own = results[results["method"] == method]
        # As the paper reports: of each fold's seeds, the one with the best validation score.
        chosen = own.loc[own.groupby("fold")[f"val_{metric}"].idxmax()]
        row = {
            "method": method,
            "runs": len(own),
            "mean": means[method],
            "deviation": own[metric].std(),
            "worst_seed": own.groupby("seed")[metric].mean().min(),
            "best_validation": chosen[metric].mean(),
        }
        row |= own.filter(["witness_recall", "seconds"]).mean().to_dict()
        if against and against != method:
            row |= {"against": against, **_paired_gain(cells, method, against, metric)}
        rows.append(row)
    return pd.DataFrame(rows)


def _paired_gain(
    cells: list[dict[str, Any]], method: str, other: str, metric: str
) -> dict[str, float]:
    """The mean gain on the same splits, with a 95% bootstrap interval over groups."""
    by_split = {(c["row"]["method"], c["row"]["seed"], c["row"]["fold"]): c for c in cells}
    pairs = [
        (cell, by_split[other, *key[1:]])
        for key, cell in by_split.items()
        if key[0] == method and (other, *key[1:]) in by_split
    ]
    pairs = [(ours, theirs) for ours, theirs in pairs if ours["groups"] == theirs["groups"]]
    if not pairs:
        return {}
    # A group that several seeds test is drawn for all at once: it is still only one person.
    groups = pd.Index(sorted({group for cell, _ in pairs for group in cell["groups"]}))
    draws = resample_groups(len(groups))

    def resampled(cell: dict[str, Any]) -> np.ndarray:
        weights = draws[:, groups.get_indexer(cell["groups"])]
        predicted, targets = np.array(cell["predicted"]), np.array(cell["targets"])
        return weighted_scores(weights, predicted, targets, cell["n_classes"])

    low, high = central_range(np.mean([resampled(a) - resampled(b) for a, b in pairs], 0))
    gain = float(np.mean([a["row"][metric] - b["row"][metric] for a, b in pairs]))
    return {"gain": gain, "gain_low": low, "gain_high": high}
