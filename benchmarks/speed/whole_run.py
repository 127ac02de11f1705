"""A whole digits run with each back end. They take turns by the round, so that drift cancels."""

import json
import tempfile
from contextlib import suppress
from pathlib import Path

import torch

from benchmarks.studies import digits_study
from secure_fed.coordinator.monitor import Monitor
from secure_fed.simulation.simulation import Simulation

BACKENDS = ("plain", "masked", "ckks")


class OneRound(Monitor):
    def round_finished(self, record):
        self.stop_requested = True


def seconds_by_backend(method):
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        study = digits_study(folder, "mnistm").replace({"method": method})
        runs = [
            Simulation(study.replace({"aggregation.backend": b}), folder / b, resume=True)
            for b in BACKENDS
        ]
        for turn in range(study["rounds"]):
            for run in runs[turn % 3 :] + runs[: turn % 3]:
                with suppress(KeyboardInterrupt):
                    run.run(OneRound())
        assert len({(folder / b / "model.safetensors").read_bytes() for b in BACKENDS}) == 1
        return {
            b: json.loads((folder / b / "metrics.json").read_text())["seconds"] for b in BACKENDS
        }
