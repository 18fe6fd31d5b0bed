"""Long texts are read whole, as passages, and results still speak of the user's rows."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lightning_mil
from lightning_mil import InputError, tasks
from lightning_mil.data import TableDataModule
from lightning_mil.store import example
from lightning_mil.tasks import ReinforcedMIL
from lightning_mil.text.passages import PassageRule
from lightning_mil.text.terms.spelling import words_in
from tests.corpora import SIGNALS, filler, plain_trainer, streams, trained

PIECES = ["word ", "x" * 50, ". ", ", ", "\n", " " * 70, "\u732b" * 9, "\u3002", "\U0001f600"]


@pytest.mark.parametrize("by_sentence", [False, True])
@given(st.lists(st.sampled_from(PIECES), max_size=80).map("".join), st.integers(9, 200))
def test_passages_are_short_and_make_up_the_text(by_sentence, text, longest):
    edges = PassageRule(longest, by_sentence).edges(text := f"{text}end")
    passages = [text[start:end] for start, end in pairwise(edges)]
    assert "".join(passages) == text
    assert all(0 < len(passage.strip().encode()) <= longest for passage in passages)
    assert (len(passages) == 1) >= (len(text.encode()) <= longest)


@pytest.mark.parametrize("by_sentence", [False, True])
@pytest.mark.parametrize("sentence", ["A few plain words, and more. ", "\u732b\u3067\u3059\u3002"])
def test_passages_end_where_sentences_do(sentence, by_sentence):
    edges = PassageRule(360, by_sentence).edges(sentence * 100)
    assert len(edges) > 4
    assert not any(edge % len(sentence) for edge in edges)


def test_by_sentence_a_remark_is_a_passage_of_its_own():
    harmless = "The committee met on a Tuesday, and its minutes were filed soon afterwards. "
    remark = "Nobody as foolish as you should ever be let near an article again! "
    text = harmless * 5 + remark + harmless * 4
    passages = [text[start:end] for start, end in pairwise(PassageRule(360, True).edges(text))]
    assert passages == [harmless] * 5 + [remark] + [harmless] * 4


def long_posts(n_bags, seed=0):
    """Of each bag's three posts, the second gives its class away, far past the encoder's limit."""
    random, rows = np.random.default_rng(seed), []
    for bag in range(n_bags):
        label = ("cat", "dog")[bag % 2]
        sentences = [f"{filler(random, 12)} ." for _ in range(14)]
        sentences[random.integers(8, 14)] = f"{SIGNALS[label]} " * 10 + "."
        texts = [filler(random), " ".join(sentences), filler(random, 60)]
        rows += [(f"u{bag}", text, label, int(place == 1)) for place, text in enumerate(texts)]
    return pd.DataFrame(rows, columns=["bag", "text", "label", "witness"])


def test_the_encoder_reads_the_end_of_a_long_text_unless_given_a_budget(encoder):
    scores, notes = {}, {}
    for budget in (None, 32):
        data = TableDataModule(long_posts(120), encoder=encoder, max_length=budget, folds=3)
        model = trained(tasks.ReinforcedMIL(bag_size=2, epochs=6, blend=[]), data).model
        test = data.view().bags("test")
        scores[budget] = model.only.metrics("test", test, model.read(test))["auroc"]
        notes[budget] = " ".join(data.corpus.notes)
    assert scores[None] > 0.95
    assert scores[32] < 0.75
    assert "passages" in notes[None]
    assert "cut at" not in notes[None]
    assert "texts cut at 32 tokens" in notes[32]


@pytest.mark.parametrize("method", ["fast", "skim", "rl-finetune"])
def test_results_speak_of_rows_and_mark_the_passage(method, encoder, cli, visit, tmp_path):
    long_posts(60).to_csv("old.csv", index=False)
    (new := long_posts(10, seed=1)).to_csv("new.csv", index=False)
    options = [f"--config=methods/{method}", "--model.bag_size=2", "--data.witness=witness"]
    cli("fit", "--data.path=old.csv", f"--data.encoder={encoder}", *options, "--out=run")
    cli("explain", "--run=run", "--data.path=new.csv", "--out=out")
    cli("predict", "--run=run", "--data.path=new.csv", "--output=p.csv")
    evidence, predicted = pd.read_csv("out/evidence.csv"), pd.read_csv("p.csv")
    assert evidence["text"].tolist() == new["text"].tolist()
    assert (predicted["n_texts"] == 3).all()
    assert predicted["prediction"].tolist() == ["cat", "dog"] * 5
    assert evidence["passage_start"].isna().tolist() == [True, False, False] * 10
    for row, label in zip(evidence[1::3].itertuples(), predicted["prediction"], strict=True):
        assert SIGNALS[label] in row.text[int(row.passage_start) : int(row.passage_end)]
    first_bag = visit(tmp_path / "out/report.html").locator(".list details").first
    first_bag.evaluate("details => details.open = true")
    assert "purr" in first_bag.locator("u").first.inner_text()
    logits = evidence.groupby("bag", sort=False)[["score_cat", "score_dog"]].sum()
    chances = 1 / (1 + np.exp(logits["score_cat"] - logits["score_dog"]))
    np.testing.assert_allclose(chances, predicted["p_dog"], atol=1e-3)
    bags = new.groupby("bag", sort=False)["text"].agg(list)
    of_python = lightning_mil.load("run").predict_proba(bags)[:, 1]
    np.testing.assert_allclose(of_python, predicted["p_dog"], atol=0.02)


@pytest.mark.usefixtures("without_reports")
def test_a_remark_in_a_long_post_raises_an_alert_as_it_does_alone(encoder):
    data = TableDataModule(streams(200), encoder=encoder)
    lightning_mil.fit(data, "run", tasks.ReinforcedMIL(bag_size=3, alert={"label": "rude"}))
    random, rows = np.random.default_rng(1), []
    for person in range(20):
        for _ in range(3):
            remark = f"{filler(random)} {'awful ' * 8}."
            sentences = [f"{filler(random)} ." for _ in range(40)]
            rows.append((f"calm{person}", " ".join(sentences)))
            sentences.insert(2 * person, remark)
            rows += [(f"alone{person}", remark), (f"hidden{person}", " ".join(sentences))]
    queue = lightning_mil.load("run").monitor(pd.DataFrame(rows, columns=["bag", "text"]))
    alerted = queue.groupby(queue["bag"].str.rstrip("0123456789"))["alert"].sum()
    assert (queue["n_texts"] == 3).all()
    assert alerted["alone"] == 20
    assert alerted["hidden"] >= 17
    assert alerted["calm"] <= 2


@pytest.mark.usefixtures("without_reports")
def test_a_model_with_alerts_reads_sentences_wherever_it_is_used(encoder, cli):
    long_posts(80).to_csv("old.csv", index=False)
    new = long_posts(6, seed=1)
    options = [f"--data.encoder={encoder}", "--alert.label=dog", "--model.epochs=3"]
    cli("fit", "--data.path=old.csv", *options, "--out=run")
    task = ReinforcedMIL.load_from_checkpoint("run/checkpoints/main-best.ckpt")
    assert lightning_mil.load("run").reader.encoder.passage_rule.by_sentence
    bags = new.groupby("bag", sort=False)["text"].agg(list).tolist()
    wanted = lightning_mil.load("run").predict_proba(bags)[:, 1]
    batches = plain_trainer().predict(task, TableDataModule(new, encoder=encoder))
    np.testing.assert_allclose(task.predictions(batches)["p_dog"], wanted, atol=0.02)
    cli("export", "--run=run", "--out=out", "--without_alerts=true")
    exported = [example.Model(Path("out")).columns(bag)["p_dog"] for bag in bags]
    np.testing.assert_allclose(exported, wanted, atol=0.02)


@pytest.mark.parametrize("name", ["PaperRLMIL", "SupervisedMIL", "MeanMLP", "InstanceTransfer"])
def test_the_papers_methods_keep_the_papers_features(name, encoder):
    def features(kind, **options):
        data = TableDataModule(long_posts(24), encoder=encoder, **options)
        schema = trained(kind(), data, max_epochs=1).model.schema
        return schema.n_features, schema.encoder.passages

    assert features(getattr(tasks, name)) == (32, False)
    assert features(getattr(tasks, name), layers="lower", passages=True) == (64, True)


def test_passages_and_a_budget_exclude_each_other():
    with pytest.raises(InputError, match="max_length"):
        TableDataModule(long_posts(4), passages=True, max_length=20)


@pytest.mark.parametrize(
    ("chunk", "words"),
    [
        ("can't,", ["can't"]),
        ("i\u2019m", ["i'm"]),
        ("'quoted'", ["quoted"]),
        ("it&#39;s", ["it's"]),
        ("&amp;", []),
        ("&amp;amp;", []),
        ("r&amp;b", ["r&b"]),
        ("(#metoo)", ["#metoo"]),
        ("@ann:", ["@ann"]),
        ("see:https://t.co/a?b=1&amp;c=2", ["see", "[link]"]),
        ("www.example.org/page", ["[link]"]),
        ("sad\U0001f62d\U0001f62d", ["sad", "\U0001f62d", "\U0001f62d"]),
        ("\u2764\ufe0f", ["\u2764"]),
        ("\U0001f469\U0001f3fd\u200d\U0001f4bb", ["\U0001f469\U0001f3fd\u200d\U0001f4bb"]),
        ("\U0001f1eb\U0001f1f7", ["\U0001f1eb\U0001f1f7"]),
        (":-)", [":-)"]),
        ("end.<br", ["end"]),
    ],
)
def test_words_are_as_people_write_them(chunk, words):
    assert words_in(chunk, as_written=True) == words
