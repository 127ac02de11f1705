"""A standing consortium on loopback, for the tests and for `benchmarks.consortium`.

Each party is the real command in a process of its own. With `share_imports`, all of them and their
jobs are forked from one server, so that the slow imports are made once and not for each party.
"""

import json
import os
import random
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing import forkserver
from pathlib import Path

import psutil
import tomlkit

from benchmarks.parties import FORKS
from secure_fed.app import cli
from secure_fed.app.standing import founding
from secure_fed.app.standing.analyst import Analyst
from secure_fed.clients.budget import Budget
from secure_fed.clients.identity_store import BUDGET_FILE
from secure_fed.clients.node.inbox import Inbox
from secure_fed.clients.node.keys import read_node_keys
from secure_fed.consortium.studies import propose
from secure_fed.protocols.messages import COORDINATOR
from secure_fed.study.identities import create_identity
from secure_fed.study.study import Study

SITES = ("north", "south", "east")
ROWS = 300
DATA = {
    "kind": "table",
    "label": "ill",
    "classes": ["no", "yes"],
    "reviewed": True,
    "columns": {"age": {"range": [18, 100]}, "smoker": {"categories": ["no", "yes"]}},
}
RULE = {"name": "small studies", "datasets": ["heart"], "max_epsilon": 2}


def write_patients(path, seed):
    draw, lines = random.Random(seed), ["age,smoker,ill"]
    for _ in range(ROWS):
        age, smokes = draw.randint(30, 80), draw.random() < 0.4
        is_ill = (age - 58) / 12 + smokes + draw.gauss(0, 1.5) > 0
        lines.append(f"{age},{'yes' if smokes else 'no'},{'yes' if is_ill else 'no'}")
    path.write_text("\n".join(lines))


def study_of(keys=None, sites=SITES, dataset="heart"):
    named = {site: {"rows": ROWS, "data": dataset} for site in sites}
    document = {"method": "statistics", "sites": named, "data": DATA, "privacy": {"epsilon": 1}}
    return Study(document).replace(keys or {})


def until(condition, seconds=600):
    """Return the condition's first true value. The limit only keeps a failure from hanging."""
    limit = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < limit, "it did not happen in time"
        time.sleep(0.1)
    return found


def _run_forked(server_address, arguments, log_file):
    forkserver._forkserver._forkserver_address = server_address
    forkserver._forkserver.ensure_running = lambda: None
    os.dup2(os.open(log_file, os.O_WRONLY | os.O_APPEND), 2)
    sys.argv = ["secure-fed", *arguments]
    cli.main()


class LocalConsortium:
    """Writes every party's folder. Nothing runs until `start`."""

    def __init__(self, folder, sites=SITES, *, share_imports=True, cap=100, **node_keys):
        self.folder, self.sites, self._share_imports = Path(folder), sites, share_imports
        self.processes, self._started, self._inboxes = {}, [], {}
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.address = f"127.0.0.1:{free.getsockname()[1]}"
        cards = [self.make_identity(name) for name in (COORDINATOR, *sites)]
        founding.found(
            self.folder / "c.toml", "Test consortium", cards, [self.make_identity("analyst")]
        )
        for party in (COORDINATOR, "analyst", *sites):
            (self.folder / party / "consortium.toml").write_text(
                (self.folder / "c.toml").read_text()
            )
        self.configure(COORDINATOR, listen=self.address, console="127.0.0.1:0")
        for site in sites:
            self.set_up_site(site, cap, **node_keys)

    def make_identity(self, name, folder="identity"):
        return create_identity(name, self.folder / name / folder, 30)[1]

    def set_up_site(self, site, cap=100, **node_keys):
        """It has a capped data set, `heart`, and one for exact analyses, `registry`."""
        for name in ("heart", "registry"):
            write_patients(self.folder / site / f"{name}.csv", site + name)
        Budget(self.folder / site / "identity" / BUDGET_FILE).set_cap(
            "heart", cap, 1e-2, may_raise=True
        )
        datasets = {"heart": {"path": "heart.csv"}, "registry": {"path": "registry.csv"}}
        datasets["registry"]["capped"] = False
        own = {"coordinator": self.address, "console": "127.0.0.1:0", "datasets": datasets}
        self.configure(site, **own | {"rules": [RULE]} | node_keys)

    def file_of(self, party):
        return self.folder / party / ("serve.toml" if party == COORDINATOR else "node.toml")

    def configure(self, party, **keys):
        file = self.file_of(party)
        before = tomlkit.parse(file.read_text()).unwrap() if file.exists() else {}
        file.write_text(tomlkit.dumps(before | keys))
        self._inboxes.pop(party, None)

    def start(self, *parties, options=()):
        for party in parties or (COORDINATOR, *self.sites):
            command = "serve" if party == COORDINATOR else "node"
            arguments = [command, str(self.file_of(party)), "--log", "json", *options]
            (log_file := self.folder / party / "log.txt").touch()
            if self._share_imports:
                forkserver.ensure_running()
                given = forkserver._forkserver._forkserver_address, arguments, log_file
                (process := FORKS.Process(target=_run_forked, args=given)).start()
            else:
                with log_file.open("a") as log:
                    process = subprocess.Popen(
                        [sys.executable, "-m", "secure_fed", *arguments], stderr=log
                    )
            self._started.append(process)
            self.processes[party] = psutil.Process(process.pid)
        return self

    def kill(self, *parties):
        for party in parties or list(self.processes):
            with suppress(psutil.NoSuchProcess):
                (process := self.processes.pop(party)).kill()
                process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes.values():
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        for process in psutil.wait_procs(self.processes.values(), 30)[1]:
            process.kill()

    def events(self, party, event, proposal=None):
        text = (self.folder / party / "log.txt").read_text()
        assert "Traceback" not in text, text
        lines = [json.loads(line) for line in text.splitlines() if line.endswith("}")]
        return [
            line
            for line in lines
            if line.get("event") == event and proposal in (None, line.get("proposal"))
        ]

    def analyst(self, name="analyst", identity="identity"):
        until(lambda: self.events(COORDINATOR, "listening"))
        home = self.folder / name
        return Analyst(home / identity, home / "consortium.toml", self.address, None)

    def submit(self, keys=None, sites=None, dataset="heart", *, again=False):
        analyst, study = self.analyst(), study_of(keys, sites or self.sites, dataset)
        return analyst.submit(propose(study, analyst.consortium, None, again=again), 1)

    def inbox(self, site):
        if site not in self._inboxes:
            self._inboxes[site] = Inbox(read_node_keys(self.file_of(site)))
        return self._inboxes[site]

    def reach(self, site, proposal, *states):
        """Wait until a proposal is in one of these states at a site, or is closed there."""

        def item():
            found = self.inbox(site).store.get(proposal)
            return found if found and (found.state in states or not found.is_open) else None

        found = until(item)
        assert found.state in states, f"{site}: {found.state}: {found.note}"
        return found

    def approve(self, proposal, *sites):
        for site in sites or self.sites:
            self.reach(site, proposal, "waiting")
            self.inbox(site).approve(proposal, "officer")

    def finish(self, proposal, *sites):
        for site in sites or self.sites:
            self.reach(site, proposal, "finished")

    def run_of(self, party, proposal):
        return self.folder / party / "state/studies" / proposal[:12] / "run"

    def joint_folder(self, proposal, sites=None):
        """Return a folder for `audit`, with the coordinator's logs and every site's."""
        joint = self.folder / "audits" / proposal
        shutil.copytree(self.run_of(COORDINATOR, proposal), joint)
        for site in sites or self.sites:
            (joint / "sites" / site).mkdir(parents=True)
            for name in ("ledger.sqlite", "run.json", "model.safetensors"):
                content = (self.run_of(site, proposal) / name).read_bytes()
                (joint / "sites" / site / name).write_bytes(content)
        return joint
