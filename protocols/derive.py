"""Digests and keys. Each has a purpose in its input, so none can stand in for another."""

import hashlib

import msgspec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF


def _label(purpose: str, context: tuple[object, ...]) -> bytes:
    return msgspec.msgpack.encode(("secure-fed/1", purpose, *context))


def digest(purpose: str, *context: object) -> bytes:
    return hashlib.sha256(_label(purpose, context)).digest()


def derive_key(secret: bytes, purpose: str, *context: object) -> bytes:
    return HKDF(SHA256(), length=32, salt=None, info=_label(purpose, context)).derive(secret)
