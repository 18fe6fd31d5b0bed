"""The people who were erased, of whom only salted hashes are left."""

import hashlib
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from lightning_mil.state.database import chunks, erased, settings_in
from lightning_mil.tables.ids import id_key


@dataclass
class Erasures:
    connection: Any

    def __len__(self) -> int:
        """It grows with every person who is erased."""
        return int(self.connection.scalar(sa.select(sa.func.count()).select_from(erased)))

    def add(self, bag: str) -> None:
        salt = self._salt()
        digests = [_digest(salt, key) for key in (_with_case(bag), _as_name(bag))]
        self.connection.execute(erased.delete().where(erased.c.digest.in_(digests)))
        self.connection.execute(erased.insert(), [{"digest": digest} for digest in digests])

    def among(self, bags: Iterable[str], are_names: bool = False) -> set[str]:
        """Ann and ann are one name, but aB3x and Ab3X are two ids."""
        salt, key = self._salt(), _as_name if are_names else _with_case
        # Format 2 hashed the bare ``id_key``, so its erasures hold for every case.
        digests = {bag: {_digest(salt, key(bag)), _digest(salt, id_key(bag))} for bag in bags}
        found = {
            digest
            for some in chunks(set().union(*digests.values()))
            for digest in self.connection.scalars(erased.select().where(erased.c.digest.in_(some)))
        }
        return {bag for bag in digests if digests[bag] & found}

    def _salt(self) -> str:
        return str(settings_in(self.connection)["salt"])


def _digest(salt: str, key: str) -> str:
    return hashlib.sha256(f"{salt}{key}".encode(errors="surrogatepass")).hexdigest()


def _as_name(bag: str) -> str:
    return f"\0name {id_key(bag)}"


def _with_case(bag: str) -> str:
    letters = [each for each in unicodedata.normalize("NFC", bag) if each.isalpha()]
    return f"\0id {id_key(bag)} {''.join(letters)}"
