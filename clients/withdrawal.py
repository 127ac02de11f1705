"""A site leaves a run for good. From the moment that its record is written, nothing else leaves.

The notice to the coordinator is a refusal with a fixed code. Like any message, it passes the gate.
"""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import msgspec
from msgspec import Struct

from secure_fed.clients.approval import Approval
from secure_fed.clients.gate import Gate
from secure_fed.clients.run_store import RunStore
from secure_fed.errors import InputError, LinkError
from secure_fed.plan.plan import Plan
from secure_fed.protocols.errors import Code
from secure_fed.protocols.identity import Identity
from secure_fed.protocols.messages import COORDINATOR, Refusal
from secure_fed.protocols.wire import Outgoing
from secure_fed.storage import is_locked, locked, read_json, write_json
from secure_fed.study import roster
from secure_fed.transport.rpc.dialer import Dialer, RefusedError
from secure_fed.transport.rpc.route import Route, RouteError

FORMAT = 1
WITHDRAWAL_FILE = "withdrawal.json"
_SECONDS_BETWEEN_LOOKS = 0.25
_NETWORK_SECONDS = 10

log = logging.getLogger("secure_fed")


class Withdrawal(Struct):
    """`withdrawal.json`, in the site's folder."""

    format: int
    time: str
    reason: str | None = None  # it stays at the site
    notice: str | None = None  # the signed message, in hexadecimal
    delivered: bool = False

    @classmethod
    def find(cls, folder: Path) -> "Withdrawal | None":
        """Read the folder's record, or return None if the site has not withdrawn."""
        if not (path := folder / WITHDRAWAL_FILE).exists():
            return None
        try:
            return msgspec.convert(read_json(path, FORMAT), cls)
        except msgspec.ValidationError:
            raise InputError(f"{path} is damaged; delete it, and withdraw again") from None

    def write(self, folder: Path) -> None:
        """Write the record to the folder, atomically and durably."""
        write_json(folder / WITHDRAWAL_FILE, msgspec.to_builtins(self))


class Withdrawn(BaseException):
    """Ends the site's work wherever it is, as Ctrl-C does."""


def stop_if_withdrawn(folder: Path) -> None:
    """Raise `Withdrawn` if the site has withdrawn. Call it before anything leaves."""
    if (folder / WITHDRAWAL_FILE).exists():
        raise Withdrawn


@contextmanager
def watching_for_withdrawal(folder: Path) -> Iterator[None]:
    """Raise `Withdrawn` in the main thread, which may be waiting or may train for an hour."""
    over, main = threading.Event(), threading.get_ident()

    def stop(*_: object) -> None:
        if not over.is_set():
            raise Withdrawn

    def watch() -> None:
        while not over.wait(_SECONDS_BETWEEN_LOOKS):
            if (folder / WITHDRAWAL_FILE).exists():
                signal.pthread_kill(main, signal.SIGUSR1)
                return

    before, thread = signal.signal(signal.SIGUSR1, stop), threading.Thread(target=watch)
    try:
        thread.start()
        yield
    finally:
        over.set()
        thread.join()
        signal.signal(signal.SIGUSR1, before)


@dataclass(frozen=True)
class Leaving:
    """Withdraws the site whose run is in `folder`, and whose identity is in `home`."""

    folder: Path
    home: Path
    identity: Identity
    plan: Plan

    def withdraw(self, reason: str | None, route: Route | None) -> None:
        """Stop the site, and tell the coordinator. If that fails, a later call goes on."""
        if Withdrawal.find(self.folder) is None:
            now = datetime.now(UTC).isoformat(timespec="seconds")
            Withdrawal(FORMAT, now, reason).write(self.folder)
        if is_locked(self.folder):
            log.warning(
                "the withdrawal is on record, so this site sends nothing more; waiting for the "
                "process that runs it in %s to stop. If that is suspended, resume it or kill it",
                self.folder,
                extra={"event": "waiting"},
            )
        with locked(self.folder, wait=True):  # a running site sees the record, and stops
            record = Withdrawal.find(self.folder)
            assert record is not None
            try:
                if not record.delivered:
                    self._deliver(record, route)
            except (RouteError, RefusedError) as error:
                raise LinkError(
                    f"this site has withdrawn, and sends nothing more, but the coordinator has not "
                    f"been told: {error}. Repeat the command to tell it"
                ) from None

    def _deliver(self, record: Withdrawal, route: Route | None) -> None:
        approval = Approval(self.folder, self.home, self.identity.signing_key)
        binding = approval.binding
        if binding.run:
            self._sign(record, approval)
        if route is None:
            raise RefusedError("its address is not on record; give --coordinator")
        card = roster.pinned_cards(self.plan.pins)[COORDINATOR]
        deadlines = roster.deadlines(self.plan.deployment)
        dialer = Dialer(
            self.identity, card, route, binding.study_digest, deadlines, binding.run or ""
        )
        route.check(card, _NETWORK_SECONDS)
        if binding.run is None:  # it never joined, so it must first learn which run it leaves
            approval.spend_on(dialer.probe().run)
            self._sign(record, approval)
        if not dialer.probe(bytes.fromhex(record.notice or "")).withdrawn:
            raise RefusedError("it is serving another run")
        record.delivered = True
        record.write(self.folder)

    def _sign(self, record: Withdrawal, approval: Approval) -> None:
        if record.notice:
            return
        folder, binding, key = self.folder, approval.binding, self.identity.signing_key
        assert binding.run is not None
        cards, name = roster.pinned_cards(self.plan.pins), self.identity.card.name
        context = roster.run_context(binding.study_digest, binding.run, cards)
        with closing(RunStore(folder, self.plan, context, name, key, durable=True)) as store:
            store.keep_memory(bytes)  # no step follows, so nothing of the rows is kept
            notice = Outgoing(Refusal(Code.WITHDRAWN))
            packet = Gate(store, key).send(store.progress.position, notice)
            approval.note_answer(store.ledger.head)  # so no earlier copy of the folder can go on
        record.notice = packet.envelope.hex()
        record.write(folder)
