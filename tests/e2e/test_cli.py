import base64
import csv
import re
import signal
import subprocess
import sys

import numpy as np
import pytest

import secure_fed
from secure_fed.app.demo import demo, domains
from tests import examples
from tests.browser import check_page

SITES = ["--site", "a.csv", "--site", "b.csv", "--site", "c.csv"]


def rows_of(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_from_files_to_predictions(command, table_study, tmp_path):
    options = ["--target", "target.csv", "--label", "Outcome", "--out", "new/study.toml"]
    assert command("init", *SITES, *options)[0] == 0
    status, out, err = command("simulate", "new/study.toml", "--out", "run", "--set", "rounds=4")
    assert status == 0
    assert re.search(r"round 1/4  accuracy .* AUC .* left", err)
    assert "on the target labels" in out
    for name in ("metrics.json", "report.html", "coordinator", "sites/a/ledger.sqlite"):
        assert (tmp_path / "run" / name).exists()
    assert command("predict", "run", "target.csv", "--out", "p.csv")[0] == 0
    header, *rows = rows_of(tmp_path / "p.csv")
    assert header == ["id", "prediction", "p_no", "p_yes"]
    assert [row[0] for row in rows] == [str(number) for number in range(80)]
    truth = [row[-1] for row in examples.table_rows(9)[1:]]
    assert f"Accuracy {np.mean([r[1] == t for r, t in zip(rows, truth, strict=True)]):.1%}" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["simulate", "study.toml", "--set", "runds=1"], "did you mean rounds"),
        (["simulate", "study.toml", "--set", "rounds=many"], "valid integer"),
        (["simulate", "study.toml", "--set", "sites.a.path=gone.csv"], "does not exist"),
        (["simulate", "study.toml", "--set", "sites.a.path=empty.csv"], "site a: .*is empty"),
        (["simulate", "study.toml", "--set", "sites.a.path=narrow.csv"], "no column 'age'"),
        (["simulate", "study.toml", "--set", "sites.a.path=tiny.csv"], "too few to train"),
        (["simulate", "gone.toml"], "No such file"),
        (["simulate", "a.csv"], "is not TOML"),
        (["init", *SITES[:4], "--label", "outcome"], "at least 3"),
        (["init", *SITES, "--site", "a.csv", "--label", "outcome"], "given twice"),
        (["init", *SITES, "--site", "gone.csv", "--label", "outcome"], "does not exist"),
        (["init", *SITES, "--site", "empty.csv", "--label", "outcome"], "is empty"),
        (["init", *SITES, "--site", "narrow.csv", "--label", "outcome"], "no column 'age'"),
        (["init", *SITES, "--label", "result"], "no column 'result'"),
        (["init", *SITES], "add --label"),
        (["predict", ".", "a.csv"], "finished run"),
        (["predict", "a.csv", "a.csv"], "damaged"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(command, table_study, tmp_path, arguments, message):
    rows = examples.table_rows(0)
    for name, kept in {
        "empty": rows[:1],
        "tiny": rows[:4],
        "narrow": [r[1:] for r in rows],
    }.items():
        examples.write_csv(tmp_path / f"{name}.csv", kept)
    status, out, err = command(*arguments, "--out", "new")
    assert (status, out) == (2, "")
    assert re.fullmatch(rf"error: [^\n]*{message}[^\n]*\n", err)
    assert not (tmp_path / "new").exists()


def test_a_studys_errors_come_together(command, table_study):
    sets = ["--set", "runds=1", "--set", "seed=x", "--set", "sites.a.path=gone.csv"]
    status, _, err = command("simulate", "study.toml", "--out", "run", *sets)
    assert (status, len(err.splitlines())) == (2, 3)


def test_nothing_is_overwritten_unasked(command, table_study, tmp_path):
    examples.run(table_study, tmp_path / "run")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for arguments in [
        ["simulate", "study.toml", "--out", "run"],
        ["simulate", "study.toml", "--out", ".", "--resume"],
        ["init", *SITES, "--label", "outcome"],
        ["predict", "run", "a.csv", "--out", "b.csv"],
        ["demo", "--out", "run"],
    ]:
        status, _, err = command(*arguments)
        assert (status, "already exists" in err) == (2, True)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_ctrl_c_leaves_a_run_that_resumes_to_the_same_model(command, table_study, tmp_path):
    arguments = ["simulate", "study.toml", "--out", "run", "--set", "rounds=25"]
    program = [sys.executable, "-m", "secure_fed", *arguments]
    with subprocess.Popen(
        program,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert "round 1/25" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        err = process.stderr.read()
    assert (process.returncode, "--resume" in err, "Traceback" in err) == (130, True, False)
    assert command(*arguments, "--resume")[0] == 0
    study = secure_fed.Study.load("study.toml", {"rounds": 25})
    examples.run(study, tmp_path / "whole")
    assert len({(tmp_path / n / "model.safetensors").read_bytes() for n in ("run", "whole")}) == 1


def test_users_text_stays_text_in_the_study_the_report_and_predictions(command, tmp_path):
    labels = {"yes": "=1+1", "no": '<script>"$x^$"', "outcome": "outcome"}
    for seed, name in enumerate(["a", "b", "c", "<b>d"]):
        rows = [[*row[:-1], labels[row[-1]]] for row in examples.table_rows(seed)]
        rows[0][0] = 'age\n"[years]"'
        examples.write_csv(tmp_path / f"{name}.csv", rows)
    options = "--site", "<b>d.csv", "--label", "outcome", "--event", labels["yes"]
    assert command("init", *SITES, *options)[0] == 0
    keys = "--set", "rounds=3", "--set", "privacy.min_cell=1"  # so that the classes are drawn
    assert command("simulate", "study.toml", "--out", "run", *keys)[0] == 0
    page = (tmp_path / "run/report.html").read_text()
    pictures = b"".join(map(base64.b64decode, re.findall(r'base64,([^"]+)', page))).decode()
    assert "&lt;script&gt;" in pictures
    assert "<script" not in page + pictures
    assert command("predict", "run", "a.csv", "--out", "p.csv")[0] == 0
    assert {row[1] for row in rows_of(tmp_path / "p.csv")[1:]} == {"'=1+1", labels["no"]}


@pytest.mark.parametrize("backend", ["masked", "plain"])
def test_the_report_is_whole_and_flags_a_plain_run(table_study, tmp_path, backend):
    lost = [{"site": "b", "round": 2, "step": "update"}]
    keys = {"method": "gala", "aggregation.backend": backend, "simulation.dropouts": lost}
    keys["aggregation.threshold"] = 3
    run = secure_fed.simulate(table_study.replace(keys), out=tmp_path / "run")
    page = (run.path / "report.html").read_text()
    figures = [
        "Accuracy by round",
        "AUC by round",
        "ROC curve",
        "Calibration",
        "Confusion matrix",
        "Predicted class mix by round",
        "Estimated accuracy by round",
        "Domain gap by class",
    ]
    assert re.findall(r'alt="([^"]+)"', page) == figures
    assert "b (masked input, silent)" in page
    assert not re.search(r'(src|href)="(?!data:)', page)
    assert ("No protection" in page) == ("is masked" not in page) == (backend == "plain")
    assert secure_fed.load_model(run).classes == ("no", "yes")


def test_the_demo_at_a_small_size(command, monkeypatch, tmp_path):
    monkeypatch.setattr(domains, "SITE_ROWS", 100)
    monkeypatch.setattr(demo, "ROUNDS", 2)
    for module in (demo, domains):
        monkeypatch.setattr(module, "TARGET_ROWS", 100)
    status, out, err = command("demo")
    assert status == 0
    assert "failed" not in err
    assert out.count("derived") == 3
    assert abs(float(re.search(r"values: (\S+)", out)[1])) < 0.02
    assert all(
        name in (tmp_path / "demo/report.html").read_text()
        for name in ("FedAvg", "GALA", "ε = 1", "stays closed")
    )
    check_page(tmp_path / "demo/report.html")
