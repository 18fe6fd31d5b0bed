"""The reviewers who have the page open."""

import time
from typing import Any

SECONDS_PRESENT = 30  # after a page's last sign of life
SECONDS_TO_RELOAD = 4  # a page that closes may be back at once


class Team:
    def __init__(self) -> None:
        self._present_until: dict[str, float] = {}
        self._open_bags: dict[str, str | None] = {}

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
