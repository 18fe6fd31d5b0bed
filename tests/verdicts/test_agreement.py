"""Agreement among reviewers."""

import numpy as np
import pytest

from lightning_mil.verdicts.agreement import Agreement, krippendorff_alpha
from lightning_mil.verdicts.verdict import Verdict

WORDS = {"0": "no", "1": "yes", "?": "skip"}


def verdicts_of(**answers):
    """Each reviewer's, on one text after another. A space is no answer."""
    return [
        Verdict("u", WORDS[cell], text_id=str(text), reviewer=reviewer)
        for reviewer, cells in answers.items()
        for text, cell in enumerate(cells)
        if cell != " "
    ]


def test_alpha_is_that_of_krippendorffs_example():
    """The binary one of "Computing Krippendorff's Alpha-Reliability" (2011)."""
    agreement = Agreement(verdicts_of(meg="0100000010?1", owen="11100100001"))
    [(code, alpha, low, high, n_texts)] = agreement.table().to_numpy()
    assert (code, round(alpha, 3), n_texts) == ("verdict", 0.095, 10)
    assert low < 0 < alpha < high < 1
    assert agreement.reviewers()[["n", "share_yes"]].to_numpy().tolist() == [
        [11, 3 / 11],
        [11, 5 / 11],
    ]


def test_the_interval_covers_with_a_rare_code_and_missing_answers():
    random = np.random.default_rng(0)

    def counts(n_texts):
        n_answers = random.integers(2, 5, n_texts)
        n_yes = random.binomial(n_answers, np.where(random.random(n_texts) < 0.1, 0.8, 0.02))
        return np.c_[n_answers - n_yes, n_yes]

    true = krippendorff_alpha(counts(100_000))[0]
    intervals = [krippendorff_alpha(counts(80))[1:] for _ in range(200)]
    assert np.mean([low <= true <= high for low, high in intervals]) >= 0.92


def test_settling_ends_a_disagreement_and_leaves_alpha():
    given = verdicts_of(ann="1100", bob="1010")
    settled = Agreement([*given, Verdict("u", "no", text_id="1", reviewer="ann", settles=True)])
    assert [answers[0].text_id for answers in Agreement(given).disagreements()] == ["1", "2"]
    assert [answers[0].text_id for answers in settled.disagreements()] == ["2"]
    assert settled.table().equals(Agreement(given).table())


def test_a_person_who_has_written_more_is_another_question():
    first, second, later = (
        Verdict("u", answer, revision=revision, reviewer=reviewer)
        for answer, revision, reviewer in (("no", 1, "ann"), ("yes", 1, "bob"), ("yes", 2, "bob"))
    )
    assert Agreement([first, second]).disagreements() == [[first, second]]
    assert Agreement([first, later]).table().empty


def test_a_language_model_is_compared_with_people_and_is_not_one_of_them():
    guesses = [
        Verdict("u", "no", text_id=str(text), reviewer="model", probability=probability)
        for text, probability in enumerate([0.4, 0.3, 0.2, 0.1])
    ]
    agreement = Agreement([*verdicts_of(ann="1100"), *guesses])
    assert agreement.table().empty
    assert not agreement.disagreements()
    assert agreement.with_judges().iloc[0].tolist() == ["verdict", "model", 4, 1.0, 0.5]


@pytest.mark.parametrize("answers", ["000", "111"])
def test_alpha_is_unknown_where_all_answers_are_the_same(answers):
    assert Agreement(verdicts_of(ann=answers, bob=answers)).table()["alpha"].isna().all()
