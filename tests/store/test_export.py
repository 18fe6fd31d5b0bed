"""An export predicts as the model does, in a process that cannot import torch or this package."""

import json
import subprocess
import sys
from unittest import mock

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_mil.corpus.given import corpus_of
from lightning_mil.store import example
from lightning_mil.store.export import _spelling
from lightning_mil.text.terms import characters
from lightning_mil.text.terms.words import LetterRunCounts, TermCounts
from tests.corpora import people

pytestmark = [
    pytest.mark.xdist_group("export"),
    pytest.mark.usefixtures("without_reports", "short_epochs"),
]

WITHOUT_TORCH = """
import runpy, sys
sys.modules.update(dict.fromkeys(["torch", "lightning_mil", "transformers", "pyarrow", "scipy"]))
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
ODD_BAGS = [["w1"], ["zzz"], ["PURR, w2!", " ", "bark\tw3 " * 40], ["w4 great"] * 30]
ODD_BAGS += [["w5 w6 w7 w8. " * 30 + "purr purr purr. " + "w9 " * 90, "can't &amp; \U0001f600"]]


@pytest.mark.parametrize(
    "options",
    [
        ["--data.label=pet", "--data.target=classes", "--model.pooling=Attention"],
        ["--config=methods/skim", "--model.interval=0.8"],
    ],
)
def test_the_export_matches_predict(options, people_arguments, cli, tmp_path):
    run, out = tmp_path / "run", tmp_path / "out"
    cli(
        "fit",
        *people_arguments,
        *options,
        "--model.bag_size=3",
        "--data.max_texts=20",
        "--out",
        run,
    )
    cli("export", "--run", run, "--out", out)
    bags = [*people(12, seed=3).groupby("bag")["text"].agg(list), *ODD_BAGS]
    (tmp_path / "bags.json").write_text(json.dumps(bags))
    pd.DataFrame({"text": bags}).to_parquet(tmp_path / "t.parquet")
    new = ["--data.path", tmp_path / "t.parquet", "--data.precision=fp32"]
    cli("predict", "--run", run, *new, "--output", tmp_path / "p.csv")
    command = [sys.executable, "-c", WITHOUT_TORCH, out / "example.py", tmp_path / "bags.json"]
    printed, expected = (
        json.loads(subprocess.check_output(command)),
        pd.read_csv(tmp_path / "p.csv"),
    )
    if "mood" in expected:
        np.testing.assert_allclose([bag["mood"] for bag in printed], expected["mood"], atol=1e-3)
        printed = [bag["pet"] for bag in printed]
    np.testing.assert_allclose(printed, expected.filter(regex="p_(cat|dog)"), atol=1e-3)
    assert n_tokens_fed(out, ["w1"] * 600 + ["w2 " * 40]) < 600 * 4

    columns = pd.json_normalize(json.loads(subprocess.check_output([*command, "--columns"])))
    expected = expected.drop(columns=["bag", "n_texts"])
    assert len(expected.columns) == (6 if "--model.interval=0.8" in options else 3)
    pd.testing.assert_frame_equal(columns.set_axis(expected.columns, axis=1), expected, atol=1e-3)


def n_tokens_fed(folder, bag):
    """With their padding."""
    fed, run = [], onnxruntime.InferenceSession.run

    def counting(session, outputs, inputs):
        fed.append(np.size(inputs.get("token_ids", [])))
        return run(session, outputs, inputs)

    model = example.Model(folder)
    model.settings["max_texts"] = None
    with mock.patch.object(onnxruntime.InferenceSession, "run", counting):
        model.predict(bag)
    return sum(fed)


def test_alerts_are_left_out_only_on_request(posts_arguments, cli, refusal, tmp_path):
    cli("fit", *posts_arguments, "--alert.label=dog", "--trainer.max_steps=2", "--out=run")
    assert "--without_alerts" in refusal("export", "--run=run", "--out=out")
    assert not (tmp_path / "out").exists()
    with mock.patch("lightning_mil.model.target_model.TargetModel.decision_shift") as shift:
        shift.return_value = np.array([0.0, 80.0])
        cli("export", "--run=run", "--out=out", "--without_alerts=true")
    columns = example.Model(tmp_path / "out").columns(["w1 purr purr purr purr"] * 8)
    assert columns["p_cat"] > 0.5
    assert columns["prediction"] == "dog"


@pytest.fixture(scope="module", params=[TermCounts, LetterRunCounts])
def counter(request):
    model = object.__new__(example.Model)
    model.kind, model.spelling = request.param, _spelling(request.param.as_written)
    model.settings = {"runs": [characters.SHORTEST, characters.LONGEST, int(characters.MULTIPLIER)]}
    return model


PIECES = [
    *"ab \u0130\u03a3e\u0301\u732b\u306e\u0e01\u0e34_-'7\xa0\n\U0001f600\u2028\x1c\u200b",
    *("#", "@", "\u2019", "&amp;", "&#39;", " :) ", "http://a.b/c", "\u200d", "\u2764\ufe0f"),
]


@given(st.lists(st.sampled_from(PIECES), max_size=30).map("".join))
def test_the_example_counts_the_terms_that_the_model_counts(counter, text):
    texts = corpus_of([["x" + text]]).as_bags().texts
    words, grams = counter.kind(texts), characters.GramCounts(texts)
    terms = np.repeat(
        words.terms(np.arange(words.matrix.shape[1])), words.matrix.toarray()[0].astype(int)
    )
    assert sorted(counter.words("x" + text)) == sorted(terms)
    times = (grams.chunks_of_texts @ grams.grams_of_chunks).toarray()[0].astype(int)
    assert sorted(counter.runs("x" + text)) == sorted(
        np.repeat(grams.hashes.to_numpy().view(np.uint64), times)
    )


def test_what_cannot_be_exported_is_refused_by_name(points_arguments, cli, refusal, tmp_path):
    cli(
        "fit",
        *points_arguments,
        "--config=methods/mil",
        "--model.epochs=1",
        "--out",
        tmp_path / "run",
    )
    message = refusal("export", "--run", tmp_path / "run", "--out", tmp_path / "out")
    assert "cannot be exported: only ReinforcedMIL can" in message
    assert not (tmp_path / "out").exists()
