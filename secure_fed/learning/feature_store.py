"""The file in which a node keeps its rows' features from one study to the next. It needs no torch.

It is only a cache. A value that fails its checksum counts as absent, a damaged file is replaced,
and a file that cannot be used is done without. So no fault of the file stops a run.
"""

import hashlib
import logging
import shutil
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

FEATURES_FILE = "features.sqlite"

_SETUP = """
PRAGMA page_size = 16384;
PRAGMA auto_vacuum = FULL;
CREATE TABLE IF NOT EXISTS features (
    id INTEGER PRIMARY KEY, key BLOB UNIQUE, used REAL, is_apart INTEGER, checksum BLOB, value BLOB
);
CREATE INDEX IF NOT EXISTS to_drop ON features (used, id DESC);
"""
# Of one run's rows the last go first. If the first did, a data set that is larger than the file
# would push out each row just before the next study needs it.
_DROP_SOME = (
    "DELETE FROM features WHERE id IN (SELECT id FROM features ORDER BY used, id DESC LIMIT 8)"
)
_SIZE = """
SELECT (page_count - freelist_count) * page_size
FROM pragma_page_count(), pragma_freelist_count(), pragma_page_size()
"""
_SECONDS_TO_WAIT = 20  # for another run's lock
_LEAST_FREE_BYTES = 10**9  # of the disk: twice what a node needs to take proposals

log = logging.getLogger("secure_fed")


class FeatureStore:
    """One run's access to the file, which other runs may use at the same time.

    Each value is marked as computed `apart` or not. Apart means that even its rounding depends on
    no other row, which differential privacy requires.

    Attributes:
        scope: The data set's name. It is part of every key, so data sets share no entries.
    """

    def __init__(self, path: Path, most_bytes: int, scope: str) -> None:
        self.scope, self._path, self._most_bytes = scope, path, most_bytes
        self._began, self._is_usable = time.time(), True

    def get(self, keys: Sequence[bytes], *, only_apart: bool) -> dict[bytes, bytes]:
        """Return the values that are kept for any of these keys, and mark them as used."""
        found: dict[bytes, bytes] = {}
        query = "SELECT is_apart, checksum, value FROM features WHERE key = ? AND is_apart >= ?"
        with self._sparing_the_run():
            if self._is_usable:
                with self._transaction() as file:
                    for key in keys:
                        for is_apart, checksum, value in file.execute(query, (key, only_apart)):
                            if checksum == _checksum(key, bool(is_apart), value):
                                found[key] = value
                    marks = ((self._began, key) for key in found)
                    file.executemany("UPDATE features SET used = max(used, ?) WHERE key = ?", marks)
        return found

    def put(self, values: Mapping[bytes, bytes], *, is_apart: bool) -> None:
        """Keep these values, unless the disk is nearly full."""
        rows = ((k, self._began, is_apart, _checksum(k, is_apart, v), v) for k, v in values.items())
        with self._sparing_the_run():
            if self._is_usable and shutil.disk_usage(self._path.parent).free >= _LEAST_FREE_BYTES:
                with self._transaction() as file:
                    file.executemany("REPLACE INTO features VALUES (NULL, ?, ?, ?, ?, ?)", rows)

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        """Yield the locked file. Before it commits, the entries that were used least lately go."""
        self._path.touch(0o600)  # SQLite gives its journal the same mode
        with closing(sqlite3.connect(self._path, _SECONDS_TO_WAIT, isolation_level=None)) as file:
            file.executescript(_SETUP)
            file.execute("BEGIN IMMEDIATE")
            yield file
            while file.execute(_SIZE).fetchone()[0] > self._most_bytes:
                if not file.execute(_DROP_SOME).rowcount:
                    break
            file.commit()

    @contextmanager
    def _sparing_the_run(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.OperationalError) as error:
            self._is_usable = False
            text = "%s cannot be used (%s), so the run goes on without it; delete it if this recurs"
            log.warning(text, self._path, error)
        except sqlite3.DatabaseError:
            log.warning("%s is damaged, and is begun anew", self._path)
            _remove(self._path)


def _checksum(key: bytes, is_apart: bool, value: object) -> bytes:
    content = value if isinstance(value, bytes) else repr(value).encode()  # it may be damaged
    return hashlib.sha256(key + bytes([is_apart]) + content).digest()[:16]


def _remove(path: Path) -> None:
    for file in (path, path.with_name(f"{path.name}-journal")):
        with suppress(OSError):
            file.unlink()


_in_use: list[FeatureStore] = []  # for all threads, since a run has its process to itself


@contextmanager
def keeping_features(path: Path, most_bytes: int, scope: str) -> Iterator[None]:
    """While it lasts, this process keeps its own rows' features in a file.

    Args:
        path: The file, in a folder that exists. It is made when it is first needed.
        most_bytes: The file's greatest size. With 0, nothing is kept and the file is deleted.
        scope: The name of the data set that the rows are from.
    """
    if most_bytes:
        _in_use.append(FeatureStore(path, most_bytes, scope))
    else:
        _remove(path)
    try:
        yield
    finally:
        _in_use.clear()


def store_in_use() -> FeatureStore | None:
    """Return the store that `keeping_features` has opened, if any."""
    return _in_use[-1] if _in_use else None
