"""Constructs that the user names by a few sentences, and that the encoder scores."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import yaml

from lightning_mil.bags import INSTANCES_PER_BATCH, BagSet
from lightning_mil.errors import InputError
from lightning_mil.tables.decoding import decode
from lightning_mil.tables.readers import existing
from lightning_mil.text.encoders.encoder import Encoder
from lightning_mil.text.encoders.transformer import TransformerEncoder

Concepts = Mapping[str, Sequence[str]]
EXAMPLE = 'Give each name a list of sentences, as in loneliness: ["I feel alone.", "Nobody calls."]'


class _AsTyped(yaml.BaseLoader):
    """It takes "no" as a word, and refuses a name that would replace an earlier one."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        names = [key.value for key, _ in node.value]
        for name in (name for name in names if names.count(name) > 1):
            raise yaml.YAMLError(f"{name!r} is named twice")
        return super().construct_mapping(node, deep)


def read_concepts(source: Path | Mapping[str, Any]) -> Concepts:
    given, where = source, "The concepts"
    if isinstance(source, Path):
        try:
            given, where = yaml.load(decode(existing(source), None).text, _AsTyped), str(source)
        except (yaml.YAMLError, RecursionError) as error:
            cause = " ".join(str(error).split())[:200]
            raise InputError(f"{source} cannot be read: {cause}. {EXAMPLE}") from error
    if not (isinstance(given, Mapping) and given):
        raise InputError(f"{where}: no concept is named. {EXAMPLE}")
    concepts = {str(name): [own] if isinstance(own, str) else own for name, own in given.items()}
    for name, own in concepts.items():
        is_list = isinstance(own, list | tuple) and own
        if not (is_list and all(isinstance(each, str) and each.strip() for each in own)):
            raise InputError(
                f"{where}: {name!r} has no plain list of sentences. {EXAMPLE} A sentence with a "
                "colon needs the quotes."
            )
    return concepts


def similarities(concepts: Concepts, encoder: Encoder, bags: BagSet) -> np.ndarray:
    """``(instances, concepts)``: the cosine of each text to the mean of a concept's sentences.

    Of several layers, the highest is read. The lower ones measure wording more than meaning.
    """
    top = encoder.top_layer() if isinstance(encoder, TransformerEncoder) else encoder
    each = (torch.from_numpy(top.embed(own)[0]).float() for own in concepts.values())
    centres = F.normalize(torch.stack([F.normalize(sentences).mean(0) for sentences in each]))
    starts = range(0, len(bags.rows), INSTANCES_PER_BATCH)
    parts = (bags.instance_features(slice(start, start + INSTANCES_PER_BATCH)) for start in starts)
    cosines = [F.normalize(part[:, -top.n_features :]) @ centres.T for part in parts]
    return torch.cat(cosines).double().numpy()
