"""Posts, and the telling of a new one from a repeat or an edit."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher

from lightning_mil.corpus.timeline import LONGEST_ID
from lightning_mil.errors import InputError
from lightning_mil.tables.ids import without_decimals
from lightning_mil.tables.times import EPOCH_SECONDS, SAME_MOMENT

MINUTE = 60  # seconds. Exports round times to this, or to the second
LEAST_LIKENESS, CHARACTERS_TO_COMPARE = 0.75, 1000  # of an edit that has no id


@dataclass(slots=True)
class Post:
    """One text of a stream. A row that holds several texts gives each its ``part``."""

    time: float
    tie_breaker: int  # orders the posts of one time
    timestamp: str  # the time as typed
    text: str | None  # None where a migrated state did not keep it
    content: str | None = None  # a hash that spacing does not change
    features: bytes | None = None
    id: str | None = None
    part: int = 0
    evidence: tuple[float, ...] = ()  # for each harm
    revision: int = 0  # that of its person, when it came or was last edited
    versions: list[tuple[str, float]] = field(default_factory=list)  # earlier contents and times
    first_revision: int = 0  # that of its first version
    is_replaced: bool = False  # by an edit. It is kept as evidence

    @property
    def text_id(self) -> str:
        return text_id_of(self.id, self.revision, self.part)


def text_id_of(row_id: str | None, revision: int, part: int) -> str:
    """What a verdict calls a post."""
    return (row_id or f"#{revision}") + f"#{part + 1}" * bool(part)


def spellings_of(cell: str) -> list[str]:
    """What an id may have been before it went through ``alerts.csv`` and a spreadsheet."""
    return [*dict.fromkeys([cell, cell.removeprefix("'"), without_decimals(cell)])]


def checked_id(cell: str) -> str:
    """One that any database can hold and index."""
    cell = str(cell).strip()
    is_unstorable = any(c == "\0" or "\ud800" <= c <= "\udfff" for c in cell)
    if is_unstorable or not 0 < len(cell) <= LONGEST_ID:
        raise InputError(
            f"{cell[:40]!r} is no id, which has 1 to {LONGEST_ID} whole characters and no NUL."
        )
    return cell


def content_of(text: str, features: bytes | None) -> str:
    said = " ".join(text.split()).encode() + (features or b"")
    return hashlib.blake2b(said, digest_size=8).hexdigest()


def paired(posts: Sequence[Post], stored: Sequence[Post]) -> Iterator[tuple[Post, Post | None]]:
    """Each of a person's posts, with the stored post that it is a version of."""
    by_id = {(old.id, old.part): old for old in stored if old.id}
    found = [by_id.get((post.id or "", post.part)) for post in posts]
    taken = {old.revision for old in found if old}
    by_time, by_content = defaultdict(list), defaultdict(list)
    for old in stored:
        by_time[round(old.time, 3)].append(old)
        by_content[old.content].append(old)
    # Where either has no id, the time and the text must tell. The surest matches go first.
    for is_match in (_is_same_row, is_repeat, _is_edit):
        for place, post in enumerate(posts):
            moment = round(post.time, 3)
            near = () if found[place] else (*by_time[moment], *by_content[post.content])
            free = (old for old in near if old.revision not in taken and not (old.id and post.id))
            if match := next((old for old in free if is_match(post, old)), None):
                found[place] = match
                taken.add(match.revision)
    return zip(posts, found, strict=True)


def is_repeat(post: Post, old: Post) -> bool:
    """Of the stored post or of an earlier version, so that a resent batch undoes no edit."""
    return any(
        post.content == content and _is_same_time(post.time, time)
        for content, time in [(old.content, old.time), *old.versions]
    )


def _is_same_row(post: Post, old: Post) -> bool:
    return post.tie_breaker == old.tie_breaker and _is_same_moment(post.time, old.time)


def _is_same_moment(time: float, stored: float) -> bool:
    """Each unit of an epoch count is rounded in its own way on the way to seconds."""
    return time == stored or (time >= EPOCH_SECONDS[0] and abs(time - stored) < SAME_MOMENT)


def _is_same_time(time: float, stored: float) -> bool:
    """Or the stored one, rounded. Not the reverse: a minute of spam would count as one post."""
    return _is_same_moment(time, stored) or any(
        time >= EPOCH_SECONDS[0] and time % unit == 0 and -unit / 2 <= stored - time < unit
        for unit in (1, MINUTE)
    )


def _is_edit(post: Post, old: Post) -> bool:
    """Nobody writes nearly the same twice in one second. In one minute or turn, people do."""
    is_exact = post.time >= EPOCH_SECONDS[0] and post.time % MINUTE != 0
    if not (is_exact and _is_same_moment(post.time, old.time) and post.text and old.text):
        return False
    short, long = sorted((text[:CHARACTERS_TO_COMPARE] for text in (post.text, old.text)), key=len)
    likeness = SequenceMatcher(None, short, long, autojunk=False)
    return long.startswith(short) or likeness.ratio() >= LEAST_LIKENESS
