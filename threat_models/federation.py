"""Real sites behind real gates, and what a coordinator gets to see of them."""

import os
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec.structs import replace

from secure_fed.arrays import all_of_kind
from secure_fed.clients.checker import Checked, Checker
from secure_fed.clients.gate import Gate
from secure_fed.clients.policy import Policy
from secure_fed.clients.run_store import RunStore
from secure_fed.clients.site import Contribute, Site
from secure_fed.coordinator.checkpoint import load_checkpoint
from secure_fed.coordinator.dataset import CoordinatorData
from secure_fed.coordinator.monitor import Monitor
from secure_fed.coordinator.runner import Coordinator
from secure_fed.data.rows import Rows
from secure_fed.learning.extractor import Tensors
from secure_fed.ledger.entries import CheckRecord
from secure_fed.plan.plan import Plan
from secure_fed.plan.schedule import Schedule
from secure_fed.privacy.account import account_for
from secure_fed.protocols.broadcast import Broadcast
from secure_fed.protocols.common_secret import secret_digest
from secure_fed.protocols.exclusions import Exclusions
from secure_fed.protocols.fixed_point import WORD, Layout, Words
from secure_fed.protocols.history import History
from secure_fed.protocols.messages import COORDINATOR, Body, Position, Receipt, Refusal, Start
from secure_fed.protocols.phases import PhasedSum
from secure_fed.protocols.wire import Buffer, Outgoing, Packet, RunContext, Signer, decode
from secure_fed.runtime.assembly import site_half
from secure_fed.runtime.broadcasts import StepInput, compose_broadcast
from secure_fed.runtime.replay import Replay
from secure_fed.transport.base import Handler, MemoryTransport
from secure_fed.transport.link import Link, Recorder


@dataclass(frozen=True)
class View:
    """All that the coordinator learns in one sum."""

    total: Tensors
    uploads: Mapping[str, bytes]
    layout: Layout

    def read_upload(self, site: str) -> Tensors:
        """Decode a site's upload as if it were plain. A protected upload decodes to noise."""
        return decoded(self.layout, self.uploads[site])


def decoded(layout: Layout, *uploads: Buffer | Words) -> Tensors:
    """Add up these uploads as if they were plain, and decode the total."""
    total = np.zeros(layout.size, WORD)
    for upload in uploads:
        total += np.frombuffer(upload, WORD, layout.size)
    return {name: torch.from_numpy(value) for name, value in layout.decode(total).items()}


class TrustingChecker(Checker):
    """Takes every total and every broadcast on trust."""

    def check_total(self, secret: bytes, history: History, shown: Broadcast) -> None:
        pass

    def broadcast(self, history: History, shown: Broadcast, *_: object) -> Checked:
        return Checked(shown)

    def final_model(self, *_: object) -> CheckRecord:
        return CheckRecord()


class Federation(Recorder):
    """Real sites in one process. `truth` has their last values, for scoring an attack only.

    Unless `checking`, the sites take any model that is well formed. An attacker can then choose
    it, as under a method whose update is not replayed, and each other defence has to hold alone.
    """

    def __init__(self, plan: Plan, folder: Path, stack: ExitStack, *, checking: bool) -> None:
        self.plan, self.folder, self._stack = plan, folder, stack
        self._checking, self._secret = checking, os.urandom(32)
        self.keys = {name: Ed25519PrivateKey.generate() for name in (COORDINATOR, *plan.sites)}
        public = {name: key.public_key() for name, key in self.keys.items()}
        self.context = RunContext(plan.digest, "attack", public)
        self._signer = Signer(self.context, COORDINATOR, self.keys[COORDINATOR])
        self.schedule = Schedule(plan, self.context)
        self.history, self._replay = History(self.context), Replay(plan, self.context)
        self.sites: dict[str, Site] = {}
        self.handlers: dict[str, Handler] = {}
        self.folders: dict[str, Path] = {}
        self.stores: dict[str, RunStore] = {}
        self.truth: dict[str, Tensors] = {}
        self.uploads: dict[str, bytes] = {}  # of the latest sum, opened or not
        self.refusals: dict[str, None] = {}  # the codes with which sites have answered
        self.machine: PhasedSum | None = None  # the latest sum; without it, keys are made afresh

    def seat(
        self,
        name: str,
        rows: Rows[Any],
        *,
        context: RunContext | None = None,
        key: Ed25519PrivateKey | None = None,
        instead: Contribute | None = None,
        noise: float = 1.0,
        kind: type[Site] = Site,
        policy: Policy | None = None,
        resume: bool = False,
    ) -> None:
        """Add a site, replace one, or `resume` it. `instead` makes it the attacker's.

        Under DP it adds `noise` times the deviation that it owes.
        """
        plan, context = self.plan, context or self.context
        if not resume:
            self.folders[name] = Path(tempfile.mkdtemp(dir=self.folder))
        self.machine, key = None, key or self.keys[name]  # a new process holds no secrets
        if name in self.stores:
            self.stores[name].close()
        store = self.stores[name] = RunStore(
            self.folders[name], plan, context, name, key, durable=False
        )
        self._stack.enter_context(closing(store))
        account = account_for(plan, name, store.progress.spent)
        method = site_half(plan, name, (rows, rows), account, plan.seed)
        if account and noise != 1:
            normal = account.random.normal
            account.random.normal = lambda *count, **kind: noise * normal(*count, **kind)  # type: ignore[method-assign]
        gate = Gate(store, key, policy=policy, account=account)

        def contribute(step: str, given: StepInput, memory: Tensors) -> Tensors:
            sent = (instead or method.contribute)(step, given, memory)
            self.truth[name] = all_of_kind(sent, tensors=True)
            return self.truth[name]

        site = self.sites[name] = kind(store, gate, contribute, replay=self._replay)
        if not self._checking:
            site._checker = TrustingChecker(plan, context)
            site._driver.common.secret = self._secret  # as if it had been dealt
        self.handlers[name] = self.sites[name].handle

    def secure_sum(
        self, model: Tensors, step: str = "update", round_: int = 1, absent: Collection[str] = ()
    ) -> View:
        """Run one sum by the honest protocol, on a model of the coordinator's choosing."""
        silent = dict.fromkeys(absent, lambda request: None)
        position = self.schedule.position(round_, step)
        return self.conduct(position, compose_broadcast(model, {}), self.handlers | silent)

    def conduct(
        self, position: Position, broadcast: Broadcast, handlers: Mapping[str, Handler]
    ) -> View:
        """Run one sum and add it to `history`, or raise `AttemptFailedError` if it stays closed."""
        planned, self.uploads = self.schedule.plan(position, broadcast, self.history), {}
        link = Link(self.context, self.keys[COORDINATOR], MemoryTransport(handlers), self)
        link.driver.previous, ahead = self.machine, self.schedule.following(position)
        spec, backend, sites = planned.spec, planned.backend, self.context.sites
        link.driver.holders.digest, link.driver.holders.sites = (
            secret_digest(self._secret),
            {*sites},
        )
        running = link.driver.start(
            spec, backend, broadcast, Exclusions(), ahead=ahead, present=sites, history=self.history
        )
        self.machine = running.machine
        total = link.conduct(running)
        self.history = self.history.after(broadcast.digest, total.proof)
        values = {name: torch.from_numpy(value) for name, value in total.values.items()}
        return View(values, self.uploads, spec.layout)

    def request(self, site: str, position: Position, outgoing: Outgoing) -> Packet:
        return self._signer.sign(position, site, outgoing)

    def ask(self, site: str, position: Position, outgoing: Outgoing) -> Body:
        """Send one request to one site alone, and return its answer."""
        packet = self.sites[site].handle(self.request(site, position, outgoing))
        body = decode(packet.envelope)[1].body
        self.received(position, site, body, packet)
        return body

    def showing(self, site: str, start: Outgoing) -> Handler:
        """Return a handler for the site that replaces each sum's broadcast with `start`."""

        def handle(packet: Packet) -> Packet | None:
            message = decode(packet.envelope)[1]
            if isinstance(message.body, Start) and isinstance(start.body, Start):
                shown = Outgoing(replace(start.body, keys=message.body.keys), start.payload)
                packet = self.request(site, message.position, shown)
            return self.handlers[site](packet)

        return handle

    def train(self) -> Tensors:
        """Carry out a whole run with the real coordinator, and return its final model."""
        (self.folder / COORDINATOR).mkdir()
        data = CoordinatorData(None, None, "none")
        coordinator = Coordinator(self.folder, self.plan, self.context, data, Monitor())
        coordinator.run(self.keys[COORDINATOR], MemoryTransport(self.handlers), durable=False)
        return load_checkpoint(self.folder / COORDINATOR / "checkpoint.safetensors")[1]

    def received(self, position: Position, site: str, body: Body | None, packet: Packet) -> None:
        if isinstance(body, Receipt):
            self.uploads[site] = bytes(packet.payload.data)
        if isinstance(body, Refusal):
            self.refusals[body.code.value] = None


@contextmanager
def federation(
    plan: Plan, rows: Mapping[str, Rows[Any]], *, checking: bool = False
) -> Iterator[Federation]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        made = Federation(plan, Path(folder), stack, checking=checking)
        for name, own in rows.items():
            made.seat(name, own)
        yield made


def one_sum(plan: Plan, rows: Mapping[str, Rows], model: Tensors, step: str = "update") -> View:
    with federation(plan, rows) as made:
        return made.secure_sum(model, step)
