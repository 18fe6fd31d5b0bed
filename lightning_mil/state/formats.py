"""The making of a state's tables, and the bringing of earlier formats up to date."""

import secrets
from typing import Any

from lightning_mil.state.database import Database, about, tables
from lightning_mil.store.migrations import VERSIONS


def make_current(database: Database, connection: Any, may_create: bool) -> None:
    if database.prepare(connection, may_create):
        tables.create_all(connection, checkfirst=False)
        row = {"format_version": VERSIONS["monitor state"], "model": None}
        connection.execute(about.insert(), [row | {"settings": {"salt": secrets.token_hex(16)}}])
