"""The tables and the plot of a comparison."""

from collections.abc import Callable, Sequence
from itertools import product
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lightning_mil.blend.conformal import Margin
from lightning_mil.evaluation.intervals import ScoredBags, gain_interval, interval
from lightning_mil.io.files import write_table
from lightning_mil.model.predictions import columns_of
from lightning_mil.reports import figures
from lightning_mil.runs.cells import Test, target_of
from lightning_mil.targets import Target

HONEST_BASELINES = ("majority", "tfidf", "full")


def write_summary(cells: list[Test], out: Path) -> pd.DataFrame:
    results = pd.DataFrame([cell["row"] for cell in cells])
    write_table(out / "results.csv", results)
    summary = summarise(cells)
    write_table(out / "summary.csv", summary)
    mean, spread, names = summary["mean"], summary["deviation"].fillna(0), summary["method"]
    metrics = " or ".join(sorted({target_of(cell).headline for cell in cells}))
    names = summary["target"] + ": " + names if "target" in summary else names
    title = f"Test {metrics}: mean and standard deviation"
    plot = figures.ranking(names.tolist(), mean, mean - spread, mean + spread, title)
    figures.save(plot, out / "summary.png")
    return summary


def summarise(cells: list[Test]) -> pd.DataFrame:
    """One row a method, best first, each set against the strongest baseline."""
    by_target = grouped_by("target", cells)
    tables = {name: _summary_of_target(tests) for name, tests in by_target.items()}
    if None in tables:
        return tables[None]
    return pd.concat(tables, names=["target"]).reset_index("target").reset_index(drop=True)


def grouped_by(column: str, tests: Sequence[Test]) -> dict[Any, list[Test]]:
    groups: dict[Any, list[Test]] = {}
    for test in tests:
        groups.setdefault(test["row"].get(column), []).append(test)
    return groups


def out_of_fold(cells: list[Test]) -> pd.DataFrame | None:
    """Every test bag's prediction by each method. A cell that kept none adds none."""
    tables = []
    for cell in (cell for cell in cells if "outputs" in cell):
        target, row = target_of(cell), cell["row"]
        columns = {"bag": cell["bags"], "target": target.name, "method": row["method"]}
        columns |= {"fold": row["fold"], "truth": target.decode(np.array(cell["targets"]))}
        columns |= columns_of(target, np.array(cell["outputs"]), _margin(cell), cell["shift"])
        columns |= {"seed": row["seed"]} | ({"group": cell["people"]} if cell["people"] else {})
        tables.append(pd.DataFrame(columns))
    if not tables:
        return None
    table = pd.concat(tables, ignore_index=True)
    return table[sorted(table, key=lambda name: name in ("seed", "group"))]


def _margin(cell: Test) -> Margin | None:
    if cell.get("margin") is None:
        return None
    return Margin(**{key: cell[key] for key in Margin._fields if key in cell})


def _summary_of_target(cells: list[Test]) -> pd.DataFrame:
    target = target_of(cells[0])
    metric = target.headline
    results = pd.DataFrame([cell["row"] for cell in cells])
    means = results.groupby("method")[metric].mean().sort_values(ascending=False, kind="stable")
    against = next((name for name in means.index if name in HONEST_BASELINES), None)
    rows, by_method = [], grouped_by("method", cells)
    for method in means.index:
        own = results[results["method"] == method]
        # As the paper reports: of each fold's seeds, the one with the best validation score.
        chosen = own.loc[own[f"val_{metric}"].fillna(0).groupby(own["fold"]).idxmax()]
        row = {
            "method": method,
            "runs": len(own),
            "mean": means[method],
            "deviation": own[metric].std(),
            "worst_seed": own.groupby("seed")[metric].mean().min(),
            "best_validation": chosen[metric].mean(),
        }
        tests = by_method[method]
        low, high = interval(target, metric, *_by_seed(target, tests))
        row["low"], row["high"] = min(low, means[method]), max(high, means[method])
        row["chance"] = np.mean([target.chance(np.array(cell["targets"])) for cell in tests])
        row |= own.filter(["witness_recall", "tokens_read", "seconds"]).mean().to_dict()
        other = "controls" if method.endswith("+controls") and "controls" in means else against
        if other and other != method:
            row |= {"against": other, **_paired_gain(target, tests, by_method[other])}
        rows.append(row)
    return pd.DataFrame(rows)


def pooled_folds(tests: Sequence[Test], outputs_of: Callable[[Test], np.ndarray]) -> ScoredBags:
    """One method's folds as one test, since the scores of small folds are biased one by one."""
    return ScoredBags.pooled(
        [
            ScoredBags(
                outputs_of(test), np.array(test["targets"]), np.array(test["groups"], object)
            )
            for test in tests
        ]
    )


def _by_seed(target: Target, cells: Sequence[Test]) -> list[ScoredBags]:
    by_seed = grouped_by("seed", cells).values()
    return [
        pooled_folds(each, lambda t: target.as_outputs(np.array(t["predicted"])))
        for each in by_seed
    ]


def _paired_gain(target: Target, tests: list[Test], rivals: list[Test]) -> dict[str, float]:
    """The mean gain on the same splits, with a 95% interval over groups."""
    split = itemgetter("seed", "fold")
    pairs = [
        (ours, theirs)
        for ours, theirs in product(tests, rivals)
        if split(ours["row"]) == split(theirs["row"]) and ours["groups"] == theirs["groups"]
    ]
    if not pairs:
        return {}
    sides = (_by_seed(target, side) for side in zip(*pairs, strict=True))
    low, high = gain_interval(target, *sides)
    gain = float(np.mean([a["row"][target.headline] - b["row"][target.headline] for a, b in pairs]))
    return {"gain": gain, "gain_low": min(low, gain), "gain_high": max(high, gain)}
