"""Plain torch parts. The poolings are public."""

from lightning_mil.nn.pooling import Additive, Attention, GatedAttention, Max, Mean, Pooling, RepSet

__all__ = ["Additive", "Attention", "GatedAttention", "Max", "Mean", "Pooling", "RepSet"]
