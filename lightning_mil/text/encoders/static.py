"""Static features: a text is the sum of what the transformer makes of each token alone."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file
from torch import Tensor

from lightning_mil.bags import offsets_of
from lightning_mil.tables.files import replacing
from lightning_mil.text.encoders.encoder import Encoder
from lightning_mil.text.encoders.transformer import CHARACTERS_PER_TOKEN, TransformerEncoder
from lightning_mil.text.terms.tfidf import by_text

TABLE_FILE = "static.safetensors"
CACHED_TABLE_FILE = "static-v1.safetensors"  # the whole table, beside the cached features
TOKENS_TO_CENTRE = 1024
LARGEST_WHOLE_TABLE = 65536  # of a larger vocabulary, only the tokens that were met are saved
MOST_REMEMBERED = 300_000  # words


def special_tokens_of(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The tokens that it puts before a text, and after it."""
    probe = tokenizer("a", return_special_tokens_mask=True)
    ids, is_mark = probe["input_ids"], probe["special_tokens_mask"]
    first, last = (side.index(0) if 0 in side else 0 for side in (is_mark, is_mark[::-1]))
    return ids[:first], ids[len(ids) - last :]


class WordTokens:
    """Tokenizes each distinct word once, since without a transformer that is most of the work.

    It gives the tokenizer's own tokens, for one that ``suits``.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.known = tokenizer, dict[str, tuple[int, ...]]()
        self.before, self.after = special_tokens_of(tokenizer)

    @staticmethod
    def suits(tokenizer: Any) -> bool:
        """Whether nothing reaches across a space, as in BERT's family."""
        backend = getattr(tokenizer, "backend_tokenizer", None)
        return (
            backend is not None
            and type(backend.pre_tokenizer).__name__ == "BertPreTokenizer"
            and type(backend.normalizer).__name__ == "BertNormalizer"
            and tokenizer.truncation_side == "right"
            and not any(" " in token for token in tokenizer.get_added_vocab())
        )

    def tokenize(self, texts: Sequence[str], max_length: int) -> tuple[list[list[int]], list[bool]]:
        room = max_length - len(self.before) - len(self.after)
        split = [text.split(" ") for text in texts]
        tokens = self._tokens_of([words[: room + 1] for words in split])
        for place, words in enumerate(split):
            if len(tokens[place]) <= room < len(words) - 1:  # some of its words have no token
                (tokens[place],) = self._tokens_of([words])
        cut = [len(ids) > room for ids in tokens]
        return [self.before + ids[:room] + self.after for ids in tokens], cut

    def _tokens_of(self, texts: list[list[str]]) -> list[list[int]]:
        if len(self.known) > MOST_REMEMBERED:
            self.known.clear()
        if new := list(set(chain.from_iterable(texts)).difference(self.known)):
            backend = self.tokenizer.backend_tokenizer
            backend.no_truncation()
            backend.no_padding()
            encoded = backend.encode_batch_fast(new, add_special_tokens=False)
            self.known.update(zip(new, (tuple(each.ids) for each in encoded), strict=True))
        return [list(chain.from_iterable(map(self.known.__getitem__, words))) for words in texts]


class StaticEncoder(Encoder):
    """Each token's row is centred, and counts by its rarity and the root of its count.

    A row is made when its token is first met, from the highest layer that the transformer reads.
    """

    def __init__(self, transformer: TransformerEncoder, folder: Path) -> None:
        super().__init__()
        self.transformer, tokenizer = transformer, transformer.tokenizer
        self.dtype, self.trained_on = transformer.dtype, transformer.trained_on
        self.max_length, self.pad_id = transformer.max_length, transformer.pad_id
        self.layers, self.passage_rule = transformer.layers, transformer.passage_rule
        self.n_features = transformer.top_layer().n_features
        self.table = np.zeros((len(tokenizer), self.n_features), np.float32)
        self.is_made = np.zeros(len(self.table), dtype=bool)
        self.special_tokens = before, after = special_tokens_of(tokenizer)
        self.is_made[[*tokenizer.all_special_ids, *before, *after]] = True  # as zeros
        is_plain = WordTokens.suits(tokenizer) and not getattr(transformer, "prompt", "")
        self.word_tokens = WordTokens(tokenizer) if is_plain else None
        if (folder / TABLE_FILE).is_file():
            self._read_table(folder / TABLE_FILE)

    def tokenize(self, texts: Sequence[str]) -> tuple[list[list[int]], list[bool]]:
        if self.word_tokens is None:
            return self.transformer.tokenize(texts)
        most = self.max_length * CHARACTERS_PER_TOKEN
        tokens, over = self.word_tokens.tokenize([text[:most] for text in texts], self.max_length)
        return tokens, [cut or len(text) > most for cut, text in zip(over, texts, strict=True)]

    def embed(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        tokens, cut = self.tokenize(texts)
        ids = np.fromiter(chain.from_iterable(tokens), np.int64)
        counts = by_text(ids, offsets_of(np.array([*map(len, tokens)])), len(self.table))
        self.make(counts.indices)
        return (counts.sqrt() @ self.table).astype(np.float16), np.array(cut, dtype=bool)

    def forward(self, token_ids: Tensor, mask: Tensor) -> Tensor:
        """The same as ``embed``, for rows that are made."""
        counts = ((token_ids[:, :, None] == token_ids[:, None]) & mask[:, None]).sum(-1)
        weights = mask / counts.clamp(min=1).float().sqrt()
        return (weights[:, None] @ F.embedding(token_ids, torch.from_numpy(self.table)))[:, 0]

    def make(self, tokens: np.ndarray) -> None:
        if self.cache_folder and not self.is_made[tokens].all():
            with suppress(OSError, SafetensorError):  # a missing or damaged table is made again
                self._read_table(self.cache_folder / CACHED_TABLE_FILE)
        if not len(new := np.unique(tokens[~self.is_made[tokens]])):
            return
        rows = F.normalize(self._alone(new) - self._centre).numpy() * self._rarity[new, None]
        self.table[new], self.is_made[new] = rows.astype(np.float16), True  # as they are saved
        if self.cache_folder and self.is_made.all():
            cached = self.cache_folder / CACHED_TABLE_FILE
            with suppress(OSError, SafetensorError), replacing(cached) as partial:  # if writable
                self._write_table(partial)

    def _read_table(self, file: Path) -> None:
        stored = load_file(file)
        # torch converts float16 several times as fast as numpy does.
        self.table[stored["tokens"]] = torch.from_numpy(stored["rows"]).float().numpy()
        self.is_made[stored["tokens"]] = True

    def _write_table(self, file: Path) -> None:
        rows = torch.from_numpy(self.table[self.is_made]).half().numpy()
        save_file({"tokens": np.flatnonzero(self.is_made), "rows": rows}, file)

    @cached_property
    def _rarity(self) -> np.ndarray:
        """A stand-in for idf that needs no corpus, so that the features can be cached.

        Tokenizers number their words roughly from the commonest, and by Zipf's law idf is the log
        of that rank. Single characters and reserved tokens lie outside that order.
        """
        numbers = [[number] for number in range(len(self.table))]
        decoded = self.transformer.tokenizer.batch_decode(numbers)
        tokens = [token.strip().removeprefix("##") for token in decoded]
        is_word = np.array([len(token) > 1 and token[0] not in "[<" for token in tokens])
        is_plain = np.array([token.isascii() for token in tokens])
        return np.log(np.where(is_word, is_word.cumsum() + 2, np.where(is_plain, 3, 1000))) / 10

    @cached_property
    def _centre(self) -> Tensor:
        step = len(self.table) // TOKENS_TO_CENTRE + 1
        return self._alone(np.arange(0, len(self.table), step)).mean(0)

    @torch.inference_mode()
    def _alone(self, tokens: np.ndarray) -> Tensor:
        """Each token as a whole text, between the marks that the tokenizer puts round one."""
        before, after = self.special_tokens
        texts = [[*before, token, *after] for token in tokens.tolist()]
        return self.transformer.top_layer().encode_tokens(texts, pad_to=1).cpu()

    def settings(self) -> dict[str, object]:
        return self.transformer.settings()

    def unread_script(self, texts: Sequence[str]) -> str | None:
        return self.transformer.unread_script(texts)

    @cached_property
    def fingerprint(self) -> str:
        return _marked(self.transformer.fingerprint)

    @cached_property
    def identity(self) -> str:
        return _marked(self.transformer.identity)

    def save(self, folder: Path) -> None:
        self.transformer.save(folder)
        if len(self.table) <= LARGEST_WHOLE_TABLE:
            self.make(np.arange(len(self.table)))
        self._write_table(folder / TABLE_FILE)


def _marked(digest: str) -> str:
    return hashlib.sha256(f"static 1 {digest}".encode()).hexdigest()[:32]
