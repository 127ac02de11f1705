import json
import math
import os
import signal
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import pytest

from benchmarks.parties import FORKS, Deployment
from clients.budget import Budget, Charge
from secure_fed import InputError
from secure_fed.privacy.account import Account


def charge(approval, epsilon, dataset="heart", delta=1e-5):
    return Charge(str(approval), dataset, epsilon, delta, "digest", "folder")


def test_runs_add_up_to_the_cap_and_no_further(tmp_path):
    budget = Budget(tmp_path / "budget")
    budget.set_cap("heart", 0.3, 1e-4, may_raise=False)
    for approval in (1, 2, 2, 2):  # a restart is not a new run
        budget.charge(charge(approval, 0.1))
    for refused, cause in [
        (charge(3, 0.11), "has spent 0.2 of its cap of 0.3"),
        (charge(3, 0.1, delta=9e-5), "needs δ"),
        (charge(3, math.inf), "no DP"),
        (charge(3, 0.1, "Heart"), "none for the data set Heart"),
        (charge(2, 0.1, "other"), "the same --dataset"),
    ]:
        with pytest.raises(InputError, match=cause):
            budget.charge(refused)
    budget.charge(charge(3, 0.1))
    assert len(Budget(tmp_path / "budget").charges()) == 3
    with pytest.raises(InputError, match="--force"):
        budget.set_cap("heart", 9, 1e-4, may_raise=False)


def try_to_charge(path, approval):
    try:
        Budget(path).charge(charge(approval, 1.0))
    except InputError:
        return False
    return True


def test_processes_at_once_cannot_overspend(tmp_path):
    Budget(tmp_path / "budget").set_cap("heart", 20, 1e-2, may_raise=False)
    with ProcessPoolExecutor(4, FORKS) as pool:
        assert sum(pool.map(partial(try_to_charge, tmp_path / "budget"), range(60))) == 20


def die_after_spending(folder):
    spend = Account.spend

    def fatal(self, name, round_):
        release = spend(self, name, round_)
        if (name, round_) == ("train", 2) and not (folder / "died").exists():
            (folder / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return release

    Account.spend = fatal


def test_a_killed_site_never_spends_less_and_its_cap_holds_across_runs(
    command, table_study, tmp_path
):
    deployment = Deployment(tmp_path / "study.toml", {"rounds": 4, "privacy.epsilon": 3.0})
    budget, arguments = ["budget", "--identity", tmp_path / "a/identity"], deployment.arguments
    assert command(*budget, "heart", "--epsilon", "5")[0] == 0
    deployment.arguments = lambda party: arguments(party) + ["--dataset", "heart"] * (party == "a")
    deployment.hooks["a"] = partial(die_after_spending, tmp_path)
    assert set(deployment.run().values()) == {0}
    assert (deployment.restarts, deployment.faults()) == ({"a": 1}, [])

    uploads = [entry for entry in deployment.entries("a") if entry.kind == "Receipt"]
    steps = {entry.round: json.loads(entry.dp_mechanism)[0]["count"] for entry in uploads}
    assert steps == {1: 1, 3: 3, 4: 4}  # round 2 was paid for, never sent, and never redone
    assert "heart: spent ε = 3, δ = 1e-05; the cap is ε = 5" in command(*budget)[1]
    (tmp_path / "a.csv").unlink()  # the refusal comes before the data is read
    status, _, err = command(*deployment.arguments("a"), "--out", "again")
    assert (status, "has spent 3 of its cap of 5" in err) == (2, True)
