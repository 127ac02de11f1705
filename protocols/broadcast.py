"""What the coordinator shows all sites at the start of a sum: named parts, known by digest.

A part is named but not sent if the site already holds it, such as a target that was shared in the
last step, or if the site works it out for itself, such as the model that follows from a total.
"""

import hashlib
from collections.abc import Collection, Mapping, Sequence, Set

from secure_fed.protocols.derive import digest
from secure_fed.protocols.errors import Code, ViolationError
from secure_fed.protocols.messages import Delivery, KeyList, Part, Past, Signed, Start
from secure_fed.protocols.wire import Outgoing, Payload


def digest_of_parts(digests: Mapping[str, bytes]) -> bytes:
    """Return the digest of a broadcast, given the SHA-256 of each of its parts."""
    return digest("broadcast", sorted(digests.items()))


class Broadcast:
    """A set of named parts. `digest` covers the name and the bytes of each.

    Args:
        parts: The bytes of each part.
        known: The SHA-256 of any parts that are not at hand, or that need not be hashed again.
        derived: The names of the parts that sites work out for themselves.
    """

    def __init__(
        self,
        parts: Mapping[str, bytes],
        known: Mapping[str, bytes] | None = None,
        derived: Collection[str] = (),
    ) -> None:
        self.parts, self.derived, known = dict(sorted(parts.items())), derived, known or {}
        self.digests = {
            name: known.get(name) or hashlib.sha256(parts[name]).digest()
            for name in sorted({*parts, *known})
        }
        self.digest = digest_of_parts(self.digests)
        self._payloads: dict[tuple[str, ...], Payload] = {}

    def part(self, name: str) -> bytes:
        """Return a part's bytes. Raises `ViolationError` if it is absent, or was not sent."""
        if name in self.parts:
            return self.parts[name]
        if name in self.digests:
            raise ViolationError(Code.MISSING_BROADCAST, f"the part {name!r} is not held")
        raise ViolationError(Code.BAD_BROADCAST, f"the broadcast lacks the part {name!r}")

    def with_parts_of(self, other: "Broadcast") -> "Broadcast":
        """Return a broadcast with these parts, and with the other's in place of any namesakes."""
        return Broadcast(self.parts | other.parts, self.digests | other.digests)

    def offer(
        self, held: Set[bytes], *, with_derived: bool = False
    ) -> tuple[tuple[Part, ...], Payload]:
        """List the parts for a site that holds those with the digests `held`, and pack the rest."""
        attached = tuple(
            name
            for name, known in self.digests.items()
            if (with_derived if name in self.derived else known not in held)
        )
        if attached not in self._payloads:
            self._payloads[attached] = Payload(b"".join(self.parts[name] for name in attached))
        parts = tuple(
            Part(name, len(data), self.digests[name], name in attached)
            for name, data in self.parts.items()
        )
        return parts, self._payloads[attached]

    def start(
        self,
        held: Set[bytes],
        past: Past | None = None,
        keys: Delivery | KeyList | None = None,
        secret: Signed | None = None,
        *,
        with_derived: bool = False,
    ) -> Outgoing:
        """Build the `Start` for a site that already holds the parts with the digests `held`."""
        parts, payload = self.offer(held, with_derived=with_derived)
        return Outgoing(Start(parts, past or Past(), keys, secret), payload)

    def followed_by(self, listed: Sequence[Part], payload: memoryview) -> "Broadcast":
        """Rebuild the next broadcast from a request's payload and the parts of this one."""
        held = {self.digests[name]: data for name, data in self.parts.items()}
        parts, known, offset = {}, {}, 0
        for part in listed:
            if part.attached:
                parts[part.name] = bytes(payload[offset : offset + part.size])
                offset += part.size
                continue
            known[part.name] = part.digest
            if part.digest in held:
                parts[part.name] = held[part.digest]
        received = Broadcast(parts, known)
        claimed = [(part.name, part.digest) for part in listed]
        if offset != len(payload) or claimed != list(received.digests.items()):
            raise ViolationError(Code.MALFORMED, "a broadcast does not match its list of parts")
        return received
