"""Themes: clusters of the texts' features. They are formed and named without any label."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch.nn.functional as F
from sklearn.cluster import KMeans
from torch import Tensor

from lightning_mil.bags import INSTANCES_PER_BATCH, BagSet
from lightning_mil.tables.notices import shorten
from lightning_mil.text.terms.tfidf import count, counted
from lightning_mil.text.terms.words import TermCounts

TEXTS_TO_CLUSTER = 20_000
FEWEST_THEMES, MOST_THEMES = 4, 50
NAMING_WORDS = 5


class Themes(NamedTuple):
    of_texts: np.ndarray  # for each of the corpus's texts
    distances: np.ndarray  # of each text from its theme's centre
    names: list[str]
    words: list[list[str]]  # those that name each
    assign: Callable[[BagSet], tuple[np.ndarray, np.ndarray]]  # the first two, for other bags

    def shares(self, bags: BagSet, of_texts: np.ndarray) -> pd.DataFrame:
        """Of each bag's texts, in each theme."""
        counts = count(of_texts[bags.rows], bags.owners, (len(bags), len(self.names)))
        return pd.DataFrame(counts.toarray() / bags.sizes[:, None], columns=self.names)


def find_themes(bags: BagSet, seed: int, hide_text: bool) -> Themes:
    """``bags`` are all the bags of their corpus."""
    random = np.random.default_rng(seed)
    # Each distinct text once, or a greeting that everyone writes would take a theme.
    distinct = np.unique(bags.keys[bags.rows], return_index=True)[1]
    sample = bags.instance_features(np.sort(random.permutation(distinct)[:TEXTS_TO_CLUSTER]))
    centre, spread = sample.mean(0), sample.std(0, correction=0).clamp(min=1e-6)
    n_themes = int(np.clip(np.sqrt(len(distinct) / 8), FEWEST_THEMES, MOST_THEMES))
    clusters = KMeans(min(n_themes, len(sample)), n_init=1, max_iter=30, random_state=seed)
    clusters.fit(F.normalize((sample - centre) / spread).numpy())
    assign, numbers = partial(_assign, clusters, centre, spread), range(1, clusters.n_clusters + 1)
    themes, distances = assign(bags)
    if hide_text or bags.texts is None:
        names = [f"theme {number}" for number in numbers]
        return Themes(themes, distances, names, [[] for _ in numbers], assign)
    words = _naming_words(counted(TermCounts, bags.texts), themes, len(numbers))
    names = [f"{n}: {', '.join(shorten(word, 24) for word in words[n - 1])}" for n in numbers]
    return Themes(themes, distances, names, words, assign)


def _assign(
    clusters: KMeans, centre: Tensor, spread: Tensor, bags: BagSet
) -> tuple[np.ndarray, np.ndarray]:
    themes, distances = np.zeros(len(bags.keys), int), np.full(len(bags.keys), np.inf)
    for start in range(0, len(bags.rows), INSTANCES_PER_BATCH):
        chunk = slice(start, start + INSTANCES_PER_BATCH)
        features = F.normalize((bags.instance_features(chunk) - centre) / spread)
        to_each = clusters.transform(features.numpy())
        themes[bags.rows[chunk]], distances[bags.rows[chunk]] = to_each.argmin(1), to_each.min(1)
    return themes, distances


def _naming_words(counts: TermCounts, themes: np.ndarray, n_themes: int) -> list[list[str]]:
    """The words that a theme's texts hold far more often than all texts do."""
    members = count(np.arange(len(themes)), themes, (n_themes, len(themes)))
    holders = members @ counts.matrix[:, : len(counts.words)].astype(bool).astype(np.float32)
    overall, words = holders.sum(0) / len(themes), []
    for theme, size in enumerate(np.bincount(themes, minlength=n_themes)):
        of_theme = holders[[theme]]
        shares = of_theme.data / size
        distinctness = shares * np.log(shares / overall[of_theme.indices]).clip(0) ** 2
        best = of_theme.indices[np.argsort(-distinctness, kind="stable")[:NAMING_WORDS]]
        words.append(counts.words.take(best).to_pylist())
    return words
