import json
import math

import numpy as np
import pandas as pd
import pytest
import torch

import lightning_mil
from lightning_mil import InputError
from lightning_mil.bags import Batch
from lightning_mil.data import TableDataModule
from lightning_mil.evidence.contexts import Reviews, ranked
from lightning_mil.recipes.recipe import Recipe
from lightning_mil.runs.training import Training
from lightning_mil.tasks import DocumentConvNet, InstanceTransfer, transfer
from lightning_mil.text.encoders.convnet import ConvNetEncoder
from tests.corpora import built, filler, random_bags, reviews

SIZES = [2, 5, 3, 1, 6, 4, 3, 2]


@pytest.fixture
def case():
    """A small problem with fractional scores, and its cost written out as on the poster."""
    bags = random_bags(SIZES, n_features=3, n_classes=0)
    bags.targets[:] = np.linspace(0.1, 0.9, len(bags))
    task = built(InstanceTransfer(alpha=0.05), bags, n_classes=0)
    task.network.classifier.weight.data = torch.tensor([[1.5, -1.0, 0.5]])
    x = task.network.scaler(bags.features).tolist()
    y = [1 / (1 + math.exp(-(1.5 * a - b + 0.5 * c))) for a, b, c in x]
    pairs = sum(
        math.exp(-(math.dist(x[i], x[j]) ** 2) / task.network.bandwidth.item()) * (y[i] - y[j]) ** 2
        for i in range(len(x))
        for j in range(len(x))
    )
    groups = sum(
        (np.mean(y[start:end]) - score) ** 2
        for start, end, score in zip(bags.offsets, bags.offsets[1:], bags.targets, strict=False)
    )
    return task, bags, pairs / len(x) ** 2, 0.05 * len(x) ** 2 / len(bags) * groups / len(x) ** 2


def test_the_cost_equals_the_double_sum(case):
    task, bags, pairs, groups = case
    batch = Batch(bags, np.arange(len(bags)))
    assert task.cost(batch).item() == pytest.approx(pairs + groups, rel=1e-4)
    task.similarity = False
    assert task.cost(batch).item() == pytest.approx(groups, rel=1e-4)


@pytest.mark.parametrize("most_pairs", [2048, 6])
def test_the_mini_batch_estimate_agrees_with_it(case, most_pairs, monkeypatch):
    monkeypatch.setattr(transfer, "INSTANCES_TO_PAIR", most_pairs)
    task, bags, pairs, _ = case
    task.alpha = 0
    random = np.random.default_rng(0)
    torch.manual_seed(0)
    estimates = [task.cost(Batch(bags, random.permutation(8)[:3])).item() for _ in range(2500)]
    assert np.mean(estimates) == pytest.approx(pairs, rel=0.06)


@pytest.fixture(scope="module")
def convnet_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("convnet")
    data = TableDataModule(reviews(), sentences=True, split_column="split", seed=0)
    convnet = DocumentConvNet(learning_rate=0.02, epochs=4)
    lightning_mil.fit(data, out, InstanceTransfer(epochs=4), convnet=convnet)
    return out, convnet


def test_sentences_get_labels_from_documents_alone(convnet_run):
    model = lightning_mil.load(convnet_run[0])
    assert model.predict(["w1 w2 was great great .", "w3 w4 was awful awful ."]) == ["1", "0"]
    sentences = ["w1 was great .", "w2 was awful .", "w5 was great great ."]
    alone = model.predict_proba([[sentence] for sentence in sentences])
    np.testing.assert_allclose(model.predict_proba([sentences])[0], alone.mean(0), atol=1e-5)


def test_the_convnet_embeds_words_sentences_and_documents(convnet_run):
    convnet = convnet_run[1]
    known, unknown = convnet.embed_words(["Great", "zzz"])
    assert known.any()
    assert not unknown.any()
    short, padded = (
        convnet.embed_sentences(["great"]),
        convnet.embed_sentences(["great", "w1 " * 40]),
    )
    torch.testing.assert_close(short[0], padded[0])
    assert convnet.embed_document(["great .", "awful ."]).shape == (48,)


def test_dropping_words_need_not_enlarge_the_others():
    encoder = ConvNetEncoder(["great"], word_size=4, n_maps=3, width=1, k=1)
    ids = torch.ones(1, 60, dtype=torch.long)
    encoder.word_dropout.p, encoder.rescales = 0.5, False
    encoder.word_embeddings.weight.data[1] = 1
    torch.nn.init.constant_(encoder.sentence_level.convolution.weight, 0.1)
    torch.testing.assert_close(encoder.train()(ids, ids > 0), encoder.eval()(ids, ids > 0))


def test_a_convnet_serves_other_models_but_not_other_splits(convnet_run):
    encoder = str(convnet_run[0] / "model" / "encoder")
    same = TableDataModule(reviews(), sentences=True, split_column="split", encoder=encoder)
    assert same.embed().features.shape[1] == 48
    with pytest.raises(InputError, match="trained on labels of bags that this split tests"):
        TableDataModule(reviews(), sentences=True, encoder=encoder).embed()


def test_a_copied_document_does_not_stop_a_convnet_run(tmp_path):
    table = reviews(40)
    table.loc[0, "text"] = table.loc[38, "text"]
    data = TableDataModule(table, sentences=True, split_column="split")
    recipe = Recipe(data, InstanceTransfer(epochs=1), convnet=DocumentConvNet(epochs=1))
    Training(recipe, tmp_path).run()
    assert len(recipe.convnet.encoder.trained_on.bags) == 29


def test_odd_documents_give_a_result_or_a_message(convnet_run):
    model = lightning_mil.load(convnet_run[0])
    assert np.isfinite(model.predict_proba(["no full stop", "zzz qqq", "..."])).all()
    for empty in ("", "<br />"):
        with pytest.raises(InputError, match="Bag 1 has no text"):
            model.predict(["great", empty])
    with pytest.raises(InputError, match="knows no word"):
        model.score_contexts(["zzz"], ["great"], [1], ["film"])


def test_the_neutral_band(convnet_run, cli, tmp_path):
    table = pd.DataFrame({"text": [f"w{n} was {['awful', 'great'][n % 2]}" for n in range(20)]})
    table.assign(label=np.arange(20) % 2).to_csv(tmp_path / "s.csv", index=False)
    common = ["--run", convnet_run[0], "--data.path", tmp_path / "s.csv", "--coverage=0.75"]
    cli("predict", *common, "--output", tmp_path / "p.csv")
    predicted = pd.read_csv(tmp_path / "p.csv")
    margin, neutral = (predicted["p_1"] - 0.5).abs(), predicted["prediction"] == "neutral"
    assert neutral.sum() == 5
    assert margin[neutral].max() < margin[~neutral].min()
    cli("sentences", *common, "--out", tmp_path)
    scores = json.loads((tmp_path / "sentences.json").read_text())
    right = predicted["prediction"] == (predicted.index % 2).astype(str)
    assert (scores["coverage"], scores["precision"]) == (0.75, right[~neutral].mean())
    assert (tmp_path / "coverage.png").exists()


@pytest.mark.usefixtures("without_reports")
def test_contexts_give_one_phrase_opposite_signs(encoder, cli, tmp_path):
    random, rows = np.random.default_rng(0), []
    for film in range(8):
        praised, blamed = ("acting", "music") if film % 2 else ("music", "acting")
        for label in [0, 1] * 12:
            verdict = random.choice(["awful", "great"], p=[[0.7, 0.3], [0.3, 0.7]][label])
            topic = praised if label else blamed
            rows.append(([f"the {topic}", topic, verdict, filler(random, 2)], label, f"film{film}"))
    rows += [(["great", "the acting"], 1, "rare")] * 2
    table = pd.DataFrame(rows, columns=["text", "label", "film"])
    table.to_parquet(tmp_path / "reviews.parquet")
    data = ["--data.path", tmp_path / "reviews.parquet", "--data.encoder", encoder]
    cli("fit", *data, "--config=methods/transfer", "--data.context=film", "--out", tmp_path / "run")
    cli("contexts", "--run", tmp_path / "run", "--phrase", "acting", "music", "--out", tmp_path)

    scores = pd.read_csv(tmp_path / "contexts.csv", keep_default_na=False)
    films = scores[scores["context"] != "rare"]
    praised = (films["context"].str[-1].astype(int) % 2 == 1) == (films["phrase"] == "acting")
    assert ((films["score"] > 0.5) == praised).all()
    assert ((films["low"] < films["score"]) & (films["score"] < films["high"])).all()
    assert ((films["global_score"] > 0.5) == praised).mean() == 0.5
    assert set(zip(films["reviews"], films["mentions"], films["flag"], strict=True)) == {
        (24, 12, "")
    }
    assert scores.query("context == 'rare'")["flag"].str.contains("few reviews; one-sided").all()
    in_python = lightning_mil.load(tmp_path / "run").score_contexts(
        ["acting", "music"], table["text"], table["label"], table["film"]
    )
    np.testing.assert_allclose(in_python["score"], scores["score"], atol=2e-3)


def simulated_context(random, n_reviews, positive=0.5, n_features=32):
    """Reviews of four sentences, and the sentences that hold the phrase."""
    labels, owners = random.random(n_reviews) < positive, np.arange(n_reviews).repeat(4)
    features = random.normal(size=(len(owners), n_features))
    features[:, 0] += np.where(labels[owners] == (random.random(len(owners)) < 0.75), 1, -1)
    found = (np.arange(len(owners)) % 4 == 0) & (owners % 5 < 2)
    features[found, 1:6] += 2
    features[:, -1] = 1
    own = Reviews(torch.tensor(features), torch.tensor(owners), torch.tensor(labels).double())
    return own, torch.tensor(found)


@pytest.mark.parametrize("n_reviews", [1, 20, 60])
def test_a_reviews_own_label_does_not_move_its_value(n_reviews):
    own, found = simulated_context(np.random.default_rng(0), n_reviews)
    flipped = own._replace(scores=torch.cat([1 - own.scores[:1], own.scores[1:]]))
    start = torch.eye(32, dtype=torch.double)[0]
    before, after = (each.held_out(found, each.cross_fit(start))[0] for each in (own, flipped))
    assert before[0] == after[0]
    assert n_reviews == 1 or before[1] != after[1]


def test_the_luck_of_a_contexts_classifier_earns_no_rank():
    random, start = np.random.default_rng(0), 1.5 * torch.eye(32, dtype=torch.double)[0]

    def is_ranked(shares, n_reviews):
        scored = []
        for own, found in (simulated_context(random, n_reviews, share) for share in shares):
            scored.append(own.held_out(found, own.cross_fit(start)))
        values, variances = zip(*scored, strict=True)
        return ranked(values, np.array(variances))["is_apart"].any()

    assert np.mean([is_ranked([0.5] * 4, 30) for _ in range(100)]) <= 0.08
    assert all(is_ranked([0.1, 0.9], 100) for _ in range(5))


def test_contexts_that_are_alike_get_no_rank_and_thin_ones_are_shrunk():
    random, told_apart, covered = np.random.default_rng(0), [], []
    for _ in range(40):
        table = ranked([random.beta(0.5, 0.5, size) for size in (0, 2, 5, 8, 8, 30)])
        told_apart.append(table["is_apart"].any())
        covered += [*(table["low"] < 0.5) & (table["high"] > 0.5)]
    assert np.mean(told_apart) <= 0.1
    assert np.mean(covered) > 0.9
    table = ranked([random.beta(4, 4, 200), random.beta(6, 2, 200), np.ones(1), np.zeros(0)])
    assert table["is_apart"].tolist()[:2] == [True, True]
    assert table.loc[0, "best_rank"] > table.loc[1, "best_rank"] == 1
    assert 0.6 < table.loc[2, "score"] < 0.9
    assert table.loc[3, ["low", "high", "is_apart"]].tolist() == [0, 1, False]
