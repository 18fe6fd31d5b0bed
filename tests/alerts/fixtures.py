"""One model that alerts, for the tests of the alerts and of their service."""

from functools import cache

import pytest

import lightning_mil
from lightning_mil.cli.main import main
from tests.corpora import streams
from tests.runs.test_tune import postgres

__all__ = ["alerting", "model", "postgres", "stream_arguments"]


@pytest.fixture(scope="session")
def stream_arguments(encoder, tmp_path_factory):
    folder = tmp_path_factory.getbasetemp()
    streams(200).to_csv(folder / "streams.csv", index=False)
    data = [f"--data.path={folder}/streams.csv", f"--data.encoder={encoder}", "--data.time=at"]
    return (*data, f"--data.cache_dir={folder}/c", "--model.bag_size=3", "--model.epochs=5")


@pytest.fixture(scope="session")
def alerting(stream_arguments, tmp_path_factory):
    return _fitted(stream_arguments, tmp_path_factory.getbasetemp() / "alerting")


@cache
def _fitted(arguments, out):
    goal = ["--alert.label=Rude", "--alert.precision=0.9"]
    assert main(["fit", *arguments, *goal, f"--out={out}", "--traceback"]) == 0
    return out


@pytest.fixture(scope="session")
def model(alerting):
    return lightning_mil.load(alerting)
