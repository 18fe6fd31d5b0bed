"""One target's scores beside its baselines', and broken down by subgroup."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from lightning_mil.bags import BagSet
from lightning_mil.evaluation.estimates import estimate
from lightning_mil.evaluation.intervals import Score, ScoredBags, gained, scored
from lightning_mil.evaluation.people import by_person
from lightning_mil.tables.covariates import categorical
from lightning_mil.tables.labels import label_key
from lightning_mil.targets import Target

FEW_PEOPLE = 20
MOST_SUBGROUPS = 100
UNKNOWN = Score(np.nan, np.nan, np.nan)


def compared(
    target: Target,
    tests: Mapping[str, ScoredBags],
    people: np.ndarray | None,
    ranking: ScoredBags | None = None,
) -> dict[str, float]:
    """``tests`` has the ``model``, any ``language`` and ``controls``, and the baselines.

    Their largest output is the predicted class. ``ranking`` has the model's without that shift.
    """
    model, metric = tests["model"], target.headline
    scores = scored(target, metric, model).named(metric)
    if len(set(model.truth)) > 1:
        scores |= scored(target, target.ranking_metric, ranking or model).named(
            target.ranking_metric
        )
    for name in [name for name in tests if name != "model"]:
        scores |= scored(target, metric, tests[name]).named(f"{name}_{metric}")
    scores[f"chance_{metric}"] = target.chance(model.truth)
    language = tests.get("language", model)
    for name, ours in (("majority", language), ("tfidf", language), ("controls", model)):
        if name in tests:
            scores |= gained(target, ours, tests[name]).named(f"gain_over_{name}")
    for name, prefix in (("model", "group_"), ("tfidf", "group_tfidf_")):
        if name in tests and (persons := by_person(tests[name], people)):
            scores |= scored(target, metric, persons).named(prefix + metric)
            scores["n_groups"] = len(persons.truth)
    return scores


def is_above_chance(target: Target, scores: Mapping[str, float], prefix: str = "") -> bool:
    """For a number, guessing is the mean, so the paired gain over that can show it too."""
    metric = target.headline
    chance, gain = scores.get(f"chance_{metric}", 0.0), scores.get("gain_over_majority_low", 0.0)
    beats_mean = not target.labels and gain > 0 and scores[prefix + metric] > 0
    return scores[f"{prefix}{metric}_low"] > chance or beats_mean


def subgroup_columns(table: pd.DataFrame, bags: BagSet) -> dict[str, np.ndarray]:
    """The covariates that are categories, and any subgroups. ``table`` has a row for each bag."""
    columns = table.filter(regex="^subgroup").items()
    named = {name.removeprefix("subgroup:"): cells.to_numpy(object) for name, cells in columns}
    return categorical(bags.covariates) | named


def breakdown(
    target: Target,
    tested: ScoredBags,
    bags: BagSet,
    columns: Mapping[str, np.ndarray],
    positive: int | None = -1,
) -> pd.DataFrame:
    """The score and the errors in each subgroup of each column, the largest first.

    The false positives and negatives are of the class ``positive``, or left out if that is None.
    """
    rows, people = [], bags.ids if bags.people is None else bags.people
    for column, cells in columns.items():
        keys = pd.Series(cells).map(label_key)
        for key in keys.value_counts().index[:MOST_SUBGROUPS]:
            members = np.flatnonzero(keys == key)
            subgroup, n_people = tested.subset(members), len(set(people[members]))
            can_score = target.labels or np.ptp(subgroup.truth)
            score = scored(target, target.headline, subgroup) if can_score else UNKNOWN
            gaps = np.abs(target.decide(subgroup.outputs) - subgroup.truth)
            rows.append(
                {"target": target.name, "column": column, "subgroup": cells[members[0]] or "(none)"}
                | {"n_people": n_people, "n_bags": len(members), "metric": target.headline}
                | score._asdict()
                | {"error": float((gaps > 0 if target.labels else gaps).mean())}
                | {"small": n_people < FEW_PEOPLE}
            )
            if target.labels and positive is not None:
                rates = error_rates(tested, positive % len(target.labels), (keys == key).to_numpy())
                rows[-1] |= {"positive": target.labels[positive], **rates}
    return pd.DataFrame(rows)


def error_rates(tested: ScoredBags, positive: int, is_member: np.ndarray) -> dict[str, float]:
    """A subgroup's false positive and false negative rates, and their gaps to all other bags."""
    is_positive, rates = tested.truth == positive, dict[str, float]()
    is_wrong = (tested.outputs[0].argmax(1) == positive) != is_positive
    for name, among in (("fpr", ~is_positive), ("fnr", is_positive)):
        wrong, inside, groups = is_wrong[among], is_member[among], tested.groups[among]
        rates[f"{name}_n"] = int(inside.sum())
        rates |= _share(wrong[inside], groups[inside]).named(name)
        rates |= _gap(wrong, inside, groups).named(f"{name}_gap")
    return rates


def _share(is_wrong: np.ndarray, groups: np.ndarray) -> Score:
    """One person's bags say nothing of other people, so their interval is as wide as can be."""
    if len(set(groups)) < 2:
        return Score(is_wrong.mean(), 0.0, 1.0) if len(groups) else UNKNOWN
    return Score(*(float(each[0]) for each in estimate(is_wrong, clusters=[groups])[:3]))


def _gap(is_wrong: np.ndarray, is_member: np.ndarray, groups: np.ndarray) -> Score:
    if is_member.all() or not is_member.any():
        return UNKNOWN
    if min(len(set(groups[is_member])), len(set(groups[~is_member]))) < 2:
        return Score(is_wrong[is_member].mean() - is_wrong[~is_member].mean(), -1.0, 1.0)
    terms = np.column_stack([np.ones(len(groups)), is_member])
    return Score(
        *(float(each[1]) for each in estimate(is_wrong, None, terms, clusters=[groups])[:3])
    )
