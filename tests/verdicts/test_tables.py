"""Verdicts on their way through spreadsheets, from several reviewers, and between tables."""

from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_mil import InputError
from lightning_mil.data import TableDataModule
from lightning_mil.tables.files import write_table
from lightning_mil.verdicts.codebook import Codebook
from lightning_mil.verdicts.tables import table_of
from lightning_mil.verdicts.verdict import Verdict, standing

TEXTS = pd.DataFrame(
    {"bag": [*"aab"], "post": ["007", "-x", "007"], "text": ["=one()", "caf\xe9 two", "three"]}
)
WORDS = {
    "English": "garden train soup guitar window river",
    "Russian": "сад поезд суп гитара окно река",
    "Chinese": "花园 火车 汤 吉他 窗户 河流",
    "emoji": "\U0001f600 \U0001f621 \U0001f44d \U0001f3b8 \U0001f686 \U0001f372",
    "numbers": "11 22 33 44 55 66",
}


def verdicts_in(table, verdicts=None, description=None, **options):
    data = TableDataModule(table, label=None, verdicts=verdicts, **options)
    codebook = Codebook.from_description(description)
    return data.with_options(may_lack_labels=True, codebook=codebook).given_verdicts


def answers(verdicts):
    return sorted((each.bag, each.text, each.reviewer, each.answer) for each in verdicts)


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
def test_a_table_comes_back_as_a_spreadsheet_saves_it(suffix):
    rows = TEXTS.rename(columns={"post": "id"}).assign(verdict=["1", "skip", "FALSE"])
    write_table(Path("v.csv"), rows.replace({"007": "7", "caf\xe9 two": "caf? two"}))
    saved = pd.read_csv("v.csv", dtype=str)[::-1]
    getattr(saved, f"to_{suffix.replace('xlsx', 'excel')}")(f"v.{suffix}", index=False)
    assert answers(verdicts_in(TEXTS, f"v.{suffix}", id="post")) == [
        ("a", "=one()", "", "yes"),
        ("a", "caf\xe9 two", "", "skip"),
        ("b", "three", "", "no"),
    ]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({"id": ["-x"], "text": "another"}, "is not this one"),
        ({"id": ["9"]}, "no text has the id '9'"),
        ({"id": ["007"]}, "several texts have"),
        ({"id": ["-x", "-x"], "verdict": ["yes", "no"]}, "'no' here and 'yes' elsewhere"),
        ({"id": "-x", "verdict": ["yes", "no"], "reviewer": ["Ann", "ann "]}, "elsewhere"),
        ({"id": ["-x"], "verdict": "perhaps"}, "'perhaps' is neither"),
        ({"id": ["-x"], "chance": 7}, "as suggest wrote"),
    ],
)
def test_a_table_that_does_not_suit_is_refused(rows, message):
    with pytest.raises(InputError, match=message):
        verdicts_in(TEXTS, pd.DataFrame({"verdict": "yes"} | rows), id="post")


@pytest.mark.parametrize("words", WORDS.values(), ids=WORDS)
def test_verdicts_keep_to_their_texts_when_the_table_is_sorted_again(words):
    pairs = [f"{first} {second}" for first in words.split() for second in words.split()]
    table = pd.DataFrame({"bag": [f"u{n // 4}" for n in range(36)], "text": pairs})
    sheet = table.assign(id=table.index + 1, verdict=["yes", "no", "no"] * 12)[:20]
    clean = answers(verdicts_in(table, sheet))
    assert len(clean) == 20
    for seed in range(3):
        assert answers(verdicts_in(table.sample(frac=1, random_state=seed), sheet)) == clean


def test_texts_that_an_encoding_has_lost_are_not_given_to_other_people():
    table = pd.DataFrame({"bag": [*"abcdef"], "text": WORDS["Russian"].split()})
    sheet = table.assign(id=table.index + 1, verdict="yes", text="???")
    assert answers(verdicts_in(table, sheet)) == answers(
        verdicts_in(table, sheet[["id", "verdict"]])
    )
    with pytest.raises(InputError, match="has lost its letters"):
        verdicts_in(table[::-1], sheet)


@given(st.permutations(range(6)), st.sampled_from([{"id": "post"}, {"time": "post"}]))
def test_a_row_for_each_reviewer_counts_in_any_order(order, options):
    rows = pd.DataFrame({"bag": "u", "post": [1, 1, 2, 2, 3, 3], "reviewer": ["r1", "r2"] * 3})
    rows = rows.assign(text="text " + rows["post"].astype(str))
    rows["flag"] = ["yes", "no", "yes", "", "no", "no"]
    found = verdicts_in(rows.iloc[order], instance_label="flag", **options)
    assert [each[1:] for each in answers(found)] == [
        ("text 1", "r1", "yes"),
        ("text 1", "r2", "no"),
        ("text 2", "r1", "yes"),
        ("text 3", "r1", "no"),
        ("text 3", "r2", "no"),
    ]
    assert len({each.subject for each in found}) == 3
    with pytest.raises(InputError, match="name each in a column reviewer"):
        verdicts_in(rows.iloc[order].drop(columns="reviewer"), instance_label="flag", **options)


CODES = {"insult": "A rude remark", "threat": "Угроза"}
LOG = st.lists(
    st.tuples(
        st.sampled_from([0, 1, 2, None]),
        st.sampled_from(["yes", "no", "skip", "withdrawn"]),
        st.sampled_from([*CODES]),
        st.sampled_from(["Ann", "=Bo", "a model"]),
        st.booleans(),
    ),
    min_size=1,
    max_size=12,
)


@given(LOG)
def test_an_export_of_a_log_gives_the_verdicts_that_stand(entries):
    log = []
    for second, (row, answer, code, reviewer, settles) in enumerate(entries):
        bag, post, text = ("b", None, "three") if row is None else TEXTS.iloc[row]
        facts = {"reviewer": reviewer, "wording": CODES[code], "time": 1.7e9 + second}
        if reviewer == "a model":
            facts["probability"] = {"yes": 0.999999, "no": 0.000001}.get(answer, 0.5)
        else:
            facts["settles"] = settles
        log.append(Verdict(bag, answer, code, post, text, **facts))
    log.append(Verdict("a", "no", "insult", "-x", "caf\xe9 two", reviewer="Cy", time=1.8e9))
    write_table(Path("v.csv"), table_of(log, CODES))
    back = verdicts_in(TEXTS, "v.csv", CODES, id="post")
    assert {replace(each, time=None) for each in standing(back)} == {
        replace(each, time=None) for each in standing(log)
    }


def test_a_person_may_write_over_a_models_answer():
    log = [Verdict(*TEXTS.iloc[n][:1], "no", "verdict", *TEXTS.iloc[n][1:]) for n in range(3)]
    sheet = table_of(replace(each, reviewer="a model", probability=0.2) for each in log)
    sheet.loc[0, "verdict"] = "1"
    first, *others = verdicts_in(TEXTS, sheet, id="post")
    assert (first.answer, first.reviewer, first.is_decided) == ("yes", "", True)
    assert [each.is_decided for each in others] == [False, False]


def test_another_wording_takes_over_no_verdict_in_silence():
    sheet = pd.DataFrame({"id": ["-x"], "verdict": "yes", "wording": "Rude  remarks"})
    assert verdicts_in(TEXTS, sheet, "rude remarks", id="post")
    for description in ("Threats", "Rude", {"insult": "Threats"}):
        with pytest.raises(InputError, match="answer 'Rude  remarks'"):
            verdicts_in(TEXTS, sheet, description, id="post")
        assert verdicts_in(TEXTS, sheet, description, id="post", reworded=True)


def test_a_code_that_is_added_later_has_no_verdicts():
    sheet = pd.DataFrame({"id": ["-x"], "Insult": "yes"})
    assert [each.code for each in verdicts_in(TEXTS, sheet, CODES, id="post")] == ["insult"]
    lone = pd.DataFrame({"id": ["-x"], "verdict": "yes", "wording": CODES["threat"]})
    assert [each.code for each in verdicts_in(TEXTS, lone, CODES, id="post")] == ["threat"]
    with pytest.raises(InputError, match="no column 'insult' or 'threat'"):
        verdicts_in(TEXTS, lone.drop(columns="wording"), CODES, id="post")
