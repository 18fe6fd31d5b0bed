"""A judge's ranking counts, its threshold does not, and a poor one fades."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from lightning_mil.verdicts.judge.weighing import soft_answers
from lightning_mil.verdicts.learning import FittedScorers
from tests.verdicts.worlds import loop_on, truths, vectors

TABLE = vectors()
LOOP = loop_on(TABLE)
BLANK, SPACE = LOOP.judged.blank, LOOP.judged.spaces["verdict"]
TRUTH = truths(LOOP, TABLE)[0]
NOISE = np.random.default_rng(0).normal(size=len(TRUTH))
YES, NO = np.flatnonzero(TRUTH), np.flatnonzero(~TRUTH)
GUESSED = np.r_[YES[:100], NO[:300]]
# Forty texts that the judge has read too, and forty that it has not.
SHARED, APART = np.r_[YES[:15], NO[:25]], np.r_[YES[-15:], NO[-25:]]


def pool_with(logits, judged=(), said=TRUTH):
    guesses, judged = np.full(len(BLANK), np.nan), np.array(judged, int)
    guesses[GUESSED] = expit(logits[GUESSED])
    return replace(BLANK.with_verdicts(judged, said[judged]), guesses=guesses)


def auroc(pool):
    return roc_auc_score(TRUTH, FittedScorers.fit(pool, SPACE).text_logits)


@given(st.floats(0.05, 1.5), st.floats(-4, 4))
def test_its_threshold_and_its_confidence_change_nothing(scale, shift):
    logits = 2 * TRUTH + NOISE
    expected, found = (soft_answers(pool_with(each)) for each in (logits, scale * logits + shift))
    assert found[1] == pytest.approx(expected[1], abs=1e-6)


def test_a_judge_that_never_says_yes_still_teaches():
    assert auroc(pool_with(2 * TRUTH + NOISE - 9)) > 0.96 > auroc(BLANK)


def test_a_sure_judge_keeps_its_answers_however_rare_a_yes_is():
    is_yes = np.isin(np.arange(len(TRUTH)), YES[:4])
    texts, shares, _ = soft_answers(pool_with(20 * is_yes + 0.3 * NOISE - 10))
    assert shares == pytest.approx(1.0 * is_yes[texts], abs=0.1)


@pytest.mark.parametrize("judged", [SHARED, APART], ids=["shared", "apart"])
@pytest.mark.parametrize(
    ("logits", "lowest", "highest"),
    [(3 * TRUTH + NOISE, 0.7, 1), (NOISE, 0, 0.1), (NOISE - 3 * TRUTH, 0, 0), (0 * NOISE, 0, 0)],
    ids=["good", "random", "contrary", "constant"],
)
def test_people_s_verdicts_decide_its_weight(judged, logits, lowest, highest):
    texts, _, weights = soft_answers(pool := pool_with(logits, judged))
    assert lowest <= weights.max(initial=0) <= highest
    assert not set(texts) & set(judged)
    assert auroc(pool) > auroc(replace(pool, guesses=BLANK.guesses)) - 0.01


def test_people_s_verdicts_decide_its_bias():
    logits = TABLE.set_index("id")["f0"][LOOP.judged.index.ids.astype(int)].to_numpy()
    for cut in (0.5, 3):
        texts, shares, _ = soft_answers(pool_with(logits, GUESSED[::4], logits > cut))
        assert shares.mean() == pytest.approx((logits[texts] > cut).mean(), abs=0.05)


def test_a_poor_judge_fades_beside_a_good_one():
    is_poor = np.arange(len(TRUTH)) % 2 == 0
    pool = pool_with(np.where(is_poor, 4 * NOISE, 3 * TRUTH + NOISE), APART)
    texts, _, weights = soft_answers(replace(pool, judges=np.where(is_poor, "poor", "good")))
    assert weights[is_poor[texts]].sum() < 0.1 * weights[~is_poor[texts]].sum()


@pytest.mark.parametrize("judged", [(), NO[-40:]], ids=["no person", "no yes yet"])
def test_a_random_judge_counts_for_nothing_before_people_can_tell(judged):
    assert not len(soft_answers(pool_with(NOISE, judged))[0])
