"""Estimates from drawn questions, also when the table or the review is not as it began."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from lightning_mil.verdicts.loop import Question
from lightning_mil.verdicts.summary import draws_for_width
from tests.verdicts.worlds import answered, loop_on, reviewed, truths, vectors

OLD, NEW = vectors(50), vectors(50, seed=1).eval("bag = bag + 50")


@pytest.fixture(scope="module")
def loop():
    return reviewed(loop_on(OLD), OLD, 200)


def unjudged(loop, seed):
    """With the same model, and other draws to come."""
    return replace(loop, seed=seed).with_verdicts([])


def test_the_intervals_cover_where_the_drawn_texts_mislead():
    loop = reviewed(loop_on(table := vectors(gap=2.0)), table, 100, n_people=5)
    scorers, (texts, people), true = loop.scorers["verdict"], truths(loop, table), {}
    flags = {"texts": scorers.held_out_text_flags, "bags": scorers.held_out_bag_flags}
    for (rows, is_flagged), truth in zip(flags.items(), (texts, people), strict=True):
        true[f"{rows}/share"], true[f"{rows}/recall"] = truth.mean(), is_flagged[truth].mean()
        true[f"{rows}/precision"] = truth[is_flagged].mean()
    found = []
    for seed in range(40):
        again = unjudged(loop, seed)
        again = answered(again, table, again.next_questions(240, n_people=40))
        found.append(again.summary().metrics)
    found = pd.DataFrame(found)
    for key, value in true.items():
        assert ((found[f"{key}_low"] <= value) & (value <= found[f"{key}_high"])).mean() >= 0.9, key
    assert (found["verdicts/yes"] / 240).mean() > 2 * true["texts/share"]
    assert found["texts/share"].mean() == pytest.approx(true["texts/share"], rel=0.15)
    assert (found["texts/share_high"] - found["texts/share_low"]).mean() < 0.07


def by_halves(loop):
    for _ in range(3):
        loop = answered(loop, OLD, loop.next_questions(60)[::2])
    return loop


def with_open_questions(loop):
    left_open = loop.next_questions(5)
    return answered(loop, OLD, loop.next_questions(90, open_questions=left_open))


def with_chosen_texts(loop, n_before):
    """A reviewer looks up most texts with a yes."""
    loop = answered(loop, OLD, loop.next_questions(n_before))
    is_new = loop.judged.pools["verdict"].verdicts < 0
    places = np.flatnonzero(truths(loop, OLD)[0] & is_new & (np.arange(len(OLD)) % 4 > 0))
    loop = answered(loop, OLD, [Question(place, False, ("verdict",)) for place in places])
    return answered(loop, OLD, loop.next_questions(90 - n_before))


@pytest.mark.parametrize(
    "review",
    [
        by_halves,
        with_open_questions,
        *(lambda loop, n=n: with_chosen_texts(loop, n) for n in (0, 60, 90)),
    ],
)
def test_the_weights_count_the_table_without_bias(review, loop):
    samples = [review(unjudged(loop, seed)).sample("verdict") for seed in range(60)]
    totals = [np.nansum(sample.answers / sample.chances) for sample in samples]
    assert np.mean(totals) == pytest.approx(OLD["truth"].sum(), rel=0.15)  # 3 standard errors


@pytest.mark.parametrize(
    ("table", "n_covered"),
    [
        (OLD.sample(frac=1, random_state=0), 1000),
        (OLD[OLD["bag"] < 30], 600),
        (OLD.assign(f7=OLD["f7"].mask(OLD.index == 500, 0)), 1000),
        (pd.concat([OLD, NEW]), 1000),
        (pd.concat([NEW.eval("id = -id"), OLD]), 1000),
        (pd.concat([OLD, NEW]).sample(frac=1, random_state=0), 1000),  # told by the ids
        (pd.concat([OLD[400:], NEW]), 600),
        (
            pd.concat([OLD, NEW.assign(id=NEW["id"] * (-1) ** NEW.index)]).sample(
                frac=1, random_state=0
            ),
            0,
        ),
        (NEW, 0),
    ],
    ids=["sorted", "shrunk", "edited", "appended", "prepended", "mixed", "rolled", "lost", "other"],
)
def test_a_draw_knows_its_table(table, n_covered, loop):
    changed = loop_on(table, loop.judged.verdicts)
    sample, summary = changed.sample("verdict"), changed.summary()
    is_old = np.isin(changed.judged.index.ids.astype(int), OLD["id"])
    if not n_covered:
        assert "texts/share" not in summary.metrics
        assert "200 verdicts are on texts that were drawn from another table" in str(
            summary.remarks
        )
        return
    assert sample.is_covered[is_old].sum() == n_covered
    assert sample.is_covered[~is_old].sum() <= 3
    share = truths(changed, table)[0][is_old].mean()
    assert summary.metrics["texts/share_low"] < share < summary.metrics["texts/share_high"]
    assert ("earlier texts alone" in str(summary.remarks)) == (len(table) > n_covered)


def test_a_table_that_grew_is_taken_in_by_new_draws(loop):
    grown = pd.concat([OLD, NEW.assign(truth=NEW.index % 2 == 0)])
    later = reviewed(loop_on(grown, loop.judged.verdicts), grown, 150)
    metrics = later.summary().metrics
    assert metrics["texts/covered"] == 2000
    assert 0.15 < metrics["texts/share_low"] < grown["truth"].mean() < metrics["texts/share_high"]


def test_released_draws_do_not_speak_for_appended_rows(loop):
    bare = [replace(v, draw=replace(v.draw, n_rows=None)) for v in loop.judged.verdicts]
    assert loop_on(OLD, bare).sample("verdict").is_covered.all()
    is_covered = loop_on(pd.concat([OLD, NEW]), bare).sample("verdict").is_covered
    assert is_covered[:950].all()
    assert not is_covered[1000:].any()


def test_a_sheet_of_which_only_the_highest_scores_are_judged_gives_no_estimates(loop):
    loop, logits = unjudged(loop, 0), loop.scorers["verdict"].text_logits
    questions = sorted(loop.next_questions(200), key=lambda question: -logits[question.place])
    summary = answered(loop, OLD, questions[:80]).summary()
    assert not summary.figures
    assert "no fair sample" in str(summary.remarks)
    assert answered(loop, OLD, loop.next_questions(200)[::3]).summary().figures


def test_many_skips_are_named(loop):
    verdicts = [
        replace(v, answer="skip") if v.draw.round % 3 == 0 else v for v in loop.judged.verdicts
    ]
    assert "67 drawn texts were skipped" in str(loop.with_verdicts(verdicts).summary().remarks)


def test_the_verdicts_that_it_asks_for_give_the_width(loop):
    def width(n):
        loops = [unjudged(loop, seed) for seed in range(8)]
        found = [
            answered(each, OLD, each.next_questions(n, n_people=0)).summary() for each in loops
        ]
        return np.mean(
            [f.metrics["texts/share_high"] - f.metrics["texts/share_low"] for f in found]
        )

    first = width(100)
    assert width(round(draws_for_width(100, len(OLD), first, first / 2))) < 0.55 * first
