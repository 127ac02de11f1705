"""Whole runs, with each party the real command in its own process."""

import os
import resource
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from benchmarks.parties import Deployment
from benchmarks.studies import DATA, heart_study
from secure_fed.clients.gate import Gate
from secure_fed.clients.run_store import RunStore
from secure_fed.coordinator.runner import Coordinator
from secure_fed.coordinator.transcript import Transcript
from secure_fed.protocols.messages import (
    COORDINATOR,
    LedgerHead,
    Phase,
    Position,
    Receipt,
)
from secure_fed.protocols.transitions import PHASE_OF
from secure_fed.transport.link import Link
from tests import examples
from tests.simulation.recording import metrics_of


def die_once(folder, point):
    if not (folder / f"died at {point}").exists():
        (folder / f"died at {point}").touch()
        os.kill(os.getpid(), signal.SIGKILL)


def kill_site_at_each_phase(folder):
    """With the answer in the ledger and not yet on the wire. Round 1's sums have fresh keys."""
    send, phases = (
        Gate.send,
        dict(zip([(1, 0), (1, 1), (3, 1), (4, 1), (5, 0)], Phase, strict=True)),
    )

    def fatal(self, position, outgoing, *more, **options):
        packet = send(self, position, outgoing, *more, **options)
        due = phases.get((position.round, position.step))
        if due and PHASE_OF.get(type(outgoing.body)) is due:
            die_once(folder, due)
        if isinstance(outgoing.body, LedgerHead):
            die_once(folder, "farewell")
        return packet

    Gate.send = fatal


def kill_coordinator_at_each_step(folder):
    """In round n, in the middle of the nth sum; and after each stage of round 5, unsaved."""
    received, run_stage = Transcript.received, Coordinator._run_stage

    def fatal_receipt(self, position, site, body, packet):
        if isinstance(body, LedgerHead):
            die_once(folder, "farewell")
        received(self, position, site, body, packet)
        if isinstance(body, Receipt) and position.step == position.round - 1:
            die_once(folder, f"sum {position.step}")

    def fatal_stage(self, stage, *more):
        run_stage(self, stage, *more)
        if self._progress.round == 5:
            die_once(folder, stage.__name__)

    Transcript.received, Coordinator._run_stage = fatal_receipt, fatal_stage


def deploy(folder, **keys):
    examples.table_study(folder)
    return Deployment(
        folder / "study.toml",
        {"deployment.reconnect_seconds": 8, "aggregation.threshold": 3} | keys,
    )


@pytest.mark.parametrize("backend", ["masked", pytest.param("ckks", marks=pytest.mark.slow)])
def test_a_site_killed_at_each_phase(tmp_path, backend):
    deployment = deploy(tmp_path, rounds=6, **{"aggregation.backend": backend})
    deployment.hooks["b"] = partial(kill_site_at_each_phase, tmp_path)
    assert set(deployment.run().values()) == {0}
    assert (deployment.restarts, deployment.faults()) == ({"b": 6}, [])
    steps = [step for step in deployment.metrics()["steps"] if step["is_sum"]]
    assert [dropout["phase"] for step in steps for dropout in step["dropouts"]] == list(Phase)
    assert [step["survivors"] for step in steps] == [3, 3, 4, 4, 4, 3] + [4] * 6


def restart_between_sums(folder):
    """The coordinator's hook: before round 2 it has site b killed, and waits until it is back."""
    start = Link.start

    def delayed(self, spec, *more):
        before = self._transport.processes()["b"]
        if spec.position == Position(2, 0):
            (folder / "kill").touch()
            while self._transport.processes().get("b") in (None, before):
                time.sleep(0.05)
        return start(self, spec, *more)

    Link.start = delayed


@pytest.mark.parametrize("threshold", [3, 4])
def test_a_restart_between_two_sums_costs_neither(tmp_path, threshold):
    keys = {"method": "fedavg", "rounds": 3, "aggregation.threshold": threshold}
    deployment = deploy(tmp_path, **keys, **{"deployment.reconnect_seconds": 60})
    deployment.hooks[COORDINATOR] = partial(restart_between_sums, tmp_path)

    def tick():
        if (tmp_path / "kill").exists():
            (tmp_path / "kill").unlink()
            deployment.processes["b"].kill()

    assert set(deployment.run(120, tick).values()) == {0}
    assert (deployment.restarts, deployment.faults()) == ({"b": 1}, [])
    assert {step["survivors"] for step in deployment.metrics()["steps"] if step["is_sum"]} == {4}
    keyed = [entry.round for entry in deployment.entries("a") if entry.kind in ("Keys", "PairKey")]
    assert keyed == [1, 2]


@pytest.mark.parametrize(("method", "kills"), [("copa", 10), ("gala", 13)])
@pytest.mark.slow
def test_the_coordinator_killed_at_each_step(tmp_path, method, kills):
    deployment = deploy(tmp_path, method=method, rounds=6, **{"evaluation.holdout": 0.2})
    deployment.hooks[COORDINATOR] = partial(kill_coordinator_at_each_step, tmp_path)
    assert set(deployment.run().values()) == {0}
    assert deployment.faults() == []
    assert deployment.restarts[COORDINATOR] == kills
    assert deployment.metrics()["auc"] > 0.8


def fill_disk():
    """For the ledger alone, which the system then refuses to grow."""
    save, limits = RunStore.save, resource.getrlimit(resource.RLIMIT_FSIZE)

    def cramped(self, entry=None):
        room = 1000 if self.ledger.head.entries >= 4 else limits[0]
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            save(self, entry)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    RunStore.save = cramped


def test_a_full_disk_stops_a_site_before_it_sends_anything_unrecorded(tmp_path):
    deployment = deploy(tmp_path, rounds=5, **{"deployment.reconnect_seconds": 1})
    deployment.hooks["b"] = fill_disk
    assert deployment.run() == dict.fromkeys(deployment.parties, 0) | {"b": 2}
    assert "ledger.sqlite" in deployment.log("b")[-1]["message"]
    heard = [entry.sha256 for entry in deployment.entries(COORDINATOR) if entry.sender == "b"]
    assert heard == [entry.sha256 for entry in deployment.entries("b")] != []
    # With room again, it can still fetch the model.
    deployment.hooks = {}
    deployment.start("b")
    deployment.start(COORDINATOR).join(30)
    deployment.processes["b"].join(30)
    deployment.stop()
    assert deployment.faults() == []


def test_a_second_run_needs_a_second_approval(tmp_path):
    deployment = deploy(tmp_path, rounds=1)
    assert set(deployment.run().values()) == {0}
    try:
        deployment.start(COORDINATOR, "--out", tmp_path / "again")
        (site := deployment.start("a")).join(30)
        assert site.exitcode == 2
        assert "a second run" in deployment.log("a")[-1]["message"]
        # Approved again it joins, but from one folder only.
        deployment.start("a", "--out", tmp_path / "approved again")
        deployment.await_event("a", "connected", count=2)
        deployment.processes["a"].kill()
        (site := deployment.start("a", "--out", tmp_path / "a third")).join(30)
        assert "has already joined run" in deployment.log("a")[-1]["message"]
    finally:
        deployment.stop()


@pytest.mark.skipif(not (DATA / "heart").is_dir(), reason=f"no heart data in {DATA}")
@pytest.mark.slow
def test_the_heart_hospitals_train_over_sockets_as_well_as_in_simulation(tmp_path):
    examples.run(heart_study(tmp_path, "hungarian"), tmp_path / "simulated")
    deployment = Deployment(tmp_path / "study.toml")
    assert set(deployment.run().values()) == {0}
    assert deployment.faults() == []
    simulated = metrics_of(tmp_path / "simulated")["auc"]
    assert deployment.metrics()["auc"] == pytest.approx(simulated, abs=0.02)
    assert {"listening", "connected", "step", "round"} <= {
        e["event"] for e in deployment.log(COORDINATOR)
    }


@pytest.mark.slow
def test_the_example_script(tmp_path):
    script = Path(__file__).parents[2] / "examples/deployment/local.sh"
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(
        [script, tmp_path / "out"], env=os.environ | {"PATH": path}, check=True, timeout=300
    )
    assert len(list(tmp_path.glob("out/*/run/model.safetensors"))) == 5
    assert len(list(tmp_path.glob("out/*/run/report.html"))) == 5
