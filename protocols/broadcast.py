"""What the coordinator shows all sites at the start of a sum: named parts, known by digest.

A part that a site already holds, such as a model that has not changed since the last
step, is named but not sent again.
"""

import hashlib
from collections.abc import Mapping, Set

from secure_fed.protocols.derive import digest
from secure_fed.protocols.errors import Code, ViolationError
from secure_fed.protocols.messages import Delivery, KeyList, Part, Past, Start
from secure_fed.protocols.wire import Outgoing, Payload


class Broadcast:
    """An immutable set of named parts. `digest` covers the name and the bytes of each."""

    def __init__(self, parts: Mapping[str, bytes]) -> None:
        self.parts = dict(sorted(parts.items()))
        self.digests = {name: hashlib.sha256(data).digest() for name, data in self.parts.items()}
        self.digest = digest("broadcast", list(self.digests.items()))
        self._payloads: dict[tuple[str, ...], Payload] = {}

    def start(
        self, held: Set[bytes], past: Past | None = None, keys: Delivery | KeyList | None = None
    ) -> Outgoing:
        """Build the `Start` for a site that already holds the parts with the digests `held`."""
        attached = tuple(name for name, known in self.digests.items() if known not in held)
        if attached not in self._payloads:
            self._payloads[attached] = Payload(b"".join(self.parts[name] for name in attached))
        parts = tuple(
            Part(name, len(data), self.digests[name], name in attached)
            for name, data in self.parts.items()
        )
        return Outgoing(Start(parts, past or Past(), keys), self._payloads[attached])

    def followed_by(self, start: Start, payload: memoryview) -> "Broadcast":
        """Rebuild the next broadcast from a request's payload and the parts of this one."""
        parts, offset = {}, 0
        for part in start.parts:
            if part.attached:
                parts[part.name] = bytes(payload[offset : offset + part.size])
                offset += part.size
            elif self.digests.get(part.name) == part.digest:
                parts[part.name] = self.parts[part.name]
            else:
                raise ViolationError(Code.MISSING_BROADCAST, f"the part {part.name!r} is not held")
        received = Broadcast(parts)
        claimed = [(part.name, part.digest) for part in start.parts]
        if offset != len(payload) or claimed != list(received.digests.items()):
            raise ViolationError(Code.MALFORMED, "a broadcast does not match its list of parts")
        return received
