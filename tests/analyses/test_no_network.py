"""A method from outside that has no network, and no model."""

import pytest

from secure_fed import InputError, load_model, simulate
from secure_fed.methods import (
    CoordinatorHalf,
    Method,
    Release,
    SiteHalf,
    Step,
    Summand,
    Table,
    register_method,
)
from secure_fed.plan import registry
from tests.examples import table_rows


class AgeSite(SiteHalf):
    def ages(self, given, memory):
        return {"ages": self.rows.total("ages", lambda rows: rows.x[:, :1].nan_to_num())}


class AgeCoordinator(CoordinatorHalf):
    def script(self):
        return [self.ages]

    def ages(self, round_):
        if total := round_.secure_sum("ages"):
            self.model["ages"] = total.values["ages"]

    @property
    def finished(self):
        return "ages" in self.model

    def results(self):
        if self.terms.seed == 13:
            raise InputError("the seed is unlucky; choose another")
        row = ["=years", round(float(self.model["ages"]))]
        return [Table(["what", "total"], [row], file="ages.csv"), Table(["<what>"], [row[:1]])]


def _steps(terms):
    sums = [Summand("ages", (1,), 1e6)]
    return [Step("ages", "ages", sums, releases=[Release("ages", sensitivity=120.0)])]


AGES = Method("ages", _steps, AgeSite, AgeCoordinator, network=False)


@pytest.fixture
def study(table_study, monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    register_method(AGES)
    return table_study.replace({"method": "ages", "evaluation.holdout": 0.3})


def test_it_reads_every_row_in_its_own_units_and_stops_when_done(study, tmp_path, command):
    run = simulate(study, tmp_path / "run", progress=False)
    years = sum(int(row[0]) for seed in range(4) for row in table_rows(seed)[1:])
    assert (run.path / "ages.csv").read_text() == f"what,total\n'=years,{years}\n"
    assert [step["name"] for step in run.metrics["steps"]] == ["ages"]
    assert "&lt;what&gt;" in (run.path / "report.html").read_text()
    assert not {"model", "training"} & run.metrics["study"].keys()
    assert command("audit", run.path)[0] == 0
    with pytest.raises(InputError, match="holds no model"):
        load_model(run)


def test_a_run_with_no_result_ends_for_all_and_says_why(study, tmp_path, command):
    for resume in (False, True):
        with pytest.raises(InputError, match="unlucky"):
            simulate(study.replace({"seed": 13}), tmp_path / "run", resume=resume, progress=False)
    assert not (tmp_path / "run" / "ages.csv").exists()
    assert "unlucky" in (tmp_path / "run" / "report.html").read_text()
    assert command("audit", tmp_path / "run")[0] == 0


def test_settings_of_a_network_change_no_digest(study):
    assert study.replace({"training.epochs": 7, "evaluation.holdout": 0.1}).digest == study.digest
    assert not study.compiled.plan.fields


def test_scaling_follows_from_the_method(table_study):
    with pytest.raises(InputError, match=r"data\.scaled follows from the method"):
        table_study.replace({"data.scaled": False})
