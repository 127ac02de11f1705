"""A client's record on disk: the last sum that it began, and the key to its saved state.

The key changes with every answer, before the answer is handed out. So only the latest saved state
can be opened: an older one is noticed, and its secrets are of no use to whoever finds it.
"""

import os
from pathlib import Path

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from secure_fed.aggregation.errors import StaleStateError
from secure_fed.errors import InputError
from secure_fed.protocols.derive import digest
from secure_fed.storage import locked, read_json, write_json

FORMAT = 1
_NONCE = 12


class _Entry(msgspec.Struct, frozen=True):
    format: int = FORMAT
    spent: int = -1
    key: bytes = b""


class Record:
    """One client's, in one run. With no `folder` it is kept in memory, and can seal nothing."""

    def __init__(self, folder: Path | None, roster: str, client: str) -> None:
        self._client = client
        self._path = folder and folder / f"{digest('record', roster, client)[:16].hex()}.json"
        self._entry = self._read() if self._path else _Entry()

    @property
    def spent(self) -> int:
        """No sum with this number, or a lower one, may be begun."""
        return self._entry.spent

    def _read(self) -> _Entry:
        if not (self._path and self._path.exists()):
            return _Entry()
        try:
            entry = msgspec.convert(read_json(self._path, FORMAT), _Entry)
            AESGCM(entry.key)
        except InputError:
            raise
        except ValueError:
            raise InputError(f"{self._path} is damaged; begin a run with another name") from None
        return entry

    def check(self) -> None:
        """Raises `StaleStateError` if another copy of the client has answered meanwhile."""
        if self._path and self._read() != self._entry:
            raise self._stale(f"{self._path} was changed by another copy of this client, or lost")

    def advance(self, spent: int) -> None:
        """Durably, and only if no other copy has. Every state saved so far is then void."""
        entry = _Entry(FORMAT, spent, os.urandom(32))
        if self._path:
            with locked(self._path.parent, wait=True):
                self.check()
                write_json(self._path, msgspec.to_builtins(entry), mode=0o600)
        self._entry = entry

    def seal(self, state: bytes) -> bytes:
        """Before the first answer there is no secret to keep, and this is empty."""
        if self._path is None:
            raise InputError("a client with no record cannot be saved; give it a `record` folder")
        nonce, key = os.urandom(_NONCE), self._entry.key
        return nonce + AESGCM(key).encrypt(nonce, state, None) if key else b""

    def unseal(self, sealed: bytes) -> bytes:
        """Raises `StaleStateError` unless it was sealed after the last `advance`."""
        try:
            return AESGCM(self._entry.key).decrypt(sealed[:_NONCE], sealed[_NONCE:], None)
        except (InvalidTag, ValueError):
            raise self._stale(
                "its saved state is old or damaged, or is not this record's"
            ) from None

    def _stale(self, cause: str) -> StaleStateError:
        fix = "make the client again without a state, and it will take part with fresh keys"
        return StaleStateError(self._client, f"{cause}; {fix}")
