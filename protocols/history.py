"""A run's history: a hash chain over the sums that reached a quorum.

A receipt signs the chain's head together with the broadcast, so a sum opens only among sites
that hold one history. For the same reason the newest link's quorum proof vouches for every link
before it. A link also names its sum's total. The receipts of the next sum cover that name, and a
site gives one only after it has checked the total.
"""

from collections.abc import Iterable, Sequence

from secure_fed.protocols.derive import digest
from secure_fed.protocols.errors import Code, ViolationError
from secure_fed.protocols.messages import (
    HistoryLink,
    ModelSignature,
    Past,
    Position,
    QuorumProof,
    Signed,
)
from secure_fed.protocols.site_sum import check_quorum_proof
from secure_fed.protocols.wire import RunContext, content


def survivors_of(link: HistoryLink, sites: Sequence[str]) -> tuple[str, ...]:
    """Decode a link's bitmap of survivors. `sites` are all of the run's, in name order."""
    bits = int.from_bytes(link.survivors, "little")
    return tuple(site for number, site in enumerate(sites) if bits >> number & 1)


class History:
    """An immutable chain of links, one for each sum. `proof` is the newest link's quorum proof."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self.links: tuple[HistoryLink, ...] = ()
        self.proof: tuple[Signed, ...] = ()
        self.heads = [digest("history", context.study, context.run)]  # before and after each link

    def plus(self, links: Iterable[HistoryLink], proof: Iterable[Signed] = ()) -> "History":
        """Return this history with more links, unchecked. Use it only for a party's own links."""
        longer, added = type(self)(self._context), tuple(links)
        longer.links, longer.proof, longer.heads = self.links + added, tuple(proof), [*self.heads]
        for link in added:
            longer.heads.append(digest("history link", longer.heads[-1], link))
        return longer

    def link(
        self, position: Position, broadcast: bytes, survivors: Sequence[str], total: bytes = b""
    ) -> HistoryLink:
        sites, members = self._context.sites, set(survivors)
        bits = sum(1 << number for number, site in enumerate(sites) if site in members)
        bitmap = bits.to_bytes((len(sites) + 7) // 8, "little")
        return HistoryLink(position.first, broadcast, bitmap, total)

    def after(self, broadcast: bytes, opened: QuorumProof, total: bytes = b"") -> "History":
        """Return this history with a link for the sum that the coordinator has just opened."""
        link = self.link(opened.position, broadcast, opened.survivors, total)
        return self.plus([link], opened.endorsements)

    def without_newest(self) -> "History":
        """Return the history from before its newest link, with no proof."""
        shorter = type(self)(self._context)
        shorter.links, shorter.heads = self.links[:-1], self.heads[:-1]
        return shorter

    def survivors(self, link: HistoryLink) -> tuple[str, ...]:
        return survivors_of(link, self._context.sites)

    def bind(self, broadcast: bytes, links: int | None = None) -> bytes:
        """Return the digest that ties a broadcast to the history, or to its first `links` links."""
        head = self.heads[-1 if links is None else links]
        return digest("broadcast and history", head, broadcast)

    def since(self, known: int) -> Past:
        """Return the part of the history that a site with the first `known` links lacks."""
        links = self.links[known:]
        return Past(known, links, self.proof if links else ())

    def extended(self, past: Past, threshold: int) -> "History":
        """Return the history in a request, if it extends this one and a quorum has signed it."""
        if past.known > len(self.links):
            raise ViolationError(Code.MISSING_BROADCAST, "this site lacks earlier links of history")
        own = self.links[past.known :]
        if past.links[: len(own)] != own:
            raise ViolationError(Code.BAD_HISTORY, "the history drops or changes a link")
        new = past.links[len(own) :]
        if not new:
            return self
        longer = self.plus(new, past.proof)
        for number in range(len(self.links), len(longer.links)):
            longer._check_link(number, threshold)
        longer._check_proof(threshold)
        return longer

    def _check_link(self, number: int, threshold: int) -> None:
        link, survivors = self.links[number], self.survivors(self.links[number])
        if number and link.position <= self.links[number - 1].position:
            raise ViolationError(Code.BAD_HISTORY, "the history's links are out of order")
        canonical = self.link(link.position, link.broadcast, survivors, link.total)
        if len(survivors) < threshold or link != canonical:
            raise ViolationError(Code.BAD_HISTORY, "a link of the history lists no quorum")

    def _check_proof(self, threshold: int) -> None:
        newest = self.links[-1]
        position = content(self.proof[0]).position if self.proof else newest.position
        if position.first != newest.position:  # any attempt will do, since all have one total
            raise ViolationError(Code.REPLAYED, "the history's proof is of another sum")
        signed = QuorumProof(position, self.survivors(newest), self.proof)
        receipt = check_quorum_proof(self._context, signed, threshold)
        if receipt.broadcast != self.bind(newest.broadcast, len(self.links) - 1):
            raise ViolationError(Code.BAD_HISTORY, "the quorum signed another history")


def check_model_proof(
    context: RunContext, model: bytes, signatures: Iterable[Signed], threshold: int
) -> tuple[str, ...]:
    """Require `threshold` sites' signatures on the final model's digest. Returns the signers.

    A site signs one digest in a run, and the threshold is over half, so one model can have them.
    """
    signers = set()
    for signed in signatures:
        message = context.verify(signed)
        if message.sender not in context.sites or message.body != ModelSignature(model):
            raise ViolationError(Code.BAD_MODEL, f"{message.sender} did not sign this final model")
        signers.add(message.sender)
    if len(signers) < threshold:
        raise ViolationError(
            Code.TOO_FEW, f"{len(signers)} sites signed the final model; {threshold} are needed"
        )
    return tuple(sorted(signers))
