"""The reviewers who have the page open."""

import time
from collections.abc import Iterable
from typing import Any

from lightning_mil.tables.labels import label_key

SECONDS_PRESENT = 30  # after a page's last sign of life
SECONDS_TO_RELOAD = 4  # a page that closes may be back at once


class Team:
    def __init__(self, known_names: Iterable[str]) -> None:
        self._spellings = {label_key(name): name for name in dict.fromkeys(known_names)}
        self._present_until: dict[str, float] = {}
        self._open_bags: dict[str, str | None] = {}

    def name_of(self, typed: str) -> str:
        """As it was first spelt, so that ann and Ann are one reviewer."""
        return self._spellings.setdefault(label_key(typed), typed)

    def arrive(self, reviewer: str, bag: str | None = None) -> None:
        """``bag`` is the person whom they have open."""
        self._open_bags[reviewer] = bag
        self._present_until[reviewer] = time.monotonic() + SECONDS_PRESENT

    def leave(self, reviewer: str) -> None:
        if until := self._present_until.get(reviewer):
            self._present_until[reviewer] = min(until, time.monotonic() + SECONDS_TO_RELOAD)

    @property
    def present(self) -> list[str]:
        now = time.monotonic()
        return sorted(name for name, until in [*self._present_until.items()] if until > now)

    def besides(self, reviewer: str) -> list[dict[str, Any]]:
        others = (name for name in self.present if name != reviewer)
        return [{"name": name, "bag": self._open_bags[name]} for name in others]
