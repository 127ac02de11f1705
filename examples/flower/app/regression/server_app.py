"""An ordinary ServerApp, but for the marked import and the two lines after the other mark."""

from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from regression import task
from secure_fed.flower import SecureAggregation  # added

app = ServerApp()


@app.main()
def main(grid, context):
    out = Path(context.run_config["out"])
    strategy = FedAvg(fraction_evaluate=0.0)
    keys = out / "server/roster.toml", out / "server/key.pem"  # added
    strategy = SecureAggregation(strategy, *keys, bound=2, max_weight=1000, metrics={"loss": 100})
    result = strategy.start(grid, ArrayRecord(task.first_model()), context.run_config["rounds"])
    np.savez(out / "model.npz", *result.arrays.to_numpy_ndarrays())
