"""The cache of a static encoder's token table."""

from pathlib import Path

import numpy as np
import pytest
import torch

import lightning_mil
from lightning_mil.data import TableDataModule
from lightning_mil.schema import EncoderChoice
from lightning_mil.text.encoders.cache import FeatureCache
from lightning_mil.text.encoders.loading import load_encoder
from lightning_mil.text.encoders.static import CACHED_TABLE_FILE, TABLE_FILE, StaticEncoder
from tests.corpora import posts, write_encoder
from tests.processes import finish, spawn


def saved_table(name, out="saved", cache="cache", **options):
    encoder = load_encoder(EncoderChoice(name, static=True, **options), torch.device("cpu"), "fp32")
    FeatureCache(Path(cache), encoder)
    encoder.save(Path(out))
    return Path(out, TABLE_FILE).read_bytes()


def cached_tables():
    return [*Path("cache").rglob(CACHED_TABLE_FILE)]


@pytest.mark.usefixtures("without_reports", "short_epochs")
def test_a_second_fit_puts_no_token_through_the_transformer(encoder, monkeypatch):
    def fit(table, out):
        data = TableDataModule(table, encoder=encoder, static=True, cache_dir="cache")
        lightning_mil.fit(data, out, lightning_mil.tasks.ReinforcedMIL(epochs=1))
        return lightning_mil.load(out).predict_proba([["great music"]])

    fit(posts(30), "first")
    monkeypatch.delattr(StaticEncoder, "_alone")
    assert np.isfinite(fit(posts(30, classes=("cat", "owl"), seed=1), "second")).all()
    first, second = (Path(run, "model/encoder", TABLE_FILE) for run in ("first", "second"))
    assert first.read_bytes() == second.read_bytes()


def test_other_weights_and_layers_have_their_own_tables(encoder):
    other = write_encoder("other", seed=1)
    tables = {saved_table(encoder), saved_table(other), saved_table(encoder, layers="lower")}
    assert len(tables) == len(cached_tables()) == 3


@pytest.mark.parametrize("bytes_left", [0, 20, -1])
def test_a_damaged_table_is_made_again(bytes_left, encoder):
    whole = saved_table(encoder)
    cached_tables()[0].write_bytes(whole[:bytes_left])
    assert saved_table(encoder) == cached_tables()[0].read_bytes() == whole


def test_a_cache_that_cannot_be_written_stops_no_save(encoder):
    Path("file").touch()
    assert saved_table(encoder, cache="file") == saved_table(encoder)


def test_processes_may_make_one_table_at_once(encoder):
    processes = [spawn(saved_table, encoder, f"saved-{number}") for number in range(3)]
    assert [*map(finish, processes)] == [0, 0, 0]
    (cached,) = cached_tables()
    assert {file.read_bytes() for file in Path().glob(f"*/{TABLE_FILE}")} == {cached.read_bytes()}
