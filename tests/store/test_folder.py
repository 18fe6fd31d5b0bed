import json
import shutil

import numpy as np
import pandas as pd
import pytest

import lightning_mil
from lightning_mil import InputError
from lightning_mil.nn import Pooling
from lightning_mil.tasks import SupervisedMIL
from tests.corpora import point_data, points


@pytest.fixture
def copy(run, tmp_path):
    return shutil.copytree(run / "model", tmp_path / "elsewhere")


def edit_manifest(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


def test_a_model_moves_between_machines_with_and_without_bf16(run, posts_csv, monkeypatch):
    bags = pd.read_csv(posts_csv).groupby("bag")["text"].agg(list)[:20]
    found = []
    for has_bf16 in (False, True):
        monkeypatch.setattr(
            "lightning_mil.text.encoders.loading.has_fast_bf16", lambda _, h=has_bf16: h
        )
        found.append(lightning_mil.load(run).predict_proba(bags))
    assert 0 < np.abs(found[0] - found[1]).max() < 0.1


def test_a_copy_predicts_for_unlabelled_bags_as_the_run_did(run, copy, posts_csv, cli, tmp_path):
    expected = pd.read_csv(run / "predictions.csv")
    table = pd.read_csv(posts_csv).query("bag in @expected.bag")[["bag", "text"]]
    table.to_csv(tmp_path / "new.csv", index=False)
    edit_manifest(
        copy, lambda manifest: manifest["model"]["schema"]["encoder"].update(name="/no/such/folder")
    )
    cli(
        "predict",
        "--run",
        copy,
        "--data.path",
        tmp_path / "new.csv",
        "--output",
        tmp_path / "p.csv",
    )
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "p.csv"), expected, atol=1e-4)
    assert list(expected) == ["bag", "prediction", "p_cat", "p_dog", "n_texts"]

    model, bags = lightning_mil.load(copy), table.groupby("bag", sort=False)["text"].agg(list)
    assert model.predict(bags) == expected["prediction"].tolist()
    np.testing.assert_allclose(model.predict_proba(bags), expected[["p_cat", "p_dog"]], atol=1e-4)
    assert model.predict([]) == []
    with pytest.raises(InputError, match="must be a list"):
        model.predict(["a text"])


def test_the_folder_holds_no_pickle_and_has_a_card(copy):
    assert {file.suffix for file in copy.rglob("*.*")} == {".json", ".safetensors", ".md"}
    card = (copy / "README.md").read_text()
    assert all(part in card for part in ("rows read", "test/macro_f1", "Limits", "train"))


@pytest.mark.parametrize(
    "name", ["manifest.json", "weights.safetensors", "vocabulary.json", "encoder/model.safetensors"]
)
def test_damage_is_refused(copy, name):
    (copy / name).write_bytes((copy / name).read_bytes()[:-9])
    with pytest.raises(InputError, match=f"damaged: {name}"):
        lightning_mil.load(copy)


def test_pickled_weights_are_refused(copy):
    (copy / "encoder/model.safetensors").rename(copy / "encoder/pytorch_model.bin")
    edit_manifest(copy, lambda manifest: manifest["files"].pop("encoder/model.safetensors"))
    with pytest.raises(InputError, match="does not belong"):
        lightning_mil.load(copy)


def test_training_bags_are_never_scored(run, copy, posts_csv, refusal, capsys):
    metrics = json.loads((run / "metrics.json").read_text())
    scores = lightning_mil.load(copy).test(posts_csv)
    assert scores["test/log_loss"] == pytest.approx(metrics["test/log_loss"])
    pd.read_csv(posts_csv).iloc[:-1].to_csv("other.csv", index=False)
    capsys.readouterr()
    assert "trained on 118 of these 130" in refusal("test", "--run", copy, "--data.path=other.csv")


def test_predictions_never_replace_the_data(copy, refusal):
    same = ["--data.path=new.csv", "--output=./new.csv"]
    assert "would overwrite" in refusal("predict", "--run", copy, *same)


def test_a_newer_format_is_refused(copy):
    edit_manifest(copy, lambda manifest: manifest.update(format_version=9))
    with pytest.raises(InputError, match="newer format"):
        lightning_mil.load(copy)


@pytest.mark.parametrize("part", ["task", "pooling"])
def test_a_manifest_cannot_name_code(copy, tmp_path, refusal, part):
    call = {"class_path": "os.mkdir", "init_args": {"path": str(tmp_path / "ran")}}
    if part == "task":
        edit_manifest(copy, lambda manifest: manifest.update(task=call))
    else:
        edit_manifest(copy, lambda manifest: manifest["task"]["init_args"].update(pooling=call))
    said = refusal("predict", "--run", copy, "--data.path", "x.csv", "--model.bag_size=2")
    assert ("damaged" if part == "task" else "not lightning_mil's own") in said
    assert not (tmp_path / "ran").exists()


class ScaledSum(Pooling):
    def __init__(self, scale=1.0):
        super().__init__()
        self.scale = scale

    def forward(self, instances, mask):
        return self.scale * (instances * mask[..., None]).sum(-2)


def test_a_users_pooling_loads_once_it_is_allowed(tmp_path):
    model = SupervisedMIL(pooling=ScaledSum(0.1), epochs=15)
    lightning_mil.fit(point_data(points(100)), tmp_path, model)
    with pytest.raises(InputError, match="ScaledSum"):
        lightning_mil.load(tmp_path)
    bags = points(2, seed=1).filter(like="f").to_numpy().reshape(2, 12, 8)
    assert lightning_mil.load(tmp_path, allow=[ScaledSum]).predict(bags) == ["0", "1"]
