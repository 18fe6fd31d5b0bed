"""The corpus: what every data set is read into."""

import hashlib
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import torch

from lightning_mil.bags import BagSet, Passages, offsets_of, take_ranges
from lightning_mil.errors import InputError
from lightning_mil.tables.cells import as_number
from lightning_mil.tables.column_types import ColumnTypes
from lightning_mil.tables.covariates import N_TEXTS
from lightning_mil.text.encoders.cache import text_keys
from lightning_mil.text.passages import PassageRule


@dataclass(frozen=True, eq=False)
class Corpus:
    """Instances in the order of their bags. Bag ``i`` is ``offsets[i]:offsets[i + 1]``.

    ``bags`` has the columns ``bag``, ``group`` and ``label`` (as typed; empty for none), and may
    have ``split``, ``subgroup``, ``context``, and ``person``, the group as the user gave it.
    Several labels or subgroups, further groups, and covariates are ``label:NAME``,
    ``subgroup:NAME``, ``group:NAME`` and ``covariate:NAME``.
    ``instances`` has ``row``, the place in the
    user's file, and may have ``witness``, ``verdict``, and ``start`` and ``end`` for a sentence
    in a document. With times it has ``time``, ``timestamp`` (as typed) and ``tie_breaker``,
    which orders those of one time. ``position`` is the place in the table that was read, and ``id``
    that row's own id. ``thread`` has the texts that an instance answers.
    """

    bags: pd.DataFrame
    instances: pd.DataFrame
    offsets: np.ndarray
    texts: pa.Array | None = None
    features: np.ndarray | None = None
    feature_names: tuple[str, ...] = ()
    notes: Counter[str] = field(default_factory=Counter)
    column_types: ColumnTypes = field(default_factory=ColumnTypes)
    # By column of ``bags`` and by bag id: the answers that were taken as missing.
    emptied: dict[str, dict[str, str]] = field(default_factory=dict)
    column_verdicts: tuple[Any, ...] = ()  # the ``TypedVerdict``s of the table's own column

    def __len__(self) -> int:
        return len(self.bags)

    def columns(self, role: str) -> dict[str, np.ndarray]:
        """The bags' columns of a role that there may be several of, by name."""
        found = (name for name in self.bags if name.startswith(f"{role}:"))
        return {name.partition(":")[2]: self.bags[name].to_numpy(object) for name in found}

    @property
    def covariates(self) -> dict[str, Any]:
        """Those of categories are ``pd.Categorical``, also where the categories are numbered."""
        cells: dict[str, Any] = self.columns("covariate")
        for name, values in cells.items():
            column = self.column_types.find(name)
            has_words = (as_number(cell) is None for cell in set(values) - {""})
            if column.kind == "category" if column else any(has_words):
                cells[name] = pd.Categorical(values)
        return cells

    @property
    def owners(self) -> np.ndarray:
        """The bag of each instance."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    @property
    def labels(self) -> dict[str, list[str]]:
        columns = self.columns("label") or {"label": self.bags["label"]}
        return {name: cells.tolist() for name, cells in columns.items()}

    @cached_property
    def keys(self) -> np.ndarray:
        """A 16-byte hash of each instance: of its features if it came with some, or its text."""
        if self.features is not None:
            return text_keys(row.tobytes().hex() for row in self.features)
        assert self.texts is not None
        return text_keys(text.as_py() for text in self.texts)

    @property
    def short_keys(self) -> np.ndarray:
        return np.ascontiguousarray(self.keys.view(np.int64)[::2])

    @property
    def bag_keys(self) -> np.ndarray:
        """A hash of each bag's instances, in any order."""
        return np.add.reduceat(self.short_keys, self.offsets[:-1])

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the bags, their labels and their instances. Stored models hold it."""
        names = ["bag", "group", "label", "split", *self.bags.filter(regex="^(?!subgroup).*:")]
        described = self.bags.filter(names).to_json().encode()
        if "verdict" in self.instances:
            described += self.instances["verdict"].to_json().encode()
        return hashlib.sha256(described + self.keys.tobytes() + self.offsets.tobytes()).hexdigest()

    @cached_property
    def further_hashes(self) -> dict[str, str]:
        """A hash of each column that was read and that ``fingerprint`` leaves out, by its role."""
        columns = {
            **dict(self.bags.filter(["subgroup", "context"]).items()),
            **dict(self.instances.filter(["witness", "time", "id"]).items()),
        }
        if several := self.columns("subgroup"):
            columns["subgroup"] = pd.DataFrame(several)
        contents = {role: cells.to_json().encode() for role, cells in columns.items()}
        if self.features is not None and self.texts is not None:
            contents["text"] = text_keys(text.as_py() for text in self.texts).tobytes()
        return {role: hashlib.sha256(content).hexdigest() for role, content in contents.items()}

    def sample_texts(self) -> list[str]:
        assert self.texts is not None
        return list(self.texts[:: len(self.texts) // 500 + 1].to_pylist())

    def passages(self, rule: PassageRule | None) -> Passages | None:
        """None if no text is long enough to be cut."""
        if rule is None or self.texts is None:
            return None
        if rule not in self._passages:
            self._passages[rule] = _cut_up(self.texts, self.keys, rule)
        return self._passages[rule]

    @cached_property
    def _passages(self) -> dict[PassageRule, Passages | None]:
        return {}

    def as_bags(self, targets: np.ndarray | None = None) -> BagSet:
        """All of its bags, with its own features or none."""
        n, bags = len(self.instances), self.bags
        features = np.zeros((n, 0), np.float32) if self.features is None else self.features
        return BagSet(
            features=torch.from_numpy(features),
            feature_rows=np.arange(n),
            keys=self.short_keys,
            texts=self.texts,
            rows=np.arange(n),
            offsets=self.offsets,
            targets=np.zeros(len(self), np.int64) if targets is None else targets,
            ids=bags["bag"].to_numpy(object),
            groups=bags["group"].to_numpy(object),
            people=bags["person"].to_numpy(object) if "person" in bags else None,
            covariates=self.covariates,
        )

    def with_covariates(self, names: list[str], are_optional: bool) -> "Corpus":
        """The number of texts is added if it is named. Any other must have been read."""
        lacking = [name for name in names if name not in self.columns("covariate")]
        if not are_optional and set(lacking) - {N_TEXTS}:
            raise InputError(f"Of the covariates {lacking}, this data set has only {N_TEXTS}.")
        if N_TEXTS not in lacking:
            return self
        sizes = {f"covariate:{N_TEXTS}": np.diff(self.offsets).astype(str)}
        return replace(self, bags=self.bags.assign(**sizes))

    def subset(self, bags: np.ndarray) -> "Corpus":
        return self._take(bags, *take_ranges(self.offsets, bags))

    def first_instances(self, most: int) -> "Corpus":
        places = np.arange(self.offsets[-1]) - self.offsets[self.owners]
        return self.with_instances(np.flatnonzero(places < most))

    def with_instances(self, kept: np.ndarray) -> "Corpus":
        """Only these, which must stay bag after bag. A bag that has none left is dropped."""
        bags, sizes = np.unique(self.owners[kept], return_counts=True)
        return self._take(bags, kept, offsets_of(sizes))

    def _take(self, bags: np.ndarray, members: np.ndarray, offsets: np.ndarray) -> "Corpus":
        return replace(
            self,
            bags=self.bags.iloc[bags].reset_index(drop=True),
            instances=self.instances.iloc[members].reset_index(drop=True),
            offsets=offsets,
            texts=None if self.texts is None else self.texts.take(members),
            features=None if self.features is None else self.features[members],
        )


def _cut_up(texts: pa.Array, keys: np.ndarray, rule: PassageRule) -> Passages | None:
    is_long = np.asarray(pc.binary_length(texts)) > rule.longest
    if not is_long.any():
        return None
    counts, starts, pieces = np.ones(len(texts), np.int64), list[int](), list[str]()
    for row in np.flatnonzero(is_long).tolist():
        edges = rule.edges(text := texts[row].as_py())
        counts[row] = len(edges) - 1
        starts += edges[:-1]
        pieces += [text[start:end] for start, end in pairwise(edges)]
    # A short text is its own passage. The pieces of the others are numbered after all texts.
    places = np.repeat(np.arange(len(texts)), counts)
    places[is_long[places]] = len(texts) + np.arange(len(pieces))
    return Passages(
        offsets_of(counts),
        np.append(np.zeros(len(texts), np.int64), starts)[places],
        pa.concat_arrays([texts, pa.array(pieces, texts.type)]).take(places),
        np.append(keys, text_keys(pieces))[places],
    )
