"""What counts as a word. The patterns are plain data, so that an export can apply them too."""

import html

import regex

# These scripts put no spaces between words, so each letter counts as one, and pairs do the rest.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_ANY_LETTER = r"[\p{L}\p{M}\p{N}_]"
_LETTER = rf"(?:(?![{UNSPACED}]){_ANY_LETTER})"
_UNSPACED_LETTER = rf"(?={_ANY_LETTER})[{UNSPACED}][\p{{M}}]*"
_PICTURE = r"[\p{Extended_Pictographic}][\p{Emoji_Modifier}\U000e0020-\U000e007f]*"
_EMOJI = rf"{_PICTURE}(?:\u200d{_PICTURE})*|[\U0001f1e6-\U0001f1ff]{{2}}"
_EMOTICON = r"^(?:[:;=]'?-?[()dp]|<3)$"
LINK = "[link]"

ENTITY = r"&#?\w+;"
# Applied in turn to a lower-case chunk of text without spaces, once its entities are decoded.
REWRITES = (
    (r"(?:https?://|\bwww\.)[!-~]+", f" {LINK} "),
    (r"<br\b", " "),
    (r"[\u2019\u2018\u02bc\u00b4`]", "'"),
    (r"[\ufe0e\ufe0f]", ""),  # a heart is one word, however it is drawn
)
AS_WRITTEN = "|".join(
    [
        _UNSPACED_LETTER,
        rf"(?:(?<!{_LETTER})[#@])?{_LETTER}+(?:['&]{_LETTER}+)*",
        regex.escape(LINK),
        _EMOJI,
        _EMOTICON,
    ]
)
RUNS_OF_LETTERS = rf"{_UNSPACED_LETTER}|{_LETTER}+"

_entity, _as_written, _runs_of_letters = map(regex.compile, (ENTITY, AS_WRITTEN, RUNS_OF_LETTERS))
_rewrites = [(regex.compile(old), new) for old, new in REWRITES]


def words_in(chunk: str, as_written: bool) -> list[str]:
    """``as_written`` keeps emoji, contractions, hashtags, mentions and links whole.

    Otherwise a word is any run of letters and digits.
    """
    if chunk.isascii() and chunk.isalnum():
        return [chunk]
    if not as_written:
        return list(_runs_of_letters.findall(chunk))
    for _ in range(2 * ("&" in chunk)):  # exports from the web are often escaped twice
        chunk = _entity.sub(lambda found: html.unescape(found[0]), chunk)
    for old, new in _rewrites:
        chunk = old.sub(new, chunk)
    return list(_as_written.findall(chunk))
