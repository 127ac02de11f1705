"""A deployment on loopback, each party the real command in its own process.

Processes are forked from one that has already imported torch, so a restart takes no time.
"""

import json
import math
import multiprocessing
import os
import socket
import sys
import time
from collections import Counter

import tomlkit

from secure_fed import Study
from secure_fed.app.deployment.enrolment import enrol
from secure_fed.ledger.chain import read_chain
from secure_fed.protocols.messages import COORDINATOR
from secure_fed.study.identities import create_identity, load_card

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [
        "torch._dynamo",
        "secure_fed.app.standing.coordinator_jobs",
        "secure_fed.app.standing.services",
        "secure_fed.app.standing.site_jobs",
        "secure_fed.clients.agent",
        "secure_fed.coordinator.service",
        "secure_fed.app.runs",
    ]
)
LENIENT = {"training_without_dp": True, "min_threshold": 3, "backends": ["masked", "ckks"]}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


def _party(arguments, log, hook):
    import torch

    from secure_fed.app import cli

    torch.set_num_threads(1)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    if hook:
        hook()
    sys.argv = ["secure-fed", *map(str, arguments)]
    cli.main()


class Deployment:
    """`study` is a file whose sites have paths. `keys` are written into it, and cards enrolled.

    `hooks[party]` runs in that party's process before its command does. Every site has the
    `policy` given, which by default allows no DP, any threshold and either back end.
    """

    def __init__(self, study, keys=None, policy=LENIENT):
        self._enrol(study, keys)
        self._open(study, policy)

    @classmethod
    def existing(cls, study, policy=LENIENT):
        """One whose study is enrolled already, with each party's folder beside it."""
        deployment = cls.__new__(cls)
        deployment._open(study, policy)
        return deployment

    @staticmethod
    def _enrol(study, keys):
        document = tomlkit.parse(study.read_text())
        for key, value in ({"data.reviewed": True} | (keys or {})).items():
            *parents, last = key.split(".")
            section = document
            for parent in parents:
                section = section.setdefault(parent, tomlkit.table())
            section[last] = value
        document.setdefault("privacy", tomlkit.table()).setdefault("epsilon", math.inf)
        study.write_text(tomlkit.dumps(document))
        parties = [COORDINATOR, *document["sites"]]
        cards = [create_identity(n, study.parent / n / "identity", 30)[1] for n in parties]
        enrol(study, cards, replace=False)

    def _open(self, study, policy):
        self.policy = study.with_name("lenient.toml") if policy else None
        if policy:
            self.policy.write_text(tomlkit.dumps(policy))
        self.study, self.folder, self.loaded = study, study.parent, Study.load(study)
        self.sites = list(self.loaded["sites"])
        self.parties = [COORDINATOR, *self.sites]
        self.cards = {n: self.folder / n / "identity" / f"{n}.card" for n in self.parties}
        self.address = f"127.0.0.1:{free_port()}"
        self.processes, self.hooks, self.restarts = {}, {}, Counter()

    def out(self, party):
        return self.folder / party / "run"

    def arguments(self, party):
        common = [self.study, "--identity", self.folder / party / "identity"]
        common += ["--out", self.out(party)]
        if party == COORDINATOR:
            return ["coordinator", *common, "--listen", self.address, "--resume"]
        data = self.loaded["sites"][party]["path"]
        common += ["--policy", self.policy] if self.policy else []
        return ["site", *common, "--data", data, "--coordinator", self.address]

    def start(self, party, *more):
        approval = [] if party == COORDINATOR else ["--approve", self.loaded.digest]
        arguments = [*self.arguments(party), *approval, "--log", "json", *more]
        log = self.folder / party / "log.txt"
        self.processes[party] = FORKS.Process(
            target=_party, args=(arguments, log, self.hooks.get(party)), daemon=True
        )
        self.processes[party].start()
        return self.processes[party]

    def run(self, seconds=120, tick=lambda: None):
        """Start everyone, and restart whoever is killed, until all have ended. Returns statuses."""
        for party in self.parties:
            if party not in self.processes:
                self.start(party)
        deadline = time.monotonic() + seconds
        try:
            while True:
                statuses = {party: process.exitcode for party, process in self.processes.items()}
                if all(status is not None and status >= 0 for status in statuses.values()):
                    return statuses
                for party, status in statuses.items():
                    if status is not None and status < 0:
                        self.restarts[party] += 1
                        self.start(party)
                if time.monotonic() > deadline:
                    raise TimeoutError(f"{statuses}; see the logs in {self.folder}")
                tick()
                time.sleep(0.02)
        finally:
            self.stop()

    def stop(self):
        for process in self.processes.values():
            process.kill()
            process.join()
        self.processes = {}

    def log(self, party):
        path = self.folder / party / "log.txt"
        lines = path.read_text().splitlines() if path.exists() else []
        return [json.loads(line) for line in lines]

    def await_event(self, party, event, count=1):
        deadline = time.monotonic() + 40
        while sum(line.get("event") == event for line in self.log(party)) < count:
            if time.monotonic() > deadline or not self.processes[party].is_alive():
                raise TimeoutError(f"{party} has not logged {event}: {self.log(party)}")
            time.sleep(0.05)

    def metrics(self):
        return json.loads((self.out(COORDINATOR) / "metrics.json").read_text())

    def entries(self, party):
        name = "coordinator/transcript.sqlite" if party == COORDINATOR else "ledger.sqlite"
        return read_chain(self.out(party) / name, load_card(self.cards[party]).signing_key)[1]

    def faults(self):
        """What is wrong with a finished run. Reading a log verifies its whole chain."""
        found, transcript = [], self.entries(COORDINATOR)
        signed = self.out(COORDINATOR) / "signed-model.safetensors"  # if it adapted afterwards
        model = (signed if signed.exists() else signed.with_name("model.safetensors")).read_bytes()
        # These hold no part of a sum. A site that restarts may exchange the common secret again.
        repeatable = ("Refusal", "ModelSignature", "LedgerHead", "SecretOffer", "SealedSecret")
        for site in self.sites:
            ledger = self.entries(site)
            if {e.sha256 for e in transcript if e.sender == site} - {e.sha256 for e in ledger}:
                found.append(f"{site} sent something that is not in its ledger")
            answers = [(e.position, e.kind) for e in ledger if e.kind not in repeatable]
            if len(answers) != len(set(answers)):
                found.append(f"{site} answered a sum twice")
            if (self.out(site) / "model.safetensors").read_bytes() != model:
                found.append(f"{site} has another model")
        return found
