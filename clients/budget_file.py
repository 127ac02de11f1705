"""A budget on disk: two files, so that losing or damaging one is noticed and can be undone.

Each is replaced whole, the budget first and then its spare. Each holds a checksum of its
contents, and the checksum of the contents before. So the budget either equals the spare or, after
a crash between the two writes, directly follows it. Anything else stops the site.
"""

import errno
import hashlib
import secrets
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import astuple, dataclass, field, fields, replace
from pathlib import Path

import msgspec

from secure_fed.clients.joined import exclusive, records_in
from secure_fed.errors import InputError
from secure_fed.storage import replacing
from secure_fed.upgrade.identities import budget_has_checksum

FORMAT = 2

_TABLES = (
    "caps (dataset TEXT NOT NULL UNIQUE, epsilon REAL NOT NULL, delta REAL NOT NULL)",
    "charges (approval TEXT NOT NULL UNIQUE, dataset TEXT NOT NULL, epsilon REAL NOT NULL, "
    "delta REAL NOT NULL, study TEXT NOT NULL, folder TEXT NOT NULL, time TEXT NOT NULL)",
    "runs (run TEXT NOT NULL UNIQUE, approval TEXT NOT NULL)",
    "checksums (current TEXT NOT NULL, previous TEXT NOT NULL)",
)
_NO_BACKUP = "If there is none, make a new identity, and cap it at what you know to be left"


@dataclass(frozen=True)
class Charge:
    """What one approval cost."""

    approval: str
    dataset: str
    epsilon: float  # infinite for a run without DP
    delta: float
    study: str
    folder: str
    time: str = ""


@dataclass(frozen=True)
class Books:
    """All that a budget holds."""

    caps: dict[str, tuple[float, float]] = field(default_factory=dict)  # data set -> ε, δ
    charges: list[Charge] = field(default_factory=list)
    runs: dict[str, str] = field(default_factory=dict)  # run -> the approval spent on it
    previous: str = ""

    def checksum(self) -> str:
        """Of the values, not of SQLite's bytes."""
        values = self.caps, list(map(astuple, self.charges)), self.runs, self.previous
        return hashlib.sha256(msgspec.msgpack.encode(values)).hexdigest()


class _DamagedError(Exception):
    pass


class BudgetFile:
    """Reading a budget that was never written gives empty books, and writes nothing."""

    def __init__(self, path: Path) -> None:
        self._home = path.parent
        self._path = path.resolve() if path.is_symlink() and path.exists() else path
        self._spare = self._path.with_stem(f"{self._path.stem}-spare")

    @contextmanager
    def opened(self) -> Iterator[Books]:
        """Books to read or change, under a lock: two processes cannot both see the same room."""
        with exclusive(self._path.parent):
            books = self._load()
            before = books.checksum()
            yield books
            if books.checksum() != before:
                self._save(replace(books, previous=before))

    def repair(self) -> list[Path]:
        """Rebuild both files from what either holds. Returns where the old ones are kept."""
        with exclusive(self._path.parent):
            with suppress(InputError):
                self._load()
                return []
            readable = []
            for path in (self._path, self._spare):
                with suppress(_DamagedError):
                    readable.append(_read(path))
            if not readable:
                raise self._lost("cannot be rebuilt")
            kept, mark = [], secrets.token_hex(4)
            for path in (self._path, self._spare):
                if path.is_file():
                    kept.append(path.with_name(f"{path.name}.before-repair-{mark}"))
                    with replacing(kept[-1], 0o600) as scratch:
                        scratch.write_bytes(path.read_bytes())
            self._save(_strictest(readable))
            return kept

    def _load(self) -> Books:
        path, spare = self._path, self._spare
        if not (path.exists() or path.is_symlink() or spare.exists() or records_in(self._home)):
            return Books()
        fix = f"run: secure-fed budget --identity {self._home} --repair"
        copy: Books | _DamagedError
        try:
            copy = _read(spare)
        except _DamagedError as fault:
            copy = fault
        try:
            books = _read(path)
        except _DamagedError as fault:
            if isinstance(copy, Books):
                raise InputError(
                    f"{path} {fault}; restore it from a backup or, to rebuild it from its spare, "
                    f"{fix}"
                ) from None
            raise self._lost(str(fault)) from None
        if books == copy:
            return books
        if not spare.exists() or (isinstance(copy, Books) and books.previous == copy.checksum()):
            _write(spare, books)
            return books
        if isinstance(copy, Books):
            raise InputError(
                f"{path} differs from {spare.name}, so one is damaged or from an older backup; "
                f"to keep every charge and the lower caps of both, {fix}"
            )
        raise InputError(f"{spare} {copy}; to rebuild it from {path.name}, {fix}")

    def _lost(self, fault: str) -> InputError:
        return InputError(
            f"{self._path} {fault}, and has no sound spare; restore it from a backup. {_NO_BACKUP}"
        )

    def _save(self, books: Books) -> None:
        _write(self._path, books)
        _write(self._spare, books)


def _strictest(all_books: list[Books]) -> Books:
    """Where two disagree on one charge or run, the later in the list is believed."""
    caps: dict[str, tuple[float, float]] = {}
    for books in all_books:
        for name, (epsilon, delta) in books.caps.items():
            other = caps.get(name, (epsilon, delta))
            caps[name] = min(epsilon, other[0]), min(delta, other[1])
    charges = {charge.approval: charge for books in all_books for charge in books.charges}
    runs = {run: approval for books in all_books for run, approval in books.runs.items()}
    return Books(caps, list(charges.values()), runs)


def _read(path: Path) -> Books:
    if not path.is_file():
        raise _DamagedError("is missing")
    with path.open("rb") as file:  # so that a matter of permissions is not taken for damage
        if not file.read(1):
            raise _DamagedError("is empty")
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=rw", uri=True)) as db:
            return _books_in(db, path)
    except InputError:
        raise
    except (sqlite3.Error, ValueError, TypeError) as error:
        raise _DamagedError(f"is damaged ({str(error).splitlines()[0][:80]})") from None


def _books_in(db: sqlite3.Connection, path: Path) -> Books:
    version, verdict, pages, page_size = (
        db.execute(f"PRAGMA {name}").fetchone()[0]
        for name in ("user_version", "integrity_check", "page_count", "page_size")
    )
    if version > FORMAT:
        raise InputError(f"{path} has format {version}; upgrade secure-fed")
    if version < 1 or verdict != "ok" or path.stat().st_size != pages * page_size:
        raise ValueError("it is not a whole budget")

    def rows(table: str) -> list[tuple[object, ...]]:
        return db.execute(f"SELECT * FROM {table} ORDER BY rowid").fetchall()  # noqa: S608

    names = [column.name for column in fields(Charge)]
    found: dict[str, object] = {
        "caps": {name: cap for name, *cap in rows("caps")},
        "charges": [dict(zip(names, row, strict=True)) for row in rows("charges")],
    }
    if not budget_has_checksum(version):
        return msgspec.convert(found, Books)
    ((checksum, previous),) = rows("checksums")
    runs = {row[0]: row[1] for row in rows("runs")}
    books = msgspec.convert(found | {"runs": runs, "previous": previous}, Books)
    if books.checksum() != checksum:
        raise ValueError("it does not match its checksum")
    return books


def _write(path: Path, books: Books) -> None:
    tables = {
        "caps VALUES (?,?,?)": [(name, *cap) for name, cap in books.caps.items()],
        "charges VALUES (?,?,?,?,?,?,?)": list(map(astuple, books.charges)),
        "runs VALUES (?,?)": list(books.runs.items()),
        "checksums VALUES (?,?)": [(books.checksum(), books.previous)],
    }
    try:
        with replacing(path) as scratch, closing(sqlite3.connect(scratch)) as db, db:
            for setting in ("journal_mode = OFF", "synchronous = OFF", f"user_version = {FORMAT}"):
                db.execute(f"PRAGMA {setting}")  # `replacing` makes it atomic and durable
            for table in _TABLES:
                db.execute(f"CREATE TABLE {table}")
            for into, rows in tables.items():
                db.executemany(f"INSERT INTO {into}", rows)
    except sqlite3.OperationalError as error:  # a full, failing or read-only disk
        raise OSError(errno.EIO, str(error), str(path)) from error
