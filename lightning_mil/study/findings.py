"""What goes with each target, after the covariates: words, themes and planned measures."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pandas as pd
from scipy import sparse, stats

from lightning_mil.bags import BagSet
from lightning_mil.evaluation.clusters import adder
from lightning_mil.study.comparisons import Comparison, Level, compare
from lightning_mil.study.sampling import Sampling
from lightning_mil.study.themes import Themes
from lightning_mil.targets import LabelledBags, Target
from lightning_mil.text.terms.tfidf import counted
from lightning_mil.text.terms.words import TermCounts

FEWEST_USERS, LEAST_SHARE = 8, 0.02  # of the people, for a term to be tested
MOST_TERMS = 20_000
CELLS_AT_ONCE = 1_000_000
FOUND = 0.05  # the q below which a test is a finding
RESULTS = ["effect", "low", "high", "p", "q"]
COUNTS = ["n_bags", "n_people"]
# The file of each kind of test.
TABLES: dict[Level, dict[str, str]] = {
    "between": {"measure": "planned", "word": "words", "theme": "themes"},
    "within": {"measure": "planned-within", "word": "within", "theme": "themes-within"},
}


def open_search(
    comparisons: Sequence[Comparison], themes: Themes
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The tests of words and those of themes, which are one family."""
    n_themes, tables = len(themes.names), []
    of_themes = sparse.csr_array(adder(themes.of_texts).T)
    of_themes.resize(len(themes.of_texts), n_themes)
    for comparison in comparisons:
        for kept, table in _tests(comparison, of_themes, n_themes):
            tables.append(table.assign(kind="theme", name=np.array(themes.names, object)[kept]))
        if (texts := comparison.bags.texts) is not None:
            counts = counted(TermCounts, texts)
            for kept, table in _tests(comparison, counts.matrix, len(counts.words)):
                distinct, places = np.unique(kept, return_inverse=True)
                names = np.array(counts.terms(distinct), object)[places]
                tables.append(table.assign(kind="word", name=names))
    tests = _as_family(tables, comparisons)
    words, of_theme = (
        tests[tests["kind"] == kind][["target", "label", "name", *RESULTS, *COUNTS]]
        .rename(columns={"name": kind})
        .reset_index(drop=True)
        for kind in ("word", "theme")
    )
    return words, of_theme


def planned_tests(comparisons: Sequence[Comparison], measures: pd.DataFrame) -> pd.DataFrame:
    """``measures`` has a row for each labelled bag. Its tests are a family of their own."""
    tables = []
    for comparison in comparisons:
        scores = measures.to_numpy(float)[comparison.places]
        # A category that hardly anyone uses has the same score in nearly all bags.
        is_unusual = sparse.csr_array(~np.isclose(scores, np.median(scores, 0), 1e-9, 0))
        kept = np.flatnonzero(comparison.users(is_unusual) >= FEWEST_USERS)
        table = comparison.test(comparison.means(scores[:, kept]))
        tables.append(table.assign(name=measures.columns[kept[table.index.to_numpy(int)]]))
    tests = _as_family(tables, comparisons).rename(columns={"name": "measure"})
    return tests[["target", "label", "measure", *RESULTS]].reset_index(drop=True)


def _as_family(tables: Iterable[pd.DataFrame], comparisons: Sequence[Comparison]) -> pd.DataFrame:
    """With q, in order."""
    if not (tables := [table for table in tables if len(table)]):
        return pd.DataFrame(columns=["target", "label", "kind", "name", *RESULTS, *COUNTS])
    tests, targets = pd.concat(tables, ignore_index=True), [each.target for each in comparisons]
    tests["q"] = stats.false_discovery_control(tests["p"].to_numpy(float))
    order = tests["target"].map([each.name for each in targets].index)
    by = ["order", "p", "effect"]
    return tests.assign(order=order).sort_values(by, ascending=[True, True, False])


def _tests(
    comparison: Comparison, counts: sparse.csr_array, n_counted: int
) -> Iterator[tuple[np.ndarray, pd.DataFrame]]:
    """Tests of ``(texts, things)``, and the column of each. The first columns make up the whole."""
    of_bags = by_bag(comparison.bags, counts)
    users = comparison.users(of_bags)
    cutoff = np.sort(users)[-MOST_TERMS - 1] + 1 if len(users) > MOST_TERMS else 0
    common = np.flatnonzero(users >= max(FEWEST_USERS, LEAST_SHARE * comparison.n_people, cutoff))
    amounts = comparison.totals(of_bags[:, :n_counted]).sum(1).clip(1)[:, None]
    of_bags = of_bags[:, common]
    totals, n_bags = comparison.totals(of_bags).tocsc(), np.diff(of_bags.tocsc().indptr)
    step = max(CELLS_AT_ONCE // len(comparison.unit_of_row), 1)
    for start in range(0, len(common), step):
        # The root keeps a few heavy users from deciding.
        usage = np.sqrt(totals[:, start : start + step].toarray().astype(float) / amounts)
        tested = start + (table := comparison.test(usage)).index.to_numpy(int)
        yield common[tested], table.assign(n_bags=n_bags[tested], n_people=comparison.n_people)


def by_bag(bags: BagSet, of_texts: sparse.csr_array) -> sparse.csr_array:
    layout = (np.ones(len(bags.rows), np.float32), bags.rows, bags.offsets)
    return sparse.csr_array(layout, (len(bags), of_texts.shape[0])) @ of_texts


def length_matters(target: Target, bags: BagSet) -> bool:
    """Whether the number of texts alone clearly goes with the label, after the covariates."""
    sampling = Sampling(bags.groups, {}, np.ones(len(bags)))
    groups = compare(target, LabelledBags(np.arange(len(bags)), bags), sampling, "between")
    if groups is None:
        return False
    tests = groups.test(groups.means(np.log(groups.bags.sizes)[:, None]))
    return bool((tests["p"] < 0.001 / target.n_outputs).any())
