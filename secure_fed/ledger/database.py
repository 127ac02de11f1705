"""The SQLite file that holds a log. A reader never blocks its writer.

The file uses SQLite's write-ahead log, and each commit is copied into the main file at once unless
someone is reading it. So a copy of the main file alone is normally whole, even after a crash.
"""

import errno
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TypeVar

from secure_fed.storage import replacing

_T = TypeVar("_T")
# These say that the disk is full, failing, busy or closed to us, and nothing about the file itself.
_NO_DAMAGE = (
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_NOMEM,
    sqlite3.SQLITE_READONLY,
)


class Database:
    """A connection for the one process that writes the file.

    Args:
        path: The file. If it is missing or empty, it is made whole or not at all.
        create: Fills a new file.
        durable: Whether each commit waits for the disk. If not, only a power cut can lose one.
    """

    def __init__(
        self, path: Path, create: Callable[[sqlite3.Connection], None], *, durable: bool
    ) -> None:
        self.path = path
        with self._as_os_error(), ExitStack() as on_failure:
            if not has_content(path):
                with replacing(path) as scratch, closing(_connect(scratch, durable=False)) as new:
                    create(new)
            self._db = on_failure.enter_context(closing(_connect(path, durable=durable)))
            on_failure.pop_all()

    def execute(self, statement: str, *values: object) -> sqlite3.Cursor:
        """Run one statement. Raises `OSError` if the disk is full, failing or read-only."""
        with self._as_os_error():
            return self._db.execute(statement, values)

    @contextmanager
    def transaction(self, *, keep_on_error: bool = False) -> Iterator[None]:
        """Commit all that the block writes at once. If it raises, keep nothing unless told to."""
        self.execute("BEGIN")
        try:
            yield
        except BaseException:
            if not keep_on_error:
                self._db.rollback()
            raise
        finally:
            with self._as_os_error():
                self._db.commit()

    def close(self) -> None:
        """Close the connection, which leaves one file unless a reader still has it open."""
        self._db.close()

    @contextmanager
    def _as_os_error(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            raise OSError(errno.EIO, str(error), str(self.path)) from error


def _connect(path: Path, *, durable: bool) -> sqlite3.Connection:
    db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    for setting in (
        f"synchronous = {'FULL' if durable else 'OFF'}",
        "fullfsync = ON",  # on macOS, a plain fsync stops at the disk's cache
        "checkpoint_fullfsync = ON",
        "secure_delete = ON",
        "auto_vacuum = FULL",
        "journal_mode = WAL",
        "wal_autocheckpoint = 1",
    ):
        db.execute(f"PRAGMA {setting}")
    return db


def has_content(path: Path) -> bool:
    """Whether the file exists and is not empty."""
    return path.is_file() and path.stat().st_size > 0


def snapshot(path: Path, read: Callable[[sqlite3.Connection], _T]) -> _T:
    """Return what `read` finds in one consistent view of the file, which may be in use.

    The file may be a stranger's, or on a read-only disk. Raises `sqlite3.Error` if it is missing or
    damaged, and `OSError` if the trouble is the disk's.
    """
    if not path.is_file():
        raise sqlite3.OperationalError("there is no such file")
    path, before = path.resolve(), path.stat()
    if Path(f"{path}-wal").exists():
        return _read(path, "mode=ro", read)
    if Path(f"{path}-journal").exists():  # its owner was killed while it wrote
        return _read(path, "mode=rw", read)
    try:  # nobody has it open, so read it without making the files that locking needs
        found = _read(path, "immutable=1", read)
    except sqlite3.Error:
        if path.stat().st_mtime_ns == before.st_mtime_ns:
            raise
    else:
        if path.stat().st_mtime_ns == before.st_mtime_ns:
            return found
    return _read(path, "mode=ro", read)  # its owner has started meanwhile


def _read(path: Path, mode: str, read: Callable[[sqlite3.Connection], _T]) -> _T:
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?{mode}", uri=True)) as db:
            db.execute("BEGIN")
            # A view is a stranger's program: it can answer each query differently, or never.
            if db.execute("SELECT 1 FROM sqlite_master WHERE lower(type) = 'view'").fetchone():
                raise sqlite3.DatabaseError("it has a view")
            if path.stat().st_size % db.execute("PRAGMA page_size").fetchone()[0]:
                raise sqlite3.DatabaseError("its last page is cut short")
            return read(db)
    except sqlite3.OperationalError as error:
        if getattr(error, "sqlite_errorcode", 0) & 0xFF in _NO_DAMAGE:
            raise OSError(errno.EIO, str(error), str(path)) from error
        raise
