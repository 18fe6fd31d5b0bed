"""The words that a dictionary's entries are compared with.

They are the model's words, with four differences. A link keeps its address, an elided word such as
the l of l'amour stands apart, a script without spaces is divided into words and not into letters,
and punctuation that ends a phrase is kept.
"""

import html
from collections.abc import Callable, Collection
from functools import cache
from typing import Any

import regex

from lightning_mil.text.terms.spelling import ENTITY, UNSPACED, words_in

PARAGRAPH = "\N{PILCROW SIGN}"
_UNSPACED_LETTER = rf"[[{UNSPACED}]&&\w]"
_SPACED_LETTER = rf"[\w--[{UNSPACED}\u30fc]]"
# Japanese marks of length and voicing belong to no script. Sudachi refuses a far longer run.
_RUN = rf"\p{{M}}?{_UNSPACED_LETTER}[{_UNSPACED_LETTER}\p{{M}}\u30fc\uff70\uff9e\uff9f]{{0,4000}}"
_LINK = (
    rf"(?:https?://|(?<!{_SPACED_LETTER})www\.)"
    rf"(?:[[!-~{_SPACED_LETTER}]--[\"<>]]|(?<=[/=]){_RUN})+(?<![.,;:!?')\]}}])"
)
_EMOTICON = rf"(?:[:;=]'?-?[()dp]|(?<!\d)<3)(?!{_SPACED_LETTER})"
_BREAK = rf"[\p{{Terminal_Punctuation}}\p{{Ps}}\p{{Pe}}\u2012-\u2015\u2026/|{PARAGRAPH}]|^-$|--+"
# French, Catalan and Italian. A vowel must follow, so that c'mon and all's stay whole.
_ELISION = (
    r"^([cdjlmnst]|(?:jus|lors|puis|quoi|quel)?qu|un|(?:a|da|de|ne|su|que)ll|quest|anch|senz)"
    r"'(?=[aeiouhy\xe0-\xe6\xe8-\xef\xf2-\xfc\u0153\p{M}])"
)
RUN, LINK, EMOTICON, BREAK = (
    regex.compile(pattern, regex.V1) for pattern in (_RUN, _LINK, _EMOTICON, _BREAK)
)
KANA, HAN = regex.compile(r"[\p{Hiragana}\p{Katakana}]"), regex.compile(r"\p{Han}")
_apart = regex.compile(f"({_LINK}|{_RUN}|{_EMOTICON}|{_BREAK})", regex.V1)
_elision, _entity = regex.compile(_ELISION), regex.compile(ENTITY)


def tokens_in(chunk: str) -> list[str]:
    """The words and breaks of a chunk in lower case. A run of unspaced letters stays whole."""
    if chunk.isascii() and chunk.isalnum():
        return [chunk]
    tokens = []
    for place, piece in enumerate(_apart.split(_unescaped(chunk))):
        if place % 2:
            tokens.append(as_address(piece) if LINK.match(piece) else piece)
        elif piece:
            tokens += [part for word in words_in(piece, True) for part in _elision.split(word)]
    return [*filter(None, tokens)]


def as_address(link: str) -> str:
    """One spelling for a link with or without https, www and a last slash."""
    return "http://" + str(regex.sub(r"^(?:https?://)?(?:www\.)?|/$", "", link))


def divided(token: str, han_is_japanese: bool) -> list[str]:
    """The words of a run of unspaced letters. ICU alone would cut Japanese verbs into letters."""
    if token.isascii() or not RUN.match(token):
        return [token]
    if KANA.search(token) or (han_is_japanese and HAN.search(token)):
        return [word.surface() for word in _sudachi().tokenize(token)]
    if HAN.search(token):
        import rjieba

        return list(rjieba.cut(token))
    from icu4py.breakers import WordBreaker

    return list(WordBreaker(token, "und"))


@cache
def _sudachi() -> Any:
    import sudachipy

    return sudachipy.Dictionary(dict="small").tokenizer()


def sign_splitter(signs: Collection[str]) -> Callable[[str], list[str]]:
    """Cuts these signs, such as :( or c++, out of a chunk, the longest first."""
    forms = "|".join(map(_where_a_sign_counts, sorted(signs, key=len, reverse=True)))
    pattern = regex.compile(f"({_LINK}|{forms or _LINK})", regex.V1)
    return lambda chunk: (
        [chunk] if chunk.isalnum() else [*filter(None, pattern.split(_unescaped(chunk)))]
    )


def _where_a_sign_counts(sign: str) -> str:
    """Not where it is part of ordinary writing: (above): or (50%) or 1:3 or note:(see."""
    if sign[0].isalpha():
        before = rf"(?<![{_SPACED_LETTER}'\u2019])"
    elif sign[0].isdigit() or sign[0] in ")]}*%$/":
        before = "^"
    else:
        before = r"(?<!\d)" * sign[-1].isdigit()
    after = r"(?![.,:]\d)" * sign[-1].isdigit() + rf"(?!{_SPACED_LETTER})" * (sign[-1] != ")")
    return before + str(regex.escape(sign)) + after


def _unescaped(chunk: str) -> str:
    for _ in range(2 * ("&" in chunk)):  # exports from the web are often escaped twice
        chunk = _entity.sub(lambda found: html.unescape(found[0]), chunk)
    return chunk
