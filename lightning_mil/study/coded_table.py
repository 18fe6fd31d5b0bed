"""Formulas that name a code, estimated from the model's predictions and people's verdicts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from lightning_mil.evaluation.clusters import adder, crossed
from lightning_mil.evaluation.estimates import estimate
from lightning_mil.study.formulas import FEWEST_PEOPLE, Formula, rare_categories
from lightning_mil.study.sampling import Sampling, means_by
from lightning_mil.study.shares import CodedTexts, Shares, regression_on_shares
from lightning_mil.study.variables import outcomes_in

FEWEST_DRAWN = 20  # texts
FEWEST_ANSWERS, FEWEST_PAIRS = 5, 10  # for a code on the right: of yes and of no, and of bags
FEW_WITH_SEVERAL = 0.02  # of the bags. If fewer have several texts, their pairs hardly matter
MOST_LEFT_OUT = 0.25  # of the texts, for being in rare categories
ENDS = ["estimate", "low", "high"]
JUDGE_MORE = "Judge more texts that suggest or review draws."


class Regression(NamedTuple):
    table: pd.DataFrame  # rows of estimates.csv
    rare: list[str]  # the categories that were left out


@dataclass(frozen=True)
class CodedTable:
    """It has a row for each text."""

    codes: Mapping[str, CodedTexts]
    variables: pd.DataFrame  # the labels and columns that formulas name
    owners: np.ndarray  # the bag of each text
    originals: np.ndarray  # texts that are the same have one number, and share an answer
    sampling: Sampling  # of the texts' bags

    def subset(self, texts: np.ndarray) -> "CodedTable":
        return CodedTable(
            {name: code.subset(texts) for name, code in self.codes.items()},
            self.variables.iloc[texts].reset_index(drop=True),
            crossed(self.owners[texts]),
            self.originals[texts],
            self.sampling.subset(texts),
        )

    def having(self, names: Sequence[str]) -> "CodedTable":
        """With only these codes and columns, and the texts that have all of them."""
        codes = {name: self.codes[name] for name in names if name in self.codes}
        variables = self.variables[[name for name in names if name not in codes]]
        is_usable = variables.notna().all(axis=1).to_numpy() & (self.sampling.weights > 0)
        is_usable &= np.all([code.is_covered for code in codes.values()], 0)
        return replace(self, codes=codes, variables=variables).subset(np.flatnonzero(is_usable))

    @property
    def is_drawn(self) -> np.ndarray:
        """For every code. Copies of one text count once."""
        is_drawn = np.all([code.weights > 0 for code in self.codes.values()], 0)
        return np.asarray(is_drawn & ~pd.Index(self.originals).duplicated())

    @property
    def weights(self) -> np.ndarray:
        """Each person counts once, or by their survey weight, whatever their bags and texts."""
        bags = self.sampling.subset(np.unique(self.owners, return_index=True)[1])
        return np.asarray((bags.weights * bags.shares / np.bincount(self.owners))[self.owners])

    @property
    def clusters(self) -> list[np.ndarray]:
        return [self.sampling.person_numbers, *self.sampling.clusters.values()]

    def regression(self, formula: Formula) -> Regression:
        usable = self.having(formula.names)
        lacking = [name for name in usable.variables if self.variables[name].isna().any()]
        among = f"those who have {' and '.join(lacking)}" if lacking else "everyone"
        if (n_drawn := usable.is_drawn.sum()) < FEWEST_DRAWN:
            raise formula.error(
                f"needs people's verdicts on {' and '.join(usable.codes)} for {FEWEST_DRAWN} texts "
                f"that were drawn with a known chance. Among {among} there are {n_drawn}. Other "
                f"verdicts only train the model. {JUDGE_MORE}"
            )
        people = pd.Series(usable.sampling.people)
        is_rare, rare = rare_categories(usable.variables, people, [usable.is_drawn])
        if is_rare.mean() > MOST_LEFT_OUT:
            raise formula.error(
                f"has {len(rare):,} categories in which under {FEWEST_PEOPLE} people have a judged "
                f"text, such as {rare[0]}. Merge them, or judge more texts."
            )
        kept = usable.subset(np.flatnonzero(~is_rare))
        among += f" except those with {' or '.join(rare)}" * bool(rare)
        if not all(self.codes[name].is_covered.all() for name in usable.codes):
            among += ", in the texts that were there to be drawn"
        counts = {"n_people": len(set(kept.sampling.people)), "n_drawn": kept.is_drawn.sum()}
        table = kept._coefficients(formula).assign(among=among, **counts)
        table.insert(0, "formula", formula.text)
        return Regression(table, rare)

    def of_code(self, name: str, terms: np.ndarray | None = None) -> np.ndarray:
        """``(3, terms)``: the regression of a code's answers on the terms, or their mean."""
        answers, predictions, stands_for, *_ = self.codes[name]
        fit = estimate(
            np.where(stands_for > 0, answers, np.nan),
            predictions,
            terms,
            weights=self.weights,
            chances=1 / stands_for.clip(1),
            clusters=self.clusters,
            copies=self.originals,
            is_share=True,
        )
        return np.array(fit[:3])

    def _coefficients(self, formula: Formula) -> pd.DataFrame:
        """A column that changes within a bag cuts it into parts, each with its own shares."""
        parts = crossed(self.owners, *(column.to_numpy() for _, column in self.variables.items()))
        firsts, weights = np.unique(parts, return_index=True)[1], adder(parts) @ self.weights
        known, clusters = self.variables.iloc[firsts], [ids[firsts] for ids in self.clusters]
        names, multiples = formula.multiples(known, [*self.codes])
        scores = [np.ones(len(parts)), *(code.scores for code in self.codes.values())]
        measured = means_by(parts, np.column_stack(scores))
        terms = np.einsum("bc,bcv->bv", measured, multiples)
        formula.require_distinct(terms[np.unique(parts[self.is_drawn])], "judged")
        # An outcome is a multiple of the constant, or of a share.
        is_code = formula.outcome in self.codes
        outcomes = {"": np.ones(len(known))} if is_code else outcomes_in(known[formula.outcome])
        factor = np.eye(len(scores))[int(is_code)]  # the outcome's code is the first
        tables = []
        for label, multiple in outcomes.items():
            outcome = np.outer(multiple, factor)
            if self.codes.keys() & set(formula.variables):
                self._require_pairs(formula, parts)
                shares = Shares.from_texts([*self.codes.values()], parts, self.originals)
                variables, linked = np.dstack([multiples, outcome]), self._sharing_answers(parts)
                valid = regression_on_shares(shares, variables, weights, [*clusters, linked])
            else:
                valid = self.of_code(formula.outcome, terms[parts])
            values = (measured * outcome).sum(1)
            uncorrected = estimate(values, None, terms, weights=weights, clusters=clusters)[:3]
            columns = [*ENDS, *(f"uncorrected_{end}" for end in ENDS)]
            figures = dict(zip(columns, [*valid, *uncorrected], strict=True))
            tables.append(pd.DataFrame({"term": names} | figures | {"label": label}))
        return pd.concat(tables, ignore_index=True)

    def _sharing_answers(self, parts: np.ndarray) -> np.ndarray:
        """A clustering in which parts are together if they hold copies of one judged text."""
        judged = np.flatnonzero(np.any([code.weights > 0 for code in self.codes.values()], 0))
        n_copies = np.bincount(self.originals)[self.originals[judged]]
        last = judged[np.argsort(n_copies, kind="stable")]  # the most copied text decides
        clustering = -1 - np.arange(parts.max() + 1)
        clustering[parts[last]] = self.originals[last]
        return clustering

    def _require_pairs(self, formula: Formula, parts: np.ndarray) -> None:
        """And enough of both answers."""
        for name in filter(self.codes.__contains__, formula.variables):
            answers = self.codes[name].answers[self.is_drawn]
            if min(n_yes := (answers > 0).sum(), n_no := (answers < 1).sum()) < FEWEST_ANSWERS:
                raise formula.error(
                    f"has {name} on the right, which needs {FEWEST_ANSWERS} drawn texts with each "
                    f"answer. There are {n_yes} with a yes and {n_no} with a no. {JUDGE_MORE}"
                )
        is_distinct = ~pd.Index(crossed(parts, self.originals)).duplicated()
        is_judged = np.isin(self.originals, self.originals[self.is_drawn])
        has_several, has_pair = (
            np.bincount(parts, is_distinct & among) > 1 for among in (True, is_judged)
        )
        needed = min(FEWEST_PAIRS, has_several.sum() // 2)
        if has_pair.sum() < needed and has_several.mean() > FEW_WITH_SEVERAL:
            raise formula.error(
                f"has a code on the right, so it needs {needed} bags with two judged texts each, "
                f"to tell how alike one person's texts are. There are {has_pair.sum()}. "
                f"{JUDGE_MORE} At least one in seven of those is such a second text."
            )
