"""-1 beside 0 and 1 may be a class, or mean no label."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

from lightning_mil import InputError
from lightning_mil.data import TableDataModule


def survey(**columns):
    table = pd.DataFrame({"bag": range(60), "text": [f"w{n}" for n in range(60)], "label": "a"})
    return table.assign(**{name: np.resize(cells, 60) for name, cells in columns.items()})


def classes(cells, **options):
    return TableDataModule(survey(label=cells), **options).split.targets.only.labels


@pytest.mark.parametrize(
    "cells",
    [
        [-1, 0, 1],
        [-1.0, 0.0, 1.0],
        ["-1,0", "0,0", "1,0", "NA"],
        ["\N{MINUS SIGN}1", "0", "1"],
        [-1, *[0, 1] * 30],
        [-1, 0, 1, 2, 3],
        [-2, 0, 1],
        [-2, -1, 0, 1],
    ],
)
def test_a_negative_code_among_classes_stops(cells):
    with pytest.raises(InputError, match=r"row 1: .* may be a class, or a code.*--data\.missing"):
        classes(cells)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"missing": -1}, ("0", "1")),
        ({"missing": {"label": [-1]}}, ("0", "1")),
        ({"classes": [0, 1]}, ("0", "1")),
        ({"classes": {-1: None}}, ("0", "1")),
        ({"classes": [-1, 0, 1]}, ("-1", "0", "1")),
        ({"as_typed": "label"}, ("-1", "0", "1")),
        ({"types": {"label": "category"}}, ("-1", "0", "1")),
        ({"target": "regression"}, ()),
    ],
)
def test_each_answer_is_taken(options, expected):
    assert tuple(classes([-1, 0, 1], **options)) == expected


@pytest.mark.parametrize("cells", [[-1, 1], [-2, -1, 0, 1, 2], [-1, -0.5, 0, 0.5, 1]])
def test_two_signs_and_a_scale_are_not_questioned(cells):
    assert len(classes(cells)) == len(cells)


def test_so_it_is_in_a_labels_table_a_second_label_and_a_covariate():
    table = survey(x=[0, 1, -1])
    for options in (
        {"label": ["label", "x"]},
        {"covariates": "x"},
        {"label": "x", "labels": table},
    ):
        with pytest.raises(InputError, match="'-1' in 'x' may be"):
            TableDataModule(table, **options).read()
    emptied = TableDataModule(table, covariates="x", missing=-1).corpus.emptied
    assert emptied == {"covariate:x": {str(bag): "-1" for bag in range(2, 60, 3)}}


@pytest.mark.usefixtures("without_reports", "short_epochs")
def test_a_run_from_before_the_question_is_used_and_stays_finished(cli, refusal, monkeypatch):
    survey(label=[-1, 0, 1], x=[-1, 0, 1, 1], f=np.arange(60) / 7).to_csv("t.csv", index=False)
    fit = ["fit", "--data.path=t.csv", "--data.features=f", "--data.covariates=x"]
    fit += ["--model.epochs=1", "--out=run"]
    with monkeypatch.context() as earlier:
        earlier.setattr("lightning_mil.tables.value_types._refuse_negative_code", lambda *_: None)
        cli(*fit)
    assert not yaml.safe_load(Path("run/config.yaml").read_text())["data"]["init_args"]["types"]
    assert "test/macro_f1" in cli("test", "--run=run").out
    cli("predict", "--run=run", "--data.path=t.csv", "--data.label=label")
    assert "already finished" in cli("fit", "--config=run/config.yaml", "--out=run").err
    assert "{label: category}" in refusal(*fit)
    assert "already finished" in cli(*fit, "--data.types={label: category, x: number}").err
