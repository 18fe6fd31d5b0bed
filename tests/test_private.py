"""What a folder holds of people's words and ids."""

import base64
import json
import re

import numpy as np
import pandas as pd
import pytest

from lightning_mil.store.outputs import OutFolder
from lightning_mil.tables.files import write_table
from tests.corpora import filler, posts, streams

pytestmark = pytest.mark.usefixtures("short_epochs")
SECRET = "quillfeather"


def holding(folder, word):
    files = [file for file in folder.rglob("*") if file.is_file()]
    assert files
    return [file.name for file in files if word.encode() in file.read_bytes()]


def secrets():
    """Two people each write a word in all their bags."""
    random, rows = np.random.default_rng(0), []
    for person in range(40):
        for bag in range(4):
            texts = [filler(random) + " awful" * (person % 2) for _ in range(3)]
            texts[0] += f" ask {SECRET} about it" * (person < 2)
            rows += [
                (f"case{person}x{bag}", f"someone{person}", text, person % 2) for text in texts
            ]
    table = pd.DataFrame(rows, columns=["bag", "person", "text", "label"])
    return table.assign(split=np.where(table.index < 360, "train", "test"))


def test_no_word_of_two_people_and_no_id_is_stored(cli, encoder, tmp_path):
    secrets().to_csv("t.csv", index=False)
    table = ("--data.path=t.csv", "--data.group=person", "--data.split_column=split")
    cli("fit", *table, f"--data.encoder={encoder}", "--model.epochs=1", "--hide_text", "--out=run")
    cli("export", "--run=run", "--out=run/export")
    assert not holding(tmp_path / "run", SECRET)
    for folder in ("model", "export"):
        assert not holding(tmp_path / "run" / folder, "someone1")
        assert not holding(tmp_path / "run" / folder, "case1x")
    words = json.loads((tmp_path / "run/model/vocabulary.json").read_text())
    assert "awful" in words
    assert words == sorted(words)


def test_nor_by_a_convnet(cli, tmp_path):
    secrets().to_csv("t.csv", index=False)
    table = ("--data.path=t.csv", "--data.group=person", "--data.split_column=split")
    cli(
        "fit",
        *table,
        "--convnet=DocumentConvNet",
        "--convnet.epochs=1",
        "--model.epochs=1",
        "--out=run",
    )
    assert not holding(tmp_path / "run/model", SECRET)
    assert holding(tmp_path / "run/model", "awful")


@pytest.mark.parametrize("command", [["fit"], ["analyze", "--folds=2"]])
def test_texts_stay_hidden_until_they_are_asked_for(command, cli, encoder, tmp_path):
    table = posts(40)
    table.assign(text=table["text"] + " " + SECRET).to_csv("t.csv", index=False)
    command = [*command, "--data.path=t.csv", f"--data.encoder={encoder}", "--model.epochs=1"]

    def shows(folder):
        return [
            name for name in holding(tmp_path / folder, SECRET) if name.endswith(("html", "csv"))
        ]

    cli(*command, "--out=run")
    if "fit" in command:
        cli("explain", "--run=run", "--out=run")
    assert shows("run")
    cli(*command, "--out=run", "--hide_text")
    assert not shows("run")
    cli(*command, "--out=run")
    cli("explain", "--run=run", "--data.path=t.csv", "--out=elsewhere")
    (config,) = (tmp_path / "run").glob("*.yaml")
    cli(*command[:1], f"--config={config}", "--out=again")
    assert not shows("run") + shows("elsewhere") + shows("again")
    cli(*command, "--out=run", "--hide_text=false")
    assert shows("run")


def readable(folder):
    """All of a folder's pages, tables and figures, with the images that are in the pages."""
    files = (file for file in folder.rglob("*.*") if file.suffix in (".html", ".csv", ".svg"))
    content = "\n".join(file.read_text() for file in files)
    images = re.findall(r"base64,([^\"]*)", content)
    return re.sub(r"base64,[^\"]*", "", content) + "".join(
        base64.b64decode(own).decode(errors="ignore") for own in images
    )


def test_no_kind_of_report_holds_a_hidden_text(cli, encoder, tmp_path):
    """Each kind is also made without hiding, to show that the search would find them."""
    table = streams(120, size=4)
    table["text"] = table["text"].str.replace("awful", SECRET) + " marmalade"
    table.assign(person=table["bag"].str[1:].astype(int) // 3).to_csv("t.csv", index=False)
    (tmp_path / "words.csv").write_text(f"term,category\n{SECRET},rudeness\n")
    data = ["--data.path=t.csv", f"--data.encoder={encoder}", "--model.epochs=1"]
    commands = {
        "alerts": ["fit", *data, "--data.time=at", "--alert.label=rude", "--model.bag_size=2"],
        "labelled": [
            "explain",
            "--run=alerts",
            data[0],
            "--data.label=label",
            "--data.overlap=allow",
        ],
        "unlabelled": ["explain", "--run=alerts", data[0]],
        "study": ["analyze", *data, "--folds=2", "--data.group=person", "--dictionary=words.csv"],
    }
    for hides in (False, True):
        for name, command in commands.items():
            cli(*command, f"--out={name}", f"--hide_text={hides}")
            content = readable(tmp_path / name)
            assert bool(re.search(rf"{SECRET}|marmalade|\bw\d+ w\d+", content)) != hides
            assert ('id="alerts"' if name != "study" else "Findings within people") in content


def test_hiding_changes_nothing_else_in_the_evidence(tmp_path):
    table = pd.DataFrame({"bag": ["007", "=a", "NA"], "text": SECRET, "selected": True})
    table["score_yes"] = [-1e-05, -0.5, 0.1 + 0.2]
    write_table(tmp_path / "expected.csv", table.assign(text=""))
    folder = OutFolder(tmp_path / "out", "explain", inputs=[])
    with folder.claimed():
        write_table(tmp_path / "out/evidence.csv", table)
        folder.keep_hiding(True)
    assert (tmp_path / "out/evidence.csv").read_text() == (tmp_path / "expected.csv").read_text()
