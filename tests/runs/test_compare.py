import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import lightning_mil
from lightning_mil import InputError, nn
from lightning_mil.data import BagDataModule, TableDataModule
from lightning_mil.recipes.recipe import Recipe
from lightning_mil.runs.methods import NAMED, method_recipe
from lightning_mil.runs.summary import summarise
from lightning_mil.tasks import ReinforcedMIL, SupervisedMIL
from tests.corpora import points, posts

pytestmark = pytest.mark.filterwarnings("ignore::lightning_mil.ModelWarning")
BRIEFLY = {"limit_train_batches": 2}


def figures(folder):
    return pd.read_csv(f"{folder}/results.csv").drop(columns="seconds")


def test_a_comparison_shares_splits_and_reruns_only_what_is_missing(
    posts_arguments, cli, refusal, tmp_path
):
    (tmp_path / "mine.yaml").write_text(
        "include: methods/full\nmodel:\n  init_args:\n    pooling: Max"
    )
    methods = f"--methods=majority,tfidf,rl,{tmp_path}/mine.yaml"
    arguments = ["compare", *posts_arguments, "--model.epochs=2", methods, "--folds=2", "--seeds=2"]
    arguments += ["--trainer.limit_train_batches=3", "--out", tmp_path]
    assert "gain_low" in cli(*arguments).out
    results = pd.read_csv(tmp_path / "results.csv")
    assert list(results)[:5] == ["method", "seed", "fold", "macro_f1", "seconds"]
    assert len(results) == 16
    assert results.groupby("method")["macro_f1"].mean()[["majority", "tfidf"]].round(
        1
    ).tolist() == [0.3, 1]
    tested = {
        f.stem: json.loads(f.read_text())["tests"][0]["groups"]
        for f in tmp_path.glob("cells/*.json")
    }
    assert tested["rl-seed1-fold0"] == tested["tfidf-seed1-fold0"] != tested["rl-seed0-fold0"]
    assert len(set(tested["rl-seed0-fold0"]) ^ set(tested["rl-seed0-fold1"])) == 130

    (tmp_path / "cells/rl-seed1-fold1.json").unlink()
    assert cli(*arguments).err.count(", seed ") == 1
    again = pd.read_csv(tmp_path / "results.csv")
    pd.testing.assert_frame_equal(again.drop(columns="seconds"), results.drop(columns="seconds"))
    assert "Did you mean 'tfidf'" in refusal(*arguments, "--methods=tf-idf")


def test_a_rerun_with_other_settings_is_refused(points_arguments, cli, tmp_path):
    arguments = [
        "compare",
        *points_arguments,
        "--methods=mil",
        "--model.epochs=1",
        "--out",
        tmp_path,
    ]
    cli(*arguments)
    with pytest.raises(ValueError, match=r"another model\.bag_size"):
        cli(*arguments, "--model.bag_size=2")
    (cell,) = tmp_path.glob("cells/*.json")
    cell.write_text(json.dumps(json.loads(cell.read_text()) | {"format_version": 9}))
    with pytest.raises(ValueError, match="newer format 9"):
        cli(*arguments)


def test_jobs_do_each_cell_once(points_arguments, cli, tmp_path):
    arguments = [
        "compare",
        *points_arguments,
        "--methods=majority,mil",
        "--model.epochs=1",
        "--seeds=2",
    ]
    cli(*arguments, "--jobs=2", "--out", tmp_path / "two")
    cli(*arguments, "--out", tmp_path / "one")
    two, one = (pd.read_csv(tmp_path / name / "results.csv") for name in ("two", "one"))
    pd.testing.assert_frame_equal(two.drop(columns="seconds"), one.drop(columns="seconds"))


@pytest.mark.parametrize("method", ["default", *NAMED])
def test_a_method_keeps_its_own_defaults_and_takes_the_users_settings(method):
    recipe, _ = method_recipe(
        method, Recipe(TableDataModule("x.csv"), ReinforcedMIL()), {"epochs": 7}
    )
    assert recipe.data.path == "x.csv"
    assert recipe.model.epochs == (20 if method in ("default", "linear") else 7)
    assert recipe.model.learning_rate == type(recipe.model)().learning_rate
    assert ("words" in recipe.model.blend_parts) == (
        method in ("default", "fast", "linear", "rl-finetune", "skim", "static")
    )


def test_the_command_and_the_function_go_on_from_each_other(cli):
    (table := points(60)).to_parquet("t.parquet")
    command = ["compare", "--data.path=t.parquet", "--data.features=f*", "--methods=majority,mil"]
    command += ["--folds=2", "--seed_everything=3", "--model.epochs=2", "--model.pooling=Max"]
    command += ["--trainer.limit_train_batches=2"]

    def compare(out, seeds):
        data, options = TableDataModule(table, features="f*", seed=3), {"pooling": nn.Max()}
        given = {"model_options": options | {"epochs": 2}, "trainer": BRIEFLY}
        return lightning_mil.compare(data, out, ["majority", "mil"], folds=2, seeds=seeds, **given)

    compare("a", 1)
    assert "PL_GLOBAL_SEED" not in os.environ
    assert cli(*command, "--seeds=2", "--out=a").err.count(", seed 4") == 4
    cli(*command, "--out=b")
    summary = compare("b", 2)
    pd.testing.assert_frame_equal(figures("a"), figures("b"))
    pd.testing.assert_frame_equal(summary, pd.read_csv("b/summary.csv"))
    assert summary["runs"].tolist() == [4, 4]


def test_models_and_yamls_are_compared_on_a_dataframe_that_is_read_once(encoder, monkeypatch):
    reads, read = [], TableDataModule.read
    monkeypatch.setattr(TableDataModule, "read", lambda data: reads.append(1) or read(data))
    Path("cut.yaml").write_text("{include: methods/full, data: {init_args: {max_length: 3}}}")
    model, data = (
        SupervisedMIL(selection="all", epochs=2),
        TableDataModule(posts(40), encoder=encoder),
    )
    methods = {"mine": model, "full": "full", "cut": Path("cut.yaml")}
    lightning_mil.compare(data, "d", methods, folds=2, model_options={"epochs": 2}, trainer=BRIEFLY)
    by_method = pd.read_csv("d/predictions.csv").groupby("method")["p_cat"].agg(list)
    assert by_method["mine"] == by_method["full"] != by_method["cut"]
    assert (len(reads), model.is_built, data.folds) == (1, False, 1)


def test_a_datamodule_of_ones_own_is_compared():
    class Points(BagDataModule):
        def __init__(self, frame):
            super().__init__(batch_size=8)
            self.frame = frame

        def read(self):
            return TableDataModule(self.frame, features="f*").read()

    methods = ["mil", SupervisedMIL()]
    summary = lightning_mil.compare(Points(points(40)), "d", methods, trainer={"max_steps": 2})
    assert set(summary["method"]) == {"mil", "SupervisedMIL"}


@pytest.mark.parametrize(
    ("methods", "options", "said"),
    [
        ([SupervisedMIL(), SupervisedMIL(epochs=1)], {}, "same name"),
        ([SupervisedMIL], {}, "a model object"),
        ({"tfidf": SupervisedMIL()}, {}, "a baseline keeps its name"),
        ({"words": "tfidf"}, {}, "a baseline keeps its name"),
        ([], {}, "methods must be above 0"),
        ("mil", {"model_options": {"epohcs": 2}}, "epohcs has no effect"),
        ("skim", {"model_options": {"bag_size": 3}}, "bag_size has no effect"),
        ([SupervisedMIL()], {"model_options": {"epochs": 2}}, "epochs has no effect"),
        ("rl", {"blend": ["features"]}, "blend has no effect"),
        ("mil", {"trainer": {"max_epohcs": 2}}, "trainer.max_epochs"),
    ],
)
def test_a_mistake_in_python_is_refused_before_any_work(methods, options, said):
    with pytest.raises(InputError, match=said):
        lightning_mil.compare(TableDataModule(points(20), features="f*"), "d", methods, **options)
    assert not Path("d").exists()


def test_the_summary_chooses_on_validation_and_resamples_groups():
    truth = np.arange(40) % 2

    def cell(method, seed, n_wrong, val, groups):
        predicted = np.where(np.arange(40) < n_wrong, 1 - truth, truth)
        row = {"method": method, "seed": seed, "fold": 0, "macro_f1": 1 - n_wrong / 40}
        tested = {
            "groups": groups,
            "targets": truth,
            "predicted": [predicted],
            "target": {"labels": "ab"},
        }
        return {"row": row | {"val_macro_f1": val}} | tested

    def ours(groups):
        cells = [cell("rl", 0, 0, 0.1, groups), cell("rl", 1, 4, 0.9, groups)]
        cells += [
            cell(m, s, n, 0.5, groups) for m, n in (("tfidf", 10), ("majority", 20)) for s in (0, 1)
        ]
        return summarise(cells).iloc[0]

    apart, together = ours([*range(40)]), ours([n // 10 for n in range(40)])
    assert apart[["method", "against", "best_validation", "worst_seed"]].tolist() == [
        "rl",
        "tfidf",
        0.9,
        0.9,
    ]
    assert apart["gain"] == pytest.approx(0.2)
    assert (
        together["gain_low"] < apart["gain_low"] < 0.2 < apart["gain_high"] < together["gain_high"]
    )
