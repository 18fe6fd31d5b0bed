"""Files in the shapes that people report. Each reads as the clean one, or says what is wrong."""

import bz2
import csv
import json
import lzma
import zipfile
from pathlib import Path

import datasets
import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyreadstat
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lightning_mil
from lightning_mil import InputError
from lightning_mil.data import TableDataModule
from lightning_mil.targets import Classes
from lightning_mil.tasks import ReinforcedMIL
from tests.corpora import filler, plain_trainer, point_data, points, posts

CLEAN = pd.DataFrame(
    [
        (str(n), f"na\xefve remark {n}/{i}", ("no", "yes")[n % 2])
        for n in range(1, 13)
        for i in range(2)
    ],
    columns=["user", "text", "label"],
)
PEOPLE = CLEAN[["user", "label"]].drop_duplicates()


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(path, **options):
    """The rows, in a fixed order, and the notices."""
    corpus = TableDataModule(path, **{"bag": "user"} | options).grouped
    owners = corpus.bags.loc[corpus.bags.index.repeat(np.diff(corpus.offsets))]
    rows = zip(owners["bag"], corpus.texts.to_pylist(), owners["label"], strict=True)
    return sorted(rows), " ".join(note for note in corpus.notes if note.startswith("Notice"))


AS_CLEAN = (sorted(CLEAN.itertuples(index=False, name=None)), "")


def save(table, name, **options):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    table.to_csv(path, **{"index": False} | options)
    return name


def test_a_folder_or_glob_is_all_of_its_files(tmp_path):
    save(CLEAN[:5], "waves/wave1.csv")
    save(CLEAN[5:15].rename(columns=str.upper).iloc[:, ::-1], "waves/wave2.csv", sep=";")
    CLEAN[15:].to_json("waves/pilot_test.jsonl", orient="records", lines=True)
    (tmp_path / "waves/README.md").write_text("About")
    assert read("waves") == read("waves/*[12t].*") == AS_CLEAN
    corpus = TableDataModule("waves").corpus
    assert "files read: 'pilot_test.jsonl', 'wave1.csv', 'wave2.csv'" in corpus.notes
    assert corpus.bags["bag"].is_unique
    assert len(corpus) == len(CLEAN)
    save(CLEAN[:1].assign(mood=1, text="more"), "waves/wave3.csv")
    assert "has no mood" in read("waves")[1]
    save(CLEAN[:1].drop(columns="label"), "waves/wave3.csv")
    with pytest.raises(InputError, match=r"wave3\.csv has no column 'label'"):
        read("waves")
    save(CLEAN[:1].assign(label="no"), "waves/wave3.csv")
    with pytest.raises(InputError, match=r"wave3\.csv, row 2: .* in wave1\.csv, row 2"):
        read("waves")


def test_a_folder_of_train_and_test_files_keeps_its_split():
    save(CLEAN[:16], "data/train.csv")
    save(CLEAN[16:], "data/Test-1.csv")
    for column in (None, "split"):
        table = TableDataModule("data", "user", split_column=column).split.table()
        assert set(table.query("split == 'test'")["bag"]) == {"9", "10", "11", "12"}
    save(CLEAN[15:], "data/Test-1.csv")
    with pytest.raises(
        InputError, match=r"'8' of 'user' is in the files of two splits.*split: ignore"
    ):
        read("data")
    assert "split" not in TableDataModule("data", "user", types={"split": "ignore"}).corpus.bags
    save(CLEAN[16:], "data/Test-1.csv")
    with pytest.raises(InputError, match="Folds would mix the files"):
        TableDataModule("data", "user", folds=2).check()
    save(CLEAN[:1].assign(user="99"), "data/more.csv")
    with pytest.raises(InputError, match=r"more\.csv is not named for a split"):
        read("data")


def test_data_in_a_folder_is_not_passed_over(tmp_path):
    save(CLEAN, "data/wave1.csv")
    (tmp_path / "data/plot.png").touch()
    assert "were not read: 'plot.png'" in read("data")[1]
    (tmp_path / "data/wave2.xls").touch()
    with pytest.raises(InputError, match=r"would not be read: 'wave2\.xls'.*'\*\.csv'"):
        read("data")
    assert read("data/*.csv") == AS_CLEAN


def test_a_second_sheet_with_the_same_columns_is_not_passed_over():
    with pd.ExcelWriter("t.xlsx") as workbook:
        CLEAN[:4].to_excel(workbook, sheet_name="Pilot", index=False)
        CLEAN.to_excel(workbook, sheet_name="Main", index=False)
    with pytest.raises(InputError, match=r"'Pilot', 'Main'.*--data\.sheet"):
        read("t.xlsx")
    assert read("t.xlsx", sheet="Main") == AS_CLEAN


@pytest.mark.parametrize("separator", ";,\t^")
def test_excels_line_that_names_the_separator(separator, tmp_path):
    content = f"sep={separator}\n" + CLEAN.to_csv(index=False, sep=separator)
    (tmp_path / "t.csv").write_text(content, encoding="utf-8-sig")
    assert read("t.csv") == AS_CLEAN


@pytest.mark.parametrize("indent", [None, 1])
def test_telegrams_lists_of_parts(indent, tmp_path):
    messages = CLEAN.to_dict("records")
    for message in messages[::3]:
        head, space, last = message["text"].rpartition(" ")
        message["text"] = [head + space, {"type": "bold", "text": last}, ""]
    (tmp_path / "t.json").write_text(json.dumps({"name": "a", "messages": messages}, indent=indent))
    assert read("t.json") == AS_CLEAN


def test_local_data_sets(tmp_path):
    whole = datasets.Dataset.from_pandas(CLEAN).class_encode_column("label")
    datasets.DatasetDict(
        train=whole.select(range(16)), test=whole.select(range(16, 24))
    ).save_to_disk("saved")
    (tmp_path / "repo").mkdir()
    whole.to_parquet("repo/rows.parquet")
    (tmp_path / "repo/README.md").write_text(
        "---\nconfigs:\n- config_name: default\n  data_files: rows.parquet\n---\n"
    )
    assert read("saved") == read("repo") == AS_CLEAN


def test_partitioned_parquet(tmp_path):
    CLEAN.to_feather("t.arrow")
    assert read("t.arrow") == AS_CLEAN
    CLEAN.to_parquet("spark", partition_cols=["label"])
    (tmp_path / "spark/_SUCCESS").touch()
    assert read("spark") == AS_CLEAN
    CLEAN.assign(user="0" + CLEAN["user"] + "/x").to_parquet("by-user", partition_cols=["user"])
    assert read("by-user")[0][0][0] == "01/x"


def test_folders_of_text(tmp_path):
    for number, (user, text, _) in enumerate(CLEAN.itertuples(index=False)):
        (tmp_path / "people" / user).mkdir(parents=True, exist_ok=True)
        (tmp_path / "people" / user / f"{number}.txt").write_text(text, encoding="utf-8")
    assert read("people", labels=save(PEOPLE, "people/labels.csv")) == AS_CLEAN


@pytest.mark.parametrize("last", ["", "x"])
@pytest.mark.parametrize("options", [{}, {"sep": " ", "quoting": csv.QUOTE_ALL}])
def test_rs_row_names(last, options):
    table = CLEAN.assign(note=last).set_axis(range(1, 25))
    assert read(save(table, "t.csv", index=True, index_label=False, **options)) == AS_CLEAN


def test_a_separator_at_each_rows_end_is_no_row_name(tmp_path):
    rows = CLEAN.drop_duplicates("user")
    lines = [",".join(row) + "," for row in rows.to_numpy()]
    (tmp_path / "t.csv").write_text("\n".join(["user,text,label", *lines]), encoding="utf-8")
    assert read("t.csv")[0] == sorted(rows.itertuples(index=False, name=None))
    lines = [f"{user},a title {user},{text},{label}," for user, text, label in rows.to_numpy()]
    (tmp_path / "t.csv").write_text("\n".join(["user,text,body,label", *lines]), encoding="utf-8")
    with pytest.raises(InputError, match="may be a row name"):
        read("t.csv")


def test_qualtrics_headers():
    questions = pd.DataFrame([["Response ID", "What happened?", "Agree?"]], columns=CLEAN.columns)
    ids = pd.DataFrame([[json.dumps({"ImportId": name}) for name in CLEAN]], columns=CLEAN.columns)
    survey = pd.concat([questions, ids, CLEAN])
    assert read(save(survey, "t.csv")) == AS_CLEAN
    assert read("t.csv", bag="Response ID", text="What happened?", label="Agree?") == AS_CLEAN
    pd.concat([questions, CLEAN]).rename(columns={"user": "ResponseId"}).to_excel(
        "t.xlsx", index=False
    )
    assert read("t.xlsx", bag="ResponseId") == AS_CLEAN


@pytest.mark.parametrize("stray", [b"\xf0\x9f\x98", b"\xe9", b"\x81"])
def test_one_bad_byte_changes_one_row(stray, tmp_path):
    (tmp_path / "t.csv").write_bytes(
        CLEAN.to_csv(index=False).encode().replace(b" 1/1", b" 1/1" + stray)
    )
    with pytest.raises(InputError, match=r"--data\.encoding"):
        read("t.csv")
    rows, notices = read("t.csv", encoding="utf-8")
    assert set(rows) - set(AS_CLEAN[0]) == {("1", "na\xefve remark 1/1\ufffd", "yes")}
    assert "t.csv, row 3: bytes that are not utf-8" in notices


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("\u043f\u0440\u0438\u0432\u0435\u0442", "cp1251"),
        ("\u4f60\u597d\u4e16\u754c", "gbk"),
        ("\u3042\u308a\u304c\u3068\u3046", "cp932"),
        ("by\u0142o", "cp1250"),
        ("don\u2019t", "mac_roman"),
    ],
)
def test_another_encoding_is_not_taken_for_cp1252(text, encoding):
    with pytest.raises(InputError, match=r"--data\.encoding"):
        read(save(CLEAN.assign(text=text), "t.csv", encoding=encoding))


def test_a_stated_encoding_is_obeyed():
    japanese = CLEAN.assign(text="\u3042\u308a" + CLEAN["user"])
    assert (
        read(save(japanese, "t.csv", encoding="cp932"), encoding="cp932")[0][0][1]
        == "\u3042\u308a1"
    )
    assert "\ufffd" in read(save(CLEAN, "t.csv", encoding="cp1252"), encoding="utf-8")[0][0][1]
    assert read("t.csv", encoding="cp1252") == AS_CLEAN
    with pytest.raises(InputError, match="no encoding 'utf-9'"):
        read("t.csv", encoding="utf-9")


def test_ids_are_joined_across_spellings_unless_that_is_ambiguous():
    texts = CLEAN[["user", "text"]]
    assert read(texts, labels=PEOPLE.assign(user=PEOPLE["user"] + ".0")) == AS_CLEAN
    twins = pd.concat([texts, pd.DataFrame({"user": ["01"], "text": "another"})])
    joined = read(twins, labels=PEOPLE.assign(user=PEOPLE["user"] + ".0"))[0]
    assert {row[0] for row in joined} == set(PEOPLE["user"]) - {"1"}


@pytest.mark.parametrize("suffix", ["zst", "lz4", "bz2", "xz", "zip"])
def test_compressions(suffix, tmp_path):
    content, path = CLEAN.to_csv(index=False).encode(), tmp_path / f"t.csv.{suffix}"
    if suffix == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("t.csv", content)
    elif suffix in ("bz2", "xz"):
        path.write_bytes({"bz2": bz2, "xz": lzma}[suffix].compress(content))
    else:
        path.write_bytes(pa.compress(content, suffix.replace("zst", "zstd"), asbytes=True))
    assert read(path) == AS_CLEAN
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match="cannot be read"):
        read(path)


def test_merged_cells():
    book = openpyxl.Workbook()
    for row in [["A title"], list(CLEAN), *CLEAN.to_numpy().tolist()]:
        book.active.append(row)
    for cells in ["A1:C1", *(f"{c}{top}:{c}{top + 1}" for top in range(3, 27, 2) for c in "AC")]:
        book.active.merge_cells(cells)
    book.save("t.xlsx")
    assert read("t.xlsx") == AS_CLEAN


def test_metas_exports(tmp_path):
    messages = CLEAN.assign(text=[t.encode().decode("latin-1") for t in CLEAN["text"]]).to_dict(
        "records"
    )
    (tmp_path / "t.json").write_text(
        json.dumps({"participants": [{"name": "A"}], "messages": messages}, indent=2)
    )
    assert read("t.json") == AS_CLEAN


@pytest.mark.parametrize("suffix", ["dta", "sav"])
def test_stata_and_spss(suffix):
    coded = pd.DataFrame({"user": np.arange(1.0, 14), "label": [2.0, 1.0] * 6 + [-9.0]})
    names = {"variable_value_labels": {"label": {1: "no", 2: "yes"}}}
    if suffix == "sav":
        pyreadstat.write_sav(coded, "t.sav", missing_ranges={"label": [-9]}, **names)
    else:
        coded["label"] = [2, 1] * 6 + ["a"]
        pyreadstat.write_dta(coded, "t.dta", missing_user_values={"label": ["a"]}, **names)
    texts = pd.concat([CLEAN[["user", "text"]], pd.DataFrame({"user": ["13"], "text": "declined"})])
    assert read(texts, labels=f"t.{suffix}") == AS_CLEAN
    assert {row[2] for row in read(texts, labels=f"t.{suffix}", target="regression")[0]} == {
        "1",
        "2",
    }


def test_dotted_names_and_several_columns_of_text():
    nested = CLEAN.assign(author=[{"id": user} for user in CLEAN["user"]]).drop(columns="user")
    nested.to_json("t.jsonl", orient="records", lines=True)
    nested.to_parquet("t.parquet")
    assert read("t.jsonl", bag="author.id") == read("t.parquet", bag="Author.ID") == AS_CLEAN
    wide = PEOPLE.assign(q1=CLEAN["text"][::2].tolist(), q2=CLEAN["text"][1::2].tolist(), q3="")
    assert read(wide, text=["q1", "q2", "q3"]) == AS_CLEAN


@given(seed=st.integers(0, 99), change=st.sampled_from(["none", "case", "one text", "a word each"]))
def test_copies_stay_on_one_side(seed, change):
    random = np.random.default_rng(seed)
    originals = [[filler(random, 12) for _ in range(4)] for _ in range(24)]
    edit = {
        "none": lambda texts: texts[::-1],
        "case": lambda texts: [text.upper() + "!" for text in texts],
        "one text": lambda texts: [*texts[1:], filler(random, 12)],
        "a word each": lambda texts: [f"{filler(random, 1)} {text}" for text in texts],
    }[change]
    bags = [*originals, *map(edit, originals[:12])]
    split = TableDataModule(
        pd.DataFrame({"text": bags, "label": np.arange(36) % 2}), seed=seed
    ).split
    assert (split.splits[:12] == split.splits[24:]).all()
    assert split.corpus.bags["group"].nunique() == 24
    assert split.corpus.notes["bags that share texts with others, kept in one split"] == 24


def test_copies_across_a_given_split_stop():
    table = posts(30)
    both = pd.concat([table, table.assign(bag=table["bag"] + "x")])
    both["part"] = np.where(both["bag"].str.endswith("x"), "test", "train")
    with pytest.raises(InputError, match="both sides of your split"):
        read(both, bag="bag", split_column="part")


def test_notices_reach_the_terminal_the_folder_and_the_report(encoder, cli, run, tmp_path):
    table = posts(30).assign(note="caf\xe9")
    flags = ["--data.path", save(table, "t.csv", encoding="cp1252"), "--data.encoder", encoder]
    printed = cli("fit", *flags, "--model.epochs=1", "--out=run").err
    for text in (
        printed,
        *((tmp_path / "run" / n).read_text() for n in ("data.json", "report.html")),
    ):
        assert text.count("was read as cp1252") == 1
    assert "cp1252" in cli("predict", "--run=run", "--data.path=t.csv").err
    assert "Notice" not in (run / "data.json").read_text()
    assert lightning_mil.load("run").labels == ["cat", "dog"]


def test_too_many_classes_are_refused():
    with pytest.raises(InputError, match="5,000 classes, and the limit is 300"):
        _ = TableDataModule(pd.DataFrame({"text": "a", "label": np.arange(15000) % 5000})).split


def test_a_class_named_neutral_is_not_the_neutral_band():
    logits = np.array([[0, 0.1], [0, 9]])
    assert Classes(("bad", "Neutral")).columns(logits, neutral_band=0.2)["prediction"].tolist() == [
        "undecided",
        "Neutral",
    ]
    assert Classes(("bad", "good")).columns(logits, neutral_band=0.2)["prediction"].tolist() == [
        "neutral",
        "good",
    ]


def test_one_odd_cell_does_not_turn_lists_into_texts():
    lists = CLEAN.groupby(["user", "label"], as_index=False).agg(list).astype(str)
    lists.loc[0, "text"] = "alone"
    rows = read(lists)[0]
    assert (len(rows), rows[0][1]) == (23, "alone")
    lists.loc[0, "text"] = "['cut', 'sho"
    with pytest.raises(InputError, match="row 1: the list in 'text' is broken"):
        read(lists)


def test_features_are_matched_by_name(cli):
    table = points(60)
    lightning_mil.fit(point_data(table), "run", model := ReinforcedMIL(epochs=3))
    found = []
    for columns in (table, table.iloc[:, ::-1]):
        cli("predict", "--run=run", "--data.path", save(columns, "t.csv"), "--data.features=f*")
        new = TableDataModule(columns, features="f*", label=None)
        found += [
            pd.read_csv("predictions.csv")["p_1"],
            model.predictions(plain_trainer().predict(model, new))["p_1"],
        ]
    np.testing.assert_allclose(found, [found[0]] * 4, atol=1e-5)
