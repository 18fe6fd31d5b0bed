"""How far reviewers agree, on texts or on people."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from scipy.special import ndtr, stdtrit
from sklearn.metrics import roc_auc_score

from lightning_mil.verdicts.verdict import Verdict, latest, standing

RESAMPLES = 2000
# Jeffreys' prior: half a pair of answers each of no and no, of no and yes, and of yes and yes.
PRIOR_COUNTS, PRIOR_WEIGHT = np.array([[2, 0], [1, 1], [0, 2]]), 0.5


class Agreement:
    """Among people. Settling a disagreement does not raise it: that answer was not blind."""

    def __init__(self, verdicts: Iterable[Verdict]) -> None:
        self.verdicts = [*verdicts]
        self.blind = [
            each for each in latest(self.verdicts) if each.is_decided and not each.settles
        ]

    def table(self) -> pd.DataFrame:
        """Krippendorff's alpha of each code on which two people have judged the same subject."""
        counts: dict[str, list[tuple[int, int]]] = {}
        for answers in _by_question(self.blind):
            if len(answers) > 1:
                n_yes = sum(each.answer == "yes" for each in answers)
                counts.setdefault(answers[0].code, []).append((len(answers) - n_yes, n_yes))
        rows = [
            (code, *krippendorff_alpha(np.array(units)), len(units))
            for code, units in counts.items()
        ]
        return pd.DataFrame(rows, columns=["code", "alpha", "low", "high", "n_texts"])

    def reviewers(self) -> pd.DataFrame:
        rows = [(each.code, each.reviewer, each.answer == "yes") for each in self.blind]
        answers = pd.DataFrame(rows, columns=["code", "reviewer", "is_yes"])
        by_reviewer = answers.groupby(["code", "reviewer"], sort=False, as_index=False)["is_yes"]
        return by_reviewer.agg(n="size", share_yes="mean")

    def disagreements(self) -> list[list[Verdict]]:
        """The answers to each question that has a yes and a no, and that nobody has settled."""
        questions = _by_question(each for each in standing(self.verdicts) if each.is_decided)
        return [answers for answers in questions if len({each.answer for each in answers}) > 1]

    def with_judges(self) -> pd.DataFrame:
        """Each language model beside the people's majority, on the texts that both have judged.

        ``agreement`` is the share of equal answers, and ``auroc`` is that of its probabilities.
        """
        verdicts = standing(self.verdicts)
        shares = {
            (answers[0].subject, answers[0].code): np.mean([a.answer == "yes" for a in answers])
            for answers in _by_question(each for each in verdicts if each.is_decided)
        }
        pairs: dict[tuple[str, str], list[tuple[float, float]]] = {}
        for each in verdicts:
            share = float(shares.get((each.subject, each.code), 0.5))
            if each.probability is not None and each.answer != "skip" and share != 0.5:
                pairs.setdefault((each.code, each.reviewer), []).append((each.probability, share))
        rows = []
        for names, judged in pairs.items():
            probabilities, is_yes = np.array(judged)[:, 0], np.array(judged)[:, 1] > 0.5
            agreement = np.mean((probabilities > 0.5) == is_yes)
            area = roc_auc_score(is_yes, probabilities) if 0 < is_yes.mean() < 1 else np.nan
            rows.append((*names, len(judged), area, agreement))
        return pd.DataFrame(rows, columns=["code", "reviewer", "n", "auroc", "agreement"])


def krippendorff_alpha(counts: np.ndarray) -> tuple[float, float, float]:
    """With its 95% interval, a Bayesian bootstrap. Each row has a subject's counts of no and yes.

    It is NaN if all answers are the same.
    """
    if not counts.sum(0).all():
        return np.nan, np.nan, np.nan
    kinds, frequencies = np.unique(counts, axis=0, return_counts=True)
    shapes = np.append(frequencies, np.full(len(PRIOR_COUNTS), PRIOR_WEIGHT))
    resampled = np.random.default_rng(0).dirichlet(shapes, RESAMPLES) * shapes.sum()
    value = float(_alpha(kinds, frequencies))
    # A bootstrap is too narrow where few subjects have the rarer answer (Hesterberg, 2015).
    tail = ndtr(stdtrit(np.count_nonzero(counts, 0).min(), 0.025))
    low, high = np.quantile(_alpha(np.vstack([kinds, PRIOR_COUNTS]), resampled), [tail, 1 - tail])
    return value, min(float(low), value), max(float(high), value)


def _alpha(counts: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
    no, yes = counts.T
    n_no, n_yes = frequencies @ no, frequencies @ yes
    disagreeing = frequencies @ (no * yes / (no + yes - 1))
    return np.asarray(1 - (n_no + n_yes - 1) * disagreeing / (n_no * n_yes))


def _by_question(verdicts: Iterable[Verdict]) -> list[list[Verdict]]:
    """A person who has written more since is another question."""
    questions: dict[object, list[Verdict]] = {}
    for verdict in verdicts:
        questions.setdefault((verdict.subject, verdict.revision, verdict.code), []).append(verdict)
    return [*questions.values()]
