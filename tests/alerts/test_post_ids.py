"""``--data.id``."""

import pandas as pd
import pytest

from lightning_mil import InputError
from lightning_mil.data import TableDataModule
from lightning_mil.tables.column_types import ColumnTypes

COLUMNS = ["bag", "post", "at", "text"]


def corpus_of(rows, is_for_a_model=False, **options):
    data = TableDataModule(pd.DataFrame(rows, columns=COLUMNS), label=None, id="post", **options)
    return data.with_options(trained_types=ColumnTypes() if is_for_a_model else None).corpus


def test_each_instance_has_its_rows_id():
    rows = [("a", "007", 2, "One. Two."), ("b", "007", 1, "Three."), ("a", "8.0", 1, "Four.")]
    corpus = corpus_of(rows, time="at", sentences=True)
    assert corpus.instances["id"].tolist() == ["8", "007", "007", "007"]
    assert corpus.texts.to_pylist() == ["Four.", "One.", "Two.", "Three."]


def test_the_id_tells_a_repeat_from_a_post_that_says_the_same():
    rows = [("a", 1, 5, "spam"), ("a", 2, 5, "spam"), ("a", 2, 5, "spam")]
    assert sorted(corpus_of(rows, time="at").instances["id"]) == ["1", "2"]


def test_an_edit_replaces_its_post_but_stops_a_fit():
    rows = [("a", 1, 5, "first"), ("a", 2, 6, "other"), ("a", 1, 5, "edited")]
    assert corpus_of(rows, True, time="at").texts.to_pylist() == ["edited", "other"]
    with pytest.raises(InputError, match=r"row 3: .* the id '1' in 'post' too"):
        corpus_of(rows)


@pytest.mark.parametrize(("cell", "cause"), [("", "has no id"), ("1.71E+18", "rounded")])
def test_a_lost_id_is_named(cell, cause):
    with pytest.raises(InputError, match=f"row 2: .*{cause}"):
        corpus_of([("a", "1", 5, "first"), ("a", cell, 6, "second")])
