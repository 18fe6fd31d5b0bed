"""Finished runs side by side, on bags that none of them has learned from."""

import os
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lightning_mil.corpus.source import BagSource
from lightning_mil.errors import InputError
from lightning_mil.evaluation.intervals import ScoredBags, gained, scored
from lightning_mil.loading import load
from lightning_mil.store.outputs import OutFolder
from lightning_mil.tables.files import write_table
from lightning_mil.targets import Target

FEWEST_PEOPLE = 10


class RunTest(NamedTuple):
    """One run's outputs for one target."""

    target: Target
    scored: ScoredBags
    shift: np.ndarray  # added to the outputs to choose a class
    ids: pd.Index
    keys: np.ndarray  # hashes of the bags' texts

    def on_bags(self, ids: pd.Index) -> "RunTest":
        places = self.ids.get_indexer(ids)
        return self._replace(scored=self.scored.subset(places), ids=ids, keys=self.keys[places])

    @property
    def decided(self) -> ScoredBags:
        return self.scored._replace(outputs=self.scored.outputs + self.shift)


def compare_runs(
    runs: Sequence[str | os.PathLike[str]], out: Path, table: Any = None, **columns: Any
) -> pd.DataFrame:
    """On a labelled table or, without one, on the test bags that they share.

    Each is set against the first. ``columns`` are as in ``Predictor.test``.
    """
    listed = [] if isinstance(runs, str | os.PathLike) else [str(run) for run in runs]
    if len({Path(run).expanduser().resolve() for run in listed}) < max(len(listed), 2):
        raise InputError("--runs takes two or more different runs.")
    if (table.overlap if isinstance(table, BagSource) else columns.get("overlap")) == "allow":
        raise InputError("--data.overlap allow would flatter a run that has learned these bags.")
    if (out / "cells").exists():
        raise InputError(f"{out} holds a comparison of methods. Choose another --out.")
    if isinstance(table, BagSource):
        table = table.with_options(overlap="drop")
    elif table is not None:
        columns |= {"overlap": "drop"}
    tests, files = {}, []
    for run in listed:
        tests[run], inputs = _tests_of(run, table, columns)
        files += inputs
    if any(len(each) != 1 for each in tests.values()):
        names = [name for name in tests[listed[0]] if all(name in each for each in tests.values())]
        by_target = [{run: each[name] for run, each in tests.items()} for name in names]
    else:  # a lone target may have another name in each
        by_target = [{run: next(iter(each.values())) for run, each in tests.items()}]
    if not by_target:
        raise InputError("These runs have no target in common.")
    summary = pd.DataFrame([row for each in by_target for row in _rows(each, table is None)])
    with OutFolder(out, "compare", files).claimed():
        write_table(out / "summary.csv", summary)
    return summary


def _tests_of(
    run: str, table: Any, columns: dict[str, Any]
) -> tuple[dict[str, RunTest], list[Path]]:
    """By the target's name; and the files that were read."""
    predictor, tests = load(run), {}
    try:
        inputs = predictor.reader.held_out(table, columns, "test")
        output = predictor.model.read(inputs.bags)
    except InputError as error:
        raise InputError(f"{run}: {error}") from error
    for model, bags, read in predictor.model.by_target(inputs.bags, output):
        tested = ScoredBags(read.outputs.numpy(), bags.targets, bags.groups)
        shift, ids = model.decision_shift(read.is_controlled), pd.Index(bags.ids)
        tests[model.target.name] = RunTest(model.target, tested, shift, ids, bags.bag_keys)
    return tests, inputs.files()


def _rows(tests: dict[str, RunTest], has_several_tables: bool) -> list[dict[str, Any]]:
    shared = reduce(pd.Index.intersection, (test.ids for test in tests.values()))
    tests = {run: test.on_bags(shared) for run, test in tests.items()}
    # If any run knows that bags are of one person, every interval allows for it.
    groups = min((test.scored.groups for test in tests.values()), key=lambda each: len(set(each)))
    tests = {run: t._replace(scored=t.scored._replace(groups=groups)) for run, t in tests.items()}
    (against, first), rows = next(iter(tests.items())), []
    target, advice = first.target, "Give a labelled table in --data.path."
    if (n_people := len(set(groups))) < FEWEST_PEOPLE or not np.ptp(first.scored.truth):
        cause = f"Only {n_people} people are new to all of these runs, or all have one label."
        raise InputError(f"{cause} {advice}")
    for run, test in tests.items():
        if test.target.labels != target.labels:
            raise InputError(f"{run} and {against} have different classes, so no score is fair.")
        if not np.array_equal(test.scored.truth, first.scored.truth):
            raise InputError(f"{run} and {against} have different labels for a bag. {advice}")
        if has_several_tables and not np.array_equal(test.keys, first.keys):
            raise InputError(f"{run} and {against} have different texts for a bag. {advice}")
        row = {"target": target.name, "run": run, "n_bags": len(shared)}
        row |= scored(target, target.headline, test.decided).named(target.headline)
        row |= scored(target, target.ranking_metric, test.scored).named(target.ranking_metric)
        if run != against:
            row |= {"against": against} | gained(target, test.decided, first.decided).named("gain")
        rows.append(row)
    return rows
