"""Wire a study's sites and coordinator together in one process, and run them."""

import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from secure_fed.clients.dataset import SiteData, load_site_data
from secure_fed.clients.gate import Gate
from secure_fed.clients.run_store import (
    LEDGER_FILE,
    RunStore,
    check_rows,
    check_store,
    read_site_progress,
)
from secure_fed.clients.site import Contribute, Site
from secure_fed.coordinator.dataset import load_coordinator_data
from secure_fed.coordinator.monitor import Monitor
from secure_fed.coordinator.runner import Coordinator
from secure_fed.coordinator.transcript import TRANSCRIPT_FILE
from secure_fed.data.fingerprint import Fingerprint
from secure_fed.errors import InputError, Problems
from secure_fed.ledger.chain import read_tail
from secure_fed.plan.registry import BUILT_IN
from secure_fed.privacy.account import account_for
from secure_fed.privacy.preflight import privacy_plan
from secure_fed.protocols.messages import COORDINATOR, Receipt
from secure_fed.protocols.transitions import phases_of
from secure_fed.protocols.wire import Packet, decode
from secure_fed.runtime.assembly import site_half
from secure_fed.runtime.readiness import check_ready, require_libraries
from secure_fed.runtime.replay import Replay
from secure_fed.simulation.folder import RunFolder
from secure_fed.storage import locked
from secure_fed.study.keys.backbones import FIXED
from secure_fed.study.keys.encoders import ENCODERS
from secure_fed.study.study import Study
from secure_fed.transport.base import Handler, MemoryTransport

if TYPE_CHECKING:
    from secure_fed.learning.trainer import TrainingJob


class Tap:
    """Looks into a simulation, as no party of a deployment could. By default it changes nothing."""

    def method(self, site: str, contribute: Contribute) -> Contribute:
        """Wrap what a site computes, before any protection."""
        return contribute

    def wire(self, site: str, handler: Handler) -> Handler:
        """Wrap the link between the coordinator and a site."""
        return handler


class Simulation:
    """A study's parties in one process. Making one checks all input, and `run` writes."""

    def __init__(self, study: Study, out: Path, *, resume: bool = False) -> None:
        self._plan = plan = study.compiled.plan
        self._staged, self._resume = study.compiled.settings.simulation, resume
        self._folder = RunFolder(out, plan)
        self._steps = [step.name for step in plan.steps]
        self._site_data: dict[str, SiteData] = {}
        require_libraries(plan)
        for name in plan.sites:  # before any data is read
            privacy_plan(plan, name)
        problems = Problems()
        with problems.gather():
            self._folder.check(resume=resume)
        with problems.gather():
            check_ready(plan)
        if plan.method not in BUILT_IN:  # one that fails its rehearsal is given no data
            problems.raise_any()
        for dropout in self._staged.dropouts:
            if dropout.step not in (None, *self._steps):
                problems.add(
                    f"simulation.dropouts names the step {dropout.step!r}; "
                    f"use one of {', '.join(self._steps)}"
                )
        for name, site in plan.sites.items():
            with problems.gather(f"site {name}: "):
                if site.source is None:
                    raise InputError(f"a simulation needs its data; set sites.{name}.path")
                self._site_data[name] = load_site_data(plan, name, site.source)
        with problems.gather():
            self._coordinator_data = load_coordinator_data(plan)
        problems.raise_any()
        if plan.data.scaled:  # an analysis takes the labels as they are
            plan.task.check_learnable([data.train.y for data in self._site_data.values()])
        self.training_rows = sum(len(data.train) for data in self._site_data.values())

    def run(self, monitor: Monitor, tap: Tap | None = None) -> None:
        plan, folder, abandon = self._plan, self._folder, threading.Event()
        # A tap, or a user's code, may share state between sites. A table's steps are too short.
        is_users = plan.trains_users_code or plan.method not in BUILT_IN
        in_turn = tap or is_users or plan.model.name in ("mlp", *FIXED, *ENCODERS)
        tap = tap or Tap()

        def trained(job: "TrainingJob", rows: int) -> None:
            if abandon.is_set():
                raise KeyboardInterrupt
            monitor.trained(job, rows)

        with locked(folder.path), _each_warning_once(), ExitStack() as stack:
            folder.check(resume=self._resume)
            if folder.finished:
                return
            context, keys = folder.open()
            rows = {name: self._check_site(name, keys[name]) for name in self._site_data}
            coordinator = Coordinator(folder.path, plan, context, self._coordinator_data, monitor)
            handlers, replay = {}, Replay(plan, context)
            for name, data in self._site_data.items():
                own, key = folder.site(name), keys[name]
                store = RunStore(own, plan, context, name, key, durable=False, data=rows[name])
                stack.enter_context(closing(store))
                account = account_for(plan, name, store.progress.spent)
                method = site_half(plan, name, data, account, plan.seed, trained)
                contribute = tap.method(name, method.contribute)
                site = Site(store, Gate(store, key, account=account), contribute, replay=replay)
                handlers[name] = tap.wire(name, self._with_dropouts(name, site.handle))
            transport = MemoryTransport(handlers)
            if plan.uses_torch and not in_turn:
                from secure_fed.simulation.side_by_side import side_by_side

                workers = self._staged.workers
                transport = stack.enter_context(side_by_side(handlers, workers, abandon))
            coordinator.run(keys[COORDINATOR], transport, durable=False)
            folder.finish()

    def _check_site(self, name: str, key: Ed25519PrivateKey) -> Fingerprint | None:
        """Refuse a store that is damaged or behind the transcript, and rows that have changed."""
        own = self._folder.site(name)
        check_store(own, key, joined=self._folder.has_begun)
        transcript = read_tail(self._folder.path / COORDINATOR / TRANSCRIPT_FILE)
        heard = [e.position for e in transcript if e.sender == name and e.is_a(Receipt)]
        if heard and heard[-1] > read_site_progress(own).position:
            raise InputError(
                f"{own / LEDGER_FILE} is older than the transcript; restore the latest"
            )
        source = self._plan.sites[name].source or name
        return check_rows(own, key, self._plan, Fingerprint.of(self._site_data[name]), source)

    def _with_dropouts(self, name: str, handler: Handler) -> Handler:
        """Lose the requests that `simulation.dropouts` names. No step means all of the round's.

        A site is back for the second attempt at a sum, if there is one.
        """
        lost = {
            (dropout.round, number, dropout.phase)
            for dropout in self._staged.dropouts
            for number, step in enumerate(self._steps)
            if dropout.site == name
            and dropout.step in (None, step)
            and dropout.round <= self._plan.rounds
        }

        def handle(packet: Packet) -> Packet | None:
            _, message = decode(packet.envelope)
            at, phases = message.position, phases_of(message.body)
            is_lost = not at.attempt and any((at.round, at.step, p) in lost for p in phases)
            return None if is_lost else handler(packet)

        return handle if lost else handler


@contextmanager
def _each_warning_once() -> Iterator[None]:
    """Drop repeated warnings, since the sites' replay warns of all that the coordinator does."""
    log, seen = logging.getLogger("secure_fed"), set[str]()

    def is_new(record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING:
            return True
        before = len(seen)
        seen.add(record.getMessage())
        return len(seen) > before

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)
