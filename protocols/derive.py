"""Digests and derived keys. Each is labelled with its purpose, so none can stand in for another."""

import hashlib

import msgspec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF, HKDFExpand


def _label(purpose: str, context: tuple[object, ...]) -> bytes:
    return msgspec.msgpack.encode(("secure-fed/1", purpose, *context))


def digest(purpose: str, *context: object) -> bytes:
    """Return the SHA-256 of the purpose and the context, encoded in MessagePack."""
    return hashlib.sha256(_label(purpose, context)).digest()


def derive_key(secret: bytes, purpose: str, *context: object) -> bytes:
    """Derive a key of 32 bytes with HKDF-SHA-256."""
    return HKDF(SHA256(), length=32, salt=None, info=_label(purpose, context)).derive(secret)


def expand_key(key: bytes, label: bytes) -> bytes:
    """Apply HKDF-Expand alone, to a key from `derive_key` and a label from `digest`."""
    return HKDFExpand(SHA256(), length=32, info=label).derive(key)
