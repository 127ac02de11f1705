"""A standing consortium of real processes, through hangs, limits, kills and changes of members."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from benchmarks.consortium import soak
from benchmarks.standing import SITES, LocalConsortium, until, write_patients
from secure_fed.app.standing.founding import change_for
from secure_fed.audit.verify import audit
from secure_fed.errors import InputError, LinkError
from secure_fed.protocols.messages import COORDINATOR
from secure_fed.study.live import read_live
from tests.browser import launched
from tests.e2e.test_consoles import Visitor

pytestmark = pytest.mark.slow

LONG = {"method": "fedsgd", "rounds": 3000, "purpose": "Train a model for many rounds."}
EXACT = {"privacy.epsilon": float("inf")}


def hung_run(group, site):
    group.approve(proposal := group.submit(LONG))
    until(lambda: read_live(group.run_of(site, proposal)).round > 2)
    os.kill(group.events(site, "running", proposal)[-1]["pid"], signal.SIGSTOP)
    return proposal


def test_an_officer_declines_withdraws_and_consents_in_the_browser(tmp_path):
    with launched() as browser, LocalConsortium(tmp_path, cap=8).start() as group:
        north = Visitor(browser, group, "north", "desktop")
        north.log_in()
        group.approve(first := group.submit(EXACT | {"purpose": "Describe all."}, None, "registry"))
        group.finish(first)
        keys = {"purpose": "Describe some.", "data.columns.smoker.categories": ["no"]}
        second = group.submit(EXACT | keys, None, "registry")
        north.sees("Data does not fit", "flagged")
        north.presses("Describe some")
        north.sees("This nearly repeats an exact analysis", "repeat")
        north.presses("Decline", navigates=False)
        north.page.keyboard.press("Tab")
        north.page.keyboard.type("Too close to the first")
        north.presses("Decline")
        with pytest.raises(InputError, match="north declined it"):
            group.analyst().follow(second, None)

        hung = hung_run(group, "north")
        group.finish(group.submit())  # by the rule, while the other run hangs
        north.presses("Runs")
        north.sees("of at most 3000", "going")
        north.presses("Train a model")
        north.presses("Withdraw", navigates=False)
        north.sees("Sums opened", "running")
        north.presses("Withdraw for good")
        assert group.reach("north", hung, "withdrawn").decided_by == "officer (console)"
        assert "north" in group.reach("south", hung, "incomplete").note
        north.presses("What left")
        north.sees("Refusals among them", "withdrawn")

        centre = group.analyst(COORDINATOR)
        card = group.make_identity("west")
        centre.submit(change_for(centre.consortium, card, None, is_analyst=False, replace=False), 1)
        north.presses("Inbox")
        north.sees("Add the site west", "closed")
        north.presses("Add the site west")
        north.sees("Confirm this fingerprint", "change")
        north.presses("Approve")
        north.presses("officer")
        north.sees("Change your password", "account")
        north.page.goto(f"{north.url}proposals/none")
        north.sees("There is no such page", "error")


def test_a_run_over_a_sites_limit_is_stopped_and_the_others_are_told(tmp_path):
    with LocalConsortium(tmp_path) as group:
        group.configure("east", limits={"hours": 10 / 3600})
        group.start().approve(proposal := group.submit(LONG))
        assert "limit of time" in group.reach("east", proposal, "failed").note
        group.reach("north", proposal, "incomplete", "closed")
        proposal = group.submit(LONG | {"privacy.epsilon": 2})
        group.reach("east", proposal, "waiting")
        group.kill("east")
        group.approve(proposal, "east")
        group.configure("east", limits={"memory_gb": 0.01})
        assert "limits.memory_gb" in group.start("east").reach("east", proposal, "failed").note
        group.reach("north", proposal, "incomplete", "closed")


def test_a_new_site_and_new_keys_take_effect_by_consent(tmp_path):
    def amend(card, consenting, *, replace):
        centre = group.analyst(COORDINATOR)
        change = change_for(centre.consortium, card, None, is_analyst=False, replace=replace)
        group.approve(proposal := centre.submit(change, 1), *consenting)
        group.finish(proposal, *consenting)

    def renew(party):
        home = tmp_path / party
        group.kill(party)
        for file in home.glob("identity/budget*"):
            shutil.copy(file, home / "new")
        (home / "identity").rename(home / "old")
        (home / "new").rename(home / "identity")
        group.configure(party)

    pinned = tmp_path / COORDINATOR / "consortium.toml"
    with LocalConsortium(tmp_path).start() as group:
        amend(group.make_identity("west"), SITES, replace=False)
        shutil.copy(pinned, tmp_path / "west")
        group.set_up_site("west")
        group.start("west")
        amend(group.make_identity("east", "new"), ("north", "south", "west"), replace=True)
        renew("east")
        shutil.copy(pinned, tmp_path / "east")
        group.start("east", options=["--enrol-anew"])
        until(lambda: len(group.events("east", "connected")) > 1)
        group.sites = (*SITES, "west")
        group.analyst()  # it catches up with both changes
        amend(group.make_identity(COORDINATOR, "new"), group.sites, replace=True)
        renew(COORDINATOR)
        group.start(COORDINATOR)
        until(lambda: len(group.events(COORDINATOR, "listening")) == 2)
        with pytest.raises(LinkError, match="the consortium pins"):
            group.analyst()
        shutil.copy(pinned, tmp_path / "analyst")
        group.approve(proposal := group.submit())
        group.finish(proposal)
        assert audit(group.joint_folder(proposal)).verdict[0] == "Verified"


def test_a_study_uses_the_coordinators_target_and_an_earlier_model(tmp_path):
    with LocalConsortium(tmp_path) as group:
        write_patients(tmp_path / COORDINATOR / "clinic.csv", 0)
        held = {"clinic": {"path": "clinic.csv"}, "ward": {"path": "clinic.csv", "private": True}}
        group.configure(COORDINATOR, datasets=held)
        keys = {"method": "copa", "rounds": 2, "target.data": "clinic", "target.path": "own.csv"}
        group.start()
        for more, why in (
            ({"target.data": "../identity"}, "malformed"),
            ({"target.data": "other"}, "no such data set"),
            ({"target.data": "ward"}, "ward is private"),
            ({"target.share": True, "target.rows": 400}, "may not be sent"),
        ):
            with pytest.raises(InputError, match=why):
                group.submit(keys | more)
        group.approve(first := group.submit(keys))
        group.analyst().follow(first, tmp_path / "first")
        group.finish(group.submit(keys | {"model.start_from": str(tmp_path / "first")}))


def test_studies_survive_random_kills(tmp_path):
    figures = soak(tmp_path, 6, 3)
    assert (figures["studies that finished and verified"], bool(figures["kills"])) == (9, True)


def test_the_example_stays_up_with_a_third_study_and_then_stops_all_that_it_started(tmp_path):
    script = Path(__file__).parents[2] / "examples/consortium/local.sh"
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with psutil.Popen(
        [script, tmp_path / "out", "--stay"],
        env=os.environ | {"PATH": path},
        stdout=subprocess.PIPE,
        text=True,
    ) as example:
        said = ""
        while "Ctrl-C" not in said and (line := example.stdout.readline()):
            said += line
        family = example.children(recursive=True)
        supervisors = [p for p in example.children() if {"node", "serve"} & set(p.cmdline())]
        mapped = [part.path for process in supervisors for part in process.memory_maps()]
        example.terminate()
    assert (example.returncode, said.count("Verified"), said.count("password: ")) == (130, 2, 4)
    assert "approved by the rule small studies" in said
    assert (len(supervisors), [file for file in mapped if "torch" in file]) == (4, [])
    assert [p for p in family if p.is_running() and p.status() != psutil.STATUS_ZOMBIE] == []
