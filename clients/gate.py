"""The egress gate: the only way out of a site.

Only the gate signs messages, and nothing unsigned is a packet. Each message is checked against
the study and the site's policy, then written to the ledger together with the site's state, and
only then returned for the wire. `_CONTENTS` lists every kind of message that can leave.
"""

import json
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from secure_fed.clients.policy import Policy
from secure_fed.clients.run_store import RunStore
from secure_fed.ledger.entries import Entry, fields_column, noise_column, now
from secure_fed.plan.plan import Plan
from secure_fed.plan.schedule import PlannedSum, Schedule
from secure_fed.protocols.backends import BACKENDS, BackendFacts
from secure_fed.protocols.errors import Code, ViolationError
from secure_fed.protocols.messages import (
    COORDINATOR,
    Body,
    Endorsement,
    Keys,
    LedgerHead,
    ModelSignature,
    PairKey,
    Position,
    Receipt,
    Refusal,
    Reveal,
    SealedSecret,
    SecretOffer,
    Shares,
)
from secure_fed.protocols.transitions import PHASE_OF, TRANSITIONS, Form
from secure_fed.protocols.wire import Outgoing, Packet, Signer

if TYPE_CHECKING:
    from secure_fed.privacy.account import Account


class Content(NamedTuple):
    """What a kind of message holds. The ledger records `id`, and people are shown `words`."""

    id: str
    protection: str
    words: str
    has_payload: bool = False


# Only an upload is this site's data.
_CONTENTS: dict[type[Body], Content] = {
    SecretOffer: Content("secret-key", "public", "public key for the sites' common secret"),
    SealedSecret: Content("common-secret", "sealed", "that secret, if this site deals it"),
    Keys: Content("keys", "public", "public keys for one sum"),
    PairKey: Content("pair-key", "public", "public key for sums in one round trip"),
    Shares: Content("shares", "sealed", "an encrypted share for each peer"),
    Receipt: Content("upload", "the study's back end", "the step's tensors", True),
    Endorsement: Content("survivors", "public", "signature on the survivor list"),
    Reveal: Content("revealed-shares", "share", "one kind of share for each peer", True),
    Refusal: Content("code", "public", "fixed code"),
    ModelSignature: Content("model-signature", "public", "signature on the final model"),
    LedgerHead: Content("ledger-head", "public", "head of this ledger"),
}
# Where a back end puts something else in a message.
_BY_BACKEND: dict[str, dict[type[Body], Content]] = {
    "ckks": {
        Shares: Content(
            "shared-key", "sealed", "the shared key, if this site deals it, for its peers", True
        ),
        Reveal: Content(
            "total", "sum", "the survivors' total, rounded and checked against their tags", True
        ),
    }
}
# What rides on these messages when the next sum is to take three round trips.
_EARLY: dict[type[Body], Content] = {
    Endorsement: Content("early-keys", "public", "public keys for the next sum"),
    Reveal: Content("early-shares", "sealed", "an encrypted share for each peer, for the next sum"),
}
BEFORE_A_COHORT = (Keys, PairKey)
OUTSIDE_A_SUM = (SecretOffer, SealedSecret, Refusal, ModelSignature, LedgerHead)


def contents(backend: BackendFacts | None) -> dict[type[Body], Content]:
    """Return what each kind of message holds, in a sum of this back end or outside any sum."""
    return _CONTENTS | _BY_BACKEND.get(backend.name if backend else "", {})


def sendable(plan: Plan) -> Iterator[tuple[type[Body], Content]]:
    """Yield each kind of message that can leave a site under this plan, some of them twice."""
    for backend in plan.backends:
        form = backend.form(plan.aggregation.threshold, len(plan.sites))
        unused = PHASE_OF.keys() - {exchange.answer for exchange in TRANSITIONS[form].values()}
        yield from (pair for pair in contents(backend).items() if pair[0] not in unused)
        if form is Form.THREE_TRIPS:
            yield from _EARLY.items()


class Gate:
    """Signs what the plan and the policy allow, and records it first."""

    def __init__(
        self,
        store: RunStore,
        key: Ed25519PrivateKey,
        *,
        policy: Policy | None = None,
        account: "Account | None" = None,
    ) -> None:
        """A simulated site has no `policy`, and is bound by the study alone."""
        self._policy, self._account = policy, account
        self._store, self._plan = store, store.plan
        self._schedule = Schedule(store.plan, store.context)
        self._signer = Signer(store.context, store.name, key)

    @property
    def max_refusals(self) -> float:
        """How many steps the site may decline. Under DP a refusal tells nothing, so any number."""
        if self._policy is None or self._plan.private:
            return math.inf
        return self._policy.max_refusals

    def send(
        self,
        position: Position,
        outgoing: Outgoing,
        planned: PlannedSum | None = None,
        cohort: Sequence[str] = (),
        evidence: str = "",
    ) -> Packet:
        """Check a message, record it in the ledger with the site's state, and return it signed.

        `cohort` names the sites in its sum. Raises `ViolationError` if the message may not leave.
        """
        self._check(position, outgoing, planned, cohort)
        packet = self._signer.sign(position, COORDINATOR, outgoing)
        fields, protection = _describe(outgoing, planned)
        account = self._account if isinstance(outgoing.body, Receipt) else None
        self._store.save(
            Entry(
                time=now(),
                run=self._store.context.run,
                round=position.round,
                step=position.step,
                sender=self._store.name,
                recipient=COORDINATOR,
                kind=outgoing.body.kind(),
                fields=fields_column(fields),
                protection=protection,
                size=packet.size,
                sha256=packet.digest().hex(),
                cohort=json.dumps(list(cohort)),
                dp_mechanism=noise_column(account.so_far() if account else None),
                evidence=evidence,
                attempt=position.attempt,
            )
        )
        return packet

    def send_ledger_head(self, finish: bytes) -> Packet:
        """Keep the coordinator's signed transcript head, and give it this ledger's."""
        outgoing = Outgoing(LedgerHead(self._store.ledger.head))
        return self.send(self._schedule.end, outgoing, evidence=finish.hex())

    def _check(
        self,
        position: Position,
        outgoing: Outgoing,
        planned: PlannedSum | None,
        cohort: Sequence[str],
    ) -> None:
        kind = type(outgoing.body)
        if kind not in _CONTENTS:
            raise ViolationError(Code.POLICY, f"a site does not send {kind.kind()}")
        if outgoing.payload.data and not _contents_in(planned)[kind].has_payload:
            raise ViolationError(Code.POLICY, f"{kind.kind()} carries no payload")
        if kind in OUTSIDE_A_SUM:
            return
        step, aggregation = self._schedule.step(position), self._plan.aggregation
        grouped = planned is not None and planned.groups is not None
        due = [(s.name, s.shape) for s in (step.by_group if grouped else step.segments)]
        if planned is None or [(s.name, s.shape) for s in planned.spec.layout.segments] != due:
            raise ViolationError(Code.POLICY, f"the fields are not those of the step {step.name}")
        allowed = self._plan.backend(step, in_groups=grouped).name
        if planned.backend.name != allowed:
            raise ViolationError(Code.POLICY, f"the study does not allow {planned.backend.name}")
        if self._plan.private and self._account is None:
            raise ViolationError(Code.POLICY, "the study has DP, and this site keeps no account")
        if self._policy and (objection := self._policy.objection_to(self._plan, planned)):
            raise ViolationError(Code.POLICY, objection)
        if isinstance(outgoing.body, Endorsement) and outgoing.body.early:
            self._schedule.step(outgoing.body.early.position)
        if kind not in BEFORE_A_COHORT and len(cohort) < aggregation.threshold:
            raise ViolationError(Code.POLICY, "the cohort is below the study's threshold")


def _contents_in(planned: PlannedSum | None) -> dict[type[Body], Content]:
    return contents(BACKENDS[planned.backend.name] if planned else None)


def _describe(
    outgoing: Outgoing, planned: PlannedSum | None
) -> tuple[list[tuple[str, Sequence[int]]], str]:
    body = outgoing.body
    if isinstance(body, Receipt) and planned:
        segments = planned.spec.layout.segments
        return [(s.name, s.shape) for s in segments], planned.backend.name
    name, protection, *_ = _contents_in(planned)[type(body)]
    if isinstance(body, Refusal):
        name = f"{name}: {body.code}"
    shapes = {name: [len(body.shares)] if isinstance(body, Shares | SealedSecret) else []}
    if isinstance(body, Endorsement | Reveal) and body.early:
        shapes[_EARLY[type(body)].id] = [len(body.early)] if isinstance(body, Reveal) else []
    return list(shapes.items()), protection
