import math
import os
import shutil
import signal
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from benchmarks.parties import FORKS, Deployment
from secure_fed import InputError
from secure_fed.clients.budget import Budget, Charge
from secure_fed.clients.policy import Policy
from secure_fed.privacy.account import Account

STORED = Path(__file__).parents[1] / "stored/format-1/identity/budget.sqlite"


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


@pytest.mark.parametrize(
    ("policy", "limit"),
    [
        ({"max_epsilon": 1}, 1e-5),
        ({}, 1e-3),
        ({"max_epsilon": 1, "max_delta": 0.01}, 0.01),
        ({"max_delta": 1e-7}, 1e-7),
    ],
)
def test_a_policy_limits_delta_whether_or_not_it_says_so(table_study, policy, limit):
    def check(delta):
        study = table_study.replace({"privacy.epsilon": 1, "privacy.delta": delta})
        Policy(**policy).check_privacy(study.compiled.plan, "a")

    check(limit)
    for delta in (limit * 1.01, 0.9):
        with pytest.raises(InputError, match=r"does not allow δ.*max_delta"):
            check(delta)


def test_an_approval_buys_no_more_than_it_paid_for(tmp_path):
    budget = Budget(tmp_path / "budget")
    budget.charge(charge(1, 1))
    for dearer in (charge(1, 2), charge(1, 1, delta=1e-3)):
        with pytest.raises(InputError, match="paid for ε = 1, δ = 1e-05"):
            budget.charge(dearer)


@pytest.fixture(params=["written now", "stored"])
def spent(request, tmp_path):
    """The path of a budget that caps `ward` at 8, has spent 3, and has been opened."""
    path = tmp_path / "budget.sqlite"
    if request.param == "stored":
        shutil.copy(STORED, path)
    else:
        Budget(path).set_cap("ward", 8, 1e-4, may_raise=False)
        Budget(path).charge(charge(1, 3, "ward"))
    assert_as_spent(path)
    return path


def assert_as_spent(path):
    assert Budget(path).caps() == {"ward": (8, 1e-4)}
    assert [paid.epsilon for paid in Budget(path).charges()] == [3]


def damaged(whole):
    eight = whole.index(b"ward\x08") + 4  # the cap
    yield from (b"", whole[:100], whole[: len(whole) // 2], whole[:-1], bytes(len(whole)))
    yield whole[:eight] + b"\x50" + whole[eight + 1 :]


@pytest.mark.parametrize("name", ["budget.sqlite", "budget-spare.sqlite"])
def test_a_damaged_budget_stops_and_is_rebuilt_with_nothing_forgotten(spent, name):
    path = spent.with_name(name)
    for content in damaged(path.read_bytes()):
        path.write_bytes(content)
        for _ in range(2):  # the refusal itself resets nothing
            with pytest.raises(InputError, match=f"{name}.*--repair"):
                Budget(spent).charge(charge(2, math.inf, "ward"))
        assert content in [kept.read_bytes() for kept in Budget(spent).repair()]
        assert_as_spent(spent)
    assert Budget(spent).repair() == []


def test_a_budget_that_is_gone_or_older_than_its_spare_stops(spent):
    backup = spent.read_bytes()
    Budget(spent).charge(charge(2, 4, "ward"))
    for lose, cause in [(spent.unlink, "missing"), (partial(spent.write_bytes, backup), "older")]:
        lose()
        with pytest.raises(InputError, match=f"{cause}.*--repair"):
            Budget(spent).caps()
        Budget(spent).repair()
        assert [paid.epsilon for paid in Budget(spent).charges()] == [3, 4]


def test_no_changed_byte_changes_what_a_budget_says(spent):
    whole, before = spent.read_bytes(), (Budget(spent).caps(), Budget(spent).charges())
    refused = 0
    for at in [at for at, byte in enumerate(whole) if byte][::3]:
        spent.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :])
        try:
            assert (Budget(spent).caps(), Budget(spent).charges()) == before
        except InputError:
            refused += 1
    assert refused > 100


def test_a_stored_budget_with_no_spare_yet_is_not_reset_either(tmp_path):
    path = tmp_path / "budget.sqlite"
    for content in list(damaged(STORED.read_bytes()))[:-1]:  # it has no checksum for the last
        path.write_bytes(content)
        for attempt in (Budget(path).caps, Budget(path).repair):
            with pytest.raises(InputError, match=r"budget\.sqlite .*restore it from a backup"):
                attempt()
        assert path.read_bytes() == content


def test_a_crash_between_the_two_files_loses_nothing(spent):
    spare = spent.with_name("budget-spare.sqlite")
    before = spare.read_bytes()
    Budget(spent).charge(charge(2, 4, "ward"))
    for crash in (partial(spare.write_bytes, before), spare.unlink):
        crash()
        assert len(Budget(spent).charges()) == 2
        assert spare.read_bytes() == spent.read_bytes()


def test_a_new_identity_has_no_budget_until_it_is_given_one(command, tmp_path):
    command("identity", "a", "--out", "id")
    assert "Nothing is capped or spent" in command("budget", "--identity", "id")[1]
    shutil.copy(STORED, tmp_path / "id")  # as when a key is replaced
    assert "ward: spent ε = 3" in command("budget", "--identity", "id")[1]
    (tmp_path / "id/budget.sqlite").write_bytes(b"")
    assert command("budget", "--identity", "id", "ward", "--epsilon", "99")[0] == 2
    status, out, _ = command("budget", "--identity", "id", "--repair")
    assert (status, "spent ε = 3, δ = 1e-05; the cap is ε = 8" in out) == (0, True)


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


def test_a_killed_site_accounts_for_all_it_sent_and_its_cap_holds_across_runs(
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
    steps = {entry.round: entry.noise[0].count for entry in uploads}
    assert steps == {1: 1, 2: 2, 3: 3, 4: 4}  # round 2's first try released nothing
    assert "heart: spent ε = 3, δ = 1e-05; the cap is ε = 5" in command(*budget)[1]
    (tmp_path / "a.csv").unlink()  # the refusal comes before the data is read
    status, _, err = command(*deployment.arguments("a"), "--out", "again")
    assert (status, "has spent 3 of its cap of 5" in err) == (2, True)
