import csv
import logging
import math
import os
import shutil
import signal
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from distributed import Client, LocalCluster

import secure_fed
from secure_fed import InputError
from secure_fed.app.sweeps import cluster, digests, workers
from secure_fed.app.sweeps import sweep as sweeps
from secure_fed.app.sweeps.cells import run_cell
from secure_fed.data.rows import Rows
from tests import examples
from tests.browser import check_page


def table(folder):
    with (folder / "results.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_a_local_sweep_opens_no_port_resumes_and_outlives_a_failed_run(
    command, table_study, tmp_path, monkeypatch
):
    unpack, hosts = sweeps._unpack, set()

    def watched(*arguments):
        for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                hosts.update(c.laddr.ip for c in process.net_connections() if c.status == "LISTEN")
        unpack(*arguments)

    monkeypatch.setattr(sweeps, "_unpack", watched)
    arguments = [
        "sweep",
        "study.toml",
        "--seeds",
        "2",
        "--out",
        "s",
        "--set",
        "rounds=2",
        "--workers",
        "1",
    ]
    status, _, err = command(*arguments, "--epsilon", "0.00001,3,inf")
    assert (status, "4 of 12 runs failed" in err) == (2, True)
    assert hosts == set()
    rows = table(tmp_path / "s")
    assert [(row["method"], row["status"]) for row in rows[::2]] == [
        (method, status) for method in ("copa", "fedavg") for status in ("failed", "ok", "ok")
    ]
    assert all(float(row["epsilon_spent"]) <= float(row["epsilon"]) for row in rows if row["auc"])
    page = (tmp_path / "s/report.html").read_text()
    for text in (
        "no single run's ε covers",
        "AUC against epsilon",
        "Where the budget went",
        "no amount",
    ):
        assert text in page

    status, _, err = command(*arguments, "--epsilon", "3,inf")
    assert (status, "runs to do" in err) == (0, False)
    assert table(tmp_path / "s") == [row for row in rows if row["status"] == "ok"]
    assert "other settings" in command(*arguments, "--epsilon", "3", "--set", "rounds=3")[2]
    (tmp_path / "with failures.html").write_text(page)
    check_page(tmp_path / "with failures.html")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epsilon": [0]}, "greater than 0"),
        ({"seeds": 0}, "1 to"),
        ({"methods": ["x"]}, "method is"),
    ],
)
def test_a_bad_sweep_is_refused_before_it_starts(table_study, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        secure_fed.sweep(table_study, tmp_path / "s", **options)
    assert not (tmp_path / "s").exists()


def run_cell_or_die(notes, base, cell, digests):
    """The first worker to finish one run and begin another is killed there, once."""
    finished = notes / f"finished-by-{os.getpid()}"
    if finished.exists():
        with suppress(FileExistsError):
            with (notes / "killed").open("x") as note:
                note.write(f"{os.getpid()} {cell.name}")
            os.kill(os.getpid(), signal.SIGKILL)
    outcome = run_cell(base, cell, digests)
    with finished.open("a") as note:
        print(cell.name, file=note)
    return outcome


@pytest.mark.slow
def test_a_lost_local_worker_is_replaced(table_study, tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "run_cell", partial(run_cell_or_die, tmp_path))
    study = table_study.replace({"method": "glm"})
    rows = secure_fed.sweep(study, tmp_path / "s", epsilon=[8], seeds=2, workers=1)
    assert {row["status"] for row in rows} == {"ok"}
    victim, interrupted = (tmp_path / "killed").read_text().split()
    done = {path.name: path.read_text().split() for path in tmp_path.glob("finished-by-*")}
    assert interrupted not in done.pop(f"finished-by-{victim}")
    assert list(done.values()) == [[interrupted]]


def test_a_cluster_that_loses_a_worker_still_finishes(table_study, tmp_path, monkeypatch):
    # Of four runs on two workers, one worker must begin a second, however slow either is.
    monkeypatch.setattr(cluster, "run_cell", partial(run_cell_or_die, tmp_path))
    own = LocalCluster(
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        n_workers=2,
        threads_per_worker=1,
        memory_limit=0,
        silence_logs=logging.CRITICAL,
    )
    study = table_study.replace({"rounds": 1})
    with own, Client(own, set_as_default=False) as client:
        options = {"epsilon": [math.inf], "seeds": 2, "scheduler": own.scheduler_address}
        rows = secure_fed.sweep(study, tmp_path / "s", **options)
        client.wait_for_workers(2)  # the replacement, which must not be closed while it starts
        alive = set(client.run(os.getpid).values())
        flip_labels(tmp_path / "b.csv")
        with pytest.raises(InputError, match="the data of site b has changed"):
            secure_fed.sweep(study, tmp_path / "s", **options | {"seeds": 3})
    assert [row["status"] for row in rows] == ["ok"] * 4
    victim, interrupted = (tmp_path / "killed").read_text().split()
    done = {path.name: path.read_text().split() for path in tmp_path.glob("finished-by-*")}
    assert int(victim) not in alive
    assert interrupted not in done.pop(f"finished-by-{victim}")
    assert any(interrupted in names for names in done.values())


def flip_labels(path):
    header, *rows = csv.reader(path.read_text().splitlines())
    flipped = [[*row[:-1], "no" if row[-1] == "yes" else "yes"] for row in rows]
    examples.write_csv(path, [header, *flipped])


@pytest.fixture
def sweep_here(monkeypatch, tmp_path):
    """Sweeps FedAvg into `s`, with this process as the only worker."""

    def run_cells(base, cells, digests, *_):
        return ((cell, run_cell(base, cell, digests)) for cell in cells)

    monkeypatch.setattr(sweeps, "run_cells", run_cells)
    options = {"epsilon": [math.inf], "seeds": 1, "methods": ["fedavg"], "progress": False}
    return lambda study, **more: secure_fed.sweep(study, tmp_path / "s", **options | more)


def test_data_that_changed_since_the_cached_runs_is_refused(table_study, tmp_path, sweep_here):
    scored = examples.write_csv(tmp_path / "scored.csv", examples.table_rows(7))
    study = table_study.replace({"rounds": 1, "evaluation.path": str(scored)})
    rows, results = sweep_here(study), (tmp_path / "s/results.csv").read_bytes()
    for file, whose in {"c": "site c", "target": "the target", "scored": "the evaluation"}.items():
        path = tmp_path / f"{file}.csv"
        before = path.read_text()
        flip_labels(path)
        for seeds in (1, 2):  # whether it would only show the old runs, or add to them
            with pytest.raises(InputError, match=f"data of {whose}.* changed.*another --out"):
                sweep_here(study, seeds=seeds)
        assert (tmp_path / "s/results.csv").read_bytes() == results
        path.write_text(before)  # the same rows, with other line ends
    assert sweep_here(study) == rows


def test_a_run_on_data_that_changed_in_mid_sweep_is_not_kept(
    table_study, tmp_path, sweep_here, monkeypatch
):
    unpack = sweeps._unpack
    monkeypatch.setattr(sweeps, "_unpack", lambda *a: (unpack(*a), flip_labels(tmp_path / "a.csv")))
    first, second = sweep_here(table_study.replace({"rounds": 1}), seeds=2)
    assert (first["status"], second["status"]) == ("ok", "failed")
    assert "other data for site a" in second["error"]


def test_data_that_no_two_readings_agree_on_is_still_swept(
    table_study, sweep_here, monkeypatch, caplog
):
    study = table_study.replace({"rounds": 1})
    rows = sweep_here(study)
    sources = digests._sources
    noisy = ("a Dataset", study.compiled.plan.data, "required", "train")
    monkeypatch.setattr(digests, "_sources", lambda s: sources(s) | {"site a": noisy})
    read, draws = digests.read, iter(range(9))
    monkeypatch.setattr(
        digests,
        "read",
        lambda *at: read(*at) if at != noisy else Rows(torch.tensor([next(draws)]), torch.ones(1)),
    )
    assert sweep_here(study) == rows
    assert "site a differs at each reading" in caplog.text


def test_a_damaged_sweep_names_the_file_and_the_way_back(table_study, tmp_path, sweep_here):
    study = table_study.replace({"rounds": 1})
    (row,) = sweep_here(study)
    run = tmp_path / "s" / row["folder"]
    for path in (tmp_path / "s/sweep.json", run / "metrics.json"):
        whole = path.read_bytes()
        for damaged in (None, b"", whole[: len(whole) // 2], b'{"format": 2, "data": 1}'):
            path.unlink() if damaged is None else path.write_bytes(damaged)
            with pytest.raises(InputError, match=f"{path.name} is .*restore it"):
                sweep_here(study)
        path.write_bytes(whole)
    shutil.rmtree(run)
    assert sweep_here(study)[0]["accuracy"] == row["accuracy"]


def test_a_sweep_of_an_earlier_release_is_kept_and_takes_no_more_runs(tmp_path, sweep_here):
    stored = Path(__file__).parents[1] / "stored"
    shutil.copytree(stored / "sweep-1", tmp_path / "s")
    study, before = secure_fed.Study.load(stored / "format-1/study.toml"), table(tmp_path / "s")
    with pytest.raises(InputError, match=r"sweep of an earlier release.*choose another --out"):
        sweep_here(study)
    assert table(tmp_path / "s") == before


def test_a_sweep_compares_both_kinds_of_noise(table_study, tmp_path, monkeypatch):
    def in_this_process(base, cells, digests, *_):
        yield from ((cell, run_cell(base, cell, digests)) for cell in cells)

    monkeypatch.setattr(sweeps, "run_cells", in_this_process)
    study = table_study.replace({"method": "centroids", "rounds": 1, "privacy.noise": "shared"})
    options = {"epsilon": [2, math.inf], "seeds": 1, "progress": False}
    with pytest.raises(InputError, match="noise is 'both'; list own, shared, or the two"):
        secure_fed.sweep(study, tmp_path / "s", noise=["both"], **options)
    rows = secure_fed.sweep(study, tmp_path / "s", noise=["shared", "own"], **options)
    assert [(row["method"], row["noise"], row["status"]) for row in rows] == [
        *(("centroids", noise, "ok") for noise in ("own", "shared", None)),
        *(("fedavg", noise, "ok") for noise in ("own", None)),
    ]
    assert [row["epsilon_if_all_collude"] > 2 for row in rows[:2]] == [False, True]
    page = (tmp_path / "s/report.html").read_text()
    assert "Centroids, shared noise at ε = 2" in page
    assert "if all other sites collude" in page
