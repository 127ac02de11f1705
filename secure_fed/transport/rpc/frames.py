"""What travels on a site's one stream, and the settings that both of its ends share.

    site: Hello      coordinator: Welcome
    then, in strict turns:  a request packet down, an answer packet up
    coordinator: end of stream, once it has recorded the site's last message, its ledger head

A packet is a frame with its size (8 bytes, big-endian), then its bytes in chunks.

Each end also sends an empty frame, a pulse, once a beat, and takes the link for dead when it has
listened for `SILENT_BEATS` and heard no frame of any kind. HTTP/2's pings cannot do this job: a
ping or its reply queues behind megabytes of data, so on a slow link it is late just when the link
is busiest. A pulse needs no reply, and whatever it queues behind is itself a sign of life. Beats
are counted, not read off a clock, so a party that was itself paused does not blame the link.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from secure_fed.protocols.errors import Code, ViolationError
from secure_fed.protocols.wire import Packet

SERVICE = "secure_fed.Coordinator"
METHOD = "Connect"
CALL = "Call"  # a node's or an analyst's request, which only a standing coordinator answers
CHUNK = 2**20
SMALL_CHUNK = 2**15
PULSE = b""
SILENT_BEATS = 6

_WINDOW = 2 * CHUNK

_T = TypeVar("_T")
_Word = Annotated[str, Meta(pattern=r"\A[\w.+-]{0,64}\Z")]


class Hello(Struct, frozen=True):
    """A site's first frame. Unknown fields are allowed, so any releases can compare versions."""

    version: int
    study: _Word = ""
    process: _Word = ""  # random: tells a site that reconnects from a second copy of it
    probe: bool = False  # only asks whether it would be let in
    withdrawal: bytes = b""  # with `probe`: the envelope of its notice that it leaves the run
    run: _Word = ""  # tells a standing coordinator which of its runs the site means


class Welcome(Struct, frozen=True):
    """The coordinator's answer to a `Hello` that it accepts."""

    run: Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")]
    release: _Word
    withdrawn: bool = False  # the notice in the `Hello` is on record


def parse(frame: bytes, kind: type[_T]) -> _T:
    try:
        return msgspec.msgpack.decode(frame, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise ViolationError(Code.MALFORMED, f"the first frame is not a {kind.__name__}") from None


def frames_of(packet: Packet, clock: Callable[[], float] = time.monotonic) -> Iterator[bytes]:
    """Yield a packet as frames: small ones at first, and large ones while the link proves fast.

    Flow control takes a frame only when all but a window of the earlier ones have arrived. So if
    two windows were taken within a second, the link has carried one in that time.
    """
    yield packet.size.to_bytes(8, "big")
    payload, trailer = packet.payload.data, packet.trailer
    start, length, mark, marked_at = 0, SMALL_CHUNK, 0, clock()
    while start < packet.size:
        end = start + length
        rest = trailer[max(start - len(payload), 0) : max(end - len(payload), 0)]
        yield bytes(payload[start:end]) + rest
        start, now = end, clock()
        if now - marked_at > 1:
            length, mark, marked_at = SMALL_CHUNK, start, now
        elif start - mark >= 2 * _WINDOW:
            length, mark, marked_at = CHUNK, start, now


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
    """Return a chunk if its size is valid. Tiny chunks would make a packet costly to receive."""
    if not min(SMALL_CHUNK, left) <= len(frame) <= left:
        raise ViolationError(Code.MALFORMED, "a chunk does not fit the size that was announced")
    return frame


@dataclass(frozen=True)
class Deadlines:
    """A deployment's time limits, in seconds. `docs/reference/study.md` explains each."""

    join: float
    training: float
    phase: float
    reconnect: float
    keepalive: float

    @property
    def silence(self) -> float:
        """The seconds of silence after which a link counts as dead."""
        return 3 * self.keepalive

    @property
    def beat(self) -> float:
        """The seconds between two pulses."""
        return self.silence / SILENT_BEATS

    def grpc_options(self) -> list[tuple[str, int | str]]:
        ping = round(1000 * self.keepalive)
        # Pings only clear away a dead connection whose stream we have given up. gRPC also makes
        # this the socket's TCP_USER_TIMEOUT, so it must outlast any transfer that is still wanted.
        reply = round(min(1000 * (max(self.training, self.phase) + self.silence), 2**30))
        return [
            ("grpc.keepalive_time_ms", ping),
            ("grpc.keepalive_timeout_ms", reply),
            ("grpc.http2.ping_timeout_ms", reply),
            ("grpc.keepalive_permit_without_calls", 1),
            # Without these, a long silence during training ends the pings or is called abuse.
            ("grpc.http2.max_pings_without_data", 0),
            ("grpc.http2.min_ping_interval_without_data_ms", ping // 4),
            ("grpc.max_receive_message_length", CHUNK),
            # A fixed window: an unread stream holds this much memory, and then its sender waits.
            ("grpc.http2.bdp_probe", 0),
            ("grpc.http2.lookahead_bytes", _WINDOW),
            # Compression would let a small frame stand for a huge one. Masked bytes gain nothing.
            ("grpc.compression_enabled_algorithms_bitset", 1),
        ]


# For a standing coordinator's port, which must outlast whatever any study's own deadlines allow.
STANDING = Deadlines(join=0, training=10**7, phase=600, reconnect=0, keepalive=20)
