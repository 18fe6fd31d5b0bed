"""UTF-8 that was read as Latin-1 or cp1252, as in Facebook's and Instagram's exports."""

import re

AS_BYTES = {ord(bytes([n]).decode("cp1252", "ignore") or chr(n)): n for n in range(0x80, 0xA0)}
_FOLLOWER = f"[\x80-\xbf{''.join(map(chr, AS_BYTES))}]"
SEQUENCE = re.compile(
    f"[\xc2-\xdf]{_FOLLOWER}|[\xe0-\xef]{_FOLLOWER}{{2}}|[\xf0-\xf4]{_FOLLOWER}{{3}}"
)
# Sequences that sound text has no use for, unlike an accented capital before a closing quote.
TELLING = re.compile(
    f"[\xc2\xc3][\x80-\xbf]|[a-z][\xc3-\xc5]{_FOLLOWER}|\xc3{_FOLLOWER}[a-z]|\xe2[\x80\u20ac]"
    f"|\xf0[\x9f\u0178]|[\xc4-\xef][\x80-\x9f]|(?:{SEQUENCE.pattern}){{2}}"
)


def is_garbled(text: str) -> bool:
    return not text.isascii() and bool(TELLING.search(text))


def mended(text: str) -> str:
    """Each sequence as the character that it was."""

    def character(match: re.Match[str]) -> str:
        return match[0].translate(AS_BYTES).encode("latin-1").decode(errors="ignore") or match[0]

    return SEQUENCE.sub(character, text) if is_garbled(text) else text
