"""A deployed coordinator: check, listen, and run the study from wherever it stands."""

import logging
import secrets
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from secure_fed.coordinator.dataset import load_coordinator_data
from secure_fed.coordinator.monitor import Monitor
from secure_fed.coordinator.runner import Coordinator
from secure_fed.errors import InputError, Problems, SecureFedError
from secure_fed.extras import release
from secure_fed.plan.plan import Plan
from secure_fed.protocols.messages import COORDINATOR
from secure_fed.runtime.readiness import check_ready
from secure_fed.storage import is_unused, locked
from secure_fed.study import roster
from secure_fed.study.binding import RUN_FILE, Binding
from secure_fed.study.identities import load_identity
from secure_fed.study.live import Live, published
from secure_fed.transport.base import SitesGoneError
from secure_fed.transport.rpc.frames import Welcome
from secure_fed.transport.rpc.route import Address
from secure_fed.transport.rpc.server import GrpcServer, ListenError, TooFewSitesError

log = logging.getLogger("secure_fed")


@dataclass(frozen=True)
class CoordinatorSetup:
    """The coordinator's local settings, which are no part of the study."""

    identity: Path
    out: Path
    listen: Address | Path  # a path is a private Unix socket, behind a standing coordinator's port
    spool_bytes: int
    resume: bool
    run: str | None = None  # the id for a new run; by default it is random


class CoordinatorService:
    """A deployed coordinator. Making one checks all input, and nothing is written until `run`."""

    def __init__(self, plan: Plan, setup: CoordinatorSetup) -> None:
        self._plan, self._setup = plan, setup
        self._run_file = setup.out / COORDINATOR / RUN_FILE
        self._identity = load_identity(setup.identity)
        if self._identity.card.name != COORDINATOR:
            raise InputError(f"{setup.identity} is a site's identity; give the coordinator's")
        problems = Problems()
        with problems.gather():
            roster.check_deployable(plan)
        with problems.gather():
            self._cards = roster.pinned_cards(plan.pins)
            roster.check_pinned(self._identity, self._cards)
            roster.check_current(self._identity.card)
        with problems.gather():
            self._find_run()
        with problems.gather():
            check_ready(plan)
        with problems.gather():
            self._data = load_coordinator_data(plan, discreet=True)
        problems.raise_any()

    def _find_run(self) -> Binding | None:
        out = self._setup.out
        if is_unused(out):
            return None
        binding = Binding.read(self._run_file) if self._run_file.is_file() else None
        if binding is None or binding.party != COORDINATOR:
            raise InputError(f"{out} already exists, and is no deployed run; choose another --out")
        if not self._setup.resume:
            raise InputError(
                f"{out} already exists and holds a run; add --resume, or another --out"
            )
        if changed := binding.changes(self._plan, out):
            raise InputError(
                f"the study has changed in {', '.join(changed)} since {out} began; restore it, or "
                "start a new run with another --out"
            )
        return binding

    def run(self, monitor: Monitor) -> list[str]:
        """Run the study to its end, and return the sites that have yet to get the final model."""
        plan, setup = self._plan, self._setup
        with locked(setup.out):
            run = setup.run or secrets.token_hex(16)
            binding = self._find_run() or Binding.new(COORDINATOR, run, plan)
            assert binding.run is not None
            context = roster.run_context(binding.study_digest, binding.run, self._cards)
            coordinator = Coordinator(setup.out, plan, context, self._data, monitor)
            binding.write(self._run_file)  # before any site can spend its approval on this run
            server = GrpcServer(
                self._identity,
                self._cards,
                binding.study_digest,
                Welcome(binding.run, release()),
                roster.deadlines(plan.deployment),
                self._run_file.parent,
                setup.spool_bytes,
                on_wait=monitor.waiting,
                stopping=lambda: monitor.stop_requested,
                leavers=coordinator.withdrawals,
                behind_hub=isinstance(setup.listen, Path),
            )

            def now() -> Live:
                (round_, step), connected = coordinator.at, tuple(server.connected())
                return Live(
                    round=round_, step=step, connected=connected, awaited=tuple(server.awaited())
                )

            with closing(server), published(self._run_file.parent, now):
                self._listen(server, binding)
                return self._conduct(coordinator, server)

    def _listen(self, server: GrpcServer, binding: Binding) -> None:
        address = self._setup.listen
        try:
            port = server.listen(str(address))
        except ListenError:
            raise InputError(
                f"cannot listen on {address}: it is in use, or is not this machine's; "
                "choose another --listen, and add --resume"
            ) from None
        where = Address(address.host, port) if isinstance(address, Address) else address
        log.info(
            "listening on %s for run %s of study %s",
            *(where, binding.run, binding.study_digest),
            extra={"event": "listening", "port": port, "run": binding.run},
        )
        for card in self._cards.values():
            if not card.is_current():
                log.warning("%s's card has expired, so it cannot connect", card.name)

    def _conduct(self, coordinator: Coordinator, server: GrpcServer) -> list[str]:
        plan = self._plan
        try:
            if not coordinator.has_started:
                self._await_everyone(server)
            served = coordinator.run(self._identity.signing_key, server, durable=True)
        except TooFewSitesError as error:
            raise SecureFedError(
                f"fewer than {plan.aggregation.threshold} sites came within "
                f"deployment.join_seconds (absent: {error}); have them run `secure-fed doctor`, "
                "then repeat the command with --resume"
            ) from None
        server.dismiss(served)
        if unserved := sorted(set(server.remaining()) - set(served)):
            log.warning(
                "%s did not confirm the final model; run again with --resume to deliver it",
                ", ".join(unserved),
            )
        return unserved

    def _await_everyone(self, server: GrpcServer) -> None:
        try:
            server.gather(self._plan.aggregation.threshold, everyone=True)
        except SitesGoneError:  # the run ends at its first sum, where the others are told
            pass
        except TooFewSitesError as error:
            if len(server.connected()) < self._plan.aggregation.threshold:
                raise
            log.warning("starting without %s, who may join later", error)
