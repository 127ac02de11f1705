import csv
import logging
import math
import os
import signal
import threading
import time

import psutil
import pytest
from distributed import Client, LocalCluster

import secure_fed
from secure_fed import InputError
from secure_fed.app.sweeps import sweep as sweeps


def table(folder):
    with (folder / "results.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_a_local_sweep_stays_on_loopback_resumes_and_outlives_a_failed_run(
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
    assert hosts == {"127.0.0.1"}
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


def test_a_cluster_that_loses_a_worker_still_finishes(table_study, tmp_path):
    cluster = LocalCluster(
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        n_workers=2,
        threads_per_worker=1,
        silence_logs=logging.CRITICAL,
    )
    with cluster, Client(cluster, set_as_default=False) as client:
        pids, killed = client.run(os.getpid), []

        def kill_a_busy_worker():
            deadline = time.monotonic() + 60
            while not killed and time.monotonic() < deadline:
                for worker, tasks in client.processing().items():
                    if tasks and not killed and (tmp_path / "s/results.csv").exists():
                        os.kill(pids[worker], signal.SIGKILL)
                        killed.append(tasks)
                time.sleep(0.02)

        (killer := threading.Thread(target=kill_a_busy_worker)).start()
        options = {"epsilon": [math.inf], "seeds": 3, "scheduler": cluster.scheduler_address}
        rows = secure_fed.sweep(table_study, tmp_path / "s", **options)
        killer.join()
    assert killed
    assert [row["status"] for row in rows] == ["ok"] * 6
