"""No object or folder remembers an earlier use. These use the public interface alone."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml
from pytorch_lightning.callbacks import EarlyStopping, EMAWeightAveraging

import lightning_mil
from lightning_mil import InputError
from lightning_mil.data import TableDataModule
from lightning_mil.tasks import ReinforcedMIL, SupervisedMIL
from tests.corpora import plain_trainer, point_data, points, posts, trained, write_encoder

pytestmark = pytest.mark.usefixtures("without_reports")


def quick():
    return SupervisedMIL(epochs=2, bottleneck=4, hidden_size=4)


def predicted(model, data):
    return model.predictions(plain_trainer().predict(model, data))


def test_a_misspelt_group_is_still_refused_after_predicting():
    table = points(40).assign(person=lambda table: table["bag"] // 4)
    data = point_data(table, group="persn")
    predicted(trained(quick(), point_data(points(40, seed=1))), data)
    with pytest.raises(InputError, match="no column 'persn'"):
        trained(quick(), data)


def test_a_tested_models_split_stays_its_own():
    def new_data():
        return TableDataModule(points(60), features="f*")

    first = trained(quick(), point_data(points(60), seed=7, folds=3, fold=1))
    plain_trainer().test(first, used := new_data(), verbose=False)
    found, expected = (predicted(trained(quick(), data), data) for data in (used, new_data()))
    pd.testing.assert_frame_equal(found, expected)


def test_no_use_changes_a_datamodules_options(encoder):
    table = posts(40).assign(person=lambda table: table["bag"])
    model = trained(
        quick(), TableDataModule(table, group="person", encoder=encoder, max_texts=5, seed=3)
    )
    before = dict(vars(data := TableDataModule(table)))
    for use in ("predict", "test", "validate"):
        getattr(plain_trainer(), use)(model, data)
    assert [name for name, value in before.items() if vars(data)[name] is not value] == ["trainer"]


@pytest.mark.parametrize("new_model", [quick, lambda: ReinforcedMIL(epochs=2, members=2)])
def test_one_trainer_fits_other_data_afresh(new_model):
    table = points(40, seed=1)
    other = point_data(table.assign(label=1 - table["label"]))
    trainer = plain_trainer(callbacks=EarlyStopping("val/loss", patience=1, min_delta=-10))
    trainer.fit(model := new_model(), point_data(points(40)))
    trainer.fit(model, other)
    pd.testing.assert_frame_equal(
        predicted(model, other), predicted(trained(new_model(), other), other)
    )


TABLE = points(40).assign(text="a remark", site=lambda table: table["bag"] % 3)


@pytest.mark.parametrize(
    ("key", "table", "options", "trainer"),
    [
        ("data.text", TABLE.assign(text="another remark"), {}, {}),
        ("data.subgroup", TABLE, {"subgroup": "site"}, {}),
        ("data.witness", TABLE, {"witness": "witness"}, {}),
        ("data.context", TABLE, {"context": "site"}, {}),
        ("data.columns", TABLE.rename(columns={"label": "y"}), {"label": "y"}, {}),
        ("trainer.callbacks", TABLE, {}, {"callbacks": [EMAWeightAveraging()]}),
    ],
)
def test_a_folder_returns_no_run_of_other_settings(key, table, options, trainer):
    def fit(table, options, trainer):
        data = TableDataModule(table, features="f*", text="text", **options)
        return lightning_mil.fit(data, "run", quick(), trainer=trainer)

    assert fit(TABLE, {}, {}) == fit(TABLE, {}, {})
    with pytest.raises(InputError, match=f"another {key}"):
        fit(table, options, trainer)


def test_a_callbacks_arguments_and_a_changed_column_count_too():
    def fit(table, decay):
        data = TableDataModule(table, features="f*", subgroup="site")
        lightning_mil.fit(
            data, "run", quick(), trainer={"callbacks": EMAWeightAveraging(decay=decay)}
        )

    fit(TABLE, 0.5)
    with pytest.raises(InputError, match=r"another trainer\.callbacks"):
        fit(TABLE, 0.6)
    with pytest.raises(InputError, match=r"another data\.subgroup"):
        fit(TABLE.assign(site=TABLE["bag"] % 2), 0.5)


def test_an_encoder_that_was_replaced_in_its_folder_is_another(tmp_path):
    def fit(seed):
        encoder = write_encoder(tmp_path / "encoder", seed)
        lightning_mil.fit(TableDataModule(posts(20), encoder=encoder), "run", quick())

    fit(0)
    with pytest.raises(InputError, match=r"another data\.encoder weights"):
        fit(1)


def test_the_model_of_another_run_is_not_taken_for_its_own():
    for seed in (0, 1):
        lightning_mil.fit(point_data(TABLE, seed=seed), f"run{seed}", quick())
    shutil.copytree("run1/model", "run0/model", dirs_exist_ok=True)
    with pytest.raises(InputError, match="model holds work with another seed"):
        lightning_mil.fit(point_data(TABLE, seed=0), "run0", quick())


@pytest.fixture
def analyze(short_epochs):
    TABLE.assign(flipped=1 - TABLE["label"]).to_csv("t.csv", index=False)
    return [
        "analyze",
        "--data.path=t.csv",
        "--data.features=f?",
        "--folds=2",
        "--model.epochs=2",
        "--out=d",
    ]


def test_a_study_keeps_no_final_model_of_other_labels(analyze, cli):
    cli(*analyze)
    assert yaml.safe_load(Path("d/study.yaml").read_text())["folds"] == 2
    assert ", seed " not in cli("analyze", "--config=d/study.yaml", "--out=d").err
    shutil.rmtree("d/cells")
    with pytest.raises(InputError, match="model holds work with another data"):
        cli(*analyze, "--data.label=flipped")


def test_a_study_pools_no_folds_of_other_options(analyze, cli, monkeypatch):
    """A second command starts, and is refused, while the first is in its first fold."""
    fit, second = plain_trainer().fit.__func__, []

    def fit_beside_another(*arguments, **options):
        if not second:
            second.append(None)
            with pytest.raises(InputError, match=r"another model\.bag_size"):
                cli(*analyze, "--model.bag_size=3")
            assert not Path("d/cells/default-seed0-fold1.json").exists()
        return fit(*arguments, **options)

    monkeypatch.setattr("pytorch_lightning.Trainer.fit", fit_beside_another)
    cli(*analyze)
    cells = (json.loads(file.read_text()) for file in Path("d/cells").glob("default*.json"))
    assert [cell["identity"]["model.bag_size"] for cell in cells] == [20, 20]


def test_a_blend_given_to_fit_trains_the_callers_model_and_does_not_stay():
    data, model = point_data(TABLE), ReinforcedMIL(epochs=1)
    lightning_mil.fit(data, "run", model, blend=[])
    expected = pd.read_csv("run/predictions.csv")["p_1"]
    pd.testing.assert_series_equal(predicted(model, data)["p_1"], expected)
    again, new = (trained(each, data).state_dict() for each in (model, ReinforcedMIL(epochs=1)))
    torch.testing.assert_close(again, new)
