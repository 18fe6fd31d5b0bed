"""Which questions a review draws, how it ranks people, and what it says of its model."""

from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

from lightning_mil.verdicts.choosing import SECOND_TEXTS, draw_rows, without_floods
from lightning_mil.verdicts.loop import Question
from lightning_mil.verdicts.pool import Pool
from lightning_mil.verdicts.scorer import FeatureSpace
from lightning_mil.verdicts.summary import AT_CHANCE, MODEL_LABELLED, Summary
from tests.corpora import random_bags
from tests.verdicts.worlds import answered, loop_on, reviewed, truths, vectors

NOTHING = np.zeros(0, int)


@pytest.fixture(scope="module")
def table():
    return vectors()


@pytest.fixture(scope="module")
def blank(table):
    return loop_on(table)


@pytest.fixture(scope="module")
def loop(blank, table):
    return reviewed(blank, table, 200)


@given(st.integers(0, 99), st.integers(0, 10))
def test_every_row_comes_once_and_no_copy_does(seed, n_asked):
    random = np.random.default_rng(seed)
    _, firsts, kinds = np.unique(random.integers(40, size=60), True, True)
    originals, asked = firsts[kinds], random.integers(60, size=n_asked)
    worth = random.random(60) ** 30 * (random.random(60) < 0.5)
    rows, chances = zip(
        *draw_rows(worth, originals, np.arange(60) // 5, asked, random), strict=True
    )
    assert sorted(originals[[*rows]]) == sorted(set(firsts) - set(originals[asked]))
    assert chances[-1] == pytest.approx(1)


def test_a_row_is_drawn_as_often_as_its_chance_says():
    """In the third draw too, after the chances have moved, and with a row that has five copies."""
    originals, owners = np.r_[np.zeros(5, int), 5:60], np.arange(60) // 2
    worth, totals = np.linspace(1, 3, 60) ** 3, np.zeros(60)
    for seed in range(3000):
        draws = draw_rows(worth, originals, owners, NOTHING, np.random.default_rng(seed))
        (first, _), (second, _), (third, chance) = islice(draws, 3)
        totals[originals[[first, second, third]]] += 1, 1, 1 / chance
    np.testing.assert_allclose(np.add.reduceat(totals, [0, 5, 25, 45]) / 3000, [1, 20, 20, 15], 0.2)


def test_some_draws_are_second_texts_however_many_people_there_are():
    rows, random = np.arange(20_000), np.random.default_rng(0)
    drawn = [
        row for row, _ in islice(draw_rows(rows * 0 + 1, rows, rows // 4, NOTHING, random), 300)
    ]
    assert 1 - len({row // 4 for row in drawn}) / 300 == pytest.approx(SECOND_TEXTS, abs=0.05)


def test_one_person_and_one_flood_do_not_fill_the_table():
    bags, random = random_bags([100] * 30, n_features=64), np.random.default_rng(0)
    worth, flood = np.exp(random.normal(size=3000)), np.arange(100, 3000, 4)
    worth[:100] *= 30
    bags.features[flood], worth[flood] = bags.features[100] + 0.1 * bags.features[flood], 100
    pool, space = Pool.from_bags(bags, bags.rows), FeatureSpace.from_bags(bags, False, None)
    worth = without_floods(pool, space, worth)
    tables = [
        [*islice(draw_rows(worth, pool.originals, pool.owners, NOTHING, random), 20)]
        for _ in range(20)
    ]
    texts = np.array(tables)[..., 0]
    assert np.isin(texts, flood).mean() < 0.2  # they are a quarter of the texts, and the likeliest
    assert 0 < (texts < 100).mean() < 0.3


def test_first_the_likeliest_and_then_the_least_certain(blank, loop):
    def drawn_logits(loop):
        places = [question.place for question in loop.next_questions(20)]
        return loop.scorers["verdict"].text_logits[places]

    assert np.median(drawn_logits(blank)) > np.quantile(blank.scorers["verdict"].text_logits, 0.8)
    logits = loop.scorers["verdict"].text_logits
    assert np.abs(drawn_logits(loop)).mean() < 0.7 * np.abs(logits).mean()


def test_reviewers_get_their_own_questions_and_a_share_twice(blank, table):
    loop, shown = blank, {}
    for reviewer in ["ann", "bob", "bob", "cy"] * 30:
        if reviewer in shown:
            loop = answered(loop, table, [shown.pop(reviewer)], reviewer=reviewer)
        [shown[reviewer]] = loop.next_questions(1, reviewer, shown.values(), overlap=0.25)
        assert len({question.place for question in shown.values()}) == len(shown)
    counts = np.bincount(loop.judged.pools["verdict"].n_reviewers)
    assert counts[2] / counts[1:].sum() == pytest.approx(0.25, abs=0.03)
    assert len(counts) == 3
    assert loop.sample("verdict").n_draws == counts[1:].sum()
    assert "alpha of 1.00" in str(loop.summary().remarks)


def test_one_question_in_ten_is_on_a_person_once_there_is_a_model(blank, loop, table):
    assert not any(question.is_person for question in blank.next_questions(50))
    asked = []
    for _ in range(100):
        asked += loop.next_questions()
        loop = answered(loop, table, asked[-1:])
    people = [question.place for question in asked if question.is_person]
    assert len(people) == 10
    assert 0 < loop.scorers["verdict"].held_out_bag_flags[people].sum() < 10


def test_a_language_model_is_no_truth_and_closes_no_question(blank, table):
    questions = blank.next_questions(60)
    loop = answered(blank, table, questions, reviewer="model", probability=0.9).refitted()
    assert (loop.summary().remarks, loop.summary().figures) == ([MODEL_LABELLED], [])
    places = {question.place for question in questions}
    others = [Question(place, False, ()) for place in range(len(table)) if place not in places]
    assert {each.place for each in loop.next_questions(99, "ann", others)} == places


def test_a_reviewers_answer_stands(loop):
    def with_answer(loop, place, is_person, answer):
        verdict = loop.verdict_on(Question(place, is_person, ()), "verdict", answer)
        return loop.with_verdicts([*loop.judged.verdicts, verdict])

    ranked = loop.ranked_people()
    assert ranked["is_flagged"].is_monotonic_decreasing
    assert (ranked.query("n_yes > 0")["score"] == 1).all()
    first, last = ranked["place"].iloc[[0, -1]]
    texts = loop.ranked_texts(first, "verdict")["place"]
    cleared = with_answer(loop, texts[0], False, "no")
    assert texts[0] in cleared.ranked_texts(first, "verdict").query("score == 0")["place"].values
    assert cleared.ranked_texts(first, "verdict")["answer"][0] != "no"
    for text in texts:
        cleared = with_answer(cleared, text, False, "no")
    for changed in (cleared, with_answer(loop, first, True, "no")):
        assert changed.ranked_people().iloc[-1][["place", "is_flagged"]].tolist() == [first, False]
    mildest = loop.ranked_texts(last, "verdict")["place"].iloc[-1]
    accused = with_answer(loop, mildest, False, "yes")
    assert accused.ranked_people().set_index("place")["is_flagged"][last]
    assert accused.ranked_texts(last, "verdict")["place"][0] == mildest


def test_it_says_when_more_verdicts_have_stopped_helping():
    blank = loop_on(table := vectors(gap=6.0))
    early, late = reviewed(blank, table, 20, at_once=20), reviewed(blank, table, 200)
    assert "stopped helping" not in str(early.summary().remarks)
    assert "stopped helping" in str(late.summary().remarks)


def test_random_verdicts_are_a_model_at_chance(blank, loop, table):
    assert AT_CHANCE not in loop.summary().remarks
    for seed in range(1, 5):  # the seed 0 made the truth
        noise = table.assign(truth=np.random.default_rng(seed).random(len(table)) < 0.3)
        remarks = reviewed(replace(blank, seed=seed), noise, 200).summary().remarks
        assert remarks[0] == AT_CHANCE


def test_a_perfect_sample_claims_no_perfect_model():
    blank = loop_on(table := vectors(gap=12.0), codes=("a", "b"))
    summary = reviewed(blank, table, 150, n_people=10).summary()
    assert len(summary.figures) == 12
    assert all(0 <= figure.low < figure.value < figure.high <= 1 for figure in summary.figures)
    assert "It finds between" in summary.figures[1].sentence
    assert {"a/texts/share_low", "b/bags/recall_high"} < summary.metrics.keys()
    assert Summary(dict(summary.metrics)).lines() == summary.lines()


def test_when_every_text_is_judged_the_figures_are_exact():
    loop = reviewed(loop_on(table := vectors(10, 10)), table, 100)
    metrics = loop.summary().metrics
    assert (
        metrics["texts/share_low"] == metrics["texts/share_high"] == truths(loop, table)[0].mean()
    )
    assert metrics["bags/share_low"] == metrics["bags/share_high"] == truths(loop, table)[1].mean()
    assert not loop.next_questions(5, n_people=0)


def test_a_careless_reviewer_is_noticed_and_bends_the_model_little(blank, loop, table):
    slips = np.random.default_rng(1).random(len(table)) < 0.1
    scorers = reviewed(blank, table.assign(truth=table["truth"] ^ slips), 300).scorers["verdict"]
    assert loop.scorers["verdict"].surprises < 0.03 < 0.06 < scorers.surprises < 0.14
    assert scorers.held_out_text_flags[truths(loop, table)[0]].mean() > 0.6


@pytest.mark.parametrize("seed", range(3))
def test_the_few_yeses_of_a_rare_code_are_not_taken_for_slips(seed):
    """They are hard to tell from other texts, so that each surprises the fold without it."""
    table = vectors(100, 10, gap=0.5, seed=seed)
    loop = reviewed(loop_on(table), table, 300)
    expected = expit(loop.scorers["verdict"].text_logits).mean()
    assert 0.25 < expected / truths(loop, table)[0].mean() < 1.5
