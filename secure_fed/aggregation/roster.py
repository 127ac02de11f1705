"""Who takes part: each party's signing key, and the list that all of them pin."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec
import tomlkit
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from secure_fed.errors import InputError
from secure_fed.protocols.backend import least_threshold
from secure_fed.protocols.derive import digest
from secure_fed.protocols.messages import COORDINATOR, MAX_SITES, MIN_SITES
from secure_fed.protocols.wire import RunContext, Signer
from secure_fed.storage import write_bytes

_LONGEST = 64  # letters in a name


class SigningKey:
    """A party's long-lived Ed25519 key. It signs messages, and protects no value by itself.

    Args:
        private: An existing key to wrap. Most callers use `generate` or `load` instead.
    """

    def __init__(self, private: Ed25519PrivateKey) -> None:
        self._private = private

    @classmethod
    def generate(cls) -> "SigningKey":
        """Make a new key from the operating system's randomness."""
        return cls(Ed25519PrivateKey.generate())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "SigningKey":
        """Read a key from the PEM file at `path`, which must have no password.

        Raises:
            InputError: The file cannot be read, or is not such a key.
        """
        try:
            private = serialization.load_pem_private_key(Path(path).read_bytes(), None)
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}; give a key file") from None
        except (ValueError, TypeError, UnsupportedAlgorithm):
            private = None
        if not isinstance(private, Ed25519PrivateKey):
            raise InputError(f"{path} is not an Ed25519 private key in PEM, without a password")
        return cls(private)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the key to a new file at `path`, which only its owner can read.

        Raises:
            InputError: The file already exists.
        """
        if os.path.lexists(path):
            raise InputError(f"{path} already exists; choose another file for the key")
        pem = self._private.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        write_bytes(Path(path), pem, mode=0o600)

    @property
    def public(self) -> str:
        """The public key, as 64 hexadecimal digits, for the `Roster`."""
        return self._private.public_key().public_bytes_raw().hex()


class _RosterFile(msgspec.Struct, forbid_unknown_fields=True):
    run: str
    server: str
    clients: dict[str, str]
    threshold: int | None = None


@dataclass(frozen=True, init=False)
class Roster:
    """The parties of a run, which all must agree on by a route that the server does not control.

    Args:
        run: A name for one series of sums, within which a sum's number is never used twice.
        server: The server's `SigningKey.public`.
        clients: Each client's `SigningKey.public`, by its name. There must be 3 to 256.
        threshold: The fewest clients with which a sum opens, by default all. A lower one, which
            must be over half, survives dropouts, but two sums with and without a client then
            subtract to that client's values.

    Raises:
        InputError: A name, a key, the number of clients or the threshold is not valid.
    """

    run: str
    server: str
    clients: Mapping[str, str]
    threshold: int

    def __init__(
        self, run: str, server: str, clients: Mapping[str, str], threshold: int | None = None
    ) -> None:
        count = len(clients)
        if not MIN_SITES <= count <= MAX_SITES:
            raise InputError(f"there are {count} clients; give {MIN_SITES} to {MAX_SITES}")
        for name in (run, *clients):
            if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= _LONGEST):
                raise InputError(f"{name!r} is no name; give 1 to {_LONGEST} printable letters")
        if COORDINATOR in clients:
            raise InputError(f"a client is named {COORDINATOR!r}, which is reserved; rename it")
        least = least_threshold(count)
        threshold = count if threshold is None else threshold
        if threshold not in range(least, count + 1):
            raise InputError(f"the threshold is {threshold!r}; give {least} to {count}")
        keys = {name: _spelt(name, key) for name, key in sorted(clients.items())}
        server = _spelt("the server", server)
        if len({server, *keys.values()}) <= count:
            raise InputError("two parties have the same public key; give each its own")
        vars(self).update(run=run, server=server, threshold=int(threshold), clients=keys)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Roster":
        """Read the TOML file at `path`, with `run`, `server`, `clients` and maybe `threshold`.

        Raises:
            InputError: The file cannot be read, or is not a valid roster.
        """
        try:
            text = Path(path).read_text("utf-8-sig")
            return cls(*msgspec.structs.astuple(msgspec.toml.decode(text, type=_RosterFile)))
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}; give a roster") from None
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise InputError(f"{path} is not a roster in TOML and UTF-8: {error}") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the roster to a new TOML file at `path`, for `load` to read.

        Raises:
            InputError: The file already exists.
        """
        if os.path.lexists(path):
            raise InputError(f"{path} already exists; choose another file for the roster")
        write_bytes(Path(path), tomlkit.dumps(vars(self)).encode())

    @property
    def fingerprint(self) -> str:
        """A digest in hexadecimal, which two parties can compare to see if their rosters match."""
        parts = (self.run, self.server, list(self.clients.items()), self.threshold)
        return digest("roster", *parts).hex()


def _spelt(party: str, key: str) -> str:
    try:
        return _public_key(key).public_bytes_raw().hex()
    except (ValueError, TypeError):
        raise InputError(
            f"the key of {party} is not 64 hexadecimal digits; give its `SigningKey.public`"
        ) from None


def _public_key(key: str) -> Ed25519PublicKey:
    return Ed25519PublicKey.from_public_bytes(bytes.fromhex(key))


def join(roster: Roster, name: str, key: SigningKey) -> tuple[RunContext, Signer]:
    """Return a party's context and signer, or raise `InputError` if its key is not pinned."""
    keys = {COORDINATOR: roster.server, **roster.clients}
    if keys[name] != key.public:
        party = "the server" if name == COORDINATOR else name
        raise InputError(f"the roster has another key for {party}; give that party's own key")
    public = {party: _public_key(text) for party, text in keys.items()}
    context = RunContext(bytes.fromhex(roster.fingerprint), roster.run, public)
    return context, Signer(context, name, key._private)
