"""Plain torch parts. The poolings, policies and rewards are public."""

from lightning_mil.nn.policy import MLPPolicy, Policy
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
from lightning_mil.nn.reward import LogLikelihood, Reward, Samples

__all__ = [
    "DSMIL",
    "Additive",
    "Attention",
    "GatedAttention",
    "LogLikelihood",
    "MLPPolicy",
    "Max",
    "Mean",
    "Policy",
    "Pooling",
    "RepSet",
    "Reward",
    "Samples",
    "SetTransformer",
]
