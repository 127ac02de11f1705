"""All that a site keeps of one run, in one SQLite file: its ledger, and what it must not forget.

Each message is written to the ledger in one transaction with the state that it leaves behind, and
only then sent. So the two can never disagree, whenever the process is killed. A site that lost its
state could answer a sum twice, or spend its ε again.

The file is handed to auditors. So the site's memory, which holds all that comes from its rows, is
encrypted under a key that only the site has, and is erased when the run ends. The secrets that
mask a sum are never stored. The secret that keys the sites' checks is kept in the memory.
"""

import hmac
import os
import sqlite3
from collections.abc import Callable
from pathlib import Path

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from msgspec import Struct

from secure_fed.data.fingerprint import Fingerprint
from secure_fed.errors import InputError
from secure_fed.ledger.chain import BrokenChainError, ChainLog, read_chain
from secure_fed.ledger.database import has_content, snapshot
from secure_fed.ledger.entries import Entry, Header
from secure_fed.plan.plan import Plan, canonical
from secure_fed.protocols.derive import derive_key
from secure_fed.protocols.messages import EarlyEnd, HistoryLink, Position
from secure_fed.protocols.wire import RunContext
from secure_fed.storage import parse_json
from secure_fed.upgrade.run_state import earlier_site_state

FORMAT = 3
LEDGER_FILE = "ledger.sqlite"

_TABLES = (
    "state (progress BLOB NOT NULL, tag BLOB NOT NULL)",
    "memory (part INTEGER PRIMARY KEY, sealed BLOB NOT NULL)",
)
_PART_BYTES = 2**26  # SQLite takes no blob over 1 GB
_WAY_BACK = (
    "restore the folder as it was when this site last stopped; without such a copy, the site "
    "must stay out of this run, and can join a new one with another --out"
)


class SiteProgress(Struct):
    """Where a site stands in its run. It tells nothing of the rows, and can be read with no key."""

    format: int = FORMAT
    position: Position = Position(0, 0)  # the last attempt begun; none up to it is ever begun again
    ended: bool = False  # it refused a total: it begins no step, and signs only the model before
    links: tuple[HistoryLink, ...] = ()  # the history that it has accepted
    draft_broadcast: bytes | None = None  # the digest of the broadcast of the step at `position`
    refusals: int = 0  # steps that it sat out after it had read its rows
    bad_totals: int = 0  # totals that it was asked to open, and found bad
    spent: dict[str, list[int]] = {}  # under DP, the rounds in which each release was computed
    signed_model: bytes | None = None  # the digest of the one final model that it signed
    early_end: EarlyEnd | None = None  # why the run ended before its last step
    signers: tuple[str, ...] = ()  # the sites that signed the final model that it was given
    data: Fingerprint | None = None  # keyed, so that nobody else can test a guess of the rows
    ledger_entries: int = 0
    memory_salt: bytes = b""  # the memory's key is derived from it, and so is used only once
    memory_parts: int = 0


class RunStore:
    """Opens or creates the store in `folder`, for the one process that runs the site.

    Args:
        folder: The site's run folder.
        plan: The approved plan.
        context: The run and its parties' keys.
        name: The site's name.
        key: Its signing key.
        durable: Whether each write waits for the disk.
        data: What `check_rows` returned.
    """

    def __init__(
        self,
        folder: Path,
        plan: Plan,
        context: RunContext,
        name: str,
        key: Ed25519PrivateKey,
        *,
        durable: bool,
        data: Fingerprint | None = None,
    ) -> None:
        self.plan, self.context, self.name, self._key = plan, context, name, key
        header = Header.of(name, context, canonical(plan.agreed))
        self.progress = _checked_progress(folder, key)
        self.progress.data = data or self.progress.data
        self.ledger = ChainLog(folder / LEDGER_FILE, header, key, durable=durable, tables=_TABLES)
        self._unsaved_memory: Callable[[], bytes] | None = None

    def memory(self) -> bytes:
        """Return the site's memory, as it was last saved."""
        return _read_memory(self.ledger.database.path, self._key, self.progress)

    def keep_memory(self, memory: Callable[[], bytes]) -> None:
        """Have the next `save` replace the site's memory with what `memory` then returns."""
        self._unsaved_memory = memory

    def save(self, entry: Entry | None = None) -> None:
        """Write the progress, any new memory and a ledger's `entry`, all or none of them."""
        database, progress = self.ledger.database, self.progress
        with database.transaction():
            if entry:
                self.ledger.append(entry)
            if self._unsaved_memory is not None:
                self._write_memory(memoryview(self._unsaved_memory()))
            progress.ledger_entries = self.ledger.head.entries
            encoded = msgspec.json.encode(progress)
            database.execute("DELETE FROM state")
            database.execute("INSERT INTO state VALUES (?, ?)", encoded, _tag(self._key, encoded))
        self._unsaved_memory = None

    def _write_memory(self, memory: memoryview) -> None:
        starts = range(0, len(memory), _PART_BYTES)
        self.progress.memory_salt, self.progress.memory_parts = os.urandom(16), len(starts)
        cipher = _cipher(self._key, self.progress)
        self.ledger.database.execute("DELETE FROM memory")
        for part, start in enumerate(starts):
            sealed = cipher.encrypt(part.to_bytes(12), memory[start : start + _PART_BYTES], None)
            self.ledger.database.execute("INSERT INTO memory VALUES (?, ?)", part, sealed)

    def close(self) -> None:
        """Close the file. What was not saved is lost."""
        self.ledger.close()


def read_site_progress(folder: Path) -> SiteProgress:
    """Read where a site stands, unverified. Raises `InputError` if its store is damaged."""
    if earlier := earlier_site_state(folder, SiteProgress):
        return earlier
    return _stored_progress(folder / LEDGER_FILE)[0]


def check_store(folder: Path, key: Ed25519PrivateKey, *, joined: bool) -> list[bytes]:
    """Verify a whole store, and return its ledger's hash at each length. It writes nothing.

    A site that has `joined` its run must have a store. Raises `InputError` if it is damaged.
    """
    path = folder / LEDGER_FILE
    if not has_content(path):
        if joined:
            raise _damaged(path, "is missing or empty")
        return []
    progress = _checked_progress(folder, key)
    try:
        hashes = read_chain(path, key.public_key()).hashes
    except BrokenChainError as error:
        raise InputError(f"{error}; {_WAY_BACK}") from None
    if len(hashes) <= progress.ledger_entries:
        raise _damaged(path, f"is cut short: it had {progress.ledger_entries} entries")
    if len(hashes) > 1 and not progress.ledger_entries:
        raise _damaged(path, "has lost the site's state")
    return hashes


def check_rows(
    folder: Path, key: Ed25519PrivateKey, plan: Plan, rows: Fingerprint, source: Path | str
) -> Fingerprint | None:
    """Refuse rows other than those of the run's earlier steps. Returns what is to be stored."""
    progress = _checked_progress(folder, key)
    _read_memory(folder / LEDGER_FILE, key, progress)
    if progress.position.round > plan.rounds:
        return None
    keyed = Fingerprint(*(_tag(key, text.encode()).hex() for text in (rows.rows, rows.classes)))
    if not progress.position.round:
        return keyed
    keyed.check(progress.data, source, from_code=isinstance(source, str) or bool(plan.data.reader))
    return progress.data or keyed


def _stored_progress(path: Path) -> tuple[SiteProgress, tuple[bytes, bytes] | None]:
    def read(db: sqlite3.Connection) -> tuple[bytes, bytes] | None:
        has_table = db.execute("SELECT 1 FROM sqlite_master WHERE name = 'state'").fetchone()
        return db.execute("SELECT progress, tag FROM state").fetchone() if has_table else None

    try:
        if not (row := snapshot(path, read) if has_content(path) else None):
            return SiteProgress(), None
        return msgspec.convert(parse_json(row[0], path, FORMAT), SiteProgress), row
    except (sqlite3.Error, msgspec.ValidationError) as error:
        raise _damaged(path, f"is damaged ({error})") from None


def _checked_progress(folder: Path, key: Ed25519PrivateKey) -> SiteProgress:
    progress, row = _stored_progress(folder / LEDGER_FILE)
    if row and not (isinstance(row[1], bytes) and hmac.compare_digest(_tag(key, row[0]), row[1])):
        raise _damaged(folder / LEDGER_FILE, "is damaged, or is another site's")
    return progress


def _read_memory(path: Path, key: Ed25519PrivateKey, progress: SiteProgress) -> bytes:
    def read(db: sqlite3.Connection) -> bytes:
        cipher, parts = _cipher(key, progress), dict(db.execute("SELECT * FROM memory"))
        numbers = range(progress.memory_parts)
        return b"".join(cipher.decrypt(part.to_bytes(12), parts[part], None) for part in numbers)

    try:
        return snapshot(path, read) if progress.memory_parts else b""
    except (sqlite3.Error, InvalidTag, KeyError, TypeError):
        raise _damaged(path, "is damaged") from None


def _tag(key: Ed25519PrivateKey, content: bytes) -> bytes:
    return hmac.digest(derive_key(key.private_bytes_raw(), "store tag"), content, "sha256")


def _cipher(key: Ed25519PrivateKey, progress: SiteProgress) -> AESGCM:
    return AESGCM(derive_key(key.private_bytes_raw(), "store memory", progress.memory_salt))


def _damaged(path: Path, what: str) -> InputError:
    return InputError(f"{path} {what}; {_WAY_BACK}")
