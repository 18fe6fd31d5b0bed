"""The default model without its network."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pytorch_lightning.callbacks import EarlyStopping, EMAWeightAveraging

import lightning_mil
from lightning_mil import InputError
from lightning_mil.data import TableDataModule
from lightning_mil.tasks import FineTunedMIL, ReinforcedMIL
from tests.corpora import plain_trainer, point_data, points, posts, streams, trained
from tests.processes import on_two_ranks, run_command

NEW = posts(8, seed=4)[["bag", "text"]]


def test_it_fits_explains_and_exports_without_an_epoch(posts_arguments, cli):
    printed = cli("fit", *posts_arguments, "--config=methods/linear", "--out=run")
    assert "epoch" not in printed.err
    model = lightning_mil.load("run")
    assert model.model.only.network is None
    assert model.test()["test/macro_f1"] > 0.9
    evidence, probabilities = model.explain(NEW), model.predict_proba(NEW)
    sums = evidence.groupby("bag", sort=False)[["score_cat", "score_dog"]].sum().to_numpy()
    np.testing.assert_allclose(np.diff(sums), np.diff(np.log(probabilities)), atol=1e-6)
    model.export("export")
    exported = runpy.run_path("export/example.py")["Model"](Path("export"))
    bags = NEW.groupby("bag", sort=False)["text"].agg(list)
    np.testing.assert_allclose([*map(exported.predict, bags)], probabilities, atol=0.01)


def test_its_ridges_are_those_of_the_default(short_epochs):
    alone, default = (
        trained(task, point_data(points(60))).model.only.blend.parts["kernel"]
        for task in (ReinforcedMIL(members=0), ReinforcedMIL(epochs=1))
    )
    np.testing.assert_allclose(alone.weights, default.weights)


def test_a_stock_trainer_with_its_callbacks_takes_it():
    callbacks = [EarlyStopping("val/score"), EMAWeightAveraging()]
    trainer = plain_trainer(callbacks=callbacks, enable_checkpointing=True, num_sanity_val_steps=2)
    data = point_data(points(100), target="regression")
    trainer.fit(task := ReinforcedMIL(members=0, interval=0.9), data)
    assert (trainer.global_step, [*task.parameters()], trainer.num_sanity_val_steps) == (0, [], 2)
    loaded = ReinforcedMIL.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    assert plain_trainer().test(loaded, data)[0]["test/r2"] > 0.2
    assert {"low", "high"} <= {*loaded.predictor().predictions(points(4, seed=1))}


def test_two_ranks_give_the_same_model(points_arguments, cli, without_reports):
    arguments = ["fit", *points_arguments, "--config=methods/linear"]
    devices = ["--trainer.devices=2", "--trainer.accelerator=cpu", "--trainer.strategy=ddp"]
    on_two_ranks(run_command, [*arguments, *devices, f"--out={Path.cwd()}/two"])
    cli(*arguments, "--out=one")
    pd.testing.assert_frame_equal(*map(pd.read_csv, ("one/predictions.csv", "two/predictions.csv")))


def test_it_alerts(encoder):
    data = TableDataModule(streams(80), encoder=encoder)
    model = trained(ReinforcedMIL(members=0, alert={"label": "rude"}), data).predictor()
    new = streams(30, seed=1)
    alerts = model.monitor(new.drop(columns="label")).set_index("bag")["alert"]
    truth = new.groupby("bag")["label"].first() == "rude"
    assert (alerts[truth.index] == truth).mean() > 0.85


def test_a_study_and_a_search_take_it(people_arguments, points_arguments, cli):
    data = [each for each in people_arguments if each.startswith("--data")]
    cli("analyze", *data, "--config=methods/linear", "--folds=2", "--out=study")
    assert not lightning_mil.load("study").model.has_network
    Path("space.yaml").write_text("blend: [[features], [features, calibration]]")
    search = ["--space=space.yaml", "--trials=2", "--out=search"]
    cli("tune", *points_arguments, "--config=methods/linear", *search)
    assert pd.read_csv("search/trials.csv")["state"].tolist() == ["COMPLETE"] * 2


@pytest.mark.parametrize("option", [{"epochs": 3}, {"bag_size": 3}, {"dropout": 0.1}])
def test_an_option_of_the_network_is_refused(option):
    with pytest.raises(InputError, match=f"model.{next(iter(option))} has no effect"):
        trained(ReinforcedMIL(members=0, **option), point_data(points(40)))


def test_a_model_needs_a_part():
    with pytest.raises(InputError, match="needs a part"):
        ReinforcedMIL(members=0, blend=["calibration"])
    with pytest.raises(InputError, match="needs a network"):
        FineTunedMIL(members=0)
