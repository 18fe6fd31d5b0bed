"""The error and the warning that are meant for the user to read."""

import difflib
from collections.abc import Iterable, Iterator


class InputError(ValueError):
    """Something the user gave cannot be used. The message is one line and names the cause."""


class NoTexts(InputError):
    """A table holds nothing to read. For a stream, that is only a quiet hour."""


class OutOfTime(RuntimeError):
    """The Trainer's ``max_time`` stopped a run, which the same call will go on with."""


class ModelWarning(UserWarning):
    """A trained model should not be trusted as it is."""


def suggest(name: str, known: Iterable[str]) -> str:
    """Finish a message about a misspelt name with the nearest names, or else the first few."""
    by_folded = {choice.casefold(): choice for choice in known}
    nearest = difflib.get_close_matches(name.casefold(), by_folded, n=3)
    if nearest:
        return "Did you mean " + " or ".join(repr(by_folded[match]) for match in nearest) + "?"
    shown = [repr(choice[:40]) for choice in list(by_folded.values())[:12]]
    return "Choose from " + ", ".join(shown) + (", ..." if len(by_folded) > len(shown) else ".")


def first_line(error: BaseException) -> str:
    """Shorten a library's error so that it fits in one of our messages."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200]


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and then each that led to it."""
    while error:
        yield error
        error = error.__cause__ or error.__context__


def require_positive(**settings: float | None) -> None:
    for name, value in settings.items():
        if value is not None and value <= 0:
            raise InputError(f"{name} must be above 0, not {value}.")
