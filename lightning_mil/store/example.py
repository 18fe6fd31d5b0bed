"""Predict with the exported model beside this file:  python example.py bags.json

bags.json is a list of bags, and a bag is a list of texts. This prints a list with each bag's
probabilities, in the order of the labels in settings.json, or with its predicted number. With
several targets, each bag has those by the target's name.

It needs numpy, onnxruntime and tokenizers.
"""

import json
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from tokenizers import Tokenizer


class Model:
    def __init__(self, folder: Path) -> None:
        self.settings = settings = json.loads((folder / "settings.json").read_bytes())
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        # From version 1 of tokenizers on, only a compiled one encodes.
        self.tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        self.session = onnxruntime.InferenceSession(str(folder / "model.onnx"))
        self.places = {
            name: {t: n for n, t in enumerate(own)} for name, own in settings["terms"].items()
        }
        self.unspaced = {
            chr(code) for first, last in settings["unspaced"] for code in range(first, last + 1)
        }

    def predict(self, bag: list[str]) -> Any:
        if not isinstance(bag, list) or not (texts := [text for text in bag if text.strip()]):
            raise ValueError("Each bag must be a list with at least one text.")
        settings = self.settings
        texts = texts[: settings["max_texts"]]
        cut = [(settings["prompt"] + text)[: settings["max_characters"]] for text in texts]
        encoded = [list(self.tokenizer.encode(text).ids) for text in cut]
        lengths = np.array([len(ids) for ids in encoded])
        width = lengths.max()
        inputs = {
            "token_ids": np.array([ids + [0] * (width - len(ids)) for ids in encoded], np.int64),
            "mask": (np.arange(width) < lengths[:, None]).astype(np.int64),
            "n_characters": np.array([sum(map(len, texts))], np.float32),
        }
        for name, places in self.places.items():
            terms = self.words if name == "words" else self.runs
            counts = Counter(
                places[term] for text in texts for term in terms(text) if term in places
            )
            counts[len(places)] = 1  # a term without weight, so that no input is empty
            inputs[f"{name}_ids"] = np.array([*counts], np.int64)
            inputs[f"{name}_counts"] = np.array([*counts.values()], np.float32)
        wanted = {each.name: inputs[each.name] for each in self.session.get_inputs()}
        outputs = zip(settings["targets"].items(), self.session.run(None, wanted), strict=True)
        answers = {name: own.tolist() if labels else own.item() for (name, labels), own in outputs}
        return answers if len(answers) > 1 else next(iter(answers.values()))

    def words(self, text: str) -> list[str]:
        """Words and adjacent pairs. In scripts without spaces, each letter is a word."""
        spaced, stands_alone = "", False
        for letter in " ".join(chunks(text)):
            kind = unicodedata.category(letter)[0]
            if not (stands_alone and kind == "M"):
                spaced += " " * (stands_alone or letter in self.unspaced)
                stands_alone = letter in self.unspaced
            spaced += letter if kind in "LMN" or letter == "_" else " "
        words = spaced.split()
        return [*words, *map(" ".join, pairwise(words))]

    def runs(self, text: str) -> Iterator[int]:
        """A hash of each run of characters within a chunk and the spaces round it."""
        shortest, longest, multiplier = self.settings["runs"]
        for chunk in chunks(text):
            for start in range(len(padded := f" {chunk} ")):
                state = 0
                for length, letter in enumerate(padded[start : start + longest], 1):
                    state = (state + ord(letter)) * multiplier % 2**64
                    state ^= state >> 29
                    if length >= shortest:
                        yield state


def chunks(text: str) -> list[str]:
    composed = (unicodedata.normalize("NFC", chunk) for chunk in text.split())
    return ["".join(letter.lower()[0] for letter in chunk) for chunk in composed]


if __name__ == "__main__":
    model = Model(Path(__file__).parent)
    print(json.dumps([model.predict(bag) for bag in json.loads(Path(sys.argv[1]).read_bytes())]))
