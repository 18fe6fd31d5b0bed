"""Notices: what looks wrong in the input, though it could be read. A clean file gets none."""

import logging
from collections import Counter
from collections.abc import Iterable

log = logging.getLogger(__name__)
NOTICE = "Notice: "


def notice(notes: Counter[str], message: str, count: int = 1) -> None:
    """Say it now, since an error may follow from it, and keep it with the counts."""
    if count and not notes[NOTICE + message]:
        log.warning("%s%s", NOTICE, message)
        notes[NOTICE + message] = int(count)


def listed(values: Iterable[object], most: int = 5) -> str:
    shown = [repr(value[:60]) if isinstance(value, str) else str(value) for value in values]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if len(shown) > most else "")


def shorten(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "\N{HORIZONTAL ELLIPSIS}"
