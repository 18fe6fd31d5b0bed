"""A dictionary's entries, and the counting of them in texts."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import regex
from scipy import sparse

from lightning_mil.study import splitting
from lightning_mil.study.tokens import WILDCARD, Tokens, words_of

STAND_IN = "\N{COMBINING GRAPHEME JOINER}"  # for a wildcard: it joins a word of any script
# LIWC takes a star anywhere in a word. In a lexicon, f*ck is a spelling.
LIWC_STAR = regex.compile(r"(?<=[\w'\u2019-])\*(?!\*)|(?<!\S)\*(?=\w)")
LEXICON_STAR = regex.compile(r"(?<=\w)\*(?!\S)")


class Category(NamedTuple):
    """Stands for any word of that category, in a condition."""

    name: str


Pattern = str | Category


class Condition(NamedTuple):
    """A word counts for ``then`` if its neighbour is one of these, and else for ``otherwise``."""

    is_after: bool
    neighbours: tuple[Pattern, ...]
    then: str
    otherwise: str | None


@dataclass(frozen=True)
class Entry:
    """A word or phrase, as typed. It counts only after the words ``before``, and so on."""

    term: str
    weights: Mapping[str, float]  # by category
    conditions: Sequence[Condition] = ()
    before: tuple[Pattern, ...] = ()
    after: tuple[Pattern, ...] = ()


@dataclass(frozen=True)
class Dictionary:
    """LIWC's give percentages. Unless entries add up, a word counts only for its longest match."""

    name: str
    categories: Sequence[str]
    entries: Sequence[Entry]
    is_liwc: bool
    adds_up: bool = False
    intercepts: Mapping[str, float] = field(default_factory=dict)


@dataclass
class _Phrase:
    """The entries that read as the same words, joined."""

    words: tuple[str, ...]
    weights: dict[str, float]
    before: tuple[Pattern, ...] = ()
    after: tuple[Pattern, ...] = ()
    conditions: list[Condition] = field(default_factory=list)

    @property
    def rank(self) -> tuple[int, int, int]:
        """Lowest for the most specific: a phrase, then a whole word, then the longest stem."""
        spelling = "".join(self.words)
        n_words = len(self.before + self.words + self.after)
        return -n_words, spelling.count(WILDCARD), -len(spelling)


class _Hits(NamedTuple):
    """Matches that count alike."""

    tokens: Tokens
    starts: np.ndarray
    length: int
    weights: Mapping[str, float]


class Matches:
    """Where a dictionary's entries occur. Signs, such as :-/, are sought apart from words."""

    def __init__(self, dictionary: Dictionary, texts: pa.Array, words: Tokens) -> None:
        of_words, of_signs = _phrases(dictionary)
        if not any(word.startswith("#") for phrase in of_words for word in phrase.words):
            untagged = [word.removeprefix("#") for word in words.words]
            words = Tokens(untagged, words.ids, words.owners)
        self._hits = _Matcher(words, of_words).all_hits(dictionary.adds_up)
        if of_signs:
            signs = {part for phrase in of_signs for part in phrase.words if not part.isalnum()}
            matcher = _Matcher(Tokens.of_signs(texts, signs), of_signs)
            self._hits += matcher.all_hits(dictionary.adds_up)
        owners = [hits.tokens.owners[hits.starts] for hits in self._hits]
        layout = (np.concatenate([np.zeros(0, int), *owners]), np.cumsum([0, *map(len, owners)]))
        shape = (len(texts), len(owners))
        self.counts = sparse.csc_array((np.ones(len(layout[0])), *layout), shape).tocsr()
        self.weights = sparse.lil_array((len(owners), len(dictionary.categories)))
        columns = {name: place for place, name in enumerate(dictionary.categories)}
        for row, hits in enumerate(self._hits):
            for name, weight in hits.weights.items():
                self.weights[row, columns[name]] = weight

    def in_text(self, text: int, category: str) -> list[list[str]]:
        """The words and phrases that raise one text's score, as the model splits them."""
        found = [
            " ".join(hits.tokens.words[n] for n in hits.tokens.ids[start : start + hits.length])
            for hits in map(self._hits.__getitem__, self.counts[[text]].indices)
            if hits.weights.get(category, 0) > 0
            for start in hits.starts[hits.tokens.owners[hits.starts] == text]
        ]
        return [
            words if _is_spelt_by(phrase, words) or splitting.LINK.match(phrase) else [phrase]
            for phrase, words in zip(found, words_of(found), strict=True)
        ]


def _phrases(dictionary: Dictionary) -> tuple[list[_Phrase], list[_Phrase]]:
    """Those of words and those of signs. Spellings of one phrase get the mean of their weights."""
    star = LIWC_STAR if dictionary.is_liwc else LEXICON_STAR
    phrases: dict[tuple[bool, object, object], _Phrase] = {}
    weights = defaultdict[tuple[int, str], list[float]](list)
    for entry in dictionary.entries:
        is_sign, spellings = _spellings(unicodedata.normalize("NFC", entry.term).lower(), star)
        context = (entry.before, entry.after)
        for words in spellings:
            phrase = phrases.setdefault((is_sign, words, context), _Phrase(words, {}, *context))
            phrase.conditions += entry.conditions
            for name, weight in entry.weights.items():
                (listed := weights[id(phrase), name]).append(weight)
                phrase.weights[name] = sum(listed) / len(listed)
    ranked = sorted(phrases.items(), key=lambda item: item[1].rank)
    of_words = [phrase for (is_sign, *_), phrase in ranked if not is_sign]
    return of_words, [phrase for (is_sign, *_), phrase in ranked if is_sign]


def _spellings(term: str, star: Any) -> tuple[bool, list[tuple[str, ...]]]:
    """Whether a term is a sign, and each sequence of tokens that it may be in a text."""
    if splitting.LINK.match(term) and " " not in term:
        return False, [(regex.sub(r"\*$", WILDCARD, splitting.as_address(term)),)]
    term = star.sub(STAND_IN, term)
    chunks = regex.sub(r"(?<=\w)[.,]+$", "", term).split()  # "etc." is the word etc
    words = [token for chunk in chunks for token in splitting.tokens_in(chunk)]
    if is_sign := not _is_spelt_by(term, words):
        words = term.split()
    elif words[-1] == STAND_IN:  # after a hyphen or an elision
        words = words[:-1] or words
    forms = [words]
    if not is_sign and splitting.RUN.search(term):
        forms += [
            [part for word in words for part in _divided(word, han_is_japanese)]
            for han_is_japanese in (False, True)
        ]
    patterns = (tuple(word.replace(STAND_IN, WILDCARD) for word in form) for form in forms)
    return is_sign, [*dict.fromkeys(patterns)]


def _divided(word: str, han_is_japanese: bool) -> list[str]:
    """A wildcard at either end stays on the part at that end."""
    stem = word.strip(STAND_IN)
    if not stem or STAND_IN in stem:
        return [word]
    return word.replace(stem, " ".join(splitting.divided(stem, han_is_japanese))).split()


def _is_spelt_by(term: str, tokens: Sequence[str]) -> bool:
    """Whether its words are all of it. Otherwise c++ would count every c."""
    not_words = (splitting.BREAK, splitting.EMOTICON)
    words = "".join(token for token in tokens if not any(p.fullmatch(token) for p in not_words))
    rest = regex.sub(r"[\w\s/&\ufe0e\ufe0f.,'\u2019-]", "", term)
    has_ends = not (term.startswith(("/", ".", ",", "-")) or term.endswith("/"))
    return bool(words) and has_ends and all(sign in words for sign in rest)


def _rivals_in_a_lexicon(phrases: list[_Phrase]) -> Iterator[list[_Phrase]]:
    """Entries add up, but a word that fits several of one category counts for the closest."""
    with_wildcard = (phrase for phrase in phrases if WILDCARD in "".join(phrase.words))
    wild = {name for phrase in with_wildcard for name in phrase.weights}
    contested = defaultdict[tuple[str, int], list[_Phrase]](list)
    for phrase in phrases:
        if plain := {name: w for name, w in phrase.weights.items() if w and name not in wild}:
            yield [_Phrase(phrase.words, plain)]
        for name in sorted(wild & phrase.weights.keys()):
            rival = _Phrase(phrase.words, {name: phrase.weights[name]})
            contested[name, len(phrase.words)].append(rival)
    yield from contested.values()


class _Matcher:
    def __init__(self, tokens: Tokens, phrases: list[_Phrase]) -> None:
        self.tokens, self.phrases = tokens, phrases
        self._is_taken = np.zeros(len(tokens.ids), bool)
        self._ids: dict[Pattern, np.ndarray] = {}

    def all_hits(self, adds_up: bool) -> list[_Hits]:
        contests = _rivals_in_a_lexicon(self.phrases) if adds_up else [self.phrases]
        return [hits for rivals in contests for hits in self._hits(rivals)]

    def _hits(self, rivals: Iterable[_Phrase]) -> list[_Hits]:
        """Each word counts for the first of the rivals that it fits."""
        found, taken = list[_Hits](), []
        for phrase in rivals:
            sequence = [*map(self._neighbour, phrase.before)]
            sequence += map(self.tokens.matching, phrase.words)
            sequence += map(self._neighbour, phrase.after)
            starts, length = self.tokens.starts_of(sequence) + len(phrase.before), len(phrase.words)
            starts = starts[~self._is_taken[starts[:, None] + np.arange(length)].any(1)]
            if len(starts := _without_overlaps(starts, length)):
                taken.append(starts[:, None] + np.arange(length))
                self._is_taken[taken[-1]] = True
                found += self._by_conditions(phrase, starts)
        for places in taken:
            self._is_taken[places] = False
        return found

    def _by_conditions(self, phrase: _Phrase, starts: np.ndarray) -> Iterator[_Hits]:
        length = len(phrase.words)
        if not phrase.conditions:
            yield _Hits(self.tokens, starts, length, phrase.weights)
            return
        holds = [
            self.tokens.has_neighbour(
                starts,
                length if condition.is_after else -1,
                np.concatenate([*map(self._neighbour, condition.neighbours)]),
            )
            for condition in phrase.conditions
        ]
        cases, case_of = np.unique(np.column_stack(holds), axis=0, return_inverse=True)
        for number, case in enumerate(cases):
            pairs = zip(phrase.conditions, case, strict=True)
            names = (rule.then if is_met else rule.otherwise for rule, is_met in pairs)
            weights = phrase.weights | dict.fromkeys(filter(None, names), 1.0)
            yield _Hits(self.tokens, starts[case_of == number], length, weights)

    def _neighbour(self, pattern: Pattern) -> np.ndarray:
        if pattern not in self._ids and isinstance(pattern, Category):
            is_member = np.zeros(len(self.tokens.words), bool)
            for phrase in (each for each in reversed(self.phrases) if each.rank[0] == -1):
                is_member[self.tokens.matching(phrase.words[0])] = pattern.name in phrase.weights
            self._ids[pattern] = np.flatnonzero(is_member)
        elif pattern not in self._ids and isinstance(pattern, str):
            self._ids[pattern] = self.tokens.matching(pattern.lower().replace("*", WILDCARD))
        return self._ids[pattern]


def _without_overlaps(starts: np.ndarray, length: int) -> np.ndarray:
    """The phrase "ha ha" occurs once in "ha ha ha"."""
    if not (np.diff(starts) < length).any():
        return starts
    kept = [starts[0]]
    for start in starts[1:]:
        if start >= kept[-1] + length:
            kept.append(start)
    return np.array(kept)
