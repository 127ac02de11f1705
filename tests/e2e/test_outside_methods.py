"""A method from outside the package: from Python, and as an entry point."""

import runpy
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from benchmarks.parties import Deployment
from secure_fed import InputError, Study, methods
from secure_fed.audit.verify import audit
from secure_fed.plan import registry
from secure_fed.reports.plan_summary import make_plan
from tests import examples
from tests.simulation.recording import metrics_of

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_method.py"
OWN = runpy.run_path(str(EXAMPLE))
FEDPROX, SITE, COORDINATOR = OWN["FEDPROX"], OWN["FedProxSite"], OWN["FedProxCoordinator"]


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


def test_the_example_learns_under_dp_and_passes_an_audit_that_lacks_its_code(tmp_path, capfd):
    assert len(EXAMPLE.read_text().splitlines()) < 80
    OWN["main"](tmp_path / "out")
    assert metrics_of(tmp_path / "out/run")["accuracy"] > 0.8
    assert "Its ledger gives ε = 2.9" in capfd.readouterr().out


def test_its_options_reach_it_and_its_digest_and_no_other(table_study, tmp_path):
    before = table_study.digest
    methods.register_method(FEDPROX)
    assert table_study.replace({}).digest == table_study.replace({"fedprox.mu": 1}).digest == before
    keys = {"method": "fedprox", "rounds": 1, "training.epochs": 5}
    loose, tight = (table_study.replace(keys | {"fedprox.mu": mu}) for mu in (0, 10))
    assert loose.digest != tight.digest
    assert {field.name for field in make_plan(loose.compiled.plan).site_fields} > {"head"}
    assert examples.run(loose, tmp_path / "loose") != examples.run(tight, tmp_path / "tight")
    with pytest.raises(InputError, match=r"fedprox\.nu is not a key.*use one of mu"):
        loose.replace({"fedprox.nu": 1})


def sending(change):
    class Site(SITE):
        def update(self, given, memory):
            return change(self, super().update(given, memory))

    return {"site": Site}


def declaring(**changes):
    return {"steps": lambda terms: [replace(OWN["steps"](terms)[0], **changes)]}


class Twice(COORDINATOR):
    def script(self):
        return [self.update, self.update]


PRIVATE = {"privacy.epsilon": 3}


@pytest.mark.parametrize(
    ("changes", "keys", "message"),
    [
        (sending(lambda _, v: v | {"rows": torch.ones(3)}), {}, "'rows', where no tensor"),
        (sending(lambda _, v: v | {"head": v["head"].T}), {}, "as 'head', where a tensor of"),
        (sending(lambda _, v: {"head": v["head"]}), {}, "gives no tensor as 'extractor"),
        (sending(lambda site, v: site.rows.plain and v), PRIVATE, "DP cannot cover"),
        (sending(lambda site, v: site.rows.total("more", len)), {}, "declare a Release"),
        (declaring(name="other"), {}, "no method of its own for the step other"),
        (declaring(sums=[methods.Summand("head", (2,))]), {}, "head has no bound"),
        (declaring(fields=[methods.Field("hint")]), {}, "hint is missing"),
        (declaring(releases=[]), PRIVATE, "declares no release"),
        (declaring(after="update"), {}, "no earlier step"),
        ({"coordinator": Twice}, {}, "out of turn"),
        ({"supports_dp": False}, PRIVATE, "does not support DP"),
        ({"tasks": ("regression",)}, {}, "does not support the task classification"),
        ({"supports_shared_noise": True}, PRIVATE | {"privacy.noise": "shared"}, "rule out"),
    ],
)
def test_a_wrong_declaration_is_refused_by_name_before_any_data_is_read(
    table_study, tmp_path, changes, keys, message
):
    for table in tmp_path.glob("*.csv"):
        table.write_bytes(b"\xff unreadable")
    methods.register_method(replace(FEDPROX, **changes))
    with pytest.raises(InputError, match=f"method fedprox.*{message}"):
        examples.run(table_study, tmp_path / "run", {"method": "fedprox"} | keys)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "gala"}, "method gala: another method has that name"),
        ({"title": "Another"}, "method fedprox: another method has that name"),
        ({"name": "privacy"}, "has a section privacy already"),
        ({"name": "../x"}, "small letters"),
    ],
)
def test_a_name_that_clashes_is_refused(changes, message):
    methods.register_method(FEDPROX)
    with pytest.raises(InputError, match=message):
        methods.register_method(replace(FEDPROX, **changes))


def install(folder):
    shutil.copy(EXAMPLE, folder / "installed_fedprox.py")
    (record := folder / "fedprox-1.dist-info").mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: fedprox\nVersion: 1\n")
    (record / "entry_points.txt").write_text(
        "[secure_fed.methods]\nfedprox = installed_fedprox:FEDPROX\n"
    )


def test_an_entry_point_is_deployed_only_where_the_policy_allows_it(tmp_path, monkeypatch, command):
    examples.table_study(tmp_path, sites=3)
    install(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    keys = {"method": "fedprox", "rounds": 2, "privacy.epsilon": 3}
    deployment = Deployment(tmp_path / "study.toml", keys)
    del sys.modules["installed_fedprox"]
    status, _, error = command(*deployment.arguments("a"), "--approve", deployment.loaded.digest)
    assert (status, "installed_fedprox" in sys.modules) == (2, False)
    assert "policy does not allow the method fedprox" in error

    (tmp_path / "policy.toml").write_text('methods = ["fedprox"]')

    for site in deployment.sites:
        deployment.start(site, "--policy", tmp_path / "policy.toml")
    assert set(deployment.run().values()) == {0}
    assert deployment.faults() == []
    found = audit(deployment.out("a"), study=Study.load(tmp_path / "study.toml"))
    assert found.sites["a"].epsilon == pytest.approx(3, rel=0.02)
