"""Everyone in a study's table, labelled or not: their weights, their predictions, and estimates."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import softmax

from lightning_mil.corpus.corpus import Corpus
from lightning_mil.corpus.embedding import bags_for
from lightning_mil.corpus.labelled import large_enough
from lightning_mil.data import BagDataModule
from lightning_mil.data.view import DataView
from lightning_mil.evaluation.clusters import adder, crossed, lies_within
from lightning_mil.evaluation.estimates import estimate
from lightning_mil.model.bag_model import BagModel
from lightning_mil.runs.cells import SplitResult
from lightning_mil.study.formulas import FEWEST_PEOPLE, Formula, rare_categories
from lightning_mil.study.sampling import Sampling, means_by
from lightning_mil.study.variables import label_column, outcomes_in, weights_of
from lightning_mil.tables.labels import is_labelled
from lightning_mil.tables.notices import listed
from lightning_mil.targets import Target

UNLIKE = 0.001  # the p below which the labelled people do not look like a random part


@dataclass(frozen=True)
class _Regression:
    formula: Formula
    target: Target
    outputs: slice  # the target's, among the model's
    terms: pd.DataFrame  # its index has the bags' places
    truth: dict[str, np.ndarray]  # by class, NaN without a label
    left_out: np.ndarray  # the bags whose label --data.classes leaves out
    among: str  # whom the estimates describe
    rare: list[str]  # the categories that were left out


class Population:
    """The bags that are large enough to be studied. Making it checks the formulas."""

    def __init__(
        self,
        data: BagDataModule,
        formulas: Sequence[Formula],
        columns: pd.DataFrame,
        weight: str | None,
    ) -> None:
        self.corpus, self.cache_dir = _large_enough(data), data.embedding.cache_dir
        self.sampling = Sampling.from_corpus(self.corpus, weights_of(self.corpus, columns, weight))
        variables = columns.loc[self.corpus.bags["bag"]].reset_index(drop=True)
        self.regressions = [self._regression(data, formula, variables) for formula in formulas]

    def predict(self, model: BagModel, view: DataView) -> dict[str, Any]:
        """One fold's outputs, from the texts alone, for the people whom it never saw."""
        split = view.split
        seen = _people_of(split.corpus)[split.splits != "test"]
        unseen = np.flatnonzero(~pd.Index(_people_of(self.corpus)).isin(seen))
        bags = bags_for(model.schema, view.encoder, self.corpus, self.cache_dir, None)
        outputs = model.read(replace(bags, covariates={}).subset(unseen)).outputs[0].numpy()
        predicted = {"bags": unseen.tolist(), "outputs": outputs.tolist()}
        return {"population": {"corpus": self.corpus.fingerprint} | predicted}

    def is_predicted_in(self, tests: Sequence[SplitResult]) -> bool:
        return any(fold["corpus"] == self.corpus.fingerprint for fold in _predicted(tests))

    def tables(self, tests: Sequence[SplitResult]) -> dict[str, pd.DataFrame]:
        """A labelled person is predicted out of fold, and anyone else by the mean of all folds.

        The final model would not do: it has learned from more people, so it errs in another way.
        """
        folds = _predicted(tests)
        bags = np.concatenate([fold["bags"] for fold in folds])
        outputs = np.concatenate([fold["outputs"] for fold in folds])
        estimates, predictions = list[pd.DataFrame](), {}
        for regression in self.regressions:
            target, values = regression.target, outputs[:, regression.outputs]
            values = softmax(values, 1) if target.labels else values
            predicted = means_by(bags, values)
            labels, terms = target.labels or ("",), regression.terms
            rows = terms.index.to_numpy()
            left_out, sampling = regression.left_out[rows], self.sampling.subset(rows)
            for label, truth in regression.truth.items():
                means = predicted[:, labels.index(label)]
                table = estimates_table(terms, truth[rows], means[rows], left_out, sampling)
                table.insert(0, "formula", regression.formula.text)
                estimates.append(table.assign(label=label, among=regression.among))
                predictions[target.name, label] = pd.DataFrame(
                    {"bag": self.corpus.bags["bag"], "target": target.name, "label": label}
                    | {"truth": truth, "prediction": means, "left_out": regression.left_out}
                )
        tables = {"estimates": estimates, "population": predictions.values()}
        return {name: pd.concat(parts, ignore_index=True) for name, parts in tables.items()}

    def cautions(self, predictions: pd.DataFrame) -> Iterator[str]:
        for each in (regression for regression in self.regressions if regression.rare):
            yield (
                f"{each.formula.text} leaves out the people with {', '.join(each.rare)}, "
                f"since fewer than {FEWEST_PEOPLE} of them have a label, or lack one."
            )
        for name, rows in predictions.groupby("target", sort=False):
            table = rows.assign(person=np.resize(self.sampling.people, len(rows)))
            is_unlabelled = table["truth"].isna() & ~table["left_out"]
            sides = table.groupby(["label", is_unlabelled, "person"])["prediction"].mean()
            labels = sides.index.unique("label")
            p = [stats.ttest_ind(sides[n, False], sides[n, True]).pvalue for n in labels]
            if min(p) < UNLIKE / len(labels):
                yield (
                    f"The people who lack a label for {name} are predicted unlike those who have "
                    "one. The estimates hold only if the labelled people are a random part of all."
                )

    def _regression(
        self, data: BagDataModule, formula: Formula, variables: pd.DataFrame
    ) -> _Regression:
        place = formula.place_of_outcome([each.name for each in data.outcomes])
        target, outcome = data.split.targets[place], data.outcomes[place]
        typed = [*self.corpus.labels.values()][place]
        labels = label_column(data, self.corpus, place)
        has_label, truth = labels.notna().to_numpy(), outcomes_in(labels)
        # The unlabelled people include such people too, so these still tell how a model errs.
        left_out = ~has_label & is_labelled(typed, numeric=True)
        among = "everyone"
        if left_out.any():
            names = sorted(set(np.array(typed, object)[left_out]))
            among = f"those whose {outcome.name} is not {listed(names)}"
        is_unlabelled = ~has_label & ~left_out
        known = variables.loc[self.sampling.weights > 0, formula.variables].dropna()
        people = pd.Series(self.sampling.people[known.index], known.index)
        sides = {"labelled": has_label[known.index], "unlabelled": is_unlabelled[known.index]}
        for side, rows in sides.items():
            if (n_people := people[rows].nunique()) < FEWEST_PEOPLE:
                having = f" who have {' and '.join(formula.variables)}" * bool(formula.variables)
                raise formula.error(
                    f"needs more {side} people{having}: there are {n_people}. Give the texts of "
                    f"everyone, and leave {outcome.name} empty for those who have no label."
                )
        is_rare, rare = rare_categories(known, people, sides.values())
        terms = formula.terms(known[~is_rare])
        for side, rows in sides.items():
            formula.require_distinct(terms[rows[~is_rare]].to_numpy(), side)
        outputs = data.split.targets.outputs_of(place)
        return _Regression(formula, target, outputs, terms, truth, left_out, among, rare)


def _predicted(tests: Sequence[SplitResult]) -> list[dict[str, Any]]:
    return [test["population"] for test in tests if "population" in test]


def _people_of(corpus: Corpus) -> np.ndarray:
    return np.asarray(corpus.bags.get("person", corpus.bags["bag"]), object)


def _large_enough(data: BagDataModule) -> Corpus:
    """Its bags with ``min_texts`` and ``min_words``, whatever their labels."""
    corpus = replace(data.corpus, notes=Counter())
    kept = large_enough(corpus, np.ones(len(corpus), dtype=bool), data.min_texts, data.min_words)
    return corpus if kept.all() else corpus.subset(np.flatnonzero(kept))


def estimates_table(
    terms: pd.DataFrame,
    truth: np.ndarray,
    predictions: np.ndarray,
    left_out: np.ndarray,
    sampling: Sampling,
) -> pd.DataFrame:
    """A row for each term. Each person counts once. ``truth`` is NaN without a kept label."""
    is_labelled, matrix = ~np.isnan(truth), terms.to_numpy()
    clusters = [sampling.person_numbers, *sampling.clusters.values()]
    rows = np.arange(len(truth))
    if lies_within(sampling.people[is_labelled], truth[is_labelled]):
        # A label that no person changes is one answer, however many bags repeat it.
        rows = crossed(*clusters, *matrix.T, truth, left_out)
    firsts, weights = np.unique(rows, return_index=True)[1], sampling.weights * sampling.shares
    estimate_with = partial(
        estimate,
        truth[firsts],
        terms=matrix[firsts],
        weights=adder(rows) @ weights,
        clusters=[ids[firsts] for ids in clusters],
        left_out=left_out[firsts],
    )
    everyone = estimate_with(means_by(rows, predictions[:, None], weights)[:, 0])
    labelled = estimate_with(None)
    return pd.DataFrame(
        {
            "term": terms.columns,
            "estimate": everyone.value,
            "low": everyone.low,
            "high": everyone.high,
            "labelled_estimate": labelled.value,
            "labelled_low": labelled.low,
            "labelled_high": labelled.high,
            "n_labelled": len(set(sampling.people[is_labelled])),
            "n_unlabelled": len(set(sampling.people[~is_labelled & ~left_out])),
            "lambda": everyone.prediction_weight,
        }
    )
