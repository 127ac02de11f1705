"""A deployed site: check, have the study approved, dial the coordinator, and serve the run."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from secure_fed.clients.approval import Turn, bind_to_run, check_latest, find_approval
from secure_fed.clients.budget import BUDGET_FILE, UNNAMED, Budget, Charge, check_records
from secure_fed.clients.dataset import SiteData, load_site_data
from secure_fed.clients.gate import Gate
from secure_fed.clients.integrity import check_folder, tie_to_data
from secure_fed.clients.policy import Policy, refuse_emptied
from secure_fed.clients.site import Site
from secure_fed.clients.withdrawal import Withdrawal, stop_if_withdrawn, watching_for_withdrawal
from secure_fed.errors import CellError, InputError, Problems, SecureFedError
from secure_fed.plan.plan import Plan
from secure_fed.privacy.account import account_for
from secure_fed.privacy.preflight import privacy_plan
from secure_fed.protocols.identity import Card, Identity
from secure_fed.protocols.messages import COORDINATOR
from secure_fed.protocols.wire import Packet
from secure_fed.runtime.assembly import site_half
from secure_fed.runtime.readiness import check_ready, is_reviewed
from secure_fed.runtime.rehearsal import check_memory
from secure_fed.storage import MODEL_FILE, locked, write_bytes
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
    """The site's own plan. The study has no say in any of them."""

    identity: Path
    data: Path
    out: Path
    route: Route
    policy: Policy
    dataset: str | None = None
    policy_file: Path | None = None  # where `policy` was read from


def charge_for(plan: Plan, name: str, dataset: str | None, out: Path, approval: str) -> Charge:
    delta, study = plan.privacy.delta if plan.private else 0.0, plan.digest.hex()
    epsilon = plan.epsilon_of(name)
    return Charge(approval, dataset or UNNAMED, epsilon, delta, study, str(out.resolve()))


def _log_reading(line: str, is_high: bool) -> None:
    log.log(logging.WARNING if is_high else logging.INFO, "%s", line, extra={"event": "data"})


class Agent:
    """Making one runs every check that needs neither the data nor the network."""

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
        check_memory(plan, self.name)
        check_records(setup.identity)
        self._budget = Budget(setup.identity / BUDGET_FILE)
        self._budget.check(self._charge(self._approval))
        self._site: Site | None = None
        self._handler: Handler | None = None
        self._is_answering = False

    def _charge(self, approval: Binding | None) -> Charge:
        nonce = approval.nonce if approval else ""
        return charge_for(self._plan, self.name, self._setup.dataset, self._setup.out, nonce)

    def run(self, approve: Callable[[], None], *, is_watched: bool = False) -> SiteData:
        """`approve` asks the operator, and raises unless they agree. It is asked once a run.

        If a prompt `is_watched`, or the study is a regression, the operator first sees how the data
        was read. Returns the rows.
        Raises `Withdrawn` if the operator withdraws the site meanwhile.
        """
        plan, out = self._plan, self._setup.out
        data = self._read() if is_watched or is_reviewed(plan) else None
        if self._approval is None:
            approve()
        refuse_emptied(self._setup.policy_file)
        if self._approval is None:  # a file that cannot be read must leave no approved folder
            data = data or self._read()
        with locked(out), ExitStack() as stack:
            approval = find_approval(out, self.name, plan)
            if approval is None:
                approval = Binding.new(self.name, None, plan)
                approval.write(out / RUN_FILE)
            key, joined = self._identity.card.signing_key, approval.run is not None
            check_folder(out, plan, self.name, key, joined=joined)
            check_latest(out, self._setup.identity, approval, key)
            data = data or self._read()
            tie_to_data(out, plan, data, self._setup.data)
            self._budget.charge(self._charge(approval))
            self._serve(approval.study_digest, lambda welcome: self._join(welcome, data, stack))
        return data

    def _read(self) -> SiteData:
        try:
            return load_site_data(self._plan, self.name, self._setup.data, _log_reading)
        except CellError as error:
            raise InputError(error.discreet) from None

    def _serve(self, study_digest: str, join: Callable[[Welcome], Handler]) -> None:
        setup, deadlines = self._setup, roster.deadlines(self._plan.deployment)
        dialer = Dialer(
            self._identity, self.cards[COORDINATOR], setup.route, study_digest, deadlines
        )
        has_model = (setup.out / MODEL_FILE).exists

        def patience() -> float:
            self._check_not_ended()
            # With the model in hand, all that is left is to see our ledger head recorded.
            return deadlines.reconnect if has_model() else deadlines.join

        with published(setup.out, lambda: self._now(dialer)), watching_for_withdrawal(setup.out):
            try:
                dialer.serve(join, self._plan.largest_request, patience)
            except RefusedError as refusal:
                raise SecureFedError(str(refusal)) from None
            except UnreachableError as error:
                if not has_model():
                    raise SecureFedError(f"{error}. Repeat the command to go on") from None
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

    def _join(self, welcome: Welcome, data: SiteData, stack: ExitStack) -> Handler:
        plan, setup, name = self._plan, self._setup, self.name
        binding = bind_to_run(setup.out, setup.identity, welcome.run)
        if self._handler is None:
            turn = Turn(setup.out, setup.identity, binding, self._identity.card.signing_key)
            context = roster.run_context(binding.study_digest, welcome.run, self.cards)
            key = self._identity.signing_key
            account = account_for(setup.out, plan, name)
            # No seed: the coordinator knows the study's, and must not know our batches.
            method = site_half(plan, name, data, account, seed=None)
            gate = Gate(
                setup.out,
                plan,
                context,
                name,
                key,
                durable=True,
                policy=setup.policy,
                account=account,
            )
            stack.enter_context(closing(gate))
            self._site = site = Site(
                setup.out,
                plan,
                context,
                name,
                gate,
                method.contribute,
                keep_model=lambda model: write_bytes(setup.out / MODEL_FILE, model),
            )

            def handle(packet: Packet) -> Packet:
                stop_if_withdrawn(setup.out)
                self._is_answering = True
                answer = site.handle(packet)
                self._is_answering = False
                turn.advance(gate.head.digest)  # raises if a copy has answered meanwhile
                stop_if_withdrawn(setup.out)
                return answer

            self._handler = handle
        self._check_not_ended()
        return self._handler

    def _check_not_ended(self) -> None:
        if self._site and self._site.ended:
            raise SecureFedError(
                "this site was asked to open something that was not the survivors' sum, so the "
                "run is over; ask the coordinator's operator why before you approve another"
            )
