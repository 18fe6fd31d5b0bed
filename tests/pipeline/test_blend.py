import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score, r2_score

import lightning_mil
from lightning_mil import ModelWarning
from lightning_mil.data import TableDataModule
from lightning_mil.pipeline.scoring import evaluate, score, weighted_scores
from lightning_mil.pipeline.stages import Recipe, train
from lightning_mil.tasks import ReinforcedMIL
from tests.corpora import point_data, points, posts


def test_words_that_the_encoder_cannot_see_still_count(encoder, tmp_path):
    table = posts(150, classes=("cat", "dog", "owl"))
    table["text"] = table["text"].str.replace(r"(purr|bark|hoot)", r"\1ing", regex=True)
    scores = {}
    for blend in (None, ["calibration"]):
        data = TableDataModule(table, encoder=encoder)
        model = train(Recipe(data, ReinforcedMIL(epochs=3), blend), tmp_path)
        scores[bool(blend)] = evaluate(model, data.split.corpus, data.bags("test"))[0]["macro_f1"]
    assert scores[False] == 1
    assert scores[True] < 0.7


def test_one_short_text_is_not_certain(run):
    many = ["bark bark bark bark w1 w2"] * 2 + ["w3 w4 w5 w6"] * 8
    short, long = lightning_mil.load(run).predict_proba([["bark"], many])[:, 1]
    assert 0.5 < short < 0.99
    assert long > 0.9


def test_a_rare_class_is_found(tmp_path):
    table = points(1000).query("label == 0 or bag < 80")
    metrics = lightning_mil.fit(point_data(table), tmp_path, ReinforcedMIL(bag_size=3))
    assert metrics["test/f1_1"] > 0.8
    assert metrics["test/calibration_error"] < 0.1


def test_test_labels_change_nothing_that_is_trained(encoder, tmp_path):
    table = posts(60)
    number = table["bag"].str[1:].astype(int)
    table["part"] = np.select([number < 40, number < 50], ["train", "val"], "test")
    flipped = table["label"].where(number < 50, table["label"].map({"cat": "dog", "dog": "cat"}))
    outputs = []
    for name, labels in (("true", table["label"]), ("flipped", flipped)):
        data = TableDataModule(table.assign(label=labels), encoder=encoder, split_column="part")
        model = train(Recipe(data, ReinforcedMIL(bag_size=3, epochs=3)), tmp_path / name)
        outputs.append(model.outputs(data.bags("test")))
    np.testing.assert_array_equal(*outputs)


def test_a_useless_model_comes_with_warnings(tmp_path):
    table = pd.DataFrame({"bag": range(40), "f0": 1.0, "label": ["a"] * 30 + ["b"] * 10})
    with pytest.warns(ModelWarning) as caught:
        lightning_mil.fit(TableDataModule(table, features="f0"), tmp_path, ReinforcedMIL(epochs=2))
    messages = " ".join(str(warning.message) for warning in caught)
    assert "for every test bag" in messages
    assert "no better than the majority class" in messages


@pytest.mark.parametrize("seed", range(5))
def test_scores_and_their_resamples_equal_scikit_learns(seed):
    random = np.random.default_rng(seed)
    logits, truth = random.normal(size=(2, 30, 3)), random.integers(0, 2 + seed % 2, 30)
    weights, predicted = random.integers(0, 3, (1, 30)), logits.argmax(-1)
    for counts, found in (
        (np.ones(30, int), score(logits, truth, [*"abc"])["macro_f1"]),
        (weights[0], weighted_scores(weights, predicted, truth, 3)[0]),
    ):
        each = [
            f1_score(truth.repeat(counts), p.repeat(counts), average="macro") for p in predicted
        ]
        assert found == pytest.approx(np.mean(each), abs=1e-6)
    values, guesses = random.normal(size=(2, 30))
    assert score(guesses[None, :, None], values, [])["r2"] == pytest.approx(
        r2_score(values, guesses)
    )
    expected = r2_score(values, guesses, sample_weight=weights[0])
    assert weighted_scores(weights, guesses[None], values, 0)[0] == pytest.approx(expected)
