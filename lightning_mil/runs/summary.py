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
from lightning_mil.model.predictions import columns_of
from lightning_mil.reports import figures
from lightning_mil.runs.cells import SplitResult, target_of
from lightning_mil.tables.files import write_table
from lightning_mil.targets import Target

HONEST_BASELINES = ("majority", "tfidf", "full")


def write_summary(tests: list[SplitResult], out: Path) -> pd.DataFrame:
    results = pd.DataFrame([test["row"] for test in tests])
    write_table(out / "results.csv", results)
    summary = summarise(tests)
    write_table(out / "summary.csv", summary)
    mean, spread, names = summary["mean"], summary["deviation"].fillna(0), summary["method"]
    metrics = " or ".join(sorted({target_of(test).headline for test in tests}))
    names = summary["target"] + ": " + names if "target" in summary else names
    title = f"Test {metrics}: mean and standard deviation"
    plot = figures.ranking(names.tolist(), mean, mean - spread, mean + spread, title)
    figures.save(plot, out / "summary.png")
    return summary


def summarise(tests: list[SplitResult]) -> pd.DataFrame:
    """One row a method, best first, each set against the strongest baseline."""
    by_target = grouped_by("target", tests)
    tables = {name: _summary_of_target(group) for name, group in by_target.items()}
    if None in tables:
        return tables[None]
    return pd.concat(tables, names=["target"]).reset_index("target").reset_index(drop=True)


def grouped_by(column: str, tests: Sequence[SplitResult]) -> dict[Any, list[SplitResult]]:
    groups: dict[Any, list[SplitResult]] = {}
    for test in tests:
        groups.setdefault(test["row"].get(column), []).append(test)
    return groups


def out_of_fold(tests: list[SplitResult]) -> pd.DataFrame | None:
    """Every test bag's prediction by each method. A test that kept none adds none."""
    tables = []
    for test in (test for test in tests if "outputs" in test):
        target, row = target_of(test), test["row"]
        columns = {"bag": test["bags"], "target": target.name, "method": row["method"]}
        columns |= {"fold": row["fold"], "truth": target.decode(np.array(test["targets"]))}
        columns |= columns_of(target, np.array(test["outputs"]), _margin(test), test["shift"])
        columns |= {"seed": row["seed"]} | ({"group": test["people"]} if test["people"] else {})
        tables.append(pd.DataFrame(columns))
    if not tables:
        return None
    table = pd.concat(tables, ignore_index=True)
    return table[sorted(table, key=lambda name: name in ("seed", "group"))]


def _margin(test: SplitResult) -> Margin | None:
    if test.get("margin") is None:
        return None
    return Margin(**{key: test[key] for key in Margin._fields if key in test})


def _summary_of_target(tests: list[SplitResult]) -> pd.DataFrame:
    target = target_of(tests[0])
    metric = target.headline
    results = pd.DataFrame([test["row"] for test in tests])
    means = results.groupby("method")[metric].mean().sort_values(ascending=False, kind="stable")
    against = next((name for name in means.index if name in HONEST_BASELINES), None)
    rows, by_method = [], grouped_by("method", tests)
    for method in means.index:
        runs = results[results["method"] == method]
        # As the paper reports: of each fold's seeds, the one with the best validation score.
        chosen = runs.loc[runs[f"val_{metric}"].fillna(0).groupby(runs["fold"]).idxmax()]
        row = {
            "method": method,
            "runs": len(runs),
            "mean": means[method],
            "deviation": runs[metric].std(),
            "worst_seed": runs.groupby("seed")[metric].mean().min(),
            "best_validation": chosen[metric].mean(),
        }
        method_tests = by_method[method]
        low, high = interval(target, metric, *_by_seed(target, method_tests))
        row["low"], row["high"] = min(low, means[method]), max(high, means[method])
        row["chance"] = np.mean([target.chance(np.array(t["targets"])) for t in method_tests])
        row |= runs.filter(["witness_recall", "tokens_read", "seconds"]).mean().to_dict()
        other = "controls" if method.endswith("+controls") and "controls" in means else against
        if other and other != method:
            row |= {"against": other, **_paired_gain(target, method_tests, by_method[other])}
        rows.append(row)
    return pd.DataFrame(rows)


def pooled_folds(
    tests: Sequence[SplitResult], outputs_of: Callable[[SplitResult], np.ndarray]
) -> ScoredBags:
    """One method's folds as one test, since the scores of small folds are biased one by one."""
    folds = [
        ScoredBags(outputs_of(test), np.array(test["targets"]), np.array(test["groups"], object))
        for test in tests
    ]
    return ScoredBags.pooled(folds)


def _by_seed(target: Target, tests: Sequence[SplitResult]) -> list[ScoredBags]:
    return [
        pooled_folds(folds, lambda test: target.as_outputs(np.array(test["predicted"])))
        for folds in grouped_by("seed", tests).values()
    ]


def _paired_gain(
    target: Target, tests: list[SplitResult], rivals: list[SplitResult]
) -> dict[str, float]:
    """The mean gain on the same splits, with a 95% interval over groups."""
    split = itemgetter("seed", "fold")
    pairs = [
        (test, rival)
        for test, rival in product(tests, rivals)
        if split(test["row"]) == split(rival["row"]) and test["groups"] == rival["groups"]
    ]
    if not pairs:
        return {}
    sides = (_by_seed(target, side) for side in zip(*pairs, strict=True))
    low, high = gain_interval(target, *sides)
    gain = float(np.mean([a["row"][target.headline] - b["row"][target.headline] for a, b in pairs]))
    return {"gain": gain, "gain_low": min(low, gain), "gain_high": max(high, gain)}
