"""The typed record of `metrics.json`, the one list of risks, the display, and the API's example."""

import json
import sys
from pathlib import Path

import pytest

from secure_fed import InputError
from secure_fed.app.progress import Display
from secure_fed.coordinator.metrics import RunMetrics
from secure_fed.coordinator.progress import RoundRecord
from secure_fed.reports.risks import Page, risks_for
from tests import examples

STORED = sorted((Path(__file__).parents[1] / "stored").rglob("metrics.json"))


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.parent.name)
def test_the_metrics_of_earlier_releases_open(path):
    keys, metrics = json.loads(path.read_text()), RunMetrics.read(path)
    assert (metrics.scores.accuracy, metrics.epsilon) == (keys["accuracy"], keys["epsilon"])
    assert metrics.rounds[-1].scores.get("accuracy") == keys["rounds"][-1]["accuracy"]


@pytest.mark.parametrize("keys", [{}, {"privacy.epsilon": 3}], ids=str)
def test_the_record_holds_all_of_the_file_and_refuses_a_damaged_one(table_study, tmp_path, keys):
    examples.run(table_study, tmp_path / "run", keys | {"rounds": 1})
    written = json.loads((path := tmp_path / "run/metrics.json").read_text())
    assert json.loads(json.dumps(RunMetrics.read(path).as_json())) == written
    assert ("unit" in written) == bool(keys)
    path.write_text(json.dumps(written | {"seconds": "long"}))
    with pytest.raises(InputError, match="is damaged; restore it"):
        RunMetrics.read(path)


def test_each_page_selects_the_risks_of_its_reader_and_its_study(table_study):
    def says(words, page, keys):
        return any(
            words in text for text in risks_for(page, table_study.replace(keys).compiled.plan)
        )

    assert [page for page in Page if says("subtract themselves", page, {})] == [
        Page.APPROVAL,
        Page.RUN_REPORT,
    ]
    assert says("can stage one", Page.RUN_REPORT, {"aggregation.threshold": 3})
    assert not says("can stage one", Page.RUN_REPORT, {"aggregation.threshold": 4})
    assert says("With no DP", Page.SITE_CARD, {})
    assert not says("With no DP", Page.SITE_CARD, {"privacy.epsilon": 3})


def test_a_terminal_gets_a_status_line_that_each_finished_round_replaces(
    table_study, capsys, monkeypatch
):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    display = Display(table_study.compiled.plan, 100)
    display.stage_started(2, "update")
    display.round_finished(RoundRecord(2, scores={"accuracy": 0.5}))
    status, line = capsys.readouterr().err.split("\r")
    assert status.split() == ["\x1b[Kcopa", "round", "2/3:", "update", "[#######", "]", "33%"]
    assert line == "\x1b[Kcopa round 2/3  accuracy 50.0%\n"
