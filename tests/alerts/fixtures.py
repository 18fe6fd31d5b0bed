"""One model that alerts, for the tests of the alerts and of their service."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

import lightning_mil
from lightning_mil.cli.main import main
from tests.corpora import filler, streams
from tests.runs.test_tune import postgres

__all__ = ["alerting", "model", "postgres", "send", "stream_arguments"]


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


RUDE = " awful" * 4


def rows(bag, times, ending="", seed=0):
    """Posts with ids."""
    random = np.random.default_rng(seed)
    posts = [(bag, f"{bag}-{at}", at, filler(random) + ending) for at in times]
    return pd.DataFrame(posts, columns=["bag", "post", "at", "text"])


@pytest.fixture
def send(model):
    def call(table=None, state="state", **options):
        return model.monitor(table, state, **{"id": "post"} | options).set_index("bag")

    return call


def verdict(bag, word, **more):
    return pd.DataFrame([{"bag": bag, "verdict": word} | more])


def assert_same(found, expected, *ignored):
    """The audits depend on when people came."""
    found, expected = (
        t.drop(columns=["is_new", "to_review"], errors="ignore") for t in (found, expected)
    )
    both = [table.drop(columns=[*ignored]).sort_index() for table in (found, expected)]
    if "is_audit" in found:
        is_audit = both[0].pop("is_audit") | both[1].pop("is_audit")
        for table in both:
            for name in table.filter(like="evidence"):
                table[name] = table[name].astype(object).mask(is_audit > 0, "")
    pd.testing.assert_frame_equal(*both, atol=1e-3)
