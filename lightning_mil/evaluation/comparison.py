"""One target's scores beside its baselines', and broken down by subgroup."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from lightning_mil.bags import BagSet
from lightning_mil.evaluation.intervals import Score, ScoredBags, gained, scored
from lightning_mil.evaluation.people import by_person
from lightning_mil.tables.covariates import categorical
from lightning_mil.tables.labels import label_key
from lightning_mil.targets import Target

FEW_PEOPLE = 20
MOST_SUBGROUPS = 100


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
    """The covariates that are categories, and any subgroup. ``table`` has a row for each bag."""
    named = {"subgroup": table["subgroup"].to_numpy(object)} if "subgroup" in table else {}
    return categorical(bags.covariates) | named


def breakdown(
    target: Target, tested: ScoredBags, bags: BagSet, columns: Mapping[str, np.ndarray]
) -> pd.DataFrame:
    """The score and the error in each subgroup of each column, the largest first."""
    rows, people = [], bags.ids if bags.people is None else bags.people
    for column, cells in columns.items():
        keys = pd.Series(cells).map(label_key)
        for key in keys.value_counts().index[:MOST_SUBGROUPS]:
            members = np.flatnonzero(keys == key)
            subgroup, n_people = tested.subset(members), len(set(people[members]))
            can_score = target.labels or np.ptp(subgroup.truth)
            score = scored(target, target.headline, subgroup) if can_score else Score(*[np.nan] * 3)
            gaps = np.abs(target.decide(subgroup.outputs) - subgroup.truth)
            rows.append(
                {"target": target.name, "column": column, "subgroup": cells[members[0]] or "(none)"}
                | {"n_people": n_people, "n_bags": len(members), "metric": target.headline}
                | score._asdict()
                | {"error": float((gaps > 0 if target.labels else gaps).mean())}
                | {"small": n_people < FEW_PEOPLE}
            )
    return pd.DataFrame(rows)
