import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

import lightning_mil
from lightning_mil import ModelWarning
from lightning_mil.blend.linear import fit_part, inputs_of
from lightning_mil.blend.stacking import shift_for_macro_f1
from lightning_mil.data import TableDataModule
from lightning_mil.ridge import dense_ridge
from lightning_mil.tasks import ReinforcedMIL
from lightning_mil.text.terms.tfidf import GramFactor
from tests.corpora import network_of, point_data, points, posts, scores_of, trained

pytestmark = pytest.mark.usefixtures("without_reports")


def test_words_that_the_encoder_cannot_see_still_count(encoder, tmp_path):
    table = posts(150, classes=("cat", "dog", "owl"))
    table["text"] = table["text"].str.replace(r"(purr|bark|hoot)", r"\1ing", regex=True)
    scores = {}
    for blend in (None, ["calibration"]):
        data = TableDataModule(table, encoder=encoder)
        model = trained(ReinforcedMIL(epochs=3, blend=blend), data)
        scores[bool(blend)] = scores_of(model, data)["macro_f1"]
    assert scores[False] == 1
    assert scores[True] < 0.7


def test_one_short_text_is_not_certain(run):
    many = ["bark bark bark bark w1 w2"] * 2 + ["w3 w4 w5 w6"] * 8
    short, long = lightning_mil.load(run).predict_proba([["bark"], many])[:, 1]
    assert 0.5 < short < 0.99
    assert long > 0.9


def test_a_rare_class_is_found(tmp_path):
    table = points(1000).query("label == 0 or bag < 80")
    metrics = lightning_mil.fit(point_data(table), tmp_path, ReinforcedMIL(bag_size=3, epochs=8))
    assert metrics["test/f1_1"] > 0.8
    assert metrics["test/calibration_error"] < 0.1


def test_test_labels_change_nothing_that_is_trained(encoder, tmp_path):
    table = posts(60)
    number = table["bag"].str[1:].astype(int)
    table["part"] = np.select([number < 40, number < 50], ["train", "val"], "test")
    flipped = table["label"].where(number < 50, table["label"].map({"cat": "dog", "dog": "cat"}))
    outputs = []
    for labels in (table["label"], flipped):
        data = TableDataModule(table.assign(label=labels), encoder=encoder, split_column="part")
        model = trained(ReinforcedMIL(bag_size=3, epochs=3), data)
        outputs.append(model.model.read(data.view().bags("test")).outputs)
    np.testing.assert_array_equal(*outputs)


def test_a_useless_model_comes_with_warnings(tmp_path):
    table = pd.DataFrame({"bag": range(40), "f0": 1.0, "label": ["a"] * 30 + ["b"] * 10})
    with pytest.warns(ModelWarning) as caught:
        lightning_mil.fit(TableDataModule(table, features="f0"), tmp_path, ReinforcedMIL(epochs=2))
    messages = " ".join(str(warning.message) for warning in caught)
    assert "for every test bag" in messages
    assert "no better than the majority class" in messages


def test_endings_count_where_no_word_repeats(encoder, tmp_path):
    table = posts(100)
    ending = table["label"].map({"cat": "issimo", "dog": "owitz"})
    table["text"] = [f"w1 z{number}{end}" for number, end in enumerate(ending)]
    metrics = lightning_mil.fit(
        TableDataModule(table, encoder=encoder), tmp_path, ReinforcedMIL(epochs=1)
    )
    assert metrics["test/macro_f1"] == metrics["test/tfidf_macro_f1"] == 1


def test_a_bags_own_label_never_reaches_its_held_out_output():
    data = point_data(points(60))
    train, task = data.view().bags("train"), ReinforcedMIL(bag_size=3, blend=[])
    plain = network_of(trained(task, data, max_epochs=1))
    weights, folds = plain.member_weights(train).numpy(), plain.folds_of(train)
    assert ((weights == 0) == (folds == np.arange(5)[:, None])).all()
    for own in weights:
        np.testing.assert_allclose(np.bincount(train.targets, own), own.sum() / 2, rtol=1e-6)

    class Misled(ReinforcedMIL):
        """Member 0's fold has the other labels, which only the other members may notice."""

        def training_step(self, batch, batch_idx):
            batch.targets[folds[batch.chosen] == 0] ^= 1
            super().training_step(batch, batch_idx)

    misled = network_of(trained(Misled(bag_size=3, blend=[]), data, max_epochs=1))
    for part in ("policy", "classifier"):
        pairs = zip(getattr(plain, part), getattr(misled, part), strict=True)
        same = [next(a.parameters()).equal(next(b.parameters())) for a, b in pairs]
        assert same == [True, False, False, False, False]


@pytest.mark.parametrize("name", ["words", "characters"])
def test_compressing_changes_no_ridge(name, monkeypatch):
    data = TableDataModule(posts(60))
    train, test = data.split.bags("train"), data.split.bags("test")
    (known,) = data.split.targets.labelled(train)
    small = fit_part(inputs_of(name, train), known, data.split.targets.only)
    monkeypatch.setattr(GramFactor, "MOST_BAGS", 0)
    large = fit_part(inputs_of(name, train), known, data.split.targets.only)
    np.testing.assert_allclose(small.part.outputs(test), large.part.outputs(test), atol=3e-3)
    np.testing.assert_allclose(
        small.out_of_fold(train, np.arange(len(train))), small.held_out, atol=1e-3
    )


@pytest.mark.parametrize("shares", [[0.55, 0.45], [0.9, 0.1], [0.6, 0.3, 0.1]])
def test_on_a_weak_signal_each_class_is_named_as_often_as_it_occurs(shares):
    logits = np.log(shares) + np.random.default_rng(0).normal(0, 0.01, (2000, len(shares)))
    named = np.bincount((logits + shift_for_macro_f1(logits)).argmax(1)) / len(logits)
    np.testing.assert_allclose(named, shares, atol=0.06)


def test_sure_answers_are_not_shifted():
    logits = np.random.default_rng(0).normal(0, 8, (500, 3))
    assert not shift_for_macro_f1(logits).any()


@pytest.mark.parametrize("shape", [(30, 5), (8, 40), (1, 3)])
def test_the_dense_ridge_is_scikit_learns(shape):
    random = np.random.default_rng(0)
    inputs, wanted = random.normal(3, 1, shape), random.normal(size=(shape[0], 2))
    weights = random.uniform(0.2, 3, shape[0])
    theirs = Ridge(0.7).fit(inputs, wanted, sample_weight=weights)
    solved, intercept = dense_ridge(inputs, wanted, weights, 0.7)
    np.testing.assert_allclose(solved.T, theirs.coef_, atol=1e-9)
    np.testing.assert_allclose(intercept, theirs.intercept_, atol=1e-9)
