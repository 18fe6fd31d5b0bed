"""Predicting from covariates: alone, and together with what the language says."""

from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from lightning_mil.bags import BagSet
from lightning_mil.blend.stacking import shift_for_macro_f1
from lightning_mil.covariates import Covariate, design
from lightning_mil.storable import as_bytes, from_bytes
from lightning_mil.targets import Target

FOLDS = 5
DEVIATIONS = (
    0.03,
    0.1,
    0.3,
    1.0,
    3.0,
    10.0,
)  # of the prior on a column's weight, in typical outputs


class Regression(NamedTuple):
    """``columns @ weights + trust * language + bias``."""

    weights: np.ndarray
    trust: np.ndarray
    bias: np.ndarray

    def __call__(self, columns: np.ndarray, language: np.ndarray | float = 0.0) -> np.ndarray:
        return np.asarray(columns @ self.weights + self.trust * language + self.bias)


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
    def of(cls, arrays: dict[str, np.ndarray]) -> "Controls":
        alone, joint = (
            Regression(*(arrays[f"{name}_{key}"] for key in Regression._fields))
            for name in ("alone", "joint")
        )
        return cls([Covariate(**each) for each in from_bytes(arrays["covariates"])], alone, joint)


def fit_controls(
    target: Target, train: BagSet, unseen: BagSet, language: np.ndarray
) -> tuple[Controls, np.ndarray]:
    """Also returns held-out joint outputs. ``language`` is of bags ``unseen`` by what made it."""
    covariates = [Covariate.of(name, cells) for name, cells in train.covariates.items()]
    columns = design(covariates, train.covariates)
    silence = np.zeros((len(train), target.n_outputs))
    tried = [
        _Problem(target, train, columns, silence, np.zeros((1, 1)), deviation)
        for deviation in DEVIATIONS
    ]
    first = min(tried, key=lambda problem: target.surprise(problem.held_out(), train.targets))
    alone = first.calibrated()
    # A few validation bags may move the covariates' weights only a little.
    second = replace(
        first,
        bags=unseen,
        columns=design(covariates, unseen.covariates),
        language=language,
        prior=alone.weights,
        deviation=first.deviation * min(len(unseen) / len(train), 1) ** 0.5,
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
        resting, unit, n = target.resting(truth), target.unit(truth), target.n_outputs

        def regression(standard: np.ndarray) -> Regression:
            weights = self.prior + unit * self.deviation * standard[n + 1 :].reshape(-1, n)
            return Regression(weights, 1 + standard[0], resting + 3 * unit * standard[1 : n + 1])

        def cost(standard: np.ndarray) -> tuple[float, np.ndarray]:
            slope = target.slope(outputs := regression(standard)(columns, language), truth)
            of_weights = unit * self.deviation * (columns.T @ slope).ravel()
            gradient = np.hstack([(slope * language).sum(), 3 * unit * slope.sum(0), of_weights])
            return target.surprise(outputs, truth) + standard @ standard / 2, gradient + standard

        start = np.zeros(1 + n * (1 + columns.shape[1]))
        bounds = [(-0.999, None), *[(None, None)] * (len(start) - 1)]  # trust stays above zero
        best = regression(minimize(cost, start, jac=True, bounds=bounds).x)
        return best._replace(bias=best.bias - means @ best.weights - best.trust * usual)

    def held_out(self) -> np.ndarray:
        folds = self.bags.folds(self.target.strata(self.bags.targets), FOLDS, seed=0)
        outputs = np.zeros_like(self.language)
        for own in (folds == fold for fold in np.unique(folds)):
            outputs[own] = self.solve(~own | own.all())(self.columns[own], self.language[own])
        return outputs

    def calibrated(self) -> Regression:
        whole = self.solve(np.ones(len(self.bags), dtype=bool))
        return whole._replace(
            bias=whole.bias + shift_for_macro_f1(whole(self.columns, self.language))
        )
