"""All that is learned from a pool's verdicts: calibrated scores, and thresholds."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from lightning_mil.blend.stacking import shift_for_macro_f1
from lightning_mil.posterior import posterior_mode
from lightning_mil.verdicts.judge.weighing import soft_answers
from lightning_mil.verdicts.part import Spread, VerdictPart
from lightning_mil.verdicts.pool import Pool
from lightning_mil.verdicts.scorer import (
    BIAS_MEAN,
    WRONG_VERDICTS,
    AnsweredScorer,
    Examples,
    FeatureSpace,
    Scorer,
    answer_keys,
    fit_scorers,
    noisy_or,
    verdict_loss,
)

FOLDS = 5
ANSWERED_LOGIT = 12.0  # of a passage with a yes, and less than zero by as much with a no
LATEST_SHARE = 0.25  # of the verdicts, whose effect shows whether more would help
# Priors of the calibration. A regularised scorer is too unsure, so the slope is over 1.
LOG_SLOPE_MEAN, LOG_SLOPE_DEVIATION, SHIFT_DEVIATION = 0.5, 0.2, 2.0
# A high mean would take every yes of a rare code for a reviewer's slip.
SURPRISES_MEAN, SURPRISES_DEVIATION = 0.01, 1.5
# With more surprises than this, it is fitted again to expect more wrong verdicts, up to a limit.
CARELESS = 0.04
# The limit grows with the share of the rarer answer, which a careless reviewer gives often. The few
# yeses of a rare code may all surprise, and must not be taken for slips.
RARER_SHARES, MOST_WRONG = (0.08, 0.25), (0.003, 0.15)


@dataclass(frozen=True, eq=False)
class FittedScorers:
    """``scorers`` has that of all verdicts, that without the latest, and one for each fold."""

    pool: Pool
    scorers: Scorer
    folds: np.ndarray  # of the texts
    surprises: float = 0.0  # the share of answers that go against a sure score

    @classmethod
    def fit(
        cls, pool: Pool, space: FeatureSpace, folds: np.ndarray | None = None
    ) -> "FittedScorers":
        """``folds`` are of the bags."""
        if not len(soft_answers(pool)[0]):  # a judge without weight must not even move the folds
            pool = replace(pool, guesses=np.full(len(pool), np.nan))
        folds = _even_folds(pool) if folds is None else folds[pool.owners]
        learns_from = folds[:, None] != np.arange(-2, folds.max() + 1)
        learns_from[_latest(pool), 1] = False
        examples = Examples.from_pool(pool, space)

        def calibrated(wrong_verdicts: float) -> FittedScorers:
            raw = cls(pool, fit_scorers(examples, space, learns_from, wrong_verdicts), folds)
            slope, shift, surprises = raw._calibration(examples.subset(examples.is_checked), space)
            return replace(raw, scorers=raw.scorers.rescaled(slope, shift), surprises=surprises)

        fitted = calibrated(WRONG_VERDICTS)
        if fitted.surprises > CARELESS:  # the first fit has learned some slips, and so hides them
            return calibrated(min(1.5 * fitted.surprises, _most_wrong(pool)))
        return fitted

    @property
    def scorer(self) -> Scorer:
        return self.scorers.some(slice(1))

    @property
    def of_folds(self) -> Scorer:
        return self.scorers.some(slice(2, None))

    @cached_property
    def passage_logits(self) -> np.ndarray:
        """``(passages, scorers)``, of ``pool.texts``."""
        return self.scorers.logits(self.pool.texts.in_passages)

    @cached_property
    def text_logits(self) -> np.ndarray:
        """A judged text's is that of the scorer which left it out."""
        return np.where(self.pool.is_read, self.held_out_text_logits, self._text_logits[:, 0])

    @cached_property
    def held_out_text_logits(self) -> np.ndarray:
        """Each text's, judged or not, by the scorer that left out its fold, or a judged copy's."""
        pool, folds = self.pool, self.folds.copy()
        of_copies = np.full(len(pool), -1)
        of_copies[pool.originals[pool.judged]] = folds[pool.judged]
        is_copy = (pool.verdicts < 0) & (of_copies[pool.originals] >= 0)
        folds[is_copy] = of_copies[pool.originals[is_copy]]
        return np.asarray(self._text_logits[np.arange(len(pool)), 2 + folds])

    @cached_property
    def _text_logits(self) -> np.ndarray:
        return noisy_or(self.pool.texts.in_passages, self.passage_logits)

    @cached_property
    def text_threshold(self) -> float:
        """The logit from which a text is flagged, for the best F1 that the scores expect."""
        logits = np.sort(self.text_logits)[::-1]
        hits = expit(logits).cumsum()
        return float(logits[np.argmax(hits / (hits[-1] + np.arange(1, len(logits) + 1)))])

    @cached_property
    def spread(self) -> Spread:
        return Spread.fit(self.pool.bags.in_passages, self.passage_logits[:, 0])

    @cached_property
    def bag_logits(self) -> np.ndarray:
        """``(bags, scorers)``."""
        return self.spread.bag_logits(self.pool.bags.in_passages, self.passage_logits)

    @cached_property
    def decision_shift(self) -> float:
        """Added to a bag's logit to flag it, for the best macro-F1 that the scores expect."""
        return float(np.diff(shift_for_macro_f1(self.bag_logits[:, :1] * [0, 1]))[0])

    @property
    def held_out_logits(self) -> np.ndarray:
        """Each bag's, by the scorer that left out its first text."""
        return np.asarray(
            self.bag_logits[np.arange(len(self.pool.bags)), 2 + self.folds[self.pool.first_texts]]
        )

    @property
    def held_out_text_flags(self) -> np.ndarray:
        return self.held_out_text_logits >= self.text_threshold

    @property
    def held_out_bag_flags(self) -> np.ndarray:
        return np.asarray(self.held_out_logits + self.decision_shift > 0)

    def chance_of_yes(self, logits: np.ndarray) -> np.ndarray:
        """That a reviewer says yes, rightly or not."""
        return np.asarray(self.surprises + (1 - 2 * self.surprises) * expit(logits))

    def part(self, direction: np.ndarray) -> VerdictPart:
        return VerdictPart(self.scorer, self.spread, direction)

    def answered_part(self, direction: np.ndarray) -> VerdictPart:
        """With reviewers' answers in place of scores. A yes goes to the likeliest passage."""
        pool, scores = self.pool, self.passage_logits[:, 0]
        passages, answers = pool.texts.in_passages, np.full(len(scores), np.nan)
        for bags, shares in ((passages, pool.verdicts), (pool.bags.in_passages, pool.bag_verdicts)):
            shares, is_open = shares[bags.owners], np.isnan(answers)
            is_likeliest = bags.ranks(np.where(is_open, scores, answers * np.inf)) == 0
            answers[is_open & (shares >= 0) & (shares < 0.5)] = -ANSWERED_LOGIT
            answers[is_open & (shares > 0.5) & is_likeliest] = ANSWERED_LOGIT
        by_key = (
            pd.Series(answers, answer_keys(pool.bags.in_passages)).dropna().groupby(level=0).max()
        )
        answered = {"answered_keys": by_key.index.to_numpy(), "answered_logits": by_key.to_numpy()}
        return VerdictPart(AnsweredScorer(**vars(self.scorer) | answered), self.spread, direction)

    def _calibration(self, checked: Examples, space: FeatureSpace) -> tuple[float, float, float]:
        """Platt's slope and shift, and the surprises, from verdicts that each scorer left out.

        A text is chosen by its score and not by its verdict, so the verdicts need no weights here.
        """
        if not len(checked.sizes):  # the prior's slope, which leaves an average text its score
            return np.exp(LOG_SLOPE_MEAN), BIAS_MEAN * (1 - np.exp(LOG_SLOPE_MEAN)), 0.0
        scorers, folds = self.of_folds, self.folds[checked.texts].repeat(checked.sizes)[:, None]
        each = checked.inputs @ (scorers.weights * space.scale[:, None]).astype(np.float32)
        logits = np.take_along_axis(each + space.mean @ scorers.weights + scorers.bias, folds, 1)
        weights, most = checked.weights[:, None], _most_wrong(self.pool)

        def loss(values: np.ndarray) -> float:
            log_slope, shift, wrong = *values[:2], min(expit(values[2]) / 2, most)
            calibrated = np.exp(log_slope) * logits + shift
            return verdict_loss(checked.sizes, calibrated, checked.shares, weights, wrong)[0]

        means = np.array([LOG_SLOPE_MEAN, 0.0, logit(2 * SURPRISES_MEAN)])
        deviations = np.array([LOG_SLOPE_DEVIATION, SHIFT_DEVIATION, SURPRISES_DEVIATION])
        log_slope, shift, odds = posterior_mode(loss, means, deviations, has_gradient=False)
        return float(np.exp(log_slope)), float(shift), min(float(expit(odds) / 2), most)


def _most_wrong(pool: Pool) -> float:
    """The highest share of all verdicts that may be taken for slips."""
    rarer = min(pool.n_yes, pool.n_no) / max(len(pool.answers), 1)
    return float(np.interp(rarer, RARER_SHARES, MOST_WRONG))


def _even_folds(pool: Pool) -> np.ndarray:
    """By person, unless few were judged. A text that is not judged may be in any."""
    judged = np.flatnonzero(pool.is_read)
    judged = np.append(judged, np.arange(len(pool.earlier or ())) % len(pool))
    has_people = len(set(pool.people[judged])) >= 2 * FOLDS or (pool.bag_verdicts >= 0).any()
    units = pool.people if has_people else pool.originals
    return np.asarray(np.unique(units[judged]).searchsorted(units) % FOLDS)


def _latest(pool: Pool) -> np.ndarray:
    """Where their order is not known, any of them."""
    judged = pool.judged
    order = np.lexsort((pool.texts.bag_keys[judged], pool.rounds[judged]))[::-1]
    return judged[order[: round(LATEST_SHARE * len(judged))]]
