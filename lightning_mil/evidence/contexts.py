"""Context-aware sentiment: one classifier for each film, product or other context."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy import stats
from torch import Tensor

from lightning_mil.bags import BagSet
from lightning_mil.errors import InputError
from lightning_mil.model.bag_model import BagModel
from lightning_mil.model.transfer import InstanceNetwork
from lightning_mil.text.encoders.encoder import Encoder

PENALTY = 0.005  # towards the global classifier, for each feature
NEWTON_STEPS = 8
MOST_REVIEWS_FOR_PRIOR = 5000
FOLDS = 5
FEW_REVIEWS = 10
SMALLEST_SIDE = 0.1
BORROWED_VALUES = 4  # a context's variance counts the usual one as so many values more
LARGEST_VARIANCE = 0.25  # of values from 0 to 1
COLUMNS = ("phrase", "rank", "context", "score", "low", "high", "reviews", "mentions")
LATER_COLUMNS = ("global_score", "flag", "sentences", "best_rank", "worst_rank", "phrase_score")


class Classifiers(NamedTuple):
    """Of one context."""

    weights: Tensor  # fitted to all its reviews
    without: Tensor  # for each review, those of the fold that left it out
    pulls: Tensor  # what each review adds to ``weights``, by one Newton step


class Reviews(NamedTuple):
    features: Tensor  # (sentences, features)
    owners: Tensor  # each sentence's review
    scores: Tensor  # each review's, from 0 to 1

    def mean_by_review(self, values: Tensor) -> Tensor:
        totals = values.new_zeros(len(self.scores), values.shape[1])
        sizes = self.owners.bincount(minlength=len(totals)).clamp(min=1)
        return totals.index_add_(0, self.owners, values) / sizes[:, None]

    def linearised(self, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each review's residual and gradient, and the ridge's change of weights per residual."""
        predictions = (self.features @ weights).sigmoid()[:, None]
        jacobian = self.mean_by_review(predictions * (1 - predictions) * self.features)
        penalty = PENALTY * len(weights) * torch.eye(min(jacobian.shape))
        if len(jacobian) < len(weights):  # the same solution, from the smaller system
            solver = torch.linalg.solve(jacobian @ jacobian.T + penalty, jacobian)
        else:
            solver = torch.linalg.solve(jacobian.T @ jacobian + penalty, jacobian.T).T
        return self.scores - self.mean_by_review(predictions)[:, 0], jacobian, solver

    def fit(self, start: Tensor) -> Tensor:
        """Minimise the group-average cost plus ``|weights - start|^2``, by damped Gauss-Newton.

        A few dozen reviews cannot train hundreds of weights, so ``start`` is the prior.
        """
        shift = torch.zeros_like(start)
        for _ in range(NEWTON_STEPS):
            residuals, jacobian, solver = self.linearised(start + shift)
            shift = (shift + (residuals + jacobian @ shift) @ solver) / 2
        return start + shift

    def subset(self, chosen: Tensor) -> "Reviews":
        kept, places = chosen[self.owners], chosen.cumsum(0) - 1
        return Reviews(self.features[kept], places[self.owners[kept]], self.scores[chosen])

    def cross_fit(self, start: Tensor) -> Classifiers:
        weights, folds = self.fit(start), torch.arange(len(self.scores)) % FOLDS
        of_folds = torch.stack([self.subset(folds != fold).fit(start) for fold in folds.unique()])
        residuals, jacobian, solver = self.linearised(weights)
        leverage = (jacobian * solver).sum(1)
        pulls = solver * (residuals / (1 - leverage).clamp(min=1e-3))[:, None]
        return Classifiers(weights, of_folds[folds], pulls)

    def held_out(self, found: Tensor, fitted: Classifiers) -> tuple[np.ndarray, float]:
        """Each review's mean on the ``found`` sentences, by a classifier fitted without it.

        Also the jackknife's variance of their mean. A review moves that through its own value, and
        through the classifiers that score the others.
        """
        matched = self._replace(features=self.features[found], owners=self.owners[found])
        mentioning = matched.owners.unique()
        logits = (matched.features * fitted.without[matched.owners]).sum(1, keepdim=True)
        predictions = logits.sigmoid()
        values = matched.mean_by_review(predictions)[mentioning, 0]
        if len(values) < 2:
            return values.double().numpy(), 0.0
        gradients = matched.mean_by_review(predictions * (1 - predictions) * matched.features)
        moves = ((gradients.sum(0) - gradients) * fitted.pulls).sum(1) / len(values)
        moves[mentioning] += (values - values.mean()) / (len(values) * (len(values) - 1)) ** 0.5
        return values.double().numpy(), float((moves - moves.mean()).square().sum())


def score_contexts(
    model: BagModel,
    encoder: Encoder | None,
    bags: BagSet,
    contexts: np.ndarray,
    phrases: Sequence[str],
) -> pd.DataFrame:
    """Each phrase's score, from 0 to 1, in each context, best context first.

    It is the mean, over the reviews, of the context's classifier on the sentences with the phrase.
    No review is scored by a classifier that its context fitted to it.
    """
    network = model.first.network
    if not isinstance(network, InstanceNetwork) or encoder is None or bags.texts is None:
        raise InputError("Contexts need an InstanceTransfer model that was trained on texts.")
    for phrase in phrases or [""]:
        if not phrase.strip() or not encoder.knows(phrase):
            raise InputError(f"The encoder knows no word of the phrase {phrase!r}.")
    if not (contexts != "").any():
        raise InputError("No bag has a context. Name its column with --data.context.")

    def inputs(features: Tensor) -> Tensor:
        standard = network.scaler(features.to(network.device)).cpu()
        return torch.nn.functional.pad(standard, (0, 1), value=1.0)

    def reviews_of(reviews: BagSet) -> Reviews:
        scores = network.group_scores(torch.from_numpy(reviews.targets).float().to(network.device))
        features = inputs(reviews.instance_features(slice(None)))
        return Reviews(features, torch.from_numpy(reviews.owners), scores.cpu())

    start = torch.cat([network.classifier.weight[0], network.classifier.bias]).detach().cpu()
    queries = inputs(torch.from_numpy(encoder.embed(phrases)[0]))
    patterns = [re.compile(rf"(?<!\w){re.escape(p.strip())}(?!\w)", re.IGNORECASE) for p in phrases]
    # Otherwise large contexts would mend the model's bias more than small ones, and stand apart.
    sample = np.random.default_rng(0).permutation(np.flatnonzero(contexts != ""))
    common = reviews_of(bags.subset(sample[:MOST_REVIEWS_FOR_PRIOR])).fit(start)
    rows = []
    for context, members in pd.Series(contexts).groupby(contexts).indices.items():
        if context == "":
            continue
        reviews = reviews_of(in_context := bags.subset(members))
        texts, fitted = bags.texts.take(in_context.rows).to_pylist(), reviews.cross_fit(common)
        for phrase, pattern, query in zip(phrases, patterns, queries, strict=True):
            found = torch.tensor([bool(pattern.search(text)) for text in texts])
            values, variance = reviews.held_out(found, fitted)
            rows.append(
                {"phrase": phrase, "context": context, "values": values, "variance": variance}
                | {"reviews": len(members), "mentions": len(values), "sentences": int(found.sum())}
                | {"phrase_score": float((query @ fitted.weights).sigmoid())}
                | {"global_score": float((query @ start).sigmoid())}
                | {"flag": _flag(reviews.scores, len(values))}
            )
    tables = [_in_order(table) for _, table in pd.DataFrame(rows).groupby("phrase")]
    return pd.concat(tables, ignore_index=True)[[*COLUMNS, *LATER_COLUMNS]]


def _in_order(table: pd.DataFrame) -> pd.DataFrame:
    """Of one phrase. A context that cannot be told from any other gets no rank."""
    ranks = ranked(table["values"].tolist(), table["variance"].to_numpy())
    table = table.reset_index(drop=True).join(ranks)
    table["score"] = table["score"].fillna(table["phrase_score"])  # if no context mentions it
    table = table.sort_values("score", ascending=False, ignore_index=True)
    alike = ~table["is_apart"] & (len(table) > 1)
    table["flag"] = (table["flag"] + np.where(alike, "; cannot be told apart", "")).str.lstrip("; ")
    return table.assign(rank=pd.Series(table.index + 1, dtype="Int64").mask(alike))


def _flag(scores: Tensor, n_mentions: int) -> str:
    positive = float((scores >= 0.5).float().mean())
    problems = {
        "few reviews": len(scores) < FEW_REVIEWS,
        "one-sided": min(positive, 1 - positive) < SMALLEST_SIDE,
        "never mentioned": not n_mentions,
    }
    return "; ".join(name for name, applies in problems.items() if applies)


def ranked(samples: Sequence[np.ndarray], variances: np.ndarray | None = None) -> pd.DataFrame:
    """For each sample of values from 0 to 1: a shrunk mean, its 95% interval, and possible ranks.

    ``is_apart`` says that it differs from some other, by Tukey and Kramer's test of all pairs.
    ``variances`` are those of the samples' means, where a sample's values are not independent.
    """
    sizes = np.array([len(sample) for sample in samples])
    means = np.array([sample.sum() for sample in samples]) / sizes.clip(1)
    squares = np.array([np.square(x - mean).sum() for x, mean in zip(samples, means, strict=True)])
    freedom, known = (sizes - 1).clip(0), sizes > 0
    if variances is not None:
        squares = variances * sizes * freedom
    pooled = (squares.sum() + LARGEST_VARIANCE) / (freedom.sum() + 1)
    noise = (squares + BORROWED_VALUES * pooled) / (freedom + BORROWED_VALUES) / sizes.clip(1e-9)
    margins = stats.t.ppf(0.975, freedom + BORROWED_VALUES) * np.sqrt(noise)
    scores = _shrunk(means, noise, known)
    bar = _tukeys_bar(max(known.sum(), 2), freedom.sum() + BORROWED_VALUES)
    # A sample that is extreme by luck also varies little, so none may claim less than the usual.
    noise = np.maximum(noise, pooled / sizes.clip(1e-9))
    gaps = ((means[n] - means) / np.sqrt((noise[n] + noise) / 2) for n in range(len(means)))
    above, below = np.array([((gap < -bar).sum(), (gap > bar).sum()) for gap in gaps]).T
    return pd.DataFrame(
        {
            "score": scores,
            "low": np.minimum(means - margins, scores).clip(0),
            "high": np.maximum(means + margins, scores).clip(max=1),
            "best_rank": above + 1,
            "worst_rank": len(samples) - below,
            "is_apart": above + below > 0,
        }
    )


@lru_cache
def _tukeys_bar(n_means: int, freedom: int) -> float:
    return float(stats.studentized_range.ppf(0.95, n_means, freedom))  # a slow integral


def _shrunk(means: np.ndarray, noise: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Towards the mean of all, by DerSimonian and Laird's estimate of the true spread."""
    if not known.any():
        return np.full(len(means), np.nan)
    values, weights = means[known], 1 / noise[known]
    excess = weights @ np.square(values - np.average(values, weights=weights)) - (len(values) - 1)
    spread = max(excess, 1) / max(weights.sum() - weights @ weights / weights.sum(), 1)
    centre = np.average(values, weights=1 / (noise[known] + spread))
    return np.asarray(centre + (means - centre) * spread / (spread + noise))
