"""A study's folds, pooled so that each bag is scored once."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax

from lightning_mil.bags import BagSet
from lightning_mil.corpus.splits import SplitCorpus
from lightning_mil.evaluation.comparison import breakdown, compared, subgroup_columns
from lightning_mil.evaluation.intervals import ScoredBags, scored
from lightning_mil.evaluation.people import by_person, mean_by_person
from lightning_mil.reports.page import confusion_of
from lightning_mil.runs.cells import SplitResult
from lightning_mil.runs.summary import grouped_by, out_of_fold, pooled_folds
from lightning_mil.study.comparisons import changes_within, outcomes_of
from lightning_mil.study.findings import length_matters
from lightning_mil.study.report import Result
from lightning_mil.study.sampling import means_by
from lightning_mil.tables.covariates import N_TEXTS
from lightning_mil.targets import LabelledBags, Target

METHODS = ("default", "tfidf", "controls", "default+controls")


def pooled_results(
    split: SplitCorpus, bags: BagSet, tests: list[SplitResult]
) -> tuple[list[Result], dict[str, pd.DataFrame]]:
    """Each target's result, and the tables of scores and predictions by the name of their files."""
    methods = METHODS if bags.texts is not None else (*METHODS, "majority")
    predictions = out_of_fold([test for test in tests if test["row"]["method"] in methods])
    assert predictions is not None
    results, parts = [], dict[str, list[pd.DataFrame]](summary=[], groups=[], subgroups=[])
    for target, known in zip(split.targets, split.targets.labelled(bags), strict=True):
        target_tests = [
            test for test in tests if test["row"].get("target", target.name) == target.name
        ]
        pooled, people = _pooled(target_tests, known.bags), known.bags.people
        ranked = _pooled(target_tests, known.bags, is_shifted=False)
        for method in filter(pooled.__contains__, methods):
            both = (pooled[method], ranked[method])
            parts["summary"].append(_summary(target, method, *both, people))
            if people is not None and changes_within(ranked[method].truth, people):
                parts["summary"].append(_by_level(target, method, ranked[method], people))
            if people is not None:
                parts["groups"].append(_by_group(target, method, *both, people))
        if columns := subgroup_columns(split.corpus.bags.iloc[known.places], known.bags):
            parts["subgroups"].append(breakdown(target, pooled["default"], known.bags, columns))
        results.append(_result(target, known, pooled, ranked, predictions))
    tables = {name: pd.concat(each, ignore_index=True) for name, each in parts.items() if each}
    tables["table"] = pd.DataFrame(row for result in results for row in _gains(result))
    tables["confusion"] = _confusion(results)
    return results, tables | {"predictions": predictions.drop(columns="seed")}


def _pooled(
    tests: list[SplitResult], bags: BagSet, is_shifted: bool = True
) -> dict[str, ScoredBags]:
    """By method, in the order of the bags. A median's classes are each fold's own.

    Shifted outputs are largest for the predicted class. The others give probabilities.
    """
    pooled = {}
    for method, folds in grouped_by("method", tests).items():
        tested = pooled_folds(
            folds, lambda t: np.add([t["outputs"]], t["shift"] if is_shifted else 0)
        )
        order = pd.Index([bag for test in folds for bag in test["bags"]]).get_indexer(bags.ids)
        pooled[method] = tested.subset(order)._replace(groups=bags.groups)
    return pooled


def _result(
    target: Target,
    known: LabelledBags,
    pooled: dict[str, ScoredBags],
    ranked: dict[str, ScoredBags],
    predictions: pd.DataFrame,
) -> Result:
    bags, language = known.bags, pooled["default"]
    tests = {"model": language}
    if "controls" in pooled:
        tests = {"model": pooled["default+controls"], "language": language}
    tests |= {name: pooled[name] for name in ("controls", "tfidf", "majority") if name in pooled}
    ranking = ranked["default+controls" if "controls" in pooled else "default"]
    scores, coverage = compared(target, tests, bags.people, ranking), None
    if not target.labels:
        rows = predictions.groupby(["target", "method"]).get_group((target.name, "default"))
        coverage = float(rows["truth"].between(rows["low"], rows["high"]).mean())
    n_people = len(set(bags.groups if bags.people is None else bags.people))
    needs_size_control = N_TEXTS not in bags.covariates and length_matters(target, bags)
    return Result(target, language, scores, n_people, coverage, needs_size_control)


def _gains(result: Result) -> Iterator[dict[str, Any]]:
    """Rows of the table for a paper: one target's gain over each baseline."""
    target, scores, metric = result.target, result.scores, result.target.headline
    about = {"target": target.name, "n": len(result.tested.truth), "n_people": result.n_people}
    language = scores.get(f"language_{metric}", scores[metric])
    of_language = "tfidf" if "gain_over_tfidf" in scores else "majority"
    for against, ours in ((of_language, language), ("controls", scores[metric])):
        if (key := f"gain_over_{against}") in scores:
            sides = {"against": against, "baseline": scores[f"{against}_{metric}"], "model": ours}
            gain = {"gain": scores[key], "low": scores[f"{key}_low"], "high": scores[f"{key}_high"]}
            yield about | {"metric": metric} | sides | gain


def _confusion(results: list[Result]) -> pd.DataFrame:
    rows = [
        (target.name, target.labels[true], target.labels[predicted], count)
        for target, tested, *_ in results
        if (counts := confusion_of(target, tested)) is not None
        for (true, predicted), count in np.ndenumerate(counts)
    ]
    return pd.DataFrame(rows, columns=["target", "truth", "prediction", "n_bags"])


def _summary(
    target: Target, method: str, tested: ScoredBags, ranked: ScoredBags, people: np.ndarray | None
) -> pd.DataFrame:
    both = (tested, ranked)
    levels = {"": both, "group_": tuple(by_person(each, people) for each in both)}
    return pd.DataFrame(
        {"target": target.name, "method": method, "metric": prefix + metric}
        | scored(target, metric, sample)._asdict()
        | {"n": len(sample.truth)}
        for prefix, (decided, calibrated) in levels.items()
        for metric in target.reported
        if (sample := calibrated if metric == "auroc" else decided) and len(set(sample.truth)) > 1
    )


def _by_level(target: Target, method: str, ranked: ScoredBags, people: np.ndarray) -> pd.DataFrame:
    """How well it tells people apart by their means, and a person's bags from each other.

    Classes are scored by their probabilities, all at once.
    """
    numbers, outputs = pd.factorize(people)[0], ranked.outputs[0]
    sides = (softmax(outputs, 1) if target.labels else outputs, outcomes_of(target, ranked.truth))
    means = [means_by(numbers, side) for side in sides]
    firsts = np.unique(numbers, return_index=True)[1]
    repeated = np.flatnonzero(np.bincount(numbers)[numbers] > 1)
    changes = [(side - mean[numbers])[repeated] for side, mean in zip(sides, means, strict=True)]
    between = [mean - means[1].mean(0) for mean in means]
    rows, number = [], Target.from_stored([])
    for level, bags, (predicted, truth) in (
        ("between", firsts, between),
        ("within", repeated, changes),
    ):
        level_bags = ranked.subset(bags.repeat(target.n_outputs))
        level_bags = level_bags._replace(outputs=predicted.reshape(1, -1, 1), truth=truth.ravel())
        rows += [
            {"target": target.name, "method": method, "metric": f"{level}_{metric}"}
            | scored(number, metric, level_bags)._asdict()
            | {"n": len(bags)}
            for metric in ("r2", "pearson_r")
        ]
    return pd.DataFrame(rows)


def _by_group(
    target: Target, method: str, tested: ScoredBags, ranked: ScoredBags, people: np.ndarray
) -> pd.DataFrame:
    """A person whose label changes has no truth."""
    outputs = mean_by_person(ranked.outputs[0], people)
    shifts = (mean_by_person(tested.outputs[0], people) - outputs).to_numpy()
    truth = pd.Series(target.decode(tested.truth)).groupby(people, sort=False)
    about = {"group": outputs.index, "target": target.name, "method": method}
    about["n_bags"] = truth.size().to_numpy()
    about["truth"] = truth.first().where(truth.nunique() == 1).to_numpy()
    return pd.DataFrame(about | target.columns(outputs.to_numpy(), shifts))
