"""A memory-mapped store of features that many processes may fill at once.

Each encoder has a folder of two append-only files. ``features.f16`` holds the rows. ``index.bin``
holds one record a row and is written second, so a row exists once its record is whole, and
whatever a killed writer left beyond that is overwritten by the next. If ``features.f16`` was cut,
the records past its end count for nothing.
"""

import hashlib
import mmap
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from filelock import FileLock
from tqdm.auto import tqdm

from lightning_mil.store.migrations import VERSIONS
from lightning_mil.text.encoders.encoder import Encoder

RECORD = np.dtype([("key", "S16"), ("cut", "?")])
TEXTS_PER_WRITE = 2048


def text_keys(texts: Iterable[str]) -> np.ndarray:
    """A 16-byte hash of each text."""
    digests = (hashlib.blake2b(text.encode(), digest_size=16).digest() for text in texts)
    return np.fromiter(digests, dtype="S16")


class FeatureCache:
    """The features of one encoder, with its settings, under ``root``."""

    def __init__(self, root: Path, encoder: Encoder) -> None:
        self.encoder = encoder
        version = f"v{VERSIONS['feature cache']}"
        self.folder = encoder.cache_folder = root / version / encoder.fingerprint
        self._index_file = self.folder / "index.bin"
        self._feature_file = self.folder / "features.f16"
        self._runs: list[tuple[np.ndarray, np.ndarray]] = []  # sorted keys, and their rows
        self._n_rows = 0

    def records(self, start: int = 0) -> np.ndarray:
        """One record for each finished row, from row ``start`` on."""
        if not self._index_file.exists():
            return np.empty(0, RECORD)
        with self._index_file.open("rb") as file:
            file.seek(start * RECORD.itemsize)
            data = file.read()
        n_whole = self._n_stored() - start  # measured second, since the features are written first
        return np.frombuffer(data, RECORD, count=max(min(len(data) // RECORD.itemsize, n_whole), 0))

    def _n_stored(self) -> int:
        try:
            with self._feature_file.open("rb") as file:  # opening asks NFS for the true size
                return file.seek(0, os.SEEK_END) // (2 * self.encoder.n_features)
        except FileNotFoundError:
            return 0

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Each key's row, or -1. Only records that are new since the last call are read."""
        if self._n_rows > self._n_stored():
            self._runs, self._n_rows = [], 0
        if len(new := self.records(self._n_rows)["key"]):
            rows, self._n_rows = self._n_rows + np.arange(len(new)), self._n_rows + len(new)
            # Runs of like length are merged, so each key is sorted only a few times.
            while self._runs and len(self._runs[-1][0]) <= 2 * len(new):
                new, rows = map(np.concatenate, zip(self._runs.pop(), (new, rows), strict=True))
            order = new.argsort(kind="stable")
            self._runs.append((new[order], rows[order]))
        found = np.full(len(keys), -1)
        for known, rows in self._runs:
            places = known.searchsorted(keys).clip(max=len(known) - 1)
            found = np.where(known[places] == keys, rows[places], found)
        return found

    def features(self) -> np.ndarray:
        """All finished rows, mapped and not read."""
        self.find(np.empty(0, RECORD["key"]))
        shape = (self._n_rows, self.encoder.n_features)
        return np.asarray(np.memmap(self._feature_file, np.float16, "r", shape=shape))

    def fill(
        self,
        texts: pa.Array,
        keys: np.ndarray,
        shard: tuple[int, int] = (0, 1),
        progress: bool = True,
    ) -> int:
        """Embed each distinct missing text of shard ``(index, count)``; return how many."""
        distinct, positions = np.unique(keys, return_index=True)
        # Sharding by key gives every job the same shares, however late it starts.
        mine = distinct.view(np.uint64)[::2] % shard[1] == shard[0]
        missing = np.sort(positions[mine & (self.find(distinct) < 0)])  # a bag's rows lie together
        self.encoder.expect(texts, missing)
        hidden = not progress or not len(missing)
        with tqdm(total=len(missing), desc="Embedding", unit="text", disable=hidden) as bar:
            for start in range(0, len(missing), TEXTS_PER_WRITE):
                chunk = missing[start : start + TEXTS_PER_WRITE]
                todo = chunk[self.find(keys[chunk]) < 0]  # another writer may have been faster
                if len(todo):
                    self._append(keys[todo], *self.encoder.embed(texts.take(todo).to_pylist()))
                bar.update(len(chunk))
        return len(missing)

    def _append(self, keys: np.ndarray, features: np.ndarray, cut: np.ndarray) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / "lock"):
            # Creating them asks the server. If NFS remembered them as absent, rows would be lost.
            for file in (self._index_file, self._feature_file):
                file.open("ab").close()
            new = self.find(keys) < 0
            records = np.empty(new.sum(), RECORD)
            records["key"], records["cut"] = keys[new], cut[new]
            n_rows = self._n_rows
            os.truncate(self._index_file, n_rows * RECORD.itemsize)  # or stale records would return
            _write_at(self._feature_file, n_rows * features[0].nbytes, features[new].tobytes())
            _write_at(self._index_file, n_rows * RECORD.itemsize, records.tobytes())


@dataclass(eq=False)
class LazyFeatures:
    """The features of just those texts that a model asks for.

    Each is embedded once: into the cache or, without one, into memory.
    """

    encoder: Encoder
    texts: pa.Array
    keys: np.ndarray
    cache_dir: Path | None
    device: torch.device
    layer_widths: Sequence[int]
    _held: dict[int, np.ndarray] = field(default_factory=dict)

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

    def features(self, rows: np.ndarray) -> torch.Tensor:
        self.fill(rows)
        if self._cache:
            places = self._cache.find(self.keys[rows])
            return torch.from_numpy(self._cache.features()[places]).float()
        return torch.from_numpy(np.stack([self._held[row] for row in rows.tolist()])).float()

    def n_tokens(self, rows: np.ndarray) -> np.ndarray:
        chunks = np.split(rows, range(TEXTS_PER_WRITE, len(rows), TEXTS_PER_WRITE))
        texts = (self.texts.take(chunk).to_pylist() for chunk in chunks if len(chunk))
        return np.array([len(ids) for chunk in texts for ids in self.encoder.tokenize(chunk)[0]])


def release_pages(features: np.ndarray) -> None:
    """Mapped pages that were read count as a job's memory, until it gives them back."""
    mapped: Any = getattr(features.base, "base", None)
    if hasattr(mapped, "madvise"):
        mapped.madvise(mmap.MADV_DONTNEED)


def _write_at(path: Path, offset: int, data: bytes) -> None:
    with path.open("ab") as file:
        file.truncate(offset)
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
