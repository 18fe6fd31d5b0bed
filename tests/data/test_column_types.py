"""Each column is typed once. What is unclear stops the command, and names the option."""

import json

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_mil import InputError
from lightning_mil.data import TableDataModule
from lightning_mil.recipes.parser import RecipeParser
from lightning_mil.tables import pieces
from lightning_mil.tables.column_types import ColumnTypes
from lightning_mil.tables.decoding import mended
from lightning_mil.tables.files import write_table
from lightning_mil.tables.numbers import suspect_codes
from lightning_mil.text.encoders.pretrained import DEFAULT_ENCODER, MULTILINGUAL_ENCODER

N = 120
ROWS = np.arange(N)
AGES = 18 + ROWS * 37 % 63
INCOMES = (20_000 + ROWS * 7919 % 60_000 + ROWS / 100).round(2)


def survey(**columns):
    own = {
        "bag": [f"p{n}" for n in ROWS],
        "text": [f"word{n}" for n in ROWS],
        "label": 1 + ROWS % 5,
    }
    return pd.DataFrame(own | {name: np.resize(cells, N) for name, cells in columns.items()})


def covariate(cells, **options):
    corpus = TableDataModule(survey(x=cells), covariates="x", **options).corpus
    return corpus.column_types["x"].kind, corpus.bags["covariate:x"].tolist()


def some(cells, value, every=25):
    return np.where(ROWS % every == 3, value, np.asarray(cells).astype(str))


@pytest.mark.parametrize(
    "written",
    [
        "{:,.2f}".format,
        "${:,.2f}".format,
        lambda x: f"{x:,.2f} \u20ac".translate(str.maketrans(",.", ".,")),
        lambda x: f"{x:,.2f}".replace(",", "\u202f").replace(".", ","),
        lambda x: f"{x:,.2f}".replace(",", "'"),
        "{:.2f} USD".format,
        "{:.2f}%".format,
    ],
)
def test_numbers_with_separators_and_units(written):
    kind, cells = covariate([*map(written, INCOMES)])
    assert (kind, [*map(float, cells)]) == ("number", INCOMES.tolist())


@given(st.lists(st.integers(-(10**11), 10**11), min_size=1, max_size=9), st.booleans())
def test_any_amounts_survive_their_separators(cents, has_decimal_comma):
    marks = str.maketrans(",.", ".," if has_decimal_comma else ",.")
    cells = covariate([f"{c / 100:,.2f}".translate(marks) for c in cents], as_typed="x")[1]
    assert [round(100 * float(c.replace(",", "."))) for c in cells] == np.resize(cents, N).tolist()


def test_a_mark_that_may_be_decimal_or_not_is_declared():
    cells = [f"{income:,.0f}" for income in INCOMES]
    with pytest.raises(InputError, match=r"row 1: '20,000' .*'\{x: number\}'"):
        covariate(cells)
    assert covariate(cells, types={"x": "number"})[1][0] == "20000"
    assert covariate(cells, types={"x": "decimal_comma"})[1][0] == "20,000"
    with pytest.raises(InputError, match="thousands separator"):
        covariate(["950", *(cell.replace(",", ".") for cell in cells)])


@pytest.mark.parametrize(
    ("code", "number"),
    [
        (">65", 66),
        ("65+", 65),
        ("75 or older", 75),
        ("<18", 17),
        ("\u226590", 90),
        ("80 - Top", 80),
    ],
)
def test_a_top_code_is_its_bound(code, number):
    kind, cells = covariate(some(AGES, code))
    assert (kind, float(cells[3]), float(cells[4])) == ("number", number, AGES[4])


@pytest.mark.parametrize(
    "cells", [["18-29", "30-64", "65+"], ["0", "1", "2", "3+"], [f"S{n}" for n in range(24)]]
)
def test_bands_and_codes_are_categories(cells):
    assert covariate(cells) == ("category", np.resize(cells, N).tolist())


def test_partly_labelled_numbers_stay_numbers():
    table = survey(age=AGES.clip(max=75), left_right=np.where(ROWS == 3, 98, ROWS % 11))
    names = {"age": {75: "75 or older"}, "left_right": {0: "Left", 10: "Right", 98: "Refused"}}
    pyreadstat.write_dta(table, "t.dta", variable_value_labels=names)
    corpus = TableDataModule("t.dta", covariates=[*names]).split.corpus
    assert [corpus.column_types[name].range for name in names] == [(18, 75), (0, 10)]
    assert len(corpus) == N - 1


@pytest.mark.parametrize("target", ["regression", "classes"])
@pytest.mark.parametrize("code", ["-99", "999", "-9.0", "9"])
def test_a_code_among_labels_stops_until_it_is_declared(code, target):
    table = survey(label=some(1 + ROWS % 5, code))
    with pytest.raises(InputError, match=rf"row 4: '{code}' in 'label' .*--data\.missing"):
        TableDataModule(table, target=target).read()
    for options, n_bags in (
        ({"missing": [code]}, N - 5),
        ({"missing": {"Label": [float(code)]}}, N - 5),
        ({"as_typed": ["label"]}, N),
    ):
        assert len(TableDataModule(table, target=target, **options).labelled) == n_bags


@pytest.mark.parametrize("labels", [1 + ROWS % 5, np.resize(["a", "b"], N)])
@pytest.mark.parametrize("mark", ["\\N", ".", ".a", "#NULL!", "<NA>", "#N/A"])
def test_a_mark_is_no_label_and_no_covariate(mark, labels):
    assert len(TableDataModule(survey(label=some(labels, mark))).labelled) == N - 5
    assert covariate(some(labels, mark))[1].count("") == 5


def test_a_score_on_one_row_holds_beside_na_on_the_others():
    table = survey(bag=ROWS // 3, label=np.where(ROWS % 3 == 1, ROWS.astype(str), "NA"))
    labels = TableDataModule(table, target="regression").labelled.bags["label"]
    assert labels.astype(int).tolist() == ROWS[1::3].tolist()


def test_na_among_words_may_be_a_class():
    with pytest.raises(InputError, match="'NA' in 'label' may be a category"):
        TableDataModule(survey(label=["yes", "no", "NA"])).read()
    with pytest.raises(InputError, match="'NA' in 'x' may be a category"):
        covariate(["EU", "NA", "APAC"])
    assert (
        len(TableDataModule(survey(label=["yes", "no", "NA"]), classes=["yes", "no"]).labelled)
        == 80
    )


@pytest.mark.parametrize(
    ("cells", "code"),
    [(AGES, "999"), (AGES, "99"), (AGES, "-1"), (INCOMES, "999"), (["F", "M"] * 60, "-9")],
)
def test_a_code_in_a_covariate_stops(cells, code):
    with pytest.raises(InputError, match=f"'{code}' in 'x' looks like a code"):
        covariate(some(cells, code))
    assert covariate(some(cells, code), missing={"x": [code]})[1].count("") == 5


@pytest.mark.parametrize("code", ["-99", "999", "\\N", "."])
@pytest.mark.parametrize("by_name", [False, True])
def test_a_code_in_a_feature_stops_and_its_rows_can_be_dropped(code, by_name):
    table = survey(f1=some(ROWS / 50, code), f2=ROWS)
    with pytest.raises(InputError, match=r"row 4: .* in 'f1' .*--data\.missing"):
        TableDataModule(table, features="f*").read()
    missing = {"f1": [code]} if by_name else [code]
    features = TableDataModule(table, features="f*", missing=missing).corpus.features
    assert features[:, 1].tolist() == ROWS[ROWS % 25 != 3].tolist()


@pytest.mark.parametrize(
    "values",
    [range(1, 11), range(-3, 4), range(18, 100), range(101), [-1, 1], [-1, 0, 1], range(-9, 10)],
)
def test_ordinary_scales_hold_no_code(values):
    assert suspect_codes(np.array(values), np.full(len(values), 20)) == []


def test_a_code_for_one_column_is_a_value_in_another():
    table = survey(phq=ROWS % 20, health=some(1 + ROWS % 5, "9", 17))
    table.to_csv("t.csv", index=False)

    def bags(missing):
        flags = ["--data.path=t.csv", "--data.label=[phq, health]", "--data.target=regression"]
        return RecipeParser([*flags, f"--data.missing={missing}"]).recipe().data.labelled.bags

    with pytest.raises(InputError, match=r"9s of 'phq'.*'\{health: \[9\]\}'"):
        bags(9)
    kept = bags("{health: [9]}")
    assert ((kept["label:phq"] == "9").sum(), (kept["label:health"] == "").sum()) == (6, 7)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"types": {"agee": "number"}}, "Did you mean 'age'"),
        ({"types": {"other": "number"}}, "'other', which is not read"),
        ({"types": {"othr": "ignore"}}, "Did you mean 'other'"),
        ({"types": {"age": "ignore"}}, "calls the covariate 'age' ignore"),
        ({"types": {"label": "number"}}, r"--data\.target"),
        ({"types": {"age": "integer"}}, "no choice 'integer'"),
        ({"missing": {"other": [9]}}, "'other', which is not read"),
        ({"as_typed": "other"}, "'other', which is not read"),
        ({"time_format": "%y"}, "has no effect"),
        ({"classes": {"6": None}}, "names '6', which no bag's label is"),
    ],
)
def test_a_declaration_without_effect_is_refused(options, message):
    def use():
        data = TableDataModule(survey(age=AGES, other=1), covariates="age", **options)
        data.check()
        return data.split

    with pytest.raises(InputError, match=message):
        use()


@pytest.mark.parametrize(
    "ids",
    [[f"9{mark}06E+17"] for mark in ".,"]
    + [[f"1.{n}3E+08" for n in range(5)], [f"90612345678901{n}000" for n in range(5)]],
)
def test_ids_that_a_spreadsheet_rounded(ids):
    with pytest.raises(InputError, match=r"row 1: .* a spreadsheet has rounded the id"):
        TableDataModule(survey(bag=ids), label=None).read()


def test_placeholders_are_nobody_and_no_text():
    table = survey(bag=some(ROWS // 2, "[deleted]", 4), text=["a", "[removed]", "b", "c"])
    corpus = TableDataModule(table, label=None).corpus
    assert (len(corpus), set(corpus.texts.to_pylist())) == (N // 2, {"a", "b"})
    assert corpus.notes["texts that are only '[removed]', taken as empty"] == N // 4
    assert len(TableDataModule(table, label=None, as_typed="*").corpus.texts) == N


@pytest.mark.parametrize("cell", ["Anonymous", "NULL", "-1", ""])
def test_an_id_that_may_be_nobodys_is_declared(cell):
    table = survey(bag=some(ROWS, cell, 4))
    with pytest.raises(InputError, match=rf"row 4: .*--data\.missing '{{bag: \[\"{cell}\"\]}}'"):
        TableDataModule(table, label=None).read()
    assert len(TableDataModule(table, label=None, missing={"bag": [cell]}).corpus) == 90


def test_spellings_of_an_id():
    def ids(cells, **options):
        return TableDataModule(survey(bag=cells), label=None, **options).corpus.bags["bag"].tolist()

    assert ids(["5000", "5000.0", "5001.0"]) == ["5000", "5001"]
    assert ids(["1.0", "1.1", "1.10"]) == ["1.0", "1.1", "1.10"]
    for cells in (["Ann", "@ann"], ["01", "02", "1", "2"], ["1000", "1,000"]):
        with pytest.raises(InputError, match=r"only in spelling.*'\{bag: name\}'"):
            ids(cells)
        assert ids(cells, types={"bag": "id"}) == cells
        assert len(ids(cells, types={"bag": "name"})) == len(cells) // 2


def test_pieces_are_typed_as_the_whole_is(monkeypatch):
    table = survey(bag=np.where(ROWS < 40, "[deleted]", ROWS.astype(str)), x=["1,250"])
    table.loc[N - 1, ["bag", "x"]] = "40.0", "1,250"
    table.loc[50, "x"] = "1,250,000"
    table.to_csv("t.csv", index=False)
    data = TableDataModule("t.csv", label=None, covariates="x")
    for name, value in {"LARGE_FILE": 0, "TEXTS_IN_A_PIECE": 10, "BYTES_AT_ONCE": 200}.items():
        monkeypatch.setattr(pieces, name, value)
    parts = [part.bags for part in data.pieces()]
    assert len(parts) > 5
    pd.testing.assert_frame_equal(pd.concat(parts, ignore_index=True), data.corpus.bags)
    assert data.corpus.bags["covariate:x"][0] == "1250"


@pytest.mark.parametrize("encoding", ["latin-1", "cp1252"])
@pytest.mark.parametrize(
    "text",
    ["caf\xe9", "don\u2019t", "ok \U0001f600", "\u043f\u0440\u0438", "by\u0142o", "\u4f60\u597d"],
)
def test_mojibake_is_mended(text, encoding):
    assert mended(text.encode().decode(encoding)) == text


@pytest.mark.parametrize("text", ["N\xc3O", "\u201cCAF\xc9\u201d", "Gru\xdf\u2026", "\xe0\xa0 5"])
def test_sound_text_is_not_mended(text):
    assert mended(text) == text


@pytest.mark.parametrize(
    ("text", "encoder"),
    [
        ("We met at the caf\xe9 in Los Angeles", DEFAULT_ENCODER),
        ("lol ok", DEFAULT_ENCODER),
        ("\u3042\u308a\u304c\u3068\u3046", MULTILINGUAL_ENCODER),
        ("Ich habe das Buch nicht gelesen", MULTILINGUAL_ENCODER),
        ("No me gusta la comida de ese lugar", MULTILINGUAL_ENCODER),
    ],
)
def test_the_default_encoder_follows_the_language(text, encoder):
    table = survey(text=[text])
    assert TableDataModule(table).embedding.encoder.name == encoder
    assert TableDataModule(table, as_typed="text").embedding.encoder.name == DEFAULT_ENCODER
    assert TableDataModule(table, encoder="own").embedding.encoder.name == "own"


def test_an_encoder_that_cannot_read_the_script_is_refused(encoder):
    table = survey(text=[f"\u3042\u308a\u304c\u3068\u3046{n}" for n in ROWS])
    with pytest.raises(InputError, match=rf"Hiragana.*--data\.encoder {MULTILINGUAL_ENCODER}"):
        TableDataModule(table, encoder=encoder).embed()
    assert len(TableDataModule(table, encoder=encoder, as_typed="text").embed()) == N


def test_types_survive_json():
    table = survey(age=some(AGES, "."), sex=["f", "m"], at=["13/01/2024"])
    types = TableDataModule(table, covariates=["age", "sex"], time="at").corpus.column_types
    assert ColumnTypes.from_stored(json.loads(json.dumps(types.stored()))) == types
    assert [*map(str, types.values())][-3:] == [
        "numbers from 18 to 80; missing: '.'",
        "categories 'f', 'm'",
        "times; day first",
    ]


def test_a_name_in_a_header_is_no_formula(tmp_path):
    write_table(tmp_path / "t.csv", pd.DataFrame({"=1+1": ["=2"], "@a_p": [0.5], "-1": [1]}))
    assert (tmp_path / "t.csv").read_text().split() == ["'=1+1,'@a_p,-1", "'=2,0.5,1"]
