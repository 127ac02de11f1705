"""What travels on a site's one stream, and the settings that both of its ends share.

    site: Hello      coordinator: Welcome
    then, in strict turns:  a request packet down, an answer packet up
    coordinator: end of stream, once it has recorded the site's farewell

A packet is a frame with its size (8 bytes, big-endian), then full chunks, then the rest.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from protocols.errors import Code, ViolationError
from protocols.wire import Packet

SERVICE = "secure_fed.Coordinator"
METHOD = "Connect"
CHUNK = 2**20

_T = TypeVar("_T")
_Word = Annotated[str, Meta(pattern=r"\A[\w.+-]{0,64}\Z")]


class Hello(Struct, frozen=True):
    """Unknown fields are let through, so that any two releases can compare versions."""

    version: int
    study: _Word = ""
    process: _Word = ""  # random: tells a site that reconnects from a second copy of it
    probe: bool = False  # only asks whether it would be let in


class Welcome(Struct, frozen=True):
    run: Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")]
    release: _Word


def parse(frame: bytes, kind: type[_T]) -> _T:
    try:
        return msgspec.msgpack.decode(frame, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise ViolationError(Code.MALFORMED, f"the first frame is not a {kind.__name__}") from None


def frames_of(packet: Packet) -> Iterator[bytes]:
    yield packet.size.to_bytes(8, "big")
    payload = packet.payload.data
    whole = len(payload) - len(payload) % CHUNK
    for part in (payload[:whole], memoryview(bytes(payload[whole:]) + packet.trailer)):
        for start in range(0, len(part), CHUNK):
            yield bytes(part[start : start + CHUNK])


def announced_size(frame: bytes, limit: int) -> int:
    size = int.from_bytes(frame, "big")
    if len(frame) != 8 or size == 0:
        raise ViolationError(Code.MALFORMED, "a packet does not begin with its size")
    if size > limit:
        raise ViolationError(
            Code.MALFORMED, f"a packet of {size:,} bytes is over this step's limit of {limit:,}"
        )
    return size


def checked_chunk(frame: bytes, left: int) -> bytes:
    """Chunks must be full, so a packet cannot be made to last by sending it in crumbs."""
    if len(frame) != min(CHUNK, left):
        raise ViolationError(Code.MALFORMED, "a chunk does not fit the size that was announced")
    return frame


@dataclass(frozen=True)
class Deadlines:
    """In seconds. `docs/study.md` explains each."""

    join: float
    training: float
    leg: float
    reconnect: float
    keepalive: float

    @property
    def silence(self) -> float:
        """By when a dead link has been noticed; also the time allowed for one chunk."""
        return 3 * self.keepalive

    def grpc_options(self) -> list[tuple[str, int | str]]:
        ping = round(1000 * self.keepalive)
        return [
            ("grpc.keepalive_time_ms", ping),
            ("grpc.keepalive_timeout_ms", ping),
            ("grpc.http2.ping_timeout_ms", ping),
            ("grpc.keepalive_permit_without_calls", 1),
            # Without these, a long silence during training ends the pings or is called abuse.
            ("grpc.http2.max_pings_without_data", 0),
            ("grpc.http2.min_ping_interval_without_data_ms", ping // 4),
            ("grpc.max_receive_message_length", CHUNK),
            # A fixed window: an unread stream holds this much memory, and then its sender waits.
            ("grpc.http2.bdp_probe", 0),
            ("grpc.http2.lookahead_bytes", 2 * CHUNK),
            # Compression would let a small frame stand for a huge one. Masked bytes gain nothing.
            ("grpc.compression_enabled_algorithms_bitset", 1),
        ]
