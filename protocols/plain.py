"""The `plain` back end: the same legs and integers as the others, and no protection at all."""

from collections.abc import Mapping, Sequence

import numpy as np

from protocols.backend import Backend, SumSpec
from protocols.errors import Code, ViolationError
from protocols.fixed_point import WORD, Contribution, Words
from protocols.messages import Leg
from protocols.wire import Buffer


class PlainSite:
    def __init__(self, spec: SumSpec, name: str) -> None:
        self._name = name

    def public_keys(self) -> bytes:
        return b""

    def share(self, keys: Mapping[str, bytes]) -> tuple[dict[str, bytes], bytes]:
        return {peer: b"" for peer in keys if peer != self._name}, b""

    def protect(
        self, boxes: Mapping[str, bytes], relayed: Buffer, contribution: Contribution
    ) -> Buffer:
        return contribution.words().view(np.uint8).data

    def reveal(self, survivors: Sequence[str], dropped: Sequence[str], total: Buffer) -> Buffer:
        return b""


class PlainCoordinator:
    one_opener = False

    def __init__(self, spec: SumSpec) -> None:
        self._spec = spec
        self._total: Words = np.zeros(spec.layout.size, WORD)

    def payload_limit(self, leg: Leg) -> int:
        return self._total.nbytes if leg is Leg.UPLOAD else 0

    def check_keys(self, public: bytes) -> None:
        if public:
            raise ViolationError(Code.BAD_KEYS, "a plain sum has no keys")

    def take_shares(self, site: str, payload: memoryview, keys: Mapping[str, bytes]) -> None:
        if payload:
            raise ViolationError(Code.BAD_SHARES, "these shares have no payload")

    def relayed(self) -> Buffer:
        return b""

    def to_open(self) -> Buffer:
        return b""

    def fold(self, upload: memoryview) -> None:
        if len(upload) != self._total.nbytes:
            raise ViolationError(Code.MALFORMED, "an upload has the wrong length")
        self._total += np.frombuffer(upload, WORD)

    def check_reveal(self, reveal: memoryview, members: int) -> None:
        if len(reveal):
            raise ViolationError(Code.BAD_SHARES, "a plain sum has no shares")

    def open(
        self,
        keys: Mapping[str, bytes],
        survivors: Sequence[str],
        dropped: Sequence[str],
        reveals: Mapping[str, bytes],
    ) -> Words:
        return self._total


PLAIN = Backend("plain", PlainSite, PlainCoordinator)
