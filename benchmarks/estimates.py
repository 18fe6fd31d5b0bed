"""Coverage and width of the intervals of --estimate, beside the normal approximation of PPI++.

- ``simulated``: 100 of 400 people are labelled, in designs where that approximation fails and in
  designs where it holds. Each is tried with a useless model and with a good one.
- ``congress``: a random third of its 770 people is labelled, and a ridge on the TF-IDF of words
  is cross-fitted anew on each third. The truth is that of all 770.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from common import RESULTS, options
from scipy import special
from sklearn.feature_extraction.text import TfidfTransformer

from lightning_mil.data import CongressDataModule
from lightning_mil.evaluation.clusters import adder
from lightning_mil.evaluation.estimates import estimate
from lightning_mil.ridge import kernel_ridge
from lightning_mil.study.findings import by_bag
from lightning_mil.tables.files import write_table
from lightning_mil.text.terms.tfidf import counted
from lightning_mil.text.terms.words import TermCounts

DRAWS, FOLDS, PENALTY = 500, 5, 0.1
LABELLED, PEOPLE = 100, 400
MODELS = {"useless": 0.0, "good": 0.8}  # the correlation of a model's score with the latent trait


@dataclass(frozen=True)
class Design:
    """A latent normal trait gives the outcome. The last term's coefficient is estimated."""

    outcome: str = "class"  # or "normal", or "lognormal"
    share: float = 0.3
    term: str = "mean"  # or "gap", "slope", or "intercept" for the category's own share
    in_category: int = 50  # of every 100 people
    n_clusters: int = 0  # they hold a fifth of the trait's variance
    weight_spread: float = 0.0  # the standard deviation of the weights' logarithm

    def draw(self, random, quality, n_people=PEOPLE):
        """The outcomes, predictions, terms, weights and clusters."""
        trait, clusters = random.normal(size=n_people), np.arange(n_people)
        if n_clusters := self.n_clusters * n_people // PEOPLE:
            clusters = random.integers(n_clusters, size=n_people)
            trait = 0.8**0.5 * trait + 0.2**0.5 * random.normal(size=n_clusters)[clusters]
        ones, is_member = np.ones(n_people), np.arange(n_people) % 100 < self.in_category
        columns = {
            "mean": [ones],
            "gap": [ones, is_member],
            "slope": [ones, random.normal(size=n_people)],
            "intercept": [~is_member, ones],
        }[self.term]
        effect = 0.5 * columns[-1 if self.term != "intercept" else 0] * (self.term != "mean")
        unexplained = (1 - quality**2) ** 0.5
        score = quality * trait + unexplained * random.normal(size=n_people)
        # A model understates the effect. A useless one's predictions still vary.
        actual, predicted = effect + trait, 0.7 * quality * effect + max(quality, 0.3) * score
        if self.outcome == "class":
            offset = special.ndtri(self.share)
            actual = 1.0 * (actual + offset > 0)
            predicted = special.ndtr((predicted + offset) / unexplained)
        elif self.outcome == "lognormal":
            actual, predicted = np.exp(actual), np.exp(predicted + unexplained**2 / 2)
        weights = random.lognormal(0, self.weight_spread, n_people)
        return actual, predicted, np.column_stack(columns), weights, clusters

    def true_value(self):
        """The weights are independent of the outcome, so they would only add noise."""
        outcomes, _, terms, *_ = self.draw(np.random.default_rng(0), 0.0, 2_000_000)
        return np.linalg.solve(terms.T @ terms, terms.T @ outcomes)[-1]


DESIGNS = {
    "Share of 0.3": Design(),
    "Share of 0.1": Design(share=0.1),
    "Share of 0.03": Design(share=0.03),
    "Gap, 50 labelled in the category": Design(term="gap"),
    "Gap, 10 labelled": Design(term="gap", in_category=10),
    "Gap, 6 labelled": Design(term="gap", in_category=6),
    "Share of 0.05 as an intercept, 20 labelled": Design(
        share=0.05, term="intercept", in_category=20
    ),
    "Slope of a share": Design(term="slope"),
    "Share, 40 clusters": Design(n_clusters=40),
    "Share, 5 clusters": Design(n_clusters=5),
    "Share of 0.03, 10 clusters": Design(share=0.03, n_clusters=10),
    "Share, weights of spread 0.5": Design(weight_spread=0.5),
    "Share, weights of spread 1.5": Design(weight_spread=1.5),
    "Share of 0.03, weights of spread 1": Design(share=0.03, weight_spread=1.0),
    "Mean": Design("normal"),
    "Gap in means, 6 labelled": Design("normal", term="gap", in_category=6),
    "Mean, 5 clusters": Design("normal", n_clusters=5),
    "Mean, weights of spread 1.5": Design("normal", weight_spread=1.5),
    "Lognormal mean": Design("lognormal"),
    "Lognormal slope": Design("lognormal", term="slope"),
}


def normal_interval(answers, predictions, terms, weights, clusters):
    """That of PPI++, as in ppi-python's ``ppi_ols_ci``, with scores that are summed by cluster."""
    labelled, others = sides = ~np.isnan(answers), np.isnan(answers)
    weights = weights / np.where(labelled, *(weights[side].mean() for side in sides))
    weighted = weights[:, None] * terms

    def fit(values, side):
        return np.linalg.solve(weighted[side].T @ terms[side], weighted[side].T @ values[side])

    def influences(trust):
        value = fit(trust * predictions, others) + fit(answers - trust * predictions, labelled)
        rows = labelled | bool(trust)
        scaled = weighted @ np.linalg.inv(weighted[rows].T @ terms[rows] / rows.sum())
        return value, *((terms @ value - y)[:, None] * scaled for y in (answers, predictions))

    trust = 1.0
    for _ in range(2):
        _, true, predicted = influences(trust)
        centred = true[labelled] - true[labelled].mean(0)
        variance = predicted.var(0, ddof=1).sum() / others.mean()
        trust = np.clip((centred * predicted[labelled]).mean(0).sum() / variance, 0, 1)
    value, true, predicted = influences(trust)
    scores = np.where(labelled, true[:, -1] - trust * predicted[:, -1], trust * predicted[:, -1])
    for side in sides:
        scores[side] = (scores[side] - scores[side].mean()) / np.sqrt(side.sum() * (side.sum() - 1))
    margin = special.ndtri(0.975) * np.linalg.norm(np.bincount(clusters, scores))
    return value[-1] - margin, value[-1] + margin


def judged(true, answers, predictions, terms, weights, clusters):
    shared = [clusters] * (len(set(clusters)) < len(clusters))
    ours = estimate(answers, predictions, terms, weights=weights, clusters=shared)
    low, high = ours.low[-1], ours.high[-1]
    least, most = normal_interval(answers, predictions, terms, weights, clusters)
    return {
        "coverage": low <= true <= high,
        "width": high - low,
        "normal_coverage": least <= true <= most,
        "normal_width": most - least,
        "lowest": low,
        "highest": high,
    }


def simulated(_):
    random = np.random.default_rng(1)
    for name, design in DESIGNS.items():
        true = design.true_value()
        for model, quality in MODELS.items():
            for _ in range(DRAWS):
                answers, *known = design.draw(random, quality)
                answers[LABELLED:] = np.nan
                yield {"design": name, "model": model} | judged(true, answers, *known)


def cross_fitted(products, truth, labelled, random):
    """As in a study: out of fold for the labelled, and the folds' mean for the others."""
    places, predictions = random.permutation(np.flatnonzero(labelled)), np.zeros(len(truth))
    for tested in np.array_split(places, FOLDS):
        trained = np.setdiff1d(places, tested)
        penalties = np.full(len(trained), PENALTY)
        dual, intercept = kernel_ridge(products, trained, truth[trained, None], penalties)
        predicted = (products @ dual + intercept)[:, 0]
        predictions[tested] = predicted[tested]
        predictions[~labelled] += predicted[~labelled] / FOLDS
    return predictions


def congress(data):
    source = CongressDataModule(path=str(data / "congress/hein-layout"), covariates=["gender"])
    corpus = source.labelled
    bags = corpus.bags.assign(
        republican=corpus.bags["label"] == "R", man=corpus.bags["covariate:gender"] == "M"
    )
    truth, is_man = bags.groupby("person", sort=False)[["republican", "man"]].mean().to_numpy().T
    counts = counted(TermCounts, corpus.texts)
    counts = by_bag(corpus.as_bags(), counts.matrix[:, : len(counts.words)])
    counts = adder(bags["person"].factorize()[0]) @ counts
    tfidf = TfidfTransformer(sublinear_tf=True).fit_transform(counts)
    products, random = (tfidf @ tfidf.T).toarray().astype(float), np.random.default_rng(1)
    ones, people = np.ones(len(truth)), np.arange(len(truth))
    designs = {"Congress, share": ones[:, None], "Congress, gap": np.c_[ones, is_man]}
    for _ in range(DRAWS):
        labelled, others = random.permutation(people) < len(people) // 3, random.permutation(people)
        answers = np.where(labelled, truth, np.nan)
        for model, texts in {"useless": products[others][:, others], "good": products}.items():
            predictions = cross_fitted(texts, truth, labelled, random)
            for name, terms in designs.items():
                true = np.linalg.lstsq(terms, truth)[0][-1]
                figures = judged(true, answers, predictions, terms, ones, people)
                yield {"design": name, "model": model} | figures


if __name__ == "__main__":
    parts = {"simulated": simulated, "congress": congress}
    given = options(__doc__, parts)
    for part in given.parts:
        draws = pd.DataFrame(parts[part](given.data)).groupby(["design", "model"], sort=False)
        table = draws.mean().assign(
            lowest=draws["lowest"].min(), highest=draws["highest"].max(), draws=DRAWS
        )
        print(table.round(3).to_string())
        write_table(RESULTS / f"estimates-{part}.csv", table.round(4).reset_index())
