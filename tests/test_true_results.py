"""Ways in which a number was once wrong with exit code 0. These use the public interface alone."""

import json
import sys
import warnings

import numpy as np
import pandas as pd
import pytest
from pytorch_lightning import Callback
from pytorch_lightning.cli import LightningCLI

import lightning_mil
from lightning_mil import InputError, ModelWarning
from lightning_mil.cli.main import main
from lightning_mil.data import TableDataModule
from lightning_mil.nn import Max
from lightning_mil.tasks import (
    DocumentConvNet,
    FineTunedMIL,
    InstanceTransfer,
    ReinforcedMIL,
    SupervisedMIL,
)
from tests.corpora import filler, point_data, points, posts

pytestmark = pytest.mark.usefixtures("without_reports")


def noise(n_bags, n_features=40, seed=0):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(random.normal(size=(n_bags, n_features))).add_prefix("f")
    return table.assign(bag=range(n_bags), label=np.arange(n_bags) % 2)


def noise_texts(n_bags):
    random = np.random.default_rng(0)
    texts = [[filler(random, 6) for _ in range(2)] for _ in range(n_bags)]
    return pd.DataFrame({"text": texts, "label": np.arange(n_bags) % 2})


def test_a_reused_model_starts_afresh(tmp_path):
    def fold(number, model, name):
        data = TableDataModule(noise(80), features="f*", folds=4, fold=number)
        return lightning_mil.fit(data, tmp_path / name, model)

    fold(0, reused := SupervisedMIL(epochs=5), "first")
    assert fold(1, reused, "reused") == fold(1, SupervisedMIL(epochs=5), "new")


def test_a_reused_convnet_and_its_data_start_afresh(tmp_path):
    def fit(data, convnet, name):
        return lightning_mil.fit(data, tmp_path / name, InstanceTransfer(epochs=1), convnet=convnet)

    fit(TableDataModule(noise_texts(40)), reused := DocumentConvNet(epochs=2), "first")
    data = TableDataModule(noise_texts(40), seed=1)
    assert fit(data, reused, "reused") == fit(data, DocumentConvNet(epochs=2), "new")


@pytest.mark.usefixtures("short_epochs")
@pytest.mark.parametrize("subclasses", [False, True])
def test_a_stock_cli_tests_a_checkpoint_on_its_own_test_bags(subclasses, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["main.py"])
    points(100).to_csv("t.csv", index=False)
    data = ["--data.path=t.csv", "--data.features=f*"]
    model = ["--model.epochs=3", "--model.pooling=Max"]

    def run(*arguments):
        named = [arguments[0], *["--model=ReinforcedMIL"] * subclasses, *arguments[1:]]
        return LightningCLI(
            ReinforcedMIL, TableDataModule, args=named, subclass_mode_model=subclasses
        )

    fitted = run("fit", *data, *model, "--seed_everything=7", "--data.folds=5", "--data.fold=2")
    checkpoint = fitted.trainer.checkpoint_callback.best_model_path
    monkeypatch.delenv("PL_GLOBAL_SEED")
    tested = run("test", *data, f"--ckpt_path={checkpoint}")
    expected = lightning_mil.fit(fitted.datamodule, "run", ReinforcedMIL(epochs=3, pooling=Max()))
    assert ReinforcedMIL.load_from_checkpoint(checkpoint).model.only.blend.parts
    assert tested.trainer.callback_metrics["test/log_loss"] == pytest.approx(
        expected["test/log_loss"], abs=1e-5
    )
    with pytest.raises(InputError, match=r"trained on \d+ of these bags"):
        run("test", *data, f"--ckpt_path={checkpoint}", "--data.seed=8")


@pytest.mark.parametrize("blend", [None, ["calibration"]])
def test_features_with_texts_predict_as_in_their_run(blend, tmp_path):
    table = points(80)
    table["text"] = np.where(table["witness"], "a long and loud remark", "a long and calm remark")
    lightning_mil.fit(
        point_data(table, text="text"), tmp_path, ReinforcedMIL(epochs=4), blend=blend
    )
    expected, model = pd.read_csv(tmp_path / "predictions.csv"), lightning_mil.load(tmp_path)
    frames = [table[table["bag"] == bag] for bag in expected["bag"]]
    vectors = [rows.filter(like="f").to_numpy() for rows in frames]
    pairs = [
        list(zip(rows["text"], v, strict=True)) for rows, v in zip(frames, vectors, strict=True)
    ]
    for bags in [vectors] * bool(blend) + [pairs, frames]:
        np.testing.assert_allclose(model.predict_proba(bags), expected[["p_0", "p_1"]], atol=1e-5)
    if not blend:
        with pytest.raises(InputError, match="texts as well"):
            model.predict(vectors)


def test_ten_right_answers_give_a_wide_interval(tmp_path):
    metrics = lightning_mil.fit(point_data(points(100)), tmp_path, ReinforcedMIL(epochs=6))
    assert metrics["test/macro_f1"] == 1
    assert metrics["test/macro_f1_low"] < 0.75
    assert metrics["test/auroc_low"] < 0.9


@pytest.mark.parametrize("members", [{}, {"members": 1}])
def test_validation_labels_do_not_flatter_the_validation_score(members, tmp_path):
    """Validation and test bags are the same, and say the opposite of the training bags."""
    table = noise(200, n_features=2)
    table["f0"] += table["label"]
    held_out = table[:20].assign(label=[0] * 18 + [1] * 2)
    copies = [
        held_out.assign(part=part, bag=held_out["bag"].astype(str) + part)
        for part in ("val", "test")
    ]
    data = TableDataModule(
        pd.concat([table[20:].assign(part="train"), *copies]), features="f*", split_column="part"
    )
    metrics = lightning_mil.fit(data, tmp_path, ReinforcedMIL(epochs=1, **members))
    if (
        members
    ):  # its blend has learned from the copies of the test bags, but val/* does not show it
        assert metrics["val/log_loss"] > metrics["test/log_loss"] + 0.005
    else:
        assert metrics["val/log_loss"] == pytest.approx(metrics["test/log_loss"])
        flipped = [copies[0].assign(label=1 - held_out["label"]), copies[1]]
        data = TableDataModule(
            pd.concat([table[20:].assign(part="train"), *flipped]),
            features="f*",
            split_column="part",
        )
        again = lightning_mil.fit(data, tmp_path / "flipped", ReinforcedMIL(epochs=1))
        assert again["test/log_loss"] == pytest.approx(metrics["test/log_loss"])


def test_a_convnet_that_learned_noise_by_heart_gets_no_trust(tmp_path):
    convnet = DocumentConvNet(epochs=25, learning_rate=0.02, dropout=0)
    data, no_stop = TableDataModule(noise_texts(400), folds=2), {"limit_val_batches": 0}
    metrics = lightning_mil.fit(
        data, tmp_path, ReinforcedMIL(epochs=2), convnet=convnet, trainer=no_stop
    )
    assert metrics["test/log_loss"] < 0.8


@pytest.mark.usefixtures("short_epochs")
def test_a_fine_tuned_reader_serves_only_its_own_split(encoder, tmp_path):
    table, quick = posts(60), {"max_epochs": 1}
    lightning_mil.fit(
        TableDataModule(table, encoder=encoder), tmp_path / "a", FineTunedMIL(), trainer=quick
    )
    reader = str(tmp_path / "a/model/reader")
    lightning_mil.fit(TableDataModule(table, encoder=reader), tmp_path / "b", trainer=quick)
    regrouped = table.assign(bag=table["label"] + (table.index % 30).astype(str))
    for data, model in (
        (TableDataModule(table, encoder=reader, seed=1), None),
        (TableDataModule(regrouped, encoder=reader), None),
        (TableDataModule(table, encoder=str(tmp_path / "b/model/encoder"), seed=1), None),
        (TableDataModule(table, encoder=encoder, seed=1), FineTunedMIL(reader)),
    ):
        with pytest.raises(InputError, match="trained on labels of bags that this split tests"):
            lightning_mil.fit(data, tmp_path / "c", model, trainer=quick)


def test_a_rare_class_of_large_bags_is_drawn_half_of_the_time(tmp_path):
    drawn = []

    class Counting(Callback):
        def on_train_batch_start(self, trainer, task, batch, batch_idx):
            drawn.extend(batch.targets.tolist())

    table = noise(200, n_features=1).assign(label=np.arange(200) < 20)
    table = table.loc[table.index.repeat(np.where(table["label"], 200, 2))]
    model, counting = SupervisedMIL(selection="all", epochs=4), {"callbacks": [Counting()]}
    lightning_mil.fit(TableDataModule(table, features="f*"), tmp_path, model, trainer=counting)
    assert np.mean(drawn) == pytest.approx(0.5, abs=0.05)


@pytest.mark.usefixtures("short_epochs")
@pytest.mark.parametrize("method", ["rl", "rl-paper"])
def test_a_run_that_is_out_of_time_is_not_finished(method, points_arguments, capsys, tmp_path):
    arguments = ["fit", *points_arguments, f"--config=methods/{method}", "--model.epochs=3"]
    arguments += ["--model.pretrain_epochs=2"] * (method == "rl-paper")
    limited = [*arguments, "--trainer.max_time={microseconds: 1}", f"--out={tmp_path}/limited"]
    for _ in range(2 if method == "rl" else 4):
        assert main(limited) == 75
        assert "not finished" in capsys.readouterr().err
        assert not (tmp_path / "limited/metrics.json").exists()
    assert main(limited) == main([*arguments, f"--out={tmp_path}/whole"]) == 0
    assert len({file.read_text() for file in tmp_path.glob("*/metrics.json")}) == 1


@pytest.mark.parametrize("blend", [None, ["calibration"]])
def test_a_weak_signal_gives_both_classes_and_a_warning(blend, tmp_path):
    shares, said = [], []
    for seed in range(3):
        table = noise(300, seed=seed).assign(person=lambda table: table["bag"] // 3)
        data = TableDataModule(table, features="f*", group="person", folds=3, seed=seed)
        with warnings.catch_warnings(record=True, action="always", category=ModelWarning) as caught:
            lightning_mil.fit(
                data, out := tmp_path / str(seed), ReinforcedMIL(epochs=3), blend=blend
            )
        shares.append(pd.read_csv(out / "predictions.csv")["prediction"].mean())
        said.append(any("not clearly above chance" in str(w.message) for w in caught))
    assert 0.25 < min(shares) <= max(shares) < 0.75
    assert all(said)
    assert json.loads((out / "metrics.json").read_text())["test/chance_macro_f1"] == 0.5
