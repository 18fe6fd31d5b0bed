"""A study of a codebook: from ``suggest``'s tables to regressions on either side."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
import yaml

import lightning_mil
from lightning_mil import InputError, ModelWarning
from lightning_mil.data import TableDataModule
from lightning_mil.study.coded_table import CodedTable
from lightning_mil.study.formulas import Formula
from lightning_mil.study.sampling import Sampling
from lightning_mil.study.shares import CodedTexts
from lightning_mil.study.variables import with_dates_read
from lightning_mil.tasks import ReinforcedMIL
from lightning_mil.verdicts.judged import JudgedTexts
from tests.corpora import filler

CODEBOOK = {"rude": ["awful"], "kind": ["great"]}
RIDGE, ONE_EPOCH = ["features"], {"max_epochs": 1}
MONTHS = ["Jan 2024", "Feb 2024", "Mar 2024", "Apr 2024"]


def world(n_bags=400, size=6, seed=0):
    """People differ in how rude they are. Men are ruder, and so are later turns."""
    random = np.random.default_rng(seed)
    bags = pd.DataFrame({"bag": np.arange(n_bags), "person": np.arange(n_bags) * 2 // 3})
    bags["gender"] = np.where(bags["person"] % 2, "man", "woman")
    bags["weight"] = 1.0 + bags["person"] % 3
    texts = bags.loc[bags.index.repeat(size)].reset_index(drop=True)
    texts["turn"] = texts.index % size
    temper = random.beta(1, 3, n_bags)[texts["bag"]] + 0.1 * (texts["gender"] == "man")
    texts["rude"] = 1.0 * (random.random(len(texts)) < temper + 0.03 * texts["turn"])
    texts["kind"] = 1.0 * (random.random(len(texts)) < 0.4 - 0.3 * texts["rude"])
    points = 20 - 8 * texts.groupby("bag")["rude"].mean() + random.normal(size=n_bags)
    return texts.assign(points=points[texts["bag"]].to_numpy().round(2))


def coded_table(texts, chance, seed=0):
    """The model errs for men, and on a person's texts alike. It favours its own positives."""
    random, codes = np.random.default_rng(seed), {}
    noise = 0.1 * random.normal(size=len(texts))
    noise += 0.25 * random.normal(size=len(texts))[texts["bag"]] + 0.2 * (texts["gender"] == "man")
    scores = {code: (0.1 + 0.6 * texts[code] + noise).clip(0, 1).to_numpy() for code in CODEBOOK}
    chances = (chance * (0.5 + scores["rude"])).clip(max=1)
    is_drawn = random.random(len(texts)) < chances
    for code, predictions in scores.items():
        answers = np.where(is_drawn, texts[code], np.nan)
        best = np.where(is_drawn, answers, predictions)
        codes[code] = CodedTexts(answers, predictions, is_drawn / chances, chances > 0, best)
    variables = texts[["gender", "turn", "points"]].astype({"gender": "category", "turn": float})
    sampling = Sampling(texts["person"].to_numpy(), {}, texts["weight"].to_numpy())
    return CodedTable(codes, variables, texts["bag"].to_numpy(), np.arange(len(texts)), sampling)


def fully_coded(texts, formula, is_weighted=True):
    """By statsmodels, with a row for each bag or, if the formula names the turn, for each text."""
    keys = ["bag", "person", "gender", *["turn"] * ("turn" in formula)]
    rows = texts.groupby(keys, as_index=False)[["rude", "kind", "points", "weight"]].mean()
    weights = rows["weight"] ** is_weighted / rows.groupby("person")["bag"].transform("size")
    model = smf.wls(formula, rows, weights=weights)
    return model.fit(cov_type="cluster", cov_kwds={"groups": rows["person"]})


FORMULAS = [
    "rude ~ gender",
    "rude ~ turn * gender",
    "points ~ rude",
    "points ~ rude * gender + I(100 * kind)",
    "kind ~ rude + gender",
    "kind ~ rude + turn",
]


@pytest.mark.parametrize("formula", FORMULAS)
def test_with_every_text_judged_a_regression_is_that_of_statsmodels(formula):
    texts = world()
    table = coded_table(texts, chance=2).regression(Formula(formula)).table.set_index("term")
    theirs = fully_coded(texts, formula)
    for column in ("estimate", "uncorrected_estimate"):
        np.testing.assert_allclose(table[column][theirs.params.index], theirs.params, atol=1e-6)
    widths = (table["high"] - table["low"])[theirs.params.index]
    np.testing.assert_allclose(widths, theirs.conf_int()[1] - theirs.conf_int()[0], rtol=0.2)


@pytest.mark.parametrize("formula", ["rude ~ gender", "points ~ rude", "kind ~ rude"])
def test_intervals_cover_full_coding_where_the_uncorrected_ones_do_not(formula):
    texts = world()
    truth = fully_coded(texts, formula).params.iloc[1]
    reviews = (coded_table(texts, 0.25, seed) for seed in range(40))
    slopes = pd.DataFrame(each.regression(Formula(formula)).table.iloc[1] for each in reviews)
    assert ((slopes["low"] < truth) & (truth < slopes["high"])).mean() >= 0.9
    assert slopes["estimate"].median() == pytest.approx(truth, abs=slopes["estimate"].std() / 2)
    assert (slopes["high"] - slopes["low"]).median() < 8 * slopes["estimate"].std()
    assert ((slopes["uncorrected_low"] < truth) & (truth < slopes["uncorrected_high"])).mean() < 0.5


@pytest.mark.parametrize(
    "terms", ["np.log(rude)", "I(rude ** 2)", "scale(rude)", "C(rude)", "rude:kind", "I(rude > 0)"]
)
def test_a_code_that_does_not_enter_linearly_is_refused(terms):
    with pytest.raises(InputError, match="transforms a code"):
        coded_table(world(60), chance=2).regression(Formula(f"points ~ {terms}"))


def test_a_code_on_the_right_needs_bags_with_two_judged_texts():
    table = coded_table(texts := world(), chance=2)
    is_drawn = (texts["turn"] == texts["bag"] % 6).to_numpy()
    table.codes["rude"] = table.codes["rude"]._replace(weights=6.0 * is_drawn)
    assert len(table.regression(Formula("rude ~ gender")).table) == 2
    with pytest.raises(InputError, match=r"10 bags with two judged texts.*There are 0"):
        table.regression(Formula("points ~ rude"))


@pytest.mark.parametrize("pattern", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d %b %Y"])
def test_days_are_numbers_and_months_are_categories_in_their_order(pattern):
    def read(*dates, pattern=pattern):
        cells = pd.to_datetime([*dates]).strftime(pattern)
        return with_dates_read(pd.DataFrame({"day": pd.Categorical(cells)}), None)

    days, units = read("2024-02-03", "2024-01-15", None)
    np.testing.assert_array_equal(days["day"], [19, 0, np.nan])
    assert units == {"day": "in days since 2024-01-15"}
    months = read("2024-04-01", "2023-12-01", pattern="%b %Y")[0]
    assert [*months["day"].cat.categories] == ["Dec 2023", "Apr 2024"]
    with pytest.raises(InputError, match="may have the day or the month first"):
        read("2024-02-03", "2024-01-04", pattern="%d/%m/%Y")


@pytest.fixture(scope="module")
def reviewed(tmp_path_factory, encoder):
    """A folder with two tables, and two rounds of ``suggest`` that two coders have filled in."""
    folder, truth, random = tmp_path_factory.mktemp("coded"), world(150), np.random.default_rng(0)
    truth["text"] = [
        filler(random, 5) + " awful" * int(rude) + " great" * int(kind)
        for rude, kind in truth[["rude", "kind"]].to_numpy()
    ]
    truth = truth.assign(id=truth.index, month=np.take(MONTHS, truth["turn"] * 4 // 6))
    truth["date"] = pd.Timestamp("2024-03-28") + pd.to_timedelta(7 * truth["turn"], "D")
    truth[["id", "bag", "turn", "month", "date", "text"]].to_csv(folder / "texts.csv", index=False)
    people = truth.groupby("bag")[["person", "gender", "weight", "points"]].first()
    people.assign(rude=truth.groupby("bag")["rude"].max().astype(int)).to_csv(folder / "people.csv")
    (folder / "codes.yaml").write_text(yaml.safe_dump(CODEBOOK, sort_keys=False))
    for number in (1, 2):
        verdicts = str(folder / "round-*.csv") if number > 1 else None
        data = TableDataModule(folder / "texts.csv", id="id", encoder=encoder, verdicts=verdicts)
        table = lightning_mil.suggest(data, CODEBOOK, 120)
        table[[*CODEBOOK]] = truth.loc[table["id"].astype(int), [*CODEBOOK]].to_numpy(int)
        second = table[:30].assign(reviewer="Bo", kind=lambda rows: rows["kind"] ^ (rows.index < 2))
        both = pd.concat([table.assign(reviewer="Ann"), second])
        both.to_csv(folder / f"round-{number}.csv", index=False)
    return folder, truth


@pytest.fixture
def data_with(reviewed, encoder):
    folder = reviewed[0]
    given = {"path": folder / "texts.csv", "labels": folder / "people.csv", "group": "person"}
    given |= {"id": "id", "encoder": encoder, "verdicts": str(folder / "round-*.csv")}
    return lambda **options: TableDataModule(**given | options)


def assert_covers_full_coding(estimates, truth, is_weighted):
    for formula, rows in estimates.set_index("term").groupby("formula"):
        values = fully_coded(truth, formula, is_weighted).params
        assert values.between(rows["low"][values.index], rows["high"][values.index]).all()


def test_the_command_needs_no_labels(reviewed, encoder, cli, visit, tmp_path):
    (folder, truth), out = reviewed, tmp_path / "study"
    formulas = ["rude ~ gender", "points ~ rude", "kind ~ rude + gender", "rude ~ turn * gender"]
    printed = cli(
        *("analyze", f"--data.path={folder}/texts.csv", f"--data.labels={folder}/people.csv"),
        *("--data.id=id", "--data.group=person", "--data.weight=weight", f"--out={out}"),
        *(f"--data.encoder={encoder}", f"--data.verdicts={folder}/round-*.csv"),
        *(
            f"--concepts={folder}/codes.yaml",
            "--estimate",
            *formulas,
            "Rude ~ month",
            "rude ~ date * gender",
        ),
    )
    assert "uncorrected_estimate" in printed.out
    estimates, measures = (pd.read_csv(out / f"{name}.csv") for name in ("estimates", "measures"))
    assert_covers_full_coding(estimates[estimates["formula"].isin(formulas)], truth, True)
    assert [*measures] == ["bag", "rude", "kind"]
    assert measures["rude"].corr(truth.groupby("bag")["rude"].mean()) > 0.7
    # The uncorrected figure is what anyone gets from measures.csv.
    measured = truth.assign(rude=measures["rude"][truth["bag"]].to_numpy())
    uncorrected = estimates.query("formula == 'points ~ rude'")["uncorrected_estimate"]
    np.testing.assert_allclose(uncorrected, fully_coded(measured, "points ~ rude").params, 1e-4)
    agreement = pd.read_csv(out / "agreement.csv").set_index("code")
    assert agreement["alpha"]["rude"] == 1 > agreement["alpha"]["kind"]
    assert (agreement["n_texts"] == 60).all()
    assert 0 < json.loads((out / "metrics.json").read_text())["rude/texts/share"] < 1
    slopes = estimates.set_index("term")["estimate"]
    assert 7 * slopes["date"] == pytest.approx(slopes["turn"])
    points = pd.read_csv(out / "trends.csv").groupby("formula")
    assert [*points.get_group("Rude ~ month")["value"]] == MONTHS
    assert set(points.get_group("rude ~ turn * gender")["group"]) == {"man", "woman"}

    page = visit(out / "report.html")
    page.set_viewport_size({"width": 320, "height": 600})
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    assert page.locator("#codes img").count() == 4
    methods = " ".join(page.inner_text("#methods").split())
    for fact in ("reviewers read “awful”", "2 reviewers judged 240 texts", "1.00 for rude"):
        assert fact in methods
    assert "all 240 were drawn" in methods
    assert "date is in days since 2024-03-28" in methods
    assert "cross-validation" not in page.inner_text("body")

    cli("analyze", f"--config={out}/study.yaml", f"--out={tmp_path}/again")
    assert (tmp_path / "again/estimates.csv").read_text() == (out / "estimates.csv").read_text()


@pytest.mark.usefixtures("short_epochs")
def test_verdicts_on_other_codes_leave_the_model_of_labels_alone(data_with, reviewed, tmp_path):
    def study(verdicts, description=None, **questions):
        data = data_with(label="points", target="regression", **verdicts)
        model = ReinforcedMIL(description=description, members=2)
        return lightning_mil.analyze(
            data, tmp_path, model, folds=2, blend=RIDGE, trainer=ONE_EPOCH, **questions
        )

    plain = study({"verdicts": None}, concepts=CODEBOOK)
    assert set(plain["planned"]["measure"]) == {"rude", "kind"}
    trained = {file: file.stat().st_mtime_ns for file in tmp_path.glob("cells/*.json")}
    coded = study({}, CODEBOOK, concepts={"calm": ["the"]}, estimate=["points ~ rude"])
    assert trained == {file: file.stat().st_mtime_ns for file in tmp_path.glob("cells/*.json")}
    assert coded["summary"].equals(plain["summary"])
    assert [*coded["measures"]][:4] == ["bag", "rude", "kind", "calm"]
    assert set(coded["planned"]["measure"]) == {"calm"}
    assert_covers_full_coding(coded["estimates"], reviewed[1], is_weighted=False)
    with pytest.raises(InputError, match="holds a study of labels"):
        lightning_mil.analyze(data_with(), tmp_path, concepts=CODEBOOK)


@pytest.mark.usefixtures("short_epochs")
def test_a_code_that_is_a_label_teaches_no_fold_about_its_test_people(
    data_with, reviewed, tmp_path, monkeypatch
):
    pools, from_data = [], JudgedTexts.from_data

    def recording(view, only_judged=True):
        judged, split = from_data(view, only_judged), view.split
        tested = set(split.corpus.bags["person"][split.splits == "test"])
        pools.append((tested, set(judged.corpus.bags["person"]), judged.blank.earlier))
        return judged

    monkeypatch.setattr(JudgedTexts, "from_data", recording)
    model = ReinforcedMIL(description=CODEBOOK, members=2)
    tables = lightning_mil.analyze(
        data_with(label=["rude", "gender"]),
        tmp_path,
        model,
        folds=2,
        blend=RIDGE,
        trainer=ONE_EPOCH,
        estimate="rude ~ gender",
    )
    (_, everyone, _), *folds, _ = pools
    assert len(everyone) == reviewed[1]["person"].nunique()
    assert len(folds) == 2
    for tested, taught, other_texts in folds:
        assert tested
        assert not tested & taught
        assert other_texts is None
    assert_covers_full_coding(tables["estimates"], reviewed[1], is_weighted=False)


def test_only_peoples_drawn_verdicts_are_the_truth(data_with, reviewed, tmp_path):
    first, second = (pd.read_csv(reviewed[0] / f"round-{number}.csv") for number in (1, 2))
    options = {"out": tmp_path, "concepts": CODEBOOK, "estimate": "rude ~ 1"}
    alone = lightning_mil.analyze(data_with(verdicts=first), **options)
    by_model = second[:120].assign(reviewer="model", rude="model-labelled 0.999", kind="")
    beside = lightning_mil.analyze(data_with(verdicts=[first, by_model]), **options)
    assert beside["agreement"].equals(alone["agreement"])
    assert beside["codes"]["n_drawn"].equals(alone["codes"]["n_drawn"])
    assert beside["codes"]["share"][0] == pytest.approx(alone["codes"]["share"][0], abs=0.05)
    assert "model answered for 120 texts" in (tmp_path / "report.html").read_text("utf-8")

    chosen = data_with(verdicts=first.drop(columns=["chance", "round", "draw"]))
    with pytest.raises(InputError, match=r"drawn with a known chance\. Among everyone there are 0"):
        lightning_mil.analyze(chosen, **options)
    with pytest.warns(ModelWarning, match="has no valid share"):
        tables = lightning_mil.analyze(chosen, tmp_path, concepts=CODEBOOK)
    assert tables["codes"]["share"].isna().all()
    assert not (tmp_path / "estimates.csv").exists()


@pytest.mark.parametrize(
    ("options", "formula", "message"),
    [
        ({}, "points ~ gender", "names no code"),
        ({}, "rude ~ gendre", "no column 'gendre'"),
        ({"types": {"points": "category"}}, "rude ~ points", "Merge them"),
        ({"state": "queue"}, "rude ~ 1", "state is for fit"),
        ({}, "rude ~ Rude", "on both sides"),
        ({}, "points ~ calm + rude", "once it has verdicts"),
        ({"verdicts": None, "label": "gender"}, "gender ~ rude + calm", "once it has verdicts"),
        ({"covariates": ["gender"]}, "rude ~ 1", "covariates has no effect"),
    ],
)
def test_what_cannot_be_estimated_is_refused(options, formula, message, data_with, tmp_path):
    concepts, out = CODEBOOK | {"calm": ["the"]}, tmp_path / "study"
    with pytest.raises(InputError, match=message):
        lightning_mil.analyze(data_with(**options), out, concepts=concepts, estimate=formula)
    assert not out.exists()
