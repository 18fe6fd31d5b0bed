"""Where a table keeps its ids: in an index, under another name, or in no column at all."""

import numpy as np
import pandas as pd
import pytest

import lightning_mil
from lightning_mil import InputError
from lightning_mil.corpus.given import corpus_of, with_given_covariates
from lightning_mil.data import TableDataModule
from lightning_mil.tables import pieces
from tests.corpora import posts

ROWS = np.arange(90)
POSTS = pd.DataFrame(
    {"bag": 100 + ROWS // 3, "turn": -ROWS, "text": [f"t{n}" for n in ROWS], "label": ROWS // 3 % 2}
)
PEOPLE = pd.DataFrame({"id": range(100, 130), "label": ROWS[:30] % 2, "age": 20 + ROWS[:30]})
BY_RANGE = PEOPLE.drop(columns="id").set_axis(pd.RangeIndex(100, 130, name="bag"))


def saved(frame, suffix):
    if suffix:
        getattr(frame, "to_" + suffix.replace("xlsx", "excel"))(f"t.{suffix}")
    return f"t.{suffix}" if suffix else frame


def assert_same(found, expected):
    pd.testing.assert_frame_equal(found.bags, expected.bags)
    assert found.texts == expected.texts


@pytest.mark.parametrize("suffix", [None, "parquet", "feather", "csv", "xlsx"])
@pytest.mark.parametrize("index", ["bag", "turn", ["bag", "turn"], ["label", "bag", "turn"]])
def test_a_named_index_is_read_as_columns(index, suffix):
    found = TableDataModule(saved(POSTS.set_index(index), suffix), time="turn").corpus
    assert len(found) == 30
    assert_same(found, TableDataModule(POSTS, time="turn").corpus)


@pytest.mark.parametrize("suffix", [None, "parquet"])
def test_an_index_that_repeats_a_column_or_has_an_unnamed_level(suffix):
    for frame in (POSTS.set_index("bag", drop=False), POSTS.set_index("bag", append=True)):
        assert_same(TableDataModule(saved(frame, suffix)).corpus, TableDataModule(POSTS).corpus)


@pytest.mark.parametrize("suffix", [None, "parquet", "feather"])
def test_the_index_of_a_labels_table(suffix):
    texts = POSTS.drop(columns="label")
    for labels in (saved(BY_RANGE, suffix), BY_RANGE["label"]):
        assert_same(TableDataModule(texts, labels=labels).corpus, TableDataModule(POSTS).corpus)


def test_the_index_of_a_streamed_file(monkeypatch):
    for name, value in {"LARGE_FILE": 0, "TEXTS_IN_A_PIECE": 10, "ROWS_AT_ONCE": 7}.items():
        monkeypatch.setattr(pieces, name, value)
    parts = list(TableDataModule(saved(BY_RANGE.assign(text="a"), "parquet")).pieces())
    assert len(parts) == 3
    assert [int(bag) for part in parts for bag in part.bags["bag"]] == PEOPLE["id"].tolist()


def test_the_index_of_covariates_and_of_a_bag(run):
    settings, people = {"covariates": ["age"]}, PEOPLE.set_index("age")[:2]
    for bags, given in (([["a"], ["b"]], people), ([people[:1], people[1:]], None)):
        corpus = with_given_covariates(corpus_of([["a"], ["b"]]), bags, given, settings)
        assert corpus.covariates["age"].tolist() == ["20", "21"]
    model, bag = lightning_mil.load(run), posts(1)
    np.testing.assert_array_equal(
        model.predict_proba([bag.set_index("text")]), model.predict_proba([bag["text"].tolist()])
    )


@pytest.mark.parametrize("key", ["id", "Person ID"])
@pytest.mark.parametrize("spell", [int, float, "{:05}".format])
def test_a_labels_table_whose_key_has_another_name(key, spell):
    texts = POSTS.rename(columns={"bag": "author", "turn": "id"}).drop(columns="label")
    labels = PEOPLE.assign(id=PEOPLE["id"].map(spell)).rename(columns={"id": key})[::-1]
    labels.to_csv("people.csv", index=False)
    options = {"bag": "author", "labels": "people.csv", "covariates": "age", "id": "id"}
    with pytest.raises(InputError, match=r"no column 'author'.*--data\.labels_key"):
        TableDataModule(texts, **options).read()
    bags = TableDataModule(texts, **options, labels_key=key.lower()).split.corpus.bags
    found = bags[["bag", "label", "covariate:age"]].astype(int)
    assert found.to_numpy().tolist() == PEOPLE.to_numpy().tolist()


def test_the_key_is_checked_under_its_own_name():
    labels = pd.concat([PEOPLE, pd.DataFrame({"id": "NULL", "label": [0, 1]})]).assign(bag=7)
    with pytest.raises(InputError, match="'NULL' in 'id' may stand for nobody"):
        TableDataModule(POSTS, labels=labels, labels_key="id").read()
    data = TableDataModule(POSTS, labels=labels, labels_key="id", missing={"id": ["NULL"]})
    assert_same(data.corpus, TableDataModule(POSTS).corpus)
    with pytest.raises(InputError, match="no column 'idd'"):
        TableDataModule(POSTS, labels=labels, labels_key="idd").read()
    with pytest.raises(InputError, match="labels_key has no effect"):
        TableDataModule(POSTS, labels_key="id")


@pytest.mark.usefixtures("without_reports", "short_epochs")
def test_a_run_with_another_key_trains_and_is_used(encoder, cli):
    table = posts(30)
    table[["bag", "text"]].rename(columns={"bag": "author_id"}).to_csv("posts.csv", index=False)
    table.groupby("bag")["label"].first().rename_axis("id").to_csv("authors.csv")
    texts = ["--data.path=posts.csv", "--data.bag=author_id", f"--data.encoder={encoder}"]
    labels = ["--data.labels=authors.csv", "--data.labels_key=id"]
    cli("fit", *texts, *labels, "--model.epochs=1", "--out=run")
    assert "test/macro_f1" in cli("test", "--run=run").out
    assert "Wrote 30 predictions" in cli("predict", "--run=run", "--data.path=posts.csv").out


JOBS = [
    "teacher",
    "nurse",
    "welder",
    "farmer",
    "clerk",
    "chef",
    "pilot",
    "judge",
    "tailor",
    "miner",
    "actor",
    "plumber",
]
NAMES = ["Ann", "Bo", "Cy", "Di", "Ed", "Flo", "Gus", "Hal", "Ida", "Jo", "Baker", "Cook"]
CODES = [2341, 7212, 6111, 4110, 3434, 3153, 2612, 7531, 8111, 2655, 7126, 2221]


def fixing_the_label(name, values):
    kind = np.random.default_rng(0).integers(12, size=150)
    columns = {"bag": range(150), "text": "a", "label": kind % 2, name: np.array(values)[kind]}
    return TableDataModule(pd.DataFrame(columns))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        *((name, JOBS) for name in ("occupation", "user_occupation", "Beruf", "q7")),
        *((name, CODES) for name in ("occupation_code", "JobTitle", "isco08", "author.country")),
    ],
)
def test_a_column_that_says_what_people_are_is_no_id(name, values):
    assert len(fixing_the_label(name, values).split.corpus) == 150


@pytest.mark.parametrize(
    "name", ["author", "screen_name", "q7", "job_seeker", "network", "work_id"]
)
def test_a_column_of_peoples_names_still_is(name):
    with pytest.raises(InputError, match="looks like an id"):
        _ = fixing_the_label(name, NAMES).split
