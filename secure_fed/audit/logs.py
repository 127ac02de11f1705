"""Read one party's log, and verify all that can be verified without the other logs."""

import hashlib
import json
import sqlite3
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from secure_fed import plugins as entry_points
from secure_fed.clients.run_store import LEDGER_FILE
from secure_fed.coordinator.transcript import TRANSCRIPT_FILE
from secure_fed.ledger.chain import BrokenChainError, read_chain
from secure_fed.ledger.database import snapshot
from secure_fed.ledger.entries import Entry, Header
from secure_fed.meter import Advance
from secure_fed.plan.plan import Plan
from secure_fed.protocols.errors import ViolationError
from secure_fed.protocols.messages import COORDINATOR, ChainHead, Message, Signed
from secure_fed.protocols.wire import RunContext, signed_in
from secure_fed.upgrade.logs import read_log
from secure_fed.upgrade.plans import plan_of_any_format

# A signed log can still hold a field of the wrong type, shape or depth, which raises one of these.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)


@dataclass(frozen=True)
class Log:
    """A log whose chain verifies under its header's keys. `signers.py` finds whose they are."""

    path: Path
    header: Header
    entries: list[Entry]
    context: RunContext
    plan: Plan
    has_stand_in: bool  # The network's code was not loaded, so its shapes are unchecked.
    needs_quorum: bool
    unproven: tuple[str, ...]  # What this log cannot prove, because of its format.
    hashes: list[bytes]  # The chain's hash at each length.

    @classmethod
    def read(
        cls, path: Path, plugins: Collection[str] = (), advance: Advance = lambda _: None
    ) -> "Log":
        """Read and verify a log. `plugins` are the entry points that its study may load."""
        if not path.is_file():
            raise BrokenChainError(f"{path} is missing")
        try:
            owner, listed = _claimed_signer(path)
            keys = {
                name: Ed25519PublicKey.from_public_bytes(bytes.fromhex(key))
                for name, key in json.loads(listed).items()
            }
            header, entries, hashes = read_chain(path, keys[owner], advance)
            # Columns can be renamed, so that a query by name finds what no signature covers.
            if (header.owner, header.public_keys) != (owner, listed):
                raise BrokenChainError(f"{path}: the header is not signed by the log's owner")
            if hashlib.sha256(header.study.encode()).hexdigest() != header.study_digest:
                raise BrokenChainError(f"{path}: the header's study does not match its digest")
            plan = plan_of_any_format(agreed := json.loads(header.study), entries)
            has_stand_in = not _network_is_checked(plan, plugins, path)
            context = RunContext(bytes.fromhex(header.study_digest), header.run, keys)
            read = read_log(agreed, entries, context)
        except (sqlite3.Error, *MALFORMED) as error:
            raise BrokenChainError(f"{path} is damaged or is not a log: {error}") from None
        if keys.keys() != {COORDINATOR, *plan.sites}:
            raise BrokenChainError(f"{path}: the header's keys are not those in its study")
        quorum, unproven = read.needs_quorum, read.unproven
        return cls(
            path, header, read.entries, read.context, plan, has_stand_in, quorum, unproven, hashes
        )

    def broken(self, number: int, what: str) -> BrokenChainError:
        return BrokenChainError(f"{self.path}: entry {number} {what}")

    def envelope(self, number: int) -> Signed:
        """Return the other side's signed message that an entry keeps, without verifying it."""
        try:
            return signed_in(bytes.fromhex(self.entries[number - 1].evidence))
        except (ViolationError, ValueError):
            raise self.broken(number, "keeps no signed message") from None

    def evidence(self, number: int, signer: str) -> Message:
        """Return the message that an entry keeps, after verifying that `signer` signed it."""
        try:
            message = self.context.verify(self.envelope(number))
        except ViolationError:
            message = None
        if message is None or message.sender != signer:
            raise self.broken(number, f"keeps a message that {signer} did not sign for this run")
        return message

    def check_head(self, head: ChainHead, witness: str) -> None:
        if head.entries > len(self.entries):
            raise self.broken(
                len(self.entries) + 1, f"is cut off: {witness} holds a later signed head"
            )
        if self.hashes[head.entries] != head.digest:
            raise self.broken(head.entries, f"is not the head that {witness} was given")


def _network_is_checked(plan: Plan, allowed: Collection[str], path: Path) -> bool:
    """Build a user's network, if the reviewer allows its code, and compare it with the plan."""
    key, name = "model.extractor", plan.model.extractor
    if name is None or not entry_points.is_allowed(name, key, allowed):
        return name is None
    from secure_fed.learning.networks import measure

    admitted = entry_points.admit(name, key, allowed, str(path))
    built = measure(plan.data, plan.model.model_copy(update={"extractor": admitted}), plan.seed)
    pin = plan.network.frozen_sha256
    if pin not in (None, built.frozen_sha256):
        raise BrokenChainError(f"{path}: its plan pins other frozen weights than {name} has")
    built_tensors, logged_tensors = (
        dict(n.parameters + n.statistics) for n in (built, plan.network)
    )
    built_tensors.update(() if pin else built.frozen)  # a tensor that is not pinned is summed
    if (built_tensors, built.width) != (logged_tensors, plan.network.width):
        raise BrokenChainError(f"{path}: its plan's tensors are not those of the network {name}")
    return True


def entries_under(folder: Path) -> int:
    """Count the entries in a folder's logs without verifying them, to estimate the time left."""
    count, query = 0, "SELECT count(*) FROM entries"
    for path in (
        folder / LEDGER_FILE,
        *folder.glob(f"sites/*/{LEDGER_FILE}"),
        folder / COORDINATOR / TRANSCRIPT_FILE,
    ):
        with suppress(sqlite3.Error, *MALFORMED):
            count += snapshot(path, lambda db: db.execute(query).fetchone()[0])
    return count


def _claimed_signer(path: Path) -> tuple[str, str]:
    query = "SELECT owner, public_keys FROM header"
    ((owner, listed),) = snapshot(path, lambda db: db.execute(query).fetchall())
    return owner, listed
