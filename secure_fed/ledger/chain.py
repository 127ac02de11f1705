"""An append-only, hash-chained, signed log of messages, in SQLite.

A site's ledger and the coordinator's transcript are both one of these. Each entry's
hash covers all its columns and the hash before it, back to the header's; the owner
signs every hash. A cut-off tail leaves a valid chain, so at the end of a run each
side also keeps the other's signed head, in `evidence`.
"""

import errno
import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from typing import Any

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from secure_fed.protocols.derive import digest
from secure_fed.protocols.messages import ChainHead
from secure_fed.protocols.wire import RunContext

FORMAT = 1
_ROWS_AT_A_TIME = 256


class BrokenChainError(Exception):
    pass


@dataclass(frozen=True)
class Header:
    owner: str
    run: str
    study_digest: str
    study: str  # JSON: all that the digest covers
    public_keys: str  # JSON: party -> Ed25519 key in hex
    format: int = FORMAT

    @classmethod
    def of(cls, owner: str, context: RunContext, study: str) -> "Header":
        keys = {name: key.public_bytes_raw().hex() for name, key in context.keys.items()}
        return cls(owner, context.run, context.study.hex(), study, json.dumps(keys, sort_keys=True))


@dataclass(frozen=True)
class Entry:
    time: str
    run: str
    round: int
    step: int
    sender: str
    recipient: str
    kind: str
    fields: str  # JSON: the name and shape of each field
    protection: str
    size: int
    sha256: str
    cohort: str = "[]"  # JSON
    dp_mechanism: str = "none"
    evidence: str = ""


def _columns(record: type[Header] | type[Entry]) -> str:
    kinds = {int: "INTEGER", str: "TEXT"}
    return ", ".join(f"{f.name} {kinds[f.type]} NOT NULL" for f in fields(record))  # type: ignore[index]


_SEAL = "hash TEXT NOT NULL, signature TEXT NOT NULL"
_SIGNING_TAG = b"secure-fed/1/log\0"


class ChainLog:
    """`durable` waits for the disk at each entry; without it, only a power cut can lose one."""

    def __init__(
        self, path: Path, header: Header, key: Ed25519PrivateKey, *, durable: bool
    ) -> None:
        self._key, self._path = key, path
        with self._as_os_error(), ExitStack() as on_failure:
            self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            on_failure.callback(self._db.close)
            self._db.execute(f"PRAGMA synchronous = {'EXTRA' if durable else 'OFF'}")
            self._db.execute("PRAGMA fullfsync = ON")  # on macOS, fsync stops at the disk's cache
            self.head = self._open(path, header)
            on_failure.pop_all()

    def _open(self, path: Path, header: Header) -> ChainHead:
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            if not self._db.execute("SELECT 1 FROM sqlite_master").fetchone():
                self._db.execute(f"CREATE TABLE header ({_columns(Header)}, {_SEAL})")
                self._db.execute(
                    f"CREATE TABLE entries (seq INTEGER PRIMARY KEY, {_columns(Entry)}, {_SEAL})"
                )
                self._insert("header", astuple(header), _header_hash(header))
        found, _, head = read_chain(path, self._key.public_key())
        if (found.owner, found.run) != (header.owner, header.run):
            raise BrokenChainError(f"{path} belongs to run {found.run} of {found.owner}")
        return head

    def append(self, entry: Entry) -> None:
        number = self.head.entries + 1
        link = _entry_hash(self.head.digest, number, entry)
        self._insert("entries", (number, *astuple(entry)), link)
        self.head = ChainHead(number, link)

    @contextmanager
    def together(self) -> Iterator[None]:
        """What is appended within goes to disk at the end, for the price of one entry."""
        self._db.execute("BEGIN")
        try:
            yield
        finally:
            with self._as_os_error():
                self._db.commit()

    def _insert(self, table: str, values: tuple[object, ...], link: bytes) -> None:
        row = (*values, link.hex(), self._key.sign(_SIGNING_TAG + link).hex())
        statement = f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})"  # noqa: S608
        with self._as_os_error():
            self._db.execute(statement, row)

    @contextmanager
    def _as_os_error(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:  # a full, failing or read-only disk
            raise OSError(errno.EIO, str(error), str(self._path)) from error

    def last(self, kind: str, sender: str) -> Entry | None:
        query = "SELECT * FROM entries WHERE kind = ? AND sender = ? ORDER BY seq DESC LIMIT 1"
        row = self._db.execute(query, (kind, sender)).fetchone()
        return Entry(*row[1:-2]) if row else None

    def close(self) -> None:
        self._db.close()


def read_chain(
    path: Path, key: Ed25519PublicKey, advance: Callable[[int], None] = lambda _: None
) -> tuple[Header, list[Entry], ChainHead]:
    """Read a log and verify all of it against its owner's key. `advance` counts the entries."""
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=rw", uri=True)) as db:
            ((*values, stored, signature),) = db.execute("SELECT * FROM header").fetchall()
            header = Header(*values)
            if header.format != FORMAT:
                raise BrokenChainError(f"{path} has format {header.format}; upgrade secure-fed")
            link = _header_hash(header)
            _check(key, link, stored, signature, f"{path}: the header")
            entries = []
            for number, (seq, *values, stored, signature) in enumerate(_rows(db), 1):
                entries.append(Entry(*values))
                link = _entry_hash(link, seq, entries[-1])
                _check(key, link, stored, signature, f"{path}: entry {number}")
                advance(1)
    except (sqlite3.Error, TypeError, ValueError) as error:
        raise BrokenChainError(f"{path} is damaged or is not a log: {error}") from error
    return header, entries, ChainHead(len(entries), link)


def _rows(db: sqlite3.Connection) -> Iterator[Any]:
    """A few at a time, since the log's owner cannot write while a query is open."""
    rows = db.execute("SELECT * FROM entries ORDER BY seq LIMIT ?", (_ROWS_AT_A_TIME,)).fetchall()
    while rows:
        yield from rows
        query = "SELECT * FROM entries WHERE seq > ? ORDER BY seq LIMIT ?"
        rows = db.execute(query, (rows[-1][0], _ROWS_AT_A_TIME)).fetchall()


def links_of(header: Header, entries: Iterable[Entry]) -> list[bytes]:
    """The chain's head after the header, and after each entry."""
    links = [_header_hash(header)]
    for number, entry in enumerate(entries, 1):
        links.append(_entry_hash(links[-1], number, entry))
    return links


def _header_hash(header: Header) -> bytes:
    return digest("log header", *astuple(header))


def _entry_hash(previous: bytes, number: object, entry: Entry) -> bytes:
    return digest("log entry", previous, number, *astuple(entry))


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
