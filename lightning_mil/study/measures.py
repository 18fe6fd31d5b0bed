"""The user's own measures of each bag: a dictionary's categories, and concepts."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F

from lightning_mil.bags import INSTANCES_PER_BATCH, BagSet
from lightning_mil.study.findings import by_bag
from lightning_mil.study.matching import Dictionary, Matches
from lightning_mil.study.questions import Concepts, Questions
from lightning_mil.study.tokens import Tokens
from lightning_mil.text.encoders.encoder import Encoder
from lightning_mil.text.encoders.transformer import TransformerEncoder

SHORT_TEXT = 12  # words. A shorter text is no better an example for being shorter


class Measure(NamedTuple):
    name: str
    source: str
    of_bags: np.ndarray
    of_texts: Callable[[], np.ndarray]  # above 0 where a text is an example of it
    marks: Callable[[int], list[list[str]]]  # the words that show it in a text


def measure(questions: Questions, encoder: Encoder | None, bags: BagSet) -> list[Measure]:
    """``bags`` are all the bags of their corpus. A name that is taken gains its source's."""
    measures, dictionaries, concepts = list[Measure](), questions.dictionaries, questions.concepts
    if dictionaries:
        words = Tokens.of_words(bags.texts)
        for dictionary in dictionaries:
            measures += _categories(dictionary, words, bags)
    if concepts:
        assert encoder is not None
        for name, cosines in zip(concepts, _similarities(concepts, encoder, bags).T, strict=True):
            above_median = partial(np.subtract, cosines, np.median(cosines))
            means = bags.sums(cosines) / bags.sizes
            measures.append(Measure(name, "concepts", means, above_median, lambda text: []))
    uses = Counter(["bag", *questions.codebook, *(each.name for each in measures)])
    return [
        each._replace(name=f"{each.source}: {each.name}") if uses[each.name] > 1 else each
        for each in measures
    ]


def as_table(measures: Sequence[Measure], n_bags: int) -> pd.DataFrame:
    return pd.DataFrame({each.name: each.of_bags for each in measures}, range(n_bags))


def _categories(dictionary: Dictionary, words: Tokens, bags: BagSet) -> list[Measure]:
    matches = Matches(dictionary, bags.texts, words)
    lengths, weights = words.lengths(len(bags.keys)), matches.weights.tocsc()
    totals = (by_bag(bags, matches.counts) @ weights).toarray()
    scores = totals / bags.sums(lengths).clip(1)[:, None] * (100 if dictionary.is_liwc else 1)

    def of_texts(column: int) -> np.ndarray:
        sums = matches.counts @ weights[:, [column]].toarray()[:, 0]
        return np.asarray(sums / lengths.clip(SHORT_TEXT))

    return [
        Measure(
            name,
            dictionary.name,
            scores[:, column] + dictionary.intercepts.get(name, 0.0),
            partial(of_texts, column),
            partial(matches.in_text, category=name),
        )
        for column, name in enumerate(dictionary.categories)
    ]


def _similarities(concepts: Concepts, encoder: Encoder, bags: BagSet) -> np.ndarray:
    """``(instances, concepts)``: the cosine of each text to the mean of a concept's sentences.

    Of several layers, the highest is read. The lower ones measure wording more than meaning.
    """
    top = encoder.top_layer() if isinstance(encoder, TransformerEncoder) else encoder
    each = (torch.from_numpy(top.embed(examples)[0]).float() for examples in concepts.values())
    centres = F.normalize(torch.stack([F.normalize(sentences).mean(0) for sentences in each]))
    starts = range(0, len(bags.rows), INSTANCES_PER_BATCH)
    parts = (bags.instance_features(slice(start, start + INSTANCES_PER_BATCH)) for start in starts)
    cosines = [F.normalize(part[:, -top.n_features :]) @ centres.T for part in parts]
    return torch.cat(cosines).double().numpy()
