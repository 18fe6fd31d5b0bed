"""Tokenizing each distinct word once. Without a transformer, tokenizing is most of the work."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

MOST_REMEMBERED = 300_000


def special_tokens_of(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The tokens that it puts before a text, and after it."""
    probe = tokenizer("a", return_special_tokens_mask=True)
    ids, is_mark = probe["input_ids"], probe["special_tokens_mask"]
    first, last = (side.index(0) if 0 in side else 0 for side in (is_mark, is_mark[::-1]))
    return ids[:first], ids[len(ids) - last :]


class WordTokens:
    """Gives the tokenizer's own tokens, for one that ``suits``."""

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
        words = [text.split(" ") for text in texts]
        tokens = self._tokens_of([own[: room + 1] for own in words])
        for place, own in enumerate(words):
            if len(tokens[place]) <= room < len(own) - 1:  # some of its words have no token
                (tokens[place],) = self._tokens_of([own])
        cut = [len(own) > room for own in tokens]
        return [self.before + own[:room] + self.after for own in tokens], cut

    def _tokens_of(self, texts: list[list[str]]) -> list[list[int]]:
        if len(self.known) > MOST_REMEMBERED:
            self.known.clear()
        if new := list(set(chain.from_iterable(texts)).difference(self.known)):
            backend = self.tokenizer.backend_tokenizer
            backend.no_truncation()
            backend.no_padding()
            encoded = backend.encode_batch_fast(new, add_special_tokens=False)
            self.known.update(zip(new, (tuple(each.ids) for each in encoded), strict=True))
        return [list(chain.from_iterable(map(self.known.__getitem__, own))) for own in texts]
