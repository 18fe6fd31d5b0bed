"""What a user would do without this library. Each gives one fitted baseline for each target."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import normalize

from lightning_mil.bags import BagSet
from lightning_mil.ridge import kernel_ridge, rows_of
from lightning_mil.targets import LabelledBags, Target, Targets
from lightning_mil.text.terms.characters import Characters
from lightning_mil.text.terms.tfidf import GramFactor, Vocabulary, in_blocks, stacked
from lightning_mil.text.terms.words import Words

INVERSE_PENALTIES = (0.1, 1.0, 10.0, 100.0, 1000.0)
MOST_TO_COPY = 30_000_000  # values
VOCABULARIES: dict[str, Any] = {"characters": Characters, "words": Words.from_arrays}


@dataclass(frozen=True)
class Baseline:
    """A linear model of TF-IDF. Without a vocabulary, it always gives the same answer."""

    vocabularies: dict[str, Vocabulary]
    weights: np.ndarray
    intercept: np.ndarray
    log_prior: np.ndarray = field(default_factory=lambda: np.zeros(1))  # if classes were balanced

    def outputs(self, bags: BagSet) -> np.ndarray:
        """``(1, bags, outputs)``."""
        return np.asarray(_inputs(self.vocabularies, bags) @ self.weights + self.intercept)[None]

    def arrays(self) -> dict[str, np.ndarray]:
        arrays = {"weights": self.weights, "intercept": self.intercept, "log_prior": self.log_prior}
        for name, vocabulary in self.vocabularies.items():
            arrays |= {f"{name}_{key}": value for key, value in vocabulary.arrays().items()}
        return arrays

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "Baseline":
        vocabularies = {
            name: build(**{k.removeprefix(f"{name}_"): v for k, v in arrays.items() if name in k})
            for name, build in VOCABULARIES.items()
            if f"{name}_idf" in arrays
        }
        log_prior = arrays.get("log_prior", np.zeros(1))
        return cls(vocabularies, arrays["weights"], arrays["intercept"], log_prior)

    @classmethod
    def constant(cls, outputs: np.ndarray) -> "Baseline":
        return cls({}, np.zeros((0, len(outputs))), outputs)


def majority(targets: Targets, train: BagSet, val: BagSet) -> list[Baseline]:
    """The commonest class, or the mean."""
    truths = zip(targets, targets.truths(train.targets), strict=True)
    return [Baseline.constant(target.prior_output(truth)) for target, (_, truth) in truths]


def tfidf(targets: Targets, train: BagSet, val: BagSet) -> list[Baseline]:
    """Balanced logistic regression, or ridge, on TF-IDF.

    Validation chooses the penalty and the terms: words, with pairs, or with character n-grams.
    """
    words, choices = Words.fit(train), list[dict[str, Vocabulary]]()
    if words.terms:
        choices += [{"words": words.without_pairs()}, {"words": words}]
    if len((grams := Characters.fit(train)).terms):
        choices.append({"characters": grams} | (choices[0] if choices else {}))
    best, scores = majority(targets, train, val), [-np.inf] * len(targets)
    sides = list(zip(targets, targets.labelled(train), targets.labelled(val), strict=True))
    for choice in choices:
        factor, inputs = GramFactor(_inputs(choice, train)), _inputs(choice, val)
        for place, (target, trained, (places, checked)) in enumerate(sides):
            log_prior = target.prior_output(trained.bags.targets) * bool(target.labels)
            for weights, intercept in _by_penalty(factor, trained, target):
                outputs = (inputs @ weights + intercept)[None, places]
                score = target.measure(target.headline, outputs, checked.targets)
                # A tie goes to more terms and the weaker penalty, which are usually better on text.
                if score >= scores[place]:
                    best[place] = Baseline(choice, weights, intercept, log_prior)
                    scores[place] = score
        del factor  # before the next is made
    return best


def _inputs(vocabularies: dict[str, Vocabulary], bags: BagSet) -> Any:
    if len(used := list(vocabularies.values())) < 2:
        return used[0].transform(bags) if used else np.zeros((len(bags), 0))
    blocks = ([vocabulary.transform(block) for vocabulary in used] for block in in_blocks(bags))
    return stacked(normalize(sparse.hstack(parts, format="csr"), copy=False) for parts in blocks)


def _by_penalty(
    factor: GramFactor, known: LabelledBags, target: Target
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    inputs = rows_of(factor.inputs, known.places)
    logistic = LogisticRegression(class_weight="balanced", solver="newton-cg", warm_start=True)
    if inputs.size > MOST_TO_COPY:  # Newton's method copies its inputs twice
        logistic.set_params(solver="lbfgs", tol=1e-5, max_iter=300)
    for c in INVERSE_PENALTIES:
        if factor.products is not None and not target.labels:
            truth, penalties = known.bags.targets[:, None], np.full(len(known.bags), 1 / c)
            dual, intercept = kernel_ridge(factor.products, known.places, truth, penalties)
            yield factor.tfidf.T @ dual, intercept
            continue
        model = logistic.set_params(C=c) if target.labels else Ridge(1 / c)
        with warnings.catch_warnings(action="ignore"):  # of slow convergence
            model.fit(inputs, known.bags.targets)
        weights = factor.restore(np.atleast_2d(model.coef_).T)
        padding = (target.n_outputs - weights.shape[1], 0)  # two classes have one logit
        intercept = np.pad(np.atleast_1d(model.intercept_), padding).astype(float)
        yield np.pad(weights, ((0, 0), padding)), intercept


BASELINES = {"majority": majority, "tfidf": tfidf}
