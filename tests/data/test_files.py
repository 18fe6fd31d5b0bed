"""Files as users save them."""

import csv
import gzip
import io
import json

import datasets
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_mil import InputError
from lightning_mil.corpus import assembly
from lightning_mil.data import TableDataModule
from lightning_mil.tables import decoding

ROWS = [
    ["007", "caf\xe9, \u201cquoted\u201d; done", "Dem"],
    ["007", "nan", "Dem"],
    ["7", 'line\nbreak and "quote"', "Rep"],
    ["7", "null", "Rep"],
    ["9007199254740993001", "N/A", "Dem"],
    ["9007199254740993002", "007", "Rep"],
]
HEADER = ["bag", "text", "label"]
FRAME = pd.DataFrame(ROWS, columns=HEADER)


def contents(source, **options):
    corpus = TableDataModule(source, **options).corpus
    owners = corpus.bags.loc[corpus.bags.index.repeat(np.diff(corpus.offsets))]
    return [*map(list, zip(owners["bag"], corpus.texts.to_pylist(), owners["label"], strict=True))]


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def saved(tmp_path, content, name="table.csv"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return tmp_path / name


CLEAN = as_csv([HEADER, *ROWS])
SAVED = {
    "semicolons.csv": as_csv([HEADER, *ROWS], delimiter=";"),
    "tabs.tsv": as_csv([HEADER, *ROWS], delimiter="\t", lineterminator="\n"),
    "all-quoted.csv": as_csv([HEADER, *ROWS], quoting=csv.QUOTE_ALL),
    "old-mac.csv": CLEAN.replace("\r\n", "\r"),
    "bom.csv": CLEAN.encode("utf-8-sig"),
    "utf-16.txt": as_csv([HEADER, *ROWS], delimiter="\t").encode("utf-16"),
    "cp1252.csv": CLEAN.encode("cp1252"),
    "packed.CSV.gz": gzip.compress(CLEAN.encode()),
    "title.csv": "Posts, by label; 2024\r\n\r\n" + CLEAN,
    "empty-rows.csv": as_csv([HEADER, [], *ROWS[:3], ["", "", ""], *ROWS[3:], []]),
    "headers.csv": as_csv([[" BAG", "Text ", " Label "], *ROWS]),
    "spaced.csv": as_csv([HEADER, *ROWS], delimiter="~")
    .replace("~", ", ")
    .replace(ROWS[0][1], f'"{ROWS[0][1]}"'),
    "joined.csv": as_csv([HEADER, *ROWS[:2], HEADER, *ROWS[2:]]),
    "lines.jsonl": FRAME.to_json(orient="records", lines=True),
    "array.json": FRAME.to_json(orient="records"),
    "table.parquet": FRAME.to_parquet(),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_file_reads_as_the_clean_one(tmp_path, name):
    assert contents(saved(tmp_path, SAVED[name], name)) == ROWS


def test_excel_with_a_cover_sheet_and_a_title(tmp_path):
    rows = [["Posts", None, None], [None] * 3, HEADER, *ROWS]
    with pd.ExcelWriter(tmp_path / "t.xlsx") as workbook:
        pd.DataFrame([["About this file"]]).to_excel(workbook, sheet_name="Notes")
        pd.DataFrame(rows).to_excel(workbook, sheet_name="Posts", index=False, header=False)
    assert contents(tmp_path / "t.xlsx") == ROWS
    assert TableDataModule(tmp_path / "t.xlsx").corpus.instances["row"].tolist() == [*range(4, 10)]


def test_frames_data_sets_and_lists(tmp_path):
    dataset = datasets.Dataset.from_pandas(FRAME).class_encode_column("label")
    dataset.save_to_disk(tmp_path / "saved")
    lists = FRAME.groupby(["bag", "label"], sort=False, as_index=False).agg(list)
    as_text = saved(tmp_path, lists.to_csv(index=False))
    for source in (FRAME, dataset, tmp_path / "saved", lists, as_text):
        assert contents(source) == ROWS


@given(
    bags=st.lists(
        st.lists(st.text(" an.1,[]\"'\n\\\xe9").filter(str.strip), min_size=1), min_size=1
    ),
    container=st.sampled_from([list, lambda items: np.array(items, dtype=object)]),
    missing=st.sampled_from([[], [None], [np.nan]]),
)
def test_lists_and_arrays_survive_csv(tmp_path_factory, bags, container, missing):
    table = pd.DataFrame({"text": [container(missing + bag) for bag in bags], "label": "x"})
    path = saved(tmp_path_factory.getbasetemp(), table.to_csv(index=False))
    corpus = TableDataModule(path).corpus
    assert corpus.texts.to_pylist() == [text for bag in bags for text in bag]
    assert np.diff(corpus.offsets).tolist() == [len(bag) for bag in bags]


def test_an_array_that_numpy_shortened_is_refused(tmp_path):
    table = pd.DataFrame({"text": [np.full(n, "hi") for n in (2, 1001)], "label": "x"})
    with pytest.raises(InputError, match="row 3: the list in 'text' was shortened"):
        contents(saved(tmp_path, table.to_csv(index=False)))


@pytest.mark.parametrize("text", ["[wow]", "[citation needed]", "[...]", "[it's]"])
def test_a_text_in_brackets_is_no_list(text):
    assert contents(pd.DataFrame([["a", text, "x"]], columns=HEADER)) == [["a", text, "x"]]


def test_a_hub_name_goes_to_datasets(monkeypatch):
    known = {"owner/name": datasets.DatasetDict(train=datasets.Dataset.from_pandas(FRAME))}
    monkeypatch.setattr(datasets, "load_dataset", known.__getitem__)
    assert contents("owner/name") == ROWS
    assert set(TableDataModule("owner/name", split_column="split").corpus.bags["split"]) == {
        "train"
    }


@given(
    texts=st.lists(
        st.text(" ab,;\t\"'\n\r\x85\u2028\\\xe9\U0001f600").filter(str.strip), min_size=1
    ),
    separator=st.sampled_from(",;\t"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_text_survives_csv(tmp_path_factory, texts, separator, encoding):
    rows = [[str(number), text, "x"] for number, text in enumerate(texts)]
    content = as_csv([HEADER, *rows], delimiter=separator).encode(encoding)
    assert contents(saved(tmp_path_factory.getbasetemp(), content)) == rows


def test_unquoted_returns_and_quotes_are_text(tmp_path):
    assert contents(saved(tmp_path, "bag,text,label\n1,  a ,x\n"))[0][1] == "  a "
    assert contents(saved(tmp_path, "bag,text,label\n1,a\rb,x\n"))[0][1] == "a\rb"
    tabs = 'bag\tlabel\ttext\n1\tx\t"Oh, she said\n2\ty\tso\x85it is"\n'
    assert [row[1] for row in contents(saved(tmp_path, tabs))] == ['"Oh, she said', 'so\x85it is"']


def test_half_an_emoji_and_long_numeric_ids_in_json(tmp_path):
    ids = [9007199254740993001, 9007199254740993002, None]
    lines = [json.dumps({"bag": bag, "text": "hi \ud83d", "label": 1}) for bag in ids]
    path = saved(tmp_path, "\n".join(lines), "t.jsonl")
    assert contents(path) == [[str(bag), "hi \ufffd", "1"] for bag in ids[:2]]
    assert TableDataModule(path).corpus.notes["rows without a bag id dropped (first: row 3)"] == 1


def test_what_is_dropped_is_counted(tmp_path):
    path = saved(tmp_path, "bag,text,label\na,x,1\na, ,1\nb,,0\nc,y,\na,z,\na,extra,1\n")
    data = TableDataModule(path, max_texts=2)
    assert data.labelled.texts.to_pylist() == ["x", "z"]
    assert +data.labelled.notes == {
        "rows read": 6,
        "bags read": 3,
        "empty texts dropped": 2,
        "bags without any text dropped": 1,
        "bags without a label left out": 1,
        "texts after a bag's first 2 dropped": 1,
    }


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "", "t.csv is empty"),
        ("t.csv", "bag,text,label\n", "holds no texts"),
        ("t.csv", "bag,txt,label\n1,a,x\n", "no column 'text'. Did you mean 'txt'"),
        ("t.csv", "bag,text,label\n1,a,x\n2,a,b,x\n", "row 3: 4 cells"),
        ("t.csv", 'bag,text,label\n1,"open,x\n2,b,y\n', "row 2: a quote"),
        ("t.csv", "bag,text,text,label\n1,a,b,x\n", "twice"),
        ("t.csv", "bag,text,label\n1,a,x\n1,b,y\n", "row 3: bag '1' has two values of 'label'"),
        ("t.jsonl", '{"text": "a"}\n{"text": ', "row 2: not JSON"),
        ("t.jsonl", '{"text": ' + "[" * 100_000, "nested past the limit"),
        ("t.jsonl", '{"text": [["a"]], "label": 1}', "a text or a list of texts"),
        ("t.jsonl", '{"bag": 9.007199254740993e18, "text": "a", "label": 1}', "lost digits"),
        ("t.jsonl", "\n", "t.jsonl is empty"),
        ("t.parquet", "no", "cannot be read"),
        ("t.xlsx", "no", "cannot be read"),
        ("t.csv.gz", "no", "cannot be read"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        contents(saved(tmp_path, content, name))


def test_limits(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="row 2: a text has over 5,000,000 characters"):
        contents(saved(tmp_path, "bag,text,label\n1," + "a" * 5_000_001 + ",x"))
    monkeypatch.setattr(assembly, "LARGEST_BAG", 1)
    with pytest.raises(InputError, match="bag '007' has over 1 texts"):
        contents(FRAME)
    monkeypatch.setattr(decoding, "LONGEST_LINE", 2 << 20)
    with pytest.raises(InputError, match="line of over 2 MB"):
        contents(saved(tmp_path, gzip.compress(b"a" * (8 << 20)), "bomb.csv.gz"))


def test_numeric_features(tmp_path):
    expected = np.array([[1.5, 2], [3, -4]], dtype=np.float32)
    headerless = saved(tmp_path, "x;a;1,5;2\ny;b;3;-4\n")
    vectors = pd.DataFrame({"v": list(expected), "label": ["x", "y"]})
    for data in (
        TableDataModule(headerless, "c2", label="c1", features="*", header=False),
        TableDataModule(vectors, features=["v"]),
        TableDataModule(saved(tmp_path, vectors.to_csv(), "vectors.csv"), features=["v"]),
    ):
        np.testing.assert_array_equal(data.corpus.features, expected)
        assert data.view().encoder is None
    with pytest.raises(InputError, match="row 3: '' in 'f1' is not a plain number"):
        TableDataModule(saved(tmp_path, "label,f1\nx,1\ny,\n"), features="f*").read()


def test_a_mark_in_a_feature_is_read_only_where_the_column_settles_it():
    def read(*cells):
        table = pd.DataFrame({"f": cells, "label": "x"})
        return TableDataModule(table, features="f").corpus.features[:, 0].tolist()

    assert read("0,5", "1,250") == read("0.5", "1.250") == [0.5, 1.25]
    for cells in (("900", "1,250"), ("0.5", " -1,250"), ("0,5", "1.250")):
        with pytest.raises(InputError, match=r"row 2: .* or a thousands separator"):
            read(*cells)
