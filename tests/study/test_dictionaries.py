"""Dictionaries as they are really written, against counts worked out by hand."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_mil import InputError
from lightning_mil.data import TableDataModule
from lightning_mil.data.embedding import embed
from lightning_mil.study.concepts import read_concepts
from lightning_mil.study.dictionaries import read_dictionary
from lightning_mil.study.measures import measure
from lightning_mil.study.quotes import excerpt

HEADER = "%\n1\ta\n2\tb\n3\tc\n%\n"


def scores(content, *texts, name="words.dic", encoding="utf-8"):
    """Of one bag, which is filled up to 100 words by a text of its own."""
    Path(name).write_bytes(content.encode(encoding))
    padding = "pad " * (
        100 - sum(len(re.findall(r"[\w'\u2019\u0301]+|:\)", text)) for text in texts)
    )
    bags = TableDataModule(pd.DataFrame({"bag": "x", "text": [*texts, padding]}), label=None)
    found = measure([read_dictionary(Path(name))], {}, None, bags.corpus.as_bags())
    return {own.name: round(own.of_bags.item(), 9) for own in found}


@pytest.mark.parametrize(
    ("entries", "texts", "counts"),
    [
        ("happy\t1\t2\nsad\t3", ["Happy, happy and unhappy", "SAD!"], (2, 2, 1)),
        ("happ*\t1", ["happy happiness happ unhappy hap #happy"], (4, 0, 0)),
        ("ha*\t1\nhapp*\t2\nhappen\t3", ["hat happy happen happens"], (1, 2, 1)),
        ("*ing\t1\nwom*n\t2", ["sing ingot women woman womb"], (1, 2, 0)),
        ("kind of\t1\nkind\t2\nof\t3", ["kind of kind, and of", "so kind", "of it"], (1, 2, 2)),
        ("give* up\t1\nha ha\t2", ["gives up, given up, give in", "ha ha ha"], (2, 1, 0)),
        ("happy 1 2\nkind of 3\nsad  2", ["happy kind of sad"], (1, 2, 1)),
        ("happy\t\t\t1\t\t2\t\nsad* \t 3 ", ["happy sadly"], (1, 1, 1)),
        ("happy 1\t2\nsad 3", ["happy"], (1, 1, 0)),
        ("\n\nhappy\t1\n\t\t\n\nsad\t2\n\n", ["happy sad"], (1, 1, 0)),
        ("happy\t1\nHappy\t2\nhappy\t1\t1", ["happy happy"], (2, 2, 0)),
        ("happy\t01\t002", ["happy"], (1, 1, 0)),
        ("kind\t<of>1/2\t<of>3/2", ["kind of kind", "of kind words"], (1, 2, 1)),
        ("kind <of>1 3", ["kind of kind"], (1, 0, 2)),
        ("i\t3\nlike\t(03 2)1/2\t(3)1", ["I like it like that", "like"], (1, 2, 1)),
        ("to\t3\n(to) like\t1\nlike\t2", ["to like, like"], (1, 1, 1)),
        ("would\t3\n(3) like*\t1\nlike (this)\t2", ["would liked it, like this, like"], (1, 1, 1)),
        ("can't\t1\ncan\t2\ne-mail\t3", ["can\u2019t can't can e-mail"], (2, 1, 1)),
        ("catch 22\t1\n911\t2\netc.\t3", ["catch 22 911 catch etc."], (1, 1, 1)),
        (":)\t1\nc++\t2\n(:\t3", ["yes :) c++ c (:"], (1, 1, 1)),
        ("CAF\xc9\t1", ["cafe\u0301 caf\xe9"], (2, 0, 0)),
    ],
)
def test_each_form_of_an_entry(entries, texts, counts):
    assert scores(HEADER + entries, *texts) == dict(zip("abc", counts, strict=True))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("ending", ["\r\n", "\r"])
def test_a_file_from_a_spreadsheet_with_spaces_in_its_names(encoding, ending):
    lines = [
        "%\t\t",
        "",
        "01 Positive  Emotion\t",
        "\t2\t\tjoie (G\xe9n\xe9ral)",
        "% ",
        "\xe9t\xe9\t1\t2",
    ]
    found = scores(ending.join(lines), "\xe9t\xe9", encoding=encoding)
    assert found == {"Positive Emotion": 1, "joie (G\xe9n\xe9ral)": 1}


def test_a_script_without_spaces():
    Path("zh.dic").write_text(HEADER + "\u5feb\u4e50*\t1\n\u5feb\t2\n", "utf-8")
    table = pd.DataFrame({"text": ["\u6211\u5f88\u5feb\u4e50\u5feb"]})
    bags = TableDataModule(table, label=None).corpus.as_bags()
    found = measure([read_dictionary(Path("zh.dic"))], {}, None, bags)
    assert [own.of_bags.item() for own in found] == [20, 20, 0]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (
            "term,category,weight\n_intercept,age,23\nlol,age,-50\nmy son,age,300\nson,age,100\n"
            "son,kin,1\nnull,kin,2\n",
            {"age": 23 + (-100 + 300 + 100) / 100, "kin": 0.03},
        ),
        ("Weight;Word\n-0,5;LOL\n2;so*\n4;son\n2;so*", {"lexicon": (-1 + 4 + 2) / 100}),
        ("word\tcategory\nlol\tfun\nson\tkin\nso*\tKin.", {"fun": 0.02, "kin": 0.02}),
        ("term,valence,arousal\nlol,1.5,\nson,1,2", {"valence": 0.04, "arousal": 0.02}),
        ("word,sentiment\nlol,3\nn*l,5", {"sentiment": 0.06}),
        ("word,emotion,association\nlol,joy,1\nlol,fear,0", {"joy": 0.02, "fear": 0}),
        ("DicTerm,fun,kin\nlol,X,\nso*,,X", {"fun": 2, "kin": 2}),
    ],
)
def test_each_form_of_a_lexicon(content, expected):
    assert scores(content, "lol my son lol", "so null", name="lexicon.csv") == expected


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.dic", "happy\t1", "no LIWC dictionary"),
        ("a.dic", HEADER, "lists no words"),
        ("a.dic", HEADER + "happy\t1\nsad\t9", "line 7: 'sad 9' names the category 9"),
        ("a.dic", HEADER + "happy\ta", "line 6.*does not end in the numbers"),
        ("a.dic", HEADER + "happy\ta\t1", "line 6.*no category's number"),
        ("a.dic", HEADER + "catch 2\t1", "may be the phrase 'catch 2'"),
        ("a.dic", "%\n1\ta\n1\tb\n%\nx\t1", "line 3.*has the number of 'a'"),
        ("a.csv", "happy,a,1\nsad,b,2", "no column 'term'"),
        ("a.csv", "term,category,weight\nx,a,high", "row 2: 'high' in 'weight' is no weight"),
        ("a.csv", "term,category,weight\nx,a,1\nx,a,2", "row 3: 'x' already has another weight"),
        ("a.csv", "term,category,beta\nx,a,1", "name it 'weight'"),
    ],
)
def test_what_cannot_be_read_is_named(name, content, cause):
    Path(name).write_text(content)
    with pytest.raises(InputError, match=cause):
        read_dictionary(Path(name))


WORD = st.text("ab", min_size=1, max_size=3)


@given(
    st.dictionaries(st.tuples(WORD, st.booleans()), st.sampled_from("abc"), min_size=1),
    st.lists(WORD, min_size=1, max_size=30),
)
def test_each_word_counts_for_its_closest_entry(entries, words):
    lines = [f"{word}{'*' * wild}\t{'abc'.index(own) + 1}" for (word, wild), own in entries.items()]
    counts = dict.fromkeys("abc", 0)
    for word in words:
        keys = [(word, False), *((word[:n], True) for n in range(len(word), 0, -1))]
        if own := next(filter(None, map(entries.get, keys)), None):
            counts[own] += 1
    assert scores(HEADER + "\n".join(lines), " ".join(words)) == counts


def test_concepts_are_read_as_typed():
    Path("c.yaml").write_text('no: [Yes, "Note: this"]\nalone: Nobody calls.\n', "utf-16")
    assert read_concepts(Path("c.yaml")) == {
        "no": ["Yes", "Note: this"],
        "alone": ["Nobody calls."],
    }
    for content, cause in {
        "a: [x]\na: [y]": "twice",
        "a:\n- Note: this": "colon",
        "a:": "'a'",
        "": "no concept",
    }.items():
        Path("c.yaml").write_text(content)
        with pytest.raises(InputError, match=cause):
            read_concepts(Path("c.yaml"))


def test_a_concept_is_the_mean_cosine_to_its_sentences(real_encoder):
    texts = ["I have nobody to talk to.", "The bus was late.", "We planted tomatoes and beans."]
    table = pd.DataFrame({"bag": ["a", "a", "b"], "text": texts, "label": "x"})
    concepts = {"alone": ["I feel lonely.", "No one calls me."], "garden": ["I grow vegetables."]}
    data = TableDataModule(table, precision="fp32")
    encoder = data.view().encoder
    found = measure(
        [], concepts, encoder, embed(data.corpus, data.corpus.as_bags(), encoder, Path())
    )

    def unit(vectors):
        return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)

    for own, sentences in zip(found, concepts.values(), strict=True):
        ours, theirs = (
            unit(real_encoder.embed(each)[0].astype(float)) for each in (texts, sentences)
        )
        cosines = ours @ unit(theirs.mean(0))
        np.testing.assert_allclose(own.of_bags, [cosines[:2].mean(), cosines[2]], atol=2e-3)
    assert [own.of_texts().argmax() for own in found] == [0, 2]


@pytest.mark.parametrize(
    ("text", "phrase", "marked"),
    [
        ("Cats scatter, (CAT) cat.", ["cat"], ["CAT", "cat"]),
        ("I don\u2019t,\n know", ["don't", "know"], ["don\u2019t, know"]),
        ("long " * 200 + "needle" + " tail" * 200, ["needle"], ["needle"]),
        ("see https://example.org/a now", ["[link]"], ["https://example.org/a"]),
        ("\u6211\u5f88\u5feb\u4e50\u554a" * 2, ["\u5feb", "\u4e50"], ["\u5feb\u4e50"] * 2),
    ],
)
def test_a_quote_marks_the_word_as_it_was_counted(text, phrase, marked):
    quote, spans = excerpt(text, [phrase])
    assert [quote[start:end] for start, end in spans] == marked
    assert len(quote) <= 282
