"""Static features, and a transformer that reads only what they select."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

import lightning_mil
from lightning_mil.cli.main import main
from lightning_mil.data import TableDataModule
from lightning_mil.schema import EncoderChoice
from lightning_mil.tasks import ReinforcedMIL
from lightning_mil.text.encoders.loading import load_encoder
from lightning_mil.text.encoders.pretrained import DEFAULT_ENCODER
from lightning_mil.text.encoders.transformer import TransformerEncoder
from tests.corpora import posts, trained

pytestmark = [pytest.mark.xdist_group("skim"), pytest.mark.usefixtures("without_reports")]


@pytest.fixture
def embedded(monkeypatch):
    """The texts that go through a transformer."""
    texts, embed = [], TransformerEncoder.embed
    monkeypatch.setattr(
        TransformerEncoder, "embed", lambda self, own: texts.extend(own) or embed(self, own)
    )
    return texts


@pytest.fixture(scope="module")
def skimmed(encoder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("skim")
    posts(100, size=30).to_csv(folder / "t.csv", index=False)
    data = [
        f"--data.path={folder}/t.csv",
        f"--data.encoder={encoder}",
        f"--data.cache_dir={folder}/c",
    ]
    model = ["--config=methods/skim", "--model.bag_size=3", "--model.epochs=5"]
    assert main(["fit", *data, *model, f"--out={folder}/run", "--traceback"]) == 0
    return folder / "run"


def test_only_the_selected_texts_are_read_and_the_evidence_says_which(
    skimmed, embedded, cli, tmp_path
):
    metrics = json.loads((skimmed / "metrics.json").read_text())
    assert metrics["test/macro_f1"] > 0.9
    assert 0.08 < metrics["test/tokens_read"] < 0.2
    (table := posts(20, size=30, seed=1)).to_csv(tmp_path / "new.csv", index=False)
    new = ["--run", skimmed, "--data.path", tmp_path / "new.csv"]
    for _ in range(2):  # the second time, they are in the cache
        cli("predict", *new, "--output", tmp_path / "p.csv")
    read = [text for text in embedded if text != "a"]
    cli("explain", *new, "--out", tmp_path / "out")
    evidence, predicted = (
        pd.read_csv(tmp_path / "out/evidence.csv"),
        pd.read_csv(tmp_path / "p.csv"),
    )
    assert sorted(read) == sorted(evidence["text"][evidence["read"]])
    assert len(read) == 60
    logits = evidence.groupby("bag", sort=False)["score_dog"].sum()
    np.testing.assert_allclose(1 / (1 + np.exp(-2 * logits)), predicted["p_dog"], atol=1e-5)
    bags = table.groupby("bag", sort=False)["text"].agg(list)
    np.testing.assert_allclose(
        lightning_mil.load(skimmed).predict_proba(bags)[:, 1], predicted["p_dog"], atol=2e-3
    )


def test_a_training_bag_is_ranked_by_the_member_that_left_it_out(encoder, embedded):
    data = TableDataModule(posts(40, size=12), encoder=encoder, static=True)
    model = trained(ReinforcedMIL(bag_size=2, epochs=1, blend=["reader"]), data)
    train, expected = data.view().bags("train"), set()
    network = model.model.only.network
    for bag, member in enumerate(network.folds_of(train)):
        own = train.subset(np.array([bag]))
        scores = network.policy[member](network.scaler(own.instance_features(slice(None))), None)
        expected |= set(own.texts.take(own.rows[scores.topk(2).indices]).to_pylist())
    assert set(embedded) - {"a"} == expected


def test_a_texts_static_features_depend_on_it_alone(encoder):
    def fresh():
        return load_encoder(EncoderChoice(encoder, static=True), torch.device("cpu"), "fp32")

    together = fresh().embed(["w1 w2 purr", "w2 w2 w2 w2", "w2", "purr w2 w1"])[0].astype(float)
    np.testing.assert_allclose(fresh().embed(["w2"])[0][0], together[2], atol=1e-3)
    np.testing.assert_allclose(together[1], 2 * together[2], atol=1e-3)
    np.testing.assert_allclose(together[0], together[3], atol=1e-3)
    assert fresh().fingerprint != fresh().transformer.fingerprint


def test_with_several_targets_and_with_fine_tuning(people_arguments, cli, tmp_path):
    cli("fit", "--config=methods/skim", *people_arguments, "--out", tmp_path / "a")
    tuned = [
        "--data.label=pet",
        "--data.target=classes",
        "--config=methods/rl-finetune",
        "--model.epochs=1",
    ]
    cli(
        "fit",
        "--config=methods/skim",
        *people_arguments,
        *tuned,
        "--model.pretrain_epochs=3",
        "--out",
        tmp_path / "b",
    )
    several, alone = (json.loads((tmp_path / name / "metrics.json").read_text()) for name in "ab")
    assert several["test/pet/macro_f1"] > 0.9
    assert several["test/mood/r2"] > 0.5
    assert min(several["test/mood/tokens_read"], alone["test/tokens_read"]) > 0.2
    assert max(several["test/mood/tokens_read"], alone["test/tokens_read"]) < 0.5


def test_a_reader_without_members_is_refused(posts_arguments, refusal, tmp_path):
    command = [
        "fit",
        *posts_arguments,
        "--config=methods/skim",
        "--model.members=1",
        "--out",
        tmp_path,
    ]
    assert "2 or more members" in refusal(*command)


PIECES = [
    "word",
    "Caf\xe9",
    "e\u0301",
    "\u0301",
    " ",
    "  ",
    "\n",
    "\x00",
    "\u65e5",
    "[SEP]",
    "!",
    "x" * 120,
]


def test_tokenizing_word_by_word_gives_the_tokenizers_own_tokens(real_encoder):
    choice = EncoderChoice(DEFAULT_ENCODER, max_length=8, static=True)
    static, random = load_encoder(choice, torch.device("cpu")), np.random.default_rng(0)
    texts = ["".join(PIECES[n] for n in random.integers(12, size=n % 40)) for n in range(800)]
    texts += [" " * 30 + "late words", "\n " * 20 + "a b c d e f g"]
    assert static.word_tokens
    assert static.tokenize(texts) == static.transformer.tokenize(texts)
