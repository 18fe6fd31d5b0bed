"""A transformer's features for just those texts that a model asks for."""

from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from lightning_mil.text.encoders.cache import TEXTS_PER_WRITE, FeatureCache
from lightning_mil.text.encoders.encoder import Encoder


class LazyFeatures:
    """Each text is embedded once: into the cache or, without one, into memory."""

    def __init__(
        self,
        encoder: Encoder,
        texts: pa.Array,
        keys: np.ndarray,
        cache_dir: Path | None,
        device: torch.device,
    ) -> None:
        self.encoder, self.texts, self.keys = encoder, texts, keys
        self.cache_dir, self.device = cache_dir, device
        self.layer_widths = encoder.layer_widths
        self._held: dict[int, np.ndarray] = {}

    @cached_property
    def _cache(self) -> FeatureCache | None:
        return FeatureCache(self.cache_dir, self.encoder) if self.cache_dir else None

    def fill(self, rows: np.ndarray) -> None:
        self.encoder.to(self.device)
        if self._cache:
            is_long = len(rows) > 2 * TEXTS_PER_WRITE
            self._cache.fill(self.texts.take(rows), self.keys[rows], progress=is_long)
        elif new := sorted(set(rows.tolist()) - self._held.keys()):
            features = self.encoder.embed(self.texts.take(new).to_pylist())[0]
            self._held.update(zip(new, features, strict=True))

    def features(self, rows: np.ndarray) -> Tensor:
        self.fill(rows)
        if self._cache:
            places = self._cache.find(self.keys[rows])
            return torch.from_numpy(self._cache.features()[places]).float()
        return torch.from_numpy(np.stack([self._held[row] for row in rows.tolist()])).float()

    def n_tokens(self, rows: np.ndarray) -> np.ndarray:
        chunks = (
            rows[start : start + TEXTS_PER_WRITE] for start in range(0, len(rows), TEXTS_PER_WRITE)
        )
        tokens = (self.encoder.tokenize(self.texts.take(chunk).to_pylist())[0] for chunk in chunks)
        return np.array([len(ids) for chunk in tokens for ids in chunk])
