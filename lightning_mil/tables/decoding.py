"""From a file, perhaps compressed, to its text, and mending text that was decoded wrongly."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
from pathlib import Path
from typing import IO, Any, NamedTuple

import pyarrow as pa
from bs4 import UnicodeDammit

from lightning_mil.errors import InputError

LONGEST_LINE = 128 << 20  # bytes
LOST = "\N{REPLACEMENT CHARACTER}"
# UTF-8 that was read as Latin-1 or cp1252, as in Facebook's and Instagram's exports.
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
# What other encodings look like as cp1252: runs of accented letters, or signs inside words.
NOT_WESTERN = re.compile(
    "[^\0-\x7f\xa0\u2013\u2014\u2018\u2019\u201c\u201d\u2022\u2026]{5}"
    "|[a-z][\xb1\xb3\xb6\xb9\xbc\xbf\xd5\u017d\u0178][a-z]|" + TELLING.pattern
)


def _only_member(path: Path) -> IO[bytes]:
    archive = zipfile.ZipFile(path)
    names = [name for name in archive.namelist() if not name.endswith("/")]
    if len(names := [name for name in names if not name.startswith("__MACOSX")]) != 1:
        raise InputError(f"{path} holds {len(names)} files. Unpack it, and give the folder.")
    return archive.open(names[0])


OPENERS: dict[str, Any] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _only_member,
    ".zst": lambda path: io.BufferedReader(pa.input_stream(path, "zstd")),
    ".lz4": lambda path: io.BufferedReader(pa.input_stream(path, "lz4")),
}


def open_bytes(path: Path) -> IO[bytes]:
    opener = OPENERS.get(path.suffix.lower(), lambda path: path.open("rb"))
    return opener(path)  # type: ignore[no-any-return]


def format_of(path: Path) -> str:
    """The suffix of what is inside."""
    if path.suffix.lower() == ".zip":
        with _only_member(path) as member:
            return Path(member.name).suffix.lower()
    return (Path(path.stem) if path.suffix.lower() in OPENERS else path).suffix.lower()


def read_bytes(path: Path, longest_line: float | None = None) -> bytes:
    data, line_start = io.BytesIO(), 0
    with open_bytes(path) as file:
        while chunk := file.read(1 << 20):
            if (last := max(chunk.rfind(b"\n"), chunk.rfind(b"\r"))) >= 0:
                line_start = data.tell() + last
            data.write(chunk)
            if data.tell() - line_start > (longest_line or LONGEST_LINE):
                raise InputError(f"{path} has a line of over {LONGEST_LINE >> 20} MB, the limit.")
    return data.getvalue()


class Decoded(NamedTuple):
    text: str
    encoding: str
    n_lost: int  # places whose bytes mean nothing in that encoding


def decode(path: Path, encoding: str | None) -> Decoded:
    """In the stated encoding, or else that of a byte-order mark, or else UTF-8 or cp1252."""
    data = read_bytes(path)
    if encoding:
        try:
            text = data.decode(encoding, "replace").removeprefix("\ufeff")
        except LookupError:
            raise InputError(
                f"There is no encoding {encoding!r}. Try utf-8, cp1252 or utf-16."
            ) from None
        return Decoded(text, encoding, max(text.count(LOST) - data.count(LOST.encode()), 0))
    read = UnicodeDammit(data, user_encodings=["utf-8", "cp1252", "latin-1"])
    text, found = read.unicode_markup or "", read.original_encoding or "utf-8"
    odd = None if found.startswith("utf") else NOT_WESTERN.search(text)
    if odd or found == "latin-1" or text.count("\0") > len(text) / 10:
        line = f", line {text.count(chr(10), 0, odd.start()) + 1}," if odd else ""
        raise InputError(
            f"{path}{line} is not text in UTF-8 or cp1252. Name its encoding with --data.encoding. "
            "With utf-8, any stray bytes are replaced."
        )
    return Decoded(text, found, 0)


def mended(text: str) -> str:
    """Each ``SEQUENCE`` as the character that it was."""

    def character(match: re.Match[str]) -> str:
        return match[0].translate(AS_BYTES).encode("latin-1").decode(errors="ignore") or match[0]

    return text if text.isascii() or not TELLING.search(text) else SEQUENCE.sub(character, text)
