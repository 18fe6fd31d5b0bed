"""Coverage and width of --estimate, with a random third of Congress's people labelled.

A whole study for each of a thousand draws would take days, so the draws are made in two ways.

- ``default``: ``analyze`` runs on one random third, and gives every person a prediction by models
  that never saw them. Those predictions stay, and the labelled third is drawn anew.
- ``ridge``: a ridge on the TF-IDF of words is cross-fitted anew on each draw's third.

The truth is that of all 770 people. Intervals are meant for a population of which those are a
sample, so they are also tried on people who are drawn from the 770 with replacement.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
from common import RESULTS, options
from sklearn.feature_extraction.text import TfidfTransformer

import lightning_mil
from lightning_mil.data import CongressDataModule
from lightning_mil.ridge import kernel_ridge
from lightning_mil.study.estimates import PredictionPowered
from lightning_mil.study.findings import by_bag
from lightning_mil.study.sampling import Sampling, adder
from lightning_mil.tables.files import write_table
from lightning_mil.text.terms.tfidf import counted
from lightning_mil.text.terms.words import TermCounts

DRAWS, FOLDS, PENALTY = 1000, 5, 0.1


class ThirdLabelled(CongressDataModule):
    def read(self):
        corpus = super().read()
        people = corpus.bags["person"]
        studied = np.unique(people[np.diff(corpus.offsets) >= self.min_texts])
        labelled = np.random.default_rng(self.seed).permutation(studied)[: len(studied) // 3]
        labels = corpus.bags["label"].where(people.isin(labelled), "")
        return replace(corpus, bags=corpus.bags.assign(label=labels))


def outcomes(people, labelled, predictions, truths):
    """Of the share of Republicans, and of the gap in it between men and women."""
    truth, n = np.where(labelled, people["republican"], np.nan), len(people)
    terms, sampling = np.c_[np.ones(n), people["man"]], Sampling(np.arange(n), {}, np.ones(n))
    for place, (name, true) in enumerate(truths.items()):
        fit = PredictionPowered(terms[:, : place + 1], truth, predictions, sampling)
        (_, low, high), (_, least, most) = (
            np.array(own)[:, place] for own in (fit.from_everyone(), fit.from_labelled())
        )
        yield {"estimand": name, "coverage": low <= true <= high} | {
            "width": high - low,
            "labelled_width": most - least,
        }


def cross_fitted(products, truth, labelled, random):
    """As in a study: out of fold for the labelled, and the folds' mean for the others."""
    places, predictions = random.permutation(np.flatnonzero(labelled)), np.zeros(len(truth))
    for tested in np.array_split(places, FOLDS):
        trained = np.setdiff1d(places, tested)
        penalties = np.full(len(trained), PENALTY)
        dual, intercept = kernel_ridge(products, trained, truth[trained, None], penalties)
        own = (products @ dual + intercept)[:, 0]
        predictions[tested] = own[tested]
        predictions[~labelled] += own[~labelled] / FOLDS
    return predictions


def draws(people, products, default):
    random, n, truth = np.random.default_rng(0), len(people), people["republican"].to_numpy()
    gap = people.groupby("man")["republican"].mean().diff().iloc[1]
    truths = {"share": truth.mean(), "gap": gap}
    for _ in range(DRAWS):
        labelled, others = random.permutation(n) < n // 3, random.permutation(n)
        drawn = random.integers(n, size=n)
        cases = {
            "default": (people, default),
            "default, with replacement": (people.iloc[drawn], default[drawn]),
            "default, shuffled": (people, default[others]),
            "ridge": (people, cross_fitted(products, truth, labelled, random)),
            "ridge, shuffled": (
                people,
                cross_fitted(products[others][:, others], truth, labelled, random),
            ),
        }
        for name, (own, predictions) in cases.items():
            yield from (
                {"model": name} | row for row in outcomes(own, labelled, predictions, truths)
            )


if __name__ == "__main__":
    given = options(__doc__)
    source = {"path": str(given.data / "congress/hein-layout")}
    corpus = CongressDataModule(**source, covariates=["gender"]).labelled
    bags = corpus.bags.assign(
        republican=corpus.bags["label"] == "R", man=corpus.bags["covariate:gender"] == "M"
    )
    people = bags.groupby("person", sort=False)[["republican", "man"]].mean()
    if not ((out := given.work / "estimates") / "population.csv").exists():
        formulas = ["party ~ 1", "party ~ gender"]
        lightning_mil.analyze(ThirdLabelled(**source, seed=0), out, estimate=formulas)
    print(pd.read_csv(out / "estimates.csv").round(3).to_string())
    predicted = pd.read_csv(out / "population.csv", dtype={"bag": str}).set_index("bag")
    own = predicted["prediction"].loc[bags["bag"]].groupby(bags["person"].to_numpy(), sort=False)
    default = own.mean().to_numpy()
    print(people.assign(predicted=default).groupby("man").mean(), people.mean())
    counts = counted(TermCounts, corpus.texts)
    counts = by_bag(corpus.as_bags(), counts.matrix[:, : len(counts.words)])
    tfidf = TfidfTransformer(sublinear_tf=True).fit_transform(
        adder(bags["person"].factorize()[0]) @ counts
    )
    table = pd.DataFrame(draws(people, (tfidf @ tfidf.T).toarray().astype(float), default))
    table = table.groupby(["estimand", "model"], sort=False).mean().reset_index()
    print(table.round(4).to_string())
    write_table(RESULTS / "estimates.csv", table.assign(draws=DRAWS).round(4))
