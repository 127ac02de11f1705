"""Stop a party before and after each durable write and each message, one point at a time."""

from collections import Counter
from contextlib import ExitStack, closing, contextmanager
from itertools import product
from types import SimpleNamespace

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from secure_fed import storage
from secure_fed.clients.gate import Gate
from secure_fed.clients.run_store import LEDGER_FILE, RunStore, check_store
from secure_fed.clients.site import Site
from secure_fed.coordinator.dataset import CoordinatorData
from secure_fed.coordinator.monitor import Monitor
from secure_fed.coordinator.progress import read_progress
from secure_fed.coordinator.runner import Coordinator
from secure_fed.ledger.chain import read_tail
from secure_fed.ledger.database import Database
from secure_fed.privacy import randomness
from secure_fed.privacy.account import account_for
from secure_fed.protocols.messages import COORDINATOR, Receipt
from secure_fed.protocols.wire import RunContext
from secure_fed.runtime.assembly import site_half
from secure_fed.transport.base import MemoryTransport
from tests.clients.hostile import plan_of, rows_of
from tests.slow import slow_except

SITES = "abc"
STUDIES = {
    # The cost grows with the square of the sums, so this one holds out too few rows for scores.
    "copa": ("copa", {"rounds": 2, "copa": {"confidence": 0.5}, "privacy": {"min_cell": 200}}),
    "held-out rows": ("fedavg", {"rounds": 1}),
    "glm": ("glm", {"privacy": {"min_cell": 1}, "evaluation": {}}),
    "dp": ("fedsgd", {"rounds": 2, "privacy": {"epsilon": 8}}),
    "shared noise": ("fedsgd", {"rounds": 1, "privacy": {"epsilon": 8, "noise": "shared"}}),
    "ckks": ("fedavg", {"rounds": 1, "aggregation": {"backend": "ckks"}, "evaluation": {}}),
}


class Crash(BaseException):
    pass


class Run(MemoryTransport):
    """All parties in one process. The one that crashes is made anew from its folder alone."""

    def __init__(self, plan, folder, crash_at=None):
        super().__init__({site: self.link_to(site) for site in SITES})
        self.plan, self.folder, self.crash_at = plan, folder, crash_at
        self.keys = {name: Ed25519PrivateKey.generate() for name in (COORDINATOR, *SITES)}
        public = {name: key.public_key() for name, key in self.keys.items()}
        self.context = RunContext(plan.digest, "run", public)
        self.points, self.starts, self.running = Counter(), Counter(), COORDINATOR
        self.sites, self.stacks, self.trips = {}, {site: ExitStack() for site in SITES}, 0

    def point(self):
        self.points[self.running] += 1
        if (self.running, self.points[self.running]) == self.crash_at:
            raise Crash

    def start_site(self, name):
        self.stacks[name].close()
        folder, key, plan = self.folder / name, self.keys[name], self.plan
        check_store(folder, key, joined=False)
        store = RunStore(folder, plan, self.context, name, key, durable=False)
        self.stacks[name].enter_context(closing(store))
        account, rows = account_for(plan, name, store.progress.spent), rows_of(name, plan, 40)
        method = site_half(plan, name, (rows, rows), account, plan.seed)
        gate, model = Gate(store, key, account=account), folder / "model.safetensors"
        self.starts[name] += 1
        return Site(store, gate, method.contribute, lambda data: storage.write_bytes(model, data))

    def link_to(self, name):
        def handle(packet):
            self.point()
            self.running, answer = name, None
            try:
                self.sites[name] = self.sites.get(name) or self.start_site(name)
                self.point()
                unsent = self.sites[name].handle(packet)
                self.point()
                answer = unsent
            except Crash:
                self.sites[name] = self.start_site(name)
                if name != "c":  # it is back within the phase, and is sent the request again
                    answer = self.sites[name].handle(packet)
            self.running = COORDINATOR
            self.point()
            return answer

        return handle

    def processes(self):
        return {site: f"process {max(1, self.starts[site])}" for site in SITES}

    def exchange(self, *arguments):
        self.trips += 1
        return super().exchange(*arguments)

    def finish(self):
        replacing, transaction = storage.replacing, Database.transaction

        @contextmanager
        def watched(write):
            self.point()
            with write as given:
                yield given
            self.point()

        data = CoordinatorData(rows_of("t").x if self.plan.target else None, None, "none")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(storage, "_flush", lambda path: None)
            patch.setattr(storage, "replacing", lambda *more: watched(replacing(*more)))
            # A process that is killed commits nothing on its way out.
            patch.setattr(Database, "transaction", lambda db, **_: watched(transaction(db)))
            served = ()
            for _ in range(3):  # as a service manager, or an operator with --resume, would
                try:
                    coordinator = Coordinator(self.folder, self.plan, self.context, data, Monitor())
                    served = coordinator.run(self.keys[COORDINATOR], self, durable=False)
                except Crash:
                    continue
                if len(served) == len(SITES):
                    break
        for stack in self.stacks.values():
            stack.close()
        assert served == list(SITES)
        return self

    def outcome(self):
        """The steps that were done, the model that every party holds, and each site's noise."""
        progress = read_progress(self.folder / COORDINATOR / "checkpoint.safetensors")
        steps = [(step.round, step.name, step.survivors, step.failure) for step in progress.steps]
        (model,) = {path.read_bytes() for path in self.folder.rglob("model.safetensors")}
        ledgers = (read_tail(self.folder / site / LEDGER_FILE) for site in SITES)
        noise = [[entry.noise for entry in own if entry.is_a(Receipt)][-1] for own in ledgers]
        return steps, None if self.plan.private else model, noise


@pytest.mark.parametrize(
    ("study", "party"), slow_except(product(STUDIES, (COORDINATOR, *SITES)), ("copa", "b"))
)
def test_a_crash_at_any_point_loses_nothing(tmp_path, monkeypatch, study, party):
    variant, keys = STUDIES[study]
    plan = plan_of(variant, SITES, **keys)
    if not plan.private:  # an analysis blurs its sums with secret noise
        monkeypatch.setattr(randomness, "os", SimpleNamespace(urandom=lambda n: b"\x5a" * n))
    unbroken = Run(plan, tmp_path / "unbroken").finish()
    expected = unbroken.outcome()
    assert not any(failure for *_, failure in expected[0])
    assert unbroken.points[party] > 20
    for point in range(1, unbroken.points[party] + 1):
        run = Run(plan, tmp_path / str(point), (party, point)).finish()
        assert run.points[party] >= point
        assert run.outcome() == expected, point
        if study != "ckks":  # the trip that was lost, and at most two more
            assert run.trips <= unbroken.trips + 3, point
