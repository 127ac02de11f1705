"""A node's inbox: every change to the state of a proposal at this site.

The node, its commands and its console all act through this class, on one store. A decision is
signed and logged here, and only `link.py` sends it.

An approval promises the study's ε, so that the approved studies always fit the cap together. The
run itself charges the budget, atomically, before it connects. A study that never begins costs
nothing.
"""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from secure_fed.clients import withdrawal
from secure_fed.clients.budget import Budget, total
from secure_fed.clients.identity_store import BUDGET_FILE, Charge
from secure_fed.clients.node.items import Item, ItemState
from secure_fed.clients.node.journal import Journal
from secure_fed.clients.node.keys import NodeKeys
from secure_fed.consortium.members import Consortium
from secure_fed.consortium.proposals import (
    Decision,
    ProposalBody,
    RefusalCode,
    Sealed,
    Verdict,
    open_decision,
    open_proposal,
)
from secure_fed.consortium.store import ProposalStore
from secure_fed.consortium.studies import RUN_FOLDER
from secure_fed.errors import InputError
from secure_fed.storage import MODEL_FILE
from secure_fed.study.identities import load_identity
from secure_fed.text import printable

STORE_FILE = "node.sqlite"
NODE = "the node"  # who made a decision that no person and no rule made

log = logging.getLogger("secure_fed")


class Inbox:
    """Opens a node's store.

    `enrol_anew` names a person who accepts the consortium file even if it has been changed by hand.
    """

    def __init__(self, keys: NodeKeys, *, enrol_anew: str = "") -> None:
        self.keys, self.identity = keys, load_identity(keys.identity)
        self.name = self.identity.card.name
        self.budget = Budget(keys.identity / BUDGET_FILE, keys.uncapped)
        given = Consortium.read(keys.consortium)
        given.check_member(self.identity, keys.consortium, "site")
        self.store = ProposalStore(keys.state / STORE_FILE, Item)
        self.journal = Journal(self.store, self.identity)
        self._parsed: tuple[bytes | None, Consortium] = None, given
        self._enrol(given, enrol_anew)

    @property
    def consortium(self) -> Consortium:
        """The consortium to which this site has consented. The store's copy is the one in force."""
        if (stored := self.store.note("consortium")) and stored != self._parsed[0]:
            self._parsed = stored, msgspec.json.decode(stored, type=Consortium)
        return self._parsed[1]

    def _enrol(self, given: Consortium, anew_by: str) -> None:
        with self.store.transaction():
            is_new, own = self.store.note("consortium") is None, self.consortium
            if is_new or (anew_by and given.digest != own.digest):
                self.adopt(given, "enrolled", anew_by or NODE, f"in {given.name}")
            elif given.digest == own.digest:
                return
            elif given.digest.encode() == self.store.note("consortium before"):
                own.write(self.keys.consortium)  # a kill came between the two writes
            else:
                raise InputError(
                    f"{self.keys.consortium} differs from the consortium that this site has "
                    "consented to; restore it or, once you have confirmed every fingerprint in it "
                    "with its owner, start the node with --enrol-anew"
                )

    def adopt(self, consortium: Consortium, event: str, by: str, text: str) -> None:
        """Put a consortium in force, and log it."""
        self.store.keep_note("consortium before", self.consortium.digest.encode())
        self.store.keep_note("consortium", msgspec.json.encode(consortium))
        self.journal.append(event, by, text=f"{text}; its digest is {consortium.digest}")

    def run_folder(self, item: Item) -> Path:
        """Return the folder of a proposal's run, which `status` and `audit` take."""
        return self.keys.folder_of(item.id) / RUN_FOLDER

    @contextmanager
    def changing(self, typed: str) -> Iterator[Item]:
        """Yield an item to change. Nobody else can change any until the block ends."""
        with self.store.transaction():
            yield (item := self.store.find(typed))
            self.store.put(item)

    def approve(self, typed: str, by: str) -> Item:
        """Approve a waiting proposal for a person. Raises `InputError` if that cannot be done."""
        with self.changing(typed) as item:
            if item.state == "checking":
                raise InputError(f"the node is still checking {item.short}; try again in a moment")
            if item.state != "waiting":
                raise InputError(f"{item.short} is {item.state}, so it cannot be approved")
            if item.check and not item.check.fits:
                raise InputError(
                    f"the data set {item.dataset} does not fit {item.short}, so its run would "
                    "fail; correct the file, or decline the study"
                )
            self.grant(item, by)
            item.by_person = True
        return item

    def grant(self, item: Item, by: str) -> None:
        """Approve an item, within `changing`, if it is still valid and fits the budget."""
        if time.time() >= item.expires:
            raise InputError(f"{item.short} has expired; ask its author to submit it again")
        open_proposal(self.store.sealed(item.id), self.consortium)
        if item.outline:
            promised = [self.charge_of(each) for each in self.promised()]
            self.budget.check(self.charge_of(item), promised)
        what = f"the study with the digest {item.digest}, on {item.dataset}"
        self.decide(item, "approved", "approved", by, item.title if item.change else what)
        item.note = ""

    def decline(self, typed: str, by: str, reason: str = "") -> Item:
        """Decline a proposal, or take back the approval of a study whose run has not begun."""
        with self.changing(typed) as item:
            if item.state == "running":
                raise InputError(f"the run of {item.short} has begun; withdraw from it instead")
            if item.state == "approved" and item.change:
                raise InputError("consent to a change cannot be taken back; ask the coordinator")
            if item.state not in ("checking", "waiting", "approved"):
                raise InputError(f"{item.short} is {item.state}, so it cannot be declined")
            self.decide(item, "declined", "declined", by, reason)
            item.by_person = True
        return item

    def withdraw(self, typed: str, by: str, reason: str = "") -> Item:
        """Leave a run for good. From the moment that this returns, the run sends nothing more."""
        with self.changing(typed) as item:
            if item.state != "running":
                fix = "; decline it instead" * (item.state in ("checking", "waiting", "approved"))
                raise InputError(f"{item.short} is {item.state}, and not running{fix}")
            if (self.run_folder(item) / MODEL_FILE).exists():
                raise InputError(f"the run of {item.short} is over, and sends nothing more")
            self.leave(item, by, reason)
        return item

    def leave(self, item: Item, by: str, reason: str) -> None:
        """Begin to withdraw, within `changing`. The supervisor then tells the coordinator."""
        folder, now = self.run_folder(item), datetime.now(UTC).isoformat(timespec="seconds")
        item.state, item.note = "withdrawing", printable(reason)[:2000]
        item.decided_by, item.decided_at = by, time.time()
        self.journal.append("stopped sending", by, item.id, item.note)
        if not (folder / withdrawal.WITHDRAWAL_FILE).exists():
            withdrawal.Withdrawal(withdrawal.FORMAT, now, item.note or None).write(folder)

    def check_again(self, typed: str) -> Item:
        """Have the node check its data against a waiting study once more."""
        with self.changing(typed) as item:
            if item.state != "waiting" or item.change:
                raise InputError(f"{item.short} is no waiting study, so its data is not checked")
            item.check = None
        return item

    def refuse(self, item: Item, code: RefusalCode, why: str) -> None:
        """Refuse an item in the node's name. The coordinator is told only the code."""
        self.decide(item, "refused", "refused", NODE, why, code)

    def decide(
        self,
        item: Item,
        state: ItemState,
        verdict: Verdict,
        by: str,
        text: str,
        code: RefusalCode | None = None,
    ) -> None:
        """Sign a decision, log it, and leave it for the link to send."""
        item.decision = Sealed.by(self.identity, Decision(item.id, self.name, verdict, code))
        item.state, item.note, item.is_recorded = state, printable(text)[:2000], False
        item.decided_by, item.decided_at = by, time.time()
        self.journal.append(verdict, by, item.id, f"{code}: {text}" if code else text)
        extra = {"event": verdict, "proposal": item.id, "by": by}
        level, why = (logging.WARNING, f" ({code}): {item.note}") if code else (logging.INFO, "")
        log.log(level, "%s: %s by %s%s", item.short, verdict, by, why, extra=extra)

    def end(self, item: Item, state: ItemState, why: str = "") -> None:
        """Record how a proposal ended, where that was no decision of this site."""
        item.state, item.note = state, why
        self.journal.append(state, NODE, item.id, why)
        extra = {"event": state, "proposal": item.id}
        log.info("%s: %s%s", item.short, state, why and f": {why}", extra=extra)

    def approved_body(self, item: Item) -> ProposalBody:
        """Return the proposal, if it is the very one whose approval this site has signed."""
        consortium, sealed = self.consortium, self.store.sealed(item.id)
        own = item.decision and open_decision(item.decision, consortium)
        if own != Decision(sealed.id, self.name, "approved"):
            raise InputError(f"{self.store.path} holds no signed approval of {item.short}")
        return open_proposal(sealed, consortium)

    def charge_of(self, item: Item) -> Charge:
        """Return what a checked study's run will cost."""
        assert item.outline is not None
        epsilon, folder = item.outline.epsilon or math.inf, str(self.run_folder(item).resolve())
        return Charge(item.id, item.dataset, epsilon, item.outline.delta, item.digest, folder)

    def promised(self) -> list[Item]:
        """List the approved studies whose runs have yet to charge the budget."""
        paid = {charge.folder for charge in self.budget.charges()}
        return [
            item
            for item in self.store.open()
            if item.outline and item.state in ("approved", "running")
            if self.charge_of(item).folder not in paid
        ]

    def balances(self) -> "list[Balance]":
        """Return what each data set has spent, has promised and has left."""
        caps, charges = self.budget.caps(), self.budget.charges()
        promised = [self.charge_of(item) for item in self.promised()]
        return [
            Balance(
                name,
                caps.get(name),
                [each for each in charges if each.dataset == name],
                [each for each in promised if each.dataset == name],
            )
            for name in dict.fromkeys([*self.keys.datasets, *caps])
        ]


class Balance(msgspec.Struct, frozen=True):
    """One data set's budget. `cap` is its ε and δ, or None if it has no cap."""

    dataset: str
    cap: tuple[float, float] | None
    charges: list[Charge]
    promises: list[Charge]

    @property
    def spent(self) -> float:
        """The ε that runs under DP have been charged."""
        return total([each.epsilon for each in self.charges if each.epsilon < math.inf])

    @property
    def promised(self) -> float:
        """The ε of approved studies that have not begun."""
        return total([each.epsilon for each in self.promises if each.epsilon < math.inf])

    @property
    def runs_without_dp(self) -> int:
        """The number of runs that no ε covers."""
        return sum(each.epsilon == math.inf for each in self.charges)

    @property
    def left(self) -> tuple[float, float] | None:
        """The ε and δ that further studies may still take, or None without a cap."""
        if self.cap is None:
            return None
        used = [*self.charges, *self.promises]
        epsilon = total([self.cap[0], *(-each.epsilon for each in used)])
        return max(0.0, epsilon), max(0.0, total([self.cap[1], *(-each.delta for each in used)]))
