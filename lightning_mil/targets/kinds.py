"""Classes and numbers. A target owns its labels, loss, metrics and output columns."""

import itertools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from scipy.special import log_softmax, softmax

from lightning_mil.errors import InputError, suggest
from lightning_mil.evaluation import metrics
from lightning_mil.nn.losses import CrossEntropy, Objective, SquaredError
from lightning_mil.tables.cells import NO_NUMBER, as_number
from lightning_mil.tables.labels import label_key, label_values

MOST_CLASSES = 300
CERTAIN = 1e4  # a logit
Shift = np.ndarray | float  # added to logits to choose a class, and not for its probability


@dataclass(frozen=True)
class Target(ABC):
    """Outputs are ``(bags, n_outputs)``, and the truth is what ``encode`` gives."""

    labels: tuple[str, ...] = ()
    edges: tuple[float, ...] = ()  # between classes that are made from numbers
    name: str = field(default="label", compare=False)

    headline: ClassVar[str]
    reported: ClassVar[tuple[str, ...]]  # the metrics that get an interval
    constant_guess: ClassVar[str]  # what the simplest baseline says
    least_shrinkage_exponent: ClassVar[
        float
    ]  # the lowest power by which a short bag's evidence shrinks

    @staticmethod
    def from_stored(
        labels: Sequence[str], edges: Sequence[float] = (), name: str = "label"
    ) -> "Target":
        """The target that a stored file describes."""
        return Classes(tuple(labels), tuple(edges), name) if labels else Number(name=name)

    @property
    def n_outputs(self) -> int:
        return len(self.labels) or 1

    @property
    def ranking_metric(self) -> str:
        """It needs no threshold and no calibration."""
        return self.reported[1]

    @property
    def reads_numbers(self) -> bool:
        return bool(self.edges) or not self.labels

    @abstractmethod
    def encode(self, labels: Sequence[str]) -> np.ndarray:
        """Class numbers or values, from labels as typed."""

    @abstractmethod
    def decode(self, truth: np.ndarray) -> np.ndarray:
        """Class names or values."""

    @abstractmethod
    def strata(self, truth: np.ndarray) -> np.ndarray:
        """Kinds of bags that should count alike, and that folds should share out evenly."""

    def balance(self, truth: np.ndarray) -> np.ndarray:
        """Bag weights under which every stratum counts alike. Their mean is 1."""
        counts = np.bincount(strata := self.strata(truth))
        return np.asarray(len(truth) / (np.count_nonzero(counts) * counts[strata]))

    @abstractmethod
    def objective(self) -> Objective:
        """The loss that a network trains on."""

    @abstractmethod
    def prior_output(self, truth: np.ndarray) -> np.ndarray:
        """The best output for a bag of which nothing is known."""

    @abstractmethod
    def unit(self, truth: np.ndarray) -> float:
        """The size of a typical output."""

    @abstractmethod
    def negative_log_likelihood(
        self, outputs: np.ndarray, truth: np.ndarray, noise: float = 0.0
    ) -> float:
        """Minus the log-likelihood of labels, each of which is wrong by the chance ``noise``."""

    @abstractmethod
    def gradient(self, outputs: np.ndarray, truth: np.ndarray) -> np.ndarray:
        """The gradient of ``negative_log_likelihood``."""

    @abstractmethod
    def indicators(self, truth: np.ndarray) -> np.ndarray:
        """The truth as centred outputs, for a ridge to learn."""

    @abstractmethod
    def as_outputs(self, decisions: np.ndarray) -> np.ndarray:
        """The outputs of a model that is sure of these classes or values."""

    @abstractmethod
    def decide(self, outputs: np.ndarray) -> np.ndarray:
        """The class number or the value of each bag."""

    @abstractmethod
    def centred(self, outputs: np.ndarray) -> np.ndarray:
        """Outputs, or parts of them, without what cannot change a prediction."""

    @abstractmethod
    def columns(
        self, outputs: np.ndarray, shift: Shift = 0.0, neutral_band: float = 0.0
    ) -> dict[str, Any]:
        """``prediction``, and what stands beside it in a file."""

    @abstractmethod
    def chance(self, truth: np.ndarray) -> float:
        """The best headline score that guessing can expect."""

    def measure(self, metric: str, draws: np.ndarray, truth: np.ndarray) -> float:
        """One metric of ``(draws, bags, outputs)``, as the mean over the draws."""
        alike = np.ones((1, len(truth)))
        return float(np.mean([metrics.WEIGHTED[metric](alike, draw, truth) for draw in draws]))

    def score(self, draws: np.ndarray, truth: np.ndarray, shift: Shift = 0.0) -> dict[str, float]:
        """Every metric, in the same way."""
        each = [self._score(draw, truth, shift) for draw in draws]
        return {name: float(np.mean([scores[name] for scores in each])) for name in each[0]}

    @abstractmethod
    def _score(self, outputs: np.ndarray, truth: np.ndarray, shift: Shift) -> dict[str, float]: ...


class Classes(Target):
    """Outputs are logits. A value at an edge belongs to the class above."""

    headline = "macro_f1"
    reported = ("macro_f1", "auroc", "accuracy")
    constant_guess = "the majority class"
    least_shrinkage_exponent = 0.5

    @classmethod
    def of_labels(
        cls, labels: Sequence[str], notes: Counter[str], order: Sequence[str] = ()
    ) -> "Classes":
        """Classes in this order or else sorted, each under its commonest spelling."""
        spellings: dict[str, list[str]] = {}
        for label, _ in sorted(Counter(labels).items(), key=lambda item: (-item[1], item[0])):
            spellings.setdefault(label_key(label), []).append(label)
        if len(spellings) > MOST_CLASSES:
            raise InputError(
                f"The labels make {len(spellings):,} classes, and the limit is {MOST_CLASSES}. "
                "Check --data.label or, if they are scores, set --data.target regression."
            )
        names = []
        places = {label_key(name): place for place, name in enumerate(order)}
        for key in sorted(spellings, key=lambda k: (places.get(k, 0), as_number(k) or 0, k)):
            names.append(spellings[key][0] if as_number(key) is None else key)
            if len(spellings[key]) > 1 or key in NO_NUMBER:
                count = sum(label in spellings[key] for label in labels)
                notes[f"bags labelled {spellings[key]}, read as the class {names[-1]!r}"] = count
        return cls(tuple(names))

    @classmethod
    def of_bins(cls, edges: Sequence[float]) -> "Classes":
        if not edges or sorted(set(edges)) != list(edges):
            raise InputError(f"bins must be in rising order, not {list(edges)}.")
        between = [f"{low:g} to <{high:g}" for low, high in itertools.pairwise(edges)]
        return cls((f"<{edges[0]:g}", *between, f"{edges[-1]:g} or more"), tuple(edges))

    @classmethod
    def of_median(cls, training_values: np.ndarray) -> "Classes":
        median = float(np.median(training_values))
        if median == training_values.min():
            raise InputError(
                f"The training median, {median:g}, is also the lowest score, so a split there "
                "leaves a single class. Use --data.bins or regression."
            )
        return cls(("0", "1"), (median,))

    def encode(self, labels: Sequence[str]) -> np.ndarray:
        if self.edges:
            return np.digitize(label_values(labels), self.edges)
        numbers = {label_key(name): number for number, name in enumerate(self.labels)}
        for label in set(labels):
            if label_key(label) not in numbers:
                raise InputError(
                    f"The model has no class {label!r}. {suggest(label, self.labels)} "
                    "--data.classes can merge it with another, or leave it out."
                )
        return np.array([numbers[label_key(label)] for label in labels], dtype=np.int64)

    def decode(self, truth: np.ndarray) -> np.ndarray:
        return np.asarray(np.array(self.labels, dtype=object)[truth])

    def strata(self, truth: np.ndarray) -> np.ndarray:
        return truth

    def objective(self) -> Objective:
        return CrossEntropy(self.n_outputs)

    def prior_output(self, truth: np.ndarray) -> np.ndarray:
        return np.asarray(np.log(np.bincount(truth, None, self.n_outputs).clip(0.5) / len(truth)))

    def unit(self, truth: np.ndarray) -> float:
        return 1.0

    def negative_log_likelihood(
        self, outputs: np.ndarray, truth: np.ndarray, noise: float = 0.0
    ) -> float:
        smoothed = np.where(self.as_outputs(truth), 1 - noise, noise / (self.n_outputs - 1))
        return -float((smoothed * log_softmax(outputs, -1)).sum())

    def gradient(self, outputs: np.ndarray, truth: np.ndarray) -> np.ndarray:
        return np.asarray(softmax(outputs, -1) - self.as_outputs(truth) / CERTAIN)

    def indicators(self, truth: np.ndarray) -> np.ndarray:
        return self.centred(np.eye(self.n_outputs)[truth])

    def as_outputs(self, decisions: np.ndarray) -> np.ndarray:
        return np.asarray(CERTAIN * (decisions[..., None] == np.arange(self.n_outputs)))

    def decide(self, outputs: np.ndarray) -> np.ndarray:
        return np.asarray(outputs.argmax(-1))

    def centred(self, outputs: np.ndarray) -> np.ndarray:
        return np.asarray(outputs - outputs.mean(-1, keepdims=True))

    @property
    def undecided(self) -> str:
        """The answer within the neutral band. It is no class's name."""
        answers = ("neutral", *("undecided" + "?" * n for n in range(len(self.labels))))
        return next(word for word in answers if word not in map(label_key, self.labels))

    def columns(
        self, outputs: np.ndarray, shift: Shift = 0.0, neutral_band: float = 0.0
    ) -> dict[str, Any]:
        names = self.decode(self.decide(outputs + shift))
        shares = zip(self.labels, softmax(outputs, -1).T, strict=True)
        prediction = np.where(margins(outputs + shift) < neutral_band, self.undecided, names)
        return {"prediction": prediction} | {f"p_{label}": share for label, share in shares}

    def chance(self, truth: np.ndarray) -> float:
        # Guessing does best with the classes' own shares, and each class's F1 is then its share.
        return 1 / len(set(truth))

    def _score(self, outputs: np.ndarray, truth: np.ndarray, shift: Shift) -> dict[str, float]:
        right = (decided := self.decide(outputs + shift)) == truth
        scores = {
            "macro_f1": self.measure("macro_f1", (outputs + shift)[None], truth),
            "accuracy": right.mean(),
        }
        if len(set(truth)) > 1:
            scores["auroc"] = self.measure("auroc", outputs[None], truth)
        scores["log_loss"] = self.negative_log_likelihood(outputs, truth) / len(truth)
        scores["calibration_error"] = metrics.calibration_error(
            softmax(outputs, -1)[np.arange(len(truth)), decided], right
        )
        by_class = np.nan_to_num(
            metrics.class_f1(np.ones((1, len(truth))), outputs + shift, truth)[0]
        )
        return scores | {f"f1_{name}": f1 for name, f1 in zip(self.labels, by_class, strict=True)}


class Number(Target):
    """The one output is the value, in its own unit."""

    headline = "r2"
    reported = ("r2", "pearson_r", "mae")
    constant_guess = "the mean"
    least_shrinkage_exponent = 0.0

    def encode(self, labels: Sequence[str]) -> np.ndarray:
        return label_values(labels)

    def decode(self, truth: np.ndarray) -> np.ndarray:
        return truth

    def strata(self, truth: np.ndarray) -> np.ndarray:
        return np.zeros(len(truth), dtype=int)

    def objective(self) -> Objective:
        return SquaredError()

    def prior_output(self, truth: np.ndarray) -> np.ndarray:
        return np.array([truth.mean()])

    def unit(self, truth: np.ndarray) -> float:
        return float(truth.std()) or 1.0

    def negative_log_likelihood(
        self, outputs: np.ndarray, truth: np.ndarray, noise: float = 0.0
    ) -> float:
        least = 1e-6 * self.unit(truth) ** 2
        return float(len(truth) / 2 * np.log1p(np.mean((outputs[:, 0] - truth) ** 2) / least))

    def gradient(self, outputs: np.ndarray, truth: np.ndarray) -> np.ndarray:
        errors = outputs - truth[:, None]
        return np.asarray(errors / (np.mean(errors**2) + 1e-6 * self.unit(truth) ** 2))

    def indicators(self, truth: np.ndarray) -> np.ndarray:
        return self.as_outputs(truth - truth.mean())

    def as_outputs(self, decisions: np.ndarray) -> np.ndarray:
        return decisions[..., None]

    def decide(self, outputs: np.ndarray) -> np.ndarray:
        return outputs[..., 0]

    def centred(self, outputs: np.ndarray) -> np.ndarray:
        return outputs

    def columns(
        self, outputs: np.ndarray, shift: Shift = 0.0, neutral_band: float = 0.0
    ) -> dict[str, Any]:
        return {"prediction": self.decide(outputs)}

    def chance(self, truth: np.ndarray) -> float:
        return 0.0

    def _score(self, outputs: np.ndarray, truth: np.ndarray, shift: Shift) -> dict[str, float]:
        errors = self.decide(outputs) - truth
        return {
            "r2": self.measure("r2", outputs[None], truth),
            "pearson_r": self.measure("pearson_r", outputs[None], truth),
            "mae": self.measure("mae", outputs[None], truth),
            "rmse": np.sqrt(np.mean(errors**2)),
        }


def margins(logits: np.ndarray) -> np.ndarray:
    """Half the lead of the likeliest class. With two classes, the distance from 0.5."""
    probabilities = np.sort(softmax(logits, -1))
    return np.asarray((probabilities[:, -1] - probabilities[:, -2]) / 2)
