"""The SQLite file in which a standing service keeps its proposals.

The service, its console and its commands all use the one file, from any thread or process. Each
change is one transaction, which waits for the disk, so a kill at any moment loses nothing.
"""

import errno
import re
import shutil
import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import msgspec

from secure_fed.consortium.proposals import SHORT, Sealed
from secure_fed.consortium.studies import RUN_FOLDER
from secure_fed.errors import InputError

FORMAT = 1

_TABLES = (
    "proposals (id TEXT PRIMARY KEY, is_open INTEGER, is_spare INTEGER, record BLOB)",
    "bodies (id TEXT PRIMARY KEY, body BLOB, signature BLOB)",
    "notes (key TEXT PRIMARY KEY, value BLOB)",
    "journal (seq INTEGER PRIMARY KEY, entry BLOB, signature BLOB)",
    "arrivals (time REAL, author TEXT)",
)
_SPARE_KEPT = 200
_ID = re.compile(r"[0-9a-f]{6,32}")


class StoredProposal(Protocol):
    """What the store needs to know of a service's own record of a proposal."""

    id: str

    @property
    def is_open(self) -> bool:
        """Whether the service still has something to do about it."""

    @property
    def is_spare(self) -> bool:
        """Whether it came to nothing, so that it may be forgotten."""


_Record = TypeVar("_Record", bound=StoredProposal)


class ProposalStore(Generic[_Record]):
    """Opens or creates the store. Its methods raise `InputError` if the file is damaged."""

    def __init__(self, path: Path, kind: type[_Record]) -> None:
        self.path, self._decoder = path, msgspec.json.Decoder(kind)
        self.on_change: Callable[[], None] = lambda: None
        self._lock = threading.RLock()
        if (path.parent / "studies").exists() and not (path.is_file() and path.stat().st_size):
            raise InputError(f"{path} is missing or empty; restore it from a backup")
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        if not path.exists():  # closing a descriptor of an open database would drop its locks
            path.touch(0o600)
        self._db = sqlite3.connect(path, 30, isolation_level=None, check_same_thread=False)
        ((stored,),) = self.execute("PRAGMA user_version")
        if stored > FORMAT:
            raise InputError(f"{path} is in a newer format; upgrade secure-fed")
        for setting in ("journal_mode = WAL", "synchronous = FULL", "fullfsync = ON"):
            self.execute(f"PRAGMA {setting}")
        if not stored:
            with self.transaction():
                for table in _TABLES:
                    self.execute(f"CREATE TABLE IF NOT EXISTS {table}")
                self.execute("CREATE INDEX IF NOT EXISTS open ON proposals (is_open)")
                self.execute(f"PRAGMA user_version = {FORMAT}")

    def execute(self, statement: str, *values: object) -> list[Any]:
        """Run one statement, and return its rows. Raises `OSError` if the disk is the trouble."""
        with self._lock:
            try:
                return self._db.execute(statement, values).fetchall()
            except sqlite3.OperationalError as error:
                raise OSError(errno.EIO, str(error), str(self.path)) from error
            except sqlite3.DatabaseError as error:
                raise self._damaged(error) from None

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Keep out all other writers, and commit all or nothing. Transactions can be nested."""
        with self._lock:
            if self._db.in_transaction:
                yield
                return
            before = self._db.total_changes
            try:
                self.execute("BEGIN IMMEDIATE")
                yield
                self.execute("COMMIT")
            finally:
                self._db.rollback()
            has_changed = self._db.total_changes != before
        if has_changed:
            self.on_change()

    def get(self, id_: str) -> _Record | None:
        """Return the record with exactly this id."""
        return next(iter(self._select("WHERE id = ?", id_)), None)

    def beginning(self, start: str) -> list[_Record]:
        """Return the records whose ids begin so."""
        return self._select("WHERE id >= ? AND id < ?", start, f"{start}g")

    def find(self, typed: str) -> _Record:
        """Return the one record whose id begins as a user typed it, or raise `InputError`."""
        start = typed.strip().lower()
        found = self.beginning(start) if _ID.fullmatch(start) else []
        if len(found) != 1:
            raise InputError(
                f"{'several proposals have' if found else 'no proposal has'} the id "
                f"{typed!r:.40}; give the {SHORT} characters that the list shows"
            )
        return found[0]

    def open(self) -> list[_Record]:
        """Return the open records, oldest first."""
        return self._select("WHERE is_open = 1 ORDER BY rowid")

    def latest(self, count: int = -1, skip: int = 0) -> list[_Record]:
        """Return records, newest first. By default it returns all."""
        return self._select("ORDER BY rowid DESC LIMIT ? OFFSET ?", count, skip)

    def put(self, record: _Record, sealed: Sealed | None = None) -> None:
        """Save a record if it has changed, with its signed proposal if it is new."""
        with self.transaction():
            self.execute(
                "INSERT INTO proposals VALUES (?1, ?2, ?3, ?4) ON CONFLICT (id) DO UPDATE "
                "SET is_open = ?2, is_spare = ?3, record = ?4 WHERE record != ?4",
                *(record.id, record.is_open, record.is_spare, msgspec.json.encode(record)),
            )
            if sealed:
                values = record.id, sealed.body, sealed.signature
                self.execute("INSERT INTO bodies VALUES (?, ?, ?)", *values)
            if record.is_spare:
                self.execute("DELETE FROM bodies WHERE id = ?", record.id)
                self.execute(
                    "DELETE FROM proposals WHERE rowid IN (SELECT rowid FROM proposals "
                    "WHERE is_spare ORDER BY rowid DESC LIMIT -1 OFFSET ?)",
                    _SPARE_KEPT,
                )

    def sealed(self, id_: str) -> Sealed:
        """Return a proposal as it was signed. Raises `InputError` if that is not what is stored."""
        rows = self.execute("SELECT body, signature FROM bodies WHERE id = ?", id_)
        is_whole = rows and all(isinstance(value, bytes) for value in rows[0])
        if not is_whole or (sealed := Sealed(*rows[0])).id != id_:
            raise InputError(
                f"proposal {id_[:SHORT]} in {self.path} has been changed since it arrived, so it "
                "is refused; find out who can write to that file"
            )
        return sealed

    def note(self, key: str) -> bytes | None:
        """Return what `keep_note` stored under this key."""
        rows = self.execute("SELECT value FROM notes WHERE key = ?", key)
        return rows[0][0] if rows else None

    def keep_note(self, key: str, value: bytes) -> None:
        """Store a value that belongs to no proposal."""
        self.execute("INSERT OR REPLACE INTO notes VALUES (?, ?)", key, value)

    def arrivals(self, since: float, author: str = "") -> int:
        """Count the proposals that `count_arrival` has been told of since this time."""
        query = "SELECT count(*) FROM arrivals WHERE time > ? AND author = ?"
        return int(self.execute(query, since, author)[0][0])

    def count_arrival(self, now: float, forget_before: float, author: str = "") -> None:
        """Count a proposal towards a daily limit, which so outlasts a restart."""
        self.execute("DELETE FROM arrivals WHERE time < ?", forget_before)
        self.execute("INSERT INTO arrivals VALUES (?, ?)", now, author)

    def close(self) -> None:
        """Close the file."""
        with self._lock:
            self._db.close()

    def _select(self, clause: str, *values: object) -> list[_Record]:
        rows = self.execute(f"SELECT record FROM proposals {clause}", *values)  # noqa: S608
        try:
            return [self._decoder.decode(record) for (record,) in rows]
        except (msgspec.DecodeError, TypeError) as error:
            raise self._damaged(error) from None

    def _damaged(self, error: Exception) -> InputError:
        return InputError(f"{self.path} is damaged ({error!s:.80}); restore it from a backup")


def remove_spare_folders(studies: Path, store: "ProposalStore[_Record]") -> None:
    """Delete the folders of proposals that came to nothing. One that holds a run is always kept."""
    for folder in studies.glob("[0-9a-f]" * SHORT):
        is_spare = all(record.is_spare for record in store.beginning(folder.name))
        if is_spare and not (folder / RUN_FOLDER).exists():
            shutil.rmtree(folder, ignore_errors=True)
