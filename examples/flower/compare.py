"""Exit with 0 only if the run's model is that of Flower's own FedAvg on plain updates."""

import sys
import tomllib
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, MetricRecord, RecordDict
from flwr.serverapp.strategy.strategy_utils import aggregate_arrayrecords
from regression import task

BOUND, MAX_WEIGHT = 2, 1000  # as in server_app.py

out, count = Path(sys.argv[1]), int(sys.argv[2])
project = tomllib.loads(Path(__file__).with_name("app").joinpath("pyproject.toml").read_text())
rounds = project["tool"]["flwr"]["app"]["config"]["rounds"]
rows, plain = [task.rows_of(partition) for partition in range(count)], task.first_model()
for _ in range(rounds):
    answers = [
        {"arrays": ArrayRecord(task.train(plain, x, y)), "metrics": MetricRecord({"n": len(x)})}
        for x, y in rows
    ]
    plain = aggregate_arrayrecords(list(map(RecordDict, answers)), "n").to_numpy_ndarrays()

secure = list(np.load(out / "model.npz").values()) if (out / "model.npz").exists() else []
if len(secure) != len(plain):
    sys.exit(f"The run gave no model; see the logs in {out}")
# In each round, each client's weighted update is off by about one step of the grid.
step = BOUND * MAX_WEIGHT / (2**31 // count) / sum(len(x) for x, _ in rows)
allowed = rounds * count * 2 * step
gap = max(np.abs(ours - theirs).max() for ours, theirs in zip(secure, plain, strict=True))
print(f"The model is within {gap:.1e} of plain FedAvg's, and the grid allows {allowed:.1e}.")
sys.exit(0 if gap <= allowed else 1)
