"""Predicting from covariates: alone, and together with what the language says."""

from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from lightning_mil.bags import BagSet
from lightning_mil.blend.stacking import shift_for_macro_f1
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
        means, usual = self.columns[kept].mean(0), self.language[kept].mean(0)
        columns, language = self.columns[kept] - means, self.language[kept] - usual
        usual_output, unit, n = target.prior_output(truth), target.unit(truth), target.n_outputs

        def regression(standard: np.ndarray) -> Regression:
            weights = self.prior + unit * self.deviation * standard[n + 1 :].reshape(-1, n)
            return Regression(
                weights, 1 + standard[0], usual_output + 3 * unit * standard[1 : n + 1]
            )

        def cost(standard: np.ndarray) -> tuple[float, np.ndarray]:
            of_outputs = target.gradient(outputs := regression(standard)(columns, language), truth)
            of_weights = unit * self.deviation * (columns.T @ of_outputs).ravel()
            gradient = np.hstack(
                [(of_outputs * language).sum(), 3 * unit * of_outputs.sum(0), of_weights]
            )
            return target.negative_log_likelihood(
                outputs, truth
            ) + standard @ standard / 2, gradient + standard

        start = np.zeros(1 + n * (1 + columns.shape[1]))
        bounds = [(-0.999, None), *[(None, None)] * (len(start) - 1)]  # language's is above zero
        # L-BFGS-B often stops short where the language nearly repeats a covariate.
        limits = {"maxfun": MOST_EVALUATIONS}
        found = minimize(cost, start, method="TNC", jac=True, bounds=bounds, options=limits)
        best = regression(found.x)
        return best._replace(bias=best.bias - means @ best.weights - best.language_weight * usual)

    def held_out(self) -> np.ndarray:
        folds = self.bags.folds(self.target.strata(self.bags.targets), FOLDS, seed=0)
        outputs = np.zeros_like(self.language)
        for own in (folds == fold for fold in np.unique(folds)):
            outputs[own] = self.solve(~own | own.all())(self.columns[own], self.language[own])
        return outputs

    def calibrated(self) -> Regression:
        whole = self.solve(np.ones(len(self.bags), dtype=bool))
        return whole._replace(decision_shift=shift_for_macro_f1(whole(self.columns, self.language)))
