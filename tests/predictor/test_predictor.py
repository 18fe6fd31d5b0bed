"""One ``Predictor``, wherever the model was trained and in whatever form its bags come."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import lightning_mil
from lightning_mil import InputError, tasks
from lightning_mil.data import TableDataModule
from tests.corpora import plain_trainer, point_data, points, posts, trained

NEW = posts(6, seed=3)[["bag", "text"]]
LISTS = NEW.groupby("bag", sort=False)["text"].agg(list)


@pytest.fixture(scope="module")
def own_fit(tmp_path_factory, posts_csv, encoder):
    """The options of the fixture ``run``, in a stock Trainer."""
    folder = tmp_path_factory.mktemp("trainer")
    data = TableDataModule(
        pd.read_csv(posts_csv), encoder=encoder, cache_dir=folder, witness="witness", seed=0
    )
    trainer = plain_trainer(enable_checkpointing=True, default_root_dir=folder)
    trainer.fit(task := tasks.ReinforcedMIL(bag_size=3, epochs=6), data)
    return task, data, Path(trainer.checkpoint_callback.best_model_path)


@pytest.fixture(scope="module")
def stored(run):
    return lightning_mil.load(run)


def scores_of(run):
    metrics = json.loads((run / "metrics.json").read_text())
    return {name: value for name, value in metrics.items() if name.startswith("test/")}


def test_a_stock_trainers_model_has_the_figures_of_fit(own_fit, run):
    task, data, checkpoint = own_fit
    assert task.predictor().test(data) == pytest.approx(scores_of(run), abs=1e-5)
    from_checkpoint = lightning_mil.load(checkpoint).test(data.path, witness="witness")
    assert from_checkpoint == pytest.approx(scores_of(run), abs=1e-5)


def test_the_trainers_own_test_gives_intervals(own_fit, run):
    (scores,), expected = plain_trainer().test(*own_fit[:2]), scores_of(run)
    for name in ("test/macro_f1_low", "test/macro_f1_high", "test/auroc_low"):
        assert scores[name] == pytest.approx(expected[name], abs=1e-5)


def test_it_saves_and_the_commands_take_its_folder_and_its_checkpoint(own_fit, stored, cli):
    own_fit[0].predictor().save("saved")
    NEW.to_csv("new.csv", index=False)
    for model in ("saved", own_fit[2]):
        cli("explain", "--run", model, "--data.path=new.csv", "--out=explained")
        found = pd.read_csv("explained/predictions.csv")
        pd.testing.assert_frame_equal(found, stored.predictions(NEW), atol=1e-4, check_dtype=False)


def test_saving_replaces_only_an_earlier_model(stored, run):
    stored.save("saved")
    lightning_mil.load("saved").save("saved")
    assert lightning_mil.load("saved").predict(NEW) == stored.predict(NEW)
    Path("saved/notes.txt").write_text("mine")
    for folder in ("saved", "saved/notes.txt", run / "model", run):
        with pytest.raises(InputError, match="would be lost"):
            stored.save(folder)


@pytest.mark.parametrize(
    "ids", [[7, 3, 11, 5, 2, 9], [7.0, 3.0, 11.0, 5.0, 2.0, 9.0], [*"fbeadc"]], ids=str
)
@pytest.mark.parametrize(
    "form", ["table", "renamed", "indexed", "shuffled index", "lists", "texts", "dict"]
)
def test_results_keep_the_users_ids(form, ids, stored):
    table = NEW.assign(bag=NEW["bag"].map(dict(zip(LISTS.index, ids, strict=True))))
    bags, columns = {
        "table": (table, {}),
        "renamed": (table.set_axis(["user", "post"], axis=1), {"bag": "user", "text": "post"}),
        "indexed": (table.set_index("bag"), {}),
        "shuffled index": (table.set_axis(table.index[::-1]), {}),
        "lists": (LISTS.set_axis(ids), {}),
        "texts": (table.set_index("bag")["text"], {}),
        "dict": (dict(zip(ids, LISTS, strict=True)), {}),
    }[form]
    predictions = stored.predictions(bags, **columns)
    assert predictions["bag"].tolist() == ids
    np.testing.assert_allclose(
        predictions["p_dog"], stored.predict_proba([*LISTS])[:, 1], atol=1e-3
    )
    evidence = stored.explain(bags, **columns)
    assert len(evidence.merge(table, on=["bag", "text"])) == len(table)


@pytest.mark.parametrize(
    ("bags", "options", "said"),
    [
        (NEW, {"txet": "post"}, "Did you mean 'text'"),
        (NEW, {"max_length": 5}, "already trained"),
        (LISTS, {"bag": "user"}, "these bags are lists"),
        (TableDataModule(NEW), {"bag": "user"}, "to the DataModule"),
        (TableDataModule(NEW, encoder="another"), {}, "reads the features of"),
    ],
)
def test_an_option_without_effect_is_refused(bags, options, said, stored):
    with pytest.raises(InputError, match=said):
        stored.predictions(bags, **options)


def test_load_takes_only_the_options_that_still_matter(run):
    assert lightning_mil.load(run, bag_size=1).explain(NEW)["selected"].sum() == len(LISTS)
    with pytest.raises(InputError, match="already trained"):
        lightning_mil.load(run, epochs=1)


@pytest.mark.parametrize("content", [b"", b"no checkpoint", None])
def test_another_file_is_no_checkpoint(content, own_fit):
    Path("x.ckpt").write_bytes(own_fit[2].read_bytes()[:-99] if content is None else content)
    with pytest.raises(InputError, match="no whole checkpoint"):
        lightning_mil.load("x.ckpt")


@pytest.mark.usefixtures("short_epochs")
@pytest.mark.parametrize("kind", ["SupervisedMIL", "MeanMLP", "PaperRLMIL", "InstanceTransfer"])
def test_each_tasks_checkpoint_opens(kind):
    trainer, data = plain_trainer(enable_checkpointing=True, max_epochs=1), point_data(points(40))
    trainer.fit(task := getattr(tasks, kind)(), data)
    expected = task.predictions(trainer.predict(task, point_data(new := points(5, seed=1))))
    found = lightning_mil.load(trainer.checkpoint_callback.best_model_path).predictions(new)
    np.testing.assert_allclose(found["p_1"], expected["p_1"], atol=1e-6)


@pytest.mark.usefixtures("short_epochs", "without_reports")
def test_fit_leaves_the_model_trained_also_on_a_finished_folder():
    first, second = (tasks.ReinforcedMIL(epochs=1) for _ in range(2))
    for model in (first, second):
        lightning_mil.fit(point_data(points(40)), "run", model)
    tables = (model.predictor().predictions(points(5, seed=1)) for model in (first, second))
    pd.testing.assert_frame_equal(*tables)


@pytest.mark.usefixtures("short_epochs")
def test_a_predictor_does_not_change_as_its_task_trains_on():
    task = trained(tasks.SupervisedMIL(), data := point_data(points(40)), max_epochs=1)
    predictor, new = task.predictor(), points(5, seed=1)
    before = predictor.predict_proba(new)
    task.has_loaded_weights = True
    trained(task, data, max_epochs=2)
    assert (predictor.predict_proba(new) == before).all()
    assert (task.predictor().predict_proba(new) != before).all()


def test_using_a_model_imports_nothing_of_training(run):
    NEW.to_csv("new.csv", index=False)
    script = f"""
import sys, lightning_mil
from lightning_mil.cli.main import main
model = lightning_mil.load({str(run)!r})
model.predict([["w1"]]), model.explain("new.csv"), model.test()
assert main(["predict", "--run", {str(run)!r}, "--data.path=new.csv", "--data.cache_dir=c"]) == 0
print(*sys.modules)"""
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "lightning_mil.predictor.predictor" in imported
    heavy = {"sqlalchemy", "statsmodels", "matplotlib", "optuna", "pytorch_lightning"}
    assert not heavy & {*imported}
