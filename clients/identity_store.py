"""All that a site keeps across runs, in `budget.sqlite`: its caps, its charges and the runs joined.

A change replaces the whole file atomically, under a lock, and then copies it to a spare. The file
holds a checksum of its contents, and the checksum of the contents before. So it either equals its
spare or, after a crash between the two writes, directly follows it. Anything else stops the site,
since a budget that was lost or rolled back would let ε be spent again.
"""

import errno
import fcntl
import hashlib
import os
import secrets
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import astuple, dataclass, field, fields
from pathlib import Path

import msgspec

from secure_fed.errors import InputError
from secure_fed.storage import replacing, write_bytes
from secure_fed.upgrade.identities import approvals_on_record, earlier_budget

FORMAT = 3
BUDGET_FILE = "budget.sqlite"

_MARKER = ".has-budget"  # so that losing both files is not taken for a fresh start
_TABLES = {
    "caps": "dataset TEXT NOT NULL UNIQUE, epsilon REAL NOT NULL, delta REAL NOT NULL",
    "charges": "approval TEXT NOT NULL UNIQUE, dataset TEXT NOT NULL, epsilon REAL NOT NULL, "
    "delta REAL NOT NULL, study TEXT NOT NULL, folder TEXT NOT NULL, time TEXT NOT NULL",
    "runs": "run TEXT NOT NULL UNIQUE, approval TEXT NOT NULL, folder TEXT NOT NULL, "
    "entries INTEGER NOT NULL, head TEXT NOT NULL",
    "checksums": "current TEXT NOT NULL, previous TEXT NOT NULL",
}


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
class JoinedRun:
    """The approval that was spent on a run, and how far its ledger was at its last answer."""

    approval: str
    folder: str = ""
    entries: int = 0
    head: str = ""  # the ledger's hash after that many entries


@dataclass(frozen=True)
class IdentityRecords:
    """The contents of the store."""

    caps: dict[str, tuple[float, float]] = field(default_factory=dict)  # data set -> ε, δ
    charges: list[Charge] = field(default_factory=list)
    runs: dict[str, JoinedRun] = field(default_factory=dict)
    checksum: str = ""
    previous: str = ""

    def rows(self) -> dict[str, list[tuple[object, ...]]]:
        """Return the rows of each table that the checksum covers."""
        return {
            "caps": [(name, *cap) for name, cap in self.caps.items()],
            "charges": list(map(astuple, self.charges)),
            "runs": [(run, *astuple(joined)) for run, joined in self.runs.items()],
        }

    def checksum_after(self, previous: str) -> str:
        """Hash the values, and not SQLite's bytes."""
        return hashlib.sha256(msgspec.msgpack.encode((self.rows(), previous))).hexdigest()


class _DamagedError(Exception):
    pass


class IdentityStore:
    """Every method raises `InputError` if the store is damaged, or was once there and is gone."""

    def __init__(self, path: Path) -> None:
        self._home = path.parent
        self.path = path.resolve() if path.is_symlink() and path.exists() else path
        self._spare = self.path.with_stem(f"{self.path.stem}-spare")

    def read(self) -> IdentityRecords:
        """Return the contents. It takes the lock only to mend the spare, or to report damage."""
        with suppress(_DamagedError):
            spare, records = _read(self._spare), _read(self.path)
            if records == spare:
                return self._with_every_charge(records)
        with self.transaction() as records:
            return records

    @contextmanager
    def transaction(self) -> Iterator[IdentityRecords]:
        """Yield the contents under the lock, and save any change unless the block raises."""
        with self._lock():
            records = self._with_every_charge(self._load())
            before = records.rows()
            yield records
            if records.rows() != before:
                self._save(records)

    def repair(self) -> list[Path]:
        """Rebuild both files from what either holds. Returns where the old ones are kept."""
        with self._lock():
            with suppress(InputError):
                self._load()
                return []
            readable, kept, mark = [], [], secrets.token_hex(4)
            for path in (self.path, self._spare):
                with suppress(_DamagedError):
                    readable.append(_read(path))
            if not readable:
                raise self._lost("cannot be rebuilt")
            for path in filter(Path.is_file, (self.path, self._spare)):
                kept.append(path.with_name(f"{path.name}.before-repair-{mark}"))
                write_bytes(kept[-1], path.read_bytes(), 0o600)
            self._save(_strictest(readable))
            return kept

    @contextmanager
    def _lock(self) -> Iterator[None]:
        descriptor = os.open(self.path.parent, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

    def _load(self) -> IdentityRecords:
        path, spare = self.path, self._spare
        traces = path, spare, self._home / _MARKER, *approvals_on_record(self._home)
        if not any(map(os.path.lexists, traces)):
            return IdentityRecords()
        fix = f"run: secure-fed budget --identity {self._home} --repair"
        copy: IdentityRecords | _DamagedError
        try:
            copy = _read(spare)
        except _DamagedError as fault:
            copy = fault
        try:
            records = _read(path)
        except _DamagedError as fault:
            if isinstance(copy, _DamagedError):
                raise self._lost(str(fault)) from None
            raise InputError(
                f"{path} {fault}; restore it from a backup or, to rebuild it from its spare, {fix}"
            ) from None
        if records == copy:
            return records
        if isinstance(copy, _DamagedError):
            if spare.exists():
                raise InputError(f"{spare} {copy}; to rebuild it from {path.name}, {fix}")
        elif records.previous != copy.checksum:
            raise InputError(
                f"{path} differs from {spare.name}, so one is damaged or from an older backup; "
                f"to keep every charge and the lower caps of both, {fix}"
            )
        write_bytes(spare, path.read_bytes())
        return records

    def _with_every_charge(self, records: IdentityRecords) -> IdentityRecords:
        paid = {charge.approval for charge in records.charges}
        for path, approval in approvals_on_record(self._home).items():
            if approval not in paid:
                raise InputError(
                    f"{self.path} lacks the charge for the run that {path} records; restore both "
                    "from the latest backup, or delete the record to leave that run uncounted"
                )
        return records

    def _lost(self, fault: str) -> InputError:
        return InputError(
            f"{self.path} {fault}, and has no sound spare; restore it from a backup. If there is "
            "none, make a new identity, and cap it at what you know to be left"
        )

    def _save(self, records: IdentityRecords) -> None:
        checksums = records.checksum_after(records.checksum), records.checksum
        try:
            with replacing(self.path) as scratch, closing(sqlite3.connect(scratch)) as db, db:
                for setting in ("journal_mode = OFF", "synchronous = OFF"):  # `replacing` does both
                    db.execute(f"PRAGMA {setting}")
                db.execute(f"PRAGMA user_version = {FORMAT}")
                for table, rows in (records.rows() | {"checksums": [checksums]}).items():
                    db.execute(f"CREATE TABLE {table} ({_TABLES[table]})")
                    marks = ", ".join("?" for _ in _TABLES[table].split(","))
                    db.executemany(f"INSERT INTO {table} VALUES ({marks})", rows)  # noqa: S608
        except sqlite3.OperationalError as error:  # a full, failing or read-only disk
            raise OSError(errno.EIO, str(error), str(self.path)) from error
        write_bytes(self._spare, self.path.read_bytes())
        self.path.with_name(_MARKER).touch()


def _strictest(copies: list[IdentityRecords]) -> IdentityRecords:
    """Merge copies into one with every charge, the lower caps and the longer ledgers."""
    merged = IdentityRecords()
    for records in copies:
        for name, (epsilon, delta) in records.caps.items():
            other = merged.caps.get(name, (epsilon, delta))
            merged.caps[name] = min(epsilon, other[0]), min(delta, other[1])
        for run, joined in records.runs.items():
            merged.runs[run] = max(joined, merged.runs.get(run, joined), key=lambda j: j.entries)
    charges: dict[str, Charge] = {}
    for charge in (charge for records in copies for charge in records.charges):
        earlier = charges.get(charge.approval, charge)
        charges[charge.approval] = max(charge, earlier, key=lambda c: (c.epsilon, c.delta))
    merged.charges.extend(charges.values())
    return merged


def _read(path: Path) -> IdentityRecords:
    if not path.is_file():
        raise _DamagedError("is missing")
    if not (content := path.read_bytes()):  # a matter of permissions raises, and is no damage
        raise _DamagedError("is empty")
    try:
        with closing(sqlite3.connect(":memory:")) as db:
            db.deserialize(content)
            return _records_in(db, path, len(content))
    except InputError:
        raise
    except (sqlite3.Error, ValueError, TypeError) as error:
        raise _DamagedError(f"is damaged ({str(error).splitlines()[0][:80]})") from None


def _records_in(db: sqlite3.Connection, path: Path, size: int) -> IdentityRecords:
    version, verdict, pages, page_size = (
        db.execute(f"PRAGMA {name}").fetchone()[0]
        for name in ("user_version", "integrity_check", "page_count", "page_size")
    )
    if version > FORMAT:
        raise InputError(f"{path} has format {version}; upgrade secure-fed")
    if version < 1 or verdict != "ok" or size != pages * page_size:
        raise ValueError("it is not a whole budget")

    def rows(table: str) -> list[tuple[object, ...]]:
        return db.execute(f"SELECT * FROM {table} ORDER BY rowid").fetchall()  # noqa: S608

    def named(kind: type[Charge | JoinedRun], row: Sequence[object]) -> dict[str, object]:
        return dict(zip((column.name for column in fields(kind)), row, strict=True))

    found = {
        "caps": {name: cap for name, *cap in rows("caps")},
        "charges": [named(Charge, row) for row in rows("charges")],
    }
    if version < FORMAT:
        return msgspec.convert(found | earlier_budget(version, rows), IdentityRecords)
    ((checksum, previous),) = rows("checksums")
    runs = {run: named(JoinedRun, row) for run, *row in rows("runs")}
    more = {"runs": runs, "checksum": checksum, "previous": previous}
    records = msgspec.convert(found | more, IdentityRecords)
    if records.checksum_after(records.previous) != checksum:
        raise ValueError("it does not match its checksum")
    return records
