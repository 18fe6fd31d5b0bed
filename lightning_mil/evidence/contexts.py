"""Context-aware sentiment: one classifier for each film, product or other context."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_mil.bags import BagSet
from lightning_mil.errors import InputError
from lightning_mil.evidence.ranking import ranked
from lightning_mil.model.bag_model import BagModel
from lightning_mil.model.transfer import InstanceNetwork
from lightning_mil.text.encoder import Encoder

PENALTY = 0.005  # towards the global classifier, for each feature
NEWTON_STEPS = 8
FEW_REVIEWS = 10
SMALLEST_SIDE = 0.1
COLUMNS = ("phrase", "rank", "context", "score", "low", "high", "reviews", "mentions")
LATER_COLUMNS = ("global_score", "flag", "sentences", "best_rank", "worst_rank", "phrase_score")


def fit_context(features: Tensor, owners: Tensor, scores: Tensor, start: Tensor) -> Tensor:
    """Minimise the group-average cost plus ``|weights - start|^2``, by damped Gauss-Newton steps.

    A few dozen reviews cannot train hundreds of weights, so the global classifier is the prior.
    """
    sizes = owners.bincount()[:, None]
    penalty = PENALTY * features.shape[1]

    def mean_by_review(values: Tensor) -> Tensor:
        return values.new_zeros(len(scores), values.shape[1]).index_add_(0, owners, values) / sizes

    shift = torch.zeros_like(start)
    for _ in range(NEWTON_STEPS):
        predictions = (features @ (start + shift)).sigmoid()[:, None]
        residuals = scores - mean_by_review(predictions)[:, 0]
        jacobian = mean_by_review(predictions * (1 - predictions) * features)
        left, singular, right = torch.linalg.svd(jacobian, full_matrices=False)
        solver = (left * singular / (singular**2 + penalty)) @ right
        shift = (shift + (residuals + jacobian @ shift) @ solver) / 2
    return start + shift


def score_contexts(
    model: BagModel,
    encoder: Encoder | None,
    bags: BagSet,
    contexts: np.ndarray,
    phrases: Sequence[str],
) -> pd.DataFrame:
    """Each phrase's score, from 0 to 1, in each context, best context first.

    It is the mean, over the reviews, of the context's classifier on the sentences with the phrase.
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

    start = torch.cat([network.classifier.weight[0], network.classifier.bias]).detach().cpu()
    queries = inputs(torch.from_numpy(encoder.embed(phrases)[0]))
    patterns = [re.compile(rf"(?<!\w){re.escape(p.strip())}(?!\w)", re.IGNORECASE) for p in phrases]
    rows = []
    for context, members in pd.Series(contexts).groupby(contexts).indices.items():
        if context == "":
            continue
        reviews = bags.subset(members)
        scores = network.group_scores(
            torch.from_numpy(reviews.targets).float().to(network.device)
        ).cpu()
        features = inputs(reviews.instance_features(slice(None)))
        weights = fit_context(features, torch.from_numpy(reviews.owners), scores, start)
        texts, sentiment = bags.texts.take(reviews.rows).to_pylist(), (features @ weights).sigmoid()
        for phrase, pattern, query in zip(phrases, patterns, queries, strict=True):
            found = np.array([bool(pattern.search(text)) for text in texts])
            values = pd.Series(sentiment.numpy()[found]).groupby(reviews.owners[found]).mean()
            rows.append(
                {"phrase": phrase, "context": context, "values": values.to_numpy(float)}
                | {"reviews": len(reviews), "mentions": len(values), "sentences": found.sum()}
                | {"phrase_score": float((query @ weights).sigmoid())}
                | {"global_score": float((query @ start).sigmoid())}
                | {"flag": _flag(scores, len(values))}
            )
    tables = [_in_order(own) for _, own in pd.DataFrame(rows).groupby("phrase")]
    return pd.concat(tables, ignore_index=True)[[*COLUMNS, *LATER_COLUMNS]]


def _in_order(table: pd.DataFrame) -> pd.DataFrame:
    """Of one phrase. A context that cannot be told from any other gets no rank."""
    table = table.reset_index(drop=True).join(ranked(table["values"].tolist()))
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
