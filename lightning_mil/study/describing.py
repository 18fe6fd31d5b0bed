"""The first two tables of a paper: descriptive statistics, and the covariates' coefficients."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from lightning_mil.bags import BagSet
from lightning_mil.evaluation.clusters import lies_within
from lightning_mil.evaluation.least_squares import LeastSquares
from lightning_mil.study.comparisons import Comparison, outcomes_of, to_test
from lightning_mil.study.findings import FEWEST_USERS
from lightning_mil.study.regression import FEWEST_FREE, robust_variance, t_tests
from lightning_mil.study.sampling import Sampling
from lightning_mil.study.variables import as_variables
from lightning_mil.tables.covariates import N_TEXTS
from lightning_mil.targets import Targets
from lightning_mil.text.terms.tfidf import counted
from lightning_mil.text.terms.words import TermCounts

DESCRIPTIVES = ["variable", "category", "unit", "n", "share", "mean", "sd", "min", "max"]
COEFFICIENTS = ["target", "label", "term", "estimate", "low", "high", "p"]


def labels_and_covariates(targets: Targets, bags: BagSet) -> dict[str, pd.Series]:
    variables = {}
    for target, (places, truth) in zip(targets, targets.truths(bags.targets), strict=True):
        values = pd.Categorical.from_codes(truth, target.labels) if target.labels else truth
        variables[target.name] = pd.Series(values, places)
    return variables | dict(as_variables(bags.covariates).items())


def descriptives(variables: dict[str, pd.Series], bags: BagSet, sampling: Sampling) -> pd.DataFrame:
    """Over people for a variable that no person has two values of, and else over bags."""
    variables.setdefault(N_TEXTS, pd.Series(bags.sizes))
    if bags.texts is not None:
        counts = counted(TermCounts, bags.texts)
        lengths = counts.matrix[:, : len(counts.words)].sum(1)
        variables.setdefault("n_words", pd.Series(bags.sums(lengths[bags.rows].astype(float))))
    rows = (row for each in variables.items() for row in _described(*each, sampling))
    return pd.DataFrame(rows, columns=DESCRIPTIVES)


def _described(name: str, values: pd.Series, sampling: Sampling) -> Iterator[dict[str, Any]]:
    from statsmodels.stats.weightstats import DescrStatsW

    values = values[values.notna() & (sampling.weights[values.index] > 0)]
    kept = sampling.subset(values.index.to_numpy())
    is_trait, weights = lies_within(kept.people, values.to_numpy()), kept.weights
    if is_trait:
        weights = np.bincount(kept.person_numbers, weights * kept.shares)
        values = values[~pd.Series(kept.people).duplicated().to_numpy()]
    about = {"variable": name, "unit": "people" if is_trait else "bags"}
    if isinstance(values.dtype, pd.CategoricalDtype):
        for category in values.cat.categories:
            has_it = (values == category).to_numpy()
            share = weights[has_it].sum() / weights.sum()
            yield about | {"category": category, "n": has_it.sum(), "share": share}
    elif len(values):
        described = DescrStatsW(values.to_numpy(float), weights / weights.mean(), ddof=1)
        ends = {"min": values.min(), "max": values.max()}
        yield about | {"n": len(values), "mean": described.mean, "sd": described.std} | ends


def coefficients(comparison: Comparison) -> pd.DataFrame:
    """Of the target on the covariates alone, in their own units. Each person counts once."""
    target, sampling = comparison.target, comparison.sampling
    variables, rare = as_variables(comparison.bags.covariates), []
    for name in variables.select_dtypes("category"):
        n_people = pd.Series(sampling.people).groupby(variables[name], observed=True).nunique()
        is_rare = (n_people < FEWEST_USERS).sort_values(kind="stable")  # so the reference is not
        variables[name] = variables[name].cat.set_categories([*is_rare.index])
        rare += [f"{name}: {category}" for category in is_rare.index[is_rare]]
    terms = pd.get_dummies(variables, prefix_sep=": ", drop_first=True, dtype=float)
    terms.insert(0, "Intercept", 1.0, allow_duplicates=True)
    # A term that the earlier ones add up to has no coefficient of its own.
    left = np.abs(np.diagonal(np.linalg.qr(terms.to_numpy(), "r")))
    clusterings = sampling.clusterings
    degrees = min(len(terms) - terms.shape[1], *(numbers.max() for numbers in clusterings))
    if degrees < FEWEST_FREE:
        return pd.DataFrame(columns=COEFFICIENTS)
    terms = terms.loc[:, left > 1e-9 * np.linalg.norm(terms, axis=0)]
    n_rows, n_terms = terms.shape
    fit = LeastSquares(terms.to_numpy(), sampling.weights * sampling.shares, np.ones(n_rows, bool))
    if all(numbers.max() + 1 == n_rows for numbers in clusterings):  # the rows are independent
        clusterings, degrees = [], n_rows - n_terms
    leverage, tables = (fit.terms * fit.influence.T).sum(1, keepdims=True), []
    for label, outcome in to_test(target, outcomes_of(target, comparison.bags.targets)):
        scores = (fit.influence * fit.residuals(outcome)).T
        variances = robust_variance(scores, leverage, clusterings, n_terms)
        tests = t_tests(fit.coefficients(outcome), variances, degrees)
        tables.append(tests.assign(target=target.name, label=label, term=terms.columns))
    table = pd.concat(tables, ignore_index=True).rename(columns={"effect": "estimate"})
    # A robust standard error that rests on a few people is far too small.
    table.loc[table["term"].isin(rare), ["low", "high", "p"]] = np.nan
    return table[COEFFICIENTS]
