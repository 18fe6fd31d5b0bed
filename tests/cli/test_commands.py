import json
import shutil

import pandas as pd
import pytest
import yaml

from lightning_mil.cli.main import COMMANDS, main
from tests.corpora import posts


def metrics_of(path):
    return json.loads((path / "metrics.json" if path.is_dir() else path).read_text())


def test_the_run_folder(run):
    metrics = metrics_of(run)
    assert metrics["test/macro_f1"] > 0.9 > metrics["test/majority_macro_f1"]
    assert {"val/macro_f1", "test/f1_cat", "test/auroc", "test/witness_recall"} <= metrics.keys()
    splits = pd.read_csv(run / "splits.csv")
    assert list(splits) == ["bag", "group", "split"]
    assert splits["split"].value_counts().to_dict() == {"train": 106, "val": 12, "test": 12}
    assert json.loads((run / "data.json").read_text())["bags read"] == 130
    assert "train/reward" in pd.read_csv(next(run.glob("logs/main/*/metrics.csv")))


@pytest.mark.parametrize(("command", "split"), [("validate", "val"), ("test", "test")])
def test_scoring_again_gives_the_same(run, cli, tmp_path, command, split):
    before = (run / "config.yaml").read_text()
    printed = cli(command, "--run", run, "--output", tmp_path / "m.json")
    again = metrics_of(tmp_path / "m.json")
    assert again == pytest.approx({name: metrics_of(run)[name] for name in again})
    assert f"{split}/macro_f1" in printed.out
    assert (run / "config.yaml").read_text() == before


@pytest.mark.usefixtures("without_reports")
def test_the_saved_config_repeats_the_run_and_says_only_what_matters(run, cli, tmp_path):
    printed = cli("fit", "--config", run / "config.yaml", "--out", tmp_path)
    assert metrics_of(tmp_path) == metrics_of(run)
    assert all(name in printed.out for name in ("this model", "tfidf", "majority"))
    expected = ("column '", "rows read", "bags read", "epoch", "Fitting the blend", "Testing")
    assert [line for line in printed.err.splitlines() if not any(e in line for e in expected)] == []


def test_a_finished_run_is_never_overwritten(run, cli, refusal, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    again = ["fit", "--config", copy / "config.yaml", "--out", copy]
    written = {file: file.stat().st_mtime_ns for file in copy.rglob("*")}
    assert "already finished" in cli(*again).err
    assert "another model.bag_size" in refusal(*again, "--model.bag_size=4")
    assert "another trainer.max_epochs" in refusal(*again, "--trainer.max_epochs=2")
    assert "another seed" in refusal(*again, "--seed_everything=1")
    assert written == {file: file.stat().st_mtime_ns for file in copy.rglob("*")}


def test_changed_data_is_not_scored_as_the_runs_own(run, refusal):
    assert "is not what" in refusal("test", "--run", run, "--data.seed=5")


def test_the_training_file_named_again_still_means_its_test_split(run, posts_csv, cli, tmp_path):
    moved = shutil.copy(posts_csv, tmp_path / "moved.csv")
    cli("test", "--run", run, "--data.path", moved, "--output", tmp_path / "m.json")
    assert metrics_of(tmp_path / "m.json")["test/log_loss"] == pytest.approx(
        metrics_of(run)["test/log_loss"]
    )
    posts(20, seed=9).replace({"bag": {"u": "v"}}, regex=True).to_csv(
        tmp_path / "new.csv", index=False
    )
    assert "20 bags read" in cli("test", "--run", run, "--data.path", tmp_path / "new.csv").err


TABLE = posts(20)


@pytest.mark.parametrize(
    ("table", "flags", "message"),
    [
        (None, [], "t.csv does not exist"),
        (TABLE, ["--data.label=lable"], "no column 'lable'. Did you mean 'label'?"),
        (TABLE.assign(label=TABLE.index % 2), [], "bag 'u0' has two values of 'label'"),
        (TABLE.assign(label="cat"), [], "a single class"),
        (TABLE, ["--data.group=site"], "Too few groups"),
        (posts(4), [], "the class 'cat' is too rare"),
        (TABLE, ["--data.lable=x"], "Did you mean 'label'"),
        (TABLE, ["--model.bagsize=3"], "Did you mean 'bag_size'"),
        (TABLE, ["--trainer.max_epohcs=3"], "Did you mean '--trainer.max_epochs'"),
        (TABLE, ["--model.pooling=attention"], "Did you mean 'Attention'"),
        (TABLE, ["--model.bag_size=0"], "bag_size must be above 0"),
        (TABLE, ["--model.bag_size=many"], 'Error: Parser key "bag_size"'),
        (TABLE, ["--config=toxik5"], "Did you mean 'toxic5'"),
        (TABLE, ["--trainer.gradient_clip_val=1"], "--model.max_grad_norm"),
    ],
)
def test_bad_input_is_refused_in_one_line_before_embedding(
    table, flags, message, refusal, tmp_path
):
    if table is not None:
        table.to_csv(tmp_path / "t.csv", index=False)
    no_encoder = ["--data.encoder", tmp_path]
    line = refusal(
        "fit", "--data.path", tmp_path / "t.csv", *no_encoder, *flags, "--out", tmp_path / "run"
    )
    assert message in line
    assert not (tmp_path / "run").exists()


def test_a_misspelt_encoder_gets_the_nearest_names(posts_csv, refusal, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    name = "--data.encoder=sentence-transformers/all-MiniLM-L6"
    line = refusal("fit", "--data.path", posts_csv, name, "--out", tmp_path)
    assert "Did you mean 'sentence-transformers/all-MiniLM-L6-v2'" in line


def test_fewer_bags_than_one_batch_train(encoder, cli, tmp_path):
    posts(6).to_csv(tmp_path / "t.csv", index=False)
    cli("fit", "--data.path=t.csv", "--data.encoder", encoder, "--model.epochs=3", "--out=r")
    assert 0 <= metrics_of(tmp_path / "r")["test/macro_f1"] <= 1


def test_regression_on_texts(encoder, cli, tmp_path):
    table = posts(80)
    table.assign(label=table["label"].map({"cat": "1,5", "dog": "4"})).to_csv(tmp_path / "t.csv")
    data = [
        "--data.path",
        tmp_path / "t.csv",
        "--data.encoder",
        encoder,
        "--data.target=regression",
    ]
    cli("fit", *data, "--model.epochs=3", "--out", tmp_path / "r")
    metrics = metrics_of(tmp_path / "r")
    assert (
        min(metrics["test/r2"], metrics["test/tfidf_r2"]) > 0.8 > 0 >= metrics["test/majority_r2"]
    )
    cli("explain", "--run", tmp_path / "r", "--out", tmp_path)
    sums = pd.read_csv(tmp_path / "evidence.csv").groupby("bag", sort=False)["score"].sum()
    assert sums.tolist() == pytest.approx(
        pd.read_csv(tmp_path / "predictions.csv")["prediction"].tolist()
    )


def test_shards_of_embed_make_up_the_whole(posts_arguments, posts_csv, cli, tmp_path):
    arguments = ["embed", *posts_arguments, "--data.cache_dir", tmp_path]
    lines = [cli(*arguments, f"--shard={s}").err.splitlines()[-1] for s in ("0/2", "1/2", "0/1")]
    counts = [int(line.split()[1]) for line in lines]
    assert (sum(counts), counts[2]) == (pd.read_csv(posts_csv)["text"].nunique(), 0)


@pytest.mark.usefixtures("without_reports", "short_epochs")
def test_other_loggers_work_by_config(points_arguments, cli, tmp_path):
    logger = ["--trainer.logger=TensorBoardLogger", f"--trainer.logger.save_dir={tmp_path}/board"]
    cli("fit", *points_arguments, *logger, "--trainer.max_epochs=1", "--out", tmp_path / "run")
    assert list((tmp_path / "board").rglob("events.*"))


@pytest.mark.parametrize("command", COMMANDS)
def test_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help-all"])
    assert f"lightning-mil {command}" in capsys.readouterr().out


def test_print_config(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["fit", "--config", "paper/toxic10", "--print_config"])
    data = yaml.safe_load(capsys.readouterr().out)["data"]["init_args"]
    assert (data["witnesses"], data["token_pooling"]) == (10, "last")
