"""How far a model's score moves when a harmless sentence names a group."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.special import softmax

from lightning_mil.corpus.embedding import bags_for
from lightning_mil.corpus.given import corpus_of
from lightning_mil.model.bag_model import BagModel
from lightning_mil.text.encoders.encoder import Encoder

# No model is trained to ignore a term in these sentences, or against these ordinary words.
SENTENCES = ("One of my oldest friends is {}.", "The {} family across the road grows tomatoes.")
ORDINARY_WORDS = ("polite", "musical", "sporty")
GROUP_TERMS = (
    *("gay", "lesbian", "transgender", "female", "male", "black", "white", "Asian", "Mexican"),
    *("Muslim", "Jewish", "Christian", "disabled", "elderly"),
)


def group_effects(
    model: BagModel, encoder: Encoder | None, terms: Sequence[str] = GROUP_TERMS
) -> pd.DataFrame:
    """A row for each target, class and term. Each word's sentences are read as one bag."""
    words = [*terms, *ORDINARY_WORDS]
    corpus = corpus_of([[sentence.format(word) for sentence in SENTENCES] for word in words])
    bags, rows = bags_for(model.schema, encoder, corpus, None, None), []
    for target_model in model:
        target, outputs = target_model.target, target_model.read(bags).outputs[0].numpy()
        scores, ordinary = np.split(softmax(outputs, 1) if target.labels else outputs, [len(terms)])
        for place, label in enumerate(target.labels or [None]):
            rows += [
                (target.name, label, term, score, score - ordinary[:, place].mean())
                for term, score in zip(terms, scores[:, place], strict=True)
            ]
    return pd.DataFrame(rows, columns=["target", "label", "term", "score", "change"])
