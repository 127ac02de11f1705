"""The `plain` back end: the same phases and integers as the others, and no protection at all."""

import numpy as np

from secure_fed.protocols.backend import Backend, BySite, Sites, SumSpec
from secure_fed.protocols.coordinator_sum import CoordinatorSum
from secure_fed.protocols.errors import Code
from secure_fed.protocols.fixed_point import WORD, Vector, Words
from secure_fed.protocols.messages import Phase
from secure_fed.protocols.sealing import require_length
from secure_fed.protocols.wire import Buffer


class PlainSite:
    """The `Protector` that uploads its integers as they are."""

    def __init__(self, spec: SumSpec, name: str) -> None:
        self._name = name

    def public_keys(self) -> bytes:
        return b""

    def share(self, keys: BySite) -> tuple[dict[str, bytes], bytes]:
        for public in keys.values():
            require_length(public, 0, Code.BAD_KEYS, "a site's keys")
        return {peer: b"" for peer in keys if peer != self._name}, b""

    def unopened(self, encrypted: BySite, relayed: Buffer) -> list[str]:
        for share in (*encrypted.values(), relayed):
            require_length(share, 0, Code.BAD_SHARES, "a share")
        return []

    def protect(self, spec: SumSpec, encrypted: BySite, relayed: Buffer, vector: Vector) -> Buffer:
        return vector.words().view(np.uint8).data

    def reveal(self, survivors: Sites, dropped: Sites, total: Buffer) -> Buffer:
        return b""


class PlainCoordinator:
    """The `Accumulator` that adds uploads as they are, and requires all else to be empty."""

    def __init__(self, spec: SumSpec) -> None:
        self._spec = spec
        self._total: Words = np.zeros(spec.layout.size, WORD)

    def payload_limit(self, phase: Phase) -> int:
        return self._total.nbytes if phase is Phase.MASKED_INPUT else 0

    def take_keys(self, public: bytes) -> None:
        require_length(public, 0, Code.BAD_KEYS, "its keys")

    def begin_shares(self, listed: Sites) -> None:
        pass  # every site sends the same

    def take_shares(self, site: str, encrypted: BySite, payload: memoryview) -> None:
        for share in encrypted.values():
            require_length(share, 0, Code.BAD_SHARES, "a share")

    def begin_uploads(self, members: Sites) -> Buffer:
        self._total = np.zeros(self._spec.layout.size, WORD)
        return b""

    def to_open(self) -> Buffer:
        return b""

    def accumulate(self, upload: memoryview) -> None:
        require_length(upload, self._total.nbytes, Code.MALFORMED, "its upload")
        self._spec.layout.add(self._total, np.frombuffer(upload, WORD))

    def check_reveal(
        self, site: str, reveal: memoryview, survivors: Sites, dropped: Sites, accused: Sites
    ) -> None:
        require_length(reveal, 0, Code.BAD_SHARES, "its shares")

    def open(self, keys: BySite, survivors: Sites, dropped: Sites, reveals: BySite) -> Words:
        return self._total


PLAIN = Backend("plain", PlainSite, PlainCoordinator, CoordinatorSum)
