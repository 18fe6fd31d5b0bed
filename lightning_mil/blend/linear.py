"""Linear models of whole bags, whose outputs split exactly over instances."""

import hashlib
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from scipy import linalg, sparse

from lightning_mil.bags import BagSet
from lightning_mil.blend.part import PRIOR_COUNT, CrossFitted, OfTrainingBags
from lightning_mil.neutral.swaps import Swaps, damped
from lightning_mil.ridge import dense_ridge, kernel_ridge, rows_of, sparse_ridge
from lightning_mil.targets import LabelledBags, Target
from lightning_mil.text.terms.characters import Characters
from lightning_mil.text.terms.tfidf import GramFactor
from lightning_mil.text.terms.words import Words

FOLDS = 5
FEW_GROUPS, FOLDS_OF_FEW = 200, 20  # a small corpus cannot spare a fifth
PAIR_WEIGHT = 0.4  # word pairs are many and rare, and at full weight their noise drowns the words
INSTANCES_AT_ONCE = 1024
INSTANCES_TO_WHITEN = 12_000
WHITENING_SHRINKAGE = 0.3  # of the mean variance, added in each direction
MOST_LANDMARKS = 1024
SHARPNESS = (0.5, 1.0, 2.0, 4.0)  # a mix of bandwidths, so that none has to be chosen
PENALTIES = (0.1, 1.0, 10.0, 100.0)  # times the inputs' total variance


class View(Protocol):
    """A way to describe a whole bag by one vector."""

    reads_selection: ClassVar[bool]

    def transform(self, bags: BagSet) -> Any: ...

    def shares(self, bags: BagSet, weights: np.ndarray) -> np.ndarray:
        """``(instances, outputs)``, which sum by bag to ``transform(bags) @ weights``."""

    def arrays(self) -> dict[str, np.ndarray]:
        """What ``VIEWS`` needs to build it again."""


class MeanFeatures:
    reads_selection: ClassVar[bool] = False

    def layer_widths(self, bags: BagSet) -> Sequence[int]:
        return bags.layer_widths

    def features(self, bags: BagSet, instances: slice) -> torch.Tensor:
        return bags.instance_features(instances)

    def of_swaps(self, swaps: Swaps) -> torch.Tensor:
        return swaps.features

    def feature_map(self, features: torch.Tensor) -> torch.Tensor:
        return features

    def transform(self, bags: BagSet) -> np.ndarray:
        width = self.feature_map(self.features(bags, slice(1))).shape[1]
        sums = torch.zeros(len(bags), width, dtype=torch.float64)
        for chunk, inputs in self._mapped(bags):
            sums.index_add_(0, torch.from_numpy(bags.owners[chunk]), inputs.double())
        return np.asarray(sums.numpy() / bags.sizes[:, None])

    def shares(self, bags: BagSet, weights: np.ndarray) -> np.ndarray:
        scores = [inputs.numpy() @ weights for _, inputs in self._mapped(bags)]
        return np.asarray(np.concatenate(scores) / bags.sizes[bags.owners, None])

    def arrays(self) -> dict[str, np.ndarray]:
        return vars(self)

    def _mapped(self, bags: BagSet) -> Iterator[tuple[slice, torch.Tensor]]:
        for start in range(0, len(bags.rows), INSTANCES_AT_ONCE):
            chunk = slice(start, start + INSTANCES_AT_ONCE)
            yield chunk, self.feature_map(self.features(bags, chunk))


class MeanOfSelection(MeanFeatures):
    """The mean of the transformer's features, of bags that hold only their selected texts."""

    reads_selection = True

    def layer_widths(self, bags: BagSet) -> Sequence[int]:
        assert bags.transformer_features is not None
        return bags.transformer_features.layer_widths

    def features(self, bags: BagSet, instances: slice) -> torch.Tensor:
        assert bags.transformer_features is not None
        if instances.start == 0:
            bags.transformer_features.fill(bags.rows)
        return F.normalize(bags.transformer_features.features(bags.rows[instances]))

    def of_swaps(self, swaps: Swaps) -> torch.Tensor:
        return F.normalize(swaps.embed_selected(swaps.texts))


@dataclass(eq=False)
class MeanSimilarity(MeanFeatures):
    """A Gaussian set kernel, by Nystroem's approximation: the likeness to some training instances.

    An encoder's features are made to be read linearly. A user's own numbers are not.
    """

    points: np.ndarray  # (landmarks, features)
    scale: np.ndarray  # (features,)

    def feature_map(self, features: torch.Tensor) -> torch.Tensor:
        points, scale = torch.from_numpy(self.points), torch.from_numpy(self.scale)
        centre = points.mean(0)
        with torch.autocast("cpu", enabled=False):
            distances = torch.cdist((features - centre) / scale, (points - centre) / scale)
        closeness = distances.square_().div_(-len(scale))
        return sum((closeness * s).exp_() for s in SHARPNESS) / len(SHARPNESS)  # type: ignore[return-value]


VIEWS: dict[str, Any] = {
    "words": Words.from_arrays,
    "characters": Characters,
    "features": MeanFeatures,
    "kernel": MeanSimilarity,
    "reader": MeanOfSelection,
}
_loaded: weakref.WeakValueDictionary[bytes, Any] = weakref.WeakValueDictionary()


def view_of(name: str, arrays: dict[str, np.ndarray]) -> Any:
    """A stored view. Targets that have the same one share it, and so count their terms once."""
    key = hashlib.blake2b(name.encode() + b"".join(arrays[k].tobytes() for k in sorted(arrays)))
    return _loaded.get(key.digest()) or _loaded.setdefault(key.digest(), VIEWS[name](**arrays))


@dataclass(frozen=True, eq=False)
class LinearPart:
    """A ridge on one view of a bag."""

    prior_count: ClassVar[float] = PRIOR_COUNT
    view: View
    weights: np.ndarray  # (inputs, outputs)
    intercept: np.ndarray

    def outputs(self, bags: BagSet) -> np.ndarray:
        return np.asarray(self.view.transform(bags) @ self.weights + self.intercept)

    def shares(self, bags: BagSet) -> np.ndarray:
        return self.view.shares(bags, self.weights)

    @property
    def reads_selection(self) -> bool:
        return self.view.reads_selection

    def arrays(self) -> dict[str, np.ndarray]:
        return {"weights": self.weights, "intercept": self.intercept} | self.view.arrays()

    @classmethod
    def from_arrays(cls, name: str, arrays: dict[str, np.ndarray]) -> "LinearPart":
        weights, intercept = arrays.pop("weights"), arrays.pop("intercept")
        return cls(view_of(name, arrays), weights, intercept)


class RidgeInputs(NamedTuple):
    """The training bags under one view. It uses no label, so all targets share it."""

    view: View
    inputs: Any  # ``(bags, inputs)``, as suits a ridge
    restore: Callable[[np.ndarray], np.ndarray]  # from their weights to the view's
    products: np.ndarray | None = None  # of each pair of bags, if there are few

    def ridge(
        self, bags: np.ndarray, responses: np.ndarray, weights: np.ndarray, penalty: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """The inputs' weights and the intercept."""
        if self.products is None and sparse.issparse(self.inputs):
            return sparse_ridge(self.inputs, bags, responses, weights, penalty)
        if self.products is None:
            return dense_ridge(self.inputs[bags], responses, weights, penalty)
        dual, intercept = kernel_ridge(self.products, bags, responses, penalty / weights)
        return self.inputs.T @ dual, intercept


def fit_part(given: RidgeInputs, labelled: LabelledBags, target: Target) -> CrossFitted:
    """Ridge on centred class indicators or values."""
    (places, train), view, restore = labelled, given.view, given.restore
    inputs, truth, n_groups = (
        rows_of(given.inputs, places),
        train.targets,
        len(set(train.groups)),
    )
    n_folds = min(n_groups, FOLDS if n_groups > FEW_GROUPS else FOLDS_OF_FEW)
    folds = train.folds(target.strata(truth), n_folds, seed=0)
    responses = target.indicators(truth)
    values = inputs.data if sparse.issparse(inputs) else inputs.ravel()
    means = np.ones(len(truth), inputs.dtype) @ inputs / len(truth)
    variance = float(np.einsum("i,i", values, values, dtype=float) / len(truth) - means @ means)

    def fit(penalty: float, kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # Each fold is balanced alone, or its intercept would speak against the bags left out.
        balance = target.balance(truth[kept])
        return given.ridge(places[kept], responses[kept], balance, penalty * max(variance, 1e-6))

    def cross_fit(penalty: float) -> tuple[float, np.ndarray, np.ndarray, np.ndarray]:
        models = [fit(penalty, (folds != fold) | (n_folds == 1)) for fold in range(n_folds)]
        weights, intercepts = (np.hstack(parts) for parts in zip(*models, strict=True))
        outputs = (inputs @ weights.astype(inputs.dtype) + intercepts).reshape(
            len(truth), n_folds, -1
        )
        return penalty, outputs[np.arange(len(truth)), folds] * (n_folds > 1), weights, intercepts

    def agreement(tried: tuple[Any, ...]) -> float:
        # A cosine, not an error: the blend rescales the outputs anyway.
        outputs, balance = tried[1], target.balance(truth)[:, None]
        return float(
            (balance * outputs * responses).sum() / np.sqrt((balance * outputs**2).sum() + 1e-24)
        )

    penalties = PENALTIES if isinstance(view, MeanFeatures) else PENALTIES[:-1]
    penalty, held_out, fold_weights, fold_intercepts = max(map(cross_fit, penalties), key=agreement)
    weights, intercept = fit(penalty, np.ones(len(truth), dtype=bool))
    part = LinearPart(view, restore(weights), intercept)
    return CrossFitted(
        part, held_out, LinearPart(view, restore(fold_weights), fold_intercepts), folds
    )


def fit_on_selection(train: BagSet, target: Target, select: OfTrainingBags) -> CrossFitted:
    """Out-of-fold selections are no better than those from new bags will be."""
    selected = train.keep(select(train, places := np.arange(len(train))))
    inputs = inputs_of("reader", selected)
    assert inputs is not None
    return fit_part(inputs, LabelledBags(places, selected), target)._replace(select=select)


def inputs_for(
    part_names: Collection[str], train: BagSet, has_encoder: bool
) -> dict[str, RidgeInputs]:
    """What the ridges on whole bags learn from. A table's own features get the kernel."""
    of_features = "features" if has_encoder else "kernel"
    views = {"words": "words", "characters": "characters", "features": of_features}
    inputs = {
        view: inputs_of(view, train.in_passages)
        for name, view in views.items()
        if name in part_names
    }
    return {view: found for view, found in inputs.items() if found}


def inputs_of(name: str, train: BagSet) -> RidgeInputs | None:
    """None if no term is used by enough people."""
    if name in ("words", "characters"):
        if train.texts is None:
            return None
        vocabulary: Words | Characters = (
            Words.fit(train).weighing_pairs(PAIR_WEIGHT)
            if name == "words"
            else Characters.fit(train)
        )
        if not len(vocabulary.terms):
            return None
        if train.swaps:
            vocabulary.ignore(train.swaps.terms)
        factor = GramFactor(vocabulary.transform(train))
        return RidgeInputs(vocabulary, factor.inputs, factor.restore, factor.products)
    if name in ("features", "reader"):
        means = (view := VIEWS[name]()).transform(train)
        basis = _whitening(view, train, means)
        if swaps := train.swaps:
            basis = damped(swaps.damping(view.of_swaps(swaps).numpy() @ basis), basis.T).T
    else:
        points = train.sample_features(MOST_LANDMARKS)
        deviation = points.std(0, correction=0)
        view = MeanSimilarity(points.numpy(), torch.where(deviation > 0, deviation, 1).numpy())
        values, vectors = np.linalg.eigh(view.feature_map(points).double().numpy())
        kept = values > 1e-5 * values.max()
        means, basis = view.transform(train), vectors[:, kept] / np.sqrt(values[kept])
    return RidgeInputs(view, means @ basis, basis.__matmul__)


def _whitening(view: MeanFeatures, train: BagSet, means: np.ndarray) -> np.ndarray:
    """A basis that favours the directions in which bags differ steadily. It uses no label.

    Each layer is whitened by the covariance of instances round their own bag's mean, and then
    all layers get the same variance between bags.
    """
    some = slice(0, None, -(-len(train.rows) // INSTANCES_TO_WHITEN))
    deviations = view.features(train, some).numpy() - means[train.owners[some]].astype(np.float32)
    edges, blocks = np.cumsum(view.layer_widths(train), dtype=int)[:-1], []
    for within, between in zip(np.hsplit(deviations, edges), np.hsplit(means, edges), strict=True):
        scatter, width = (within.T @ within).astype(float), within.shape[1]
        # A few imagined deviations, alike in all directions, serve where bags have one text.
        floor = WHITENING_SHRINKAGE * np.trace(scatter) / width + between.var(0).sum() + 1e-12
        scatter[np.diag_indices(width)] += floor
        block = linalg.solve_triangular(linalg.cholesky(scatter), np.eye(width))
        spread = np.sqrt((between @ block).var(0).sum())
        blocks.append(block / spread if between.std(0).max() > 1e-6 else 0 * block)
    return np.asarray(linalg.block_diag(*blocks))
