"""``predict`` reads a large table in pieces, and shares it out between processes."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.linear_model import Ridge

from lightning_mil.data import TableDataModule
from lightning_mil.model.bag_model import BagModel
from lightning_mil.ridge import sparse_ridge
from lightning_mil.tables import pieces
from lightning_mil.text import sentences
from lightning_mil.text.terms.characters import Characters
from lightning_mil.text.terms.words import Words
from tests.corpora import posts, reviews
from tests.processes import on_two_ranks, run_command

SAVERS = {
    "t.csv": lambda table, path: table.to_csv(path, index=False),
    "semicolons.csv.gz": lambda table, path: table.to_csv(path, sep=";", encoding="utf-8-sig"),
    "t.jsonl": lambda table, path: table.to_json(path, orient="records", lines=True),
    "t.parquet": lambda table, path: table.to_parquet(path),
    "cp1252.csv": lambda table, path: table.to_csv(path, encoding="cp1252"),
    "titled.csv": lambda table, path: path.write_text("My export\n" + table.to_csv(index=False)),
}


@pytest.fixture
def small_pieces(monkeypatch):
    def shrink():
        limits = {
            "LARGE_FILE": 0,
            "TEXTS_IN_A_PIECE": 100,
            "BYTES_AT_ONCE": 700,
            "ROWS_AT_ONCE": 37,
        }
        for name, value in limits.items():
            monkeypatch.setattr(pieces, name, value)

    return shrink


def shuffled():
    table = posts(40, seed=1).sample(frac=1, random_state=0)[["bag", "text"]]
    table["text"] += np.resize(["", '\n"caf\xe9", w3\n', ""], len(table))
    return table


@pytest.mark.parametrize("has_bags", [True, False])
@pytest.mark.parametrize("name", SAVERS)
def test_pieces_hold_what_the_whole_holds(name, has_bags, small_pieces, tmp_path):
    SAVERS[name](shuffled() if has_bags else shuffled()[["text"]].assign(n=1), tmp_path / name)
    whole = TableDataModule(tmp_path / name, label=None).corpus
    small_pieces()
    parts = list(TableDataModule(tmp_path / name, label=None).pieces())
    assert (len(parts) > 2) == (name not in ("cp1252.csv", "titled.csv"))
    assert [text for part in parts for text in part.texts.to_pylist()] == whole.texts.to_pylist()
    for table in ("bags", "instances"):
        joined = pd.concat([getattr(part, table) for part in parts], ignore_index=True)
        # A position is a place in a piece.
        expected = getattr(whole, table).drop(columns="position", errors="ignore")
        pd.testing.assert_frame_equal(joined[expected.columns], expected)


@pytest.mark.parametrize("options", [[], ["--coverage=0.5"]])
def test_predictions_in_pieces_are_those_of_the_whole(options, run, small_pieces, cli, tmp_path):
    shuffled().assign(team=lambda table: table["bag"].str[-1]).to_csv(
        tmp_path / "t.csv", index=False
    )
    command = [
        "predict",
        "--run",
        run,
        "--data.path",
        tmp_path / "t.csv",
        "--data.group=team",
        *options,
    ]
    cli(*command, "--output", tmp_path / "whole.csv")
    small_pieces()
    assert "359 rows read" in cli(*command, "--output", tmp_path / "parts.parquet").err
    for end in ("", "-groups"):
        whole = pd.read_csv(tmp_path / f"whole{end}.csv", dtype={"group": str})
        pd.testing.assert_frame_equal(
            pd.read_parquet(tmp_path / f"parts{end}.parquet"), whole, atol=1e-5
        )


def test_an_unfinished_prediction_leaves_no_file(run, small_pieces, cli, tmp_path, monkeypatch):
    shuffled().to_csv(tmp_path / "t.csv", index=False)
    small_pieces()
    seen, predictions = [], BagModel.predictions

    def fail_on_the_third(*arguments):
        seen.append([file.name for file in tmp_path.glob("*p.csv")])
        if len(seen) == 3:
            raise InterruptedError
        return predictions(*arguments)

    monkeypatch.setattr(BagModel, "predictions", fail_on_the_third)
    with pytest.raises(InterruptedError):
        cli(
            "predict",
            "--run",
            run,
            "--data.path",
            tmp_path / "t.csv",
            "--output",
            tmp_path / "p.csv",
        )
    (partial,) = seen[-1]
    assert partial.startswith(".partial")
    assert not list(tmp_path.glob("*p.csv"))


def test_two_processes_skim_and_predict_as_one_does(posts_arguments, cli, tmp_path):
    shuffled().to_csv(tmp_path / "t.csv", index=False)
    two = ["--trainer.accelerator=cpu", "--trainer.devices=2"]
    model = ["--config=methods/skim", "--model.bag_size=3", "--model.epochs=2"]
    predict = ["predict", f"--run={tmp_path}/run", f"--data.path={tmp_path}/t.csv"]
    on_two_ranks(run_command, ["fit", *posts_arguments, *model, "--out=run", *two])
    on_two_ranks(run_command, [*predict, "--output=two.csv", *two])
    cli(*predict, "--output", tmp_path / "one.csv")
    pd.testing.assert_frame_equal(
        *(pd.read_csv(tmp_path / f"{n}.csv") for n in ("one", "two")), atol=1e-4
    )


def test_embed_takes_its_share_from_the_launcher(posts_arguments, cli, tmp_path, monkeypatch):
    counts = []
    for rank in "01":
        launched = {"TORCHELASTIC_RUN_ID": "x", "RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2"}
        for name, value in launched.items():
            monkeypatch.setenv(name, value)
        said = cli("embed", *posts_arguments, "--data.cache_dir", tmp_path).err
        counts.append(int(said.partition("Embedded ")[2].split()[0]))
    assert min(counts) > 400
    assert sum(counts) == posts(130)["text"].nunique()


def test_sentences_are_split_once(tmp_path, monkeypatch):
    monkeypatch.setattr(sentences, "WORTH_KEEPING", 0)
    first = TableDataModule(reviews(8), sentences=True).corpus
    monkeypatch.setattr(sentences, "sentence_spans", None)
    pd.testing.assert_frame_equal(
        TableDataModule(reviews(8), sentences=True).corpus.instances, first.instances
    )


def test_tune_reads_its_table_once(points_arguments, cli, tmp_path, monkeypatch):
    calls, read = [], TableDataModule.read
    monkeypatch.setattr(TableDataModule, "read", lambda self: calls.append(1) or read(self))
    cli("tune", *points_arguments, "--model.epochs=1", "--trials=2", "--out", tmp_path)
    assert len(calls) == 1


def test_counting_in_blocks_gives_the_same_tfidf(monkeypatch):
    def matrices():
        bags = TableDataModule(posts(40)).split.bags("train")
        words = Words.fit(bags)
        kinds = (words, words.without_pairs(), Characters.fit(bags))
        shares = words.shares(bags, np.ones((len(words.terms), 1)))
        return [shares, *(vocabulary.transform(bags).toarray() for vocabulary in kinds)]

    whole = matrices()
    for module in ("tfidf", "words"):
        monkeypatch.setattr(f"lightning_mil.text.terms.{module}.INSTANCES_IN_A_BLOCK", 20)
    for expected, found in zip(whole, matrices(), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_the_sparse_ridge_is_scikit_learns():
    random, bags = np.random.default_rng(0), np.arange(5, 60)
    inputs = sparse.random_array((60, 200), density=0.1, format="csr", dtype=np.float32, rng=random)
    wanted, weights = random.normal(size=(55, 3)), random.uniform(0.5, 2, 55)
    theirs = Ridge(0.7).fit(inputs[bags].toarray(), wanted, weights)
    ours, intercept = sparse_ridge(inputs, bags, wanted, weights, 0.7)
    np.testing.assert_allclose(ours, theirs.coef_.T, atol=2e-3)
    np.testing.assert_allclose(intercept, theirs.intercept_, atol=2e-3)
