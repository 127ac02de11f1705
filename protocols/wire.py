"""Messages as bytes, and the signatures that bind them to one step of one run.

On the wire a packet is `payload || envelope || length of envelope (4 bytes, big-endian)`.
The envelope comes last so that one SHA-256 pass yields both the payload's digest,
which is signed, and the whole packet's, which the ledger records.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import msgspec
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from secure_fed.protocols.errors import Code, ViolationError
from secure_fed.protocols.messages import (
    COORDINATOR,
    WIRE_VERSION,
    Body,
    Message,
    Position,
    Receipt,
    Signed,
)

Buffer = bytes | memoryview
_T = TypeVar("_T")

MAX_ENVELOPE = 4 * 2**20
_SIGNING_TAG = b"secure-fed/1/message\0"
_SIGNED = msgspec.msgpack.Decoder(Signed)
_MESSAGE = msgspec.msgpack.Decoder(Message)


class Payload:
    """Bulk bytes, hashed at most once however many packets carry them."""

    def __init__(self, data: Buffer = b"") -> None:
        self.data = memoryview(data)

    @cached_property
    def _hash(self) -> "hashlib._Hash":
        return hashlib.sha256(self.data)

    def digest(self, suffix: bytes = b"") -> bytes:
        continued = self._hash.copy()
        continued.update(suffix)
        return continued.digest()


@dataclass(frozen=True)
class Packet:
    """The bytes of one message, kept in two pieces so that the payload is never copied."""

    payload: Payload
    envelope: bytes

    @classmethod
    def parse(cls, wire: Buffer) -> "Packet":
        view = memoryview(wire)
        length = int.from_bytes(view[-4:], "big")
        if not 0 < length <= min(MAX_ENVELOPE, len(view) - 4):
            raise ViolationError(Code.MALFORMED, "the packet has no envelope of a valid length")
        return cls(Payload(view[: -4 - length]), bytes(view[-4 - length : -4]))

    @property
    def trailer(self) -> bytes:
        return self.envelope + len(self.envelope).to_bytes(4, "big")

    @property
    def size(self) -> int:
        return len(self.payload.data) + len(self.envelope) + 4

    def digest(self) -> bytes:
        return self.payload.digest(self.trailer)

    def __bytes__(self) -> bytes:
        return b"".join((self.payload.data, self.trailer))


@dataclass(frozen=True)
class Outgoing:
    """An unsigned message from a state machine. Only a `Signer` can make a packet of it."""

    body: Body
    payload: Payload = field(default_factory=Payload)

    @property
    def is_upload(self) -> bool:
        """Whether it carries a site's protected vector."""
        return isinstance(self.body, Receipt)


@dataclass(frozen=True)
class Incoming:
    """A packet whose signature, run and payload have been verified."""

    message: Message
    signed: Signed
    payload: memoryview


def decode(envelope: bytes) -> tuple[Signed, Message]:
    """Parse an envelope. Nothing in the result is to be trusted until it is verified."""
    signed = signed_in(envelope)
    return signed, content(signed)


def signed_in(envelope: bytes) -> Signed:
    """Parse an envelope, and leave the message inside it as bytes."""
    return _decode(_SIGNED, envelope)


def content(signed: Signed) -> Message:
    """Decode the message inside `signed`, without verifying its signature."""
    if signed.version != WIRE_VERSION:
        raise ViolationError(
            Code.WRONG_VERSION,
            f"the peer speaks wire version {signed.version}, and this party {WIRE_VERSION}",
        )
    return _decode(_MESSAGE, signed.content)


def _decode(decoder: "msgspec.msgpack.Decoder[_T]", data: bytes) -> _T:
    try:
        decoded = decoder.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        # The library's text may quote the peer's bytes, which do not belong in our log.
        raise ViolationError(Code.MALFORMED, "the message cannot be parsed") from error
    # Signed bytes are relayed and stored as they came. With one spelling for each value, they
    # can hold nothing that the checks on the value have not seen: no padding, no repeated field.
    if msgspec.msgpack.encode(decoded) != data:
        raise ViolationError(Code.MALFORMED, "the message is padded, or not in canonical form")
    return decoded


@dataclass(frozen=True)
class RunContext:
    """What all parties of a run agree on beforehand: the study, the run and each other's keys."""

    study: bytes
    run: str
    keys: Mapping[str, Ed25519PublicKey]

    @cached_property
    def sites(self) -> tuple[str, ...]:
        return tuple(sorted(name for name in self.keys if name != COORDINATOR))

    def sum_id(self, position: Position) -> bytes:
        """Return the digest that ties keys and masks to one attempt at one sum of this run."""
        numbers = [position.round, position.step, *[position.attempt] * bool(position.attempt)]
        return hashlib.sha256(msgspec.msgpack.encode((self.study, self.run, numbers))).digest()

    def read(self, signed: Signed) -> Message:
        """Decode a signed message of this run, without verifying its signature."""
        return content(signed)

    def verify(self, signed: Signed) -> Message:
        """Decode a message, and require that its sender signed it for this study and run."""
        message = self.read(signed)
        try:
            self.keys[message.sender].verify(signed.signature, _SIGNING_TAG + signed.content)
        except (KeyError, InvalidSignature):
            raise ViolationError(
                Code.FORGED, f"a message is not signed by its sender {message.sender!r}"
            ) from None
        if (message.study, message.run) != (self.study, self.run):
            raise ViolationError(Code.WRONG_RUN, "a message belongs to another study or run")
        return message

    def open(self, packet: Packet, *, sender: str, recipient: str) -> Incoming:
        """Verify a packet's signature, its sender and recipient, and its payload's digest."""
        signed = signed_in(packet.envelope)
        message = self.verify(signed)
        if (message.sender, message.recipient) != (sender, recipient):
            raise ViolationError(Code.FORGED, f"a message is not from {sender} to {recipient}")
        if message.payload != packet.payload.digest():
            raise ViolationError(Code.FORGED, "a payload is not the one that was signed")
        return Incoming(message, signed, packet.payload.data)


class Signer:
    """Makes packets in one party's name, each valid for one run, sum and recipient."""

    def __init__(self, context: RunContext, name: str, key: Ed25519PrivateKey) -> None:
        self._context, self._name, self._key = context, name, key

    def sign(self, position: Position, recipient: str, outgoing: Outgoing) -> Packet:
        message = Message(
            study=self._context.study,
            run=self._context.run,
            position=position,
            sender=self._name,
            recipient=recipient,
            payload=outgoing.payload.digest(),
            body=outgoing.body,
        )
        encoded = msgspec.msgpack.encode(message)
        signed = Signed(WIRE_VERSION, encoded, self._key.sign(_SIGNING_TAG + encoded))
        return Packet(outgoing.payload, msgspec.msgpack.encode(signed))
