"""Encoders turn texts into one vector each."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from lightning_mil.bags import TrainingHashes
from lightning_mil.schema import Layers
from lightning_mil.store.migrations import TRAINED_ON_FILE
from lightning_mil.text.passages import PassageRule

PAD_TO_MULTIPLE = 8
GPU_TOKEN_BUDGET = 32768


def best_device() -> torch.device:
    """The current GPU if there is one."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def has_fast_bf16(device: torch.device) -> bool:
    """Whether the hardware computes in bf16. Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    capabilities: Any = getattr(torch.cpu, "get_capabilities", dict)()  # an older torch cannot say
    return device.type == "cpu" and bool(capabilities.get("avx512_bf16"))


def _digest(settings: dict[str, object], weights: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for name, weight in sorted(weights.items()):
        digest.update(f"{name} {weight.dtype}".encode())
        digest.update(weight.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


class Encoder(nn.Module, ABC):
    """What the cache, the DataModules and fine-tuning need from an encoder."""

    n_features: int
    max_length: int
    pad_id: int
    layers: Layers = "last"
    passage_rule: PassageRule | None = None  # if long texts are cut into passages
    dtype: torch.dtype | None = None  # if it follows the device
    cpu_token_budget = 1024  # tokens in a batch; small ones stay in the processor's cache
    cache_folder: Path | None = None  # that of its features, once a cache is opened for it
    trained_on = TrainingHashes()  # the bags whose labels it was trained on

    @abstractmethod
    def tokenize(self, texts: Sequence[str]) -> tuple[list[list[int]], list[bool]]:
        """Each text's token ids, and whether it was cut at ``max_length``."""

    @abstractmethod
    def forward(self, token_ids: Tensor, mask: Tensor) -> Tensor:
        """``(texts, tokens)`` to ``(texts, features)``."""

    @abstractmethod
    def settings(self) -> dict[str, object]:
        """Everything besides the weights that decides the features."""

    def save(self, folder: Path) -> None:
        """Write a folder that ``load_encoder`` reads. A subclass adds its weights."""
        folder.mkdir(parents=True, exist_ok=True)
        if self.trained_on.bags:
            (folder / TRAINED_ON_FILE).write_text(json.dumps(asdict(self.trained_on)))

    @property
    def layer_widths(self) -> Sequence[int]:
        """Of the layers that lie side by side in its features."""
        return [self.n_features]

    def expect(self, texts: pa.Array, rows: np.ndarray | slice = slice(None)) -> None:
        """These are about to be embedded, so a long job may be worth a faster engine."""

    def expect_many(self) -> None:
        """Build any faster engine now, so that no later text waits for that."""

    def knows(self, text: str) -> bool:
        """Whether any part of the text is in the vocabulary."""
        return True

    def unread_script(self, texts: Sequence[str]) -> str | None:
        """The script of many of these texts, if the vocabulary has next to none of it."""
        return None

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the settings and weights. Read it only once training has ended."""
        return _digest(self.settings(), self.state_dict())

    @cached_property
    def identity(self) -> str:
        """A hash that is the same in fp32 and in bf16."""
        settings = self.settings()
        reading = {name: settings.get(name) for name in ("token_pooling", "max_length")}
        optional = {"layers_read": settings.get("layers_read")}
        if rule := self.passage_rule:
            optional |= {"longest_passage": rule.longest, "by_sentence": rule.by_sentence}
        # Those that are off stay out, so that a stored model's hash still matches.
        reading |= {name: value for name, value in optional.items() if value}
        return _digest(reading, {k: v.bfloat16() for k, v in self.state_dict().items()})

    def encode_tokens(self, tokens: Sequence[list[int]], pad_to: int = PAD_TO_MULTIPLE) -> Tensor:
        """Features in fp32, in the order given, from batches of texts of like length."""
        device = next(self.parameters()).device
        budget = self.cpu_token_budget if device.type == "cpu" else GPU_TOKEN_BUDGET
        order: list[int] = []
        parts = []
        for members, width in self._batches(tokens, budget, pad_to):
            ids = np.full((len(members), width), self.pad_id, dtype=np.int64)
            for line, member in zip(ids, members, strict=True):
                line[: len(tokens[member])] = tokens[member]
            lengths = torch.tensor([max(len(tokens[member]), 1) for member in members])
            mask = torch.arange(width) < lengths[:, None]
            parts.append(self(torch.from_numpy(ids).to(device), mask.to(device)).float())
            order += members
        return torch.cat(parts)[torch.tensor(order, device=device).argsort()]

    @torch.inference_mode()
    def embed(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Features in float16, as the cache holds them, and which texts were cut."""
        tokens, cut = self.tokenize(texts)
        limit = torch.finfo(torch.float16).max
        features = self._features_of(tokens).clamp(-limit, limit).half()
        return features.cpu().numpy(), np.array(cut, dtype=bool)

    @property
    def is_fp32_on_cpu(self) -> bool:
        weight = next(self.parameters())
        return weight.is_cpu and weight.dtype == torch.float32

    def _features_of(self, tokens: Sequence[list[int]]) -> Tensor:
        # GPUs and bf16 kernels gain from few, round shapes. In fp32 on a CPU, padding is waste.
        return self.encode_tokens(tokens, 1 if self.is_fp32_on_cpu else PAD_TO_MULTIPLE)

    def _batches(
        self, tokens: Sequence[list[int]], budget: int, pad_to: int
    ) -> Iterator[tuple[list[int], int]]:
        # A text's padding depends on its own length alone, so its neighbours cannot change it.
        lengths = np.array([max(len(ids), 1) for ids in tokens])
        widths = np.minimum(-(-lengths // pad_to) * pad_to, self.max_length)
        for width in np.unique(widths).tolist():
            members = np.flatnonzero(widths == width)
            n_batches = min(len(members), -(-len(members) * width // budget))
            for batch in np.array_split(members, n_batches):
                yield batch.tolist(), width
