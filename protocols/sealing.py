"""Site-to-site messages that the coordinator relays but can neither read nor change."""

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from protocols.derive import derive_key
from protocols.errors import Code, ViolationError


def agree(private: X25519PrivateKey, public: bytes) -> bytes:
    try:
        return private.exchange(X25519PublicKey.from_public_bytes(public))
    except ValueError:
        raise ViolationError(Code.BAD_KEYS, "a peer's key is not a usable X25519 key") from None


class Channel:
    """Carries one box each way between two sites, within one sum."""

    def __init__(self, secret: bytes, sum_id: bytes, own: str, peer: str) -> None:
        self._cipher = AESGCM(derive_key(secret, "channel", sum_id, sorted((own, peer))))
        self._peer = peer
        # The key is fresh and each direction uses it once, so the direction is the nonce.
        self._outward = int(own < peer).to_bytes(12, "big")
        self._inward = int(peer < own).to_bytes(12, "big")
        self._used = False

    def seal(self, plaintext: bytes) -> bytes:
        if self._used:
            raise RuntimeError("a second box on this channel would repeat its nonce")
        self._used = True
        return self._cipher.encrypt(self._outward, plaintext, None)

    def unseal(self, sealed: bytes) -> bytes:
        try:
            return self._cipher.decrypt(self._inward, sealed, None)
        except InvalidTag:
            raise ViolationError(
                Code.BAD_SHARES, f"the box from {self._peer} does not open"
            ) from None
