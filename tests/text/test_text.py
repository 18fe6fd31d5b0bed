import os

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.feature_extraction.text import TfidfVectorizer

from lightning_mil import InputError
from lightning_mil.corpus.given import corpus_of
from lightning_mil.text.encoders.cache import FeatureCache, text_keys
from lightning_mil.text.encoders.transformer import TransformerEncoder
from lightning_mil.text.sentences import sentence_spans
from lightning_mil.text.terms.characters import Characters
from lightning_mil.text.terms.words import Words
from tests.corpora import FILLER, write_encoder

TEXTS = ["w1 w2 w3", "w4", "w5 " * 50, "w6 w7 " * 5]


def cached(root, encoder, texts):
    cache, keys = FeatureCache(root, encoder), text_keys(texts)
    n_new = cache.fill(pa.array(texts), keys, progress=False)
    return cache.features()[cache.find(keys)], n_new


@pytest.mark.parametrize("pooling", ["mean", "first", "last"])
def test_batched_features_equal_those_of_one_text_at_a_time(encoder, pooling):
    ours = TransformerEncoder(encoder, pooling)
    features, cut = ours.embed(TEXTS)
    assert cut.tolist() == [False, False, True, False]
    for text, vector in zip(TEXTS, features, strict=True):
        tokens = ours.tokenizer(text, truncation=True, max_length=32, return_tensors="pt")
        states = ours.model(**tokens).last_hidden_state[0].detach()
        expected = {"mean": states.mean(0), "first": states[0], "last": states[-1]}[pooling]
        np.testing.assert_allclose(vector, expected, atol=2e-3)


def test_the_default_encoder_knows_its_limit_and_some_english(real_encoder):
    assert real_encoder.max_length == 256
    features = real_encoder.embed(["A dog barks.", "The puppy is loud.", "Taxes rose."])[0]
    dog, puppy, taxes = torch.nn.functional.normalize(torch.from_numpy(features).float())
    assert dog @ puppy > dog @ taxes + 0.2


def test_the_default_encoder_keeps_its_features_in_bf16(real_encoder):
    texts = ["No.", "Please stop blanking this page, or you will be blocked.", "So very long " * 40]
    halved = TransformerEncoder(dtype=torch.bfloat16)
    exact, rounded = (torch.tensor(e.embed(texts)[0]).double() for e in (real_encoder, halved))
    assert torch.cosine_similarity(exact, rounded).min() >= 0.999
    assert halved.fingerprint != real_encoder.fingerprint


def test_a_limit_past_the_models_is_refused(encoder):
    with pytest.raises(InputError, match="reads 3 to 32 tokens"):
        TransformerEncoder(encoder, max_length=33)


@pytest.fixture(scope="module")
def variants(tmp_path_factory):
    """One cache, and encoders that differ in one thing each. All come from the same folder."""
    folder = tmp_path_factory.mktemp("variants")
    name = write_encoder(folder / "encoder")
    encoders = [TransformerEncoder(name), TransformerEncoder(name, "last")]
    encoders += [TransformerEncoder(name, max_length=3)]
    return folder, [*encoders, TransformerEncoder(write_encoder(folder / "encoder", seed=1))]


@given(
    texts=st.lists(
        st.lists(st.sampled_from(FILLER[:3]), min_size=1, max_size=4).map(" ".join), min_size=1
    ),
    which=st.integers(0, 3),
)
def test_the_cache_is_never_stale(variants, texts, which):
    root, encoders = variants
    features, _ = cached(root, encoders[which], texts)
    np.testing.assert_allclose(features, encoders[which].embed(texts)[0], atol=2e-3)


def test_each_text_is_embedded_once_and_a_torn_write_is_dropped(encoder, tmp_path):
    ours = TransformerEncoder(encoder)
    first, n_new = cached(tmp_path, ours, TEXTS[:2] * 3)
    assert n_new == 2
    for file in FeatureCache(tmp_path, ours).folder.glob("*.*"):
        with file.open("ab") as torn:
            torn.write(b"\xff" * 7)
    features, n_new = cached(tmp_path, ours, TEXTS)
    assert n_new == 2
    np.testing.assert_array_equal(features[:2], first[:2])
    np.testing.assert_allclose(features, ours.embed(TEXTS)[0], atol=2e-3)


def test_sentences_keep_their_offsets():
    document = ' Mr. Bean was "great." I didn\'t mind<br /><br />Really?! Yes'
    sentences = [document[start:end] for start, end in sentence_spans(document)]
    assert sentences == ['Mr. Bean was "great."', "I didn't mind", "Really?!", "Yes"]


@given(st.text("aB .!?\n\"'-(\u200b\x85\xe9", max_size=60))
def test_splitting_loses_only_spaces(document):
    pieces = [document[start:end] for start, end in sentence_spans(document)]
    assert "".join("".join(pieces).split()) == "".join(document.split())


def bags_of(texts):
    return corpus_of(texts).as_bags()


def test_tfidf_equals_scikit_learns():
    train = ["The cat, the hat.", "the cat sat; caf\xe9!", "A hat? CAF\xc9 -- the  cat", "!!!"]
    train += ["caf\xe9 hat", "he sat"]
    new = ["the cat the cat's hat", "nothing known", "hat the"]
    ours = Words.fit(bags_of([[text] for text in train]))
    options = {"ngram_range": (1, 2), "sublinear_tf": True, "token_pattern": r"[\w']+", "min_df": 3}
    theirs = TfidfVectorizer(**options).fit(train)
    assert sorted(ours.terms) == sorted(theirs.vocabulary_)
    expected = theirs.transform(new).toarray()[:, [theirs.vocabulary_[t] for t in ours.terms]]
    found = ours.transform(bags_of([[text] for text in new])).toarray()
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_accents_count_alike_however_they_are_encoded():
    assert Words.fit(bags_of([["caf\xe9"], ["cafe\u0301"], ["CAF\xc9"]])).terms == ["caf\xe9"]


@pytest.mark.parametrize(
    ("one", "other", "shared"),
    [
        ("我要退款了", "请退款给App", {"退", "款", "退 款"}),
        ("これはバグ", "バグだ", {"バ", "グ", "バ グ"}),
        ("ดีมาก", "ไม่ดี", {"ดี"}),
    ],
)
def test_texts_without_spaces_share_their_letters_and_pairs(one, other, shared):
    assert set(Words.fit(bags_of([[one], [other], [one]])).terms) == shared


@given(
    st.lists(
        st.text("abAB .\xe9\u6f22\U0001f642", min_size=1, max_size=14).filter(str.strip), min_size=2
    )
)
def test_character_tfidf_gives_scikit_learns_inner_products(texts):
    texts = [*texts, *["abba"] * 3]
    bags = bags_of([[text] for text in texts])
    ours = Characters.fit(bags).transform(bags)
    options = {"analyzer": "char_wb", "ngram_range": (3, 5), "sublinear_tf": True, "min_df": 3}
    theirs = TfidfVectorizer(**options).fit_transform(texts)
    np.testing.assert_allclose((ours @ ours.T).toarray(), (theirs @ theirs.T).toarray(), atol=1e-5)


def test_the_hash_of_a_character_run_never_changes():
    assert Characters.fit(bags_of([["a"], ["A"], ["a"]])).terms.tolist() == [3719973275055785077]


@pytest.mark.parametrize("kind", [Words, Characters])
def test_instances_share_their_bags_tfidf_exactly(kind):
    bags = bags_of([["a b a", "b c", "?"], ["c a b"], ["a a b", "z"]])
    vocabulary = kind.fit(bags)
    shares = vocabulary.shares(bags, np.eye(len(vocabulary.idf)))
    np.testing.assert_allclose(bags.sums(shares), vocabulary.transform(bags).toarray(), atol=1e-6)
    assert shares.any(1).tolist() == [True, True, False, True, True, False]


@pytest.mark.parametrize("n_bytes", [0, 100, 130])
def test_rows_that_were_cut_off_are_embedded_again(n_bytes, encoder, tmp_path):
    ours = TransformerEncoder(encoder)
    cached(tmp_path, ours, TEXTS[:3])
    os.truncate(FeatureCache(tmp_path, ours).folder / "features.f16", n_bytes)
    cached(tmp_path, ours, TEXTS[3:])
    features, n_new = cached(tmp_path, ours, TEXTS)
    assert n_new == 3 - n_bytes // 64
    np.testing.assert_allclose(features, ours.embed(TEXTS)[0], atol=2e-3)
