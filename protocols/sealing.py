"""Site-to-site messages that the coordinator relays but can neither read nor change."""

from collections.abc import Sequence, Set, Sized
from contextlib import suppress

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from secure_fed.protocols.derive import derive_key
from secure_fed.protocols.errors import Code, ViolationError

KEY = 32  # bytes in a public key
OVERHEAD = 16  # bytes that sealing adds
_FIELD = 2**255 - 19
_PROBE = X25519PrivateKey.from_private_bytes(bytes(KEY))  # any key finds those of low order


def require_length(data: Sized, length: int, code: Code, what: str) -> None:
    """Raise `ViolationError` unless `data` has exactly this length."""
    if len(data) != length:
        raise ViolationError(code, f"{what}: {len(data)} bytes, where {length} are due")


def check_keys(keys: Sequence[bytes], others: Set[bytes] = frozenset()) -> None:
    """Require canonical X25519 keys of high order, unlike each other and unlike `others`."""
    for key in keys:
        agree(_PROBE, key)
    if len(set(keys)) != len(keys):
        raise ViolationError(Code.BAD_KEYS, "its two keys are equal")
    if not others.isdisjoint(keys):
        raise ViolationError(Code.SAME_KEYS, "a peer has advertised the same key before it")


def agree(private: X25519PrivateKey, public: bytes) -> bytes:
    """Return the X25519 shared secret. A key of low order, or not in canonical form, is refused."""
    if int.from_bytes(public, "little") < _FIELD:
        with suppress(ValueError):
            return private.exchange(X25519PublicKey.from_public_bytes(public))
    raise ViolationError(Code.BAD_KEYS, "a key is not a usable X25519 key")


class Channel:
    """Carries one encrypted share each way between two sites, within one sum."""

    def __init__(self, secret: bytes, sum_id: bytes, own: str, peer: str) -> None:
        self._cipher = AESGCM(derive_key(secret, "channel", sum_id, sorted((own, peer))))
        # The key is fresh and each direction uses it once, so the direction is the nonce.
        self._outward = int(own < peer).to_bytes(12, "big")
        self._inward = int(peer < own).to_bytes(12, "big")
        self._used = False

    def seal(self, plaintext: bytes) -> bytes:
        """Encrypt a share for the peer. This may be called only once."""
        if self._used:
            raise RuntimeError("a second share on this channel would repeat its nonce")
        self._used = True
        return self._cipher.encrypt(self._outward, plaintext, None)

    def unseal(self, sealed: bytes) -> bytes | None:
        """Decrypt the peer's share. Return None if the peer or the coordinator has spoilt it."""
        try:
            return self._cipher.decrypt(self._inward, sealed, None)
        except InvalidTag:
            return None
