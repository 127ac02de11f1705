"""An append-only, hash-chained, signed log of messages, in SQLite.

A site's ledger and the coordinator's transcript are both one of these. Each entry's
hash covers all its columns and the hash before it, back to the header's; the owner
signs every hash. A cut-off tail leaves a valid chain, so at the end of a run each
side also keeps the other's signed head, in `evidence`.
"""

import sqlite3
from collections.abc import Callable, Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from secure_fed.errors import InputError
from secure_fed.ledger.database import Database, has_content, snapshot
from secure_fed.ledger.entries import FORMAT, Entry, Header
from secure_fed.protocols.derive import digest
from secure_fed.protocols.messages import Body, ChainHead


class BrokenChainError(Exception):
    """A log is damaged, forged or cut. The text names the file and the entry."""


class Chain(NamedTuple):
    """A verified log. `hashes` has the chain's hash after the header, and after each entry."""

    header: Header
    entries: list[Entry]
    hashes: list[bytes]

    @property
    def head(self) -> ChainHead:
        """The log's length and its last hash."""
        return ChainHead(len(self.entries), self.hashes[-1])


def _columns(record: type[Header] | type[Entry]) -> str:
    kinds = {int: "INTEGER", str: "TEXT"}
    return ", ".join(f"{f.name} {kinds[f.type]} NOT NULL" for f in fields(record))  # type: ignore[index]


_SEAL = "hash TEXT NOT NULL, signature TEXT NOT NULL"
_SIGNING_TAG = b"secure-fed/1/log\0"


class ChainLog:
    """Opens a log for its owner to append to, or creates it with `header` and any further `tables`.

    Raises `BrokenChainError` if the file does not verify, or is another run's.
    """

    def __init__(
        self,
        path: Path,
        header: Header,
        key: Ed25519PrivateKey,
        *,
        durable: bool,
        tables: Iterable[str] = (),
    ) -> None:
        self._key = key

        def create(db: sqlite3.Connection) -> None:
            entries = f"entries (seq INTEGER PRIMARY KEY, {_columns(Entry)}, {_SEAL})"
            for table in (f"header ({_columns(Header)}, {_SEAL})", entries, *tables):
                db.execute(f"CREATE TABLE {table}")
            db.execute(*self._insertion("header", _row(header), _header_hash(header)))

        self.head = ChainHead(0, _header_hash(header))
        if has_content(path):
            chain = read_chain(path, key.public_key())
            found, self.head = chain.header, chain.head
            if (found.owner, found.run) != (header.owner, header.run):
                raise BrokenChainError(f"{path} belongs to run {found.run} of {found.owner}")
        self.database = Database(path, create, durable=durable)

    def append(self, entry: Entry) -> None:
        """Sign and write an entry. Raises `OSError` if the disk does not take it."""
        number = self.head.entries + 1
        link = _entry_hash(self.head.digest, number, _row(entry))
        statement, row = self._insertion("entries", (number, *_row(entry)), link)
        self.database.execute(statement, *row)
        self.head = ChainHead(number, link)

    def _insertion(
        self, table: str, values: tuple[object, ...], link: bytes
    ) -> tuple[str, tuple[object, ...]]:
        row = (*values, link.hex(), self._key.sign(_SIGNING_TAG + link).hex())
        return f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", row  # noqa: S608

    def last(self, kind: type[Body], sender: str) -> Entry | None:
        """Return the newest entry for a message of this kind from this sender."""
        query = "SELECT * FROM entries WHERE kind = ? AND sender = ? ORDER BY seq DESC LIMIT 1"
        rows = self.database.execute(query, kind.kind(), sender).fetchall()
        return Entry(*rows[0][1:-2]) if rows else None

    def close(self) -> None:
        """Close the file."""
        self.database.close()


def read_chain(
    path: Path, key: Ed25519PublicKey, advance: Callable[[int], None] = lambda _: None
) -> Chain:
    """Read a log, and verify all of it against its owner's key. `advance` counts the entries."""

    def read(db: sqlite3.Connection) -> list[list[Any]]:
        queries = "SELECT * FROM header", "SELECT * FROM entries ORDER BY seq"
        return [db.execute(query).fetchall() for query in queries]

    try:
        ((*values, stored, signature),), rows = snapshot(path, read)
        header = Header(*values)
        if header.format not in range(1, FORMAT + 1):
            raise BrokenChainError(f"{path} has format {header.format}; upgrade secure-fed")
        entries, hashes = [], [_header_hash(header)]
        _check(key, hashes[0], stored, signature, f"{path}: the header")
        for number, (seq, *values, stored, signature) in enumerate(rows, 1):
            entries.append(Entry(*values))
            hashes.append(_entry_hash(hashes[-1], seq, values))
            _check(key, hashes[-1], stored, signature, f"{path}: entry {number}")
            advance(1)
    except (sqlite3.Error, TypeError, ValueError) as error:
        raise BrokenChainError(f"{path} is damaged or is not a log: {error}") from error
    return Chain(header, entries, hashes)


def read_tail(path: Path, at_least: int = 0) -> list[Entry]:
    """Read a log's last entries, oldest first and unverified.

    Raises `InputError` if the log is damaged, or has fewer entries than `at_least`.
    """
    if not (at_least or has_content(path)):
        return []
    query = "SELECT * FROM entries ORDER BY seq DESC LIMIT 5000"
    try:
        rows = snapshot(path, lambda db: db.execute(query).fetchall())
        entries = [Entry(*row[1:-2]) for row in reversed(rows)]
    except (sqlite3.Error, TypeError) as error:
        raise InputError(f"{path} is missing or damaged ({error}); restore it") from None
    if (rows[0][0] if rows else 0) < at_least:
        raise InputError(f"{path} is cut short: it had {at_least} entries or more; restore it")
    return entries


def _header_hash(header: Header) -> bytes:
    return digest("log header", *_row(header))


def _entry_hash(previous: bytes, number: object, columns: Iterable[object]) -> bytes:
    return digest("log entry", previous, number, *columns)


def _check(key: Ed25519PublicKey, link: bytes, stored: object, signature: str, where: str) -> None:
    if stored != link.hex():
        raise BrokenChainError(f"{where} does not match its hash")
    try:
        raw = bytes.fromhex(signature)
        key.verify(raw, _SIGNING_TAG + link)
    except (InvalidSignature, TypeError, ValueError):
        raw = None
    if raw is None or raw.hex() != signature:
        raise BrokenChainError(f"{where} is not signed by the log's owner")


def _row(record: Header | Entry) -> tuple[Any, ...]:
    """Return a record's columns. `dataclasses.astuple` would copy each, at many times the cost."""
    return tuple(vars(record).values())
