"""A file holds what its ending says, and no unfinished one outlives its writer."""

import os
import signal
import tempfile
import threading
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lightning_mil import InputError
from lightning_mil.cluster.termination import exiting_at_sigterm
from lightning_mil.tables import workbooks
from lightning_mil.tables.files import replacing, write_in_parts, write_table, write_text
from lightning_mil.tables.partials import scratch_folder
from lightning_mil.tables.readers import read_table
from tests.processes import finish, spawn, wait_for

TABLE = pd.DataFrame({"bag": ["a", "b", "c"], "p": [0.25, np.nan, 1e-7], "text": 'x,\t"\xe9"\ny'})
READERS = {
    **dict.fromkeys(("t.csv", "t", "t.txt", "t.2024-03-01", "t.v2.csv"), pd.read_csv),
    **dict.fromkeys(("t.csv.gz", "t.csv.bz2", "t.csv.xz", "t.csv.zip"), pd.read_csv),
    **dict.fromkeys(("t.tsv", "t.tsv.gz"), pd.read_table),
    **dict.fromkeys(("t.xlsx", "T.XLSX"), pd.read_excel),
    **dict.fromkeys(("t.parquet", "t.PQ"), pd.read_parquet),
    **dict.fromkeys(("t.jsonl", "t.jsonl.gz"), lambda file: pd.read_json(file, lines=True)),
    "t.json": pd.read_json,
}


@pytest.mark.parametrize("name", READERS)
def test_a_table_is_written_as_its_ending_says(name):
    write_in_parts(Path(name), [TABLE[:2], TABLE[2:2], TABLE[2:]])
    pd.testing.assert_frame_equal(READERS[name](name), TABLE)
    assert os.listdir() == [name]


@pytest.mark.parametrize("ending", ["csv", "tsv", "xlsx", "json", "jsonl", "parquet"])
@pytest.mark.parametrize("compression", ["", ".gz", ".zip", ".zst", ".lz4"])
def test_and_is_read_again(ending, compression):
    write_table(file := Path(f"t.{ending}{compression}"), TABLE)
    assert read_table(file, ["bag", "text"]).cells("text") == TABLE["text"].tolist()


def test_text_stays_text_in_a_workbook():
    texts = ["=1+1", "+1", "@a", "#N/A", "007", "906000000000000001", "1/2", "TRUE", " a "]
    write_table(Path("t.xlsx"), pd.DataFrame({"=A1": texts, "n": pd.array([None, *range(8)])}))
    first, second = openpyxl.load_workbook("t.xlsx").active.columns
    assert [(cell.value, cell.data_type) for cell in first] == [(t, "s") for t in ["=A1", *texts]]
    assert [cell.value for cell in second] == ["n", None, *range(8)]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.text(min_size=1) | st.sampled_from(["_x0041_", "\r\n", "\0"]), min_size=1))
def test_any_text_comes_back_from_a_workbook_and_from_json(pieces):
    for file in (Path("t.xlsx"), Path("t.jsonl")):
        write_table(file, pd.DataFrame({"bag": "a", "text": ["".join(pieces)]}))
        assert read_table(file, ["bag"]).cells("text") == ["".join(pieces)]


def test_what_a_workbook_cannot_hold_is_refused_and_not_cut(monkeypatch):
    with pytest.raises(InputError, match="32,767 characters"):
        write_table(Path("t.xlsx"), TABLE.assign(text="a" * 32_768))
    monkeypatch.setattr(workbooks, "MOST_ROWS", 5)
    with pytest.raises(InputError, match="at most 5 rows"):
        write_in_parts(Path("t.xlsx"), [TABLE, TABLE])
    assert not os.listdir()


def write_forever(folder):
    tempfile.tempdir = str(folder)
    with exiting_at_sigterm(), replacing(folder / "p.csv") as file, scratch_folder() as scratch:
        file.write_text("someone's words")
        (scratch / "0").write_text("someone's words")
        threading.Event().wait()


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_unfinished_files_last_as_long_as_their_writer(ending, tmp_path):
    (mine := tmp_path / ".partial-notes").touch()
    writer = spawn(write_forever, tmp_path)
    try:
        wait_for(lambda: list(tmp_path.glob(".partial-*/0")))
        write_text(tmp_path / "p.csv", "another command's")
        assert len(list(tmp_path.glob(".partial-*-*"))) == 2
    finally:
        os.kill(writer.pid, ending)
        finish(writer)
    if ending == signal.SIGKILL:
        assert len(list(tmp_path.glob(".partial-*-*"))) == 2
        write_text(tmp_path / "p.csv", "the next command's")
    assert sorted(tmp_path.iterdir()) == [mine, tmp_path / "p.csv"]


def test_a_writer_spares_the_unfinished_files_of_its_own_process():
    with replacing(Path("a")) as partial:
        partial.write_text("a")
        write_text(Path("b"), "b")
    assert Path("a").read_text() == "a"
