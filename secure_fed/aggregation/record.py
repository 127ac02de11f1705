"""A client's record on disk, which holds all that a restart must not make it forget.

That is the last sum that it began, with its vector, the terms that it has accepted, how often it
has refused to upload, the clients' common secret, and the key to its saved state. The key changes
with every answer, before the answer is handed out. So only the latest saved state can be opened: an
older one is noticed, and its secrets are of no use to whoever finds it.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from hashlib import sha256
from pathlib import Path

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from msgspec.structs import replace

from secure_fed.aggregation.errors import RefusalLimitError, StaleStateError
from secure_fed.errors import InputError
from secure_fed.protocols.derive import derive_key, digest
from secure_fed.protocols.messages import Position
from secure_fed.protocols.repeats import KeptVector
from secure_fed.storage import locked, read_json, write_bytes, write_json

FORMAT = 2
_NONCE = 12


class _Entry(msgspec.Struct, frozen=True):
    format: int = FORMAT
    spent: int = -1
    key: bytes = b""
    terms: dict[str, tuple[bytes, ...]] = {}  # their digests, by the kind of sum
    refusals: int = 0
    attempt: int = 0  # at the sum `spent`
    vector: bytes = b""  # the digest of the kept vector, so that no other can be sent in its place
    secret: bytes = b""  # the clients' common secret
    uploaded: int = -1  # the last sum that it uploaded to


class ClientRecord:
    """One client's record of one run. With no `folder` it is kept in memory, and cannot seal."""

    def __init__(self, folder: Path | None, roster: str, client: str) -> None:
        self._client = client
        self._path = folder and folder / f"{digest('record', roster, client)[:16].hex()}.json"
        self._entry = self._read()
        self._vector: KeptVector | None = None  # only if there is no folder
        self._vector_digest = self._entry.vector

    @property
    def spent(self) -> Position:
        """The last attempt that the client has used up. No earlier one may be begun either."""
        return Position(self._entry.spent, 0, self._entry.attempt)

    @property
    def common_secret(self) -> bytes:
        """The secret with which the clients check totals, or nothing before the first sum."""
        return self._entry.secret

    @property
    def uploaded(self) -> int:
        """The number of the last sum that the client uploaded to, or -1."""
        return self._entry.uploaded

    def keep_vector(self, vector: KeptVector) -> None:
        """Keep the vector of a sum that may be repeated, in place of the one before."""
        if self._path is None:
            self._vector = vector
            return
        with locked(self._path.parent, wait=True):
            self.check()
            encoded = msgspec.msgpack.encode(vector)
            write_bytes(self._path.with_suffix(".vector"), encoded, 0o600)
        self._vector_digest = sha256(encoded).digest()

    def erase_other_vectors(self) -> None:
        """Delete the vectors that earlier runs have left in the folder."""
        for path in self._path.parent.glob("*.vector") if self._path else ():
            if self._path and path.stem != self._path.stem:
                path.unlink(missing_ok=True)

    def kept_vector(self) -> KeptVector | None:
        """Return the vector that was last kept, unless it is lost or damaged."""
        if self._path is None or not (path := self._path.with_suffix(".vector")).exists():
            return self._vector
        encoded = path.read_bytes()
        is_whole = sha256(encoded).digest() == self._entry.vector
        return msgspec.msgpack.decode(encoded, type=KeptVector) if is_whole else None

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

    def check(self) -> _Entry:
        """Reread the entry, and raise `StaleStateError` if another copy has answered meanwhile."""
        entry = self._read() if self._path else self._entry
        if entry.key != self._entry.key:
            raise self._stale(f"{self._path} was changed by another copy of this client, or lost")
        return entry

    def _update(self, change: Callable[[_Entry], _Entry]) -> None:
        """Change the entry durably, unless another copy of the client has answered."""
        with locked(self._path.parent, wait=True) if self._path else nullcontext():
            entry = change(self.check())
            entry = replace(entry, format=FORMAT, key=entry.key or os.urandom(32))
            if self._path:
                write_json(self._path, msgspec.to_builtins(entry), mode=0o600)
        self._entry = entry

    def advance(self, spent: Position, secret: bytes, *, is_upload: bool) -> None:
        """Note an answer that is about to be sent. Every state saved so far is then void."""
        changes = {"spent": spent.round, "attempt": spent.attempt, "vector": self._vector_digest}
        changes |= {"secret": secret, "uploaded": spent.round if is_upload else self.uploaded}
        self._update(lambda entry: replace(entry, key=os.urandom(32), **changes))

    def pin(self, kind: str, terms: bytes, most: int) -> bool:
        """Remember up to `most` digests of terms for each `kind`. Return whether `terms` is one."""

        def add(entry: _Entry) -> _Entry:
            known = entry.terms.get(kind, ())
            if terms in known or len(known) >= most:
                return entry
            return replace(entry, terms=entry.terms | {kind: (*known, terms)})

        if terms not in self._entry.terms.get(kind, ()):
            self._update(add)
        return terms in self._entry.terms[kind]

    @contextmanager
    def attempt(self, max_refusals: int, fix: str) -> Iterator[None]:
        """Count a refusal unless the block succeeds. Raises `RefusalLimitError` past the limit.

        The refusal is written first and taken back afterwards, so that a crash counts too.
        """

        def count(entry: _Entry) -> _Entry:
            if entry.refusals >= max_refusals:
                text = (
                    f"it uploads no more, having failed to {entry.refusals} times, since each "
                    f"failure tells the server something about its data; {fix}"
                )
                raise RefusalLimitError(self._client, text)
            return replace(entry, refusals=entry.refusals + 1)

        self._update(count)
        yield
        self._update(lambda entry: replace(entry, refusals=entry.refusals - 1))

    def secret(self, *context: object) -> bytes:
        """Derive 32 secret bytes, which are the same for one `context` until the next `advance`."""
        assert self._entry.key
        return derive_key(self._entry.key, "record secret", *context)

    def seal(self, state: bytes) -> bytes:
        """Encrypt a state under the record's key. Before the first answer the result is empty."""
        if self._path is None:
            raise InputError("a client with no record cannot be saved; give it a `record` folder")
        nonce, key = os.urandom(_NONCE), self._entry.key
        return nonce + AESGCM(key).encrypt(nonce, state, None) if key else b""

    def unseal(self, sealed: bytes) -> bytes:
        """Decrypt a state, or raise `StaleStateError` if it predates the last `advance`."""
        try:
            return AESGCM(self._entry.key).decrypt(sealed[:_NONCE], sealed[_NONCE:], None)
        except (InvalidTag, ValueError):
            cause = "its saved state is old or damaged, or is not this record's"
            raise self._stale(cause) from None

    def _stale(self, cause: str) -> StaleStateError:
        fix = "make the client again without a state, and it will take part with fresh keys"
        return StaleStateError(self._client, f"{cause}; {fix}")
