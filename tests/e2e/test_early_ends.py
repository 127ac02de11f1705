"""A run that cannot go on ends at its last model, and every party's state says what happened."""

import os
import resource
import signal
from functools import partial

import pytest

from benchmarks.parties import Deployment
from secure_fed import load_model
from secure_fed.app.deployment.leaving import withdraw_site
from secure_fed.app.status.reading import read_status
from secure_fed.audit.verify import audit
from secure_fed.clients.site import Site
from secure_fed.protocols.messages import COORDINATOR
from tests import examples


def signal_itself(round_, number):
    """A hook: the site gets the signal as it begins that round."""
    compute = Site._compute

    def fatal(self, planned, *more):
        if planned.spec.position.round == round_:
            Site._compute = compute
            os.kill(os.getpid(), number)
        return compute(self, planned, *more)

    Site._compute = fatal


def deploy(folder, sites, **keys):
    examples.table_study(folder, sites)
    keys = {"method": "fedavg", "rounds": 3, "deployment.reconnect_seconds": 1} | keys
    return Deployment(folder / "study.toml", keys)


def run_without_a(deployment, round_, then):
    """Site a dies in that round, and stays away. Returns the others' exit statuses."""
    deployment.hooks["a"] = partial(signal_itself, round_, signal.SIGKILL)
    try:
        for party in deployment.parties:
            deployment.start(party)
        deployment.processes.pop("a").join(60)
        then()
        for process in deployment.processes.values():
            process.join(60)
        return {party: process.exitcode for party, process in deployment.processes.items()}
    finally:
        deployment.stop()


def withdraw_a(deployment):
    withdraw_site(deployment.out("a"), deployment.folder / "a/identity", None, None, None)


@pytest.mark.parametrize(("sites", "verdict"), [(3, "Partly checked"), (4, "Verified")])
def test_after_a_withdrawal_the_others_get_the_last_model(tmp_path, sites, verdict):
    deployment = deploy(tmp_path, sites)
    statuses = run_without_a(deployment, 3, partial(withdraw_a, deployment))
    assert set(statuses.values()) == {2}
    said = "in round 3 of 3, at the step update, since a withdrew"
    for party in statuses:
        out, status = deployment.out(party), read_status(deployment.out(party))
        assert (status.state, "unsigned" in status.trouble) == ("ended early", sites == 3)
        for text in (status.trouble, *(path.read_text() for path in out.glob("*.html"))):
            assert said in text
        assert audit(out).verdict[0] == f"{verdict}, ended early"
    assert len({(deployment.out(p) / "model.safetensors").read_bytes() for p in statuses}) == 1
    assert deployment.metrics()["signed"] == (sites == 4)
    assert deployment.metrics()["auc"] > 0.7
    assert (deployment.out("b") / "report.html").exists()
    load_model(deployment.out("b"))


def test_a_site_that_never_comes_back_ends_the_run(tmp_path):
    deployment = deploy(tmp_path, 3, **{"deployment.join_seconds": 6})
    assert set(run_without_a(deployment, 2, lambda: None).values()) == {2}
    status = read_status(deployment.out("b"))
    assert (status.state, "since a did not come back" in status.trouble) == ("ended early", True)


@pytest.mark.parametrize(("method", "round_"), [("fedavg", 1), ("glm", 2)])
def test_a_run_that_ends_before_it_has_a_result_has_failed(tmp_path, command, method, round_):
    deployment = deploy(tmp_path, 3, method=method)
    statuses = run_without_a(deployment, round_, partial(withdraw_a, deployment))
    assert set(statuses.values()) == {2}
    assert {read_status(deployment.out(party)).state for party in statuses} == {"failed"}
    status, _, err = command("predict", deployment.out("b"), "a.csv", "--out", "p.csv")
    assert (status, "holds no model" in err) == (2, True)


def test_a_fit_that_fails_has_failed_for_every_party(tmp_path, command):
    deployment = deploy(tmp_path, 3, method="glm", rounds=2)
    assert set(deployment.run().values()) == {2}
    for party in deployment.parties:
        metrics = command("status", deployment.out(party), "--prometheus")[1]
        assert 'secure_fed_state{state="failed"} 1' in metrics


def fill_the_disk():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))


def test_sigterm_stops_a_site_and_one_that_cannot_write_stays_away(tmp_path):
    deployment = deploy(tmp_path, 3)
    deployment.hooks["a"] = partial(signal_itself, 2, signal.SIGTERM)
    try:
        for party in deployment.parties:
            deployment.start(party)
        deployment.processes["a"].join(60)
        assert deployment.processes["a"].exitcode == 130
        deployment.hooks["a"] = fill_the_disk
        deployment.start("a").join(60)
        assert "free space" in deployment.log("a")[-1]["message"]
        assert sum(line.get("event") == "connected" for line in deployment.log("a")) == 1
        deployment.hooks = {}
        deployment.start("a")
        assert set(deployment.run().values()) == {0}
    finally:
        deployment.stop()
    status = read_status(deployment.out(COORDINATOR))
    assert (status.sums_failed, status.attempts_repeated, deployment.faults()) == (0, 1, [])
    assert audit(deployment.out("a")).verdict[0] == "Verified"
