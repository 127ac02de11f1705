"""A node whose jobs run in the test's own process, with the test as its coordinator."""

import time
from types import SimpleNamespace

import pytest

from benchmarks.standing import SITES, LocalConsortium, study_of
from secure_fed.app import logs
from secure_fed.app.standing import site_jobs
from secure_fed.clients.node.arrivals import take_news
from secure_fed.clients.node.link import NodeLink
from secure_fed.clients.node.rules import Rules
from secure_fed.clients.node.supervisor import NodeSupervisor
from secure_fed.consortium import processes
from secure_fed.consortium.calls import News, Offer, Update
from secure_fed.consortium.proposals import Decision, ProposalBody, Sealed
from secure_fed.consortium.studies import propose
from secure_fed.study.identities import load_identity
from secure_fed.transport.rpc.route import Address, Route


class Bench:
    """North's node. A run is only begun, and stays running until a test gives it an ending."""

    def __init__(self, folder):
        self.group = LocalConsortium(folder, cap=5)
        self.started, self.endings = [], {}
        self.reopen()

    def reopen(self, **node_keys):
        self.group.configure("north", **node_keys)
        self.inbox = self.group.inbox("north")
        self.link = NodeLink(self.inbox, Route(Address.parse(self.group.address)))  # never started
        alive = SimpleNamespace(is_alive=lambda: True)
        link = SimpleNamespace(thread=alive, refresh=lambda: None, is_up=True)
        self.supervisor = NodeSupervisor(self.inbox, Rules(self.inbox), link, self, as_json=False)

    def start(self, kind, job, log_file, limits):
        self.started.append((kind, job.id))
        if kind in ("review", "check_data"):
            self.endings[job.id] = processes._result_of(lambda: getattr(site_jobs, kind)(job))
        return SimpleNamespace(
            poll=lambda: self.endings.pop(job.id, None), stop=lambda: None, seconds=0, pid=0
        )

    def settle(self):
        self.supervisor._chores_at = 0
        for _ in range(4):
            self.supervisor.tick()

    def identity(self, party):
        return load_identity(self.group.folder / party / "identity")

    def proposed(self, keys=None, dataset="heart", *, again=False):
        return propose(study_of(keys, SITES, dataset), self.inbox.consortium, None, again=again)

    def signed(self, study=None, change=None, author="analyst", signer=None, days=1):
        body = ProposalBody(author, round(time.time() + days * 86_400), study, change)
        return Sealed.by(signer or self.identity(author), body)

    def tell(self, **news):
        take_news(self.inbox, News(self.inbox.consortium.digest, **news))
        self.settle()

    def offer(self, sealed, id_=None):
        self.tell(offer=Offer(id_ or sealed.id, sealed))
        return self.item(id_ or sealed.id)

    def study(self, keys=None, dataset="heart", **options):
        return self.offer(self.signed(self.proposed(keys, dataset, **options)))

    def item(self, id_):
        return self.inbox.store.get(id_)

    def approvals(self, id_, sites=SITES):
        return [Sealed.by(self.identity(site), Decision(id_, site, "approved")) for site in sites]

    def begin(self, id_, approvals=None):
        given = self.approvals(id_) if approvals is None else approvals
        self.tell(updates={id_: Update("running", {}, given)})
        return self.item(id_)


@pytest.fixture
def bench(tmp_path):
    yield Bench(tmp_path)
    logs.configure()  # a job sets a service's log format
