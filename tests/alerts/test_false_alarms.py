"""The operating point, on streams of invented scores."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

from lightning_mil import InputError
from lightning_mil.alerts.alarm import Alarm
from lightning_mil.alerts.calibration import threshold_for
from lightning_mil.alerts.goal import AlertGoal
from lightning_mil.alerts.metrics import first_crossings
from lightning_mil.alerts.sample import UNJUDGED, JudgedPeople, Masses
from lightning_mil.targets import Target
from tests.corpora import random_bags

TARGET, USUAL = Target.from_stored(name="label", labels=["0", "1"], edges=[]), 10


def scores(random, size, share=0.0, style=0.0, strength=3.0):
    """One person's. That share of their texts stands out."""
    own = random.normal(size=size) + style * random.normal()
    return own + strength * (random.random(size) < share)


def as_outputs(own):
    return np.column_stack([0 * own, own])


def fitted(n_bags=1200, seed=0, goal=None, **kind):
    """Positive people write three times as much, which must not count."""
    random = np.random.default_rng(seed)
    sizes = [1 + random.poisson(14 if bag % 2 else 4) for bag in range(n_bags)]
    each = [scores(random, size, 0.3 * (bag % 2), **kind) for bag, size in enumerate(sizes)]
    outputs = as_outputs(np.concatenate(each))
    goal = AlertGoal(**goal or {})
    return Alarm.fit(goal, TARGET, outputs, random_bags(sizes, 1)).with_goal(goal)


def alerted(alarm, own):
    """Whether there has been an alert, after each text."""
    return np.maximum.accumulate(alarm.read(alarm.evidence(as_outputs(own), TARGET))[1])


@pytest.fixture(scope="module")
def alarm():
    return fitted()


@pytest.mark.parametrize("goal", [{}, {"precision": 0.8}, {"stop": "learned"}])
def test_a_long_harmless_stream_does_not_drift_into_an_alert(goal):
    alarm, random = fitted(600, goal=goal), np.random.default_rng(1)
    shares = np.mean([alerted(alarm, scores(random, 30 * USUAL)) for _ in range(600)], 0)
    assert shares[10 * USUAL - 1] <= shares[USUAL - 1] + 0.03
    assert shares[-1] <= shares[USUAL - 1] + 0.1
    caught = [alerted(alarm, scores(random, 15, 0.3))[-1] for _ in range(200)]
    assert np.mean(caught) > 0.8


@cache
def shares_alerted_with_styles():
    """Some harmless people always write near the line, which a few texts each hardly show."""
    each = []
    for style in (0.4, 0.7):
        alarm, random = fitted(600, style=style), np.random.default_rng(1)
        streams = (scores(random, 30 * USUAL, 0, style) for _ in range(600))
        each.append(np.mean([alerted(alarm, own) for own in streams], 0))
    return np.array(each)


@pytest.mark.parametrize(("times", "bound"), [(10, 0.03), (30, 0.1)])
def test_people_with_a_lasting_style_stay_bounded(times, bound):
    shares = shares_alerted_with_styles()
    assert (shares[:, times * USUAL - 1] <= shares[:, USUAL - 1] + bound).all()


def test_by_default_few_harmless_people_are_alerted_and_none_at_the_base_rate():
    for strength in (0.0, 1.0, 3.0):
        alarm, random = fitted(strength=strength), np.random.default_rng(1)
        own = (scores(random, 1 + random.poisson(4)) for _ in range(1000))
        assert np.mean([alerted(alarm, each)[-1] for each in own]) < 0.075
        assert not alarm.read(np.zeros(500))[1].any()


def test_a_person_who_turns_late_is_caught_like_a_new_one(alarm):
    random = np.random.default_rng(2)
    for own, burst in ((alarm, (10, 1.0)), (alarm.with_options({"false_alarms": 1}), (8, 0.3))):
        bursts = [scores(random, *burst) for _ in range(300)]
        streams = (alerted(own, np.r_[scores(random, 500), each]) for each in bursts)
        late = np.mean([each[-1] for each in streams if not each[499]])
        assert late > np.mean([alerted(own, each)[-1] for each in bursts]) - 0.05 > 0.3


@pytest.mark.parametrize("rate", [0.2, 2, 10])
def test_the_rate_of_false_alarms_holds_on_new_streams(alarm, rate):
    own, random = alarm.with_options({"false_alarms": rate}), np.random.default_rng(3)
    streams = np.array([alerted(own, scores(random, 200)) for _ in range(500)])
    found = 1000 * streams[:, -1].sum() / (~streams).sum()
    assert rate / 10 <= found <= 1.3 * rate
    assert own.expected.false_alarms < 1.001 * rate


def test_a_precision_is_kept_on_new_streams_or_said_to_be_out_of_reach():
    random, bags = np.random.default_rng(0), random_bags([20] * 400)
    truth, precisions = bags.targets == 1, []
    for _ in range(30):
        known, new = random.normal(size=(2, 8000)) + 0.7 * truth[bags.owners]
        try:
            threshold = threshold_for(
                AlertGoal(precision=0.85), known.reshape(-1, 20).max(1), Masses.from_truth(truth)
            )
        except InputError:
            continue
        precisions.append(truth[first_crossings(new, bags.offsets, threshold) > 0].mean())
    assert len(precisions) > 15
    assert 0.83 < np.mean(precisions) < 0.92


def test_a_precision_holds_at_another_base_rate(alarm):
    own = alarm.with_options({"precision": 0.8, "base_rate": 0.02})
    random = np.random.default_rng(4)
    false, right = (
        np.mean([alerted(own, scores(random, 1 + random.poisson(n), share))[-1] for _ in range(k)])
        for n, share, k in ((4, 0, 5000), (14, 0.3, 300))
    )
    precision = 0.02 * right / (0.02 * right + 0.98 * false)
    assert max(own.expected.low, 0.7) <= precision <= own.expected.high
    assert own.alerting_score < alarm.with_goal(AlertGoal(false_alarms=0.01)).alerting_score
    with pytest.raises(InputError, match=r"cannot support .* 0.8 at a base rate of 0.001"):
        own.with_options({"base_rate": 0.001})


def test_an_alarm_is_stored_whole(alarm):
    own = alarm.with_options({"precision": 0.8, "base_rate": 0.1})
    again = Alarm.from_arrays({name: np.array(value) for name, value in own.arrays().items()})
    assert (again.summary(), again.digest) == (own.summary(), alarm.digest)


@given(st.lists(st.floats(-3, 3), min_size=1, max_size=60))
def test_a_burst_is_the_best_run_within_the_horizon(alarm, evidence):
    running, own = alarm.running, np.array(evidence)
    assert running.ceiling > 3
    expected = [
        max(
            (own[start : end + 1] - running.allowance).sum()
            for start in range(max(end + 1 - running.horizon, 0), end + 1)
        )
        for end in range(len(own))
    ]
    np.testing.assert_allclose(running.bursts(own), expected, atol=1e-9)


EVIDENCE = st.lists(
    st.sampled_from([-2.0, -0.4, -0.05, 0.0, 0.05, 0.6, 4.0]), min_size=1, max_size=90
)


def variants_of(alarm):
    """Also as earlier releases stored it: with a first test that ends at once, or never."""
    yield from (alarm, alarm.with_options({"false_alarms": 1, "base_rate": 0.02}))
    yield replace(alarm, n_early=6, n_fading=0, running=replace(alarm.running, growth=0.8))
    yield replace(alarm, n_early=np.inf, n_fading=0, burst_limit=np.inf, calibration=None)


@given(EVIDENCE)
def test_a_score_moves_only_the_way_of_each_post(alarm, evidence):
    evidence = np.array(evidence)
    for each in variants_of(alarm):
        logits, alerts = each.read(evidence)
        moves = np.diff(logits, prepend=each.running.prior + each.shift)
        assert (moves >= np.minimum(evidence, 0) - 1e-9).all()
        assert (moves[(evidence <= 0) & ~alerts] <= 0).all()
        is_over = logits >= each.threshold + each.shift
        assert (np.maximum.accumulate(is_over) == np.maximum.accumulate(alerts)).all()


@given(EVIDENCE, EVIDENCE)
def test_reading_on_gives_the_scores_of_the_whole_stream(alarm, earlier, later):
    for each in variants_of(alarm):
        logits, alerts = each.read(np.array(earlier + later))
        recent = np.array(earlier[-(each.memory or len(earlier)) :])
        found = each.read_on(recent, logits[len(earlier) - 1], np.array(later))
        np.testing.assert_allclose(found[0], logits[len(earlier) :], atol=1e-9)
        assert found[1].tolist() == alerts[len(earlier) :].tolist()


def test_no_count_of_harmless_posts_makes_a_step_in_what_a_harmful_one_does(alarm):
    def largest_step(alarm):
        streams = (np.r_[np.full(n, -0.02), 2.0] for n in range(4 * USUAL))
        return np.abs(np.diff([expit(alarm.read(each)[0][-1]) for each in streams])).max()

    assert largest_step(alarm) < 0.2 < largest_step(replace(alarm, n_fading=0))


def test_a_few_more_training_texts_make_no_step_in_what_a_late_post_does():
    def late_logit(n_longer):
        random, sizes = np.random.default_rng(0), [3] * (400 - n_longer) + [4] * n_longer
        each = [scores(random, 4, 0.3 * (bag % 2))[:size] for bag, size in enumerate(sizes)]
        alarm = Alarm.fit(
            AlertGoal(), TARGET, as_outputs(np.concatenate(each)), random_bags(sizes, 1)
        )
        return alarm.read(np.r_[np.zeros(5), 1.0])[0][-1]

    assert late_logit(198) == pytest.approx(late_logit(202), abs=0.1)  # means of 3.495 and 3.505


def test_a_long_harmless_post_is_no_evidence_and_a_hidden_remark_is(alarm):
    def evidence_of_posts(n_sentences, hidden=0.0):
        sentences = np.random.default_rng(0).normal(size=(500, n_sentences))
        sentences[:, 0] += hidden
        evidence = alarm.evidence(as_outputs(sentences.ravel()), TARGET)
        return alarm.running.of_texts(evidence, np.full(500, n_sentences))

    for n_sentences in (3, 30, 300):
        harmless = evidence_of_posts(n_sentences)
        assert np.exp(harmless).mean() < 1.1 * np.exp(evidence_of_posts(1)).mean()
        assert np.median(evidence_of_posts(n_sentences, 5.0)) > np.quantile(harmless, 0.95)


def test_shuffled_labels_flatter_no_held_out_score():
    random, bags = np.random.default_rng(0), random_bags([6] * 100, 1)
    alarms = (
        Alarm.fit(AlertGoal(), TARGET, random.normal(size=(600, 10)), bags) for _ in range(20)
    )
    assert np.mean([alarm.held_out_auroc[0] for alarm in alarms]) < 0.54


def test_a_stream_in_which_only_suspects_are_judged_gets_an_honest_promise():
    """Another model chose them, and a few audits are drawn from the rest."""
    random, alarm = np.random.default_rng(5), fitted(200, strength=2.0)

    def people(n):
        truth = random.random(n) < 0.05
        own = [scores(random, 10, 0.3 * is_positive, strength=2.0) for is_positive in truth]
        return truth, own, [alarm.evidence(as_outputs(each), TARGET) for each in own]

    fresh_truth, _, fresh = people(6000)
    early, bursts = alarm._peaks(fresh)
    holds, rates = [], []
    for _ in range(12):
        truth, own, streams = people(800)
        suspicion = np.max(own, 1) + 0.5 * random.normal(size=800)
        was_alerted, is_audit = suspicion > np.quantile(suspicion, 0.93), random.random(800) < 0.02
        answers = np.where(was_alerted | is_audit, truth, UNJUDGED)
        judged = JudgedPeople(answers, was_alerted, np.where(is_audit, 0.02, np.nan), np.ones(800))
        checked = alarm.calibrated_on(streams, judged)
        is_alerted = (early >= checked.threshold) | (bursts >= checked.burst_limit)
        holds.append(
            checked.expected.low <= fresh_truth[is_alerted].mean() <= checked.expected.high
        )
        rates.append(checked.expected.base_rate)
    assert np.mean(holds) >= 0.9
    assert np.mean(rates) == pytest.approx(0.05, abs=0.015)
    with pytest.raises(InputError, match="10 or more judged people"):
        alarm.calibrated_on(streams, replace(judged, answers=np.full(800, UNJUDGED)))
