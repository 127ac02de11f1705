"""The `plain` back end: the same phases and integers as the others, and no protection at all."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from secure_fed.protocols.backend import Backend, SumSpec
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

    def share(self, keys: Mapping[str, bytes]) -> tuple[dict[str, bytes], bytes]:
        for public in keys.values():
            require_length(public, 0, Code.BAD_KEYS, "a site's keys")
        return {peer: b"" for peer in keys if peer != self._name}, b""

    def unopened(self, encrypted: Mapping[str, bytes], relayed: Buffer) -> list[str]:
        for share in (*encrypted.values(), relayed):
            require_length(share, 0, Code.BAD_SHARES, "a share")
        return []

    def protect(
        self,
        spec: SumSpec,
        encrypted: Mapping[str, bytes],
        relayed: Buffer,
        contribution: Vector,
    ) -> Buffer:
        return contribution.words().view(np.uint8).data

    def reveal(self, survivors: Sequence[str], dropped: Sequence[str], total: Buffer) -> Buffer:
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

    def begin_shares(self, listed: Sequence[str]) -> None:
        pass  # every site sends the same

    def take_shares(self, site: str, encrypted: Mapping[str, bytes], payload: memoryview) -> None:
        for share in encrypted.values():
            require_length(share, 0, Code.BAD_SHARES, "a share")

    def begin_uploads(self, members: Sequence[str]) -> Buffer:
        self._total = np.zeros(self._spec.layout.size, WORD)
        return b""

    def to_open(self) -> Buffer:
        return b""

    def accumulate(self, upload: memoryview) -> None:
        require_length(upload, self._total.nbytes, Code.MALFORMED, "its upload")
        self._spec.layout.add(self._total, np.frombuffer(upload, WORD))

    def check_reveal(
        self,
        site: str,
        reveal: memoryview,
        survivors: Sequence[str],
        dropped: Sequence[str],
        accused: Collection[str],
    ) -> None:
        require_length(reveal, 0, Code.BAD_SHARES, "its shares")

    def open(
        self,
        keys: Mapping[str, bytes],
        survivors: Sequence[str],
        dropped: Sequence[str],
        reveals: Mapping[str, bytes],
    ) -> Words:
        return self._total


PLAIN = Backend("plain", PlainSite, PlainCoordinator, CoordinatorSum)
