import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import fields

import pytest

from benchmarks.parties import Deployment
from protocols.chain import ChainLog, Entry, Header
from protocols.messages import COORDINATOR
from secure_fed.app.review.audit import audit
from secure_fed.app.review.plan import make_plan
from tests import examples
from tests.simulation.recording import Recording, entries_of, metrics_of

LEDGER, TRANSCRIPT = "sites/b/ledger.sqlite", "coordinator/transcript.sqlite"
CASES = [*({"method": method} for method in examples.METHODS), {"target.share": True}]


@pytest.mark.parametrize("backend", ["masked", "ckks", "plain"])
@pytest.mark.parametrize("keys", CASES, ids=str)
def test_the_wire_is_the_ledgers_and_the_plan_predicts_every_field(
    table_study, tmp_path, keys, backend
):
    lost = [{"site": "b", "round": 2, "step": "update"}]
    keys = keys | {
        "aggregation.backend": backend,
        "evaluation.holdout": 0.2,
        "simulation.dropouts": lost,
    }
    study, out = table_study.replace(keys), tmp_path / "run"
    examples.run(study, out, tap=(tap := Recording()))
    plan, ledger = make_plan(study._settings), entries_of(out / "sites/a/ledger.sqlite", "a")
    wire = [packet.digest().hex() for site, packet in tap.received if site == "a"]
    assert [entry.sha256 for entry in ledger] == wire
    uploaded = {
        (field["name"], tuple(field["shape"]), entry.protection)
        for entry in ledger
        if entry.kind == "Receipt"
        for field in json.loads(entry.fields)
    }
    assert uploaded == {
        (f["name"], tuple(f["shape"]), f["protection"]) for f in plan["site_fields"]
    }
    shapes = {field["name"]: field["shape"] for field in plan["coordinator_fields"]}
    for briefing in tap.briefings.values():
        assert all(shapes[k] == v.shape for k, v in (briefing.model | briefing.notes).items())
    assert audit(out)["problem"] is audit(out / "sites/b")["problem"] is None


def test_plan_reads_no_data_and_warns_of_this_study(command, table_study, tmp_path):
    for path in tmp_path.glob("*.csv"):
        path.unlink()
    status, out, _ = command("plan", "study.toml", "--set", "method=gala")
    assert status == 0
    assert all(text in out for text in ("group_1_head", "There is no DP", "can be two sites"))
    plan = json.loads(command("plan", "study.toml", "--json", "--set", "privacy.epsilon=2")[1])
    shares = {field["step"]: field["epsilon_share"] for field in plan["site_fields"]}
    assert sum(shares.values()) == pytest.approx(1)
    assert 1.9 < plan["sites"]["a"]["epsilon"] <= 2
    assert not any("no DP" in warning for warning in plan["warnings"])


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    study = examples.table_study(folder).replace({"rounds": 2, "method": "fedavg"})
    for name in ("run", "other"):
        examples.run(study, folder / name)
    return folder


@pytest.fixture
def run(runs, tmp_path):
    return shutil.copytree(runs / "run", tmp_path / "run")


def edit(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)


def changed(table, record, where):
    names = [*(field.name for field in fields(record)), "hash", "signature"]
    return [f"UPDATE {table} SET {name} = {name} || '1' {where}" for name in names]


SWAP = "UPDATE entries SET seq = 0 WHERE seq = 3; UPDATE entries SET seq = 3 WHERE seq = 4;"
COPY = "CREATE TEMP TABLE t AS SELECT * FROM entries WHERE seq = 2; UPDATE t SET seq = 999;"
EDITS = [
    *((script, "entry 3") for script in changed("entries", Entry, "WHERE seq = 3")),
    *((script, "") for script in changed("header", Header, "")),
    ("DELETE FROM entries WHERE seq = 3", "entry 3"),
    (SWAP + "UPDATE entries SET seq = 4 WHERE seq = 0", "entry 3"),
    (COPY + "INSERT INTO entries SELECT * FROM t", "does not match its hash"),
    ("DELETE FROM entries WHERE seq = (SELECT max(seq) FROM entries)", "cut off"),
    ("DELETE FROM entries WHERE seq > 5", "cut off"),
    ("DELETE FROM entries", "cut off"),
    ("DROP TABLE header", "damaged"),
]


@pytest.mark.parametrize("log", [LEDGER, TRANSCRIPT])
def test_every_kind_of_edit_is_caught(run, runs, log):
    for script, message in EDITS:
        shutil.copy(runs / "run" / log, run / log)
        edit(run / log, script)
        for folder in (run, run / "sites/b") if log == LEDGER else (run,):
            problem = audit(folder)["problem"]
            assert problem, script
            assert log in problem
            assert message in problem


@pytest.mark.parametrize("log", [LEDGER, TRANSCRIPT])
@pytest.mark.parametrize(
    "damage", [b"", b"noise" * 999, slice(5000)], ids=["empty", "noise", "short"]
)
def test_a_damaged_file_gets_status_1_and_one_line(command, run, log, damage):
    (run / log).write_bytes(
        damage if isinstance(damage, bytes) else (run / log).read_bytes()[damage]
    )
    status, out, err = command("audit", run, "--json")
    assert (status, json.loads(out)["ok"], len(err.splitlines())) == (1, False, 1)
    assert "damaged" in err


def test_another_runs_ledger_another_sites_a_missing_site_and_another_model(run, runs):
    for source in (runs / "other" / LEDGER, run / "sites/a/ledger.sqlite"):
        shutil.copy(source, run / LEDGER)
        for folder in (run, run / "sites/b"):
            assert "another party's or another run's" in audit(folder)["problem"]
    shutil.copy(runs / "run" / LEDGER, run / LEDGER)
    (run / "model.safetensors").write_bytes(b"another")
    assert "is not the model" in audit(run)["problem"]
    for gone in ("sites/b", "sites"):
        shutil.rmtree(run / gone)
        assert "is missing" in audit(run)["problem"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"protection": "plain"}, "that the plan does not have"),
        ({"fields": '[{"name": "rows", "shape": [80, 5]}]'}, "that the plan does not have"),
        ({"cohort": '["a", "b"]'}, "below the threshold"),
        ({"round": 1}, "a second time"),
        ({"dp_mechanism": "none"}, "does not account"),
    ],
    ids=str,
)
def test_a_well_signed_ledger_that_strays_from_the_plan(
    table_study, tmp_path, monkeypatch, change, message
):
    append = ChainLog.append

    def strayed(self, entry):
        wrong = self._path.match(LEDGER) and (entry.round, entry.kind) == (2, "Receipt")
        append(self, Entry(**vars(entry) | change) if wrong else entry)

    monkeypatch.setattr(ChainLog, "append", strayed)
    examples.run(table_study, tmp_path / "run", {"method": "fedavg", "privacy.epsilon": 3})
    assert message in audit(tmp_path / "run")["problem"]


def test_epsilon_is_recomputed_and_explained_as_text_and_as_a_page(command, table_study, tmp_path):
    examples.run(table_study, tmp_path / "run", {"method": "gala", "privacy.epsilon": 3})
    epsilon = metrics_of(tmp_path / "run")["privacy"]["a"]["epsilon"]
    assert audit(tmp_path / "run/sites/a")["sites"]["a"]["epsilon"] == pytest.approx(epsilon)
    status, out, _ = command("audit", "run", "--html", "audit.html")
    assert (status, f"ε = {epsilon:.3g}" in out, "target_centroids" in out) == (0, True, True)
    assert "<svg" in (tmp_path / "audit.html").read_text()
    assert command("audit", "run", "--html", "audit.html")[0] == command("audit", "nowhere")[0] == 2


def test_a_deployment_is_audited_party_by_party_or_together(table_study, tmp_path):
    deployment = Deployment(tmp_path / "study.toml", {"rounds": 1})
    assert set(deployment.run().values()) == {0}
    for party in deployment.parties:
        shutil.rmtree(tmp_path / party / "identity")
        assert len(audit(deployment.out(party))["fingerprints"]) == 5
    for site in deployment.sites:
        shutil.copytree(deployment.out(site), deployment.out(COORDINATOR) / "sites" / site)
    assert audit(deployment.out(COORDINATOR))["sites"]["a"]["uploads"][0]["smallest_cohort"] == 4
