"""The people who were erased, of whom only salted hashes are left."""

import hashlib
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

import sqlalchemy as sa

from lightning_mil.state.database import settings_in
from lightning_mil.state.tables import chunks, erased
from lightning_mil.tables.ids import id_key

KindOfIds = Literal["id", "name"] | None  # as the user has declared it


@dataclass(frozen=True)
class Erasures:
    connection: Any
    salt: str
    digests: frozenset[str] | None = None  # all of them, in place of a connection

    @classmethod
    def in_state(cls, connection: Any) -> "Erasures":
        return cls(connection, settings_in(connection)["salt"])

    def __len__(self) -> int:
        """It grows with every person who is erased."""
        return int(self.connection.scalar(sa.select(sa.func.count()).select_from(erased)))

    def detached(self) -> "Erasures":
        """A copy for use after the transaction."""
        digests = frozenset(self.connection.scalars(erased.select()))
        return replace(self, connection=None, digests=digests)

    def add(self, bag: str) -> None:
        digests = {self._digest(_key(bag, kind)) for kind in ("id", "name", None)}
        self.connection.execute(erased.delete().where(erased.c.digest.in_(digests)))
        self.connection.execute(erased.insert(), [{"digest": digest} for digest in digests])

    def among(self, bags: Iterable[str], kind: KindOfIds = None) -> set[str]:
        # Format 2 hashed the bare ``id_key``, so its erasures hold for every spelling.
        digests = {bag: {self._digest(_key(bag, kind)), self._digest(id_key(bag))} for bag in bags}
        found = self.digests
        if found is None:
            asked = chunks(set[str]().union(*digests.values()))
            queries = (erased.select().where(erased.c.digest.in_(some)) for some in asked)
            found = frozenset(each for query in queries for each in self.connection.scalars(query))
        return {bag for bag in digests if digests[bag] & found}

    def _digest(self, key: str) -> str:
        return hashlib.sha256(f"{self.salt}{key}".encode(errors="surrogatepass")).hexdigest()


def _key(bag: str, kind: KindOfIds) -> str:
    """Unless the kind is declared, Ann, ann and ANN are one name, but aB3x and Ab3X two ids."""
    letters = "".join(filter(str.isalpha, unicodedata.normalize("NFC", bag)))
    is_word = bag in (bag.lower(), bag.upper()) or all(
        word.removeprefix("@") == word.removeprefix("@").capitalize() for word in bag.split()
    )
    if kind == "name" or (kind is None and is_word):
        return f"\0{kind}\0{id_key(bag)}"
    return f"\0id\0{id_key(bag)}\0{letters}"
