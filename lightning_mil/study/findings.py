"""Words, phrases and themes that go with each target, after the covariates.

The unit is the group, since one person's bags are no independent evidence.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg, sparse, stats

from lightning_mil.bags import BagSet
from lightning_mil.covariates import Covariate
from lightning_mil.targets import Target, Targets
from lightning_mil.text.tfidf import counted
from lightning_mil.text.words import TermCounts

FEWEST_USERS, LEAST_SHARE = 8, 0.02  # of the groups, for a term to be tested
MOST_TERMS = 20_000
FEWEST_FREE = 5  # degrees of freedom
CELLS_AT_ONCE = 2_000_000
FOUND = 0.05  # the q below which a test is a finding
COLUMNS = ["effect", "low", "high", "p", "q", "n_bags", "n_people"]


class Units(NamedTuple):
    """The groups on which one target is tested."""

    texts: sparse.csr_array  # (groups, the corpus's texts): 1 for a group's own
    bags: BagSet
    outcomes: np.ndarray  # (groups, outputs): the mean value, or the share of each class
    controls: np.ndarray  # (groups, columns)


def units_of(target: Target, bags: BagSet) -> Units:
    """A bag that lacks a covariate is left out: its words could stand in for that covariate."""
    parts = [Covariate.of(name, own).columns(own) for name, own in bags.covariates.items()]
    complete = np.flatnonzero(np.all([np.ones(len(bags), bool), *(has for _, has in parts)], 0))
    controls = np.hstack([np.ones((len(bags), 1)), *(columns for columns, _ in parts)])[complete]
    bags = bags.subset(complete)
    groups, names = pd.factorize(bags.groups)
    values = np.eye(target.n_outputs)[bags.targets] if target.labels else bags.targets[:, None]
    ones, shape = np.ones(len(bags.rows), np.float32), (len(names), len(bags.keys))
    texts = sparse.csr_array((ones, (groups[bags.owners], bags.rows)), shape)
    means = (pd.DataFrame(each).groupby(groups).mean().to_numpy() for each in (values, controls))
    return Units(texts, bags, *means)


def associations(usage: np.ndarray, outcome: np.ndarray, controls: np.ndarray) -> pd.DataFrame:
    """For each column of ``usage``: its standardised coefficient in a regression of the outcome.

    The standard error is the larger of the classical one and HC3. Each alone is far too small for
    some rare words: the first if a rare class has the word, and the second if it lacks it.
    """
    basis = linalg.orth(controls)
    free = len(outcome) - basis.shape[1] - 1
    x, y = usage - basis @ (basis.T @ usage), outcome - basis @ (basis.T @ outcome)
    variation = (x**2).sum(0)
    can_tell = free >= FEWEST_FREE and np.ptp(outcome) > 0 and y.std() > 1e-8 * outcome.std()
    tested = np.flatnonzero(can_tell & (variation > 1e-10 * (usage**2).sum(0)))
    if not len(tested):
        return pd.DataFrame(columns=COLUMNS[:4], dtype=float)
    x, variation = x[:, tested], variation[tested]
    slopes = y @ x / variation
    residuals, influence = y[:, None] - x * slopes, x / variation
    leverage = (basis**2).sum(1)[:, None] + x * influence
    robust = ((influence * residuals / (1 - leverage).clip(1e-8)) ** 2).sum(0)
    error = np.sqrt(np.maximum((residuals**2).sum(0) / free / variation, robust)).clip(1e-150)
    scale, margin = usage[:, tested].std(0) / outcome.std(), stats.t.ppf(0.975, free) * error
    ends = {"effect": slopes, "low": slopes - margin, "high": slopes + margin}
    p = 2 * stats.t.sf(np.abs(slopes) / error, free)
    return pd.DataFrame({name: scale * end for name, end in ends.items()} | {"p": p}, tested)


def findings(
    targets: Targets, bags: BagSet, themes: np.ndarray, theme_names: Sequence[str]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """``words.csv`` and ``themes.csv``. ``themes`` has each text's. All tests are one family."""
    of_themes = sparse.csr_array(
        (np.ones(len(themes), np.float32), (np.arange(len(themes)), themes)),
        (len(themes), len(theme_names)),
    )
    tables = []
    for target, known in zip(targets, targets.labelled(bags), strict=True):
        units = units_of(target, known.bags)
        for kept, table in _tests(target, units, of_themes, of_themes.shape[1]):
            tables.append(table.assign(kind="theme", name=np.array(theme_names, object)[kept]))
        if bags.texts is not None:
            counts = counted(TermCounts, bags.texts)
            for kept, table in _tests(target, units, counts.matrix, len(counts.words)):
                tables.append(table.assign(kind="word", name=counts.terms(kept)))
    if not tables:
        tables = [pd.DataFrame(columns=["target", "label", "kind", "name", "mirror", *COLUMNS])]
    tests = pd.concat(tables, ignore_index=True)
    tests["q"] = stats.false_discovery_control(tests["p"].to_numpy(float)) if len(tests) else []
    # Of two classes, one's test is the other's. It counts once, and is listed for both.
    twins = tests[tests["mirror"] != ""]
    opposite = {"effect": -twins["effect"], "low": -twins["high"], "high": -twins["low"]}
    tests = pd.concat([tests, twins.assign(label=twins["mirror"], **opposite)])
    order = tests["target"].map(targets.names.index)
    tests = tests.assign(order=order).sort_values(
        ["order", "p", "effect"], ascending=[True, True, False]
    )
    words, of_theme = (
        tests[tests["kind"] == kind][["target", "label", "name", *COLUMNS]]
        .rename(columns={"name": kind})
        .reset_index(drop=True)
        for kind in ("word", "theme")
    )
    return words, of_theme


def _tests(
    target: Target, units: Units, counts: sparse.csr_array, n_counted: int
) -> Iterator[tuple[np.ndarray, pd.DataFrame]]:
    """Some columns of ``(texts, things)``, and their tests. The first columns make up the whole."""
    if not len(units.bags):
        return
    totals = units.texts @ counts
    users = np.bincount(totals.indices, minlength=counts.shape[1])
    cutoff = np.sort(users)[-MOST_TERMS - 1] + 1 if len(users) > MOST_TERMS else 0
    common = np.flatnonzero(users >= max(FEWEST_USERS, LEAST_SHARE * totals.shape[0], cutoff))
    amounts = totals[:, :n_counted].sum(1).clip(1)[:, None]
    bags, totals = units.bags, totals[:, common].tocsc()
    by_bag = sparse.csr_array(
        (np.ones(len(bags.rows), np.float32), bags.rows, bags.offsets), (len(bags), counts.shape[0])
    )
    n_bags = np.bincount((by_bag @ counts[:, common]).indices, minlength=len(common))
    labels, step = target.labels or ("",), max(CELLS_AT_ONCE // totals.shape[0], 1)
    mirror = labels[0] if len(labels) == 2 else ""
    for start in range(0, len(common), step):
        # The root keeps a few heavy users from deciding.
        usage = np.sqrt(totals[:, start : start + step].toarray().astype(float) / amounts)
        for label, outcome in [*zip(labels, units.outcomes.T, strict=True)][bool(mirror) :]:
            table = associations(usage, outcome, units.controls)
            tested = start + table.index.to_numpy(int)
            about = {"target": target.name, "label": label, "mirror": mirror}
            if len(table):
                yield (
                    common[tested],
                    table.assign(**about, n_bags=n_bags[tested], n_people=len(usage)),
                )


def length_matters(target: Target, bags: BagSet) -> bool:
    """Whether the number of texts alone clearly goes with the label, after the covariates."""
    units = units_of(target, bags)
    if not len(units.bags):
        return False
    sizes = pd.Series(np.log(units.bags.sizes)).groupby(pd.factorize(units.bags.groups)[0]).mean()
    tests = (associations(sizes.to_numpy()[:, None], y, units.controls) for y in units.outcomes.T)
    return any((table["p"] < 0.001 / target.n_outputs).any() for table in tests)
