"""The end of a ledger or a transcript, unverified, and read too briefly to hold up its owner."""

import sqlite3
from contextlib import closing
from dataclasses import fields
from pathlib import Path
from typing import Any

from secure_fed.errors import InputError
from secure_fed.ledger.chain import Entry

_COLUMNS = ", ".join(field.name for field in fields(Entry))
_MOST_ENTRIES = 5000


def read_tail(path: Path, at_least: int) -> list[Entry]:
    """Its last entries, oldest first. Another of the party's files has counted `at_least`."""
    if not at_least and not (path.exists() and path.stat().st_size):
        return []
    try:
        try:
            rows = _last_rows(path, "mode=ro")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_READONLY_ROLLBACK:
                raise
            rows = _last_rows(path, "immutable=1")  # its owner was killed while it wrote
    except sqlite3.Error as error:
        raise InputError(f"{path} is missing or damaged ({error}); restore it") from None
    if (rows[0][0] if rows else 0) < at_least:
        raise InputError(f"{path} is cut short: it had {at_least} entries or more; restore it")
    return [Entry(*values) for _, *values in reversed(rows)]


def _last_rows(path: Path, mode: str) -> list[Any]:
    query = f"SELECT seq, {_COLUMNS} FROM entries ORDER BY seq DESC LIMIT ?"  # noqa: S608
    with closing(sqlite3.connect(f"{path.resolve().as_uri()}?{mode}", uri=True)) as db:
        return db.execute(query, (_MOST_ENTRIES,)).fetchall()
