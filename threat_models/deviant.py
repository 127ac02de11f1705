"""A coordinator that skips the honest one's checks, and sites that each lack one rule."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from secure_fed.learning.extractor import Tensors
from secure_fed.plan.schedule import PlannedSum
from secure_fed.protocols.messages import (
    COORDINATOR,
    Delivery,
    EncryptedShare,
    KeyList,
    Keys,
    OpenRequest,
    Position,
    Refusal,
    Reveal,
    Shares,
    Signed,
    SurvivorList,
)
from secure_fed.protocols.site_sum import SiteSum
from secure_fed.protocols.transitions import Form
from secure_fed.protocols.wire import Buffer, Incoming, Outgoing, Packet, Payload, Signer, decode
from secure_fed.runtime.broadcasts import compose_broadcast
from secure_fed.threat_models.federation import Federation

_FIRST = Position(1, 0)

LaxAnswer = Callable[[Any, OpenRequest, memoryview], bytes]


class MaliciousCoordinator:
    """Runs a sum by hand up to its unmasking. It notes each refusal, and goes on regardless."""

    def __init__(
        self, federation: Federation, model: Tensors, instead: Mapping[str, Tensors] | None = None
    ) -> None:
        self._federation = federation
        self.refusals: dict[str, None] = {}
        models = dict.fromkeys(federation.handlers, model) | dict(instead or {})
        broadcasts = {site: compose_broadcast(own, {}) for site, own in models.items()}
        self.planned = federation.schedule.plan(_FIRST, next(iter(broadcasts.values())))
        advertised = self.ask({site: own.start(set()) for site, own in broadcasts.items()})
        bodies = {site: answer.message.body for site, answer in advertised.items()}
        self.keys = {site: body.public for site, body in bodies.items() if isinstance(body, Keys)}
        listed = KeyList(tuple(answer.signed for answer in advertised.values()))
        self.uploads = self.ask(dict.fromkeys(advertised, Outgoing(listed)))
        self._endorsements: tuple[Signed, ...] = ()
        if self.keys:  # else the sum takes one round trip, and those answers were the uploads
            self._go_on_from(self.uploads)

    def _go_on_from(self, shared: Mapping[str, Incoming]) -> None:
        shares: dict[str, list[EncryptedShare]] = {site: [] for site in self.keys}
        half = self.planned.backend.coordinator(self.planned.spec)
        half.begin_shares(list(self.keys))
        for site, answer in shared.items():
            assert isinstance(answer.message.body, Shares)
            half.take_shares(site, {}, answer.payload)
            for share in answer.message.body.shares:
                shares[share.peer].append(EncryptedShare(site, share.sealed))
        dealt = Payload(half.begin_uploads(list(shared)) if shared else b"")
        self.uploads = self.ask({s: Outgoing(Delivery(tuple(shares[s])), dealt) for s in shared})
        listed_receipts = SurvivorList(tuple(answer.signed for answer in self.uploads.values()))
        endorsed = self.ask(dict.fromkeys(self.uploads, Outgoing(listed_receipts)))
        self._endorsements = tuple(answer.signed for answer in endorsed.values())

    def ask(self, requests: Mapping[str, Outgoing]) -> dict[str, Incoming]:
        answers = {}
        for site, request in requests.items():
            handle = self._federation.handlers[site]
            if packet := handle(self._federation.request(site, _FIRST, request)):
                signed, message = decode(packet.envelope)
                if isinstance(message.body, Refusal):
                    self.refusals[message.body.code.value] = None
                else:
                    answers[site] = Incoming(message, signed, packet.payload.data)
        return answers

    def demand(
        self, seeds_of: Sequence[str], keys_of: Sequence[str], total: Buffer = b"", of: str = ""
    ) -> dict[str, bytes]:
        """Ask the site `of`, or all sites, to help open the sum, and return their reveals."""
        request = OpenRequest(self._endorsements, tuple(seeds_of), tuple(keys_of))
        asked = [of] if of else list(self.uploads)
        answers = self.ask(dict.fromkeys(asked, Outgoing(request, Payload(total))))
        return {site: bytes(answer.payload) for site, answer in answers.items()}


# The controls. Each takes one rule out of otherwise real sites.


def change_sums(federation: Federation, change: Callable[[PlannedSum], PlannedSum]) -> None:
    """Make the coordinator and every site alter each sum that they plan."""
    for schedule in (federation.schedule, *(site._schedule for site in federation.sites.values())):

        def plan(position: Position, *shown: Any, real=schedule.plan) -> PlannedSum:  # type: ignore[no-untyped-def]
            return change(real(position, *shown))

        schedule.plan = plan  # type: ignore[method-assign, assignment]


def unbind_from_broadcast(federation: Federation) -> None:
    """Make masks and receipts independent of the model that a site was shown."""
    change_sums(federation, lambda p: replace(p, spec=replace(p.spec, broadcast=bytes(32))))


def keep_five_phases(federation: Federation) -> None:
    """Make the sites deal shares even when the threshold is all sites."""
    change_sums(
        federation, lambda p: replace(p, backend=replace(p.backend, forms=(Form.FIVE_TRIPS,)))
    )


def answer_any_demand(federation: Federation, name: str, answer: LaxAnswer) -> None:
    """Make a site reply to any request to open with `answer(secrets, request, payload)`."""
    site, signer = federation.sites[name], Signer(federation.context, name, federation.keys[name])

    def handle(packet: Packet) -> Packet:
        body = decode(packet.envelope)[1].body
        if not (isinstance(body, OpenRequest) and isinstance(site._driver.sum, SiteSum)):
            return site.handle(packet)
        given = answer(site._driver.sum._protector, body, packet.payload.data)
        return signer.sign(_FIRST, COORDINATOR, Outgoing(Reveal(), Payload(given)))

    federation.handlers[name] = handle
