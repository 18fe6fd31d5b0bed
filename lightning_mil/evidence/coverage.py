"""Precision against coverage, for predictions with a neutral band."""

import numpy as np
import pandas as pd

from lightning_mil.errors import InputError
from lightning_mil.targets import margins


def precision_by_coverage(logits: np.ndarray, targets: np.ndarray) -> pd.DataFrame:
    """For each neutral band, the share of bags that is decided, and of those that is right."""
    bands = margins(logits)
    order = np.argsort(-bands, kind="stable")
    decided = np.arange(1, len(order) + 1)
    precision = np.cumsum(logits.argmax(1)[order] == targets[order]) / decided
    curve = {"neutral_band": bands[order], "coverage": decided / len(order), "precision": precision}
    return pd.DataFrame(curve).drop_duplicates("neutral_band", keep="last")


def band_for_coverage(logits: np.ndarray, coverage: float) -> float:
    """The widest neutral band that leaves this share of the bags decided. It uses no label."""
    if not 0 < coverage <= 1:
        raise InputError(f"coverage must be above 0 and at most 1, not {coverage}.")
    return float(np.sort(margins(logits))[-int(np.ceil(round(coverage * len(logits), 6)))])


def at_band(curve: pd.DataFrame, band: float) -> dict[str, float]:
    decided = curve[curve["neutral_band"] >= band]
    point = decided.iloc[-1].to_dict() if len(decided) else {"coverage": 0.0}
    return point | {"neutral_band": band}
