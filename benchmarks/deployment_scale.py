"""The coordinator's peak memory at 4 and at 12 sites with an 11M-parameter model; and 32 sites."""

import tempfile
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.parties import Deployment
from benchmarks.speed.meter import peak_megabytes
from benchmarks.studies import made_up_study
from secure_fed.protocols.messages import COORDINATOR

# The CNN's dense layer has 1,024 inputs, so this width makes 11.0M parameters.
LARGE = {"method": "fedavg", "rounds": 2, "model.width": 10_600}


def measure(sites, keys, images):
    with tempfile.TemporaryDirectory() as folder:
        deployment, peak = Deployment(made_up_study(Path(folder), sites, images=images), keys), 0

        def tick():
            nonlocal peak
            with suppress(OSError, IndexError):  # it has ended
                peak = peak_megabytes(deployment.processes[COORDINATOR].pid)

        started = time.monotonic()
        statuses = deployment.run(1200, tick)
        metrics = deployment.metrics()
        assert not any(statuses.values())
        assert not deployment.faults()
        assert {step["survivors"] for step in metrics["steps"] if step["is_sum"]} == {sites}
        values = max(entry["values"] for entry in metrics["sums"])
        print(
            f"{sites} sites, {values:,} values: {peak:.0f} MB, {time.monotonic() - started:.0f} s"
        )
        return peak


def main():
    few, many = (measure(sites, LARGE, images=True) for sites in (4, 12))
    print(f"Peak memory at 12 sites against 4: {many / few:.2f}×")
    measure(32, {"method": "gala", "rounds": 3}, images=False)


if __name__ == "__main__":
    main()
