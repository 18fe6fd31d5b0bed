"""Dictionaries as they are really written, against counts worked out by hand."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_mil import InputError
from lightning_mil.corpus.embedding import embed
from lightning_mil.data import TableDataModule
from lightning_mil.study.dictionaries import read_dictionary
from lightning_mil.study.measures import measure
from lightning_mil.study.questions import Questions
from lightning_mil.study.quotes import excerpt
from lightning_mil.verdicts.codebook import read_codebook

HEADER = "%\n1\ta\n2\tb\n3\tc\n%\n"


def scores(content, *texts, name="words.dic", encoding="utf-8"):
    """Of one bag, which is filled up to 100 words by a text of its own."""
    Path(name).write_bytes(content.encode(encoding))
    padding = "pad " * (
        100 - sum(len(re.findall(r"[\w'\u2019\u0301]+|:\)", text)) for text in texts)
    )
    bags = TableDataModule(pd.DataFrame({"bag": "x", "text": [*texts, padding]}), label=None)
    found = measure(Questions([read_dictionary(Path(name))]), None, bags.corpus.as_bags())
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


def measured(content, texts, name="words.dic"):
    """Each text is a bag."""
    Path(name).write_text(content, "utf-8")
    table = pd.DataFrame({"bag": [f"b{n:03}" for n in range(len(texts))], "text": texts})
    bags = TableDataModule(table, label=None).corpus.as_bags()
    return measure(Questions([read_dictionary(Path(name))]), None, bags)


@pytest.mark.parametrize(
    ("entry", "shares"),
    [
        (
            "敵*",
            {"素敵 な 家": 0, "素敵な家": 0, "無敵だ": 0, "敵が来た": 1 / 4, "敵 が 来た": 1 / 3},
        ),
        ("楽", {"楽しかったです": 0, "音楽が好き": 0, "仕事が楽です": 1 / 4}),
        ("楽し*", {"楽しかったです。": 1 / 3, "とても 楽しい 一日": 1 / 3}),
        ("東京", {"東京都に行く": 1 / 4, "東京都 に 行く": 0, "えっと 東京に行きました": 1 / 6}),
        ("東京都", {"東京都に行く": 1 / 4, "東京都 に 行く": 1 / 3, "東京、都に行く": 0}),
        ("コーヒー", {"コーヒーを飲む": 1 / 3, "コーヒー を 飲む": 1 / 3}),
        ("快乐*", {"我很快乐": 1 / 3, "我 很 快乐": 1 / 3}),
        ("快", {"我很快乐": 0, "我 很 快乐": 0}),
        ("我", {"他是我的朋友": 1 / 5, "我们是朋友": 0}),
        ("ตา", {"เขาตาย": 0, "ฉันรักตา": 1 / 3}),
        ("รู้*", {"ฉันรู้สึกดี": 1 / 3}),
        ("amour", {"pour l'amour": 1 / 3, "d\u2019amour": 1 / 2, "glamour": 0}),
        ("amore", {"dell'amore": 1 / 2}),
        ("j'", {"j'aime ça": 1 / 3}),
        ("qu'*", {"qu'il": 1 / 2, "quand": 0}),
        ("c'est", {"c'est bon": 1 / 3, "est": 0}),
        ("mon", {"c'mon": 0}),
        ("kind of", {f"kind{mark}of it": 0 for mark in [". ", "! ", "?", ", ", "; ", "… ", "。"]}),
        (
            "kind of",
            {f"kind{mark}of it": 0 for mark in [" - ", "--", ") ", "\n\n", "<br>", " :) "]},
        ),
        ("kind of", {f"kind{mark}of it, too.": 1 / 4 for mark in [" ", "-", "\n", "&nbsp;"]}),
        ("kind\t<of>", {"kind. Of course": 0, "kind of": 1 / 2}),
        ("(to) like", {"want to. Like it": 0, "to like": 1 / 2}),
        ("u.s. army", {"the U.S. Army": 1 / 4}),
        (":(", {"too bad:(": 1 / 3, "too bad :(": 1 / 3, "bad:((": 1 / 2, "note:(see it)": 0}),
        (":(", {"bad:(:(": 2 / 3, "bad!:(.": 1 / 2, "残念:(": 1 / 2}),
        (":-/", {"well:-/ no": 1 / 2, "well:-)": 0}),
        (":/", {"see https://example.org/:/": 0}),
        ("<3", {"you<3": 1 / 2, "you &lt;3": 1 / 2, "2<3": 0, "x<30": 0, "x<3.5": 0}),
        ("):", {"oh ):": 1, "(above):": 0}),
        ("d:", {"oh D:": 1 / 2, "said:": 0, "I'd:": 0}),
        ("c++", {"I like c++, too": 1 / 4, "abc++": 0}),
        ("www.example.com", {"see https://example.org/a": 0, "(https://example.com/).": 1}),
        ("https://example.org/a", {"www.example.org/a, yes": 1 / 2, "www.example.org/ab": 0}),
        ("https://example.org/東京", {"www.example.org/東京": 1, "www.example.org/大阪": 0}),
        ("www.example.org/*", {"https://example.org/a": 1, "https://example.com/a": 0}),
        ("http*", {"see www.example.org": 1 / 2}),
    ],
)
def test_an_entry_matches_only_what_a_reader_would_count(entry, shares):
    line = entry + ("1" if "\t" in entry else "\t1")
    found = measured(HEADER + line, [*shares])[0].of_bags
    assert dict(zip(shares, found / 100, strict=True)) == pytest.approx(shares)


def test_in_a_divided_corpus_a_long_word_stays_whole():
    texts = [
        "私 は 今日 も 元気 です",
        "昨日 は 雨 が 降っ た",
        "東京都",
        "東京都庁前 まで",
        "東京 へ",
    ]
    assert [*measured(HEADER + "東京\t1", texts)[0].of_bags] == [0, 0, 0, 0, 50]


def test_a_run_of_any_length_is_divided():
    assert measured(HEADER + "猫\t1", ["猫が来た" * 9000])[0].of_bags.item() == pytest.approx(
        25, 0.01
    )


@pytest.mark.parametrize(
    ("entry", "text", "marked"),
    [
        ("楽し*", "昨日は楽しかったです", "楽しかっ"),
        ("u.s. army", "The U.S. Army left", "U.S. Army"),
        ("c++", "I like C++ and c", "C++"),
        (":)", "yes :) no", ":)"),
        ("www.example.org", "see https://example.org now", "https://example.org"),
    ],
)
def test_a_match_is_marked_in_its_quote(entry, text, marked):
    quote, spans = excerpt(text, measured(f"{HEADER}{entry}\t1", [text])[0].marks(0))
    assert [quote[start:end] for start, end in spans] == [marked]


RATINGS = "\t0.5\t[1, 1, 2, 1, 1, 2, 1, 1, 2, 1]\n"
EMOTIONS = "fun\tjoy\t1\nfun\tfear\t0\nword\tjoy\t0\nword\tfear\t1\n"
PROSE = "A lexicon, version 1\n\nEach line has a word, a category, and a flag.\n.....\n\n"


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", "calm\t2\nfun\t4\nno fun\t-3\n", {"a": 0.03}),
        ("a.txt", "word\t1\nvalue\t1\nfun\t4\nno fun\t0\n", {"a": 0.05}),
        ("a.csv", "calm;1,5\nfun;0,5\n", {"a": 0.025}),
        ("a.csv", "word,value\nfun,4\nno fun,-3\n", {"a": 0.01}),
        ("a.csv", "term,weight\nfun,4\nno fun,-3\n", {"a": 0.05}),
        ("a.txt", f"calm\t1.3{RATINGS}:,(\t-2.0{RATINGS}calm\t1.7{RATINGS}", {"a": -0.005}),
        ("a.tsv", "term\tweight\nfun\t1.6\ncalm\t1.3\nfun\t1.2\n", {"a": 0.041}),
        ("a.tsv", "term\tweight\nfun\t0\nFUN\t3\n", {"a": 0.03}),
        ("a.txt", "My words\t\n\t\ncalm\t2\n\nfun\t4\n", {"a": 0.1}),
        ("a.txt", EMOTIONS, {"joy": 0.02, "fear": 0.01}),
        ("a.txt", PROSE + EMOTIONS * 2, {"joy": 0.02, "fear": 0.01}),
        ("a.txt", "fun\t0.75\tjoy\ncalm\t0.5\ttrust\n", {"joy": 0.015, "trust": 0.005}),
        ("a.txt", "term\tscore\tAffectDimension\nfun\t0.75\tjoy\n", {"joy": 0.015}),
        ("a.txt", "word\temotion\temotion-intensity-score\nfun\tjoy\t0.75\n", {"joy": 0.015}),
        (
            "my-VAD.txt",
            "calm\t0.9\t0.1\t0.3\n",
            {"valence": 0.009, "arousal": 0.001, "dominance": 0.003},
        ),
        ("a.csv", "_intercept,age,20\nfun,age,4\nno fun,age,-3\n", {"age": 20.05}),
        ("a.dicx", "Entry,Food,Music\ncalm,X,\nfu*,,X\n", {"Food": 1, "Music": 2}),
        ("a.csv", "Entry,Food,Music\ncalm,X,\nfu*,,X\n", {"Food": 1, "Music": 2}),
        ("a.dicx", "Entry,emotion,value\nfun,1,0\nfun,0,1\n", {"emotion": 2, "value": 2}),
        ("a.dicx", "DicTerm,Word,b\n(no) fun,X,\nfun,,X\nword,X,\n", {"Word": 2, "b": 1}),
        ("a.dicx", "Entry,Food\ncalm,0.5\nfun,\n", {"Food": 0.5}),
        ("a.csv", "term,category\ncalm,1\nfun,2\nword,3\n", {"1": 0.01, "2": 0.02, "3": 0.01}),
        ("a.csv", "word,emotion,notes\ncalm,1,\nfun,2,new\n", {"1": 0.01, "2": 0.02}),
        ("a.csv", "term,topic,weight\ncalm,1,3\nfun,2,4\n", {"1": 0.03, "2": 0.08}),
        ("a.csv", "term,1,2\ncalm,3,\nfun,,4\n", {"1": 0.03, "2": 0.08}),
        ("a.csv", "term,emotion,work\ncalm,1,0\nfun,1,1\n", {"emotion": 0.03, "work": 0.02}),
    ],
)
def test_lexicons_as_they_are_published(name, content, expected):
    assert scores(content, "no fun, fun", "a calm word :,(", name=name) == expected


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
        pytest.param("a.dic", HEADER + "soup" + "\t1" * 200_000 + "\tx", "does not end", id="long"),
        ("a.txt", "happy\nword\nsad", "no column 'term'"),
        ("a.csv.gz", "term\nhappy", "cannot be read"),
        ("a.csv", "Wort,Wert\nhappy,1\nsad,2", "no column 'term'"),
        ("a.txt", "happy\t0.5\t12\t3\nsad\t-1\t2\t9", "Give it a header"),
        ("a.txt", "happy\t2\nsad\tlow\nglad\t1", "row 2: 'low' in 'score' is no weight"),
        ("a.txt", "happy\t2\nsad -2\nglad\t1", "row 2"),
        ("a.csv", "word,sentiment\nx,2\ny,NA", "row 3: 'NA' in 'sentiment' is no weight"),
        ("a.csv", "term,weight\nx,1e999", "is no weight"),
        ("a.csv", "term,category,strength\nx,a,high", "if 'strength' holds the weights"),
        ("a.csv", "term,category,beta\nx,a,1\ny,a,n/a", "if 'beta' holds the weights"),
        ("a.csv", "term,topic,beta\nx,1,0.5\ny,2,0.1", "if 'beta' holds the weights"),
        ("a.csv", "term,category,weight\nx,a,high", "row 2: 'high' in 'weight' is no weight"),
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
    assert read_codebook(Path("c.yaml")) == {
        "no": ("Yes", "Note: this"),
        "alone": ("Nobody calls.",),
    }
    for content, cause in {
        "a: [x]\na: [y]": "twice",
        "a:\n- Note: this": "colon",
        "a:": "'a'",
        "": "no concept",
    }.items():
        Path("c.yaml").write_text(content)
        with pytest.raises(InputError, match=cause):
            read_codebook(Path("c.yaml"))


def test_a_concept_is_the_mean_cosine_to_its_sentences(real_encoder):
    texts = ["I have nobody to talk to.", "The bus was late.", "We planted tomatoes and beans."]
    table = pd.DataFrame({"bag": ["a", "a", "b"], "text": texts, "label": "x"})
    concepts = {"alone": ["I feel lonely.", "No one calls me."], "garden": ["I grow vegetables."]}
    data = TableDataModule(table, precision="fp32")
    encoder = data.view().encoder
    found = measure(
        Questions(concepts=concepts),
        encoder,
        embed(data.corpus, data.corpus.as_bags(), encoder, Path()),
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


def test_concepts_may_be_typed_in_place_of_a_file():
    questions = Questions.read(concepts=(typed := "{alone: Nobody calls.}"))
    assert (questions.concepts, questions.files) == ({"alone": ("Nobody calls.",)}, [])
    assert questions.options == {"concepts": typed}
