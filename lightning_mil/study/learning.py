"""What more people, or more texts from each, would bring.

Training the whole model at every size would take several times the study. So these curves are of
a ridge on the same words, characters and mean features, which is fitted anew for each point.
"""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from lightning_mil.bags import BagSet
from lightning_mil.blend.linear import PENALTIES, inputs_for
from lightning_mil.evaluation.intervals import ScoredBags, scored
from lightning_mil.ridge import kernel_ridge
from lightning_mil.schema import Schema
from lightning_mil.targets import LabelledBags, Target

MOST_BAGS, FOLDS = 2000, 5
SHARES = (1 / 8, 1 / 4, 1 / 2, 1)
FEWEST_PEOPLE = 10


def learning_curves(schema: Schema, bags: BagSet, seed: int) -> pd.DataFrame:
    """Cross-validated scores by the training ``people``, and by the most ``texts`` of a bag."""
    groups = pd.factorize(bags.groups)[0]
    turns = np.random.default_rng(seed).permutation(groups.max() + 1)[groups]
    bags = bags.subset(np.argsort(turns, kind="stable")[:MOST_BAGS])  # groups in random order
    large = int(np.quantile(bags.sizes, 0.75))
    cuts = sorted({max(round(large * share), 1) for share in (1 / 16, 1 / 4, 1 / 2)} - {large})
    rows = []
    for most in [*cuts, None]:
        cut = bags if most is None else bags.cut(most, seed)
        products, texts = _products(schema, cut), round(float(cut.sizes.mean()), 1)
        for target, known in zip(schema.targets, schema.targets.labelled(bags), strict=True):
            n_people = len(set(known.bags.groups)) * (FOLDS - 1) / FOLDS
            for share in (1,) if most else SHARES:
                if share * n_people < FEWEST_PEOPLE:
                    continue
                tested = _cross_validated(target, known, products, share)
                score = scored(target, target.headline, tested)
                axes = {} if most else {"people": round(share * n_people)}
                for axis, size in (axes | ({"texts": texts} if share == 1 else {})).items():
                    place = {"target": target.name, "axis": axis, "size": size}
                    rows.append(place | {"metric": target.headline} | score._asdict())
    columns = ["target", "axis", "size", "metric", "score", "low", "high"]
    return pd.DataFrame(rows, columns=columns).sort_values(columns[:3], ignore_index=True)


def _products(schema: Schema, bags: BagSet) -> np.ndarray:
    """The likeness of each pair of bags. Its total variance is 1."""
    parts = inputs_for(("words", "characters", "features"), bags, schema.encoder is not None)
    total = np.zeros((len(bags), len(bags)))
    for part in parts.values():
        kernel: Any = part.inputs @ part.inputs.T if part.products is None else part.products
        kernel = (kernel.toarray() if sparse.issparse(kernel) else kernel).astype(float)
        # Centred, so that fp32 will do.
        kernel += kernel.mean() - kernel.mean(0) - kernel.mean(1)[:, None]
        total += kernel / max(kernel.diagonal().mean(), 1e-6)
    return np.asarray(total / len(parts), np.float32)


def _cross_validated(
    target: Target, known: LabelledBags, products: np.ndarray, share: float
) -> ScoredBags:
    places, bags = known
    truth, strata = bags.targets, target.strata(bags.targets)
    outcomes = target.indicators(truth) + (0 if target.labels else truth.mean())
    folds, turns = bags.folds(strata, FOLDS, seed=0), pd.factorize(bags.groups)[0]

    def predict(trained: np.ndarray, tested: np.ndarray, penalty: float) -> np.ndarray:
        penalties = penalty / target.balance(truth[trained])
        dual, intercept = kernel_ridge(products, places[trained], outcomes[trained], penalties)
        return np.asarray(products[places[tested]] @ dual.astype(np.float32) + intercept)

    outputs = np.zeros_like(outcomes)
    for fold in range(FOLDS):
        # The training groups alone choose the penalty.
        rest = np.flatnonzero(folds != fold)
        members = np.unique(turns[rest], return_inverse=True)[1]
        ranks = np.random.default_rng(fold).permutation(members.max() + 1)[members]
        chosen = ranks < share * (ranks.max() + 1)
        inner, checked = rest[chosen & (ranks % 4 > 0)], rest[chosen & (ranks % 4 == 0)]
        balance = target.balance(truth[checked])
        errors = [
            balance @ ((predict(inner, checked, p) - outcomes[checked]) ** 2).sum(1)
            for p in PENALTIES
        ]
        outputs[folds == fold] = predict(rest[chosen], folds == fold, PENALTIES[np.argmin(errors)])
    return ScoredBags(outputs[None], truth, bags.groups, folds)
