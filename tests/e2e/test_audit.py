import json
import math
import re
import shutil
from dataclasses import fields, replace
from pathlib import Path
from unittest import mock

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from torch import nn

from secure_fed.audit.logs import Log
from secure_fed.audit.verify import audit
from secure_fed.coordinator.monitor import Monitor
from secure_fed.ledger.entries import Entry, Header
from secure_fed.reports.audit import as_text
from secure_fed.reports.plan_summary import make_plan
from secure_fed.simulation.folder import RunFolder
from tests import examples
from tests.forgery import edit, write_log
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
        "aggregation.threshold": 3,
        "simulation.dropouts": lost,
    }
    study, out = table_study.replace(keys), tmp_path / "run"
    examples.run(study, out, tap=(tap := Recording()))
    plan, ledger = make_plan(study.compiled.plan), entries_of(out / "sites/a/ledger.sqlite", "a")
    wire = [packet.digest().hex() for site, packet in tap.received if site == "a"]
    assert [entry.sha256 for entry in ledger] == wire
    uploaded = {
        (field["name"], tuple(field["shape"]), entry.protection)
        for entry in ledger
        if entry.kind == "Receipt"
        for field in json.loads(entry.fields)
    }
    assert uploaded == {(f.name, tuple(f.shape), f.protection) for f in plan.site_fields}
    shapes = {field.name: field.shape for field in plan.coordinator_fields}
    for given in tap.inputs.values():
        assert all(shapes[k] == v.shape for k, v in (given.model | given.notes).items())
    assert audit(out).problem is audit(out / "sites/b").problem is None


def test_plan_reads_no_data_and_warns_of_this_study(command, table_study, tmp_path):
    for path in tmp_path.glob("*.csv"):
        path.unlink()
    status, out, _ = command("plan", "study.toml", "--set", "method=gala")
    assert status == 0
    assert all(text in out for text in ("group_1_head", "There is no DP"))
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
    ("DELETE FROM entries WHERE seq > 2", "cut off"),
    ("DELETE FROM entries", "cut off"),
    ("DROP TABLE header", "damaged"),
]


@pytest.mark.parametrize("log", [LEDGER, TRANSCRIPT])
def test_every_kind_of_edit_is_caught(run, runs, log):
    for script, message in EDITS:
        shutil.copy(runs / "run" / log, run / log)
        edit(run / log, script)
        for folder in (run, run / "sites/b") if log == LEDGER else (run,):
            problem = audit(folder).problem
            assert problem, script
            assert log in problem
            assert message in problem


@pytest.mark.parametrize("log", [LEDGER, TRANSCRIPT])
@pytest.mark.parametrize(
    "damage",
    [b"", b"noise" * 999, slice(5000), slice(-4096)],
    ids=["empty", "noise", "short", "a page short"],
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
            assert "another party's or another run's" in audit(folder).problem
    shutil.copy(runs / "run" / LEDGER, run / LEDGER)
    (run / "model.safetensors").write_bytes(b"another")
    assert "is not the model" in audit(run).problem
    for gone in ("sites/b", "sites"):
        shutil.rmtree(run / gone)
        assert "is missing" in audit(run).problem


def simulated_key(run, party):
    stored = json.loads((run / "simulation-keys.json").read_text())["keys"]
    return Ed25519PrivateKey.from_private_bytes(bytes.fromhex(stored[party]))


@pytest.fixture(scope="module")
def private_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private")
    keys = {"method": "fedavg", "privacy.epsilon": 3, "evaluation.holdout": 0}
    with mock.patch.object(RunFolder, "finish"):  # it would destroy the keys
        examples.run(examples.table_study(folder), folder / "run", keys)
    return folder / "run"


@pytest.fixture
def private_site(private_run, tmp_path):
    """Site b changes its second upload's entry, and signs anew. Returns the audit's problem."""
    key = simulated_key(private_run, "b")

    def audited(change):
        log = Log.read(private_run / LEDGER)
        entries = [
            replace(e, **change(e)) if (e.round, e.kind) == (2, "Receipt") else e
            for e in log.entries
        ]
        write_log(tmp_path / "ledger.sqlite", log.header, entries, key)
        return audit(tmp_path).problem

    assert audited(lambda entry: {}) is None
    return audited


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"protection": "plain"}, "that the plan does not have"),
        ({"fields": '[{"name": "rows", "shape": [80, 5]}]'}, "that the plan does not have"),
        ({"cohort": '["a", "b"]'}, "below the threshold"),
        ({"cohort": '["a", "b", "b", "b"]'}, "one site twice"),
        ({"cohort": '["a", "b", "x", "y"]'}, "a stranger"),
        ({"round": 1}, "a second time"),
        ({"step": -2}, "a sum that the plan does not have"),
        ({"sender": "a"}, "not from this site"),
        ({"kind": "Rows", "fields": "[]"}, "a kind of message"),
        ({"run": "another"}, "another run's"),
        ({"fields": "[" * 9999}, "is malformed"),
        ({"dp_mechanism": "none"}, "does not account"),
    ],
    ids=str,
)
def test_a_well_signed_ledger_that_strays_from_the_plan(private_site, change, message):
    assert message in private_site(lambda entry: change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"noise_multiplier": 0.5}, "above the study's"),
        ({"noise_multiplier": math.nan}, "than it accounts for"),
        ({"sampling_rate": 1e-9}, "than it accounts for"),
        ({"count": 1}, "than it accounts for"),
    ],
    ids=str,
)
def test_a_later_entry_does_not_hide_an_earlier_ones_account(private_site, change, message):
    def accounted(entry):
        return {"dp_mechanism": json.dumps([r | change for r in json.loads(entry.dp_mechanism)])}

    assert message in private_site(accounted)


def test_epsilon_is_recomputed_and_explained_as_text_and_as_a_page(command, table_study, tmp_path):
    examples.run(table_study, tmp_path / "run", {"method": "gala", "privacy.epsilon": 3})
    epsilon = metrics_of(tmp_path / "run")["privacy"]["a"]["epsilon"]
    assert audit(tmp_path / "run/sites/a").sites["a"].epsilon == pytest.approx(epsilon)
    status, out, _ = command("audit", "run", "--html", "audit.html")
    assert (status, f"ε = {epsilon:.3g}" in out, "target_centroids" in out) == (0, True, True)
    assert "<svg" in (tmp_path / "audit.html").read_text()
    assert command("audit", "run", "--html", "audit.html")[0] == command("audit", "nowhere")[0] == 2


@pytest.mark.parametrize("method", examples.METHODS)
def test_a_log_loads_its_studys_code_only_if_it_is_allowed(
    command, lab, table_study, tmp_path, method
):
    keys = {"model.extractor": "lab-net", "method": method, "rounds": 1}
    examples.run(table_study, tmp_path / "run", keys)
    lab.forget()
    for folder in ("run", "run/sites/a"):
        status, out, _ = command("audit", folder)
        assert (status, "was not loaded" in out, lab.imported) == (0, True, False)
    status, out, _ = command("audit", "run", "--plugin", "lab-net")
    assert (status, "was not loaded" in out, lab.imported) == (0, False, True)


def test_a_network_that_is_not_loaded_still_has_one_shape(lab, table_study, tmp_path, monkeypatch):
    monkeypatch.setattr(RunFolder, "finish", lambda folder: None)
    keys = {"model.extractor": nn.Linear(5, 3), "method": "fedavg", "rounds": 2}
    examples.run(table_study, run := tmp_path / "run", keys)
    lab.forget()
    assert audit(run).problem is None
    log = Log.read(run / LEDGER)
    wider = [
        replace(e, fields=e.fields.replace("[3, 5]", "[80, 5]")) if e.round == 2 else e
        for e in log.entries
    ]
    write_log(log.path, log.header, wider, simulated_key(run, "b"))
    assert "that the plan does not have" in audit(run / "sites/b").problem


class StopAfterTwoRounds(Monitor):
    def round_finished(self, record):
        self.stop_requested = record.round == 2


def test_an_unfinished_run_says_so_and_its_logs_cannot_be_cut_unseen(table_study, tmp_path):
    whole, run = tmp_path / "whole", tmp_path / "run"
    with pytest.raises(KeyboardInterrupt):
        examples.run(table_study, whole, {"method": "fedavg"}, monitor=StopAfterTwoRounds())
    for folder in (whole, whole / "sites/b", whole / "sites/a"):
        result = audit(folder)
        assert (result.problem, result.finished, result.model) == (None, False, None)
        assert as_text(result).startswith("Simulation, unfinished: ")
    last = "seq = (SELECT max(seq) FROM entries)"
    for log, rows, folder in [
        *((log, rows, ".") for log in (LEDGER, TRANSCRIPT) for rows in ("1", "round = 2", last)),
        (LEDGER, "1", "sites/b"),
        (LEDGER, "round = 2", "sites/b"),
    ]:
        shutil.copytree(whole, run, dirs_exist_ok=True)
        edit(run / log, f"DELETE FROM entries WHERE {rows}")
        problem = audit(run / folder).problem
        assert re.search(f"{log}: entry .* cut off", problem or ""), (log, rows, folder)


def test_an_unfinished_run_of_the_first_format_passes_unless_it_is_cut(tmp_path):
    stored = Path(examples.__file__).with_name("stored") / "format-1/stopped"
    run = shutil.copytree(stored, tmp_path / "run")
    assert audit(run).problem is audit(run / "sites/b").problem is None
    shutil.copytree(run / "sites/b", site := tmp_path / "b")
    for log, folder in ((site / "ledger.sqlite", site), (run / TRANSCRIPT, run)):
        edit(log, "DELETE FROM entries")
        assert "cut off" in audit(folder).problem
