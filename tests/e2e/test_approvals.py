"""One charge buys one run, from one folder; and a damaged identity never starts afresh."""

import os
import shutil
import signal
from functools import partial

import pytest

from benchmarks.parties import Deployment
from secure_fed import InputError
from secure_fed.clients.agent import charge_for
from secure_fed.clients.approval import Approval
from secure_fed.clients.budget import Budget
from secure_fed.clients.run_store import RunStore
from secure_fed.ledger.entries import Entry
from secure_fed.protocols.wire import Packet, Payload, RunContext
from secure_fed.study.binding import Binding
from secure_fed.study.identities import load_identity
from secure_fed.transport.rpc.dialer import Dialer
from secure_fed.transport.rpc.frames import Welcome

RUN, OTHER = "1" * 32, "2" * 32


class Approved:
    """Site a, with a capped budget, and a run under DP that is approved and charged."""

    def __init__(self, folder):
        keys = {"privacy.epsilon": 3.0, "rounds": 3, "deployment.join_seconds": 0.2}
        self.deployment = Deployment(folder / "study.toml", keys)
        self.settings = self.deployment.loaded.compiled.plan
        self.home, self.out = folder / "a/identity", self.deployment.out("a")
        self.key = load_identity(self.home).signing_key
        budget = Budget(self.home / "budget.sqlite")
        budget.set_cap("heart", 4, 1e-4, may_raise=False)
        approval = Binding.new("a", None, self.settings)
        approval.write(self.out / "run.json")
        budget.charge(charge_for(self.settings, "a", "heart", self.out, approval.nonce))

    def copy(self, name="copy"):
        return shutil.copytree(self.out, self.out.with_name(name))

    def check(self, folder):
        return Approval(folder, self.home, self.key)

    def join(self, folder):
        """Returns a function that answers once, as a site in `folder` would."""
        approval = self.check(folder)
        approval.spend_on(RUN)
        return lambda: approval.note_answer(self.write_ledger(folder))

    def write_ledger(self, folder):
        context = RunContext(self.settings.digest, RUN, {"a": self.key.public_key()})
        store = RunStore(folder, self.settings, context, "a", self.key, durable=False)
        store.save(Entry("", RUN, 1, 0, "a", "", "Refusal", "[]", "", 0, os.urandom(8).hex()))
        store.close()
        return store.ledger.head


@pytest.fixture
def site(table_study, tmp_path):
    return Approved(tmp_path)


@pytest.mark.parametrize("lost", [None, "budget.sqlite", "budget-spare.sqlite"])
def test_a_copy_made_before_the_run_buys_no_second_run(site, lost):
    copy = site.copy()
    site.join(site.out)
    if lost:
        (site.home / lost).unlink()
        Budget(site.home / "budget.sqlite").repair()
    with pytest.raises(InputError, match=f"was spent on run {RUN}"):
        site.check(copy).spend_on(OTHER)


@pytest.mark.parametrize("answers", [0, 2])
def test_a_copy_or_backup_that_lacks_an_answer_cannot_go_on(site, answers):
    for _ in range(answers):
        site.join(site.out)()
    backup = site.copy()
    site.join(site.out)()
    with pytest.raises(InputError, match="missing answers"):
        site.join(backup)
    moved = site.out.rename(site.out.with_name("moved"))
    with pytest.raises(InputError, match="missing answers"):
        site.join(backup.rename(site.out))
    site.join(moved)()


def test_of_two_equal_copies_only_the_first_to_answer_goes_on(site):
    site.join(site.out)()
    original, copy = site.join(site.out), site.join(site.copy())
    copy()
    with pytest.raises(InputError, match="missing answers"):
        original()
    with pytest.raises(InputError, match="missing answers"):  # though its ledger is as long
        site.check(site.out)
    copy()


def test_a_site_killed_between_any_two_writes_goes_on(site):
    unbound = (site.out / "run.json").read_bytes()
    site.join(site.out)
    (site.out / "run.json").write_bytes(unbound)
    site.join(site.out)()
    site.write_ledger(site.out)
    site.join(site.out)()
    assert len(Budget(site.home / "budget.sqlite").charges()) == 1


@pytest.mark.parametrize(
    "file",
    [
        "a/identity/budget.sqlite",
        "a/identity/private-key.json",
        "a/run/run.json",
        "policy.toml",
    ],
)
def test_each_command_names_a_damaged_file_and_the_way_back(command, site, tmp_path, file):
    site.join(site.out)()
    (tmp_path / "policy.toml").write_text("max_epsilon = 3.0")
    options = [*site.deployment.arguments("a")[1:], "--dataset", "heart", "--policy", "policy.toml"]
    path = tmp_path / file
    whole, mode = path.read_bytes(), path.stat().st_mode
    for content in (b"", whole[: len(whole) // 2], b'{"format": 1}', None):
        path.unlink() if content is None else path.write_bytes(content)
        status, _, err = command("site", *options)
        said = [(status, err.splitlines())]
        status, out, _ = command("doctor", *options)
        said.append((status, [line for line in out.splitlines() if path.name in line][:1]))
        if "identity" in file:
            status, _, err = command("budget", "--identity", site.home)
            said.append((status, err.splitlines()))
        for status, (line,) in said:
            assert (status, path.name in line) == (2, True)
            assert any(way in line for way in ("; restore", "or restore", "; fix", "; give"))
        assert (path.read_bytes() if path.exists() else None) == content
    path.write_bytes(whole)
    path.chmod(mode)
    assert "nothing answers at" in command("site", *options)[2]  # so it dialled


def test_a_budget_lost_with_its_spare_is_missed(command, site, tmp_path):
    site.join(site.out)()
    for path in site.home.glob("budget*"):
        path.unlink()
    assert "budget.sqlite is missing" in command("budget", "--identity", site.home)[2]
    Budget(tmp_path / "budget.sqlite").set_cap("heart", 4, 1e-4, may_raise=False)
    shutil.copy(tmp_path / "budget.sqlite", site.home)  # a backup from before the charge
    with pytest.raises(InputError, match=f"has no record of run {RUN}"):
        site.check(site.out)


def test_a_running_site_sends_nothing_once_its_copy_has_answered(command, site, monkeypatch):
    sent, junk = [], Packet(Payload(), b"junk")

    def serve(_dialer, join, *_):
        handle = join(Welcome(RUN, "1"))
        sent.append(handle(junk))
        site.join(site.copy())()
        sent.append(handle(junk))

    monkeypatch.setattr(Dialer, "serve", serve)
    status, _, err = command(*site.deployment.arguments("a"), "--dataset", "heart")
    assert (status, len(sent), "is missing answers" in err) == (2, 1, True)


def copy_in_mid_run_and_die(out):
    advance = Approval.note_answer

    def copying(self, head):
        advance(self, head)
        if not out.with_name("copy").exists():
            shutil.copytree(out, out.with_name("copy"))
            os.kill(os.getpid(), signal.SIGKILL)

    Approval.note_answer = copying


@pytest.mark.slow
def test_a_real_site_goes_on_after_a_kill_and_its_copy_does_not(command, table_study, tmp_path):
    deployment = Deployment(tmp_path / "study.toml", {"rounds": 2, "method": "fedavg"})
    deployment.hooks["a"] = partial(copy_in_mid_run_and_die, deployment.out("a"))
    assert set(deployment.run().values()) == {0}
    assert (deployment.restarts, deployment.faults()) == ({"a": 1}, [])
    options = [*deployment.arguments("a")[1:], "--out", tmp_path / "a/copy"]
    status, _, err = command("site", *options)
    assert (status, "copy/ledger.sqlite is missing answers" in err) == (2, True)
    assert "copy/ledger.sqlite is missing answers" in command("doctor", *options)[1]
