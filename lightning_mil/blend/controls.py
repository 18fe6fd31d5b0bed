"""Predicting from covariates: alone, and together with what the language says."""

from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

import numpy as np

from lightning_mil.bags import BagSet
from lightning_mil.blend.stacking import shift_for_macro_f1
from lightning_mil.posterior import posterior_mode
from lightning_mil.storable import as_bytes, from_bytes
from lightning_mil.tables.covariates import Covariate, design
from lightning_mil.targets import Target

FOLDS = 5
MOST_EVALUATIONS = 5000
# Of the prior on a column's weight, in typical outputs.
DEVIATIONS = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0)


class Regression(NamedTuple):
    """``columns @ weights + language_weight * language + bias``."""

    weights: np.ndarray
    language_weight: np.ndarray
    bias: np.ndarray
    decision_shift: np.ndarray = np.zeros(1)  # added only to choose a class

    def __call__(self, columns: np.ndarray, language: np.ndarray | float = 0.0) -> np.ndarray:
        return np.asarray(columns @ self.weights + self.language_weight * language + self.bias)


@dataclass(frozen=True)
class Controls:
    covariates: list[Covariate]
    alone: Regression
    joint: Regression

    def lacking(self, bags: BagSet) -> list[str]:
        return [each.name for each in self.covariates if each.name not in bags.covariates]

    def columns(self, bags: BagSet) -> np.ndarray:
        return design(self.covariates, bags.covariates)

    def arrays(self) -> dict[str, np.ndarray]:
        arrays = {"covariates": as_bytes([*map(asdict, self.covariates)])}
        for name, regression in (("alone", self.alone), ("joint", self.joint)):
            arrays |= {f"{name}_{key}": value for key, value in regression._asdict().items()}
        return arrays

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "Controls":
        alone, joint = (
            Regression(
                *(arrays[key] for f in Regression._fields if (key := f"{name}_{f}") in arrays)
            )
            for name in ("alone", "joint")
        )
        return cls([Covariate(**each) for each in from_bytes(arrays["covariates"])], alone, joint)


def fit_controls(
    target: Target, train: BagSet, held_out: BagSet, language: np.ndarray
) -> tuple[Controls, np.ndarray] | tuple[None, None]:
    """Also returns held-out joint outputs. ``language`` has the outputs on the ``held_out``."""
    if not train.covariates:
        return None, None
    covariates = [Covariate.from_cells(name, cells) for name, cells in train.covariates.items()]
    columns = design(covariates, train.covariates)
    no_language = np.zeros((len(train), target.n_outputs))
    tried = [
        _Problem(target, train, columns, no_language, np.zeros((1, 1)), deviation)
        for deviation in DEVIATIONS
    ]
    first = min(
        tried, key=lambda problem: target.negative_log_likelihood(problem.held_out(), train.targets)
    )
    alone = first.calibrated()
    # A few validation bags may move the covariates' weights only a little.
    second = replace(
        first,
        bags=held_out,
        columns=design(covariates, held_out.covariates),
        language=language,
        prior=alone.weights,
        deviation=first.deviation * min(len(held_out) / len(train), 1) ** 0.5,
    )
    return Controls(covariates, alone, second.calibrated()), second.held_out()


@dataclass(frozen=True)
class _Problem:
    """A logistic or linear regression under Gaussian priors."""

    target: Target
    bags: BagSet
    columns: np.ndarray
    language: np.ndarray
    prior: np.ndarray
    deviation: float

    def solve(self, kept: np.ndarray) -> Regression:
        target, truth = self.target, self.bags.targets[kept]
        means, mean_language = self.columns[kept].mean(0), self.language[kept].mean(0)
        columns, language = self.columns[kept] - means, self.language[kept] - mean_language
        unit, n = target.unit(truth), target.n_outputs

        def regression(values: np.ndarray) -> Regression:
            return Regression(values[n + 1 :].reshape(-1, n), values[0], values[1 : n + 1])

        def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
            errors = target.gradient(outputs := regression(values)(columns, language), truth)
            gradients = [(errors * language).sum(), errors.sum(0), (columns.T @ errors).ravel()]
            return target.negative_log_likelihood(outputs, truth), np.hstack(gradients)

        of_weights = np.broadcast_to(self.prior, (columns.shape[1], n)).ravel()
        priors = np.r_[1.0, target.prior_output(truth), of_weights]
        deviations = np.repeat([1.0, 3 * unit, unit * self.deviation], [1, n, len(of_weights)])
        lowest = np.r_[0.001, np.full(len(priors) - 1, -np.inf)]  # the language's is above zero
        # L-BFGS-B often stops short where the language nearly repeats a covariate.
        best = regression(
            posterior_mode(loss, priors, deviations, lowest, method="TNC", maxfun=MOST_EVALUATIONS)
        )
        shift = means @ best.weights + best.language_weight * mean_language
        return best._replace(bias=best.bias - shift)

    def held_out(self) -> np.ndarray:
        folds = self.bags.folds(self.target.strata(self.bags.targets), FOLDS, seed=0)
        outputs = np.zeros_like(self.language)
        for left_out in (folds == fold for fold in np.unique(folds)):
            regression = self.solve(~left_out | left_out.all())
            outputs[left_out] = regression(self.columns[left_out], self.language[left_out])
        return outputs

    def calibrated(self) -> Regression:
        whole = self.solve(np.ones(len(self.bags), dtype=bool))
        return whole._replace(decision_shift=shift_for_macro_f1(whole(self.columns, self.language)))
