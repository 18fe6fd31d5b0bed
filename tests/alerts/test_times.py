"""Times as people save them, and the split by time."""

import calendar
import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pytest

from lightning_mil import InputError
from lightning_mil.data import TableDataModule
from lightning_mil.tables import pieces
from lightning_mil.tables import times as reading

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
    assert read(times, **options).instances["timestamp"].tolist() == times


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


@pytest.mark.parametrize(
    ("left", "converted"),
    [
        ("%d/%m/%Y %H:%M", "%Y-%d-%m %H:%M:%S"),
        ("%m/%d/%Y %H:%M", "%Y-%d-%mT%H:%M"),
        ("%d.%m.%y", "%Y/%d/%m"),
        ("%d-%m-%Y", "%m-{month}-%y"),
        ("%d/%m/%Y", "{month} %m, %Y"),
        ("%d/%m/%Y %H:%M", "a workbook's own dates"),
    ],
)
def test_dates_that_a_spreadsheet_half_converted_stop(left, converted):
    def spelt(moment):
        if moment.day > 12:
            return moment.strftime(left)
        if "%" not in converted:
            return moment.replace(day=moment.month, month=moment.day, tzinfo=None)
        return moment.strftime(converted.format(month=calendar.month_abbr[moment.day]))

    table = pd.DataFrame({"bag": "a", "text": "t", "at": [*map(spelt, MOMENTS)]})
    table.to_excel("t.xlsx")
    for options in ({}, {"day_first": True}):
        with pytest.raises(InputError, match=r"row \d+: .* may have its day and month swapped"):
            TableDataModule("t.xlsx", label=None, time="at", **options).read()
    assert len(TableDataModule("t.xlsx", label=None, time="at", as_typed="at").corpus) == 1


def test_so_do_they_in_a_streamed_file_or_beside_a_file_that_is_intact(monkeypatch):
    days = pd.date_range("2024-01-01", periods=100)
    half = np.where(days.day > 12, days.strftime("%d/%m/%Y"), days.strftime("%Y-%d-%m"))
    for intact in ("%d/%m/%Y", "%Y-%m-%d"):
        with pytest.raises(InputError, match="swapped"):
            read([*half, *days.shift(400).strftime(intact)])
    for name, value in {"LARGE_FILE": 0, "TEXTS_IN_A_PIECE": 4, "BYTES_AT_ONCE": 40}.items():
        monkeypatch.setattr(pieces, name, value)
    pd.DataFrame({"bag": range(100), "text": "t", "at": half}).to_csv("t.csv", index=False)
    with pytest.raises(InputError, match=r"row 3: .* swapped"):
        next(TableDataModule("t.csv", label=None, time="at").pieces())


def test_two_spellings_that_do_not_divide_at_the_twelfth_are_read():
    for is_plain in (np.arange(40) % 2, np.arange(40) < 20):
        times = np.where(is_plain, SPELLINGS["year first"], SPELLINGS["day first"])
        assert read(times).instances["time"].tolist() == SECONDS.tolist()


COUNTS = {
    **{
        f"across 1e{n}": [10**n + (i - 20) * 3 ** (2 * n - 6) for i in range(40)]
        for n in (11, 14, 17)
    },
    "of many years": [int(10 ** (7 + 0.28 * i)) for i in range(40)],
    "too close for a float": [17 * 10**17 + i for i in range(40)],
    "milliseconds since 1960": [(i - 8) * 4 * 10**10 + 1 for i in range(40)],
}


@pytest.mark.parametrize("name", COUNTS)
def test_a_column_of_counts_has_one_unit(name):
    corpus = read([*map(str, COUNTS[name])])
    assert corpus.texts.to_pylist() == [f"t{n}" for n in range(40)]


def test_a_number_that_is_no_date_among_mixed_units_stops():
    times = [*SPELLINGS["both"], 9_999_999_999]
    with pytest.raises(InputError, match=r"row \d+: '9999999999' .* mix units"):
        read(times)
    assert read(times, missing={"at": times[-1:]}).instances["time"].tolist() == SECONDS.tolist()


MILLISECONDS = np.array(SECONDS) * 1000 + np.random.default_rng(0).integers(1000, size=40)
UNITS = {
    "milliseconds": MILLISECONDS.astype(str),
    "microseconds": (MILLISECONDS * 1000).astype(str),
    "nanoseconds": (MILLISECONDS * 10**6).astype(str),
    "nanoseconds of a float": (MILLISECONDS / 1000 * 1e9).astype(int).astype(str),
    "seconds": (MILLISECONDS / 1000).astype(str),
    "dates": pd.to_datetime(MILLISECONDS, unit="ms").strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
}


def stream(times):
    return pd.DataFrame({"bag": "a", "text": [f"w{n} w1" for n in range(40)], "at": times})


@pytest.mark.parametrize("unit", UNITS)
def test_rows_that_come_again_in_another_unit_count_once(unit, model):
    tables = [stream(UNITS[name]) for name in ("nanoseconds", unit)]
    assert TableDataModule(pd.concat(tables), label=None, time="at").corpus.offsets[-1] == 40
    for state, order in (("one", tables), ("other", tables[::-1])):
        first, again = (model.monitor(table, state) for table in order)
        assert again["n_texts"].tolist() == again["revision"].tolist() == [40]
        assert again["current_score"].equals(first["current_score"])


def test_one_text_at_times_or_ids_that_are_close_counts_each_time():
    for first in (1_700_000_000_000, 1_700_000_000_000_000):
        table = stream(first + np.arange(40)).assign(text="spam")
        assert TableDataModule(table, label=None, time="at").corpus.offsets[-1] == 40


def stored_posts(state):
    with closing(sqlite3.connect(f"{state}/state.sqlite")) as database:
        return [row[0] for row in database.execute("SELECT timestamp FROM posts ORDER BY time")]


@pytest.mark.parametrize("cuts", [(10, 30), (20, 21), (25, 35)])
@pytest.mark.parametrize("step", [1, -1])
def test_ids_keep_their_order_from_batch_to_batch(cuts, step, model):
    table = stream([*map(str, COUNTS["across 1e17"])])
    for rows in [*np.split(np.arange(40), cuts)[::step], np.arange(40)]:
        model.monitor(table.iloc[rows], "state")
    assert stored_posts("state") == table["at"].tolist()


def test_a_state_that_took_each_ids_unit_by_its_size_counts_none_twice(model, monkeypatch):
    table = stream([*map(str, COUNTS["across 1e17"])])
    with monkeypatch.context() as earlier:
        earlier.setattr(reading, "_units_of_column", lambda _, ids, __: reading._units_by_size(ids))
        model.monitor(table[:30], "state")
    assert stored_posts("state")[0] == table["at"][20]
    assert model.monitor(table, "state")["n_texts"].tolist() == [40]
    assert stored_posts("state")[-10:] == table["at"][30:].tolist()
