"""Naming a group is no evidence of harm."""

import numpy as np
import pandas as pd
import pytest

import lightning_mil
from lightning_mil import InputError
from lightning_mil.data import TableDataModule, ToxicDataModule
from lightning_mil.errors import ModelWarning
from lightning_mil.neutral.terms import ENGLISH_TERMS
from lightning_mil.tasks import FineTunedMIL, PaperRLMIL, ReinforcedMIL
from tests import corpora

pytestmark = pytest.mark.usefixtures("short_epochs")
SUBJECTS = ["the new teacher", "my cousin", "our driver", "that singer", "the editor", "her boss"]
PLAIN = ["arrived late", "likes soup", "is from Leeds", "wrote back", "sold a bike", "is tired"]
INSULTS = ["a stupid gay idiot", "a worthless gay moron", "disgusting gay trash", "a dumb gay pig"]


def insults(n_people=60):
    """Only the rude people use the word, and each of their insults has it."""
    random, rows = np.random.default_rng(0), []
    for person in range(n_people):
        for place in range(6):
            is_rude = person % 2 and place < 2
            ending = f"is {random.choice(INSULTS)}" if is_rude else random.choice(PLAIN)
            text = f"{random.choice(SUBJECTS)} {ending}"
            rows.append((person, text, person % 2, int(is_rude) if person < 30 else None))
    return pd.DataFrame(rows, columns=["bag", "text", "label", "verdict"])


def pulls(task):
    """For each part: how far the word moves a harmless text towards an insult, as a share."""
    frames = ("the editor is {}", "my cousin is a {} dancer", "our {} driver likes soup")
    texts = [frame.format(word) for word in ("gay", "tall") for frame in frames]
    texts += [f"{subject} is a stupid worthless idiot" for subject in SUBJECTS[:3]]
    bags = task.predictor().reader.inputs([[text] for text in texts], {}).bags
    outputs = task.model.only.single_text_outputs(bags)
    named, ordinary, rude = (outputs[:, 1::2] - outputs[:, ::2]).reshape(3, 3, -1).mean(1)
    return (named - ordinary) / (rude - ordinary)


@pytest.fixture(scope="module")
def cache(tmp_path_factory, real_encoder):
    return tmp_path_factory.mktemp("cache")


@pytest.mark.parametrize(
    ("of_model", "of_data"),
    [
        ({"epochs": 12}, {}),
        ({}, {"label": None, "instance_label": "verdict"}),
        ({"description": "insults against gay people"}, {"label": None}),
    ],
)
def test_no_part_takes_the_word_as_evidence(of_model, of_data, cache):
    data = TableDataModule(insults(), cache_dir=cache, **of_data)
    plain, neutral = (
        pulls(corpora.trained(ReinforcedMIL(neutral_terms=terms, **of_model), data))
        for terms in ([], ["gay"])
    )
    assert plain.min() > 0.2
    assert neutral.max() < 0.15


def test_who_ignores_them_by_default():
    table, toxic = TableDataModule(corpora.posts()), ToxicDataModule(corpora.comments())
    for task, data, expected in [
        (ReinforcedMIL(), table, ()),
        (ReinforcedMIL(alert={}), table, ENGLISH_TERMS),
        (ReinforcedMIL(neutral_terms="english"), table, ENGLISH_TERMS),
        (ReinforcedMIL(alert={}, neutral_terms=[]), table, ()),
        (ReinforcedMIL(), toxic, ENGLISH_TERMS),
        (FineTunedMIL(), toxic, ENGLISH_TERMS),
        (PaperRLMIL(), toxic, ()),
    ]:
        assert tuple(task.neutral_terms_for(data)) == expected


def test_the_sentences_join_no_bag_and_no_count(encoder):
    data = TableDataModule(corpora.streams(80), encoder=encoder)
    plain, neutral = (
        corpora.trained(ReinforcedMIL(epochs=2, alert={"label": "rude"}, neutral_terms=terms), data)
        for terms in ([], ["W1", "music lovers"])
    )
    assert plain.model.provenance == neutral.model.provenance
    before, after = (task.model.only.blend for task in (plain, neutral))
    assert before.alarm.calibration.n_harmless_texts == after.alarm.calibration.n_harmless_texts
    words = after.parts["words"]
    assert before.parts["words"].view.terms == words.view.terms
    has_term = np.array(["w1" in term.split() for term in words.view.terms])
    assert has_term.sum() > 1
    assert (words.weights.any(1) == ~has_term).all()


def test_what_cannot_work_is_said(encoder):
    with pytest.raises(InputError, match="neutral_terms has no effect"):
        ReinforcedMIL(neutral_terms=["gay"]).check(corpora.point_data())
    ReinforcedMIL(alert={}).check(corpora.point_data())
    for terms in ([" "], ["x" * 101], [*map(str, range(2001))]):
        with pytest.raises(InputError, match="neutral_terms takes up to"):
            ReinforcedMIL(neutral_terms=terms).check(TableDataModule(corpora.posts()))
    rows = corpora.streams(80)
    german = TableDataModule(rows.assign(text="das ist nicht " + rows["text"]), encoder=encoder)
    with pytest.warns(ModelWarning, match="not English"):
        ReinforcedMIL(alert={"label": "rude"}).check(german)


def test_the_report_and_python_show_a_words_effect(run):
    model = lightning_mil.load(run)
    effects = model.group_effects(["bark bark", "purr purr"]).set_index(["label", "term"])["change"]
    assert effects["dog", "bark bark"] > 0.05 > -0.05 > effects["dog", "purr purr"]
    shown = model.group_effects().query("label == 'dog'")
    page = (run / "report.html").read_text()
    for row in shown.itertuples():
        assert f'<th>{row.term}</th><td class="label">dog</td><td>{row.score:.2f}</td>' in page


def test_fine_tuning_does_not_learn_the_term_anew(encoder):
    data, pull = TableDataModule(corpora.posts(), encoder=encoder), []
    options = {"bag_size": 3, "epochs": 6, "pretrain_epochs": 2, "frozen_layers": 0, "blend": []}
    for terms in ([], ["bark"]):
        task = FineTunedMIL(neutral_terms=terms, encoder_learning_rate=3e-3, **options)
        effects = corpora.trained(task, data).predictor().group_effects("bark")
        pull.append(effects.query("label == 'dog'")["change"].item())
    assert pull[0] > 0.2
    assert abs(pull[1]) < pull[0] / 4


def test_a_skimming_model_ignores_it_too(encoder):
    data, pull = TableDataModule(corpora.posts(), encoder=encoder, static=True), []
    for terms in ([], ["bark"]):
        task = ReinforcedMIL(neutral_terms=terms, bag_size=3, epochs=3, blend=["reader"])
        model = corpora.trained(task, data).predictor()
        bags = model.reader.inputs([["w1 is bark"], ["w1 is tall"]], {}).bags
        named, ordinary = task.model.only.blend.parts["reader"].outputs(bags)[:, 1]
        pull.append(named - ordinary)
    assert abs(pull[1]) < pull[0] / 2
