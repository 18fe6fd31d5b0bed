"""The rows that questions are drawn from, and which of them an earlier table had too."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lightning_mil.verdicts.draws import Draw

BITS = 64  # of a fingerprint, which is a Bloom filter of about as many rows
NOTICED = 1 / 3  # the share of a slice's new rows whose bit is not set
EDITED_SHARE = 0.005  # of the rows: so many may differ, and it still counts as the same table
UNLIKELY = 1e-4


@dataclass(frozen=True, eq=False)
class Population:
    """Texts, or people. Each draw fingerprints another slice, so together they know the table."""

    keys: np.ndarray  # a hash of each row's text
    originals: np.ndarray  # for each row, the first one that is the same
    orders: Sequence[np.ndarray] = ()  # of the rows, in which a table may have grown at one end
    parts: Sequence[np.ndarray] = ()  # masks of rows that may once have been the whole table

    def __len__(self) -> int:
        return len(self.keys)

    def draw(self, chance: float, round_: int) -> Draw:
        bits = self._slice(len(self), round_)[1]
        return Draw(float(f"{chance:.6g}"), round_, len(self), f"{np.bitwise_or.reduce(bits):016x}")

    def new_rows(self, draw: Draw) -> np.ndarray:
        """Some of the rows that its table lacked."""
        rows, bits = self._slice(draw.n_rows or 1, draw.round)
        return np.asarray(rows[(bits & np.uint64(int(draw.fingerprint, 16))) == 0])

    def drawn_from(self, by_row: Mapping[int, Draw]) -> np.ndarray | None:
        """A mask of rows that the table of these draws had, or None if that cannot be told."""
        draws, drawn = [*by_row.values()], np.array([*by_row])
        n_rows = draws[0].n_rows
        if n_rows is None:
            return self._without_untouched_end(drawn)
        is_new = self._mask(np.concatenate([*map(self.new_rows, draws)]))
        if not is_new.any() and len(self) <= n_rows:
            return ~is_new
        starts = [order[:n_rows] for order in self._both_ways]
        clean = [rows[: np.append(is_new[rows], True).argmax()] for rows in starts]
        for mask in [*self.parts, *map(self._mask, sorted(clean, key=len, reverse=True))]:
            if mask[drawn].all() and not is_new[mask].any():
                return mask
        is_tested = self._mask(np.concatenate([self._slice(n_rows, d.round)[0] for d in draws]))
        for mask in [np.ones(len(self), bool), *map(self._mask, starts)]:
            is_alike = is_new[mask].sum() <= max(NOTICED * EDITED_SHARE * is_tested[mask].sum(), 1)
            if mask[drawn].all() and is_alike and mask.sum() <= (1 + EDITED_SHARE) * n_rows:
                return mask
        return None

    def _without_untouched_end(self, drawn: np.ndarray) -> np.ndarray:
        """For draws without a fingerprint. A long end that none of them hit was added since."""
        for order in self._both_ways:
            reach = np.flatnonzero(self._mask(drawn)[order]).max() + 1
            if (reach / len(self)) ** len(drawn) < UNLIKELY:
                return self._mask(order[:reach])
        return np.ones(len(self), bool)

    def _slice(self, n_rows: int, round_: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows whose hashes lie in the round's range, and the bit of each."""
        (by_key, keys), n_slices = self._sorted, max(n_rows // BITS, 1)
        width = (2**64 - 1) // n_slices
        ends = np.array([(round_ % n_slices + end) * width for end in (0, 1)], np.uint64)
        within = slice(*keys.searchsorted(ends))
        places = (keys[within] >> np.uint64(round_ % 32)) % np.uint64(BITS)
        return by_key[within], np.uint64(1) << places

    @cached_property
    def _sorted(self) -> tuple[np.ndarray, np.ndarray]:
        by_key = np.argsort(keys := self.keys.view(np.uint64))
        return by_key, keys[by_key]

    @property
    def _both_ways(self) -> list[np.ndarray]:
        return [order[::step] for order in self.orders for step in (1, -1)]

    def _mask(self, rows: np.ndarray) -> np.ndarray:
        return np.bincount(rows, minlength=len(self)) > 0
