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
GUESSES_TO_FIT = 1000
# Scores that the features do not predict can teach nothing. It takes many to be sure of that.
LEAST_CORRELATION, ENOUGH_SCORES = 0.25, 50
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
    if (imitation := _Imitation(pool, guessed, scores)).is_hopeless():
        return NO_ANSWERS
    # The sought texts are the rarer kind. So the more its clusters overlap, the higher the cut.
    cut, weight = (scores - np.sign(scores)).std(), 1.0
    if len(judged):
        by_original = np.full(len(pool), np.nan)
        by_original[pool.originals[guessed]] = scores
        of_judged = by_original[pool.originals[judged]]
        # Few texts are judged by both, unless it is asked again. A poor judge must fade before.
        of_judged = np.where(np.isnan(of_judged), imitation.scores_of(judged), of_judged)
        slope, shift = _regression(of_judged, pool.verdicts[judged])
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


class _Imitation:
    """A ridge regression of a judge's scores on the texts' features."""

    def __init__(self, pool: Pool, guessed: np.ndarray, scores: np.ndarray) -> None:
        some = np.argsort(pool.texts.bag_keys[guessed], kind="stable")[:GUESSES_TO_FIT]
        self.pool, self.scores, features = pool, scores[some], _features(pool, guessed[some])
        self.centre = features.mean(0)
        self.scale = (features.std(0) + 1e-6) * np.sqrt(features.shape[1])
        self.inputs = (features - self.centre) / self.scale
        self.inverse = np.linalg.inv(self.inputs @ self.inputs.T + np.eye(len(some)))
        self.deviations = self.scores - self.scores.mean()
        self.duals = self.inverse @ self.deviations

    def is_hopeless(self) -> bool:
        """By leave-one-out predictions. A few rare answers of yes count as few scores."""
        n_scores = (self.deviations**2).sum() ** 2 / ((self.deviations**4).sum() + 1e-12)
        if n_scores < ENOUGH_SCORES:
            return False
        left_out = self.deviations - self.duals / self.inverse.diagonal()
        return bool(np.corrcoef(left_out, self.deviations)[0, 1] < LEAST_CORRELATION)

    def scores_of(self, texts: np.ndarray) -> np.ndarray:
        """Stretched to the spread of the judge's own."""
        weights, scores = self.inputs.T @ self.duals, self.scores
        weights *= scores.std() / ((self.inputs @ weights).std() + 1e-9)
        predicted = (
            scores.mean() + (_features(self.pool, texts) - self.centre) / self.scale @ weights
        )
        return np.asarray(predicted.clip(scores.min(), scores.max()))


def _features(pool: Pool, texts: np.ndarray) -> np.ndarray:
    passages = pool.passages_of(texts)
    features = F.normalize(passages.instance_features(slice(None))).numpy()
    return np.asarray(passages.sums(features) / passages.sizes[:, None])
