"""No command loses a file of the user's, and what is damaged is healed or named."""

import json
import os
import shutil
from pathlib import Path

import pandas as pd
import pytest

from tests.processes import finish, start, wait_for

pytestmark = pytest.mark.usefixtures("without_reports")


@pytest.fixture(autouse=True)
def _at_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))


def contents():
    return {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}


@pytest.mark.parametrize(
    ("data", "arguments"),
    [
        ("d/splits.csv", ["fit", "--out=d"]),
        ("d/model/posts.csv", ["fit", "--out=~/d"]),
        ("d/results.csv", ["compare", "--out=d"]),
        ("d/trials.csv", ["tune", "--out=d"]),
        ("t.csv", ["tune", "--out=d", "--storage=~/t.csv"]),
        ("d/evidence.csv", ["explain", "--out=d"]),
        ("d/coverage.csv", ["sentences", "--out=d"]),
        ("predictions.csv", ["predict"]),
        ("t.csv", ["predict", "--output=~/t.csv"]),
        ("t.csv", ["predict", "--output=link.csv"]),
        ("t.csv", ["test", "--output=d/../t.csv"]),
    ],
)
def test_an_input_is_never_replaced(data, arguments, posts_csv, run, refusal):
    Path("d/model").mkdir(parents=True)
    os.link(shutil.copy(posts_csv, data), "link.csv")
    before, needs_run = contents(), arguments[0] not in ("fit", "compare", "tune")
    line = refusal(
        *arguments, f"--data.path=~/{data}", *[f"--run={run}"] * needs_run, "--data.label=label"
    )
    assert "would overwrite the input" in line
    assert contents() == before


def test_a_runs_own_parts_and_data_are_inputs(run, posts_csv, refusal):
    shutil.copy(posts_csv, "new.csv")
    for output in (run / "model/manifest.json", run / "metrics.json", posts_csv):
        assert "would overwrite" in refusal(
            "predict", "--run", run, "--data.path=new.csv", "--output", output
        )


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("fit", "config.yaml"),
        ("fit", "report.html"),
        ("fit", "run.json"),
        ("fit", "model/mine.pt"),
        ("explain", "predictions.csv"),
        ("compare", "results.csv"),
        ("tune", "best.yaml"),
    ],
)
def test_a_users_own_file_is_never_replaced(command, name, posts_arguments, run, refusal):
    Path("d", name).parent.mkdir(parents=True)
    Path("d", name).write_text("mine")
    before = contents()
    line = refusal(
        command, *([f"--run={run}"] if command == "explain" else posts_arguments), "--out=d"
    )
    assert name.partition("/")[0] in line
    assert contents() == before


def test_our_own_results_are_replaced(run, posts_arguments, cli, refusal):
    for _ in range(2):
        cli("explain", "--run", run, "--out=d")
        cli("predict", "--run", run)
        cli("predict", "--run", run, "--output=~/d/p.csv")
    Path("d/config.yaml").write_text("mine")
    assert "overwrite: config.yaml." in refusal("fit", *posts_arguments, "--out=d")
    Path("predictions.csv").write_text("id,guess\n")
    assert "not a file of ours" in refusal("predict", "--run", run)


@pytest.mark.usefixtures("short_epochs")
def test_a_tilde_is_the_home_in_every_path(posts_csv, encoder, cli):
    shutil.copytree(encoder, "encoder")
    pd.read_csv(posts_csv).drop(columns="label").to_csv("part-1.csv", index=False)
    pd.read_csv(posts_csv)[["bag", "label"]].to_csv("labels.csv", index=False)
    Path("mine.yaml").write_text("include: methods/rl-finetune\ntrainer: {max_epochs: 1}")
    flags = ["--data.path=~/part-*.csv", "--data.labels=~/labels.csv", "--data.cache_dir=~/cache"]
    flags += ["--data.encoder=~/encoder", "--config=~/mine.yaml", "--model.encoder=~/encoder"]
    cli("fit", *flags, "--out=~/run")
    os.chdir("cache")
    cli("test", "--run=~/run", "--output=~/scores.json")
    assert Path.home().joinpath("scores.json").exists()
    assert not list(Path.home().rglob("~"))


@pytest.mark.usefixtures("short_epochs")
def test_one_fit_at_a_time_and_a_kill_leaves_no_lock(points_arguments, cli, refusal):
    out = f"--out={Path.cwd()}/run"
    slow = start(
        "fit",
        *points_arguments,
        "--config=methods/rl-paper",
        "--model.pretrain_epochs=1",
        "--model.epochs=9999",
        "--model.patience=9999",
        out,
    )
    wait_for(Path("run/checkpoints/main-last.ckpt").exists)
    assert "another seed" in refusal("fit", *points_arguments, "--seed_everything=1", out)
    assert "Another command is writing" in refusal("fit", "--config=run/config.yaml", out)
    slow.kill()
    finish(slow)
    shutil.rmtree("run/checkpoints")
    cli("fit", *points_arguments, "--model.epochs=1", out)


@pytest.mark.parametrize(
    "names",
    [
        ["metrics.json"],
        ["model/weights.safetensors"],
        ["model/manifest.json", "checkpoints/main-best.ckpt"],
    ],
)
def test_a_damaged_run_is_healed(names, run, cli):
    shutil.copytree(run, "run")
    for name in names:
        os.truncate(f"run/{name}", 100)
    printed = cli("fit", "--config=run/config.yaml", "--out=run").err
    assert all(Path(name).name in printed for name in names)
    assert "already finished" not in printed
    for name in ("metrics.json", "model/manifest.json"):
        assert Path("run", name).read_bytes() == (run / name).read_bytes()


def test_a_damaged_identity_is_named(run, refusal):
    shutil.copytree(run, "run")
    os.truncate("run/run.json", 50)
    for arguments in (["fit", "--config=run/config.yaml", "--out=run"], ["test", "--run=run"]):
        assert "run/run.json is missing or damaged" in refusal(*arguments)


def test_a_damaged_cell_is_run_again(posts_arguments, cli):
    arguments = ["compare", *posts_arguments, "--methods=majority,tfidf", "--out=d"]
    cli(*arguments)
    os.truncate("d/cells/tfidf-seed0-fold0.json", 30)
    assert "tfidf-seed0-fold0.json is damaged" in cli(*arguments).err
    assert len(pd.read_csv("d/results.csv")) == 2


@pytest.mark.usefixtures("short_epochs")
def test_a_torn_journal_is_mended_and_no_other_file_is_taken_for_one(
    points_arguments, cli, refusal
):
    arguments = ["tune", *points_arguments, "--config=methods/rl", "--model.epochs=1", "--out=d"]
    cli(*arguments, "--trials=1")
    with Path("d/study.journal").open("a") as journal:
        journal.write('{"op_code":4,"wor')
    assert "torn line" in cli(*arguments, "--trials=2").err
    assert pd.read_csv("d/trials.csv")["state"].tolist() == ["COMPLETE"] * 2
    Path("notes.json").write_text(json.dumps({"a": 1}))
    assert "not the journal" in refusal(*arguments, "--storage=notes.json")


@pytest.mark.parametrize("name", ["p.xls", "p.dta", "p.html", "p.sav.gz", "folder"])
@pytest.mark.parametrize(
    "flags",
    [
        *(f"{command} --output" for command in ("predict", "test", "validate", "monitor")),
        "monitor --state=state --labelled",
        "suggest --output",
    ],
)
def test_an_output_that_cannot_be_written_is_refused_before_any_work(flags, name, run, refusal):
    Path("folder").mkdir()
    of_run = [f"--run={run}"] * (not flags.startswith("suggest"))
    line = refusal(*flags.split(), name, *of_run, "--data.path=absent.csv")
    assert line.startswith(f"Error: {name}")
    assert "is not written" in line or "is a folder" in line
    assert os.listdir() == ["folder"]


def test_predictions_and_scores_are_written_as_the_ending_says(run, posts_csv, cli):
    predict = ["predict", "--run", run, "--data.path", posts_csv, "--data.group=site"]
    for name in ("p.csv", "p.xlsx", "p.xlsx", "p.tsv.gz"):
        assert "not ours" not in cli(*predict, "--output", name).err
    for stem in ("p", "p-groups"):
        for table in (pd.read_excel(f"{stem}.xlsx"), pd.read_table(f"{stem}.tsv.gz")):
            pd.testing.assert_frame_equal(table, pd.read_csv(f"{stem}.csv"))
    for name in ("m.json", "m.xlsx"):
        cli("test", "--run", run, "--output", name)
    scores = pd.read_excel("m.xlsx", index_col="metric")["value"].to_dict()
    assert scores == pytest.approx(json.loads(Path("m.json").read_text()))


def test_suggestions_in_a_workbook_come_back_with_verdicts(posts_arguments, cli, refusal):
    suggest = ["suggest", *posts_arguments, "--model.description=purr", "--n=6"]
    cli(*suggest, "--output=1.xlsx")
    first = pd.read_excel("1.xlsx").assign(verdict=["yes", "no"] * 3)
    first.to_excel("1.xlsx", index=False)
    assert "would be lost" in refusal(*suggest, "--output=1.xlsx")
    cli(*suggest, "--data.verdicts=1.xlsx", "--output=2.xlsx")
    assert len({*first["id"], *pd.read_excel("2.xlsx")["id"]}) == 12


def test_a_rerun_removes_what_a_killed_run_left(run, cli):
    shutil.copytree(run, "run")
    Path("run/.partial-0123abcd-model").mkdir()
    for name in (".partial-0123abce-report.html", "checkpoints/.partial-0123abcf-main-last.ckpt"):
        Path("run", name).write_text("someone's words")
    assert "already finished" in cli("fit", "--config=run/config.yaml", "--out=run").err
    assert not list(Path("run").rglob(".partial-*"))
