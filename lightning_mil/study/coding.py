"""A study's codebook: its verdicts, the model that they train, and the tables of its codes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from lightning_mil.data import BagDataModule
from lightning_mil.data.view import DataView
from lightning_mil.options import as_list
from lightning_mil.recipes.recipe import Recipe
from lightning_mil.study import trends
from lightning_mil.study.coded_table import ENDS, FEWEST_DRAWN, CodedTable, Regression
from lightning_mil.study.formulas import FEWEST_PEOPLE
from lightning_mil.study.questions import Questions
from lightning_mil.study.report import Study
from lightning_mil.study.sampling import Sampling, means_by
from lightning_mil.study.separating import for_codes, placement_of
from lightning_mil.study.shares import CodedTexts
from lightning_mil.study.variables import (
    bag_columns,
    changing_columns,
    label_columns,
    weights_of,
    with_dates_read,
)
from lightning_mil.verdicts.agreement import Agreement
from lightning_mil.verdicts.answers import are_labels_of, pool_corpus
from lightning_mil.verdicts.checks import check_codebook
from lightning_mil.verdicts.judged import JudgedTexts
from lightning_mil.verdicts.loop import ReviewLoop


class Coding:
    """Making it reads and checks the verdicts and the formulas' columns. It embeds nothing."""

    def __init__(
        self, recipe: Recipe, questions: Questions, labelled: BagDataModule | None
    ) -> None:
        """``labelled`` is the data of the study's labels, if it has any."""
        self.codebook, self.formulas = questions.codebook, questions.formulas_of_codes
        unlabelled, self.labelled = for_codes(recipe.data, self.codebook, bool(labelled)), labelled
        names = dict.fromkeys(
            n for each in self.formulas for n in each.names if n not in self.codebook
        )
        labels = label_columns(labelled, [*names]) if labelled else {}
        columns = [name for name in names if name not in labels]
        self.data = data = unlabelled.with_options(text_columns=(*columns,))
        check_codebook(data)
        neutral_terms = recipe.model.neutral_terms_for(data)
        self.view = DataView(data, placement_of(recipe), neutral_terms=neutral_terms)
        self.corpus, self.verdicts = data.split.corpus, data.given_verdicts
        self.changing = changing_columns(self.corpus)
        steady = [name for name in columns if name not in self.changing]
        of_bags = bag_columns(unlabelled, [*steady, *as_list(questions.weight)])
        weights = weights_of(self.corpus, of_bags, questions.weight)
        self.sampling = Sampling.from_corpus(self.corpus, weights)
        of_bags = of_bags[steady].assign(**labels).loc[self.corpus.bags["bag"]]
        self.of_bags = of_bags.reset_index(drop=True)
        of_instances = of_bags.iloc[self.corpus.owners].reset_index(drop=True)
        self.variables, self.units = with_dates_read(
            of_instances.join(self.changing), getattr(data, "day_first", None)
        )

    @cached_property
    def loop(self) -> ReviewLoop:
        judged, earlier = JudgedTexts.from_data(self.view, only_judged=False), []
        if self.labelled and are_labels_of(self.labelled.outcomes, self.codebook):
            # A review that was given these labels kept its test people out.
            split = self.labelled.with_options(folds=1).split
            reviewed = pool_corpus(self.labelled.corpus, split, None).bags["bag"]
            earlier.append(self.corpus.bags["bag"].isin(reviewed).to_numpy()[judged.index.owners])
        return ReviewLoop.fit(judged, self.data.seed, earlier)

    @cached_property
    def table(self) -> CodedTable:
        index, originals = self.loop.judged.index, self.loop.judged.blank.originals
        variables = self.variables.iloc[index.offsets[:-1]].reset_index(drop=True)
        codes, pools = {}, self.loop.judged.pools
        # Copies that all have verdicts of their own share none.
        is_unjudged = np.any([pool.verdicts < 0 for pool in pools.values()], 0)
        shares_answer = np.bincount(originals, is_unjudged)[originals] > 0
        originals = np.where(shares_answer, originals, np.arange(len(originals)))
        for code, pool in pools.items():
            scores = expit(self.loop.scorers[code].text_logits)
            scores[pool.judged] = pool.verdicts[pool.judged]
            codes[code] = CodedTexts.from_sample(self.loop.sample(code), scores)
        sampling = self.sampling.subset(index.owners)
        return CodedTable(codes, variables, index.owners, originals, sampling)

    def study(self) -> Study:
        """A bag's measure is the mean of people's answers and, for its other texts, of scores."""
        regressions = [self.table.regression(formula) for formula in self.formulas]
        points = [point for each in self.formulas for point in trends.points(self.table, each)]
        tables = {"codes": pd.DataFrame(map(self._about, self.codebook))}
        scores = np.column_stack([code.scores for code in self.table.codes.values()])
        shares = pd.DataFrame(means_by(self.table.owners, scores), columns=[*self.codebook])
        tables["measures"] = self.corpus.bags[["bag"]].join(shares)
        tables["agreement"] = Agreement(self.verdicts).table()
        if regressions:
            tables["estimates"] = pd.concat([each.table for each in regressions], ignore_index=True)
        if points:
            tables["trends"] = pd.DataFrame(points, columns=trends.COLUMNS)
        cautions = [*dict.fromkeys(self._cautions(tables["codes"], regressions))]
        metrics, facts = self.loop.summary().metrics, {"coding": self._facts()}
        return Study(self.corpus, (), tables, metrics, facts, cautions)

    def _cautions(self, codes: pd.DataFrame, regressions: Sequence[Regression]) -> Iterator[str]:
        for code in self.codebook:
            yield from self.loop.sample(code).remarks
        for code in codes["code"][codes["share"].isna()]:
            yield (
                f"{code} has no valid share: that takes people's verdicts on {FEWEST_DRAWN} texts "
                "that suggest or review drew. Its measure is model-labelled, and unchecked."
            )
        for formula, (table, rare) in zip(self.formulas, regressions, strict=True):
            if rare:
                yield (
                    f"{formula.text} leaves out the texts with {', '.join(rare)}, since fewer than "
                    f"{FEWEST_PEOPLE} people have such a text that was judged."
                )
            if np.isinf(table[["low", "high"]]).any(axis=None):
                yield (
                    f"{formula.text} has an interval without an end: the verdicts do not yet show "
                    "that a code on its right differs between bags. Judge more texts."
                )

    def _facts(self) -> dict[str, Any]:
        """For the methods section."""
        verdicts, pool = self.loop.judged.verdicts, self.loop.judged.blank
        of_people = [each for each in verdicts if each.is_decided]
        of_texts = [each for each in of_people if each.text_id is not None]
        by_judge = {(each.reviewer, each.subject) for each in verdicts if each.is_model_labelled}
        is_drawn = np.any([code.weights > 0 for code in self.table.codes.values()], 0)
        is_drawn &= pool.originals == np.arange(len(pool))
        return {
            "codebook": self.codebook,
            "n_texts": len(pool),
            "n_people": len(set(self.sampling.people)),
            "n_reviewers": len({each.reviewer for each in of_people}),
            "has_names": all(each.reviewer for each in of_people),
            "n_judged": len({each.subject for each in of_texts}),
            "n_drawn": len({each.subject for each in of_texts if each.draw}),
            "n_judged_people": len({each.subject for each in of_people if each.text_id is None}),
            "n_with_pairs": int((np.bincount(pool.owners, is_drawn) > 1).sum()),
            "judges": Counter(reviewer for reviewer, _ in by_judge),
            "units": self.units,
            "months": [
                n for n, c in self.variables.select_dtypes("category").items() if c.cat.ordered
            ],
            "changing": [*self.changing],
            "clusters": [*self.sampling.clusters],
            "has_predictors": any(self.codebook.keys() & set(f.variables) for f in self.formulas),
        }

    def _about(self, code: str) -> dict[str, Any]:
        """A row of codes.csv."""
        table, answers = self.table.having([code]), self.loop.judged.pools[code].verdicts
        row = {"code": code} | dict.fromkeys(("share", *ENDS[1:], "uncorrected", "auroc"), np.nan)
        if (n_drawn := table.is_drawn.sum()) >= FEWEST_DRAWN:
            row["share"], row["low"], row["high"] = table.of_code(code)[:, 0]
            drawn = table.codes[code].subset(table.codes[code].weights > 0)
            if 0 < (is_yes := drawn.answers > 0.5).mean() < 1:
                row["auroc"] = roc_auc_score(is_yes, drawn.predictions, sample_weight=drawn.weights)
        table = table if n_drawn >= FEWEST_DRAWN else self.table
        row["uncorrected"] = np.average(table.codes[code].scores, weights=table.weights)
        counts = {"n_judged": (answers >= 0).sum(), "n_yes": (answers > 0.5).sum()}
        return row | counts | {"n_drawn": n_drawn}
