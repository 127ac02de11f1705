"""A deployed site: check, have the study approved, dial the coordinator, and serve the run."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from secure_fed.clients.approval import Approval, find_approval
from secure_fed.clients.budget import UNNAMED, Budget
from secure_fed.clients.dataset import SiteData, load_site_data
from secure_fed.clients.gate import Gate
from secure_fed.clients.identity_store import BUDGET_FILE, Charge
from secure_fed.clients.policy import Policy, refuse_emptied
from secure_fed.clients.run_store import RunStore, check_rows
from secure_fed.clients.site import Site
from secure_fed.clients.withdrawal import Withdrawal, stop_if_withdrawn, watching_for_withdrawal
from secure_fed.data.fingerprint import Fingerprint
from secure_fed.errors import CellError, InputError, LinkError, Problems, SecureFedError
from secure_fed.plan.plan import Plan
from secure_fed.privacy.account import account_for
from secure_fed.privacy.preflight import privacy_plan
from secure_fed.protocols.identity import Card, Identity
from secure_fed.protocols.messages import COORDINATOR
from secure_fed.protocols.wire import Packet
from secure_fed.runtime.assembly import site_half
from secure_fed.runtime.readiness import check_ready, is_reviewed
from secure_fed.storage import MODEL_FILE, locked, require_room, write_bytes
from secure_fed.study import roster
from secure_fed.study.binding import RUN_FILE, Binding
from secure_fed.study.identities import load_identity
from secure_fed.study.live import Live, published
from secure_fed.transport.base import Handler
from secure_fed.transport.rpc.dialer import Dialer, RefusedError, UnreachableError
from secure_fed.transport.rpc.frames import Welcome
from secure_fed.transport.rpc.route import Route

log = logging.getLogger("secure_fed")


@dataclass(frozen=True)
class SiteSetup:
    """Local settings that the study cannot override."""

    identity: Path
    data: Path
    out: Path
    route: Route
    policy: Policy
    dataset: str | None = None
    policy_file: Path | None = None  # where `policy` was read from
    run: str = ""  # the one run that a node's approval is for
    uncapped: tuple[str, ...] = ()  # as `Budget` takes it


def charge_for(plan: Plan, name: str, dataset: str | None, out: Path, approval: str) -> Charge:
    """Return what a run of this plan costs the site's budget."""
    delta, study = plan.privacy.delta if plan.private else 0.0, plan.digest.hex()
    epsilon = plan.epsilon_of(name)
    return Charge(approval, dataset or UNNAMED, epsilon, delta, study, str(out.resolve()))


def _log_reading(line: str, is_high: bool) -> None:
    log.log(logging.WARNING if is_high else logging.INFO, "%s", line, extra={"event": "data"})


class Agent:
    """A deployed site. Making one runs every check that needs neither data nor network."""

    def __init__(self, plan: Plan, setup: SiteSetup) -> None:
        self._plan, self._setup = plan, setup
        self._identity: Identity = load_identity(setup.identity)
        self.name = self._identity.card.name
        if self.name == COORDINATOR:
            raise InputError(f"{setup.identity} is the coordinator's identity; give a site's")
        problems = Problems()
        with problems.gather():
            roster.check_deployable(plan)
            setup.policy.check(plan)
        with problems.gather():
            self.cards: Mapping[str, Card] = roster.pinned_cards(plan.pins)
            roster.check_pinned(self._identity, self.cards)
            roster.check_current(self._identity.card, self.cards[COORDINATOR])
        with problems.gather():
            self._approval = find_approval(setup.out, self.name, plan)
        if withdrawal := Withdrawal.find(setup.out):
            problems.add(
                f"this site withdrew from the run in {setup.out} at {withdrawal.time}, for good; "
                "it can join a new run, with another --out"
            )
        problems.raise_any()
        setup.policy.check_privacy(plan, self.name)
        check_ready(plan)
        privacy_plan(plan, self.name)
        if plan.uses_torch:
            from secure_fed.runtime.rehearsal import check_memory

            check_memory(plan, self.name)
        self._budget = Budget(setup.identity / BUDGET_FILE, setup.uncapped)
        self._budget.check(self._charge(self._approval))
        self._site: Site | None = None
        self._handler: Handler | None = None
        self._is_answering = False

    def _charge(self, approval: Binding | None) -> Charge:
        nonce = approval.nonce if approval else ""
        return charge_for(self._plan, self.name, self._setup.dataset, self._setup.out, nonce)

    def run(self, approve: Callable[[], None], *, is_watched: bool = False) -> SiteData:
        """Take part in the run until it ends, and return the site's rows.

        `approve` asks the operator, and raises unless they agree. It is called once for a run. If a
        prompt `is_watched`, or the study is a regression, the operator first sees how the data was
        read. Raises `Withdrawn` if the operator withdraws the site meanwhile.
        """
        plan, out = self._plan, self._setup.out
        data = self._read() if is_watched or is_reviewed(plan) else None
        if self._approval is None:
            approve()
        refuse_emptied(self._setup.policy_file)
        if self._approval is None:  # a file that cannot be read must leave no approved folder
            data = data or self._read()
        with locked(out), ExitStack() as stack:
            # A site that joined and could not record its answer would cost the run an attempt.
            # A vector of 4 bytes a value is written twice: to SQLite's log, and to its main file.
            require_room(out, 2 * 4 * max(step.size for step in plan.steps))
            require_room(self._budget.folder, 1)
            if find_approval(out, self.name, plan) is None:
                Binding.new(self.name, None, plan).write(out / RUN_FILE)
            key = self._identity.signing_key
            approval = Approval(out, self._setup.identity, key)
            data = data or self._read()
            rows = check_rows(out, key, plan, Fingerprint.of(data), self._setup.data)
            self._budget.charge(self._charge(approval.binding))
            join = partial(self._join, approval, data, rows, stack)
            self._serve(approval.binding.study_digest, join)
        return data

    def _read(self) -> SiteData:
        try:
            return load_site_data(self._plan, self.name, self._setup.data, _log_reading)
        except CellError as error:
            raise InputError(error.discreet) from None

    def _serve(self, study_digest: str, join: Callable[[Welcome], Handler]) -> None:
        setup, deadlines = self._setup, roster.deadlines(self._plan.deployment)
        dialer = Dialer(
            self._identity, self.cards[COORDINATOR], setup.route, study_digest, deadlines, setup.run
        )
        has_model = (setup.out / MODEL_FILE).exists

        def patience() -> float:
            # With the model in hand, all that is left is to see our ledger head recorded.
            return deadlines.reconnect if has_model() else deadlines.join

        with published(setup.out, lambda: self._now(dialer)), watching_for_withdrawal(setup.out):
            try:
                dialer.serve(join, self._plan.largest_request, patience)
            except RefusedError as refusal:
                raise LinkError(str(refusal)) from None
            except UnreachableError as error:
                if not has_model():
                    raise LinkError(f"{error}. Repeat the command to go on") from None
            if not has_model():
                raise SecureFedError(
                    "the coordinator ended the run with no model; ask its operator"
                )

    def _now(self, dialer: Dialer) -> Live:
        (round_, step), route = self._site.at if self._site else (0, None), self._setup.route
        return Live(
            round=round_,
            step=step,
            connected=(COORDINATOR,) * dialer.is_linked,
            awaited=(COORDINATOR,) * (not self._is_answering),
            trouble=dialer.trouble,
            coordinator=str(route.coordinator),
            proxy=route.proxy_without_password,
        )

    def _join(
        self,
        approval: Approval,
        data: SiteData,
        rows: Fingerprint | None,
        stack: ExitStack,
        welcome: Welcome,
    ) -> Handler:
        plan, setup, name, key = self._plan, self._setup, self.name, self._identity.signing_key
        if setup.run not in ("", welcome.run):
            raise SecureFedError(
                f"the coordinator offers run {welcome.run}, and this site approved {setup.run}; "
                "ask its operator why"
            )
        approval.spend_on(welcome.run)
        if self._handler is None:
            context = roster.run_context(approval.binding.study_digest, welcome.run, self.cards)
            store = RunStore(setup.out, plan, context, name, key, durable=True, data=rows)
            stack.enter_context(closing(store))
            account = account_for(plan, name, store.progress.spent)
            # No seed: the coordinator knows the study's, and must not know our batches.
            method = site_half(plan, name, data, account, seed=None)
            gate = Gate(store, key, policy=setup.policy, account=account)
            keep_model = partial(write_bytes, setup.out / MODEL_FILE)
            self._site = site = Site(store, gate, method.contribute, keep_model)

            def handle(packet: Packet) -> Packet:
                stop_if_withdrawn(setup.out)
                self._is_answering = True
                answer = site.handle(packet)
                self._is_answering = False
                approval.note_answer(store.ledger.head)  # raises if a copy has answered meanwhile
                stop_if_withdrawn(setup.out)
                return answer

            self._handler = handle
        return self._handler
