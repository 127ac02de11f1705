"""What a site's people have before, during and after a run."""

import json
import re
import shutil
import sqlite3
import time
import urllib.request
from contextlib import closing
from functools import partial

import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.parties import Deployment
from secure_fed.app.status.reading import read_status
from secure_fed.audit.verify import audit
from secure_fed.clients.site import Site
from secure_fed.protocols.messages import COORDINATOR
from tests import examples
from tests.forgery import edit
from tests.transport.network import wait_until

HOSTILE = '<script>alert("x")</script>\x1b[2J'


def stall_in_round_2(folder):
    """As a site that trains for long does."""
    compute = Site._compute

    def slow(self, planned, *more):
        while planned.spec.position.round == 2 and not (folder / "go on").exists():
            time.sleep(0.02)
        return compute(self, planned, *more)

    Site._compute = slow


def deploy(folder, **keys):
    examples.table_study(folder)
    deployment = Deployment(
        folder / "study.toml",
        {"rounds": 3, "evaluation.holdout": 0.3, "aggregation.threshold": 3} | keys,
    )
    deployment.hooks["b"] = partial(stall_in_round_2, folder)
    return deployment


def start_until_b_stalls(deployment):
    for party in deployment.parties:
        deployment.start(party, *["--metrics", "0"] * (party == COORDINATOR))
    deployment.await_event(COORDINATOR, "listening")

    def is_stalled():
        now = read_status(deployment.out(COORDINATOR))
        return (now.round, now.awaited) == (2, ["b"]) and read_status(
            deployment.out("b")
        ).round == 2

    wait_until(is_stalled)


def samples(text):
    families = text_string_to_metric_families(text)
    return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    """A run under DP, from which b withdraws in round 2. `seen` has what was found on the way."""
    from secure_fed.app.deployment.leaving import withdraw_site

    folder, seen = tmp_path_factory.mktemp("story"), {}
    keys = {"method": "fedsgd", "privacy.epsilon": 8, "privacy.noise": "shared", "purpose": HOSTILE}
    deployment = deploy(folder, **keys)
    (folder / "policy.toml").write_text("shared_noise = true\nmin_threshold = 3")
    arguments = deployment.arguments
    deployment.arguments = lambda p: (
        arguments(p) + ["--policy", folder / "policy.toml"] * (p != COORDINATOR)
    )
    try:
        start_until_b_stalls(deployment)
        wait_until(lambda: read_status(deployment.out("a")).awaited == [COORDINATOR])
        seen |= {party: read_status(deployment.out(party)) for party in deployment.parties}
        port = next(e["port"] for e in deployment.log(COORDINATOR) if e.get("event") == "metrics")
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{port}/metrics") as answer:
            seen["scrape"] = samples(answer.read().decode())
        shutil.copytree(deployment.out("b"), folder / "copy of b")
        withdraw_site(deployment.out("b"), folder / "b/identity", "our own reason", None, None)
        assert set(deployment.run().values()) == {0}
    finally:
        deployment.stop()
    return deployment, seen


def test_status_shows_who_is_connected_and_awaited(story):
    _, seen = story
    coordinator, waiting, working = seen[COORDINATOR], seen["a"], seen["b"]
    assert {(s.state, s.round, s.step) for s in (coordinator, waiting, working)} == {
        ("running", 2, "gradient")
    }
    assert (coordinator.connected, coordinator.awaited) == (list("abcd"), ["b"])
    assert (working.connected, working.awaited) == ([COORDINATOR], [])
    assert coordinator.seconds_left > 0
    assert 0 < working.epsilon_spent < waiting.epsilon_spent < waiting.epsilon == 8
    assert working.epsilon_spent == pytest.approx(coordinator.epsilon_spent, rel=0.01)
    assert working.epsilon_if_all_collude > 1.2 * working.epsilon_spent


def test_prometheus_gets_the_same_figures(story):
    _, seen = story
    scrape = seen["scrape"]
    assert scrape["secure_fed_round",] == 2
    assert scrape["secure_fed_awaited", "b"] == scrape["secure_fed_state", "running"] == 1
    assert scrape["secure_fed_epsilon_spent",] == pytest.approx(seen[COORDINATOR].epsilon_spent)


def test_status_after_the_run_changes_no_file(story, command):
    deployment, _ = story

    def files():
        return {p: p.stat().st_mtime_ns for p in deployment.folder.rglob("*")}

    before, found = files(), {}
    for party in deployment.parties:
        assert command("status", deployment.out(party))[0] == 0
        found[party] = json.loads(command("status", deployment.out(party), "--json")[1])
    assert files() == before
    assert [each["state"] for each in found.values()] == [
        "finished",
        "finished",
        "withdrawn",
        *["finished"] * 2,
    ]
    assert {(d["site"], d["cause"]) for d in found[COORDINATOR]["dropouts"]} == {("b", "withdrawn")}
    assert {(d["site"], d["cause"]) for d in found["a"]["dropouts"]} == {("b", "unknown")}
    assert found["a"]["epsilon_spent"] == pytest.approx(
        audit(deployment.out("a")).sites["a"].epsilon
    )
    scrape = samples(command("status", deployment.out(COORDINATOR), "--prometheus")[1])
    assert scrape["secure_fed_dropouts_total", "withdrawn", "b"] == 3


def cut_ledger(folder):
    with closing(sqlite3.connect(folder / "ledger.sqlite")) as db, db:
        db.execute("DELETE FROM entries WHERE seq > 2")


@pytest.mark.parametrize(
    ("party", "damage", "message"),
    [
        ("a", lambda f: (f / "run.json").unlink(), "holds no run"),
        ("a", lambda f: (f / "run.json").write_text("[]"), "run.json is damaged"),
        ("a", lambda f: (f / "ledger.sqlite").write_text("x" * 999), "ledger.sqlite is damaged"),
        ("a", lambda f: (f / "ledger.sqlite").unlink(), "ledger.sqlite is missing or"),
        ("a", cut_ledger, "is cut short"),
        ("a", lambda f: edit(f / "ledger.sqlite", "DELETE FROM state"), "lost the site's state"),
        (
            "a",
            lambda f: (f / "status.json").write_text('{"format": 1, "round": ""}'),
            "status.json",
        ),
        (COORDINATOR, lambda f: (f / "coordinator/checkpoint.safetensors").unlink(), "is missing"),
        (COORDINATOR, shutil.rmtree, "is no folder"),
    ],
)
def test_status_names_what_is_wrong_with_a_folder(story, command, tmp_path, party, damage, message):
    damage(shutil.copytree(story[0].out(party), tmp_path / "copy"))
    status, out, err = command("status", "copy")
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert message in err


def test_a_withdrawal_is_on_both_records_and_is_final(story, command, tmp_path):
    deployment, _ = story
    notice = deployment.entries("b")[-1]
    assert "withdrawn" in notice.fields
    assert notice.sha256 in [entry.sha256 for entry in deployment.entries(COORDINATOR)]
    assert not any(
        b"our own reason" in p.read_bytes() for p in deployment.out(COORDINATOR).rglob("*.*")
    )
    joint = shutil.copytree(deployment.out(COORDINATOR), tmp_path / "joint")
    for site in deployment.sites:
        shutil.copytree(deployment.out(site), joint / "sites" / site)
    for folder in (joint, deployment.out("b")):
        assert any(note.startswith("b withdrew at") for note in audit(folder).notes)
    assert "withdrew from the run" in command(*deployment.arguments("b"))[2]
    copy = "--out", deployment.folder / "copy of b"
    assert "is missing answers" in command(*deployment.arguments("b"), *copy)[2]
    home = deployment.folder / "a/identity"
    assert (
        "nothing to withdraw from"
        in command("withdraw", deployment.out("a"), "--identity", home)[2]
    )
    assert "is b's run" in command("withdraw", deployment.out("b"), "--identity", home)[2]


def test_a_site_has_its_own_report_and_a_card_without_its_scores(story):
    deployment, _ = story
    report = deployment.out("a") / "report.html"
    page, card = report.read_text(), report.with_name("model-card.html").read_text()
    for words in ("Trained alone", "What left this site", "charged ε = 8", "other sites collude"):
        assert words in page
    assert report.stat().st_mode & 0o077 == 0
    assert "AUC" in page
    assert "AUC" not in card
    assert "&lt;script&gt;" in card
    assert "AUC" in (deployment.out(COORDINATOR) / "model-card.html").read_text()
    assert deployment.entries("a")[-1].kind == "LedgerHead"


def test_a_site_is_shown_what_the_signed_page_says(story, command, tmp_path):
    deployment, _ = story
    assert command("plan", deployment.study, "--html", "plan.html")[0] == 0
    assert "add --force" in command("plan", deployment.study, "--html", "plan.html")[2]
    page = (tmp_path / "plan.html").read_text()
    shown = command(*deployment.arguments("a"), "--out", "new")[1]
    assert "<script" not in page
    assert "\x1b" not in shown
    prints = re.findall(r"(?:[A-Z2-7]{4}-){5}[A-Z2-7]{4}", page)
    assert len(prints) == 5
    headings = set(re.findall("<h2>(.*)</h2>", page)) - {"Approval"}
    for words in (*prints, *headings, deployment.loaded.digest, "ε if all other sites collude"):
        assert words in page
        assert words in shown


def test_a_stopped_site_withdraws_late_and_too_few_are_left(tmp_path, command):
    deployment = deploy(
        tmp_path, method="fedavg", **{"aggregation.threshold": 4, "deployment.reconnect_seconds": 1}
    )
    leave = "withdraw", deployment.out("b"), "--identity", tmp_path / "b/identity"
    try:
        start_until_b_stalls(deployment)
        deployment.stop()
        assert {read_status(deployment.out(party)).state for party in deployment.parties} == {
            "stopped"
        }
        status, _, err = command(*leave)
        assert (status, "has not been told" in err) == (2, True)
        assert "has not been told" in read_status(deployment.out("b")).trouble
        coordinator = deployment.start(COORDINATOR)
        deployment.await_event(COORDINATOR, "listening", count=2)
        assert command(*leave)[0] == command(*leave)[0] == 0
        coordinator.join(60)
    finally:
        deployment.stop()
    assert coordinator.exitcode == 2
    assert "since b withdrew" in deployment.log(COORDINATOR)[-1]["message"]
    assert read_status(deployment.out(COORDINATOR)).state == "ended early"
    assert sum(entry.is_withdrawal for entry in deployment.entries("b")) == 1


def test_a_file_is_checked_before_any_key_exists(table_study, command, tmp_path):
    before = set(tmp_path.iterdir())
    status, out, _ = command("doctor", "study.toml", "--data", "a.csv")
    assert (status, "80 rows fit the study" in out) == (0, True)
    assert "this draft has no privacy.epsilon" in out
    assert set(tmp_path.iterdir()) == before
    examples.write_csv(tmp_path / "ours.csv", [row[1:] for row in examples.table_rows(0)])
    status, out, _ = command("doctor", "study.toml", "--data", "ours.csv")
    assert (status, "has no column 'age'" in out) == (2, True)
    assert "no site 'z'" in command("doctor", "study.toml", "--data", "a.csv", "--site", "z")[2]
    assert "--data" in command("doctor", "study.toml")[2]
