"""One model of several codes, threads, and reviewers' answers that stand."""

import json
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import lightning_mil
from lightning_mil import InputError
from lightning_mil.cli.main import main
from lightning_mil.data import TableDataModule
from lightning_mil.tasks import ReinforcedMIL
from lightning_mil.verdicts.codebook import Codebook
from tests.corpora import trained
from tests.verdicts.worlds import forum

CODES = {"rude": "awful", "pets": ["purr", "purr purr"]}


def chat(n_bags=60, seed=0):
    table = forum(n_bags, seed=seed)
    pets = (table.index % 32 == 9).astype(int)
    text = table["text"] + np.where(pets, " purr purr purr", "")
    return table.assign(text=text, pets=pets, parent=f"an awful line {seed}")


def sheet_of(table, n=200):
    return table[:n].rename(columns={"post": "id"})[["id", "bag", "text", *CODES]]


def of_people(table, code):
    return table.groupby("bag", sort=False)[code].max()


NEW = chat(45, seed=1)


@pytest.fixture(scope="module")
def run(tmp_path_factory, encoder):
    folder, table = tmp_path_factory.mktemp("codes"), chat()
    table.to_csv(folder / "posts.csv", index=False)
    sheet = sheet_of(table)
    sheet.loc[sheet["bag"] == "u0-3", "rude"] = 0  # the reviewer finds no harm in these
    sheet.loc[8, "rude"] = 1  # and some in this
    sheet.to_csv(folder / "sheet.csv", index=False)
    (folder / "codes.yaml").write_text("rude: awful\npets: [purr, purr purr]\n")
    files = {"data.path": "posts.csv", "data.verdicts": "sheet.csv", "data.cache_dir": "cache"}
    files |= {"model.description": "codes.yaml", "out": "run"}
    arguments = [f"--{option}={folder / file}" for option, file in files.items()]
    columns = ["--data.id=post", "--data.parent=parent", f"--data.encoder={encoder}"]
    assert main(["fit", *arguments, *columns, "--traceback"]) == 0
    (folder / "codes.yaml").unlink()
    return folder / "run"


def test_each_command_takes_a_model_of_codes(run, cli):
    model = lightning_mil.load(run)
    table, evidence = model.predictions(NEW), model.explain(NEW, "explained")
    for code in CODES:
        assert roc_auc_score(of_people(NEW, code), table[f"{code}_p_1"]) > 0.95
        assert roc_auc_score(NEW[code], evidence[f"{code}_score_1"]) > 0.9
    assert set(evidence["thread"]) == {"an awful line 1"}
    assert set(model.explain(NEW, "hidden", hide_text=True)["thread"]) == {""}
    assert "an awful line" not in Path("hidden/report.html").read_text()
    labelled = NEW.assign(**{code: NEW["bag"].map(of_people(NEW, code)) for code in CODES})
    assert model.test(labelled)["test/pets/auroc"] > 0.95
    assert json.loads((run / "metrics.json").read_text())["pets/verdicts/yes"] == 6
    cli("predict", "--run", run, "--output=own.csv")
    pd.testing.assert_frame_equal(*map(pd.read_csv, ("own.csv", run / "predictions.csv")))
    cli("export", "--run", run, "--out=export")
    exported = runpy.run_path("export/example.py")["Model"](Path("export"))
    found = exported.predict(NEW["text"][8:16].tolist())
    np.testing.assert_allclose(
        [found[code][1] for code in CODES], table.filter(like="_p_1").loc[1], atol=0.02
    )


def test_what_a_text_answers_is_not_counted_against_its_author(run):
    model = lightning_mil.load(run)
    pd.testing.assert_frame_equal(*map(model.predictions, (NEW, NEW.drop(columns="parent"))))


def test_a_reviewers_answer_stands(run, visit):
    scores = pd.read_csv(run / "predictions.csv").set_index("bag")["rude_p_1"]
    assert scores["u0-3"] < 0.01 < 0.99 < scores["u0-1"]
    page = visit(run / "report.html")
    assert page.locator("h1").inner_text().endswith("of 60 people are flagged")
    words = page.locator("body").inner_text().lower()
    assert not {"bag", "bags", "predicted", "macro-f1"} & set(words.split())
    assert "flagged, over 99% likely" in page.locator("#list summary").first.inner_text()
    page.fill("#search", "u0-1")
    first = page.locator("#list details").first
    assert (
        first.locator(".text").first.inner_text().split()
        == f"judged yes {chat()['text'][8]}".split()
    )
    assert first.locator(".thread").first.inner_text() == "In reply to: an awful line 0"
    page.set_viewport_size({"width": 320, "height": 600})
    assert page.evaluate("document.documentElement.scrollWidth") <= 320


def test_verdicts_on_last_months_table_train_this_months_model(encoder):
    sheet = sheet_of(chat()).assign(id=range(1, 201))
    data = TableDataModule(NEW, verdicts=sheet, encoder=encoder)
    model = trained(ReinforcedMIL(description={"rude": "w1", "pets": "w2"}), data).predictor()
    assert roc_auc_score(of_people(NEW, "pets"), model.predictions(NEW)["pets_p_1"]) > 0.95
    assert not model.model.provenance.is_unchecked
    with pytest.raises(InputError, match="25 of these 60 bags"):
        model.of("rude").test(chat().assign(label=lambda table: table["truth"]))


@pytest.mark.usefixtures("short_epochs")
def test_each_code_goes_with_the_label_of_its_name(encoder):
    table = chat()
    labelled = table.assign(**{code: table["bag"].map(of_people(table, code)) for code in CODES})
    data = TableDataModule(labelled, label=["pets", "rude"], id="post", encoder=encoder)
    data = data.with_arguments(verdicts=sheet_of(table))
    model = trained(ReinforcedMIL(description=CODES, epochs=1, members=2), data).model
    for code in CODES:
        scorer = model.for_target(code).first.blend.text_scorer
        bags = TableDataModule(NEW, label="truth", encoder=encoder).embed()
        assert roc_auc_score(NEW[code], scorer.logits(bags)[:, 0]) > 0.9
    with pytest.raises(InputError, match="are not the labels"):
        trained(ReinforcedMIL(description=CODES), data.with_arguments(label="truth"))


@pytest.mark.parametrize(
    "typed", ["{a: one, b: [two, three]}", '{"a": ["one"], "b": ["two", "three"]}']
)
def test_a_codebook_as_it_is_typed(typed):
    assert Codebook.from_description(typed) == {"a": ("one",), "b": ("two", "three")}


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ({"text": "A text"}, "cannot be named 'text'"),
        ({"Rude": "One", "rude": "Two"}, "a name of its own"),
        ("{rude: A rude, nasty remark}", "needs the quotes"),
        ("missing.yaml", "does not exist"),
        ({}, "no concept is named"),
    ],
)
def test_a_codebook_that_cannot_work_is_refused(description, message):
    with pytest.raises(InputError, match=message):
        ReinforcedMIL(description=description)


@pytest.mark.parametrize(
    ("description", "stored"),
    [
        ("{no: A refusal, b: One}", {"no": ["A refusal"], "b": ["One"]}),
        ("{insult: A rude remark}", {"insult": ["A rude remark"]}),
        ("{a: One, b: Two}", {"a": ["One"], "b": ["Two"]}),
        *((typed, typed) for typed in ("Insults: of any kind", 'A "no" # or \U0001f621', "12")),
    ],
)
def test_a_description_on_the_command_line(description, stored):
    from lightning_mil.cli.parsing import parse

    assert parse("fit", ["--model.description", description]).recipe().model.description == stored


TURNS = pd.DataFrame(
    {
        "bag": [*"abab"],
        "talk": [1, 1, 2, 1],
        "turn": [2, 1, 1, 3],
        "text": ["two", "one", "x", "three"],
    }
).assign(post=["p2", "p1", "p9", "p3"], above=["t1_p1", "t3_gone7", None, "t1_p2"])


@pytest.mark.parametrize(
    "options", [{"thread": "talk", "time": "turn"}, {"parent": "above", "id": "post"}]
)
def test_a_thread_has_the_texts_that_a_text_answers(options):
    corpus = TableDataModule(TURNS, label=None, **options).corpus
    threads = dict(zip(corpus.texts.to_pylist(), corpus.instances["thread"], strict=True))
    assert threads == {"one": (), "two": ("one",), "three": ("one", "two"), "x": ()}


@pytest.mark.parametrize(
    "options",
    [{"thread": "talk", "time": "turn"}, {"parent": "above", "id": "post"}, {"parent": "quoted"}],
)
def test_no_thread_quotes_an_erased_person(options):
    turns = TURNS.assign(bag=[*"abac"], quoted=["one", None, None, "two"])
    corpus = TableDataModule(turns, label=None, **options).without_bags(["b"]).corpus
    threads = dict(zip(corpus.texts.to_pylist(), corpus.instances["thread"], strict=True))
    assert threads == {"two": (), "three": ("two",), "x": ()}


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "holds ids"), ({"id": "turn"}, "Several texts"), ({"id": "text"}, "No id in the column")],
)
def test_parents_that_name_no_text_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        TableDataModule(TURNS, label=None, parent="above", **options).read()
