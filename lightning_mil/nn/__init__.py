"""Plain torch parts. The poolings are public."""

from lightning_mil.nn.pooling import (
    DSMIL,
    Additive,
    Attention,
    GatedAttention,
    Max,
    Mean,
    Pooling,
    RepSet,
    SetTransformer,
)

__all__ = [
    "DSMIL",
    "Additive",
    "Attention",
    "GatedAttention",
    "Max",
    "Mean",
    "Pooling",
    "RepSet",
    "SetTransformer",
]
