"""The report, opened as a file in a real browser."""

import json
import re

import numpy as np
import pandas as pd
import pypdf
import pytest

from lightning_mil.cli.main import main
from lightning_mil.reports.conclusion import conclusion
from lightning_mil.targets import Classes, Number
from tests.corpora import people, posts, reviews, streams

pytestmark = pytest.mark.xdist_group("reports")
LONG = "Strongly_prefers_not_to_answer_the_question"
IS_CUT = """() => document.documentElement.scrollWidth > innerWidth
  || [...document.querySelectorAll('.scroll')].some((box) => box.scrollWidth > box.clientWidth)"""


@pytest.fixture(scope="module")
def reports(encoder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")

    def run(command, name, table, *arguments):
        table.to_csv(folder / f"{name}.csv", index=False)
        own = [f"--data.encoder={encoder}", "--model.epochs=3"] if command == "fit" else []
        paths = [f"--data.path={folder}/{name}.csv", f"--out={folder}/{name}"]
        assert main([command, *paths, *own, f"--data.cache_dir={folder}/c", *arguments]) == 0

    def three(n, seed):
        table = posts(n, classes=("cat", "dog", "owl"), seed=seed).replace({"label": {"owl": LONG}})
        return table.assign(bag=n - 1 - table["bag"].str[1:].astype(int))

    run("fit", "classes", three(90, 0), "--model.bag_size=3", "--data.subgroup=site")
    new = three(192, 1)
    new.loc[new.index[new["bag"] == 7][0], "text"] = (
        "w1 " * 600 + "I don\u2019t know (needle) \u5b50\u732b\u304c"
    )
    model = f"--run={folder}/classes"
    run("explain", "labelled", new, model, "--data.label=label", "--data.overlap=allow")
    wrong = new.assign(label=new["label"].replace({"cat": "dog", "dog": "cat"}))
    run(
        "explain",
        "wrong",
        wrong.groupby("bag").head(4),
        model,
        "--data.label=label",
        "--data.overlap=allow",
    )
    run("explain", "unlabelled", new.drop(columns="label"), model)
    run("explain", "hidden", new, model, "--hide_text")
    table = people(100, 2).assign(noise=lambda t: t["person"].str[1:].astype(int) * 37 % 11 + 1990)
    run(
        "fit",
        "noise",
        table,
        "--data.label=noise",
        "--data.target=regression",
        "--data.group=person",
    )
    several = [
        "--data.label=[pet,mood]",
        "--data.target={mood: regression}",
        "--data.covariates=site",
    ]
    run("fit", "several", table, *several, "--data.group=person")
    run("fit", "running", reviews(80), "--data.sentences=true", "--model.bag_size=2")
    run(
        "fit",
        "rare",
        seldom_awful(400, 0),
        "--data.time=at",
        "--alert.label=awful_poster",
        "--alert.precision=0.3",
    )
    labelled = ["--data.label=label", "--data.overlap=allow"]
    run("explain", "forum", seldom_awful(150, 1), f"--run={folder}/rare", *labelled)
    return folder


def seldom_awful(n_bags, seed):
    """A quarter of the people have a label that nobody writes, and a weak sign of it."""
    table, random = streams(n_bags, size=6, seed=seed), np.random.default_rng(seed)
    number = table["bag"].str[1:].astype(int)
    is_rare = (random.random(n_bags) < np.resize([0.08, 0.42], n_bags))[number]
    table["label"] = np.where(is_rare, "awful_poster", "calm")
    return table[table.index % 6 <= number % 5 + 1]


@pytest.fixture
def report(reports, visit):
    return lambda name: visit(reports / name / "report.html")


def ids_in(page):
    return page.locator("#list summary b").all_inner_texts()


@pytest.mark.parametrize(
    "name", ["classes", "labelled", "unlabelled", "noise", "several", "running", "forum"]
)
def test_every_kind_explains_itself_and_nothing_is_cut(name, report):
    page = report(name)
    assert re.search("Bag.*(Macro-F1|R\xb2).*TF-IDF", page.inner_text("#terms"), re.DOTALL)
    assert "predicts" in page.inner_text("header")
    assert all(len(text.split()) > 8 for text in page.locator("figcaption").all_inner_texts())
    drawn = page.evaluate("[...document.images].map((image) => atob(image.src.split(',')[1]))")
    assert not any("train/" in svg or "val/" in svg for svg in drawn)
    assert page.locator("#list details[open] span[title], #list details[open] .text").count()
    page.add_style_tag(content="body { font-family: 'DejaVu Sans' !important }")
    for width in (1280, 320):
        page.set_viewport_size({"width": width, "height": 700})
        assert not page.evaluate(IS_CUT)


def test_a_weak_model_is_called_weak_and_its_words_are_doubted(report):
    page = report("noise")
    assert page.inner_text("h1") == "The texts do not clearly predict noise"
    assert "may be noise" in page.inner_text("#strongest .warning")
    assert "nothing is selected" in page.inner_text("header")
    assert re.search(r"predicted 199\d", page.inner_text("#list"))
    assert not report("classes").locator("#strongest .warning").count()


def test_a_loss_to_tfidf_is_said():
    scores = {
        "macro_f1": 0.7,
        "macro_f1_low": 0.6,
        "chance_macro_f1": 0.5,
        "majority_macro_f1": 0.3,
    }
    scores |= {"macro_f1_high": 0.8, "gain_over_tfidf": -0.2}
    scores |= {"tfidf_macro_f1": 0.9, "gain_over_tfidf_low": -0.3, "gain_over_tfidf_high": -0.1}
    judged = conclusion(Classes(("a", "b")), scores)
    assert "worse than word counts" in judged.headline
    assert judged.doubt


def test_a_verdict_shows_the_figure_that_it_rests_on():
    scores = {"r2": 0.02, "r2_low": -0.001, "r2_high": 0.04, "majority_r2": -0.01}
    scores |= {
        f"gain_over_majority{end}": x for end, x in (("", 0.03), ("_low", 2e-4), ("_high", 0.05))
    }
    judged = conclusion(Number(), scores)
    assert judged.has_signal
    assert "-0.001 to 0.040" in judged.sentences[0]
    assert (
        "always answering the mean is +0.030 (95% interval +0.0002 to +0.050)"
        in judged.sentences[0]
    )
    scores = {"macro_f1": 0.6, "macro_f1_low": 0.5003, "macro_f1_high": 0.7}
    judged = conclusion(
        Classes(("a", "b")), scores | {"chance_macro_f1": 0.5, "majority_macro_f1": 0.3}
    )
    assert "0.5003 to 0.700), where guessing gives 0.500" in judged.sentences[0]


def test_a_mistake_leads_with_the_texts_that_misled(report, reports):
    page, evidence = report("wrong"), pd.read_csv(reports / "wrong/evidence.csv")
    page.check("#mistakes")
    assert "orange" in page.inner_text("#terms")
    for bag in page.locator("#list details").all()[:10]:
        bag.evaluate("(bag) => { bag.open = true; }")
        name, predicted = re.match(r"(\d+) . predicted (\S+)", bag.inner_text()).groups()
        own = evidence[evidence["bag"] == int(name)].sort_values(f"score_{predicted}")
        bag.locator(".text").first.wait_for()
        assert bag.locator(".text > :nth-child(3)").all_inner_texts() == own["text"].tolist()[::-1]


READ_BAGS = """(list) => [...list.querySelectorAll('details')].map((bag) => {
  bag.open = true;
  bag.dispatchEvent(new Event('toggle'));
  const texts = (parts) => [...parts].map((part) => part.textContent);
  return {
    id: bag.querySelector('b').textContent,
    summary: bag.querySelector('summary').textContent,
    classes: texts(bag.querySelectorAll('.sums thead th')).slice(1),
    rows: [...bag.querySelectorAll('.sums :is(tbody, tfoot) tr')].map((row) => texts(row.cells)),
    scores: texts(bag.querySelectorAll('.text > :nth-child(2)')).map(Number),
    texts: texts(bag.querySelectorAll('.text > :nth-child(3)')),
  };
})"""


def every_bag(page, suffix=""):
    page.locator(f"#more{suffix}").evaluate("(more) => { while (!more.hidden) more.click(); }")
    return page.locator(f"#list{suffix}").evaluate(READ_BAGS)


@pytest.mark.parametrize(
    ("name", "suffix", "column"),
    [
        *((name, "", "prediction") for name in ("forum", "labelled", "wrong", "noise")),
        *(("several", "", "pet"), ("several", "-2", "mood")),
    ],
)
def test_each_bags_evidence_adds_up_to_its_prediction(name, suffix, column, report, reports):
    table = pd.read_csv(reports / name / "predictions.csv", dtype={"bag": str})
    predicted, bags = table.set_index("bag")[column], every_bag(report(name), suffix)
    assert len(bags) == len(predicted)
    for bag in bags:
        *terms, total = np.array([row[1:] for row in bag["rows"]], float)
        assert terms[0][0] == pytest.approx(sum(bag["scores"]), abs=0.006)
        np.testing.assert_allclose(sum(terms), total, atol=0.003)
        assert ("Covariates" in [row[0] for row in bag["rows"]]) == (name == "several")
        if not bag["classes"]:
            assert total[0] == pytest.approx(predicted[bag["id"]], abs=0.001)
        elif len(total) == 1:
            assert (bag["classes"] == [f"For {predicted[bag['id']]}"]) == (total[0] > 0)
        else:
            assert bag["classes"][total.argmax()] == f"For {predicted[bag['id']]}"


def test_the_stated_cut_off_gives_the_predictions(report, reports, cli):
    page, table = report("forum"), pd.read_csv(reports / "forum/predictions.csv")
    rule = page.inner_text("header .rule")
    assert rule in cli("predict", "--run", reports / "rare", "--output=p.csv").out
    cut_off = float(re.search(r"as awful_poster if .* above the cut-off of ([\d.]+),", rule)[1])
    is_named, chances = table["prediction"] == "awful_poster", table["p_awful_poster"]
    assert chances[~is_named].max() - 5e-4 < cut_off < chances[is_named].min() + 5e-4
    unlikely = set(table["bag"][is_named & (chances < 0.5)])
    assert len(unlikely) > 10
    assert {
        bag["id"] for bag in every_bag(page) if "above the cut-off" in bag["summary"]
    } == unlikely


@pytest.mark.parametrize(
    ("name", "suffix"), [("forum", ""), ("labelled", ""), ("noise", ""), ("several", "-2")]
)
def test_the_strongest_texts_are_so_by_the_pages_own_scores(name, suffix, report):
    page = report(name)
    bags, sides = every_bag(page, suffix), page.locator(f"#strongest{suffix} .grid > div").all()
    for side in sides:
        label = side.locator("h3").inner_text().removeprefix("For ")
        sign = -1 if label in ("awful_poster", "a low value") else 1
        scored = [
            (sign * score, text)
            for bag in bags
            if len(sides) == 2 or f"predicted {label} " in bag["summary"]
            for score, text in zip(bag["scores"], bag["texts"], strict=True)
        ]
        best = pd.DataFrame(scored).groupby(1)[0].max()
        highest = best[best > 0].nlargest(5)
        listed = side.locator("li > :first-child").all_text_contents()
        shown = [sign * float(score) for score in side.locator("li b").all_inner_texts()]
        assert listed
        np.testing.assert_allclose(best[listed], highest, atol=1e-9)
        np.testing.assert_allclose(shown, highest, atol=1.1e-3)


def test_the_search_reads_only_texts_and_ids(report):
    page, table = report("forum"), seldom_awful(150, 1)
    writers = table["bag"][table["text"].str.contains("awful")].unique().tolist()
    page.fill("#search", "awf*")
    assert [bag["id"] for bag in every_bag(page)] == writers
    page.fill("#alert-search", "awf*")
    assert page.inner_text("#alert-count") == f"{len(writers)} of 150 people"
    for query in ("calm", "awful_poster", "predicted", "cut-off"):
        for prefix, unit in (("#", "bags"), ("#alert-", "people")):
            page.fill(f"{prefix}search", query)
            assert page.inner_text(f"{prefix}count") == f"0 of 150 {unit}"
    page = report("noise")
    page.fill("#search", "199*")
    assert not ids_in(page), "a predicted or true number"


def test_a_printout_says_what_it_leaves_out(report, tmp_path):
    def printed():
        page.pdf(path=tmp_path / "report.pdf")
        pages = pypdf.PdfReader(tmp_path / "report.pdf").pages
        return " ".join(" ".join(own.extract_text() for own in pages).split())

    page = report("forum")
    assert "printout" not in page.inner_text("body")
    paper = printed()
    for unit in ("people", "bags"):
        assert paper.count(f"lists 20 of the 150 {unit}, and the texts of 1.") == 1
    assert paper.count("\xb7 predicted") == 20
    page.fill("#search", "awful")
    page.select_option("#truth", "calm")
    page.click("#more")
    page.locator("#list summary").nth(3).click()
    n_found, paper = int(page.inner_text("#count").split()[0]), printed()
    assert f"lists {len(ids_in(page))} of the 150 bags, and the texts of 2." in paper
    assert f"the {n_found} that match: the search \u201cawful\u201d; truly calm." in paper


def test_small_bags_get_no_claims_that_hold_of_large_ones(report):
    page = report("wrong")  # 4 texts a bag, of which 3 are selected
    assert page.inner_text(".deleted").startswith("Deleting 2 top texts of each bag")
    assert "as many random texts" not in page.inner_text("#tests")
    assert "as many random texts" in report("labelled").inner_text("#tests")


def test_each_page_has_a_title_of_its_own(report):
    titles = [report(name).title() for name in ("classes", "labelled", "unlabelled", "several")]
    assert titles == [
        *("Test: label (classes)", "New sample: label (labelled)"),
        *("Predictions: label (unlabelled)", "Test: pet and mood (several)"),
    ]


def test_a_new_table_is_not_headed_by_the_old_score(report, reports):
    page = report("unlabelled")
    assert page.inner_text("h1") == "Predictions for 192 new bags"
    assert not re.search(r"\d\.\d{3}", page.inner_text("header"))
    page, old = report("labelled"), json.loads((reports / "classes/metrics.json").read_text())
    assert "192 bags of a new table" in page.inner_text("header")
    assert f"{old['test/macro_f1_low']:.3f} to" not in page.inner_text(
        ".answer tbody tr:first-child"
    )


def test_searching(report):
    page = report("labelled")
    page.fill("#search", "91")
    assert ids_in(page) == ["91"]
    assert page.locator("#list details[open] summary b").all_inner_texts() == ["91"]
    for query in ("(NEEDLE)", "don't  know"):
        page.fill("#search", query)
        assert ids_in(page) == ["7"]
        assert page.locator("#list mark").all_inner_texts() in (["(needle)"], ["don\u2019t know"])
    for query in ("w.*", "need", "eedle"):
        page.fill("#search", query)
        assert "No bag matches" in page.inner_text("#list")
    for query, marked in (("need*", "needle"), ("\u732b", "\u732b")):
        page.fill("#search", query)
        assert page.locator("#list mark").all_inner_texts() == [marked]


def test_the_class_filter_survives_going_back(report, reports):
    page = report("labelled")
    page.select_option("#truth", LONG)
    page.fill("#search", "hoot")
    before = ids_in(page)
    assert page.inner_text("#count") == "64 of 192 bags"
    page.goto((reports / "classes/report.html").as_uri())
    page.go_back()
    assert (page.input_value("#search"), page.input_value("#truth")) == ("hoot", LONG)
    assert (ids_in(page), page.inner_text("#count")) == (before, "64 of 192 bags")


def test_focus_follows_show_more(report):
    page = report("labelled")
    page.select_option("#truth", "cat")
    while page.is_visible("#more"):
        page.press("#more", "Enter")
    assert page.evaluate("document.activeElement.firstChild.textContent") == ids_in(page)[60]


def test_scores_are_rounded_once(report, reports):
    evidence = pd.read_csv(reports / "labelled/evidence.csv")
    page = report("labelled")
    own = evidence[evidence["bag"] == int(ids_in(page)[0])]
    predicted = re.search(r"predicted (\S+)", page.inner_text("#list summary"))[1]
    shown = page.locator("#list details[open] .text > :nth-child(2)").all_inner_texts()
    np.testing.assert_allclose(
        sorted(map(float, shown)), np.sort(own[f"score_{predicted}"]), atol=5.1e-4
    )


def test_a_long_class_name_is_whole_in_the_legend(report):
    assert LONG in report("labelled").inner_text(".legend")


def test_subgroups_count_people_and_flag_small_cells(report, reports):
    table = pd.read_csv(reports / "several/subgroups.csv")
    assert (table["n_bags"] == 2 * table["n_people"]).all()
    assert table["small"].all()
    assert report("several").locator("#shortcuts table .flag").count() == 2


def test_each_target_has_its_own_browser(report):
    page = report("several")
    page.fill("#search-2", "no such words")
    assert "No bag" in page.inner_text("#list-2")
    assert ids_in(page)


def test_the_dark_theme(report):
    page, colour = report("classes"), "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(colour)
    page.emulate_media(color_scheme="dark")
    assert max(map(int, re.findall(r"\d+", page.evaluate(colour)))) < 60
    assert light == "rgb(255, 255, 255)"


def test_a_private_report_says_what_remains(report):
    page = report("hidden")
    assert "Ids, labels and subgroups remain" in page.inner_text("header")
    assert "hoot" not in page.content()
