"""What a forger can do to the folders of a real deployment, with none of its keys or with some."""

import hashlib
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from benchmarks.parties import Deployment
from secure_fed.audit import logs
from secure_fed.audit.conformance import check_ledger
from secure_fed.audit.logs import Log
from secure_fed.audit.verify import audit
from secure_fed.ledger.chain import BrokenChainError
from secure_fed.ledger.entries import Header
from secure_fed.protocols.identity import Identity
from secure_fed.protocols.messages import COORDINATOR, ChainHead, Finish, ModelSignature, Position
from secure_fed.protocols.wire import Outgoing, Payload, RunContext, Signer, decode
from secure_fed.reports.audit import as_text
from secure_fed.study.identities import load_card, load_identity
from secure_fed.upgrade.logs import LogReading
from tests import examples
from tests.forgery import edit, write_log

EARLIER = Path(__file__).parents[1] / "stored/5b35fa4/finished-deployment"
LEDGER, TRANSCRIPT, MODEL = "ledger.sqlite", "coordinator/transcript.sqlite", "model.safetensors"
FINGERPRINT = re.compile(r"(?:[A-Z2-7]{4}-){5}[A-Z2-7]{4}")
END = Position(3, 0)


@pytest.fixture(scope="module")
def deployed(tmp_path_factory):
    """A finished run of four sites, three of which are a quorum. `keys` are its real ones."""
    folder = tmp_path_factory.mktemp("deployed")
    examples.table_study(folder)
    keys = {"rounds": 2, "method": "fedavg", "evaluation.holdout": 0, "aggregation.threshold": 3}
    deployment = Deployment(folder / "study.toml", keys)
    assert set(deployment.run().values()) == {0}
    deployment.keys, deployment.prints = {}, {}
    for party in deployment.parties:
        deployment.keys[party] = load_identity(folder / party / "identity").signing_key
        deployment.prints[party] = load_card(deployment.cards[party]).fingerprint
        shutil.rmtree(folder / party / "identity")  # an audit needs none
    return deployment


@pytest.fixture
def run(deployed, tmp_path):
    run = shutil.copytree(deployed.out(COORDINATOR), tmp_path / "run")
    for site in deployed.sites:
        shutil.copytree(deployed.out(site), run / "sites" / site)
    return run


def ending(context, keys, model, signers):
    """The coordinator's last word to site a, as a ledger keeps it."""

    def signed(party, recipient, outgoing):
        return Signer(context, party, keys[party]).sign(END, recipient, outgoing).envelope

    signature = Outgoing(ModelSignature(hashlib.sha256(model).digest()))
    proof = tuple(decode(signed(site, COORDINATOR, signature))[0] for site in signers)
    return signed(
        COORDINATOR, "a", Outgoing(Finish(ChainHead(0, bytes(32)), proof), Payload(model))
    )


@pytest.fixture
def forge(deployed, tmp_path):
    """Site a's folder anew, with one round fewer and another model, all signed with `keys`."""
    real = Log.read(deployed.out("a") / LEDGER)

    def forged(change=lambda study: None, run=real.header.run, keys=None, signers="abcd"):
        study, out = json.loads(real.header.study), tmp_path / "forged"
        change(study)
        text = json.dumps(study, sort_keys=True, separators=(",", ":"))
        parties = (COORDINATOR, *study["sites"])
        keys = {party: Ed25519PrivateKey.generate() for party in parties} | (keys or {})
        public = {party: key.public_key() for party, key in keys.items()}
        context = RunContext(hashlib.sha256(text.encode()).digest(), run, public)
        finish = ending(context, keys, b"another model", signers).hex()
        entries = [
            replace(entry, run=run, evidence=finish if entry.kind == "LedgerHead" else "")
            for entry in real.entries
            if entry.round != 2
        ]
        out.mkdir(exist_ok=True)
        write_log(out / LEDGER, Header.of("a", context, text), entries, keys["a"])
        (out / MODEL).write_bytes(b"another model")
        return out

    return forged


def without_cards(study):
    for party in (study[COORDINATOR], *study["sites"].values()):
        del party["card"]


def test_a_real_run_verifies_together_and_party_by_party(command, deployed, run, tmp_path):
    status, out, _ = command("audit", run, "--study", deployed.study, "--html", "page.html")
    assert (status, out.startswith("Verified: "), "those of your copy" in out) == (0, True, True)
    for text in (out, (tmp_path / "page.html").read_text()):
        assert FINGERPRINT.findall(text) == list(deployed.prints.values())
    result = audit(run)
    assert result.sites["a"].uploads[0].smallest_cohort == 4
    assert result.model.files == [MODEL, *(f"sites/{site}/{MODEL}" for site in "abcd")]
    assert result.model.signed_by == list("abcd")
    for party in deployed.parties:
        alone = audit(deployed.out(party), study=deployed.loaded)
        assert (alone.problem, alone.simulated, alone.finished) == (None, False, True)
        assert len(alone.model.signed_by) >= 3
        signed = {COORDINATOR, party, *alone.model.signed_by}
        assert alone.fingerprints == {name: deployed.prints[name] for name in signed}


def test_only_the_keys_that_signed_something_are_shown(deployed, forge):
    """It is also the control: with the real keys, the forger's tools make a ledger that passes."""
    result = audit(forge(keys=deployed.keys, signers="abc"), study=deployed.loaded)
    assert (result.problem, result.signed_nothing) == (None, ["d"])
    assert deployed.prints["d"] not in as_text(result)


@pytest.mark.parametrize(
    "forgery",
    [
        {},
        {"run": "simulated-1"},
        {"change": lambda study: study["sites"].update(ghost={"rows": 1})},
        {"change": lambda study: study["sites"].update(ghost={"rows": 1}), "run": "simulated-1"},
        {"change": lambda study: study["sites"]["d"].pop("card")},
        {"change": lambda study: study["sites"]["d"].update(card="")},
        {"change": lambda study: study.pop(COORDINATOR)},
        {"change": without_cards},
        {"keys": {"extra": Ed25519PrivateKey.generate()}},
    ],
)
def test_nothing_in_a_log_switches_off_the_check_of_keys(command, forge, tmp_path, forgery):
    status, out, err = command("audit", forge(**forgery), "--html", "page.html")
    assert (status, out, "keys are not those in its study" in err) == (1, "", True)
    assert not FINGERPRINT.search((tmp_path / "page.html").read_text())


@pytest.mark.parametrize("party", [COORDINATOR, "a", "d"])
def test_one_wrong_key_is_enough(deployed, forge, party):
    keys = {name: key for name, key in deployed.keys.items() if name != party}
    assert "keys are not those" in audit(forge(keys=keys)).problem


def test_a_damaged_card_is_no_card(deployed, forge):
    forged = forge(lambda study: study["sites"]["d"].update(card="x"), "simulated-1")
    assert "card for d is damaged" in audit(forged).problem


def test_a_forged_simulation_passes_only_as_a_simulation(command, deployed, forge, tmp_path):
    shown = deployed.prints["a"]
    forged = forge(without_cards, f"simulated-\n\x1b[2AVerified {shown}")
    status, out, _ = command("audit", forged, "--html", "page.html")
    assert (status, out.startswith("Simulation: "), "\x1b" in out) == (0, True, False)
    for text in (out, (tmp_path / "page.html").read_text()):
        assert "belong to no enrolled party" in text
        assert "Verified" not in text
        assert not set(FINGERPRINT.findall(text)) & set(deployed.prints.values())
    result = audit(forged)
    assert (result.simulated, result.fingerprints) == (True, {})
    assert "coordinator.card" in audit(forged, study=deployed.loaded).problem


def test_a_simulation_of_an_enrolled_study_is_no_deployment(deployed, run, tmp_path):
    examples.run(deployed.loaded, simulated := tmp_path / "simulated")
    for folder in (simulated, simulated / "sites/a"):
        result = audit(folder)
        assert (result.ok, result.simulated, result.fingerprints) == (True, True, {})
        assert not set(result.throwaway_keys.values()) & set(deployed.prints.values())
        assert "calls itself a simulation" in audit(folder, study=deployed.loaded).problem
    shutil.copytree(simulated / "sites/a", run / "sites/a", dirs_exist_ok=True)
    assert "another run's" in audit(run).problem
    assert "keys are not those" in audit(run / "sites/a").problem


def test_a_real_run_cannot_be_disowned_by_its_name(deployed, forge):
    result = audit(forge(run="simulated-1", keys=deployed.keys))
    assert (result.simulated, result.fingerprints) == (False, deployed.prints)


def test_a_forgers_own_cards_show_and_fail_against_the_reviewers_study(command, deployed, forge):
    made = {party: Identity.generate(party, 1) for party in deployed.parties}

    def enrol(study):
        for party, section in {COORDINATOR: study[COORDINATOR], **study["sites"]}.items():
            section["card"] = made[party].card.pin

    forged = forge(enrol, keys={party: own.signing_key for party, own in made.items()})
    status, out, _ = command("audit", forged)
    assert (status, "compare the fingerprints" in out) == (0, True)
    assert FINGERPRINT.findall(out) == [own.card.fingerprint for own in made.values()]
    status, _, err = command("audit", forged, "--study", deployed.study)
    assert (status, "coordinator.card, sites.a.card" in err) == (1, True)


def test_settings_that_the_parties_rewrote_fail_against_the_reviewers(command, deployed, forge):
    forged = forge(lambda study: study["training"].update(momentum=0.5), keys=deployed.keys)
    status, _, err = command("audit", forged, "--study", deployed.study)
    assert (status, "they differ in training.momentum" in err) == (1, True)
    assert (
        command("audit", forged, "--study", deployed.study, "--set", "training.momentum=0.5")[0]
        == 0
    )
    for wrong in (["--set", "rounds=1"], ["--study", "nowhere.toml"]):
        assert command("audit", forged, *wrong)[0] == 2


def test_one_site_cannot_sign_for_another_by_renaming_columns(deployed, run):
    log = Log.read(path := run / "sites/a" / LEDGER)
    # The run's name is the forger's to choose, so the column that is called owner can say b.
    write_log(path, replace(log.header, run="b"), [], deployed.keys["b"])
    edit(path, "ALTER TABLE header RENAME owner TO x; ALTER TABLE header RENAME run TO owner")
    assert "not signed by the log's owner" in audit(path.parent).problem


def test_a_view_is_not_run(run):
    renamed = "ALTER TABLE entries RENAME TO kept; CREATE VIEW entries AS SELECT * FROM kept"
    edit(run / TRANSCRIPT, renamed)
    assert "it has a view" in audit(run).problem


@pytest.mark.parametrize("folder", [".", "sites/a", "sites/d"])
@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda path: path.write_bytes(b"swapped"), "is not the model"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "is not the model"),
        (lambda path: path.write_bytes(b""), "is not the model"),
        (Path.unlink, "is missing"),
        (lambda path: (path.unlink(), path.mkdir()), "is missing"),
    ],
)
def test_a_joint_audit_checks_every_model_file(run, folder, harm, message):
    harm(run / folder / MODEL)
    assert f"{run / folder / MODEL} {message}" in audit(run).problem


def swap(run):
    for old, new in ("ax", "ba", "xb"):
        (run / "sites" / old).rename(run / "sites" / new)


def copy(source, target):
    return lambda run: shutil.copytree(run / source, run / target, dirs_exist_ok=True)


def edit_the_settings(run):
    text = (run / "sites/b/run.json").read_text()
    (run / "sites/b/run.json").write_text(text.replace('"threshold": 3', '"threshold": 4'))


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (swap, "another party's"),
        (copy("sites/a", "sites/b"), "another party's"),
        (copy("sites/a", "sites/e"), "not the folder of a site"),
        (copy("sites/a", "."), "a site's ledger and a run's folders"),
        (lambda run: shutil.copy(run / "sites/a" / LEDGER, run / TRANSCRIPT), "another party's"),
        (copy(EARLIER / "run/sites/a", "sites/a"), "another run's"),
        (lambda run: shutil.rmtree(run / COORDINATOR), "is missing"),
        (lambda run: (run / TRANSCRIPT).unlink(), "is missing"),
        (lambda run: (run / "sites/c" / LEDGER).unlink(), "is missing"),
        (edit_the_settings, "does not hold the study"),
    ],
)
def test_folders_that_are_swapped_doubled_mixed_or_lost(command, run, harm, message):
    harm(run)
    status, out, err = command("audit", run)
    assert (status, out, len(err.splitlines()), message in err) == (1, "", 1, True)


def test_a_transcript_is_no_ledger(run, tmp_path):
    shutil.copy(run / TRANSCRIPT, tmp_path / LEDGER)
    assert "another party's" in audit(tmp_path).problem


def cut(path, round_):
    edit(path, f"DELETE FROM entries WHERE round >= {round_}")


@pytest.mark.parametrize("round_", [1, 2, 3])
def test_a_finished_run_cannot_be_cut_back_to_an_unfinished_one(run, round_):
    """The forger takes away, one by one, all else that shows how far the run went."""
    cut(run / TRANSCRIPT, round_)
    for name in ("metrics.json", MODEL, "sites", "coordinator/checkpoint.safetensors"):
        assert "cut off" in audit(run).problem, name
        (run / name).rename(run.parent / Path(name).name)
    assert "cut off" in audit(run).problem
    cut((site := run.parent / "sites/a") / LEDGER, round_)
    assert "cut off" in audit(site).problem
    (site / MODEL).unlink()
    assert "cut off" in audit(site).problem
    edit(site / LEDGER, "DELETE FROM state")
    assert "cut off" in audit(site).problem


def test_a_site_cannot_rewrite_its_own_ledger_unseen(deployed, run):
    log = Log.read(run / "sites/a" / LEDGER)
    write_log(log.path, log.header, [e for e in log.entries if e.round != 2], deployed.keys["a"])
    assert audit(log.path.parent).ok
    assert "is missing or cut off" in audit(run).problem


@pytest.mark.parametrize("signers", ["", "a", "ab", "aab", ["a", "b", COORDINATOR]], ids=str)
def test_a_ledgers_model_needs_a_quorum(deployed, forge, signers):
    assert "no quorum" in audit(forge(keys=deployed.keys, signers=signers)).problem


def test_a_transcripts_model_needs_a_quorum(deployed, run):
    shutil.rmtree(run / "sites")
    log, key = Log.read(run / TRANSCRIPT), deployed.keys[COORDINATOR]
    (run / MODEL).write_bytes(b"another model")
    other = hashlib.sha256(b"another model").hexdigest()
    entries = [replace(e, sha256=other) if e.kind == "End" else e for e in log.entries]
    older = [e for e in entries if e.kind not in ("Proposal", "ModelSignature")]
    for forged in (entries, older):
        write_log(log.path, log.header, forged, key)
        assert "no quorum" in audit(run).problem


def test_a_site_cannot_hold_a_second_model_even_with_all_the_keys(deployed, run):
    log = Log.read(run / "sites/a" / LEDGER)
    finish = ending(log.context, deployed.keys, b"another model", "abc")
    entries = [*log.entries[:-1], replace(log.entries[-1], evidence=finish.hex())]
    write_log(log.path, log.header, entries, deployed.keys["a"])
    (log.path.parent / MODEL).write_bytes(b"another model")
    assert "a second final model" in audit(run).problem


def stripped(run, deployed):
    """The coordinator swaps the model, and drops all that a transcript of wire version 1 lacked."""
    shutil.rmtree(run / "sites")
    log, other = Log.read(run / TRANSCRIPT), hashlib.sha256(b"another model").hexdigest()
    (run / MODEL).write_bytes(b"another model")
    entries = [
        replace(entry, evidence="", sha256=other if entry.kind == "End" else entry.sha256)
        for entry in log.entries
        if entry.kind not in ("Proposal", "ModelSignature", "LedgerHead")
    ]
    return log, entries


def test_a_transcript_that_is_stripped_of_its_signatures_fails(deployed, run, monkeypatch):
    log, entries = stripped(run, deployed)
    write_log(log.path, log.header, entries, deployed.keys[COORDINATOR])
    for study in (None, deployed.loaded):
        assert "no quorum" in audit(run, study=study).problem

    def by_its_entries(agreed, entries, context):
        needed = any(entry.kind == "ModelSignature" for entry in entries)
        return LogReading(entries, context, needs_quorum=needed)

    # The control: where a log's own entries say which checks it gets, the forgery passes.
    monkeypatch.setattr(logs, "read_log", by_its_entries)
    assert audit(run, study=deployed.loaded).verdict[0] == "Verified"


def test_a_transcript_that_poses_as_an_earlier_release_is_not_verified(deployed, run):
    log, entries = stripped(run, deployed)
    (run / COORDINATOR / "run.json").unlink()
    study = log.plan.settings | {"format": 1}
    text = json.dumps(study, sort_keys=True, separators=(",", ":"))
    header = replace(log.header, study=text, study_digest=hashlib.sha256(text.encode()).hexdigest())
    write_log(log.path, header, entries, deployed.keys[COORDINATOR])
    result = audit(run)
    assert (result.verdict[0], result.signed_nothing) == ("Partly checked", list("abcd"))
    assert "could have replaced it" in as_text(result)
    assert "they differ in format" in audit(run, study=deployed.loaded).problem


def test_steps_that_the_parties_rewrote_fail_against_the_reviewers(deployed, forge):
    forged = forge(
        lambda study: study["plan"]["steps"][0]["sums"][0].update(bound=9), keys=deployed.keys
    )
    assert "they differ in plan.steps" in audit(forged, study=deployed.loaded).problem


@pytest.mark.parametrize("kind", ["Shares", "Reveal"])
def test_a_ledger_holds_no_message_of_another_form_of_sum(table_study, tmp_path, kind):
    examples.run(table_study, tmp_path / "run", {"rounds": 1, "method": "fedavg"})
    log = Log.read(tmp_path / "run/sites/a" / LEDGER)
    stray = replace(log.entries[1], kind=kind, fields="[]")
    with pytest.raises(BrokenChainError, match="a kind of message that the plan does not have"):
        check_ledger(replace(log, entries=[stray]))
