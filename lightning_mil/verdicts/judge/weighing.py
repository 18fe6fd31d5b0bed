"""How a language model's probabilities become soft answers, and how much those count."""

import numpy as np
import torch.nn.functional as F
from scipy.special import expit, logit

from lightning_mil.posterior import posterior_mode
from lightning_mil.verdicts.pool import Pool

SUREST = 1e-6  # a table keeps six decimals
SHARPNESS = 3.0  # of the soft answers, in logits for a score of 1
# People's answers are regressed on its scores. The priors of the slope and of the shift:
PRIOR_MEANS, PRIOR_DEVIATIONS = np.array([1.2, 0.0]), np.array([0.8, 1.5])
SLOPE_BY_CHANCE, SLOPE_OF_A_GOOD_JUDGE = 0.3, 0.9  # its weight grows from 0 to 1 between these
VERDICTS_TO_HALVE = 200  # its errors do not average out, so it counts less as people judge more
GUESSES_TO_EXTEND = 1000
NO_ANSWERS = np.zeros(0, int), np.zeros(0), np.zeros(0)


def soft_answers(pool: Pool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The texts that only a model has judged, each one's share of yes, and its weight."""
    guessed = np.flatnonzero(~np.isnan(pool.guesses))
    names = pool.judges[guessed]
    by_judge = [_of_one_judge(pool, guessed[names == name]) for name in np.unique(names)]
    texts, shares, weights = map(np.concatenate, zip(NO_ANSWERS, *by_judge, strict=True))
    return texts, shares, weights


def _of_one_judge(pool: Pool, guessed: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    judged = pool.judged
    logits = logit(pool.guesses[guessed].clip(SUREST, 1 - SUREST))
    if len(set(logits)) < 2:  # they rank nothing
        return NO_ANSWERS
    scores = _scores(logits)
    # The sought texts are the rarer kind. So the more its clusters overlap, the higher the cut.
    cut, weight = (scores - np.sign(scores)).std(), 1.0
    if len(judged):
        slope, shift = _regression(_scores_of(judged, pool, guessed, scores), pool.verdicts[judged])
        trust = np.interp(slope, (SLOPE_BY_CHANCE, SLOPE_OF_A_GOOD_JUDGE), (0, 1))
        cut = -shift / max(slope, SLOPE_OF_A_GOOD_JUDGE)
        weight = trust**2 / (1 + len(judged) / VERDICTS_TO_HALVE)
    is_used = ~pool.with_copies(judged)[guessed] & (weight > 0)
    shares = expit(SHARPNESS * (scores[is_used] - cut))
    return guessed[is_used], shares, np.full(len(shares), weight)


def _scores(logits: np.ndarray) -> np.ndarray:
    """Rescaled so that its two clusters (2-means) lie at -1 and 1, wherever it puts its own 0.5."""
    is_high = logits > logits.mean()
    for _ in range(100):
        low, high = logits[~is_high].mean(), logits[is_high].mean()
        is_high = logits > (low + high) / 2
    return np.asarray((2 * logits - low - high) / (high - low))


def _regression(scores: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """The slope and the shift of a logistic regression."""

    def loss(values: np.ndarray) -> float:
        logits = values[0] * scores + values[1]
        return float((np.logaddexp(0, logits) - shares * logits).sum())

    return posterior_mode(loss, PRIOR_MEANS, PRIOR_DEVIATIONS, has_gradient=False)


def _scores_of(
    texts: np.ndarray, pool: Pool, guessed: np.ndarray, scores: np.ndarray
) -> np.ndarray:
    """The judge's score of each text or, if it has not read one, what its other scores suggest.

    Few texts are judged by both, unless it is asked again. Until then a ridge regression on the
    features stands in for it, so that a poor judge fades all the same.
    """
    by_original = np.full(len(pool), np.nan)
    by_original[pool.originals[guessed]] = scores
    found = by_original[pool.originals[texts]]
    if (is_unread := np.isnan(found)).any():
        some = np.argsort(pool.texts.bag_keys[guessed], kind="stable")[:GUESSES_TO_EXTEND]
        known, unread = _features(pool, guessed[some]), _features(pool, texts[is_unread])
        centre, scale = known.mean(0), (known.std(0) + 1e-6) * np.sqrt(known.shape[1])
        known, unread = (known - centre) / scale, (unread - centre) / scale
        weights = known.T @ np.linalg.solve(known @ known.T + np.eye(len(some)), scores[some])
        spread = scores.std() / ((known @ weights).std() + 1e-9)
        found[is_unread] = (scores.mean() + spread * unread @ weights).clip(
            min(scores), max(scores)
        )
    return np.asarray(found)


def _features(pool: Pool, texts: np.ndarray) -> np.ndarray:
    passages = pool.passages_of(texts)
    features = F.normalize(passages.instance_features(slice(None))).numpy()
    return np.asarray(passages.sums(features) / passages.sizes[:, None])
