"""The coordinator's log of every packet, to match against the sites' ledgers."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from secure_fed.ledger.chain import ChainLog
from secure_fed.ledger.entries import Entry, Header, fields_column, now
from secure_fed.plan.plan import Plan, canonical
from secure_fed.plan.schedule import PlannedSum
from secure_fed.protocols.errors import Code
from secure_fed.protocols.messages import (
    COORDINATOR,
    Body,
    Finish,
    LedgerHead,
    ModelSignature,
    Position,
    Proposal,
    Receipt,
    Refusal,
    SealedSecret,
    Shares,
    Start,
)
from secure_fed.protocols.wire import Packet, Payload, RunContext
from secure_fed.transport.link import Recorder

TRANSCRIPT_FILE = "transcript.sqlite"
EARLY_END = "early end"  # the one field of the last entry of such a run


class Transcript(Recorder):
    """Records each request before it is sent, and each answer before it is used."""

    def __init__(
        self,
        folder: Path,
        plan: Plan,
        context: RunContext,
        key: Ed25519PrivateKey,
        *,
        durable: bool,
    ) -> None:
        header = Header.of(COORDINATOR, context, canonical(plan.agreed))
        self.log = ChainLog(folder / TRANSCRIPT_FILE, header, key, durable=durable)
        self._run = context.run
        self._broadcast = self._upload = "[]"
        self._history = b""
        self._backend, self._position = "none", Position(0, 0)
        self.bytes_up = self.bytes_down = 0

    def describe_broadcast(self, shapes: Mapping[str, tuple[int, ...]], history: bytes) -> None:
        """Name what the coming sum broadcasts, the target's share in it included."""
        self._broadcast, self._history = fields_column(shapes.items()), history

    def describe_upload(self, planned: PlannedSum) -> None:
        """Name what the sites upload in the coming attempt."""
        self._upload = fields_column((s.name, s.shape) for s in planned.spec.layout.segments)
        self._backend, self._position = planned.backend.name, planned.spec.position

    def last_begun(self) -> Position:
        """Return the latest attempt at any sum. Each is recorded before it is sent."""
        last = self.log.last(Start, COORDINATOR)
        return last.position if last else Position(0, 0)

    def has_ledger_head(self, site: str) -> bool:
        """Whether the site has sent its last message, and so has the final model."""
        return self.log.last(LedgerHead, site) is not None

    def end(self, position: Position, model: Payload, own: bytes, *, is_early: bool) -> None:
        """Append a finished run's last entry, which shows that the log is whole.

        It names the signed `model`, and the SHA-256 of any model of the coordinator's `own`.
        """
        digest, size = model.digest().hex(), len(model.data)
        fields = fields_column([(EARLY_END, ())] * is_early)
        at = (position.round, position.step, COORDINATOR, COORDINATOR)
        self.log.append(
            Entry(now(), self._run, *at, "End", fields, "public", size, digest, evidence=own.hex())
        )

    def together(self) -> AbstractContextManager[None]:
        return self.log.database.transaction(keep_on_error=True)

    def sent(self, position: Position, site: str, body: Body, packet: Packet) -> None:
        self.bytes_down += packet.size
        self._append(position, COORDINATOR, site, body, packet)

    def received(self, position: Position, site: str, body: Body | None, packet: Packet) -> None:
        self.bytes_up += packet.size
        self._append(position, site, COORDINATOR, body, packet)

    def _append(
        self, position: Position, sender: str, recipient: str, body: Body | None, packet: Packet
    ) -> None:
        fields, protection, evidence = "[]", "public", b""
        match body:
            case Start():
                fields, evidence = self._broadcast, self._history
            case Receipt() if position == self._position:
                fields, protection = self._upload, self._backend
            case Receipt():
                protection = "discarded"
            case Shares() | SealedSecret():
                protection = "sealed"
            case ModelSignature() | LedgerHead() | Refusal(code=Code.WITHDRAWN):
                evidence = packet.envelope
            case Proposal() | Finish():
                fields = fields_column([("final model", ())])
        self.log.append(
            Entry(
                time=now(),
                run=self._run,
                round=position.round,
                step=position.step,
                sender=sender,
                recipient=recipient,
                kind="Invalid" if body is None else body.kind(),
                fields=fields,
                protection=protection,
                size=packet.size,
                sha256=packet.digest().hex(),
                evidence=evidence.hex(),
                attempt=position.attempt,
            )
        )
