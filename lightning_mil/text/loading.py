"""Opening an encoder by name or folder."""

from pathlib import Path

import torch

from lightning_mil.text.convnet import SETTINGS_FILE, ConvNetEncoder
from lightning_mil.text.encoder import Encoder, has_fast_bf16
from lightning_mil.text.transformer import TokenPooling, TransformerEncoder


def load_encoder(
    name: str, token_pooling: TokenPooling, max_length: int | None, device: torch.device
) -> Encoder:
    """A frozen encoder on ``device``, in bf16 if that is faster there."""
    if (Path(name) / SETTINGS_FILE).exists():
        return ConvNetEncoder.load(Path(name)).to(device)
    dtype = torch.bfloat16 if has_fast_bf16(device) else torch.float32
    return TransformerEncoder(name, token_pooling, max_length, dtype).to(device)
