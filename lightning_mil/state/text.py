"""Texts in a database of any encoding, and the search for them in any language."""

import re
import unicodedata
from typing import Any

import sqlalchemy as sa

# By whether the database holds Unicode. PostgreSQL takes no NUL, and none takes half a character.
UNSTORABLE = {
    True: re.compile("[\0\x1a\ud800-\udfff]"),
    False: re.compile("[^\x01-\x19\x1b-\x7f]"),
}
ESCAPED = re.compile("\x1a([0-9a-f]{6})")


class AnyText(sa.TypeDecorator):  # type: ignore[misc]
    """A character that the database cannot hold is stored as its code point."""

    impl, cache_ok = sa.Text, True

    def process_bind_param(self, value: str | None, dialect: Any) -> str | None:
        unstorable = UNSTORABLE[getattr(dialect, "holds_unicode", True)]
        return value and unstorable.sub(lambda found: f"\x1a{ord(found[0]):06x}", value)

    def process_result_value(self, value: str | None, dialect: Any) -> str | None:
        return value and ESCAPED.sub(lambda found: chr(int(found[1], 16)), value)


def contains(column: Any, words: str) -> Any:
    """In any case. The databases' own folding depends on their locale, or knows only ASCII."""
    pattern = "".join(
        f"(?:{'|'.join(map(re.escape, _spellings(character)))})"
        for character in unicodedata.normalize("NFC", words)
    )
    return column.regexp_match(sa.literal(pattern, AnyText))


def _spellings(character: str) -> list[str]:
    cases = {character, character.lower(), character.upper(), character.casefold()}
    cases |= {f"a{character}".lower()[1:]}  # a final sigma
    return sorted(cases | {unicodedata.normalize("NFD", case) for case in cases})
