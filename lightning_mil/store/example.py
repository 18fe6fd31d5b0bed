"""Predict with the exported model beside this file:  python example.py bags.json

bags.json is a list of bags, and a bag is a list of texts. This prints a list with each bag's
probabilities, in the order of the labels in settings.json, or with its predicted number. With
several targets, each bag has those by the target's name. With --columns after the file, it prints
what the table of `lightning-mil predict` has: the prediction, each probability, and any interval.

It needs numpy, onnxruntime and tokenizers.
"""

import html
import json
import re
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

from lightning_mil.text.passages import PassageRule

NEWEST_FORMAT = 2
TOKENS_IN_A_BATCH = 1024


class Model:
    def __init__(self, folder: Path) -> None:
        self.settings = settings = json.loads((folder / "settings.json").read_bytes())
        if settings["format_version"] > NEWEST_FORMAT:
            raise ValueError(f"{folder} is newer than this script. Use the one beside it.")
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        # From version 1 of tokenizers on, only a compiled one encodes.
        self.tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        self.session = onnxruntime.InferenceSession(str(folder / "model.onnx"))
        self.encoders = {
            name: onnxruntime.InferenceSession(str(folder / f"{name}.onnx"))
            for name in settings.get("encoders", [])
        }
        self.spelling = settings.get("spelling") or runs_of_letters(settings["unspaced"])
        self.places = {
            name: {t: n for n, t in enumerate(terms)} for name, terms in settings["terms"].items()
        }

    def predict(self, bag: list[str]) -> Any:
        labels = self.settings["targets"]
        answers = {
            name: output.tolist() if labels[name] else output.item()
            for name, output in self.outputs(bag).items()
        }
        return answers if len(answers) > 1 else next(iter(answers.values()))

    def columns(self, bag: list[str]) -> Any:
        answers = {name: self.columns_of(name, each) for name, each in self.outputs(bag).items()}
        return answers if len(answers) > 1 else next(iter(answers.values()))

    def columns_of(self, target: str, outputs: np.ndarray) -> dict[str, Any]:
        if labels := self.settings["targets"][target]:
            each = {f"p_{label}": p for label, p in zip(labels, outputs.tolist(), strict=True)}
            # The shift is added to the logits. Without it, a rare class is seldom named.
            shift = self.settings.get("decision_shifts", {}).get(target, 0.0)
            return {"prediction": labels[(outputs * np.exp(shift)).argmax()]} | each
        columns = {"prediction": (value := outputs.item())}
        if interval := self.settings.get("margins", {}).get(target):
            margin = interval["margin"]  # None if there were too few bags to bound the interval
            for name, sign in (("low", -1), ("high", 1)):
                columns[name] = margin and float(
                    np.clip(value + sign * margin, interval["lowest"], interval["highest"])
                )
        return columns

    def outputs(self, bag: list[str]) -> dict[str, np.ndarray]:
        if not isinstance(bag, list) or not (texts := [text for text in bag if text.strip()]):
            raise ValueError("Each bag must be a list with at least one text.")
        settings = self.settings
        texts = texts[: settings["max_texts"]]
        if rule := settings.get("passages"):
            rule = {"shortest_sentence": 60} | rule  # as earlier exports had it
            texts = [t[a:b] for t in texts for a, b in pairwise(PassageRule(**rule).edges(t))]
        cut = [(settings["prompt"] + text)[: settings["max_characters"]] for text in texts]
        encoded = [list(self.tokenizer.encode(text).ids) for text in cut]
        inputs = {"n_characters": np.array([sum(map(len, texts))], np.float32)}
        for name, places in self.places.items():
            terms = self.words if name == "words" else self.runs
            counts = Counter(
                places[term] for text in texts for term in terms(text) if term in places
            )
            counts[len(places)] = 1  # a term without weight, so that no input is empty
            inputs[f"{name}_ids"] = np.array([*counts], np.int64)
            inputs[f"{name}_counts"] = np.array([*counts.values()], np.float32)
        if "encoder" in self.encoders:
            inputs["features"] = self.embed("encoder", encoded)
        else:  # the graph holds its encoder
            inputs |= padded(encoded)
        if "transformer" in self.encoders:  # it reads only the texts that a first pass selects
            width = next(i.shape[1] for i in self.session.get_inputs() if i.name == "read")
            inputs["read"] = np.zeros((len(texts), width), np.float32)
            selected = np.unique(self.run(inputs)[-1])
            inputs["read"][selected] = self.embed("transformer", [encoded[n] for n in selected])
        return dict(zip(settings["targets"], self.run(inputs), strict=False))

    def run(self, inputs: dict[str, np.ndarray]) -> Any:
        return self.session.run(None, {i.name: inputs[i.name] for i in self.session.get_inputs()})

    def embed(self, encoder: str, encoded: list[list[int]]) -> np.ndarray:
        """In batches of like length, so that one long text does not pad all the others."""
        order = np.argsort([-len(ids) for ids in encoded], kind="stable")
        parts, start = [], 0
        while start < len(order):
            size = max(TOKENS_IN_A_BATCH // max(len(encoded[order[start]]), 1), 1)
            batch = padded([encoded[n] for n in order[start : start + size]])
            parts.append(self.encoders[encoder].run(None, batch)[0])
            start += size
        return np.concatenate(parts)[order.argsort()]

    def words(self, text: str) -> list[str]:
        """Words and adjacent pairs."""
        spelling, words = self.spelling, []
        for chunk in chunks(text):
            for _ in range(2 * bool(spelling["entity"])):
                chunk = re.sub(spelling["entity"], lambda found: html.unescape(found[0]), chunk)
            for old, new in spelling["rewrites"]:
                chunk = re.sub(old, new, chunk)
            words += re.findall(spelling["word"], chunk)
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


def padded(encoded: list[list[int]]) -> dict[str, np.ndarray]:
    lengths = np.array([max(len(ids), 1) for ids in encoded])
    width = lengths.max()
    return {
        "token_ids": np.array([ids + [0] * (width - len(ids)) for ids in encoded], np.int64),
        "mask": (np.arange(width) < lengths[:, None]).astype(np.int64),
    }


def runs_of_letters(unspaced: list[list[int]]) -> dict[str, Any]:
    """What a word is in an export of version 1."""
    marks = "".join(c for c in map(chr, range(0x110000)) if unicodedata.category(c)[0] == "M")
    alone = "[" + "".join(f"{chr(first)}-{chr(last)}" for first, last in unspaced) + "]"
    word = rf"(?=[\w{marks}]){alone}[{marks}]*|(?:(?!{alone})[\w{marks}])+"
    return {"entity": None, "rewrites": [], "word": word}


def chunks(text: str) -> list[str]:
    composed = (unicodedata.normalize("NFC", chunk) for chunk in text.split())
    return ["".join(letter.lower()[0] for letter in chunk) for chunk in composed]


if __name__ == "__main__":
    model = Model(Path(__file__).parent)
    answer = model.columns if sys.argv[2:] == ["--columns"] else model.predict
    print(json.dumps([answer(bag) for bag in json.loads(Path(sys.argv[1]).read_bytes())]))
