"""A forger's tools."""

import sqlite3
from contextlib import closing

from secure_fed.ledger.chain import ChainLog


def edit(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)


def write_log(path, header, entries, key):
    """A chain that is whole and well signed, whatever it says."""
    path.unlink(missing_ok=True)
    with closing(ChainLog(path, header, key, durable=False)) as log:
        for entry in entries:
            log.append(entry)
