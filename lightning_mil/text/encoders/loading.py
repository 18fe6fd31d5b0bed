"""Opening an encoder by name or folder."""

from pathlib import Path
from typing import Literal

import torch

from lightning_mil.errors import InputError
from lightning_mil.schema import EncoderChoice
from lightning_mil.text.encoders.convnet import SETTINGS_FILE, ConvNetEncoder
from lightning_mil.text.encoders.encoder import Encoder, has_fast_bf16
from lightning_mil.text.encoders.sentence_encoder import SentenceEncoder, has_extra_layers
from lightning_mil.text.encoders.static import StaticEncoder
from lightning_mil.text.encoders.transformer import TransformerEncoder
from lightning_mil.text.passages import LONGEST_PASSAGE, PassageRule

Precision = Literal["fastest", "fp32"]
BYTES_PER_TOKEN = 3  # seldom fewer, so a passage fits an encoder that reads few tokens


def dtype_for(device: torch.device, precision: Precision) -> torch.dtype:
    return torch.bfloat16 if precision == "fastest" and has_fast_bf16(device) else torch.float32


def load_encoder(
    choice: EncoderChoice, device: torch.device, precision: Precision = "fastest"
) -> Encoder:
    """A frozen encoder, in the precision that suits ``device``. It is still on the CPU."""
    name, dtype = choice.name, dtype_for(device, precision)
    if (Path(name) / SETTINGS_FILE).exists():
        if choice.static:
            raise InputError(f"Static features need a transformer, and {name} is a ConvNet.")
        has_other_length = choice.max_length not in (None, ConvNetEncoder.max_length)
        if choice.token_pooling not in (None, "mean") or has_other_length:
            raise InputError(f"{name} is a ConvNet, which takes no token_pooling or max_length.")
        if choice.layers not in (None, "last") or choice.passages:
            raise InputError(f"{name} is a ConvNet, which takes no layers or passages.")
        return ConvNetEncoder.load(Path(name))
    options = (choice.max_length, dtype, choice.layers or "several")
    if choice.token_pooling is None and has_extra_layers(name):
        encoder: TransformerEncoder = SentenceEncoder(name, *options)
    else:
        encoder = TransformerEncoder(name, choice.token_pooling or "mean", *options)
    if choice.passages or (choice.passages is None and choice.max_length is None):
        longest = min(LONGEST_PASSAGE, BYTES_PER_TOKEN * encoder.max_length)
        encoder.passage_rule = PassageRule(longest, choice.by_sentence, choice.shortest_sentence)
    chosen = _for_choice(encoder, choice)
    if encoder.skips_final_norm and choice.identity not in (None, chosen.identity):
        normed = _for_choice(encoder.with_final_norm(), choice)
        if normed.identity == choice.identity:
            return normed
    return chosen


def _for_choice(transformer: TransformerEncoder, choice: EncoderChoice) -> Encoder:
    return StaticEncoder(transformer, Path(choice.name)) if choice.static else transformer
