"""Times as people save them, and the split by time."""

import numpy as np
import pandas as pd
import pytest

from lightning_mil import InputError
from lightning_mil.data import TableDataModule
from lightning_mil.io import pieces

MOMENTS = pd.Timestamp("2023-12-20 09:05", tz="UTC") + pd.to_timedelta(np.arange(40) * 31, "h")
SECONDS = (MOMENTS - pd.Timestamp(0, tz="UTC")).total_seconds().astype(int)
BERLIN, NEW_YORK = MOMENTS.tz_convert("Europe/Berlin"), MOMENTS.tz_convert("America/New_York")
SPELLINGS = {
    "seconds": SECONDS,
    "milliseconds": SECONDS * 1000,
    "both": np.where(np.arange(40) % 2, SECONDS, SECONDS * 1000),
    "iso": MOMENTS.strftime("%Y-%m-%dT%H:%M:%SZ"),
    "two zones": np.where(np.arange(40) % 2, BERLIN.astype(str), NEW_YORK.astype(str)),
    "day first": MOMENTS.strftime("%d/%m/%Y %H:%M"),
    "dots": MOMENTS.strftime("%d.%m.%y %H:%M"),
    "month first": MOMENTS.strftime("%m/%d/%Y %I:%M %p"),
    "year first": MOMENTS.strftime("%Y/%m/%d %H:%M"),
    "words": MOMENTS.strftime("%B %d, %Y at %I:%M%p"),
    "twitter": MOMENTS.strftime("%a %b %d %H:%M:%S +0000 %Y"),
    "mail": NEW_YORK.strftime("%a, %d %b %Y %H:%M:%S %Z"),
    "javascript": BERLIN.strftime("%a %b %d %Y %H:%M:%S GMT%z (Central European Time)"),
    "bigquery": MOMENTS.strftime("%Y-%m-%d %H:%M:%S UTC"),
    "dotted clock": MOMENTS.strftime("%d/%m/%y %H.%M"),
    "short month": MOMENTS.strftime("%d-%b-%y %H:%M"),
    "whatsapp": MOMENTS.strftime("[%m/%d/%y, %I:%M:%S\u202f%p]"),
    "compact": MOMENTS.strftime("%Y%m%dT%H%M%SZ"),
    "grouped": [f"{seconds:,}" for seconds in SECONDS],
    "all digits": [f"{seconds:.9E}" for seconds in SECONDS],
    "named zone": NEW_YORK.strftime("%Y-%m-%d %H:%M:%S %Z"),
}


def read(times, **options):
    texts = [f"t{n}" for n in range(len(times))]
    table = pd.DataFrame({"bag": "a", "text": texts, "at": times}).sample(frac=1, random_state=0)
    return TableDataModule(table, label=None, time="at", **options).corpus


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_gives_the_same_times(spelling):
    corpus = read(SPELLINGS[spelling])
    assert corpus.instances["time"].tolist() == SECONDS.tolist()
    assert corpus.texts.to_pylist() == [f"t{n}" for n in range(40)]


@pytest.mark.parametrize("suffix", ["parquet", "xlsx", "csv"])
def test_a_files_own_type_for_dates(suffix, tmp_path):
    table = pd.DataFrame({"bag": "a", "text": "t", "at": MOMENTS.tz_localize(None)[::-1]})
    getattr(table, "to_" + suffix.replace("xlsx", "excel"))(file := tmp_path / f"t.{suffix}")
    times = TableDataModule(file, label=None, time="at").corpus.instances["time"]
    np.testing.assert_allclose(times, SECONDS, rtol=0, atol=0.01)


@pytest.mark.parametrize(
    ("times", "options"),
    [
        (["2", "10", "100"], {}),
        (["9:05", "10:00"], {"time_format": "%H:%M"}),
        (["02/01/2024", "01/02/2024"], {"day_first": True}),
    ],
)
def test_times_are_not_sorted_as_text(times, options):
    assert read(times, **options).instances["when"].tolist() == times


@pytest.mark.parametrize("pattern", ["%y/%m/%d %H:%M", "%y-%m-%d %H:%M", "%y-%b-%d %H:%M"])
def test_a_short_year_that_comes_first_needs_its_format(pattern):
    with pytest.raises(InputError, match=r"may have the year first.*--data\.time_format"):
        read(MOMENTS.strftime(pattern))
    times = read(MOMENTS.strftime(pattern), time_format=pattern).instances["time"]
    assert times.tolist() == SECONDS.tolist()
    with pytest.raises(InputError, match=r"row \d+: .* does not fit"):
        read(SPELLINGS["iso"], time_format=pattern)


@pytest.mark.parametrize("missing", [["[not completed]"], {"at": ["[not completed]"]}])
def test_rows_whose_time_is_declared_missing_are_dropped_and_counted(missing):
    times = [*SPELLINGS["month first"], *["[not completed]"] * 2]
    with pytest.raises(InputError, match=r"--data\.missing"):
        read(times)
    corpus = read(times, missing=missing)
    assert corpus.instances["time"].tolist() == SECONDS.tolist()
    assert corpus.notes["rows without a time in 'at' dropped"] == 2


def test_the_order_of_day_and_month_is_decided_for_the_whole_of_a_streamed_file(monkeypatch):
    for name, value in {"LARGE_FILE": 0, "TEXTS_IN_A_PIECE": 4, "BYTES_AT_ONCE": 100}.items():
        monkeypatch.setattr(pieces, name, value)
    table = pd.DataFrame({"bag": np.arange(40) // 2, "text": "t", "at": SPELLINGS["day first"]})
    table.to_csv("t.csv", index=False)
    parts = list(TableDataModule("t.csv", label=None, time="at").pieces())
    assert len(parts) == 10
    assert [time for part in parts for time in part.instances["time"]] == SECONDS.tolist()
    table.loc[39, "at"] = "02/28/2024 10:00"
    table.to_csv("t.csv", index=False)
    with pytest.raises(InputError, match=r"row 2: .* has the day first"):
        next(TableDataModule("t.csv", label=None, time="at").pieces())


@pytest.mark.parametrize(
    ("times", "cause"),
    [
        (["02/01/2024", "01/02/2024"], "--data.day_first"),
        (["13/01/2024", "01/14/2024"], "has the day first"),
        (["2024-01-01 10:00", "2024-01-01 11:00+02:00"], "no time zone"),
        (["2024-01-01 10:00 IST"], "zone IST"),
        (["3", "2024-01-01"], "number among dates"),
        (["Jan 5", "Dec 30"], "no year"),
        (["1", None], "is empty"),
        (["today"], "no number or date"),
        (MOMENTS.strftime("%H:%M:%S"), "has no date"),
        (MOMENTS.strftime("%H.%M"), "may be a time of day"),
        (MOMENTS.strftime("%d%m%Y"), "year last"),
        ([f"{1000 * seconds:.2E}" for seconds in SECONDS], "has rounded the time"),
        ([f"{1000 * seconds:.5E}" for seconds in SECONDS], "has rounded the time"),
        (SECONDS // 10_000 * 10_000, "has rounded the time"),
        (["yesterday"], "no number or date"),
        (["2024-13-01"], "no number or date"),
    ],
)
def test_what_is_unclear_is_refused_with_its_row(times, cause):
    with pytest.raises(InputError, match=rf"row \d.*{cause}"):
        read(times)


def test_the_files_order_decides_no_tie_and_a_repeat_counts_once():
    table = pd.DataFrame({"bag": "a", "text": [*"abcdef"], "at": [1, 1, 1, 2, 2, 2]})
    one, other = (
        TableDataModule(rows, label=None, time="at").corpus.texts.to_pylist()
        for rows in (table, pd.concat([table[::-1], table[2:4]]))
    )
    assert one == other
    assert sorted(one[:3]) == [*"abc"]


def test_a_split_by_time_tests_those_who_began_last():
    began = np.random.default_rng(0).permutation(60)
    table = pd.DataFrame({"bag": np.arange(60), "label": began % 2, "text": "a", "at": began})
    table = pd.concat([table.assign(at=200 - began), table])
    splits = TableDataModule(table, time="at", split_by_time=True).split.table()
    by_start = splits["split"].to_numpy()[began[splits["bag"].astype(int)].argsort()]
    assert by_start.tolist() == ["train"] * 48 + ["val"] * 6 + ["test"] * 6
