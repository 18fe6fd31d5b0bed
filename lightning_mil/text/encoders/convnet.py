"""The word and sentence levels of the document ConvNet, as an encoder."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from lightning_mil.bags import TrainingHashes
from lightning_mil.nn.convnet import ConvLevel
from lightning_mil.store.migrations import VERSIONS, check_version, training_hashes_of
from lightning_mil.text.encoders.encoder import Encoder
from lightning_mil.text.terms.tfidf import FEWEST_PEOPLE

SETTINGS_FILE = "convnet.json"
TOKEN = re.compile(r"\w+(?:['\u2019]\w+)?|[!?]")
UNKNOWN = 0


def split_words(text: str) -> list[str]:
    return TOKEN.findall(text.lower())


def common_words(texts: Iterable[str], writers: Iterable[object], most: int) -> list[str]:
    """The most frequent words that several people use. A rarer one may be someone's name."""
    counts, of_each = Counter[str](), defaultdict[object, set[str]](set)
    for text, writer in zip(texts, writers, strict=True):
        counts.update(words := split_words(text))
        of_each[writer].update(words)
    users = Counter(word for words in of_each.values() for word in words)
    shared = sorted(word for word, count in users.items() if count >= FEWEST_PEOPLE)
    return sorted(shared, key=lambda word: -counts[word])[:most]


class ConvNetEncoder(Encoder):
    """Word embeddings, and one convolutional level that makes a sentence embedding of them."""

    pad_id = UNKNOWN
    max_length = 128
    cpu_token_budget = 16384
    rescales = True

    def __init__(self, words: list[str], word_size: int, n_maps: int, width: int, k: int) -> None:
        super().__init__()
        self._settings = {
            "words": words,
            "word_size": word_size,
            "n_maps": n_maps,
            "width": width,
            "k": k,
        }
        self.word_ids = {word: number for number, word in enumerate(words, UNKNOWN + 1)}
        self.word_embeddings = nn.Embedding(len(words) + 1, word_size, padding_idx=UNKNOWN)
        self.word_embeddings.weight.data *= 0.05  # a rare word's random start must not drown it
        self.word_dropout = nn.Dropout(0.0)
        self.sentence_level = ConvLevel(word_size, n_maps, width, k)
        self.n_features = self.sentence_level.n_outputs

    def tokenize(self, texts: Sequence[str]) -> tuple[list[list[int]], list[bool]]:
        ids = [[self.word_ids.get(word, UNKNOWN) for word in split_words(text)] for text in texts]
        return [row[: self.max_length] for row in ids], [len(row) > self.max_length for row in ids]

    def forward(self, token_ids: Tensor, mask: Tensor) -> Tensor:
        kept = self.word_dropout(torch.ones_like(token_ids, dtype=torch.float32))
        words = self.word_embeddings(token_ids) * (kept if self.rescales else kept > 0)[..., None]
        return self.sentence_level(words, mask)  # type: ignore[no-any-return]

    def knows(self, text: str) -> bool:
        return any(word in self.word_ids for word in split_words(text))

    def settings(self) -> dict[str, object]:
        return self._settings

    def save(self, folder: Path) -> None:
        super().save(folder)
        stored = {"version": VERSIONS["convnet"], **self._settings}
        (folder / SETTINGS_FILE).write_text(json.dumps(stored))
        save_file(self.state_dict(), folder / "convnet.safetensors")

    @classmethod
    def load(cls, folder: Path) -> "ConvNetEncoder":
        stored = json.loads((folder / SETTINGS_FILE).read_bytes())
        check_version("convnet", stored.pop("version"), folder)
        stored.pop("trained_on", None)
        encoder = cls(**stored)
        encoder.trained_on = TrainingHashes(**training_hashes_of(folder))
        encoder.load_state_dict(load_file(folder / "convnet.safetensors"))
        return encoder.eval()
