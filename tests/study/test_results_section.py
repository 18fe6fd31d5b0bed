"""One study with every kind of question, from its table to its printed report."""

import json
import re
import shutil
import unicodedata

import numpy as np
import pandas as pd
import pypdf
import pytest

import lightning_mil
from lightning_mil import InputError, ModelWarning
from lightning_mil.cli.main import main
from lightning_mil.data import TableDataModule
from lightning_mil.study.population import estimates_table
from lightning_mil.study.sampling import Sampling
from lightning_mil.tasks import ReinforcedMIL
from tests.corpora import SIGNALS, filler, plain_trainer, point_data, points

pytestmark = pytest.mark.xdist_group("results_section")
STEPS = ["low", "middle", "high"]
LONG = "a_category_whose_name_is_so_long_that_it_fills_a_line_of_the_printed_page_" * 2


def diaries():
    """A pet shows in all of a person's days, and a good day in that day. Half have no labels."""
    random, rows = np.random.default_rng(0), []
    for person in range(160):
        sex, weight = "FM"[person % 2], round(random.lognormal(0, 0.3), 3)
        pet = "dog" if random.random() < 0.3 + 0.4 * (sex == "M") else "cat"
        for day, mood in enumerate(random.permutation(3)):
            texts = [
                f"{filler(random)} {SIGNALS[pet]} {SIGNALS[pet].title()}!",
                "w1",
                filler(random),
            ]
            texts[2] += ["awful", "music", "great"][mood].join(["  <b> ", " ", " "]) * 2
            labels = (pet, STEPS[mood]) if person < 80 else ("", "")
            rows += [
                (f"p{person}-{day}", person, sex, person % 3, weight, *labels, t) for t in texts
            ]
    return pd.DataFrame(rows, columns=["bag", "person", "sex", "site", "w", "pet", "mood", "text"])


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, encoder):
    folder = tmp_path_factory.mktemp("inputs")
    diaries().to_csv(folder / "t.csv", index=False)
    categories = f"%\n1\tjoy\n2\tdog talk\n3\tunused\n4\t{LONG}\n%\n"
    (folder / "words.dic").write_text(categories + "gre*\t1\nbark\t2\nzebra\t3\nw2*\t4\n")
    (folder / "concepts.yaml").write_text("cats:\n- purr purr\n- purr\njoy: great\n")
    return folder, [
        *("analyze", f"--data.path={folder}/t.csv", f"--data.cache_dir={folder}/cache"),
        *(f"--data.encoder={encoder}", "--data.static", "--data.label=[pet,mood]"),
        *("--data.target={mood: regression}", f"--data.classes={json.dumps({'mood': STEPS})}"),
        *("--data.group=person", "--data.covariates=[sex]", "--folds=2", "--model.epochs=1"),
        "--trainer.limit_train_batches=4",
    ]


@pytest.fixture(scope="module")
def study(inputs, tmp_path_factory):
    (folder, command), out = inputs, tmp_path_factory.mktemp("study")
    asked = [f"--dictionary={folder}/words.dic", f"--concepts={folder}/concepts.yaml"]
    asked += ["--estimate", "pet ~ 1", "pet ~ sex", "--estimate=mood ~ site", "--data.weight=w"]
    assert (
        main([*command, *asked, "--data.types={site: category}", f"--out={out}", "--traceback"])
        == 0
    )
    return out


def table_of(study, name):
    return pd.read_csv(study / f"{name}.csv", keep_default_na=False, na_values=[""])


def found_in(study, name, kind, side=">"):
    tests = table_of(study, name).query(f"q < 0.05 and effect {side} 0").fillna("")
    return set(zip(tests["target"], tests["label"], tests[kind], strict=True))


def test_everyone_is_measured_and_each_level_has_its_own_findings(study):
    measures, words = (
        table_of(study, "measures"),
        diaries().groupby("bag", sort=False)["text"].sum(),
    )
    assert [*measures][:7] == [
        "bag",
        "words.dic: joy",
        "dog talk",
        "unused",
        LONG,
        "cats",
        "concepts: joy",
    ]
    assert measures["bag"].tolist() == words.index.tolist()
    np.testing.assert_allclose(measures["dog talk"], words.str.contains("bark") * 100 * 2 / 17)
    np.testing.assert_allclose(measures.iloc[:, 7:].sum(axis=1), 1)
    assert [*table_of(study, "planned")] == [
        "target",
        "label",
        "measure",
        "effect",
        "low",
        "high",
        "p",
        "q",
    ]
    assert [*table_of(study, "within")] == [*table_of(study, "words")]
    assert ("pet", "dog", "dog talk") in found_in(study, "planned", "measure")
    assert ("pet", "dog", "cats") in found_in(study, "planned", "measure", "<")
    assert ("mood", "", "words.dic: joy") in found_in(study, "planned-within", "measure")
    assert ("mood", "", "great") in found_in(study, "within", "word") - found_in(
        study, "words", "word"
    )
    assert set(table_of(study, "within")["target"]) == {"mood"}


def test_the_model_is_scored_within_people(study):
    own = table_of(study, "predictions").query("target == 'mood' and method == 'default'")
    values = own[["truth", "prediction"]].astype(float)
    changes = values - values.groupby(own["group"]).transform("mean")
    scores = table_of(study, "summary").query("method == 'default'").set_index(["target", "metric"])
    assert scores.loc[("mood", "within_pearson_r"), "score"] == pytest.approx(
        changes.corr().iloc[0, 1]
    )
    assert scores.loc[("mood", "between_r2"), "n"] == 80


def test_estimates_follow_from_predictions_that_saw_no_label_of_their_person(study):
    population = table_of(study, "population").query("target == 'pet'").set_index("bag")
    held_out = table_of(study, "predictions").query("target == 'pet' and method == 'default'")
    np.testing.assert_allclose(
        population.loc[held_out["bag"], "prediction"], held_out["p_dog"], 1e-4
    )
    bags = diaries().drop_duplicates("bag")
    terms = np.column_stack([np.ones(480), bags["sex"] == "M"])
    sampling = Sampling(bags["person"].to_numpy(), {}, bags["w"].to_numpy())
    columns = (population[name].to_numpy() for name in ("truth", "prediction", "left_out"))
    expected = estimates_table(pd.DataFrame(terms), *columns, sampling)
    estimates = table_of(study, "estimates")
    assert estimates["term"].tolist() == [
        *("Intercept", "Intercept", "sex[T.M]", "Intercept", "site[T.1]", "site[T.2]")
    ]
    np.testing.assert_allclose(estimates.iloc[1:3, 2:8], expected.iloc[:, 1:7])
    share = estimates.iloc[0]
    assert (share["label"], share["n_labelled"], share["n_unlabelled"]) == ("dog", 80, 80)
    assert share["high"] - share["low"] < 0.8 * (share["labelled_high"] - share["labelled_low"])


def test_each_quote_shows_its_finding_and_names_its_source(study, visit):
    quotes, rows = table_of(study, "quotes"), diaries()
    assert set(quotes["kind"]) == {"word", "theme", "measure"}
    source = rows.iloc[quotes["row"] - 2]
    assert quotes["bag"].tolist() == source["bag"].tolist()
    assert quotes["quote"].tolist() == source["text"].str.split().str.join(" ").tolist()
    assert "w1" not in set(quotes["quote"])
    page = visit(study / "report.html")
    blocks = page.locator("#target-1 .quotes").evaluate_all(
        "(all) => all.map((own) => own.innerText)"
    )
    for block in blocks:
        assert len(set(re.findall(r"pet: (\w+)", block))) == 1, "the finding's class, and the bags'"
    great = page.locator(
        ".within .words-found .quotes", has=page.locator("h5", has_text=re.compile("^great \xb7"))
    )
    assert set(great.locator("mark").all_inner_texts()) == {"great"}
    assert re.findall(r"mood: (\d) . bag p", great.inner_text()) == ["3", "3"]
    assert "<b>" in great.inner_text()


def test_the_methods_say_what_was_done(study, visit):
    methods = visit(study / "report.html").inner_text("#methods")
    for said in (
        *("720 texts from 80 people", "240 bags without a usable label", "static features"),
        *("\u201clow\u201d coded as 1", "stretched by up to", "at least 8 people and 2% of all"),
        *("All texts of each bag were read", "fixed effect", "weighted by w", "words.dic gave 4"),
        f"(\u201cjoy\u201d, \u201cdog talk\u201d, \u201cunused\u201d and \u201c{LONG}\u201d)",
        "For cats, the sentences were \u201cpurr purr\u201d and \u201cpurr\u201d.",
        "For joy, the sentence was \u201cgreat\u201d.",
    ):
        assert said in methods
    assert not re.search("select|REINFORCE", methods.partition("Angelopoulos, A.")[0])
    cited = set(re.findall(r"\((\w+)[^()]*, (\d{4})\)", methods))
    assert cited == set(re.findall(r"^(\w+), .*?\((\d{4})\)\.", methods, re.MULTILINE))
    assert len(cited) == 9


def test_each_test_of_two_classes_is_listed_once(study, visit):
    page = visit(study / "report.html")
    for name, kind in (("words", "word"), ("themes", "theme"), ("planned", "measure")):
        tests = table_of(study, name).query("target == 'pet'")
        assert tests[kind].is_unique
        part = page.locator(f"#target-1 .{kind}s-found")
        assert f"Of {len(tests):,} tests, {(tests['q'] < 0.05).sum()} ha" in part.inner_text()
        listed = part.locator("tbody th").all_inner_texts()
        assert len(set(listed)) == len(listed) > 0


def test_each_theme_is_shown_by_its_most_typical_sentence(study, visit):
    themes = pd.concat(table_of(study, name) for name in ("themes", "themes-within"))
    typical = themes.set_index("theme")["typical"].to_dict()
    rows = visit(study / "report.html").locator(".themes-found tbody tr:has(th)").all()
    assert rows
    for row in rows:
        name, sentence = row.locator("th").inner_text(), row.locator("+ tr bdi").inner_text()
        assert sentence == typical[name]
        assert sentence in set(diaries()["text"].str.split().str.join(" "))
        assert {*sentence.split()} & {*name.partition(": ")[2].split(", ")}


@pytest.mark.parametrize("width", [320, 390, 768, 980, 1280])
def test_the_main_table_shows_each_gain_without_scrolling(width, study, visit):
    page = visit(study / "report.html")
    page.add_style_tag(content="body { font-family: 'DejaVu Sans' !important }")  # a wide one
    page.set_viewport_size({"width": width, "height": 800})
    gains = page.locator("#table td[data-column=Gain]").all_inner_texts()
    np.testing.assert_allclose([*map(float, gains)], table_of(study, "table")["gain"], atol=5e-4)
    ends = "(cells) => cells.map((cell) => cell.getBoundingClientRect().right)"
    assert max(page.locator("#table tbody td").evaluate_all(ends)) <= width
    assert page.locator("#table").evaluate(
        "(t) => t.parentNode.scrollWidth <= t.parentNode.clientWidth"
    )


def test_printing_keeps_every_quote_and_cell(study, visit, tmp_path):
    page = visit(study / "report.html")
    page.pdf(
        path=tmp_path / "study.pdf", format="A4", margin=dict.fromkeys(("left", "right"), "2cm")
    )

    def squeezed(text):
        return "".join(unicodedata.normalize("NFKC", text).split())

    pages = [squeezed(own.extract_text()) for own in pypdf.PdfReader(tmp_path / "study.pdf").pages]
    quotes = page.locator("blockquote").all_inner_texts()
    assert len(quotes) == len(table_of(study, "quotes")) > 40
    for quote in page.locator("q, cite").all_text_contents():
        assert squeezed(quote) in "".join(pages)
    tables = page.locator("table").evaluate_all(
        "(all) => all.map((t) => [t.tHead, ...t.tBodies[0].rows].map((part) => part.textContent))"
    )
    assert len(tables) > 15
    for header, *rows in ([*map(squeezed, table)] for table in tables):
        for row in rows:
            assert any(row in own.partition(header)[2] for own in pages), "whole, under its header"
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 640, "height": 900})  # 17 cm
    assert page.evaluate("document.documentElement.scrollWidth") <= 640


def test_a_table_that_is_copied_from_a_dark_page_is_black_on_white(study, visit):
    page = visit(study / "report.html")
    page.emulate_media(color_scheme="dark")
    page.evaluate("getSelection().selectAllChildren(document.querySelector('#table'))")
    page.keyboard.press("Control+C")
    page.evaluate(
        "addEventListener('paste', (e) => { window.pasted = e.clipboardData.getData('text/html') })"
    )
    page.keyboard.press("Control+V")
    pasted = page.evaluate("window.pasted")
    assert "TF-IDF" in pasted
    assert {*re.findall(r"background(?:-color)?: ([^;]*)", pasted)} <= {
        "white",
        "rgb(255, 255, 255)",
    }
    assert "232, 234, 237" not in pasted, "the dark theme's ink"


def test_a_rerun_answers_the_questions_that_are_asked_now(study, inputs, cli, tmp_path):
    again = shutil.copytree(study, tmp_path / "again")
    assert ", seed " not in cli("analyze", f"--config={again}/study.yaml", "--out=again").err
    for name in ("estimates", "planned", "within"):
        pd.testing.assert_frame_equal(table_of(again, name), table_of(study, name))
    assert ", seed " not in cli(*inputs[1], "--out=again").err
    assert not [*again.glob("planned*"), *again.glob("estimates*")]
    assert not table_of(again, "words").equals(table_of(study, "words")), "it has no weights now"


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--estimate=pet", "is no formula"),
        ("--estimate=pets ~ 1", "Did you mean 'pet'"),
        ("--estimate=pet ~ sexx", "has no column 'sexx'"),
        ("--estimate=pet ~ sex +* (", "cannot be read"),
        ("--estimate=pet ~ w + I(2 * w)", "cannot be told apart"),
        ("--estimate=pet ~ log(site)", "not a finite number"),
        ("--estimate=pet ~ mood", "needs more unlabelled people who have mood"),
        ("--data.weight=sex", "holds categories"),
        ("--dictionary=none.dic", "does not exist"),
    ],
)
def test_a_question_that_cannot_be_answered_stops_before_any_work(
    option, cause, inputs, refusal, tmp_path
):
    assert cause in refusal(*inputs[1], option, "--out=out")
    assert not (tmp_path / "out").exists()


def test_no_other_command_ignores_weights(study, inputs, run, refusal):
    table = [inputs[1][1], "--data.weight=w"]
    for command in ("fit", "compare", "tune"):
        assert "only analyze" in refusal(command, *table, "--data.label=pet", "--out=out")
    assert "only analyze" in refusal("embed", *table)
    assert "only analyze" in refusal(
        "suggest", *table, "--model.description=pets", "--output=s.csv"
    )
    for command in ("test", "predict"):
        assert "only analyze" in refusal(command, f"--run={study}", *table)
        assert "only analyze" in refusal(command, f"--run={run}", table[1])
    with pytest.raises(InputError, match="only analyze"):
        plain_trainer().fit(ReinforcedMIL(), TableDataModule(diaries(), label="pet", weight="w"))


@pytest.mark.usefixtures("short_epochs")
def test_an_estimate_can_be_added_later_and_warns_of_a_part_that_is_not_random(tmp_path):
    table = points(240, size=4).assign(w=lambda t: 1.0 + t["bag"] % 3)
    table["sex"] = np.select([table["bag"] < 2, table["w"] > 1], ["Diverse", "F"], "M")
    table = table.assign(label=table["label"].where(table["bag"] < 100)).query(
        "label == label or bag % 2 == 1"
    )

    def analyze(**options):
        model = ReinforcedMIL(epochs=1, members=2)
        return lightning_mil.analyze(point_data(table), tmp_path, model, folds=2, **options)

    before = analyze()
    with pytest.warns(ModelWarning) as warned:
        after = analyze(estimate=["label ~ 1", "label ~ sex"])
    said = " ".join(str(own.message) for own in warned)
    assert "a random part" in said
    assert "leaves out the people with sex 'Diverse'" in said
    assert after["estimates"]["term"].tolist() == ["Intercept", "Intercept", "sex[T.M]"]
    pd.testing.assert_frame_equal(after["table"], before["table"])
    assert after["estimates"]["labelled_estimate"][0] == pytest.approx(0.5)
    assert (len(before["measures"]), len(after["measures"])) == (100, 170)
    with pytest.raises(InputError, match="such as '7', have no weight"):
        lightning_mil.analyze(
            point_data(table.assign(w=table["w"].mask(table["bag"] == 7)), weight="w"), tmp_path
        )
