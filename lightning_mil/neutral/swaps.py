"""What changes when a harmless sentence names a group, so that a model can ignore just that.

The sentences join no bag. They show the directions in which such a word moves a text's features,
and each part damps its weights in those.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from sklearn.utils.extmath import randomized_svd
from torch import Tensor

from lightning_mil.neutral.terms import FRAMES, ORDINARY_WORDS, frames_for, sentence

PAIRS, FEWEST_PAIRS_OF_A_TERM = 600, 2
MOST_DIRECTIONS = 96
STRENGTH = 300  # a direction with 1/300 of the swaps' variance keeps half of its weight
Embed = Callable[[list[str]], Tensor]


@dataclass(frozen=True, eq=False)
class Swaps:
    """Sentences with a neutral term, each beside the same sentence with ordinary words."""

    terms: Sequence[str]
    embed: Embed
    embed_selected: Embed  # by the transformer, where ``embed`` is static

    @cached_property
    def pairs(self) -> list[tuple[str, str]]:
        """A frame and a term."""
        random, n = np.random.default_rng(0), max(PAIRS // len(self.terms), FEWEST_PAIRS_OF_A_TERM)
        return [(f, term) for term in self.terms for f in random.permutation(frames_for(term))[:n]]

    @cached_property
    def texts(self) -> list[str]:
        """Those of ``pairs``, and then each frame with each ordinary word."""
        ordinary = [(frame, word) for frame in FRAMES for word in ORDINARY_WORDS]
        return [sentence(*pair) for pair in (*self.pairs, *ordinary)]

    @cached_property
    def features(self) -> Tensor:
        return self.embed(self.texts)

    def damping(self, inputs: np.ndarray) -> np.ndarray:
        """``(inputs, directions)``, for ``damped``. ``inputs`` are ``texts`` as a part reads them.

        The more of the swaps' variance a direction holds, the less of a weight is left in it.
        """
        named, ordinary = np.split(inputs, [len(self.pairs)])
        of_frames = ordinary.reshape(len(FRAMES), len(ORDINARY_WORDS), -1).mean(1)
        moves = named - of_frames[[FRAMES.index(frame) for frame, _ in self.pairs]]
        most = min(MOST_DIRECTIONS, inputs.shape[1] // 4 + 1)
        _, lengths, directions = randomized_svd(moves, most, n_iter=1, random_state=0)
        odds = STRENGTH * lengths**2 / ((moves**2).sum() + 1e-12)
        return np.asarray(directions.T * np.sqrt(odds / (1 + odds)))

    def sample(self, n_pairs: int) -> list[str]:
        """Random sentences with a term, and then the same ones with an ordinary word."""
        pairs = [self.pairs[place] for place in torch.randint(len(self.pairs), [n_pairs])]
        word = ORDINARY_WORDS[int(torch.randint(len(ORDINARY_WORDS), []))]
        return [*(sentence(*pair) for pair in pairs), *(sentence(f, word) for f, _ in pairs)]


def damped(damping: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """``(inputs, outputs)``, shrunk in the directions of ``Swaps.damping``."""
    return np.asarray(weights - damping @ (damping.T @ weights))
